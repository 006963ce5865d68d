"""What journalling costs in disk, and what 200 kills do. Prints reports/store.md."""

import asyncio
import sqlite3
import tempfile
from collections import Counter
from pathlib import Path

from pydantic_ai import Agent

from agent_utilities import ExecutionBudget, run_graph
from benchmarks.measuring import Work, machine
from benchmarks.performance.ours import chain
from tests import kills
from tests.helpers import PRICES, Scripted

KILLS = 200
UNLIMITED = ExecutionBudget(**dict.fromkeys(ExecutionBudget.model_fields))


def our_conversation(turns: int, store: Path) -> Work:
    async def search(page: int) -> str:
        return f"Page {page}: " + "nothing of note here. " * 10

    async def run() -> None:
        model = Scripted(lambda turn: [("search", {"page": turn})] if turn < turns else "found").model
        result = await run_graph(Agent(model, tools=[search]), "go", budget=UNLIMITED, prices=PRICES, store=store)
        assert result.results.output == "found"

    return run


async def growth(folder: Path) -> str:
    await chain(1, store=folder / "empty.db")()
    empty, rows = (folder / "empty.db").stat().st_size, []
    for name, work, lengths in (
        ("steps", chain, (200, 2_000, 20_000)),
        ("turns", our_conversation, (50, 200, 800)),
    ):
        first = None
        for length in lengths:
            await work(length, store=(store := folder / f"{name}-{length}.db"))()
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
        "Chains of runs, all of which ended `ok` with each write made exactly once": len(trials),
        "Writes that the server received": sum(it.received.total() for it in trials),
        "Writes that it received twice": sum((it.received - Counter(kills.WRITES)).total() for it in trials),
        "Writes that it never received": sum((Counter(kills.WRITES) - it.received).total() for it in trials),
        "Finished steps that ran again": sum(it.finished_steps_run_again for it in trials),
        "Writes left ambiguous that had arrived": sum(arrived for it in trials for arrived in it.ambiguous.values()),
        "Writes left ambiguous that had not": sum(not arrived for it in trials for arrived in it.ambiguous.values()),
        "Runs that left an estimated charge": sum(it.estimated_charges for it in trials),
        "Model requests that were in flight, and were made again": sum(it.replies_asked_again for it in trials),
        "Tool calls that were cut off before their write, and were barred until the model had made another call": sum(
            len(it.barred_tools) for it in trials
        ),
    }
    return "\n".join(f"| {name} | {figure:,} |" for name, figure in figures.items())


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes, killed = asyncio.run(growth(folder)), crashes(folder)
    print(f"""\
# The store

The time that a journalled step takes is in [performance.md](performance.md).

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
python -m benchmarks.store > reports/store.md
```

Growth is the file's size, less that of a store with one step. A turn is one reply and one tool result of 230 bytes.

The kills are those of `tests/kills.py`. A run has three lanes of two function steps with two POSTs each, beside an
agent whose tool makes three more and a step that drains four equal rows by `write`. Each POST has an id from `once`. Its process gets SIGKILL after a seeded delay, and so does the one that resumes it;
a third finishes it. Ambiguous writes are decided by asking the server, and any other review fails the trial. A step counts as finished once the store shows
it so, which is checked against its dependants' starts. The delays repeat from run to run, but not what they interrupt.

Measured on {machine()}, SQLite {sqlite3.sqlite_version}.""")


if __name__ == "__main__":
    main()
