"""Reads a run's outcome from its final state, and writes the handoff of one that did not end `ok`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_ai.messages import ModelRequest, UserPromptPart

from agent_utilities.graph.endings import Failure, Objection, Setback
from agent_utilities.graph.items import item_id
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import Stalled, StoreFailed
from agent_utilities.models.handoff import Completed, Handoff, Pending
from agent_utilities.models.plan import Step
from agent_utilities.models.result import GraphResult, Metadata, Outcome, Results, Unfinished, attach
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget, Usage
from agent_utilities.orchestration.recorder import PendingLog, Recorder
from agent_utilities.orchestration.request import RunRequest
from agent_utilities.orchestration.suggestions import other_limits, suggested_budget
from agent_utilities.orchestration.wiring import Execution

CANCELLED = "The run was cancelled by its caller."

_MOST_PENDING_NAMED, _MOST_IDS_LISTED = 10, 20
_MOST_FAILURES_SHOWN, _MOST_STEPS_NAMED, _MOST_LINES = 3, 5, 3


def setback_of(state: GraphState) -> Setback | None:
    """Return what kept the run from `ok`. A cap comes before a stall, and a stall before any other failure."""
    fault = state.ledger.fault
    setback = state.stop or (Failure(None, StoreFailed(fault)) if fault else state.ended_by)
    if isinstance(setback, Failure) and not fault:
        optional = {step.id for step in state.plan.steps if step.optional}
        stalls = (it for it in state.failures.values() if isinstance(it.error, Stalled) and it.step_id not in optional)
        return next(stalls, setback)
    return setback


def outcome_of(setback: Setback | None, pending: PendingLog, was_cancelled: bool) -> Outcome:
    match setback:
        case _ if was_cancelled:
            return "cancelled"
        case Stop():
            return "budget_exceeded"
        case _ if pending.is_unsettled(would_be_ok=setback is None):
            return "needs_review"
        case Failure():
            return "stalled" if isinstance(setback.error, Stalled) else "error"
        case Objection():
            return "unverified"
    return "ok"


def result_of(execution: Execution, *, was_cancelled: bool) -> GraphResult:
    """Build a run's result from its final state, with a handoff unless it is `ok`."""
    state, recorder, request = execution.state, execution.recorder, execution.request
    setback, usage, before, stored = setback_of(state), state.ledger.usage(), request.runs_before, request.taken_over
    stop = setback if isinstance(setback, Stop) and not was_cancelled else None
    pending = recorder.pending
    outcome = outcome_of(setback, pending, was_cancelled)
    answer = state.draft.value if state.draft else None
    is_only_short_of_spared = stop and state.has_an_answer_despite_stops and not pending.is_unsettled(would_be_ok=True)
    has_output = outcome in ("ok", "unverified") or is_only_short_of_spared
    wrap_up = state.wrapped_up.value if state.wrapped_up else None
    result: GraphResult = GraphResult(
        metadata=Metadata(
            run_id=request.run_id,
            outcome=outcome,
            budget_dimension=stop.dimension if stop else None,
            usage=usage,
            usage_by_step=_usage_by_step(state, request),
            total_usage=sum((run.usage for run in before), usage),
            root_run_id=execution.run.root_id,
            resumed_from=before[-1].row.id if before else None,
            resume_reason=request.reason and as_text(request.reason),
            tenant=request.tenant,
            quota_resets_at=stop.quota[1].resets_at if stop and stop.quota else None,
            takeovers=len(stored.takeovers) + bool(stored.last_record) if stored else 0,
            conversation_id=request.conversation_id,
            labels=dict(request.labels),
        ),
        results=Results(
            output=answer if has_output else wrap_up,
            draft=None if has_output else answer,
            partial_results=state.results,
            unfinished=_unfinished(state, recorder),
            left_out=recorder.unreadable | {id: recorder.masker.text(why) for id, why in state.left_out.items()},
            cut_inputs=recorder.cut_inputs(),
            condensed_inputs=recorder.condensed_inputs,
            dropped_turns=request.window.dropped_turns + recorder.dropped_turns,
        ),
        plans=state.plans,
        tool_calls=list(recorder.tool_calls.values()),
        external_calls=recorder.external_calls(),
        error=recorder.masker.text(_error_of(state, setback, outcome, pending)) or None,
    )
    if outcome != "ok":
        remaining = state.ledger.remaining()
        suggested = suggested_budget(execution.budget, state, execution.run)
        query, is_stored = state.request.query, request.store is not None
        result.handoff = handoff_of(
            result,
            recorder,
            query,
            state.finished,
            remaining,
            suggested,
            is_stored=is_stored,
            is_a_block=request.is_a_block,
        )
        result.handoff.other_limits.extend(map(recorder.masker.text, other_limits(state)))
        result.handoff.safe[-1:-1] = result.handoff.other_limits
    asked, exchange = ModelRequest([UserPromptPart(request.prompt)]), execution.runner.direct_messages
    exception = _exception_of(state, setback)
    attach(result, exception, state.stop, asked, exchange, was_answered_before=request.was_answered_before)
    return result


