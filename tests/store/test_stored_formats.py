"""What users stored with any release opens, whole, and can be resumed."""

import json
import shutil
from datetime import date
from decimal import Decimal

import pytest
import temporalio.client

from agent_utilities import (
    ExecutionBudget,
    follow_run,
    list_runs,
    load_conversation,
    load_quota,
    load_run,
    resume_graph,
    run_graph,
)
from agent_utilities.store.sql.address import address_of
from agent_utilities.store.sql.opening import open_store
from agent_utilities.store.sql.schema import MIGRATIONS
from tests.databases import is_postgres, sql
from tests.fleet import Fleet
from tests.helpers import Chain, command, dimension, done, output
from tests.stored_chain import STORES, Quote, Shop, searching
from tests.stored_features import LARGE, PRICES, Library
from tests.stored_writes import Programs

pytestmark = pytest.mark.anyio

RELEASED = 1, 2, 3, 4
ORDERED = Quote(usd="4.50", until=date(2027, 1, 31)), "answer", (3, b"\xff"), b"\x89PNG"


@pytest.fixture(params=RELEASED)
def folder(request, tmp_path):
    return shutil.copytree(STORES / f"format-{request.param}", tmp_path / str(request.param))


@pytest.fixture
def stored(folder, store):
    return opened(folder / "runs.db", store)


def format_of(folder):
    return int(folder.name)


def opened(file, store):
    """The release's own file, or its rows in the tables that it would have made in PostgreSQL."""
    if not is_postgres(store):
        return file
    with (
        open_store(address_of(store), "create", MIGRATIONS[: format_of(file.parent)]) as database,
        database.transaction(),
    ):
        for table in database.tables() - {"agent_utilities_format"}:
            database.insert(table, sql(file, f"SELECT * FROM {table}"))
    return store


def has_all_of(now, then):
    """Later versions may add fields."""
    if isinstance(then, dict):
        return all(has_all_of(now[name], it) for name, it in then.items())
    return len(now) == len(then) and all(map(has_all_of, now, then)) if isinstance(then, list) else now == then


async def test_its_results_load_and_its_logs_verify(folder, stored):
    before = (folder / "runs.db").read_bytes()
    for id, then in json.loads((folder / "results.json").read_text()).items():
        result = (await load_run(id, store=stored)).model_dump(mode="json")
        assert has_all_of(result, then), id
        log = command("audit", "export", id, "--store", stored).stdout
        head, key = then["metadata"]["audit_head"], folder / "test-only.key"
        read = command("audit", "read", "-", "--head", head, "--key", key, input=log)
        first_record = json.loads(read.stdout.splitlines()[0])
        assert first_record["channel"] == "run"
    assert command("quota", "show", "--store", stored).exit_code == 0
    assert (folder / "runs.db").read_bytes() == before


async def test_its_runs_are_listed_before_and_after_it_is_migrated(folder, stored):
    for _ in range(2):
        listed = await list_runs(store=stored)
        assert {it.run_id for it in listed} >= json.loads((folder / "results.json").read_text()).keys()
        for run in (it for it in listed if it.outcome != "running"):  # One is queued for a worker.
            [(_, last)] = [it async for it in follow_run(run.run_id, store=stored)]
            assert run.outcome == last.result.metadata.outcome
            assert (run in await list_runs(store=stored, graph=run.graph, outcome=run.outcome)) != bool(run.resumed_as)
        assert [it.id for run in listed if run.run_id == "killed" for it in run.pending] == ["write-2"]
        assert await list_runs(store=stored, labels={"user": "u1"}) == []
        assert await load_conversation(done, "c1", store=stored) == []
        await run_graph(done, "go", store=stored)


async def test_its_statistics_are_the_same_once_it_is_migrated_and_then_need_no_journal(stored):
    def statistics():
        flags = [], ["--graph", "graph"], ["--limit", 2]
        return [json.loads(command("runs", "stats", "--json", "--store", stored, *it).stdout) for it in flags]

    ended = sql(stored, "SELECT id FROM runs WHERE outcome <> 'cancelled'")
    costs = [(await load_run(id, store=stored)).metadata.usage.cost_usd for (id,) in ended]
    before = statistics()
    assert before[0]["runs"] == len(ended)
    assert Decimal(before[0]["use"]["cost_usd"]["max"]) == max(costs)

    open_store(address_of(stored), "write").close()
    sql(stored, "UPDATE runs SET graph = NULL WHERE outcome = 'ok'")  # As if the migration had been cut short.
    sql(stored, "DELETE FROM journal WHERE run_id IN (SELECT id FROM runs WHERE outcome <> 'ok')")
    assert statistics() == before


async def test_it_is_pruned_of_all_but_what_is_pending(stored):
    def prune(*flags):
        return json.loads(command("runs", "prune", "--older-than=0s", "--json", "--store", stored, *flags).stdout)

    sql(stored, "UPDATE runs SET started_at = started_at - 1e9, lease_until = lease_until - 1e9")
    version = sql(stored, "SELECT version FROM agent_utilities_format")
    foreseen = prune("--dry-run")
    assert sql(stored, "SELECT version FROM agent_utilities_format") == version
    assert prune() == foreseen | {"dry_run": False}
    assert foreseen["deleted"]
    assert "killed" in foreseen["kept"]
    assert {it.run_id for it in await list_runs(store=stored)} == foreseen["kept"].keys()


