"""Makes one write of code that the engine cannot see into: a declared tool or step, or a named write's sender."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx2

from agent_utilities.models.errors import (
    ApprovalRefused,
    AwaitsApproval,
    BudgetExceeded,
    ConfigurationError,
    LeftPending,
    NotWritten,
    causes,
)
from agent_utilities.writes import outcomes, retracing
from agent_utilities.writes.log import Write
from agent_utilities.writes.outcomes import WriteOutcome
from agent_utilities.writes.tries import Outgoing, Try, WriteSite
from agent_utilities.writes.writer import Writes, was_stopped

T = TypeVar("T")
SaysNotWritten = Callable[[BaseException, BaseException | None], bool]
"""A test of whether an error says that nothing took effect, given what was being handled when the write began."""


async def make(
    writes: Writes,
    caller: WriteSite,
    outgoing: Outgoing,
    work: Try,
    code: Callable[[], Awaitable[T]],
    says_not_written: SaysNotWritten = outcomes.says_not_written,
    before_sending: Callable[[], Awaitable[None]] | None = None,
) -> T:
    """Run `code` as one write, unless the log has its answer. If `before_sending` raises, nothing was begun."""

    def admit() -> None:
        writes.admit(caller, outgoing)
        work.write_id, work.has_prepaid_effect = outgoing.id, True

    async def send() -> T:
        if before_sending:
            await before_sending()
        handled_outside = sys.exception()
        try:
            action = await caller.intend(admit, lambda _: writes.conclude(caller, outgoing))
        except Exception as error:
            if not outgoing.id:
                caller.report_denial(error, "write", outgoing.name or "")
            raise
        work.intended.append(action)
        if work.kind != "tool":  # A tool call has yet to be journalled, and begins after that.
            work.begin()
        try:
            answer = await code()
        except BaseException as error:
            if action in work.intended:
                action.withdraw(error)
                raise
            is_refusal = says_not_written(error, handled_outside)
            outgoing.outcome = _outcome_of_raising(writes, caller, work, error, is_refusal=is_refusal)
            raise
        outgoing.outcome = _outcome_of_sender(writes, work, answer) if work.kind == "named" else "done"
        return answer

    try:
        return await writes.perform(caller, outgoing, send)
    finally:
        work.write_id = None


async def make_named(
    writes: Writes, caller: WriteSite, outgoing: Outgoing, work: Try, send: Callable[[], Awaitable[T]]
) -> T:
    """Make a named write, and ask its lookup if that leaves it in doubt."""
    if any(it.id == work.id for it in caller.tries):
        raise ConfigurationError(f"The name {work.name!r} is used for a write and for another inside it.")
    inside, error = caller.inside(work), None

    async def code() -> T:
        writes.begin(inside)
        return await writes.run(inside, send())

    try:
        answer = await make(writes, caller, outgoing, work, code)
    except Exception as raised:
        if not (work.has_failed and _doubts_in(writes, outgoing)):
            raise
        error = raised
    if _doubts_in(writes, outgoing):
        await writes.doubts.settle(caller, outgoing.key)
        if (whole := writes.log.writes[outgoing.id]).state == "done":
            answer = writes.answer_of(whole, outgoing)
        elif isinstance(error, BudgetExceeded | LeftPending):
            raise error
        elif error and (doubts := _doubts_in(writes, outgoing)):
            raise writes.doubts.error_for(doubts[0]) from error
        elif error:
            raise NotWritten(f"{outgoing.summary} lost its answer, and did not take effect.") from error
    return answer


def _doubts_in(writes: Writes, outgoing: Outgoing) -> list[Write]:
    """List the ambiguous writes among `outgoing` and its parts."""
    if outgoing.was_replayed or not outgoing.id:
        return []
    with writes.log.lock:
        whole_and_parts = (writes.log.writes[outgoing.id], *writes.log.parts_of(outgoing.id))
        return [it for it in whole_and_parts if it.state == "ambiguous"]


def _outcome_of_raising(
    writes: Writes, caller: WriteSite, work: Try, error: BaseException, *, is_refusal: bool
) -> WriteOutcome:
    """Return the outcome of a declared write or a sender that raised.

    "refused" lets it start again, and retrace its parts.
    """
    parts = [it.state for it in writes.log.parts_of(work.write_id or "")]
    is_about_approval = any(isinstance(it, AwaitsApproval | ApprovalRefused) for it in causes(error))
    may_start_again = (
        (is_refusal and "done" not in parts and "started" not in parts)
        or ((is_about_approval or work.was_only_waiting(error)) and not work.approvals_granted)
        or (work.kind != "function" and "ambiguous" in parts)  # That one is pending in its place.
        or (work.kind == "named" and (work.last_write_was_refused or (parts and was_stopped(caller, error))))
        or (work.kind == "agent" and isinstance(error, Exception) and was_stopped(caller, error))
    )
    if isinstance(error, NotWritten) and not may_start_again:  # It doubts answers that passed for done.
        retracing.suspect_answers(writes.log, caller, writes.log.parts_of(work.write_id or ""))
    return "refused" if may_start_again else outcomes.of_error(error)


def _outcome_of_sender(writes: Writes, work: Try, answer: Any) -> WriteOutcome:
    """Return the outcome of a sender that returned: by its writes through the gateway, or else by its response."""
    parts = [it.state for it in writes.log.parts_of(work.write_id or "")]
    if work.last_write_was_refused or "ambiguous" in parts:
        return "refused"
    is_own_response = isinstance(answer, httpx2.Response) and not parts
    return outcomes.of_status(answer.status_code, answer.headers) if is_own_response else "done"
