"""Slows all of a process's requests to a model down, once its provider has said that they are too many.

A refusal pauses them all, halves how many may be in flight, and spaces their starts out. Each reply then lets one more
be in flight and shortens the spacing. The limits are lifted when nothing waits, or after a while with no refusal.
"""

import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import lru_cache
from urllib.parse import urlsplit
from weakref import WeakSet

from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models import Model

from agent_utilities.budget.admission import Hold
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import new_alarm, run_on_a_spare_loop, running_loop
from agent_utilities.metering import failures
from agent_utilities.metering.memory import Memory

logger = logging.getLogger("agent_utilities")

_LONGEST_PAUSE_SECONDS = 60  # A longer one may be about that request alone, which waits it out itself.
_SECONDS_TO_GET_A_HOLD = 1
_QUIET_SECONDS = 30
_FIRST_SPACING_SECONDS, _WIDEST_SPACING_SECONDS, _SPACING_KEPT = 0.05, 5, 0.95
_REFUSALS_BEFORE_A_WARNING = 4


class Throttled(ModelHTTPError):
    """A request was not sent, since its model's pause is longer than it can wait."""


class Slot:
    """One request's place among those that are in flight to a model."""

    def __init__(self, throttle: "Throttle", ledger: Ledger) -> None:
        self.slowdowns = throttle.slowdowns
        """How many slowdowns came before it. Requests that were sent together are refused together, and count once."""
        self.lapses_at: float | None = ledger.clock() + _SECONDS_TO_GET_A_HOLD
        """When it stops keeping others out, if its request is still waiting for room in a budget. None once sent."""
        self._throttle, self._clock = throttle, ledger.clock

    def end(self, error: BaseException | None = None) -> None:
        """Give the place up, and say how the request ended."""
        self._throttle.end(self, error, self._clock())


