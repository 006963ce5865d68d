"""The turns of a chat."""

from datetime import datetime

from pydantic import ConfigDict
from pydantic_ai.messages import ModelMessage, ModelRequest, ToolReturnPart, UserPromptPart

from agent_utilities.models.documented import Documented
from agent_utilities.models.result import Outcome, Value


class Turn(Documented):
    """One turn of a stored conversation, as its user saw it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    run_id: str
    """The id of the latest run of this turn, which is the one to resume."""
    outcome: Outcome
    query: str
    output: Value
    """The answer as JSON data, or None if it has none yet."""


def turn_begun_by(message: ModelMessage) -> datetime | None:
    """Return the time of the query with which `message` begins a turn, or None if it begins none.

    The time identifies the turn in any copy of the history.
    """
    if not isinstance(message, ModelRequest) or any(isinstance(it, ToolReturnPart) for it in message.parts):
        return None
    return next((it.timestamp for it in message.parts if isinstance(it, UserPromptPart)), None)
