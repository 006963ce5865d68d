"""The approvals of a chain's earlier runs, and which of them still hold."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from agent_utilities.models import events
from agent_utilities.models.units import Trail


@dataclass(eq=False)
class EarlierApproval:
    event: events.ApprovalChanged
    was_granted: bool = False
    """Its caller has gone on with it. A decision that no run has used yet is not that."""
    covered: str | None = None
    """The id of the write that came next."""
    is_used_up: bool = False
    agent: str | None = None
    """If its turn was taken back, the agent whose new turns can come to it."""
    is_reached: bool = False
    ask_again: Callable[[], Awaitable[object]] | None = None
    """Set once this run has taken the old yes, on trust that `covered` is what follows."""

    def is_around(self, trail: Trail) -> bool:
        return self.event.trail == trail[: len(self.event.trail)]


class EarlierApprovals(dict[str, EarlierApproval]):
    """By id, in the order in which they were asked."""

    def __init__(self) -> None:
        self._awaiting_a_write: list[EarlierApproval] = []

    def read(self, event: events.ApprovalChanged) -> None:
        approval = self.setdefault(event.id, EarlierApproval(event))
        approval.event, approval.agent = event, None
        if event.status == "approved" and not approval.was_granted:
            approval.was_granted = True
            self._awaiting_a_write.append(approval)

    def decide(self, event: events.Decided) -> EarlierApproval:
        approval = self[event.id]
        approval.event = replace(approval.event, status="approved" if event.decision == "approve" else "refused")
        return approval

    def note_write(self, id: str, traits: events.WriteTraits) -> None:
        if own := self.get(traits.approval or ""):
            own.is_used_up = True
        for approval in self.values() if traits.supersedes else ():
            if approval.covered in traits.supersedes:
                approval.covered = id
        for approval in self._awaiting_a_write:
            if approval.is_around(traits.trail):
                approval.covered = id
        self._awaiting_a_write = [it for it in self._awaiting_a_write if it.covered is None]

    def note_resend(self, traits: events.WriteTraits) -> None:
        """A person who has a write sent again has approved of it."""
        if own := self.get(traits.approval or ""):
            own.is_used_up, own.covered = False, None

    def take(self, question: str, trail: Trail, *, only_unused: bool) -> EarlierApproval | None:
        """What became of this question, the next time that it was asked at this point."""
        for approval in self._at(trail):
            if approval.event.question == question and not (only_unused and approval.was_granted):
                approval.is_reached = True
                return approval
        return None

    def passed_over(self, summary: str, trail: Trail) -> str | None:
        """The id of a yes that was for a call like this one, and not for this."""
        unused = (it.event for it in self._at(trail) if it.event.status == "approved" and not it.was_granted)
        return next((it.id for it in unused if it.summary == summary), None)

    def _at(self, trail: Trail) -> list[EarlierApproval]:
        here = (it for it in self.values() if it.event.trail == trail or it.agent in trail)
        return [it for it in here if not it.is_reached and not it.is_used_up]