class Throttle:
    """The pause, the concurrency and the spacing that all requests to one model keep to. Safe on any thread."""

    def __init__(self, model_name: str = "a model") -> None:
        self.slowdowns = 0
        self._model_name, self._lock = model_name, threading.Lock()
        self._slots: WeakSet[Slot] = WeakSet()
        self._waiting: list[_Waiter] = []
        self._limit: int | None = None
        self._spacing = self._paused_until = self._next_start = 0.0
        self._refusals_in_a_row = 0

    def pause_left(self, ledger: Ledger) -> float:
        """Return the seconds until any request may be sent."""
        return 0 if self._limit is None else max(self._paused_until - ledger.clock(), 0)

    async def admit(
        self,
        ledger: Ledger,
        reserve: Callable[[], Awaitable[Hold]],
        *,
        patience: float = math.inf,
        insists: bool = False,
        is_blocking: bool = False,
    ) -> tuple[Slot, Hold]:
        """Get a request its slot, and then its hold from `reserve`. Nothing is held while it waits for its slot.

        If the wait would outlast `patience` or the deadline, raise `Throttled`, or with `insists` jump the queue.
        """
        while True:
            slot = self._slot_now(ledger) if self._limit is None else await self._slot(ledger, patience, is_blocking)
            if (jumps_the_queue := slot is None) and not insists:
                reason = f"Not sent: the model is rate limited or overloaded for {self.pause_left(ledger):.0f} s more."
                raise Throttled(429, self._model_name, reason)
            slot = slot or self._slot_now(ledger)
            try:
                hold = await reserve()
            except BaseException as error:
                slot.end(error)
                raise
            if self._starts(slot, ledger.clock(), anyway=jumps_the_queue or (is_blocking and bool(running_loop()))):
                return slot, hold
            ledger.release(hold)

    def end(self, slot: Slot, error: BaseException | None, now: float) -> None:
        """Take a request out of flight, and slow down or speed up by how it ended."""
        with self._lock:
            self._lift_if_quiet(now)
            is_news = slot.slowdowns == self.slowdowns
            if error and slot.lapses_at is None and failures.is_rate_limit(error):
                if is_news:
                    self._slow_down(now)
                pause = min(failures.back_off(error, self._refusals_in_a_row - 1), _LONGEST_PAUSE_SECONDS)
                self._paused_until = max(self._paused_until, now + pause)
            elif self._limit is not None and error is None and is_news and slot in self._slots:
                self._speed_up(self._limit)
            self._slots.discard(slot)
            self._wake_the_first()

    def _slow_down(self, now: float) -> None:
        if self._limit is None:
            self._spacing, self._refusals_in_a_row = 0, 0
        elif not self._refusals_in_a_row:  # Some get through, so it is their rate that is too high.
            self._spacing = min(max(2 * self._spacing, _FIRST_SPACING_SECONDS), _WIDEST_SPACING_SECONDS)
        self._limit = max(self._in_flight(now) // 2, 1)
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

    async def _slot(self, ledger: Ledger, patience: float, is_blocking: bool) -> Slot | None:
        """Wait for a slot, or return None as soon as it is clear that none will come in time."""
        until = min(ledger.clock() + patience, ledger.deadline or math.inf)
        if not is_blocking:
            return await self._in_order(ledger, until)
        if not running_loop():
            return run_on_a_spare_loop(self._in_order(ledger, until))
        # It skips the queue, since those ahead of it may need the event loop that it blocks.
        if self._paused_until < until:
            time.sleep(self.pause_left(ledger))  # noqa: ASYNC251
        return self._slot_now(ledger)

    async def _in_order(self, ledger: Ledger, until: float) -> Slot | None:
        waiter = _Waiter()
        with self._lock:
            self._waiting.append(waiter)
        try:
            while True:
                with self._lock:
                    if (seconds := self._wait_of(waiter, now := ledger.clock())) <= 0:
                        self._next_start = now + self._spacing
                        self._slots.add(slot := Slot(self, ledger))
                        return slot
                    if max(self._paused_until, now) >= until:
                        return None
                    waiter.alarm = new_alarm()
                await ledger.pause(min(seconds, until - now), until=waiter.alarm)
                ledger.require()
        finally:
            with self._lock:
                self._waiting.remove(waiter)
                self._wake_the_first()

    def _wait_of(self, waiter: "_Waiter", now: float) -> float:
        """Return how long a request has to wait before it looks again, unless it is woken sooner."""
        self._lift_if_quiet(now)
        if self._limit is None:
            return 0
        if waiter is not self._waiting[0]:
            return _QUIET_SECONDS
        if self._in_flight(now) >= self._limit:
            return _SECONDS_TO_GET_A_HOLD
        return max(self._paused_until, self._next_start) - now

    def _slot_now(self, ledger: Ledger) -> Slot:
        with self._lock:
            self._slots.add(slot := Slot(self, ledger))
        return slot

    def _starts(self, slot: Slot, now: float, *, anyway: bool) -> bool:
        """Put a request in flight, unless the model has slowed down or filled up while it waited for its hold."""
        with self._lock:
            self._slots.discard(slot)
            limit = None if anyway else self._limit
            # Having its hold, it goes before any slot that still waits for one.
            if limit and (now < self._paused_until or sum(it.lapses_at is None for it in self._slots) >= limit):
                self._wake_the_first()
                return False
            slot.lapses_at, slot.slowdowns = None, self.slowdowns
            self._slots.add(slot)
            return True

    def _in_flight(self, now: float) -> int:
        return sum(it.lapses_at is None or now < it.lapses_at for it in self._slots)

    def _wake_the_first(self) -> None:
        if self._waiting and not (alarm := self._waiting[0].alarm).done():
            alarm.set_result(None)


class _Waiter:
    """A request that waits for its slot."""

    def __init__(self) -> None:
        self.alarm: Future[None] = new_alarm()


_in_process = Memory(Throttle)


def throttle_of(model: Model | EmbeddingModel, api_key: object = None) -> Throttle:
    """Return the throttle of a model at its host and under its key, whichever client asks.

    The key is by default that of the model's own client. A model with no host has a throttle to itself.
    """
    if not model.base_url:
        return _in_process.of(model)
    api_key = api_key or getattr(client_of(model), "api_key", None)
    host = urlsplit(model.base_url).netloc.removesuffix(":443")
    return _at_a_host(model.model_name, host, hash(api_key) if isinstance(api_key, str) else None)


def client_of(model: Model | EmbeddingModel) -> object:
    """Return a model's SDK client, if it shows one."""
    return getattr(model, "client", None)


@lru_cache(maxsize=4_096)
def _at_a_host(model_name: str, host: str, key: int | None) -> Throttle:
    return Throttle(model_name)
