"""The wrappers through which every model request goes."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from agent_utilities.context import Caller
from agent_utilities.metering import streams
from agent_utilities.metering.conversation import Conversation, ModelLimits, RetryState
from agent_utilities.metering.estimate import texts_of
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.providers.quirks import Quirks
from agent_utilities.metering.request import MeteredRequest, Quote
from agent_utilities.metering.streams import LiveText
from agent_utilities.metering.underlying import map_underlying
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.resume.turns import Turns


def meter(model: Model, conversation: Conversation) -> Model:
    """Return `model` with each underlying model metered, so that a fallback's every attempt is seen."""

    def wrap(underlying: Model) -> Model:
        bare = underlying.wrapped if isinstance(underlying, MeteredModel) else quirks_of(underlying).adapt(underlying)
        return MeteredModel(bare, conversation)

    # An agent that is given `current_run().model` journals its replies itself.
    return map_underlying(model.wrapped if isinstance(model, JournalledModel) else model, wrap, stop_at=MeteredModel)


class MeteredModel(WrapperModel):
    """Wraps one underlying model, so that each attempt is held on the ledger, capped in output, and settled."""

    def __init__(self, wrapped: Model, conversation: Conversation) -> None:
        super().__init__(wrapped)
        self._conversation = conversation

    @cached_property
    def _limits(self) -> ModelLimits:
        return self._conversation.limits(self.wrapped)

    # Not `async def`, which pydantic-ai would wrap in the timing and clean-up that the wrapped model has already.
    def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> Coroutine[Any, Any, ModelResponse]:
        quote = Quote(
            self.wrapped, self._conversation, self._limits, messages, model_settings, model_request_parameters
        )
        if text := self._conversation.text:
            text.begin(messages)
            return self._send_streaming(quote, text, messages, model_request_parameters)
        return self._send(quote, lambda sent: self.wrapped.request(messages, sent, model_request_parameters))

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        asked = request_context
        # A conversation of its own: what a compaction reports says nothing of the next request's size.
        aside = Conversation(self._conversation.caller, self._conversation.owner, is_private=True)
        quote = Quote(
            self.wrapped,
            aside,
            aside.limits(self.wrapped),
            [*asked.messages, ModelRequest.user_text_prompt(instructions or "")],
            asked.model_settings,
            asked.model_request_parameters,
            obeys_cap=self._limits.quirks.caps_compaction,
        )

        def send(settings: ModelSettings) -> Awaitable[ModelResponse]:
            return self.wrapped.compact_messages(replace(asked, model_settings=settings), instructions=instructions)

        return await self._send(quote, send)

    async def _send_streaming(
        self, quote: Quote, text: LiveText, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> ModelResponse:
        """Send a request as a stream if the model allows, pass its text on, and return the whole reply.

        Only the run's reader sees a stream. The agent gets a whole reply, so it behaves as with no reader.
        """
        model, request = self.wrapped, MeteredRequest(self.wrapped, self._conversation, quote)

        def whole_reply() -> Awaitable[ModelResponse]:
            return self._send(quote, lambda sent: model.request(messages, sent, parameters), request.retry_state)

        if not streams.can_stream(model, may_try=self._conversation.caller.run.text == "live"):
            return await whole_reply()
        with streams.trying(model):
            while True:
                hold, stream, has_events = await request.reserve(), None, False
                try:
                    async with model.request_stream(messages, request.settings_for(hold), parameters) as stream:
                        async for event in stream:
                            has_events = True
                            text.read(hold, event)
                    if (reply := stream.get()).state == "incomplete" or _ended_early(reply, self._limits.quirks):
                        raise _cut_off(model)
                except BaseException as error:
                    if stream:
                        request.forfeit(hold, stream.get(), error)
                    else:
                        request.fail(hold, error)
                    if not has_events and streams.refuses_streams(error):
                        with streams.falling_back(model, error):
                            return await whole_reply()
                    if not await request.retries_after(error, hold):
                        raise
                else:
                    streams.note_stream(model, reply)
                    if request.accepts(hold, reply):
                        return reply

    async def _send(
        self,
        quote: Quote,
        send: Callable[[ModelSettings], Awaitable[ModelResponse]],
        retry_state: RetryState | None = None,
    ) -> ModelResponse:
        """Send a request until a reply is accepted, with a hold for each attempt."""
        request = MeteredRequest(self.wrapped, self._conversation, quote, retry_state)
        while True:
            hold = await request.reserve()
            try:
                reply = await send(request.settings_for(hold))
            except BaseException as error:
                request.fail(hold, error)
                if not await request.retries_after(error, hold):
                    raise
            else:
                if request.accepts(hold, reply):
                    return reply

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        model, conversation = self.wrapped, self._conversation
        quote = Quote(model, conversation, self._limits, messages, model_settings, model_request_parameters)
        request = MeteredRequest(model, conversation, quote, self._limits.cut_stream)
        self._limits.cut_stream = None
        if conversation.text:
            conversation.text.begin(messages)

        async with AsyncExitStack() as stack:
            while True:
                hold = await request.reserve(is_stream=True)
                try:
                    settings = request.settings_for(hold)
                    opening = model.request_stream(messages, settings, model_request_parameters, run_context)
                    stream = await stack.enter_async_context(opening)
                    break
                except BaseException as error:
                    request.fail(hold, error)
                    if not await request.retries_after(error, hold):
                        raise
            try:
                yield stream
            except BaseException:
                request.forfeit(hold, stream.get())  # Not sent again: its reader has had part of it.
                raise
            reply = stream.get()
            # An agent reads to the end unless it is interrupted. A direct reader may simply leave.
            if reply.state == "interrupted" or (reply.state == "incomplete" and conversation.owner is None):
                request.forfeit(hold, reply)
            elif reply.state == "incomplete" or _ended_early(reply, self._limits.quirks):
                request.forfeit(hold, reply)
                raise _cut_off(model)
            elif not request.accepts(hold, reply):
                conversation.has_cut_stream = True
                if conversation.owner is None:
                    conversation.raise_if_stream_was_cut()
                # Only an agent can discard what was streamed and ask again, so this is left for its governor.
                self._limits.cut_stream = request.retry_state

    async def batch_encode(self, request: Any) -> NoReturn:
        refuse_batches()

    async def batch_create(self, requests: Any) -> NoReturn:
        refuse_batches()


def _cut_off(model: Model) -> ModelConnectionError:
    return ModelConnectionError(model.model_name, "The stream ended before the reply did.", in_stream=True)


def _ended_early(reply: ModelResponse, quirks: Quirks) -> bool:
    """Whether a stream was closed cleanly midway, which can pass for a complete reply."""
    if not quirks.gives_finish_reason:
        return False
    is_doubtful = reply.finish_reason is None or reply.usage.unmeasured_requests > 0
    return is_doubtful and "finish_reason" not in (reply.provider_details or {})


class JournalledModel(WrapperModel):
    """Wraps a model for direct requests, so that replies are journalled and a resumed run gets them back unsent."""

    def __init__(self, wrapped: Model, caller: Caller) -> None:
        super().__init__(wrapped)
        self._caller = caller

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        turns, reply = self._begin(messages, model_request_parameters)
        if reply is None:
            reply = await self.wrapped.request(messages, model_settings, model_request_parameters)
            await turns.keep([], reply)
        return reply

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        parameters = model_request_parameters
        turns, reply = self._begin(messages, parameters)
        if reply:
            yield CompletedStreamedResponse(reply, model_request_parameters=parameters, replay_events=True)
            return
        async with self.wrapped.request_stream(messages, model_settings, parameters, run_context) as stream:
            yield stream
        if stream.get().state == "complete":
            await turns.keep([], stream.get())

    def _begin(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> tuple[Turns, ModelResponse | None]:
        turns = Turns(self._caller)
        earlier = turns.begin(partial(texts_of, messages, parameters), self.model_id, None)
        return turns, earlier[-1] if earlier and isinstance(earlier[-1], ModelResponse) else None


def refuse_batches() -> NoReturn:
    """Raise `ConfigurationError` for a batch request, whose bill can outlive the run."""
    raise ConfigurationError("A batch is billed after the run that sent it may have ended. Remove BatchModelRequests.")
