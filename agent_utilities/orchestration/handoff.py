"""Writes the handoff of a run that did not end `ok`."""

import math
from typing import Any

from agent_utilities.graph.state import GraphState
from agent_utilities.models.handoff import Completed, Handoff, Pending
from agent_utilities.models.result import GraphResult
from agent_utilities.models.stop import Stop, field_of
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.externals import Externals
from agent_utilities.orchestration.masking import Masker

_LARGEST_CAP = 10**15


def handoff_of(
    state: GraphState, result: GraphResult[Any], budget: ExecutionBudget, externals: Externals, masker: Masker
) -> Handoff:
    pending, outside = externals.pending(), externals.completed()
    steps = [
        Completed(kind="step", id=id, step_id=id, summary=masker.text(as_text(step.task)))
        for id, step in state.finished.items()
    ]
    return Handoff(
        objective=masker.text(as_text(state.request.query)),
        reason=result.error or "",
        used=result.metadata.usage,
        remaining=state.ledger.remaining(),
        completed=[*steps, *outside],
        pending=pending,
        safe=_safe(pending, has_results=bool(steps)),
        unsafe=_unsafe(pending, outside, result),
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


def _unsafe(pending: list[Pending], completed: list[Completed], result: GraphResult[Any]) -> list[str]:
    errors = dict.fromkeys(
        f"{it.method} {it.target}" for it in result.external_calls if it.effect == "write" and it.code == 500
    )
    cut_off = dict.fromkeys(it.tool_name for it in result.tool_calls if it.status in ("timeout", "interrupted"))
    subjects = {
        "Sending {} again before it is settled.": _ids(pending, "ambiguous_write"),
        "Submitting the job {} again.": _ids(pending, "job"),
        "Running it all again, which would repeat {}.": _ids(completed, "write"),
        "Assuming that a server's error undid its write: {}.": ", ".join(errors),
        "Repeating a call that did not finish, unless you know what it had done: {}.": ", ".join(cut_off),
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
