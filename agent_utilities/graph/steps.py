"""Runs one start of a step, an item or a role: it is counted, has its own ledger, and never raises."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pydantic_graph import GraphRunContext

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.graph import retries
from agent_utilities.graph.definition import Role, Specialist, asks_a_model
from agent_utilities.graph.endings import Failure, Output
from agent_utilities.graph.items import Items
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
from agent_utilities.models.nodes import Node, path_of
from agent_utilities.models.plan import Step, StepContext
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget

logger = logging.getLogger("agent_utilities")


@dataclass(slots=True)
class Item:
    """One item of a mapped step, as it is handed out."""

    of: Items
    index: int
    ledger: Ledger
    """The ledger of the whole step."""
    id: str


@dataclass(slots=True)
class Assignment:
    """What one step, item or role is to do, and the worker that is to do it."""

    id: str
    worker: Role
    context: StepContext[Any]
    state: GraphState
    step: Step | None = None
    """None for a role."""
    specialist: Specialist[Any] | None = None
    item: Item | None = None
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

    @property
    def asks_a_model(self) -> bool:
        """Whether its worker is an agent or a model, rather than a function."""
        return self.specialist.is_an_agent if self.specialist else asks_a_model(self.worker)

    @property
    def item_key(self) -> str | None:
        """What its item is known by in any run."""
        return self.item.of.key(self.item.index) if self.item else None

    @property
    def budget(self) -> ExecutionBudget | None:
        """Its own caps."""
        return self.specialist.caps if self.specialist else None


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

    def follow(self, ledger: Ledger, node: Node | None) -> None:
        """Note that a retry, which has a node of its own, goes on with this ledger."""

    def give_up(self, id: str, earlier_node: str | None = None) -> None:
        """Note that other work may do a step or an item over, and must not repeat its writes."""

    def digest_of(self, item: object) -> str:
        """Return a digest of an item's content. One that holds such a thing as a lock gets a token of this run."""


LoopContext = GraphRunContext[GraphState, StepRunner]


def step_assignment(state: GraphState, step: Step, item: Item | None, layout: Layout | None) -> Assignment:
    """Return the assignment of a step, or of one of its items."""
    specialist, request = state.graph.team[step.specialist], state.request
    context = StepContext(
        query=request.query,
        task=step.task,
        deps=request.deps,
        attachments=request.attachments,
        message_history=request.message_history,
        item=item and item.of.values[item.index],
    )
    if step.needs or state.objection:
        _add_inputs(context, step.inputs, state)
    return Assignment(item.id if item else step.id, specialist.worker, context, state, step, specialist, item, layout)


def _add_inputs(context: StepContext[Any], needs: list[str], state: GraphState) -> None:
    """Give a step the results that it needs, and tell it of any that are missing and of an objection."""
    context.inputs = {id: state.results[id] for id in needs if id in state.results}
    notes = [str(state.objection)] if state.objection else []
    if state.items or len(context.inputs) < len(needs):
        context.left_out = missing = state.left_out_of(needs)
        notes += (f"{missing[id]}\nIt was optional, so go on without it." for id in needs if id in missing)
        notes += state.gaps_in(context.inputs)
    context.feedback = "\n".join(notes) or None


def role_assignment(state: GraphState, role: str, worker: Role | None = None, **details: Any) -> Assignment:
    """Return an assignment for the planner, the synthesizer or the verifier, which each see all that is finished."""
    draft = state.draft.value if state.draft else None
    context = replace(
        state.request, inputs=dict(state.results), left_out=state.left_out, feedback=state.feedback, output=draft
    )
    # A role that is consulted again is likely to be once more, with the same results and perhaps others after them.
    is_again = role in state.consulted
    state.consulted.add(role)
    layout = Layout(list(state.results), [len(state.results)]) if is_again else None
    return Assignment(role, worker or state.graph.roles[role], context, state, layout=layout, **details)


