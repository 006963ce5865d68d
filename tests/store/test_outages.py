"""A store that is away for a while: out of reach, read-only or locked."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from decimal import Decimal
from types import SimpleNamespace

import pytest

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    current_run,
    load_quota,
    load_run,
    resume_graph,
    run_graph,
    set_quota,
)
from agent_utilities.store import writer
from agent_utilities.store.sql import outages, sqlite
from agent_utilities.store.sql.address import address_of
from tests.databases import connect, in_postgres, is_postgres, lock, sql
from tests.helpers import chain, dimension, done, output, soon
from tests.servers import Postgres, Wire

pytestmark = pytest.mark.anyio


@pytest.fixture
def hours(monkeypatch):
    """Makes each of the store's pauses between tries last an hour by its clock, and almost no time by ours."""
    slept = []
    clock = SimpleNamespace(
        time=time.time,
        monotonic=lambda: time.monotonic() + 3_600 * len(slept),
        sleep=lambda _: slept.append(time.sleep(0.02)),
    )
    monkeypatch.setattr(writer, "time", clock)
    monkeypatch.setattr(outages, "time", clock)
    monkeypatch.setattr(outages, "_seen_at", {})
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.02)
    return slept


def make_read_only(store):
    sql(store, "ALTER ROLE postgres SET default_transaction_read_only = on")
    ours = "application_name = 'agent-utilities'"
    sql(store, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {ours}")


def make_writable(store):
    with connect(store) as database:
        database.execute("SET default_transaction_read_only = off")
        database.execute("ALTER ROLE postgres RESET default_transaction_read_only")


@pytest.fixture
def outage(store, request):
    """Runs are to use its `store`. A file is locked, and a server is out of reach."""
    with ExitStack() as stack:
        if is_postgres(store):
            stack.callback((wire := Wire(request.getfixturevalue("postgres"))).close)
            yield SimpleNamespace(store=wire.url, begin=wire.go_down, end=lambda: setattr(wire, "is_down", False))
        else:
            database = stack.enter_context(connect(store))
            yield SimpleNamespace(store=store, begin=lambda: lock(database), end=database.rollback)


def buying_as(outage_begins, bought):
    """A step whose write is in flight, inside a block that holds $4, when the outage begins."""

    def order():
        outage_begins()
        bought.append(1)
        return "ordered"

    async def buy(ctx):
        async with current_run().spend("it", max_usd=4) as hold:
            answer = await current_run().write("order", order)
            hold.settle(0.02)
        return answer

    return buy


async def use_of_acme(store):
    quota = await load_quota("acme", store=store)
    return quota.cost_usd, quota.reserved_cost_usd


async def rides_out(store, begin, end, hours):
    await set_quota("acme", max_cost_usd=10, per="total", store=store)
    bought, went_on = [], []
    graph = chain(buy=buying_as(begin, bought), then=lambda ctx: went_on.append(1) or "done")
    run = asyncio.create_task(run_graph(graph, "go", store=store, tenant="acme", run_id="one"))
    try:
        await soon(lambda: len(hours) > 4)
        assert went_on == []
    finally:
        end()
    assert output(await run) == "done"
    assert bought == [1]
    assert (await load_run("one", store=store)).metadata == run.result().metadata
    assert await use_of_acme(store) == (Decimal("0.02"), 0)


async def test_a_run_waits_for_hours_and_keeps_what_it_learned(outage, hours):
    await rides_out(outage.store, outage.begin, outage.end, hours)


@in_postgres
async def test_so_it_does_while_the_server_takes_no_writes(store, hours):
    await rides_out(store, lambda: make_read_only(store), lambda: make_writable(store), hours)


@in_postgres
async def test_a_read_only_server_refuses_new_runs_at_once_and_only_while_it_is_so(store):
    await run_graph(done, "go", store=store, run_id="one")
    make_read_only(store)
    try:
        assert output(await load_run("one", store=store)) == "done"
        with pytest.raises(ConfigurationError, match="read-only"):
            await run_graph(done, "go", store=store)
        await load_run("one", store=store)  # This leaves a read-only connection in the pool.
    finally:
        make_writable(store)
    assert output(await run_graph(done, "go", store=store)) == "done"


@in_postgres
async def test_of_several_hosts_the_one_that_takes_writes_is_read(store):
    await run_graph(done, "go", store=store, run_id="one")
    with closing(Postgres()) as behind:
        make_read_only(behind.url)
        assert output(await load_run("one", store=store.replace("@", f"@127.0.0.1:{behind.port},"))) == "done"


async def test_one_that_finishes_meanwhile_returns_and_is_stored_later(outage, hours):
    await set_quota("acme", max_cost_usd=10, per="total", store=outage.store)
    result = await run_graph(buying_as(outage.begin, []), "go", store=outage.store, tenant="acme", run_id="one")
    assert output(result) == "ordered"
    with pytest.raises(ConfigurationError, match="cannot be used"):
        await run_graph(done, "go", store=outage.store, run_id="refused")
    outage.end()
    assert (await load_run("one", store=outage.store)).metadata == result.metadata
    assert await use_of_acme(outage.store) == (Decimal("0.02"), 0)


async def test_one_that_meets_its_deadline_meanwhile_is_resumed_with_no_doubt(outage, hours):
    await set_quota("acme", max_cost_usd=10, per="total", store=outage.store)
    bought, budget = [], ExecutionBudget(max_duration_seconds=0.7)
    graph = chain(buy=buying_as(outage.begin, bought), then=done)
    result = await run_graph(graph, "go", store=outage.store, tenant="acme", run_id="one", budget=budget)
    assert dimension(result) == "duration"
    outage.end()
    assert output(await resume_graph(graph, "one", store=outage.store, budget=ExecutionBudget())) == "done"
    assert bought == [1]
    assert await use_of_acme(outage.store) == (Decimal("0.02"), 0)


@pytest.mark.only_in("sqlite")
@pytest.mark.parametrize("tenant", [None, "acme"])
async def test_a_call_that_blocks_the_event_loop_waits_only_until_the_deadline(outage, hours, tenant):
    await set_quota("acme", max_cost_usd=10, per="total", store=outage.store)
    bought = []

    def buy(run):
        with run.spend("it", max_usd=1):
            bought.append(1)

    async def step(ctx):
        outage.begin()
        with ThreadPoolExecutor() as pool:
            pool.submit(buy, current_run()).result(20)

    budget = ExecutionBudget(max_duration_seconds=0.3)
    result = await run_graph(step, "go", store=outage.store, tenant=tenant, budget=budget)
    assert dimension(result) == "duration"
    assert result.metadata.usage.duration_seconds < 20
    assert bought == []


@in_postgres
async def test_one_that_was_resumed_meanwhile_writes_nothing_more(store, outage, hours):
    first = await run_graph(lambda ctx: outage.begin() or "first", "go", store=outage.store, run_id="one")
    assert output(first) == "first"
    sql(store, "UPDATE runs SET lease_until = lease_until - 3600")
    second = await resume_graph(lambda ctx: "second", "one", store=store, budget=ExecutionBudget())
    before = [sql(store, f"SELECT * FROM {table} ORDER BY 1, 2") for table in ("runs", "journal", "audit")]
    outage.end()
    assert output(await load_run(second.metadata.run_id, store=outage.store)) == "second"
    assert [sql(store, f"SELECT * FROM {table} ORDER BY 1, 2") for table in ("runs", "journal", "audit")] == before


@in_postgres
async def test_whoever_is_back_first_does_not_take_a_live_run_for_dead(store, postgres, outage, monkeypatch):
    monkeypatch.setattr(outages, "SECONDS_TO_COME_BACK", 1.5)
    run = asyncio.create_task(run_graph(lambda ctx: outage.begin() or "first", "go", store=outage.store, run_id="one"))
    with closing(Wire(postgres)) as other:
        other.go_down()
        with pytest.raises(ConfigurationError, match="cannot be used"):
            await load_run("one", store=other.url)
        await soon(lambda: outages.is_recent(address_of(outage.store)))
        sql(store, "UPDATE runs SET lease_until = lease_until - 3600")
        other.is_down, is_trying = False, threading.Event()
        other.on_send = lambda data: b"SET holder" in data and is_trying.set()
        resume = asyncio.create_task(resume_graph(done, "one", store=other.url, budget=ExecutionBudget()))
        await soon(is_trying.is_set)
        outage.end()
        assert output(await run) == "first"
        with pytest.raises(ConfigurationError, match="still running"):
            await resume
