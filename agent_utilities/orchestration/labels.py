"""Makes the labels by which the write log recognises a step or an item that does earlier work over."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from agent_utilities.graph.items import Items
from agent_utilities.graph.steps import Assignment
from agent_utilities.models.plan import Step
from agent_utilities.models.text import digest
from agent_utilities.store.codec.identity import traits_of
from agent_utilities.writes.log import Work, WriteLog
from agent_utilities.writes.tries import Labels, Try

_ITEMS_LEVEL = 2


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
    indexes: dict[Items, "_GivenUpByItem"] = field(default_factory=dict)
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
            self._known[known_by] = [*exact, self.of_item(item_key) if item_key else digest([self.id, id]), self.id, ""]
        return self._known[known_by]

    def of_item(self, key: str) -> str:
        """Return the label that all work for one item has, at `_ITEMS_LEVEL`."""
        return digest([self.id, [key]])


@dataclass(slots=True)
class StepAsked:
    """Supplies the labels of one step or item, and those of its specialist's unfinished work in the same plan."""

    graph: GraphLabels
    assignment: Assignment

    def labels(self) -> Labels:
        it = self.assignment
        return self.graph.of(it.step.id if it.step else it.id, it.context.task, it.step, it.item_key, it.context.deps)

    def among(self, log: WriteLog) -> Iterable[Work]:
        if not (log.give_ups and (item := self.assignment.item)):
            return log.given_up
        if item.of not in self.graph.indexes:
            self.graph.indexes[item.of] = _GivenUpByItem(self.graph, item.of)
        return self.graph.indexes[item.of].for_item(log, item.index)

    def beside(self) -> Iterator[Labels]:
        assignment, state = self.assignment, self.assignment.state
        specialist = assignment.step.specialist if assignment.step else None
        for step in (it for it in state.plan.steps if it.specialist == specialist and it.id not in state.finished):
            for key in self._rival_keys(state.items.get(step.id)):
                yield self.graph.of(step.id, step.task, step, key, assignment.context.deps)

    def _rival_keys(self, items: Items | None) -> Iterable[str | None]:
        """Return the keys of a step's unfinished items that could claim the same old work. None is the step itself."""
        if not (items and items.values):
            return [None]
        item, key = self.assignment.item, self.assignment.item_key
        index = self.graph.indexes.get(item.of) if item else None
        if key and index and not index.unclaimed:  # All the old work in question was for this very item.
            return [key] if key in items.indexes and items.indexes[key] not in items.results else []
        return map(items.key, items.unfinished())


class _GivenUpByItem:
    """Sorts given-up work by the item of one step that it was for, so that pairing all of them takes linear time."""

    def __init__(self, graph: GraphLabels, items: Items) -> None:
        self.unclaimed: dict[Work, None] = {}
        """The work of the step's specialist that was for none of its items."""
        self._graph, self._items, self._seen = graph, items, 0

    def for_item(self, log: WriteLog, index: int) -> list[Work]:
        """List the given-up work that was for this item, or for none."""
        for work in log.give_ups[self._seen :]:
            if work.kind in ("function", "agent") and work.began.name == self._items.step.specialist:
                self._by_label.get(work.began.labels[_ITEMS_LEVEL], self.unclaimed)[work] = None
        self._seen = len(log.give_ups)
        own = self._by_label[self._graph.of_item(self._items.key(index))]
        return [*own, *self.unclaimed]

    @cached_property
    def _by_label(self) -> dict[str, dict[Work, None]]:
        return {self._graph.of_item(key): {} for key in self._items.indexes}
