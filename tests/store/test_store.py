"""The store's file: bad input, failures, privacy and its format."""

import asyncio
import os
import stat
import tempfile
import threading
from pathlib import Path

import pytest
from pydantic_ai import Agent

from agent_utilities import (
    AgentGraph,
    Audit,
    ConfigurationError,
    Credential,
    ExecutionBudget,
    Specialist,
    current_run,
    load_run,
    load_run_sync,
    resume_graph,
    run_graph,
    run_graph_sync,
)
from agent_utilities.store.sql.address import address_of
from agent_utilities.store.sql.database import DatabaseError
from agent_utilities.store.sql.opening import open_store
from agent_utilities.store.sql.schema import MIGRATIONS
from tests.databases import allow_writes, connect, in_sqlite, lock, refuse_writes, remove, sql
from tests.helpers import (
    PRICES,
    Chain,
    Scripted,
    chain,
    command,
    dimension,
    done,
    fan,
    output,
    plan,
    searcher,
    step,
    turns,
)
from tests.kills import processes
from tests.site import API, Page, Remote

pytestmark = pytest.mark.anyio


def rows_of(store):
    return [sql(store, f"SELECT * FROM {table}") for table in ("runs", "journal", "audit")]


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir() if path.is_file()}


async def never(ctx):
    raise AssertionError("It must not start.")


class TestBadInput:
    @staticmethod
    async def newer(store):
        await run_graph(done, "go", store=store, run_id="one")
        sql(store, "UPDATE agent_utilities_format SET version = 99")

    @in_sqlite
    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda path: path.write_text("name,price\n" * 50), "it is not a store"),
            (lambda path: path.write_text("x"), "it is not a store"),
            (lambda path: sql(path, "CREATE TABLE runs (id)"), "it is a database, but not a store"),
            (lambda path: path.mkdir(), "it is not a file"),
            (newer, "a newer version of agent-utilities wrote it, in format 99"),
        ],
    )
    async def test_a_file_that_will_not_do_is_named_and_left_alone(self, store, make, message):
        if asyncio.iscoroutine(making := make(store)):
            await making
        before = contents(store.parent)
        for call in (
            lambda: run_graph(never, "go", store=store),
            lambda: resume_graph(never, "one", store=store, budget=ExecutionBudget()),
            lambda: load_run("one", store=store),
        ):
            with pytest.raises(ConfigurationError, match=f"runs.db.*{message}"):
                await call()
        for words in ("runs list", "runs show one", "runs delete one", "audit export one"):
            ran = command(*words.split(), "--store", store)
            assert ran.exit_code == 2
            assert message in ran.stderr
            assert ran.stdout == ""
        assert contents(store.parent) == before

    @in_sqlite
    async def test_reading_makes_no_store(self, store):
        with pytest.raises(ConfigurationError, match="there is no such file"):
            await resume_graph(never, "one", store=store, budget=ExecutionBudget())
        assert command("runs", "list", "--store", store).exit_code == 2
        assert contents(store.parent) == {}

    async def test_an_unknown_or_reused_id_changes_nothing(self, store):
        await run_graph(done, "go", store=store, run_id="one")
        before = rows_of(store)
        with pytest.raises(ConfigurationError, match="already has a run 'one'"):
            await run_graph(never, "go", store=store, run_id="one")
        with pytest.raises(ConfigurationError, match="has no run \"' OR 1"):
            await load_run("' OR 1 --", store=store)
        with pytest.raises(ConfigurationError, match="has no run"):
            await load_run("%s ? \0", store=store)
        assert rows_of(store) == before

    @in_sqlite
    async def test_a_run_that_is_refused_makes_no_store(self, store):
        with pytest.raises(ConfigurationError, match="must either be set"):
            await run_graph(Agent(), "go", store=store)
        assert contents(store.parent) == {}

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"store": 3}, "must be the path of a SQLite file or a postgresql:// URL, not int"),
            ({"store": ""}, "For no store, pass None"),
            ({"store": ":memory:"}, "For no store, pass None"),
            (
                {"store": "mysql://me:hunter22@db/runs"},
                r"^A mysql:// store is not supported\. Give the path[\w ]+:// URL\.$",
            ),
            ({"audit": Audit()}, "needs store="),
        ],
    )
    async def test_what_is_no_store(self, options, message):
        with pytest.raises(ConfigurationError, match=message):
            await run_graph(never, "go", **options)

    async def test_a_damaged_journal(self, store):
        await run_graph(done, "go", store=store, run_id="one")
        sql(store, "UPDATE journal SET data = '{}' WHERE seq = 2")
        with pytest.raises(ConfigurationError, match="journal of run 'one' is damaged"):
            await load_run("one", store=store)

    async def test_a_store_of_its_own_inside_a_stored_run(self, store):
        result = await run_graph(lambda ctx: run_graph(never, "go", store=store), "go", store=store)
        assert "Drop its store argument" in result.error

    @pytest.mark.skipif(os.name != "posix", reason="It uses POSIX permissions.")
    def test_a_read_only_folder_can_only_be_read(self):
        with tempfile.TemporaryDirectory() as folder:  # Another user cannot reach pytest's own.
            process = processes.Process(target=in_a_read_only_folder, args=(Path(folder),))
            process.start()
            process.join()
            assert process.exitcode == 0


