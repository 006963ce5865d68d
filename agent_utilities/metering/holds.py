"""Reserves, announces and settles the hold of a model request or a `spend` block."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agent_utilities.budget.admission import Hold, Owners
from agent_utilities.budget.claim import Bill, Claim, to_usd
from agent_utilities.budget.intended import IntendedAction
from agent_utilities.budget.threads import run_on_a_spare_loop, running_loop
from agent_utilities.context import Caller, Enclosing, current_caller
from agent_utilities.models.errors import cause_of
from agent_utilities.models.events import Held, Metered, Spent

_BLOCKED_AFTER_SECONDS = 2


async def reserve(
    caller: Caller,
    claim: Claim,
    owners: Owners,
    *,
    waiters: Owners = (),
    is_tentative: bool = False,
    is_blocking: bool = False,
) -> Hold:
    """Hold a call's worst case on the caller's ledger. The hold cannot be settled while any of its `owners` waits.

    With `is_blocking`, any wait blocks this thread, and needs no event loop.
    """
    here = current_caller() or caller
    if here is not caller:  # A model or a block can be used further in than where it was made.
        here = replace(here, enclosing=caller.enclosing.around(here.enclosing))
    here.enclosing.raise_if_cut_off()
    loop = running_loop()
    if loop and not is_blocking:  # A blocking call is settled by a thread, whatever its loop is doing.
        owners += (loop,)
    if is_blocking and not caller.run.backpressure and (hold := caller.ledger.reserve_now(claim, owners)):
        return hold
    if is_blocking and loop:  # No other call on this event loop can end while this one waits.
        here, waiters = here.within(Enclosing(may_block_the_loop=True)), (*waiters, loop)
    waiters += here.enclosing.waiters()

    async def in_turn(*more_waiters: Hashable) -> Hold:
        await caller.run.wait_for_readers("hold", here)
        everyone = (*waiters, *more_waiters)
        return await caller.ledger.reserve(claim, owners=owners, waiters=everyone, is_tentative=is_tentative)

    if not is_blocking:
        return await in_turn()
    return run_on_a_spare_loop(_reserve_from_a_thread(here.enclosing.started_from, in_turn))


async def _reserve_from_a_thread(
    loop: asyncio.AbstractEventLoop | None, reserve: Callable[..., Coroutine[Any, Any, Hold]]
) -> Hold:
    """Reserve from a thread. If the loop that started it stops answering, take it that it waits for this thread."""
    waiting = asyncio.create_task(reserve())
    while loop and not waiting.done():
        answered = threading.Event()
        with suppress(RuntimeError):  # It has closed.
            loop.call_soon_threadsafe(answered.set)
        await asyncio.wait([waiting], timeout=_BLOCKED_AFTER_SECONDS)
        if not answered.is_set() and waiting.cancel():
            await asyncio.wait([waiting])
            return await reserve(loop) if waiting.cancelled() else waiting.result()
    return await waiting


async def announce(
    caller: Caller, hold: Hold, on: str, block: str | None = None, *, is_blocking: bool = False
) -> IntendedAction:
    """Put a hold on record, and return the action that its call must `begin`. Until then, any stop releases it."""
    worst = hold.whole_bill()
    channel: Metered = "spend" if hold.request.claim.is_spend_block else "model"
    amounts = worst.input_tokens, worst.output_tokens, to_usd(worst.cost)

    def record() -> None:
        if channel == "model":
            caller.note_in_flight(hold)
        caller.emit(Held(caller.step_id, hold.id, channel, on, *amounts, block))
        hold.is_announced = True

    def undo(error: BaseException) -> None:
        if caller.ledger.release(hold):
            _report(caller, hold, Bill(), on, error, is_unsent=channel == "model")

    intending = caller.intend(record, undo)
    try:
        return run_on_a_spare_loop(intending) if is_blocking and caller.run.record else await intending
    except BaseException:
        if not hold.is_announced:
            caller.ledger.release(hold)
        raise


def settle(caller: Caller, hold: Hold, bill: Bill, on: str, failure: BaseException | None = None) -> None:
    """Book a hold's bill and put it on record, unless the run's end has done so already."""
    if caller.ledger.settle(hold, bill):
        _report(caller, hold, bill, on, failure)


def _report(
    caller: Caller, hold: Hold, bill: Bill, on: str, failure: BaseException | None, *, is_unsent: bool = False
) -> None:
    cost, estimated, overage = (to_usd(it) for it in (bill.cost, bill.estimated_cost, bill.overage))
    tokens, cause = (bill.input_tokens, bill.output_tokens), cause_of(failure) if failure else ""
    caller.note_in_flight(hold, has_ended=True)
    cached = bill.cache_read_tokens, bill.cache_write_tokens
    amounts = *tokens, cost, estimated, overage
    caller.emit(Spent(caller.step_id, hold.id, on, *amounts, bill.is_reported, cause, *cached, is_unsent))
