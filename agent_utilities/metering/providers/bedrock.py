"""The quirks of Amazon Bedrock."""

from fractions import Fraction

from pydantic_ai.models import Model

from agent_utilities.metering.providers.quirks import Quirks, cache_settings_of, is_a


def describe(model: Model, quirks: Quirks) -> None:
    """Add Bedrock's setting names to `quirks`, and correct them if Bedrock serves `model`, or it is Nova."""
    quirks.cache_settings += cache_settings_of("bedrock")
    if "nova-" in model.model_name.lower():
        quirks.tools_overhead = 1_000
    if model.system.startswith(("bedrock", "aws")):
        quirks.streams_usage = True
        quirks.surcharges["service_tier", "priority"] = Fraction(7, 4)
    if is_a(model, "BedrockConverseModel"):
        quirks.gives_finish_reason = quirks.is_always_seen = True
        quirks.caching_only_messages = {"bedrock_cache_messages": True}
        quirks.body_settings.append("bedrock_additional_model_requests_fields")
        quirks.fee_settings.append("bedrock_guardrail_config")
        is_claude = bool(model.profile.get("anthropic_max_output_tokens"))
        quirks.streams_uncapped = lambda _: is_claude
