"""The typed events of a run. Whatever reports on a run reads these, in order, and nothing else."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from typing import Any, Literal, TypeVar, cast, dataclass_transform

from agent_utilities.models.caps import CountedCap
from agent_utilities.models.external import Channel, Decision, EarlierWrite, Effect, ExternalStatus, Reach, Repeat
from agent_utilities.models.nodes import NodePath
from agent_utilities.models.plan import Plan
from agent_utilities.models.result import Outcome, ToolStatus
from agent_utilities.models.stop import Stop

# Prompts, arguments and results are left out of `repr`, so that events are safe to log.
# The journal stores events by their fields' names, so a new field needs a default and a renamed one a migration.

Metered = Literal["step", "model", "spend", "write", "approval"]
"""The kinds of action whose denial is reported by a `Denied` event."""
WorkKind = Literal["function", "agent", "tool", "named"]
"""The kinds of work: a function's step, an agent's step, a tool call, or the sender of a named write."""
WriteKind = Literal[WorkKind, Channel]
WriteStatus = Literal["started", "done", "failed", "declined", "ambiguous", "suspect"]
"""How a write stands.

"declined" means that an approver said no. "suspect" means that it is done, and that work failed after being given its
stored answer.
"""

ApprovalStatus = Literal["asked", "approved", "answered", "refused"]

Measure = tuple[int, str, int]
"""A request's size: the number of its texts, their digest, and its tokens."""


T = TypeVar("T")


@dataclass_transform(field_specifiers=(field,))
def _event(of: type[T]) -> type[T]:
    """Make a dataclass. All share one `repr` and one `==`, since compiling those for each class slows the import."""
    made: Any = dataclass(slots=True, repr=False, eq=False)(of)
    made.__repr__, made.__eq__, made.__hash__ = _shown, _is_equal, None
    return cast(type[T], made)


def _shown(event: Any) -> str:
    shown = (f"{it.name}={getattr(event, it.name)!r}" for it in fields(event) if it.repr)
    return f"{type(event).__qualname__}({', '.join(shown)})"


def _is_equal(event: Any, other: Any) -> bool:
    names = (it.name for it in fields(event) if it.compare)
    return type(other) is type(event) and all(getattr(event, it) == getattr(other, it) for it in names)


@_event
class EndEvent:
    """The end of a step or of a call. The run's stream has one for every start."""

    is_cut_off: bool = field(default=False, kw_only=True)
    """Whether the run ended, or its process died, before the step or the call did."""
    start: Any = field(init=False, repr=False, compare=False)
    """The event that began it. The stream sets it, and it is not stored."""


@_event
class RunStarted:
    """The run began."""


@_event
class PlanMade:
    """The run has a new plan."""

    plan: Plan = field(repr=False)


@_event
class Replanning:
    """The planner is to be asked again."""

    failures: dict[str | None, str] = field(repr=False)
    """The text of each failure, by the id of its step or role."""
    done_over: list[str]
    """The ids of the steps that the new plan may repeat."""
    replans: int = 0
    """How many replans have been used, including this one."""


@_event
class Objected:
    """The verifier rejected the draft answer."""

    feedback: str = field(repr=False)
    draft: Any = field(repr=False)


@_event
class StepStarted:
    """A step began, or the planner, synthesizer or verifier did."""

    step_id: str
    path: NodePath
    is_wrap_up: bool = False
    """Whether this is the wrap-up, which is not counted as a transition and is never resumed."""
    goes_on: bool = False
    """Whether the step had started on another worker, and so is not counted as a transition again."""
    items: int | None = None
    """The length of a mapped step's list. Its items are the transitions, and it is none itself."""
    items_kept: int = 0
    """How many of those items had finished before."""
    item_of: str | None = None
    """The id of the mapped step, if this is one of its items."""
    item_key: str | None = None
    """What that item is known by in any run. Only with a store."""


@_event
class StepFinished(EndEvent):
    """A step or an item returned its result."""

    step_id: str
    result: Any = field(repr=False)
    left_out: dict[str, str] | None = field(default=None, repr=False)
    """For a mapped step, why each item that it went on without has no result."""


@_event
class RoleFinished(EndEvent):
    """The planner, the synthesizer, the verifier or the wrap-up returned its output."""

    step_id: str
    output: Any = field(repr=False)


@_event
class StepFailed(EndEvent):
    """A step or a role ended with no result."""

    step_id: str
    cause: str
    """The cap's dimension, or the class of the error."""
    text: str = field(default="", repr=False)
    """The failure's message. It is set only in a submitted run, for a step that failed rather than was blocked."""
    will_retry: bool = False


