"""The quirks of OpenAI's API and models, and of the servers that imitate that API."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models import Model

from agent_utilities.metering.failures import message_of
from agent_utilities.metering.providers.quirks import Quirks, Settings, is_a
from agent_utilities.metering.underlying import NamedModel

# The most tokens for one image, by the first of these that the model's name matches. From GPT-5.6 it keeps its size.
_IMAGE_TOKENS = {r"4o-mini": 50_000, r"gpt-4": 5_000, r"gpt-5(?!\.([6-9]|\d\d))|gpt-oss": 16_500, r"gpt-": 36_000}
_OWN_MODEL = re.compile(r"(ft:|openai/)?(gpt-(?!oss)|chatgpt-|o\d)")
_VOCABULARIES = {
    r"(chat)?gpt-(4o|4\.[15]|5)|o[134](-|$)": "o200k_base",
    r"gpt-(4|3\.?5)(-|$)|text-embedding-(3-|ada-002)": "cl100k_base",
}
_SEARCH_MODEL = re.compile(r"-search-(api|preview)|-deep-research")
_PRO_MODE_TOKENS = 2_000

_UNKNOWN_FIELD = re.compile(
    r"unsupported.param|not (supported|permitted|allowed)|unknown|unrecognized|same time|both|instead", re.IGNORECASE
)


def describe(model: Model, quirks: Quirks) -> None:
    """Add OpenAI's setting names to `quirks`, and correct them if `model` is OpenAI's or uses its API."""
    quirks.stored_input_settings += ["openai_previous_response_id", "previous_response_id"]
    quirks.stored_input_settings += ["openai_conversation_id", "conversation", "prompt"]
    quirks.compaction_settings.append("openai_context_management")
    quirks.native_tool_settings += ["openai_native_tools", "web_search_options", "tools"]
    quirks.background_settings += ["openai_background", "background"]
    quirks.cache_settings += ["openai_cache_instructions", "openai_prompt_cache_options", "prompt_cache_options"]
    quirks.overhead_of = _overhead_of
    name = model.model_name.lower()
    if "gpt-" in name:
        quirks.image_tokens = next(tokens for pattern, tokens in _IMAGE_TOKENS.items() if re.search(pattern, name))
    quirks.always_searches |= bool(_SEARCH_MODEL.search(name))
    quirks.draws_with_a_tool = is_a(model, "OpenAIResponsesModel")
    dropped: Any = model.profile.get("openai_unsupported_model_settings", ())
    quirks.obeys_cap &= "max_tokens" not in dropped
    quirks.ignores_newer_cap_field = _is_only_compatible(model)
    quirks.gives_finish_reason |= model.system.startswith(("openai", "azure"))
    quirks.streams_usage |= "//api.openai.com/" in str(model.base_url)
    quirks.tokenizer = vocabulary_of(name)
    if model.system in ("openai", "azure") and _OWN_MODEL.match(name):
        quirks.stops_with_its_stream = True
        quirks.cache_key_setting = "openai_prompt_cache_key"
    if quirks.takes_breakpoints and model.system in ("openai", "azure"):
        quirks.caching_only_breakpoints = {"openai_prompt_cache_options": {"mode": "explicit"}}


def vocabulary_of(model_name: str) -> str | None:
    """Return the name of the vocabulary that OpenAI has published for a model, if it has."""
    name = model_name.removeprefix("openai/").removeprefix("ft:")
    return next((it for pattern, it in _VOCABULARIES.items() if re.match(pattern, name)), None)


def rejects_the_field(error: BaseException, field: str) -> bool:
    """Whether `error` rejects a request's `field` itself, and not its value."""
    is_a_rejection = isinstance(error, ModelHTTPError) and error.status_code in (400, 422)
    return is_a_rejection and field in (text := message_of(error)) and bool(_UNKNOWN_FIELD.search(text))


def _is_only_compatible(model: Model) -> bool:
    """Whether `model` is not OpenAI's own, yet may be sent `max_completion_tokens` over OpenAI's chat API."""
    if isinstance(model, NamedModel):  # With a slash, its name is a router's.
        return "/" in model.model_name or not _OWN_MODEL.match(model.model_name)
    is_chat = model.system == "openai" and is_a(model, "OpenAIChatModel")
    sends_the_newer_field = is_chat and model.profile.get("openai_chat_supports_max_completion_tokens", True)
    return bool(sends_the_newer_field) and not _OWN_MODEL.match(model.model_name)


def _overhead_of(settings: Settings) -> int:
    reasoning = settings.get("reasoning")
    mode = reasoning.get("mode") if isinstance(reasoning, Mapping) else settings.get("openai_reasoning_mode")
    return _PRO_MODE_TOKENS if mode == "pro" else 0
