"""`run_graph`: wires a run, keeps its deadline, and surfaces the outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import THREADS
from agent_utilities.gateway.definition import Gateway
from agent_utilities.gateway.session import Session
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.graph.loop import the_loop
from agent_utilities.graph.routes import Failure
from agent_utilities.graph.state import GraphState
from agent_utilities.metering import preflight, seam
from agent_utilities.metering.scope import Run, Scope, current_scope
from agent_utilities.metering.workers import ScopedWorkers
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.events import RunFinished, RunStarted
from agent_utilities.models.plan import DepsT, StepContext
from agent_utilities.models.result import GraphResult, OutputT, attach
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration import keeping
from agent_utilities.orchestration.arguments import Order, Query
from agent_utilities.orchestration.events import EventStream, log_reader, parent_reader
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.outcome import exception_of, outcome_of, result_of, setback_of
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.store.database import Location
from agent_utilities.store.definition import Audit

logger = logging.getLogger("agent_utilities")

_DEFAULT_BUDGET, _DEFAULT_GUARDS = ExecutionBudget(), LoopGuards()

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
) -> GraphResult[OutputT]:
    """Run a graph, or one bare agent or function, under a budget that it cannot pass.

    A `ConfigurationError` is raised before anything is spent. After that a result is returned whatever happens,
    and only the caller's own cancellation propagates.

    Called inside another run, this draws on that run's budget too, is kept in its store, and takes its guards, prices
    and gateway as defaults.
    """
    order = Order.checked(graph, query, budget, guards, deps, message_history, prices, gateway, store, audit, run_id)
    parent = current_scope.get()
    ledger = parent.ledger.child(budget) if parent else open_ledger(budget or _DEFAULT_BUDGET)
    return cast(GraphResult[OutputT], await execute(order, ledger, parent))


def open_ledger(budget: ExecutionBudget) -> Ledger:
    return Ledger.open(budget, asyncio.get_running_loop().time)


async def execute(order: Order, ledger: Ledger, parent: Scope | None) -> GraphResult[Any]:
    above, recorder = parent.run if parent else None, Recorder()
    budget = order.budget or (ledger.remaining() if parent else _DEFAULT_BUDGET)
    try:
        record, unit = keeping.record_of(order, budget, ledger, recorder, parent), keeping.unit_of(order, parent)
        to_parent = parent_reader(parent, unit) if parent else None
        events = EventStream(recorder.read, record.read if record else None, log_reader(order.run_id), to_parent)
        kept_in = record or (above.record if above else None)
        run = Run(
            id=order.run_id,
            root_id=above.root_id if above and not record else order.root_id,
            ledger=ledger,
            guards=order.guards or (above.guards if above else _DEFAULT_GUARDS),
            guarded=above.guarded if above and not order.guards else ledger,
            prices={**(above.prices if above else {}), **order.prices},
            emit=events.emit,
            session=Session(
                order.gateway, order.run_id, ledger, events.emit, kept_in, above.session if above else None
            ),
            record=kept_in,
            deps=above.deps if above and not record else order.request.deps,
        )
        workers = ScopedWorkers(run, unit, parent.within if parent else (), order.prompt, order.is_direct)
        state = GraphState(order.graph, order.request, ledger, events.emit, recorder.externals, unit)
        new_plan = keeping.take_over(state, recorder, run, order)
        await seam.install()
        await preflight.check(order.graph, run, order.request.deps)
        if record:
            await record.open(order.decisions)
    except BaseException:
        ledger.close()
        raise

    async def conclude(*, was_cancelled: bool) -> GraphResult[Any]:
        ledger.close()
        await run.session.close()
        if parent and state.stop:  # A nested run returns on a stop, and its caller may take that for a result.
            parent.caller().report_denial(BudgetExceeded(state.stop))
        events.emit(RunFinished(outcome_of(setback_of(state), recorder.externals, was_cancelled), state.stop))

        def result_now() -> GraphResult[Any]:
            return result_of(state, recorder, order, run.root_id, budget, was_cancelled=was_cancelled)

        return await record.close(result_now) if record else result_now()

    try:
        events.emit(RunStarted(ledger.remaining()))
        if new_plan:
            events.emit(new_plan)
        await run_to_deadline(_run_loop(state, workers), ledger)
    except BaseException:
        for pending in recorder.externals.pending():  # The caller gets no handoff to say so.
            logger.warning("Run %s was cancelled, and leaves %s", order.run_id, pending)
        await conclude(was_cancelled=True)
        raise

    result = await conclude(was_cancelled=False)
    exception = exception_of(state, setback_of(state))
    attach(result, exception, ModelRequest([UserPromptPart(order.prompt)]), workers.direct_messages)
    return result


async def _run_loop(state: GraphState, workers: ScopedWorkers) -> None:
    try:
        with Agent.using_thread_executor(THREADS):
            await the_loop().run(state=state, deps=workers)
    except Exception as error:  # Such as a validator of `output_type` that raises. The finished work still counts.
        logger.exception("Run %s failed", workers.of_run.id)
        state.ended_by = Failure(None, error)
