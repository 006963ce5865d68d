"""What the earlier runs of a chain did, read from their journals into what a resumed run asks about."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

from agent_utilities.models import events
from agent_utilities.models.units import Trail, Unit
from agent_utilities.store.progress import Progress
from agent_utilities.store.values import Stored, encode

Matter = events.WriteChanged | events.ApprovalChanged | events.JobChanged


@dataclass(eq=False)
class EarlierWrite:
    event: events.WriteChanged
    """As it stands now."""
    traits: events.WriteTraits
    answer: Stored | None = None
    """The one that it got."""
    settled_as: Literal["happened", "skip"] | None = None
    stand_in: Stored | None = None
    """What a person or a lookup gave in place of its answer."""
    is_resent: bool = False
    is_met: bool = False
    """This run has come to it again, or nothing will."""

    @property
    def may_be_sent(self) -> bool:
        return self.event.status == "failed" and self.settled_as is None


class Recall:
    def __init__(self) -> None:
        self.graphs: dict[str, Progress] = {}
        """By the ids of their units. The run's own is at ""."""
        self.turns: dict[str, list[events.Replied]] = {}
        self.tools: dict[str, events.ToolChanged] = {}
        self.writes: dict[str, EarlierWrite] = {}
        self.operations: dict[str, Stored] = {}
        """The results of those that were made by `write`."""
        self.approvals: dict[str, events.ApprovalChanged] = {}
        self.jobs: dict[tuple[str, str], events.JobChanged] = {}
        self.charged: dict[str, Decimal] = {}
        """To each `spend` block."""

        self._finished: set[str] = set()
        self._entered: set[str] = set()
        self._done_over: set[str] = set()
        self._followed: set[str] = set()
        """Units whose work the journal can follow: they wrote through the gateway, polled, or ran an agent."""
        self._granted: set[str] = set()
        self._holds: dict[int, events.Held] = {}

    # Asking

    def enter(self, unit: Unit) -> None:
        """This run has started the unit again."""
        self._entered.add(unit.id)

    def do_over(self, graph: str, step_ids: Iterable[str]) -> None:
        if progress := self.graphs.get(graph):
            self._done_over.update(progress.units[id] for id in step_ids if id in progress.units)

    def was_cut_off_unseen(self, tool: Unit) -> bool:
        """It began and never ended, in code of its own that may have done anything."""
        event = self.tools.get(tool.id)
        asked = (it for it in self.approvals.values() if tool.id in it.trail and it.id not in self._granted)
        return bool(event and event.status == "began" and tool.id not in self._followed and not any(asked))

    def expects(self, write: EarlierWrite, here: Trail) -> bool:
        """Whether the work going on `here` is the work that made `write`, started again."""
        trail, owner = write.traits.trail, None
        if write.is_met or not self._done_over.isdisjoint(trail):
            return False
        for unit in trail:
            if unit not in self._entered:
                return unit not in self._finished and owner in here
            owner = unit
        return owner in here

    def may_repeat(self, write: EarlierWrite, here: Trail) -> bool:
        """Whether other work `here` could make `write` again by accident: as a new plan, or a model's next try."""
        trail = write.traits.trail
        if write.is_met or not self._done_over.isdisjoint(trail):
            return not write.is_met
        tools = (self.tools[unit] for unit in trail if unit in self.tools)
        return trail[:1] == here[:1] and any(it.status != "returned" for it in tools)

    def take_approval(self, question: str, unit: Unit) -> events.ApprovalChanged | None:
        """What became of this same question, the next time that it was asked in this unit."""
        # One that let a write go covers no other, unless a person has that very write sent again.
        spent = {write.traits.approval for write in self.writes.values() if not write.is_resent}
        for id, approval in self.approvals.items():
            if approval.question == question and approval.trail[-1:] == [unit.id] and id not in spent:
                return self.approvals.pop(id)
        return None

    def matters(self) -> list[Matter]:
        """Each write, approval and job as it stands."""
        writes = (it.event for it in self.writes.values() if it.event.status != "done" or not it.event.instead_of)
        return [*writes, *self.approvals.values(), *self.jobs.values()]

    @property
    def bars(self) -> list[str]:
        return [key for tool in self.tools.values() for key in tool.bars]

    # Reading

    def read(self, event: events.Event) -> None:
        match event:
            case events.Nested():
                self._read_graph(event.graph, event.event)
            case _ if isinstance(event, events.GraphEvent):
                self._read_graph("", event)
            case events.Replied():
                self._followed.update(event.trail)
                self._keep_turns(event.trail[-2], event.turn, event)
            case events.ReplyRejected():
                turns = self.turns[event.trail[-2]]
                if not any(event.trail[-1] in tool.trail for tool in self.tools.values()):
                    self._keep_turns(event.trail[-2], len(turns) - 1)
            case events.ToolChanged():
                self.tools[event.trail[-1]] = event
                if event.status == "returned":
                    self._finished.add(event.trail[-1])
            case events.WriteChanged():
                self._read_write(event)
            case events.WriteReplayed() if write := self.writes.get(event.id):
                write.traits = replace(write.traits, trail=event.trail)
            case events.ApprovalChanged():
                self.approvals[event.id] = event
                if event.status == "approved":
                    self._granted.add(event.id)
            case events.JobChanged():
                self._followed.update(event.trail)
                earlier = self.jobs.get((event.id, event.url))
                if earlier and event.last_state is None:
                    event = replace(event, last_state=earlier.last_state)
                self.jobs[event.id, event.url] = event
            case events.Held(block=str(block)):
                self._holds[event.hold_id] = event
                self.charged[block] = self.charged.get(block, Decimal(0)) + event.cost_usd
            case events.Spent() if (held := self._holds.pop(event.hold_id, None)) and held.block:
                self.charged[held.block] += event.cost_usd - held.cost_usd
            case events.Decided():
                self._decide(event)

    def end_run(self) -> None:
        """A write that was left in flight is ambiguous. Of one inside another, the inner says more exactly what."""
        self._holds.clear()
        in_doubt = [it for it in self.writes.values() if it.event.status in ("started", "ambiguous")]
        around = {id for write in in_doubt for id in write.traits.part_of}
        for write in in_doubt:
            if write.event.status == "started":
                write.event = replace(write.event, status="failed" if write.event.id in around else "ambiguous")

    def _read_graph(self, graph: str, event: events.GraphEvent) -> None:
        progress = self.graphs.setdefault(graph, Progress())
        finished, given_up = progress.read(event)
        self._finished.update(finished)
        self._done_over.update(given_up)
        if isinstance(event, events.StepStarted):
            self._followed.update(event.trail)

    def _keep_turns(self, agent: str, count: int, *then: events.Replied) -> None:
        turns = self.turns.setdefault(agent, [])
        self._finished.difference_update(it.trail[-1] for it in turns[max(count - 1, 0) :])
        turns[count:] = then
        self._finished.update(it.trail[-1] for it in turns[-2:-1])

    def _read_write(self, event: events.WriteChanged) -> None:
        if event.traits:
            self.writes[event.id] = EarlierWrite(event, event.traits)
            self._followed.update(event.traits.trail)
            if event.traits.resends:
                self.writes[event.traits.resends].is_met = True
        if (write := self.writes.get(event.id)) is None:  # It was made by a run above, which has no store.
            return
        write.event = replace(event, details=write.event.details, instead_of=write.event.instead_of)
        if event.traits and event.instead_of:
            write.answer = self.writes[event.instead_of[0]].answer
            for id in event.instead_of:
                self.writes[id].is_met = True
        if event.status == "done":
            if event.is_looked_up:
                write.settled_as, write.stand_in = "happened", event.answer
            else:
                write.answer = event.answer
            if event.operation and (write.traits.is_operation or event.is_looked_up):
                self.operations[event.operation] = event.answer

    def _decide(self, event: events.Decided) -> None:
        decision = event.decision
        if decision == "approve" or decision == "refuse":
            approval = self.approvals[event.id]
            self.approvals[event.id] = replace(approval, status="approved" if decision == "approve" else "refused")
            if decision == "approve":
                self._reopen(approval.trail)
            return
        write = self.writes[event.id]
        write.event = replace(write.event, status="done" if decision == "happened" else "failed")
        if decision == "resend":
            write.is_resent = True
            self._reopen(write.traits.trail)
        else:
            write.settled_as, write.stand_in = decision, _as_stored(event.answer)

    def _reopen(self, trail: Trail) -> None:
        """The call is to be made after all, so work that went on without it goes back to that point."""
        for progress in self.graphs.values():
            self._done_over.update(progress.reopen(trail))
        for unit, inner in zip(trail, [*trail[1:], None], strict=True):
            self.tools.pop(unit, None)
            ids = [turn.trail[-1] for turn in self.turns.get(unit, ())]
            if inner in ids:
                self._keep_turns(unit, ids.index(inner) + 1)
        self._finished.difference_update(trail)


def _as_stored(answer: Any) -> Stored | None:
    stored = Stored(encode(answer))
    return None if stored.data is None else stored
