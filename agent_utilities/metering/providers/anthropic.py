"""The quirks of Anthropic's API, and of Claude wherever it is served."""

import sys
import weakref
from fractions import Fraction
from functools import partial
from typing import Any

from pydantic_ai.models import Model

from agent_utilities.metering.providers.quirks import Quirks, Settings, cache_settings_of, is_a

_LEAST_THINKING = 1_024
_MOST_OUTPUT_UNSTREAMED = 21_333


def describe(model: Model, quirks: Quirks) -> None:
    """Add Anthropic's setting names to `quirks`, and correct them if `model` is Claude or served by Anthropic."""
    quirks.compaction_settings += ["anthropic_context_management", "context_management"]
    quirks.thinking_budget_settings.append("budget_tokens")
    quirks.native_tool_settings.append("mcp_servers")
    quirks.fallback_settings.append("fallbacks")
    quirks.cache_settings += ["anthropic_cache", *cache_settings_of("anthropic")]
    if isinstance(limit := model.profile.get("anthropic_max_output_tokens"), int):
        quirks.output_limit = limit
    if "claude" in model.model_name.lower():
        quirks.image_tokens, quirks.tools_overhead = 5_000, 800
        quirks.least_thinking = partial(_least_thinking, model.profile)
    if model.system.startswith("anthropic"):
        quirks.streams_usage = quirks.gives_finish_reason = True
        quirks.surcharges["inference_geo", "us"] = Fraction(11, 10)
        quirks.surcharges["service_tier", "priority"] = Fraction(1)  # It is prepaid.
    if model.system == "anthropic":
        quirks.caps_compaction = quirks.bounds_searches = True
        quirks.stops_with_its_stream = _is_first_party(model)
        quirks.caches_unasked = False
    if is_a(model, "AnthropicModel"):
        quirks.caching_only_messages = {"anthropic_cache": True}
        quirks.streams_uncapped = partial(_streams_uncapped, weakref.proxy(model))
        if model.profile.get("anthropic_binds_thinking_blocks"):
            quirks.allowing_edits = _dropping_stale_thinking


def _is_first_party(model: Model) -> bool:
    """Whether `model` is Claude, and is not reached through a cloud that Anthropic's SDK can also call."""
    client = type(getattr(model, "client", None)).__name__
    return model.model_name.startswith("claude") and client in ("AsyncAnthropic", "NoneType")


def _least_thinking(profile: Settings, level: Any) -> int:
    """Return the smallest thinking budget that is sent for `level`. Only on Anthropic's own API does it shrink."""
    from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP

    flexible = ("fits_thinking_budget_to_max_tokens", "supports_adaptive_thinking")
    if any(value for name, value in profile.items() if name.endswith(flexible)):
        return _LEAST_THINKING
    return ANTHROPIC_THINKING_BUDGET_MAP.get(level, _LEAST_THINKING)


def _streams_uncapped(model: Model, settings: Settings) -> bool:
    """Whether a request is streamed so that its timeout is one between chunks, and not one for the whole reply."""
    client, usual = getattr(model, "client", None), sys.modules["anthropic"].DEFAULT_TIMEOUT
    has_timeout = "timeout" in settings or getattr(client, "timeout", usual) != usual
    limit = model.profile.get("anthropic_max_output_tokens")
    is_long = isinstance(limit, int) and limit > _MOST_OUTPUT_UNSTREAMED
    return has_timeout and is_long and hasattr(type(client), "with_options")


def _dropping_stale_thinking(settings: Settings) -> Settings:
    """Return the settings that have Claude drop the thinking which is bound to an earlier history, not refuse it."""
    thinking = settings.get("anthropic_thinking") or {"type": "adaptive"}
    is_the_users = "block_binding" in thinking or "thinking" in (settings.get("extra_body") or ())
    if is_the_users or thinking.get("type") != "adaptive" or settings.get("thinking") is False:
        return {}
    # Given the whole setting, pydantic-ai no longer works this part out.
    summary = settings.get("thinking_summary", True if settings.get("thinking") else None)
    display = settings.get("anthropic_thinking_display") or {None: None, False: "omitted"}.get(summary, "summarized")
    if display and not settings.get("anthropic_thinking"):
        thinking["display"] = display
    return {"anthropic_thinking": {**thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}}
