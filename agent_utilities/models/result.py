"""What `run_graph` returns."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, Self

from pydantic import ConfigDict, PlainSerializer, PrivateAttr
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, TextPart
from typing_extensions import TypeVar

from agent_utilities.models.caps import Dimension
from agent_utilities.models.documented import Documented
from agent_utilities.models.external import ExternalCall
from agent_utilities.models.handoff import Handoff
from agent_utilities.models.plan import Plan
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_json, as_text, without_files
from agent_utilities.models.usage import Usage

OutputT = TypeVar("OutputT", default=Any)

Outcome = Literal["budget_exceeded", "needs_review", "stalled", "error", "unverified", "ok", "cancelled", "running"]
"""How a run ended, or that it has not.

"running" is only read from a store. `run_graph` returns "cancelled" only after `cancel_run`.
"""
ToolStatus = Literal["ok", "error", "timeout", "denied", "interrupted", "replayed"]

# Users' values stay as they are in Python, and can never make the JSON dump fail.
ALWAYS_DUMPS = PlainSerializer(as_json, when_used="json")
Value = Annotated[Any, ALWAYS_DUMPS]


class _Record(Documented):
    """The base of the models that make up a result."""

    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True)


class ToolCall(_Record):
    """One attempt to call a tool."""

    seq: int
    """The attempt's number in the run, from 1."""
    step_id: str
    agent: str
    tool_name: str
    args: Value
    """The arguments, with secrets masked. They are text if the model sent something that is not a JSON object."""
    status: ToolStatus
    result_preview: str = ""
    """The start of the result or the error, with secrets masked."""
    duration_seconds: float = 0


class ToolResult(_Record):
    """A tool call that succeeded in an unfinished step, with its whole result."""

    tool_name: str
    args: Value
    result: Value


class Unfinished(_Record):
    """What a step had done when it stopped or failed."""

    text: str = ""
    """What the step's models had written, including a reply that was cut short."""
    tool_results: list[ToolResult] = []
    partial_results: dict[str, Value] = {}
    """The results of a mapped step's finished items, or of the finished steps of graphs that this step ran, by id."""


class CutInput(_Record):
    """A long text of which an agent was shown only the start, with a tool to read on."""

    step_id: str
    """The step, the item or the role whose input it was."""
    input: str
    """The id of the step that gave it, and its place in that result, as in "pages[3].body".

    What no step gave is "(draft)", "(notes)" or the wrap-up's "(findings)".
    """
    total_bytes: int
    unread_bytes: int
    """How much of it the agent never read."""


class Results(_Record, Generic[OutputT]):
    """A run's answer, and the work of its steps."""

    output: Annotated[OutputT | None, ALWAYS_DUMPS] = None
    """The answer; None unless the outcome is `ok` or `unverified`, or a stop was wrapped up."""
    draft: Value = None
    """The latest answer that was written, if the run then ended without an `output`."""
    partial_results: dict[str, Value] = {}
    """The whole result of every finished step, by step id."""
    unfinished: dict[str, Unfinished] = {}
    """What each step that started and did not finish had done, by step id."""
    left_out: dict[str, str] = {}
    """Why the run went on without an optional step or item, or an agent without a part of its result, by its id."""
    cut_inputs: list[CutInput] = []
    """The long texts of which an agent was shown only the start."""
    condensed_inputs: dict[str, list[str]] = {}
    """For each step or role that was shown notes in place of some inputs, the ids of those."""
    dropped_turns: int = 0
    """How many of the chat's oldest turns a model was not shown, since they did not fit the input limit."""


