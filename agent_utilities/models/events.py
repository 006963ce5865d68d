"""The typed events of a run. Whatever reports on a run reads these, in order, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from agent_utilities.models.external import Channel, Decision, Effect, ExternalStatus, Reach, Repeat
from agent_utilities.models.plan import Plan
from agent_utilities.models.result import Outcome, ToolStatus
from agent_utilities.models.stop import Stop
from agent_utilities.models.units import Trail

# Prompts, arguments and results are left out of `repr`, so that events are safe to log.
# The journal stores events by their fields' names, so a new field needs a default and a renamed one a migration.

Metered = Literal["step", "model", "spend", "write", "approval"]


@dataclass(slots=True)
class RunStarted:
    pass


@dataclass(slots=True)
class PlanMade:
    plan: Plan = field(repr=False)


@dataclass(slots=True)
class Replanning:
    """The planner is to be asked again."""

    failures: dict[str | None, str] = field(repr=False)
    done_over: list[str]
    """The ids of the steps that the new plan may repeat."""
    replans: int = 0
    """How many have been used, with this one."""


@dataclass(slots=True)
class Objected:
    """The verifier would not pass the draft."""

    feedback: str = field(repr=False)
    draft: Any = field(repr=False)


@dataclass(slots=True)
class StepStarted:
    """A step began, or the planner, synthesizer or verifier did."""

    step_id: str
    trail: Trail
    is_wrap_up: bool = False
    """That is no transition, and nothing of it is resumed."""
    goes_on: bool = False
    """It had started on another worker, so this is no transition either."""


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
    cause: str
    """The cap's dimension, or the class of the error."""
    text: str = field(default="", repr=False)
    """If it failed by itself, rather than being held up."""


@dataclass(slots=True)
class Nested:
    """An event of a graph that `step_id` runs."""

    step_id: str
    graph: str
    """The id of that run's unit."""
    depth: int
    event: "GraphEvent"


@dataclass(slots=True)
class Held:
    """A model request or a `spend` block was admitted."""

    step_id: str
    hold_id: int
    channel: Metered
    on: str
    """The model's or the block's name."""
    input_tokens: int
    output_tokens: int
    cost_usd: Decimal
    block: str | None
    """The id of its `spend` block."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True)
class Spent:
    """A hold was settled."""

    step_id: str
    hold_id: int
    on: str
    input_tokens: int
    output_tokens: int
    cost_usd: Decimal
    estimated_cost_usd: Decimal
    overage_cost_usd: Decimal
    is_reported: bool
    failure: str = ""
    """The class of the error that ended the call."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True)
class Denied:
    """It was not admitted. A tool call or an external call says so in its own events."""

    step_id: str
    channel: Metered
    on: str
    cause: str


@dataclass(slots=True)
class HeldUp:
    """With a store: a stop reached this unit, so it has not finished even if it returns."""

    step_id: str
    trail: Trail
    part_of: list[str]
    by_step: str | None
    """The step whose own budget it was; None for the stored run's."""


@dataclass(slots=True)
class Replied:
    """With a store: a model answered an agent, or a direct request."""

    step_id: str
    trail: Trail
    """It ends with the agent's run and this turn of it."""
    turn: int
    agent_run_id: str
    kept: int
    """How many of the last turn's messages are still in the history, ahead of `messages`."""
    messages: Any = field(repr=False)
    reply: Any = field(repr=False)
    measure: tuple[int, str, int] | None = field(default=None, repr=False)
    """The request's size, as its gauge can take it up again."""


@dataclass(slots=True)
class ReplyRejected:
    """With a store: the turn's reply was of no use and ended the agent's run, so going on means asking again."""

    step_id: str
    trail: Trail


@dataclass(slots=True)
class ToolChanged:
    """With a store: how far a tool call has come. One that `gave_way` ended in a manner that lets it start again."""

    step_id: str
    trail: Trail
    status: Literal["began", "returned", "failed", "gave_way"]
    call: str
    """A digest of the tool's name and the arguments."""
    answer: Any = field(default=None, repr=False)
    bars: list[str] = field(default_factory=list, repr=False)
    """The keys of calls that must not be made now."""


@dataclass(slots=True)
class TextWritten:
    step_id: str
    text: str = field(repr=False)
    complete: bool


@dataclass(slots=True)
class TextStreamed:
    """With a reader of text: more of the reply to a request."""

    step_id: str
    hold_id: int
    text: str = field(repr=False)


@dataclass(slots=True)
class TextWithdrawn:
    """With a reader of text: that reply will not be used."""

    step_id: str
    hold_id: int


@dataclass(slots=True)
class ToolCallStarted:
    step_id: str
    attempt_id: int
    agent: str
    tool_name: str
    args: Any = field(repr=False)
    is_admitted: bool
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
    cause: str = ""
    """The gist of a failure, with no text that a model or a tool wrote."""
    reached: Literal["nothing", "validation", "execution"] = "execution"
    """How far into pydantic-ai's handling of a call it came."""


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
    reach: Reach
    is_admitted: bool
    at: float


