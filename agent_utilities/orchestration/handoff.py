"""Writes the handoff of a run that did not end `ok`."""

import math
from typing import Any

from agent_utilities.graph.state import GraphState
from agent_utilities.models.handoff import Completed, Handoff, Pending
from agent_utilities.models.result import ToolCall
from agent_utilities.models.stop import Stop, field_of
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.externals import Externals
from agent_utilities.orchestration.masking import Masker

_LARGEST_CAP = 10**15


def handoff_of(
    state: GraphState,
    reason: str,
    budget: ExecutionBudget,
    externals: Externals,
    tool_calls: list[ToolCall],
    masker: Masker,
) -> Handoff:
    pending, outside = externals.pending(), externals.completed()
    steps = [
        Completed(kind="step", id=id, step_id=id, summary=masker.text(as_text(step.task)))
        for id, step in state.finished.items()
    ]
    return Handoff(
        objective=masker.text(as_text(state.request.query)),
        reason=reason,
        used=state.ledger.usage(),
        remaining=state.ledger.remaining(),
        completed=[*steps, *outside],
        pending=pending,
        safe=_safe(pending, has_results=bool(steps)),
        unsafe=_unsafe(pending, outside, tool_calls),
        suggested_budget=_with_more_room(budget, state.stop),
    )


def _safe(pending: list[Pending], *, has_results: bool) -> list[str]:
    advice = {
        "ambiguous_write": "Ask the other side whether {} took effect.",
        "approval": "Decide on {}, which has not been done.",
        "job": "Check on the job {} by its id.",
    }
    return [
        *(["Use the finished steps' results."] if has_results else []),
        *(text.format(ids) for kind, text in advice.items() if (ids := _ids(pending, kind))),
        "Start a new run for the rest; resuming this one needs a store, and it had none.",
    ]


def _unsafe(pending: list[Pending], completed: list[Completed], tool_calls: list[ToolCall]) -> list[str]:
    cut_off = dict.fromkeys(it.tool_name for it in tool_calls if it.status in ("timeout", "interrupted"))
    subjects = {
        "Sending {} again before it is settled.": _ids(pending, "ambiguous_write"),
        "Submitting the job {} again.": _ids(pending, "job"),
        "Running it all again, which would repeat {}.": _ids(completed, "write"),
        "Repeating a call that was cut off, unless it only reads: {}.": ", ".join(cut_off),
    }
    return [text.format(subject) for text, subject in subjects.items() if subject]


def _ids(entries: list[Pending] | list[Completed], kind: str) -> str:
    return ", ".join(it.id for it in entries if it.kind == kind)


def _with_more_room(budget: ExecutionBudget, stop: Stop | None) -> ExecutionBudget:
    if stop is None or stop.step_id or (name := field_of(stop.dimension)) not in ExecutionBudget.model_fields:
        return budget
    amounts: list[Any] = [stop.limit, stop.used, stop.held, stop.needed]
    room = max(2 * amounts[0], sum(amounts[1:]))
    if stop.dimension == "duration":
        room = math.ceil(min(room, _LARGEST_CAP))
    return budget.model_copy(update={name: min(room, _LARGEST_CAP) or getattr(ExecutionBudget(), name)})
