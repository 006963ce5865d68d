"""The state of the writes of a chain (a run and its resumes), read from their events.

A live run and a journal feed it alike.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

from agent_utilities.models import events
from agent_utilities.models.external import Decision

State = Literal["started", "done", "refused", "ambiguous", "void"]
"""How a write stands. A void one was done, and a person has since said that its answer is not to be given again."""

_STATE_OF: dict[events.WriteStatus, State] = {
    "started": "started",
    "done": "done",
    "suspect": "done",
    "failed": "refused",
    "declined": "refused",
    "ambiguous": "ambiguous",
}
_KEPT_BODY_BYTES = 2_000


@dataclass(eq=False, slots=True)
class Work:
    """The record of one step, tool call or named write: what all the tries at it have left behind."""

    began: events.WorkBegan
    writes: dict["Write", None] = field(default_factory=dict)
    ever_had: dict["Write", None] = field(default_factory=dict)
    """Its writes, and those that other work has taken over since."""
    values: dict[str, events.ValueKept] = field(default_factory=dict)
    """The values of its `once` calls, by name."""
    decided: list["Write"] = field(default_factory=list)
    """The writes that a person has decided on since the work last sent anything."""
    waived: set["Write"] = field(default_factory=set)
    """The earlier writes that a person has said it will not make again."""
    successors: dict["Work", None] = field(default_factory=dict)
    """Other work that has made its writes again, and so taken them over."""
    result: tuple[Any] | None = None
    """What it returned, in a tuple of one, if it is a tool call."""
    is_replaced: bool = False

    @property
    def kind(self) -> events.WorkKind:
        return self.began.kind

    @property
    def has_written(self) -> bool:
        """Whether any of its writes is done or in flight."""
        return any(it.may_be_done for it in self.writes)

    def all_successors(self) -> list["Work"]:
        """List all the work that has gone on from this, however many times removed."""
        found = [self]
        for work in found:
            found += [it for it in work.successors if it not in found]
        return found[1:]


@dataclass(eq=False, slots=True)
class Write:
    """One write. If it was held back for review, it has not been sent."""

    event: events.WriteChanged
    """Its latest event, which a handoff shows."""
    intent: events.Intent
    details: Any
    """Its body or its arguments, if they are small."""
    within: list[Work] = field(default_factory=list)
    """The work around it, outermost first."""
    state: State = "started"
    answer: tuple[Any] | None = None
    decision: Decision | None = None
    given: Any = None
    """The answer that came with the decision."""
    is_looked_up: bool = False
    is_awaited: bool = False
    """Whether a review has shown it as one that its work has yet to make again."""
    stands_for: "Write | None" = None
    """The write whose answer it gets once it is decided on, even if its content has changed by then."""

    @property
    def id(self) -> str:
        return self.event.id

    @property
    def may_be_done(self) -> bool:
        """Whether it is done or in flight."""
        return self.state in ("done", "started")

    @property
    def is_required(self) -> bool:
        """Whether work that is done over has to make it again."""
        return self.intent.kind != "named" and self.decision != "skip"

    @property
    def is_review(self) -> bool:
        """Whether it was held back for a person to compare with earlier writes."""
        return bool(self.event.earlier)

    @property
    def is_let_through(self) -> bool:
        """Whether a person has said that this held-back write is new. That holds until its work gets a write done."""
        return self.is_review and self.decision == "resend" and not self.event.is_among_equals

    @property
    def owners(self) -> list[Work]:
        """The work around it that has to retrace it when done over."""
        return owners_among(self.within) if self.intent.is_retraced else []


class _OfAKind(Protocol):
    """Anything with a kind of work: a `Work` or a `Try`."""

    @property
    def kind(self) -> events.WorkKind: ...


_W = TypeVar("_W", bound=_OfAKind)


def owners_among(around: Sequence[_W]) -> list[_W]:
    """Pick, from the work around a write, all that has to retrace it.

    A named write answers for what is inside it, and an agent leaves that to its tool calls.
    """
    start = max((index for index, it in enumerate(around) if it.kind == "named"), default=0)
    return [it for it in around[start:] if it.kind != "agent" or it is around[-1]]


class WriteLog:
    """The writes of a chain and the work that made them. Hold `lock` to read it while a run is live."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.writes: dict[str, Write] = {}
        self.works: dict[str, Work] = {}
        self.by_step: defaultdict[str, list[Work]] = defaultdict(list)
        """The tool calls and the nested steps in each step. The run's own steps are under the empty string."""
        self.given_up: dict[Work, None] = {}
        """The work whose place other work may take."""
        self.give_ups: list[Work] = []
        """All the work that was ever given up, in order, for a reader that keeps an index of it."""
        self.in_doubt: dict[Write, None] = {}
        self.disputed_names: set[str] = set()
        self._last_number = 0
        self._inherited: set[str] = set()
        self._by_key: defaultdict[str, list[Write]] = defaultdict(list)
        self._parts: defaultdict[str, dict[Write, None]] = defaultdict(dict)

    def having(self, key: str) -> list[Write]:
        """List the writes with this key, oldest first."""
        return self._by_key.get(key, [])

    def parts_of(self, id: str) -> list[Write]:
        """List the writes that were made inside a declared or a named one."""
        return list(self._parts.get(id, ()))

    def wholes_of(self, write: Write) -> list[Write]:
        """List the declared and named writes that `write` was made inside, outermost first."""
        return [self.writes[id] for id in write.intent.part_of if id in self.writes]

    def has_its_own_answer(self, write: Write) -> bool:
        """Whether `write` has an answer to give, other than as part of a declared write that gives one for all."""
        return write.may_be_done and not any(it.state == "done" for it in self.wholes_of(write))

    def new_id(self) -> str:
        """Return the id for the next write. Record its first event before releasing the lock."""
        return f"write-{self._last_number + 1}"

    def record(self, event: events.WriteEvent, emit: events.Emit) -> None:
        """Apply an event to the log and emit it, under the lock."""
        with self.lock:
            self.read(event)
            emit(event)

    def read(self, event: events.WriteEvent) -> None:
        """Apply an event to the log, without emitting it."""
        # An id can be unknown to the journal of a stored run that was nested in a run with no store.
        match event:
            case events.WorkBegan():
                self.works[event.id] = Work(event)
                self.by_step[event.step if event.step in self.works else ""].append(self.works[event.id])
                if event.replaces and event.replaces in self.works:
                    self._merge(self.works[event.replaces], self.works[event.id])
            case events.WorkReturned() if work := self.works.get(event.id):
                work.result = (event.result,)
                self.given_up.pop(work, None)
            case events.WorkGivenUp() if work := self.works.get(event.id):
                work.result = None
                self._give_up(work)
            case events.NameDisputed():
                self.disputed_names.add(event.name)
            case events.ValueKept():
                self.works[event.work].values[event.name] = event
            case events.WriteChanged() if event.intent or (event.id in self.writes and event.id not in self._inherited):
                self._change(self._add(event, event.intent) if event.intent else self.writes[event.id], event)
            case events.WriteReplayed() if event.intent and (write := self.writes.get(event.id)):
                write.is_awaited = False
                blocks = [*write.intent.blocks, *event.intent.blocks]
                self.place(write, replace(event.intent, blocks=blocks, approval=write.intent.approval))
                for work in write.owners:
                    work.waived.discard(write)
            case events.WriteReplayed() if event.intent:  # The run above had its answer, and is gone.
                lost = events.WriteChanged(event.step_id, event.id, "ambiguous", None, "A write of the run above", None)
                self._change(self._add(lost, event.intent), lost)
                self._inherited.add(event.id)

    def set_status(self, write: Write, status: events.WriteStatus) -> None:
        """Set a write's status, and with it its state and whether it is in doubt. A skipped write counts as done."""
        if write.event.status != status:
            write.event = replace(write.event, status=status)
        write.state = "done" if write.decision == "skip" else _STATE_OF[status]
        if write.state == "ambiguous":
            self.in_doubt[write] = None
        else:
            self.in_doubt.pop(write, None)

    def place(self, write: Write, intent: events.Intent) -> None:
        """File a write under the key and the work in `intent`, and no longer where it was."""
        for work in write.owners:
            work.writes.pop(write, None)
            if work.began.id not in intent.within and intent.kind != "named":
                alike = (self.works[id] for id in intent.within if id in self.works)
                work.successors |= {
                    it: None for it in alike if (it.kind, it.began.name) == (work.kind, work.began.name)
                }
        if write.intent.key != intent.key:
            self._by_key[write.intent.key].remove(write)
            self._by_key[intent.key].append(write)
        write.intent, write.within = intent, [self.works[id] for id in intent.within if id in self.works]
        for work in write.owners:
            work.writes[write] = work.ever_had[write] = None
        for work in write.within:
            work.is_replaced = False  # If it was, a resume has gone back to it.
        for id in intent.part_of:
            self._parts[id][write] = None

    def give_up_turns(self, turns: set[str]) -> None:
        """Let other calls take the place of those in these turns, which an agent is to make anew."""
        for work in self.works.values():
            if not turns.isdisjoint(work.began.path):
                self._give_up(work)
                for write in (it for it in work.writes if it.event.status == "suspect"):  # Its failure is undone too.
                    self.set_status(write, "failed" if write.decision == "skip" else "done")

    def reopen(self, path: Iterable[str], part_of: Iterable[str], *, by_decision: bool) -> None:
        """Take back the results of work that returned with part of it undone, and of the declared writes around it."""
        for work in filter(None, map(self.works.get, path)):
            work.result = None
        for write in filter(None, map(self.writes.get, part_of)):
            if write.state == "done" and not (write.decision or write.is_looked_up):
                kind, write.answer = write.intent.kind, None
                is_followed = (kind == "named" or (kind == "tool" and by_decision)) and self.parts_of(write.id)
                self.set_status(write, "failed" if is_followed or kind == "agent" else "ambiguous")

    def end_run(self, *, has_died: bool) -> None:
        """Make what was left in flight ambiguous, unless the writes inside it say more exactly how it stands."""
        for write in reversed([it for it in self.writes.values() if it.state == "started"]):
            kind, parts = write.intent.kind, self.parts_of(write.id) if has_died else []
            has_doubt_inside = kind != "function" and any(it.state == "ambiguous" for it in parts)
            self.set_status(write, "failed" if has_doubt_inside or (kind == "named" and parts) else "ambiguous")

    def _give_up(self, work: Work) -> None:
        self.given_up[work] = None
        self.give_ups.append(work)

    def _add(self, event: events.WriteChanged, intent: events.Intent) -> Write:
        is_large = isinstance(event.details, bytes | str) and len(event.details) > _KEPT_BODY_BYTES
        write = self.writes[event.id] = Write(event, intent, None if is_large else event.details)
        self._last_number = max(self._last_number, int(event.id.removeprefix("write-")))
        self._by_key[intent.key].append(write)
        for old in (it for it in event.earlier if it.id in self.writes):
            self.writes[old.id].is_awaited = not old.was_answered
        self.place(write, intent)
        for work in write.owners if event.status == "started" else ():
            work.decided = [it for it in work.decided if it.is_let_through]
        return write

    def _change(self, write: Write, event: events.WriteChanged) -> None:
        if event.status == "done" and write.state != "done":
            write.answer, write.is_looked_up = (event.answer,), write.state != "started"
            for work in write.owners:
                work.decided = [it for it in work.decided if not it.is_let_through]
        # Only a person has a use for a large body.
        earlier = write.event.details if event.status in ("started", "ambiguous") else write.details
        details = earlier if event.details is None else event.details
        write.event = replace(event, details=details, intent=None, answer=None)
        self.set_status(write, event.status)

    def _merge(self, old: Work, new: Work) -> None:
        """Hand all that `old` has to `new`, and give up the work inside it, which is to be done over too."""
        for write in old.writes:
            for inner in write.within[write.within.index(old) + 1 :]:
                self._give_up(inner)
        for write in {write: None for work in (old, *self.by_step[old.began.id]) for write in work.writes}:
            write.within = [new if it is old else it for it in write.within]
            write.intent = replace(write.intent, within=[it.began.id for it in write.within])
        new.writes, new.values = old.writes | new.writes, old.values | new.values
        new.ever_had |= old.ever_had
        new.decided += old.decided
        new.waived |= old.waived
        old.writes, old.decided, old.is_replaced = {}, [], True
        new.successors |= old.successors
        old.successors[new] = None
        self.by_step[new.began.id] += self.by_step.pop(old.began.id)
