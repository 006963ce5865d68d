"""What the roles hand to one another."""

from dataclasses import dataclass, field
from typing import Any, Generic

from pydantic import ConfigDict, Field
from pydantic_ai.messages import ModelMessage, UserContent
from typing_extensions import TypeVar

from agent_utilities.models.documented import Documented

DepsT = TypeVar("DepsT", default=Any)

# Models read the docstrings of the next three classes, as part of their output schema.


class Step(Documented):
    """One task for one specialist."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str = Field(min_length=1)
    """A short name, unique in the run."""
    specialist: str
    task: str
    """What the specialist is to do."""
    needs: list[str] = []
    """Ids of the steps whose results this one needs."""
    optional: bool = False
    """If true, the run goes on without this step should it fail."""


class Plan(Documented):
    """Steps to run. Each starts as soon as the steps that it needs are done."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: list[Step]
    final: bool = True
    """False asks for the planner to be consulted again with the results."""


class Verdict(Documented):
    """Whether an answer is good enough."""

    model_config = ConfigDict(frozen=True)

    ok: bool
    feedback: str = ""
    """What must change, if the answer is not ok."""


@dataclass(kw_only=True)
class StepContext(Generic[DepsT]):
    """The one argument of a function that acts as a specialist, planner, synthesizer or verifier."""

    query: str
    """The text of the run's query."""
    task: str
    """The step's task. For the other roles, the query."""
    deps: DepsT
    """The `deps` that the run was given."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Results by step id: those of a step's `needs`, or of every finished step for the other roles."""
    feedback: str | None = None
    """What went wrong so far: failed steps, or the verifier's objection."""
    output: Any = None
    """The draft answer: for the verifier to judge, and for the planner and the synthesizer after it objected."""
    attachments: list[UserContent] = field(default_factory=list)
    """The images and files of the run's query."""
    message_history: list[ModelMessage] = field(default_factory=list)
    """The earlier messages of the chat, as the run was given them."""