async def test_a_killed_run_goes_on(folder, stored):
    shop, given = Shop(), {"budget": ExecutionBudget(), "decisions": {"write-2": "happened"}}
    result = await resume_graph(shop.graph, "killed", store=stored, **given, **shop.options)
    assert output(result) == ORDERED
    # From format 4 a nested run is matched by its closure too, and this one's has a client.
    assert shop.ran == ["count"] * (format_of(folder) >= 4)
    assert shop.model.requests == []
    assert shop.remote.seen == ["GET /orders/1"]
    assert result.metadata.total_usage.cost_usd == Decimal("5.06")


async def test_a_half_done_agent_goes_on(stored):
    shop = Shop()
    await resume_graph(shop.graph, "half-done", store=stored, budget=ExecutionBudget(), **shop.options)
    assert shop.ran == ["count"]
    assert len(shop.model.requests) == 1
    assert "page 1" in shop.model.shown()


@pytest.mark.parametrize(
    ("run_id", "decisions", "answer", "sent"),
    [
        ("done", [], list("abc"), ["c"]),
        ("replayed", [], list("abc"), ["c"]),
        ("ambiguous", [("happened", {"got": "found"})], ["a", "found", "c"], ["c"]),
        ("ambiguous", [None, "resend"], ["a", "lost", "c"], ["lost", "c"]),
        ("held-back", ["happened"], ("day 2", "last"), ["last"]),
        ("held-back", ["resend"], ("day 11", "last"), ["day 11", "last"]),
        ("named", [], ("a", "found", "last"), ["last"]),
        ("equal-rows", [None, "happened"], list("aaaa"), ["a", "a"]),
        ("answered-500", [None, "resend"], ["a", "500"], ["500"]),
        ("declared", [None, "happened"], None, []),
        ("replanned", [], "a", []),
        ("retried-tool", [], "done", []),
        ("replaced-agent", [], "done", []),
        ("nested", [], (250, "done"), ["b"]),
        ("decided", [], ["b"], ["b"]),
    ],
)
async def test_its_writes_are_not_sent_again_and_those_that_it_says_too_little_of_go_to_review(
    folder, store, run_id, decisions, answer, sent
):
    programs, stored = Programs(has_faults=False), opened(folder / "writes.db", store)
    runs = Chain(programs.all()[run_id][0], stored, gateway=programs.gateway)
    runs.last = await load_run(run_id, store=stored)
    for decision in decisions or [None]:
        assert runs.last.metadata.outcome != "ok"
        assert programs.sent == []
        await runs.resume(decision, max_cost_usd=None)
    assert output(runs.last) == answer
    assert programs.sent == sent
    # From format 4 a decision takes a step back to the write that it went on without.
    assert programs.ran == ["swallowing"] * (run_id == "decided" and format_of(folder) >= 4)


@pytest.mark.parametrize("folder", RELEASED[2:], indirect=True)
async def test_its_quota_stands_and_its_queued_runs_go_on_in_a_temporal_that_never_had_them(stored, temporal):
    fleet, (model, setup) = (
        Fleet(temporal, stored, await temporalio.client.Client.connect(temporal.address)),
        searching(),
    )
    fleet.add_worker(setup, queue="stored")
    try:
        results = [await fleet.result(id) for id in ("queued", "handed-over")]
    finally:
        await fleet.stop_workers()
    assert [dimension(it) for it in results] == ["model_requests"] * 2
    assert len(model.requests) == 5 + 3
    quota = await load_quota("acme", store=stored)
    assert quota.max_cost_usd == 20
    assert quota.cost_usd + quota.reserved_cost_usd == Decimal("5.2")


@pytest.mark.parametrize("folder", RELEASED[3:], indirect=True)
async def test_its_chat_and_its_default_quota_go_on(folder, store):
    library, stored = Library(), opened(folder / "features.db", store)
    chat = await load_conversation(library.agent, "c1", store=stored, tenant="acme")
    assert [(it.query, it.output) for it in chat] == [("Is it in?", "answer"), (LARGE, "answer")]
    quota = await load_quota("acme", store=stored)
    assert (quota.max_cost_usd, [it.reason for it in quota.adjustments]) == (20, ["A late fee"])

    output(await run_graph(library.agent, "Thanks.", conversation_id="c1", tenant="acme", store=stored, prices=PRICES))
    assert f"Is it in?\nanswer\n{LARGE}\nanswer\nThanks." in library.model.shown()


@pytest.mark.parametrize("folder", RELEASED[3:], indirect=True)
async def test_its_background_run_is_found_followed_and_answered(folder, store):
    library, stored = Library(), opened(folder / "features.db", store)
    [listed] = await list_runs(store=stored, labels={"user": "u1"})
    followed = [event async for _, event in follow_run(listed.run_id, store=stored)]
    assert "lend" in [getattr(it, "step_id", None) for it in followed]
    assert followed[-1].result.metadata.outcome == "needs_review"

    given = {"budget": ExecutionBudget(), "decisions": {listed.pending[0].id: ("answer", 14)}}
    assert output(await resume_graph(library.graph, "asking", store=stored, **given)) == (7, 14, ["short", LARGE])
    assert library.ran == []