def start(ctx: LoopContext, assignment: Assignment) -> Start | Stop | Failure:
    """Count the assignment as a transition and open its ledger, or return why it cannot start."""
    state = ctx.state
    if failure := state.resumed.failures.pop(assignment.id, None):
        return failure
    node = state.node and state.node.child(state.resumed.nodes.pop(assignment.id, None))
    started = Start(ctx.deps.open_ledger(assignment, node), node)
    if denial := _admit(state, assignment, started):
        _end(state, started.ledger)
        return denial
    if not assignment.item:
        state.step_ledgers.append((assignment.id, started.ledger))
    return started


def _admit(state: GraphState, assignment: Assignment, started: Start) -> Stop | Failure | None:
    node, item = started.node, assignment.item
    goes_on = bool(node and node.id in state.counted_starts)
    try:
        if goes_on:
            started.ledger.require()
        else:
            started.ledger.count("node_transitions")
    except (BudgetExceeded, StoreFailed) as denial:
        state.emit(Denied(assignment.id, "step", assignment.id, cause_of(denial)))
        return denial.stop if isinstance(denial, BudgetExceeded) else Failure(None, denial)
    event = StepStarted(assignment.id, path_of(node), goes_on=goes_on)
    if item:
        event.item_of, event.item_key = item.of.step.id, assignment.item_key if node else None
    state.emit(event)
    return None


async def finish(ctx: LoopContext, assignment: Assignment, started: Start) -> Output | Failure | Stop:
    """Run a started assignment, and return how it ended.

    An answer is kept even if a cap tripped meanwhile: it is paid for.
    """
    ledger, budget = started.ledger, assignment.budget
    has_retries = assignment.specialist and assignment.specialist.retries
    work = (_with_retries if has_retries else _attempt)(ctx, assignment, started)
    try:
        ending = await (run_to_deadline(work, ledger) if budget and budget.max_duration_seconds is not None else work)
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


async def _with_retries(ctx: LoopContext, assignment: Assignment, started: Start) -> Output | Failure:
    """Try a step until it gives a result or may not be tried again. Each try is a transition, on the one ledger."""
    assert assignment.specialist
    state, id, ledger, context = ctx.state, assignment.id, started.ledger, assignment.context
    used, told = state.resumed.retries.pop(id, 0), list[str]()
    while True:
        feedback = "\n".join(filter(None, [context.feedback, *told])) or None
        its_own = replace(context, inputs=dict(context.inputs), feedback=feedback)  # The last try may have changed it.
        ending = await _attempt(ctx, replace(assignment, context=its_own), started)
        if isinstance(ending, Output) or used >= assignment.specialist.retries:
            return ending
        used += 1
        seconds = retries.back_off(used)
        is_free_to = not (ledger.stop or ledger.fault or state.outside.needs_review(id)) and ledger.has_time_for(
            seconds
        )
        if not (is_free_to and retries.is_ordinary(ending.error)):
            return ending
        logger.info("%s. It is tried again in %.1f s.", str(ending).removesuffix("."), seconds)
        state.emit(StepFailed(id, cause_of(ending.error), will_retry=True))
        await ledger.pause(seconds)
        await ctx.deps.wait_for_readers()
        # As when a new plan replaces it, so that the new try has to retrace its writes.
        ctx.deps.give_up(id)
        started = Start(ledger, state.node and state.node.child())
        ctx.deps.follow(ledger, started.node)
        if _admit(state, assignment, started):
            return ending
        told = [f"This is another try. {ending}", *state.done_writes([id])]


async def _attempt(ctx: LoopContext, assignment: Assignment, started: Start) -> Output | Failure:
    try:
        return Output(await ctx.deps.run(assignment, started))
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # `sys.exit()` or a stray cancellation fails the step, not the process.
        if isinstance(error, asyncio.CancelledError) and started.ledger.is_closed:
            raise
        if started.ledger.is_being_cancelled:  # Its calls are refused a moment before the cancellation gets to it.
            raise asyncio.CancelledError from error
        return Failure(assignment.id, error)


def _end(state: GraphState, ledger: Ledger) -> None:
    ledger.end()
    if ledger.account.stop:
        state.step_stops.append(ledger.account.stop)
