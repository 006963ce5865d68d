"""Keeps a resumed run from repeating a write of the runs before it.

Work that starts again is expected to come to its old writes. Until it has, a write of its own is held against them:

    The old write is      An equal write                  One that is only like it (same place)
    done                  gets the stored answer          is held back for a person
    in doubt              waits for a lookup or a person  waits too
    happened or skipped   gets a stand-in answer          is held back, unless it is the very call decided on
    to be resent          is sent                         is sent
    failed                is sent                         is unrelated

Other work reaches an old write only by making an equal one, as a new plan or a model's next try does by accident.
"""

from dataclasses import dataclass, replace
from typing import Any

from agent_utilities.gateway.lookups import look_up
from agent_utilities.gateway.write import Write
from agent_utilities.models.errors import GatewayError, UnsettledWrite
from agent_utilities.models.events import WriteChanged
from agent_utilities.models.text import digest
from agent_utilities.store.encoding.objects import Misfit
from agent_utilities.store.encoding.values import NotKept, Stored
from agent_utilities.store.resuming.recall import Recall
from agent_utilities.store.resuming.writes import EarlierWrite

# Writes that are made side by side can come back in another order, so one that is not known waits for the others.
_PATIENCE_SECONDS = 2
_GLANCE_SECONDS = 0.02
_MOST_NAMED = 5

_NOTES = {
    "happened": "This was not sent again: it is confirmed to have taken effect, but its answer was lost.",
    "skipped": "This was not sent: a person decided to go on without it.",
}


@dataclass(frozen=True)
class Recalled:
    answer: Any


async def recalled_for(write: Write) -> Recalled | None:
    """Its answer, if a run before this one made it."""
    record, unit = write.caller.session.record, write.caller.unit
    if not (record and unit and record.recall.writes):
        return None
    recall = record.recall
    if recalled := await _JournalCheck(write, recall).outcome():
        return recalled
    for approval in recall.approvals.values():  # If another write comes in its place, an old yes does not cover it.
        covered, ask_again = recall.writes.get(approval.covered or ""), approval.ask_again
        if covered and ask_again and approval.is_around(unit.trail) and recall.expects(covered, unit.trail):
            await ask_again()
            approval.ask_again = None
    return None


