"""A worker's side of a submitted run: going on with it from wherever it is, or ending it where it is."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from agent_utilities.audit.log import Audit
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import call
from agent_utilities.gateway.definition import Gateway
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import Outcome
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.engine import execute
from agent_utilities.orchestration.loading import stored_result
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.outcome import CANCELLED
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.orchestration.suggestions import with_more_room
from agent_utilities.resume.api import request_after
from agent_utilities.resume.budgets import Tallies
from agent_utilities.resume.replay import ReplayState, load_replay
from agent_utilities.store.history import load_row
from agent_utilities.store.record import RunRecord
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.runs import RunRow, Ticket
from agent_utilities.temporal.drain import Drain

MOST_DEATHS = 5

_WATCH_SECONDS = 0.25
SECONDS_TO_EVICT = 30


async def take_over(
    graph: Any,
    address: Address,
    ticket: Ticket,
    drain: Drain,
    seconds_to_evict: float = SECONDS_TO_EVICT,
    *,
    budget: ExecutionBudget | None,
    guards: LoopGuards | None,
    deps: Any,
    prices: Mapping[str, Price] | None,
    gateway: Gateway | None,
    audit: Audit | None,
) -> None:
    """Go on with a submitted run from wherever it is, once no other worker has it.

    The keywords are the worker's own. Whether the run has ended after this is for the store to say.
    """
    if not (found := await _unheld(address, ticket, seconds_to_evict)):
        return
    replay, since = found
    run, opening = replay.history.last, replay.history.last.opening
    if sum(it.after_a_death for it in run.takeovers) + run.has_died >= MOST_DEATHS:
        raise ConfigurationError(f"{MOST_DEATHS} workers died with this run, which may be what kills them.")
    own = budget or ExecutionBudget()
    budget = opening.budget.model_copy(update={name: getattr(own, name) for name in opening.unset_caps})
    if run.last_record and audit:  # One log has one key.
        audit = Audit(public_key=opening.audit_key, on_head=audit.on_head)
    guards = (guards or LoopGuards()).model_copy(update=opening.guards)
    own_arguments: dict[str, Any] = {"deps": deps, "prices": prices, "gateway": gateway, "audit": audit}
    request = request_after(replay, graph, address, run.row.id, budget=budget, guards=guards, **own_arguments)
    await execute(replace(request, is_a_takeover=True, reason=opening.reason), RunOptions(since=since, drain=drain))


async def end(address: Address, ticket: Ticket, outcome: Outcome, reason: str = "", audit: Audit | None = None) -> bool:
    """End a submitted run with `outcome`, with no graph at hand. Return False if it was over already.

    `budget_exceeded` is for a deadline that has passed.
    """
    if not (found := await _unheld(address, ticket, SECONDS_TO_EVICT)):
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


async def _unheld(address: Address, ticket: Ticket, seconds_to_evict: float) -> tuple[ReplayState, float] | None:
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