def _unfinished(state: GraphState, recorder: Recorder) -> dict[str, Unfinished]:
    """Return the unfinished work. The items of earlier runs have their types in the state, and not in the journal."""
    unfinished = recorder.unfinished(state.results)
    for id in state.items.keys() & unfinished.keys():
        if (items := state.items[id]).values:
            unfinished[id].partial_results = {item_id(id, at): items.results[at] for at in sorted(items.results)}
    return unfinished


def _error_of(state: GraphState, setback: Setback | None, outcome: Outcome, pending: PendingLog) -> str:
    causes: list[object] = [CANCELLED if outcome == "cancelled" else setback]
    if isinstance(causes[0], Failure):  # A planner that fails while replanning must not hide why it was asked.
        causes = [*_in_brief([causes[0], *state.failures.values()]), state.objection]
    if isinstance(causes[0], Stop) and state.spared:  # The first stop may not be what ended the run.
        causes += [(spared := state.out_of_budget) and f"The run went on without the optional {_steps(spared)}."]
        causes += [state.unspared_stop, state.ended_by]
    if isinstance(causes[0], Stop):
        begun = (it for id, it in state.items.items() if it.values and id not in state.results)
        causes += [f"Step {it.step.id!r} has done {len(it.results):,} of its {len(it.values):,} items." for it in begun]
    if state.ledger.fault:
        causes.append(Failure(None, StoreFailed(state.ledger.fault)))
    if pending.is_unsettled(would_be_ok=setback is None) or pending.has("suspect"):
        entries = pending.entries()
        more = f" And {len(entries) - _MOST_PENDING_NAMED:,} more." if len(entries) > _MOST_PENDING_NAMED else ""
        named = " ".join(map(str, entries[:_MOST_PENDING_NAMED]))
        causes.insert(outcome != "needs_review", f"Needs review: {named}{more}")
    return "\n".join(dict.fromkeys(map(str, filter(None, causes))))


def _in_brief(failures: Iterable[Failure]) -> list[str]:
    """Describe a few failures in full, and many by the first error of each kind, with the steps that share it."""
    distinct = {str(it): it for it in failures}
    if len(distinct) <= _MOST_FAILURES_SHOWN:
        return list(distinct)
    kinds: dict[type, list[Failure]] = {}
    for failure in distinct.values():
        kinds.setdefault(type(failure.error), []).append(failure)
    groups, lines = list(kinds.values()), []
    for first, *alike in groups[:_MOST_FAILURES_SHOWN]:
        lines.append(_shortened(str(first)))
        if alike:
            lines.append(f"The same kind of error ended {_steps([it.step_id for it in alike])}.")
    others = [it.step_id for group in groups[_MOST_FAILURES_SHOWN:] for it in group]
    return [*lines, f"Other errors ended {_steps(others)}."] if others else lines


def _shortened(text: str) -> str:
    lines = text.splitlines()
    return text if len(lines) <= _MOST_LINES else "\n".join(lines[:_MOST_LINES]) + " ..."


def _steps(ids: Sequence[str | None]) -> str:
    names, more = ", ".join(map(repr, ids[:_MOST_STEPS_NAMED])), len(ids) - _MOST_STEPS_NAMED
    return f"step{'s' * (len(ids) > 1)} {names}" + (f" and {more:,} more" if more > 0 else "")