@_event
class InputCut:
    """An agent has ended that was shown only the start of a long text."""

    step_id: str
    input: str = field(repr=False)
    total_bytes: int
    unread_bytes: int


@_event
class InputUnreadable:
    """An agent's input holds objects of which a model can be shown only the name of their type."""

    step_id: str
    input: str = field(repr=False)
    kinds: str


@_event
class InputsCondensed:
    """An agent is shown notes in place of these inputs, which did not fit one request."""

    step_id: str
    inputs: list[str] = field(repr=False)


@_event
class TurnsDropped:
    """An agent is not shown the first `count` turns of the run's history."""

    step_id: str
    count: int


@_event
class Nested:
    """An event of a nested run, which the step `step_id` started."""

    step_id: str
    graph: str
    """The id of the nested run's node."""
    depth: int
    """How many runs down the event came from; 1 for a run that the step started itself."""
    event: "GraphEvent"


@_event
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
    """The id of the hold's `spend` block, if it has one."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@_event
class Spent(EndEvent):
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
    """Whether the amounts were reported, rather than assumed."""
    failure: str = ""
    """The class of the error that ended the call."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    is_unsent: bool = False
    """Whether it ends a model request that was not sent after all, and so does not count as one."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@_event
class Denied:
    """A step, a request, a `spend` block, a write or an approval was not admitted.

    A tool call or an external call says so in its own events.
    """

    step_id: str
    channel: Metered
    on: str
    cause: str


@_event
class Blocked:
    """A stop or a write in doubt reached this node, so it has not finished even if it returns. Only with a store."""

    step_id: str
    path: NodePath
    part_of: list[str]
    """The ids of the declared and named writes around the denied call."""
    by_step: str | None
    """The step whose own budget stopped; None for the stored run's."""


@_event
class Replied:
    """A model answered an agent, or a direct request. Only with a store."""

    step_id: str
    path: NodePath
    """The path of the turn's node. It ends with the agent's run and this turn of it."""
    turn: int
    agent_run_id: str
    kept: int
    """How many of the last turn's messages are still there, ahead of `messages`."""
    messages: Any = field(repr=False)
    reply: Any = field(repr=False)
    measure: Measure | None = field(default=None, repr=False)
    """The request's size, from which a resumed run restores its token estimator."""
    follows_history: bool = False
    """Whether the messages follow the history that the agent was started with, which a resumed one is given again."""


@_event
class ReplyRejected:
    """A turn's reply was of no use and ended the agent's run, so going on means asking again. Only with a store."""

    step_id: str
    path: NodePath


@_event
class ToolChanged:
    """A tool call began or ended. Only with a store."""

    step_id: str
    path: NodePath
    status: Literal["began", "returned", "failed", "retryable"]
    """How far the call has come. "retryable" means that it ended in a manner that lets it start again."""
    call: str
    """A digest of the tool's name and the arguments."""
    answer: Any = field(default=None, repr=False)
    bars: list[str] = field(default_factory=list, repr=False)
    """The keys of calls that must not be made now."""


@_event
class TextWritten:
    """A model wrote some text, which is kept in case its step does not finish."""

    step_id: str
    text: str = field(repr=False)
    complete: bool
    """Whether the reply is whole, rather than cut short."""


@_event
class TextStreamed:
    """More of the reply to a request has arrived. Only when a reader wants the text."""

    step_id: str
    hold_id: int
    text: str = field(repr=False)
    is_answer: bool


@_event
class TextWithdrawn:
    """A reply that was streamed will not be used. Only when a reader wants the text."""

    step_id: str
    hold_id: int


@_event
class ToolCallStarted:
    """A model called a tool. A call that is denied has this event too."""

    step_id: str
    attempt_id: int
    agent: str
    tool_name: str
    args: Any = field(repr=False)
    is_admitted: bool
    at: float
    """When the call began, on the event loop's clock."""


@_event
class ToolCallEdited:
    """A person approved a tool call with these arguments in place of the model's."""

    step_id: str
    attempt_id: int
    args: Any = field(repr=False)


@_event
class ToolCallEnded(EndEvent):
    """A tool call returned, failed or was denied."""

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
    """How far the call came in pydantic-ai's handling of it."""


@_event
class ExternalCallStarted:
    """An attempt through the gateway is about to be sent. One that is denied or replayed starts and ends at once."""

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


@_event
class ExternalCallEnded(EndEvent):
    """An attempt through the gateway was answered, failed or was denied."""

    step_id: str
    seq: int
    status: ExternalStatus
    code: int | None
    reason: str = field(repr=False)
    at: float
    cause: str = ""
    """The gist of `reason`, with no text that a model or a server wrote."""


