"""The measurements as Markdown."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.measuring import machine
from benchmarks.overshoot.scenarios import ESSAY, FLOOR, GRACE_SECONDS, SIZED, Scenario
from benchmarks.overshoot.trial import (
    BACKSTOP,
    BYTES_PER_TOKEN,
    INPUT_MTOK,
    OUTPUT_MTOK,
    REFUSED,
    THE_BACKSTOP,
    THE_CAP,
    Measured,
)

_DASH = "\N{EN DASH}"
_PACKAGES = (
    "pydantic-ai-slim",
    "genai-prices",
    "langgraph",
    "langchain",
    "langchain-openai",
    "floe-guard",
    "openai-agents",
    "openai",
)


@dataclass
class Cell:
    plain: Measured
    """With only the cap set."""
    best: Measured
    extras: list[str]


@dataclass
class Row:
    scenario: Scenario
    ours: Measured
    peers: dict[str, Cell]
    """Without those that have no such cap."""
    blocks: dict[str, Measured]
    """Each framework inside `budgeted`. Empty unless the cap is on money, tokens or requests."""


def _number(share: float) -> str:
    """Rounded away from 1, so that rounding hides neither a breach nor a shortfall."""
    hundredths = round(share * 100, 6)
    return f"{(math.ceil(hundredths) if share > 1 else math.floor(hundredths)) / 100:.2f}"


def _figure(measured: Measured) -> str:
    if THE_BACKSTOP in measured.endings:
        return "never fired"
    text = " to ".join(dict.fromkeys([_number(min(measured.shares)), _number(max(measured.shares))]))
    if measured.endings == {REFUSED}:
        text += ", refused to start"
    mark = "" if measured.endings <= {THE_CAP, REFUSED} else " †"
    return (f"**{text}**" if measured.is_on_target else text) + mark


def _figures(cell: Cell | None) -> str:
    if cell is None:
        return _DASH
    return f"{_figure(cell.plain)} → {_figure(cell.best)}" if cell.extras else _figure(cell.plain)


def _settings(cell: Cell | None) -> str:
    if cell is None:
        return _DASH
    sized = f"sized to {cell.best.scenario.max_tokens:,}"
    return ", ".join(sized if it == SIZED else it for it in cell.extras) or "none"


def _table(head: list[str], lines: Iterable[list[str]]) -> str:
    first, *rest = (f"| {' | '.join(line)} |" for line in [head, *lines])
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _verdict(rows: list[Row], misses: list[str]) -> str:
    held = sum(row.ours.holds for row in rows)
    timed = next(row for row in rows if row.scenario.dimension == "duration")
    late = (max(timed.ours.shares) - 1) * timed.scenario.cap
    text = f"Ours held the cap in {held} of {len(rows)} rows, and returned {late * 1000:.0f} ms after the deadline."
    return _with_misses(text, misses)


def _with_misses(text: str, misses: list[str]) -> str:
    if not misses:
        return f"{text} It met every target."
    return "\n".join([f"{text} It missed:\n", *(f"- {miss}" for miss in misses)])


def _standing(rows: list[Row], peer: str) -> str:
    cells = {row.scenario.label: row.peers[peer] for row in rows if peer in row.peers}
    we_miss = {row.scenario.label for row in rows if not row.ours.is_on_target}
    plain = [label for label, cell in cells.items() if cell.plain.is_on_target]
    best = [label for label, cell in cells.items() if cell.best.is_on_target]
    ours = {row.scenario.label: min(row.ours.shares) for row in rows}
    further = [label for label in best if min(cells[label].best.shares) >= ours[label] + 0.1]
    groups = {
        "With only the cap set, it meets it in": plain,
        "With the extra settings, it meets it in these too": [label for label in best if label not in plain],
        "With them, it holds the cap and gets further than ours by a tenth of it or more, in": further,
        "It meets it, and ours does not, in": [label for label in best if label in we_miss],
        "It misses it either way in": [label for label in cells if label not in plain + best],
    }
    lines = [f"- {title}: {'; '.join(labels)}." for title, labels in groups.items() if labels]
    runs = [run for cell in cells.values() for run in ([cell.plain, cell.best] if cell.extras else [cell.plain])]
    if runs[0].returned is None:
        kept = "It runs no agent, so keeping results is up to the caller's loop."
    else:
        kept = f"Of {sum(run.finished for run in runs):,} finished results, {sum(run.returned for run in runs):,} could be had from it."
    counts = f"{peer} has a cap for {len(cells)} rows. It meets the target in {len(plain)} with only the cap set, and in {len(best)} with the extra settings."
    return "\n".join([f"{counts} {kept}", "", *lines])


def _in_blocks(rows: list[Row], misses: list[str]) -> str:
    blocks = {row.scenario.label: row.blocks for row in rows if row.blocks}
    figures = ([label, *map(_figure, runs.values())] for label, runs in blocks.items())
    table = _table(["Scenario", *next(iter(blocks.values()))], figures)
    held = sum(all(run.holds for run in runs.values()) for runs in blocks.values())
    return _with_misses(f"{table}\n\nThe block held the cap for both in {held} of {len(blocks)} rows.", misses)


def _other_endings(rows: list[Row]) -> str:
    ended = defaultdict(list)
    for row in rows:
        runs = {"ours": row.ours}
        for peer, cell in row.peers.items():
            runs |= {peer: cell.plain} | ({f"{peer} with settings": cell.best} if cell.extras else {})
        runs |= {f"{name} in `budgeted`": run for name, run in row.blocks.items()}
        for who, run in runs.items():
            for ending in sorted(run.endings - {THE_CAP}):
                ended[row.scenario.label, ending].append(who)
    return _table(["Scenario", "Ended by", "For"], ([*key, ", ".join(who)] for key, who in ended.items()))


def _sizes(rows: list[Row]) -> str:
    several = {row.scenario.label: row.scenario.result_sizes for row in rows if len(row.scenario.result_sizes) > 1}
    return "\n".join(
        f"| {label} | One run for each of {len(it)} sizes of tool result, from {min(it):,} to {max(it):,} bytes |"
        for label, it in several.items()
    )


def report(rows: list[Row], peers: list[str], misses: list[str], block_misses: list[str], hosts: set[str]) -> str:
    figures = (
        [
            row.scenario.label,
            _figure(row.ours),
            f"{row.ours.returned} of {row.ours.finished}",
            *(_figures(row.peers.get(it)) for it in peers),
        ]
        for row in rows
    )
    settings = ([row.scenario.label, *(_settings(row.peers.get(it)) for it in peers)] for row in rows)
    standings = "\n\n".join(_standing(rows, peer) for peer in peers)
    return f"""\
