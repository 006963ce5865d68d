"""The dispatcher's own check of the five caps. The ledger would deny each start too, but only once it was asked."""

import asyncio

import pytest
from pydantic_ai import Agent

from agent_utilities import AgentGraph, ExecutionBudget, current_run, run_graph, stream_graph
from tests.clock import virtual_clock
from tests.helpers import Scripted, chain, dimension, done, plan, searcher, step

pytestmark = [pytest.mark.anyio, virtual_clock]


async def run_nested_steps(ctx):
    await run_graph(chain(a=done, b=done, c=done), "go")


async def call_tools(ctx):
    await searcher(Scripted(lambda turn: [("search", {"page": turn})]).model).run("go")


async def ask_a_model(ctx):
    await Agent(Scripted(lambda turn: "answer", input_tokens=90_000).model).run("go")


async def spend(ctx):
    async with current_run().spend("api", max_usd=1) as block:
        block.settle(3)


async def outlast_the_deadline(ctx):
    asyncio.get_running_loop()._clock.now += 10  # As code that blocks the loop does.


EACH_CAP = pytest.mark.parametrize(
    ("cap", "caps", "use_it_up"),
    [
        ("node_transitions", {"max_node_transitions": 2}, run_nested_steps),
        ("tool_calls", {"max_tool_calls": 2}, call_tools),
        ("total_tokens", {"max_total_tokens": 20_000}, ask_a_model),
        ("cost_usd", {"max_cost_usd": 2}, spend),
        ("duration", {"max_duration_seconds": 5}, outlast_the_deadline),
    ],
)


def swallowing(use_it_up):
    async def first(ctx):
        await asyncio.gather(use_it_up(ctx), return_exceptions=True)
        return "done"

    return first


@EACH_CAP
async def test_no_step_is_put_forward_once_a_cap_has_run_out(cap, caps, use_it_up):
    steps = step("first", "first"), step("second"), step("third")
    graph = AgentGraph({"first": swallowing(use_it_up), "worker": done}, plan(*steps), max_concurrency=1)
    *events, last = [event async for event in stream_graph(graph, "go", budget=ExecutionBudget(**caps))]
    assert dimension(last.result) == cap
    assert {getattr(event, "step_id", "first") for event in events} == {"first"}


@EACH_CAP
async def test_the_run_does_not_route_on_once_a_cap_has_run_out(cap, caps, use_it_up):
    result = await run_graph(chain(first=swallowing(use_it_up)), "go", budget=ExecutionBudget(**caps))
    assert dimension(result) == cap
    assert result.results.draft is None
