"""Ends a run from outside: by asking whoever holds it, or in the store alone if it is waiting for a worker."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agent_utilities.audit.log import Audit
from agent_utilities.background.following import wait_until_over
from agent_utilities.budget.deadline import unless
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import call
from agent_utilities.models.errors import RunConflict
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import GraphResult, Outcome
from agent_utilities.models.stop import Stop
from agent_utilities.orchestration.loading import load_run, stored_result
from agent_utilities.orchestration.outcome import CANCELLED
from agent_utilities.orchestration.request import checked_run_id
from agent_utilities.orchestration.suggestions import with_more_room
from agent_utilities.resume.budgets import Tallies
from agent_utilities.resume.replay import ReplayState, load_replay
from agent_utilities.store.history import load_row
from agent_utilities.store.record import RunRecord
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.runs import RunRow, Ticket
from agent_utilities.store.writer import renew_now

_WATCH_SECONDS = 0.25
SECONDS_TO_EVICT = 30


async def cancel_run(run_id: str, *, store: Location, tenant: str | None = None) -> GraphResult[Any]:
    """Stop a stored run, in whichever process it is, and return its result with the work that was finished.

    One that has ended stays as it is. With `tenant`, another tenant's run is refused like one that is not there.
    """
    address, loop = address_of(store), asyncio.get_running_loop()
    row: RunRow = await call(load_row, address, checked_run_id(run_id), tenant)
    if row.outcome is None:  # Even with its lease lapsed: its process may only be paused.
        await call(_ask_to_stop, address, row.id)
    given_up_at = loop.time() + SECONDS_TO_EVICT  # Its event loop may be blocked.
    while not row.is_over and loop.time() < given_up_at:
        if row.is_queued:
            with suppress(RunConflict):  # A worker has just taken it, and stops it.
                await end(address, row.ticket, "cancelled")
        await unless(wait_until_over(address, row.id), asyncio.sleep(_WATCH_SECONDS))
        row = await call(load_row, address, row.id)
    return await load_run(row.id, store=address)


def _ask_to_stop(address: Address, run_id: str) -> None:
    with in_transaction(address, "write") as database:
        runs.cancel(database, run_id)
    renew_now(address, run_id)


async def end(address: Address, ticket: Ticket, outcome: Outcome, reason: str = "", audit: Audit | None = None) -> bool:
    """End a submitted run with `outcome`, with no graph at hand. Return False if it was over already.

    `budget_exceeded` is for a deadline that has passed.
    """
    if not (found := await unheld(address, ticket, SECONDS_TO_EVICT)):
        return False
    replay, since = found
    history = replay.history
    run_id, opening = ticket.run_id, history.last.opening
    if audit and audit.public_key and not history.last.last_record:
        opening = replace(opening, audit_key=audit.public_key)
    ledger = Ledger.open(opening.budget, asyncio.get_running_loop().time, since)
    stop: Stop | None = ledger.deny_wait(0).stop if outcome == "budget_exceeded" else None
    masker = Masker()
    result = stored_result(replay, (outcome, masker.text(f"{stop} {reason}" if stop else reason or CANCELLED)))
    if stop and result.handoff:
        result.metadata.budget_dimension = stop.dimension
        suggested = with_more_room(opening.budget, stop, wraps_up=False)
        result.handoff = result.handoff.model_copy(update={"suggested_budget": suggested})
    record = RunRecord(
        address,
        run_id,
        ledger,
        opening,
        resumes=history.chain[-2] if len(history.chain) > 1 else None,
        takes_over=history.last,
        tenant=None,
        on_head=audit.on_head if audit else None,
        mask=masker.text,
    )
    Tallies(history.last, ledger, record.read).carry_over()  # For the amounts in its last audit records.
    await record.open()
    await record.close(lambda: result)
    return True


async def unheld(address: Address, ticket: Ticket, seconds_to_evict: float) -> tuple[ReplayState, float] | None:
    """Wait until nobody has the run.

    Return its replay state and when it was submitted, by the loop's clock, or None if it is over.
    """
    loop, run_id = asyncio.get_running_loop(), ticket.run_id
    evict_at = loop.time() + seconds_to_evict
    while True:
        asked_at = loop.time()
        row: RunRow = await call(load_row, address, run_id)
        if row.ticket != ticket or row.outcome:
            return None
        if not row.is_alive:
            break
        if loop.time() > evict_at:  # Its event loop is stuck, and the thread that renews its lease is not.
            await call(_evict, address, row)
        await asyncio.sleep(_WATCH_SECONDS)
    replay: ReplayState = await call(load_replay, address, run_id, "write")
    if replay.history.last.row.is_alive:
        raise runs.still_running(run_id)
    return (replay, asked_at - (row.read_at - row.started_at)) if replay.history.last.row.is_queued else None


def _evict(address: Address, row: RunRow) -> None:
    with in_transaction(address, "write") as database:
        runs.evict(database, row)
