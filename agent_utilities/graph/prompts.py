"""The instructions and the prompts that a graph's models are sent."""

import re
from collections.abc import Mapping
from typing import Any

from agent_utilities.graph.definition import Specialist
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment
from agent_utilities.models.plan import Plan, Step, Verdict
from agent_utilities.models.text import BYTES_PER_TOKEN, as_text, byte_length, without_files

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


def to_plan(team: Mapping[str, Specialist[Any]], starts_left: int | None) -> str:
    """Return the planner's instructions. `starts_left` is how many transitions the budget has left."""
    specialists = "\n".join(
        f"- {name}: {specialist.describe()}".removesuffix(": ") for name, specialist in team.items()
    )
    limit = "" if starts_left is None else f" The budget has room for about {max(starts_left - 3, 1)} more."
    # Some servers enforce a schema without showing it to the model.
    example = Plan(steps=[Step(id="step1", specialist=next(iter(team)), task="What to do, in full.")])
    return (
        f"Plan how to meet the request with these specialists:\n{specialists}\n\n"
        f"Use as few steps as will do.{limit} Steps run side by side, unless one lists another's id in `needs` to "
        "get its result. If you must see results before you can plan the rest, set `final` to false. "
        "Finished steps are not run again, and new steps can need them; doing one over takes a new id. "
        "The answer comes from the steps that no other needs, so list a finished step again if it belongs there.\n\n"
        f"A plan of one step has this form: {example.model_dump_json()}"
    )


def brief(assignment: Assignment, payloads: Payloads, room_tokens: int | None) -> tuple[str, list[Any]]:
    """Return an assignment's prompt, with its inputs cut to share the room, and the files among those inputs."""
    context = assignment.context
    own = {"Request": "(given above)" if context.attachments else context.query}
    if context.task != context.query:
        own["Your task, as one part of that request"] = context.task
    if context.feedback:
        own["What went wrong so far"] = context.feedback
    if assignment.left_undone:
        own["Steps of your last plan that did not finish"] = as_text(assignment.left_undone)

    values = {
        f"Result of step {step.id!r} (specialist {step.specialist!r}, task {step.task!r})": context.inputs[step.id]
        for step in map(assignment.finished.__getitem__, context.inputs)
    }
    if assignment.output_type is Verdict or context.output is not None:
        values["Draft answer"] = context.output
    parted = [without_files(value) for value in values.values()]
    files = {id(file): file for _, found in parted for file in found}

    if room_tokens is not None:
        taken = sum(map(byte_length, [*(own | {"Request": context.query}).values(), *values])) // BYTES_PER_TOKEN
        room_tokens = int((room_tokens - taken) * _SHARE_FOR_INPUTS)
    shown = dict(zip(values, payloads.share([as_text(value) for value, _ in parted], room_tokens), strict=True))
    return "\n\n".join(f"{title}:\n{fenced(text)}" for title, text in (own | shown).items()), list(files.values())


def fenced(text: str) -> str:
    """Return `text` in a code fence that nothing inside can close, so that a result cannot pose as another section."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{as_text(text)}\n{fence}"
