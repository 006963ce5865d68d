"""Fits a prompt's inputs into one request, and leaves none out.

Inputs that do not fit are read in groups of whole items, and replaced with a model's notes on each group. Notes that
do not fit are read in turn. Only a text that is too long by itself is cut, and the agent can page through that.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from agent_utilities.graph.inputs import Input, Piece
from agent_utilities.graph.state import Payloads
from agent_utilities.models.text import as_text, byte_length, likely_tokens

_SECTION_TOKENS = 10
_LEAST_ROOM_TOKENS = 200
_TOKENS_PER_WORD, _LEAST_WORDS = 2, 150
_MOST_LEFT_BY_A_ROUND = 0.8
_MOST_MARKERS = 20
_NOTES = "Notes on the other inputs, which did not fit one request and were read in parts"

TakeNotes = Callable[[list[list[Piece]], int], Awaitable[list[str]]]
"""A function that has a model read each group of pieces, and returns its notes on each, of at most so many words."""


@dataclass(frozen=True)
class Room:
    """How much a model can be shown."""

    tokens: int
    """The room for inputs in the agent's own request."""
    group_tokens: int
    """The room for them in a request for notes."""
    max_payload_bytes: int | None


@dataclass
class Fitted:
    """The inputs that a prompt is to have, each with its text."""

    inputs: list[Input]
    payloads: Payloads
    condensed: list[str] = field(default_factory=list)
    """The names of the inputs that gave way to notes."""


async def fit(inputs: list[Input], room: Room, take_notes: TakeNotes | None) -> Fitted:
    """Settle what is shown of each input. With no `take_notes`, those that do not fit are cut."""
    payloads = Payloads(room.max_payload_bytes)
    for it in inputs:
        it.text = it.whole(payloads)
    if room.max_payload_bytes is None or _size_of(inputs) <= room.tokens:
        return Fitted(inputs, payloads)

    payloads = Payloads(room.max_payload_bytes)
    can_condense = take_notes and min(room.tokens, room.group_tokens) >= _LEAST_ROOM_TOKENS
    long = dict.fromkeys(it for it in inputs if not can_condense or _is_a_long_text(it, room))
    left = room.tokens - room.tokens // 4 * bool(long)
    kept, condensed = _parted([it for it in inputs if it not in long], left, room)
    for it in kept:
        it.text = it.whole(payloads)
    staying = {*kept, *long}
    shown = [it for it in inputs if it in staying]
    if take_notes and condensed:
        notes = await _notes_on(condensed, left - _size_of(kept), room, payloads, take_notes)
        shown.insert(sum(not it.is_its_own for it in shown), notes)
        kept.append(notes)
    titles = sum(likely_tokens(it.title) + _SECTION_TOKENS for it in long)
    texts = [as_text(it.value) for it in long]
    texts = payloads.share(texts, room.tokens - _size_of(kept) - titles, [it.name for it in long])
    for it, text in zip(long, texts, strict=True):
        it.text = text
    return Fitted(shown, payloads, [it.name for it in condensed])


def _is_a_long_text(it: Input, room: Room) -> bool:
    """Whether it is one text that no request could hold. An agent's own item or draft is never summed up for it."""
    if not isinstance(it.data, str):
        return False
    return likely_tokens(it.data) > (room.tokens // 2 if it.is_its_own else min(room.tokens, room.group_tokens))


def _parted(inputs: list[Input], left: int, room: Room) -> tuple[list[Input], list[Input]]:
    """Return the inputs that stay as they are, and those to condense.

    As far as can be, that does not depend on an item or a draft, so that the same notes serve several agents.
    """
    if _size_of(inputs) <= left:
        return inputs, []
    kept = {it for it in inputs if it.is_its_own and _size_of([it]) <= room.tokens // 2}
    spare = _scale(left - _size_of(kept), room) // 8
    for it in sorted((it for it in inputs if it not in kept), key=lambda it: _size_of([it])):
        if (spare := spare - _size_of([it])) >= 0:
            kept.add(it)
    return [it for it in inputs if it in kept], [it for it in inputs if it not in kept]


def _scale(left: int, room: Room) -> int:
    """Return the size from which shares are taken: that of a group, unless there is far less room than that."""
    return min(room.group_tokens, 3 * left)


async def _notes_on(inputs: list[Input], left: int, room: Room, payloads: Payloads, take_notes: TakeNotes) -> Input:
    """Condense `inputs` until the notes fit `left`, or shrink no more. Return the input that stands for them all."""
    cut_before = payloads.markers().keys()
    rows = list(_rows_of(inputs, payloads, room.group_tokens * 9 // 10))
    markers = [f"{name}: {it}" for name, it in payloads.markers().items() if name not in cut_before][:_MOST_MARKERS]
    while True:
        groups = _grouped(rows, room.group_tokens)
        words = max(
            _scale(left, room) // 4 // len(groups) // _TOKENS_PER_WORD, min(_LEAST_WORDS, room.group_tokens // 8)
        )
        notes = await take_notes(groups, words)
        text = "\n\n".join(f"Part {number} of {len(notes)}:\n{it}" for number, it in enumerate(notes, 1))
        size, before = likely_tokens(text), sum(likely_tokens(it.text) for group in groups for it in group)
        if size <= left or size > before * _MOST_LEFT_BY_A_ROUND:
            break
        rows = [[Piece("Notes on a part of the inputs", it)] for it in notes]
    result = Input("notes", _NOTES, None)
    result.files = [file for it in inputs for file in it.files]
    result.text = text if size <= left else payloads.cut(text, byte_length(text) * max(left, 0) // size, result.name)
    if markers:
        result.text += "\n\nOnly the start of these texts was read:\n" + "\n".join(markers)
    return result


def _rows_of(inputs: list[Input], payloads: Payloads, most_tokens: int) -> Iterator[list[Piece]]:
    """Yield pieces that belong together. An item goes with the results that mapped steps gave for it."""
    families: dict[str, list[Input]] = {}
    for it in inputs:
        families.setdefault(it.root or it.name, []).append(it)
    for family in families.values():
        for row in itertools.zip_longest(*(it.rows(payloads, most_tokens) for it in family), fillvalue=[]):
            yield [piece for pieces in row for piece in pieces]


def _grouped(rows: Iterable[list[Piece]], most_tokens: int) -> list[list[Piece]]:
    """Pack rows into groups, in order. A row is parted between its pieces only if no group could hold it."""
    groups: list[list[Piece]] = []
    titles, left = set[str](), 0

    def size_of(pieces: Sequence[Piece], known: set[str]) -> int:
        new = {it.title for it in pieces} - known
        return sum(likely_tokens(it.text) + 1 for it in pieces) + sum(likely_tokens(it) + _SECTION_TOKENS for it in new)

    for row in rows:
        for pieces in [row] if len(row) == 1 or size_of(row, set()) <= most_tokens else ([it] for it in row):
            if (size := size_of(pieces, titles)) > left:
                groups.append([])
                titles, left, size = set(), most_tokens, size_of(pieces, set())
            groups[-1] += pieces
            titles.update(it.title for it in pieces)
            left -= size
    return groups


def _size_of(inputs: Iterable[Input]) -> int:
    return sum(likely_tokens(it.title) + likely_tokens(it.text) + _SECTION_TOKENS for it in inputs)
