"""The approvals and the questions of a chain's earlier runs, and which of them still hold."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, replace

from agent_utilities.models import events
from agent_utilities.models.nodes import NodePath
from agent_utilities.writes.identity import tool_key
from agent_utilities.writes.log import Write

STATUS_AFTER: dict[str, events.ApprovalStatus] = {"approve": "approved", "answer": "answered", "refuse": "refused"}


@dataclass(eq=False)
class EarlierApproval:
    """An approval that an earlier run asked for, and what has become of it."""

    event: events.ApprovalChanged
    was_granted: bool = False
    """Whether its caller has gone on with a yes. A decision that no run has used yet does not count."""
    covered: Write | None = None
    """The write that came next after the yes."""
    is_used_up: bool = False
    agent: str | None = None
    """The agent whose new turns can come to it, if its own turn was taken back."""
    is_reached: bool = False
    ask_again: Callable[[], Awaitable[object]] | None = None
    """Asks the question anew. It is set once this run has taken the old yes, on trust that `covered` follows."""

    def is_around(self, path: NodePath) -> bool:
        """Whether it was asked in the node at `path`, or in one around that."""
        return self.event.path == path[: len(self.event.path)]


class EarlierApprovals(dict[str, EarlierApproval]):
    """The approvals of a chain's earlier runs, by id, in the order in which they were asked."""

    def __init__(self) -> None:
        self._awaiting_a_write: list[EarlierApproval] = []

    @property
    def last_number(self) -> int:
        """The highest number in any approval's id, or 0."""
        return max((int(id.rpartition("-")[2]) for id in self), default=0)

    def read(self, event: events.ApprovalChanged) -> None:
        """Apply a journalled change to an approval."""
        approval = self.setdefault(event.id, EarlierApproval(event))
        approval.event, approval.agent = event, None
        if event.status in ("approved", "answered") and not approval.was_granted:
            approval.was_granted = True
            self._awaiting_a_write.append(approval)

    def decide(self, event: events.Decided) -> EarlierApproval:
        """Apply a person's decision to its approval, and return that."""
        approval = self[event.id]
        approval.event = replace(approval.event, status=STATUS_AFTER[event.decision], given=event.value)
        return approval

    def note_write(self, write: Write) -> None:
        """Use up a write's own approval, and mark it as what followed each yes around it that had no write yet."""
        if own := self.get(write.intent.approval or ""):
            own.is_used_up = True
        for approval in self._awaiting_a_write:
            if approval.is_around(write.intent.path):
                approval.covered = write
        self._awaiting_a_write = [it for it in self._awaiting_a_write if it.covered is None]

    def note_resend(self, write: Write) -> None:
        """Make a write's approval usable again: a person who has it sent again has approved of it."""
        if own := self.get(write.intent.approval or ""):
            own.is_used_up, own.covered = False, None

    async def confirm(self, path: NodePath, reached: Container[str]) -> None:
        """Ask again for each old yes around `path` whose write is not among the keys that this run has `reached`."""
        for approval in self.values():
            covered, ask_again = approval.covered, approval.ask_again
            if covered and ask_again and approval.is_around(path) and covered.intent.key not in reached:
                await ask_again()
                approval.ask_again = None

    def take(self, question: str, path: NodePath, *, only_unused: bool) -> EarlierApproval | None:
        """Return the next earlier approval of this question at this point, if any, and mark it as reached."""
        for approval in self._at(path):
            if approval.event.question == question and not (only_unused and approval.was_granted):
                approval.is_reached = True
                return approval
        return None

    def of_call(self, path: NodePath, key: str) -> list[events.ApprovalChanged]:
        """List what was asked about the tool call at `path` as a whole, and has not been reached in this run.

        A call with nothing of its own takes over the question of an equal one, by `key`, in a turn that was taken back.
        """
        about_calls = [it for it in self._at(path) if it.event.is_of_a_call]
        if own := [it.event for it in about_calls if it.event.path == path]:
            return own
        for it in about_calls:
            if it.event.kind == "question" and tool_key(it.event.details["tool"], it.event.details["args"]) == key:
                it.event, it.agent = replace(it.event, path=path), None  # So no equal call beside it takes it too.
                return [it.event]
        return []

    def passed_over(self, summary: str, path: NodePath) -> str | None:
        """Return the id of an unused yes that was for a call like this one, and not for this, if there is one."""
        unused = (it.event for it in self._at(path) if it.event.status == "approved" and not it.was_granted)
        return next((it.id for it in unused if it.summary == summary), None)

    def _at(self, path: NodePath) -> list[EarlierApproval]:
        here = (it for it in self.values() if it.event.path == path or it.agent in path)
        return [it for it in here if not it.is_reached and not it.is_used_up]
