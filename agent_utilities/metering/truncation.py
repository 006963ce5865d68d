"""What a model is shown of its conversation: large results cut, room made near the input limit, and our notes added.

The agent's own history stays whole. Between one making of room and the next, what the model is shown only grows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.graph.state import MARKER_BYTES, PAGING_TOOL, Payloads
from agent_utilities.metering.estimate import TokenEstimator, contents_of, split_result
from agent_utilities.metering.old_turns import OldTurns
from agent_utilities.models.text import as_sent, byte_length, likely_tokens

# Shares of the input limit. Making room changes the prefix and so misses the provider's cache, so it is made in large
# batches. They are whole ones, so that a chat's next turn makes the same room.
_FULL, _BATCH = 0.95, 0.45
_KEPT_OF_A_BATCH = 0.1
_FOR_NEW_RESULTS, _KEPT_FOR_NEW_RESULTS = 0.85, 0.25
_NOTHING_BUT_MESSAGES = ModelRequestParameters(instruction_parts=[])

_LIKELY_FILE_TOKENS = 1_000
_MOST_BYTES_OF_KEPT_ARGUMENTS = 300

_Key = tuple[str, datetime]


class Truncator:
    """Fits one agent run's tool results, tool arguments and chat to their limits. What was cut once stays cut."""

    def __init__(self, payloads: Payloads, input_limit: int | None, old_turns: OldTurns | None) -> None:
        self.has_just_made_room = False
        """Whether its last `fit` replaced something that the model was shown before."""
        self._payloads = payloads
        self._limit, self._old_turns = input_limit, old_turns
        self._results: dict[_Key, ToolReturnPart] = {}
        self._replies: dict[_Key, ModelResponse] = {}
        self._notes: dict[_Key, UserPromptPart] = {}
        self._has_seen_history = False
        self._last_view: list[ModelMessage] = []

    def add_note(self, messages: list[ModelMessage], text: str) -> None:
        """Show the model `text` after the results that `messages` end with, from now on."""
        for part in _results(messages[-1:])[:1]:
            self._notes[_key(part)] = UserPromptPart(text)

    def fit(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters, estimator: TokenEstimator
    ) -> list[ModelMessage]:
        """Return `messages` as the model is to see them."""
        self.has_just_made_room = False
        messages = self._old_turns.kept(messages) if self._old_turns else messages
        most_bytes, new_bytes = self._payloads.max_bytes, 0
        for part in _results(messages[-1:] if self._has_seen_history else messages):
            text = split_result(part.content)[0]
            new_bytes += (size := byte_length(text))
            is_large = most_bytes is not None and size > most_bytes
            if is_large and part.tool_name != PAGING_TOOL and _key(part) not in self._results:
                self._show(part, self._payloads.cut(text))
        self._has_seen_history = True

        view = self._view(messages)
        # Measuring the whole request is the slow part, and most are nowhere near the limit.
        if self._limit is not None and not 0 < estimator.reported < self._limit // 2 - new_bytes:
            contents = contents_of(view, parameters, estimator.replies)
            likely = estimator.likely(contents)
            unseen_files = 0 if estimator.reported else _LIKELY_FILE_TOKENS * len(contents.files)
            if self._old_turns and self._drop_turns(self._old_turns, view, likely + unseen_files, estimator):
                view = self._view(messages := self._old_turns.kept(messages))
                likely = estimator.likely(contents_of(view, parameters, estimator.replies))
            if likely > self._limit * _FULL and most_bytes is not None:
                self._make_room(messages, likely, self._limit, estimator)
                view = self._view(messages)
        self._last_view = view
        return view

    def shorten(self, tokens: int, estimator: TokenEstimator) -> bool:
        """Have old turns give way if the last request, which proved to have `tokens`, would fit without them."""
        if self._old_turns is None or self._limit is None:
            return False
        sizes = self._sizes_of_turns(self._old_turns, self._last_view, estimator)
        is_enough = sum(sizes.values()) >= tokens - self._limit
        return is_enough and self._old_turns.drop(sizes, tokens - self._limit * _FULL, max(self._limit * _BATCH, 1))

    def _drop_turns(self, turns: OldTurns, view: list[ModelMessage], tokens: int, estimator: TokenEstimator) -> bool:
        """Have old turns give way if markers could not make the room. Unlike what those stand for, they are gone."""
        limit = self._limit or 0
        if tokens <= limit * _FULL:
            return False
        for_the_newest = min(self._replaceable_tokens(view[-1:], estimator), limit * _KEPT_FOR_NEW_RESULTS)
        excess = tokens - self._replaceable_tokens(view, estimator) + for_the_newest - limit * _FULL
        sizes, batch = self._sizes_of_turns(turns, view, estimator), max(limit * _BATCH, 1)
        if excess > (total := sum(sizes.values())):  # It can only fit if the guess is high, so the latest may stay.
            excess, batch = total - batch * _KEPT_OF_A_BATCH, 1
        has_dropped = excess > 0 and turns.drop(sizes, excess, batch)
        self.has_just_made_room |= has_dropped
        return has_dropped

    def _sizes_of_turns(self, turns: OldTurns, view: list[ModelMessage], estimator: TokenEstimator) -> dict[int, int]:
        """Return about how many tokens each old turn has, besides what markers would free."""
        sizes = {}
        for number, messages in turns.turns_in(view).items():
            contents = contents_of(messages, _NOTHING_BUT_MESSAGES)
            whole = sum(map(estimator.likely_of, contents.texts)) + _LIKELY_FILE_TOKENS * len(contents.files)
            sizes[number] = whole - self._replaceable_tokens(messages, estimator)
        return sizes

    def _replaceable_tokens(self, messages: Sequence[ModelMessage], estimator: TokenEstimator) -> int:
        """Return about how many tokens markers would free, in place of the results and the arguments in `messages`."""
        if self._payloads.max_bytes is None:
            return 0
        results = [split_result(part.content) for part in _results(messages)]
        arguments = (as_sent(call.args) for it in messages if isinstance(it, ModelResponse) for call in it.tool_calls)
        texts = [*(text for text, _ in results), *arguments]
        files = sum(len(files) for _, files in results)
        return sum(max(estimator.likely_of(it) - MARKER_BYTES, 0) for it in texts) + _LIKELY_FILE_TOKENS * files

    def _make_room(self, messages: list[ModelMessage], tokens: int, limit: int, estimator: TokenEstimator) -> None:
        """Replace the oldest results and arguments with markers. If that is not enough, cut the newest too."""
        full, batch = limit * _FULL, max(limit * _BATCH, 1)
        wanted = tokens - math.ceil((tokens - full) / batch) * batch
        for index, message in enumerate(messages[:-1]):
            if isinstance(message, ModelRequest):
                for part in _results([message]):
                    tokens -= self._replace_result(part, estimator) if tokens > wanted else 0
            elif tokens > (full if index == len(messages) - 2 else wanted):
                is_last = index == len(messages) - 2  # It has not been sent, so no size of it is known.
                tokens -= self._replace_arguments(message, estimator.likely_of if is_last else estimator.known_size_of)

        newest = _results(messages[-1:])
        shown = [split_result(self._as_shown(part).content)[0] for part in newest]
        size = sum(map(estimator.likely_of, shown))
        if size and tokens > full:
            share_kept = (size - tokens + limit * _FOR_NEW_RESULTS) / size
            room = int(sum(map(likely_tokens, shown)) * share_kept)
            texts = self._payloads.share([split_result(part.content)[0] for part in newest], room)
            for part, text in zip(newest, texts, strict=True):
                self._show(part, text)

    def _replace_result(self, part: ToolReturnPart, estimator: TokenEstimator) -> int:
        """Show a marker in place of a result, if that is shorter. Return the tokens that it frees."""
        text, files = split_result(self._as_shown(part).content)
        marker = self._payloads.cut(split_result(part.content)[0], 0) + "\n[Files left out.]" * bool(files)
        if not files and len(marker) >= len(text):
            return 0
        self._results[_key(part)], self.has_just_made_room = replace(part, content=marker), True
        return estimator.known_size_of(text) + _LIKELY_FILE_TOKENS * len(files) - likely_tokens(marker)

    def _replace_arguments(self, reply: ModelResponse, size_of: Callable[[str], int]) -> int:
        """Show markers in place of the long arguments of a reply's tool calls. Return the tokens that it frees."""
        if not reply.tool_calls or _key_of_reply(reply) in self._replies:
            return 0
        parts, freed = list[Any](reply.parts), 0
        for index, part in enumerate(parts):
            if (
                type(part) is ToolCallPart
                and len(text := as_sent(part.args)) > _MOST_BYTES_OF_KEPT_ARGUMENTS + MARKER_BYTES
            ):
                # Under a name of its own, so that a model which imitates it makes an invalid call, not a wrong one.
                args = _short_arguments(part) | {"arguments_left_out": self._payloads.cut(text, 0)}
                parts[index] = replace(part, args=args)
                freed += size_of(text) - likely_tokens(as_sent(args))
        if freed <= 0:
            return 0
        self._replies[_key_of_reply(reply)], self.has_just_made_room = replace(reply, parts=parts), True
        return freed

    def _show(self, part: ToolReturnPart, text: str) -> None:
        whole, files = split_result(part.content)
        if text != whole:
            self._results[_key(part)] = replace(part, content=[text, *files] if files else text)

    def _as_shown(self, part: ToolReturnPart) -> ToolReturnPart:
        return self._results.get(_key(part), part)

    def _view(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        return list(map(self._view_of, messages)) if self._results or self._replies or self._notes else messages

    def _view_of(self, message: ModelMessage) -> ModelMessage:
        if isinstance(message, ModelResponse):
            return self._replies.get(_key_of_reply(message), message) if self._replies else message
        parts = [self._as_shown(it) if type(it) is ToolReturnPart else it for it in message.parts]
        notes = (self._notes.get(_key(it)) for it in _results([message])) if self._notes else ()
        return replace(message, parts=[*parts, *filter(None, notes)])


def _results(messages: Sequence[ModelMessage]) -> list[ToolReturnPart]:
    # Subclasses carry data that pydantic-ai reads back.
    return [part for message in messages for part in message.parts if type(part) is ToolReturnPart]


def _key(part: ToolReturnPart) -> _Key:
    return part.tool_call_id, part.timestamp  # Some models use one id again and again.


def _key_of_reply(reply: ModelResponse) -> _Key:
    return " ".join(it.tool_call_id for it in reply.tool_calls), reply.timestamp


def _short_arguments(call: ToolCallPart) -> dict[str, Any]:
    """Return those of a call's arguments that are short enough to keep, such as a path or an id."""
    kept, room = {}, _MOST_BYTES_OF_KEPT_ARGUMENTS
    for name, value in call.args_as_dict().items():
        if (size := len(name) + len(as_sent(value))) <= room:
            kept[name], room = value, room - size
    return kept
