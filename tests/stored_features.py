"""The runs in `tests/stores/*/features.db`, which use what came with format 4.

`python -m tests.stored_features FILE` makes such a store.
"""

import asyncio
import sys

from pydantic_ai import Agent

from agent_utilities import (
    AgentGraph,
    ExecutionBudget,
    Price,
    adjust_quota,
    current_run,
    finish_background_runs,
    run_graph,
    set_quota,
    start_graph,
)
from tests.helpers import Scripted, each, plan, step

LARGE = "page " * 15_000
PRICES = {"scripted": Price(input_mtok=1, output_mtok=1)}


class Library:
    """A graph with a mapped step, a large value, a `once` value and a question, and an agent to chat with."""

    def __init__(self):
        self.ran, self.model = [], Scripted(lambda turn: "answer")
        self.agent = Agent(self.model.model, name="librarian")
        team = {"list": self.list, "read": self.read, "lend": self.lend}
        steps = step("list", "list"), each("read", "read"), step("lend", "lend", "read")
        self.graph = AgentGraph(team, plan(*steps), name="library")

    async def list(self, ctx):
        self.ran.append("list")
        return ["short", LARGE]

    async def read(self, ctx):
        self.ran.append("read")
        return ctx.item

    async def lend(self, ctx):
        card = await current_run().once("card", lambda: self.ran.append("card") or 7)
        return card, await current_run().ask("For how many days?", int), ctx.inputs["read"]


async def make(store):
    library, options = Library(), {"store": store, "prices": PRICES}
    await set_quota("*", max_cost_usd=20, per="total", store=store)
    for id, query in (("turn-1", "Is it in?"), ("turn-2", LARGE)):
        await run_graph(library.agent, query, run_id=id, conversation_id="c1", tenant="acme", **options)
    await adjust_quota("acme", cost_usd=1.5, reason="A late fee", store=store)
    budget = ExecutionBudget(max_duration_seconds=None)
    await start_graph(library.graph, "Lend them.", run_id="asking", labels={"user": "u1"}, budget=budget, **options)
    await finish_background_runs()


if __name__ == "__main__":
    asyncio.run(make(sys.argv[1]))
