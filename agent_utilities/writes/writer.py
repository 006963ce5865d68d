"""Makes a run's writes, and runs its work, under the five rules in this package's docstring."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from agent_utilities.budget.threads import new_alarm
from agent_utilities.models import events
from agent_utilities.models.caps import CountedCap
from agent_utilities.models.copies import copy_of
from agent_utilities.models.errors import (
    ApprovalRefused,
    was_blocked,
)
from agent_utilities.models.external import CHANNELS
from agent_utilities.writes import pairing, retracing, reviews
from agent_utilities.writes.doubts import Doubts
from agent_utilities.writes.log import Work, Write, WriteLog, owners_among
from agent_utilities.writes.names import Names
from agent_utilities.writes.outcomes import Doubt
from agent_utilities.writes.retracing import Retrace
from agent_utilities.writes.tries import Outgoing, Redo, Try, WriteSite

T = TypeVar("T")

_RECHECK_SECONDS = 0.05
_MOST_SECONDS_TO_END = 30
_NOT_SENT = {
    "happened": "This was not sent again: it is confirmed to have taken effect, but its answer was lost.",
    "skip": "This was not sent: a person decided to go on without it.",
}


class Writes:
    """Makes the writes of a run and of the runs nested in it, from any thread."""

    def __init__(self, log: WriteLog) -> None:
        self.log, self.doubts, self.names = log, Doubts(log), Names(log)
        self.reached: set[str] = set()
        """The keys of the writes that this run has come to."""
        self._in_flight: dict[str, Future[None]] = {}

    # Work

    def begin(self, caller: WriteSite) -> Work | None:
        """Start the caller's innermost try. Return the work that it takes the place of, if any."""
        work = caller.tries[-1]
        work.began_at = caller.ledger.clock()
        if work.step:
            work.step.note_parent(work.parent)
        if not self.log.works:
            return None
        with self.log.lock:
            return pairing.begin(self.log, work)

    async def run(self, caller: WriteSite, code: Awaitable[T]) -> T:
        """Run the code of the caller's innermost try, which has begun, and account for how it ends."""
        work = caller.tries[-1]
        try:
            result = await code
            if work.kind == "named":
                await self._see_out(work)
            elif work.kind != "tool" and work.id in self.log.works:  # A tool's step waits for what the tool left.
                with suppress(asyncio.CancelledError):  # The step has finished, so a stop must not cost its result.
                    await self._see_out(work)
            if work.redo:
                with self.log.lock:
                    retracing.check_ending(self.log, caller, work)
        except BaseException as error:
            work.has_failed = True
            with self.log.lock:
                if work.redo and not was_stopped(caller, error) and not self.doubts.stopping(caller):
                    retracing.suspect_answers(self.log, caller, work.redo.answered)
                if work.kind == "tool":
                    self.give_up(work.id, caller.step_id, caller.emit)
            if isinstance(error, Exception) and work.kind != "tool":
                await self._see_out(work)
            raise
        if work.kind == "tool" and work.id in self.log.works:
            self.log.record(events.WorkReturned(caller.step_id, work.id, copy_of(result)), caller.emit)
        return result

    def stored_result(self, caller: WriteSite, replaced: Work | None) -> tuple[Any] | None:
        """Return the result of the equal call that a begun tool call has `replaced`, if that call wrote."""
        if not (replaced and replaced.result):
            return None
        with self.log.lock:
            answered = retracing.answer_call(self.log, caller)
            self.reached.update(it.intent.key for it in answered)
            if answered:
                call = caller.tries[-1]
                call.replayed = (call.summary,)
                self.log.record(events.WorkReturned(caller.step_id, call.id, replaced.result[0]), caller.emit)
        return replaced.result if answered else None

    def resume_inside(self, caller: WriteSite, node: str) -> None:
        """Note that an agent or a nested run goes on from the journal, and so will not make its writes again."""
        if caller.step:
            caller.step.note_parent(node)
        with self.log.lock:
            retracing.excuse_resumed(self.log, caller, node)

    def give_up(self, id: str, step_id: str, emit: events.Emit) -> None:
        """Let other work take the place of the work with this id."""
        if (work := self.log.works.get(id)) and work not in self.log.given_up:
            self.log.record(events.WorkGivenUp(step_id, id), emit)

    async def once(
        self, caller: WriteSite, name: str, compute: Callable[[], Awaitable[Any]], inputs: str, fits: pairing.Fits
    ) -> Any:
        """Return the value that the caller's work keeps under `name`, in its kept form. Compute it if there is none."""
        work = caller.tries[-1]
        async with self._one_at_a_time(f"{work.id}/{name}"):
            with self.log.lock:
                kept = pairing.find_value(self.log, work, name, fits)
            if not kept:
                kept = events.ValueKept(caller.step_id, work.id, name, await compute(), work.id, inputs)
                self.log.record(kept, caller.emit)
            return kept.value

    async def see_out_others(self, caller: WriteSite) -> None:
        """Wait for the writes of the calls beside one that has failed, since its error may cancel them."""
        *around, call = caller.tries
        for work in around[-1:]:
            await self._see_out(work, lambda it: call.id not in it.intent.within and it.id not in caller.part_of)

    async def _see_out(self, work: Try, is_awaited: Callable[[Write], bool] = lambda _: True) -> None:
        """Wait for the writes in flight inside `work`, so that they do not end ambiguous."""
        if work.id not in self.log.works:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_MOST_SECONDS_TO_END):
                while endings := [ended for it, ended in self._flying_in(work) if is_awaited(it)]:
                    await asyncio.wait(map(asyncio.wrap_future, endings))

    def _flying_in(self, work: Try) -> list[tuple[Write, Future[None]]]:
        with self.log.lock:
            latest = ((it, ended) for key, ended in self._in_flight.copy().items() for it in self.log.having(key)[-1:])
            return [(it, ended) for it, ended in latest if it.state == "started" and work.id in it.intent.within]

    # Writes

    async def perform(self, caller: WriteSite, outgoing: Outgoing, send: Callable[[], Awaitable[T]]) -> T:
        """Answer a write from the log, or make it. `send` must `admit` each attempt, and keep the outcome current."""
        tries = caller.tries
        is_inside_itself = any(self.log.writes[id].intent.key == outgoing.key for id in caller.part_of)
        async with self._one_at_a_time(None if is_inside_itself else outgoing.key):
            try:
                with self.log.lock:
                    for work in tries:
                        work.put_on_record(self.log)
                if outgoing.kind in CHANNELS or any(it.has_failed for it in tries):
                    caller.raise_if_over()
                self.reached.add(outgoing.key)
                if earlier := await self._earlier_write(caller, outgoing):
                    answer: T = self._replay(caller, outgoing, earlier)
                    return answer
                await caller.confirm_approvals()
                return await self._send(caller, outgoing, send)
            except BaseException as error:
                if not outgoing.id:
                    self._note_denial(caller, outgoing, error)
                raise
            finally:
                for work in (it for it in tries if not it.has_failed):
                    work.last_write_was_refused = outgoing.outcome == "refused"

    def admit(self, caller: WriteSite, outgoing: Outgoing, *caps: CountedCap) -> None:
        """Count one attempt as a side effect and against `caps`, and record the intent before the first."""
        with self.log.lock:
            if not outgoing.id:
                self.doubts.raise_if_stopped(caller, outgoing.key)
            payer = _payer_in(caller)
            is_free = payer or outgoing.is_counted
            caller.ledger.count(*caps, *(() if is_free else ("side_effects",)))
            if payer:
                payer.has_prepaid_effect = False
            if not is_free and caller.path:
                caller.emit(events.CapCounted(caller.step_id))
            if not outgoing.id:
                self._add(caller, outgoing, "started")

    def has_made(self, key: str) -> bool:
        """Whether a write with this key is done, so that an equal one may be answered from the log."""
        with self.log.lock:
            return any(it.intent.key == key and it.state == "done" for it in self.log.writes.values())

    def require_room(self, caller: WriteSite, *caps: CountedCap) -> None:
        """Raise unless the budget has room for one more side effect, and for one more of each of `caps`."""
        caller.ledger.require(*caps, *(() if _payer_in(caller) else ("side_effects",)))

    def conclude(self, caller: WriteSite, outgoing: Outgoing, answer: Any = None) -> None:
        """Record a write's outcome so far, unless it was not admitted or has one on record."""
        if outgoing.id and self.log.writes[outgoing.id].state == "started":
            self.report(caller, outgoing, answer)

    def report(self, caller: WriteSite, outgoing: Outgoing, answer: Any = None) -> None:
        """Record the outcome of a write that was admitted."""
        if isinstance(doubt := outgoing.outcome, Doubt):
            self.doubts.reasons[outgoing.id] = doubt.reason
            name = outgoing.name or caller.operation
            note = reviews.how_to_avoid_doubt(is_named=bool(name), is_declared=outgoing.kind not in CHANNELS)
            wholes = (it for it in caller.tries if it.write_id not in (None, outgoing.id))
            if name in self.doubts.lookups:
                note = reviews.LOOKED_UP
            if whole := next((it for it in wholes if it.kind in ("tool", "named")), None):
                note = f"{whole.summary} starts again from the top once this is decided. {note}"
            event = outgoing.changed(caller, "ambiguous", may_be_running=doubt.may_be_running, note=note)
        elif outgoing.outcome == "done":
            kept = answer if outgoing.kind in CHANNELS else copy_of(answer)
            event = outgoing.changed(caller, "done", answer=kept)
        else:
            event = outgoing.changed(caller, "failed")
        self.log.record(event, caller.emit)

    def expect_again(self, caller: WriteSite, id: str) -> None:
        """Answer the next equal write from this done one, whose answer never reached its caller."""
        for work in caller.tries[-1:]:
            work.redo = work.redo or Redo()
            work.redo.expected[self.log.writes[id]] = None

    @asynccontextmanager
    async def _one_at_a_time(self, key: str | None) -> AsyncIterator[None]:
        """Wait for an equal write to end, and keep others waiting during the block.

        Two at once would both be sent before either could turn out ambiguous.
        """
        if key is None:
            yield
            return
        ended = new_alarm()
        while (other := self._in_flight.setdefault(key, ended)) is not ended:
            await asyncio.wrap_future(other)
        try:
            yield
        finally:
            del self._in_flight[key]
            ended.set_result(None)

    async def _earlier_write(self, caller: WriteSite, outgoing: Outgoing) -> Write | None:
        """Find the write whose answer this one gets. None means that it is new, and may be sent."""
        key, is_named = outgoing.key, outgoing.kind == "named"
        is_done_over = any(it.redo for it in caller.tries) and outgoing.intent(caller).is_retraced
        if not (is_done_over or is_named or self.log.in_doubt):
            return None
        await self.doubts.settle(caller, key)
        retrace = Retrace(self.log, caller, outgoing)
        if is_named:
            with self.log.lock:
                retrace.note_name()
        with retrace.waiting():
            while True:
                with self.log.lock:
                    done = (it for it in reversed(self.log.having(key)) if it.state == "done")
                    if earlier := next(done, None) if is_named else is_done_over and retrace.equal_write():
                        return earlier
                    self.doubts.raise_if_stopped(caller, key)
                    if not (is_done_over and (missing := retrace.missing())):
                        retrace.raise_if_values_are_lacking()
                        return None
                    retrace.raise_if_declined()
                    has_waited = not retrace.is_worth_waiting_for(missing)
                    if earlier := retrace.decided_write(has_waited=has_waited):
                        return earlier
                    if has_waited:
                        raise retrace.hold_back(missing)
                try:
                    await caller.ledger.pause(_RECHECK_SECONDS)
                except asyncio.CancelledError:
                    # A timeout that only this wait has caused must not pass for the work's own failure.
                    if retrace.is_quiet and not (caller.ledger.is_closed or caller.ledger.stop):
                        with self.log.lock:
                            retrace.hold_back(missing)
                    raise
                caller.raise_if_over()

    def _replay(self, caller: WriteSite, outgoing: Outgoing, earlier: Write) -> Any:
        """Return the answer of `earlier` for `outgoing`, and record that. Raise for review if it cannot be given."""
        with self.log.lock:
            try:
                answer = self.answer_of(earlier, outgoing)
            except ValueError as fault:
                self.doubts.raise_if_stopped(caller, outgoing.key)
                raise reviews.hold_back(self.log, caller, outgoing, "no answer", [earlier], fault) from None
            intent = outgoing.intent(caller)
            if intent.within[-1:] != earlier.intent.within[-1:]:
                for work in caller.tries:
                    work.replayed += (outgoing.summary + ", which happens only once" * (outgoing.kind == "named"),)
            retracing.note_answered(self.log, caller, earlier, intent)
        outgoing.id, outgoing.was_replayed, outgoing.outcome = earlier.id, True, "done"
        return answer

    def answer_of(self, write: Write, outgoing: Outgoing) -> Any:
        """Return a done write's answer: the one that a person gave, the one that it got, or else a stand-in."""
        note = _NOT_SENT["skip" if write.decision == "skip" else "happened"]
        if write.given is not None:
            return outgoing.stand_in(outgoing.restore(write.given), note)
        try:
            return copy_of(outgoing.restore(write.answer[0])) if write.answer else outgoing.stand_in(None, note)
        except ValueError:
            if write.decision is None:
                raise
            return outgoing.stand_in(None, note)

    async def _send(self, caller: WriteSite, outgoing: Outgoing, send: Callable[[], Awaitable[T]]) -> T:
        answer = None
        try:
            answer = await send()
        finally:
            self.conclude(caller, outgoing, answer)
        return answer

    def _note_denial(self, caller: WriteSite, outgoing: Outgoing, error: BaseException) -> None:
        """Record a write that was not admitted, where a later try needs to know of it."""
        with self.log.lock:
            works = [work.put_on_record(self.log) for work in owners_among(caller.tries)]
            equal = [it for it in self.log.having(outgoing.key) if any(it in work.writes for work in works)]
            is_expected = any(it in work.redo.expected for work in caller.tries if work.redo for it in equal)
            if isinstance(error, ApprovalRefused) and not any(it.event.status == "declined" for it in equal):
                self._add(caller, outgoing, "declined")
            elif equal and equal[-1].state == "done" and not is_expected:  # It is the second of two equal writes.
                self._add(caller, outgoing, "failed")

    def _add(self, caller: WriteSite, outgoing: Outgoing, status: events.WriteStatus) -> None:
        outgoing.id = self.log.new_id()
        self.log.record(outgoing.changed(caller, status, intent=outgoing.intent(caller)), caller.emit)


def was_stopped(caller: WriteSite, error: BaseException) -> bool:
    """Whether work that raised `error` was stopped from outside, rather than failed."""
    return not isinstance(error, Exception) or was_blocked(error) or bool(caller.ledger.stop or caller.ledger.fault)


def _payer_in(caller: WriteSite) -> Try | None:
    """Return the innermost try whose own count as a side effect can still cover a write, if there is one."""
    return next((it for it in reversed(caller.tries) if it.has_prepaid_effect), None)
