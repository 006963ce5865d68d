"""Where the CPU of a stored run through the OpenAI SDK goes, and what its commits would take with no engine."""

import asyncio
import gc
import sqlite3
import statistics
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import Work
from benchmarks.performance import sdk
from benchmarks.performance.ratios import ROUNDS, SLOW_ROUNDS, TURNS

_ROW = "x" * 2_000  # About what one of our commits has.


class Shares(NamedTuple):
    """CPU time on top of a bare run's, as shares of that."""

    governing: float
    recording: float
    committing: float
    least_committing: float


async def shares(folder: Path) -> AsyncIterator[tuple[int, Shares]]:
    """Yield the median shares for each number of tool calls."""
    with sdk.provider() as url:
        for calls, rounds in ((1, ROUNDS), (TURNS, SLOW_ROUNDS)):
            governed, bare = sdk.tool_loops(url, calls)
            stored, _ = sdk.tool_loops(url, calls, store=folder / "breakdown.db")
            works = bare, governed, stored, _commits(folder / "plain.db", commits_of(calls))
            _, *taken = [await _round(works) for _ in range(rounds + 1)]  # The first warms up.
            yield calls, Shares(*map(statistics.median, zip(*taken, strict=True)))


def commits_of(calls: int) -> int:
    """Return how often a run commits: at its start and its end, and before each request and each tool call."""
    return 2 + (calls + 1) + calls


async def _round(works: tuple[Work, ...]) -> Shares:
    (bare, _), (governed, _), (on_the_loop, off_it), plain = [await _cpu(it) for it in works]
    return Shares(governed / bare - 1, (on_the_loop - governed) / bare, off_it / bare, sum(plain) / bare)


async def _cpu(work: Work) -> tuple[float, float]:
    """Return the CPU time of this thread, and of all others."""
    gc.collect()
    process, thread = time.process_time(), time.thread_time()
    await work()
    thread = time.thread_time() - thread
    return thread, time.process_time() - process - thread


def _commits(file: Path, count: int) -> Work:
    """Open a SQLite file in a thread, await so many durable commits of one row there, and close it."""

    def connect() -> sqlite3.Connection:
        database = sqlite3.connect(file, isolation_level=None)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE IF NOT EXISTS t (a)")
        return database

    async def work() -> None:
        run = asyncio.get_running_loop().run_in_executor
        with ThreadPoolExecutor(1) as thread:
            database = await run(thread, connect)
            for _ in range(count):
                await run(thread, database.execute, "INSERT INTO t VALUES (?)", [_ROW])
            await run(thread, database.close)

    return work
