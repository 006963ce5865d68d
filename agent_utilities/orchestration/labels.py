"""Makes the labels by which the write log recognises a step or an item that does earlier work over."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agent_utilities.graph.steps import Assignment
from agent_utilities.models.plan import Step
from agent_utilities.models.text import digest
from agent_utilities.store.codec.identity import traits_of
from agent_utilities.writes.tries import Labels, Try


def what_is_asked(task: str, step: Step | None, item_key: str | None) -> object:
    """Return all that a step or an item is asked: its task, and any arguments and item."""
    return [task, step.args, item_key] if step and (step.args or item_key) else task


@dataclass
class GraphLabels:
    """Makes the labels of the steps of one run of a graph."""

    id: str
    """The id of the graph's run. With a store, it outlasts a resume."""
    query: object
    run_deps: Any
    outer: Try | None
    """The step that the graph is nested in. Each try at that runs it anew, so it is known by its query and deps."""
    _known: dict[tuple[str, str, str | None], Labels] = field(default_factory=dict)

    def of(self, id: str, task: str, step: Step | None, item_key: str | None, deps: Any) -> Labels:
        """Return the labels of a step or an item, from the most exact to the loosest.

        Reworded work is most likely the same as before if it has the same id, or is for the same item.
        """
        known_by = id, digest(what_is_asked(task, step, None)) if step and step.args else task, item_key
        if known_by not in self._known:
            place = [self.query, traits_of(deps, self.run_deps) or self.id] if self.outer else self.id
            asked = what_is_asked(task, step, item_key)
            exact = [digest([place, id, asked]), digest([place, asked])]
            self._known[known_by] = [*exact, digest([self.id, [item_key] if item_key else id]), self.id, ""]
        return self._known[known_by]


@dataclass(slots=True)
class StepAsked:
    """Supplies the labels of one step or item, and those of its specialist's unfinished work in the same plan."""

    graph: GraphLabels
    assignment: Assignment

    def labels(self) -> Labels:
        it = self.assignment
        return self.graph.of(it.step.id if it.step else it.id, it.context.task, it.step, it.item_key, it.context.deps)

    def beside(self) -> Iterator[Labels]:
        state, own, deps = self.assignment.state, self.assignment.step, self.assignment.context.deps
        for step in state.plan.steps if own else ():
            if own and step.specialist == own.specialist and step.id not in state.finished:
                items = state.items.get(step.id)
                for key in map(items.key, items.unfinished()) if items and items.values else [None]:
                    yield self.graph.of(step.id, step.task, step, key, deps)
