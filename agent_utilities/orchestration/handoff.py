"""Writes the handoff of a run that did not end `ok`."""

import math
from collections.abc import Mapping
from typing import Any

from agent_utilities.models.handoff import Completed, Handoff, Pending
from agent_utilities.models.plan import Step
from agent_utilities.models.result import GraphResult
from agent_utilities.models.stop import Stop, field_of
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.recorder import Recorder

_LARGEST_CAP = 10**15


def handoff_of(
    result: GraphResult[Any],
    recorder: Recorder,
    query: str,
    finished: Mapping[str, Step],
    remaining: ExecutionBudget,
    suggested_budget: ExecutionBudget,
    *,
    is_stored: bool,
) -> Handoff:
    masker, pending, outside = recorder.masker, recorder.externals.pending(), recorder.externals.completed()
    steps = [
        Completed(kind="step", id=id, step_id=id, summary=masker.text(as_text(step.task)))
        for id, step in finished.items()
    ]
    return Handoff(
        objective=masker.text(as_text(query)),
        reason=result.error or "",
        used=result.metadata.usage,
        remaining=remaining,
        completed=[*steps, *outside],
        pending=pending,
        safe=_safe(pending, result.metadata.run_id if is_stored else None, has_results=bool(steps)),
        unsafe=_unsafe(pending, outside, result),
        suggested_budget=suggested_budget,
    )


def _safe(pending: list[Pending], stored_as: str | None, *, has_results: bool) -> list[str]:
    advice = {
        "ambiguous_write": "Ask the other side whether {} took effect.",
        "held_back": "Find out whether {}, which was not sent, repeats an earlier write.",
        "approval": "Decide on {}, which has not been done.",
        "job": "Check on the job {} by its id.",
    }

    def kind_of(entry: Pending) -> str:
        return "held_back" if entry.earlier else entry.kind

    going_on = "Start a new run for the rest; resuming this one needs a store, and it had none."
    if stored_as is not None:
        wanted = ", a budget and decisions" if any(it.kind != "job" for it in pending) else " and a budget"
        going_on = f"Go on by resume_graph, with the run id {stored_as!r}{wanted}."
    return [
        *(["Use the finished steps' results."] if has_results else []),
        *(
            text.format(ids)
            for kind, text in advice.items()
            if (ids := ", ".join(it.id for it in pending if kind_of(it) == kind))
        ),
        going_on,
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
    return ", ".join(it.id for it in entries if it.kind == kind)


def with_more_room(budget: ExecutionBudget, stop: Stop | None, *, wraps_up: bool) -> ExecutionBudget:
    if stop is None or stop.step_id or (name := field_of(stop.dimension)) not in ExecutionBudget.model_fields:
        return budget
    amounts: list[Any] = [stop.limit, stop.used, stop.held, stop.needed]
    needed = sum(amounts[1:])
    room = max(2 * amounts[0], 2 * needed if wraps_up else needed)  # A wrap-up holds back half a cap at most.
    if stop.dimension == "duration":
        room = math.ceil(min(room, _LARGEST_CAP))
    return budget.model_copy(update={name: min(room, _LARGEST_CAP) or getattr(ExecutionBudget(), name)})
