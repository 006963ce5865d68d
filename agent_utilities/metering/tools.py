"""Counts, times and records tool calls."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.exceptions import SkipToolExecution, ToolFailedError, ToolRetriesExceeded, ToolRetryError
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturn, ToolReturnPart
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.metering.contents import split_result
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.scope import RunningTool, Scope, current_scope
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.events import ToolCallEnded, ToolCallStarted
from agent_utilities.models.result import ToolStatus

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


class ToolAttempts:
    """The tool calls of one agent run.

    A reply's calls are counted together and in its order, when the first is about to run or the turn ends. That
    takes in malformed and unknown calls, which reach no tool, and leaves out those that a final output made moot.
    """

    def __init__(self, conversation: Conversation, agent_name: str) -> None:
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

    async def run(self, call: ToolCallPart, tool: Callable[[], Awaitable[Any]]) -> Any:
        """A denial reaches the agent as a failed call, since an exception would cancel the calls beside it."""
        self._conversation.raise_if_stream_was_cut()
        self._admit_expected()
        attempt = self._find(call.tool_call_id) or self._admit(call)
        ledger, seconds = self._scope.ledger, self._scope.run.guards.tool_timeout_seconds
        if attempt.status == "denied":
            raise ToolFailed(attempt.text)
        if ledger.is_closed:  # It was admitted with its reply, and has been queued since, out of cancellation's reach.
            ledger.raise_if_stopped()
        attempt.started_at = ledger.clock()
        timer = asyncio.timeout(seconds) if seconds else None  # The deadline needs none: it cancels the whole step.
        outer, running = current_scope.get(), RunningTool()
        within = (*(outer or self._scope).within, running)
        current_scope.set(Scope(self._scope.run, self._scope.step_id, ledger, within, asyncio.current_task()))
        try:
            result = await (_within(timer, tool) if timer else tool())
        except (ApprovalRequired, CallDeferred):
            attempt.started_at = None  # It may yet run, as this same attempt.
            raise
        except SkipToolExecution as skip:  # A hook answered in the tool's place.
            self._end(attempt, "ok", skip.result)
            raise
        except BaseException as error:
            running.is_cut_off = True  # Its thread, if it has one, may still be going.
            if timer and timer.expired() and isinstance(error, TimeoutError):
                self._end(attempt, "timeout", f"Timed out after {seconds:g} seconds.")
                raise ToolFailed(attempt.text) from None
            cause = error.__cause__ if isinstance(error, _REPORTS) and error.__cause__ else error
            self._end(attempt, self._status_of(cause), f"{type(cause).__name__}: {cause}".removesuffix(": "))
            if isinstance(error, Exception) and ledger.stop:
                raise ToolFailed(attempt.text) from error
            if isinstance(error, SystemExit):  # In a task, it would take the event loop down.
                raise RuntimeError(f"Tool {call.tool_name!r} called sys.exit({error.code!r}).") from error
            raise
        finally:
            current_scope.set(outer)
        self._end(attempt, "ok", result.return_value if isinstance(result, ToolReturn) else result)
        return result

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
        if isinstance(error, BudgetExceeded):
            return "interrupted"
        # This is how pydantic-ai reports a tool's own timeout.
        return "timeout" if isinstance(error, ModelRetry) and isinstance(error.__context__, TimeoutError) else "error"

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


async def _within(timer: asyncio.Timeout, tool: Callable[[], Awaitable[Any]]) -> Any:
    async with timer:
        return await tool()


def _arguments(call: ToolCallPart) -> Any:
    try:
        return call.args_as_dict(raise_if_invalid=True)
    except (ValueError, AssertionError):
        return call.args
