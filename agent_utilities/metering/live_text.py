"""Passes a model's text on as it is written, and takes it back when the reply is not used."""

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelMessage, ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel

from agent_utilities.budget.admission import Hold
from agent_utilities.metering.leaves import is_test_model
from agent_utilities.metering.scope import Scope
from agent_utilities.models.events import TextStreamed, TextWithdrawn

# Kept for the life of the process, so that only its first request pays to find out.
_cannot_stream: set[tuple[str, str | None]] = set()


class LiveText:
    """That of one agent run, or of one model's direct requests."""

    def __init__(self, scope: Scope, *, is_an_agents: bool) -> None:
        self._scope, self._is_an_agents = scope, is_an_agents
        self._shown: set[int] = set()
        self._last: tuple[int, ModelResponse] | None = None

    def begin(self, messages: list[ModelMessage]) -> None:
        """An agent that makes another request has either used its last reply, or is asking for it again."""
        if self._last and not _goes_on_from(self._last[1], messages):
            self._scope.run.emit(TextWithdrawn(self._scope.step_id, self._last[0]))
        self._last = None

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
        self._shown.discard(hold.id)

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


def can_stream(model: Model) -> bool:
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream and _key(model) not in _cannot_stream


def note_if_refused(model: Model, error: BaseException) -> bool:
    """Providers say only in words that a model, or an account, may not stream."""
    is_turned_down = isinstance(error, ModelHTTPError) and error.status_code in (400, 403, 422, 501)
    is_refused = is_turned_down and "stream" in str(getattr(error, "body", "")).lower().replace("upstream", "")
    if is_refused:
        _cannot_stream.add(_key(model))
    return is_refused and not can_stream(model)


def note_if_unmeasured(model: Model, reply: ModelResponse) -> None:
    """Some servers report usage only on whole replies, and each of their streams would cost its whole hold."""
    if reply.usage.unmeasured_requests and not is_test_model(model):
        _cannot_stream.add(_key(model))


def _key(model: Model) -> tuple[str, str | None]:
    return model.model_id, model.base_url
