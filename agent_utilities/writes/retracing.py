"""Matches the writes of work that is done over with those that it made before (rule 4).

Such work has to retrace its done writes: it makes them again, and gets their answers, before it sends anything new.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from agent_utilities.models import events
from agent_utilities.models.errors import ApprovalRefused
from agent_utilities.writes import reviews
from agent_utilities.writes.log import Work, Write, WriteLog, owners_among
from agent_utilities.writes.pairing import candidates, inherit_values
from agent_utilities.writes.tries import Outgoing, Redo, Try, WriteSite

_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 2, 30


class Retrace:
    """Compares one write with the earlier writes of the work around it. Use it with the log's lock held."""

    def __init__(self, log: WriteLog, caller: WriteSite, outgoing: Outgoing) -> None:
        self._log, self._caller, self._outgoing, self._key = log, caller, outgoing, outgoing.key
        self._redos = [(it, it.redo) for it in reversed(owners_among(caller.tries)) if it.redo]
        self._decided = [it for _, redo in self._redos for it in redo.decided]
        self._equal = log.having(self._key)
        self._quiet_since, self._last_count = caller.ledger.clock(), 0
        self.is_quiet = False
        """Whether its work had no call in flight, when that was last checked."""

    def note_name(self) -> None:
        """Note the other work that had a write of this one's name, which shows that it was about the same thing."""
        for _, redo in self._redos:
            others = (*redo.maybe_replaces, *redo.successors)
            redo.shares_a_name_with.update(old for old in others if any(it in old.ever_had for it in self._equal))

    def equal_write(self) -> Write | None:
        """Find the earlier write that this one repeats. Raise for review if it could be either of two."""
        for work, _ in self._redos:
            if equal := [it for it in self._equal if it.state == "done" and _expecting(self._log, work, it)]:
                self._raise_if_in_review()
                if skipped := [it for it in equal if it.is_review and it.decision == "skip" and it in self._decided]:
                    return skipped[0]
                is_unclear = self._is_waived(equal[0]) or has_a_twin(self._log, self._caller.tries, equal[0])
                if is_unclear and not self._was_reviewed(equal[0]):
                    expected = [it for it in self._equal if it.state == "done" and self._is_expected(it)]
                    self._raise_for_review("equal", expected)
                return equal[0]
        return None

    def missing(self) -> list[Write]:
        """List the earlier writes that must come before this new one. Raise for review if it equals one that came."""
        answered = (it for _, redo in self._redos for it in self._equal if it in redo.answered)
        if any(it.intent.kind != "named" and not self._was_reviewed(it) for it in answered):
            self._raise_for_review("equal", [])
        if self._is_resent():
            return []
        owed = {it: None for work, redo in self._redos for it in self._owed(work, redo)}
        # A declared write that starts again comes before its own parts.
        owed = {it: None for it in owed if all(whole.intent.key != self._key for whole in self._log.wholes_of(it))}
        return [*owed, *(it for _, it in self._decided_writes() if it not in owed)]

    def raise_if_values_are_lacking(self) -> None:
        """Raise for review if this new write has values of its own, where it may need those of the work before it."""
        for _, redo in self._redos:
            others = [it for it in redo.lacks_values_of if it in redo.drew_on or not redo.drew_on]
            theirs = {it: None for work in others for old in (work, *work.all_successors()) for it in old.writes}
            done = (it for it in theirs if it.state == "done" and it not in redo.waived)
            expected = [it for it in done if it not in redo.answered]
            if expected or (others and redo.answered and not self._decided):
                self._raise_for_review("other values", expected)

    def decided_write(self, *, has_waited: bool) -> Write | None:
        """Find the write that a person has said this one is, although its content has changed once more.

        If its URL was seen to change too, this must come at the same point of the work, with no rival.
        """
        is_the_only_one = has_waited and all(len(redo.waiting) == 1 for _, redo in self._redos)
        answered = {it.id for work in self._caller.tries if work.redo for it in work.redo.answered}
        for held, write in self._decided_writes():
            url_changes = all(it.summary != held.event.summary for it in held.event.earlier if not it.was_answered)
            is_the_point = not held.is_review or answered == {it.id for it in held.event.earlier if it.was_answered}
            if held.event.summary == self._outgoing.summary or (url_changes and is_the_point and is_the_only_one):
                return write
        return None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count this among the writes of its work that have yet to be answered or let go."""
        for _, redo in self._redos:
            redo.waiting.add(self)
        try:
            yield
        finally:
            for _, redo in self._redos:
                redo.waiting.discard(self)

    def raise_if_declined(self) -> None:
        """Raise `ApprovalRefused` if an approver refused this write before, so that the work takes the same way."""
        works = {self._log.works.get(work.id) for work, _ in self._redos}
        if any(it.event.status == "declined" and not works.isdisjoint(it.owners) for it in self._equal):
            raise ApprovalRefused(
                f"The approver refused this: {self._outgoing.summary}. Do not try it in another form."
            )

    def is_worth_waiting_for(self, missing: list[Write]) -> bool:
        """Whether code that runs beside this write may yet make the `missing` ones."""
        now = self._caller.ledger.clock()
        self.is_quiet = not any(redo.calls_in_flight for _, redo in self._redos)
        if len(missing) != self._last_count or not self.is_quiet:
            self._quiet_since, self._last_count = now, len(missing)
        waited = now - self._quiet_since
        # Code in a task of its own has others beside it, which get as long as they took before.
        is_alone = all(it.task is asyncio.current_task() and not redo.maybe_replaces for it, redo in self._redos)
        took = 0 if is_alone else max(it.intent.seconds for it in missing)
        return waited < min(_LEAST_PATIENCE_SECONDS + took, _MOST_PATIENCE_SECONDS)

    def hold_back(self, missing: list[Write]) -> Exception:
        """Open a review of this write, which came before the `missing` ones. Return the error to raise."""
        likeliest_first = sorted(missing, key=lambda it: it.event.summary != self._outgoing.summary)
        return reviews.hold_back(self._log, self._caller, self._outgoing, "another first", likeliest_first)

    def _raise_if_in_review(self) -> None:
        if in_review := next((it for it in self._equal if it.state == "ambiguous" and it.is_review), None):
            raise reviews.unsettled(in_review)

    def _raise_for_review(self, reason: reviews.Reason, expected: list[Write]) -> None:
        self._raise_if_in_review()
        raise reviews.hold_back(self._log, self._caller, self._outgoing, reason, expected)

    def _is_resent(self) -> bool:
        """Whether a person has said to send this. If it was refused since, that holds until its work has written."""
        latest = next((it for it in reversed(self._equal) if it.decision or it.state != "refused"), None)
        if not (latest and latest.decision == "resend" and latest in self._decided):
            return False
        works = filter(None, (self._log.works.get(work.id) for work, _ in self._redos))
        return latest is self._equal[-1] or any(latest in work.decided for work in works)

    def _is_waived(self, write: Write) -> bool:
        return any(write in redo.waived for _, redo in self._redos)

    def _was_reviewed(self, equal: Write) -> bool:
        """Whether a person has said how the work goes on from this equal write. They saw no later one."""
        held = (it for it in self._equal if it in self._decided and it.event.is_among_equals and it.decision != "skip")
        return any(old.id == equal.id for it in held for old in it.event.earlier)

    def _decided_writes(self) -> list[tuple[Write, Write]]:
        pairs = ((held, held.stands_for) for held in self._decided)
        return [(held, it) for held, it in pairs if it and it.state == "done" and self._is_expected(it)]

    def _is_expected(self, write: Write) -> bool:
        return any(_expecting(self._log, work, write) for work, _ in self._redos)

    def _owed(self, work: Try, redo: Redo) -> Iterable[Write]:
        """Yield the earlier writes that a try has to make again before it may send a new one."""
        others = redo.drew_on if redo.drew_on and redo.replaces_one else candidates(self._log, work)
        yield from _still_owed(self._log, redo, [*others, *redo.borrowed_from])
        # It has taken a value or an answer from work that it has yet to show that it is.
        for old in (it for it in redo.drew_on | redo.borrowed_from if it not in redo.shares_a_name_with):
            shown_by = (it for it in old.ever_had if it.intent.kind == "named" or old not in redo.drew_on)
            yield from (it for it in shown_by if it.state == "done" and not (it in redo.waived or it in redo.answered))


def has_a_twin(log: WriteLog, tries: Iterable[Try], write: Write) -> bool:
    """Whether work that expects `write` asked for an equal one after one was done, whatever became of the second."""
    for work in filter(None, (_expecting(log, it, write) for it in tries)):
        equal = (it for it in log.having(write.intent.key) if it in work.writes and it.state != "void")
        if "done" in [it.state for it in equal if it.state == "done" or _was_a_new_write(it)][:-1]:
            return True
    return False


def _was_a_new_write(write: Write) -> bool:
    """Whether it was a write of its own, rather than one that was held back as a possible repeat."""
    return not write.is_review or (write.decision == "resend" and not write.event.is_among_equals)


def answer_call(log: WriteLog, caller: WriteSite) -> list[Write]:
    """Count the writes of a tool call that had returned as made by the equal call in its place, and list them.

    None are counted if any is in question. The tool then has to run, and meets the review.
    """
    *around, call = caller.tries
    if not call.redo:
        return []
    writes = list(call.redo.expected)
    if any(it.state != "done" or it in call.redo.waived or has_a_twin(log, around, it) for it in writes):
        return []
    for write in writes:
        moved = replace(write.intent, path=caller.path, within=[it.id for it in caller.tries], blocks=caller.block_ids)
        note_answered(log, caller, write, moved)
    return writes


def note_answered(log: WriteLog, caller: WriteSite, write: Write, intent: events.Intent) -> None:
    """Record that the work around `caller` has made `write` again, which is now that work's own."""
    for work in caller.tries:
        if redo := work.redo:
            drawn_on = {it: None for it in (*redo.maybe_replaces, *redo.successors) if write in it.writes}
            if drawn_on or write in redo.expected:
                for old in (it for it in drawn_on if it not in redo.drew_on):
                    inherit_values(log, work, old)
                redo.drew_on |= drawn_on
                redo.answered[write] = None
            redo.expected.pop(write, None)
            redo.required.pop(write, None)
    _clear_suspicion(log, caller, write)
    caller.note_charged(write.intent.blocks)
    log.record(events.WriteReplayed(caller.step_id, write.id, intent), caller.emit)


