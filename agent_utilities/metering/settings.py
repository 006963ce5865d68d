"""Reads what bears on the bill from a request's settings and provider-side tools, and writes in the output cap."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, cast

from pydantic_ai.messages import ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.native_tools import AbstractNativeTool, WebSearchTool
from pydantic_ai.settings import ModelSettings

from agent_utilities.budget.claim import to_picos
from agent_utilities.budget.prices import PriceTerms, Rates, Tariff
from agent_utilities.metering.estimate import Contents
from agent_utilities.metering.failures import MOST_RETRIES
from agent_utilities.metering.providers.quirks import Quirks
from agent_utilities.metering.underlying import is_test_model
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.text import as_text

_LEAST_OUTPUT = 256

# `extra_body` is merged into the request last, so these would override the cap.
_OUTPUT_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict")
_STORED_INPUT = object()

# Provider-side tools with no fee: the client runs them, or they only reveal tools that the input bound has counted.
_UNBILLED = ("memory", "computer", "tool_search")
_BODY_FIELDS = ("web_search_options", "search_parameters", "plugins", "tools", "mcp_servers")

_TOKENS_PER_SEARCH = 15_000
_MOST_TOKENS_FOR_ALLOWANCE = 100_000


class RequestSettings:
    """What a request's settings mean for its bill, and the settings to send in their place.

    Making one raises `ConfigurationError` for settings under which a request cannot be metered.
    """

    def __init__(self, model: Model, quirks: Quirks, settings: ModelSettings | None) -> None:
        self._model, self.quirks = model, quirks
        self._given = settings or {}
        self.settings: Mapping[str, Any] = {**(model.settings or {}), **self._given}
        body = self.settings.get("extra_body")
        self.body: Mapping[str, Any] = body if isinstance(body, Mapping) else {}
        self.users_output_cap: int | None = None
        self.least_output = _LEAST_OUTPUT
        """The smallest output cap that leaves room for a valid reply."""
        self.passes = 1
        """How many times input and output can be billed: compaction inside a request is a pass of its own."""
        self.choices = 1
        self._price_options: dict[str, str] = {}
        if self.settings:
            self._read()

    def _read(self) -> None:
        settings, body, quirks = self.settings, self.body, self.quirks
        self._refuse_unmeterable()
        self._price_options = self._read_price_options()
        caps = (*map(body.get, _OUTPUT_CAP_FIELDS), settings.get("max_tokens"))
        self.users_output_cap = next((cap for cap in caps if isinstance(cap, int) and cap > 0), None)
        least_thinking = quirks.least_thinking if settings.get("thinking") else 0
        self.least_output += max([*_thinking_budgets(settings, quirks.thinking_budget_settings), least_thinking])
        edits = filter(None, map(settings.get, quirks.compaction_settings))
        self.passes = 2 if any("compact" in as_text(it) for it in edits) else 1
        self.choices = max(int(body.get(field) or 1) for field in ("n", "best_of"))

    @property
    def thinking_budget(self) -> int:
        """The output tokens that are set aside for thinking."""
        return self.least_output - _LEAST_OUTPUT

    @property
    def most_retries(self) -> int:
        """How often a failed request may be sent again. The user's `max_retries` can only lower it."""
        return min(int(self.settings.get("max_retries", MOST_RETRIES)), MOST_RETRIES)

    def add_to(self, contents: Contents) -> None:
        """Add to `contents` the input that the settings bring in."""
        if self.body:
            contents.texts.insert(0, as_text(self.body))
            contents.preamble += 1
        if self.settings and any(
            self.settings.get(name) not in (None, "auto") for name in self.quirks.stored_input_settings
        ):
            contents.files.append(_STORED_INPUT)  # Of unknown size, like a file behind a URL.

    def terms(self, contents: Contents, parameters: ModelRequestParameters) -> PriceTerms:
        """Return what the request's rates depend on: service tier and speed, cache writes, files and image output."""
        return PriceTerms(
            self._price_options, self._cache_writes(contents), bool(contents.files), parameters.allow_image_output
        )

    def _read_price_options(self) -> dict[str, str]:
        """Return the service tier and the speed.

        A provider's own setting, with its longer name, beats the common one.
        """
        return {
            option: value
            for name, value in (*sorted(self.settings.items(), key=lambda it: len(it[0])), *self.body.items())
            for option in ("service_tier", "speed")
            if name.endswith(option) and isinstance(value, str)
        }

    def _refuse_unmeterable(self) -> None:
        name = self._model.model_name
        background = self.quirks.background_settings
        if any(map(self.settings.get, background)) or self.body.get("background"):
            raise ConfigurationError(
                f"Model {name!r} is set to answer in the background, where its bill can outlive the run. "
                f"Remove {' and '.join(background)}."
            )
        if self.body.get("model", name) != name:
            raise ConfigurationError(
                f"extra_body sends requests for {name!r} to another model, at another price. Name that model instead."
            )

    def to_send(self, output_cap: int | None, *, in_both_fields: bool = False) -> ModelSettings:
        """Return the settings for one attempt: with `output_cap`, and with the SDK's own retries turned off."""
        changes: dict[str, Any] = {"max_retries": 0}
        if output_cap is not None:
            changes["max_tokens"] = output_cap
            fields = [it for it in _OUTPUT_CAP_FIELDS if it in self.body] + ["max_tokens"] * in_both_fields
            if fields:
                changes["extra_body"] = {**self.body, **dict.fromkeys(fields, output_cap)}
        for name in self._model.unsupported_settings:
            changes.pop(name, None)
        return cast(ModelSettings, {**self._given, **changes})

    def _cache_writes(self, contents: Contents) -> Literal["none", "short", "long"]:
        retention = self._model.resolve_cache_retention(self._given) if self.settings else None
        if (
            (retention and retention >= timedelta(hours=1))
            or (contents.cache_points and any(point.ttl == "1h" for point in contents.cache_points))
            or "cache_control" in self.body
        ):
            return "long"
        return "short" if retention or contents.cache_points or self.quirks.caches_unasked else "none"


