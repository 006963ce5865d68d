"""All that is particular to a provider, in a file of its name.

A file has one function, `describe`, which corrects the `Quirks` of any model. It may go by the API that serves the
model, by the model's name, or by nothing at all, as for the names of its own settings. The quirks are kept for as long
as their model lives, so they must not hold it, or its client, whose connections can.
"""

from pydantic_ai.models import Model

from agent_utilities.metering.memory import Memory
from agent_utilities.metering.providers import anthropic, bedrock, cohere, google, groq, openai, openrouter, qwen, xai
from agent_utilities.metering.providers.quirks import Quirks

_PROVIDERS = (qwen, cohere, groq, openai, openrouter, xai, bedrock, google, anthropic)

_known: Memory[dict[tuple[str, str | None], Quirks]] = Memory(dict)


def quirks_of(model: Model) -> Quirks:
    """Return the quirks of an underlying model: one that really sends, rather than a wrapper or a fallback."""
    known, key = _known.of(model), (model.model_name, model.base_url)  # Its client can be pointed elsewhere.
    return known.get(key) or known.setdefault(key, _described(model))


def _described(model: Model) -> Quirks:
    quirks = Quirks(takes_breakpoints=model.profile.get("supports_cache", False))
    for provider in _PROVIDERS:
        provider.describe(model, quirks)
    return quirks
