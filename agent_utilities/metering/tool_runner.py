"""Runs a tool call under its timeout, its declared effect and its approval."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Literal

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolDefinition, ToolDenied, ToolFailed
from pydantic_ai.exceptions import SkipToolExecution, ToolFailedError, ToolRetriesExceeded, ToolRetryError
from pydantic_ai.messages import ToolCallPart, ToolReturn

from agent_utilities.gateway import approvals
from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.gateway.doubts import causes
from agent_utilities.metering.effects import effect_of, timed_out, was_cut_off
from agent_utilities.metering.scope import Scope, current_scope
from agent_utilities.metering.tool_journal import ToolJournal
from agent_utilities.metering.tools import Attempt, ToolAttempts
from agent_utilities.models.errors import AmbiguousWrite, BudgetExceeded, GatewayError, LeftPending, StoreFailed
from agent_utilities.models.external import Effect
from agent_utilities.models.result import ToolStatus
from agent_utilities.models.text import as_json, digest
from agent_utilities.models.units import Unit
from agent_utilities.store.encoding.identity import traits_of

_Tool = Callable[[], Awaitable[Any]]

# What pydantic-ai raises from a tool's `ModelRetry` or `ToolFailed`.
_REPORTS = (ToolRetryError, ToolFailedError, ToolRetriesExceeded)
_HOLD_UPS = (BudgetExceeded, LeftPending, AmbiguousWrite, StoreFailed)


class ToolRunner:
    def __init__(self, scope: Scope, attempts: ToolAttempts, journal: ToolJournal | None) -> None:
        self.left_pending: LeftPending | None = None
        """Why the agent cannot go on past this turn."""
        self._scope, self._attempts, self._journal = scope, attempts, journal
        self._replayed: tuple[str, ...] = ()

    async def run(
        self, ctx: RunContext[Any], call: ToolCallPart, definition: ToolDefinition, args: dict[str, Any], tool: _Tool
    ) -> Any:
        """A denial reaches the agent as a failed call, since an exception would cancel the calls beside it."""
        journal = self._journal
        if journal and journal.is_finished(call):
            return journal.answer_of(call)
        attempt, scope, unit = self._attempts.attempt_for(call), self._scope, journal.enter(call) if journal else None
        ledger, writes, seconds = scope.ledger, scope.run.session.writes, scope.run.guards.tool_timeout_seconds
        attempt.reached = "execution"
        if attempt.status == "denied":
            if scope.run.tracing:
                scope.run.tracing.note_denied_tool()
            raise ToolFailed(attempt.text)
        await ledger.keep_pace("tool", scope.within)
        if ledger.is_closed:  # It was admitted with its reply, and has been queued since, out of cancellation's reach.
            ledger.raise_if_stopped()
        action = self._action_of(ctx, attempt, args, effect_of(definition), definition.description)
        if journal and unit and action.effect is None and journal.recall.was_cut_off_unseen(unit):
            writes.bar_cut_off(action)
            journal.barred(call, sorted(action.keys))
        timer = asyncio.timeout(seconds) if seconds else None  # The deadline needs none: it cancels the whole step.
        try:
            if journal and unit and action.effect is None and (twin := journal.twin_of(call, unit)):
                [result], action.replayed = twin, (action.summary,)
            elif action.effect == "write":
                result = await writes.declare(
                    self._caller(unit), action, lambda: self._execute(attempt, action, unit, timer, tool)
                )
            else:
                if writes.bars_anything:
                    await writes.check(self._caller(unit), action)
                result = await self._execute(attempt, action, unit, timer, tool)
        except (ApprovalRequired, CallDeferred):
            attempt.started_at, attempt.was_deferred = None, True  # It may yet run, as this same attempt.
            if journal:
                journal.gave_way(call)
            raise
        except SkipToolExecution as skip:  # A hook answered in the tool's place.
            self._attempts.end(attempt, "ok", skip.result)
            if journal:
                journal.returned(call, skip.result)
            raise
        except BaseException as error:
            has_expired = bool(timer and timer.expired() and isinstance(error, TimeoutError))
            for_the_model = await self._failed(attempt, action, unit, error, has_expired=has_expired)
            if journal:
                self._journal_failure(journal, attempt, action, error, for_the_model)
            if for_the_model:
                raise ToolFailed(for_the_model) from error
            if isinstance(error, SystemExit):  # In a task, it would take the event loop down.
                raise RuntimeError(f"Tool {call.tool_name!r} called sys.exit({error.code!r}).") from error
            raise
        self._replayed += action.replayed
        status: ToolStatus = "replayed" if attempt.started_at is None else "ok"
        self._attempts.end(attempt, status, result.return_value if isinstance(result, ToolReturn) else result)
        if journal:
            journal.returned(call, result)
        return result

    def take_note(self) -> str | None:
        """What the model must know of the turn's results."""
        if not self._replayed:
            return None
        replayed, self._replayed = self._replayed, ()
        return (
            f"Note: this had been done earlier, so it was not done again and you were given the earlier answer: "
            f"{'; '.join(replayed)}. If it must be done a second time, make the same call again."
        )

    async def decide(
        self, ctx: RunContext[Any], call: ToolCallPart, args: dict[str, Any] | None
    ) -> Literal[True] | ToolDenied:
        """Ask about a call that needs approval."""
        journal = self._journal
        if journal and journal.is_finished(call):
            return True  # It is answered from the journal, and does not run.
        attempt, caller = self._attempts.attempt_for(call), self._caller(journal.enter(call) if journal else None)
        if attempt.status is None:
            tools = ctx.tool_manager.tools if ctx.tool_manager else None
            effect = effect_of(tools[call.tool_name].tool_def) if tools and call.tool_name in tools else None
            action = self._action_of(ctx, attempt, attempt.args if args is None else args, effect)
            try:
                await caller.session.writes.check(caller, action)
                if effect == "write" and not attempt.was_deferred:
                    caller.session.writes.require_room(caller)
                summary = f"Call the tool {call.tool_name!r}"
                await approvals.ask(caller, summary, call.tool_name, cost=caller.max_usd, details=as_json(attempt.args))
                return True
            except (GatewayError, LeftPending, BudgetExceeded, StoreFailed) as denial:
                self.left_pending = denial if isinstance(denial, LeftPending) else self.left_pending
                self._attempts.end(attempt, "denied", str(denial), denial)
        return ToolDenied(attempt.text)

    async def _execute(
        self, attempt: Attempt, action: Action, unit: Unit | None, timer: asyncio.Timeout | None, tool: _Tool
    ) -> Any:
        outer, scope = current_scope.get(), self._scope
        if self._journal:
            await self._journal.begin(attempt.call)
        attempt.started_at = scope.ledger.clock()
        within = (*(outer or scope).within, action)
        current_scope.set(Scope(scope.run, scope.step_id, scope.ledger, unit, within, asyncio.current_task()))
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
        self, attempt: Attempt, action: Action, unit: Unit | None, error: BaseException, *, has_expired: bool
    ) -> str | None:
        """Record a failure. Gives what to tell the model, or None if the error is to go its own way."""
        scope, writes = self._scope, self._scope.run.session.writes
        if attempt.started_at is None:
            self._attempts.end(attempt, "denied" if isinstance(error, Exception) else "interrupted", str(error), error)
            self.left_pending = error if isinstance(error, LeftPending) else self.left_pending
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
            attempt.is_barred = True
        self._attempts.end(attempt, status, text, ours or cause)

        if not isinstance(error, Exception):
            return None
        if isinstance(ours, LeftPending):
            self.left_pending = ours
        elif not isinstance(ours, AmbiguousWrite) and (fate := await writes.explain(self._caller(unit), action)):
            return f"{text}\n{fate}"
        is_ours = isinstance(ours, LeftPending) or (ours and not is_reported)
        return text if has_expired or is_ours or scope.ledger.stop or scope.ledger.fault else None

    def _journal_failure(
        self, journal: ToolJournal, attempt: Attempt, action: Action, error: BaseException, for_the_model: str | None
    ) -> None:
        """A failure that is the call's own answer is kept like one. After any other, the call is made again."""
        if attempt.started_at is None or not isinstance(error, Exception):
            return
        was_held_up = any(isinstance(it, _HOLD_UPS) for it in causes(error, implicit=True))
        is_told = for_the_model or isinstance(error, ToolRetryError | ToolFailedError)
        if is_told and not was_held_up and (attempt.is_barred or not self._scope.ledger.stop):
            journal.failed(
                attempt.call, for_the_model or attempt.text, sorted(action.keys) if attempt.is_barred else []
            )
        elif not attempt.is_barred:
            journal.gave_way(attempt.call)

    def _caller(self, unit: Unit | None) -> Caller:
        return replace(self._scope.caller(), within=(current_scope.get() or self._scope).within, unit=unit)

    def _status_of(self, error: BaseException) -> ToolStatus:
        if isinstance(error, asyncio.CancelledError):
            stop = self._scope.ledger.stop
            return "timeout" if stop and self._scope.ledger.seconds_left == 0 else "interrupted"
        if isinstance(error, BudgetExceeded | LeftPending | StoreFailed):
            return "interrupted"
        return "timeout" if timed_out(error) else "error"

    def _action_of(
        self,
        ctx: RunContext[Any],
        attempt: Attempt,
        valid_args: Any,
        effect: Effect | None,
        description: str | None = None,
    ) -> Action:
        name, deps, run = attempt.call.tool_name, ctx.deps, self._scope.run
        return Action(
            f"The tool {name!r}",
            # Validated arguments are the same however a model spells them, but the tool can change them.
            identities=lambda: [("tool", name, attempt.args), ("tool", name, valid_args)],
            details=attempt.args,
            particulars=lambda: (description, digest(traits_of(deps, run.deps) if run.record else deps)),
            places=lambda: [("tool", name)],
            stand_in=lambda given, note: note if given is None else given,
            is_approved=ctx.tool_call_approved,
            effect=effect,
            is_a_tool=True,
            is_counted=attempt.was_deferred,
        )
