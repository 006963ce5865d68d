"""Prints reports/interfaces.md."""

import asyncio
import gc
import logging
import sqlite3
import statistics
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from agent_utilities import finish_background_runs, run_graph
from benchmarks.interfaces import in_a_run, stored, watched
from benchmarks.interfaces.inputs import Prepare, chain
from benchmarks.measuring import machine

ROUNDS = 3


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    usual: int
    prepare: Prepare
    baseline: Prepare | None = None
    baseline_title: str = ""


BARE, STORED = "bare pydantic-ai", "`run_graph` with a store"
TABLES = {
    "In a run": [
        Row("`budgeted`, around an agent", "agent runs", 10, in_a_run.in_a_block(in_a_run.agent_runs), in_a_run.agent_runs, BARE),
        Row("`budgeted`, around the OpenAI SDK", "requests", 10, in_a_run.in_a_block(in_a_run.sdk_requests), in_a_run.sdk_requests, "the bare SDK"),
        Row("`detached`", "tasks", 100, in_a_run.detached_tasks),
        Row("`once`, stored", "values", 50, in_a_run.once),
        Row("`write`, stored", "writes", 50, in_a_run.named_writes),
        Row("A resume that retraces", "writes", 20, in_a_run.retraced_writes),
        Row("A mapped function, stored", "items", 100, in_a_run.mapped_functions),
        Row("A mapped agent", "items", 20, in_a_run.mapped_agents, in_a_run.agent_runs, BARE),
        Row("Typed arguments, and a retry each", "steps", 20, in_a_run.steps_with_arguments_and_a_retry),
        Row("Condensing", "findings of 1 KB", 500, in_a_run.condensing),
        Row("`ask`, and the resume that answers", "questions", 10, in_a_run.questions),
    ],
    "With a store": [
        Row("A resume before the last step", "steps", 50, stored.resume_of_steps, stored.steps, "running them"),
        Row("A resume before the last tool call", "tool calls", 10, stored.resume_of_a_tool_loop),
        Row("A chat's next turn", "earlier turns", 20, stored.chat_turn, stored.bare_chat_turn, f"{BARE}, history in memory"),
        Row("`load_conversation`", "turns", 20, stored.reading_a_chat),
        Row("`list_runs` by label", "runs, of ten times as many", 20, stored.listing_by_label),
        Row("`list_runs` that need review", "runs, of ten times as many", 20, stored.listing_what_waits),
        Row("`runs stats`", "runs", 200, stored.statistics),
        Row("`runs prune`", "runs", 200, stored.pruning),
        Row("`adjust_quota`", "corrections", 10, stored.adjustments),
        Row("The default quota", "tenants' runs at once", 10, stored.tenants_of_the_default_quota, stored.runs_at_once, "no tenants"),
    ],
    "Streamed, followed and served": [
        Row("`stream_graph`", "steps", 50, watched.streamed_steps, watched.unwatched_steps, "`run_graph`"),
        Row("`RunStream.text`", "pieces of text", 500, watched.streamed_text, watched.bare_streamed_text, BARE),
        Row("`start_graph` and `follow_run`", "steps", 50, watched.followed_steps, stored.steps, STORED),
        Row("The same, for many runs", "runs at once", 10, watched.followed_runs, stored.runs_at_once, STORED),
        Row("The same, with many followers", "followers", 10, watched.followers),
        Row("`follow_run` of a run that has ended", "steps", 50, watched.following_an_ended_run),
        Row("`cancel_run`", "finished steps", 50, watched.cancelling),
        Row("`/invocations`, JSON", "steps", 50, watched.served_steps, stored.steps, STORED),
        Row("`/invocations`, events", "steps", 50, watched.served_events, stored.steps, STORED),
        Row("`/invocations`, many callers", "runs at once", 10, watched.served_runs, stored.runs_at_once, STORED),
        Row("`/chat/vercel`", "pieces of text", 500, watched.front_end("vercel"), watched.bare_front_end("vercel"), "pydantic-ai's adapter"),
        Row("`/chat/ag-ui`", "pieces of text", 500, watched.front_end("ag-ui"), watched.bare_front_end("ag-ui"), "pydantic-ai's adapter"),
    ],
}  # fmt: skip