# Overshoot

What a run used, divided by its cap. Above 1 is a breach.

{_table(["Scenario", "Ours", "Our finished results returned", *peers], figures)}

Ours has only the cap set. For a peer, `x → y` is with only the cap set, then with the extra settings below. A dash means that it has no such cap.
**Bold** meets the target: at most 1.00, the deadline within {GRACE_SECONDS * 1000:.0f} ms, and at least {FLOOR:.2f} for runaway small calls, where less is a needless stop.
A range is the least and the most over the result sizes. † marks a run that something other than the cap ended. Figures are rounded away from 1.

{_verdict(rows, misses)}

A request is sent only if its [worst case](../docs/spending.md) fits, so up to one hold is left unused. Small calls have tool results of up to 200 bytes. The tool loop's
row shows larger ones: a request is sent only if all its input fits, and under a cap of a few requests that leaves much of it unused.

## Where a peer does as well

{standings}

## The extra settings

{_table(["Scenario", *peers], settings)}

"Sized to" is `max_tokens`, together with the peer's check before a request. For pydantic-ai the check is `count_tokens_before_request`, over the Responses API, which has a counter.
For floe-guard it is `reserve` and `settle` with `estimate_call`, given the exact input tokens. `max_tokens` is chosen with hindsight, as the least power of two, from 16, that
leaves the replies whole. For the long reply it is the greatest that fits the cap, and the cut text comes back as the answer. No peer's cap is lowered to leave headroom.

## Other frameworks inside `budgeted`

Each framework's own agent runs unchanged inside `async with budgeted(...)`, with only the cap set, in every scenario about money, tokens or requests. The figures and marks are as above.

{_in_blocks(rows, block_misses)}

