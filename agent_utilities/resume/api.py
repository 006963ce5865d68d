"""`resume_graph`: goes on with a stored run, as a new run with a budget of its own."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage

from agent_utilities.audit.log import Audit
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import call
from agent_utilities.context import current_caller
from agent_utilities.gateway.definition import Gateway
from agent_utilities.models.errors import ConfigurationError, RunConflict
from agent_utilities.models.labels import checked_labels
from agent_utilities.models.plan import DepsT
from agent_utilities.models.result import GraphResult, OutputT
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.engine import Runnable, execute
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.request import (
    ChatWindow,
    RunOptions,
    RunRequest,
    checked_prices,
    checked_run_id,
    require,
)
from agent_utilities.resume.decisions import Decisions, decided
from agent_utilities.resume.replay import ReplayState, load_replay
from agent_utilities.store.codec.classes import classes_of_prompts
from agent_utilities.store.codec.messages import load_messages
from agent_utilities.store.history import load_row
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address, Location, address_of

_WATCH_SECONDS = 0.1


async def resume_graph(
    graph: Runnable[DepsT, OutputT],
    run_id: str,
    *,
    store: Location,
    budget: ExecutionBudget | None = None,
    decisions: Decisions | None = None,
    decided_by: str | None = None,
    reason: str | None = None,
    guards: LoopGuards | None = None,
    deps: DepsT | None = None,
    message_history: Sequence[ModelMessage] | None = None,
    prices: Mapping[str, Price] | None = None,
    gateway: Gateway | None = None,
    audit: Audit | None = None,
    new_run_id: str | None = None,
    tenant: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> GraphResult[OutputT]:
    """Go on from where `run_id` stopped or died, paying for nothing and writing nothing a second time.

    `budget` must be given. The query, history, guards, prices and audit key are the stored run's unless given.
    It keeps its conversation, its labels, to which `labels` are added, and its tenant; `tenant` can only give one to a
    run that had none.
    `decided_by` says in the audit log who made the `decisions`.
    A run can be resumed once, and a resume that raises `ConfigurationError` does not use that up.
    """
    return await resume_with(
        RunOptions(),
        graph,
        run_id,
        store=store,
        budget=budget,
        decisions=decisions,
        decided_by=decided_by,
        reason=reason,
        guards=guards,
        deps=deps,
        message_history=message_history,
        prices=prices,
        gateway=gateway,
        audit=audit,
        new_run_id=new_run_id,
        tenant=tenant,
        labels=labels,
    )


async def resume_with(
    options: RunOptions,
    /,
    graph: Any,
    run_id: str,
    *,
    store: Location,
    budget: ExecutionBudget | None = None,
    decisions: Decisions | None = None,
    decided_by: str | None = None,
    reason: str | None = None,
    new_run_id: str | None = None,
    tenant: str | None = None,
    **arguments: Any,
) -> GraphResult[Any]:
    """Do as `resume_graph` does, with the options of a stream, a command or a server."""
    budget = required_budget(budget)
    if current_caller():
        raise ConfigurationError("resume_graph cannot be called inside a run. A nested run resumes with its parent.")
    require("reason", reason, str)
    require("audit", arguments.get("audit"), Audit)
    address = address_of(store)
    since = asyncio.get_running_loop().time() if options.since is None else options.since
    replay = await resumable(address, checked_run_id(run_id), budget, since)
    if tenant is not None and replay.history.last.row.tenant not in (None, tenant):
        raise ConfigurationError(f"Run {run_id!r} belongs to another tenant than {tenant!r}, and keeps it.")
    request = request_after(replay, graph, address, new_run_id, budget=budget, tenant=tenant, **arguments)
    replay.renew_budget()
    request = replace(request, decisions=decided(replay, decisions, decided_by), reason=reason)
    return await execute(request, replace(options, since=since))


def required_budget(budget: object) -> ExecutionBudget:
    """Return `budget`, or raise `ConfigurationError` if a resume was given none."""
    if not isinstance(budget, ExecutionBudget):
        raise ConfigurationError(
            "resume_graph needs budget=ExecutionBudget(...), since nothing is topped up by itself. "
            "The stored run's handoff has a suggested_budget."
        )
    return budget


async def resumable(address: Address, run_id: str, budget: ExecutionBudget, since: float) -> ReplayState:
    """Load a run once no process holds it, or raise why it cannot be resumed. The wait is part of `budget`."""
    await _wait_for_lease(address, run_id, Ledger.open(budget, asyncio.get_running_loop().time, since))
    replay: ReplayState = await call(load_replay, address, run_id, "write")
    row = replay.history.last.row
    replay.history.last.opening.require_resumable()
    runs.require_not_resumed(row)
    if row.is_alive:
        raise runs.still_running(run_id)
    return replay


def request_after(
    replay: ReplayState,
    graph: Any,
    address: Address,
    run_id: str | None,
    *,
    budget: ExecutionBudget,
    guards: LoopGuards | None = None,
    deps: Any = None,
    message_history: Sequence[ModelMessage] | None = None,
    prices: Mapping[str, Price] | None = None,
    gateway: Gateway | None = None,
    audit: Audit | None = None,
    tenant: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> RunRequest:
    """Make the request of a run that goes on from a stored one. What is not given is as the store has it."""
    history = replay.history
    first, last, row = history.first.opening, history.last.opening, history.last.row
    for name, given, had in (("gateway", gateway, last.has_gateway), ("deps", deps, last.has_deps)):
        if had and given is None:
            raise ConfigurationError(f"Run {row.id!r} had {name}=, which is not stored. Pass it to resume_graph too.")
    if last.conversation_id is not None and row.tenant is None and tenant is not None:
        raise ConfigurationError(f"Run {row.id!r} is a turn of a conversation with no tenant, and cannot be given one.")
    if last.audit_key and not (audit and audit.public_key):  # A sealed log must not go on in the clear.
        audit = Audit(public_key=last.audit_key, on_head=audit.on_head if audit else None)
    chat = [run.opening for run in history.chain if run.opening.history is not None][-1]
    request = RunRequest.checked(
        graph,
        first.prompt.restored(classes_of_prompts()),
        budget=budget,
        guards=LoopGuards(**last.guards) if guards is None else guards,
        deps=deps,
        message_history=load_messages(chat.history, classes_of_prompts())
        if message_history is None
        else message_history,
        prices={**last.prices, **checked_prices(prices)},
        gateway=gateway,
        store=address,
        audit=audit,
        run_id=run_id,
        tenant=row.tenant or tenant,
        labels=last.labels | checked_labels(labels),
    )
    return replace(
        request,
        replay=replay,
        has_new_history=message_history is not None,
        conversation_id=last.conversation_id,
        window=ChatWindow(last.dropped_turns, shown=chat.turns if message_history is None else None),
    )


async def _wait_for_lease(address: Address, run_id: str, ledger: Ledger) -> None:
    """Wait for a run's lease to lapse, or raise if it is still running.

    A live run soon renews its lease, and a dead one's soon lapses. Watching tells which it is.
    """
    first = row = await call(load_row, address, run_id)
    while row.is_alive:
        left = row.lease_until - row.read_at
        if row.lease_until != first.lease_until:
            raise runs.still_running(run_id)
        if not ledger.has_time_for(2 * left):
            raise RunConflict(
                f"Run {run_id!r} may still be running. If its process has died, it can be resumed in {left:.1f} s."
            )
        await asyncio.sleep(min(left, _WATCH_SECONDS))
        row = await call(load_row, address, run_id)
    runs.require_not_resumed(row)
    if first.is_alive and row.outcome:
        raise RunConflict(f"Run {run_id!r} was still running, and has only now ended. Load it to see how.")
