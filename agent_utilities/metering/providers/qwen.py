"""The quirks of Qwen's models, wherever they are served."""

from pydantic_ai.models import Model

from agent_utilities.metering.providers.quirks import Quirks


def describe(model: Model, quirks: Quirks) -> None:
    """Correct `quirks` if `model` is one of Qwen's."""
    if "qwen" in model.model_name.lower():
        quirks.image_tokens = 16_500
