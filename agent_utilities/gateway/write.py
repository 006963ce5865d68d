"""One write, and what is known of it."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.gateway.doubts import Doubt
from agent_utilities.models.errors import AmbiguousWrite
from agent_utilities.models.events import WriteChanged, WriteReplayed, WriteTraits
from agent_utilities.models.text import digest
from agent_utilities.models.units import trail_of

Status = Literal["started", "done", "failed", "ambiguous"]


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
    approval: str | None = None
    """The id of the one that let it go."""
    supersedes: list[str] = field(default_factory=list)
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

    @property
    def is_in_a_read(self) -> bool:
        return next((action.effect for action in reversed(self.actions) if action.effect), None) == "read"

    def report(self, status: Status, by: Caller | None = None, **more: Any) -> None:
        is_new = self.status is None
        self.status, action, session = status, self.action, (by or self.caller).session
        # A run keeps each write's last event, and only one that may need a person has a use for the body.
        details = action.details if is_new or status == "ambiguous" else None
        event = WriteChanged(self.caller.step_id, self.id, status, self.operation, action.summary, details)
        if session.record:
            event.traits = self.traits() if is_new else None
            event.answer = self.answer if status == "done" else None
            event.may_be_running = bool(self.doubt is None or self.doubt.may_be_running)
            event = replace(event, **more)
        session.emit(event)

    def report_replay(self, of: str) -> None:
        if self.caller.unit:
            self.caller.session.emit(WriteReplayed(self.caller.step_id, of, self.caller.unit.trail, self._blocks()))

    def traits(self) -> WriteTraits:
        action, calls = self.action, [outer for outer in self.enclosing if outer.kind == "call"]
        tools = [index for index, outer in enumerate(calls) if outer.operation is None and any(outer.places())]
        return WriteTraits(
            trail=trail_of(self.caller.unit),
            keys=sorted(action.keys),
            outer_keys=sorted({key for outer in calls[max(tools, default=0) :] for key in outer.keys}),
            particulars=digest(action.particulars()),
            places=[digest(place) for place in action.places()],
            site=action.site,
            is_operation=action.operation is not None,
            kind=action.kind,
            is_idempotent=action.is_idempotent,
            is_cleaning_up=self.caller.is_cleaning_up,
            part_of=self.caller.part_of,
            approval=self.approval,
            blocks=self._blocks(),
            supersedes=self.supersedes,
        )

    def _blocks(self) -> list[list[str]]:
        return [[block.name, block.id] for block in self.caller.blocks]

    def ambiguity(self) -> AmbiguousWrite:
        assert self.doubt is not None
        return AmbiguousWrite(
            f"{self.action.summary} may or may not have taken effect: {self.doubt.reason}. It will not be sent again. "
            f"Do not repeat it in another form; report it as unconfirmed ({self.id}).",
            self.id,
        )