class _JournalCheck:
    """Compares one write of this run with those in the journal."""

    def __init__(self, write: Write, recall: Recall) -> None:
        self._write, self._action, self._recall = write, write.action, recall
        self._traits = write.traits()
        self._keys = set(self._traits.keys)

    async def outcome(self) -> Recalled | None:
        """None if the write is to be sent."""
        waited, count = 0.0, 0
        while True:
            if equal := self._equal_writes():
                return await self._resolve_equal(min(equal, key=lambda it: it.may_be_sent))
            alike = self._alike_writes()
            if all(it.may_be_sent for it in alike) or waited >= _PATIENCE_SECONDS:
                return await self._resolve_alike(alike) if alike else None
            waited, count = (waited if len(alike) == count else 0) + _GLANCE_SECONDS, len(alike)
            await self._write.caller.ledger.pause(_GLANCE_SECONDS)
            self._write.caller.raise_if_over()

    # Telling writes apart

    def _equal_writes(self) -> list[EarlierWrite]:
        writes, operation = self._recall.writes, self._action.operation
        found = writes.having("key", self._keys) + writes.having("operation", [] if operation is None else [operation])
        return [it for it in writes.in_order(found) if not it.is_superseded and self._is_equal_to(it)]

    def _alike_writes(self) -> list[EarlierWrite]:
        found = self._recall.writes.having("place", self._traits.places)
        return [it for it in found if not it.is_superseded and self._is_like(it)]

    def _is_equal_to(self, earlier: EarlierWrite) -> bool:
        ours, theirs, recall = self._traits, earlier.traits, self._recall
        if ours.is_operation and earlier.event.is_looked_up and earlier.event.operation == self._action.operation:
            return True
        if self._keys.isdisjoint(theirs.keys):
            return False
        if earlier.standing == "in_doubt" or (ours.is_operation and not earlier.may_be_sent):
            return True
        if earlier.may_be_sent:
            return recall.expects(earlier, ours.trail) or bool(self._in_doubt_inside(earlier))
        if earlier.is_settled:
            return self._is_still_to_answer(earlier) or (earlier.blocked_others and theirs.trail[:1] == ours.trail[:1])
        is_the_same_call = self._action.effect == "write" and ours.trail == theirs.trail
        is_an_accident = not self._action.is_approved and recall.may_repeat(earlier, ours.trail)
        return (
            not self._write.is_in_a_read
            and earlier.event.operation == self._write.operation
            and (is_the_same_call or self._has_the_particulars(theirs.particulars))
            and (recall.expects(earlier, ours.trail) or is_an_accident)
        )

    def _has_the_particulars(self, stored: str) -> bool:
        older = self._action.older_particulars
        return stored == self._traits.particulars or (older is not None and stored == digest(older()))

    def _is_like(self, earlier: EarlierWrite) -> bool:
        """Of one that has a place in common with it."""
        ours = self._traits
        if earlier.is_under_review or earlier.standing == "failed":
            return False
        if self._recall.came_after(earlier, ours.trail):
            return False
        if earlier.event.instead_of and self._recall.writes[earlier.event.instead_of[0]].is_reached:
            return False  # What it might have repeated has turned up as it was, so writes here do not change.
        is_open = earlier.standing == "in_doubt" or (earlier.is_settled and self._is_still_to_answer(earlier))
        if is_open and self._is_made_by_the_same_call(earlier):
            return True
        return (is_open or not self._write.is_in_a_read) and self._recall.expects(earlier, ours.trail)

    def _is_still_to_answer(self, settled: EarlierWrite) -> bool:
        here, recall = self._traits.trail, self._recall
        is_unused = not (settled.is_reached or settled.was_replayed) and settled.traits.trail[:1] == here[:1]
        return is_unused or recall.expects(settled, here) or recall.may_repeat(settled, here)

    def _is_made_by_the_same_call(self, earlier: EarlierWrite) -> bool:
        """By a tool call with the same arguments, or an operation with the same id."""
        return not set(self._traits.outer_keys).isdisjoint(earlier.traits.outer_keys)

    def _in_doubt_inside(self, earlier: EarlierWrite) -> list[EarlierWrite]:
        return [it for it in self._recall.writes.having("part_of", [earlier.event.id]) if it.standing == "in_doubt"]

    # Acting on a match

    async def _resolve_equal(self, earlier: EarlierWrite) -> Recalled | None:
        if earlier.standing == "in_doubt":
            return await self._settle(earlier)
        if earlier.may_be_sent:
            for inner in self._in_doubt_inside(earlier):  # Starting again would repeat all that came before it.
                if recalled := await self._settle(inner):
                    return recalled
            return self._send_in_place_of(earlier)
        if earlier.standing == "done":
            undoing = [self._recall.writes[id] for id in earlier.undone_by]
            needs_no_review = self._action.is_idempotent and all(it.traits.is_idempotent for it in undoing)
            if needs_no_review and (undoing or earlier.traits.is_cleaning_up):
                return self._send_in_place_of(earlier)
            if undoing:
                why = f"it was accepted before ({earlier.event.id}), and {undoing[0].event.summary} may have undone it"
                raise self._hold_back([earlier], why, supersedes=[earlier])
        return self._replay(earlier)

    async def _resolve_alike(self, alike: list[EarlierWrite]) -> Recalled | None:
        first = alike[0]
        if first.standing == "in_doubt":
            return await self._settle(first)
        if first.may_be_sent:
            return self._send_in_place_of(first)
        is_the_same_call = first.traits.trail == self._traits.trail and self._is_made_by_the_same_call(first)
        if first.is_settled and (first.event.instead_of or is_the_same_call):
            return self._replay(first)
        suspects = [it for it in alike if it.standing == "done" or it.is_settled]
        ids = ", ".join(it.event.id for it in suspects[:_MOST_NAMED]) + " and more" * (len(suspects) > _MOST_NAMED)
        why = f"before it was resumed, this work sent something else there ({ids}), which it may repeat"
        if len(suspects) > 1:
            why += '. "resend" says that the work repeats none of those'
        raise self._hold_back(suspects, why)

    async def _settle(self, earlier: EarlierWrite) -> Recalled | None:
        """Only a lookup can, now that no decision has."""
        write, event = self._write, earlier.event
        earlier.is_reached = True
        owner = next((it for it in reversed(write.actions) if it.lookup is not None), None)
        finding = await look_up(owner) if owner and event.operation and write.operation == event.operation else None
        if finding and owner and owner.operation and finding.took_effect:
            self._report(earlier, status="done", operation=owner.operation, answer=finding.value, is_looked_up=True)
            write.caller.session.writes.results[owner.operation] = finding.value
            self._mark_paid(earlier)
            if owner is self._action:
                return Recalled(finding.value)
            raise GatewayError(f"{event.summary} lost its answer, but a lookup shows that it took effect.")
        if finding and not event.may_be_running:
            self._report(earlier, status="failed")
            return None
        self._report(earlier)
        raise self._unsettled(earlier)

    def _send_in_place_of(self, earlier: EarlierWrite) -> Recalled | None:
        """What had cleaned up after it may be needed again too."""
        earlier.is_reached, self._write.supersedes = True, [earlier.event.id, *earlier.undone_by]
        for id in earlier.undone_by:
            self._recall.writes[id].is_superseded = True
        return None

    def _replay(self, earlier: EarlierWrite) -> Recalled:
        try:
            answer = self._answer_of(earlier)
        except (Misfit, NotKept) as fault:
            why = f"it was done before ({earlier.event.id}), but its answer cannot be given, since {fault}"
            raise self._hold_back([earlier], why, supersedes=[earlier]) from None
        if not self._recall.expects(earlier, self._traits.trail):
            for outer in self._write.actions:
                outer.replayed += (self._action.summary,)
        operation, writes = self._action.operation, self._recall.writes
        wholes = writes.having("operation", [operation] if operation else [])
        for write in {earlier, *wholes, *writes.having("part_of", (it.event.id for it in wholes))}:
            write.is_reached = True
            self._mark_paid(write)
        self._write.report_replay(earlier.event.id)
        self._write.id = earlier.event.id
        return Recalled(answer)

    def _hold_back(
        self, suspects: list[EarlierWrite], why: str, supersedes: list[EarlierWrite] | None = None
    ) -> UnsettledWrite:
        write, session = self._write, self._write.caller.session
        event = WriteChanged(
            write.caller.step_id,
            session.writes.new_id(),
            "ambiguous",
            write.operation,
            f"{self._action.summary} was held back: {why}",
            self._action.details,
            replace(self._traits, supersedes=[it.event.id for it in supersedes or ()]),
            instead_of=[it.event.id for it in suspects],
        )
        self._recall.writes.read(event)
        session.emit(event)
        return self._unsettled(self._recall.writes[event.id])

    def _unsettled(self, earlier: EarlierWrite) -> UnsettledWrite:
        event = earlier.event
        self._mark_paid(earlier)
        doubt = "" if event.instead_of else " may or may not have taken effect"
        return UnsettledWrite(f"{event.summary}{doubt}. A person has to decide on it ({event.id}).", event.id)

    def _answer_of(self, earlier: EarlierWrite) -> Any:
        if earlier.answer and (earlier.standing == "done" or earlier.answer.is_whole):
            return self._restored(earlier.answer)
        return self._action.stand_in(earlier.stand_in and self._restored(earlier.stand_in), _NOTES[earlier.standing])

    def _restored(self, answer: Stored) -> Any:
        try:
            return answer.restored(self._recall.classes_of(self._action.source, self._action.lookup))
        except (Misfit, NotKept):
            if self._action.source is not None:
                raise
            return answer.plain()  # A tool's result is only for its model to read.

    def _mark_paid(self, earlier: EarlierWrite) -> None:
        for block in self._write.caller.blocks:
            block.repeats.update(id for name, id in earlier.traits.blocks if name == block.name and id != block.id)

    def _report(self, earlier: EarlierWrite, **changes: Any) -> None:
        caller = self._write.caller
        event = replace(earlier.event, step_id=caller.step_id, traits=None, **changes)
        self._recall.writes.read(event)
        caller.session.emit(event)
