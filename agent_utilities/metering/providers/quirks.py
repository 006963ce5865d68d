"""The ways in which models differ, as far as their bills go."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic_ai.models import Model


@dataclass(slots=True)
class Quirks:
    """What metering has to know of one model. The defaults are for one that no provider's file knows."""

    # Input
    image_tokens: int = 6_500
    """The most that one image is billed as."""
    tools_overhead: int = 256
    """The tokens that the provider adds to a request with tools."""
    counter_skips_preamble: bool = False
    """Its token counter counts neither instructions nor tools."""
    mixes_tools: bool = True
    """It takes function tools beside native output and provider-side tools."""

    # Output
    output_limit: int | None = None
    """The largest output cap that it takes, if that is known."""
    least_thinking: int = 0
    """The smallest thinking budget, when thinking is on."""
    ignores_newer_cap_field: bool = False
    """Its server may read only `max_tokens`, and not the `max_completion_tokens` that pydantic-ai sends."""
    caps_compaction: bool = False
    """A request to compact the history keeps to its output cap."""

    # The bill
    caches_unasked: bool = True
    """It may write to its prompt cache, and bill that, without being asked to."""
    bounds_searches: bool = False
    """It enforces a web search tool's `max_uses`."""
    adapt: Callable[[Model], Model] = lambda model: model
    """Returns a copy of the model that sends nothing below the meter."""

    # Streams
    streams_usage: bool = False
    """Its streams are known to report their usage."""
    gives_finish_reason: bool = False
    """It always says why a reply ended, so a stream that does not was cut off."""

    # The names of settings. They hold for every model, since the models of a fallback share their settings.
    stored_input_settings: list[str] = field(default_factory=list)
    """These bring in input of unknown size."""
    compaction_settings: list[str] = field(default_factory=list)
    """These can have a request compact its own context."""
    native_tool_settings: list[str] = field(default_factory=list)
    """These add provider-side tools."""
    background_settings: list[str] = field(default_factory=list)
    """These let the bill outlive the run."""
    thinking_budget_settings: list[str] = field(default_factory=list)
    """These are found at any depth."""
