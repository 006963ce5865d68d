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
    """Whether its token counter leaves out instructions and tools."""
    mixes_tools: bool = True
    """Whether it takes function tools beside native output and provider-side tools."""

    # Output
    output_limit: int | None = None
    """The largest output cap that it takes, if that is known."""
    least_thinking: int = 0
    """The smallest thinking budget, when thinking is on."""
    ignores_newer_cap_field: bool = False
    """Whether its server may read only `max_tokens`, and not the `max_completion_tokens` that pydantic-ai sends."""
    caps_compaction: bool = False
    """Whether a request to compact the history keeps to its output cap."""

    # The bill
    caches_unasked: bool = True
    """Whether it may write to its prompt cache, and bill that, without being asked to."""
    bounds_searches: bool = False
    """Whether it enforces a web search tool's `max_uses`."""
    adapt: Callable[[Model], Model] = lambda model: model
    """A function that returns the model, or a copy of it, that sends no request which the meter cannot see."""

    # Streams
    streams_usage: bool = False
    """Whether its streams are known to report their usage."""
    gives_finish_reason: bool = False
    """Whether it always says why a reply ended, so that a stream which does not was cut off."""

    # The names of settings. They hold for every model, since the models of a fallback share their settings.
    stored_input_settings: list[str] = field(default_factory=list)
    """The settings that bring in input of unknown size."""
    compaction_settings: list[str] = field(default_factory=list)
    """The settings that can have a request compact its own context."""
    native_tool_settings: list[str] = field(default_factory=list)
    """The settings that add provider-side tools."""
    background_settings: list[str] = field(default_factory=list)
    """The settings that let the bill outlive the run."""
    thinking_budget_settings: list[str] = field(default_factory=list)
    """The settings that give a thinking budget. They are found at any depth."""
