"""`run_graph`: wires a run, keeps its deadline, and surfaces the outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessage

from agent_utilities.audit.log import Audit
from agent_utilities.budget.deadline import run_to_deadline, to_its_end
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.switching import short_switch_interval
from agent_utilities.budget.threads import THREADS
from agent_utilities.context import Caller, current_caller
from agent_utilities.gateway.definition import Gateway
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.graph.endings import Failure
from agent_utilities.graph.inputs import in_a_thread_if_large
from agent_utilities.graph.loop import run_loop
from agent_utilities.metering import patches, preflight
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.events import RunFinished, RunStarted
from agent_utilities.models.plan import DepsT, StepContext
from agent_utilities.models.result import GraphResult, OutputT
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.conversations import answer_of, with_conversation
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.nesting import note_changed_values
from agent_utilities.orchestration.outcome import outcome_of, result_of, setback_of
from agent_utilities.orchestration.request import Query, RunOptions, RunRequest
from agent_utilities.orchestration.wiring import DEFAULT_BUDGET, Execution
from agent_utilities.store.codec.large import require_storable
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
    labels: Mapping[str, str] | None = None,
    conversation_id: str | None = None,
) -> GraphResult[OutputT]:
    """Run a graph, or one bare agent or function, under a budget that it cannot pass.

    A `ConfigurationError` is raised before anything is spent. After that a result is returned whatever happens,
    and only the caller's own cancellation propagates.

    With `tenant`, all that it spends is also drawn on that tenant's quota in `store`. With `conversation_id`, the
    store keeps the chat, in place of `message_history`. `labels` are your own tags, for `list_runs`.

    Called inside another run, this draws on that run's budget too, is kept in its store, and takes its guards, prices
    and gateway as defaults.
    """
    return await run_with(
        RunOptions(),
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
        labels=labels,
        conversation_id=conversation_id,
    )


async def run_with(options: RunOptions, /, graph: Any, query: Query, **arguments: Any) -> GraphResult[Any]:
    """Do as `run_graph` does, with the options of a stream, a command or a server."""
    return await execute(RunRequest.checked(graph, query, **arguments), options, current_caller())


async def execute(request: RunRequest, options: RunOptions, parent: Caller | None = None) -> GraphResult[Any]:
    """Prepare a run, work until it is done or stopped, and conclude it, even if the caller cancels."""
    execution = await prepare(request, options, parent)
    with execution.telemetry.span_of_run(execution.ledger), short_switch_interval(execution.ledger.seconds_left):
        try:
            was_cancelled = await _unless_cancelled(_work(execution), execution)
        except BaseException:
            await to_its_end(_conclude(execution, was_cancelled=True))
            raise
        return await to_its_end(_conclude(execution, was_cancelled=was_cancelled))


async def prepare(request: RunRequest, options: RunOptions, parent: Caller | None = None) -> Execution:
    """Wire a run, raise `ConfigurationError` for all that can be seen beforehand, and begin the run in its store."""
    if parent:
        ledger = parent.ledger.child(request.budget)
    else:
        ledger = Ledger.open(request.budget or DEFAULT_BUDGET, asyncio.get_running_loop().time, options.since)
    try:
        request = await with_conversation(request)
        execution = Execution(request, options, ledger, parent)
        run = execution.run
        await patches.install()
        await preflight.check(request.graph, run, request.context.deps)
        if request.graph.wrap_up_role:
            execution.wrap_up = await WrapUp.set_aside(execution.state, run)
        if execution.record:
            if run.tallies:
                run.tallies.carry_over()
            await execution.record.open(request.decisions)
    except BaseException:
        ledger.close()
        raise
    return execution


async def _unless_cancelled(work: Coroutine[Any, Any, None], execution: Execution) -> bool:
    """Await `work`, and return whether `cancel_run` cut it short."""
    if (record := execution.record) is None:
        await work
        return False
    loop, scope, is_working = asyncio.get_running_loop(), asyncio.timeout(None), True

    def cut_short() -> None:
        if is_working:
            execution.ledger.shut()  # At once, since a call may be waiting for the same commit.
            scope.reschedule(0)

    def on_cancel(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(cut_short)

    try:
        async with scope:
            record.outbox.cancelled.add_done_callback(on_cancel)
            await work
    except TimeoutError:
        if not scope.expired():
            raise
    finally:
        is_working = False
    return scope.when() is not None


async def _work(execution: Execution) -> None:
    """Run the loop to its deadline, and wrap up after a stop."""
    state, events, recorder = execution.state, execution.events, execution.recorder
    events.emit(RunStarted())
    if execution.changed_plan:
        events.emit(execution.changed_plan)
    await run_to_deadline(_run_loop(execution), execution.ledger)
    if execution.wrap_up and state.stop and not (state.wrapped_up or state.has_an_answer_despite_stops):
        with events.lock:  # A thread that was left behind can still emit.
            unfinished = recorder.unfinished(state.results)
        await execution.wrap_up.write(unfinished, recorder.pending.entries())


async def _run_loop(execution: Execution) -> None:
    try:
        if execution.options.wait_for_turn:
            await execution.options.wait_for_turn()
        with Agent.using_thread_executor(THREADS):
            await run_loop(execution.state, execution.runner)
        await _require_a_storable_output(execution)
    except Exception as error:  # Such as a validator of `output_type` that raises. The finished work still counts.
        logger.exception("Run %s failed", execution.run.id)
        execution.state.ended_by = Failure(None, error)


async def _require_a_storable_output(execution: Execution) -> None:
    """Raise if a stored run would end `ok` with an output that those who read the store could not be given."""
    state = execution.state
    if execution.record and state.draft and setback_of(state) is None:
        await in_a_thread_if_large(partial(require_storable, what="The output"), state.draft.value)


async def _conclude(execution: Execution, *, was_cancelled: bool) -> GraphResult[Any]:
    """Close all that the run has open, and store and return its result."""
    state, run, record, pending = execution.state, execution.run, execution.record, execution.recorder.pending
    run.ledger.close()
    run.has_finished = not (was_cancelled or state.stop or run.ledger.fault)
    run.portal.close()
    await run.session.close()
    if execution.parent:
        _report_to_parent(execution, execution.parent)
    with execution.events.lock:
        _end_open_calls(execution, was_cancelled=was_cancelled)
        run.emit(RunFinished(outcome_of(setback_of(state), pending, was_cancelled), state.stop))
    result_now, drain = partial(result_of, execution, was_cancelled=was_cancelled), execution.options.drain
    may_leave = record and not record.outbox.cancelled.done()
    if record and may_leave and drain and drain.leaves(is_cut_short=was_cancelled or bool(run.ledger.fault)):
        await record.leave()
        return result_now()
    for entry in pending.entries() if was_cancelled else ():  # The caller gets no handoff to say so.
        logger.warning("Run %s was cancelled, and leaves %s", run.id, entry)
    answer = partial(answer_of, execution.request)
    result = await record.close(result_now, execution.events.denials.left_out, answer) if record else result_now()
    execution.telemetry.report(result)
    for keep in execution.options.on_result:
        keep(result)
    return result


def _report_to_parent(execution: Execution, parent: Caller) -> None:
    if stop := execution.state.stop:  # A nested run returns on a stop, and its caller may take that for a result.
        parent.report_denial(BudgetExceeded(stop))
    if node := execution.node:
        note_changed_values(execution.request, parent, node)
        if tallies := execution.run.tallies:
            tallies.write(closing=node.id)


def _end_open_calls(execution: Execution, *, was_cancelled: bool) -> None:
    """Emit an end for every step and call that was cut off."""
    ledger, stop = execution.ledger, execution.state.stop
    is_out_of_time = bool(ledger.stop and ledger.seconds_left == 0)
    cause = stop.dimension if stop and (is_out_of_time or not was_cancelled) else "cancelled"
    execution.events.cut_off(cause, ledger.clock(), is_out_of_time=is_out_of_time)