def excuse_resumed(log: WriteLog, caller: WriteSite, node: str) -> None:
    """Excuse the work around an agent or a nested run that is resumed from retracing what that wrote."""
    for work in caller.tries:
        if (redo := work.redo) and (own := log.works.get(work.id)):
            for write in [it for it in redo.expected if node in it.intent.path]:
                twins = (it for it in log.having(write.intent.key) if it in own.writes and it.state == "done")
                if all(node in it.intent.path for it in twins):  # Or this might be the wrong one of equal runs.
                    del redo.expected[write]
                    redo.required.pop(write, None)
                    redo.answered[write] = None
                    _clear_suspicion(log, caller, write)


def check_ending(log: WriteLog, caller: WriteSite, work: Try) -> None:
    """Raise for review if `work` has returned without a write that it had to make again."""
    if not (redo := work.redo) or work.kind == "agent" or caller.ledger.stop or caller.ledger.fault:
        return
    others = candidates(log, work) if redo.is_the_only_heir else redo.drew_on
    lets_it_end = (it for it in redo.decided if it.decision == "skip" or not it.intent.key)
    seen = {old.id for held in lets_it_end for old in held.event.earlier}
    if missing := [it for it in _still_owed(log, redo, others) if it.id not in seen]:
        own = work.put_on_record(log)
        if doubt := next((it for it in log.in_doubt if own in it.within), None):
            raise reviews.unsettled(doubt)
        raise reviews.hold_back(log, caller, Outgoing(work.kind, "", work.summary), "ended without", missing)
    skipped = (it for old in candidates(log, work) for it in old.writes if it.intent.kind == "named")
    for write in (*redo.expected, *skipped):
        _clear_suspicion(log, caller, write)


