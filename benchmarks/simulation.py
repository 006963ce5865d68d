"""Plays seeds of the simulation, and then breaks the engine on purpose. Prints reports/simulation.md."""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measuring import machine
from tests.simulation.breaks import BREAKS
from tests.simulation.trial import play
from tests.simulation.world import CHECKS
from tests.simulation.writing.person import HELD_BACK, LOST, NEEDLESS
from tests.simulation.writing.script import CARELESS, NAMING, REPEATING

AT_A_TIME, SEEDS_FOR_A_BREAK, REPLAY_EVERY = 25, 100, 500
IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None  # No process is killed, so no commit needs the disk.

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
FEATURES = {
    "items": "Starts of items of a step over a list",
    "resumes with finished items": "... resumes of such a step, with items finished",
    "starts with arguments": "Starts with typed arguments",
    "retries": "Retries of a step or an item",
    "requests for notes": "Requests for notes on an input that does not fit",
    "requests with notes": "... and requests that worked from those notes",
    "questions answered": "Questions answered",
    "questions refused": "... or refused",
    "answers received": "... times that `ask` gave its code one of those",
    "deferred calls answered": "Deferred tool calls answered",
    "calls decided approve": "Tool calls approved as they were",
    "calls decided refuse": "... refused",
    "calls decided edit": "... edited",
    "edited calls made": "... that ran with an edit",
    "searches": "Calls of a tool with `max_calls` and `cost_usd`",
    "searches refused": "... and calls of it that were refused, since it was used up",
    "blocks": "`budgeted` blocks inside a run",
    "blocks that ran out": "... that raised `BudgetExceeded`",
    "blocks alone": "`budgeted` blocks that were the whole run",
    "raw requests": "Model requests by a plain HTTP client",
    "requests to a fallback": "Requests that went on to a fallback model",
    "turns": "Turns of chats",
    "turns resumed": "... resumes of those",
    "turns at once": "... runs that were started within a second of another turn's",
    "requests with a history": "... requests that had earlier turns",
    "unfinished turns shown": "... unfinished turns in those requests",
    "runs without their oldest turns": "... runs whose oldest turns gave way",
    "items that write": "In the programs that write: starts of items",
    "retries that write": "... and retries",
}
OUTCOMES = ("ok", "budget_exceeded", "needs_review", "error", "unverified", "cancelled")


def play_batch(seeds: range) -> tuple[Counter[str], list[tuple[str, int]]]:
    """What happened, and each check that a seed failed."""
    seen, failed = Counter[str](), []
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
        for seed in seeds:
            world = play(seed, f"{folder}/runs.db")
            seen += world.seen
            failed += [(check, seed) for check in dict(world.violations)]
            if world.violations:  # The whole report takes long.
                print(seed, *world.violations[0], file=sys.stderr)
            if seed % REPLAY_EVERY < 4:  # One of each kind.
                seen.update(replays=1, differed=play(seed, f"{folder}/runs.db").diary != world.diary)
    return seen, failed


def times_noticed(title: str) -> int:
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
        return sum(BREAKS[title].is_noticed(seed, f"{folder}/runs.db") for seed in range(SEEDS_FOR_A_BREAK))


def rows_of(titles: dict[str, str], seen: Counter) -> str:
    return "\n".join(f"| {title} | {seen[name]:,} |" for name, title in titles.items())


