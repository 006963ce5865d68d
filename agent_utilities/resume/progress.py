"""How far one graph had come, read from its events."""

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
    wrap_up: Stored | None = None

    def read(self, event: events.GraphEvent) -> None:
        match event:
            case events.StepStarted():
                self.starts.add(event.path[-1])
            case events.Replanning():
                self.replans, self.failures = event.replans, {}
            case events.StepFailed() if event.text:
                self.failures[event.step_id] = event
            case events.StepFailed() if is_dimension(event.cause):
                self.denied.add(event.step_id)
            case events.RoleFinished() if event.step_id == WRAP_UP:
                self.wrap_up = event.output


@dataclass
class Progress:
    """How far one graph had come: its plan, the steps that began or finished, and its roles' outputs."""

    plan: Plan | None = None
    replanning: events.Replanning | None = None
    """The event that sent the run back to its planner, if no new plan has followed."""
    started: dict[str, Step] = field(default_factory=dict)
    nodes: dict[str, str] = field(default_factory=dict)
    """The node ids, by step id, of the steps that finished and of the steps and roles that can go on."""
    results: dict[str, Stored] = field(default_factory=dict)
    stopped: set[str] = field(default_factory=set)
    """The steps whose last start was ended by a cap, under any budget."""
    reopened: set[str] = field(default_factory=set)
    role_outputs: dict[str, Stored] = field(default_factory=dict)
    """The roles' outputs that nothing has made stale."""
    objection: events.Objected | None = None
    rejected: set[str] = field(default_factory=set)
    spent: SpentBudget = field(default_factory=SpentBudget)
    _planned: dict[str, Step] = field(default_factory=dict)
    _roles: set[str] = field(default_factory=set)

    def read(self, event: events.GraphEvent) -> None:
        """Apply the graph's next event."""
        self.spent.read(event)
        match event:
            case events.PlanMade():
                self.plan, self.replanning, self._planned = event.plan, None, {it.id: it for it in event.plan.steps}
                if PLANNER in self._roles and PLANNER in self.nodes:
                    del self.nodes[PLANNER]
                else:
                    self._forget_roles()
            case events.Replanning():
                self.replanning = event
                self._give_up()
            case events.Objected():
                self.objection, self.rejected = event, set(self.results)
            case events.StepStarted(is_wrap_up=False):
                self.nodes[event.step_id] = event.path[-1]
                self.stopped.discard(event.step_id)
                if event.step_id in self._planned:
                    self.started[event.step_id] = self._planned[event.step_id]
                elif event.step_id not in self.started:
                    self._roles.add(event.step_id)
            case events.StepFailed() if is_dimension(event.cause):
                self.stopped.add(event.step_id)
            case events.StepFinished():
                self.results[event.step_id] = event.result
                self.reopened.discard(event.step_id)
                self._forget_roles()
            case events.RoleFinished() if event.step_id != PLANNER and event.step_id in self.nodes:
                self.role_outputs[event.step_id] = event.output

    def is_unfinished(self, path: NodePath) -> bool:
        """Whether `path` goes through a step or a role that did not finish."""
        return any(node in path and id not in self.results | self.role_outputs for id, node in self.nodes.items())

    def reopen(self, path: NodePath) -> None:
        """Take back the step or the role that `path` goes through, and the work of the roles after it."""
        step_id = next((id for id, node in self.nodes.items() if node in path), None)
        if step_id in self.results:
            del self.results[step_id]
            self.reopened.add(step_id)
            self._forget_roles()
        elif step_id in self.role_outputs:
            roles = list(self.role_outputs)
            for role in roles[roles.index(step_id) + 1 :]:
                del self.role_outputs[role], self.nodes[role]
            del self.role_outputs[step_id]

    def _give_up(self) -> None:
        self.nodes = {id: node for id, node in self.nodes.items() if id in self.results or id == PLANNER}
        self.role_outputs.clear()
        self.reopened.clear()

    def _forget_roles(self) -> None:
        self.role_outputs.clear()
        for role in self._roles:
            self.nodes.pop(role, None)
