"""Does what the script of a step or a tool says, by the public API alone."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from decimal import Decimal

import httpx2
from pydantic_ai import Agent, CallDeferred, FunctionToolset, ModelRequest, RunContext, Tool, ToolFailed
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError
from pydantic_ai.models.fallback import FallbackModel

from agent_utilities import (
    ApprovalRefused,
    BudgetExceeded,
    ExecutionBudget,
    GatewayError,
    RunFailed,
    budgeted,
    current_run,
    run_graph,
)
from agent_utilities.models.errors import LeftPending
from tests.simulation import script
from tests.simulation.outside import CUT, SITE, CheapProvider, Provider, Site, next_turn_of
from tests.simulation.person import ASKED_USD, Person
from tests.simulation.raw_client import RawClient

NAME = "simulated"
"""Of every graph and agent, so that any of them can take a turn of one chat."""
_MOST_SEARCHES, _SEARCH_PRICE = 2, 5_000


def budget_of(caps):
    limits = {f"max_{name}": caps.get(name) for name in script.CAPS}
    return ExecutionBudget(**limits | ({"max_cost_usd": usd(caps["cost_usd"])} if "cost_usd" in caps else {}))


def usd(millionths):
    return Decimal(millionths).scaleb(-6)


class Failed(Exception):
    """An ordinary failure. A tool reports it to its model, so that the calls beside it are not cancelled."""


SCRIPTED = (Failed, GatewayError, ModelAPIError, LeftPending, RunFailed)


class Work:
    def __init__(self, world, make_graph):
        self.world, self.person, self._make_graph = world, Person(world), make_graph
        self.site = Site(world, self.person.approver)
        self._uses, self._bought, self._raw_client = {}, set(), RawClient()

    async def do(self, work, place):
        for action in work:
            with self.watching(place):
                await self._act(action, place)

    @contextmanager
    def watching(self, place):
        """Whichever budget made a denial, it is final for the innermost."""
        try:
            yield
        except BudgetExceeded:
            self.world.stop(place.books[-1], self.world.now)
            self.world.held_up.add(place.task)
            raise
        except asyncio.CancelledError:  # A reply that came in this very instant may not have been heard of.
            self.world.bills.has_unknowns = True
            raise
        except Exception as error:
            is_cut_off = type(error) is RuntimeError and "belongs to" in str(error)
            self.world.require("crash", is_cut_off or isinstance(error, SCRIPTED), repr(error))
            raise

    def agent(self, next_turn, *capabilities):
        model = Provider(self.world, next_turn)
        return Agent(model, name=NAME, toolsets=[_TOOLS], capabilities=capabilities, metadata={"work": self})

    def expect_uses(self, agent, place):
        for use in (use for _, uses in agent.turns for use in uses):
            self._uses[use.id], self.person.expected[use.id] = (use, place), use

    async def use_tool(self, id, usd):
        world = self.world
        world.require("cut", id != CUT, "a tool was called from a reply that was cut")
        use, place = self._uses[id]
        writes, price = use.own_write_seconds is not None, _SEARCH_PRICE * (use.tool == "search")
        world.start(id, place.books, tool_calls=1, side_effects=int(writes), cost_usd=price)
        match use.tool:
            case "search":
                place = self._search(place)
            case "pay":
                world.seen["edited calls made"] += usd != ASKED_USD
                allowed = self.person.approved_usd.get(id)
                world.require("approval", usd == allowed, f"{id} pays {usd}, and the person allowed {allowed}")
            case "wait":
                self.person.require_unanswered(id)
                raise CallDeferred
        if writes:
            world.apply(id)
            await asyncio.sleep(use.own_write_seconds)
        try:
            await self.do(use.work, place)
        except Failed as failure:
            raise ToolFailed(str(failure)) from failure
        world.tool_results[place.task].append((result := id.ljust(use.result_bytes), world.now))
        return result

    def _search(self, place):
        """Count a call of the tool that has a limit and a price. Return the place inside the hold on that."""
        world, run, inside = self.world, place.books[0], replace(place, held=place.held + _SEARCH_PRICE)
        run.used["searches"] += 1
        world.require("tool", run.used["searches"] <= _MOST_SEARCHES, f"it has made {run.used['searches']} searches")
        world.seen["searches"] += 1
        world.bills.reported += _SEARCH_PRICE
        inside.needs_room(world, {})
        return inside

    async def _act(self, action, place):
        match action:
            case script.Direct(ask):
                reply = await _or_failed(self._prompt(action, place))
                self.world.require("cut", reply != CUT, f"{ask.id} was cut, and was returned")
            case script.Request(insists=True):
                try:
                    await self._send(action, place)
                except (httpx2.HTTPError, GatewayError):
                    await _or_failed(self._send(action, place))
            case script.Request():
                await _or_failed(self._send(action, place))
            case script.Spend():
                await self._spend(action, place)
            case script.Question():
                await self._ask(action)
            case script.Pause(seconds):
                await asyncio.sleep(seconds)
            case script.FailOnce() if self.world.is_first_time(action):
                raise Failed(action.id)
            case script.Together(branches):
                ends = await asyncio.gather(*(self.do(it, place) for it in branches), return_exceptions=True)
                for error in filter(None, ends):
                    raise error
            case script.Swallow(inside):
                try:
                    await self.do(inside, place)
                except Exception as error:
                    self.world.note(f"swallowed {type(error).__name__}")
                    await asyncio.sleep(0.5)
            case script.AgentScript():
                self.world.seen["delegates"] += 1
                self.expect_uses(action, place)
                await _or_failed(self.agent(lambda messages: (*next_turn_of(action, messages), place)).run(action.id))
            case script.GraphScript():
                await self._nest(action, place)
            case script.Block():
                await self._in_a_block(action, place)

    async def _prompt(self, direct, place):
        prompt = direct.ask.id.ljust(direct.prompt_bytes)
        model, cheap = (kind(self.world, lambda _: (direct.ask, [], place)) for kind in (Provider, CheapProvider))
        if direct.way == "by HTTP":
            self.world.seen["raw requests"] += 1
            return await self._raw_client.complete(model, prompt)
        if direct.way == "journalled":
            model = current_run().model(model)
        elif direct.way == "with a fallback":
            model = FallbackModel(model, cheap)
        return (await model_request(model, [ModelRequest.user_text_prompt(prompt)])).text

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
                    await self.do(block.inside, inside)
                except BaseException:
                    world.bills.has_unknowns = True
                    raise
            hold.settle(usd(cost))
            world.bills.reported += cost

    async def _ask(self, question):
        self.person.expected[question.id] = question
        try:
            answer = await current_run().ask(question.id, date)
        except ApprovalRefused:
            answer = None
        self.world.note(f"{question.id}: {answer}")
        self.world.seen["answers received"] += 1
        self.world.require("question", answer == question.answer, f"{question.id} got {answer!r}")

    async def _nest(self, graph, place):
        self.world.seen["nested runs"] += 1
        inner = place if graph.caps is None else place.under(self.world.open(graph.id, graph.caps))
        budget = None if graph.caps is None else budget_of(graph.caps)
        outcome = (await run_graph(self._make_graph(graph, lambda: inner), graph.id, budget=budget)).metadata.outcome
        self.world.note(f"{graph.id} ended {outcome}")
        if outcome in ("budget_exceeded", "needs_review"):
            self.world.held_up.add(place.task)
        if outcome == "error":
            raise Failed(graph.id)

    async def _in_a_block(self, block, place):
        world, book = self.world, self.world.open(block.id, block.caps)
        try:
            async with budgeted(budget_of(block.caps), name=block.id):
                world.start(block.id, place.under(book).books, node_transitions=1, blocks=1)
                await self.do(block.inside, place.under(book))
        except BudgetExceeded:
            world.note(f"{block.id} ran out")
            world.seen["blocks that ran out"] += 1
            world.held_up.add(place.task)
        else:
            world.require("block", book.stopped_at is None, f"{block.id} had a denial, and was left with no error")


async def _or_failed(work):
    try:
        return await work
    except (ModelAPIError, FallbackExceptionGroup, httpx2.HTTPError) as error:
        raise Failed(type(error).__name__) from error


async def _use_tool(ctx: RunContext, id: str, usd: int) -> str:
    return await ctx.metadata["work"].use_tool(id, usd)


_TOOLS = FunctionToolset(
    [
        Tool(_use_tool, name="look"),
        Tool(_use_tool, name="change", metadata={"effect": "write"}),
        Tool(_use_tool, name="search", metadata={"max_calls": _MOST_SEARCHES, "cost_usd": usd(_SEARCH_PRICE)}),
        Tool(_use_tool, name="pay", metadata={"effect": "write"}, requires_approval=True),
        Tool(_use_tool, name="wait"),
    ]
)
