"""What the earlier runs of a chain did, read from their journals into what a resumed run asks about."""

from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal

from agent_utilities.models import events
from agent_utilities.models.units import Trail, Unit
from agent_utilities.store.encoding.classes import ClassesOnDemand
from agent_utilities.store.encoding.values import Classes
from agent_utilities.store.resuming.approvals import EarlierApprovals
from agent_utilities.store.resuming.progress import Progress
from agent_utilities.store.resuming.writes import EarlierWrite, EarlierWrites


class Recall:
    def __init__(self) -> None:
        self.graphs: dict[str, Progress] = {}
        """By the ids of their units. The run's own is at ""."""
        self.turns: dict[str, list[events.Replied]] = {}
        self.tools: dict[str, events.ToolChanged] = {}
        self.writes, self.approvals = EarlierWrites(), EarlierApprovals()
        self.jobs: dict[tuple[str, str], events.JobChanged] = {}
        self.charged: dict[str, Decimal] = {}
        """To each `spend` block."""

        self._finished: set[str] = set()
        self._entered: set[str] = set()
        self._done_over: set[str] = set()
        self._followed: set[str] = set()
        """Units whose work the journal can follow."""
        self._held_up: list[events.HeldUp | events.JobChanged] = []
        self._taken_back: dict[str, list[events.ToolChanged]] = {}
        """By agent, the calls that had returned in turns that it has to make anew."""
        self._turns_before: dict[str, frozenset[str]] = {}
        self._holds: dict[int, events.Held] = {}
        self._classes: dict[tuple[object, ...], Classes] = {}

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
        waiting = (it for it in self.approvals.values() if tool.id in it.event.trail and not it.was_granted)
        return bool(event and event.status == "began" and tool.id not in self._followed and not any(waiting))

    def take_twin(self, call: str, here: Trail) -> events.ToolChanged | None:
        """An equal tool call that had returned, in a turn that was taken back."""
        for calls in filter(None, map(self._taken_back.get, here)):
            if twin := next((it for it in calls if it.call == call), None):
                calls.remove(twin)
                return twin
        return None

    def expects(self, write: EarlierWrite, here: Trail) -> bool:
        """Whether the work going on `here` is the work that made `write`, started again, and has yet to come to it."""
        trail, owner = write.traits.trail, None
        if write.is_reached or not self._done_over.isdisjoint(trail):
            return False
        for unit in trail:
            if unit not in self._entered:
                return unit not in self._finished and owner in here
            owner = unit
        return owner in here

    def came_after(self, write: EarlierWrite, here: Trail) -> bool:
        """It was made in a turn that was taken back, and `here` is in one of the turns before that."""
        return any(not self._turns_before.get(unit, frozenset()).isdisjoint(here) for unit in write.traits.trail)

    def may_repeat(self, write: EarlierWrite, here: Trail) -> bool:
        """Whether other work `here` could make `write` again by accident: as a new plan, or a model's next try."""
        trail = write.traits.trail
        if write.is_reached or not self._done_over.isdisjoint(trail):
            return not write.is_reached
        tools = (self.tools[unit] for unit in trail if unit in self.tools)
        return trail[:1] == here[:1] and any(it.status != "returned" for it in tools)

    def matters(self) -> list[events.Matter]:
        """Each write, approval and job as it stands."""
        writes = (it.event for it in self.writes.values() if it.standing == "in_doubt" or not it.event.instead_of)
        return [*writes, *(it.event for it in self.approvals.values()), *self.jobs.values()]

    @property
    def bars(self) -> list[str]:
        return [key for tool in self.tools.values() for key in tool.bars]

    def classes_of(self, *sources: object) -> Classes:
        """What a function names depends on its closure as it is now, so only what classes name is remembered."""
        classes = ClassesOnDemand(sources)
        is_fixed = all(source is None or isinstance(source, type) for source in sources)
        return self._classes.setdefault(sources, classes) if is_fixed else classes

    # Reading

    def read(self, event: events.Event) -> None:
        self._followed.update(events.followed_by(event))
        match event:
            case events.Nested():
                self._read_graph(event.graph, event.event)
            case _ if isinstance(event, events.GraphEvent):
                self._read_graph("", event)
            case events.Replied():
                self._keep_turns(event.trail[-2], event.turn, event)
            case events.ReplyRejected() if not any(event.trail[-1] in tool.trail for tool in self.tools.values()):
                self._keep_turns(event.trail[-2], len(self.turns[event.trail[-2]]) - 1)
            case events.ToolChanged():
                self.tools[event.trail[-1]] = event
                if event.status in ("returned", "failed"):
                    self._finished.add(event.trail[-1])
                    self.take_twin(event.call, event.trail)
            case events.HeldUp() if event.by_step in (None, event.step_id):
                self._held_up.append(event)
            case events.WriteChanged():
                self.writes.read(event)
                if event.traits:
                    self.approvals.note_write(event.id, event.traits)
            case events.WriteReplayed() if write := self.writes.get(event.id):
                write.traits = replace(write.traits, trail=event.trail, blocks=[*write.traits.blocks, *event.blocks])
                write.was_replayed = True
            case events.WriteBlockedAnother() if write := self.writes.get(event.id):
                write.blocked_others = True
            case events.ApprovalChanged():
                self.approvals.read(event)
            case events.JobChanged():
                self._read_job(event)
            case events.Held(block=str(block)):
                self._holds[event.hold_id] = event
                self.charged[block] = self.charged.get(block, Decimal(0)) + event.cost_usd
            case events.Spent() if (held := self._holds.pop(event.hold_id, None)) and held.block:
                self.charged[held.block] += event.cost_usd - held.cost_usd
            case events.Decided():
                self._decide(event)
            case events.TakenOver():
                self.end_run(has_died=True)

    def end_run(self, *, has_died: bool) -> None:
        """Work that caught a stop, and returned with part of it undone, has not finished."""
        for event in self._held_up:
            self._reopen(event.trail, event.part_of)
        self._held_up.clear()
        self._holds.clear()
        self.writes.end_run(has_died=has_died)

    def _read_graph(self, graph: str, event: events.GraphEvent) -> None:
        change = self.graphs.setdefault(graph, Progress()).read(event)
        self._finished.update(change.finished)
        self._done_over.update(change.given_up)

    def _read_job(self, event: events.JobChanged) -> None:
        if event.status == "awaiting_callback":
            self._held_up.append(event)
        self.jobs[event.id, event.url] = event.after(self.jobs.get((event.id, event.url)))

    def _keep_turns(self, agent: str, count: int, *then: events.Replied) -> None:
        turns = self.turns.setdefault(agent, [])
        self._finished.difference_update(it.trail[-1] for it in turns[max(count - 1, 0) :])
        turns[count:] = then
        self._finished.update(it.trail[-1] for it in turns[-2:-1])

    def _decide(self, event: events.Decided) -> None:
        if event.id in self.approvals:
            asked = self.approvals.decide(event).event
            trail, part_of, goes_back = asked.trail, asked.part_of, event.decision == "approve"
        else:
            write = self.writes.decide(event)
            trail, part_of = write.traits.trail, write.traits.part_of
            goes_back = write.may_be_sent or write.stand_in is not None or write.blocked_others
            if write.may_be_sent:
                self.approvals.note_resend(write.traits)
        # A nested run returns with its step unfinished, and whatever ran it may take that for a result.
        if goes_back or any(self.graphs[unit].is_unfinished(trail) for unit in trail if unit in self.graphs):
            self._reopen(trail, part_of)

    def _reopen(self, trail: Trail, part_of: list[str]) -> None:
        """Work that went on without a call goes back to that point."""
        for graph in ("", *trail):
            if progress := self.graphs.get(graph):
                self._done_over.update(progress.reopen(trail))
        for unit, inner in zip(trail, [*trail[1:], None], strict=False):
            if (tool := self.tools.get(unit)) and not (tool.status == "began" and inner is None):
                self.tools[unit] = replace(tool, status="gave_way", bars=[])
            ids = [turn.trail[-1] for turn in self.turns.get(unit, ())]
            if inner in ids:
                kept = ids.index(inner) + 1
                self._turns_before |= dict.fromkeys(ids[kept:], frozenset(ids[:kept]))
                self._take_back(unit, set(ids[kept:]))
                self._keep_turns(unit, kept)
        self._finished.difference_update(trail)
        self.writes.reopen(part_of)

    def _take_back(self, agent: str, turns: set[str]) -> None:
        """What was done in these turns must not be done or asked again, should the model come to it anew."""
        returned = (it for id, it in self.tools.items() if it.status == "returned" and id not in self._followed)
        self._taken_back.setdefault(agent, []).extend(it for it in returned if not turns.isdisjoint(it.trail))
        for approval in self.approvals.values():
            if not turns.isdisjoint(approval.event.trail):
                approval.agent = agent
