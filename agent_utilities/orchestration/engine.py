"""`run_graph`: wires a run, keeps its deadline, and surfaces the outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessage

from agent_utilities.audit.log import Audit
from agent_utilities.budget.deadline import run_to_deadline, to_its_end
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import THREADS
from agent_utilities.gateway.definition import Gateway
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.graph.endings import Failure
from agent_utilities.graph.loop import run_loop
from agent_utilities.metering import patches, preflight
from agent_utilities.metering.scope import Scope, current_scope
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.events import RunFinished, RunStarted
from agent_utilities.models.plan import DepsT, StepContext
from agent_utilities.models.result import GraphResult, OutputT
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration import keeping
from agent_utilities.orchestration.host import host_of_next_run, take_host
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.outcome import outcome_of, result_of, setback_of
from agent_utilities.orchestration.request import Query, RunRequest
from agent_utilities.orchestration.wiring import DEFAULT_BUDGET, Parts
from agent_utilities.store.sql.address import Location
from agent_utilities.wrap_up import WrapUp

logger = logging.getLogger("agent_utilities")

Runnable: TypeAlias = (
    AgentGraph[DepsT, OutputT]
    | AbstractAgent[DepsT, OutputT]
    | Callable[[StepContext[DepsT]], Awaitable[OutputT] | OutputT]
)


async def run_graph(
    graph: Runnable[DepsT, OutputT],
    query: Query,
    *,
    budget: ExecutionBudget | None = None,
    guards: LoopGuards | None = None,
    deps: DepsT | None = None,
    message_history: Sequence[ModelMessage] | None = None,
    prices: Mapping[str, Price] | None = None,
    gateway: Gateway | None = None,
    store: Location | None = None,
    audit: Audit | None = None,
    run_id: str | None = None,
    tenant: str | None = None,
) -> GraphResult[OutputT]:
    """Run a graph, or one bare agent or function, under a budget that it cannot pass.

    A `ConfigurationError` is raised before anything is spent. After that a result is returned whatever happens,
    and only the caller's own cancellation propagates.

    With `tenant`, all that it spends is also drawn on that tenant's quota in `store`.

    Called inside another run, this draws on that run's budget too, is kept in its store, and takes its guards, prices
    and gateway as defaults.
    """
    order = RunRequest.checked(
        graph,
        query,
        budget=budget,
        guards=guards,
        deps=deps,
        message_history=message_history,
        prices=prices,
        gateway=gateway,
        store=store,
        audit=audit,
        run_id=run_id,
        tenant=tenant,
    )
    parent = current_scope.get()
    ledger = parent.ledger.child(budget) if parent else open_ledger(budget or DEFAULT_BUDGET)
    return cast(GraphResult[OutputT], await execute(order, ledger, parent))


def open_ledger(budget: ExecutionBudget) -> Ledger:
    return Ledger.open(budget, asyncio.get_running_loop().time, host_of_next_run.get().since)


async def execute(order: RunRequest, ledger: Ledger, parent: Scope | None) -> GraphResult[Any]:
    """Prepare, work until done or stopped, and conclude, even if the caller cancels."""
    parts = await prepare(order, ledger, parent)
    with parts.telemetry.span_of_run(ledger):
        try:
            await _work(parts)
        except BaseException:
            await to_its_end(_conclude(parts, was_cancelled=True))
            raise
        return await to_its_end(_conclude(parts, was_cancelled=False))


async def prepare(order: RunRequest, ledger: Ledger, parent: Scope | None) -> Parts:
    """Raise `ConfigurationError` for all that can be seen beforehand, and then begin the run in its store."""
    try:
        parts = Parts(order, ledger, parent, take_host())
        await patches.install()
        await preflight.check(order.graph, parts.run, order.request.deps)
        if order.graph.wrap_up_role:
            parts.wrap_up = await WrapUp.set_aside(parts.state, parts.run)
        if parts.record:
            await parts.record.open(order.decisions)
    except BaseException:
        ledger.close()
        raise
    return parts


async def _work(parts: Parts) -> None:
    state, events, recorder = parts.state, parts.events, parts.recorder
    events.emit(RunStarted())
    if parts.host.feed and state.plan.steps:
        parts.host.feed.carry_over(state.plan, state.results)
    if parts.changed_plan:
        events.emit(parts.changed_plan)

    await run_to_deadline(_run_loop(parts), parts.ledger)

    if parts.wrap_up and state.stop and not state.wrapped_up:
        with events.lock:  # A thread that was left behind can still emit.
            recorder.catch_up()
            unfinished = recorder.unfinished(state.results)
        await parts.wrap_up.write(unfinished, recorder.externals.pending())


async def _run_loop(parts: Parts) -> None:
    try:
        with Agent.using_thread_executor(THREADS):
            await run_loop(parts.state, parts.workers)
    except Exception as error:  # Such as a validator of `output_type` that raises. The finished work still counts.
        logger.exception("Run %s failed", parts.run.id)
        parts.state.ended_by = Failure(None, error)


async def _conclude(parts: Parts, *, was_cancelled: bool) -> GraphResult[Any]:
    state, run, externals, drain = parts.state, parts.run, parts.recorder.externals, parts.host.drain
    run.ledger.close()
    await run.session.close()
    if parts.parent and state.stop:  # A nested run returns on a stop, and its caller may take that for a result.
        parts.parent.caller().report_denial(BudgetExceeded(state.stop))
    if parts.parent and state.node:
        keeping.note_changed_values(parts.order, parts.parent, state.node)
    if run.record and state.node:
        run.record.close_tally(state.node)
    run.emit(RunFinished(outcome_of(setback_of(state), externals, was_cancelled), state.stop))

    result_now = partial(result_of, parts, was_cancelled=was_cancelled)
    if parts.record and drain and drain.leaves(is_cut_short=was_cancelled or bool(run.ledger.fault)):
        await parts.record.leave()
        return result_now()
    for pending in externals.pending() if was_cancelled else ():  # The caller gets no handoff to say so.
        logger.warning("Run %s was cancelled, and leaves %s", run.id, pending)
    result = await parts.record.close(result_now) if parts.record else result_now()
    parts.telemetry.report(result)
    for keep in parts.host.on_result:
        keep(result)
    return result