@_event
class DownloadFailed:
    """An attempt was answered, and then its streamed body broke off."""

    step_id: str
    seq: int
    status: ExternalStatus
    reason: str = field(repr=False)
    at: float


@_event
class CapCounted:
    """One more of a counted cap was used, which no other event shows. Only with a store."""

    step_id: str
    cap: CountedCap = "side_effects"


@_event
class WorkBegan:
    """A piece of work goes on record, ahead of its first write or its first `once`."""

    step_id: str
    id: str
    kind: WorkKind
    name: str = field(repr=False)
    step: str
    """The id of the work of the step around it, or "" if there is none."""
    path: NodePath
    """The work's path, followed by the id of the graph's or the agent's run that started it."""
    turn: str
    labels: list[str]
    maybe_replaces: list[str] = field(default_factory=list)
    """The ids of the earlier work that this may be replacing, where that is not certain."""
    replaces: str | None = None
    """The id of the work whose place it is sure to take, and whose writes and values it now has."""


@_event
class WorkReturned:
    """A tool call that is on record returned its result."""

    step_id: str
    id: str
    result: Any = field(repr=False)


@_event
class WorkGivenUp:
    """A piece of work failed or was rejected, and other work may take its place."""

    step_id: str
    id: str


@_event
class ValueKept:
    """`once` computed a value."""

    step_id: str
    work: str
    name: str = field(repr=False)
    value: Any = field(repr=False)
    computed_by: str
    """The id of the work that computed it, which `work` may have replaced."""
    inputs: str
    """A digest of the data that its `compute` closed over."""
    is_inherited: bool = False
    """Whether the value was handed on to reworded work."""


@_event
class NameDisputed:
    """A write's name was used for another write, which was refused."""

    step_id: str
    name: str = field(repr=False)


@_event
class Intent:
    """What a write is, and where it is made."""

    key: str
    """The write's identity, which equal writes share."""
    kind: WriteKind
    path: NodePath
    within: list[str]
    """The ids of the work around it, outermost first."""
    part_of: list[str]
    """The ids of the declared and named writes around it."""
    blocks: list[list[str]]
    """The name and the id of each `spend` block around it."""
    approval: str | None
    """The id of the approval that it used up."""
    seconds: float
    """How long its step had been running."""
    is_retraced: bool
    """Whether work that is done over is expected to make this write again.

    It is False in a tool or a step that is declared a read.
    """


@_event
class WriteChanged:
    """A write started, or its status changed."""

    step_id: str
    id: str
    status: WriteStatus
    operation: str | None
    """The write's name, or that of the named write that it is part of."""
    summary: str = field(repr=False)
    details: Any = field(repr=False)
    intent: Intent | None = field(default=None, repr=False)
    """What the write is and where it is made. Only its first event has this."""
    answer: Any = field(default=None, repr=False)
    """The write's answer, once it is done."""
    may_be_running: bool = True
    """Whether an ambiguous write could still take effect, so that a lookup that finds nothing does not settle it."""
    note: str = field(default="", repr=False)
    """An explanation for the person who has to decide on the write."""
    earlier: list[EarlierWrite] = field(default_factory=list, repr=False)
    """The earlier writes that this one was held against, if it was held back."""
    is_among_equals: bool = False
    """Whether it was held back because it could be any of several equal writes."""

    def why_pending(self) -> str:
        """Return a sentence that says why the write is pending."""
        if self.status == "suspect":
            return f"{self.summary} has a stored answer, and its work failed after it. {self.note}"
        if self.earlier:
            return f"{self.summary} was held back: {self.note}"
        return f"{self.summary} may or may not have taken effect. {self.note}".rstrip()


@_event
class WriteReplayed:
    """A repeat of the write `id` was given that write's stored answer. `intent` is the repeat's."""

    step_id: str
    id: str
    intent: Intent | None = field(default=None, repr=False)


@_event
class ApprovalChanged:
    """A person was asked for an approval or an answer, or has decided."""

    step_id: str
    id: str
    status: ApprovalStatus
    summary: str = field(repr=False)
    details: Any = field(repr=False)
    question: str
    """A digest of all that was asked."""
    path: NodePath
    part_of: list[str]
    kind: Literal["approval", "question"] = "approval"
    is_of_a_call: bool = False
    """Whether it is about the tool call at `path` as a whole, and not asked by the tool's code."""
    json_schema: Any = field(default=None, repr=False)
    """The schema of a question's answer, or of the arguments of a call that can be edited."""
    given: Any = field(default=None, repr=False)
    """The answer, the edited arguments or the reason for the refusal."""
    problem: str | None = field(default=None, repr=False)
    """Why it is asked again: what was given fitted the schema, and a validator turned it down."""


