"""What the write log is told: each start of a piece of work, and each write on its way out."""

import asyncio
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from agent_utilities.budget.intended import IntendedAction, Undo
from agent_utilities.budget.ledger import Ledger
from agent_utilities.models import events
from agent_utilities.models.errors import causes
from agent_utilities.models.external import Effect
from agent_utilities.models.nodes import NodePath
from agent_utilities.writes.log import Work, Write, WriteLog
from agent_utilities.writes.outcomes import WriteOutcome

Labels = Sequence[str]
"""The labels by which work is paired with earlier work: what it was asked, said ever more loosely.

For a step: its id and task, its task, its id, its graph, nothing. For a tool call: its arguments, its agent, nothing.
"""


class Asked(Protocol):
    """What a step or a tool call was asked. Most work never writes, so its labels are made only on demand."""

    def labels(self) -> Labels: ...

    def beside(self) -> Iterable[Labels]:
        """Return the labels of the unfinished work of its name in the same plan or turn, itself included."""

    def among(self, log: WriteLog) -> Iterable[Work]:
        """Return the given-up work that it could be doing over. It may leave out what is plainly another's."""


@dataclass(eq=False, slots=True)
class Redo:
    """The state of a try that does work over: which earlier writes it has made again, and which it has yet to."""

    expected: dict[Write, None] = field(default_factory=dict)
    """The work's earlier writes that this try has not come to."""
    required: dict[Write, None] = field(default_factory=dict)
    """The expected writes that must come before anything new."""
    answered: dict[Write, None] = field(default_factory=dict)
    """The earlier writes that this try has made again, and got the answers of."""
    decided: list[Write] = field(default_factory=list)
    """The writes of its work that a person has decided on, from `Work.decided`."""
    waived: set[Write] = field(default_factory=set)
    """The earlier writes that a person has said its work will not make again. It is the same set as `Work.waived`."""
    maybe_replaces: list[Work] = field(default_factory=list)
    """Work that this try may be in the place of, where that is not certain."""
    successors: list[Work] = field(default_factory=list)
    """Work that had taken its place, before a resume went back to it."""
    drew_on: dict[Work, None] = field(default_factory=dict)
    """The work in `maybe_replaces` and `successors` whose writes this try has made again."""
    shares_a_name_with: set[Work] = field(default_factory=set)
    """The work in `maybe_replaces` and `successors` that had made or attempted one of this try's named writes."""
    replaces_one: bool = False
    """Whether there is as much new work as old, so that a try which has retraced one piece owes nothing to the rest."""
    is_the_only_heir: bool = False
    """Whether it is the one step that a plan put in the place of one step, and so may not end without its writes."""
    borrowed_from: dict[Work, None] = field(default_factory=dict)
    """Work whose `once` values it was given before any write had shown that it is that work."""
    lacks_values_of: dict[Work, None] = field(default_factory=dict)
    """Work whose `once` values it had to compute anew, since it could have been in the place of another."""
    waiting: set[object] = field(default_factory=set)
    """Its writes that have yet to be answered or let go."""
    calls_in_flight: set[object] = field(default_factory=set)

    def has_waived(self, work: Work) -> bool:
        """Whether a person has said that it will make none of the writes of this other work."""
        writes = [it for it in work.ever_had if it.may_be_done]
        return bool(writes) and self.waived.issuperset(writes)


