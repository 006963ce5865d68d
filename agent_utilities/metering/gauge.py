"""Sizes a request's input from what the provider reported of the one before."""

from collections import Counter
from dataclasses import dataclass

from pydantic_ai.messages import ModelResponse

from agent_utilities.budget.tokens import BYTES_PER_TOKEN, likely_tokens
from agent_utilities.metering.contents import Contents, Replies
from agent_utilities.metering.files import file_tokens
from agent_utilities.models.text import byte_length, digest

# Tokens that providers add of their own: roles and separators, a chat template, instructions on tool use.
_PER_TEXT = 12
_PER_REQUEST = 128
_FOR_TOOLS = 256
_FOR_CLAUDES_TOOLS = 800

_ENOUGH_BYTES_TO_JUDGE_DENSITY = 4_000


Measure = tuple[int, str, int]
"""The number of a request's texts, their digest, and its tokens."""


@dataclass(slots=True)
class InputSize:
    bound: int
    """What it cannot pass. Holds rest on this."""
    estimate: int
    """With new text at four bytes a token. The per-request limit is judged by this."""


class Gauge:
    """One conversation with one model."""

    def __init__(self, model_name: str, context_window: int) -> None:
        self._model_name = model_name
        self._context_window = context_window
        self.replies: Replies = {}
        self.longest_reply: int | None = None
        self._sent = Contents()
        self._sent_tokens = 0
        self._reply = Contents()
        self._reply_tokens = 0
        self._known_density: float | None = None

    @property
    def reported(self) -> int:
        """The tokens of the last request and its reply."""
        return self._sent_tokens + self._reply_tokens

    def learn(self, sent: Contents, input_tokens: int, reply: ModelResponse) -> None:
        self._sent, self._sent_tokens = sent, input_tokens
        self._reply, self._reply_tokens = Contents(), reply.usage.output_tokens
        self.longest_reply = max(self.longest_reply or 0, self._reply_tokens)
        self._reply.add_messages([reply])
        self.replies[id(reply.parts)] = reply.parts, self._reply
        self._known_density = None

    def measure(self) -> Measure | None:
        """The last request, in a form that the gauge of a resumed run can check against its own."""
        texts = self._sent.texts
        return (len(texts), digest([self._model_name, texts]), self._sent_tokens) if self._sent_tokens else None

    def take_up(self, measure: Measure, contents: Contents) -> None:
        """Learn what an earlier run was told, if `contents` begins with the very same request."""
        count, known, tokens = measure
        if digest([self._model_name, contents.texts[:count]]) == known:
            self._sent, self._sent_tokens = Contents(contents.texts[:count], has_tools=contents.has_tools), tokens

    def size(self, contents: Contents) -> InputSize:
        new, gone = self._changes(contents)
        new_bytes = byte_length("".join(new))
        estimate = self._kept_tokens(gone) + new_bytes // BYTES_PER_TOKEN
        if not self._sent_tokens:
            return InputSize(self._bound_from_scratch(contents), estimate)

        bound = self._sent_tokens + new_bytes + _PER_TEXT * len(new) + self._files_bound(contents, self._sent)
        hidden = max(contents.hidden_reasoning_tokens - self._sent.hidden_reasoning_tokens, 0)
        reply = self._reply.texts
        if reply and new[: len(reply)] == reply:
            # The reply's length is known too, though it may not split into quite the same tokens as input.
            written = byte_length("".join(reply))
            bound += min(self._reply_tokens * 11 // 10 + _PER_TEXT * len(reply) - written, hidden)
        else:
            bound += hidden
        if contents.has_tools and not self._sent.has_tools:
            bound += self._tools_overhead()
        return InputSize(min(bound, self._bound_from_scratch(contents)) if gone else bound, estimate)

    def likely(self, contents: Contents) -> int:
        """A cautious guess, by which old results make way before the limit is reached."""
        new, gone = self._changes(contents)
        return self._kept_tokens(gone) + sum(map(self.likely_of, new))

    def likely_of(self, text: str) -> int:
        return max(likely_tokens(text), self.known_size_of(text))

    def known_size_of(self, text: str) -> int:
        """At the density that the provider has reported so far."""
        return int(byte_length(text) * self._density())

    def _density(self) -> float:
        if self._known_density is None:
            sent_bytes = byte_length("".join(self._sent.texts))
            can_judge = sent_bytes >= _ENOUGH_BYTES_TO_JUDGE_DENSITY and not self._sent.files
            self._known_density = min(self._sent_tokens / sent_bytes, 1) if can_judge else 1 / BYTES_PER_TOKEN
        return self._known_density

    def _changes(self, contents: Contents) -> tuple[list[str], list[str]]:
        """The texts that are new since the last report, and those that are gone."""
        before, now = self._sent.texts, contents.texts
        if now[: len(before)] == before:
            return now[len(before) :], []
        unmatched = Counter(before)
        new = []
        for text in now:
            if unmatched[text] > 0:
                unmatched[text] -= 1
            else:
                new.append(text)
        return new, list(unmatched.elements())

    def _kept_tokens(self, gone: list[str]) -> int:
        return max(self._sent_tokens - self.known_size_of("".join(gone)), 0) if gone else self._sent_tokens

    def _bound_from_scratch(self, contents: Contents) -> int:
        text = sum(map(byte_length, contents.texts)) + _PER_TEXT * len(contents.texts)
        overhead = _PER_REQUEST + (self._tools_overhead() if contents.has_tools else 0)
        return text + overhead + contents.hidden_reasoning_tokens + self._files_bound(contents, Contents())

    def _files_bound(self, contents: Contents, known: Contents) -> int:
        if not contents.files:
            return 0
        new = Counter(map(id, contents.files)) - Counter(map(id, known.files))
        files = {id(file): file for file in contents.files}
        bounds = (file_tokens(files[key], self._model_name, self._context_window) * n for key, n in new.items())
        return min(sum(bounds), self._context_window)

    def _tools_overhead(self) -> int:
        return _FOR_CLAUDES_TOOLS if "claude" in self._model_name else _FOR_TOOLS
