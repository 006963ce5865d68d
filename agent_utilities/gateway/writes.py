"""Never doubles a write.

A write ends in one of three ways. It *failed*, and may be sent again. It is *ambiguous*, and bars itself and every
action that it was part of, until a lookup settles it. Or it is *done*, and `Replays` takes over.
"""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import httpx2

from agent_utilities.budget.threads import new_alarm
from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.gateway.doubts import Doubt, doubt_after_declared
from agent_utilities.gateway.earlier import recalled_for
from agent_utilities.gateway.lookups import look_up
from agent_utilities.gateway.replays import Replays
from agent_utilities.gateway.write import Status, Write
from agent_utilities.models.errors import ApprovalRefused, AwaitsApproval, GatewayError
from agent_utilities.models.events import SideEffectCounted
from agent_utilities.models.stop import Counted
from agent_utilities.models.text import as_text
from agent_utilities.store.resuming.recall import Recall

T = TypeVar("T")

_CUT_OFF = (
    "An earlier call with these arguments was cut off in flight and may have taken effect, so it is not repeated. "
    "Go on without it, and say that it is unconfirmed."
)


@dataclass(frozen=True)
class _Bar:
    reason: str
    operation: str | None = None
    """A write that has another id is another write, however like this one it looks."""


class Writes:
    """Those of a run and of the runs nested in it. Safe to call from any thread."""

    def __init__(self, recall: Recall | None) -> None:
        self.results: dict[str, Any] = {}
        """Of the operations that are done, by their ids."""
        self._lock = threading.Lock()
        self._numbers = numbers_after(recall.writes if recall else ())
        self._in_flight: list[Write] = []
        self._ambiguous: list[Write] = []
        self._bars: dict[str, _Bar] = dict.fromkeys(recall.bars if recall else (), _Bar(_CUT_OFF))
        self._replays = Replays()
        self._idempotency_keys: dict[tuple[object, ...], str] = {}

    # Barring

    @property
    def bars_anything(self) -> bool:
        return bool(self._ambiguous or self._bars)

    async def check(self, caller: Caller, action: Action) -> None:
        """Raise if `action` repeats one that may have taken effect. Lookups get to settle that first."""
        if not self.bars_anything:
            return
        for write in self._in_doubt_for(action):
            await self._settle(write, caller)
            if write.status == "ambiguous":
                raise write.ambiguity()
        for bar in filter(None, map(self._bars.get, action.keys)):
            if bar.operation is None or caller.operation in (None, bar.operation):
                raise GatewayError(bar.reason)

    async def explain(self, caller: Caller, action: Action) -> GatewayError | None:
        """What became of the ambiguous writes of an action that has just ended; None if it had none."""
        if not self._in_doubt_for(action):
            return None
        try:
            await self.check(caller, action)
        except GatewayError as error:
            return error
        return GatewayError(f"{action.summary} lost its answer, and a lookup shows that it did not take effect.")

    def bar_cut_off(self, action: Action) -> None:
        self._bars |= dict.fromkeys(action.keys, _Bar(_CUT_OFF))

    def claim_idempotency_key(self, key: tuple[object, ...], body: str) -> None:
        if self._idempotency_keys.setdefault(key, body) != body:
            raise GatewayError("This Idempotency-Key was sent before with another body. A new write takes a new key.")

    # Writing

    async def perform(
        self, caller: Caller, action: Action, send: Callable[[Write], Awaitable[T]], replay: Callable[[T], T]
    ) -> T:
        """Make a write. `send` must `admit` each attempt, and keep the write's `doubt` up to date."""
        write = Write(caller, action)
        await self._wait_for_turn(write)
        try:
            if action.operation in self.results:
                return replay(self.results[action.operation])
            with self._lock:
                earlier = self._replays.take(write)
            if earlier:
                write.report_replay(earlier.id)
                for outer in write.actions:
                    outer.replayed += (action.summary,)
                return replay(earlier.answer)
            if recalled := await recalled_for(write):
                write.status, write.answer = "done", recalled.answer
                return replay(recalled.answer)
            write.answer = await send(write)
        except BaseException as error:
            write.was_accepted = False
            if write.status is None and caller.unit and isinstance(error, ApprovalRefused | AwaitsApproval):
                write.id = self.new_id()
                write.report("failed")  # So that a resumed run does not take it for a new write.
            raise
        finally:
            self._end(write)
        return cast(T, write.answer)

    async def declare(self, caller: Caller, action: Action, work: Callable[[], Awaitable[T]]) -> T:
        """Run a tool, a step or an operation that is declared a write."""

        async def send(write: Write) -> T:
            try:
                self.admit(write)
            except Exception as error:
                caller.report_denial(error, "write", action.operation or "")
                raise
            action.has_prepaid_effect = True
            if caller.session.record:
                await caller.session.record.before_acting(caller.ledger)
            try:
                answer = await work()
            except BaseException as error:
                write.doubt = doubt_after_declared(caller, action, error, self._doubts_inside(action))
                raise
            if action.operation:  # It is made only once, so a refusal must not pass for its result.
                is_refusal = isinstance(answer, httpx2.Response) and answer.is_error
                write.was_accepted = action.last_write_was_accepted and not is_refusal
                action.is_done_over = not write.was_accepted
            return answer

        return await self.perform(caller, action, send, replay=lambda answer: answer)

    def admit(self, write: Write, *caps: Counted) -> None:
        """Count one attempt as a side effect, and against `caps`."""
        with self._lock:
            payer = _payer_among(write.enclosing)
            is_free = payer or write.action.is_counted
            write.caller.ledger.count(*caps, *(() if is_free else ("side_effects",)))
            if payer:
                payer.has_prepaid_effect = False
        if not is_free and write.caller.session.record:
            write.caller.session.emit(SideEffectCounted(write.caller.step_id))
        if write.status is None:
            write.id = write.action.write_id = self.new_id()
            write.report("started")

    def new_id(self) -> str:
        return f"write-{next(self._numbers)}"

    def require_room(self, caller: Caller, *caps: Counted) -> None:
        caller.ledger.require(*caps, *(() if _payer_among(caller.actions) else ("side_effects",)))

    def lose(self, write: Write, doubt: Doubt, details: Any) -> None:
        """The answer broke off after the write had ended."""
        write.doubt, write.action.details = doubt, details
        write.report("ambiguous")
        with self._lock:
            self._ambiguous.append(write)

    def accepted_inside(self, action: Action) -> list[Write]:
        with self._lock:
            return self._replays.inside(action)

    async def _wait_for_turn(self, write: Write) -> None:
        """The same write twice at once would be sent before the first could turn out ambiguous."""
        action, enclosing = write.action, write.enclosing
        while True:
            await self.check(write.caller, action)
            with self._lock:
                twins = [it for it in self._in_flight if it.action.keys & action.keys and it.action not in enclosing]
                if not twins and not self._in_doubt_for(action):
                    self._in_flight.append(write)
                    return
                if twins:
                    ended = twins[0].ended = twins[0].ended or new_alarm()
            if twins:
                await asyncio.wrap_future(ended)

    def _end(self, write: Write) -> None:
        status: Status = "ambiguous" if write.doubt else "done" if write.was_accepted else "failed"
        if write.status == "started":
            write.report(status)
            for action in write.enclosing:
                action.last_write_was_accepted = status == "done"
        write.action.details = None  # The action is kept for the rest of the run, and a body can be large.
        with self._lock:
            self._in_flight.remove(write)
            if write.status == "ambiguous":
                self._ambiguous.append(write)
            elif write.status == "done":
                self._replays.add(write)
                if write.action.operation:
                    self.results[write.action.operation] = write.answer
        if write.ended:
            write.ended.set_result(None)

    # Settling

    def _in_doubt_for(self, action: Action) -> list[Write]:
        return [write for write in self._ambiguous if any(it.keys & action.keys for it in write.actions)]

    def _doubts_inside(self, action: Action) -> list[Doubt]:
        return [write.doubt for write in self._ambiguous if write.doubt and action in write.enclosing]

    async def _settle(self, write: Write, caller: Caller) -> None:
        owner = next((action for action in reversed(write.actions) if action.lookup is not None), None)
        finding = await look_up(owner) if owner else None
        if not (owner and owner.operation and finding and write.doubt) or write.status != "ambiguous":
            return
        if finding.took_effect:
            found = finding.value.text if isinstance(finding.value, httpx2.Response) else as_text(finding.value)
            reason = f"{write.action.summary} lost its answer, but a lookup shows that it took effect: {found[:500]}"
            self.results[owner.operation] = finding.value
            # What failed around it might come back with a new id.
            failed = [it for it in write.actions[: write.actions.index(owner)] if it.has_failed]
            self._bars |= {key: _Bar(reason) for action in (*failed, owner) for key in action.keys}
            self._bars |= dict.fromkeys(write.action.keys, _Bar(reason, owner.operation))
        elif write.doubt.may_be_running:
            return
        with self._lock:
            self._ambiguous.remove(write)
        if finding.took_effect:
            write.report("done", caller, operation=owner.operation, answer=finding.value, is_looked_up=True)
        else:
            write.report("failed", caller)


def numbers_after(ids: Iterable[str]) -> "itertools.count[int]":
    """So that ids such as `write-3` are unique over a chain of runs."""
    return itertools.count(max((int(id.rpartition("-")[2]) for id in ids), default=0) + 1)


def _payer_among(enclosing: list[Action]) -> Action | None:
    return next((action for action in reversed(enclosing) if action.has_prepaid_effect), None)
