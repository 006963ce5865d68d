"""The capability that puts one agent run under the ledger."""

from functools import partial
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RetryModelRequest,
    RunContext,
    ToolDefinition,
    UnexpectedModelBehavior,
    UserError,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    WrapModelRequestHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset

from agent_utilities.graph.state import Payloads
from agent_utilities.metering.call_ids import CallIds
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.deferred import DeferredCalls
from agent_utilities.metering.effects import refuse_sampling
from agent_utilities.metering.estimate import texts_of
from agent_utilities.metering.model import meter
from agent_utilities.metering.old_turns import OldTurns, TurnsGaveWay
from agent_utilities.metering.paging import Paging, PagingOffer, with_current_prompt
from agent_utilities.metering.surrogates import ValidMessages, valid_parameters
from agent_utilities.metering.tool_attempts import ToolAttempts
from agent_utilities.metering.tool_runner import ToolRunner
from agent_utilities.metering.truncation import Truncator
from agent_utilities.models.events import TurnsDropped
from agent_utilities.models.printing import valid_unicode
from agent_utilities.resume.turns import ToolJournal, Turns


class Governor(AbstractCapability[Any]):
    """Meters each model attempt and tool call, keeps requests valid and under the input limit, and notices repeats."""

    def __init__(
        self, conversation: Conversation, agent_name: str | None, payloads: Payloads, journal: ToolJournal | None = None
    ) -> None:
        self.is_new = True
        """Whether its agent run has yet to start. A second copy of our patch then adds no other governor."""
        self.paging: Paging | None = None
        """The paging tool's capability, if this one is to stand in for it."""
        self._caller = caller = conversation.caller
        self._conversation = conversation
        self._attempts = ToolAttempts(self._conversation, agent_name or caller.step_id)
        self._runner = ToolRunner(caller, self._attempts, journal)
        self._deferred = (
            None if conversation.returns_deferred_calls else DeferredCalls(self._runner, self._attempts, journal)
        )
        self._payloads, self._offer = payloads, PagingOffer(payloads)
        old_turns = None
        if numbers := caller.run.turn_numbers:
            old_turns = OldTurns(numbers, lambda count: caller.emit(TurnsDropped(caller.step_id, count)))
        self._truncator = Truncator(payloads, caller.run.guards.per_request_input_tokens_limit, old_turns)
        conversation.shorten = self._truncator.shorten
        self._valid = ValidMessages()
        self._call_ids: CallIds | None = None
        self._repeats = caller.run.guards.repeat_detector()
        self._checked_tools: set[str] = set()
        self._metered: tuple[Model, Model] | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # To see the model and the tools that are really used.

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return self.paging.get_wrapper_toolset(toolset) if self.paging else None

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        request = request_context
        self._conversation.has_cut_stream = False
        last_turn = self._attempts.end_turn(ctx.messages[-1:])
        with self._caller.reporting_denial("model", request.model.model_name):
            self._caller.ledger.require()
        if self._runner.left_pending:
            raise self._runner.left_pending
        self._check_toolsets(ctx)
        if note := "\n".join(filter(None, [self._runner.take_note(), self._repeats.observe(last_turn)])):
            self._truncator.add_note(request.messages, valid_unicode(note))

        conversation, truncator = self._conversation, self._truncator
        self._call_ids = self._call_ids or CallIds(ctx.messages)
        parameters = valid_parameters(request.model_request_parameters)
        messages = truncator.fit(self._valid.view(request.messages), parameters, conversation.estimator)
        parameters = self._offer.apply(parameters, request.model)
        conversation.has_just_made_room = truncator.has_just_made_room
        conversation.has_edits |= truncator.has_just_made_room or self._offer.came_midway
        if self._metered is None or self._metered[0] is not request.model:
            self._metered = request.model, meter(request.model, conversation)
        request.model, request.messages, request.model_request_parameters = self._metered[1], messages, parameters
        return request

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if self._conversation.has_cut_stream:
            raise RetryModelRequest
        self._payloads.note_reply()
        if self._call_ids:
            response = self._call_ids.made_distinct(response)
        self._attempts.expect(response, request_context.model_request_parameters)
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        raise RetryModelRequest if isinstance(error, TurnsGaveWay) else error

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        run = partial(self._runner.run, ctx, call, tool_def, args, lambda: handler(args))
        return await (self._deferred.around(ctx, call, run) if self._deferred else run())

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Put to a person the calls that no handler of the agent's own has settled."""
        return await self._deferred.settle(ctx, requests) if self._deferred else None

    def close(self, error: BaseException | None) -> None:
        """Finish the agent run's records. Raise `ReplyCut` if it ended on a streamed reply that our cap cut."""
        self._attempts.close(error)
        if isinstance(error, Exception) and self._conversation.text:
            self._conversation.text.withdraw_answer()
        # `run_stream` cannot ask again, and says so with a `UserError`.
        if error is None or isinstance(error, UserError):
            self._conversation.raise_if_stream_was_cut()

    def _check_toolsets(self, ctx: RunContext[Any]) -> None:
        """Refuse toolsets that could spend unmetered.

        It checks again whenever there are new tools, since toolsets can be made as the agent runs.
        """
        manager = ctx.tool_manager
        if manager and manager.tools and not self._checked_tools.issuperset(manager.tools):
            self._checked_tools.update(manager.tools)
            manager.toolset.apply(refuse_sampling)


class JournallingGovernor(Governor):
    """A governor that also journals the agent's turns and restores them on a resume, for a run with a store.

    It is a class of its own, since every hook costs time even when it does nothing.
    """

    def __init__(self, conversation: Conversation, agent_name: str | None, payloads: Payloads, turns: Turns) -> None:
        self._turns, self._tools = turns, ToolJournal(conversation.caller, turns)
        super().__init__(conversation, agent_name, payloads, self._tools)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        if not self._turns.has_begun and (reply := self._restore(ctx, request_context)):
            return reply
        reply = await handler(request_context)
        if reply.state == "complete":
            await self._turns.keep(ctx.messages, reply, ctx.run_id or "", self._conversation.estimator.measure())
        return reply

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, UnexpectedModelBehavior):
            self._turns.reject()
        super().close(error)

    def _restore(self, ctx: RunContext[Any], request: ModelRequestContext) -> ModelResponse | None:
        """Put an earlier run's history in place, and answer the first request with its last reply."""
        parameters = request.model_request_parameters
        earlier = self._turns.begin(partial(texts_of, request.messages, parameters), request.model.model_id, ctx)
        if earlier is None:
            return None
        reply = earlier.pop()
        assert isinstance(reply, ModelResponse)
        ctx.messages[:] = earlier = with_current_prompt(earlier, request.messages)
        self._conversation.earlier = self._turns.measure
        # The reply may page through what was cut.
        self._truncator.fit(self._valid.view(earlier), parameters, self._conversation.estimator)
        self._offer.note_pages_in(earlier)
        self._payloads.note_reply()
        self._offer.note_pages_in([reply])
        self._conversation.has_edits = True  # Our notes are gone, and room may be made otherwise.
        self._attempts.expect(reply, parameters)
        self._attempts.pass_over(self._tools.is_finished)
        return reply
