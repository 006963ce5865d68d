"""One start of a piece of work, and which earlier work it does over."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_utilities.models import events
from agent_utilities.models.errors import causes
from agent_utilities.models.external import Effect
from agent_utilities.models.units import Trail
from agent_utilities.writes.log import Work, Write, WriteLog

Labels = Sequence[str]
"""What the work was asked, said ever more loosely. The last two leave its wording out, and the last says nothing."""


@dataclass(eq=False, slots=True)
class Redo:
    """What a try that does work over has yet to make again."""

    expected: dict[Write, None] = field(default_factory=dict)
    """The work's earlier writes that this try has not come to."""
    required: dict[Write, None] = field(default_factory=dict)
    """Those of them that must come before anything new."""
    answered: dict[Write, None] = field(default_factory=dict)
    decided: list[Write] = field(default_factory=list)
    waived: set[Write] = field(default_factory=set)
    maybe_replaces: list[Work] = field(default_factory=list)
    """Work that this try may be in the place of, where that is not certain."""
    successors: list[Work] = field(default_factory=list)
    """Work that had taken its place, before a resume went back to it."""
    drew_on: set[Work] = field(default_factory=set)
    """The part of all that work whose writes it has made."""
    replaces_one: bool = True
    """There is as much new work as old, so a try that has retraced one piece owes nothing to the rest."""
    lacks_values_of: set[Work] = field(default_factory=set)
    """The part of that work whose `once` values it has had to compute anew."""
    waiting: set[object] = field(default_factory=set)
    calls_in_flight: set[object] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Try:
    """A step, a tool call or a named write's sender, as it runs. One can be inside another."""

    kind: events.WorkKind
    id: str
    """That of its work. A resume starts the work again under the same id."""
    name: str
    """The specialist's, the tool's or the write's."""
    summary: str
    step_id: str
    emit: events.Emit
    step: "Try | None" = None
    """The innermost step around it."""
    trail: Trail = field(default_factory=list)
    parent: str = ""
    """The id of the graph's or the agent's run that started it."""
    above: Container[str] = ()
    """The ids of the agents' runs that it is a delegate's call for. It is no retry of their calls."""
    turn: str = ""
    """A model makes the calls of one turn before it sees any fail, so none is another's retry."""
    labels: Callable[[], Labels] = tuple
    beside: Callable[[], Iterable[Labels]] = tuple
    """The labels of the unfinished work of its name in the same plan or turn, itself included."""
    effect: Effect | None = None
    task: object = None

    began_at: float = 0
    redo: Redo | None = None
    parents_inside: set[str] | None = None
    """The agents and the graphs that it has started or resumed. What others left in this step is being done over."""
    senders: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By name, what the senders of its named writes were bound to."""
    replayed: tuple[str, ...] = ()
    """The summaries of what it was answered in the place of other work."""

    write_id: str | None = None
    """If it is itself a write."""
    last_write_was_refused: bool = False
    has_prepaid_effect: bool = False
    """It was counted as a side effect, which also covers the first write inside it."""
    has_failed: bool = False
    """Or was cut off. It can spend nothing more."""
    approvals_awaited: int = 0
    approvals_granted: int = 0
    cancelled_wait: BaseException | None = None

    def was_only_waiting(self, error: BaseException) -> bool:
        """Whether it was waiting for a person when `error` cut it off."""
        return self.approvals_awaited > 0 or any(it is self.cancelled_wait for it in causes(error, implicit=True))

    def work(self, log: WriteLog) -> Work:
        """Give its work, which goes on record only now: most work never writes."""
        if self.id not in log.works:
            step = self.step.work(log).began.id if self.step else ""
            trail, labels = [*self.trail, self.parent], list(self.labels())
            maybe = [it.began.id for it in self.redo.maybe_replaces] if self.redo else []
            began = events.WorkBegan(self.step_id, self.id, self.kind, self.name, step, trail, self.turn, labels, maybe)
            log.record(began, self.emit)
        return log.works[self.id]

    def note_parent(self, id: str) -> None:
        self.parents_inside = self.parents_inside or set()
        self.parents_inside.add(id)

    def begin(self, log: WriteLog) -> Work | None:
        """Find the writes that it has to retrace. Give the work that it takes the place of, if there is any."""
        own, replaced, rivals = log.works.get(self.id), None, 0
        maybe, successors = list[Work](), list[Work]()
        if own:
            maybe = [log.works[id] for id in own.began.maybe_replaces if id in log.works]
            successors = own.all_successors()
        elif self.kind != "named" and (replaceable := self.replaceable(log)):
            maybe, rivals, is_certain = self._narrow(replaceable)
            if is_certain:
                replaced, maybe, own = maybe[0], [], self.work(log)
                log.record(events.WorkReplaced(self.step_id, replaced.began.id, self.id), self.emit)
        if own or maybe:
            self.redo = Redo(maybe_replaces=maybe, successors=successors, replaces_one=0 < len(maybe) <= rivals)
        if own and self.redo:
            own.is_given_up = own.is_replaced = False
            self.redo.decided = list(own.decided)
            self.redo.expected = dict.fromkeys(it for it in own.writes if stands_alone(it, log))
            self.redo.waived = own.waived
            self.redo.required = dict.fromkeys(it for it in self.redo.expected if is_required(it))
        return replaced

    def replaceable(self, log: WriteLog) -> list[Work]:
        """List the work of its name that was given up, or that an earlier try at its step left behind."""
        step = self.step
        steps = [step.id, *(it.began.id for it in step.redo.maybe_replaces)] if step and step.redo else []
        current = (step and step.parents_inside) or set()
        return [
            work
            for id in steps or [step.id if step else ""]
            for work in log.by_step.get(id, ())
            if work.is_given_up or (step and current.isdisjoint(work.began.trail))
            if (work.began.name, work.kind) == (self.name, self.kind) and not work.is_replaced
            if work.began.trail[-1] not in self.above
            if work.began.id != self.id and not (self.turn and work.began.turn == self.turn)
        ]

    def _narrow(self, old: list[Work]) -> tuple[list[Work], int, bool]:
        """Pair old work with new by the most exact label that they share.

        Gives the old work that may be this try's, how much new work shares it, and whether the pairing is certain.
        """
        own, new = self.labels(), list(self.beside())
        for level, label in enumerate(own):
            if level == len(own) - 2:  # Reworded work shows what it is only by its writes.
                old = [it for it in old if it.has_written or it.kind == "agent"]
            if alike := [it for it in old if it.began.labels[level] == label]:
                rivals = max(sum(labels[level] == label for labels in new), 1)
                if level == 0 and (returned := [it for it in alike if it.result]):
                    return returned[:1], rivals, True
                is_doubtful = level == len(own) - 1 or alike[0].result is not None
                return alike, rivals, len(alike) == rivals == 1 and not is_doubtful
            paired = {it.began.labels[level] for it in old} & {labels[level] for labels in new}
            old = [it for it in old if it.began.labels[level] not in paired]
            new = [labels for labels in new if labels[level] not in paired]
        return [], 0, False


def stands_alone(write: Write, log: WriteLog) -> bool:
    """Whether it has an answer to give, other than as part of a declared write that gives one for all."""
    return write.may_be_done and not any(it.state == "done" for it in log.wholes_of(write))


def is_required(write: Write) -> bool:
    """Whether work that is done over has to make it again."""
    return write.intent.kind != "named" and write.decision != "skip"
