"""Fits a prompt's inputs into one request, and leaves none out.

Inputs that do not fit are read in groups of whole items, and replaced with a model's notes on each group. Notes that
do not fit are read in turn. Only a text that is too long by itself is cut, and the agent can page through that.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

from agent_utilities.graph.inputs import FILE_TOKENS, Input, Piece, tokens_in
from agent_utilities.graph.readable import Readable
from agent_utilities.graph.state import Payloads
from agent_utilities.models.text import as_text, byte_length

# Shares of the room in a request for notes. The rest is for text that is denser than it looks.
_FOR_A_GROUP, _FOR_SMALL_INPUTS, _FOR_ITS_OWN = 0.5, 0.12, 0.12
_SECTION_TOKENS = 10
LEAST_ROOM_TOKENS = 500
_TOKENS_PER_WORD, _LEAST_WORDS = 2, 150
_MOST_LEFT_BY_A_ROUND = 0.8
_MOST_MARKERS = 20
_NOTES = "Notes on the other inputs, which did not fit one request and were read in parts"

T = TypeVar("T")


class Reader(Protocol):
    """The agent whose inputs are being fitted. The engine supplies it."""

    @property
    def takes_notes(self) -> bool:
        """Whether its inputs may be condensed. If not, those that do not fit are cut."""

    async def notes_on(self, groups: list[list[Piece]], words: int) -> list[str]:
        """Have it read each group, and return its notes on each, of at most so many words."""

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work on the inputs, in a thread if they are so large that it could hold up the deadline."""


@dataclass(frozen=True)
class Room:
    """How much a model can be shown."""

    tokens: int
    """The room for inputs in the agent's own request."""
    for_notes: int
    """All the room that is left in a request for notes."""
    max_payload_bytes: int | None

    @property
    def group(self) -> int:
        """The most tokens of inputs that one request for notes reads."""
        return int(self.for_notes * _FOR_A_GROUP)


@dataclass
class Fitted:
    """The inputs that a prompt is to have, each with its text."""

    inputs: list[Input]
    payloads: Payloads
    condensed: list[str] = field(default_factory=list)
    """The names of the inputs that gave way to notes."""


async def fit(inputs: list[Input], room: Room, reader: Reader) -> Fitted:
    """Settle what is shown of each input."""
    if whole := await reader.compute(partial(_whole, inputs, room)):
        return whole
    can_condense = reader.takes_notes and min(room.tokens, room.group) >= LEAST_ROOM_TOKENS
    fitting = await reader.compute(partial(_Fitting, inputs, room, can_condense=can_condense))
    notes = await fitting.take_notes(reader) if fitting.condensed else None
    return await reader.compute(partial(fitting.with_notes, notes))


def _whole(inputs: list[Input], room: Room) -> Fitted | None:
    """Return the inputs as they are, if they fit."""
    payloads = Payloads(room.max_payload_bytes)
    for it in inputs:
        it.text = it.whole(payloads)
    return Fitted(inputs, payloads) if room.max_payload_bytes is None or _size_of(inputs) <= room.tokens else None