def in_a_read_only_folder(folder):
    run_graph_sync(done, "go", store=folder / "runs.db", run_id="one")
    load_run_sync("one", store=folder / "runs.db")
    (folder / "runs.db").chmod(0o666)
    folder.chmod(0o555)
    if os.geteuid() == 0:
        os.setuid(65534)
    before = contents(folder)
    for name, message in (("runs.db", "read-only"), ("new.db", "permission denied")):
        with pytest.raises(ConfigurationError, match=message):
            run_graph_sync(never, "go", store=folder / name)
    assert output(load_run_sync("one", store=folder / "runs.db")) == "done"
    assert contents(folder) == before


class TestAStoreThatFails:
    @pytest.mark.parametrize("spend", ["step", "model", "tool", "http", "spend", "spend in a thread", "write"])
    @pytest.mark.parametrize("harm", [refuse_writes, remove])
    async def test_nothing_more_is_spent_and_the_work_is_returned(self, store, spend, harm):
        remote, model, spent = Remote(), turns([("break_it", {}), ("act", {})] if spend == "tool" else []), []

        def in_a_thread():
            with current_run().spend("it", max_usd=1):
                spent.append(1)

        async def second(ctx):
            run = current_run()
            if spend == "tool":
                agent = Agent(model.model)
                agent.tool_plain(name="break_it", sequential=True)(lambda: harm(store))
                agent.tool_plain(name="act", sequential=True)(lambda: spent.append(1))
                await agent.run("go")
            harm(store)
            if spend == "model":
                await Agent(model.model).run("go")
            elif spend == "http":
                await run.http.post(API)
            elif spend == "write":
                await run.write("it", lambda: spent.append(1))
            elif spend == "spend":
                async with run.spend("it", max_usd=1):
                    spent.append(1)
            elif spend != "step":
                await asyncio.to_thread(in_a_thread)
            return "kept"

        graph = chain(first=done, second=second, third=lambda ctx: spent.append(1))
        result = await run_graph(graph, "go", store=store, gateway=remote.gateway())
        assert result.metadata.outcome == "error"
        assert spent == []
        assert remote.hits == []
        assert result.handoff.pending == []
        assert len(model.requests) == result.metadata.usage.model_requests == (spend == "tool")
        assert "could not be written" in result.error
        assert result.metadata.usage.cost_usd == 0
        assert result.results.partial_results == {"first": "done"} | ({"second": "kept"} if spend == "step" else {})

    async def test_at_the_very_end_it_is_no_ok_and_the_answer_is_kept(self, store):
        result = await run_graph(lambda ctx: refuse_writes(store) or "answer", "go", store=store)
        assert result.metadata.outcome == "error"
        assert result.results.partial_results == {"main": "answer"}
        exported = command("audit", "export", result.metadata.run_id, "--store", store).stdout
        assert command("audit", "verify", "-", "--head", result.metadata.audit_head, input=exported).exit_code == 0

    async def test_once_it_works_again_the_run_can_be_resumed(self, store):
        async def second(ctx):
            refuse_writes(store)
            try:
                await current_run().write("it", lambda: None)
            finally:
                allow_writes(store)

        runs = Chain(chain(first=done, second=second), store)
        assert "disk is full" in (await runs.run()).error
        runs.graph = chain(first=never, second=done)
        assert output(await runs.resume()) == "done"

    @pytest.mark.parametrize("action", ["spend", "write"])
    async def test_what_waited_for_a_locked_one_does_not_start_past_its_steps_deadline(self, store, action):
        acted, has_ended = [], threading.Event()

        def buy(ctx):
            lock(database)
            threading.Timer(1.3, database.rollback).start()
            try:
                if action == "write":
                    current_run().write("it", lambda: acted.append(1))
                else:
                    with current_run().spend("it", max_usd=1):
                        acted.append(1)
            finally:
                has_ended.set()

        team = {"buy": Specialist(buy, budget=ExecutionBudget(max_duration_seconds=1))}
        graph = AgentGraph(team | {"wait": lambda ctx: has_ended.wait(20)}, plan(step("a", "buy"), step("b", "wait")))
        await run_graph(done, "go", store=store)
        with connect(store) as database:
            assert dimension(await run_graph(graph, "go", store=store)) == "duration"
            assert acted == []

    async def test_a_locked_one_holds_up_neither_the_event_loop_nor_the_deadline(self, store):
        ticks = []

        async def hold(ctx):
            lock(database)
            asyncio.get_running_loop().call_later(0.1, ticks.append, 1)

        await run_graph(done, "go", store=store)
        with connect(store) as database:
            runs = Chain(chain(lock=hold, second=never), store)
            assert dimension(await runs.run(max_duration_seconds=1)) == "duration"
            assert ticks == [1]
            with pytest.raises(ConfigurationError, match="still locked at the deadline"):
                await run_graph(never, "go", store=store, run_id="late", budget=ExecutionBudget(max_duration_seconds=0))
        runs.graph = chain(lock=never, second=done)
        assert output(await runs.resume()) == "done"
        assert sql(store, "SELECT count(*) FROM runs WHERE id = 'late'") == [(0,)]


