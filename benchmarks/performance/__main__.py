"""Prints reports/performance.md, and fails if a target is missed."""

import asyncio
import sqlite3
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import machine
from benchmarks.performance import breakdown, load, ratios

MOST_GROWTH = 1.02


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs" if seconds < 0.01 else f"{seconds * 1e3:,.0f} ms"


def ratio_line(row: ratios.Row) -> str:
    it, target = row.measured, "" if row.target is None else f"{row.target:.2f}{' **missed**' * row.is_missed}"
    times = f"{duration(it.ours / row.units)} | {duration(it.theirs / row.units)}"
    return f"| {row.work} | {row.against} | {times} | **{it.ratio:.3f}** | {it.middle_half} | {target} |"


def shares_line(calls: int, shares: breakdown.Shares) -> str:
    return f"| {calls} | {breakdown.commits_of(calls)} | {' | '.join(f'{it:.0%}' for it in shares)} |"


def deadline_line(title: str, misses: list[float]) -> str:
    figures = statistics.median(misses), statistics.quantiles(misses, n=100)[-1], max(misses)
    return f"| {title} | {' | '.join(f'{it * 1e3:,.0f} ms' for it in figures)} |"


def memory_line(it: load.Memory, first: load.Memory) -> str:
    return f"| {it.runs:,} | {it.resident_bytes / 1e6:,.1f} MB | {it.resident_bytes / first.resident_bytes:.3f} | {it.objects:,} |"


async def main(folder: Path) -> bool:
    memory = await load.memory(folder / "memory.db")  # First, since a heap that had grown could hide a leak.
    rows = [it async for it in ratios.rows(folder)]
    shares = [shares_line(*it) async for it in breakdown.shares(folder)]
    deadlines = [deadline_line(*it) async for it in load.deadlines(folder / "deadlines.db")]
    lines = "\n".join
    print(f"""\
# Performance

| Work | Against | Ours | Theirs | Ratio | Middle half of the ratios | At most |
|---|---|---|---|---|---|---|
{lines(map(ratio_line, rows))}

LangGraph runs a graph in rounds, so each round waits for its slowest lane; written as subgraphs, its lanes do not wait. Its
blocking `invoke` commits on the caller's thread. Ours hands each commit to another thread and back, so that no event loop waits on a disk.

## Where a stored run's CPU goes

Each figure is CPU time on top of bare pydantic-ai's, as a share of that, in the runs through the OpenAI SDK. The first three add up to ours.

| Tool calls | Commits | Governing, with or without a store | Journal entries, audit records and waking, on the event loop | The store's thread | As many commits of one row, with no engine |
|---|---|---|---|---|---|
{lines(shares)}

A run commits before each request and each tool call, so that a crash can neither hide a charge nor repeat a call. It also
opens the SQLite file and closes it again, unless another run has it open, so that the file is whole when the call returns.
The last column is that much alone: a thread, a file, and durable commits one straight after another. It has no lease,
journal or audit log, and would come on top of governing.

## {load.CONCURRENT:,} concurrent runs at their deadlines

| Runs | Late by, p50 | p99 | Worst |
|---|---|---|---|
{lines(deadlines)}

One event loop ends its runs one at a time, so deadlines that fall together queue. A full garbage
collection also stops the loop, for a time that grows with the number of runs alive.

## Memory over {load.RUNS:,} runs

| After so many runs | Resident | Against the first | Objects |
|---|---|---|---|
{lines(memory_line(it, memory[0]) for it in memory)}

## Method

```sh
uv run --isolated --no-dev --group peers python -m benchmarks.performance > reports/performance.md
```

Each row runs its work and its baseline in turn, {ratios.ROUNDS} times, in one process; the lanes, the imports and the longer lists, {ratios.SLOW_ROUNDS} times;
{ratios.MOST_ITEMS:,} items against LangGraph, {ratios.SLOWEST_ROUNDS} times. Times are
medians, and the ratio is the median over the pairs, which cancels drift in the machine's speed. Ours has the default budget and
guards, with as many transitions as there are steps. The command fails if a ratio is missed, or if memory or objects grow by more than {MOST_GROWTH - 1:.0%}.

| Work | What it is |
|---|---|
| Steps | `async` functions that add 1. Each graph is built once, outside the timing. Side by side, all run at once and every result is kept |
| Items | The same function, for each item of a list that a first step gives. The time of the whole run is shared among them |
| Lanes | Each step takes 10 ms, except one of 100 ms, which is at another place in each lane |
| Journalled steps | A chain of {ratios.STEPS}. Both sides commit before each step, to a write-ahead log with `synchronous=FULL` on one disk. Ours includes the audit log, and opening the store for each run |
| The tool loop | One agent on an in-process model with a price. No SDK runs, so governing is a larger share than with a provider |
| Through the OpenAI SDK | One agent and one `async` tool, on `OpenAIChatModel` with one client. The provider is on loopback in another process, so its CPU is not counted. The store is SQLite, and its thread is counted |
| Imports | In a new process with its bytecode written, from before the first import. Ours imports `Agent`, `AgentGraph`, `ExecutionBudget` and `run_graph_sync`. Extras such as Logfire slow both sides and flatter the ratio, so the command leaves them out |
| Deadlines | Each run has {load.DEADLINE_SECONDS} s, so all are alive at once. An agent is waiting for its model's reply. |
| Memory | Runs of an agent, a tool, a write and a `spend` block, {load.AT_A_TIME} at a time, with a SQLite store. They end `ok`, stopped, failed and cancelled in turn. It is read after a collection |

Measured on {machine("pydantic-ai-slim", "langgraph")}, SQLite {sqlite3.sqlite_version}.""")
    first, last = memory[0], memory[-1]
    growth = max(last.resident_bytes / first.resident_bytes, last.objects / first.objects)
    return any(it.is_missed for it in rows) or growth > MOST_GROWTH


with tempfile.TemporaryDirectory() as name:
    sys.exit(asyncio.run(main(Path(name))))
