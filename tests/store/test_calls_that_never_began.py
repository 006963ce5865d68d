"""A call that is stopped while it waits for its record to be committed owes nothing, and is in no doubt."""

import asyncio
import logging
import threading
from decimal import Decimal

import httpx2
import pytest
from pydantic_ai import Agent, Tool

from agent_utilities import (
    ExecutionBudget,
    Gateway,
    LoopGuards,
    Specialist,
    current_run,
    load_quota,
    load_run,
    run_graph,
    set_quota,
)
from agent_utilities.models import events
from agent_utilities.store.history import load_history
from tests.databases import connect, in_sqlite, lock
from tests.helpers import PRICES, Scripted, audit_of, chain, output, soon, turns

pytestmark = [pytest.mark.anyio, in_sqlite]

API = "https://api.test/"


class Stall(logging.Handler):
    """Locks the store when the debug log shows a certain event, so that the call which comes next has to wait."""

    def __init__(self, database):
        super().__init__()
        self.database, self.at, self.has_begun = database, None, threading.Event()

    def emit(self, record):
        if self.at(record.event) and not self.has_begun.is_set():
            lock(self.database)
            self.has_begun.set()


@pytest.fixture
async def stall(store, caplog):
    await set_quota("acme", max_cost_usd=10, per="total", store=store)
    caplog.set_level(logging.DEBUG, "agent_utilities.events")
    with connect(store) as database:
        logging.getLogger("agent_utilities.events").addHandler(stall := Stall(database))
        yield stall
        logging.getLogger("agent_utilities.events").removeHandler(stall)


def spend(act):
    with current_run().spend("it", max_usd=1):
        act()


def ask(act):
    Agent(Scripted(lambda turn: act() or "answer").model).run_sync("go")


def write(act):
    current_run().write("it", act)


def post(act):
    current_run().http_sync.post(API)


def call_a_priced_tool_that_writes(act):
    tool = Tool(lambda: act(), name="act", metadata={"cost_usd": 1, "effect": "write"})
    model = Scripted(lambda turn: [("act", {})]).model
    Agent(model, tools=[tool]).run_sync("go")


def gateway(act, **options):
    return Gateway(write=[API], transport=httpx2.MockTransport(lambda _: act() or httpx2.Response(201)), **options)


def is_a_tools_start(event):
    return isinstance(event, events.ToolChanged)


def is_a_hold(event):
    return isinstance(event, events.Held)


def is_a_write(event):
    return isinstance(event, events.WriteChanged)


CALLS = [
    (spend, is_a_hold),
    (ask, is_a_hold),
    (write, is_a_write),
    (post, is_a_write),
    (call_a_priced_tool_that_writes, is_a_tools_start),
]


@pytest.mark.parametrize(("call", "is_its_record"), CALLS)
@pytest.mark.parametrize("stop", ["cancellation", "its step's deadline"])
async def test_one_on_a_thread_is_released_everywhere(store, stall, call, is_its_record, stop):
    stall.at, acted, has_ended = is_its_record, [], threading.Event()

    def step(ctx):
        try:
            call(lambda: acted.append(1))
        finally:
            has_ended.set()

    graph = chain(
        only=Specialist(step, budget=ExecutionBudget(max_duration_seconds=20 if stop == "cancellation" else 0.3))
    )
    options = {"gateway": gateway(lambda: acted.append(1)), "prices": PRICES}
    run = asyncio.create_task(run_graph(graph, "go", store=store, tenant="acme", run_id="one", **options))
    await soon(stall.has_begun.is_set)
    if stop == "cancellation":
        run.cancel()
        await asyncio.sleep(0.05)
    else:
        await soon(has_ended.is_set)
    stall.database.rollback()
    await asyncio.wait([run])
    await soon(has_ended.is_set)

    result, quota = await load_run("one", store=store), await load_quota("acme", store=store)
    assert acted == []
    assert result.handoff.pending == []
    requests = int(call is call_a_priced_tool_that_writes)  # The one that asks for the tool.
    [journalled] = load_history(store, "one", "read").last.usage_by_step.values()
    assert result.metadata.usage.model_requests == journalled.model_requests == requests
    assert result.metadata.usage.cost_usd == journalled.cost_usd == quota.cost_usd == requests * Decimal("0.02")
    assert sum(Decimal(it.get("settled_usd") or 0) for it in audit_of(result, store)) == quota.cost_usd
    assert quota.reserved_cost_usd == 0


async def test_the_wait_is_no_part_of_an_attempts_own_timeout(store, stall):
    stall.at, sent = is_a_write, []
    options = {"store": store, "gateway": gateway(lambda: sent.append(1), timeout_seconds=0.3)}
    run = asyncio.create_task(run_graph(lambda ctx: current_run().http_sync.post(API).status_code, "go", **options))
    await soon(stall.has_begun.is_set)
    await asyncio.sleep(0.35)
    stall.database.rollback()
    assert output(await run) == 201
    assert sent == [1]


async def test_one_whose_tool_has_timed_out_meanwhile_does_not_begin(store, stall):
    stall.at, acted, has_ended = lambda event: is_a_hold(event) and event.channel == "spend", [], threading.Event()

    def buy():
        try:
            spend(lambda: acted.append(1))
        finally:
            has_ended.set()

    async def step(ctx):
        await Agent(turns(("buy", {})).model, tools=[buy]).run("go")
        return await soon(has_ended.is_set)

    run = asyncio.create_task(run_graph(step, "go", store=store, guards=LoopGuards(tool_timeout_seconds=0.1)))
    await soon(stall.has_begun.is_set)
    await asyncio.sleep(0.2)
    stall.database.rollback()
    assert output(await run)
    assert acted == []
    assert run.result().metadata.usage.cost_usd == 0