@dataclass(frozen=True)
class Seconds:
    cpu: float
    wall: float


async def measure(prepare: Prepare, size: int, folder: Path) -> Seconds:
    store = folder / f"{uuid.uuid4().hex}.db"
    await run_graph(chain(1), "go", store=store)  # Making its tables is no part of any row.
    work = await prepare(size, store)
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    await work()
    wall = time.perf_counter() - wall
    await finish_background_runs()
    taken = Seconds(time.process_time() - cpu, wall)
    store.unlink()
    return taken


async def line(row: Row, folder: Path) -> str:
    async def times(prepare: Prepare | None, *sizes: int) -> list[Seconds]:
        return [await measure(prepare, size, folder) for size in sizes] if prepare else []

    def ms(seconds: list[float]) -> str:
        return f"{statistics.median(seconds) * 1_000:,.1f} ms"

    def ratio(ours: tuple[Seconds, ...], theirs: tuple[Seconds, ...]) -> float:
        return statistics.median(one.cpu / other.cpu for one, other in zip(ours, theirs, strict=True))

    await times(row.prepare, 1), await times(row.baseline, 1)  # Warm up.
    gc.freeze()  # Or each collection goes through all that has been imported.
    most = 10 * row.usual
    rounds = [await times(row.prepare, 1, row.usual, most) + await times(row.baseline, 1, most) for _ in range(ROUNDS)]
    small, usual, large, *baseline = zip(*rounds, strict=True)
    cells = [
        row.title,
        f"{row.usual:,} {row.unit}",
        ms([it.wall for it in small]),
        *(ms([it.cpu for it in size]) for size in (small, usual, large)),
        f"**{ratio(large, usual) / 10:.2f}**",
        row.baseline_title,
        *([f"{ratio(small, baseline[0]):.2f}", f"{ratio(large, baseline[1]):.2f}"] if baseline else ["", ""]),
    ]
    return f"| {' | '.join(cells)} |"


async def report(folder: Path) -> None:
    print("""\
# The cost of each interface

Each is timed on an input of one, on one of the usual size, and on one ten times that. Growth is the CPU time for each
unit of the large input over that of the usual one. It is 1.00 where cost is in step with size, less where a fixed cost
is spread, and 10.00 where cost goes with the square. The last two columns are our CPU time over the baseline's.""")
    for title, rows in TABLES.items():
        print(f"""
## {title}

| Interface | Usual size | Wall, one | CPU, one | CPU, usual | CPU, ten times | Growth | Baseline | Ratio, one | Ratio, ten times |
|---|---|---|---|---|---|---|---|---|---|""")
        for row in rows:
            print(await line(row, folder), flush=True)
    print(f"""
## Method

```sh
python -m benchmarks.interfaces > reports/interfaces.md
```

A row's sizes and its baseline take turns {ROUNDS} times. Times are medians, and each ratio is the median over the rounds.
CPU time is that of the whole process, with the store's threads. Wall time also has the waits: for the disk, for a poll,
and for the pause before a retry. What a row needs beforehand, such as the run to resume, is not timed.

Steps are functions that add one. Models and web sites are in the process and answer at once, so the ratios are the
worst that they can be: a real request would add the same cost to both sides. The store is SQLite, in a new file each
time. The service is called through ASGI with no socket, and its rows include the caller's own time.
The OpenAI SDK's provider is the exception: it is on loopback, in another process.

A streamed, followed or chat run asks its model for a stream, and `run_graph` does not. We read that stream below the
agent, which spares pydantic-ai's own handling of each piece. Its adapters keep no budget and store nothing, while a turn
of ours is a stored background run. They send a frame for each piece of text. We join the pieces that come within 50 ms,
and here hundreds do, so the `/chat` ratios on the large input would be higher for a model that writes at its usual pace.

Measured on {machine("pydantic-ai-slim")}, SQLite {sqlite3.sqlite_version}.""")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Each question and each retry is one.
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(report(Path(name)))
