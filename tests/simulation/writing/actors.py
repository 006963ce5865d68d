"""Runs a script as an ordinary program would be written, by the public API alone."""

import asyncio
import itertools
from collections import Counter

import httpx2
from pydantic_ai import Agent, FunctionToolset, ModelResponse, RunContext, TextPart, Tool, ToolCallPart, ToolFailed
from pydantic_ai.models.function import FunctionModel

from agent_utilities import (
    AgentGraph,
    NotWritten,
    Plan,
    Specialist,
    Step,
    Verdict,
    current_run,
    run_graph,
)
from tests.simulation.writing import script
from tests.simulation.writing.server import SITE, DriverError

_MOST_TRIES = 4


class Failed(Exception):
    """An ordinary failure."""


class Cast:
    """It is the run's deps, and has all the state that the program keeps for itself."""

    def __init__(self, server):
        self.server, self.scripts = server, {}
        self.sent = Counter()
        """By queue, the rows that it has removed."""
        self.lost_within_the_limit = Counter()
        self.tries, self.seen = Counter(), Counter()
        self._fresh, self._answers_seen, self._rows_in_last_try = itertools.count(1), set(), {}

    def graph(self, of):
        self.scripts |= {of.id: of, **{it.id: it for it in of.steps}}
        team = {it.id: self._specialist(it) for it in of.steps} | {"list": _list}
        planner = _planner(of.id) if of.replans else Plan(steps=_steps(of, {}, "", ""))
        return AgentGraph(team, planner, _verifier(of.id) if of.objects_once else None, _synthesizer)

    def _specialist(self, step):
        worker = self._agent(step.work) if isinstance(step.work, script.Calls) else _step
        return Specialist(worker, effect="write" if step.is_declared else None, retries=step.retries)

    def is_first_time(self, id, times=1):
        self.tries[id] += 1
        return self.server.is_disturbed and self.tries[id] <= times

    async def fresh(self):
        return next(self._fresh)

    async def fresh_id(self):
        return f"id{await self.fresh()}"

    async def do(self, work):
        for action in work:
            match action:
                case script.Post():
                    await self._post(action)
                case script.OwnWrite(id, has_lookup):
                    await self._named(id, lambda id=id: self.own_write(id), has_lookup)
                case script.Queue():
                    await self._drain(action)
                case script.Booking():
                    await self._book(action)
                case script.Fail(id, times) if self.is_first_time(id, times):
                    raise Failed(id)
                case script.Read(id):
                    (await current_run().http.get(f"{SITE}/{id}")).raise_for_status()
                case script.Pause(seconds):
                    await asyncio.sleep(seconds)
                case script.Together(branches):
                    for error in filter(None, await asyncio.gather(*map(self.do, branches), return_exceptions=True)):
                        raise error
                case script.Calls():
                    if (await self._agent(action).run(await self._prompt(action), deps=self)).output != "done":
                        raise Failed(f"{action.id} did not finish")
                case script.GraphScript():
                    result = await run_graph(self.graph(action), await self._prompt(action), deps=self)
                    if result.metadata.outcome != "ok":
                        raise Failed(f"{action.id} ended {result.metadata.outcome}")

    async def own_write(self, id):
        try:
            return await self.server.call(id)
        except DriverError as error:
            if error.was_refused:
                raise NotWritten(str(error)) from error
            raise

    async def _prompt(self, of):
        return f"{of.id} at {await self.fresh()}" if of.has_fresh_prompt else of.id

    async def _send(self, what, path="", headers=None, **body):
        url = f"{SITE}/{what.partition(' ')[0]}{path}"
        return await current_run().http.post(url, json={"what": what, **body}, headers=headers)

    async def _sent(self, what, **request):
        return (await self._send(what, **request)).raise_for_status().json()

    async def _named(self, name, send, has_lookup, what=None):
        async def sender():
            return await send()

        async def lookup(name):
            return self.server.last.get(what or name)

        return await current_run().write(name, sender, lookup=lookup if has_lookup else None)

    async def _post(self, post):
        value = await (current_run().once(post.id, self.fresh_id) if post.is_once else self.fresh_id())
        request = {
            None: {},
            "body": {"reference": value},
            "header": {"headers": {"X-Nonce": value}},
            "path": {"path": "/" + value.translate(str.maketrans("0123456789", "abcdefghij"))},
        }[post.fresh] | {"says_no_once": post.says_no_once}

        def send():
            return self._sent(post.id, **request)

        if not (await (self._named(post.id, send, post.has_lookup) if post.is_named else send())).get("ok", True):
            raise Failed(f"{post.id} was answered no")

    async def _drain(self, queue):
        rows_before, rows = self._rows_in_last_try.get(queue.id), 0
        while (row := self.sent[queue.id]) < queue.rows:
            what = queue.id if queue.are_equal else f"{queue.id} row {row}"
            rows = self._rows_in_last_try[queue.id] = rows + 1
            if queue.is_named:
                await self._named(f"{queue.id} row {row}", lambda what=what: self._sent(what), False)
            else:
                number = (await self._sent(what)).get("number")
                # The stated limit: it skipped its one finished write, and the next is the same byte for byte.
                is_the_limit = number in self._answers_seen and queue.are_equal and rows == rows_before == 1
                self.lost_within_the_limit[queue.id] += is_the_limit
                self._answers_seen.update([number] if number else ())
            self.sent[queue.id] += 1

    async def _book(self, booking):
        number = (await self._sent(f"{booking.id} reserve"))["number"]

        def release():
            return self._sent(f"{booking.id} release", reservation=number)

        payment = await self._send(f"{booking.id} pay", reservation=number)
        if booking.releases_in == "if":
            if payment.is_error:
                await release()
                raise Failed("declined")
        elif booking.releases_in == "except":
            try:
                payment.raise_for_status()
            except httpx2.HTTPStatusError:
                await release()
                raise
        else:
            try:
                payment.raise_for_status()
            finally:
                if payment.is_error:
                    await release()

    def _agent(self, of):
        self.scripts |= {use.id: use for turn in of.turns for use in turn}

        async def reply(messages, info):
            await asyncio.sleep(0.1)
            ended = [part for message in messages for part in message.parts if part.part_kind == "tool-return"]
            worked = {it.tool_call_id.partition("/")[0] for it in ended if it.outcome == "success"}
            told = " ".join(str(it.content) for it in messages[-1].parts)
            uses = next((left for turn in of.turns if (left := [it for it in turn if it.id not in worked])), [])
            if not uses or sum("unconfirmed (" in str(it.content) for it in ended) > 1:  # It insists once.
                return ModelResponse([TextPart("unconfirmed" if uses else "done")])
            if len(ended) > _MOST_TRIES * sum(map(len, of.turns)) + 2:
                raise Failed(f"{of.id} gave up")
            if "with another call first" in told:
                return ModelResponse([ToolCallPart(f"{of.id}_check", {}, f"check/{len(messages)}")])
            wording = await self.fresh() if of.rewords else 0
            calls = [
                ToolCallPart(f"{of.id}_{it.tool}", {"id": it.id, "wording": wording}, f"{it.id}/{len(messages)}")
                for it in uses
            ]
            return ModelResponse(calls)

        return Agent(FunctionModel(reply), name=of.id, toolsets=[_TOOLS.prefixed(of.id)], retries=100)


