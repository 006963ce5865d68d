"""How far one graph had come, read from its events."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agent_utilities.graph.definition import PLANNER
from agent_utilities.models import events
from agent_utilities.models.plan import Plan, Step
from agent_utilities.models.units import Trail
from agent_utilities.store.encoding.values import Stored


@dataclass(frozen=True)
class Change:
    finished: Sequence[str] = ()
    given_up: Sequence[str] = ()
    """Units that other work may now do over."""


@dataclass
class Progress:
    plan: Plan | None = None
    replanning: events.Replanning | None = None
    """If the planner's turn had come again."""
    started: dict[str, Step] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    """Of the steps that finished, and of the steps and roles that can go on."""
    results: dict[str, Stored] = field(default_factory=dict)
    reopened: set[str] = field(default_factory=set)
    role_outputs: dict[str, Stored] = field(default_factory=dict)
    """Those that nothing has made stale."""
    objection: events.Objected | None = None
    rejected: set[str] = field(default_factory=set)
    _planned: dict[str, Step] = field(default_factory=dict)
    _roles: set[str] = field(default_factory=set)

    def read(self, event: events.GraphEvent) -> Change:
        match event:
            case events.PlanMade():
                self.plan, self.replanning, self._planned = event.plan, None, {it.id: it for it in event.plan.steps}
                if PLANNER in self._roles and PLANNER in self.units:
                    return Change(finished=[self.units.pop(PLANNER)])
                return Change(given_up=self._forget_roles())
            case events.Replanning():
                self.replanning = event
                return Change(given_up=self._give_up(event.done_over))
            case events.Objected():
                self.objection, self.rejected = event, set(self.results)
            case events.StepStarted(is_wrap_up=False):
                self.units[event.step_id] = event.trail[-1]
                if event.step_id in self._planned:
                    self.started[event.step_id] = self._planned[event.step_id]
                elif event.step_id not in self.started:
                    self._roles.add(event.step_id)
            case events.StepFinished():
                self.results[event.step_id] = event.result
                self.reopened.discard(event.step_id)
                return Change([self.units[event.step_id]], self._forget_roles())
            case events.RoleFinished() if event.step_id != PLANNER and event.step_id in self.units:
                self.role_outputs[event.step_id] = event.output
                return Change(finished=[self.units[event.step_id]])
        return Change()

    def is_unfinished(self, trail: Trail) -> bool:
        """Whether `trail` goes through a step or a role that did not finish."""
        return any(unit in trail and id not in self.results | self.role_outputs for id, unit in self.units.items())

    def reopen(self, trail: Trail) -> list[str]:
        """Gives the units of the roles whose work that makes stale."""
        step_id = next((id for id, unit in self.units.items() if unit in trail), None)
        if step_id in self.results:
            del self.results[step_id]
            self.reopened.add(step_id)
            return self._forget_roles()
        if step_id in self.role_outputs:
            roles = list(self.role_outputs)
            for role in roles[roles.index(step_id) + 1 :]:
                del self.role_outputs[role], self.units[role]
            del self.role_outputs[step_id]
        return []

    def _give_up(self, done_over: list[str]) -> list[str]:
        rejected = [self.units[id] for id in done_over if id in self.results]
        unfinished = [id for id in self.units if id not in self.results and id != PLANNER]
        given_up = [self.units[id] for id in unfinished if id not in self.role_outputs]
        self.units = {id: unit for id, unit in self.units.items() if id not in unfinished}
        self.role_outputs.clear()
        self.reopened.clear()
        return [*rejected, *given_up]

    def _forget_roles(self) -> list[str]:
        self.role_outputs.clear()
        return [self.units.pop(role) for role in self._roles if role in self.units]
