"""Asks a provider to cache what is likely to be sent again, and nothing else, since a write costs a premium.

Likely to be sent again are a tool loop's request, a chat that is going on, the part of a prompt that other steps
share, and instructions that this process has only just sent.
"""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, cast

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import CachePoint, ModelMessage, ModelRequest, ModelResponse, SystemPromptPart, UserPromptPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import CacheConfig

from agent_utilities.graph.sharing import Brief
from agent_utilities.graph.state import PAGING_TOOL
from agent_utilities.metering.conversation import Conversation, ModelLimits, tariff_for
from agent_utilities.metering.estimate import PER_TEXT, Contents
from agent_utilities.metering.failures import message_of
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.models.text import BYTES_PER_TOKEN, as_sent, byte_length, digest

_MOST_BREAKPOINTS = 4
_BREAKPOINTS_OF_THE_SETTING = 3  # On the tools, the instructions and the last message.
_LEAST_BYTES = 512 * BYTES_PER_TOKEN  # No provider caches less.
_LEAST_BYTES_TO_WAIT_FOR = 1_024 * BYTES_PER_TOKEN
_SHORTEST_RETENTION = timedelta(minutes=5)
_MOST_PREFIXES = 1_024

_last_sent: OrderedDict[int, datetime] = OrderedDict()
_rejecting: set[tuple[str, str | None]] = set()


@dataclass(slots=True)
class CachePlan:
    """What one request asks of the provider's cache."""

    server: tuple[str, str | None]
    settings: dict[str, Any] = field(default_factory=dict)
    messages: list[ModelMessage] | None = None
    """The messages to send in place of the request's own, if they have our breakpoints."""
    writes: bool = False
    """Whether we ask for a write."""
    shared: int | None = None
    """The key of a prefix that other steps are about to send, and that is worth their waiting for."""

    def is_rejected_by(self, error: BaseException) -> bool:
        """Whether `error` rejects what it asks. If so, this process asks nothing more of that server's cache."""
        is_a_rejection = isinstance(error, ModelHTTPError) and error.status_code in (400, 403, 422)
        if not (is_a_rejection and (self.settings or self.messages) and "cach" in message_of(error).lower()):
            return False
        _rejecting.add(self.server)
        return True


class PromptCache:
    """Plans the caching of one agent run's requests to one model."""

    def __init__(self, conversation: Conversation, model: Model, limits: ModelLimits) -> None:
        self._conversation, self._model = conversation, model
        self._quirks, self._estimator = limits.quirks, limits.estimator
        self._server = model.model_id, model.base_url
        self._is_first = True
        self._key = ""

    def plan(
        self,
        messages: list[ModelMessage],
        parameters: ModelRequestParameters,
        options: RequestSettings,
        contents: Contents,
    ) -> CachePlan:
        """Return what the next request is to ask for. The user's settings and breakpoints come first."""
        plan, quirks = CachePlan(self._server), self._quirks
        if self._server in _rejecting:
            return plan
        if quirks.cache_key_setting and not options.has_any([quirks.cache_key_setting, "prompt_cache_key"]):
            self._key = self._key or _routing_key(messages, parameters)
            plan.settings[quirks.cache_key_setting] = self._key
        users = options.settings.get("cache", parameters.cache)
        if users is False or isinstance(users, dict) or options.has_any(quirks.cache_settings):
            return plan
        if self._is_first:
            plan.shared = self._shared_prefix(contents)
        if quirks.takes_breakpoints:
            self._add_breakpoints(plan, messages, parameters, contents, is_set_by_user=bool(users))
        self._is_first = False
        return plan

    def _add_breakpoints(
        self,
        plan: CachePlan,
        messages: list[ModelMessage],
        parameters: ModelRequestParameters,
        contents: Contents,
        *,
        is_set_by_user: bool,
    ) -> None:
        room = _MOST_BREAKPOINTS - len(contents.cache_points)
        setting = None if is_set_by_user else self._setting(messages, parameters, contents)
        if setting and room >= _BREAKPOINTS_OF_THE_SETTING:
            plan.settings["cache"], plan.writes = setting, True
        if is_set_by_user or plan.writes:
            room -= _BREAKPOINTS_OF_THE_SETTING
        elif not contents.cache_points:
            plan.settings |= self._quirks.caching_only_breakpoints
        if room > 0 and (marked := self._with_shared_marked(messages, contents, room, has_loop=setting is True)):
            plan.messages, plan.writes = marked, True

    def _setting(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters, contents: Contents
    ) -> bool | CacheConfig | None:
        """Return pydantic-ai's `cache` setting: for the whole request, for its instructions and tools, or none."""
        tools = [it.name for it in parameters.function_tools]
        if tools and not (self._is_first and tools == [PAGING_TOOL]):
            # Instructions with the time in them, or a sliding window, would have every write go unread.
            if self._conversation.has_just_made_room or self._estimator.is_mostly_kept_in(contents):
                return True
        elif self._is_first and self._conversation.brief is None and self._is_a_live_chat(messages):
            return True
        return CacheConfig(messages=False) if self._was_just_sent(_fixed_texts(messages, parameters)) else None

    def _is_a_live_chat(self, messages: list[ModelMessage]) -> bool:
        """Whether the turn before would have been read from the cache now, so that this one is likely to be too."""
        reply = next((it for it in reversed(messages) if isinstance(it, ModelResponse)), None)
        instructions = [it.instructions for it in messages if isinstance(it, ModelRequest) and it.instructions]
        return reply is not None and self._is_recent(reply.timestamp) and len(set(instructions[-2:])) <= 1

    def _was_just_sent(self, texts: list[str]) -> bool:
        """Note that the process sends this prefix, and return whether it has done so within the cache's lifetime."""
        if sum(map(len, texts)) < _LEAST_BYTES:
            return False
        key = hash((self._server, *texts))
        before, _last_sent[key] = _last_sent.pop(key, None), datetime.now(UTC)
        if len(_last_sent) > _MOST_PREFIXES:
            with suppress(KeyError):  # Another thread was first.
                _last_sent.popitem(last=False)
        return before is not None and self._is_recent(before)

    def _is_recent(self, time: datetime) -> bool:
        retention = self._model.profile.get("default_cache_retention") or _SHORTEST_RETENTION
        return datetime.now(UTC) - time.astimezone(UTC) < retention

    def _with_shared_marked(
        self, messages: list[ModelMessage], contents: Contents, most: int, *, has_loop: bool
    ) -> list[ModelMessage] | None:
        """Return `messages` with breakpoints after what other steps share, or else after the chat's history."""
        brief = self._conversation.brief
        if brief is None or not (found := _last_prompt(messages, brief.content)):
            return None
        if brief.shared and _size_up_to(brief.shared[-1], brief, contents) >= _LEAST_BYTES:
            pieces = brief.marked(most)
            contents.overhead += PER_TEXT * len(pieces)
            return _with_prompt(messages, *found, pieces)
        history = messages[: found[0]]
        if has_loop or not self._is_a_live_chat(history) or not (asked := _last_prompt(history)):
            return None
        content = asked[1].content
        items = [content] if isinstance(content, str) else list(content)
        ends_in_text = items and isinstance(items[-1], str) and items[-1]
        return _with_prompt(messages, *asked, [*items, CachePoint()]) if ends_in_text else None

    def _shared_prefix(self, contents: Contents) -> int | None:
        brief, run = self._conversation.brief, self._conversation.caller.run
        if brief is None or not brief.has_siblings:
            return None
        end = next((it for it in brief.shared if _size_up_to(it, brief, contents) >= _LEAST_BYTES_TO_WAIT_FOR), None)
        if end is None:
            return None
        if not (
            self._quirks.takes_breakpoints or tariff_for(self._model, run, needs_a_price=False).prices_cache("read")
        ):
            return None
        pieces = (it if isinstance(it, str) else id(it) for it in brief.pieces[:end])
        return hash((self._server, *contents.texts[: contents.preamble], *pieces))


