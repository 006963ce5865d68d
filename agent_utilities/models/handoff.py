"""The handoff: where a run that did not end `ok` left things."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from agent_utilities.models.caps import show
from agent_utilities.models.documented import Documented
from agent_utilities.models.external import EarlierWrite
from agent_utilities.models.printing import one_line
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget, Usage

_LISTED, _PENDING_LISTED = 5, 20


class _Entry(Documented):
    """The fields that completed and pending entries share."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    id: str
    step_id: str
    summary: str
    """What it is, for a person. For a question, its text."""
    operation: str | None = None
    """The id that was given to `write` or `poll`."""


class Completed(_Entry):
    """A step, a write or a remote job that is done."""

    kind: Literal["step", "write", "job"]


class Pending(_Entry):
    """Something that the run left unsettled: a write in doubt, an approval, a question or a remote job."""

    kind: Literal["ambiguous_write", "approval", "question", "job"]
    details: Any = None
    """The body, the command or the arguments, with secrets masked. For a job, its URL."""
    json_schema: dict[str, Any] | None = None
    """The JSON Schema of a question's answer, or of the arguments of a tool call, which can be edited."""
    problem: str | None = None
    """Why it is pending again: a validator turned down the last answer or edit."""
    last_state: Any = None
    """What a job's last check answered."""
    earlier: list[EarlierWrite] = Field(default_factory=list)
    """The done writes of the same work that this write was held against, if it was held back."""

    def __str__(self) -> str:
        state = "" if self.last_state is None else f" Last state: {_short(as_text(self.last_state))}"
        problem = f" What was given would not do: {self.problem}" if self.problem else ""
        return one_line(f"{self.id} (step {self.step_id}): {self.summary}{state}{problem}")


class Handoff(Documented):
    """Where a run that did not end `ok` left things, for whoever goes on. `str()` gives a summary."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    objective: str
    """The run's query, with secrets masked."""
    reason: str
    """Why the run ended, as in the result's `error`."""
    used: Usage
    remaining: ExecutionBudget
    """What was left of each cap."""
    completed: list[Completed]
    pending: list[Pending]
    safe: list[str]
    """What can be done next."""
    unsafe: list[str]
    """What must not be done next."""
    suggested_budget: ExecutionBudget
    """A budget to go on with: the run's own, with room in every cap for what is known to be left."""
    other_limits: list[str] = Field(default_factory=list)
    """What else has to be raised, a sentence each: a guard, a specialist's budget or a quota. `safe` has them too."""

    def __str__(self) -> str:
        used = self.used
        done = [it.id if it.kind == "step" else it.summary for it in self.completed]
        more = f", and {len(done) - _LISTED} more" if len(done) > _LISTED else ""
        lines = [
            f"Objective: {_short(self.objective)}",
            f"Ended: {self.reason.splitlines()[0]}",
            f"Used: {show('cost_usd', used.cost_usd)}, {used.total_tokens:,} tokens, {used.external_attempts} external "
            f"attempts, {used.side_effects} side effects, {show('duration', used.duration_seconds)}",
            f"Completed: {', '.join(done[:_LISTED]) or 'nothing'}{more}",
            *(f"Pending: {it}" for it in self.pending[:_PENDING_LISTED]),
            *([f"Pending: {unlisted:,} more"] if (unlisted := len(self.pending) - _PENDING_LISTED) > 0 else []),
            f"Safe: {' '.join(self.safe)}",
            *([f"Unsafe: {' '.join(self.unsafe)}"] if self.unsafe else []),
        ]
        return "\n".join(map(one_line, lines))


def _short(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:120]} ..."
