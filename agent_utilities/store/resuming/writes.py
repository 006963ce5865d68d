"""The writes of a chain's earlier runs, and how each stands."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from agent_utilities.models import events
from agent_utilities.store.encoding.values import Stored, encode

Standing = Literal["done", "in_doubt", "happened", "skipped", "to_resend", "failed"]
_Index = Literal["key", "place", "operation", "part_of"]

_OF_STATUS: dict[str, Standing] = {"started": "in_doubt", "ambiguous": "in_doubt", "done": "done", "failed": "failed"}
_OF_DECISION: dict[str, Standing] = {"happened": "happened", "skip": "skipped", "resend": "to_resend"}


@dataclass(eq=False)
class EarlierWrite:
    event: events.WriteChanged
    """As a handoff is to show it."""
    traits: events.WriteTraits
    standing: Standing = "in_doubt"
    answer: Stored | None = None
    """The one that it got."""
    stand_in: Stored | None = None
    """What a person or a lookup gave in place of that."""

    undone_by: list[str] = field(default_factory=list)
    """The ids of later writes to the same host, made in cleaning up after a failure."""
    is_superseded: bool = False
    """A later write has taken its place for good."""
    is_under_review: bool = False
    """A write that is like it was held back, so it holds back no other."""
    was_replayed: bool = False
    """In an earlier run."""
    blocked_others: bool = False
    is_reached: bool = False
    """This run has come to it."""

    @property
    def is_settled(self) -> bool:
        return self.standing in ("happened", "skipped")

    @property
    def may_be_sent(self) -> bool:
        return self.standing in ("failed", "to_resend")


class EarlierWrites(dict[str, EarlierWrite]):
    """By id, in the order in which they were made."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._ids: defaultdict[tuple[_Index, str], set[str]] = defaultdict(set)

    def having(self, index: _Index, values: Iterable[str]) -> list[EarlierWrite]:
        """Those that have any of these keys, places and so on, in order."""
        ids = {id for value in values for id in self._ids.get((index, value), ())}
        return self.in_order(self[id] for id in ids)

    def in_order(self, writes: Iterable[EarlierWrite]) -> list[EarlierWrite]:
        return sorted(set(writes), key=lambda it: self._positions[it.event.id])

    def read(self, event: events.WriteChanged) -> None:
        if event.traits:
            self._add(event, event.traits)
        if (write := self.get(event.id)) is None:  # It was made by a run above, which has no store.
            return
        if write.event.operation is not None:  # A lookup can give it another.
            self._ids["operation", write.event.operation].discard(event.id)
        if event.operation is not None:
            self._ids["operation", event.operation].add(event.id)
        write.event = replace(event, details=write.event.details, instead_of=write.event.instead_of)
        write.standing = "happened" if event.is_looked_up else _OF_STATUS[event.status]
        if event.is_looked_up:
            write.stand_in = Stored(encode(event.answer))
        elif event.status == "done":
            write.answer = event.answer
            if write.traits.is_cleaning_up and write.traits.site:
                self._note_undoing(write)

    def decide(self, event: events.Decided) -> EarlierWrite:
        write, given = self[event.id], Stored(encode(event.answer))
        write.event = replace(write.event, status="done" if event.decision == "happened" else "failed")
        write.standing = _OF_DECISION[event.decision]
        if given.data is not None or write.standing == "skipped":
            write.answer, write.stand_in = None, None if given.data is None else given
        if write.is_settled:  # It stands for the first of them. Later writes may yet repeat the others.
            for id in write.event.instead_of[1:]:
                self[id].is_under_review = False
        return write

    def reopen(self, ids: list[str]) -> None:
        """These declared writes returned with part of their work undone, so their answers do not stand."""
        for write in (self[id] for id in ids if id in self and self[id].standing == "done"):
            kind, has_parts = write.traits.kind, bool(self.having("part_of", [write.event.id]))
            can_go_on = kind == "agent" or (kind == "call" and has_parts)
            self.read(replace(write.event, status="failed" if can_go_on else "ambiguous", traits=None))
            write.answer = None

    def end_run(self, *, has_died: bool) -> None:
        """A write that was left in flight is ambiguous. Of one inside another, the inner says more exactly what."""
        in_doubt = [it for it in self.values() if it.standing == "in_doubt"]
        around = {id for write in in_doubt for id in write.traits.part_of} if has_died else set()
        for write in in_doubt:
            if write.event.status == "started":
                is_explained = write.event.id in around and write.traits.kind != "function"
                self.read(replace(write.event, status="failed" if is_explained else "ambiguous", traits=None))

    def _add(self, event: events.WriteChanged, traits: events.WriteTraits) -> None:
        write = self[event.id] = EarlierWrite(event, traits)
        self._positions.setdefault(event.id, len(self._positions))
        self._index(event.id, "key", traits.keys)
        self._index(event.id, "place", traits.places)
        self._index(event.id, "part_of", traits.part_of)
        for id in traits.supersedes:
            self[id].is_superseded = True
        for id in event.instead_of:
            self[id].is_under_review = True
        if event.instead_of:
            first = self[event.instead_of[0]]
            write.answer, write.stand_in = first.answer, first.stand_in
            write.undone_by = first.undone_by
            write.traits = replace(traits, blocks=[*first.traits.blocks, *traits.blocks])

    def _index(self, id: str, index: _Index, values: list[str]) -> None:
        for value in values:
            self._ids[index, value].add(id)

    def _note_undoing(self, cleaning: EarlierWrite) -> None:
        here = cleaning.traits.site, cleaning.traits.trail
        for write in self.values():
            if (
                write.standing == "done"
                and not write.traits.is_cleaning_up
                and (write.traits.site, write.traits.trail) == here
            ):
                write.undone_by.append(cleaning.event.id)
