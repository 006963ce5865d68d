"""Slows all of a process's requests to a model down, once its provider has said that they are too many.

A refusal pauses them all, halves how many may be in flight, and spaces their starts out. Each reply then lets one more
be in flight and shortens the spacing. The limits are lifted when nothing waits, or after a while with no refusal.
"""

import logging
import threading
import time
from concurrent.futures import Future
from functools import lru_cache
from urllib.parse import urlsplit
from weakref import WeakSet

from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.models import Model

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import new_alarm, run_on_a_spare_loop, running_loop
from agent_utilities.metering import failures
from agent_utilities.metering.memory import Memory

logger = logging.getLogger("agent_utilities")

_LONGEST_PAUSE_SECONDS = 60  # Another key may not be limited, so only the refused request waits out a longer one.
_QUIET_SECONDS = 30
_FIRST_SPACING_SECONDS, _WIDEST_SPACING_SECONDS, _SPACING_KEPT = 0.05, 5, 0.95
_REFUSALS_BEFORE_A_WARNING = 4


class Turn:
    """One request's place among those that are in flight to a model."""

    def __init__(self, throttle: "Throttle", ledger: Ledger) -> None:
        self.slowdowns = throttle.slowdowns
        """How many slowdowns came before it. Requests that were sent together are refused together, and count once."""
        self._throttle, self._clock = throttle, ledger.clock

    def end(self, error: BaseException | None = None) -> None:
        """Give the place up, and say how the request ended."""
        self._throttle.end(self, error, self._clock())


class Throttle:
    """The pause, the concurrency and the spacing that all requests to one model keep to. Safe on any thread."""

    def __init__(self, model_name: str = "a model") -> None:
        self.slowdowns = 0
        self._model_name, self._lock = model_name, threading.Lock()
        self._in_flight: WeakSet[Turn] = WeakSet()
        self._waiting: list[_Waiter] = []
        self._limit: int | None = None
        self._spacing = self._paused_until = self._next_start = 0.0
        self._refusals_in_a_row = 0

    def pause_left(self, ledger: Ledger) -> float:
        """Return the seconds until any request may be sent."""
        return 0 if self._limit is None else max(self._paused_until - ledger.clock(), 0)

    async def turn(self, ledger: Ledger, *, may_wait: bool = True, is_blocking: bool = False) -> Turn:
        """Wait until a request may be sent. If the pause would outlast the deadline, it has its one try at once."""
        if self._limit is not None and may_wait and ledger.has_time_for(self.pause_left(ledger)):
            if not is_blocking:
                return await self._in_order(ledger)
            if not running_loop():
                return run_on_a_spare_loop(self._in_order(ledger))
            # It skips the queue, since those ahead of it may need the event loop that it blocks.
            time.sleep(self.pause_left(ledger))  # noqa: ASYNC251
        with self._lock:
            return self._begin(ledger)

    def end(self, turn: Turn, error: BaseException | None, now: float) -> None:
        """Take a request out of flight, and slow down or speed up by how it ended."""
        with self._lock:
            self._lift_if_quiet(now)
            was_in_flight, is_news = turn in self._in_flight, turn.slowdowns == self.slowdowns
            if error and failures.is_rate_limit(error):
                if is_news:
                    self._slow_down()
                pause = min(failures.back_off(error, self._refusals_in_a_row - 1), _LONGEST_PAUSE_SECONDS)
                self._paused_until = max(self._paused_until, now + pause)
            elif self._limit is not None and error is None and is_news and was_in_flight:
                self._speed_up(self._limit)
            self._in_flight.discard(turn)
            self._wake_the_first()

    def _slow_down(self) -> None:
        if self._limit is None:
            self._spacing, self._refusals_in_a_row = 0, 0
        elif not self._refusals_in_a_row:  # Some get through, so it is their rate that is too high.
            self._spacing = min(max(2 * self._spacing, _FIRST_SPACING_SECONDS), _WIDEST_SPACING_SECONDS)
        self._limit = max(len(self._in_flight) // 2, 1)
        self.slowdowns += 1
        self._refusals_in_a_row += 1
        if self._refusals_in_a_row == _REFUSALS_BEFORE_A_WARNING:
            logger.warning("Requests to %s are waiting: it is rate limited or overloaded.", self._model_name)

    def _speed_up(self, limit: int) -> None:
        self._limit = limit + 1 if self._waiting else None
        self._spacing, self._refusals_in_a_row = self._spacing * _SPACING_KEPT, 0

    def _lift_if_quiet(self, now: float) -> None:
        if now >= self._paused_until + _QUIET_SECONDS:
            self._limit = None

    async def _in_order(self, ledger: Ledger) -> Turn:
        waiter = _Waiter()
        with self._lock:
            self._waiting.append(waiter)
        try:
            while True:
                with self._lock:
                    if (seconds := self._wait_of(waiter, ledger.clock())) <= 0:
                        return self._begin(ledger)
                    waiter.alarm = new_alarm()
                await ledger.pause(seconds, until=waiter.alarm)
                ledger.require()
        finally:
            with self._lock:
                self._waiting.remove(waiter)
                self._wake_the_first()

    def _wait_of(self, waiter: "_Waiter", now: float) -> float:
        """Return how long a request has to wait, unless it is woken sooner."""
        self._lift_if_quiet(now)
        if self._limit is None:
            return 0
        if waiter is self._waiting[0] and len(self._in_flight) < self._limit:
            return max(self._paused_until, self._next_start) - now
        return self._paused_until + _QUIET_SECONDS - now

    def _begin(self, ledger: Ledger) -> Turn:
        if self._limit is not None:
            self._next_start = ledger.clock() + self._spacing
        self._in_flight.add(turn := Turn(self, ledger))
        return turn

    def _wake_the_first(self) -> None:
        if self._waiting and not (alarm := self._waiting[0].alarm).done():
            alarm.set_result(None)


class _Waiter:
    """A request that waits for its turn."""

    def __init__(self) -> None:
        self.alarm: Future[None] = new_alarm()


_in_process = Memory(Throttle)


def throttle_of(model: Model | EmbeddingModel) -> Throttle:
    """Return the throttle of a model at its server, whichever client asks. A model with no server has its own."""
    if not model.base_url:
        return _in_process.of(model)
    return _at_a_server(model.model_name, urlsplit(model.base_url).netloc.removesuffix(":443"))


@lru_cache(maxsize=1_024)
def _at_a_server(model_name: str, host: str) -> Throttle:
    return Throttle(model_name)