class Metadata(_Record):
    """Which run this is, how it ended and what it used."""

    run_id: str
    outcome: Outcome
    budget_dimension: Dimension | None = None
    """The cap that tripped first."""
    usage: Usage
    """What this run used."""
    usage_by_step: dict[str, Usage] = {}
    """What each step and role used, by its id."""
    total_usage: Usage = Usage()
    """What this run and all the runs that it resumes used together."""
    root_run_id: str = ""
    """The id of the first run in the chain of resumes; this run's own if it resumes none."""
    resumed_from: str | None = None
    """The id of the run that this one resumes."""
    resume_reason: str | None = None
    """The reason that was given for resuming."""
    audit_head: str | None = None
    """The last hash of the run's audit log. Keep it where the agent cannot write."""
    tenant: str | None = None
    """The tenant on whose quota the run drew."""
    quota_resets_at: datetime | None = None
    """When the quota resets, after a stop by `tenant_quota`. None if that quota is a total, which never resets."""
    takeovers: int = 0
    """How many times the run passed from one worker to another."""
    conversation_id: str | None = None
    labels: dict[str, str] = {}


class GraphResult(_Record, Generic[OutputT]):
    """A run's outcome and its work. It has this shape on every ending, and always dumps to JSON."""

    metadata: Metadata
    results: Results[OutputT]
    plans: Annotated[list[Plan], ALWAYS_DUMPS] = []
    """Each plan in order, those of the runs that this one resumes too."""
    tool_calls: list[ToolCall] = []
    external_calls: list[ExternalCall] = []
    error: str | None = None
    """Why the outcome is not `ok`, and what to change."""
    handoff: Handoff | None = None
    """Where things stand, for whoever goes on. None if the outcome is `ok`."""

    _exception: BaseException | None = PrivateAttr(default=None)
    _stop: Stop | None = PrivateAttr(default=None)
    _query: ModelRequest | None = PrivateAttr(default=None)
    _exchange: list[ModelMessage] | None = PrivateAttr(default=None)
    _was_answered_before: bool = PrivateAttr(default=False)

    @property
    def exception(self) -> BaseException | None:
        """The exception behind a failure. It is not part of the JSON."""
        return self._exception

    def new_messages(self) -> list[ModelMessage]:
        """Return the messages of this turn of the chat. Add them to the `message_history` of the next run.

        A run with no answer has none: the resume that gives the answer has the query too.
        """
        return _query_and_answer(self)[1:] if self._was_answered_before else exchange_of(self)

    def raise_for_outcome(self) -> Self:
        """Raise `RunFailed` unless the outcome is `ok`, and otherwise return this result."""
        if self.metadata.outcome != "ok":
            raise RunFailed(self) from self._exception
        return self


def attach(
    result: GraphResult[Any],
    exception: BaseException | None,
    stop: Stop | None,
    query: ModelRequest,
    exchange: list[ModelMessage] | None,
    *,
    was_answered_before: bool,
) -> None:
    """Set the parts of `result` that stay outside its JSON. `exchange` is a bare agent's own messages."""
    result._exception, result._stop, result._query, result._exchange = exception, stop, query, exchange
    result._was_answered_before = was_answered_before


def exchange_of(result: GraphResult[Any]) -> list[ModelMessage]:
    """Return all the messages of a run's turn, from its query to its answer, or none if it has no answer."""
    return list(result._exchange) if result._exchange and _has_an_answer(result) else _query_and_answer(result)


def _query_and_answer(result: GraphResult[Any]) -> list[ModelMessage]:
    if result._query is None or not _has_an_answer(result):
        return []
    output = result.results.output
    return [result._query, *([] if output is None else [ModelResponse([TextPart(as_text(without_files(output)[0]))])])]


def _has_an_answer(result: GraphResult[Any]) -> bool:
    return result.results.output is not None or result.metadata.outcome == "ok"


def stop_of(result: GraphResult[Any]) -> Stop | None:
    """Return the stop that `attach` put on `result`, if there was one."""
    return result._stop


class RunFailed(Exception):
    """Raised by `raise_for_outcome` for a run that did not end `ok`. `result` has the run's finished work."""

    def __init__(self, result: GraphResult[Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.metadata.outcome}: {self.result.error}"
