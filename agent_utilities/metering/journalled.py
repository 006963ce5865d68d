"""The wrapper that journals direct requests, for `current_run().model`."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from agent_utilities.context import Caller
from agent_utilities.metering.estimate import texts_of
from agent_utilities.resume.turns import Turns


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
