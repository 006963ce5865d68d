"""Stores pydantic-ai's messages in the journal. They are kept in its own format, which it goes on reading."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import ToolReturn
from pydantic_ai.messages import (
    BaseToolCallPart,
    BaseToolReturnPart,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ToolReturnPart,
    UserPromptPart,
)

from agent_utilities.models.text import as_json, has_surrogate, holds_iterator, without_files
from agent_utilities.store.codec.large import LargeValues
from agent_utilities.store.codec.objects import SchemaMismatch
from agent_utilities.store.codec.values import Classes, NotKept, Stored, encode


def dump_messages(messages: Sequence[ModelMessage], values: LargeValues | None = None) -> list[Any]:
    """Encode messages as JSON data for the journal. Their large parts go to `values`, or else stay in them."""
    return _dump(messages, values or LargeValues(math.inf), is_last_use=True)


def load_messages(data: list[Any], classes: Classes) -> list[ModelMessage]:
    """Decode what `dump_messages` made, restoring the types of tools' values where `classes` allows."""
    messages = ModelMessagesTypeAdapter.validate_python([it["message"] for it in data])
    for message, stored in zip(messages, data, strict=True):
        for index, name, value, *shown in stored.get("typed", ()):
            try:
                setattr(message.parts[index], name, Stored(value).restored(classes))
            except (SchemaMismatch, NotKept):  # Its JSON will do for a model. A small one's is in the message.
                if shown:
                    setattr(message.parts[index], name, shown[0])
    return messages


def dump_result(result: Any, values: LargeValues) -> dict[str, Any]:
    """Encode a tool's result, bare or in a `ToolReturn`, as JSON data for the journal."""
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    parts: list[Any] = [ToolReturnPart("", whole.return_value, "", metadata=whole.metadata)]
    parts += [UserPromptPart(whole.content)] if whole.content else []
    [message] = _dump([ModelRequest(parts)], values, is_last_use=False)
    return {"message": message, "is_wrapped": whole is result, "tools": whole.tools}


def load_result(data: dict[str, Any], classes: Classes) -> Any:
    """Decode what `dump_result` made."""
    parts: Any = load_messages([data["message"]], classes)[0].parts
    if not data["is_wrapped"]:
        return parts[0].content
    content = parts[1].content if len(parts) > 1 else None
    return ToolReturn(parts[0].content, content=content, metadata=parts[0].metadata, tools=data["tools"])


def encode_prompt(prompt: Any, values: LargeValues) -> Any:
    """Encode a prompt item by item, so that a file is stored once whatever text it comes with."""
    if not isinstance(prompt, list | tuple):
        return values.data(prompt)
    return _encode_items(prompt, [values.keep(it) for it in prompt])


def _encode_items(prompt: Sequence[Any], kept: list[Stored | None]) -> list[Any]:
    """Encode a prompt's items, with a note in the place of any that was refused."""
    pairs = zip(prompt, kept, strict=True)
    return [encode(it) if large is None else large.shown if large.is_refused else large.data for it, large in pairs]


def _dump(messages: Sequence[ModelMessage], values: LargeValues, *, is_last_use: bool) -> list[Any]:
    """Encode messages. What is large, or richer than the plain JSON of pydantic-ai's format, is kept beside them."""
    split = [_without_large_parts(it, values, is_last_use=is_last_use) for it in messages]
    try:
        dumped = _dump_as_they_are([message for message, _ in split])
    except Exception:
        dumped = [_as_json(message) for message, _ in split]
    return [
        {"message": data, "typed": typed} if (typed := large + _rich_parts(message, data)) else {"message": data}
        for (message, large), data in zip(split, dumped, strict=True)
    ]


def _without_large_parts(
    message: ModelMessage, values: LargeValues, *, is_last_use: bool
) -> tuple[ModelMessage, list[Any]]:
    """Return a message with its large values left empty, and for each its part, its field, its data and its JSON."""
    parts, large = list[Any](message.parts), list[Any]()

    def take_out(index: int, name: str, *stored: Any) -> None:
        parts[index] = replace(parts[index], **{name: ""})
        large.append([index, name, *stored])

    for index, part in enumerate(message.parts):
        if type(part) is ToolReturnPart:
            for name, value in (("content", part.content), ("metadata", part.metadata)):
                if kept := values.keep_result(value, is_last_use=is_last_use):
                    take_out(index, name, kept.data, kept.shown)
                elif holds_iterator(value):
                    take_out(index, name, encode(as_json(value)))
        elif type(part) is UserPromptPart and not isinstance(part.content, str):
            if any(items := [values.keep(it) for it in part.content]):
                texts = [
                    (kept.shown if kept else it) if isinstance(it, str) else "(a file that could not be restored)"
                    for it, kept in zip(part.content, items, strict=True)
                ]
                take_out(index, "content", _encode_items(part.content, items), texts)
        elif isinstance(text := getattr(part, "content", None), str) and (kept := values.keep(text)):
            take_out(index, "content", kept.shown if kept.is_refused else kept.data)
    changes: dict[str, Any] = {"parts": parts}
    return replace(message, **changes) if large else message, large


def _rich_parts(message: ModelMessage, dumped: Any) -> list[Any]:
    """Return the part, the field and the data of each value that the message's JSON does not do justice to."""
    rich: list[Any] = []
    for index, part in enumerate(message.parts):
        if type(part) is ToolReturnPart:
            rich += (
                [index, name, encoded]
                for name, value in (("content", part.content), ("metadata", part.metadata))
                if not isinstance(value, str | None)
                if not without_files(value)[1] and (encoded := encode(value)) != dumped["parts"][index].get(name)
            )
        elif isinstance(part, BaseToolCallPart) and isinstance(part.args, dict) and has_surrogate(part.args):
            rich.append([index, "args", encode(part.args)])
    return rich


def _as_json(message: ModelMessage) -> Any:
    try:
        return _dump_as_they_are([message])[0]
    except Exception:  # A tool's result or metadata can be anything, and a key can have a lone surrogate.
        parts = list(map(_with_plain_values, message.parts))
        changes: dict[str, Any] = {"parts": parts, "metadata": as_json(message.metadata)}
        return _dump_as_they_are([replace(message, **changes)])[0]


def _with_plain_values(part: Any) -> Any:
    if isinstance(part, BaseToolReturnPart):
        return replace(part, content=as_json(part.content), metadata=as_json(part.metadata))
    if isinstance(part, BaseToolCallPart) and isinstance(part.args, dict):
        return replace(part, args=as_json(part.args))
    return part


def _dump_as_they_are(messages: list[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(messages, mode="json", by_alias=True, warnings=False, fallback=as_json)
