"""Provider-side tools. They run inside one request, adding fees and input that no count beforehand can see."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_ai.messages import ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.native_tools import AbstractNativeTool, WebSearchTool

from agent_utilities.budget.money import to_picos
from agent_utilities.budget.prices import Rates, Tariff, Terms
from agent_utilities.metering.leaves import is_test_model
from agent_utilities.metering.options import Options
from agent_utilities.metering.scope import Guards
from agent_utilities.models.errors import ConfigurationError

# The client runs these, or they only reveal tools that the input bound has counted.
_UNBILLED = ("memory", "computer", "tool_search")
_BODY_FIELDS = ("web_search_options", "search_parameters", "plugins", "tools", "mcp_servers")

_TOKENS_PER_SEARCH = 15_000
_MOST_TOKENS_FOR_ALLOWANCE = 100_000


@dataclass(frozen=True, slots=True)
class NativeTools:
    """What to hold for a request's provider-side tools."""

    searches: int = 0
    allowance: int = 0

    @classmethod
    def of(
        cls,
        model: Model,
        tools: Sequence[AbstractNativeTool],
        options: Options,
        tariff: Tariff,
        guards: Guards,
        *,
        has_cost_cap: bool,
    ) -> "NativeTools | None":
        if not (tools or options.settings):
            return None
        sent = [tool for tool in tools if tool.kind not in _UNBILLED and _is_sent(tool, model)]
        raw = [name for name in _BODY_FIELDS if name in options.body]
        raw += ["openai_native_tools"] if options.settings.get("openai_native_tools") else []
        if not (sent or raw) or is_test_model(model):
            return None
        if guards.native_tool_allowance_usd is not None:
            return cls(allowance=to_picos(guards.native_tool_allowance_usd))
        # Only Anthropic enforces `max_uses`.
        can_bound_search = model.system == "anthropic" and tariff.dearest(0, Terms()).web_search
        searches = 0
        for tool in sent:
            if isinstance(tool, WebSearchTool) and tool.max_uses and can_bound_search:
                searches += tool.max_uses
            else:
                raw.append(tool.kind)
        if raw and has_cost_cap:
            raise ConfigurationError(
                f"Nothing bounds what {', '.join(raw)} can cost inside one request to {model.model_name!r}, so "
                "max_cost_usd could not hold. Say how much to hold for it on each request, with "
                "LoopGuards(native_tool_allowance_usd=...), or use a tool that runs in this process."
            )
        return cls(searches=searches)

    def rereads(self, input_tokens: int) -> int:
        """After each search, the model reads the request and all results so far again."""
        return self.searches * input_tokens + _TOKENS_PER_SEARCH * self.searches * (self.searches + 1) // 2

    def allowance_tokens(self, rates: Rates) -> int:
        return min(self.allowance // max(rates.input_token, 1), _MOST_TOKENS_FOR_ALLOWANCE)

    def fees(self, rates: Rates) -> int:
        return self.allowance + self.searches * (rates.web_search or 0)

    def unreported_fees(self, reply: ModelResponse, rates: Rates) -> int:
        """The whole allowance, if a tool ran whose fee is not in the reported usage."""
        priced = {"web_fetch", *_UNBILLED}
        if rates.web_search and getattr(reply.usage, "web_searches", 0):
            priced.add("web_search")
        ran = {part.tool_name for part in reply.parts if isinstance(part, NativeToolCallPart)}
        return self.allowance if ran - priced else 0


def _is_sent(tool: AbstractNativeTool, model: Model) -> bool:
    return isinstance(tool, tuple(model.profile.get("supported_native_tools", [AbstractNativeTool])))
