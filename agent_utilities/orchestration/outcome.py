"""Reads a run's outcome from its final state."""

from agent_utilities.graph.routes import Failure, Objection, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import Stalled
from agent_utilities.models.result import GraphResult, Metadata, Outcome, Results
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.externals import Externals
from agent_utilities.orchestration.handoff import handoff_of
from agent_utilities.orchestration.recorder import Recorder


def setback_of(state: GraphState) -> Setback | None:
    """What kept the run from `ok`. A cap comes before a stall, and a stall before any other failure."""
    setback = state.stop or state.ended_by
    if isinstance(setback, Failure):
        optional = {step.id for step in state.plan.steps if step.optional}
        stalls = (it for it in state.failures.values() if isinstance(it.error, Stalled) and it.step_id not in optional)
        return next(stalls, setback)
    return setback


def outcome_of(setback: Setback | None, externals: Externals) -> Outcome:
    match setback:
        case Stop():
            return "budget_exceeded"
        case _ if externals.needs_review():
            return "needs_review"
        case Failure():
            return "stalled" if isinstance(setback.error, Stalled) else "error"
        case Objection():
            return "unverified"
    return "ok"


def result_of(
    state: GraphState, setback: Setback | None, recorder: Recorder, run_id: str, budget: ExecutionBudget
) -> GraphResult:
    externals, masker, now = recorder.externals, recorder.masker, state.ledger.clock()
    outcome = outcome_of(setback, externals)
    answer = state.draft.value if state.draft else None
    has_output = outcome in ("ok", "unverified")
    is_out_of_time = bool(state.ledger.stop and state.ledger.seconds_left == 0)
    # A planner that fails while replanning must not hide why it was asked.
    causes: list[object] = (
        [setback, *state.failures.values(), state.objection] if isinstance(setback, Failure) else [setback]
    )
    if externals.needs_review():
        causes.insert(outcome != "needs_review", f"Needs review: {' '.join(map(str, externals.pending()))}")
    error = masker.text("\n".join(dict.fromkeys(map(str, filter(None, causes))))) or None
    result: GraphResult = GraphResult(
        metadata=Metadata(
            run_id=run_id,
            outcome=outcome,
            budget_dimension=setback.dimension if isinstance(setback, Stop) else None,
            usage=state.ledger.usage(),
            usage_by_step={step_id: first.usage(*rest) for step_id, (first, *rest) in state.step_ledgers.items()},
        ),
        results=Results(
            output=answer if has_output else None,
            draft=None if has_output else answer,
            partial_results=state.results,
            unfinished=recorder.unfinished(),
        ),
        tool_calls=recorder.tool_calls("timeout" if is_out_of_time else "interrupted", now),
        external_calls=externals.calls(now, is_out_of_time=is_out_of_time),
        error=error,
    )
    if outcome != "ok":
        result.handoff = handoff_of(state, result, budget, externals, masker)
    return result


def exception_of(state: GraphState, setback: Setback | None) -> BaseException | None:
    """Under a budget stop, that of a step which had failed before it."""
    if isinstance(setback, Stop):
        setback = next(iter(state.failures.values()), None)
    return setback.error if isinstance(setback, Failure) else None
