"""Runs one start of a step or a role: it is counted, has its own ledger, and never raises."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pydantic_graph import GraphRunContext

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.graph.definition import Role
from agent_utilities.graph.endings import Failure, Output
from agent_utilities.graph.sharing import Layout
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import (
    AmbiguousWrite,
    BudgetExceeded,
    LeftPending,
    ReplyCut,
    Stalled,
    StoreFailed,
    cause_of,
    is_blocking,
)
from agent_utilities.models.events import Denied, RoleFinished, StepFailed, StepStarted
from agent_utilities.models.external import Effect
from agent_utilities.models.nodes import Node, path_of
from agent_utilities.models.plan import Step, StepContext
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget

logger = logging.getLogger("agent_utilities")


@dataclass(slots=True)
class Assignment:
    """What one step or role is to do, and the worker that is to do it."""

    id: str
    worker: Role
    context: StepContext[Any]
    finished: Mapping[str, Step] = field(default_factory=dict)
    """The steps behind `context.inputs`."""
    specialist: str | None = None
    budget: ExecutionBudget | None = None
    effect: Effect | None = None
    plan: Sequence[Step] = ()
    """All the steps of the plan, if this is a step."""
    left_undone: Sequence[Step] = ()
    """The steps of the last plan that did not finish, if this is the planner."""
    layout: Layout | None = None
    """How its prompt is laid out, if other prompts share a part of it."""
    budget_note: Callable[[], str] | None = None
    """Returns what a model or an agent is told of the budget."""
    instructions: str | None = None
    """What a model or an agent is told of its role."""
    output_type: Any = None
    """The type that a model or an agent must return; None for its own type."""
    problem_in: Callable[[Any], str | None] | None = None
    """Returns why an output will not do, or None. A model is asked again with the reason; a function fails."""


@dataclass(slots=True)
class Start:
    """The ledger and the node of an assignment that was admitted."""

    ledger: Ledger
    node: Node | None


class StepRunner(Protocol):
    """Runs the agents and the functions of a graph. The engine supplies it."""

    def wait_for_readers(self) -> Awaitable[None]:
        """Wait out any backpressure. Await it before each start."""

    def open_ledger(self, assignment: Assignment, node: Node | None) -> Ledger:
        """Open the ledger of one start, with what it had left if it began on another worker."""

    async def run(self, assignment: Assignment, start: Start) -> Any:
        """Run the assignment's worker, with all that it spends drawn on the ledger of its start."""

    def note_replanned(self, step_ids: Collection[str]) -> None:
        """Note that a new plan may do these steps over. Their writes must not be repeated."""


LoopContext = GraphRunContext[GraphState, StepRunner]


def role_assignment(state: GraphState, role: str, **details: Any) -> Assignment:
    """Return an assignment for the planner, the synthesizer or the verifier, which each see all that is finished."""
    draft = state.draft.value if state.draft else None
    context = replace(state.request, inputs=dict(state.results), feedback=state.feedback, output=draft)
    # A role that is consulted again is likely to be once more, with the same results and perhaps others after them.
    is_again = role in state.consulted
    state.consulted.add(role)
    layout = Layout(list(state.results), [len(state.results)]) if is_again else None
    return Assignment(role, state.graph.roles[role], context, state.finished, layout=layout, **details)


def start(ctx: LoopContext, assignment: Assignment) -> Start | Stop | Failure:
    """Count the assignment as a transition and open its ledger, or return why it cannot start."""
    state = ctx.state
    if failure := state.resumed.failures.pop(assignment.id, None):
        return failure
    node = state.node and state.node.child(state.resumed.nodes.pop(assignment.id, None))
    ledger, goes_on = ctx.deps.open_ledger(assignment, node), bool(node and node.id in state.counted_starts)
    try:
        if goes_on:
            ledger.require()
        else:
            ledger.count("node_transitions")
    except (BudgetExceeded, StoreFailed) as denial:
        _end(state, ledger)
        state.emit(Denied(assignment.id, "step", assignment.id, cause_of(denial)))
        return denial.stop if isinstance(denial, BudgetExceeded) else Failure(None, denial)
    state.step_ledgers.append((assignment.id, ledger))
    state.emit(StepStarted(assignment.id, path_of(node), goes_on=goes_on))
    return Start(ledger, node)


async def finish(ctx: LoopContext, assignment: Assignment, started: Start) -> Output | Failure | Stop:
    """Run a started assignment, and return how it ended.

    An answer is kept even if a cap tripped meanwhile: it is paid for.
    """
    ledger = started.ledger
    try:
        if assignment.budget and assignment.budget.max_duration_seconds is not None:
            ending = await run_to_deadline(_attempt(ctx.deps, assignment, started), ledger)
        else:
            ending = await _attempt(ctx.deps, assignment, started)
    finally:
        _end(ctx.state, ledger)
    if isinstance(ending, Output):
        return ending
    # Whatever a denial was turned into on its way up, the ledger knows.
    if stop := ledger.account.stop or ctx.state.ledger.stop:
        ctx.state.emit(StepFailed(assignment.id, stop.dimension))
        return stop
    assert ending is not None, "Only a deadline cuts a step off, and that leaves a stop."
    is_expected = isinstance(ending.error, Stalled | ReplyCut | LeftPending | AmbiguousWrite | StoreFailed)
    if ctx.state.logs_failures:
        logger.warning("%s", ending, exc_info=None if is_expected else ending.error)
    cause = cause_of(ending.error)
    is_its_own = not (is_blocking(cause) or ledger.fault)
    ctx.state.emit(StepFailed(assignment.id, cause, str(ending) if is_its_own and ctx.state.can_be_taken_over else ""))
    return ending


async def perform(ctx: LoopContext, assignment: Assignment) -> Output | Failure | Stop:
    """Start and finish the assignment of the planner, the synthesizer or the verifier."""
    if assignment.id in ctx.state.resumed.role_outputs:
        return Output(ctx.state.resumed.role_outputs.pop(assignment.id))
    await ctx.deps.wait_for_readers()
    started = start(ctx, assignment)
    ending = await finish(ctx, assignment, started) if isinstance(started, Start) else started
    if isinstance(ending, Output):
        ctx.state.failures.pop(assignment.id, None)
        ctx.state.emit(RoleFinished(assignment.id, ending.value))
    return ending


async def _attempt(workers: StepRunner, assignment: Assignment, started: Start) -> Output | Failure:
    try:
        return Output(await workers.run(assignment, started))
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # `sys.exit()` or a stray cancellation fails the step, not the process.
        if isinstance(error, asyncio.CancelledError) and started.ledger.is_closed:
            raise
        return Failure(assignment.id, error)


def _end(state: GraphState, ledger: Ledger) -> None:
    ledger.end()
    if ledger.account.stop:
        state.step_stops.append(ledger.account.stop)
