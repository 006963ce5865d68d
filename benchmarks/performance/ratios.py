"""Each piece of work against its baseline."""

import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.measuring import Comparison, Work, compare, summary
from benchmarks.performance import ours, sdk, theirs

STEPS, MOST_ITEMS, TURNS = 200, 20_000, 30
ROUNDS, SLOW_ROUNDS, SLOWEST_ROUNDS = 101, 21, 5

_THEIR_IMPORT = "from pydantic_ai import Agent"
_OUR_IMPORT = f"{_THEIR_IMPORT}; from agent_utilities import AgentGraph, ExecutionBudget, run_graph_sync"


@dataclass(frozen=True)
class Row:
    work: str
    against: str
    measured: Comparison
    units: int
    target: float | None

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.measured.ratio > self.target


async def rows(folder: Path) -> AsyncIterator[Row]:
    chain = await _cpu(ours.chain(STEPS), theirs.chain(STEPS))
    yield Row(f"CPU per step, a chain of {STEPS}", "LangGraph `ainvoke`", chain, STEPS, 0.30)

    fan = await _cpu(ours.side_by_side(STEPS), theirs.side_by_side(STEPS))
    yield Row(f"CPU per step, {STEPS} side by side", "LangGraph `Send`", fan, STEPS, 0.30)

    async for row in _mapped_rows():
        yield row

    lanes = await compare(ours.lanes(), theirs.lanes(), rounds=SLOW_ROUNDS)
    yield Row("Wall time, 4 lanes of 4 steps", "LangGraph", lanes, 1, 0.36)
    lanes = await compare(ours.lanes(), theirs.lanes_as_subgraphs(), rounds=SLOW_ROUNDS)
    yield Row("The same", "LangGraph, each lane a subgraph", lanes, 1, None)

    journalled = ours.chain(STEPS, store=folder / "ours.db")
    async with AsyncSqliteSaver.from_conn_string(str(folder / "awaited.db")) as saver:
        awaited = await compare(journalled, theirs.chain(STEPS, saver), rounds=ROUNDS)
    yield Row("Wall time per journalled step", 'LangGraph `ainvoke`, SQLite, `durability="sync"`', awaited, STEPS, 0.60)
    with SqliteSaver.from_conn_string(str(folder / "blocking.db")) as saver:
        blocking = await compare(journalled, theirs.chain(STEPS, saver, blocks=True), rounds=ROUNDS)
    yield Row("The same", "LangGraph's blocking `invoke`", blocking, STEPS, None)

    yield Row(
        f"CPU per turn of a {TURNS}-turn tool loop",
        "bare pydantic-ai",
        await _cpu(*ours.tool_loops(TURNS)),
        TURNS,
        1.20,
    )

    hooked = await _cpu(*ours.tool_loops_with_empty_hooks(TURNS))
    yield Row("The same with no engine, but its three hooks left empty", "bare pydantic-ai", hooked, TURNS, None)

    async for row in sdk_rows(folder):
        yield row

    for name, shape in (("a chain of 2,000", ours.chain), ("2,000 side by side", ours.side_by_side)):
        scaled = await _cpu(shape(10 * STEPS), shape(STEPS, times=10))
        yield Row(f"CPU per step, {name}", f"our own at {STEPS}", scaled, 10 * STEPS, 1.20)

    yield Row("Time to import", "`pydantic_ai` alone", _in_new_processes(_OUR_IMPORT, _THEIR_IMPORT), 1, 1.25)
    first_runs = f"{_OUR_IMPORT}; run_graph_sync(Agent('test'), 'go')", f"{_THEIR_IMPORT}; Agent('test').run_sync('go')"
    yield Row("Time to import and finish a first run", "bare pydantic-ai", _in_new_processes(*first_runs), 1, None)


async def sdk_rows(folder: Path) -> AsyncIterator[Row]:
    with sdk.provider() as url:
        for calls, stored, target in ((1, False, 1.25), (1, True, 1.50), (TURNS, False, 1.12), (TURNS, True, 1.25)):
            loops = sdk.tool_loops(url, calls, store=folder / "sdk.db" if stored else None)
            work = f"{'one tool call' if calls == 1 else f'{calls} tool calls'}{', with a store' * stored}"
            yield Row(f"CPU per run through the OpenAI SDK, {work}", "bare pydantic-ai", await _cpu(*loops), 1, target)


async def _mapped_rows() -> AsyncIterator[Row]:
    for items, rounds in ((STEPS, ROUNDS), (10 * STEPS, SLOW_ROUNDS), (MOST_ITEMS, SLOWEST_ROUNDS)):
        at_once = await _cpu(ours.mapped(items, at_once=items), theirs.side_by_side(items), rounds)
        yield Row(f"CPU per item of a mapped step, {items:,} at once", "LangGraph `Send`", at_once, items, 0.30)
    in_turns = await _cpu(ours.mapped(STEPS), theirs.side_by_side(STEPS, at_once=8))
    yield Row(f"The same, {STEPS} and 8 at a time, as by default", "`Send`, `max_concurrency=8`", in_turns, STEPS, 0.30)
    unequal = await _cpu(ours.mapped(STEPS), theirs.side_by_side(STEPS))
    yield Row("The same", "`Send`, all at once", unequal, STEPS, None)
    scaled = await _cpu(ours.mapped(MOST_ITEMS), ours.mapped(STEPS, times=MOST_ITEMS // STEPS), SLOW_ROUNDS)
    yield Row(f"The same, {MOST_ITEMS:,} and 8 at a time", f"our own at {STEPS}", scaled, MOST_ITEMS, 1.20)


async def _cpu(work: Work, baseline: Work, rounds: int = ROUNDS) -> Comparison:
    return await compare(work, baseline, rounds=rounds, clock=time.process_time)


def _in_new_processes(code: str, baseline: str) -> Comparison:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def seconds(code: str) -> float:
        timed = f"from time import perf_counter as now; began = now(); {code}; print(now() - began)"
        return float(subprocess.check_output([sys.executable, "-c", timed], env=environment))

    seconds(code), seconds(baseline)  # Writes the bytecode.
    return summary([(seconds(code), seconds(baseline)) for _ in range(SLOW_ROUNDS)])