@_event
class JobChanged:
    """The status or the state of a polled remote job changed. It is still running if nobody has seen it end."""

    step_id: str
    id: str
    status: Literal["running", "awaiting_callback", "done", "cancelled"]
    url: str = field(repr=False)
    last_state: Any = field(repr=False)
    path: NodePath
    part_of: list[str]

    def update(self, jobs: "dict[tuple[str, str], JobChanged]") -> None:
        """Enter this event in `jobs`, by id and URL. A job keeps its last state until a check returns another."""
        earlier = jobs.get((self.id, self.url))
        jobs[self.id, self.url] = (
            replace(self, last_state=earlier.last_state) if earlier and self.last_state is None else self
        )
        if self.status == "done":  # The same job may have been looked for at a URL that never answered.
            for key, job in list(jobs.items()):
                if (job.id, job.step_id, job.status, job.last_state) == (self.id, self.step_id, "running", None):
                    del jobs[key]


@_event
class Decided:
    """A resumed run was given a decision on what an earlier one left pending."""

    id: str
    decision: Decision | Literal["answer"]
    answer: Any = field(default=None, repr=False)
    """The answer of a write that happened, if one was given."""
    value: Any = field(default=None, repr=False)
    """The answer to a question, a call's edited arguments or the reason for a refusal, as JSON data."""
    by: str | None = field(default=None, repr=False)


@_event
class Reopened:
    """A resumed run starts finished work again, to check on a job that it had stopped polling."""

    path: NodePath
    part_of: list[str]


@_event
class Bound:
    """Records digests of the values that a nested run's functions are bound to. Only with a store."""

    step_id: str
    graph: str
    values: dict[str, str | None] = field(repr=False)
    """The digests as the nested run began, by name. None is for a value that cannot be matched."""
    changed: dict[str, str | None] = field(default_factory=dict, repr=False)
    """The digests that were different by the time that the nested run ended."""

    def matches(self, now: Mapping[str, str | None], left: Container[tuple[str, str | None]]) -> bool:
        """Whether each value is as it was. One that the run changed may also be as a nested run has `left` it."""
        return all(
            it is not None and (now.get(name) == it or (name in self.changed and (name, now.get(name)) in left))
            for name, it in self.values.items()
        )


@_event
class Tallied:
    """Records where a budget stands, should another worker have to go on with it. Only in a submitted run."""

    node: str
    """The node id of a step or a nested run. For the run's own budget it is "", and only `stop` counts."""
    used: dict[str, int]
    began: float
    """When the budget was opened, in seconds since the run began."""
    ended: float | None
    """When it ended, in seconds since the run began; None while it is open."""
    stop: Stop | None


@_event
class Drained:
    """The worker was drained, and left the run to another."""


@_event
class TakenOver:
    """A worker took the run over. All that was going on before this was cut off."""

    after_a_death: bool


@_event
class RunFinished:
    """The run ended. This is its last event."""

    outcome: Outcome
    stop: Stop | None


GraphEvent = PlanMade | Replanning | Objected | StepStarted | StepFinished | RoleFinished | StepFailed
Pendable = WriteChanged | ApprovalChanged | JobChanged
"""An event about something that a run can leave pending: a write, an approval or a job."""
WriteEvent = WorkBegan | WorkReturned | WorkGivenUp | ValueKept | NameDisputed | WriteChanged | WriteReplayed
"""The events that the write log is made of."""
ExternalEvent = ExternalCallStarted | ExternalCallEnded | DownloadFailed | Pendable
WorkEvent = (
    Held
    | Spent
    | Denied
    | Blocked
    | Bound
    | InputCut
    | InputUnreadable
    | InputsCondensed
    | TextWritten
    | TextStreamed
    | TextWithdrawn
    | Replied
    | ReplyRejected
    | ToolCallStarted
    | ToolCallEdited
    | ToolCallEnded
    | ToolChanged
    | CapCounted
    | WriteEvent
    | ExternalEvent
)
Event = (
    RunStarted
    | Decided
    | Reopened
    | GraphEvent
    | Nested
    | WorkEvent
    | TurnsDropped
    | Tallied
    | Drained
    | TakenOver
    | RunFinished
)
Emit = Callable[[Event], None]


def followed_by(event: Event) -> NodePath:
    """Return the path of the nodes whose work the journal can follow, as `event` shows.

    Those are nodes that ran a step or an agent, wrote, or polled.
    """
    match event:
        case Nested():
            return followed_by(event.event)
        case StepStarted() | Replied() | JobChanged():
            return event.path
        case WriteChanged() | WriteReplayed() if event.intent:
            return event.intent.path
    return []
