"""Labels, and finding stored runs."""

import asyncio
import itertools

import pytest

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    ExecutionBudget,
    budgeted,
    current_run,
    list_runs,
    list_runs_sync,
    load_run,
    resume_graph,
    run_graph,
    run_graph_sync,
    set_quota,
)
from tests.databases import in_sqlite
from tests.helpers import command, done, plan, soon, step

pytestmark = pytest.mark.anyio


async def as_told(ctx):
    return await current_run().ask("Which?") if ctx.query == "needs_review" else "done"


def named(name):
    return AgentGraph({"worker": as_told}, plan(step("a")), name=name)


async def ids(store, **filters):
    return [it.run_id for it in await list_runs(store=store, **filters)]


async def test_every_set_of_filters_gives_just_the_runs_that_match_the_newest_first(store):
    await set_quota("*", max_cost_usd=1, per="day", store=store)
    values = {
        "outcome": ["ok", "needs_review"],
        "tenant": ["acme", "auth0|1"],
        "graph": ["help", "sales"],
        "labels": [{"user": "u1", "tier": "gold"}, {"user": "u1", "tier": "free"}],
        "conversation_id": ["c1", "c2"],
    }
    runs = {}
    for id, run in enumerate(dict(zip(values, it, strict=True)) for it in itertools.product(*values.values())):
        runs[str(id)], options = run, {name: run[name] for name in ("tenant", "labels", "conversation_id")}
        await run_graph(named(run["graph"]), run["outcome"], store=store, run_id=str(id), **options)
    for choice in itertools.product(*([None, it[-1]] for it in values.values())):
        wanted = {name: value for name, value in zip(values, choice, strict=True) if value}
        matching = [id for id, run in reversed(runs.items()) if all(run[name] == wanted[name] for name in wanted)]
        assert await ids(store, **wanted) == matching
    assert await ids(store, labels={"user": "u2"}) == []


@pytest.mark.parametrize("filters", [{}, {"outcome": "ok"}, {"labels": {"user": "u1"}}])
async def test_pages_have_each_run_once_while_more_arrive(store, filters):
    def add():
        return run_graph(done, "go", store=store, labels={"user": "u1"})

    made, seen = [it.metadata.run_id for it in await asyncio.gather(*(add() for _ in range(11)))], []
    while page := await ids(store, limit=4, before=seen[-1] if seen else None, **filters):
        seen += page
        await add()
    assert sorted(seen) == sorted(made)


async def test_an_inbox_has_what_is_pending_until_it_is_resumed(store):
    assert await list_runs(store=store, outcome="needs_review") == []
    first = await run_graph(as_told, "needs_review", store=store, run_id="one", labels={"user": "u1", "desk": "a"})
    [waiting] = await list_runs(store=store, outcome="needs_review")
    assert waiting.pending == first.handoff.pending
    assert waiting.labels == first.metadata.labels == {"user": "u1", "desk": "a"}
    given = {"budget": ExecutionBudget(), "decisions": {"question-1": ("answer", "17")}, "labels": {"desk": "b"}}
    await resume_graph(as_told, "one", store=store, new_run_id="two", **given)
    assert await ids(store, outcome="needs_review") == []
    second, first = await list_runs(store=store, labels={"user": "u1"})
    assert (first.resumed_as, first.pending, second.resumed_from) == ("two", [], "one")
    assert second.labels == (await load_run("two", store=store)).metadata.labels == {"user": "u1", "desk": "b"}


async def test_a_block_is_listed_while_it_runs(store):
    listing = asyncio.ensure_future(soon(lambda: ids(store, outcome="running", labels={"job": "nightly"})))
    async with budgeted(ExecutionBudget(), store=store, run_id="one", labels={"job": "nightly"}):
        assert await listing == ["one"]
    assert await ids(store, outcome="running") == []


@in_sqlite
def test_the_commands_label_and_list(store, write):
    write("jobs.py", "def count(ctx): return len(ctx.message_history)")
    for count in (0, 2):
        ran = command("run", "jobs.py:count", "go", "--store", store, "--label", "user=a=b", "--conversation-id", "c1")
        assert ran.stdout == f"{count}\n"
    run_graph_sync(as_told, "needs_review", store=store, run_id="waiting")
    labelled = list_runs_sync(store=store, labels={"user": "a=b"})

    def listed(*flags):
        return command("runs", "list", "--store", store, *flags, env={"COLUMNS": "200"}).stdout

    page = listed("--label", "user=a=b", "--before", labelled[0].run_id)
    assert [it.run_id in page for it in labelled] == [
        False,
        True,
    ]
    assert "waiting" not in listed("--conversation-id", "c1")
    assert "question-1" in listed("--outcome", "needs_review")
    assert command("runs", "list", "--store", store, "--label", "user").exit_code == 2


@in_sqlite
@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["user"], "must map names to text"),
        ({"user": 7}, r"labels\['user'\]"),
        ({"user": "a\0"}, r"labels\['user'\]"),
        ({"user": "é" * 129}, "256 bytes"),
        ({"a=b": "c"}, "cannot name a label"),
        ({"a" * 65: "c"}, "cannot name a label"),
        ({f"l{number}": "x" for number in range(21)}, "20 labels"),
    ],
)
async def test_wrong_labels_are_refused(store, labels, cause):
    for call in (run_graph(done, "go", store=store, labels=labels), list_runs(store=store, labels=labels)):
        with pytest.raises(ConfigurationError, match=cause):
            await call
    assert not store.exists()


@in_sqlite
@pytest.mark.parametrize("wrong", [{"outcome": "pending"}, {"limit": 0}, {"limit": 1_001}, {"before": "nothing"}])
async def test_a_wrong_filter_is_refused(store, wrong):
    await run_graph(done, "go", store=store)
    with pytest.raises(ConfigurationError, match=r"outcome must|limit must|no run 'nothing'"):
        await list_runs(store=store, **wrong)
