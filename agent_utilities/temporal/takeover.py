"""A worker's side of a submitted run: going on with it from wherever it is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from agent_utilities.audit.log import Audit
from agent_utilities.background.ending import SECONDS_TO_EVICT, unheld
from agent_utilities.background.publishing import EventPublisher
from agent_utilities.budget.threads import call
from agent_utilities.gateway.definition import Gateway
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.engine import execute
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.resume.api import request_after
from agent_utilities.store.sql import published
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.runs import Ticket
from agent_utilities.temporal.drain import Drain

MOST_DEATHS = 5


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
    if not (found := await unheld(address, ticket, seconds_to_evict)):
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
    options = RunOptions(since=since, drain=drain)
    if opening.keeps_events:
        publisher = EventPublisher(run, await call(_last_event_id, address, run.row.id))
        options = replace(options, watcher=publisher, text="live")
    await execute(replace(request, is_a_takeover=True, reason=opening.reason), options)


def _last_event_id(address: Address, run_id: str) -> int:
    with in_transaction(address, "read") as database:
        return published.last_id(database, run_id)
