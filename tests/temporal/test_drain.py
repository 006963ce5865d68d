"""Runs whose worker drains at a chosen moment. Temporal cannot be made to time that, so this plays the worker."""

import asyncio

import pytest
from pydantic_ai import Agent, Tool

from agent_utilities import AgentGraph, ExecutionBudget, Setup, Specialist, load_run
from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.store.sql.address import address_of
from agent_utilities.temporal.drain import Drain
from agent_utilities.temporal.submitting import submit
from agent_utilities.temporal.takeover import take_over
from tests.helpers import audit_of, chain, dimension, mapped, output, plan, soon, step, turns

pytestmark = pytest.mark.anyio


async def test_its_step_is_audited_as_interrupted(store):
    began = asyncio.Event()

    async def hang(ctx):
        began.set()
        await asyncio.sleep(99)

    address, setup, drain = address_of(store), Setup(chain(hang=hang)), Drain()
    row = await submit(address, "queue", "go", run_id="one")
    work = asyncio.create_task(take_over(setup.graph, address, row.ticket, drain, **setup.options))
    await soon(began.is_set)
    await drain.come_to_rest(work, 0.1)
    drain.is_called_off = True
    await cancel_and_wait([work])

    records = audit_of(await load_run("one", store=store), store)
    assert [(it["channel"], it["outcome"]) for it in records[-2:]] == [("step", "interrupted"), ("run", "cancelled")]


async def test_the_next_worker_knows_of_a_spared_step_and_of_a_tools_calls(store):
    began, called = asyncio.Event(), []

    async def hang_once(ctx):
        if not began.is_set():
            began.set()
            await asyncio.sleep(99)

    tool = Tool(lambda page: called.append(page), name="search", metadata={"max_calls": 2})
    agent = Agent(turns(*(("search", {"page": it}) for it in range(3))).model, tools=[tool])
    team = {"dig": Specialist(agent, budget=ExecutionBudget(max_tool_calls=1)), "hang": hang_once, "rest": agent}
    steps = plan(step("a", "dig", optional=True), step("b", "hang", "a"), step("c", "rest", "b"))
    address, setup, drain = address_of(store), Setup(AgentGraph(team, steps)), Drain()
    row = await submit(address, "queue", "go", run_id="one")
    work = asyncio.create_task(take_over(setup.graph, address, row.ticket, drain, **setup.options))
    await soon(began.is_set)
    await drain.come_to_rest(work, 0.1)
    await cancel_and_wait([work])

    await take_over(setup.graph, address, row.ticket, Drain(), **setup.options)
    result = await load_run("one", store=store)
    assert (dimension(result), result.results.output) == ("tool_calls", "answer")
    assert called == [0, 0]


async def test_the_next_worker_has_the_finished_items_and_the_retries_that_are_left(store):
    seen, may_end = [], asyncio.Event()

    async def work(ctx):
        seen.append(ctx.item)
        if ctx.item == "bad":
            raise RuntimeError("Never.")
        if ctx.item == "slow":
            await may_end.wait()
        return ctx.item

    graph = mapped(Specialist(work, retries=1), ["a", "bad", "slow", "z"], optional=True, max_concurrency=1)
    address, setup = address_of(store), Setup(graph)
    row = await submit(address, "queue", "go", run_id="one")
    for stop_at in ("bad", "slow"):
        worker = asyncio.create_task(take_over(setup.graph, address, row.ticket, drain := Drain(), **setup.options))
        await soon(lambda: stop_at in seen)  # noqa: B023
        await drain.come_to_rest(worker, 0.1)
        await cancel_and_wait([worker])

    may_end.set()
    await take_over(setup.graph, address, row.ticket, Drain(), **setup.options)
    result = await load_run("one", store=store)
    assert output(result) == ["a", None, "slow", "z"]
    assert seen == ["a", "bad", "bad", "slow", "slow", "z"]
    assert "Never." in result.results.left_out["each[1]"]