@dataclass(eq=False, slots=True)
class Try:
    """One start of a step, a tool call or a named write's sender, as it runs. One can be inside another."""

    kind: events.WorkKind
    id: str
    """The id of its work. A resume starts the work again under the same id."""
    name: str
    """The name of the specialist, the tool or the write."""
    summary: str
    step_id: str
    emit: events.Emit
    step: "Try | None" = None
    """The innermost step around it."""
    path: Sequence[str] = ()
    parent: str = ""
    """The id of the graph's or the agent's run that started it."""
    above: Container[str] = ()
    """The ids of the agents' runs that it is a delegate's call for. It is no retry of their calls."""
    turn: str = ""
    """The id of the turn that a tool call belongs to.

    A model makes the calls of one turn before it sees any fail, so none is another's retry.
    """
    plan: object = None
    """The plan that it is a step of."""
    asked: Asked | None = None
    """What it was asked, by which it is paired with earlier work. A named write needs none."""
    effect: Effect | None = None
    task: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)

    began_at: float = 0
    redo: Redo | None = None
    """What it has to retrace. None unless it does earlier work over."""
    parents_inside: set[str] | None = None
    """The ids of the agents' and graphs' runs that it has started or resumed.

    What others left in this step is being done over.
    """
    replayed: tuple[str, ...] = ()
    """The summaries of the writes and calls for which it got the answers of other work."""

    intended: list[IntendedAction] = field(default_factory=list)
    """The actions that begin when its code does: the hold on its price, and the write that it is."""
    write_id: str | None = None
    """The id of the write that it is, while it runs as a declared or a named one."""
    last_write_was_refused: bool = False
    has_prepaid_effect: bool = False
    """Whether it was counted as a side effect, and that count still covers the first write inside it."""
    has_failed: bool = False
    """Whether it raised or was cut off, so that a thread which it left behind can spend nothing more."""
    approvals_awaited: int = 0
    approvals_granted: int = 0
    cancelled_wait: BaseException | None = None

    def begin(self) -> None:
        """Mark its intended actions as begun, or raise if its ledger has closed."""
        for action in self.intended:
            action.begin()
        self.intended = []

    def was_only_waiting(self, error: BaseException) -> bool:
        """Whether it was waiting for a person when `error` cut it off."""
        return self.approvals_awaited > 0 or any(it is self.cancelled_wait for it in causes(error, implicit=True))

    def put_on_record(self, log: WriteLog, replaces: str | None = None) -> Work:
        """Record its work if that has not been done, and return it. Most work never writes, and is never recorded."""
        if self.id not in log.works:
            step = self.step.put_on_record(log).began.id if self.step else ""
            path, labels = [*self.path, self.parent], list(self.asked.labels() if self.asked else ())
            maybe = [it.began.id for it in self.redo.maybe_replaces] if self.redo else []
            began = events.WorkBegan(
                self.step_id, self.id, self.kind, self.name, step, path, self.turn, labels, maybe, replaces
            )
            log.record(began, self.emit)
        return log.works[self.id]

    def note_parent(self, id: str) -> None:
        """Note that this step has started or resumed the agent's or the graph's run with this id."""
        self.parents_inside = self.parents_inside or set()
        self.parents_inside.add(id)


class WriteSite(Protocol):
    """Where a write is made: the part of a `Caller` that the write log needs."""

    step_id: str
    ledger: Ledger

    @property
    def tries(self) -> Sequence[Try]:
        """The work around the write, outermost first."""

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
    async def intend(self, record: Callable[[], object], undo: Undo) -> IntendedAction: ...


@dataclass(eq=False, slots=True)
class Outgoing:
    """A write that code has asked for. Its sender fills in the last fields."""

    kind: events.WriteKind
    key: str
    summary: str
    details: Any = None
    """The body or the arguments, for a person who has to settle it. Bytes are a request's body."""
    restore: Callable[[Any], Any] = lambda answer: answer
    """A function that makes a kept answer ready for use, or raises `ValueError` with the reason that it cannot."""
    stand_in: Callable[[Any, str], Any] = lambda given, note: given
    """A function that makes an answer from what a person gave, if anything, and a note on why nothing was sent."""
    name: str | None = None
    is_counted: bool = False
    """Whether it has been counted as a side effect already."""

    id: str = ""
    """The write's id in the log. Empty until it is admitted or answered."""
    was_replayed: bool = False
    outcome: WriteOutcome = "refused"
    """The outcome that it would have if the write ended now."""
    approval: str | None = None

    def intent(self, caller: WriteSite) -> events.Intent:
        """Return the record of which write this is, and where `caller` makes it."""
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
        """Return the event that gives this write a new `status`."""
        name = self.name or caller.operation
        details = self.details if status in ("started", "ambiguous") else None  # A run keeps the last event.
        return events.WriteChanged(caller.step_id, self.id, status, name, self.summary, details, **more)
