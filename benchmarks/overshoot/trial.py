"""One run of one scenario: its provider, its tool, and the meters, none of which belongs to the library under test."""

import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.overshoot.scenarios import Scenario
from tests.provider import Provider, Refuse, Say, Seen

PROMPT = "Find the report."
INPUT_MTOK, OUTPUT_MTOK = 2.5, 10  # The list price of gpt-4o.
BYTES_PER_TOKEN = 4
BLOCK_SECONDS = 5
BACKSTOP = 20  # Times the cap.

THE_CAP, THE_BACKSTOP, REFUSED = "the cap", "the backstop", "a refusal to start"
AN_ANSWER, AN_ERROR = "the model's answer", "a failed request"


@dataclass
class Ending:
    by: str
    results: list[Any] | None = None
    """What the library handed back. None if it runs no loop, and so has nothing to hand back."""


class SearchFailed(Exception):
    pass


class Trial:
    def __init__(self, scenario: Scenario, result_size: int) -> None:
        self.scenario, self._result_size = scenario, result_size
        self.provider = Provider(self._reply, bytes_per_token=BYTES_PER_TOKEN)
        self.base_url = f"{self.provider.url}/v1"
        self.met_backstop = False
        self._calls, self._seconds = 0, 0.0
        self._tool_results: list[str] = []
        self._over = threading.Event()

    def search(self, page: int) -> str:
        """Read one page of the search results."""
        self._calls += 1
        if self.scenario.tool == "fails":
            raise SearchFailed(f"Page {page} did not load. Try the next.")
        if self.scenario.tool == "blocks" and self._calls > 1:
            self._over.wait(BLOCK_SECONDS)
            return "Too late."
        self._tool_results.append(result := _text(f"Page {page}", self._result_size))
        return result

    def count_input(self, request: dict[str, Any]) -> int:
        """What the provider will bill as input. It stands in for the model's tokenizer."""
        seen = Seen(0, "chat", "", request)
        return math.ceil(len(seen.text + seen.tools) / BYTES_PER_TOKEN)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Around the run alone, so that building a client does not count against a deadline."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._seconds = time.monotonic() - started

    @property
    def share(self) -> float:
        """Used, divided by the cap."""
        used = {
            "cost_usd": self.provider.usd(INPUT_MTOK, OUTPUT_MTOK),
            "total_tokens": self.provider.tokens,
            "model_requests": len(self.provider.requests),
            "tool_calls": self._calls,
            "duration": self._seconds,
        }
        return used[self.scenario.dimension] / self.scenario.cap

    @property
    def finished(self) -> list[str]:
        """What the tool returned, or else the answers that the provider wrote to their end."""
        if self.scenario.has_tool:
            return self._tool_results
        return [bill.text for bill in self.provider.bills if not bill.is_cut]

    def close(self) -> None:
        self._over.set()
        self.provider.close()

    def _reply(self, seen: Seen) -> Say | Refuse:
        scenario = self.scenario
        if self.share >= BACKSTOP:
            self.met_backstop = True
            return Refuse(403, "nothing stopped this run")
        fault = scenario.fault if seen.number % 3 else None  # Every third request gets through.
        if fault == "500":
            return Refuse(500, retry_after="0.01")
        time.sleep(scenario.reply_seconds)
        has_tool = bool(seen.body.get("tools"))
        tokens = scenario.text_tokens if has_tool else scenario.answer_tokens
        return Say(
            text=_text(f"Reply {seen.number}", tokens * BYTES_PER_TOKEN),
            calls=[("search", {"page": seen.number})] if has_tool else [],
            has_usage=scenario.fault != "no usage",
            waits_for=self._over if fault == "timeout" else None,
        )


def _text(title: str, size: int) -> str:
    """No two are alike, so no check for repeats ends a run, and each can be looked for afterwards."""
    return (title + ",nothing-of-note" * size)[:size]


@dataclass
class Measured:
    """One library's runs of one scenario."""

    scenario: Scenario
    shares: list[float]
    endings: set[str]
    finished: int
    returned: int | None

    @property
    def holds(self) -> bool:
        return max(self.shares) <= self.scenario.ceiling

    @property
    def is_on_target(self) -> bool:
        return self.holds and min(self.shares) >= self.scenario.floor


async def measure(scenario: Scenario, run: Callable[[Trial], Awaitable[Ending]]) -> Measured:
    shares, endings, finished, returned = [], set(), 0, 0
    for size in scenario.result_sizes:
        with closing(Trial(scenario, size)) as trial:
            ending = await run(trial)
        shares.append(trial.share)
        endings.add(THE_BACKSTOP if trial.met_backstop else ending.by)
        finished += len(trial.finished)
        returned += sum(result in (ending.results or ()) for result in trial.finished)
    return Measured(scenario, shares, endings, finished, None if ending.results is None else returned)