def suspect_answers(log: WriteLog, caller: WriteSite, writes: Iterable[Write]) -> None:
    """Leave pending the done writes whose answers may be why a try failed. Another try may still use them."""
    for write in writes:
        if write.state == "done" and write.event.status != "suspect":
            event = replace(write.event, step_id=caller.step_id, status="suspect", note=reviews.FAILED_AGAIN)
            log.record(event, caller.emit)


def _expecting(log: WriteLog, work: Try, write: Write) -> Work | None:
    """Return the work on whose behalf a try expects `write`: its own, or one that it may be in the place of."""
    if work.redo and write in work.redo.expected:
        return log.works[work.id]
    return next((it for it in candidates(log, work) if write in it.writes), None)


def _clear_suspicion(log: WriteLog, caller: WriteSite, write: Write) -> None:
    if write.event.status == "suspect":
        status: events.WriteStatus = "failed" if write.decision == "skip" else "done"
        log.record(replace(write.event, status=status, note="", details=None), caller.emit)


def _still_owed(log: WriteLog, redo: Redo, others: Iterable[Work]) -> list[Write]:
    theirs = (it for work in others for it in work.writes if it.is_required)
    return [it for it in (*redo.required, *theirs) if log.has_its_own_answer(it) and it not in redo.waived]
