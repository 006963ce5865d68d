"""What models are told."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_ai.messages import AudioUrl, BinaryContent, DocumentUrl, ImageUrl, UploadedFile, VideoUrl

from agent_utilities.budget.tokens import likely_tokens
from agent_utilities.graph.definition import VERIFIER as VERIFIER_ID
from agent_utilities.graph.definition import Specialist
from agent_utilities.graph.jobs import Job
from agent_utilities.graph.state import Payloads
from agent_utilities.models.plan import Plan, Step
from agent_utilities.models.text import as_text

FILES = (BinaryContent, ImageUrl, AudioUrl, DocumentUrl, VideoUrl, UploadedFile)

SYNTHESIZER = (
    "Answer the request from the results of the finished steps. Write the answer itself, not an account of the "
    "steps. If the results leave something open, say so rather than guess."
)

VERIFIER = (
    "Judge whether the draft answers the request, and whether the results of the steps bear it out. "
    "If it does not, say in your feedback exactly what must change."
)

# The rest is for instructions, tools and the agent's own tool loop.
_SHARE_FOR_INPUTS = 0.7


def planner(team: Mapping[str, Specialist[Any]], starts_left: int | None) -> str:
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
        "Finished steps are not run again, and new steps can need them; doing one over takes a new id.\n\n"
        f"A plan of one step has this form: {example.model_dump_json()}"
    )


def brief(job: Job, payloads: Payloads, room_tokens: int | None) -> str:
    """The prompt for a job: the request, its task, and its inputs cut to share the room."""
    context = job.context
    own = {"Request": context.query}
    if context.task != context.query:
        own["Your task, as one part of that request"] = context.task
    if context.feedback:
        own["What went wrong so far"] = context.feedback

    inputs = {}
    for step_id, result in context.inputs.items():
        step = job.finished[step_id]
        title = f"Result of step {step_id!r} (specialist {step.specialist!r}, task {step.task!r})"
        inputs[title] = "See the attached file." if isinstance(result, FILES) else as_text(result)
    if job.id == VERIFIER_ID:
        inputs["Draft answer"] = as_text(context.output)

    if room_tokens is not None:
        room_tokens -= sum(map(likely_tokens, [*own.values(), *inputs]))
        room_tokens = int(room_tokens * _SHARE_FOR_INPUTS)
    shown = dict(zip(inputs, payloads.share(list(inputs.values()), room_tokens), strict=True))
    return "\n\n".join(f"{title}:\n{_fenced(text)}" for title, text in (own | shown).items())


def _fenced(text: str) -> str:
    """In a fence that nothing inside can close, so that a result cannot pose as another section."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{as_text(text)}\n{fence}"
