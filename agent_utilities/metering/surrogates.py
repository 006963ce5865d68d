"""Escapes the lone surrogates in what a model is sent, since UTF-8 cannot carry them.

They come from file names that are not UTF-8, and from JSON that was cut in the middle of an emoji. What has one is
copied, so the agent's own history and the user's values stay as they are.
"""

import dataclasses
from pathlib import PurePath
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.models.printing import valid_unicode
from agent_utilities.models.text import as_json, as_text, has_surrogate

_ANYTHING = TypeAdapter[Any](Any)


class ValidMessages:
    """Makes one conversation's messages valid, and reads each of them once."""

    def __init__(self) -> None:
        self._has_seen_history = False
        self._known: dict[int, tuple[ModelMessage, ModelMessage]] = {}
        """Each message and its valid form, by the message's id. It stays empty until one has a surrogate."""

    def view(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """Return `messages` as the model is to be sent them."""
        new = _since_last_reply(messages) if self._has_seen_history else messages
        self._has_seen_history = True
        if not self._known and not any(map(_is_invalid, new)):
            return messages
        known = [self._known.get(id(it)) or (it, valid_message(it)) for it in messages]
        self._known = {id(pair[0]): pair for pair in known}
        return [valid for _, valid in known]


def valid_message(message: ModelMessage) -> ModelMessage:
    """Return `message`, or a copy with its surrogates escaped."""
    return _escaped(message) if _is_invalid(message) else message


def valid_parameters(parameters: ModelRequestParameters) -> ModelRequestParameters:
    """Return `parameters`, or a copy with the surrogates of its instructions and its tools' descriptions escaped."""
    instructions, tools = parameters.instruction_parts, parameters.function_tools
    if instructions and any(has_surrogate(it.content) for it in instructions):
        parameters = dataclasses.replace(parameters, instruction_parts=list(map(_escaped, instructions)))
    if any(has_surrogate(it.description) for it in tools):
        parameters = dataclasses.replace(parameters, function_tools=list(map(_escaped, tools)))
    return parameters


def _since_last_reply(messages: list[ModelMessage]) -> list[ModelMessage]:
    start = len(messages) - 1
    while start > 0 and not isinstance(messages[start], ModelResponse):
        start -= 1
    return messages[start:]


def _is_invalid(message: ModelMessage) -> bool:
    for part in message.parts:
        for name in ("content", "args", "tool_name"):
            if has_surrogate(getattr(part, name, None)):
                return True
    return isinstance(message, ModelRequest) and has_surrogate(message.instructions)


def _escaped(value: Any) -> Any:
    """Return `value` with its surrogates escaped.

    pydantic-ai's own objects keep their types. Any other that has a surrogate becomes the data that it dumps to.
    """
    if isinstance(value, str):
        return valid_unicode(value)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("pydantic_ai."):
        fields = {it.name: getattr(value, it.name) for it in dataclasses.fields(value) if it.init}
        fields.pop("metadata", None)  # It is not sent.
        changes = {name: _escaped(it) for name, it in fields.items() if name == "parts" or has_surrogate(it)}
        return dataclasses.replace(value, **changes) if changes else value  # type: ignore[type-var]
    if isinstance(value, list | tuple | set | frozenset):
        return [_escaped(item) for item in value]
    if isinstance(value, dict):
        return {as_text(key) if has_surrogate(key) else key: _escaped(item) for key, item in value.items()}
    if not has_surrogate(value):
        return value
    if isinstance(value, PurePath):
        return valid_unicode(str(value))
    dumped = _ANYTHING.dump_python(value, by_alias=True, warnings=False)
    return _escaped(dumped) if isinstance(dumped, dict | list | str) else as_json(value)
