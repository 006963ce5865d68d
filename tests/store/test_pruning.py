"""`runs prune`."""

import asyncio
import json
import sys

import pytest
from pydantic_ai import Agent

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    current_run,
    load_conversation,
    load_quota,
    resume_graph,
    resume_graph_sync,
    run_graph,
    run_graph_sync,
    set_quota,
)
from agent_utilities.cli.runs import app
from agent_utilities.store.writer import wait_for_endings
from tests.databases import connect, in_postgres, in_sqlite, sql
from tests.helpers import broken, command, done, output

pytestmark = pytest.mark.anyio

NOTHING = ExecutionBudget(max_node_transitions=0)


def age(store, days, where="1 = 1"):
    wait_for_endings()
    earlier = ", ".join(f"{it} = {it} - {days * 86_400}" for it in ("started_at", "lease_until"))
    sql(store, f"UPDATE runs SET {earlier} WHERE {where}")


def die_before(store, run_id, kind):
    """Leave a run as if its process had died just before the first entry of this kind."""
    first = f"SELECT MIN(seq) FROM journal WHERE run_id = '{run_id}' AND kind = '{kind}'"
    sql(store, f"DELETE FROM journal WHERE run_id = '{run_id}' AND seq >= ({first})")
    sql(store, f"UPDATE runs SET outcome = NULL WHERE id = '{run_id}'")


def prune(store, *words, older_than="30d"):
    return json.loads(command("runs", "prune", "--older-than", older_than, "--store", store, "--json", *words).stdout)


def left(store):
    return {id for (id,) in sql(store, "SELECT id FROM runs")}


async def test_a_chain_goes_whole_by_its_last_activity(store):
    for first in ("old", "resumed lately"):
        await run_graph(done, "go", store=store, run_id=first, budget=NOTHING, labels={"user": "u1"})
        await resume_graph(done, first, store=store, new_run_id=f"{first} 2", budget=ExecutionBudget())
    await run_graph(done, "go", store=store, run_id="long")
    age(store, 31, "id <> 'resumed lately 2'")
    sql(store, "UPDATE runs SET lease_until = lease_until + 2 * 86400 WHERE id = 'long'")
    everything = left(store)

    assert prune(store, "--dry-run") == {"dry_run": True, "deleted": ["old", "old 2"], "kept": {}}
    assert prune(store, older_than="5w")["deleted"] == []
    assert left(store) == everything
    pruned = command("runs", "prune", "--older-than", "720h", "--store", store)
    assert pruned.stdout == "Deleted old\nDeleted old 2\n"
    assert left(store) == {"resumed lately", "resumed lately 2", "long"}
    for table in ("journal", "audit", "labels"):
        assert sql(store, f"SELECT * FROM {table} WHERE run_id LIKE 'old%'") == []


async def test_what_is_pending_or_not_known_is_kept(store):
    async def asks(ctx):
        await (current_run().approve("Mail it") if ctx.query == "approval" else current_run().ask("How many?"))

    async def writes(ctx):
        await current_run().write("order", lambda: 1 / 0)

    for id in ("approval", "question", "decided", "died asking"):
        await run_graph(asks, id, store=store, run_id=id)
    decisions = {"question-1": ("answer", "4")}
    await resume_graph(asks, "decided", store=store, new_run_id="2", budget=ExecutionBudget(), decisions=decisions)
    await run_graph(writes, "go", store=store, run_id="write")
    await resume_graph(writes, "write", store=store, new_run_id="undecided", budget=NOTHING)
    for id in ("failed", "died", "damaged", "queued"):
        await run_graph(broken, "go", store=store, run_id=id)
    age(store, 31)
    for id in ("died", "died asking", "queued"):
        die_before(store, id, "closing")
    sql(store, "UPDATE runs SET queue = 'jobs', holder = NULL WHERE id = 'queued'")
    sql(store, "UPDATE journal SET data = '{' WHERE run_id = 'damaged'")

    pruned = prune(store)
    assert set(pruned["deleted"]) == {"decided", "2", "failed", "died"}
    assert set(pruned["kept"]) == left(store)
    assert left(store) == {"approval", "question", "died asking", "write", "undecided", "damaged", "queued"}
    assert pruned["kept"]["write"] == "run 'undecided' has 1 pending, such as 'write-1'"


