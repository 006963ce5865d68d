"""Has the oldest turns of a run's chat give way, when a request would not fit the input limit with them."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import cast

from pydantic_ai.messages import ModelMessage, ModelRequest, SystemPromptPart

from agent_utilities.models.turns import turn_begun_by

# What stays of the chat if dropping all of it might not be enough, as a share of a batch.
_KEPT_ON_THE_OFF_CHANCE = 0.1


class OldTurns:
    """Leaves the oldest turns out of what one agent's model is shown. What was left out once stays out."""

    def __init__(self, chat: Mapping[datetime, int], on_drop: Callable[[int], None]) -> None:
        """`chat` numbers the turns of the run's history from 1. `on_drop` is given the last number that was dropped."""
        self._chat, self._on_drop = chat, on_drop
        self._dropped = 0

    def kept(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """Return `messages` without the turns that have given way, and with any system prompt that those had."""
        if not self._dropped:
            return messages
        first = next((end for _, end, number in reversed(self._turns(messages)) if number <= self._dropped), 0)
        prompts = [part for it in messages[:first] for part in it.parts if isinstance(part, SystemPromptPart)]
        request = cast(ModelRequest, messages[first])
        return [replace(request, parts=[*prompts, *request.parts]), *messages[first + 1 :]]

    def drop(
        self, messages: list[ModelMessage], size_of: Callable[[list[ModelMessage]], int], excess: float, batch: float
    ) -> bool:
        """Drop turns that come to at least `excess` tokens, and return whether any was dropped.

        They go in whole batches where the chat has that many, so that its next turns begin at the same place.
        """
        sizes = [(number, size_of(messages[start:end])) for start, end, number in self._turns(messages)]
        total, before = sum(size for _, size in sizes), self._dropped
        wanted: float = math.ceil(excess / batch) * batch
        if wanted >= total:
            wanted = excess if excess <= total else total - batch * _KEPT_ON_THE_OFF_CHANCE
        for number, size in sizes:
            if wanted > 0:
                wanted, self._dropped = wanted - size, number
        if self._dropped > before:
            self._on_drop(self._dropped)
        return self._dropped > before

    def _turns(self, messages: list[ModelMessage]) -> list[tuple[int, int, int]]:
        """List where each of the chat's earlier turns starts and ends in `messages`, with its number."""
        starts = [(at, time) for at, message in enumerate(messages) if (time := turn_begun_by(message))]
        turns = []
        for (start, time), (end, _) in itertools.pairwise(starts):
            if time not in self._chat:
                break
            turns.append((start, end, self._chat[time]))
        return turns
