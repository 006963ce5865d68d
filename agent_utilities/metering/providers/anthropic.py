"""The quirks of Anthropic's API, and of Claude wherever it is served."""

from pydantic_ai.models import Model

from agent_utilities.metering.providers.quirks import Quirks


def describe(model: Model, quirks: Quirks) -> None:
    """Add Anthropic's setting names to `quirks`, and correct them if `model` is Claude or served by Anthropic."""
    quirks.compaction_settings.append("anthropic_context_management")
    quirks.thinking_budget_settings.append("budget_tokens")
    if isinstance(limit := model.profile.get("anthropic_max_output_tokens"), int):
        quirks.output_limit = limit
    if "claude" in model.model_name.lower():
        quirks.image_tokens, quirks.tools_overhead, quirks.least_thinking = 5_000, 800, 1_024
    if model.system.startswith("anthropic"):
        quirks.streams_usage = quirks.gives_finish_reason = True
    if model.system == "anthropic":
        quirks.caps_compaction = quirks.bounds_searches = True
        quirks.caches_unasked = False
