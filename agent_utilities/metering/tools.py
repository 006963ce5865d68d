"""Counts, times and records tool calls."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolDefinition, ToolDenied, ToolFailed
from pydantic_ai.exceptions import SkipToolExecution, ToolFailedError, ToolRetriesExceeded, ToolRetryError
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturn, ToolReturnPart
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.gateway import approvals
from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.gateway.doubts import causes
from agent_utilities.metering.contents import split_result
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.effects import effect_of, timed_out, was_cut_off
from agent_utilities.metering.scope import Scope, current_scope
from agent_utilities.models.errors import AmbiguousWrite, BudgetExceeded, GatewayError, LeftPending
from agent_utilities.models.events import ToolCallEnded, ToolCallStarted
from agent_utilities.models.external import Effect
from agent_utilities.models.result import ToolStatus
from agent_utilities.models.text import as_json

_Tool = Callable[[], Awaitable[Any]]

_attempt_ids = itertools.count()

# What pydantic-ai raises from a tool's `ModelRetry` or `ToolFailed`.
_REPORTS = (ToolRetryError, ToolFailedError, ToolRetriesExceeded)

# For calls that never reached their tool, by what the model was told of them.
_STATUS_OF_OUTCOME: dict[str, ToolStatus] = {"success": "ok", "failed": "error", "retried": "error", "denied": "denied"}


@dataclass(slots=True)
class _Attempt:
    id: int
    call: ToolCallPart
    args: Any
    started_at: float | None = None
    status: ToolStatus | None = None
    text: str = ""
    was_deferred: bool = False

    def new_action(self, validated_args: Any, effect: Effect | None, owner: object = None) -> Action:
        # Validated arguments are the same however a model spells them, but the tool can change them.
        name = self.call.tool_name
        identities = [("tool", name, self.args), ("tool", name, validated_args)]
        return Action(
            f"The tool {name!r}",
            lambda: identities,
            self.args,
            lambda: owner,
            effect=effect,
            is_counted=self.was_deferred,
        )


class ToolAttempts:
    """The tool calls of one agent run.

    A reply's calls are counted together and in its order, when the first is about to run or the turn ends. That
    takes in malformed and unknown calls, which reach no tool, and leaves out those that a final output made moot.
    """

    def __init__(self, conversation: Conversation, agent_name: str) -> None:
        self.left_pending: LeftPending | None = None
        """Why the agent cannot go on past this turn."""
        self._conversation = conversation
        self._scope = conversation.scope
        self._agent_name = agent_name
        self._expected: list[ToolCallPart] = []
        self._has_output = False
        self._turn: list[_Attempt] = []
        self._failure: BaseException | None = None

    def expect(self, reply: ModelResponse, parameters: ModelRequestParameters) -> None:
        outputs = {tool.name for tool in parameters.output_tools}
        calls = reply.tool_calls
        self._expected = [call for call in calls if call.tool_name not in outputs]
        self._has_output = len(self._expected) < len(calls)

    async def run(
        self, ctx: RunContext[Any], call: ToolCallPart, definition: ToolDefinition, args: dict[str, Any], tool: _Tool
    ) -> Any:
        """A denial reaches the agent as a failed call, since an exception would cancel the calls beside it."""
        attempt, scope = self._attempt_for(call), self._scope
        ledger, writes, seconds = scope.ledger, scope.run.session.writes, scope.run.guards.tool_timeout_seconds
        if attempt.status == "denied":
            raise ToolFailed(attempt.text)
        if ledger.is_closed:  # It was admitted with its reply, and has been queued since, out of cancellation's reach.
            ledger.raise_if_stopped()
        action = attempt.new_action(args, effect_of(definition), owner=(id(ctx.agent), id(ctx.deps)))
        timer = asyncio.timeout(seconds) if seconds else None  # The deadline needs none: it cancels the whole step.
        try:
            if action.effect == "write":
                result = await writes.declare(
                    self._caller(), action, lambda: self._execute(attempt, action, timer, tool)
                )
            else:
                if writes.bars_anything:
                    await writes.check(self._caller(), action)
                result = await self._execute(attempt, action, timer, tool)
        except (ApprovalRequired, CallDeferred):
            attempt.started_at, attempt.was_deferred = None, True  # It may yet run, as this same attempt.
            raise
        except SkipToolExecution as skip:  # A hook answered in the tool's place.
            self._end(attempt, "ok", skip.result)
            raise
        except BaseException as error:
            has_expired = bool(timer and timer.expired() and isinstance(error, TimeoutError))
            if for_the_model := await self._failed(attempt, action, error, has_expired=has_expired):
                raise ToolFailed(for_the_model) from error
            if isinstance(error, SystemExit):  # In a task, it would take the event loop down.
                raise RuntimeError(f"Tool {call.tool_name!r} called sys.exit({error.code!r}).") from error
            raise
        self._end(attempt, "ok", result.return_value if isinstance(result, ToolReturn) else result)
        return result

    async def decide(
        self, call: ToolCallPart, args: dict[str, Any] | None, effect: Effect | None
    ) -> Literal[True] | ToolDenied:
        """Ask about a call that needs approval."""
        attempt, caller = self._attempt_for(call), self._caller()
        if attempt.status is None:
            action = attempt.new_action(attempt.args if args is None else args, effect)
            try:
                await caller.session.writes.check(caller, action)
                if effect == "write" and not attempt.was_deferred:
                    caller.session.writes.require_room(caller)
                summary = f"Call the tool {call.tool_name!r}"
                await approvals.ask(caller, summary, call.tool_name, cost=caller.max_usd, details=as_json(attempt.args))
                return True
            except (GatewayError, LeftPending, BudgetExceeded) as denial:
                self.left_pending = denial if isinstance(denial, LeftPending) else self.left_pending
                self._end(attempt, "denied", str(denial))
        return ToolDenied(attempt.text)

    def end_turn(self, answers: Sequence[ModelMessage]) -> list[tuple[str, Any, str]]:
        """Account for the calls that reached no tool. Gives each call's tool, arguments and result."""
        if answers or not self._has_output:
            self._admit_expected()
        turn, self._turn, self._expected = self._turn, [], []
        for attempt in turn:
            if attempt.status is None:
                self._end(attempt, *self._ending_without_tool(attempt, answers))
        return [(attempt.call.tool_name, attempt.args, attempt.text) for attempt in turn]

    def close(self, error: BaseException | None) -> None:
        # A malformed call that uses up the last retry ends the agent's run with no answer to it.
        if isinstance(error, ToolRetriesExceeded) and not any(attempt.started_at for attempt in self._turn):
            self._failure = error
        self.end_turn([])

    async def _execute(self, attempt: _Attempt, action: Action, timer: asyncio.Timeout | None, tool: _Tool) -> Any:
        outer, scope = current_scope.get(), self._scope
        attempt.started_at = scope.ledger.clock()
        within = (*(outer or scope).within, action)
        current_scope.set(Scope(scope.run, scope.step_id, scope.ledger, within, asyncio.current_task()))
        try:
            if timer is None:
                return await tool()
            async with timer:
                return await tool()
        except BaseException:
            action.has_failed = True  # Its thread, if it has one, may still be going.
            raise
        finally:
            current_scope.set(outer)

    async def _failed(
        self, attempt: _Attempt, action: Action, error: BaseException, *, has_expired: bool
    ) -> str | None:
        """Record a failure. Gives what to tell the model, or None if the error is to go its own way."""
        scope, writes = self._scope, self._scope.run.session.writes
        if attempt.started_at is None:
            self._end(attempt, "denied" if isinstance(error, Exception) else "interrupted", str(error))
            return attempt.text if isinstance(error, Exception) else None

        cause = error.__cause__ if isinstance(error, _REPORTS) and error.__cause__ else error
        is_reported = isinstance(cause, ModelRetry | ToolFailed)
        # An SDK wraps what its client raises.
        ours = next((it for it in causes(cause) if isinstance(it, GatewayError | LeftPending)), None)
        status: ToolStatus
        if has_expired:
            status, text = "timeout", f"Timed out after {scope.run.guards.tool_timeout_seconds:g} seconds."
        else:
            shown = cause if is_reported else ours or cause
            status, text = self._status_of(shown), f"{type(shown).__name__}: {shown}".removesuffix(": ")
        if action.effect is None and (has_expired or was_cut_off(cause)) and not action.was_only_waiting(error):
            writes.bar_cut_off(action)
        self._end(attempt, status, text)

        if not isinstance(error, Exception):
            return None
        if isinstance(ours, LeftPending):
            self.left_pending = ours
        elif not isinstance(ours, AmbiguousWrite) and (fate := await writes.explain(self._caller(), action)):
            return f"{text}\n{fate}"
        is_ours = isinstance(ours, LeftPending) or (ours and not is_reported)
        return text if has_expired or is_ours or scope.ledger.stop else None

    def _caller(self) -> Caller:
        return replace(self._scope.caller(), within=(current_scope.get() or self._scope).within)

    def _attempt_for(self, call: ToolCallPart) -> _Attempt:
        self._conversation.raise_if_stream_was_cut()
        self._admit_expected()
        return self._find(call.tool_call_id) or self._admit(call)

    def _ending_without_tool(self, attempt: _Attempt, answers: Sequence[ModelMessage]) -> tuple[ToolStatus, Any]:
        for part in (part for message in answers for part in message.parts):
            if isinstance(part, ToolReturnPart) and part.tool_call_id == attempt.call.tool_call_id:
                return _STATUS_OF_OUTCOME.get(part.outcome, "interrupted"), part.content
        if self._failure:
            return "error", str(self._failure)
        return "interrupted", "The agent's run ended before the call did."

    def _status_of(self, error: BaseException) -> ToolStatus:
        if isinstance(error, asyncio.CancelledError):
            stop = self._scope.ledger.stop
            return "timeout" if stop and self._scope.ledger.seconds_left == 0 else "interrupted"
        if isinstance(error, BudgetExceeded | LeftPending):
            return "interrupted"
        return "timeout" if timed_out(error) else "error"

    def _find(self, call_id: str) -> _Attempt | None:
        for attempt in self._turn:
            if attempt.call.tool_call_id == call_id and attempt.started_at is None:
                return attempt
        return None

    def _admit_expected(self) -> None:
        expected, self._expected = self._expected, []
        for call in expected:
            self._admit(call)

    def _admit(self, call: ToolCallPart) -> _Attempt:
        scope = self._scope
        attempt = _Attempt(next(_attempt_ids), call, _arguments(call))
        self._turn.append(attempt)
        now = scope.ledger.clock()
        scope.run.emit(ToolCallStarted(scope.step_id, attempt.id, self._agent_name, call.tool_name, attempt.args, now))
        try:
            scope.ledger.count("tool_calls")
        except (BudgetExceeded, RuntimeError) as denial:
            self._end(attempt, "denied", str(denial))
        return attempt

    def _end(self, attempt: _Attempt, status: ToolStatus, result: Any) -> None:
        if attempt.status is not None:
            return
        scope = self._scope
        attempt.status, (attempt.text, _) = status, split_result(result)
        if status == "ok":
            scope.ledger.count_tool_success()
        seconds = 0 if attempt.started_at is None else scope.ledger.clock() - attempt.started_at
        scope.run.emit(ToolCallEnded(scope.step_id, attempt.id, status, result, attempt.text, seconds))


def _arguments(call: ToolCallPart) -> Any:
    try:
        return call.args_as_dict(raise_if_invalid=True)
    except (ValueError, AssertionError):
        return call.args
