"""The wrapper through which every model request goes."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn, cast

from pydantic_ai import RunContext
from pydantic_ai.exceptions import AgentRunError, ModelAPIError, ModelConnectionError, ModelHTTPError, UserError
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse
from pydantic_ai.models import (
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from agent_utilities.metering import streams
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.caching import PromptCache
from agent_utilities.metering.conversation import Conversation, ModelLimits
from agent_utilities.metering.estimate import contents_of
from agent_utilities.metering.fallbacks import PassingOver
from agent_utilities.metering.journalled import JournalledModel
from agent_utilities.metering.native_tools import paid_tools
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.providers.checked import warn_if_unchecked
from agent_utilities.metering.quote import Quote
from agent_utilities.metering.request import MeteredRequest
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.metering.surrogates import valid_message, valid_parameters
from agent_utilities.metering.underlying import is_test_model, map_underlying, underlying_models
from agent_utilities.models.errors import ConfigurationError


def meter(model: Model, conversation: Conversation, *, keeps_metered: bool = False) -> Model:
    """Return `model` with each underlying model metered, so that a fallback's every attempt is seen.

    With `keeps_metered`, one that is metered already stays in the conversation that it has.
    """

    def wrap(underlying: Model) -> Model:
        if not isinstance(underlying, MeteredModel):
            return MeteredModel(quirks_of(underlying).adapt(underlying), conversation)
        return MeteredModel(underlying.wrapped, underlying.conversation if keeps_metered else conversation)

    if isinstance(model, JournalledModel) and not keeps_metered:  # An agent journals its replies itself.
        model = model.wrapped
    return map_underlying(model, wrap, stop_at=MeteredModel, around_fallbacks=_passing_over)


def _passing_over(chain: FallbackModel) -> Model:
    """Tell each metered model of a chain which come after it, and let it be passed over for them."""

    def note(later: list[Model], model: Model) -> Model:
        cast(MeteredModel, model).successors += later
        return model

    for index, model in enumerate(chain.models, 1):
        later = [it for after in chain.models[index:] for it in underlying_models(after)]
        map_underlying(model, partial(note, later), stop_at=MeteredModel)
    return PassingOver(chain)


class MeteredModel(WrapperModel):
    """Wraps one underlying model, so that each attempt is held on the ledger, capped in output, and settled."""

    def __init__(self, wrapped: Model, conversation: Conversation) -> None:
        super().__init__(wrapped)
        self.successors: list[Model] = []
        """The models that come after it in a fallback."""
        self.conversation = conversation

    @cached_property
    def _limits(self) -> ModelLimits:
        return self.conversation.limits(self.wrapped)

    @cached_property
    def _cache(self) -> PromptCache | None:
        """The planner of its caching. A direct request has none, since nothing says what will follow it."""
        conversation, limits = self.conversation, self._limits
        if conversation.owner is None or not conversation.caller.run.guards.prompt_caching:
            return None
        return None if is_test_model(self.wrapped) else PromptCache(conversation, self.wrapped, limits)

    # Not `async def`, which pydantic-ai would wrap in the timing and clean-up that the wrapped model has already.
    def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> Coroutine[Any, Any, ModelResponse]:
        model, conversation = self.wrapped, self.conversation
        messages, parameters = self._valid(messages, model_request_parameters)
        quote = self._quote(conversation, messages, model_settings, parameters)
        request = MeteredRequest(conversation, quote, successors=self.successors)
        options = request.quote.options
        if conversation.text:
            conversation.text.begin(messages)
        # Our cap must not keep pydantic-ai from streaming, or a slow reply would time out.
        streams_bare = options.users_output_cap is None and options.quirks.streams_uncapped(options.settings)
        # Only a stream shows when its reply begins, which the steps that share its prefix wait for.
        is_wanted = conversation.text or streams_bare or (quote.cache and quote.cache.shared)
        if is_wanted and streams.can_stream(model, may_try=streams_bare or conversation.caller.run.text == "live"):
            return self._send_streaming(request, messages, parameters)
        return self._send_whole(request, messages, parameters)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        asked = request_context
        # A conversation of its own: what a compaction reports says nothing of the next request's size.
        aside = Conversation(self.conversation.caller, self.conversation.owner, is_private=True)
        messages = [*asked.messages, ModelRequest.user_text_prompt(instructions or "")]
        quote = self._quote(aside, messages, asked.model_settings, asked.model_request_parameters)
        if not quote.limits.quirks.caps_compaction:
            quote.hold_for_a_summary()

        def send(settings: ModelSettings) -> Awaitable[ModelResponse]:
            return self.wrapped.compact_messages(replace(asked, model_settings=settings), instructions=instructions)

        return await self._send(MeteredRequest(self.conversation, quote), send)

    def _valid(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> tuple[list[ModelMessage], ModelRequestParameters]:
        """Escape the lone surrogates of a direct request. An agent's governor has done that already."""
        if self.conversation.owner:
            return messages, parameters
        return list(map(valid_message, messages)), valid_parameters(parameters)

    def _quote(
        self,
        conversation: Conversation,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> Quote:
        model, caller = self.wrapped, conversation.caller
        limits = self._limits if conversation is self.conversation else conversation.limits(model)
        options = RequestSettings(model, limits.quirks, settings)
        warn_if_unchecked(model, options.settings)
        estimator = conversation.estimator = limits.estimator
        contents = contents_of(messages, parameters, estimator.replies)
        options.add_to(contents)
        if conversation.earlier and not estimator.reported:
            estimator.restore(conversation.earlier, contents)
        cache = self._cache if conversation is self.conversation else None

        async def count() -> int | None:
            try:
                return (await model.count_tokens(messages, options.to_send(None), parameters)).input_tokens
            except (NotImplementedError, AgentRunError, UserError):
                return None

        return Quote(
            caller,
            model,
            limits,
            options,
            contents,
            count,
            needs_a_bound=caller.ledger.has_cost_cap,
            tools=paid_tools(model, limits.quirks, parameters),
            wants_images=parameters.allow_image_output,
            cache=cache.plan(messages, parameters, options, contents) if cache else None,
            own_tools=parameters.function_tools,
        )

    def _settings_for(self, request: MeteredRequest, attempt: Attempt) -> ModelSettings:
        """Return the settings to send, with the output cap that the attempt's hold allows."""
        quote = request.quote
        settings = quote.options.to_send(
            None if quote.uncapped_output else attempt.hold.output_cap,
            in_both_fields=request.sends_older_cap_field,
            has_edits=self.conversation.has_edits,
        )
        return cast(ModelSettings, {**settings, **quote.cache.settings}) if quote.cache else settings

    def _sending(self, attempt: Attempt) -> AbstractContextManager[None]:
        # A test model sends nothing and is free, so a request that its function makes is not its own.
        return nullcontext() if is_test_model(self.wrapped) else attempt.sending()

    def _send_whole(
        self, request: MeteredRequest, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> Coroutine[Any, Any, ModelResponse]:
        return self._send(request, lambda sent: self.wrapped.request(_marked(messages, request), sent, parameters))

    async def _send(
        self, request: MeteredRequest, send: Callable[[ModelSettings], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        """Send a request until a reply is accepted, with a hold for each attempt."""
        while True:
            attempt = await request.reserve()
            try:
                with self._sending(attempt):
                    reply = await send(self._settings_for(request, attempt))
            except BaseException as error:
                request.fail(attempt, error)
                if not await request.retries_after(error, attempt):
                    raise
            else:
                if request.accepts(attempt, reply):
                    return reply

    async def _send_streaming(
        self, request: MeteredRequest, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> ModelResponse:
        """Send a request as a stream, pass its text on if the run has a reader, and return the whole reply.

        Only that reader sees a stream. The agent gets a whole reply, so it behaves as with no reader.
        """
        model, text = self.wrapped, self.conversation.text
        with streams.trying(model):
            while True:
                attempt, stream, has_events = await request.reserve(is_a_stream=True), None, False
                try:
                    with self._sending(attempt):
                        async with model.request_stream(
                            _marked(messages, request), self._settings_for(request, attempt), parameters
                        ) as stream:
                            attempt.note_stream_began()
                            async for event in stream:
                                has_events = True
                                if text:
                                    text.read(attempt.hold, event)
                    if (reply := stream.get()).state == "incomplete" or self._ended_early(attempt, reply):
                        raise _cut_off(model)
                except BaseException as error:
                    if stream:
                        settle = request.forfeit if isinstance(error, Exception) else request.close
                        settle(attempt, stream.get(), error)
                    else:
                        request.fail(attempt, error)
                    has_error_event = (
                        attempt.receipt and attempt.receipt.error and not isinstance(error, ModelHTTPError)
                    )
                    if not (has_events or has_error_event) and streams.refuses_streams(error):
                        with streams.falling_back(model, error):
                            return await self._send_whole(request, messages, parameters)
                    if not await request.retries_after(error, attempt):
                        raise
                else:
                    streams.note_stream(model, reply)
                    if request.accepts(attempt, reply):
                        return reply

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        model, conversation = self.wrapped, self.conversation
        messages, model_request_parameters = self._valid(messages, model_request_parameters)
        quote = self._quote(conversation, messages, model_settings, model_request_parameters)
        quote.can_ask_again = False  # Some ways of streaming can, but which this is cannot be seen from here.
        request = MeteredRequest(conversation, quote, self._limits.cut_stream, successors=self.successors)
        self._limits.cut_stream = None
        if conversation.text:
            conversation.text.begin(messages)

        # The stream's reader can make any call while it is open.
        readers = (asyncio.current_task(), conversation.owner, *(it.task for it in conversation.caller.tries[-1:]))
        async with AsyncExitStack() as stack:
            while True:
                attempt = await request.reserve(tuple(filter(None, readers)), is_a_stream=True)
                try:
                    sent, settings = _marked(messages, request), self._settings_for(request, attempt)
                    with self._sending(attempt):
                        opening = model.request_stream(sent, settings, model_request_parameters, run_context)
                        stream = await stack.enter_async_context(opening)
                    break
                except BaseException as error:
                    request.fail(attempt, error)
                    if not await request.retries_after(error, attempt):
                        raise
            attempt.note_stream_began()
            was_closed = streams.watch_for_closing(stream)
            if attempt.slot:  # Its reader may ask the same model.
                attempt.slot.end()
            try:
                yield stream
            except BaseException as error:  # Not sent again: its reader has had part of it.
                if isinstance(error, ModelAPIError) and not was_closed():
                    request.forfeit(attempt, stream.get(), error)
                else:
                    request.close(attempt, stream.get())
                raise
            reply = stream.get()
            is_partial = reply.state == "incomplete" or self._ended_early(attempt, reply)
            # An agent reads to the end unless it is interrupted. A direct reader may simply leave.
            has_left = reply.state == "incomplete" and conversation.owner is None
            if reply.state == "interrupted" or has_left or (is_partial and was_closed()):
                request.close(attempt, reply)
            elif is_partial:
                request.forfeit(attempt, reply)
                raise _cut_off(model)
            elif not request.accepts(attempt, reply):
                conversation.has_cut_stream = True
                if conversation.owner is None:
                    conversation.raise_if_stream_was_cut()
                # Only an agent can discard what was streamed and ask again, so this is left for its governor.
                self._limits.cut_stream = request.retries

    def _ended_early(self, attempt: Attempt, reply: ModelResponse) -> bool:
        """Whether a stream was closed cleanly midway, which can pass for a complete reply."""
        if attempt.receipt and attempt.receipt.is_cut_off:
            return True
        is_doubtful = reply.finish_reason is None or reply.usage.unmeasured_requests > 0
        has_reason = "finish_reason" in (reply.provider_details or {})
        return self._limits.quirks.gives_finish_reason and is_doubtful and not has_reason

    async def batch_encode(self, request: Any) -> NoReturn:
        refuse_batches()

    async def batch_create(self, requests: Any) -> NoReturn:
        refuse_batches()


def _marked(messages: list[ModelMessage], request: MeteredRequest) -> list[ModelMessage]:
    """Return the messages to send, with the breakpoints that we add."""
    return request.quote.cache.marked(messages) if request.quote.cache else messages


def _cut_off(model: Model) -> ModelConnectionError:
    return ModelConnectionError(model.model_name, "The stream ended before the reply did.", in_stream=True)


def refuse_batches() -> NoReturn:
    """Raise `ConfigurationError` for a batch request, whose bill can outlive the run."""
    raise ConfigurationError("A batch is billed after the run that sent it may have ended. Remove BatchModelRequests.")
