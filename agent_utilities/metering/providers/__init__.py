"""All that is particular to a provider, in a file of its name.

A file has one function, `describe`, which corrects the `Quirks` of any model. It may go by the API that serves the
model, by the model's name, or by nothing at all, as for the names of its own settings.
"""

from functools import lru_cache

from pydantic_ai.models import Model

from agent_utilities.metering.providers import anthropic, bedrock, cohere, google, groq, openai, openrouter, qwen, xai
from agent_utilities.metering.providers.quirks import Quirks
from agent_utilities.metering.underlying import NamedModel

_PROVIDERS = (qwen, cohere, groq, openai, openrouter, xai, bedrock, google, anthropic)


def quirks_of(model: Model) -> Quirks:
    """Return the quirks of an underlying model: one that really sends, rather than a wrapper or a fallback."""
    return _of_a_name(model) if isinstance(model, NamedModel) else _described(model)


def _described(model: Model) -> Quirks:
    quirks = Quirks(takes_breakpoints=model.profile.get("supports_cache", False))
    for provider in _PROVIDERS:
        provider.describe(model, quirks)
    return quirks


_of_a_name = lru_cache(maxsize=256)(_described)
