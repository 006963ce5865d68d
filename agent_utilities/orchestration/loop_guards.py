"""The limits on any single call, and repeat detection."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from pydantic_ai.usage import RunUsage, UsageLimits

from agent_utilities.models.errors import Stalled
from agent_utilities.models.settings import NUMBER, Count, Settings, Timeout
from agent_utilities.models.usage import Usd

DEFAULT_PER_REQUEST_INPUT_TOKENS_LIMIT = 50_000


class LoopGuards(Settings):
    """Limits on any single call, for every agent in the run. Only `None` lifts one."""

    per_request_input_tokens_limit: Count | None = DEFAULT_PER_REQUEST_INPUT_TOKENS_LIMIT
    """The most input tokens that one model request may have."""
    count_tokens_before_request: bool = False
    """Whether to ask the provider's token counter before every request, not only before one that might be denied."""
    max_payload_bytes: Annotated[int, Field(ge=1), NUMBER] | None = 32_000
    """The most bytes of one tool or step result that a model is shown at once. None turns all cutting off."""
    tool_timeout_seconds: Timeout | None = None
    """The longest that one tool call may take."""
    max_repeats: Annotated[int, Field(ge=2), NUMBER] | None = 5
    """The number of equal calls at which an agent fails, if each had the same result and nothing new came between."""
    native_tool_allowance_usd: Usd | None = None
    """The money to hold on each request for provider-side tools, such as web search."""
    uncapped_output_tokens: Annotated[int, Field(ge=1), NUMBER] | None = None
    """The output to hold for each request to a model that no output cap bounds. None holds all that it can write."""
    prompt_caching: bool = True
    """Whether to have providers cache what is likely to be sent again. False leaves caching to your own settings."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            per_request_input_tokens_limit: int | None = ...,
            count_tokens_before_request: bool = ...,
            max_payload_bytes: int | None = ...,
            tool_timeout_seconds: float | None = ...,
            max_repeats: int | None = ...,
            native_tool_allowance_usd: Decimal | float | None = ...,
            uncapped_output_tokens: int | None = ...,
            prompt_caching: bool = ...,
        ) -> None: ...

    def usage_limits(self, given: UsageLimits | None) -> UsageLimits:
        """Return the limits for one agent run: those that the user gave it, if any, and the per-request input limit."""
        users = given.users if isinstance(given, _RunLimits) else given or UsageLimits(request_limit=None)
        values = {it.name: getattr(users, it.name) for it in fields(UsageLimits)}
        limits = (self.per_request_input_tokens_limit, users.per_request_input_tokens_limit)
        values["per_request_input_tokens_limit"] = min((it for it in limits if it is not None), default=None)
        return _RunLimits(**values, users=users)

    def repeat_detector(self) -> "RepeatDetector":
        return RepeatDetector(self.max_repeats)


@dataclass(kw_only=True, repr=False)
class _RunLimits(UsageLimits):
    """Usage limits that leave the run's input limit to the meter.

    The meter checks it before sending, and keeps a reply that is paid for. pydantic-ai would check it only afterwards,
    and drop the reply.
    """

    users: UsageLimits

    def check_per_request_input_tokens(self, request_input_tokens: int) -> None:
        self.users.check_per_request_input_tokens(request_input_tokens)

    def check_tokens(self, usage: RunUsage) -> None:
        self.users.check_tokens(usage)


@dataclass
class RepeatDetector:
    """Notices one agent run repeating its calls: A, A, A or A, B, A, B. Any new call or result is progress."""

    max_repeats: int | None
    _seen: set[int] = field(default_factory=set)
    _since_progress: dict[int, int] = field(default_factory=dict)

    def observe(self, calls: Iterable[tuple[str, Any, str]]) -> str | None:
        """Note one turn's calls, each a tool's name, arguments and result.

        Return a warning for the model if it is near `max_repeats`, and raise `Stalled` once it is there.
        """
        if self.max_repeats is None:
            return None
        tools = {_digest(*call): call[0] for call in calls}  # Twins in one turn count once.
        if not tools:
            return None
        if not self._seen.issuperset(tools):
            self._seen.update(tools)
            self._since_progress = dict.fromkeys(tools, 1)
            return None
        for call in tools:
            self._since_progress[call] = self._since_progress.get(call, 0) + 1
        call = max(tools, key=self._since_progress.__getitem__)
        times, tool = self._since_progress[call], tools[call]
        if times >= self.max_repeats:
            raise Stalled(
                f"The agent called {tool!r} {times} times with the same arguments and got the same result. "
                "If that is intended, raise max_repeats in LoopGuards."
            )
        if times >= max(self.max_repeats - 2, 2):
            return (
                f"Warning: you have repeated the same call to {tool} {times} times, with the same result. "
                "Try something else, or answer with what you have. If you go on repeating it, you will be stopped."
            )
        return None


def _digest(tool: str, args: Any, result: str) -> int:
    return hash((tool, repr(sorted(args.items()) if isinstance(args, dict) else args), result))
