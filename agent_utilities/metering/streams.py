"""Passes a model's text on as it is written, and knows which models can be asked for a stream at no loss."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic_ai.exceptions import ModelHTTPError, UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model, StreamedResponse

from agent_utilities.budget.admission import Hold
from agent_utilities.context import Caller
from agent_utilities.metering.failures import message_of
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.underlying import is_test_model
from agent_utilities.models.events import TextStreamed, TextWithdrawn

_ABOUT_STREAMS = re.compile(r"(?<![\w-])stream(s|ed|ing|_options)?\b", re.IGNORECASE)

_verdicts: dict[tuple[str, str | None], Literal["streams", "on trial", "does not"]] = {}


class LiveText:
    """Shows the run's reader the text of one agent run, or of one model's direct requests, as it is written.

    Text whose reply does not stand is withdrawn.
    """

    def __init__(self, caller: Caller, *, is_an_agents: bool, writes_the_answer: bool) -> None:
        self._caller, self._is_an_agents, self._writes_the_answer = caller, is_an_agents, writes_the_answer
        self._shown = caller.run.shown_replies.setdefault(caller.step_id, set())
        self._last: tuple[int, ModelResponse] | None = None

    def begin(self, messages: list[ModelMessage]) -> None:
        """Start a request, and withdraw the last reply's text unless `messages` go on from it.

        An agent that makes another request has either used its last reply, or is asking for it again.
        """
        if self._last and not _goes_on_from(self._last[1], messages):
            self.withdraw(self._last[0])
        self._last = None

    def withdraw_answer(self) -> None:
        """Withdraw the last reply's text if it was meant as the answer: the agent failed, so it was turned down."""
        if self._last and not self._last[1].tool_calls:
            self.withdraw(self._last[0])

    def read(self, hold: Hold, event: object) -> None:
        """Show the text that a stream's event carries, if any."""
        match event:
            case PartStartEvent(part=TextPart(content=text)):
                # As `ModelResponse.text` joins them.
                is_apart = hold.id in self._shown and event.previous_part_kind != "text"
                self._show(hold, f"\n\n{text}" if is_apart else text)
            case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                self._show(hold, text)

    def end(self, hold: Hold, reply: ModelResponse, *, stands: bool) -> None:
        """Finish a reply: withdraw its text if it does not stand, or else show it if it was not streamed."""
        if not stands:
            self.withdraw(hold.id)
            return
        if hold.id not in self._shown:  # It did not come as a stream.
            self._show(hold, reply.text or "", may_be_final=not reply.tool_calls)
        if hold.id in self._shown and self._is_an_agents:
            self._last = hold.id, reply

    def withdraw(self, hold_id: int) -> None:
        """Tell the reader to discard the text of this hold's reply, if any was shown."""
        if hold_id in self._shown:
            self._shown.remove(hold_id)
            self._caller.emit(TextWithdrawn(self._caller.step_id, hold_id))

    def _show(self, hold: Hold, text: str, *, may_be_final: bool = True) -> None:
        if text:
            self._shown.add(hold.id)
            self._caller.emit(
                TextStreamed(self._caller.step_id, hold.id, text, self._writes_the_answer and may_be_final)
            )


def _goes_on_from(reply: ModelResponse, messages: list[ModelMessage]) -> bool:
    """Whether `messages` continue from `reply`, rather than ask for it again."""
    if reply.state == "suspended":
        return True
    calls = {call.tool_call_id for call in reply.tool_calls}
    last = next((message for message in reversed(messages) if isinstance(message, ModelResponse)), None)
    return last is not None and any(call.tool_call_id in calls for call in last.tool_calls)


def watch_for_closing(stream: StreamedResponse) -> Callable[[], bool]:
    """Return a function that says whether the stream's reader has closed it.

    `stream.cancelled` does not, since an agent's reader cancels another stream around it, which only closes this one.
    """
    close, was_closed = stream.close_stream, False

    async def close_stream() -> None:
        nonlocal was_closed
        was_closed = True
        await close()

    vars(stream)["close_stream"] = close_stream
    return lambda: was_closed


def can_stream(model: Model, *, may_try: bool) -> bool:
    """Whether `model` can be asked for a stream in place of a whole reply. `may_try` allows an untried server.

    A subclass with a `request` of its own cannot, since it does something there that a stream would skip.
    """
    owner = next(it for it in (model, *type(model).__mro__) if vars(it).keys() & {"request", "request_stream"})
    if "request_stream" not in vars(owner) or getattr(model, "stream_function", True) is None:
        return False
    return _verdicts.get(_key(model), "streams" if may_try or _is_known(model) else None) == "streams"


@contextmanager
def trying(model: Model) -> Iterator[None]:
    """Mark an untried model as on trial during the block, so that other requests do not stream from it meanwhile.

    A stream with no usage costs its whole hold, so a server that may send one is tried by one request at a time.
    """
    key = _key(model)
    is_trial = not _is_known(model) and key not in _verdicts
    if is_trial:
        _verdicts[key] = "on trial"
    try:
        yield
    finally:
        if is_trial and _verdicts.get(key) == "on trial":
            del _verdicts[key]


def note_stream(model: Model, reply: ModelResponse) -> None:
    """Remember whether the model's stream reported its usage, and so whether to stream from it again."""
    if not is_test_model(model):
        _verdicts[_key(model)] = "does not" if reply.usage.unmeasured_requests else "streams"


@contextmanager
def falling_back(model: Model, error: BaseException) -> Iterator[None]:
    """Wrap the request for a whole reply after a stream was refused, and remember a model that does not stream.

    If that request is turned down too, streaming was not the trouble.
    """
    key = _key(model)
    if isinstance(error, ModelHTTPError) or _verdicts.get(key) == "on trial":
        _verdicts[key] = "does not"
    try:
        yield
    except ModelHTTPError:
        _verdicts.pop(key, None)
        raise


def refuses_streams(error: BaseException) -> bool:
    """Whether `error` suggests that the model cannot stream, so that a whole reply is worth asking for.

    Providers say only in words that a model, or an account, may not. Some servers just send a whole reply.
    """
    if isinstance(error, UnexpectedModelBehavior | NotImplementedError):
        return True
    if not isinstance(error, ModelHTTPError) or error.status_code not in (400, 403, 422, 501):
        return False
    return bool(_ABOUT_STREAMS.search(message_of(error)))


def _is_known(model: Model) -> bool:
    return is_test_model(model) or quirks_of(model).streams_usage


def _key(model: Model) -> tuple[str, str | None]:
    return model.model_id, model.base_url
