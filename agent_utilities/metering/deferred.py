"""Puts an agent's deferred tool calls to a person: those that need approval, and those that need a result."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.messages import ToolCallPart

from agent_utilities.gateway import approvals
from agent_utilities.metering import effects
from agent_utilities.metering.tool_attempts import ToolAttempt, ToolAttempts
from agent_utilities.metering.tool_limits import limits_of
from agent_utilities.metering.tool_runner import ToolRunner
from agent_utilities.models.errors import BudgetExceeded, GatewayError, LeftPending, StoreFailed
from agent_utilities.models.text import as_json
from agent_utilities.resume.turns import ToolJournal
from agent_utilities.writes.identity import tool_key

_DENIALS = (GatewayError, LeftPending, BudgetExceeded, StoreFailed)


def is_declared_in(output_type: Any) -> bool:
    """Whether `DeferredToolRequests` is among an agent's output types."""
    members = output_type if isinstance(output_type, Sequence) else get_args(output_type)
    return output_type is DeferredToolRequests or any(map(is_declared_in, members))


class DeferredCalls:
    """Settles the deferred tool calls of one agent run, or leaves them pending."""

    def __init__(self, runner: ToolRunner, attempts: ToolAttempts, journal: ToolJournal | None) -> None:
        self._runner, self._attempts, self._journal = runner, attempts, journal

    async def settle(self, ctx: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
        """Ask about each call. One that is left pending fails, and the agent stops before its next request."""
        results = DeferredToolResults()
        for call in requests.approvals:
            arguments = requests.validated_args.get(call.tool_call_id)
            results.approvals[call.tool_call_id] = await self._approval_of(ctx, call, arguments)
        for call in requests.calls:
            try:
                result: Any = await self._result_of(ctx, call, requests.metadata.get(call.tool_call_id))
            except ToolFailed as failure:
                result = failure
            results.calls[call.tool_call_id] = result
        return requests.build_results(approvals=results.approvals, calls=results.calls)

    async def around(self, ctx: RunContext[Any], call: ToolCallPart, run: Callable[[], Awaitable[Any]]) -> Any:
        """Run a tool call, unless what a person was asked about it in an earlier run takes its place."""
        for earlier in self._journal.asked_about(self._attempts.as_written(call)) if self._journal else ():
            if earlier.kind == "question":  # Its tool may have acted before it deferred the call.
                return await self._result_of(ctx, call, earlier.details["metadata"])
            if (earlier.status == "refused" or earlier.given is not None) and not ctx.tool_call_approved:
                raise ApprovalRequired  # With other deps, its tool might not ask again.
        try:
            return await run()
        except CallDeferred as deferral:
            if not ctx.tool_call_approved:
                raise
            return await self._result_of(ctx, call, deferral.metadata)  # pydantic-ai asks its handlers only once.

    async def _approval_of(
        self, ctx: RunContext[Any], call: ToolCallPart, validated: dict[str, Any] | None
    ) -> ToolApproved | ToolDenied:
        if self._journal and self._journal.is_finished(call):
            return ToolApproved()  # It is answered from the journal, and does not run.
        attempt = self._attempts.attempt_for(call)
        if attempt.status is None:
            try:
                return ToolApproved(override_args=await self._ask_for_approval(ctx, attempt, validated))
            except _DENIALS as denial:
                self._runner.refuse(attempt, denial)
        return ToolDenied(attempt.text)

    async def _ask_for_approval(
        self, ctx: RunContext[Any], attempt: ToolAttempt, validated: dict[str, Any] | None
    ) -> dict[str, Any] | None:
        """Raise unless the call could run and is approved. Return its arguments if they were edited."""
        name, tool_manager = attempt.call.tool_name, ctx.tool_manager
        definition = tool_manager.get_tool_def(name) if tool_manager else None
        effect, limits = (effects.effect_of(definition), limits_of(definition)) if definition else (None, None)
        caller = self._runner.caller_for(ctx, attempt, effect)
        await self._runner.check(caller, attempt, attempt.args if validated is None else validated)
        if effect == "write" and not attempt.was_deferred:
            caller.run.writes.require_room(caller)
        if limits and not caller.run.writes.has_made(tool_key(name, attempt.args)):
            limits.require_a_call_left(name, caller)
        edited = await approvals.ask_about_call(
            caller,
            name,
            as_json(attempt.args),
            cost=(limits and limits.cost_usd) or caller.max_usd,
            schema=as_json(definition.parameters_json_schema) if definition else None,
            validate=partial(_validated, ctx, attempt.call),
        )
        if edited is None or edited == attempt.args:
            return None
        self._attempts.edit(attempt, edited)
        return edited

    async def _result_of(self, ctx: RunContext[Any], call: ToolCallPart, metadata: Any) -> ToolReturn[Any]:
        """Return the result that a person gives for a call, or raise `ToolFailed`."""
        attempt = self._attempts.attempt_for(call)
        if attempt.status is None:
            caller, arguments = self._runner.caller_for(ctx, attempt, None), as_json(attempt.args)
            try:
                result = await approvals.ask_for_result(caller, call.tool_name, arguments, as_json(metadata))
            except _DENIALS as denial:
                self._runner.refuse(attempt, denial)
            else:
                self._attempts.end(attempt, "ok", result)
                return ToolReturn(result)
        raise ToolFailed(attempt.text)


async def _validated(ctx: RunContext[Any], call: ToolCallPart, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return edited arguments if the tool's own validators take them, and otherwise raise `ValueError`."""
    assert ctx.tool_manager is not None
    edited = replace(call, args=arguments)
    try:
        await ctx.tool_manager.validate_tool_call(edited, approved=True, wrap_validation_errors=False)
    except (ModelRetry, ToolFailed) as refusal:
        raise ValueError(refusal.message) from refusal
    return arguments
