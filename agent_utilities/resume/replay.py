"""What the earlier runs of a chain did, read from their journals into what a resumed run asks about."""

from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal

from agent_utilities.models import events
from agent_utilities.models.events import ToolChanged
from agent_utilities.models.nodes import Node, NodePath
from agent_utilities.resume.approvals import EarlierApprovals
from agent_utilities.resume.progress import Progress, SpentBudget
from agent_utilities.store import old_formats
from agent_utilities.store.codec.values import encode
from agent_utilities.store.history import History, load_history, reading_journal_of
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import OpenMode
from agent_utilities.store.sql.opening import as_callers_mistake
from agent_utilities.writes import decisions
from agent_utilities.writes.log import WriteLog


class ReplayState:
    """All that a chain's journals show, for a run that goes on from them. A first run has an empty one."""

    def __init__(self, history: History | None = None) -> None:
        self.history = history = history or History([])
        self.graphs: dict[str, Progress] = {}
        """Each graph's progress, by the id of its node. The run's own is at ""."""
        self.bound: dict[str, events.Bound] = {}
        """What each nested run's functions were bound to."""
        self.left_bound: set[tuple[str, str | None]] = set()
        """All that nested runs have changed their bound values into, as names and digests."""
        self.turns: dict[str, list[events.Replied]] = {}
        self.tools: dict[str, events.ToolChanged] = {}
        self.writes, self.approvals, self.bars = WriteLog(), EarlierApprovals(), Bars()
        self.old_writes = old_formats.OldWrites(
            self.writes, history.events, history.first.row.id if history.chain else ""
        )
        self.jobs: dict[tuple[str, str], events.JobChanged] = {}
        self.charged: dict[str, Decimal] = {}
        """The money charged to each `spend` block, by its id."""

        self._followed: set[str] = set()
        """The nodes whose work the journal can follow."""
        self._blocked: list[events.Blocked | events.JobChanged] = []
        self._taken_back: dict[str, list[events.ToolChanged]] = {}
        """The tool calls that had returned in turns that have to be made anew, by agent."""
        self._holds: dict[int, events.Held] = {}
        for run in history.chain:
            self.renew_budget()
            for event in run.events:
                self.read(event)
            if not run.row.is_alive:
                self.end_run(has_died=run.closing is None)

    def renew_budget(self) -> None:
        """Let the next run start with a budget of its own. A takeover is a resume that does not call this."""
        for progress in self.graphs.values():
            progress.spent = SpentBudget()

    # Asking

    def was_cut_off_unseen(self, tool: Node) -> bool:
        """Whether a tool call began and never ended, in code of its own that may have done anything."""
        event = self.tools.get(tool.id)
        waiting = (it for it in self.approvals.values() if tool.id in it.event.path and not it.was_granted)
        return bool(event and event.status == "began" and tool.id not in self._followed and not any(waiting))

    def take_twin(self, call: str, here: NodePath) -> events.ToolChanged | None:
        """Remove and return an equal tool call that had returned in a turn that was taken back, if there is one."""
        for calls in filter(None, map(self._taken_back.get, here)):
            if twin := next((it for it in calls if it.call == call), None):
                calls.remove(twin)
                return twin
        return None

    def pendables(self) -> list[events.Pendable]:
        """List each write, approval and job as it stands."""
        writes = (it.event for it in self.writes.writes.values())
        return [*writes, *(it.event for it in self.approvals.values()), *self.jobs.values()]

    def unwatched_jobs(self) -> list[events.JobChanged]:
        """List the jobs that a step stopped polling, and finished without."""
        finished = self.graphs.get("", Progress()).finished_nodes
        return [it for it in self.jobs.values() if it.status == "running" and not finished.isdisjoint(it.path)]

    # Reading

    def read(self, stored: events.Event) -> None:
        """Apply the chain's next event, upgrading it first if it is of an old format."""
        for event in self.old_writes.upgrade(stored):
            self._read(event)

    def _read(self, event: events.Event) -> None:
        self._followed.update(events.followed_by(event))
        match event:
            case events.Nested():
                self.graphs.setdefault(event.graph, Progress()).read(event.event)
            case _ if isinstance(event, events.GraphEvent):
                self.graphs.setdefault("", Progress()).read(event)
            case events.Bound():
                self.bound[event.graph] = event
                self.left_bound.update(it for it in event.changed.items() if it[1])
            case events.Replied():
                self._keep_turns(event.path[-2], event.turn, event)
            case events.ReplyRejected() if not any(event.path[-1] in tool.path for tool in self.tools.values()):
                self._keep_turns(event.path[-2], len(self.turns[event.path[-2]]) - 1)
            case events.ToolChanged():
                self.tools[event.path[-1]] = event
                self.bars.read(event)
                if event.status in ("returned", "failed"):
                    self.take_twin(event.call, event.path)
            case events.Blocked() if event.by_step in (None, event.step_id):
                self._blocked.append(event)
            case _ if isinstance(event, events.WriteEvent):
                self.writes.read(event)
                if isinstance(event, events.WriteChanged) and event.intent and not event.earlier:
                    self.approvals.note_write(self.writes.writes[event.id])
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
            case events.Reopened():
                self._reopen(event.path, event.part_of)
            case events.TakenOver():
                self.end_run(has_died=True)

    def end_run(self, *, has_died: bool) -> None:
        """Mark the end of a run, or of a worker's attempt at it, and reopen the work that was blocked.

        Work that caught a stop, and returned with part of it undone, has not finished.
        """
        for event in self._blocked:
            self._reopen(event.path, event.part_of)
        self._blocked.clear()
        self.writes.end_run(has_died=has_died)

    def _read_job(self, event: events.JobChanged) -> None:
        if event.status == "awaiting_callback":
            self._blocked.append(event)
        event.update(self.jobs)

    def _keep_turns(self, agent: str, count: int, *then: events.Replied) -> None:
        self.turns.setdefault(agent, [])[count:] = then

    def _decide(self, event: events.Decided) -> None:
        if event.id in self.approvals:
            asked = self.approvals.decide(event).event
            path, part_of, goes_back = asked.path, asked.part_of, event.decision != "refuse"
        elif write := self.writes.writes.get(event.id):
            assert event.decision != "answer"
            given = None if encode(event.answer) is None else event.answer
            goes_back = decisions.decide(self.writes, write, event.decision, given) and self.old_writes.goes_back(event)
            path, part_of = write.intent.path, write.intent.part_of
            if event.decision == "resend":
                self.approvals.note_resend(write)
        else:
            self.jobs = {key: job for key, job in self.jobs.items() if job.id != event.id}
            return
        # A nested run returns with its step unfinished, and whatever ran it may take that for a result.
        if goes_back or any(self.graphs[node].is_unfinished(path) for node in path if node in self.graphs):
            self._reopen(path, part_of, by_decision=True)

    def _reopen(self, path: NodePath, part_of: list[str], *, by_decision: bool = False) -> None:
        """Take work that went on without a call back to that call, at `path`."""
        for graph in ("", *path):
            if progress := self.graphs.get(graph):
                progress.reopen(path)
        for node, inner in zip(path, [*path[1:], None], strict=False):
            if (tool := self.tools.get(node)) and not (tool.status == "began" and inner is None):
                self.bars.drop(tool.bars)
                self.tools[node] = replace(tool, status="retryable", bars=[])
            ids = [turn.path[-1] for turn in self.turns.get(node, ())]
            if inner in ids:
                kept = ids.index(inner) + 1
                self._take_back(node, set(ids[kept:]))
                self._keep_turns(node, kept)
        self.writes.reopen(path, part_of, by_decision=by_decision)

    def _take_back(self, agent: str, turns: set[str]) -> None:
        """Take back an agent's turns.

        What they did must not be done or asked again, should the model come to it anew.
        """
        returned = (it for id, it in self.tools.items() if it.status == "returned" and id not in self._followed)
        self._taken_back.setdefault(agent, []).extend(it for it in returned if not turns.isdisjoint(it.path))
        self.writes.give_up_turns(turns)
        for approval in self.approvals.values():
            if not turns.isdisjoint(approval.event.path):
                approval.agent = agent


