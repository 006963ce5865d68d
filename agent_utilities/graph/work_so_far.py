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
_CUT = " [cut] "
_REQUEST, _UNFINISHED = "Request", "Steps that did not finish"
_IN_DOUBT = "Not known to have happened, so do not say that it has"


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
        _IN_DOUBT: [it.summary for it in pending],
        _UNFINISHED: [f"{it.id}: {it.task}" for it in state.plan.steps if it.id not in state.finished],
    }
    return found and {
        _REQUEST: state.request.query,
        **{title: "\n".join(lines) for title, lines in caveats.items() if lines},
        **found,
    }


def prompt_of(values: dict[str, Any], room: int) -> str:
    """The request and the caveats come first, with up to half the room. Findings that get too little are left out."""
    texts = {title: as_text(without_files(value)[0]) for title, value in values.items()}
    first = {title: texts.pop(title) for title in (_REQUEST, _IN_DOUBT, _UNFINISHED) if title in texts}
    opening = _shared(first, max(room // 2, room - sum(map(byte_length, map(_whole, texts, texts.values())))))
    room -= byte_length(opening)
    return (opening + _shared(dict(list(texts.items())[: room // LEAST_SECTION_BYTES]), room)).rstrip()


def _shared(texts: dict[str, str], room: int) -> str:
    """Short sections stay whole, and leave what they spare to the rest."""
    sections = dict.fromkeys(texts, "")
    for done, title in enumerate(sorted(texts, key=lambda title: byte_length(texts[title]))):
        sections[title] = _section(title, texts[title], room // (len(texts) - done))
        room -= byte_length(sections[title])
    return "".join(sections.values())


def _section(title: str, text: str, room: int) -> str:
    """A text is cut in the middle, since a question or a conclusion often comes last."""
    data, section = text.encode(), _whole(title, text)
    kept = min(len(data), 2 * room)
    while (over := byte_length(section) - room) > 0:
        kept = max(kept - over, kept // 2)  # By no more than half at a time, since its fence shrinks with it.
        if kept < 2:
            return ""
        start, end = (it.decode(errors="ignore") for it in (data[: kept // 2], data[-(kept // 2) :]))
        section = _whole(title, f"{start}{_CUT}{end}")
    return section


def _whole(title: str, text: str) -> str:
    return f"{title}:\n{fenced(text)}\n\n"