def reviews_of(style: str, seen: Counter) -> str:
    reviews = [seen[style, about] for about in (LOST, HELD_BACK, NEEDLESS)]
    counts = " | ".join(f"{it:,}" for it in (seen[style, "programs"], seen[style, "ok"], *reviews))
    return f"| {style[0].upper()}{style[1:]} | {counts} | **{reviews[-1] / sum(reviews):.1%}** |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20_000)
    total = parser.parse_args().seeds
    with ProcessPoolExecutor() as pool:
        batches = list(pool.map(play_batch, (range(total)[it : it + AT_A_TIME] for it in range(0, total, AT_A_TIME))))
        noticed = dict(zip(BREAKS, pool.map(times_noticed, BREAKS), strict=True))
    seen = sum((it for it, _ in batches), Counter[str]())
    failed = {check: [seed for _, each in batches for name, seed in each if name == check] for check in CHECKS}

    checks = "\n".join(
        f"| {CHECKS[check]} | **{len(seeds)}** {' '.join(map(str, seeds[:10]))}|" for check, seeds in failed.items()
    )
    breaks = "\n".join(f"| {title} | {CHECKS[BREAKS[title].check]} | {times} |" for title, times in noticed.items())
    reviews = "\n".join(reviews_of(style, seen) for style in (REPEATING, NAMING, CARELESS))
    outcomes = ", ".join(f"{seen[it]:,} `{it}`" for it in OUTCOMES)
    stops = ", ".join(
        f"{n:,} `{it.removeprefix('stopped by ')}`" for it, n in seen.most_common() if str(it).startswith("stopped by ")
    )
    print(f"""\
# Simulation

| Check | Seeds that failed it, of {total:,} |
|---|---|
{checks}

Every seed plays a graph that spends and a program that writes, and one in five also plays a chat.

Twice what a run needs can still stop it in two ways, both of which follow from [the rules of spending](../docs/spending.md):

- A request whose bill is unknown is charged its whole hold, which can be many times what the provider billed.
- Under a tight cap on tokens or money, parallel requests wait for one another's holds, so the run takes longer. Of {seen["twice the both"]:,} runs that were
  given twice their money and twice their time at once, {seen["out of time with twice both"]} ran out of time, which is not counted above. A wide fan-out of short requests under a cap of a few cents can.

Of {seen["replays"]:,} seeds that were played twice, {seen["differed"]} went differently in any call, output cap or time.

## Needless reviews

| A program that | Programs | Ended `ok` | Reviews of a lost answer | Of a write that could have gone wrong | Needless | Share |
|---|---|---|---|---|---|---|
{reviews}

A review is needless if the write was new and only had to be sent. In the first two rows, every review that is not of a lost answer counts
as needless. The programs that did not end `ok` had no store, or ran out of resumes.

A program that repeats itself can still get one: if a read fails in the branch that would repeat an old write, rule 4 holds back a new write in the branch beside it.

[The one limit](../docs/writes.md#what-cannot-be-seen) cost a write in {seen[CARELESS, "the limit"]} programs that ended `ok`: an unnamed queue of equal rows failed after exactly one row, and the next
row got that one's answer. That row is excused, and nothing else is.

## Broken on purpose

| What was broken | The check that has to notice | Seeds in which it did, of {SEEDS_FOR_A_BREAK} |
|---|---|---|
{breaks}

## What the graphs that spend and the chats did

| | Count |
|---|---|
{rows_of(WORK, seen)}

The runs ended: {outcomes}. The stops were: {stops}.

## How often each feature was played

| | Count |
|---|---|
{rows_of(FEATURES, seen)}

## Method

```sh
python -m benchmarks.simulation --seeds {total} > reports/simulation.md
python -m tests.simulation 43  # Replays one seed, call by call.
```

### The graph that spends

It has a few steps, with a fixed plan or a planner that replans. Steps are agents and functions, which make
model requests, HTTP reads and writes and `spend` blocks, side by side and inside one another. They run delegates, nested
graphs and `budgeted` blocks, fail, send a write again after an error, and swallow denials. The provider answers 400, 429, 500 and 504, refuses, times out and
leaves out its usage. The site answers 429, 500, 503 and 504, refuses, hangs, and drops the connection before or after it acts.

Some steps have retries or a date as an argument, go over a list of up to 4 items or over another such step, or read an input that does not fit their
model's window. Some requests have a fallback model, or are sent by a plain HTTP client. One tool has a limit and a price. In half of the seeds,
steps and tools ask questions and make calls that need approval, which a scripted person approves, edits or refuses, during the run or in a resume.
One seed in sixteen is a `budgeted` block alone.

Only the provider, the site, the person and the clock are simulated. They keep their own books, and a cap counts as passed as soon as the
bills so far and the most that the calls in flight could come to are above it. The store is a real SQLite file.

Three seeds in four put random caps on the run, its specialists and its nested runs, and try to cancel one run in five at a random
turn of the event loop. Three in five have a store, and resume up to three times, deciding each ambiguous write by what was really made.

The fourth seed runs with no caps, and then again with twice what that was charged, plus room for its largest request and the `spend`
blocks around it and for one write that needs approval, or a second for time. Some of its specialists get twice their own charge in the same way. It must end as it did before.
A `spend` block costs at least half of what it holds.

### The program that writes

It has up to 3 steps, with agents, delegates, nested runs, lists, retries and branches side by side. It makes POSTs with fresh values in their bodies,
headers and paths; drains queues that keep their own place; reserves, pays and rolls back in an `if`, an `except` or a `finally`; and writes
by a client of its own that raises its own exceptions. Models and planners reword what they try again. The server refuses, answers 200
with a no, hangs, and drops the connection or answers 500, 504 or 520 before or after it commits. A failed write always fails the code
around it: a program that goes on past one takes another way when it is done over, and gets a review.

The program runs once undisturbed. It then runs with those faults, failures of its own, caps and cancellations, and in four seeds of five
has a store and up to nine resumes. Decisions are scripted, and follow from the server's records. After each run the server must have no write
more often than the undisturbed one has, and after an `ok` it must have exactly the same writes, reservations and payments.

### The chat

It has 3 to 5 turns, each a bare agent or a small graph like those that spend, and is judged by their checks too. Turns are stopped, cancelled, left
waiting for a person, resumed after later turns, and run two at a time. In two chats of five, the queries are so long that old turns have to give way.

Each request of a step's agent must have the turns that had an answer when its own turn began: once each, with their answers, and in the order that those came.
It must also have each unfinished turn that had made a write. Only the oldest may be missing, and no more than `dropped_turns` says.
At the end, `load_conversation` must have every turn once, and the answers in order.

### Limits

Not simulated: `def` tools, streams, bills above their holds, token counters, prompt caching, planners that are models, SSH, polls, questions and approvals
in nested graphs, quotas, background runs and killed processes. The tests and [store.md](store.md) cover those.

Measured on {machine("pydantic-ai-slim")}.""")
    sys.exit(any(failed.values()) or bool(seen["differed"]) or not all(noticed.values()))


if __name__ == "__main__":
    main()
