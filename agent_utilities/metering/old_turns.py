"""Has the oldest turns of a run's chat give way, when a request would not fit the input limit with them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import cast

from pydantic_ai.messages import ModelMessage, ModelRequest, SystemPromptPart

from agent_utilities.models.turns import prompt_times


class TurnsGaveWay(Exception):
    """Raised for a request that was counted over the input limit, and is to be made again with a shorter chat."""


class OldTurns:
    """Leaves the oldest turns out of what one agent's model is shown. What was left out once stays out."""

    def __init__(self, numbers: Mapping[datetime, int], on_drop: Callable[[int], None]) -> None:
        """`numbers` are the `turn_numbers` of the run's history. `on_drop` is given the last that was dropped."""
        self._numbers, self._on_drop = numbers, on_drop
        self._dropped = 0

    def kept(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """Return `messages` without the turns that have given way, and with any system prompt that those had."""
        turns = self.turns_in(messages) if self._dropped else {}
        if not (first := sum(len(turn) for number, turn in turns.items() if number <= self._dropped)):
            return messages
        prompts = [part for it in messages[:first] for part in it.parts if isinstance(part, SystemPromptPart)]
        request = cast(ModelRequest, messages[first])
        # It can begin with the result of the last turn's output tool.
        own = [it for it in request.parts if not hasattr(it, "tool_call_id")]
        return [replace(request, parts=[*prompts, *own]), *messages[first + 1 :]]

    def turns_in(self, messages: list[ModelMessage]) -> dict[int, list[ModelMessage]]:
        """Return the messages of each of the chat's turns that come before the run's own query, by its number."""
        turns: dict[int, list[ModelMessage]] = {}
        number = 0
        for message in messages:
            if times := prompt_times(message):
                if times[-1] not in self._numbers:
                    return turns
                number = max(number, self._numbers[times[-1]])
            turns.setdefault(number, []).append(message)
        return {}

    def drop(self, sizes: Mapping[int, int], excess: float, batch: float) -> bool:
        """Drop turns of these sizes until they come to `excess` tokens, and return whether any was dropped.

        They go in whole batches where the chat has that many, so that its next turns begin at the same place.
        """
        in_batches, before = math.ceil(excess / batch) * batch, self._dropped
        wanted = in_batches if in_batches < sum(sizes.values()) else excess
        for number, size in sizes.items():
            if wanted > 0:
                wanted, self._dropped = wanted - size, max(number, before)
        if self._dropped > before:
            self._on_drop(self._dropped)
        return self._dropped > before