def load_replay(address: Address, run_id: str, mode: OpenMode) -> ReplayState:
    """Load a run and all that it goes on from. It reads the disk, so call it in a thread."""
    history = load_history(address, run_id, mode)
    with as_callers_mistake(address), reading_journal_of(run_id):
        return ReplayState(history)


BARRED = (
    "An earlier call with these arguments was cut off in flight and may have taken effect, so it is not repeated now. "
    "Check on it or mend the cause with another call first, or go on without it and say that it is unconfirmed."
)


class Bars:
    """The tool calls that must not be repeated now, since they were cut off and may have taken effect.

    A bar is lifted for a step once another of its tool calls has finished.
    """

    def __init__(self) -> None:
        self._lifted_for: dict[str, set[str]] = {}
        """The ids of the steps for which a bar is lifted, by the barred call's key."""

    def __bool__(self) -> bool:
        return bool(self._lifted_for)

    def add(self, keys: Iterable[str]) -> None:
        """Bar the calls with these keys, in every step."""
        self._lifted_for |= {key: set() for key in keys}

    def drop(self, keys: Iterable[str]) -> None:
        """Remove the bars on these keys, for every step."""
        for key in keys:
            self._lifted_for.pop(key, None)

    def lift(self, step_id: str) -> None:
        """Lift every current bar for one step."""
        for steps in list(self._lifted_for.values()):
            steps.add(step_id)

    def is_barred(self, keys: Iterable[str], step_id: str) -> bool:
        """Whether a call with these keys is barred in that step."""
        return any(step_id not in self._lifted_for.get(key, [step_id]) for key in keys)

    def read(self, event: ToolChanged) -> None:
        """Add or lift bars as a journalled tool call did."""
        if event.bars:
            self.add(event.bars)
        elif event.status in ("returned", "failed"):
            self.lift(event.step_id)