def _thinking_budgets(settings: Mapping[str, Any], names: Container[str]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _thinking_budgets(value, names)
        elif name in names and isinstance(value, int):
            yield max(value, 0)


@dataclass(frozen=True, slots=True)
class NativeTools:
    """What to hold for a request's provider-side tools."""

    searches: int = 0
    """The most web searches that the request can make."""
    allowance: int = 0
    """The user's allowance for these tools on each request, in picodollars."""

    @classmethod
    def of(
        cls,
        model: Model,
        tools: Sequence[AbstractNativeTool],
        options: RequestSettings,
        tariff: Tariff,
        allowance_usd: Decimal | None,
        *,
        has_cost_cap: bool,
    ) -> "NativeTools | None":
        """Return what to hold for these tools, or None if none is billed.

        Under a cost cap, raise `ConfigurationError` for a tool whose cost nothing bounds.
        """
        if not (tools or options.settings):
            return None
        sent = [tool for tool in tools if tool.kind not in _UNBILLED and _is_sent(tool, model)]
        raw = [name for name in _BODY_FIELDS if name in options.body]
        raw += filter(options.settings.get, options.quirks.native_tool_settings)
        if not (sent or raw) or is_test_model(model):
            return None
        if allowance_usd is not None:
            return cls(allowance=to_picos(allowance_usd))
        can_bound_search = options.quirks.bounds_searches and tariff.dearest(0, PriceTerms()).web_search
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
        """Return the extra input tokens that the searches can cost.

        After each search, the model reads the request and all results so far again.
        """
        return self.searches * input_tokens + _TOKENS_PER_SEARCH * self.searches * (self.searches + 1) // 2

    def allowance_tokens(self, rates: Rates) -> int:
        """Return the input tokens to hold for the allowance: as many as it would buy, up to a limit."""
        return min(self.allowance // max(rates.input_token, 1), _MOST_TOKENS_FOR_ALLOWANCE)

    def fees(self, rates: Rates) -> int:
        """Return the allowance plus the fees of all the searches, in picodollars."""
        return self.allowance + self.searches * (rates.web_search or 0)

    def unreported_fees(self, reply: ModelResponse, rates: Rates) -> int:
        """Return the whole allowance if a tool ran whose fee is not in the reported usage, and otherwise 0."""
        priced = {"web_fetch", *_UNBILLED}
        if rates.web_search and getattr(reply.usage, "web_searches", 0):
            priced.add("web_search")
        ran = {part.tool_name for part in reply.parts if isinstance(part, NativeToolCallPart)}
        return self.allowance if ran - priced else 0


def _is_sent(tool: AbstractNativeTool, model: Model) -> bool:
    return isinstance(tool, tuple(model.profile.get("supported_native_tools", [AbstractNativeTool])))
