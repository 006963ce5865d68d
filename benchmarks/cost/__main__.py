"""Prints reports/cost.md, and fails if a bill misses its target."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from agent_utilities import RunFailed
from benchmarks.cost import sides, work
from benchmarks.measuring import machine
from tests.caching_provider import MODEL, CachingProvider

NewWork = Callable[[], work.Work]
PEERS = [partial(side, caching=it) for side in (sides.pydantic_ai, sides.langchain) for it in (False, True)]


async def bill(new_work: NewWork, side: Callable[..., Awaitable[float | None]]) -> tuple[float, float | None]:
    """Return what a new provider bills for the work, and what the side returns."""
    piece = new_work()
    with closing(CachingProvider(piece.script, seconds=piece.reply_seconds)) as provider:
        returned = await side(piece, provider)
        return provider.bill, returned


async def smallest_cap(new_work: NewWork, dearest_run: float) -> float:
    """Search for the smallest `max_cost_usd` under which every run of the work ends `ok`, to within 1%."""

    async def is_enough(cap: float) -> bool:
        try:
            await bill(new_work, partial(sides.ours, cap=cap))
        except RunFailed:
            return False
        return True

    low, high = dearest_run / 2, dearest_run * 2
    while not await is_enough(high):
        low, high = high, high * 2
    while high / low > 1.01:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if await is_enough(middle) else (middle, high)
    return high


async def main(recording: Path) -> list[str]:
    targets: dict[NewWork, tuple[float, float]] = {
        partial(work.recorded_chats, recording): (0.25, 1.02),
        work.tool_loop: (0.15, 1.02),
        work.questions: (0.30, 0.30),
        work.one_request: (1.01, 0.85),
    }
    bills, ratios, caps, misses = [], [], [], []
    for new_work, (most_of_bare, most_of_cached) in targets.items():
        name, (ours, dearest_run) = new_work().name, await bill(new_work, sides.ours)
        theirs = [(await bill(new_work, it))[0] for it in PEERS]
        bare, cached, *langchains = (ours / it for it in theirs)
        cap = await smallest_cap(new_work, dearest_run)
        bills.append(row(name, *(f"${it:.4f}" for it in (ours, *theirs))))
        targeted = f"{bare:.2f} ({most_of_bare:.2f})", f"{cached:.2f} ({most_of_cached:.2f})"
        ratios.append(row(name, *targeted, *(f"{it:.2f}" for it in langchains)))
        caps.append(row(name, f"${dearest_run:.4f}", f"${cap:.4f}", f"{cap / dearest_run:.2f}"))
        misses += [name] * (bare > most_of_bare or cached > most_of_cached)
    peers = "pydantic-ai | with `Caching()` | LangChain | with its caching middleware"
    print(f"""\
# The bill for the same work

These bills come from a server on loopback that follows Anthropic's published rules of prompt caching, at the list prices of `{MODEL}`.
None was checked against an invoice. The model is scripted, so nothing here says anything about the quality of answers.

Our bill with the default settings, divided by each of the others. The targets are in brackets. {f"Missed: {', '.join(misses)}." if misses else "All are met."}

| Work | {peers} |
|---|---|---|---|---|
{"".join(ratios)}
| Work | Ours | {peers} |
|---|---|---|---|---|---|
{"".join(bills)}
In the tool loop the model is not shown the same text. We cut each result at 32 KB, and replace old ones near the 50,000-token input limit, and the
others send everything. The scripted model never reads what was left out. A real one may, and would pay for that.

## The smallest cap

The smallest `max_cost_usd` under which the work ends `ok`, to within 1%. Each turn of a chat is a run of its own, so there it is the cap that every turn fits,
beside the dearest turn.

| Work | Bill of the dearest run | Smallest cap | Cap over bill |
|---|---|---|---|
{"".join(caps)}
No provider promises a hit in its cache, so each request holds its input at the full price, and at least 64 to 256 tokens of output. That hold is what a cap has to
have beyond the bill. Under a cap that is too small for the premium on a write, the request is sent uncached.

## Method

```sh
uv run --group peers python -m benchmarks.cost conversations.json > reports/cost.md
```

| Work | What it is |
|---|---|
| Recorded chats | 12 airline-support conversations with their policy, tool calls and results, from sierra-research/tau-bench, commit 59a200c (MIT, copyright 2024 Sierra). They are not in this project |
| A 60-turn tool loop | 6 KB of instructions. Each result has 4 KB, and every tenth 40 KB |
| Eight questions about one document | A 30 KB document. The others ask all eight at once, with the document first. For us they are eight steps that need one result. A reply takes 0.2 s |
| One request | 30 KB, with no tools and no history |

The file has a `policy`, and `conversations` that are lists of `user`, `assistant`, or `tool` with `arguments` and `result`.

The server counts four bytes of JSON as a token, and has a token counter. It writes a prefix of 1,024 tokens or more at a breakpoint, at 1.25 times the price, and reads one at a tenth.
A breakpoint looks back 20 blocks, and an entry can be read once its request is answered. Entries never expire: a real chat whose turns are more than five minutes apart saves less.
Our runs have no token cap, since the default of 500,000 counts cached tokens too and the tool loop passes it.

Measured on {machine("pydantic-ai-slim", "langchain", "langchain-anthropic")}.""")
    return misses


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


if missed := asyncio.run(main(Path(sys.argv[1]))):
    sys.exit(f"Missed: {', '.join(missed)}")
