"""Asks a provider to cache what is likely to be sent again, and nothing else, since a write costs a premium.

Likely to be sent again are a tool loop's request, a chat that is going on, the part of a prompt that other steps
share, and instructions that this process has only just sent.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, cast

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import CachePoint, ModelMessage, ModelRequest, ModelResponse, SystemPromptPart, UserPromptPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import CacheConfig

from agent_utilities.graph.state import PAGING_TOOL
from agent_utilities.metering.conversation import Conversation, ModelLimits, tariff_for
from agent_utilities.metering.estimate import PER_TEXT, Contents
from agent_utilities.metering.failures import message_of
from agent_utilities.metering.memory import Memory
from agent_utilities.metering.providers.quirks import Settings
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.models.text import BYTES_PER_TOKEN, FILES, as_sent, byte_length, digest

_MOST_BREAKPOINTS = 4
_BREAKPOINTS_OF_THE_SETTING = 3  # On the tools, the instructions and the last message.
_LEAST_BYTES = 512 * BYTES_PER_TOKEN  # No provider caches less.
_LEAST_BYTES_TO_WAIT_FOR = 1_024 * BYTES_PER_TOKEN
_SHORTEST_RETENTION = timedelta(minutes=5)
_MOST_PREFIXES = 1_024
_RUNS_TO_JUDGE_TOOLS_BY = 3
_OURS = CachePoint()

_Server = tuple[str, str | None]

_answered: OrderedDict[int, datetime] = OrderedDict()
_rejecting: set[_Server] = set()
# For each agent, whether its latest runs began by calling a tool.
_called_tools: Memory[deque[bool]] = Memory(lambda: deque(maxlen=_RUNS_TO_JUDGE_TOOLS_BY))


class _Prompt(NamedTuple):
    """A user prompt, and the index of its message."""

    at: int
    part: UserPromptPart


@dataclass(slots=True)
class CachePlan:
    """What one request asks of the provider's cache."""

    server: _Server
    free_settings: dict[str, Any] = field(default_factory=dict)
    write_settings: dict[str, Any] = field(default_factory=dict)
    without_writes: Settings = field(default_factory=dict)
    """The settings to send if there are no `write_settings`."""
    prompt: _Prompt | None = None
    pieces: list[Any] = field(default_factory=list)
    """The content to send in place of `prompt`'s, with our breakpoints."""
    shared: int | None = None
    """The key of a prefix that other steps are about to send, and that is worth their waiting for."""
    is_read_by_itself: bool = False
    """Whether its own conversation is expected to read what it writes."""
    fixed: int | None = None
    """The key of its tools and instructions, if they are long enough to be cached."""
    first_calls: deque[bool] | None = None
    """Where to note whether its reply calls a tool, if it is an agent's first."""
    was_rejected: bool = False

    @property
    def settings(self) -> Settings:
        """The settings to add."""
        return {} if self.was_rejected else {**self.free_settings, **(self.write_settings or self.without_writes)}

    @property
    def writes(self) -> bool:
        """Whether it asks for a write."""
        return bool(self.write_settings) or any(it is _OURS for it in self.pieces)

    def marked(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """Return `messages` with our breakpoints."""
        if self.prompt is None:
            return messages
        at, prompt = self.prompt
        request = cast(ModelRequest, messages[at])
        parts = [replace(prompt, content=self.pieces) if it is prompt else it for it in request.parts]
        return [*messages[:at], replace(request, parts=parts), *messages[at + 1 :]]

    def drop_writes(self) -> None:
        """Take our breakpoints out. The prompt stays in its pieces, as it may have been sent before."""
        self.write_settings, self.pieces = {}, [it for it in self.pieces if it is not _OURS]

    def is_rejected_by(self, error: BaseException) -> bool:
        """Whether `error` seems to reject what it asks. If so, it asks nothing from now on."""
        is_a_rejection = isinstance(error, ModelHTTPError) and error.status_code in (400, 403, 422)
        if not (is_a_rejection and (self.settings or self.writes) and "cach" in message_of(error).lower()):
            return False
        self.was_rejected = True
        return True

    def note_reply(self, reply: ModelResponse) -> None:
        """Remember, for the process's later requests, what the reply shows."""
        if self.was_rejected:  # Only now: the error may have been another.
            _rejecting.add(self.server)
        if self.first_calls is not None:
            self.first_calls.append(bool(reply.tool_calls))
        if self.fixed is not None:
            _answered.pop(self.fixed, None)
            _answered[self.fixed] = datetime.now(UTC)
            if len(_answered) > _MOST_PREFIXES:
                _answered.popitem(last=False)


class PromptCache:
    """Plans the caching of one agent run's requests to one model."""

    def __init__(self, conversation: Conversation, model: Model, limits: ModelLimits) -> None:
        self._conversation, self._model, self._brief = conversation, model, conversation.brief
        self._quirks, self._estimator = limits.quirks, limits.estimator
        self._server = model.model_id, model.base_url
        self._is_first = True
        self._key = ""
        self._is_shared = False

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
            plan.free_settings[quirks.cache_key_setting] = self._key
        users = options.settings.get("cache", parameters.cache)
        if users is False or isinstance(users, dict) or options.has_any(quirks.cache_settings):
            return plan
        if self._is_first:
            self._find_shared(plan, messages, contents)
        if quirks.takes_breakpoints:
            room = _MOST_BREAKPOINTS - len(contents.cache_points)
            room -= _BREAKPOINTS_OF_THE_SETTING if users else self._add_settings(plan, messages, parameters, contents)
            self._add_breakpoints(plan, messages, room)
            contents.overhead += PER_TEXT * len(plan.pieces)
        self._is_first = False
        return plan

    def _add_settings(
        self, plan: CachePlan, messages: list[ModelMessage], parameters: ModelRequestParameters, contents: Contents
    ) -> int:
        """Cache the whole request, its instructions and tools, or neither. Return how many breakpoints that takes."""
        room = _MOST_BREAKPOINTS - len(contents.cache_points)
        has_tools = any(it.name != PAGING_TOOL or not self._is_first for it in parameters.function_tools)
        plan.is_read_by_itself = self._will_go_on(messages, contents, has_tools=has_tools)
        if self._is_first and has_tools:
            plan.first_calls = _called_tools.of(self._conversation.agent)
        if self._is_first or not plan.is_read_by_itself:
            fixed = _fixed_texts(messages, parameters)
            plan.fixed = hash((self._server, *fixed)) if sum(map(len, fixed)) >= _LEAST_BYTES else None
        if not contents.cache_points:
            plan.without_writes = self._quirks.caching_only_breakpoints

        if room < _BREAKPOINTS_OF_THE_SETTING:
            plan.write_settings = {**self._quirks.caching_only_messages} if room > 0 and plan.is_read_by_itself else {}
            return int(plan.is_read_by_itself)
        if plan.is_read_by_itself:
            plan.write_settings = {"cache": True}
        elif plan.fixed and (last := _answered.get(plan.fixed)) and self._is_recent(last):
            plan.write_settings = {"cache": CacheConfig(messages=False)}
        return _BREAKPOINTS_OF_THE_SETTING if plan.write_settings else 0

    def _will_go_on(self, messages: list[ModelMessage], contents: Contents, *, has_tools: bool) -> bool:
        """Whether another request is likely to begin with the whole of this one."""
        if not self._is_first:
            # Instructions with the time in them, or a sliding window, would have every write go unread.
            return has_tools and (self._conversation.has_just_made_room or self._estimator.is_mostly_kept_in(contents))
        if self._brief is None and self._is_a_live_chat(messages):
            return True
        calls = tuple(_called_tools.of(self._conversation.agent)) if has_tools else ()
        uses_tools = has_tools and (len(calls) < _RUNS_TO_JUDGE_TOOLS_BY or any(calls))
        return uses_tools and (self._brief is not None or _keeps_its_instructions(messages))

    def _is_a_live_chat(self, messages: list[ModelMessage]) -> bool:
        """Whether the turn before would have been read from the cache now, so that this one is likely to be too."""
        reply = next((it for it in reversed(messages) if isinstance(it, ModelResponse)), None)
        return reply is not None and self._is_recent(reply.timestamp) and _keeps_its_instructions(messages)

    def _is_recent(self, time: datetime) -> bool:
        retention = self._model.profile.get("default_cache_retention") or _SHORTEST_RETENTION
        return datetime.now(UTC) - time.astimezone(UTC) < retention

    def _find_shared(self, plan: CachePlan, messages: list[ModelMessage], contents: Contents) -> None:
        """Decide whether the prompt shares enough with others to be cached, and to be waited for."""
        brief, run = self._brief, self._conversation.caller.run
        if not (brief and brief.shared and (prompt := _last_prompt(messages, brief.content))):
            return
        system = ModelRequest([it for it in messages[prompt.at].parts if isinstance(it, SystemPromptPart)])
        before = Contents(contents.texts[: contents.preamble])
        before.add_messages([*messages[: prompt.at], system])
        sizes = {end: _size_of([*before.texts, *before.files, *brief.pieces[:end]]) for end in brief.shared}
        self._is_shared = sizes[brief.shared[-1]] >= _LEAST_BYTES
        end = next((end for end, size in sizes.items() if size >= _LEAST_BYTES_TO_WAIT_FOR), None)
        if end is None or not brief.has_siblings:
            return
        pieces = [it if isinstance(it, str) else id(it) for it in brief.pieces[:end]]
        key = hash((self._server, id(self._conversation.agent), *pieces))
        whole = hash((key, *before.texts))
        if run.shared_prefixes.setdefault(key, whole) != whole:  # Its instructions differ from step to step.
            self._is_shared = False
        elif self._quirks.takes_breakpoints or tariff_for(self._model, run, needs_a_price=False).prices_cache("read"):
            plan.shared = whole

    def _add_breakpoints(self, plan: CachePlan, messages: list[ModelMessage], room: int) -> None:
        """Mark the end of what other prompts share, or else of the chat's history, which the next turn has too."""
        if room <= 0 or self._brief is None or not (own := _last_prompt(messages, self._brief.content)):
            return
        if self._is_shared:
            plan.prompt, plan.pieces = own, self._brief.with_breakpoints(_OURS, room)
            return
        history = messages[: own.at]
        if not plan.is_read_by_itself and self._is_a_live_chat(history) and (asked := _last_prompt(history)):
            items = [asked.part.content] if isinstance(asked.part.content, str) else list(asked.part.content)
            if items and isinstance(items[-1], str) and items[-1]:
                plan.prompt, plan.pieces = asked, [*items, _OURS]


def _size_of(items: Iterable[object]) -> int:
    """Return the bytes of some texts. A file counts as plenty."""
    sizes = (
        byte_length(it) if isinstance(it, str) else isinstance(it, FILES) * _LEAST_BYTES_TO_WAIT_FOR for it in items
    )
    return sum(sizes)


def _keeps_its_instructions(messages: list[ModelMessage]) -> bool:
    """Whether the last request has the instructions of the one before."""
    instructions = [it.instructions for it in messages if isinstance(it, ModelRequest) and it.instructions]
    return len(set(instructions[-2:])) <= 1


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


def _last_prompt(messages: list[ModelMessage], content: object = None) -> _Prompt | None:
    """Find the last user prompt, or the last that has this content."""
    for at in reversed(range(len(messages))):
        for part in reversed(messages[at].parts):
            if type(part) is UserPromptPart and (content is None or part.content == content):
                return _Prompt(at, part)
    return None
