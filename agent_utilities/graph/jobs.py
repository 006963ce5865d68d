"""One start of a step or a role: counted, run under its own ledger, and never raising."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pydantic_graph import GraphRunContext

from agent_utilities.budget.deadline import run_to_deadline
from agent_utilities.budget.ledger import Ledger
from agent_utilities.graph.definition import Role
from agent_utilities.graph.routes import Answer, Failure
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import (
    AmbiguousWrite,
    BudgetExceeded,
    LeftPending,
    ReplyCut,
    Stalled,
    StoreFailed,
    cause_of,
    is_a_hold_up,
)
from agent_utilities.models.events import Denied, RoleFinished, StepFailed, StepStarted
from agent_utilities.models.external import Effect
from agent_utilities.models.plan import Step, StepContext
from agent_utilities.models.stop import Stop
from agent_utilities.models.units import Unit, trail_of
from agent_utilities.models.usage import ExecutionBudget

logger = logging.getLogger("agent_utilities")


@dataclass(slots=True)
class Job:
    id: str
    worker: Role
    context: StepContext[Any]
    finished: Mapping[str, Step] = field(default_factory=dict)
    """The steps behind `context.inputs`."""
    specialist: str | None = None
    budget: ExecutionBudget | None = None
    effect: Effect | None = None
    plan: Sequence[Step] = ()
    """For a step, all the steps of its plan."""
    left_undone: Sequence[Step] = ()
    """For the planner, the steps of its last plan that did not finish."""
    instructions: str | None = None
    """What a model or an agent is told of its role."""
    output_type: Any = None
    """What a model or an agent must give; None for its own type."""
    fault_in: Callable[[Any], str | None] | None = None
    """Why an output will not do. A model is asked again with the reason; a function fails."""


@dataclass(slots=True)
class Start:
    ledger: Ledger
    unit: Unit | None


class Workers(Protocol):
    async def keep_pace(self) -> None:
        """Await this before a job is started, if the ledger is paced."""

    async def run(self, job: Job, start: Start) -> Any:
        """Run the job's worker, with all that it spends drawn on the ledger of its start."""

    def note_replanned(self, step_ids: Collection[str]) -> None:
        """These steps may be done over, but their writes must not be."""


Node = GraphRunContext[GraphState, Workers]


def role_job(state: GraphState, role: str, **details: Any) -> Job:
    """A job for the planner, the synthesizer or the verifier, each of which sees all that is finished."""
    draft = state.draft.value if state.draft else None
    context = replace(state.request, inputs=dict(state.results), feedback=state.feedback, output=draft)
    return Job(role, state.graph.roles[role], context, state.finished, **details)


def start(state: GraphState, job: Job) -> Start | Stop | Failure:
    """Count the job as a transition, and open its ledger."""
    if failure := state.resumed.failures.pop(job.id, None):
        return failure
    ledger = state.ledger.child(job.budget, job.id)
    unit = state.unit and state.unit.child(state.resumed.units.pop(job.id, None))
    goes_on = bool(unit and state.stints and state.stints.go_on(unit.id, ledger))
    try:
        if goes_on:
            ledger.raise_if_stopped()
        else:
            ledger.count("node_transitions")
    except (BudgetExceeded, StoreFailed) as denial:
        _end(state, ledger)
        state.emit(Denied(job.id, "step", job.id, cause_of(denial)))
        return denial.stop if isinstance(denial, BudgetExceeded) else Failure(None, denial)
    state.step_ledgers.append((job.id, ledger))
    state.emit(StepStarted(job.id, trail_of(unit), goes_on=goes_on))
    return Start(ledger, unit)


async def finish(node: Node, job: Job, started: Start) -> Answer | Failure | Stop:
    """Run a started job. An answer is kept even if a cap tripped meanwhile: it is paid for."""
    ledger = started.ledger
    try:
        if job.budget and job.budget.max_duration_seconds is not None:
            ending = await run_to_deadline(_attempt(node.deps, job, started), ledger)
        else:
            ending = await _attempt(node.deps, job, started)
    finally:
        _end(node.state, ledger)
    if isinstance(ending, Answer):
        return ending
    # Whatever a denial was turned into on its way up, the ledger knows.
    if stop := ledger.own_stop or node.state.ledger.stop:
        node.state.emit(StepFailed(job.id, stop.dimension))
        return stop
    assert ending is not None, "Only a deadline cuts a job off, and that leaves a stop."
    is_expected = isinstance(ending.error, Stalled | ReplyCut | LeftPending | AmbiguousWrite | StoreFailed)
    logger.warning("%s", ending, exc_info=None if is_expected else ending.error)
    cause = cause_of(ending.error)
    is_its_own = not (is_a_hold_up(cause) or ledger.fault)
    node.state.emit(StepFailed(job.id, cause, str(ending) if is_its_own and node.state.stints else ""))
    return ending


async def perform(node: Node, job: Job) -> Answer | Failure | Stop:
    """Start and finish the job of the planner, the synthesizer or the verifier."""
    if job.id in node.state.resumed.role_outputs:
        return Answer(node.state.resumed.role_outputs.pop(job.id))
    if node.state.ledger.is_paced:
        await node.deps.keep_pace()
    started = start(node.state, job)
    ending = await finish(node, job, started) if isinstance(started, Start) else started
    if isinstance(ending, Answer):
        node.state.failures.pop(job.id, None)
        node.state.emit(RoleFinished(job.id, ending.value))
    return ending


async def _attempt(workers: Workers, job: Job, started: Start) -> Answer | Failure:
    try:
        return Answer(await workers.run(job, started))
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # `sys.exit()` or a stray cancellation fails the step, not the process.
        if isinstance(error, asyncio.CancelledError) and started.ledger.is_closed:
            raise
        return Failure(job.id, error)


def _end(state: GraphState, ledger: Ledger) -> None:
    ledger.end()
    if ledger.own_stop:
        state.step_stops.append(ledger.own_stop)