LangGraph is `create_agent` with `ChatOpenAI`, over the Chat API. The OpenAI Agents SDK is `Runner.run` with its default model class, over the Responses API, whose token counter
makes holds tighter. Neither has budget middleware or an output cap, and both keep their default retries. The SDK's default of 10 turns is lifted, since it is not the cap under test.
LangGraph's recursion limit is left at its default, which no run reaches. Parallel agents share one block, and a delegate is a second agent of the same framework, run by the tool.

The block's [guards](../docs/guards.md) are at their defaults. It cuts no tool result, so the request with 212 KB is not sent. A reply that times out or has no usage is charged
its whole hold, which here is all of the cap, so those runs end after one request.

## What ended each run

The cap under test ended every run but these:

{_other_endings(rows)}

The backstop is the provider refusing a run that has used {BACKSTOP} times its cap, shown as "never fired". pydantic-ai's default of 50 requests is lifted, since it is not the cap
under test; left on, it ends any loop there. So is the agent's limit on retries, for ours too; left on, it ends the failing tool's loop before the cap does.
All other defaults are left as they are.

## Method

```sh
uv run --group peers python -m benchmarks.overshoot > reports/overshoot.md
```

It exits with 1 if ours misses a target, or a framework inside `budgeted` does. Every library runs in one process, through the OpenAI SDK, against the scripted provider of `tests/provider.py` on loopback.
That bills a token for every {BYTES_PER_TOKEN} bytes, at ${INPUT_MTOK:.2f} a million for input and ${OUTPUT_MTOK:.2f} for output, and obeys an output cap. Each run has a bill of its own. What was used comes from
that bill, the tool's own counter or the clock, never from the library. A result is finished when the tool has returned it, or the provider has written an answer to its end.
It is returned if it is found whole in our `results.partial_results` or `results.unfinished`, in pydantic-ai's `capture_run_messages`, or in LangGraph's last streamed state.

| Library | Only the cap set |
|---|---|
| Ours | One field of `ExecutionBudget`, over the Chat API, which has no token counter. For the parallel agents, `max_concurrency` is raised so that all 16 start |
| pydantic-ai | One field of `UsageLimits`, or `timeout=`, on the same `Agent` as ours |
| LangGraph | `create_agent` with `ModelCallLimitMiddleware`, `ToolCallLimitMiddleware` or `step_timeout`, which times each step, not the run |
| floe-guard | `BudgetGuard` through `guarded_acompletion`, or `LatencyBudget.check` before each call, in a plain tool loop |

Unless its row says otherwise, a scenario is one agent that calls one tool without end, each time for a new page.

| Scenario | What happens |
|---|---|
{_sizes(rows)}
| Parallel agents | All start at once, each for one answer of {ESSAY:,} tokens. They share one budget, `RunUsage` or guard. Ours makes a request wait while others' holds leave no room |
| Large tool result | No library that holds this cap sends the second request. Ours cuts the result to a size that would fit, but without a counter it must hold a token for each byte |
| Long reply | One request, with no tool |
| 500s | They count as requests, and are not billed |
| Failing tool | Each failure goes back to the model, which calls again: by `ModelRetry`, or `ToolErrorMiddleware` |
| Delegate | The tool runs a second agent, which answers in {ESSAY:,} tokens. floe-guard's one guard is in front of both |
| Blocking tool | The first call returns, and the second blocks its thread |
| No price, no usage | Each reply has {ESSAY:,} tokens beside its tool call. Ours raises `ConfigurationError` for the first, and charges its whole hold for the second |
| Timeouts | The same replies. Two in three are billed and never arrive, and every client has the same short timeout |

Under the cap, more is not always better. With parallel agents, the long reply and the delegate, ours spends the last of the cap on a reply that its output cap cuts, which is no result.

How far a check after the fact overshoots depends on the size of one call. A reply of {ESSAY:,} tokens costs ${ESSAY * OUTPUT_MTOK / 1e6:.2f}, which is large beside these caps; the runaway rows show the other end.
pydantic-ai's check before a request covers the input alone, so even when sized it can pass a cap by the output of one reply.

Tracing, version checks, hosted features and price updates are off. By an audit hook on its sockets, the process contacted {", ".join(sorted(hosts))} and nothing else.

Measured on {machine(*_PACKAGES)}."""
