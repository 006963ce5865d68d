"""Turns a script into a graph, by the public API alone."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal

import httpx2
from pydantic_ai import Agent, FunctionToolset, ModelRequest, RunContext, Tool, ToolFailed
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelAPIError

from agent_utilities import (
    AgentGraph,
    BudgetExceeded,
    ExecutionBudget,
    GatewayError,
    Plan,
    Specialist,
    Step,
    Verdict,
    current_run,
    run_graph,
)
from tests.simulation import script
from tests.simulation.outside import CUT, SITE, Provider, Site


def budget_of(caps):
    limits = {f"max_{name}": caps.get(name) for name in script.CAPS}
    return ExecutionBudget(**limits | ({"max_cost_usd": usd(caps["cost_usd"])} if "cost_usd" in caps else {}))


def usd(millionths):
    return Decimal(millionths).scaleb(-6)


@dataclass(frozen=True)
class Place:
    """Where work is done: under which budgets, outermost first, in which of the run's steps and inside what holds."""

    books: tuple
    step: str | None = None
    held: int = 0

    def needs_room(self, world, amounts):
        world.bills.largest_hold |= Counter(amounts) + Counter(cost_usd=self.held)


class Cast:
    def __init__(self, world):
        self.world, self.site = world, Site(world)
        self._uses, self._bought = {}, set()

    def graph(self, of, place):
        steps = [
            Step(id=it.id, specialist=it.id, task=it.id, needs=it.needs, optional=it.is_optional) for it in of.steps
        ]
        ids = [it.id for it in steps]

        async def planner(ctx):
            self._start_role(of, "planner", place())
            is_first_part = of.planner == "in two parts" and not (ctx.inputs or ctx.feedback)
            return Plan(steps=steps[:1], final=False) if is_first_part else Plan(steps=steps)

        async def synthesizer(ctx):
            self._start_role(of, "synthesizer", place())
            if place().step is None:
                held = current_run().usage.reserved_cost_usd
                self.world.require("hold", not held, f"${held} is held, and no call is in flight")
            return " ".join(sorted(ctx.inputs.keys() & ids))

        async def verifier(ctx):
            self._start_role(of, "verifier", place())
            return Verdict(ok=not self._is_first_time(of), feedback="Try again.")

        summary = [(script.Ask(f"wrap-up of {of.id}", 50, 0.1, []), [])]
        return AgentGraph(
            {it.id: self._specialist(it, place) for it in of.steps},
            Plan(steps=steps) if of.planner == "fixed" else planner,
            synthesizer=synthesizer,
            verifier=verifier if of.objects_once else None,
            max_concurrency=of.concurrency,
            wrap_up=of.wraps_up and Provider(self.world, summary, place, is_a_wrap_up=True),
        )

    def _start_role(self, graph, role, place):
        self.world.start(f"{role} of {graph.id}", place.books, node_transitions=1)

    def _specialist(self, step, outer):
        world, here = self.world, []

        @contextmanager
        def running():
            place = outer()
            own = () if step.caps is None else (world.open(step.id, step.caps),)
            here[:] = [replace(place, books=(*place.books, *own), step=place.step or step.id)]
            world.start(step.id, here[0].books, node_transitions=1)
            is_done = step.id in world.finished and step.id not in world.held_up
            world.require("result", not is_done, f"{step.id} had finished, and is run again")
            if place.step is None:
                world.tool_results[step.id] = []
            with self._watching(here[0]):
                yield
            if place.step is None:
                world.finished[step.id] = step.work.turns[-1][0].id if is_an_agent else step.id, world.now
            world.note(f"{step.id} finished")

        async def function(ctx):
            with running():
                await self._do(step.work, here[0])
            return step.id

        is_an_agent = isinstance(step.work, script.AgentScript)
        worker = self._agent(step.work, lambda: here[0], _Around(running)) if is_an_agent else function
        return Specialist(worker, budget=None if step.caps is None else budget_of(step.caps))

    def _agent(self, of, place, *capabilities):
        self._uses |= {use.id: (use, place) for _, uses in of.turns for use in uses}
        model = Provider(self.world, of.turns, place)
        return Agent(model, name=of.id, toolsets=[_TOOLS], capabilities=capabilities, metadata={"cast": self})

    async def use_tool(self, id):
        self.world.require("cut", id != CUT, "a tool was called from a reply that was cut")
        use, place = self._uses[id][0], self._uses[id][1]()
        writes = use.own_write_seconds is not None
        self.world.start(id, place.books, tool_calls=1, side_effects=int(writes))
        if writes:
            self.world.apply(id)
            await asyncio.sleep(use.own_write_seconds)
        try:
            await self._do(use.work, place)
        except Failed as failure:
            raise ToolFailed(str(failure)) from failure
        self.world.tool_results[place.step].append((result := id.ljust(use.result_bytes), self.world.now))
        return result

    async def _do(self, work, place):
        for action in work:
            with self._watching(place):
                await self._act(action, place)

    @contextmanager
    def _watching(self, place):
        """Whichever budget made a denial, it is final for the innermost."""
        try:
            yield
        except BudgetExceeded:
            self.world.stop(place.books[-1], self.world.now)
            self.world.held_up.add(place.step)
            raise
        except asyncio.CancelledError:  # A reply that came in this very instant may not have been heard of.
            self.world.bills.has_unknowns = True
            raise
        except Exception as error:
            is_cut_off = type(error) is RuntimeError and "belongs to" in str(error)
            self.world.require("crash", is_cut_off or isinstance(error, _SCRIPTED), repr(error))
            raise

    async def _act(self, action, place):
        match action:
            case script.Direct(ask, prompt_bytes, is_journalled):
                model = Provider(self.world, [(ask, [])], lambda: place)
                model = current_run().model(model) if is_journalled else model
                reply = await _or_failed(
                    model_request(model, [ModelRequest.user_text_prompt(ask.id.ljust(prompt_bytes))])
                )
                self.world.require("cut", reply.text != CUT, f"{ask.id} was cut, and was returned")
            case script.Request(insists=True):
                try:
                    await self._send(action, place)
                except (httpx2.HTTPError, GatewayError):
                    await _or_failed(self._send(action, place))
            case script.Request():
                await _or_failed(self._send(action, place))
            case script.Spend():
                await self._spend(action, place)
            case script.Pause(seconds):
                await asyncio.sleep(seconds)
            case script.FailOnce() if self._is_first_time(action):
                raise Failed(action.id)
            case script.Together(branches):
                ends = await asyncio.gather(*(self._do(it, place) for it in branches), return_exceptions=True)
                for error in filter(None, ends):
                    raise error
            case script.Swallow(inside):
                try:
                    await self._do(inside, place)
                except Exception as error:
                    self.world.note(f"swallowed {type(error).__name__}")
                    await asyncio.sleep(0.5)
            case script.AgentScript():
                self.world.seen["delegates"] += 1
                await _or_failed(self._agent(action, lambda: place).run(action.id))
            case script.GraphScript():
                await self._nest(action, place)

    async def _send(self, request, place):
        self.site.expected[request.id] = request, place
        headers = {"Idempotency-Key": request.id} if request.kind == "keyed write" else {}
        method, body = ("GET", None) if request.kind == "read" else ("POST", request.id)
        (
            await current_run().http.request(method, f"{SITE}/{request.id}", json=body, headers=headers)
        ).raise_for_status()

    async def _spend(self, block, place):
        world, inside = self.world, replace(place, held=place.held + block.most)
        inside.needs_room(world, {})
        async with current_run().spend(block.id, max_usd=usd(block.most)) as hold:
            cost = 0 if block.id in self._bought else block.cost  # Done over, it buys nothing new.
            self._bought.add(block.id)
            with world.risking(place.books, cost_usd=block.most - cost):
                world.start(block.id, place.books, cost_usd=cost, spend_blocks=1)
                try:
                    await self._do(block.inside, inside)
                except BaseException:
                    world.bills.has_unknowns = True
                    raise
            hold.settle(usd(cost))
            world.bills.reported += cost

    async def _nest(self, graph, place):
        self.world.seen["nested runs"] += 1
        own = () if graph.caps is None else (self.world.open(graph.id, graph.caps),)
        inner, budget = (
            replace(place, books=(*place.books, *own)),
            None if graph.caps is None else budget_of(graph.caps),
        )
        outcome = (await run_graph(self.graph(graph, lambda: inner), graph.id, budget=budget)).metadata.outcome
        self.world.note(f"{graph.id} ended {outcome}")
        if outcome in ("budget_exceeded", "needs_review"):
            self.world.held_up.add(place.step)
        if outcome == "error":
            raise Failed(graph.id)

    def _is_first_time(self, action):
        self.world.attempts[action.id] += 1
        return self.world.attempts[action.id] == 1


class Failed(Exception):
    """An ordinary failure. A tool reports it to its model, so that the calls beside it are not cancelled."""


_SCRIPTED = (Failed, GatewayError, ModelAPIError)


async def _or_failed(work):
    try:
        return await work
    except (ModelAPIError, httpx2.HTTPError) as error:
        raise Failed(type(error).__name__) from error


@dataclass
class _Around(AbstractCapability):
    block: object

    async def wrap_run(self, ctx, *, handler):
        with self.block():
            return await handler()


async def _use_tool(ctx: RunContext, id: str) -> str:
    return await ctx.metadata["cast"].use_tool(id)


_TOOLS = FunctionToolset([Tool(_use_tool, name="look"), Tool(_use_tool, name="change", metadata={"effect": "write"})])
