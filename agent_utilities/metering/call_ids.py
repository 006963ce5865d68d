"""Gives each tool call of a conversation an id of its own.

Some servers leave ids empty or use one again. pydantic-ai cannot run two calls that share an id, and Anthropic rejects
a conversation that has one twice.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, RetryPromptPart, ToolCallPart, ToolReturnPart

from agent_utilities.models.text import digest

_LENGTH = 9  # Mistral takes no other, and only letters and digits.


class CallIds:
    """The ids that one conversation's tool calls have taken."""

    def __init__(self, history: Sequence[ModelMessage] = ()) -> None:
        self._taken = {"", *(it.tool_call_id for message in history for it in _calls(message))}

    def made_distinct(self, reply: ModelResponse) -> ModelResponse:
        """Take the ids of a reply's calls. Return the reply, or a copy with a new id for each that was not free."""
        mended = reply
        for index, part in enumerate(reply.parts):
            if isinstance(part, ToolCallPart) and (id := self._take(part.tool_call_id)) != part.tool_call_id:
                parts = [*mended.parts[:index], replace(part, tool_call_id=id), *mended.parts[index + 1 :]]
                mended = replace(mended, parts=parts)
        return mended

    def _take(self, id: str) -> str:
        while id in self._taken:  # Not random, so that a history is sent alike each time and stays cached.
            id = digest([id, len(self._taken)])[:_LENGTH]
        self._taken.add(id)
        return id


def with_distinct_ids(history: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Return `history` with an id of its own on each call. Answers to a shared id go to its calls in order."""
    ids, mended = CallIds(), list[ModelMessage]()
    waiting: dict[tuple[str | None, str], list[str]] = {}
    for message in history:
        if isinstance(message, ModelResponse):
            mended.append(reply := ids.made_distinct(message))
            asked: dict[tuple[str | None, str], list[str]] = {}
            for old, new in zip(_calls(message), _calls(reply), strict=True):
                asked.setdefault((old.tool_name, old.tool_call_id), []).append(new.tool_call_id)
            waiting |= asked
            continue
        parts = list[Any](message.parts)
        for index, part in enumerate(parts):
            is_an_answer = isinstance(part, ToolReturnPart | RetryPromptPart)
            calls = waiting.get((part.tool_name, part.tool_call_id)) if is_an_answer else None
            if calls and (id := calls.pop(0)) != part.tool_call_id:
                parts[index] = replace(part, tool_call_id=id)
                message = replace(message, parts=parts)
        mended.append(message)
    return mended


def _calls(message: ModelMessage) -> list[ToolCallPart]:
    return message.tool_calls if isinstance(message, ModelResponse) else []
