"""Plays 20,000 seeds of the simulation, and then breaks the engine on purpose. Prints reports/simulation.md."""

import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measuring import machine
from tests.simulation.breaks import BREAKS
from tests.simulation.trial import play
from tests.simulation.world import CHECKS

SEEDS, AT_A_TIME, SEEDS_FOR_A_BREAK, REPLAY_EVERY = 20_000, 100, 200, 50

WORK = {
    "node_transitions": "Starts of steps and roles",
    "model_requests": "Model requests",
    "Ask faults": "... that met a fault",
    "cut replies": "... whose reply our cap cut",
    "tool_calls": "Tool calls",
    "external_attempts": "HTTP requests",
    "Request faults": "... that met a fault",
    "side_effects": "Writes, by HTTP or by a declared tool",
    "spend_blocks": "`spend` blocks",
    "delegates": "Delegates",
    "nested runs": "Nested runs",
    "resumes": "Resumes",
    "ambiguous writes decided": "Ambiguous writes decided",
    "twice the money": "Runs given twice their tokens, money and counts",
    "twice the time": "Runs given twice their time and counts",
    "twice the both": "Runs given twice all of those",
}
OUTCOMES = ("ok", "budget_exceeded", "needs_review", "error", "unverified", "cancelled")


def play_batch(first: int) -> tuple[Counter[str], list[tuple[str, int]]]:
    """What happened, and each check that a seed failed."""
    seen, failed = Counter[str](), []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + AT_A_TIME):
            world = play(seed, f"{folder}/runs.db")
            seen += world.seen
            failed += [(check, seed) for check in dict(world.violations)]
            if seed % REPLAY_EVERY < 4:  # One of each kind.
                seen.update(replays=1, differed=play(seed, f"{folder}/runs.db").diary != world.diary)
    return seen, failed


def times_noticed(title: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        return sum(BREAKS[title].is_noticed(seed, f"{folder}/runs.db") for seed in range(SEEDS_FOR_A_BREAK))


def main() -> None:
    with ProcessPoolExecutor() as pool:
        batches = list(pool.map(play_batch, range(0, SEEDS, AT_A_TIME)))
        noticed = dict(zip(BREAKS, pool.map(times_noticed, BREAKS), strict=True))
    seen = sum((it for it, _ in batches), Counter[str]())
    failed = {check: [seed for _, each in batches for name, seed in each if name == check] for check in CHECKS}

    checks = "\n".join(
        f"| {CHECKS[check]} | **{len(seeds)}** {' '.join(map(str, seeds[:10]))}|" for check, seeds in failed.items()
    )
    breaks = "\n".join(f"| {title} | {CHECKS[BREAKS[title].check]} | {times} |" for title, times in noticed.items())
    work = "\n".join(f"| {title} | {seen[name]:,} |" for name, title in WORK.items())
    outcomes = ", ".join(f"{seen[it]:,} `{it}`" for it in OUTCOMES)
    stops = ", ".join(
        f"{n:,} `{it.removeprefix('stopped by ')}`" for it, n in seen.most_common() if it.startswith("stopped by ")
    )
    print(f"""\
# Simulation

| Check | Seeds that failed it, of {SEEDS:,} |
|---|---|
{checks}

Twice what a run needs can still stop it in two ways, both of which follow from [the rules of spending](../docs/spending.md):

- A request whose bill is unknown is charged its whole hold, which can be many times what the provider billed.
- Under a tight cap on tokens or money, parallel requests wait for one another's holds, so the run takes longer. Of {seen["twice the both"]:,} runs that were
  given twice their money and twice their time at once, {seen["out of time with twice both"]} ran out of time, which is not counted above. A wide fan-out of short requests under a cap of a few cents can.

Of {seen["replays"]:,} seeds that were played twice, {seen["differed"]} went differently in any call, output cap or time.

## Broken on purpose

| What was broken | The check that has to notice | Seeds in which it did, of {SEEDS_FOR_A_BREAK} |
|---|---|---|
{breaks}

## What the seeds did

| | Count |
|---|---|
{work}

The runs ended: {outcomes}. The stops were: {stops}.

## Method

```sh
python -m benchmarks.simulation > reports/simulation.md
python -m tests.simulation 43  # Replays one seed, call by call.
```

A seed writes a graph of up to 5 steps, with a fixed plan or a planner that replans. Steps are agents and functions, which make
model requests, HTTP reads and writes and `spend` blocks, side by side and inside one another. They run delegates and nested
graphs, fail, send a write again after an error, and swallow denials. The provider answers 400, 429, 500 and 504, refuses, times out and
leaves out its usage. The site answers 429, 500, 503 and 504, refuses, hangs, and drops the connection before or after it acts.

Only the provider, the site and the clock are simulated. They keep their own books, and a cap counts as passed as soon as the
bills so far and the most that the calls in flight could come to are above it. The store is a real SQLite file.

Three seeds in four put random caps on the run, its specialists and its nested runs, and try to cancel one run in five at a random
turn of the event loop. Three in five have a store, and resume up to three times, deciding each ambiguous write by what was really made.

The fourth seed runs with no caps, and then again with twice what that was charged, plus room for its largest request and the `spend`
blocks around it, or a second for time. Some of its specialists get twice their own charge in the same way. It must end as it did before.
{seen["first runs cut short"]} did not and are not counted, since their first run was cut short by [a refused repeat of a write](../docs/writes.md#after-a-failure), which depends on the order of writes.
A `spend` block costs at least half of what it holds.

Not simulated: `def` tools, streams, bills above their holds, token counters, fallback models, planners that are models, SSH, polls,
approvals, quotas and killed processes. The tests and [store.md](store.md) cover those.

Measured on {machine("pydantic-ai-slim")}.""")
    sys.exit(any(failed.values()) or bool(seen["differed"]) or not all(noticed.values()))


if __name__ == "__main__":
    main()
