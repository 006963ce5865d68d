"""The ways in which models differ, as far as their bills go."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from pydantic_ai.models import Model

Settings = Mapping[str, Any]


@dataclass(slots=True)
class Quirks:
    """What metering has to know of one model. The defaults are for one that no provider's file knows."""

    # Input
    image_tokens: int = 6_500
    """The most that one image is billed as."""
    overhead: int = 128
    """The tokens that the provider adds to every request, such as a chat template or instructions of its own."""
    overhead_of: Callable[[Settings], int] = lambda _: 0
    """A function that returns the tokens which a request's settings add to that."""
    tools_overhead: int = 256
    """The tokens that the provider adds to a request with tools or an output schema."""
    counter_skips_preamble: bool = False
    """Whether its token counter leaves out instructions and tools."""
    mixes_tools: bool = True
    """Whether it takes function tools beside native output and provider-side tools."""
    allowing_edits: Callable[[Settings], Settings] = lambda _: {}
    """A function that returns the settings under which the model takes a history whose earlier part has changed."""
    tokenizer: str | None = None
    """The name of its vocabulary, if that is published."""

    # Caching
    takes_breakpoints: bool = False
    """Whether pydantic-ai's `cache` setting and `CachePoint` tell it what to cache."""
    cache_key_setting: str | None = None
    """The setting for a key that routes requests with the same prefix to the same cache."""
    caching_only_messages: Settings = field(default_factory=dict)
    """The settings that cache up to the last message with one breakpoint, where `cache` would take three."""
    caching_only_breakpoints: Settings = field(default_factory=dict)
    """The settings that keep it from writing to its cache unasked, at a premium."""

    # Output
    obeys_cap: bool = True
    """Whether an output cap bounds all the output that is billed."""
    output_limit: int | None = None
    """The largest output cap that it takes, if that is known."""
    least_thinking: Callable[[Any], int] = lambda _: 0
    """A function that returns the smallest thinking budget for a level of the `thinking` setting."""
    ignores_newer_cap_field: bool = False
    """Whether its server may read only `max_tokens`, and not the `max_completion_tokens` that pydantic-ai sends."""
    caps_compaction: bool = False
    """Whether a request to compact the history keeps to its output cap."""

    # The bill
    caches_unasked: bool = True
    """Whether it may write to its prompt cache, and bill that, without being asked to."""
    surcharges: dict[tuple[str, str], Fraction] = field(default_factory=dict)
    """What its list price is multiplied by under an option, such as a service tier."""
    always_searches: bool = False
    """Whether it searches the web, for a fee, without being given a tool for that."""
    searches_documents: bool = False
    """Whether a document in a request starts a search, for a fee."""
    draws_with_a_tool: bool = False
    """Whether an image as output comes from a provider-side tool, which has a price of its own."""
    bounds_searches: bool = False
    """Whether it enforces a web search tool's `max_uses`."""
    is_always_seen: bool = False
    """Whether its SDK can send only through a patched transport, so that a request which was not seen never left."""
    adapt: Callable[[Model], Model] = lambda model: model
    """A function that returns the model, or a copy of it, that sends no request which the meter cannot see."""

    # Streams
    streams_usage: bool = False
    """Whether its streams are known to report their usage."""
    streams_uncapped: Callable[[Settings], bool] = lambda _: False
    """A function that says whether pydantic-ai streams a request with these settings, if they have no output cap."""
    gives_finish_reason: bool = False
    """Whether it always says why a reply ended, so that a stream which does not was cut off."""
    stops_with_its_stream: bool = False
    """Whether it is documented to stop writing, and billing, when the client closes a stream."""

    # The names of settings, and of fields in a request's body. They hold for every model, since the models of a
    # fallback share their settings.
    body_settings: list[str] = field(default_factory=lambda: ["extra_body"])
    """The settings whose fields go into the request as they are, over any others."""
    cache_settings: list[str] = field(default_factory=lambda: ["cache_control"])
    """The providers' own settings that say what to cache."""
    stored_input_settings: list[str] = field(default_factory=list)
    """The settings that bring in input of unknown size."""
    compaction_settings: list[str] = field(default_factory=list)
    """The settings that can have a request compact its own context."""
    native_tool_settings: list[str] = field(default_factory=list)
    """The settings that add provider-side tools."""
    fee_settings: list[str] = field(default_factory=list)
    """The settings that add a fee to every request, which its usage does not show."""
    fallback_settings: list[str] = field(default_factory=list)
    """The settings that list other models which may answer."""
    choice_settings: list[str] = field(default_factory=lambda: ["n", "best_of"])
    """The settings that multiply the output."""
    background_settings: list[str] = field(default_factory=list)
    """The settings that let the bill outlive the run."""
    thinking_budget_settings: list[str] = field(default_factory=list)
    """The settings that give a thinking budget. They are found at any depth."""


def is_a(model: Model, class_name: str) -> bool:
    """Whether `model` is an instance of the class of this name, whose module may need an extra."""
    return any(it.__name__ == class_name for it in type(model).__mro__)


def cache_settings_of(provider: str) -> list[str]:
    """List the cache settings that pydantic-ai has for each provider with breakpoints, by this provider's names."""
    return [f"{provider}_cache_{it}" for it in ("instructions", "messages", "tool_definitions")]
