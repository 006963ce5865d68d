"""The turns of a chat."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from pydantic import ConfigDict
from pydantic_ai.messages import ModelMessage, ModelRequest, SystemPromptPart, ToolReturnPart, UserPromptPart

from agent_utilities.models.documented import Documented
from agent_utilities.models.handoff import Pending
from agent_utilities.models.result import Outcome, Value


class Turn(Documented):
    """One turn of a stored conversation, as its user is to see it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    run_id: str
    """The id of the latest run of this turn, which is the one to resume."""
    outcome: Outcome
    query: str
    output: Value
    """The answer as JSON data, or None if it has none yet."""
    pending: list[Pending]
    """What it waits for. Only questions and tool calls are described: the rest is for an operator."""


def for_the_user(pending: Pending) -> Pending:
    """Return a pending item without what only an operator is to see, such as the URL and the body of a write."""
    if pending.json_schema is None:  # It is neither a question nor a tool call that a model wrote.
        return Pending(kind=pending.kind, id=pending.id, step_id=pending.step_id, summary="")
    if pending.kind == "question" and pending.details:  # A deferred call's metadata is its tool's own.
        return pending.model_copy(update={"details": {name: pending.details.get(name) for name in ("tool", "args")}})
    return pending


def turn_numbers(history: Sequence[ModelMessage]) -> dict[datetime, int]:
    """Number the turns of a history from 1, and return the number of each of its prompts, by the prompt's time.

    The time identifies a prompt in any copy of the history, however its requests are merged.
    """
    numbers, number = dict[datetime, int](), 0
    for at, message in enumerate(history):
        if times := prompt_times(message):
            # A tool's result can bring a prompt of its own, and a query can follow an output tool's.
            has_results = any(isinstance(it, ToolReturnPart) for it in message.parts)
            number += not (has_results and at and history[at - 1].run_id == message.run_id)
            numbers |= dict.fromkeys(times, number)
    return numbers


def prompt_times(message: ModelMessage) -> list[datetime]:
    """Return the time of each of the user's prompts in a message."""
    return [it.timestamp for it in message.parts if isinstance(it, UserPromptPart)]


def without_system_prompt(message: ModelMessage) -> ModelMessage:
    """Leave the system prompt out of a turn's message, so that a chat has only the agent's current one."""
    if not isinstance(message, ModelRequest):
        return message
    return replace(message, parts=[it for it in message.parts if not isinstance(it, SystemPromptPart)])
