"""The inputs of a prompt, as text: whole, or in pieces that are never parted inside an item."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import to_json

from agent_utilities.budget.threads import call
from agent_utilities.graph.items import is_a_list, item_id
from agent_utilities.graph.readable import Readable
from agent_utilities.graph.state import GraphState, Payloads
from agent_utilities.graph.steps import Assignment
from agent_utilities.models.plan import Verdict
from agent_utilities.models.text import as_json, as_text, byte_length, likely_tokens, members_of

FILE_TOKENS = 1_000
_LABEL_CHARACTERS = 120
_TITLE_CHARACTERS = 400
_MOST_BYTES_ON_THE_LOOP, _BYTES_PER_MEMBER = 500_000, 100
_FILE_NOTE = re.compile(r"\(attached file (\d+)\)")
_NO_WORD = re.compile(r"[A-Za-z0-9+/]{30,}")


def tokens_in(text: str) -> int:
    """Estimate the tokens in `text` on the high side, allowing for runs of letters that are no words, like base64."""
    return likely_tokens(text) + sum(map(len, _NO_WORD.findall(text))) // 3


def is_large(values: Iterable[Any]) -> bool:
    """Whether writing these values out would hold the event loop up. It looks no further than it has to."""
    left, waiting = _MOST_BYTES_ON_THE_LOOP, list(values)
    while waiting and left >= 0:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            left -= len(value)
        elif members := (members_of(value) or {}).values() or (value if isinstance(value, list | tuple | set) else ()):
            left -= _BYTES_PER_MEMBER * len(members)
            waiting += members if left >= 0 else ()
    return left < 0


async def in_a_thread_if_large(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `function(value)`, and keep the event loop free meanwhile if the value is large."""
    return await call(function, value) if is_large([value]) else function(value)


class Piece(NamedTuple):
    """A part of an input that a model is to read in one go, with the files that it names."""

    title: str
    text: str
    files: Sequence[Any] = ()


@dataclass(eq=False)
class Input:
    """One value that a model is to be shown."""

    name: str
    """The id of its step or its item, or "(draft)"."""
    title: str
    content: Readable
    is_its_own: bool = False
    """Whether it is what the agent is to work on, its item or the draft, rather than a result to draw on."""
    labels: list[str] | None = None
    """For a mapped step's result, what each of its entries is for."""
    root: str = ""
    """The id of the list that it is, or whose items its entries go with."""
    text: str = ""
    """What is shown of it, once that is settled."""

    @cached_property
    def short_title(self) -> str:
        """Its title for a group. That is repeated in each, and a task can be of any length."""
        return _shortened(self.title, _TITLE_CHARACTERS)

    @cached_property
    def data(self) -> Any:
        return as_json(self.content.value)

    def whole(self, payloads: Payloads) -> str:
        """Return all of it, but for the rest of any long text in it."""
        if self.labels is None and not isinstance(self.content.value, str):
            text = as_text(self.content.value)
            if payloads.max_bytes is None or byte_length(text) <= payloads.max_bytes:
                return text
        data = _with_texts_cut(self.data, self.name, payloads, None)
        if self.labels is None:
            return data if isinstance(data, str) else _dumps(data)
        return "\n".join(f"{label}: {_dumps(it)}" for label, it in zip(self.labels, data, strict=True)) or "[]"

    def rows(self, payloads: Payloads, most_tokens: int) -> Iterator[list[Piece]]:
        """Yield the pieces of each item of a list, or else of the whole. Only what is over `most_tokens` is parted."""
        data = _with_texts_cut(self.data, self.name, payloads, most_tokens)
        if isinstance(data, str):
            yield [self._piece(data)]
        elif not (isinstance(data, list) and data):
            yield list(self._pieces(self.name, data, most_tokens))
        else:
            for index, item in enumerate(data):
                yield list(
                    self._pieces(self.labels[index] if self.labels else item_id(self.name, index), item, most_tokens)
                )

    def _pieces(self, name: str, data: Any, most_tokens: int) -> Iterator[Piece]:
        """Yield JSON data under its name: whole if it fits, and otherwise member by member."""
        piece = self._piece(f"{name}: {_dumps(data)}")
        size = tokens_in(piece.text) + FILE_TOKENS * len(piece.files)
        if size <= most_tokens or not (isinstance(data, list | dict) and data):
            yield piece
            return
        for key, member in enumerate(data) if isinstance(data, list) else data.items():
            yield from self._pieces(
                f"{name}[{key}]" if isinstance(data, list) else f"{name}.{key}", member, most_tokens
            )

    def _piece(self, text: str) -> Piece:
        files = self.content.files
        numbers = map(int, _FILE_NOTE.findall(text)) if files else ()
        return Piece(self.short_title, text, [files[it - 1] for it in numbers if 0 < it <= len(files)])


