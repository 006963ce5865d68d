"""What `stream_graph` and `follow_run` yield. Each event has a `type` of its own, and always dumps to JSON."""

from decimal import Decimal
from typing import Annotated, Any, Generic, Literal

from pydantic import ConfigDict
from typing_extensions import TypeAliasType

from agent_utilities.models.documented import Documented
from agent_utilities.models.events import ApprovalStatus, Metered
from agent_utilities.models.external import Channel, Effect, ExternalStatus
from agent_utilities.models.plan import Plan
from agent_utilities.models.result import ALWAYS_DUMPS, GraphResult, OutputT, ToolStatus, Value
from agent_utilities.models.usage import ExecutionBudget, Usage

__all__ = [
    "ApprovalChanged",
    "Denied",
    "DraftRejected",
    "Event",
    "ExternalCallEnded",
    "ExternalCallStarted",
    "Held",
    "InputCut",
    "InputsCondensed",
    "PlanMade",
    "RunFinished",
    "RunStarted",
    "Spent",
    "StepFailed",
    "StepFinished",
    "StepStarted",
    "TakenOver",
    "TextDelta",
    "TextDiscarded",
    "ToolCallEdited",
    "ToolCallEnded",
    "ToolCallStarted",
]


class _Event(Documented):
    """The base of the public events."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    seconds: float
    """The seconds since the run began."""


class RunStarted(_Event):
    """The run began. This is always the first event."""

    type: Literal["run_started"] = "run_started"
    run_id: str
    budget: ExecutionBudget


class TakenOver(_Event):
    """Another worker goes on with the run. What was cut off has ended, and starts again."""

    type: Literal["taken_over"] = "taken_over"


class PlanMade(_Event):
    """There is a new plan, or a resumed run restored its last one."""

    type: Literal["plan_made"] = "plan_made"
    plan: Annotated[Plan, ALWAYS_DUMPS]


class StepStarted(_Event):
    """A step or one of its items began, or the `planner`, `synthesizer`, `verifier` or `wrap_up` did."""

    type: Literal["step_started"] = "step_started"
    step_id: str
    items: int | None = None
    """For a mapped step, how many items it has. Each has events of its own, under an id such as "each[3]"."""
    items_kept: int = 0
    """How many of those had finished before, and are not run again."""
    item_of: str | None = None
    """For an item, the id of its step."""


class StepFinished(_Event):
    """A step or a role returned its result."""

    type: Literal["step_finished"] = "step_finished"
    step_id: str
    result: Value
    is_carried_over: bool = False
    """Whether it finished in a run that this one resumes."""


class StepFailed(_Event):
    """A step or a role ended with no result."""

    type: Literal["step_failed"] = "step_failed"
    step_id: str
    cause: str
    """The cap's dimension, the class of the error, or `cancelled`."""
    will_retry: bool = False
    """Whether it is to start again, after a wait."""


class InputCut(_Event):
    """An agent has ended that was shown only the start of a long text, with a tool to read on."""

    type: Literal["input_cut"] = "input_cut"
    step_id: str
    input: str
    """Which text it was, as in the result's `cut_inputs`."""
    total_bytes: int
    unread_bytes: int


class InputsCondensed(_Event):
    """An agent is shown notes in place of these inputs, which did not fit one request."""

    type: Literal["inputs_condensed"] = "inputs_condensed"
    step_id: str
    inputs: list[str]


class DraftRejected(_Event):
    """The verifier objected to the answer."""

    type: Literal["draft_rejected"] = "draft_rejected"
    feedback: str


class TextDelta(_Event):
    """More of a model's reply has arrived."""

    type: Literal["text_delta"] = "text_delta"
    step_id: str
    reply: int
    """The id of the reply, which is the `hold` of its request."""
    text: str
    is_answer: bool = False
    """Whether it is for the user to read: its agent writes the run's answer, and nothing checks that first."""


class TextDiscarded(_Event):
    """A reply was cut short, broke off or was turned down. Drop all of its text."""

    type: Literal["text_discarded"] = "text_discarded"
    step_id: str
    reply: int
    """The id of the reply, as in its `TextDelta` events."""


class ToolCallStarted(_Event):
    """A model called a tool."""

    type: Literal["tool_call_started"] = "tool_call_started"
    step_id: str
    seq: int
    """The call's number, as in the result's `tool_calls`."""
    tool_name: str
    args: Any
    """The arguments, with secrets masked."""


class ToolCallEdited(_Event):
    """A person approved a tool call with other arguments."""

    type: Literal["tool_call_edited"] = "tool_call_edited"
    step_id: str
    seq: int
    args: Any
    """The arguments that it runs with, with secrets masked."""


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
    """An HTTP request or an SSH command came to the gateway. Each attempt has its own event."""

    type: Literal["external_call_started"] = "external_call_started"
    step_id: str
    seq: int
    """The attempt's number, as in the result's `external_calls`."""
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
    """The HTTP status, or the command's exit status."""


class ApprovalChanged(_Event):
    """A person was asked for an approval or an answer, or has decided."""

    type: Literal["approval_changed"] = "approval_changed"
    step_id: str
    id: str
    status: ApprovalStatus
    summary: str
    kind: Literal["approval", "question"] = "approval"


class Held(_Event):
    """A model request or a `spend` block was admitted, and its worst case is held."""

    type: Literal["held"] = "held"
    step_id: str
    hold: int
    """The id of the hold, which its `Spent` event has too."""
    name: str
    """The name of the model or of the `spend` block."""
    tokens: int
    cost_usd: Decimal


class Spent(_Event):
    """A model request or a `spend` block ended, and its hold was settled."""

    type: Literal["spent"] = "spent"
    step_id: str
    hold: int
    name: str
    tokens: int
    cost_usd: Decimal
    is_estimated: bool
    """Whether the amounts were assumed, rather than reported."""
    usage: Usage
    """What the whole run has used so far."""


class Denied(_Event):
    """A step, a call, a `spend` block, a write or an approval was not admitted."""

    type: Literal["denied"] = "denied"
    step_id: str
    what: Metered | Channel | Literal["tool"]
    name: str
    cause: str
    """The cap's dimension, or the class of the refusal."""


class RunFinished(_Event, Generic[OutputT]):
    """The run ended, with this result. This is always the last event."""

    type: Literal["run_finished"] = "run_finished"
    result: GraphResult[OutputT]


Event = TypeAliasType(
    "Event",
    RunStarted
    | TakenOver
    | PlanMade
    | StepStarted
    | StepFinished
    | StepFailed
    | InputCut
    | InputsCondensed
    | DraftRejected
    | TextDelta
    | TextDiscarded
    | ToolCallStarted
    | ToolCallEdited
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
