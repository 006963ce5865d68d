"""Asks a person to approve the calls that need it."""

import asyncio
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Any, Literal

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.budget.threads import call
from agent_utilities.context import Caller
from agent_utilities.gateway.definition import Approver
from agent_utilities.models.errors import ApprovalRefused, AwaitsApproval
from agent_utilities.models.events import ApprovalChanged
from agent_utilities.models.external import ApprovalRequest, Requester
from agent_utilities.models.printing import one_line
from agent_utilities.models.text import digest, for_a_person
from agent_utilities.writes.tries import Try

logger = logging.getLogger("agent_utilities")


async def ask(
    caller: Caller,
    summary: str,
    target: str,
    *,
    cost: Decimal | None,
    details: Any = None,
    covers: Literal["call", "next write", "once"] = "call",
) -> str:
    """Ask for approval, and return the approval's id on a yes that came in time.

    Raise `ApprovalRefused` on a no, and `AwaitsApproval` if nobody decides. A yes covers the one call that is waiting
    for it. When that call starts again in a resumed run, the yes holds by its `covers`.
    """
    await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.
    await caller.run.wait_for_readers("call", caller)
    with caller.reporting_denial("approval"):
        caller.raise_if_over()
    run, memory, summary, target = caller.run, caller.run.session.memory, one_line(summary), one_line(target)
    # The same question that was left open before keeps its id, so that an answer now closes it.
    question = digest([caller.step_id, summary, target, cost, details, caller.operation])
    earlier = run.replay.approvals.take(question, caller.path, only_unused=covers == "once")
    if earlier and earlier.covered and covers == "next write":
        earlier.ask_again = partial(ask, caller, summary, target, cost=cost, details=details, covers="once")
    known = earlier.event.id if earlier else memory.undecided.pop(question, "")
    id = known or f"approval-{next(memory.approval_numbers)}"
    request = ApprovalRequest(
        id=id,
        summary=summary,
        target=target,
        cost=cost,
        usage=run.ledger.usage(),
        requester=Requester(run.id, caller.step_id, os.getpid()),
        details=for_a_person(details),
    )

    def report(status: Literal["asked", "approved", "refused"]) -> None:
        caller.emit(
            ApprovalChanged(caller.step_id, id, status, summary, details, question, caller.path, caller.part_of)
        )

    if earlier and earlier.event.status != "asked":
        decision = earlier.event.status == "approved"
    else:
        report("asked")
        try:
            decision = await _wait_for_decision(request, caller)
        except BaseException:
            memory.undecided[question] = id
            raise
    report("approved" if decision else "refused")
    if not decision:
        raise ApprovalRefused(f"The approver refused this: {summary}. Do not try it in another form.")
    for work in caller.tries:
        work.approvals_granted += 1
    await caller.before_acting()
    return id


async def _wait_for_decision(request: ApprovalRequest, caller: Caller) -> bool:
    run, approver = caller.run, caller.run.session.approver
    with _waiting(caller.tries):
        decision = None if approver is None else await run.portal.run(_decision(approver, request, caller))
    caller.raise_if_over()
    if decision is None:
        other = run.replay.approvals.passed_over(request.summary, caller.path)
        changed = f" The call has changed since {other} was approved." if other else ""
        raise AwaitsApproval(
            f"This needs approval, and nobody has decided on it ({request.id}): {request.summary}{changed}"
        )
    return decision


@contextmanager
def _waiting(tries: Sequence[Try]) -> Iterator[None]:
    """Mark the tries as waiting for a person during the block, and note a cancellation that ends the wait."""
    for work in tries:
        work.approvals_awaited += 1
    try:
        yield
    except asyncio.CancelledError as cancellation:
        for work in tries:
            work.cancelled_wait = cancellation
        raise
    finally:
        for work in tries:
            work.approvals_awaited -= 1


async def _decision(approver: Approver, request: ApprovalRequest, caller: Caller) -> bool | None:
    """Return the approver's decision. None if there is none, or the run stops first."""
    answer, stop = asyncio.create_task(call(approver, request)), asyncio.create_task(caller.ledger.pause(None))
    try:
        await asyncio.wait([answer, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait([stop, answer], grace_seconds=0)
    if not answer.done() or answer.cancelled():
        return None
    if error := answer.exception():
        logger.error("The approver failed, so %s stays pending", request.id, exc_info=error)
        return None
    if not isinstance(decision := answer.result(), bool | None):  # "no" is truthy.
        logger.error("The approver must return True, False or None, not %r. %s stays pending", decision, request.id)
        return None
    return decision