class _Fitting:
    """Parts inputs that do not fit into those to keep as they are, long texts to cut, and the rest, to condense."""

    def __init__(self, inputs: list[Input], room: Room, *, can_condense: bool) -> None:
        self._inputs, self._room, self._payloads = inputs, room, Payloads(room.max_payload_bytes)
        self._long = dict.fromkeys(it for it in inputs if not can_condense or _is_a_long_text(it, room))
        self._left = room.tokens - room.tokens // 4 * bool(self._long)
        self._kept = _to_keep([it for it in inputs if it not in self._long], self._left, room)
        for it in self._kept:
            it.text = it.whole(self._payloads)
        self.condensed = [it for it in inputs if it not in self._kept and it not in self._long]

    async def take_notes(self, reader: Reader) -> Input:
        """Condense until the notes fit, or shrink no more. Return the input that stands for all that they cover."""
        room, payloads, cut_before = self._room, self._payloads, self._payloads.markers()
        groups = await reader.compute(
            lambda: _grouped(_rows_of(self.condensed, payloads, room.group * 9 // 10), room.group)
        )
        markers = [f"\n{name}: {it}" for name, it in payloads.markers().items() if name not in cut_before]
        tail = "".join(["\n\nOnly the start of these texts was read:", *markers[:_MOST_MARKERS]]) if markers else ""
        left = self._left - _size_of(self._kept) - tokens_in(_NOTES + tail) - _SECTION_TOKENS
        before, after = self._in_view()
        while True:
            words = min(room.group // 3, left // 2) // len(groups) // _TOKENS_PER_WORD
            words = max(words, min(_LEAST_WORDS, room.group // 8))
            notes = await reader.notes_on([[*before, *it.pieces, *after] for it in groups], words)
            text = "\n\n".join(f"Part {number} of {len(notes)}:\n{it}" for number, it in enumerate(notes, 1))
            size = tokens_in(text)
            if size <= left or size > _MOST_LEFT_BY_A_ROUND * sum(it.tokens for it in groups):
                break
            groups = _grouped(([Piece("Notes on a part of the inputs", it)] for it in notes), room.group)
        if size > left:
            text = payloads.cut(text, byte_length(text) * max(left, 0) // size, "(notes)")
        return Input("(notes)", _NOTES, Readable(None), text=text + tail)

    def with_notes(self, notes: Input | None) -> Fitted:
        """Put the notes in the place of what they cover, and cut the long texts to share the room that is left."""
        shown, long = [it for it in self._inputs if it in self._kept or it in self._long], list(self._long)
        if notes:
            shown.insert(sum(not it.is_its_own for it in shown), notes)
        titles = sum(tokens_in(it.title) + _SECTION_TOKENS for it in long)
        left = self._room.tokens - _size_of(it for it in shown if it not in self._long) - titles
        texts = self._payloads.share([as_text(it.content.value) for it in long], left, [it.name for it in long])
        for it, text in zip(long, texts, strict=True):
            it.text = text
        return Fitted(shown, self._payloads, [it.name for it in self.condensed])

    def _in_view(self) -> tuple[list[Piece], list[Piece]]:
        """Return what is read before and after each group, since it may say what to look for."""
        small = (it for it in self._inputs if it in self._kept and not it.is_its_own)
        own = (it for it in self._inputs if it.is_its_own and (it in self._kept or it in self._long))
        most = int(self._room.for_notes * _FOR_ITS_OWN)
        return [Piece(it.title, it.text, it.content.files) for it in small], [_start_of(it, most) for it in own]


def _is_a_long_text(it: Input, room: Room) -> bool:
    """Whether it is one text that no group could hold. An agent's own item or draft is never summed up for it."""
    if not isinstance(it.data, str):
        return False
    return tokens_in(it.data) > (room.tokens // 2 if it.is_its_own else min(room.tokens, room.group))


def _to_keep(inputs: list[Input], left: int, room: Room) -> set[Input]:
    """Return the inputs that stay as they are: the agent's own, and a few that are much smaller than the rest."""
    if _size_of(inputs) <= left:
        return set(inputs)
    own = {it for it in inputs if it.is_its_own and _size_of([it]) <= room.tokens // 2}
    sizes = {it: _size_of([it]) for it in inputs if it not in own}
    ordered = sorted(sizes, key=sizes.__getitem__)
    spare, count = min(room.for_notes * _FOR_SMALL_INPUTS, (left - _size_of(own)) / 2), 0
    for number, (it, following) in enumerate(itertools.pairwise(ordered), 1):
        if (spare := spare - sizes[it]) >= 0 and 2 * sizes[it] <= sizes[following]:
            count = number
    return own.union(ordered[:count])


def _start_of(it: Input, most_tokens: int) -> Piece:
    size = tokens_in(it.text)
    text = it.text if size <= most_tokens else f"{it.text[: len(it.text) * most_tokens // size]} ..."
    return Piece(it.title, text, it.content.files[: max(most_tokens // FILE_TOKENS, 1)])


def _rows_of(inputs: list[Input], payloads: Payloads, most_tokens: int) -> Iterator[list[Piece]]:
    """Yield pieces that belong together. An item goes with the results that mapped steps gave for it."""
    families: dict[str, list[Input]] = {}
    for it in inputs:
        families.setdefault(it.root or it.name, []).append(it)
    for family in families.values():
        for row in itertools.zip_longest(*(it.rows(payloads, most_tokens) for it in family), fillvalue=[]):
            yield [piece for pieces in row for piece in pieces]


@dataclass
class _Group:
    """What one request for notes reads."""

    pieces: list[Piece] = field(default_factory=list)
    titles: set[str] = field(default_factory=set)
    tokens: int = 0


def _grouped(rows: Iterable[list[Piece]], most_tokens: int) -> list[_Group]:
    """Pack rows into groups, in order. A row is parted between its pieces only if no group could hold it."""
    groups = [group := _Group()]
    for row in rows:
        for pieces in [row] if len(row) == 1 or _size_of_pieces(row, set()) <= most_tokens else ([it] for it in row):
            size = _size_of_pieces(pieces, group.titles)
            if group.pieces and group.tokens + size > most_tokens:
                groups.append(group := _Group())
                size = _size_of_pieces(pieces, group.titles)
            group.pieces += pieces
            group.titles.update(it.title for it in pieces)
            group.tokens += size
    return groups


def _size_of_pieces(pieces: Sequence[Piece], known_titles: set[str]) -> int:
    titles = sum(tokens_in(it) + _SECTION_TOKENS for it in {it.title for it in pieces} - known_titles)
    return titles + sum(tokens_in(it.text) + 1 + FILE_TOKENS * len(it.files) for it in pieces)


def _size_of(inputs: Iterable[Input]) -> int:
    return sum(_size_of_pieces([Piece(it.title, it.text, it.content.files)], set()) for it in inputs)