async def test_a_live_run_is_kept_at_any_age(store):
    result = await run_graph(lambda ctx: prune(store, older_than="0s"), "go", store=store, run_id="live")
    assert output(result)["deleted"] == []
    assert left(store) == {"live"}


async def test_a_tenants_totals_stay_and_so_does_a_run_with_an_open_hold(store):
    async def buy(ctx):
        async with current_run().spend("thing", max_usd=3) as hold:
            at_its_death.update({table: sql(store, f"SELECT * FROM {table}") for table in ("holds", "quotas")})
            hold.settle(2)

    at_its_death = {}
    await set_quota("acme", max_cost_usd=100, per="total", store=store)
    for id in ("paid", "holding"):
        await run_graph(buy, id, store=store, run_id=id, tenant="acme")
    age(store, 31)
    die_before(store, "holding", "spent")
    sql(store, "DELETE FROM quotas")
    for table, [row] in at_its_death.items():
        sql(store, f"INSERT INTO {table} VALUES {tuple(row)}")
    before = await load_quota("acme", store=store)

    assert prune(store)["deleted"] == ["paid"]
    assert await load_quota("acme", store=store) == before
    assert before.cost_usd == 5


async def test_a_conversation_in_use_keeps_its_old_turns(store):
    agent = Agent("test")
    for id in ("busy 1", "busy 2", "idle 1", "idle 2"):
        await run_graph(agent, id, store=store, run_id=id, conversation_id=id.split()[0])
    age(store, 31, "id <> 'busy 2'")

    assert prune(store)["deleted"] == ["idle 1", "idle 2"]
    assert [it.query for it in await load_conversation(agent, "busy", store=store)] == ["busy 1", "busy 2"]
    assert await load_conversation(agent, "idle", store=store) == []
    assert not [it for it in sql(store, "SELECT * FROM turns") if "idle" in str(it)]


@pytest.mark.parametrize("conversation_id", [None, "c1"], ids=["resume", "new turn"])
async def test_what_is_used_between_being_found_and_deleted_is_kept(store, conversation_id, monkeypatch):
    class Output(list):
        """A reader of the command's output, who goes on with a run on seeing the first line."""

        def writelines(self, lines):
            if not self and conversation_id:
                run_graph_sync(done, "go", store=store, run_id="new", conversation_id=conversation_id)
            elif not self:
                resume_graph_sync(done, "old", store=store, new_run_id="new", budget=ExecutionBudget())
            self.extend(lines)

        def flush(self):
            pass

    await run_graph(done, "go", store=store, run_id="old", budget=NOTHING, conversation_id=conversation_id)
    await run_graph(broken, "go", store=store, run_id="damaged")
    age(store, 31)
    sql(store, "UPDATE journal SET data = '{' WHERE run_id = 'damaged'")
    monkeypatch.setattr(sys, "stdout", lines := Output())
    await asyncio.to_thread(app, ["prune", "--older-than=30d", f"--store={store}"], standalone_mode=False)

    assert lines[-1] == "Kept old: it has just been used\n"
    assert left(store) == {"old", "new", "damaged"}


@in_postgres
async def test_a_run_that_a_resume_has_locked_is_not_waited_for(store):
    await run_graph(done, "go", store=store, run_id="old", budget=NOTHING)
    age(store, 31)
    with connect(store) as resuming:
        resuming.execute("BEGIN; UPDATE runs SET holder = NULL")
        assert list(prune(store)["kept"]) == ["old"]
        resuming.rollback()
    assert prune(store)["deleted"] == ["old"]
    with pytest.raises(ConfigurationError, match="has no run 'old'"):
        await resume_graph(done, "old", store=store, budget=ExecutionBudget())


@in_sqlite
async def test_it_goes_through_more_than_a_page(store):
    await run_graph(done, "go", store=store, run_id="new")
    rows = ", ".join(f"('r{n}', 'r{n}', {n // 7}, 9, '', 'ok')" for n in range(450))
    sql(store, f"INSERT INTO runs (id, root_id, started_at, lease_until, objective, outcome) VALUES {rows}")
    assert len(prune(store)["deleted"]) == 450
    assert left(store) == {"new"}


@pytest.mark.parametrize("given", ["30", "3m", "-1d", "nand", "", "1e999d"])
def test_an_age_needs_a_number_and_a_plain_unit(given):
    refused = command("runs", "prune", f"--older-than={given}")
    assert refused.exit_code == 2
    assert "as in 30d" in refused.stderr
