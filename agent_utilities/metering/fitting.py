"""Cuts tool results on their way to the model. The agent's own history keeps them whole."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from pydantic_ai.messages import ModelMessage, ModelRequest, ToolReturnPart
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.budget.tokens import likely_tokens
from agent_utilities.graph.state import PAGING_TOOL, Payloads
from agent_utilities.metering.contents import contents_of, split_result
from agent_utilities.metering.gauge import Gauge
from agent_utilities.models.text import byte_length

# Making room changes the prompt's prefix and so misses the provider's cache. Make plenty at a time.
_FULL = 0.95
_ROOMY = 0.75

_LIKELY_FILE_TOKENS = 1_000


class Fitter:
    """One agent run's view of its tool results. What was cut once stays cut."""

    def __init__(self, payloads: Payloads, input_limit: int | None) -> None:
        self._payloads = payloads
        self._limit = input_limit
        self._shown: dict[tuple[str, datetime], ToolReturnPart] = {}
        self._has_seen_history = False

    def fit(self, messages: list[ModelMessage], parameters: ModelRequestParameters, gauge: Gauge) -> list[ModelMessage]:
        if self._payloads.max_bytes is None:
            return messages
        new_bytes = 0
        for part in _results(messages[-1:] if self._has_seen_history else messages):
            text = split_result(part.content)[0]
            new_bytes += (size := byte_length(text))
            if size > self._payloads.max_bytes and part.tool_name != PAGING_TOOL and _key(part) not in self._shown:
                self._show(part, self._payloads.cut(text))
        self._has_seen_history = True

        view = self._view(messages)
        # Measuring the whole request is the slow part, and most are nowhere near the limit.
        if self._limit is not None and not 0 < gauge.reported < self._limit // 2 - new_bytes:
            likely = gauge.likely(contents_of(view, parameters, gauge.replies))
            if likely > self._limit * _FULL:
                self._make_room(messages, likely, self._limit, gauge)
                view = self._view(messages)
        return view

    def _make_room(self, messages: list[ModelMessage], tokens: int, limit: int, gauge: Gauge) -> None:
        """The oldest results give way to markers. If that is not enough, the newest share what is left."""
        for part in _results(messages[:-1]):
            if tokens <= limit * _ROOMY:
                return
            text, files = split_result(self._as_shown(part).content)
            marker = self._payloads.cut(split_result(part.content)[0], 0) + "\n[Files left out.]" * bool(files)
            if files or len(marker) < len(text):
                self._shown[_key(part)] = replace(part, content=marker)
                tokens -= gauge.known_size_of(text) + _LIKELY_FILE_TOKENS * len(files) - likely_tokens(marker)

        newest = _results(messages[-1:])
        shown = [split_result(self._as_shown(part).content)[0] for part in newest]
        size = sum(map(gauge.likely_of, shown))
        if size and tokens > limit * _FULL:
            share_kept = (size - tokens + limit * (_FULL + _ROOMY) / 2) / size
            room = int(sum(map(likely_tokens, shown)) * share_kept)
            texts = self._payloads.share([split_result(part.content)[0] for part in newest], room)
            for part, text in zip(newest, texts, strict=True):
                self._show(part, text)

    def _show(self, part: ToolReturnPart, text: str) -> None:
        whole, files = split_result(part.content)
        if text != whole:
            self._shown[_key(part)] = replace(part, content=[text, *files] if files else text)

    def _as_shown(self, part: ToolReturnPart) -> ToolReturnPart:
        return self._shown.get(_key(part), part)

    def _view(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        if not self._shown:
            return messages
        return [
            replace(message, parts=[self._as_shown(p) if type(p) is ToolReturnPart else p for p in message.parts])
            if isinstance(message, ModelRequest)
            else message
            for message in messages
        ]


def _results(messages: Sequence[ModelMessage]) -> list[ToolReturnPart]:
    # Subclasses carry data that pydantic-ai reads back.
    return [part for message in messages for part in message.parts if type(part) is ToolReturnPart]


def _key(part: ToolReturnPart) -> tuple[str, datetime]:
    return part.tool_call_id, part.timestamp  # Some models use one id again and again.
