"""One write, and what is known of it."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.models.errors import AmbiguousWrite
from agent_utilities.models.events import WriteChanged

Status = Literal["started", "done", "failed", "ambiguous"]


@dataclass(frozen=True, slots=True)
class Doubt:
    reason: str
    may_be_running: bool
    """The other side may still be at it, so finding no trace of it proves nothing."""
    was_cut_off: bool = False


@dataclass(eq=False)
class Write:
    caller: Caller
    action: Action
    id: str = ""
    status: Status | None = None
    """None until it is admitted."""
    doubt: Doubt | None = None
    """Why it may or may not have taken effect, should it end now."""
    was_accepted: bool = True
    answer: Any = None
    ended: Future[None] | None = None
    """Made only if a twin waits for it."""
    enclosing: list[Action] = field(init=False)
    """Outermost first. Once it is replayed, those of the write that it answered."""

    def __post_init__(self) -> None:
        self.enclosing = self.caller.actions

    @property
    def actions(self) -> list[Action]:
        return [*self.enclosing, self.action]

    @property
    def operation(self) -> str | None:
        return self.action.operation or self.caller.operation

    def report(self, status: Status, by: Caller | None = None) -> None:
        self.status, action = status, self.action
        event = WriteChanged(self.caller.step_id, self.id, status, self.operation, action.summary, action.details)
        (by or self.caller).session.emit(event)

    def ambiguity(self) -> AmbiguousWrite:
        assert self.doubt is not None
        return AmbiguousWrite(
            f"{self.action.summary} may or may not have taken effect: {self.doubt.reason}. It will not be sent again. "
            f"Do not repeat it in another form; report it as unconfirmed ({self.id}).",
            self.id,
        )
