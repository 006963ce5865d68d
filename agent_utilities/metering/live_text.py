"""Passes a model's text on as it is written, and takes it back when the reply is not used."""

from pydantic_ai.messages import ModelMessage, ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta

from agent_utilities.budget.hold import Hold
from agent_utilities.metering.scope import Scope
from agent_utilities.models.events import TextStreamed, TextWithdrawn


class LiveText:
    """That of one agent run, or of one model's direct requests."""

    def __init__(self, scope: Scope, *, is_an_agents: bool) -> None:
        self._scope, self._is_an_agents = scope, is_an_agents
        self._shown = scope.run.replies.setdefault(scope.step_id, set())
        self._last: tuple[int, ModelResponse] | None = None

    def begin(self, messages: list[ModelMessage]) -> None:
        """An agent that makes another request has either used its last reply, or is asking for it again."""
        if self._last and not _goes_on_from(self._last[1], messages):
            self.withdraw(self._last[0])
        self._last = None

    def give_up(self) -> None:
        """The agent failed. If its last reply was meant as the answer, that was turned down."""
        if self._last and not self._last[1].tool_calls:
            self.withdraw(self._last[0])

    def read(self, hold: Hold, event: object) -> None:
        match event:
            case PartStartEvent(part=TextPart(content=text)):
                # As `ModelResponse.text` joins them.
                is_apart = hold.id in self._shown and event.previous_part_kind != "text"
                self._show(hold, f"\n\n{text}" if is_apart else text)
            case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                self._show(hold, text)

    def end(self, hold: Hold, reply: ModelResponse, *, stands: bool) -> None:
        if not stands:
            self.withdraw(hold.id)
            return
        if hold.id not in self._shown:  # It did not come as a stream.
            self._show(hold, reply.text or "")
        if hold.id in self._shown and self._is_an_agents:
            self._last = hold.id, reply

    def withdraw(self, hold_id: int) -> None:
        if hold_id in self._shown:
            self._shown.remove(hold_id)
            self._scope.run.emit(TextWithdrawn(self._scope.step_id, hold_id))

    def _show(self, hold: Hold, text: str) -> None:
        if text:
            self._shown.add(hold.id)
            self._scope.run.emit(TextStreamed(self._scope.step_id, hold.id, text))


def _goes_on_from(reply: ModelResponse, messages: list[ModelMessage]) -> bool:
    if reply.state == "suspended":
        return True
    calls = {call.tool_call_id for call in reply.tool_calls}
    last = next((message for message in reversed(messages) if isinstance(message, ModelResponse)), None)
    return last is not None and any(call.tool_call_id in calls for call in last.tool_calls)
