"""What metering remembers between the requests of one agent run."""

from dataclasses import dataclass, field

from pydantic_ai.models import Model

from agent_utilities.metering.gauge import Gauge
from agent_utilities.metering.scope import Scope
from agent_utilities.models.errors import ReplyCut

_ASSUMED_CONTEXT_WINDOW = 128_000


@dataclass
class Tries:
    """How one request has fared so far."""

    failures: int = 0
    cut_at: int | None = None
    """The output cap that cut its reply."""


@dataclass(eq=False)
class Conversation:
    scope: Scope
    owner: object = None
    """Marks this agent run, for code that runs inside its stream. None for direct requests."""
    gauge: Gauge = field(default_factory=lambda: Gauge("", _ASSUMED_CONTEXT_WINDOW))
    """That of the model last used."""
    cut_streams: dict[str, Tries] = field(default_factory=dict)
    has_cut_stream: bool = False
    """The last reply was streamed and cut by our cap, and has not been asked for again."""
    _gauges: dict[str, Gauge] = field(default_factory=dict)

    def raise_if_stream_was_cut(self) -> None:
        if self.has_cut_stream:
            raise ReplyCut(
                "A streamed reply was cut short by its output cap, and this way of streaming cannot ask for it again. "
                "Set max_tokens, or stream with run_stream_events."
            )

    def gauge_for(self, model: Model) -> Gauge:
        # One each, since models count tokens differently.
        model_id = model.model_id
        if model_id not in self._gauges:
            self._gauges[model_id] = Gauge(model.model_name, model.context_window or _ASSUMED_CONTEXT_WINDOW)
        self.gauge = self._gauges[model_id]
        return self.gauge