class TestTheFile:
    @pytest.mark.skipif(os.name != "posix", reason="It uses POSIX permissions.")
    @pytest.mark.parametrize("was_there", [False, True])
    async def test_is_private_with_the_files_beside_it(self, tmp_path, was_there):
        store = tmp_path / "new folder é?#%" / "runs.db"
        if was_there:
            store.parent.mkdir()
            store.touch(0o644)

        def modes(ctx):
            return {path.name: stat.S_IMODE(path.stat().st_mode) for path in store.parent.iterdir()}

        result = await run_graph(modes, "go", store=store)
        assert output(result) == {f"runs.db{it}": 0o600 for it in ("", "-wal", "-shm")}
        assert [path.name for path in store.parent.iterdir()] == ["runs.db"]

    @in_sqlite
    async def test_holds_no_credential_and_nothing_of_a_deleted_run(self, store):
        remote = Remote(lambda hit: Page(body=hit.headers["authorization"].encode()))
        gateway = remote.gateway(credentials={"api": Credential(url=API, headers={"Authorization": "Bearer hunter22"})})
        await run_graph(
            lambda ctx: current_run().http.post(API).text, "my diary", store=store, gateway=gateway, run_id="1"
        )
        assert b"hunter22" not in store.read_bytes()
        assert b"my diary" in store.read_bytes()
        assert command("runs", "delete", "1", "--store", store).exit_code == 0
        assert b"my diary" not in store.read_bytes()

    async def test_is_shared_by_runs_side_by_side(self, store):
        results = await asyncio.gather(*(run_graph(fan(done, 3), "go", store=store) for _ in range(40)))
        stored = [await load_run(it.metadata.run_id, store=store) for it in results]
        assert [it.metadata for it in stored] == [it.metadata for it in results]
        assert {it.metadata.outcome for it in stored} == {"ok"}

    async def test_grows_in_proportion_to_a_conversation(self, tmp_path):
        sizes = []
        for count in (20, 80):
            model = Scripted(lambda turn, count=count: [("search", {"page": turn})] if turn < count else "found")
            output(
                await run_graph(
                    searcher(model.model),
                    "go",
                    store=tmp_path / str(count),
                    prices=PRICES,
                    budget=ExecutionBudget(max_cost_usd=None),
                )
            )
            sizes += sql(tmp_path / str(count), "SELECT sum(length(data)) FROM journal")[0]
        after_20_turns, after_80_turns = sizes
        assert after_80_turns < 4.1 * after_20_turns

    async def test_is_migrated_whole_or_not_at_all(self, store):
        await run_graph(done, "go", store=store, run_id="one")
        added = "ALTER TABLE audit ADD COLUMN note TEXT"
        with pytest.raises(DatabaseError, match="nowhere"):
            open_store(address_of(store), "write", [*MIGRATIONS, [added, "DELETE FROM nowhere"]])
        assert output(await load_run("one", store=store)) == "done"
        for _ in range(2):
            open_store(address_of(store), "write", [*MIGRATIONS, [added]]).close()
        rows = sql(store, "SELECT DISTINCT run_id, note, version FROM audit, agent_utilities_format")
        assert rows == [("one", None, len(MIGRATIONS) + 1)]
