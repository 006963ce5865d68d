"""Runs a tool call under its timeout, its limits and its declared effect."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolDefinition, ToolFailed
from pydantic_ai.exceptions import SkipToolExecution, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart, ToolReturn

from agent_utilities.context import Caller, current_caller
from agent_utilities.metering import effects
from agent_utilities.metering.tool_attempts import CallAsked, ToolAttempt, ToolAttempts
from agent_utilities.metering.tool_limits import LimitedCall, limits_of
from agent_utilities.models.errors import (
    AmbiguousWrite,
    BudgetExceeded,
    GatewayError,
    LeftPending,
    StoreFailed,
    causes,
    was_blocked,
)
from agent_utilities.models.external import Effect
from agent_utilities.models.nodes import path_of
from agent_utilities.models.result import ToolStatus
from agent_utilities.models.text import as_text, digest
from agent_utilities.resume.replay import BARRED
from agent_utilities.resume.turns import ToolJournal
from agent_utilities.store.codec.classes import restored
from agent_utilities.writes import declared
from agent_utilities.writes.identity import tool_key
from agent_utilities.writes.tries import Outgoing, Try

_Tool = Callable[[], Awaitable[Any]]


class ToolRunner:
    """Runs the tool calls of one agent run, and records how each ends."""

    def __init__(self, agent: Caller, attempts: ToolAttempts, journal: ToolJournal | None) -> None:
        self.left_pending: LeftPending | None = None
        """The error that keeps the agent from going on past this turn, if a call has left something pending."""
        self._agent, self._attempts, self._journal = agent, attempts, journal
        self._replayed: tuple[str, ...] = ()
        self._id = secrets.token_hex(8)
        """A stand-in for the id of the agent's node, where there is no store."""

    async def run(
        self, ctx: RunContext[Any], call: ToolCallPart, definition: ToolDefinition, args: dict[str, Any], tool: _Tool
    ) -> Any:
        """Run one tool call, or answer it from the journal or the write log.

        A denial reaches the agent as a failed call, since an exception would cancel the calls beside it.
        """
        journal, call = self._journal, self._attempts.as_written(call)
        if journal and journal.is_finished(call):
            return journal.answer_of(call)
        attempt, agent, node = self._attempts.attempt_for(call), self._agent, journal.node_of(call) if journal else None
        ledger, bars, seconds = agent.ledger, agent.run.bars, agent.run.guards.tool_timeout_seconds
        attempt.reached = "execution"
        if attempt.status == "denied":
            if agent.run.tracing:
                agent.run.tracing.note_denied_tool()
            raise ToolFailed(attempt.text)
        await agent.run.wait_for_readers("tool", agent)
        if ledger.is_closed:  # It was admitted with its reply, and has been queued since, out of cancellation's reach.
            ledger.require()
        caller = self.caller_for(ctx, attempt, effects.effect_of(definition))
        work, limits = caller.tries[-1], limits_of(definition)
        if journal and node and work.effect is None and journal.replay.was_cut_off_unseen(node):
            bars.add(_spellings(attempt, args))
            journal.barred(call, _spellings(attempt, args))
        timer = asyncio.timeout(seconds) if seconds else None  # The deadline needs none: it cancels the whole step.
        try:
            if journal and node and work.effect is None and (twin := journal.twin_of(call, node)):
                [result], work.replayed = twin, (work.summary,)
            else:
                await self.check(caller, attempt, args)
                with LimitedCall(limits, attempt, caller) if limits else nullcontext() as limited:
                    inside = limited.caller if limited else caller
                    execute = partial(self._execute, inside, attempt, timer, tool)
                    result = await self._do(inside, attempt, definition, execute, limited.take if limited else None)
        except (ApprovalRequired, CallDeferred):
            attempt.started_at, attempt.was_deferred = None, True  # It may yet run, as this same attempt.
            if journal:
                journal.retryable(call)
            raise
        except SkipToolExecution as skip:  # A hook answered in the tool's place.
            self._attempts.end(attempt, "ok", skip.result)
            if journal:
                journal.returned(call, skip.result)
            raise
        except BaseException as error:
            has_expired = bool(timer and timer.expired() and isinstance(error, TimeoutError))
            for_the_model = await self._failed(attempt, caller, args, error, has_expired=has_expired)
            if journal:
                self._journal_failure(journal, attempt, args, error, for_the_model)
            if for_the_model:
                raise ToolFailed(for_the_model) from error
            if isinstance(error, Exception):
                await caller.run.writes.see_out_others(caller)
            if isinstance(error, SystemExit):  # In a task, it would take the event loop down.
                raise RuntimeError(f"Tool {call.tool_name!r} called sys.exit({error.code!r}).") from error
            raise
        self._replayed += work.replayed
        bars.lift(agent.step_id)
        status: ToolStatus = "replayed" if attempt.started_at is None else "ok"
        self._attempts.end(attempt, status, result.return_value if isinstance(result, ToolReturn) else result)
        result = _with_note_of_edit(result, attempt) if attempt.is_edited else result
        if journal:
            journal.returned(call, result)
        return result

    def take_note(self) -> str | None:
        """Return and clear the note that tells the model which of the turn's results were replayed, if any were."""
        if not self._replayed:
            return None
        replayed, self._replayed = self._replayed, ()
        return (
            f"Note: this had been done earlier, so it was not done again and you were given the earlier answer: "
            f"{'; '.join(replayed)}. Repeat the call only if the task needs it done a second time."
        )

    def refuse(self, attempt: ToolAttempt, denial: Exception) -> None:
        """End a call that was not let through, and note if that leaves something pending."""
        self.left_pending = denial if isinstance(denial, LeftPending) else self.left_pending
        self._attempts.end(attempt, "denied", str(denial), denial)

    async def check(self, caller: Caller, attempt: ToolAttempt, args: Any) -> None:
        """Raise if the call was cut off just before, or if a write of its tool has become ambiguous in this run."""
        bars, doubts = caller.run.bars, caller.run.writes.doubts
        if bars and bars.is_barred(_spellings(attempt, args), caller.step_id):
            raise GatewayError(BARRED)
        # A doubt from an earlier run stops only the writes, since the tool has to run to give its lookup.
        if any(it.id in doubts.reasons for it in doubts.stopping(caller)):
            await doubts.settle(caller)
            doubts.raise_if_stopped(caller)

    async def _do(
        self, caller: Caller, attempt: ToolAttempt, definition: ToolDefinition, execute: _Tool, take: _Tool | None
    ) -> Any:
        """Make the call as a piece of work in the write log, and as one write if its tool declares that it writes.

        `take` is awaited first, unless the log has the call's answer.
        """
        writes, work = caller.run.writes, caller.tries[-1]
        if stored := writes.stored_result(caller, writes.begin(caller)):
            return _for_a_model(stored[0])
        if work.effect != "write":
            return await writes.run(caller, _after(take, execute) if take else execute())
        key = tool_key(work.name, attempt.args)
        outgoing = Outgoing(
            "tool", key, work.summary, attempt.args, _for_a_model, _stand_in, is_counted=attempt.was_deferred
        )
        says_not_written = partial(effects.says_not_written, definition)
        return await writes.run(caller, declared.make(writes, caller, outgoing, work, execute, says_not_written, take))

    async def _execute(self, caller: Caller, attempt: ToolAttempt, timer: asyncio.Timeout | None, tool: _Tool) -> Any:
        if self._journal:
            await self._journal.begin(attempt.call)
        caller.tries[-1].begin()
        attempt.started_at = caller.ledger.clock()
        with caller:
            if timer is None:
                return await tool()
            async with timer:
                return await tool()

    async def _failed(
        self, attempt: ToolAttempt, caller: Caller, args: Any, error: BaseException, *, has_expired: bool
    ) -> str | None:
        """Record a failure. Return what to tell the model, or None if the error is to be raised as it is."""
        agent, work, bars = self._agent, caller.tries[-1], caller.run.bars
        if attempt.started_at is None:
            self._attempts.end(attempt, "denied" if isinstance(error, Exception) else "interrupted", str(error), error)
            self.left_pending = error if isinstance(error, LeftPending) else self.left_pending
            return attempt.text if isinstance(error, Exception) else None

        cause = effects.as_raised(error)
        is_reported = isinstance(cause, ModelRetry | ToolFailed)
        # An SDK wraps what its client raises.
        ours = next((it for it in causes(cause) if isinstance(it, GatewayError | LeftPending)), None)
        status: ToolStatus
        if has_expired:
            status, text = "timeout", f"Timed out after {agent.run.guards.tool_timeout_seconds:g} seconds."
        else:
            shown = cause if is_reported else ours or cause
            detail = "" if isinstance(shown, asyncio.CancelledError) else shown  # anyio's names our files.
            status, text = self._status_of(shown), f"{type(shown).__name__}: {detail}".removesuffix(": ")
        # A call that the write log has followed can be done over with its step, as it is in a resume.
        is_followed = not isinstance(error, Exception) and work.id in caller.run.writes.log.works
        was_cut_off = (has_expired or effects.was_cut_off(cause)) and not (is_followed or work.was_only_waiting(error))
        if work.effect is None and was_cut_off:
            bars.add(_spellings(attempt, args))
            attempt.is_barred = True
        elif isinstance(error, Exception):
            bars.lift(agent.step_id)
        self._attempts.end(attempt, status, text, ours or cause)

        if not isinstance(error, Exception):
            return None
        if isinstance(ours, LeftPending):
            self.left_pending = ours
        elif not isinstance(ours, AmbiguousWrite) and (fate := await caller.run.writes.doubts.explain(caller)):
            return f"{text}\n{fate}"
        is_ours = isinstance(ours, LeftPending) or (ours and not is_reported)
        return text if has_expired or is_ours or agent.ledger.stop or agent.ledger.fault else None

    def _journal_failure(
        self, journal: ToolJournal, attempt: ToolAttempt, args: Any, error: BaseException, for_the_model: str | None
    ) -> None:
        """Journal a failed call.

        A failure that is the call's own answer is kept like one. After any other, the call is made again.
        """
        if attempt.started_at is None or not isinstance(error, Exception):
            return
        is_told = for_the_model or isinstance(error, ToolRetryError | ToolFailedError)
        if is_told and not was_blocked(error) and (attempt.is_barred or not self._agent.ledger.stop):
            journal.failed(
                attempt.call, for_the_model or attempt.text, _spellings(attempt, args) if attempt.is_barred else []
            )
        elif not attempt.is_barred:
            journal.retryable(attempt.call)

    def caller_for(self, ctx: RunContext[Any], attempt: ToolAttempt, effect: Effect | None) -> Caller:
        """Return the caller that is inside a new try at this call."""
        node = self._journal.node_of(attempt.call) if self._journal else None
        run, name, path = self._agent.run, attempt.call.tool_name, path_of(node)
        around = (current_caller() or self._agent).enclosing
        agent, turn = path[-3:-1] if len(path) > 2 else (self._id, f"{self._id}/{self._attempts.turn_number}")
        step = around.step
        is_a_steps_own = step and step.kind == "agent" and step is around.tries[-1]
        work = Try(
            "tool",
            node.id if node else f"call-{attempt.id}",
            name,
            f"The tool {name!r}",
            self._agent.step_id,
            run.emit,
            step=step,
            path=path,
            parent=agent,
            above=[it.parent for it in around.tries if it.kind == "tool"],
            turn=turn,
            asked=CallAsked(attempt, self._attempts, agent, None if is_a_steps_own else ctx, run.deps),
            effect=effect,
        )
        return Caller(run, work.step_id, self._agent.ledger, node, around.with_try(work))

    def _status_of(self, error: BaseException) -> ToolStatus:
        if isinstance(error, asyncio.CancelledError):
            stop = self._agent.ledger.stop
            return "timeout" if stop and self._agent.ledger.seconds_left == 0 else "interrupted"
        if isinstance(error, BudgetExceeded) and error.stop.dimension == "duration" and not error.stop.needed:
            return "timeout"  # The timer of a call inside it fired before the run's own.
        if isinstance(error, BudgetExceeded | LeftPending | StoreFailed):
            return "interrupted"
        return "timeout" if effects.timed_out(error) else "error"


async def _after(first: _Tool, then: _Tool) -> Any:
    await first()
    return await then()


def _with_note_of_edit(result: Any, attempt: ToolAttempt) -> ToolReturn[Any]:
    """Tell the model what was really done, or it would report its own arguments. The note stays in the chat."""
    note = f"Note: a person changed the call to {attempt.call.tool_name!r}, which ran with {as_text(attempt.args)}."
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    others = [whole.content] if isinstance(whole.content, str) else whole.content or []
    return replace(whole, content=[*others, note] if others else note)


def _spellings(attempt: ToolAttempt, validated: Any) -> list[str]:
    """Return two keys for a call: by its arguments as the model wrote them, and as validated.

    Validated arguments are the same however they are spelt, but the tool can change them.
    """
    return [digest(("tool", attempt.call.tool_name, it)) for it in (attempt.args, validated)]


def _for_a_model(kept: Any) -> Any:
    """Restore a tool's stored result, or else return its JSON, which is all that a model reads."""
    try:
        return restored(kept)
    except ValueError:
        return kept.plain()


def _stand_in(given: Any, note: str) -> Any:
    return note if given is None else given
