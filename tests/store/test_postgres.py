"""What only a store in PostgreSQL meets: a network, passwords, restarts and other people's tables."""

import asyncio
import re
import sys
import threading
import time
from decimal import Decimal

import pytest
from pydantic_ai import Agent

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    current_run,
    load_quota,
    load_run,
    load_run_sync,
    resume_graph,
    run_graph,
    run_graph_sync,
    set_quota,
)
from tests.databases import in_postgres, sql
from tests.helpers import PRICES, Scripted, chain, command, dimension, done, output, search_forever, searcher, soon
from tests.kills import processes
from tests.provider import Say
from tests.servers import Wire, free_port

pytestmark = [pytest.mark.anyio, in_postgres]


@pytest.fixture
def wire(postgres):
    yield (wire := Wire(postgres))
    wire.close()


async def buy(ctx):
    async with current_run().spend("it", max_usd=0.5) as hold:
        hold.settle(0.25)
    return "bought"


def start_together(store, together):
    run_graph_sync(done, "Warm up, and connect, so that they reach the schema at one moment.")
    with pytest.raises(ConfigurationError, match="it is empty"):
        load_run_sync("one", store=store)
    together.wait()
    output(run_graph_sync(done, "go", store=store))


def test_processes_that_start_together_make_the_tables_once(store, start):
    together = processes.Barrier(6)
    for process in [start(start_together, store, together) for _ in range(6)]:
        process.join()
        assert process.exitcode == 0
    assert sql(store, "SELECT count(*) FROM runs, agent_utilities_format") == [(6,)]


async def test_it_keeps_to_its_own_schema_and_needs_no_other_right(store, postgres):
    sql(store, "CREATE TABLE public.runs (mine text); CREATE USER plain PASSWORD 'p@ss/word'")
    sql(store, "CREATE SCHEMA agent_utilities AUTHORIZATION plain")
    result = await run_graph(done, "go", store=f"postgres://plain:p%40ss%2Fword@127.0.0.1:{postgres.port}/postgres")
    assert output(result) == "done"
    assert sql(store, "SELECT * FROM public.runs") == []
    sql(store, "DROP TABLE public.runs")


async def test_one_that_is_empty_or_newer_is_refused_and_left_alone(store):
    with pytest.raises(ConfigurationError, match="it is empty"):
        await load_run("one", store=store)
    assert sql(store, "SELECT 1 FROM pg_namespace WHERE nspname = 'agent_utilities'") == []
    await run_graph(done, "go", store=store)
    sql(store, "UPDATE agent_utilities_format SET version = 99")
    with pytest.raises(ConfigurationError, match="a newer version"):
        await run_graph(done, "go", store=store)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://postgres:secret@127.0.0.1:PORT/postgres", "password authentication failed"),
        ("postgresql://postgres@127.0.0.1:PORT/postgres?password=secret", "password authentication failed"),
        ("postgresql://postgres:secret@127.0.0.1:CLOSED/postgres", "Connection refused"),
        ("postgresql://postgres:my@secret@127.0.0.1:PORT/postgres", "percent-encode"),
        ("postgresql://postgres:secret/too@127.0.0.1:PORT/postgres", "percent-encode"),
        ("postgresql://postgres:%secret@127.0.0.1:PORT/postgres", "percent-encode"),
        ("postgresql://postgres:secret@127.0.0.1:PORT/postgres?colour=red", "libpq's options"),
        ("postgresql:/postgres:secret@127.0.0.1:PORT/postgres", "is not valid"),
        ('"postgresql://postgres:secret@127.0.0.1:PORT/postgres"', "no quotes"),
        ("host=127.0.0.1 port=PORT password=secret", "is not valid"),
        ("postgresql://127.0.0.1:PORT?password=my@secret", "percent-encode"),
    ],
)
async def test_one_that_cannot_be_reached_spends_nothing_and_shows_no_password(postgres, url, message):
    url, model = url.replace("PORT", str(postgres.port)).replace("CLOSED", str(free_port())), Scripted(lambda turn: "a")
    with pytest.raises(ConfigurationError, match=message) as refusal:
        await run_graph(Agent(model.model), "go", store=url, tenant="acme")
    listed = command("runs", "list", "--store", url)
    assert model.requests == []
    assert listed.exit_code == 2
    assert "secret" not in f"{refusal.value} {listed.output}"


def test_the_printed_commands_have_no_password(store, postgres):
    words = "run", "tests.helpers:done", "go", "--max-node-transitions", "0"
    given, in_the_variable = command(*words, "--store", store), command(*words, env={"AGENT_UTILITIES_STORE": store})
    without_password = store.replace(f":{postgres.PASSWORD}", "")
    assert f"--store {without_password}\n" in given.stderr
    assert in_the_variable.exit_code == 3
    assert "--store" not in in_the_variable.stderr


async def test_without_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "agent_utilities.store.sql.postgres", raising=False)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigurationError, match=r"pip install '\.\[postgres\]'"):
        await run_graph(done, "go", store=f"postgresql://127.0.0.1:{free_port()}/runs")


async def test_many_readers_share_a_few_connections(store):
    await run_graph(done, "go", store=store, run_id="one")
    loaded = await asyncio.gather(*(load_run("one", store=store) for _ in range(150)))  # The server allows 100.
    assert {output(it) for it in loaded} == {"done"}


