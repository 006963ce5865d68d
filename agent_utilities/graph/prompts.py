"""The instructions and the prompts that a graph's models are sent."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_ai.messages import UserContent

from agent_utilities.graph.definition import Specialist
from agent_utilities.graph.sharing import Brief, Layout
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment
from agent_utilities.models.caps import Amount, Cap, show
from agent_utilities.models.plan import Plan, Step, Verdict
from agent_utilities.models.text import BYTES_PER_TOKEN, as_text, byte_length, without_files
from agent_utilities.models.usage import Usage, use_of

TO_SYNTHESIZE = (
    "Answer the request from the results of the finished steps. Write the answer itself, not an account of the "
    "steps. If the results leave something open, say so rather than guess."
)

TO_VERIFY = (
    "Judge whether the draft answers the request, and whether the results of the steps bear it out. "
    "If it does not, say in your feedback exactly what must change."
)

TO_WRAP_UP = (
    "The work on this request was stopped early. Write the best answer that its results so far allow, and say what "
    "is missing rather than guess. Use at most {words} words."
)

# The rest is for instructions, tools and the agent's own tool loop.
_SHARE_FOR_INPUTS = 0.7
_TOLD_CAPS: tuple[Cap, ...] = ("cost_usd", "total_tokens", "duration")


def to_plan(team: Mapping[str, Specialist[Any]]) -> str:
    """Return the planner's instructions, which are the same for every plan."""
    specialists = "\n".join(
        f"- {name}: {specialist.describe()}".removesuffix(": ") for name, specialist in team.items()
    )
    # Some servers enforce a schema without showing it to the model.
    example = Plan(steps=[Step(id="step1", specialist=next(iter(team)), task="What to do, in full.")])
    return (
        f"Plan how to meet the request with these specialists:\n{specialists}\n\n"
        "Use as few steps as will do, within what is left of the budget. "
        "Steps run side by side, unless one lists another's id in `needs` to get its result. "
        "If you must see results before you can plan the rest, set `final` to false. "
        "Finished steps are not run again, and new steps can need them; doing one over takes a new id. "
        "The answer comes from the steps that no other needs, so list a finished step again if it belongs there.\n\n"
        f"A plan of one step has this form: {example.model_dump_json()}"
    )


def budget_for_a_planner(left: Mapping[Cap, Amount], used_by_step: Mapping[str, Usage]) -> str:
    """Say what is left of the budget, and what each step has cost."""
    starts = left.get("node_transitions")
    amounts = [
        *([] if starts is None else [f"room for about {max(starts - 2, 1):,} more steps"]),
        *(_amount(cap, left[cap]) for cap in _TOLD_CAPS if cap in left),
    ]
    costs = (
        f"Step {id!r} used {', '.join(_amount(cap, use_of(used, cap)) for cap in _TOLD_CAPS)}."
        for id, used in used_by_step.items()
    )
    return "\n".join([f"Left: {', '.join(amounts) or 'no limit'}.", *costs])


def _amount(cap: Cap, amount: Amount) -> str:
    return f"{amount:,.0f} seconds" if cap == "duration" else show(cap, amount) + " tokens" * (cap == "total_tokens")


def brief(assignment: Assignment, payloads: Payloads, room_tokens: int | None, query: Sequence[UserContent]) -> Brief:
    """Return an assignment's prompt, with its inputs cut to share the room. What others share comes first.

    `query` is the run's own, if it has files or breakpoints. It goes ahead as it is, so that each stays in place.
    """
    context, layout = assignment.context, assignment.layout or Layout(list(assignment.context.inputs))
    steps = [assignment.finished[id] for id in layout.inputs if id in context.inputs]
    values = {
        f"Result of step {it.id!r} (specialist {it.specialist!r}, task {it.task!r})": context.inputs[it.id]
        for it in steps
    }
    if assignment.output_type is Verdict or context.output is not None:
        values["Draft answer"] = context.output
    parted = [without_files(value) for value in values.values()]
    closing = _closing_sections(assignment)
    if room_tokens is not None:
        taken = sum(map(byte_length, [context.query, *closing.values(), *values])) // BYTES_PER_TOKEN
        room_tokens = _rounded(int((room_tokens - taken) * _SHARE_FOR_INPUTS))
    texts = payloads.share([as_text(value) for value, _ in parted], room_tokens)

    pieces = [*query, _section("Request", "(given above)") if query else _section("Request", context.query).lstrip()]
    ends, files = [len(pieces)], set[int]()
    for title, text, (_, found) in zip(values, texts, parted, strict=True):
        pieces += [_section(title, text), *{id(it): it for it in found if id(it) not in files}.values()]
        files.update(map(id, found))
        ends.append(len(pieces))
    pieces += (_section(title, text) for title, text in closing.items())
    shared = {ends[sum(id in context.inputs for id in layout.inputs[:count])] for count in layout.shared}
    return Brief(pieces, sorted(shared), layout.has_siblings)


def _closing_sections(assignment: Assignment) -> dict[str, str]:
    """Return the sections that differ from one prompt to the next, by title."""
    context = assignment.context
    sections = {
        "Steps of your last plan that did not finish": assignment.left_undone and as_text(assignment.left_undone),
        "What went wrong so far": context.feedback,
        "Budget": assignment.budget_note and assignment.budget_note(),
    }
    task = {} if context.task == context.query else {"Your task, as one part of that request": context.task}
    return {title: text for title, text in sections.items() if text} | task


def _rounded(tokens: int) -> int:
    """Round the room down, so that steps whose tasks differ a little in length have a shared input cut alike."""
    return tokens - tokens % 1_000 if tokens > 10_000 else tokens


def _section(title: str, text: str) -> str:
    return f"\n\n{title}:\n{fenced(text)}"


def fenced(text: str) -> str:
    """Return `text` in a code fence that nothing inside can close, so that a result cannot pose as another section."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{as_text(text)}\n{fence}"
