"""Counts and records tool calls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolRetriesExceeded
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.estimate import split_result
from agent_utilities.models.errors import BudgetExceeded, cause_of
from agent_utilities.models.events import ToolCallEdited, ToolCallEnded, ToolCallStarted
from agent_utilities.models.result import ToolStatus
from agent_utilities.models.text import digest
from agent_utilities.store.codec.identity import traits_of
from agent_utilities.writes.identity import tool_key
from agent_utilities.writes.log import Work, WriteLog
from agent_utilities.writes.tries import Labels

# The status of a call that never reached its tool, by what the model was told of it.
_STATUS_OF_OUTCOME: dict[str, ToolStatus] = {"success": "ok", "failed": "error", "retried": "error", "denied": "denied"}


@dataclass(slots=True)
class ToolAttempt:
    """One tool call that a model has asked for, and how far it has got."""

    id: int
    call: ToolCallPart
    args: Any
    started_at: float | None = None
    status: ToolStatus | None = None
    text: str = ""
    was_deferred: bool = False
    is_edited: bool = False
    """Whether a person has put `args` in place of those of `call`."""
    reached: Literal["nothing", "validation", "execution"] = "nothing"
    is_barred: bool = False
    """Whether it was cut off, and so is not to be made again at once."""


class ToolAttempts:
    """The tool calls of one agent run.

    A reply's calls are counted together and in its order, when the first is about to run or the turn ends. That
    takes in malformed and unknown calls, which reach no tool, and leaves out those that a final output made moot.
    """

    def __init__(self, conversation: Conversation, agent_name: str) -> None:
        self._conversation = conversation
        self._caller = conversation.caller
        self._agent_name = agent_name
        self._expected: list[ToolCallPart] = []
        self._offered: Sequence[ToolDefinition] = ()
        self._has_output = False
        self.turn_number = 0
        self._turn: list[ToolAttempt] = []
        self._failure: BaseException | None = None

    def expect(self, reply: ModelResponse, parameters: ModelRequestParameters) -> None:
        """Start a turn with the tool calls in `reply`, apart from output tools. They are counted later."""
        self.turn_number += 1
        outputs = {tool.name for tool in parameters.output_tools}
        calls, self._offered = reply.tool_calls, parameters.function_tools
        self._expected = [call for call in calls if call.tool_name not in outputs]
        self._has_output = len(self._expected) < len(calls)

    def pass_over(self, is_finished: Callable[[ToolCallPart], bool]) -> None:
        """Drop the expected calls that an earlier run finished, since they are no attempts of this one."""
        self._expected = [call for call in self._expected if not is_finished(call)]

    def attempt_for(self, call: ToolCallPart) -> ToolAttempt:
        """Return the attempt for `call`, after counting the turn's calls if that has not been done."""
        self._conversation.raise_if_stream_was_cut()
        self._admit_expected()
        return self._find(call.tool_call_id) or self._admit(call)

    def as_written(self, call: ToolCallPart) -> ToolCallPart:
        """Return a call as the model wrote it, before any edit. That is what the journal knows it by."""
        attempt = self._find(call.tool_call_id)
        return attempt.call if attempt and attempt.is_edited else call

    def edit(self, attempt: ToolAttempt, arguments: dict[str, Any]) -> None:
        """Record that a person has changed a call's arguments."""
        attempt.args, attempt.is_edited = arguments, True
        self._caller.emit(ToolCallEdited(self._caller.step_id, attempt.id, arguments))

    def unfinished(self, tool_name: str) -> list[ToolAttempt]:
        """List this turn's calls of a tool that have not ended."""
        return [it for it in self._turn if it.call.tool_name == tool_name and it.status is None]

    def end(self, attempt: ToolAttempt, status: ToolStatus, result: Any, error: BaseException | None = None) -> None:
        """Record how an attempt ended, unless it has ended already."""
        if attempt.status is not None:
            return
        caller = self._caller
        attempt.status, (attempt.text, _) = status, split_result(result)
        if status == "ok":
            caller.ledger.count_tool_success()
        seconds = 0 if attempt.started_at is None else caller.ledger.clock() - attempt.started_at
        cause = cause_of(error) if error else ""
        text, reached = attempt.text, attempt.reached
        caller.emit(ToolCallEnded(caller.step_id, attempt.id, status, result, text, seconds, cause, reached))

    def end_turn(self, answers: Sequence[ModelMessage]) -> list[tuple[str, Any, str]]:
        """End the turn, accounting for calls that reached no tool. Return each call's tool, arguments and result."""
        if answers or not self._has_output:
            self._admit_expected()
        turn, self._turn, self._expected = self._turn, [], []
        for attempt in turn:
            if attempt.status is None:
                status, result = self._ending_without_tool(attempt, answers)
                if status == "error" and any(tool.name == attempt.call.tool_name for tool in self._offered):
                    attempt.reached = "validation"
                self.end(attempt, status, result)
        return [(attempt.call.tool_name, attempt.args, attempt.text) for attempt in turn]

    def close(self, error: BaseException | None) -> None:
        """End the last turn, as the agent's run ends."""
        # A malformed call that uses up the last retry ends the agent's run with no answer to it.
        if isinstance(error, ToolRetriesExceeded) and not any(attempt.started_at for attempt in self._turn):
            self._failure = error
        self.end_turn([])

    def _ending_without_tool(self, attempt: ToolAttempt, answers: Sequence[ModelMessage]) -> tuple[ToolStatus, Any]:
        for part in (part for message in answers for part in message.parts):
            if isinstance(part, ToolReturnPart) and part.tool_call_id == attempt.call.tool_call_id:
                return _STATUS_OF_OUTCOME.get(part.outcome, "interrupted"), part.content
        if self._failure:
            return "error", str(self._failure)
        return "interrupted", "The agent's run ended before the call did."

    def _find(self, call_id: str) -> ToolAttempt | None:
        for attempt in self._turn:
            if attempt.call.tool_call_id == call_id and attempt.started_at is None:
                return attempt
        return None

    def _admit_expected(self) -> None:
        expected, self._expected = self._expected, []
        for call in expected:
            self._admit(call)

    def _admit(self, call: ToolCallPart) -> ToolAttempt:
        caller = self._caller
        attempt = ToolAttempt(next(caller.run.tool_call_ids), call, _arguments(call))
        self._turn.append(attempt)
        now = caller.ledger.clock()
        try:
            caller.ledger.count("tool_calls")
            denial = None
        except (BudgetExceeded, RuntimeError) as error:
            denial = error
        name, agent = call.tool_name, self._agent_name
        caller.emit(ToolCallStarted(caller.step_id, attempt.id, agent, name, attempt.args, denial is None, now))
        if denial:
            if any(tool.name == name and tool.kind == "function" for tool in self._offered):
                attempt.reached = "validation"  # pydantic-ai goes on with it, and is then told that it failed.
            self.end(attempt, "denied", str(denial), denial)
        return attempt


def _arguments(call: ToolCallPart) -> Any:
    try:
        return call.args_as_dict(raise_if_invalid=True)
    except (ValueError, AssertionError):
        return call.args


@dataclass(slots=True)
class CallAsked:
    """Labels one tool call, and the calls of its tool beside it, so that they can be paired with earlier work."""

    attempt: ToolAttempt
    attempts: ToolAttempts
    agent: str
    """The id of the agent's run."""
    delegate: RunContext[Any] | None
    """The context of its agent, unless that is a step's own. A delegate's call is for its own prompt and deps."""
    run_deps: Any

    def labels(self) -> Labels:
        return self._of(self.attempt)

    def beside(self) -> list[Labels]:
        return [self._of(it) for it in self.attempts.unfinished(self.attempt.call.tool_name)]

    def among(self, log: WriteLog) -> Iterable[Work]:
        return log.given_up

    def _of(self, attempt: ToolAttempt) -> Labels:
        key = tool_key(attempt.call.tool_name, attempt.args)
        if ctx := self.delegate:
            key = digest([key, ctx.prompt, traits_of(ctx.deps, self.run_deps) or self.agent])
        return [key, self.agent, ""]
