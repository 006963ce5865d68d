"""`run_graph`: wires a run, keeps its deadline, and surfaces the outcome."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeAlias, cast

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
from agent_utilities.models.events import RunFinished, RunStarted
from agent_utilities.models.plan import DepsT, StepContext
from agent_utilities.models.result import GraphResult, OutputT, attach
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.arguments import Query, as_graph, checked_prices, prompt_of, request_of, require
from agent_utilities.orchestration.events import EventStream, log_reader, parent_reader
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.outcome import exception_of, outcome_of, result_of, setback_of
from agent_utilities.orchestration.recorder import Recorder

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
    run_id: str | None = None,
) -> GraphResult[OutputT]:
    """Run a graph, or one bare agent or function, under a budget that it cannot pass.

    A `ConfigurationError` is raised before anything is spent. After that a result is returned whatever happens,
    and only the caller's own cancellation propagates.

    Called inside another run, this draws on that run's budget too, and takes its guards, prices and gateway as
    defaults.
    """
    require("budget", budget, ExecutionBudget)
    require("guards", guards, LoopGuards)
    require("gateway", gateway, Gateway)
    require("run_id", run_id, str)
    prompt = prompt_of(query)
    request = request_of(prompt, deps, message_history)
    own_prices, run_id = checked_prices(prices), as_text(run_id or uuid.uuid4().hex)

    parent = current_scope.get()
    ledger = _open_ledger(budget, parent)
    recorder = Recorder()
    events = EventStream(recorder.read, log_reader(run_id), parent_reader(parent) if parent else None)
    run = Run(
        id=run_id,
        ledger=ledger,
        guards=guards or (parent.run.guards if parent else _DEFAULT_GUARDS),
        guarded=parent.run.guarded if parent and not guards else ledger,
        prices={**(parent.run.prices if parent else {}), **own_prices},
        emit=events.emit,
        session=Session(gateway, run_id, ledger, events.emit, parent.run.session if parent else None),
    )
    workers = ScopedWorkers(run, parent.within if parent else (), prompt, is_direct=not isinstance(graph, AgentGraph))
    try:
        state = GraphState(as_graph(graph, request.query), request, ledger, events.emit, recorder.externals)
        await seam.install()
        await preflight.check(state.graph, run, deps)
        events.emit(started := RunStarted(ledger.remaining()))
        await run_to_deadline(_run_loop(state, workers), ledger)
    except asyncio.CancelledError:
        for pending in recorder.externals.pending():  # There is no handoff to say so.
            logger.warning("Run %s was cancelled, and leaves %s", run_id, pending)
        raise
    finally:
        ledger.close()
        await run.session.close()

    setback = setback_of(state)
    events.emit(RunFinished(outcome_of(setback, recorder.externals), state.stop))
    result = result_of(state, setback, recorder, run_id, budget or (started.budget if parent else _DEFAULT_BUDGET))
    attach(result, exception_of(state, setback), ModelRequest([UserPromptPart(prompt)]), workers.direct_messages)
    return cast(GraphResult[OutputT], result)


def _open_ledger(budget: ExecutionBudget | None, parent: Scope | None) -> Ledger:
    if parent:
        return parent.ledger.child(budget)
    return Ledger.open(budget or _DEFAULT_BUDGET, asyncio.get_running_loop().time)


async def _run_loop(state: GraphState, workers: ScopedWorkers) -> None:
    try:
        with Agent.using_thread_executor(THREADS):
            await the_loop().run(state=state, deps=workers)
    except Exception as error:  # Such as a validator of `output_type` that raises. The finished work still counts.
        logger.exception("Run %s failed", workers.of_run.id)
        state.ended_by = Failure(None, error)
