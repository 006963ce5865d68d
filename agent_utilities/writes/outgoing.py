"""A write on its way out, and what the write log needs of the code that makes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from agent_utilities.budget.ledger import Ledger
from agent_utilities.models import events
from agent_utilities.models.nodes import NodePath
from agent_utilities.writes.outcomes import WriteOutcome
from agent_utilities.writes.tries import Try


class WriteSite(Protocol):
    """Where a write is made: the part of a `Caller` that the write log needs."""

    step_id: str
    ledger: Ledger

    @property
    def tries(self) -> Sequence[Try]:
        """Outermost first."""

    @property
    def step(self) -> Try | None: ...
    @property
    def operation(self) -> str | None: ...
    @property
    def path(self) -> NodePath: ...
    @property
    def part_of(self) -> list[str]: ...
    @property
    def block_ids(self) -> list[list[str]]: ...
    def inside(self, work: Try) -> "WriteSite": ...
    def emit(self, event: events.Event) -> None: ...
    def raise_if_over(self) -> None: ...
    def report_denial(self, error: BaseException, channel: events.Metered | None = None, on: str = "") -> None: ...
    def note_charged(self, blocks: list[list[str]]) -> None: ...
    async def confirm_approvals(self) -> None: ...
    async def before_acting(self) -> None: ...


@dataclass(eq=False, slots=True)
class Outgoing:
    """A write that code has asked for. Its sender fills in the last fields."""

    kind: events.WriteKind
    key: str
    summary: str
    details: Any = None
    """For a person who has to settle it. Bytes are a request's body."""
    restore: Callable[[Any], Any] = lambda answer: answer
    """Makes a kept answer ready for use, or raises `ValueError` with the reason that it cannot."""
    stand_in: Callable[[Any, str], Any] = lambda given, note: given
    """Makes an answer from what a person gave, if anything, and a note on why the write was not sent."""
    name: str | None = None
    is_counted: bool = False

    id: str = ""
    """Empty until it is admitted or answered."""
    was_replayed: bool = False
    outcome: WriteOutcome = "refused"
    """What it would be if the write ended now."""
    approval: str | None = None

    def intent(self, caller: WriteSite) -> events.Intent:
        tries = caller.tries
        declared = self.kind == "named" or next((it.effect for it in reversed(tries) if it.effect), None)
        return events.Intent(
            key=self.key,
            kind=self.kind,
            path=caller.path,
            within=[it.id for it in tries],
            part_of=caller.part_of,
            blocks=caller.block_ids,
            approval=self.approval,
            seconds=caller.ledger.clock() - tries[0].began_at if tries else 0,
            is_retraced=declared != "read",
        )

    def changed(self, caller: WriteSite, status: events.WriteStatus, **more: Any) -> events.WriteChanged:
        name = self.name or caller.operation
        details = self.details if status in ("started", "ambiguous") else None  # A run keeps the last event.
        return events.WriteChanged(caller.step_id, self.id, status, name, self.summary, details, **more)
