"""Never doubles a write.

A write ends in one of three ways. It *failed*, and may be sent again. It is *ambiguous*, and bars itself and every
action that it was part of. Or it is *done*: then it may be repeated on purpose, but if the tool or the step that made
it fails, whoever tries that again is given the first answer.
"""

import asyncio
import itertools
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

import httpx2

from agent_utilities.budget.admission import new_alarm
from agent_utilities.budget.threads import call
from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.gateway.doubts import ended_without_answer
from agent_utilities.models.errors import AmbiguousWrite, BudgetExceeded, GatewayError
from agent_utilities.models.events import WriteChanged
from agent_utilities.models.stop import Counted
from agent_utilities.models.text import as_text

logger = logging.getLogger("agent_utilities")

T = TypeVar("T")
Status = Literal["started", "done", "failed", "ambiguous"]


class AlreadyDone(GatewayError):
    """A lookup found that the write took effect."""

    def __init__(self, summary: str, found: Any) -> None:
        super().__init__(f"{summary} lost its answer, but a lookup shows that it took effect: {as_text(found)[:500]}")
        self.found = found


@dataclass(eq=False)
class Write:
    caller: Caller
    action: Action
    id: str = ""
    status: Status | None = None
    """None until it is admitted."""
    doubt: str | None = None
    """Why it may or may not have taken effect, should it end now."""
    was_accepted: bool = True
    answer: Any = None
    found: Any = None
    ended: Future[None] | None = None
    """Made only if a twin waits for it."""
    enclosing: list[Action] = field(init=False)

    def __post_init__(self) -> None:
        self.enclosing = self.caller.actions

    @property
    def actions(self) -> list[Action]:
        return [*self.enclosing, self.action]

    def report(self, status: Status, by: Caller | None = None) -> None:
        self.status, action = status, self.action
        operation = action.operation or self.caller.operation
        event = WriteChanged(self.caller.step_id, self.id, status, operation, action.summary, action.details)
        (by or self.caller).session.emit(event)

    def error(self) -> GatewayError:
        if self.status == "done":
            return AlreadyDone(self.action.summary, self.found)
        return AmbiguousWrite(
            f"{self.action.summary} may or may not have taken effect: {self.doubt}. It will not be sent again. Do not "
            f"repeat it in another form; report it as unconfirmed ({self.id}).",
            self.id,
        )


