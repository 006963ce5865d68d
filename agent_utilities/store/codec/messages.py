"""Stores pydantic-ai's messages in the journal. They are kept in its own format, which it goes on reading."""

from collections.abc import Sequence
from contextlib import suppress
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
from agent_utilities.store.codec.objects import SchemaMismatch
from agent_utilities.store.codec.values import Classes, NotKept, Stored, encode


def dump_messages(messages: Sequence[ModelMessage]) -> list[Any]:
    """Encode messages as JSON data for the journal."""
    return [_dump(message) for message in messages]


def load_messages(data: list[Any], classes: Classes) -> list[ModelMessage]:
    """Decode what `dump_messages` made, restoring the types of tools' values where `classes` allows."""
    messages = ModelMessagesTypeAdapter.validate_python([it["message"] for it in data])
    for message, stored in zip(messages, data, strict=True):
        for index, name, value in stored.get("typed", ()):
            with suppress(SchemaMismatch, NotKept):  # Its JSON will do for a model.
                setattr(message.parts[index], name, Stored(value).restored(classes))
    return messages


def dump_result(result: Any) -> dict[str, Any]:
    """Encode a tool's result, bare or in a `ToolReturn`, as JSON data for the journal."""
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    value = as_json(whole.return_value) if holds_iterator(whole.return_value) else whole.return_value
    parts: list[Any] = [ToolReturnPart("", value, "", metadata=whole.metadata)]
    parts += [UserPromptPart(whole.content)] if whole.content else []
    return {"message": _dump(ModelRequest(parts)), "is_wrapped": whole is result, "tools": whole.tools}


def load_result(data: dict[str, Any], classes: Classes) -> Any:
    """Decode what `dump_result` made."""
    parts: Any = load_messages([data["message"]], classes)[0].parts
    if not data["is_wrapped"]:
        return parts[0].content
    content = parts[1].content if len(parts) > 1 else None
    return ToolReturn(parts[0].content, content=content, metadata=parts[0].metadata, tools=data["tools"])


def _dump(message: ModelMessage) -> dict[str, Any]:
    """Encode one message. pydantic-ai's format has tools' values as plain JSON, so richer ones are kept beside it."""
    dumped = _as_json(message)
    typed = [
        [index, name, encoded]
        for index, part in enumerate(message.parts)
        if type(part) is ToolReturnPart
        for name in ("content", "metadata")
        if not isinstance(value := getattr(part, name), str | None)
        if not without_files(value)[1] and (encoded := encode(value)) != dumped["parts"][index].get(name)
    ]
    typed += (
        [index, "args", encode(part.args)]
        for index, part in enumerate(message.parts)
        if isinstance(part, BaseToolCallPart) and isinstance(part.args, dict) and has_surrogate(part.args)
    )
    return {"message": dumped, **({"typed": typed} if typed else {})}


def _as_json(message: ModelMessage) -> Any:
    try:
        return _dump_as_it_is(message)
    except Exception:  # A tool's result or metadata can be anything, and a key can have a lone surrogate.
        parts = list(map(_with_plain_values, message.parts))
        changes: dict[str, Any] = {"parts": parts, "metadata": as_json(message.metadata)}
        return _dump_as_it_is(replace(message, **changes))


def _with_plain_values(part: Any) -> Any:
    if isinstance(part, BaseToolReturnPart):
        return replace(part, content=as_json(part.content), metadata=as_json(part.metadata))
    if isinstance(part, BaseToolCallPart) and isinstance(part.args, dict):
        return replace(part, args=as_json(part.args))
    return part


def _dump_as_it_is(message: ModelMessage) -> Any:
    return ModelMessagesTypeAdapter.dump_python(
        [message], mode="json", by_alias=True, warnings=False, fallback=as_json
    )[0]
