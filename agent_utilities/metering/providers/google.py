"""The quirks of Google's APIs, and of Gemini wherever it is served."""

import copy
from functools import cache
from typing import Any, cast

from pydantic_ai.models import Model

from agent_utilities.metering.providers.quirks import Quirks, is_a


def describe(model: Model, quirks: Quirks) -> None:
    """Add Google's setting names to `quirks`, and correct them if `model` is Gemini or served by Google."""
    quirks.stored_input_settings += ["google_cached_content", "cachedContent", "cached_content"]
    quirks.thinking_budget_settings += ["thinking_budget", "thinkingBudget"]
    quirks.native_tool_settings.append("google_interactions_native_tools")
    if is_a(model, "GoogleInteractionsModel"):
        quirks.body_settings.append("google_interactions_generation_config")
    quirks.mixes_tools = model.profile.get("google_supports_tool_combination") is not False
    if "gemini" in model.model_name.lower():
        quirks.image_tokens = 5_000
        quirks.takes_breakpoints = False  # It caches for nothing, and a router's breakpoint would rent it storage.
    if model.system.startswith("google"):
        quirks.counter_skips_preamble = quirks.streams_usage = quirks.gives_finish_reason = True
    if is_a(model, "GoogleModel"):
        quirks.fee_settings.append("google_model_armor_config")
        quirks.adapt = _without_continuations


def _without_continuations(model: Model) -> Model:
    """Copy the model, with the SDK's automatic continuation turned off.

    The SDK follows continuation tokens inside one call, with no limit, and each hop bills the input and the whole
    output cap again. pydantic-ai has no setting for that, so the switch goes in on the way to the SDK.
    """
    changed, model_type = copy.copy(model), cast(type, type(model))
    changed.__class__ = _with_single_hop_client(model_type)
    return changed


@cache
def _with_single_hop_client(model_type: Any) -> Any:
    client = property(lambda model: _SingleHop(model_type.client.fget(model)))
    return type(model_type.__name__, (model_type,), {"client": client})


class _SingleHop:
    """Stands in for the SDK's client and for its `aio.models`, and turns automatic continuation off in each call."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if name in ("aio", "models"):
            return _SingleHop(found)
        if name in ("generate_content", "generate_content_stream"):
            return lambda *, config, **rest: found(config={**config, "automatic_continuation": False}, **rest)
        return found
