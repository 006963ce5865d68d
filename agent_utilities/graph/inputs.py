"""The inputs of a prompt, as text: whole, or in pieces that are never parted inside an item."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import to_json

from agent_utilities.graph.items import is_a_list, item_id
from agent_utilities.graph.state import GraphState, Payloads
from agent_utilities.graph.steps import Assignment
from agent_utilities.models.plan import Verdict
from agent_utilities.models.text import as_json, as_text, byte_length, likely_tokens, without_files

_LABEL_CHARACTERS = 120


class Piece(NamedTuple):
    """A part of an input that a model is to read in one go."""

    title: str
    text: str


@dataclass(eq=False)
class Input:
    """One value that a model is to be shown."""

    name: str
    """The id of its step or its item, or "draft"."""
    title: str
    given: Any
    is_its_own: bool = False
    """Whether it is what the agent is to work on, its item or the draft, rather than a result to draw on."""
    labels: list[str] | None = None
    """For a mapped step's result, what each of its entries is for."""
    root: str = ""
    """The id of the list that it is, or whose items its entries go with."""
    text: str = ""
    """What is shown of it, once that is settled."""
    files: list[Any] = field(init=False)
    value: Any = field(init=False)

    def __post_init__(self) -> None:
        self.value, self.files = without_files(self.given)

    @cached_property
    def data(self) -> Any:
        return as_json(self.value)

    def whole(self, payloads: Payloads) -> str:
        """Return all of it, but for the rest of any long text in it."""
        if self.labels is None and not isinstance(self.value, str):
            text = as_text(self.value)
            if payloads.max_bytes is None or byte_length(text) <= payloads.max_bytes:
                return text
        data = _with_texts_cut(self.data, self.name, payloads, None)
        if self.labels is None:
            return data if isinstance(data, str) else _dumps(data)
        return "\n".join(f"{label}: {_dumps(it)}" for label, it in zip(self.labels, data, strict=True)) or "[]"

    def rows(self, payloads: Payloads, most_tokens: int) -> Iterator[list[Piece]]:
        """Yield the pieces of each item of a list, or else of the whole. Only what is over `most_tokens` is parted."""
        data = _with_texts_cut(self.data, self.name, payloads, most_tokens)
        if not isinstance(data, list):
            is_text = isinstance(data, str)
            yield [Piece(self.title, it) for it in ([data] if is_text else _parts(self.name, data, most_tokens))]
            return
        for index, item in enumerate(data):
            label = self.labels[index] if self.labels else item_id(self.name, index)
            yield [Piece(self.title, it) for it in _parts(label, item, most_tokens)]
        if not data:
            yield [Piece(self.title, "[]")]


def inputs_of(assignment: Assignment, order: Sequence[str]) -> list[Input]:
    """List the results that an assignment is given, in this order of their ids, and then its item or the draft."""
    context, state, item = assignment.context, assignment.state, assignment.item
    inputs = [_result_of(id, context.inputs[id], state) for id in order if id in context.inputs]
    if item:
        source = item.of.step.over or ""
        origin = _origin_of(_root_of(source, state), item.index, state) if source in state.items else ""
        inputs.append(Input(item_id(source, item.index), f"Your item{origin}", context.item, is_its_own=True))
    elif assignment.output_type is Verdict or context.output is not None:
        inputs.append(Input("draft", "Draft answer", context.output, is_its_own=True))
    return inputs


def _result_of(id: str, result: Any, state: GraphState) -> Input:
    step = state.finished[id]
    facts = [
        f"specialist {step.specialist!r}",
        step.task and f"task {step.task!r}",
        step.args and f"args {as_text(step.args)}",
        is_a_list(result) and f"a list of {len(result):,}",
        step.over and f"one for each item of {step.over!r}",
    ]
    title, root = f"Result of step {id!r} ({', '.join(map(str, filter(None, facts)))})", _root_of(id, state)
    if step.over is None:
        return Input(id, title, result, root=root)
    missing = state.items[id].left_out if id in state.items else {}
    ids = (item_id(id, index) for index in range(len(result)))
    labels = [it + _origin_of(root, at, state) + " (left out)" * (it in missing) for at, it in enumerate(ids)]
    return Input(id, title, result, labels=labels, root=root)


def _root_of(id: str, state: GraphState) -> str:
    """Return the id of the list from which a chain of mapped steps began."""
    while id in state.finished and (over := state.finished[id].over):
        id = over
    return id


def _origin_of(root: str, index: int, state: GraphState) -> str:
    """Say which item of the first list something is for, since a result seldom names that itself."""
    if not is_a_list(values := state.results.get(root)) or index >= len(values):
        return ""
    item = without_files(values[index])[0]
    text = _dumps(as_text(item[: _LABEL_CHARACTERS + 1])) if isinstance(item, str) else as_text(item)
    return f" (for {text[:_LABEL_CHARACTERS]}{' ...' * (len(text) > _LABEL_CHARACTERS)})"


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
    if 4 * len(data) <= most_tokens or (tokens := likely_tokens(data)) <= most_tokens:
        return data
    return payloads.cut(data, byte_length(data) * most_tokens // tokens, name)


def _parts(name: str, data: Any, most_tokens: int) -> Iterator[str]:
    """Yield JSON data under its name: whole if it fits, and otherwise member by member."""
    text = f"{name}: {_dumps(data)}"
    if not isinstance(data, list | dict) or not data or likely_tokens(text) <= most_tokens:
        yield text
    elif isinstance(data, list):
        yield from (part for at, it in enumerate(data) for part in _parts(item_id(name, at), it, most_tokens))
    else:
        yield from (part for key, it in data.items() for part in _parts(f"{name}.{key}", it, most_tokens))


def _dumps(data: Any) -> str:
    return to_json(data).decode()