async def test_a_restart_during_runs_loses_nothing_and_breaks_no_cap(store, postgres, provide):
    await set_quota("acme", max_cost_usd=0.5, per="total", store=store)
    provider = provide(lambda seen: time.sleep(0.05) or search_forever(seen, reasoning=800))
    graph = chain(first=done, search=searcher(provider.model(settings={"max_tokens": 1_000})))
    budget = ExecutionBudget(max_cost_usd=0.1)
    runs = asyncio.gather(*(run_graph(graph, "go", store=store, tenant="acme", budget=budget) for _ in range(6)))
    for requests, mode in ((8, "immediate"), (30, "fast")):
        await soon(lambda requests=requests: len(provider.requests) >= requests)
        committed = set(await asyncio.to_thread(sql, store, "SELECT * FROM journal"))
        await asyncio.to_thread(postgres.stop, mode)
        try:
            await asyncio.sleep(0.5)  # For what was on record already to leave.
            sent = len(provider.requests)
            await asyncio.sleep(0.5)
            assert len(provider.requests) == sent
            assert not runs.done()
        finally:
            await asyncio.to_thread(postgres.start)
        assert committed <= set(sql(store, "SELECT * FROM journal"))

    results, quota = await runs, await load_quota("acme", store=store)
    assert {dimension(it) for it in results} <= {"cost_usd", "tenant_quota"}
    assert max(it.metadata.usage.cost_usd for it in results) <= Decimal("0.1")
    assert 0.48 < provider.usd() <= 0.5
    assert float(quota.cost_usd) == pytest.approx(provider.usd())
    assert quota.cost_usd == sum(it.metadata.usage.cost_usd for it in results)
    assert quota.reserved_cost_usd == 0
    for result in results:
        id, head = result.metadata.run_id, result.metadata.audit_head
        assert (await load_run(id, store=store)).metadata == result.metadata
        log = command("audit", "export", id, "--store", store).stdout
        assert command("audit", "verify", "-", "--head", head, input=log).exit_code == 0


async def test_every_commit_can_lose_its_answer_and_nothing_is_doubled(store, wire):
    await set_quota("acme", max_cost_usd=1, per="total", store=store)
    is_writing, dropped = False, []

    def drop_every_other_commit(data):
        nonlocal is_writing
        is_writing = b"READ COMMITTED" in data or (is_writing and b"BEGIN" not in data)
        if is_writing and data.endswith(b"COMMIT\0"):
            dropped.append(len(dropped) % 2 == 0)
            return "drop" if dropped[-1] else None
        return None

    wire.on_send, graph = drop_every_other_commit, chain(a=buy, b=buy)
    first = await run_graph(graph, "go", store=wire.url, tenant="acme", budget=ExecutionBudget(max_node_transitions=1))
    second = await resume_graph(graph, first.metadata.run_id, store=wire.url, budget=ExecutionBudget())
    quota = await load_quota("acme", store=store)
    assert dimension(first) == "node_transitions"
    assert output(second) == "bought"
    assert sum(dropped) > 8
    assert quota.cost_usd == Decimal("0.5")
    assert quota.reserved_cost_usd == 0
    assert (await load_run(second.metadata.run_id, store=store)).metadata == second.metadata


async def test_a_grant_whose_answer_was_lost_still_knows_what_cut_the_reply(store, wire, provide):
    await set_quota("acme", max_cost_usd=1, per="total", store=store)
    others_hold, seen = asyncio.Event(), set()

    async def hold(ctx):
        async with current_run().spend("it", max_usd=0.95) as hold:
            others_hold.set()
            await soon(lambda: provider.requests)
            hold.settle(0.85)

    def drop_each_grant_once(data):
        grants = set(re.findall(rb"INSERT INTO holds VALUES \('([\w-]+)'.*\"ask\": null", data)) - seen
        seen.update(grants)
        return grants and "drop"

    wire.on_send, provider = drop_each_grant_once, provide(lambda seen: Say("word " * 20_000))
    other = asyncio.create_task(run_graph(hold, "go", store=store, tenant="acme"))
    await others_hold.wait()
    result = await run_graph(Agent(provider.model()), "go", store=wire.url, tenant="acme")
    await other
    assert dimension(result) == "tenant_quota"
    assert len(provider.requests) == 2
    assert len(seen) == 2


async def test_a_process_that_stalls_with_a_tenants_lock_does_not_keep_it(store, wire):
    await set_quota("acme", max_cost_usd=1, per="total", store=store)
    has_the_lock = threading.Event()
    wire.on_send = lambda data: b"INSERT INTO holds" in data and (has_the_lock.set() or "freeze")
    stalled = asyncio.create_task(run_graph(buy, "go", store=wire.url, tenant="acme"))
    await soon(has_the_lock.is_set)
    assert output(await run_graph(buy, "go", store=store, tenant="acme")) == "bought"
    wire.thaw.set()
    assert output(await stalled) == "bought"
    assert (await load_quota("acme", store=store)).cost_usd == Decimal("0.5")


async def test_a_large_result_gets_the_time_that_it_needs_to_arrive(store, wire):
    is_slow = iter([True])
    wire.on_send = lambda data: b"xxxx" in data and next(is_slow, False) and time.sleep(2.5)
    result = await run_graph(lambda ctx: "x" * 500_000, "go", store=wire.url)
    assert len(output(result)) == 500_000
    assert wire.connections == 1


async def test_one_that_goes_silent_spends_nothing_and_keeps_the_deadline(store, wire):
    await set_quota("acme", max_cost_usd=10, per="total", store=store)
    model = Scripted(lambda turn: "answer")

    async def ask(ctx):
        wire.on_send = lambda data: "freeze"
        return await Agent(model.model).run("go")

    budget = ExecutionBudget(max_duration_seconds=1.5)
    result = await run_graph(chain(a=done, b=ask), "go", store=wire.url, tenant="acme", budget=budget, prices=PRICES)
    assert dimension(result) == "duration"
    assert model.requests == []
    assert result.metadata.usage.cost_usd == 0
    wire.thaw.set()
    stored = await load_run(result.metadata.run_id, store=wire.url)
    assert stored.results.partial_results == {"a": "done"}