def _steps(graph, finished, suffix, wording):
    done = {id.partition("/")[0]: id for id in finished}
    steps = []
    for it in (it for it in graph.steps if it.id not in done):
        needs, over = [done.get(need, need + suffix) for need in it.needs], None
        if it.items:
            over = done.get(lister := f"rows_of_{it.id}", lister + suffix)
            steps += [] if lister in done else [Step(id=over, specialist="list", args={"count": len(it.items)})]
        steps.append(Step(id=it.id + suffix, specialist=it.id, task=it.id + wording, needs=needs, over=over))
    return steps


def _planner(id):
    async def planner(ctx):
        graph, number = ctx.deps.scripts[id], await ctx.deps.fresh()
        is_rejected = ctx.feedback and "Do it again" in ctx.feedback and not any("again" in it for it in ctx.inputs)
        if is_rejected or any("again" in it for it in ctx.inputs):
            suffix, finished = f"/again{number}", [it for it in ctx.inputs if "again" in it]
        else:
            suffix, finished = "" if graph.replans == "same" or not ctx.feedback else f"/{number}", ctx.inputs
        wording = f" (try {number})" if graph.replans == "reworded" and ctx.feedback else ""
        return Plan(steps=_steps(graph, finished, suffix, wording))

    return planner


def _verifier(id):
    async def verifier(ctx):
        return Verdict(ok=not ctx.deps.is_first_time(id), feedback="Do it again.")

    return verifier


async def _synthesizer(ctx):
    return "done"


async def _list(ctx, count: int):
    return list(range(count))


async def _step(ctx):
    step = ctx.deps.scripts[ctx.task.partition(" ")[0]]
    ctx.deps.seen["items that write"] += bool(step.items)
    ctx.deps.seen["retries that write"] += "another try" in (ctx.feedback or "")
    work = step.items[ctx.item] if step.items else step.work
    await (ctx.deps.own_write(work[0].id) if step.is_declared else ctx.deps.do(work))


async def _act(ctx: RunContext, id: str, wording: int) -> str:
    try:
        await ctx.deps.do(ctx.deps.scripts[id].work)
    except (Failed, httpx2.HTTPError) as error:
        if ctx.deps.is_first_time(f"{id} crashes") and int(id[3:]) % 4 == 0:
            raise
        raise ToolFailed(str(error)) from error
    return "done"


async def _commit(ctx: RunContext, id: str, wording: int) -> dict:
    return await ctx.deps.own_write(ctx.deps.scripts[id].work[0].id)


async def _check() -> str:
    return "nothing is amiss"


_TOOLS = FunctionToolset(
    [
        Tool(_act, name="act"),
        Tool(_act, name="work"),
        Tool(_commit, name="commit", metadata={"effect": "write"}),
        Tool(_check, name="check"),
    ]
)
