"""`run_graph`: wires a run, keeps its deadline, and surfaces the outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart

from agent_utilities.budget.deadline import run_to_deadline, to_its_end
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
from agent_utilities.metering.wrap_up import WrapUp
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.events import RunFinished, RunStarted
from agent_utilities.models.plan import DepsT, StepContext
from agent_utilities.models.result import GraphResult, OutputT, attach
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration import keeping
from agent_utilities.orchestration.arguments import Order, Query
from agent_utilities.orchestration.events import EventStream, log_reader, parent_reader
from agent_utilities.orchestration.host import Host, host_of_next_run, take_host
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.outcome import exception_of, outcome_of, result_of, setback_of
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.orchestration.telemetry import Telemetry
from agent_utilities.store.address import Location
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
    tenant: str | None = None,
) -> GraphResult[OutputT]:
    """Run a graph, or one bare agent or function, under a budget that it cannot pass.

    A `ConfigurationError` is raised before anything is spent. After that a result is returned whatever happens,
    and only the caller's own cancellation propagates.

    With `tenant`, all that it spends is also drawn on that tenant's quota in `store`.

    Called inside another run, this draws on that run's budget too, is kept in its store, and takes its guards, prices
    and gateway as defaults.
    """
    order = Order.checked(
        graph, query, budget, guards, deps, message_history, prices, gateway, store, audit, run_id, tenant
    )
    parent = current_scope.get()
    ledger = parent.ledger.child(budget) if parent else open_ledger(budget or _DEFAULT_BUDGET)
    return cast(GraphResult[OutputT], await execute(order, ledger, parent))


def open_ledger(budget: ExecutionBudget) -> Ledger:
    return Ledger.open(budget, asyncio.get_running_loop().time, host_of_next_run.get().since)


async def execute(order: Order, ledger: Ledger, parent: Scope | None) -> GraphResult[Any]:
    try:
        execution = Execution(order, ledger, parent, take_host())
        await execution.prepare()
    except BaseException:
        ledger.close()
        raise
    return await execution.perform()


class Execution:
    def __init__(self, order: Order, ledger: Ledger, parent: Scope | None, host: Host) -> None:
        self._order, self._ledger, self._parent, self._host = order, ledger, parent, host
        above, recorder = parent.run if parent else None, Recorder()
        budget = order.budget or (ledger.remaining() if parent else _DEFAULT_BUDGET)
        telemetry = Telemetry(order, budget, recorder.masker, is_nested=parent is not None)
        record, unit = keeping.record_of(order, budget, ledger, recorder, parent, host), keeping.unit_of(order, parent)
        journal = record.read if record else None
        events = EventStream(
            recorder.read,
            host.handover.around(journal, ledger) if journal and host.handover else journal,
            host.feed.reader(order.run_id, budget, ledger, recorder.masker) if host.feed else None,
            *telemetry.readers(),
            log_reader(order.run_id),
            parent_reader(parent, unit) if parent else None,
        )
        kept_in, outer_session = record or (above.record if above else None), above.session if above else None
        self._run = Run(
            id=order.run_id,
            root_id=above.root_id if above and not record else order.root_id,
            ledger=ledger,
            guards=order.guards or (above.guards if above else _DEFAULT_GUARDS),
            guarded=above.guarded if above and not order.guards else ledger,
            prices={**(above.prices if above else {}), **order.prices},
            emit=events.emit,
            session=Session(order.gateway, order.run_id, ledger, events.emit, kept_in, outer_session, host.person),
            record=kept_in,
            deps=above.deps if above and not record else order.request.deps,
            text=host.text or (above.text if above else None),
            tracing=telemetry if telemetry.is_tracing else None,
        )
        self._workers = ScopedWorkers(self._run, unit, parent.within if parent else (), order.prompt, order.is_direct)
        self._state = GraphState(order.graph, order.request, ledger, events.emit, recorder.externals, unit)
        self._changed_plan = keeping.take_over(self._state, recorder, self._run, order)
        self._budget, self._recorder, self._record, self._events = budget, recorder, record, events
        self._telemetry = telemetry
        self._wrap_up: WrapUp | None = None

    async def prepare(self) -> None:
        """Raise `ConfigurationError` for all that can be seen beforehand, and then begin the run in its store."""
        order = self._order
        await seam.install()
        await preflight.check(order.graph, self._run, order.request.deps)
        if order.graph.wrapper_up:
            self._wrap_up = await WrapUp.set_aside(self._state, self._run)
        if self._record:
            await self._record.open(order.decisions)

    async def perform(self) -> GraphResult[Any]:
        with self._telemetry.span_of_run(self._ledger):
            try:
                await self._work()
            except BaseException:
                await to_its_end(self._conclude(was_cancelled=True))
                raise
            return await to_its_end(self._conclude(was_cancelled=False))

    async def _work(self) -> None:
        state, events = self._state, self._events
        events.emit(RunStarted(self._ledger.remaining()))
        if self._host.feed and state.plan.steps:
            self._host.feed.carry_over(state.plan, state.results)
        if self._changed_plan:
            events.emit(self._changed_plan)
        await run_to_deadline(_run_loop(state, self._workers), self._ledger)
        if self._wrap_up and state.stop and not state.wrapped_up:
            with events.lock:  # A thread that was left behind can still emit.
                self._recorder.catch_up()
                unfinished = self._recorder.unfinished()
            await self._wrap_up.write(unfinished, self._recorder.externals.pending())

    async def _conclude(self, *, was_cancelled: bool) -> GraphResult[Any]:
        state, recorder, order = self._state, self._recorder, self._order
        self._ledger.close()
        await self._run.session.close()
        if self._parent and state.stop:  # A nested run returns on a stop, and its caller may take that for a result.
            self._parent.caller().report_denial(BudgetExceeded(state.stop))
        if self._run.record and state.unit:
            self._run.record.close_tally(state.unit)
        self._events.emit(RunFinished(outcome_of(setback_of(state), recorder.externals, was_cancelled), state.stop))

        def result_now() -> GraphResult[Any]:
            return result_of(state, recorder, order, self._run.root_id, self._budget, was_cancelled=was_cancelled)

        handover = self._host.handover
        if self._record and handover and handover.leaves(is_cut_short=was_cancelled or bool(self._ledger.fault)):
            await self._record.leave()
            return result_now()
        for pending in recorder.externals.pending() if was_cancelled else ():  # The caller gets no handoff to say so.
            logger.warning("Run %s was cancelled, and leaves %s", order.run_id, pending)
        result = await self._record.close(result_now) if self._record else result_now()
        query = ModelRequest([UserPromptPart(order.prompt)])
        attach(result, exception_of(state, setback_of(state)), state.stop, query, self._workers.direct_messages)
        self._telemetry.report(result)
        for keep in self._host.on_result:
            keep(result)
        return result


async def _run_loop(state: GraphState, workers: ScopedWorkers) -> None:
    try:
        with Agent.using_thread_executor(THREADS):
            await the_loop().run(state=state, deps=workers)
    except Exception as error:  # Such as a validator of `output_type` that raises. The finished work still counts.
        logger.exception("Run %s failed", workers.of_run.id)
        state.ended_by = Failure(None, error)