def inputs_of(assignment: Assignment, order: Sequence[str]) -> list[Input]:
    """List the results that an assignment is given, in this order of their ids, and then its item or the draft."""
    context, state, item = assignment.context, assignment.state, assignment.item
    inputs = [_result_of(id, context.inputs[id], state) for id in order if id in context.inputs]
    if item:
        source = item.of.step.over or ""
        origin = _origin_of(state.root_of(source), item.index, state) if source in state.items else ""
        inputs.append(Input(item_id(source, item.index), f"Your item{origin}", Readable(context.item), is_its_own=True))
    elif assignment.output_type is Verdict or context.output is not None:
        inputs.append(Input("(draft)", "Draft answer", Readable(context.output), is_its_own=True))
    return inputs


def _result_of(id: str, result: Any, state: GraphState) -> Input:
    step = state.finished[id]
    facts = [
        f"specialist {step.specialist!r}",
        step.task and f"task {step.task!r}",
        step.args and f"args {_shortened(as_text(step.args), _TITLE_CHARACTERS)}",
        is_a_list(result) and f"a list of {len(result):,}",
        step.over and f"one for each item of {step.over!r}",
    ]
    title, root = f"Result of step {id!r} ({', '.join(map(str, filter(None, facts)))})", state.root_of(id)
    if step.over is None:
        return Input(id, title, Readable(result), root=root)
    missing = state.items[id].left_out if id in state.items else {}
    ids = (item_id(id, index) for index in range(len(result)))
    labels = [it + _origin_of(root, at, state) + " (left out)" * (it in missing) for at, it in enumerate(ids)]
    return Input(id, title, Readable(result), labels=labels, root=root)


def _origin_of(root: str, index: int, state: GraphState) -> str:
    """Say which item of the first list something is for, since a result seldom names that itself."""
    if not is_a_list(values := state.results.get(root)) or index >= len(values):
        return ""
    item = Readable(values[index]).value
    text = _dumps(as_text(item[: _LABEL_CHARACTERS + 1])) if isinstance(item, str) else as_text(item)
    text = _FILE_NOTE.sub("(a file)", text)
    return f" (for {_shortened(text, _LABEL_CHARACTERS)})"


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]} ..."


def _with_texts_cut(data: Any, name: str, payloads: Payloads, most_tokens: int | None) -> Any:
    """Return JSON data with each text cut that is over `most_tokens`, or else over the limit of one payload."""
    if isinstance(data, list):
        return [_with_texts_cut(it, item_id(name, at), payloads, most_tokens) for at, it in enumerate(data)]
    if isinstance(data, dict):
        return {key: _with_texts_cut(it, f"{name}.{key}", payloads, most_tokens) for key, it in data.items()}
    if not isinstance(data, str):
        return data
    if most_tokens is None:
        return payloads.cut(data, None, name)
    if (tokens := tokens_in(data)) <= most_tokens:
        return data
    return payloads.cut(data, byte_length(data) * most_tokens // tokens, name)


def _dumps(data: Any) -> str:
    return to_json(data).decode()
