"""What journalling costs in time and disk, and what 200 kills do. Prints reports/store.md."""

import asyncio
import gc
import os
import platform
import sqlite3
import statistics
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

import pydantic_ai
from pydantic_ai import Agent

from agent_utilities import AgentGraph, ExecutionBudget, Plan, Step, StepContext, run_graph
from tests import kills
from tests.helpers import PRICES, Scripted

STEPS, ROUNDS, KILLS = 200, 41, 200
UNLIMITED = ExecutionBudget(**dict.fromkeys(ExecutionBudget.model_fields))

Work = Callable[[], Awaitable[None]]


class Count(TypedDict):
    n: int


def our_chain(steps: int, store: Path) -> Work:
    async def add(ctx: StepContext) -> int:
        return sum(ctx.inputs.values()) + 1

    plan = Plan(steps=[Step(id=f"s{i}", specialist="add", task="", needs=[f"s{i - 1}"][:i]) for i in range(steps)])
    graph = AgentGraph({"add": add}, plan)

    async def run() -> None:
        assert (
            await run_graph(graph, "go", budget=ExecutionBudget(max_node_transitions=steps), store=store)
        ).results.output == steps

    return run


def our_conversation(turns: int, store: Path) -> Work:
    async def search(page: int) -> str:
        return f"Page {page}: " + "nothing of note here. " * 10

    async def run() -> None:
        model = Scripted(lambda turn: [("search", {"page": turn})] if turn < turns else "found").model
        result = await run_graph(Agent(model, tools=[search]), "go", budget=UNLIMITED, prices=PRICES, store=store)
        assert result.results.output == "found"

    return run


def their_chain(node: Callable[[Count], Any], checkpointer: Any) -> Any:
    from langgraph.graph import StateGraph

    graph = StateGraph(Count).add_sequence([(f"s{i}", node) for i in range(STEPS)])
    return graph.set_entry_point("s0").compile(checkpointer=checkpointer)


def their_options() -> dict[str, Any]:
    return {
        "config": {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 2 * STEPS},
        "durability": "sync",
    }


async def seconds(work: Work) -> float:
    gc.collect()
    started = time.perf_counter()
    await work()
    return time.perf_counter() - started


async def row(title: str, ours: Work, theirs: Work) -> str:
    await ours(), await theirs()  # Warm up.
    pairs = [(await seconds(ours), await seconds(theirs)) for _ in range(ROUNDS)]
    low, ratio, high = statistics.quantiles([a / b for a, b in pairs], n=4)
    a, b = (statistics.median(side) / STEPS * 1e6 for side in zip(*pairs, strict=True))
    return f"| {title} | {a:,.0f} µs | {b:,.0f} µs | **{ratio:.2f}** | {low:.2f} to {high:.2f} | 0.60 |"


async def speed(folder: Path) -> str:
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async def add(state: Count) -> Count:
        return {"n": state["n"] + 1}

    ours = our_chain(STEPS, folder / "ours.db")
    async with AsyncSqliteSaver.from_conn_string(str(folder / "async.db")) as saver:
        awaited = their_chain(add, saver)

        async def ainvoke() -> None:
            assert (await awaited.ainvoke({"n": 0}, **their_options()))["n"] == STEPS

        first = await row("`ainvoke`, `AsyncSqliteSaver`", ours, ainvoke)
    with SqliteSaver.from_conn_string(str(folder / "blocking.db")) as saver:
        blocking = their_chain(lambda state: {"n": state["n"] + 1}, saver)

        async def invoke() -> None:
            assert blocking.invoke({"n": 0}, **their_options())["n"] == STEPS

        return "\n".join([first, await row("`invoke`, `SqliteSaver`", ours, invoke)])


async def growth(folder: Path) -> str:
    await our_chain(1, folder / "empty.db")()
    empty, rows = (folder / "empty.db").stat().st_size, []
    for name, work, lengths in (
        ("steps", our_chain, (200, 2_000, 20_000)),
        ("turns", our_conversation, (50, 200, 800)),
    ):
        first = None
        for length in lengths:
            await work(length, store := folder / f"{name}-{length}.db")()
            each = (store.stat().st_size - empty) / length
            first = first or each
            rows.append(
                f"| {length:,} {name} | {store.stat().st_size / 1e6:,.2f} MB | {each:,.0f} | {each / first:.2f} |"
            )
    return "\n".join(rows)


def crashes(folder: Path) -> str:
    trials: list[kills.Trial] = []
    while (missing := KILLS - sum(it.kills for it in trials)) > 0:
        (batch := folder / f"from-{len(trials)}").mkdir()
        trials += kills.trials(batch, range(len(trials), len(trials) + min((missing + 1) // 2, 50)))
    figures = {
        "Kills": sum(it.kills for it in trials),
        "Chains of runs, all of which ended `ok`": len(trials),
        "Writes that the server received": sum(it.received.total() for it in trials),
        "Writes that it received twice": sum(times > 1 for it in trials for times in it.received.values()),
        "Finished steps that ran again": sum(it.finished_steps_run_again for it in trials),
        "Writes left ambiguous that had arrived": sum(arrived for it in trials for arrived in it.ambiguous.values()),
        "Writes left ambiguous that had not": sum(not arrived for it in trials for arrived in it.ambiguous.values()),
        "Runs that left an estimated charge": sum(it.estimated_charges for it in trials),
        "Model requests that were in flight, and were made again": sum(it.replies_asked_again for it in trials),
        "Tool calls that were cut off before their write, and were barred": sum(len(it.barred_tools) for it in trials),
    }
    return "\n".join(f"| {name} | {figure:,} |" for name, figure in figures.items())


def main() -> None:
    pydantic_ai.BANNER_ENABLED = False
    os.environ.update(LANGSMITH_TRACING="false", PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        times, sizes, killed = asyncio.run(speed(folder)), asyncio.run(growth(folder)), crashes(folder)
    print(f"""\
# The store

## A journalled step

| Against LangGraph's | Ours | Theirs | Ratio | Middle half of the ratios | Target |
|---|---|---|---|---|---|
{times}

The first row is like for like: neither side blocks its event loop. In the second, LangGraph blocks its caller instead.
Nearly half of our time is the commit. The rest is the step, its records, and waking the writer's thread and the loop.

## Growth

| One run of | File | Bytes for each | Against the shortest |
|---|---|---|---|
{sizes}

## Kills

| | Count |
|---|---|
{killed}

## Method

```sh
uv run --group peers python -m benchmarks.store > reports/store.md
```

A step is one of a chain of {STEPS} that each add 1. Both sides run in turn, {ROUNDS} times, in one process, and the
times are medians of wall time. LangGraph has `durability="sync"`. Both commit before each step, to a write-ahead log
with `synchronous=FULL` on one disk. Ours includes the audit log, and opening and closing the store for each run.

Growth is the file's size, less that of a store with one step. A turn is one reply and one tool result of 230 bytes.

The kills are those of `tests/kills.py`. A run has three lanes of two function steps with two POSTs each, beside an
agent whose tool makes three more. Its process gets SIGKILL after a seeded delay, and so does the one that resumes it;
a third finishes it. Ambiguous writes are decided by asking the server. A step counts as finished once the store shows
it so, which is checked against its dependants' starts. The delays repeat from run to run, but not what they interrupt.

Measured on {os.cpu_count()} cores ({platform.machine()}, {platform.system()}), Python {platform.python_version()}, \
SQLite {sqlite3.sqlite_version}, LangGraph {version("langgraph")}.""")


if __name__ == "__main__":
    main()
