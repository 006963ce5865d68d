"""The demo's stand-in for a model. Its moves are fixed; the files, the tools and the budget are real."""

import re

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo, FunctionModel

from agent_utilities.models.plan import Plan, Step

_FILES_TO_READ = 3
_PLAN = Plan(
    steps=[
        Step(id="count", specialist="counter", task="Count the files."),
        Step(id="top", specialist="reader", task="Say how the first files begin."),
        Step(id="largest", specialist="reader", task="Say how the largest files begin.", needs=["count"]),
    ]
)
_LARGEST_TASK = _PLAN.steps[-1].task


def scripted_model() -> FunctionModel:
    """Return the model that plays the demo's planner, reader and synthesizer."""
    return FunctionModel(_reply, model_name="scripted")


async def _reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    parts = [part for message in messages for part in message.parts]
    prompt = next(str(part.content) for part in parts if isinstance(part, UserPromptPart))
    move: ModelResponsePart
    if info.output_tools:
        move = ToolCallPart(info.output_tools[0].name, _PLAN.model_dump())
    elif info.function_tools:
        move = _read(_LARGEST_TASK in prompt, [part for part in parts if isinstance(part, ToolReturnPart)])
    else:
        results = re.findall(r"^Result of step .*\n(`{3,})\n((?s:.*?))\n\1$", prompt, re.MULTILINE)
        move = TextPart("\n".join(text for _, text in results))
    return ModelResponse([move])


def _read(largest_first: bool, results: list[ToolReturnPart]) -> ModelResponsePart:
    if not results:
        return ToolCallPart("list_files", {"largest_first": largest_first})
    listing, *excerpts = results
    names = [str(name) for name in listing.content_items()[:_FILES_TO_READ]]
    if len(excerpts) < len(names):
        return ToolCallPart("read_file", {"name": names[len(excerpts)]})
    lines = (f"  {name}: {_first_line(str(it.content))}" for name, it in zip(names, excerpts, strict=True))
    return TextPart("\n".join(["The largest files begin:" if largest_first else "The first files begin:", *lines]))


def _first_line(text: str) -> str:
    return next((line.strip()[:60] for line in text.splitlines() if line.strip()), "(empty)")
