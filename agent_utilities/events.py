"""What `stream_graph` yields. Each event has a `type` of its own, and always dumps to JSON."""

from decimal import Decimal
from typing import Any, Generic, Literal

from pydantic import ConfigDict
from typing_extensions import TypeAliasType

from agent_utilities.models.documented import Documented
from agent_utilities.models.events import Metered
from agent_utilities.models.external import Channel, Effect, ExternalStatus
from agent_utilities.models.plan import Plan
from agent_utilities.models.result import GraphResult, OutputT, ToolStatus, Value
from agent_utilities.models.usage import ExecutionBudget, Usage

__all__ = [
    "ApprovalChanged",
    "Denied",
    "DraftRejected",
    "Event",
    "ExternalCallEnded",
    "ExternalCallStarted",
    "Held",
    "PlanMade",
    "RunFinished",
    "RunStarted",
    "Spent",
    "StepFailed",
    "StepFinished",
    "StepStarted",
    "TextDelta",
    "TextDiscarded",
    "ToolCallEnded",
    "ToolCallStarted",
]


class _Event(Documented):
    model_config = ConfigDict(frozen=True)

    seconds: float
    """Since the run began."""


class RunStarted(_Event):
    """Always the first event."""

    type: Literal["run_started"] = "run_started"
    run_id: str
    budget: ExecutionBudget


class PlanMade(_Event):
    """There is a new plan, or a resumed run took up its last one."""

    type: Literal["plan_made"] = "plan_made"
    plan: Plan


class StepStarted(_Event):
    """A step began, or the `planner`, `synthesizer`, `verifier` or `wrap_up` did."""

    type: Literal["step_started"] = "step_started"
    step_id: str


class StepFinished(_Event):
    """A step or a role gave its result."""

    type: Literal["step_finished"] = "step_finished"
    step_id: str
    result: Value
    is_carried_over: bool = False
    """It finished in a run that this one resumes."""


class StepFailed(_Event):
    """A step or a role ended with no result."""

    type: Literal["step_failed"] = "step_failed"
    step_id: str
    cause: str
    """The cap's dimension, the class of the error, or `cancelled`."""


class DraftRejected(_Event):
    """The verifier objected to the answer."""

    type: Literal["draft_rejected"] = "draft_rejected"
    feedback: str


class TextDelta(_Event):
    """More of a model's reply."""

    type: Literal["text_delta"] = "text_delta"
    step_id: str
    reply: int
    """The `hold` of its request."""
    text: str


class TextDiscarded(_Event):
    """Drop all the text of this reply. It was cut short, broke off or was turned down."""

    type: Literal["text_discarded"] = "text_discarded"
    step_id: str
    reply: int


class ToolCallStarted(_Event):
    """A model called a tool."""

    type: Literal["tool_call_started"] = "tool_call_started"
    step_id: str
    seq: int
    """As in the result's `tool_calls`."""
    tool_name: str
    args: Any
    """With secrets masked."""


class ToolCallEnded(_Event):
    """A tool call returned, failed or was denied."""

    type: Literal["tool_call_ended"] = "tool_call_ended"
    step_id: str
    seq: int
    tool_name: str
    status: ToolStatus
    result_preview: str
    duration_seconds: float


class ExternalCallStarted(_Event):
    """An attempt came to the gateway."""

    type: Literal["external_call_started"] = "external_call_started"
    step_id: str
    seq: int
    """As in the result's `external_calls`."""
    channel: Channel
    effect: Effect
    method: str
    target: str


class ExternalCallEnded(_Event):
    """An attempt through the gateway was answered, failed or was denied."""

    type: Literal["external_call_ended"] = "external_call_ended"
    step_id: str
    seq: int
    status: ExternalStatus
    code: int | None


class ApprovalChanged(_Event):
    """A person was asked, or has decided."""

    type: Literal["approval_changed"] = "approval_changed"
    step_id: str
    id: str
    status: Literal["asked", "approved", "refused"]
    summary: str


class Held(_Event):
    """A model request or a `spend` block was admitted, and its worst case is held."""

    type: Literal["held"] = "held"
    step_id: str
    hold: int
    name: str
    """The model's or the block's."""
    tokens: int
    cost_usd: Decimal


class Spent(_Event):
    """A hold was settled."""

    type: Literal["spent"] = "spent"
    step_id: str
    hold: int
    name: str
    tokens: int
    cost_usd: Decimal
    is_estimated: bool
    usage: Usage
    """The whole run's, so far."""


class Denied(_Event):
    """Something was not admitted."""

    type: Literal["denied"] = "denied"
    step_id: str
    what: Metered | Channel | Literal["tool"]
    name: str
    cause: str
    """The cap's dimension, or the class of the refusal."""


class RunFinished(_Event, Generic[OutputT]):
    """Always the last event."""

    type: Literal["run_finished"] = "run_finished"
    result: GraphResult[OutputT]


Event = TypeAliasType(
    "Event",
    RunStarted
    | PlanMade
    | StepStarted
    | StepFinished
    | StepFailed
    | DraftRejected
    | TextDelta
    | TextDiscarded
    | ToolCallStarted
    | ToolCallEnded
    | ExternalCallStarted
    | ExternalCallEnded
    | ApprovalChanged
    | Held
    | Spent
    | Denied
    | RunFinished[OutputT],
    type_params=(OutputT,),
)