class Writes:
    """Those of a run and of the runs nested in it. Safe to call from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._in_flight: list[Write] = []
        self._done: list[Write] = []
        self._barring: list[Write] = []
        """Ambiguous ones, and those that a lookup has since found done."""
        self._cut_off: set[str] = set()
        self._idempotency_keys: dict[tuple[object, ...], str] = {}

    @property
    def bars_anything(self) -> bool:
        return bool(self._barring or self._cut_off)

    async def check(self, caller: Caller, action: Action) -> None:
        """Raise if `action` repeats one that may have taken effect. Lookups get to settle that first."""
        if not self.bars_anything:
            return
        for write in self._barring_of(action):
            if write.status == "ambiguous":
                await self._look_up(write, caller)
            if write.status != "failed":
                raise write.error()
            self._cut_off -= action.keys
        if not self._cut_off.isdisjoint(action.keys):
            raise GatewayError(
                "An earlier call with these arguments was cut off in flight and may have taken effect, so it is not "
                "repeated. Go on without it, and say that it is unconfirmed."
            )

    async def explain(self, caller: Caller, action: Action) -> GatewayError | None:
        """What became of the ambiguous writes of an action that has just failed; None if it had none."""
        if not self._barring_of(action):
            return None
        try:
            await self.check(caller, action)
        except GatewayError as error:
            return error
        return GatewayError(f"{action.summary} lost its answer, and a lookup shows that it did not take effect.")

    def bar(self, action: Action) -> None:
        """For a tool that was cut off, and is not known to only read."""
        self._cut_off |= action.keys

    def claim_idempotency_key(self, key: tuple[object, ...], body: str) -> None:
        if self._idempotency_keys.setdefault(key, body) != body:
            raise GatewayError("This Idempotency-Key was sent before with another body. A new write takes a new key.")

    async def perform(
        self, caller: Caller, action: Action, send: Callable[[Write], Awaitable[T]], replay: Callable[[T], T]
    ) -> T:
        """Make a write. `send` must `admit` each attempt, and keep the write's `doubt` up to date."""
        write = Write(caller, action)
        await self._wait_for_turn(write)
        try:
            if earlier := self._take_unreported(write):
                return replay(earlier.answer)
            write.answer = await send(write)
        except BaseException:
            write.was_accepted = False
            raise
        finally:
            self._end(write)
        return cast(T, write.answer)

    async def declare(self, caller: Caller, action: Action, work: Callable[[], Awaitable[T]]) -> T:
        """Run a tool, a step or an operation that is declared a write."""

        async def send(write: Write) -> T:
            self.admit(write)
            action.has_spare_count = True
            try:
                return await work()
            except BaseException as error:
                # If a write inside it is ambiguous, that one says more exactly what is in doubt.
                if ended_without_answer(error, action.known_errors) and not self._barring_of(action):
                    is_cancelled = isinstance(error, asyncio.CancelledError)
                    write.doubt = "it was cut off" if is_cancelled else "it timed out or lost its connection"
                raise

        return await self.perform(caller, action, send, replay=lambda answer: answer)

    def admit(self, write: Write, *caps: Counted) -> None:
        """Count one attempt as a side effect, and against `caps`."""
        with self._lock:
            payer = _payer_of(write)
            is_free = payer or write.action.is_counted
            write.caller.ledger.count(*caps, *(() if is_free else ("side_effects",)))
            if payer:
                payer.has_spare_count = False
        if write.status is None:
            write.id = f"write-{next(self._numbers)}"
            write.report("started")

    def require_room(self, write: Write, *caps: Counted) -> None:
        write.caller.ledger.require(*caps, *(() if _payer_of(write) else ("side_effects",)))

    def lose(self, write: Write, doubt: str) -> None:
        """The answer broke off after the write had ended."""
        write.doubt = doubt
        with self._lock:
            self._barring.append(write)
        write.report("ambiguous")

    async def _wait_for_turn(self, write: Write) -> None:
        """The same write twice at once would be sent before the first could turn out ambiguous."""
        action, enclosing = write.action, write.enclosing
        while True:
            await self.check(write.caller, action)
            with self._lock:
                twins = [it for it in self._in_flight if it.action.keys & action.keys and it.action not in enclosing]
                if not twins and not self._barring_of(action):
                    self._in_flight.append(write)
                    return
                if twins:
                    ended = twins[0].ended = twins[0].ended or new_alarm()
            if twins:
                await asyncio.wrap_future(ended)

    def _take_unreported(self, write: Write) -> Write | None:
        with self._lock:
            for earlier in [it for it in self._done for action in it.enclosing if action.has_failed]:
                if earlier.status == "done" and earlier.action.keys & write.action.keys:
                    earlier.enclosing = write.enclosing
                    return earlier
        return None

    def _end(self, write: Write) -> None:
        status: Status = "ambiguous" if write.doubt else "done" if write.was_accepted else "failed"
        if write.status == "started":
            write.report(status)
        with self._lock:
            self._in_flight.remove(write)
            if write.status == "ambiguous":
                self._barring.append(write)
            elif write.status == "done" and write.action.can_be_replayed:
                self._done.append(write)
        if write.ended:
            write.ended.set_result(None)

    def _barring_of(self, action: Action) -> list[Write]:
        return [write for write in self._barring if any(it.keys & action.keys for it in write.actions)]

    async def _look_up(self, write: Write, caller: Caller) -> None:
        owner = next((action for action in reversed(write.actions) if action.lookup), None)
        if owner is None or (lookup := owner.lookup) is None:
            return
        owner.lookup = None  # The lookup's own calls must not start it again.
        try:
            found = _finding(await call(lookup, owner.operation))
        except BudgetExceeded:
            return
        except Exception:
            logger.warning("The lookup of %r failed, so it stays ambiguous", owner.operation, exc_info=True)
            return
        finally:
            owner.lookup = lookup
        if found is not None:
            write.found = found
            write.report("done", caller)
        elif not owner.has_thread:
            with self._lock:
                self._barring.remove(write)
            write.report("failed", caller)


def _payer_of(write: Write) -> Action | None:
    return next((action for action in reversed(write.enclosing) if action.has_spare_count), None)


def _finding(answer: Any) -> Any:
    """What a lookup found; None if it found that nothing happened."""
    if isinstance(answer, httpx2.Response):
        return None if answer.status_code == 404 else answer.raise_for_status()
    return None if answer is False or (isinstance(answer, list) and not answer) else answer
