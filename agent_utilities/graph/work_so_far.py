"""What the wrap-up is shown, cut to an exact number of bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

from agent_utilities.graph.definition import PLANNER
from agent_utilities.graph.prompts import fenced
from agent_utilities.graph.state import GraphState
from agent_utilities.models.handoff import Pending
from agent_utilities.models.result import Unfinished
from agent_utilities.models.text import as_text, byte_length, without_files

LEAST_SECTION_BYTES = 120
_TITLE_CHARACTERS = 60
_CUT = " [cut]"


def sections_of(state: GraphState, unfinished: Mapping[str, Unfinished], pending: Sequence[Pending]) -> dict[str, Any]:
    """By title, the most telling first. Empty if nothing has been found."""
    found = {"Draft answer": state.draft.value} if state.draft else {}
    if state.draft and state.objection:
        found["Objection to this draft, or an earlier one"] = state.objection.feedback
    for id, result in reversed(state.results.items()):
        found[f"Result of step {id!r} ({state.finished[id].task:.{_TITLE_CHARACTERS}})"] = result
    for id, work in unfinished.items():
        if work.text and id != PLANNER:
            found[f"Text of unfinished step {id!r}"] = work.text
        found |= {f"Result of {inner!r} in step {id!r}": result for inner, result in work.partial_results.items()}
        for number, call in reversed(list(enumerate(work.tool_results, 1))):
            found[f"Call {number} of step {id!r}, {call.tool_name} {as_text(call.args):.{_TITLE_CHARACTERS}}"] = (
                call.result
            )
    caveats = {
        "Not known to have happened, so do not say that it has": [it.summary for it in pending],
        "Steps that did not finish": [f"{it.id}: {it.task}" for it in state.plan.steps if it.id not in state.finished],
    }
    return found and {
        "Request": state.request.query,
        **{title: "\n".join(lines) for title, lines in caveats.items() if lines},
        **found,
    }


def prompt_of(values: dict[str, Any], room: int) -> str:
    """Short sections stay whole, and leave what they spare to the rest. Those that get too little are left out."""
    kept = list(values.items())[: room // LEAST_SECTION_BYTES]
    texts = {title: as_text(without_files(value)[0]) for title, value in kept}
    sections = dict.fromkeys(texts, "")
    for done, title in enumerate(sorted(texts, key=lambda title: byte_length(texts[title]))):
        sections[title] = _section(title, texts[title], room // (len(texts) - done))
        room -= byte_length(sections[title])
    return "".join(sections.values()).rstrip()


def _section(title: str, text: str, room: int) -> str:
    start = text.encode()[:room].decode(errors="ignore")
    while start or not text:
        section = f"{title}:\n{fenced(start if start == text else start + _CUT)}\n\n"
        if (over := byte_length(section) - room) <= 0:
            return section
        if not text:
            break
        # By no more than half at a time, since its fence shrinks with it.
        data = start.encode()
        start = data[: max(len(data) - over, len(data) // 2)].decode(errors="ignore")
    return ""