@dataclass(slots=True)
class ExternalCallEnded:
    step_id: str
    seq: int
    status: ExternalStatus
    code: int | None
    reason: str = field(repr=False)
    at: float
    cause: str = ""
    """The gist of `reason`, with no text that a model or a server wrote."""


@dataclass(slots=True)
class SideEffectCounted:
    step_id: str


@dataclass(slots=True)
class WriteTraits:
    """What a resumed run knows a write again by."""

    trail: Trail
    keys: list[str]
    """An equal write shares one."""
    outer_keys: list[str]
    """Those of the innermost tool call around it, and of the operations in that."""
    particulars: str
    places: list[str]
    """A write that differs only in a body, a date or an id shares one."""
    site: str | None
    is_operation: bool
    kind: Literal["call", "function", "agent"]
    """The last two are steps that are declared writes."""
    is_idempotent: bool
    is_cleaning_up: bool
    part_of: list[str]
    """The ids of the declared writes around it."""
    approval: str | None
    """The id of the approval that it used up."""
    blocks: list[list[str]]
    """The name and the id of each `spend` block around it."""
    supersedes: list[str]
    """The ids of the earlier writes whose place it takes."""


@dataclass(slots=True)
class WriteChanged:
    step_id: str
    id: str
    status: Literal["started", "done", "failed", "ambiguous"]
    operation: str | None
    summary: str = field(repr=False)
    details: Any = field(repr=False)
    traits: WriteTraits | None = field(default=None, repr=False)
    """With a store, on its first event."""
    answer: Any = field(default=None, repr=False)
    """With a store, once it is done."""
    is_looked_up: bool = False
    """`answer` is what a lookup found for `operation`."""
    may_be_running: bool = True
    instead_of: list[str] = field(default_factory=list)
    """For one that was held back, the earlier writes that it may be a repeat of. `summary` then says why."""


@dataclass(slots=True)
class WriteReplayed:
    """Its answer was given to a repeat of it."""

    step_id: str
    id: str
    trail: Trail
    blocks: list[list[str]]


@dataclass(slots=True)
class WriteBlockedAnother:
    """Since it is ambiguous, a model was kept from sending something else to the same path."""

    step_id: str
    id: str


@dataclass(slots=True)
class ApprovalChanged:
    step_id: str
    id: str
    status: Literal["asked", "approved", "refused"]
    summary: str = field(repr=False)
    details: Any = field(repr=False)
    question: str
    """A digest of all that was asked."""
    trail: Trail
    part_of: list[str]


@dataclass(slots=True)
class JobChanged:
    """A remote job is being polled."""

    step_id: str
    id: str
    status: Literal["running", "awaiting_callback", "done", "cancelled"]
    url: str = field(repr=False)
    last_state: Any = field(repr=False)
    trail: Trail
    part_of: list[str]

    def after(self, earlier: object) -> "JobChanged":
        """A job keeps its last state until a check gives another."""
        if self.last_state is None and isinstance(earlier, JobChanged):
            return replace(self, last_state=earlier.last_state)
        return self


@dataclass(slots=True)
class Decided:
    """A resumed run was given a decision on what an earlier one left pending."""

    id: str
    decision: Decision
    answer: Any = field(default=None, repr=False)


@dataclass(slots=True)
class Tallied:
    """In a submitted run: where a budget stands, should another worker have to go on with it."""

    unit: str
    """That of a step or a nested run. For the run's own budget it is "", and only `stop` counts."""
    used: dict[str, int]
    began: float
    ended: float | None
    """Both in seconds since the run began."""
    stop: Stop | None


@dataclass(slots=True)
class HandedOver:
    """The worker left the run to another."""


@dataclass(slots=True)
class TakenOver:
    """All that was going on before this was cut off."""

    after_a_death: bool


@dataclass(slots=True)
class RunFinished:
    outcome: Outcome
    stop: Stop | None


GraphEvent = PlanMade | Replanning | Objected | StepStarted | StepFinished | RoleFinished | StepFailed
Matter = WriteChanged | ApprovalChanged | JobChanged
"""Says how something stands that a run can leave pending."""
ExternalEvent = ExternalCallStarted | ExternalCallEnded | Matter
WorkEvent = (
    Held
    | Spent
    | Denied
    | HeldUp
    | WriteBlockedAnother
    | TextWritten
    | TextStreamed
    | TextWithdrawn
    | Replied
    | ReplyRejected
    | ToolCallStarted
    | ToolCallEnded
    | ToolChanged
    | SideEffectCounted
    | WriteReplayed
    | ExternalEvent
)
Event = RunStarted | Decided | GraphEvent | Nested | WorkEvent | Tallied | HandedOver | TakenOver | RunFinished
Emit = Callable[[Event], None]


def followed_by(event: Event) -> Trail:
    """The units whose work the journal can follow, as `event` shows: they ran a step or an agent, wrote, or polled."""
    match event:
        case Nested():
            return followed_by(event.event)
        case StepStarted() | Replied() | JobChanged():
            return event.trail
        case WriteChanged() if event.traits:
            return event.traits.trail
    return []