def _usage_by_step(state: GraphState, request: RunRequest) -> dict[str, Usage]:
    by_step = request.taken_over.timed_usage_by_step() if request.taken_over else {}
    for id, ledger in state.step_ledgers:
        usage = ledger.usage(only_here=True)
        by_step[id] = by_step[id] + usage if id in by_step else usage
    return by_step


def _exception_of(state: GraphState, setback: Setback | None) -> BaseException | None:
    """Return the exception behind the setback. Under a budget stop, it is that of a step which had failed before."""
    if isinstance(setback, Stop):
        setback = next(iter(state.failures.values()), None)
    return setback.error if isinstance(setback, Failure) else None


def handoff_of(
    result: GraphResult[Any],
    recorder: Recorder,
    query: str,
    finished: Mapping[str, Step],
    remaining: ExecutionBudget,
    suggested_budget: ExecutionBudget,
    *,
    is_stored: bool,
    is_a_block: bool,
) -> Handoff:
    """Build the handoff of a run that did not end `ok`: what is done, what is pending, and what is safe to do next."""
    masker, pending, outside = recorder.masker, recorder.pending.entries(), recorder.pending.completed()
    steps = [
        Completed(kind="step", id=id, step_id=id, summary=masker.text(as_text(step.summary)))
        for id, step in finished.items()
    ]
    going_on = "Start a new run for the rest; resuming this one needs a store, and it had none."
    if is_a_block:
        going_on = "Run the code again for the rest; a budgeted block cannot be resumed."
    elif is_stored:
        wanted = ", a budget and decisions" if any(it.kind != "job" for it in pending) else " and a budget"
        going_on = f"Go on by resume_graph, with the run id {result.metadata.run_id!r}{wanted}."
    return Handoff(
        objective=masker.text(as_text(query)),
        reason=result.error or "",
        used=result.metadata.usage,
        remaining=remaining,
        completed=[*steps, *outside],
        pending=pending,
        safe=[*_safe(pending, has_results=bool(steps)), going_on],
        unsafe=_unsafe(pending, outside, result),
        suggested_budget=suggested_budget,
    )


def _safe(pending: list[Pending], *, has_results: bool) -> list[str]:
    advice = {
        "ambiguous_write": "Ask the other side whether {} took effect.",
        "held_back": "Find out whether {}, which was not sent, repeats an earlier write.",
        "approval": "Decide on {}, which has not been done.",
        "question": "Answer {}.",
        "job": "Check on the job {} by its id.",
    }

    def kind_of(entry: Pending) -> str:
        return "held_back" if entry.earlier else entry.kind

    return [
        *(["Use the finished steps' results."] if has_results else []),
        *(
            text.format(ids)
            for kind, text in advice.items()
            if (ids := _listed([it.id for it in pending if kind_of(it) == kind]))
        ),
    ]


def _unsafe(pending: list[Pending], completed: list[Completed], result: GraphResult[Any]) -> list[str]:
    cut_off = dict.fromkeys(it.tool_name for it in result.tool_calls if it.status in ("timeout", "interrupted"))
    was_cut_off = result.metadata.budget_dimension == "duration" or result.metadata.outcome == "cancelled"
    cut_steps = result.results.unfinished if was_cut_off else {}
    subjects = {
        "Sending {} again before it is settled.": _ids(pending, "ambiguous_write"),
        "Submitting the job {} again.": _ids(pending, "job"),
        "Running it all again, which would repeat {}.": _ids(completed, "write"),
        "Repeating a call that did not finish, unless you know what it had done: {}.": ", ".join(cut_off),
        "Assuming that a step which was cut off did nothing, or that none of its code would run again: {}.": ", ".join(
            cut_steps
        ),
    }
    return [text.format(subject) for text, subject in subjects.items() if subject]


def _ids(entries: list[Pending] | list[Completed], kind: str) -> str:
    return _listed([it.id for it in entries if it.kind == kind])


def _listed(ids: Sequence[str]) -> str:
    more = len(ids) - _MOST_IDS_LISTED
    return ", ".join(ids[:_MOST_IDS_LISTED]) + (f" and {more:,} more" if more > 0 else "")
