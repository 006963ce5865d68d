"""The programs behind `tests/stores/*/writes.db`: runs that a release left with writes in every state.

`python -m tests.stored_writes FILE` makes such a store with whichever version of the package it imports.
"""

import asyncio
import json
import sys
from contextlib import suppress
from dataclasses import dataclass

import httpx2
from pydantic_ai import Agent, ModelResponse, ModelRetry, TextPart, Tool, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from agent_utilities import (
    AgentGraph,
    AmbiguousWrite,
    ExecutionBudget,
    Gateway,
    Plan,
    Specialist,
    Step,
    current_run,
    resume_graph,
    run_graph,
)

API = "https://api.example.test"
# Up to 0.5.0 the first two told writes apart, so they must not follow the installed httpx2.
HEADERS = {"user-agent": "shop/1", "accept-encoding": "gzip", "authorization": "Bearer 0123456789"}


@dataclass
class Basket:
    cents: int


def calling(*calls):
    def reply(messages, info):
        turn = sum(message.kind == "response" for message in messages)
        return ModelResponse([ToolCallPart(*calls[turn]) if turn < len(calls) else TextPart("done")])

    return FunctionModel(reply)


def one_step(worker):
    return AgentGraph({"worker": worker}, Plan(steps=[Step(id="only", specialist="worker", task="work")]))


async def total(ctx):
    await current_run().http.post(f"{API}/invoices", json=ctx.deps.cents, headers=HEADERS)
    return ctx.deps.cents


class Programs:
    """Their faults happen only while the store is made."""

    def __init__(self, *, has_faults):
        self.has_faults, self.sent, self.ran, self.day = has_faults, [], [], 1 if has_faults else 10
        self.gateway = Gateway(read=[API], write=[API], transport=httpx2.MockTransport(self._answer))

    def _answer(self, request):
        self.sent.append(body := json.loads(request.content))
        if self.has_faults and body == "lost":
            raise httpx2.ReadError("dropped")
        return httpx2.Response(500 if self.has_faults and body == "500" else 201, json={"got": body})

    async def post(self, body: str):
        response = await current_run().http.post(f"{API}/invoices", json=body, headers=HEADERS)
        return response.raise_for_status().json().get("got")

    def posting(self, *bodies):
        async def step(ctx):
            return [await self.post(it) for it in bodies]

        return step

    async def dated(self, ctx):
        self.day += 1
        return await self.post(f"day {self.day}"), await self.post("last")

    async def named(self, ctx):
        async def write(name, body, found):
            async def send():
                return await self.post(body)

            return await current_run().write(name, send, lookup=lambda name: found)

        return await write("one", "a", None), await write("two", "lost", "found"), await self.post("last")

    async def swallowing(self, ctx):
        self.ran.append("swallowing")
        with suppress(AmbiguousWrite):
            await self.post("lost")

    async def flaky(self, ctx):
        answer = await self.post("a")
        if self.has_faults:
            raise RuntimeError("no such table")
        return answer

    async def pay(self, ctx):
        self.ran.append("pay")
        if self.has_faults:
            raise RuntimeError("server closed the connection unexpectedly")

    async def nesting(self, ctx):
        inner = await run_graph(total, "Total it.", deps=Basket(250))
        agent = Agent(calling(("post", {"body": "a"}), ("post", {"body": "b"})), tools=[self.post])
        return inner.results.output, (await agent.run("Bill.")).output

    async def invoice(self, body: str):
        answer = await self.post(body)
        if self.has_faults:
            raise ModelRetry("The printer is out of paper.")
        return answer

    async def mail(self, to: str):
        self.ran.append(f"mail {to}")

    async def crash(self):
        if self.has_faults:
            raise RuntimeError("no such table")

    def all(self):
        """By name: the graph, and the caps and the decisions of each run of its chain."""

        def replanning(worker):
            def planner(ctx):
                return Plan(steps=[Step(id="second" if ctx.feedback else "first", specialist="worker", task="work")])

            return AgentGraph({"worker": worker}, planner)

        retrying = Agent(calling(*[("invoice", {"body": "a"})] * 2), tools=[self.invoice])
        calls = ("mail", {"to": "ann"}), ("post", {"body": "a"}), ("crash", {})
        replaced = Agent(calling(*calls), tools=[Tool(self.mail, metadata={"effect": "write"}), self.post, self.crash])
        steps = [Step(id="a", specialist="a", task="a"), Step(id="b", specialist="b", task="b", needs=["a"])]
        two_steps = AgentGraph({"a": self.swallowing, "b": self.posting("b")}, Plan(steps=steps))
        return {
            "done": (self.posting(*"abc"), [{"max_side_effects": 2}]),
            "replayed": (self.posting(*"abc"), [{"max_side_effects": 1}] * 2),
            "ambiguous": (self.posting("a", "lost", "c"), [{}]),
            "held-back": (self.dated, [{"max_side_effects": 1}, {}]),
            "named": (self.named, [{"max_side_effects": 2}]),
            "equal-rows": (self.posting(*"aaaa"), [{"max_side_effects": 2}]),
            "answered-500": (self.posting("a", "500"), [{}]),
            "declared": (one_step(Specialist(self.pay, effect="write")), [{}]),
            "replanned": (replanning(self.flaky), [{"max_node_transitions": 3}]),
            "retried-tool": (retrying, [{"max_model_requests": 1}]),
            "replaced-agent": (replanning(replaced), [{"max_node_transitions": 3}]),
            "nested": (self.nesting, [{"max_side_effects": 2}]),
            "decided": (
                two_steps,
                [{"max_node_transitions": 1}, {"max_node_transitions": 0, "decisions": {"write-1": "happened"}}],
            ),
        }


async def make(store):
    programs = Programs(has_faults=True)
    options = {"store": store, "gateway": programs.gateway}
    for name, (graph, runs) in programs.all().items():
        last = None
        for number, caps in enumerate(runs, 1):
            id, decisions = name if number == len(runs) else f"{name}-{number}", caps.pop("decisions", None)
            given = {"budget": ExecutionBudget(**caps, max_cost_usd=None), **options}
            if last is None:
                result = await run_graph(graph, "go", run_id=id, **given)
            else:
                result = await resume_graph(graph, last, new_run_id=id, decisions=decisions, **given)
            last = id
            print(id, result.metadata.outcome, [it.id for it in result.handoff.pending])


if __name__ == "__main__":
    from tests import stored_writes  # So that its classes are not stored as those of `__main__`.

    asyncio.run(stored_writes.make(sys.argv[1]))
