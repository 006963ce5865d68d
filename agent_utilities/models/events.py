"""The typed events of a run. Whatever reports on a run reads these, in order, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from agent_utilities.models.external import Channel, Effect, ExternalStatus, Repeat
from agent_utilities.models.plan import Plan
from agent_utilities.models.result import Outcome, ToolStatus
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget

# Prompts, arguments and results are left out of `repr`, so that events are safe to log.


@dataclass(slots=True)
class RunStarted:
    budget: ExecutionBudget


@dataclass(slots=True)
class PlanMade:
    plan: Plan = field(repr=False)


@dataclass(slots=True)
class StepStarted:
    """A step began, or the planner, synthesizer or verifier did."""

    step_id: str


@dataclass(slots=True)
class StepFinished:
    step_id: str
    result: Any = field(repr=False)


@dataclass(slots=True)
class RoleFinished:
    """The planner, the synthesizer or the verifier gave its output."""

    step_id: str
    output: Any = field(repr=False)


@dataclass(slots=True)
class StepFailed:
    step_id: str
    cause: BaseException | Stop = field(repr=False)


@dataclass(slots=True)
class NestedStepFinished:
    """A step finished in a graph that `step_id` runs."""

    step_id: str
    nested_step_id: str
    result: Any = field(repr=False)


@dataclass(slots=True)
class Spent:
    """A model request or a `spend` block was settled."""

    step_id: str
    on: str
    """The model's or the block's name."""
    tokens: int
    cost_usd: Decimal
    estimated: bool


@dataclass(slots=True)
class TextWritten:
    step_id: str
    text: str = field(repr=False)
    complete: bool


@dataclass(slots=True)
class ToolCallStarted:
    step_id: str
    attempt_id: int
    agent: str
    tool_name: str
    args: Any = field(repr=False)
    at: float
    """On the event loop's clock."""


@dataclass(slots=True)
class ToolCallEnded:
    step_id: str
    attempt_id: int
    status: ToolStatus
    result: Any = field(repr=False)
    """What the tool returned, or why it did not."""
    text: str = field(repr=False)
    """The result as the model is sent it, taken as the call ended."""
    duration_seconds: float


@dataclass(slots=True)
class ExternalCallStarted:
    """An attempt is about to leave. One that is denied or replayed starts and ends at once."""

    step_id: str
    seq: int
    operation: str
    channel: Channel
    effect: Effect
    method: str
    target: str = field(repr=False)
    repeats: Repeat | None
    at: float


@dataclass(slots=True)
class ExternalCallEnded:
    step_id: str
    seq: int
    status: ExternalStatus
    code: int | None
    reason: str = field(repr=False)
    at: float


@dataclass(slots=True)
class WriteChanged:
    step_id: str
    id: str
    status: Literal["started", "done", "failed", "ambiguous"]
    operation: str | None
    summary: str = field(repr=False)
    details: Any = field(repr=False)


@dataclass(slots=True)
class ApprovalChanged:
    step_id: str
    id: str
    status: Literal["asked", "approved", "refused"]
    summary: str = field(repr=False)
    details: Any = field(repr=False)


@dataclass(slots=True)
class JobChanged:
    """A remote job is being polled."""

    step_id: str
    id: str
    status: Literal["running", "awaiting_callback", "done", "cancelled"]
    url: str = field(repr=False)
    last_state: Any = field(repr=False)


@dataclass(slots=True)
class RunFinished:
    outcome: Outcome
    stop: Stop | None


ExternalEvent = ExternalCallStarted | ExternalCallEnded | WriteChanged | ApprovalChanged | JobChanged
Event = (
    RunStarted
    | PlanMade
    | StepStarted
    | StepFinished
    | RoleFinished
    | StepFailed
    | NestedStepFinished
    | Spent
    | TextWritten
    | ToolCallStarted
    | ToolCallEnded
    | ExternalEvent
    | RunFinished
)
Emit = Callable[[Event], None]
