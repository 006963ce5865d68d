"""How far one graph had come, read from its events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from agent_utilities.graph.definition import PLANNER, WRAP_UP
from agent_utilities.models import events
from agent_utilities.models.caps import is_dimension
from agent_utilities.models.nodes import NodePath
from agent_utilities.models.plan import Plan, Step
from agent_utilities.store.codec.values import Stored


@dataclass
class SpentBudget:
    """What a graph has used of its current budget, besides the caps."""

    starts: set[str] = field(default_factory=set)
    """The nodes of the steps whose transitions are counted."""
    replans: int = 0
    failures: dict[str, events.StepFailed] = field(default_factory=dict)
    """The failures of the current plan's steps. Nobody has asked for those steps to be tried again."""
    denied: set[str] = field(default_factory=set)
    """The steps that its caps have ended, which would meet the same stop again."""
    retries: Counter[str] = field(default_factory=Counter)
    wrap_up: Stored | None = None

    def read(self, event: events.GraphEvent) -> None:
        match event:
            case events.StepStarted():
                self.starts.add(event.path[-1])
            case events.Replanning():
                self.replans, self.failures, self.retries = event.replans, {}, Counter()
            case events.StepFailed(will_retry=True):
                self.retries[event.step_id] += 1
            case events.StepFailed() if event.text:
                self.failures[event.step_id] = event
            case events.StepFailed() if is_dimension(event.cause):
                self.denied.add(event.step_id)
            case events.RoleFinished() if event.step_id == WRAP_UP:
                self.wrap_up = event.output


@dataclass
class ItemProgress:
    """How far one item of a mapped step had come."""

    id: str
    step_id: str
    node: str | None
    """None once a new plan has given it up."""
    result: Stored | None = None
    left_out: str | None = None
    """Why its step finished without it."""
    is_in_place: bool = True
    """Whether the list is still the one that it began in."""