def _size_up_to(end: int, brief: Brief, contents: Contents) -> int:
    """Return the bytes of a request, without the pieces of its prompt from `end` on. A file counts as plenty."""
    rest = brief.pieces[end:]
    texts = [it for it in rest if isinstance(it, str)]
    files = len(contents.files) - (len(rest) - len(texts))
    return sum(map(byte_length, contents.texts)) - sum(map(byte_length, texts)) + files * _LEAST_BYTES_TO_WAIT_FOR


def _fixed_texts(messages: list[ModelMessage], parameters: ModelRequestParameters) -> list[str]:
    """List what an agent sends in every run: its tools, its system prompt and the instructions that do not vary."""
    tools = [*parameters.function_tools, *parameters.output_tools]
    return [
        *(as_sent([it.name, it.description, it.parameters_json_schema]) for it in tools),
        *(it.content for it in messages[0].parts if isinstance(it, SystemPromptPart)),
        *(it.content for it in parameters.instruction_parts or () if not it.dynamic),
    ]


def _routing_key(messages: list[ModelMessage], parameters: ModelRequestParameters) -> str:
    """Return a key that is the same for all requests whose first thousand tokens are, and for all turns of a chat."""
    prompt = Contents()
    prompt.add_messages([ModelRequest([it for it in messages[0].parts if isinstance(it, UserPromptPart)])])
    texts = [*_fixed_texts(messages, parameters), *prompt.texts]
    return digest("".join(it[:_LEAST_BYTES_TO_WAIT_FOR] for it in texts)[:_LEAST_BYTES_TO_WAIT_FOR])[:32]


def _last_prompt(messages: list[ModelMessage], content: object = None) -> tuple[int, UserPromptPart] | None:
    """Find the last user prompt, or the last that has this content, and the index of its message."""
    for index in reversed(range(len(messages))):
        for part in reversed(messages[index].parts):
            if type(part) is UserPromptPart and (content is None or part.content == content):
                return index, part
    return None


def _with_prompt(
    messages: list[ModelMessage], index: int, prompt: UserPromptPart, content: Sequence[Any]
) -> list[ModelMessage]:
    request = cast(ModelRequest, messages[index])
    parts = [replace(prompt, content=content) if it is prompt else it for it in request.parts]
    return [*messages[:index], replace(request, parts=parts), *messages[index + 1 :]]
