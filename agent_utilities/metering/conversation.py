"""What metering remembers between the requests of one agent run."""

from dataclasses import dataclass, field

from pydantic_ai.models import Model

from agent_utilities.metering.gauge import Gauge, Measure
from agent_utilities.metering.live_text import LiveText
from agent_utilities.metering.partner import ASSUMED_CONTEXT_WINDOW, Partner
from agent_utilities.metering.scope import Scope
from agent_utilities.models.errors import ReplyCut


@dataclass(eq=False)
class Conversation:
    scope: Scope
    owner: object = None
    """Marks this agent run, for code that runs inside its stream. None for direct requests."""
    is_private: bool = False
    """Its replies are neither streamed to the run's reader nor kept as unfinished text."""
    gauge: Gauge = field(default_factory=lambda: Gauge("", ASSUMED_CONTEXT_WINDOW))
    """That of the model last used."""
    earlier: Measure | None = None
    """In a resumed run, that of the last request before it."""
    has_cut_stream: bool = False
    """The last reply was streamed and cut by our cap, and has not been asked for again."""
    text: LiveText | None = field(init=False)
    _partners: dict[tuple[str, str | None], Partner] = field(default_factory=dict)

    def __post_init__(self) -> None:
        is_shown = self.scope.run.text and not self.is_private
        self.text = LiveText(self.scope, is_an_agents=self.owner is not None) if is_shown else None

    def partner(self, model: Model) -> Partner:
        key = (model.model_id, model.base_url)
        if key not in self._partners:
            self._partners[key] = Partner(model, key, self.scope)
        return self._partners[key]

    def raise_if_stream_was_cut(self) -> None:
        if self.has_cut_stream:
            raise ReplyCut(
                "A streamed reply was cut short by its output cap, and this way of streaming cannot ask for it again. "
                "Set max_tokens, or stream with run_stream_events."
            )
