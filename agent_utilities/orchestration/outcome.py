"""Reads a run's outcome from its final state."""

from pydantic_ai.messages import ModelRequest, UserPromptPart

from agent_utilities.graph.routes import Failure, Objection, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import Stalled, StoreFailed
from agent_utilities.models.result import GraphResult, Metadata, Outcome, Results, attach
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import Usage
from agent_utilities.orchestration.arguments import Order
from agent_utilities.orchestration.externals import Externals
from agent_utilities.orchestration.handoff import handoff_of, with_more_room
from agent_utilities.orchestration.wiring import Parts

CANCELLED = "The run was cancelled by its caller."

_MOST_PENDING_NAMED = 10


def setback_of(state: GraphState) -> Setback | None:
    """What kept the run from `ok`. A cap comes before a stall, and a stall before any other failure."""
    fault = state.ledger.fault
    setback = state.stop or (Failure(None, StoreFailed(fault)) if fault else state.ended_by)
    if isinstance(setback, Failure) and not fault:
        optional = {step.id for step in state.plan.steps if step.optional}
        stalls = (it for it in state.failures.values() if isinstance(it.error, Stalled) and it.step_id not in optional)
        return next(stalls, setback)
    return setback


def outcome_of(setback: Setback | None, externals: Externals, was_cancelled: bool) -> Outcome:
    match setback:
        case _ if was_cancelled:
            return "cancelled"
        case Stop():
            return "budget_exceeded"
        case _ if externals.is_unsettled(would_be_ok=setback is None):
            return "needs_review"
        case Failure():
            return "stalled" if isinstance(setback.error, Stalled) else "error"
        case Objection():
            return "unverified"
    return "ok"


def result_of(parts: Parts, *, was_cancelled: bool) -> GraphResult:
    state, recorder, order = parts.state, parts.recorder, parts.order
    setback, usage, before, stored = setback_of(state), state.ledger.usage(), order.runs_before, order.submitted
    stop = setback if isinstance(setback, Stop) and not was_cancelled else None
    externals, now = recorder.externals, state.ledger.clock()
    outcome = outcome_of(setback, externals, was_cancelled)
    answer = state.draft.value if state.draft else None
    has_output = outcome in ("ok", "unverified")
    wrap_up = state.wrapped_up.value if state.wrapped_up else None
    is_out_of_time = bool(state.ledger.stop and state.ledger.seconds_left == 0)
    result: GraphResult = GraphResult(
        metadata=Metadata(
            run_id=order.run_id,
            outcome=outcome,
            budget_dimension=stop.dimension if stop else None,
            usage=usage,
            usage_by_step=_usage_by_step(state, order),
            total_usage=sum((run.usage for run in before), usage),
            root_run_id=parts.run.root_id,
            resumed_from=before[-1].row.id if before else None,
            resume_reason=order.reason and as_text(order.reason),
            tenant=order.tenant,
            quota_resets_at=stop.quota[1].resets_at if stop and stop.quota else None,
            takeovers=len(stored.takeovers) + bool(stored.last_record) if stored else 0,
        ),
        results=Results(
            output=answer if has_output else wrap_up,
            draft=None if has_output else answer,
            partial_results=state.results,
            unfinished=recorder.unfinished(state.results),
        ),
        tool_calls=recorder.tool_calls("timeout" if is_out_of_time else "interrupted", now),
        external_calls=externals.calls(now, is_out_of_time=is_out_of_time),
        error=recorder.masker.text(_error_of(state, setback, outcome, externals)) or None,
    )
    if outcome != "ok":
        remaining = state.ledger.remaining()
        suggested = with_more_room(parts.budget, state.stop, wraps_up=state.graph.wrapper_up is not None)
        query, is_stored = state.request.query, order.store is not None
        result.handoff = handoff_of(result, recorder, query, state.finished, remaining, suggested, is_stored=is_stored)
    asked = ModelRequest([UserPromptPart(order.prompt)])
    attach(result, _exception_of(state, setback), state.stop, asked, parts.workers.direct_messages)
    return result


def _error_of(state: GraphState, setback: Setback | None, outcome: Outcome, externals: Externals) -> str:
    causes: list[object] = [CANCELLED if outcome == "cancelled" else setback]
    if isinstance(causes[0], Failure):  # A planner that fails while replanning must not hide why it was asked.
        causes += [*state.failures.values(), state.objection]
    if state.ledger.fault:
        causes.append(Failure(None, StoreFailed(state.ledger.fault)))
    if externals.is_unsettled(would_be_ok=setback is None) or externals.has("suspect"):
        pending = externals.pending()
        more = f" And {len(pending) - _MOST_PENDING_NAMED:,} more." if len(pending) > _MOST_PENDING_NAMED else ""
        named = " ".join(map(str, pending[:_MOST_PENDING_NAMED]))
        causes.insert(outcome != "needs_review", f"Needs review: {named}{more}")
    return "\n".join(dict.fromkeys(map(str, filter(None, causes))))


def _usage_by_step(state: GraphState, order: Order) -> dict[str, Usage]:
    by_step = order.submitted.timed_usage_by_step() if order.submitted else {}
    for id, ledger in state.step_ledgers:
        usage = ledger.usage(only_here=True)
        by_step[id] = by_step[id] + usage if id in by_step else usage
    return by_step


def _exception_of(state: GraphState, setback: Setback | None) -> BaseException | None:
    """Under a budget stop, that of a step which had failed before it."""
    if isinstance(setback, Stop):
        setback = next(iter(state.failures.values()), None)
    return setback.error if isinstance(setback, Failure) else None
