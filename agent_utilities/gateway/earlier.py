"""Keeps a resumed run from repeating a write of the runs before it.

Work that starts again is expected to come to its old writes, and each is answered from the journal. If it writes
something else to the same place instead, that may be the old write with a new date or key, so a person decides.
"""

from dataclasses import dataclass, replace
from typing import Any

from agent_utilities.gateway.actions import Priced
from agent_utilities.gateway.lookups import look_up
from agent_utilities.gateway.write import Write
from agent_utilities.models.errors import GatewayError, UnsettledWrite
from agent_utilities.models.events import WriteChanged
from agent_utilities.store.classes import classes_named_by
from agent_utilities.store.objects import Misfit
from agent_utilities.store.recall import EarlierWrite, Recall
from agent_utilities.store.values import NotKept, Stored, encode

# Writes that are made side by side can come back in another order, so one that is not known waits for the others.
_PATIENCE_SECONDS = 2
_GLANCE_SECONDS = 0.02

_NOTES = {
    "happened": "This was not sent again: it is confirmed to have taken effect, but its answer was lost.",
    "skip": "This was not sent: a person decided to go on without it.",
}


@dataclass(frozen=True)
class Recalled:
    answer: Any


class Meeting:
    """One write of this run, held against the journal."""

    def __init__(self, write: Write, recall: Recall) -> None:
        self._write, self._action, self._recall = write, write.action, recall
        self._traits = write.traits()

    async def outcome(self) -> Recalled | None:
        """None if the write is to be sent."""
        recall, operation = self._recall, self._action.operation
        if operation in recall.operations:
            for part in recall.writes.values():
                if part.event.operation == operation and not part.is_met:
                    self._meet(part)
            return Recalled(self._restored(recall.operations[operation]))
        earlier, is_equal = await self._find()
        if earlier is None:
            return None
        if earlier.may_be_sent:
            earlier.is_met, self._write.resends = True, earlier.event.id
            return None
        was_expected = recall.expects(earlier, self._traits.trail)
        if earlier.event.status == "ambiguous":
            return await self._settle(earlier)
        if earlier.settled_as is None:
            undoing = self._undoing(earlier)
            if is_equal and self._action.is_idempotent and (undoing or earlier.traits.is_cleaning_up):
                earlier.is_met = True
                return None
            if undoing or not is_equal:
                raise self._hold_back(earlier, undoing)
        answer = self._answer_of(earlier)
        self._meet(earlier)
        if not was_expected:
            for outer in self._write.actions:
                outer.replayed += (self._action.summary,)
        return Recalled(answer)

    async def _find(self) -> tuple[EarlierWrite | None, bool]:
        """The earlier write that this one is or may be, and whether the two are equal."""
        ledger, waited, unmet = self._write.caller.ledger, 0.0, None
        while True:
            known = list(self._recall.writes.values())
            if equal := list(filter(self._is_equal_to, known)):
                return min(equal, key=lambda it: it.may_be_sent), True
            alike = [it for it in known if (it.is_resent or not it.may_be_sent) and self._is_like(it)]
            if all(it.may_be_sent for it in alike):
                return next(iter(alike), None), False
            if waited >= _PATIENCE_SECONDS:
                return alike[0], False
            waited, unmet = (waited if len(alike) == unmet else 0) + _GLANCE_SECONDS, len(alike)
            await ledger.pause(_GLANCE_SECONDS)
            self._write.caller.raise_if_over()

    def _is_equal_to(self, earlier: EarlierWrite) -> bool:
        ours, theirs = self._traits, earlier.traits
        if set(ours.keys).isdisjoint(theirs.keys):
            return False
        if earlier.event.status == "ambiguous":
            return True
        if earlier.settled_as:
            return not earlier.is_met
        if earlier.may_be_sent:
            return self._recall.expects(earlier, ours.trail)
        is_the_same_call = self._action.effect == "write" and ours.trail == theirs.trail
        return (
            not self._write.is_in_a_read
            and earlier.event.operation == self._write.operation
            and (is_the_same_call or ours.particulars == theirs.particulars)
            and (self._recall.expects(earlier, ours.trail) or self._is_an_accident(earlier))
        )

    def _is_an_accident(self, earlier: EarlierWrite) -> bool:
        return not self._action.is_meant and self._recall.may_repeat(earlier, self._traits.trail)

    def _is_like(self, earlier: EarlierWrite) -> bool:
        ours, theirs = self._traits, earlier.traits
        if ours.place is None or ours.place != theirs.place:
            return False
        is_in_doubt = earlier.event.status == "ambiguous"
        if (is_in_doubt or (earlier.settled_as and not earlier.is_met)) and set(ours.outer_keys) & set(
            theirs.outer_keys
        ):
            return True
        return (is_in_doubt or not self._write.is_in_a_read) and self._recall.expects(earlier, ours.trail)

    def _undoing(self, earlier: EarlierWrite) -> EarlierWrite | None:
        """A write to the same host that followed it, in cleaning up after a failure."""
        writes, traits = list(self._recall.writes.values()), earlier.traits
        if traits.is_cleaning_up or traits.site is None:
            return None
        for later in writes[writes.index(earlier) + 1 :]:
            is_related = later.traits.site == traits.site and later.traits.trail == traits.trail
            if is_related and later.traits.is_cleaning_up and later.event.status == "done" and not later.is_met:
                return later
        return None

    async def _settle(self, earlier: EarlierWrite) -> Recalled | None:
        """Only a lookup can, now that no decision has."""
        write, event = self._write, earlier.event
        earlier.is_met = True
        owner = next((it for it in reversed(write.actions) if it.lookup), None)
        finding = await look_up(owner) if owner and event.operation and write.operation == event.operation else None
        if finding and owner and owner.operation and finding.took_effect:
            earlier.settled_as, earlier.stand_in = "happened", Stored(encode(finding.value))
            self._report(earlier, status="done", operation=owner.operation, answer=finding.value, is_looked_up=True)
            write.caller.session.writes.results[owner.operation] = finding.value
            self._mark_paid()
            if owner is self._action:
                return Recalled(finding.value)
            raise GatewayError(f"{event.summary} lost its answer, but a lookup shows that it took effect.")
        if finding and not event.may_be_running:
            self._report(earlier, status="failed")
            write.resends = event.id
            return None
        self._report(earlier)
        raise self._unsettled(earlier)

    def _hold_back(self, earlier: EarlierWrite, undoing: EarlierWrite | None) -> UnsettledWrite:
        write, action, before = self._write, self._action, earlier.event
        if undoing:
            why = f"it was accepted before ({before.id}), and {undoing.event.summary} may have undone it"
        else:
            why = f"before it was resumed, this work sent something else there ({before.id}), which it may repeat"
        suspects = [earlier, *filter(None, [undoing])]
        event = WriteChanged(
            write.caller.step_id,
            write.caller.session.writes.new_id(),
            "ambiguous",
            write.operation,
            f"{action.summary} was held back: {why}",
            action.details,
            self._traits,
            instead_of=[it.event.id for it in suspects],
        )
        for suspect in suspects:
            suspect.is_met = True
        held = self._recall.writes[event.id] = EarlierWrite(event, self._traits)
        write.caller.session.emit(event)
        return self._unsettled(held)

    def _unsettled(self, earlier: EarlierWrite) -> UnsettledWrite:
        self._mark_paid()
        event = earlier.event
        doubt = "" if event.instead_of else " may or may not have taken effect"
        return UnsettledWrite(f"{event.summary}{doubt}. A person has to decide on it ({event.id}).", event.id)

    def _answer_of(self, earlier: EarlierWrite) -> Any:
        if earlier.settled_as is None or (earlier.settled_as == "happened" and earlier.answer and not earlier.stand_in):
            assert earlier.answer is not None
            return self._restored(earlier.answer)
        return self._action.stand_in(earlier.stand_in and self._restored(earlier.stand_in), _NOTES[earlier.settled_as])

    def _restored(self, answer: Stored) -> Any:
        action = self._action
        try:
            return answer.restored(classes_named_by(action.source, action.lookup))
        except (Misfit, NotKept) as fault:
            if action.source is None:  # A tool's result is only for its model to read.
                return answer.plain()
            raise GatewayError(f"{action.summary} was done before, but its answer cannot be given: {fault}.") from None

    def _meet(self, earlier: EarlierWrite) -> None:
        earlier.is_met, self._write.id = True, earlier.event.id
        self._write.report_replay(earlier.event.id)
        self._mark_paid()

    def _mark_paid(self) -> None:
        for block in self._write.caller.within:
            if isinstance(block, Priced):
                block.is_repeated = True

    def _report(self, earlier: EarlierWrite, **changes: Any) -> None:
        caller = self._write.caller
        earlier.event = replace(earlier.event, step_id=caller.step_id, traits=None, **changes)
        caller.session.emit(earlier.event)
