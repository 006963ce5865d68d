"""Bounds a request's input tokens, from its contents and from what the provider reported of the one before."""

import io
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import ToolDefinition
from pydantic_ai.messages import (
    BaseToolCallPart,
    BaseToolReturnPart,
    BinaryContent,
    CachePoint,
    CapabilityPart,
    ImageUrl,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    StructuredContent,
    SystemPromptPart,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.metering.providers.quirks import Quirks
from agent_utilities.metering.request_digests import RequestDigests
from agent_utilities.models.events import Measure
from agent_utilities.models.text import BYTES_PER_TOKEN, FILES, as_sent, as_text, byte_length, likely_tokens

# Stands for the JSON that a provider puts around each tool's name and schema.
TOOL_FRAME = " " * 100

_TEXT_TOKENS_PER_PDF_PAGE = 5_000  # A page goes in both as text and as a picture.
_AUDIO_BYTES_PER_TOKEN = 20  # 32 tokens a second, at 6 kbit/s.
_VIDEO_BYTES_PER_TOKEN = 2  # 300 tokens a second, of a still picture.

PER_TEXT = 12
"""The most tokens for a text's role and its separators."""
BUILT_IN_TOOL_TOKENS = 2_000
"""The most tokens for the definition of a tool that the provider has built in, which no request spells out."""

STORED_INPUT = object()
"""Stands for input that the provider has stored. Its size is not known, like that of a file behind a URL."""

_ENOUGH_BYTES_TO_JUDGE_DENSITY = 4_000


@dataclass(slots=True)
class Contents:
    """The texts and files of a request: all that counts towards its input tokens."""

    texts: list[str] = field(default_factory=list)
    files: list[Any] = field(default_factory=list)
    cache_points: list[CachePoint] = field(default_factory=list)
    hidden_reasoning_tokens: int = 0
    """The tokens of reasoning that goes back by reference or encrypted, and is billed as input at its full length."""
    overhead: int = 0
    """The tokens that the provider adds for the request's settings and built-in tools."""
    has_tools: bool = False
    """Whether it has tools or an output schema, on which the provider adds instructions."""
    preamble: int = 0
    """How many of `texts` are instructions and schemas, ahead of the messages."""

    def add_messages(self, messages: Iterable[ModelMessage], replies: "Replies | None" = None) -> None:
        """Add the texts and files of `messages`. Those in `replies` are not taken apart again."""
        texts = self.texts
        for message in messages:
            if replies and (known := replies.get(id(message.parts))):
                _, reply = known
                texts += reply.texts
                self.files += reply.files
                self.hidden_reasoning_tokens += reply.hidden_reasoning_tokens
                continue
            reasons = False
            for part in message.parts:
                if type(part) is ToolReturnPart and type(part.content) is str:  # The common case, made quick.
                    texts += (part.tool_call_id, part.content)
                elif isinstance(part, BaseToolCallPart):
                    texts += (part.tool_name, part.tool_call_id, as_sent(part.args))
                    reasons = reasons or bool(part.provider_details)
                elif isinstance(part, BaseToolReturnPart):
                    text, files = split_result(part.content)
                    texts += (part.tool_call_id, text)
                    self.files += files
                elif isinstance(part, TextPart | SystemPromptPart | ThinkingPart):
                    texts.append(part.content)
                    reasons = reasons or isinstance(part, ThinkingPart) or bool(getattr(part, "provider_details", None))
                elif isinstance(part, UserPromptPart):
                    self._add_user_content(part.content)
                elif isinstance(part, CapabilityPart):
                    self._add_user_content(part.model_content())
                elif isinstance(file := getattr(part, "content", None), FILES):
                    self.files.append(file)
                else:
                    texts.append(as_sent(part))  # All its fields are at least what is sent of it.
            if reasons and isinstance(message, ModelResponse):
                self.hidden_reasoning_tokens += message.usage.output_reasoning_tokens or message.usage.output_tokens

    def _add_user_content(self, content: Any) -> None:
        for item in content if isinstance(content, list | tuple) else [content]:
            if isinstance(item, FILES):
                self.files.append(item)
            elif isinstance(item, CachePoint):
                self.cache_points.append(item)
            elif isinstance(item, StructuredContent):
                self.texts.append(item.render())
            else:
                self.texts.append(item.content if isinstance(item, TextContent) else as_sent(item))


Replies = dict[int, tuple[object, Contents]]
"""A cache of replies' contents, by the id of their parts. The parts are kept so that the id stays theirs."""


def contents_of(
    messages: Sequence[ModelMessage], parameters: ModelRequestParameters, replies: Replies | None = None
) -> Contents:
    """Collect the texts and files of a request: tools, instructions and output schema first, then the messages.

    Old requests are read again every time: a tool that returns one growing list changes them.
    """
    tools = [*parameters.function_tools, *parameters.output_tools]
    texts = [_tool_text(tool) for tool in tools]
    if parameters.instruction_parts is not None:
        texts += (part.content for part in parameters.instruction_parts)
    elif last := next((it for it in reversed(messages) if isinstance(it, ModelRequest) and it.instructions), None):
        texts.append(last.instructions or "")
    # While the mode is open, the schema is in both places, and only one is sent.
    if parameters.output_object and not (parameters.output_mode == "auto" and parameters.output_tools):
        texts += (as_sent(parameters.output_object), parameters.prompted_output_template or TOOL_FRAME)
    built_in = parameters.native_tools
    has_tools = bool(tools or built_in or parameters.output_mode == "native")
    contents = Contents(texts, overhead=BUILT_IN_TOOL_TOKENS * len(built_in), has_tools=has_tools, preamble=len(texts))
    contents.add_messages(messages, replies)
    return contents


def split_result(content: Any) -> tuple[str, Sequence[Any]]:
    """Split a tool result into its text and its files."""
    if isinstance(content, str):
        return content, ()
    items = content if isinstance(content, list | tuple) else [content]
    if any(issubclass(kind, FILES) for kind in set(map(type, items))):
        return as_sent([it for it in items if not isinstance(it, FILES)]), [it for it in items if isinstance(it, FILES)]
    return as_sent(content), ()


def _tool_text(tool: ToolDefinition) -> str:
    returns = as_sent(tool.return_schema) if tool.include_return_schema else ""
    return f"{TOOL_FRAME}{tool.name}{tool.description or ''}{as_sent(tool.parameters_json_schema)}{returns}"


def file_tokens(file: Any, image: int, context_window: int) -> int:
    """Return the most input tokens that a file can cost, where one picture costs `image`.

    What cannot be measured here, such as a document behind a URL, could fill the context window.
    """
    if isinstance(file, ImageUrl):
        return image
    if not isinstance(file, BinaryContent):
        return context_window
    size = len(file.data)
    if file.is_image:
        return image
    if file.media_type.startswith("text/") or file.media_type.endswith(("json", "xml", "yaml")):
        return size + 100
    if file.is_audio:
        return min(size // _AUDIO_BYTES_PER_TOKEN + 100, context_window)
    if file.is_video:
        return min(size // _VIDEO_BYTES_PER_TOKEN + image, context_window)
    if file.media_type == "application/pdf" and (pages := _pages(file.data)):
        return min(pages * (_TEXT_TOKENS_PER_PDF_PAGE + image), context_window)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(file.data)) as office_document:
        unpacked = sum(image if "/media/" in it.filename else it.file_size for it in office_document.infolist())
        return min(unpacked, context_window)
    return context_window


def _pages(pdf: bytes) -> int | None:
    from pypdf import PdfReader  # Slow to import, and few runs need it.

    try:
        return len(PdfReader(io.BytesIO(pdf)).pages)
    except Exception:
        return None  # The provider may still be able to read it.


@dataclass(slots=True)
class InputSize:
    """A request's input tokens, as an upper bound and as an estimate."""

    bound: int
    """The most that the input can be. Holds rest on this."""
    estimate: int
    """The likely size, with new text at four bytes a token. The per-request limit is judged by this."""


TokenBound = Callable[[list[str]], int]
"""A function that returns the most tokens that some texts can be."""


def _bytes_in(texts: list[str]) -> int:
    return byte_length("".join(texts))


class TokenEstimator:
    """Sizes the requests of one conversation with one model, learning from the usage that the provider reports."""

    def __init__(self, model_name: str, context_window: int, quirks: Quirks) -> None:
        self._digests, self._quirks = RequestDigests(model_name), quirks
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
        """The tokens that the provider reported for the last request and its reply."""
        return self._sent_tokens + self._reply_tokens

    def learn(self, sent: Contents, input_tokens: int, reply: ModelResponse) -> None:
        """Remember a request's reported size and its reply, as the base from which to size the next."""
        self._sent, self._sent_tokens = sent, input_tokens
        self._reply, self._reply_tokens = Contents(), reply.usage.output_tokens
        self.longest_reply = max(self.longest_reply or 0, self._reply_tokens)
        self._reply.add_messages([reply])
        if self._reply.texts:
            self.replies[id(reply.parts)] = reply.parts, self._reply
        self._known_density = None

    def measure(self) -> Measure | None:
        """Return the last request's size, in a form that a resumed run's estimator can check against its own."""
        texts = self._sent.texts
        return (len(texts), self._digests.of(texts), self._sent_tokens) if self._sent_tokens else None

    def restore(self, measure: Measure, contents: Contents) -> None:
        """Learn what an earlier run was told, if `contents` begins with the very same request."""
        count, known, tokens = measure
        if self._digests.of(contents.texts[:count]) == known:
            self._sent = Contents(contents.texts[:count], overhead=contents.overhead, has_tools=contents.has_tools)
            self._sent_tokens = tokens

    def files_before(self, texts: list[str]) -> list[Any] | None:
        """Return the files of the last request if `texts` go on from it, and otherwise None."""
        return self._sent.files if self._sent_tokens and texts[: len(self._sent.texts)] == self._sent.texts else None

    def is_mostly_kept_in(self, contents: Contents) -> bool:
        """Whether `contents` begin with at least half of the last request's messages, or none has been reported."""
        before, now, preamble = self._sent.texts, contents.texts, self._sent.preamble
        if now[: len(before)] == before:
            return True
        same = next((at for at, (old, new) in enumerate(zip(before, now, strict=False)) if old != new), len(now))
        return 2 * _bytes_in(before[preamble:same]) >= _bytes_in(before[preamble:])

    def bears_out(self, most_tokens: TokenBound) -> bool:
        """Whether the last request was reported at no more than `most_tokens` would have held for it."""
        return self._sent_tokens <= self._bound_from_scratch(self._sent, most_tokens)

    def size(self, contents: Contents, tokenizer: TokenBound | None = None) -> InputSize:
        """Return a request's input size: what was reported for the last one, adjusted for what has changed."""
        (new, gone), most_tokens = self._changes(contents), tokenizer or _bytes_in
        new_bytes = _bytes_in(new)
        new_tokens = tokenizer(new) if tokenizer else new_bytes
        estimate = self._kept_tokens(gone) + min(new_bytes // BYTES_PER_TOKEN, new_tokens)
        if not self._sent_tokens:
            return InputSize(new_tokens + self._bound_besides_text(contents), estimate)

        bound = self._sent_tokens + new_tokens + PER_TEXT * len(new) + self._files_bound(contents, self._sent)
        hidden = max(contents.hidden_reasoning_tokens - self._sent.hidden_reasoning_tokens, 0)
        reply = self._reply.texts
        if reply and new[: len(reply)] == reply:
            # The reply's length is known too, though it may not split into quite the same tokens as input.
            written = most_tokens(reply)
            bound += min(self._reply_tokens * 11 // 10 + PER_TEXT * len(reply) - written, hidden)
        else:
            bound += hidden
        bound += max(self._overhead(contents) - self._overhead(self._sent), 0)
        return InputSize(min(bound, self._bound_from_scratch(contents, most_tokens)) if gone else bound, estimate)

    def likely(self, contents: Contents) -> int:
        """Return a cautious guess at a request's tokens, by which old results make way before the limit is reached."""
        new, gone = self._changes(contents)
        return self._kept_tokens(gone) + sum(map(self.likely_of, new))

    def likely_of(self, text: str) -> int:
        """Return a cautious guess at the tokens of one text."""
        return max(likely_tokens(text), self.known_size_of(text))

    def known_size_of(self, text: str) -> int:
        """Return the tokens of `text` at the density (tokens per byte) that the provider has reported so far."""
        return int(byte_length(text) * self._density())

    def _density(self) -> float:
        if self._known_density is None:
            sent_bytes = byte_length("".join(self._sent.texts))
            can_judge = sent_bytes >= _ENOUGH_BYTES_TO_JUDGE_DENSITY and not self._sent.files
            self._known_density = min(self._sent_tokens / sent_bytes, 1) if can_judge else 1 / BYTES_PER_TOKEN
        return self._known_density

    def _changes(self, contents: Contents) -> tuple[list[str], list[str]]:
        """Return the texts that are new since the last report, and those that are gone."""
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

    def _bound_from_scratch(self, contents: Contents, most_tokens: TokenBound) -> int:
        return most_tokens(contents.texts) + self._bound_besides_text(contents)

    def _bound_besides_text(self, contents: Contents) -> int:
        hidden = self._overhead(contents) + contents.hidden_reasoning_tokens
        return PER_TEXT * len(contents.texts) + hidden + self._files_bound(contents, Contents())

    def _overhead(self, contents: Contents) -> int:
        return self._quirks.overhead + contents.overhead + (self._quirks.tools_overhead if contents.has_tools else 0)

    def _files_bound(self, contents: Contents, known: Contents) -> int:
        if not contents.files:
            return 0
        new = Counter(map(id, contents.files)) - Counter(map(id, known.files))
        files = {id(file): file for file in contents.files}
        bounds = (
            file_tokens(files[key], self._quirks.image_tokens, self._context_window) * n for key, n in new.items()
        )
        return min(sum(bounds), self._context_window)


def texts_of(messages: list[ModelMessage], parameters: ModelRequestParameters) -> list[str]:
    """List all that a request says, with a description of each file."""
    contents = contents_of(messages, parameters)
    return [*contents.texts, *map(as_text, contents.files)]
