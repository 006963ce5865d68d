"""Puts a run in the store for a worker to take over."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage

from agent_utilities.budget.threads import call
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.labels import checked_conversation_id, checked_labels, new_run_id
from agent_utilities.models.masking import Masker
from agent_utilities.models.settings import checked_tenant
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.request import (
    Query,
    checked_run_id,
    context_of,
    prompt_of,
    require,
    require_one_history,
)
from agent_utilities.quota import sql as quotas
from agent_utilities.resume.api import required_budget, resumable
from agent_utilities.resume.decisions import Decisions, decided
from agent_utilities.store.codec.messages import dump_messages
from agent_utilities.store.journal import Item, Opening, entry_of
from agent_utilities.store.record import new_run
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.runs import NewRun, RunRow


async def submit(
    address: Address,
    queue: str,
    query: Query,
    *,
    graph: str = "",
    origin: dict[str, Any] | None = None,
    budget: ExecutionBudget | None = None,
    guards: LoopGuards | None = None,
    message_history: Sequence[ModelMessage] | None = None,
    run_id: str | None = None,
    tenant: str | None = None,
    labels: Mapping[str, str] | None = None,
    conversation_id: str | None = None,
    keep_events: bool = False,
) -> RunRow:
    """Store a new run for the workers of `queue`, and return its row. Temporal is not told here."""
    require("budget", budget, ExecutionBudget)
    require_one_history(conversation_id, message_history)
    prompt, tenant = prompt_of(query), None if tenant is None else checked_tenant(tenant)
    request = context_of(prompt, None, message_history)
    history = dump_messages(request.message_history)
    blank = Opening(request.query, prompt, history, {}, ExecutionBudget(), {}, {}, False, False, None, None, graph)
    blank.conversation_id, blank.keeps_events = checked_conversation_id(conversation_id), keep_events
    opening = _asking_for(blank, budget or ExecutionBudget(), guards, origin, labels)
    row: RunRow = await call(_enter, address, _new_run(run_id, opening, None, tenant, queue), [opening])
    return row


async def submit_resume(
    address: Address,
    queue: str | None,
    run_id: str,
    *,
    origin: dict[str, Any] | None,
    budget: ExecutionBudget,
    guards: LoopGuards | None,
    decisions: Decisions | None,
    decided_by: str | None,
    reason: str | None,
    new_run_id: str | None,
    labels: Mapping[str, str] | None,
    keep_events: bool,
) -> RunRow:
    """Store a run that goes on from `run_id` for workers, and return its row. Temporal is not told here."""
    require("reason", reason, str)
    replay = await resumable(
        address, checked_run_id(run_id), required_budget(budget), asyncio.get_running_loop().time()
    )
    last, old = replay.history.last.opening, replay.history.last.row
    if not (queue := queue or old.queue):  # The stored name of its graph can be another graph's too.
        raise ConfigurationError(f"Run {run_id!r} was never on a queue, so name its workers' with queue=.")
    going_on = replace(last, prompt=None, history=None, reason=reason, keeps_events=keep_events)
    opening = _asking_for(going_on, budget, guards, origin, labels)
    new = _new_run(new_run_id, opening, old, old.tenant, queue)
    row: RunRow = await call(_enter, address, new, [opening, *decided(replay, decisions, decided_by)])
    return row


async def withdraw(address: Address, run: RunRow) -> bool:
    """Erase a run that could not be queued. Return False if a worker has it all the same."""

    def erase() -> bool:
        with in_transaction(address, "write") as database:
            return runs.erase_if_untouched(database, run)

    return bool(await call(erase))


def _asking_for(
    opening: Opening,
    budget: ExecutionBudget,
    guards: LoopGuards | None,
    origin: dict[str, Any] | None,
    labels: Mapping[str, str] | None,
) -> Opening:
    """Return `opening` with the caps and guards that the submitter set. The run's first worker fills in the rest."""
    require("guards", guards, LoopGuards)
    return replace(
        opening,
        budget=budget,
        unset_caps=sorted(ExecutionBudget.model_fields.keys() - budget.model_fields_set),
        guards=opening.guards | (guards.model_dump(exclude_unset=True) if guards else {}),
        origin=origin or opening.origin,
        labels=checked_labels(opening.labels | checked_labels(labels)),
    )


def _new_run(id: str | None, opening: Opening, resumes: RunRow | None, tenant: str | None, queue: str) -> NewRun:
    return replace(new_run(new_run_id(id), None, opening, resumes, tenant, Masker().text), queue=queue)


def _enter(address: Address, run: NewRun, items: list[Item]) -> RunRow:
    entries = list(filter(None, (entry_of(item, 0) for item in items)))
    with in_transaction(address, "create") as database:
        runs.begin(database, run)
        quotas.require(database, run.tenant)
        database.insert("journal", [(run.id, seq, *entry) for seq, entry in enumerate(entries, 1)])
        return runs.row(database, run.id)
