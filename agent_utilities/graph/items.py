"""What a run keeps of a mapped step's items. It outlasts a new plan and a resume, so that no item is done twice."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

from agent_utilities.graph.endings import Output
from agent_utilities.models.errors import is_blocking
from agent_utilities.models.plan import Step

_KEY_CHARACTERS = 24
_MOST_NAMED, _MOST_EXPLAINED = 50, 3


def item_id(step_id: str, index: int) -> str:
    """Return the id under which one item of a step runs."""
    return f"{step_id}[{index}]"


def is_a_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether a step can go over `value`."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def contents_in(key: str) -> list[str]:
    """Return the digests in an item's key: in a chain, that of the item that it began as, and then its own."""
    return key.rpartition("-")[0].split(".")


class EarlierItem(NamedTuple):
    """An item that an earlier run had started."""

    id: str
    node: str | None
    """None once a new plan has given it up."""
    is_in_place: bool
    """Whether the list is still the one that it began in, so that its id says which item it is."""
    has_finished: bool
    output: Output | None
    """None also if it had finished with a result that has to be made again."""
    left_out: str | None
    """Why its step went on without it, if that stands."""


@dataclass(eq=False)
class Items:
    """The items of one mapped step, and what has become of each."""

    step: Step
    values: Sequence[Any] = ()
    """The list that the step goes over, once it has begun in this run."""
    gaps: Collection[int] = ()
    """The places in that list of the items that the step before went on without."""
    results: dict[int, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each item that the step went on without has no result, by its id."""
    earlier: dict[str, EarlierItem] = field(default_factory=dict)
    """The items of earlier runs by key, until they are matched with `values`."""
    nodes: dict[int, str] = field(default_factory=dict)
    """The nodes that the matched items had in earlier runs."""
    _digests_at: Callable[[int], Sequence[str]] = field(init=False, repr=False)
    _keys: list[str] = field(default_factory=list)
    _earlier_keys: dict[int, str] = field(default_factory=dict)
    _seen: Counter[str] = field(default_factory=Counter)

    @property
    def finished(self) -> int:
        """How many items have a result."""
        return len(self.results) + sum(bool(it.output) for it in self.earlier.values())

    @property
    def lost_id(self) -> str:
        """The entry of `left_out` for finished items that were not in the list when it was made again."""
        return f"{self.step.id}[earlier]"

    @property
    def has_finished_any(self) -> bool:
        """Whether any item has finished, even with a result that was not kept."""
        return bool(self.results) or any(it.has_finished for it in self.earlier.values())

    def begin(self, values: Sequence[Any], digests_at: Callable[[int], Sequence[str]]) -> list[EarlierItem]:
        """Take the list, and match it with the items of earlier runs. Return those that are no longer in it.

        A list that could not be stored is made again, and may have changed. Its items are matched by their content.
        """
        self.values, self._digests_at, self.left_out = values, digests_at, {}
        earlier, self.earlier = self.earlier, {}
        in_place = {it.id: key for key, it in earlier.items() if it.is_in_place}
        for index in range(len(values)):
            if not earlier:
                break
            id = item_id(self.step.id, index)
            if key := in_place.get(id):
                self._earlier_keys[index] = key
            if not (found := earlier.pop(self.key(index), None)):
                continue
            if found.node:
                self.nodes[index] = found.node
            if found.output:
                self.results[index] = found.output.value
            elif found.left_out:
                self.left_out[id] = found.left_out.replace(repr(found.id), repr(id))  # It may have moved.
        return list(earlier.values())

    def key(self, index: int) -> str:
        """Return what an item is known by in any run: its contents, and how many equal items come before it."""
        if index in self._earlier_keys:
            return self._earlier_keys[index]
        while len(self._keys) <= index:
            content = ".".join(it[:_KEY_CHARACTERS] for it in self._digests_at(len(self._keys)))
            self._seen[content] += 1
            self._keys.append(f"{content}-{self._seen[content]}")
        return self._keys[index]

    @cached_property
    def indexes(self) -> dict[str, int]:
        """The index of each item by its key, once it has begun."""
        return {self.key(index): index for index in range(len(self.values))}

    def unfinished(self) -> Iterator[int]:
        """Yield the index of each item that has no result."""
        return (index for index in range(len(self.values)) if index not in self.results)

    def failed_keys(self) -> list[str]:
        """List the keys of the items that were tried, and that the run has gone on without."""
        tried = (it for it in self.unfinished() if it not in self.gaps)
        here = [self.key(it) for it in tried if item_id(self.step.id, it) in self.left_out]
        return here + [key for key, it in self.earlier.items() if it.left_out or not it.node]

    def forget_unfinished(self) -> None:
        """Have the unfinished items start anew, rather than go on where an earlier run left them."""
        self.nodes = {index: node for index, node in self.nodes.items() if index in self.results}
        self.earlier = {
            key: it if it.has_finished else it._replace(node=None, is_in_place=False)
            for key, it in self.earlier.items()
        }

    def starts(self, *, finished_too: bool) -> Iterator[tuple[str, str | None]]:
        """Yield each item's id, and any node that it had in an earlier run."""
        for index in range(len(self.values)) if finished_too else self.unfinished():
            yield item_id(self.step.id, index), self.nodes.get(index)
        yield from ((it.id, it.node) for it in self.earlier.values() if finished_too or not it.has_finished)


@dataclass
class ItemCount:
    """How far a mapped step has come, for a person to read."""

    total: int
    done: int
    failed: int = 0

    def note_failure(self, cause: str, *, will_retry: bool) -> None:
        """Count an item that has ended with no result, unless it was only stopped or is to be tried again."""
        self.failed += not (will_retry or is_blocking(cause))

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} items" + f", {self.failed:,} failed" * bool(self.failed)


def describe_items(reasons: Mapping[str, object]) -> str:
    """Name some items, and give the reasons of the first few."""
    ids = list(reasons)
    more = f" and {len(ids) - _MOST_NAMED:,} more" if len(ids) > _MOST_NAMED else ""
    return "\n".join([f"{', '.join(ids[:_MOST_NAMED])}{more}.", *(str(reasons[id]) for id in ids[:_MOST_EXPLAINED])])