@dataclass
class Progress:
    """How far one graph had come: its plan, the steps that began or finished, and its roles' outputs."""

    plans: list[Plan] = field(default_factory=list)
    replanning: events.Replanning | None = None
    """The event that sent the run back to its planner, if no new plan has followed."""
    started: dict[str, Step] = field(default_factory=dict)
    nodes: dict[str, str] = field(default_factory=dict)
    """The node ids, by step id, of the steps that finished and of the steps and roles that can go on."""
    results: dict[str, Stored] = field(default_factory=dict)
    items: dict[str, dict[str, ItemProgress]] = field(default_factory=dict)
    """The items that began, by the id of their step and then by their key."""
    left_out: dict[str, dict[str, str]] = field(default_factory=dict)
    """The items that each finished step went on without."""
    planned_on: set[str] = field(default_factory=set)
    """The steps that had finished when the latest plan was made."""
    stopped: set[str] = field(default_factory=set)
    """The steps whose last start, or that of an item, was ended by a cap, under any budget."""
    reopened: set[str] = field(default_factory=set)
    role_outputs: dict[str, Stored] = field(default_factory=dict)
    """The roles' outputs that nothing has made stale."""
    objection: events.Objected | None = None
    rejected: set[str] = field(default_factory=set)
    set_aside: set[str] = field(default_factory=set)
    """The steps that had finished, and that a new plan was free to do over."""
    spent: SpentBudget = field(default_factory=SpentBudget)
    _planned: dict[str, Step] = field(default_factory=dict)
    _roles: set[str] = field(default_factory=set)
    _latest_items: dict[str, ItemProgress] = field(default_factory=dict)

    @property
    def plan(self) -> Plan | None:
        return self.plans[-1] if self.plans else None

    @property
    def finished_nodes(self) -> set[str | None]:
        """The nodes of the steps, items and roles that finished."""
        items = (it.node for it in self._all_items() if it.result)
        return {*map(self.nodes.get, (*self.results, *self.role_outputs)), *items}

    def read(self, event: events.GraphEvent) -> None:
        """Apply the graph's next event."""
        self.spent.read(event)
        match event:
            case events.PlanMade():
                self.plans.append(event.plan)
                self.replanning, self._planned = None, {it.id: it for it in event.plan.steps}
                self.planned_on = set(self.results)
                if PLANNER in self._roles and PLANNER in self.nodes:
                    del self.nodes[PLANNER]
                else:
                    self._forget_roles()
            case events.Replanning():
                self.replanning = event
                self.set_aside |= self.left_out.keys() & event.done_over
                self._give_up()
            case events.Objected():
                self.objection, self.rejected = event, set(self.results)
            case events.StepStarted(item_of=str(step_id), item_key=str(key)):
                item = self._latest_items[event.step_id] = ItemProgress(event.step_id, step_id, event.path[-1])
                self.items.setdefault(step_id, {})[key] = item
            case events.StepFinished() | events.StepFailed() if event.step_id in self._latest_items:
                self._end_item(self._latest_items[event.step_id], event)
            case events.StepStarted(is_wrap_up=False):
                self.nodes[event.step_id] = event.path[-1]
                self._latest_items.pop(event.step_id, None)
                if event.items is not None and event.step_id in self.results:
                    del self.results[event.step_id]
                    self.reopened.add(event.step_id)
                self.stopped.discard(event.step_id)
                if event.step_id in self._planned:
                    self.started[event.step_id] = self._planned[event.step_id]
                elif event.step_id not in self.started:
                    self._roles.add(event.step_id)
            case events.StepFailed() if is_dimension(event.cause):
                self.stopped.add(event.step_id)
            case events.StepFinished():
                self._finish_step(event)
            case events.RoleFinished() if event.step_id != PLANNER and event.step_id in self.nodes:
                self.role_outputs[event.step_id] = event.output

    def is_unfinished(self, path: NodePath) -> bool:
        """Whether `path` goes through a step, an item or a role that did not finish."""
        nodes = {*self.nodes.values(), *(it.node for it in self._all_items())}
        return bool(nodes.intersection(path) - self.finished_nodes)

    def reopen(self, path: NodePath) -> None:
        """Take back the step or the role that `path` goes through, and the work of the roles after it."""
        step_id = next((id for id, node in self.nodes.items() if node in path), None)
        if item := next((it for it in self._all_items() if it.result and it.node in path), None):
            step_id, item.result = item.step_id, None
        if step_id in self.results:
            del self.results[step_id]
            self.reopened.add(step_id)
            self._forget_roles()
        elif step_id in self.role_outputs:
            roles = list(self.role_outputs)
            for role in roles[roles.index(step_id) + 1 :]:
                del self.role_outputs[role], self.nodes[role]
            del self.role_outputs[step_id]

    def _finish_step(self, event: events.StepFinished) -> None:
        id, left_out = event.step_id, event.left_out or {}
        if id in self.left_out:  # It has finished before.
            self._reopen_steps_over(id)
        self.results[id], self.left_out[id] = event.result, left_out
        for item in self.items.get(id, {}).values() if left_out else ():
            if not (item.result or item.left_out):
                item.left_out = left_out.get(item.id, f"An item of step {id!r} did not finish.")
        self.reopened.discard(id)
        self._forget_roles()

    def _reopen_steps_over(self, step_id: str) -> None:
        """Take back the mapped steps whose list has been made again. Their items stay finished."""
        for step in (it for it in self.started.values() if it.over == step_id):
            for item in self.items.get(step.id, {}).values():
                item.is_in_place = False
            if step.id in self.results:
                del self.results[step.id]
                self.reopened.add(step.id)

    def _end_item(self, item: ItemProgress, event: events.StepFinished | events.StepFailed) -> None:
        if isinstance(event, events.StepFinished):
            item.result = event.result
            self._forget_roles()
        elif is_dimension(event.cause):
            self.stopped.add(item.step_id)
            self.spent.denied.add(item.step_id)

    def _all_items(self) -> Iterator[ItemProgress]:
        return (it for items in self.items.values() for it in items.values())

    def _give_up(self) -> None:
        self.items = {id: items for id, items in self.items.items() if any(it.result for it in items.values())}
        for item in (it for it in self._all_items() if not it.result):
            item.node, item.is_in_place = None, False
        self.nodes = {id: node for id, node in self.nodes.items() if id in self.results or id == PLANNER}
        self.role_outputs.clear()
        self.reopened.clear()

    def _forget_roles(self) -> None:
        self.role_outputs.clear()
        for role in self._roles:
            self.nodes.pop(role, None)
