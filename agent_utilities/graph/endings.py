"""How an assignment ends: with an answer, or with a setback for `error_recovery_step`."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai.exceptions import OutputRetriesExceeded, ToolRetriesExceeded

from agent_utilities.models.errors import ConfigurationError, LeftPending, Stalled, causes
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_text

_MOST_ERROR_CHARACTERS = 2_000


@dataclass(slots=True)
class Output:
    """The value that a step or a role returned. It is wrapped, since None is a value too."""

    value: Any


class FailedBefore(Exception):
    """A failure that was restored from an earlier run or worker. Only its text is left."""


class StalledBefore(FailedBefore, Stalled):
    """A stall that was restored from an earlier run or worker."""


class NotAList(TypeError):
    """A mapped step has no list to go over."""


@dataclass(frozen=True)
class Failure:
    """An ordinary failure, which another plan may mend."""

    step_id: str | None
    """The step or the role that failed; None if none is to blame."""
    error: BaseException
    text: str = ""
    """What to say of it, if the error does not say it all."""

    def __str__(self) -> str:
        if self.text:
            return self.text
        subject = "The run" if self.step_id is None else f"Step {self.step_id!r}"
        if isinstance(self.error, FailedBefore):
            return str(self.error)
        if isinstance(self.error, LeftPending):
            return f"{subject} is waiting. {as_text(str(self.error))}"
        return f"{subject} failed: {_summary(self.error)[:_MOST_ERROR_CHARACTERS]}"


@dataclass(frozen=True)
class Objection:
    """The verifier's rejection of the answer."""

    feedback: str

    def __str__(self) -> str:
        return f"The verifier rejected the answer: {as_text(self.feedback) or 'it gave no reason.'}"


Setback = Stop | Failure | Objection


def _summary(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return f"{error.message}: {'; '.join(map(_summary, error.exceptions))}"
    if isinstance(error, OutputRetriesExceeded | ToolRetriesExceeded) and error.__cause__:
        return f"{type(error).__name__}: {error}. The last attempt: {_summary(error.__cause__)}"
    if refusal := next((it for it in causes(error) if isinstance(it, ConfigurationError)), None):
        error = refusal  # An SDK reports one as a failed connection, which hides the fix.
    try:
        return as_text(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return type(error).__name__
