"""pydantic-ai's messages in the journal. They are kept in its own format, which it goes on reading."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import ToolReturn
from pydantic_ai.messages import (
    BaseToolReturnPart,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ToolReturnPart,
    UserPromptPart,
)

from agent_utilities.models.text import as_json, holds_iterator


def dump_messages(messages: Sequence[ModelMessage]) -> list[Any]:
    return [_dump(message) for message in messages]


def load_messages(data: list[Any]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_python(data)


def dump_result(result: Any) -> dict[str, Any]:
    """A tool's result as its model gets it. Its classes are not needed again."""
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    value = as_json(whole.return_value) if holds_iterator(whole.return_value) else whole.return_value
    parts: list[Any] = [ToolReturnPart("", value, "", metadata=whole.metadata)]
    parts += [UserPromptPart(whole.content)] if whole.content else []
    return {"message": _dump(ModelRequest(parts)), "is_wrapped": whole is result, "tools": whole.tools}


def load_result(data: dict[str, Any]) -> Any:
    parts: Any = load_messages([data["message"]])[0].parts
    if not data["is_wrapped"]:
        return parts[0].content
    content = parts[1].content if len(parts) > 1 else None
    return ToolReturn(parts[0].content, content=content, metadata=parts[0].metadata, tools=data["tools"])


def _dump(message: ModelMessage) -> Any:
    try:
        return _dump_as_it_is(message)
    except Exception:  # A tool's result or metadata can be anything.
        parts: list[Any] = [
            replace(it, content=as_json(it.content), metadata=as_json(it.metadata))
            if isinstance(it, BaseToolReturnPart)
            else it
            for it in message.parts
        ]
        changes: dict[str, Any] = {"parts": parts, "metadata": as_json(message.metadata)}
        return _dump_as_it_is(replace(message, **changes))


def _dump_as_it_is(message: ModelMessage) -> Any:
    return ModelMessagesTypeAdapter.dump_python(
        [message], mode="json", by_alias=True, warnings=False, fallback=as_json
    )[0]
