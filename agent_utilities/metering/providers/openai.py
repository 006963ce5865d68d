"""The quirks of OpenAI's API and models, and of the servers that imitate that API."""

import copy
import re
from typing import Any

from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models import Model
from pydantic_ai.providers import Provider

from agent_utilities.metering.providers.quirks import Quirks

# The most tokens for one image, by the first of these that is in the model's name.
_IMAGE_TOKENS = {"4o-mini": 50_000, "gpt-4": 5_000, "gpt-": 16_500}
_OWN_MODEL = re.compile(r"(ft:|openai/)?(gpt-(?!oss)|chatgpt-|o\d)")


_UNKNOWN_FIELD = re.compile(
    r"unsupported.param|not (supported|permitted|allowed)|unknown|unrecognized|same time|both|instead", re.IGNORECASE
)


def describe(model: Model, quirks: Quirks) -> None:
    """Add OpenAI's setting names to `quirks`, and correct them if `model` is OpenAI's or uses its API."""
    quirks.stored_input_settings += ["openai_previous_response_id", "openai_conversation_id"]
    quirks.compaction_settings.append("openai_context_management")
    quirks.native_tool_settings.append("openai_native_tools")
    quirks.background_settings.append("openai_background")
    name = model.model_name.lower()
    quirks.image_tokens = next((it for part, it in _IMAGE_TOKENS.items() if part in name), quirks.image_tokens)
    quirks.ignores_newer_cap_field = _is_only_compatible(model)
    quirks.gives_finish_reason |= model.system.startswith("openai")
    quirks.streams_usage |= "//api.openai.com/" in str(model.base_url)


def _is_only_compatible(model: Model) -> bool:
    """Whether `model` is not OpenAI's own, yet is sent `max_completion_tokens` over OpenAI's chat API."""
    is_chat = model.system == "openai" and any(it.__name__ == "OpenAIChatModel" for it in type(model).__mro__)
    sends_the_newer_field = is_chat and model.profile.get("openai_chat_supports_max_completion_tokens", True)
    return bool(sends_the_newer_field) and not _OWN_MODEL.match(model.model_name)


def rejects_the_older_cap_field(error: BaseException) -> bool:
    """Whether `error` rejects the `max_tokens` field itself, and not its value."""
    is_a_rejection = isinstance(error, ModelHTTPError) and error.status_code in (400, 422)
    text = str(getattr(error, "body", ""))
    return is_a_rejection and "max_tokens" in text and bool(_UNKNOWN_FIELD.search(text))


def without_sdk_retries(holder: Any) -> Any:
    """Return an embedding model or a provider with its OpenAI client's own retries turned off.

    Embedding settings have no `max_retries`, so this copies its way down to an OpenAI client and sets it there.
    """
    if hasattr(type(holder), "with_options") and hasattr(holder, "max_retries"):
        return holder.with_options(max_retries=0)
    if not isinstance(holder, EmbeddingModel | Provider):
        return holder
    changes = {name: new for name, old in vars(holder).items() if (new := without_sdk_retries(old)) is not old}
    if not changes:  # A copy would lose what the model loads on first use.
        return holder
    changed = copy.copy(holder)
    vars(changed).update(changes)
    return changed
