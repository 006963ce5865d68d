"""The quirks of Amazon Bedrock."""

from pydantic_ai.models import Model

from agent_utilities.metering.providers.quirks import Quirks


def describe(model: Model, quirks: Quirks) -> None:
    """Correct `quirks` if Bedrock serves `model`."""
    if model.system.startswith("bedrock"):
        quirks.streams_usage = True
