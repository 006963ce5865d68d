"""How a job ends: with an answer, or with a setback for `error_recovery_step`."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai.exceptions import OutputRetriesExceeded, ToolRetriesExceeded

from agent_utilities.models.errors import LeftPending, Stalled
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_text

_MOST_ERROR_CHARACTERS = 2_000


@dataclass(slots=True)
class Output:
    value: Any


class FailedBefore(Exception):
    """In a run that this one goes on from. Only the text of that failure is left."""


class StalledBefore(FailedBefore, Stalled):
    pass


@dataclass(frozen=True)
class Failure:
    """An ordinary failure, which another plan may mend."""

    step_id: str | None
    """None if no step or role is to blame."""
    error: BaseException

    def __str__(self) -> str:
        subject = "The run" if self.step_id is None else f"Step {self.step_id!r}"
        if isinstance(self.error, FailedBefore):
            return str(self.error)
        if isinstance(self.error, LeftPending):
            return f"{subject} is waiting. {as_text(str(self.error))}"
        return f"{subject} failed: {_summary(self.error)[:_MOST_ERROR_CHARACTERS]}"


@dataclass(frozen=True)
class Objection:
    """The verifier would not pass the answer."""

    feedback: str

    def __str__(self) -> str:
        return f"The verifier rejected the answer: {as_text(self.feedback) or 'it gave no reason.'}"


Setback = Stop | Failure | Objection


def _summary(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return f"{error.message}: {'; '.join(map(_summary, error.exceptions))}"
    if isinstance(error, OutputRetriesExceeded | ToolRetriesExceeded) and error.__cause__:
        return f"{type(error).__name__}: {error}. The last attempt: {_summary(error.__cause__)}"
    try:
        return as_text(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return type(error).__name__
