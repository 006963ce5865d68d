"""The quirks of OpenRouter."""

from pydantic_ai.models import Model

from agent_utilities.metering.providers.quirks import Quirks, cache_settings_of, is_a


def describe(model: Model, quirks: Quirks) -> None:
    """Add OpenRouter's setting names to `quirks`, and correct them if `model` is one that searches there."""
    quirks.fallback_settings += ["openrouter_models", "models"]
    quirks.cache_settings += cache_settings_of("openrouter")
    quirks.native_tool_settings += ["plugins", "openrouter_preset", "preset"]  # A preset can add any tool or model.
    if is_a(model, "OpenRouterModel"):
        quirks.caching_only_messages = {"openrouter_cache_messages": True}
    quirks.always_searches |= model.model_name.endswith(":online") or model.model_name.startswith("perplexity/sonar")
