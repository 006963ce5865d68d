"""Reads a run's outcome from its final state."""

from agent_utilities.graph.routes import Failure, Objection, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import Stalled
from agent_utilities.models.result import GraphResult, Metadata, Outcome, Results
from agent_utilities.models.stop import Stop
from agent_utilities.orchestration.recorder import Recorder


def setback_of(state: GraphState) -> Setback | None:
    """What kept the run from `ok`. A cap comes before a stall, and a stall before any other failure."""
    setback = state.stop or state.ended_by
    if isinstance(setback, Failure):
        optional = {step.id for step in state.plan.steps if step.optional}
        stalls = (it for it in state.failures.values() if isinstance(it.error, Stalled) and it.step_id not in optional)
        return next(stalls, setback)
    return setback


def outcome_of(setback: Setback | None) -> Outcome:
    match setback:
        case Stop():
            return "budget_exceeded"
        case Failure():
            return "stalled" if isinstance(setback.error, Stalled) else "error"
        case Objection():
            return "unverified"
    return "ok"


def result_of(state: GraphState, setback: Setback | None, recorder: Recorder, run_id: str) -> GraphResult:
    outcome = outcome_of(setback)
    answer = state.draft.value if state.draft else None
    has_output = outcome in ("ok", "unverified")
    is_out_of_time = state.ledger.stop and state.ledger.seconds_left == 0
    # A planner that fails while replanning must not hide why it was asked.
    causes = [setback, *state.failures.values(), state.objection] if isinstance(setback, Failure) else [setback]
    return GraphResult(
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
        tool_calls=recorder.tool_calls("timeout" if is_out_of_time else "interrupted", state.ledger.clock()),
        error=recorder.masker.text("\n".join(dict.fromkeys(map(str, filter(None, causes))))) or None,
    )


def exception_of(state: GraphState, setback: Setback | None) -> BaseException | None:
    """Under a budget stop, that of a step which had failed before it."""
    if isinstance(setback, Stop):
        setback = next(iter(state.failures.values()), None)
    return setback.error if isinstance(setback, Failure) else None
