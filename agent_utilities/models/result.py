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
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_json, as_text, without_files
from agent_utilities.models.usage import Usage

OutputT = TypeVar("OutputT", default=Any)

Outcome = Literal["budget_exceeded", "needs_review", "stalled", "error", "unverified", "ok", "cancelled", "running"]
"""`run_graph` returns neither of the last two. They are read from a store, or from a stream that was left."""
ToolStatus = Literal["ok", "error", "timeout", "denied", "interrupted", "replayed"]

# Users' values stay as they are in Python, and can never make the JSON dump fail.
_ALWAYS_DUMPS = PlainSerializer(as_json, when_used="json")
Value = Annotated[Any, _ALWAYS_DUMPS]


class _Record(Documented):
    model_config = ConfigDict(arbitrary_types_allowed=True)


class ToolCall(_Record):
    """One attempt to call a tool."""

    seq: int
    step_id: str
    agent: str
    tool_name: str
    args: Value
    """With secrets masked. Text, if the model sent something that is not a JSON object."""
    status: ToolStatus
    result_preview: str = ""
    duration_seconds: float = 0


class ToolResult(_Record):
    tool_name: str
    args: Value
    result: Value


class Unfinished(_Record):
    """What a step had when it stopped or failed."""

    text: str = ""
    """What its models had written, including a reply that was cut short."""
    tool_results: list[ToolResult] = []
    partial_results: dict[str, Value] = {}
    """Finished steps of the graphs that it ran itself."""


class Results(_Record, Generic[OutputT]):
    output: Annotated[OutputT | None, _ALWAYS_DUMPS] = None
    """The answer; None unless the outcome is `ok` or `unverified`, or a stop was wrapped up."""
    draft: Value = None
    """The latest answer that was written, if the run then ended without an `output`."""
    partial_results: dict[str, Value] = {}
    """Step id to result, whole, for every finished step."""
    unfinished: dict[str, Unfinished] = {}


class Metadata(_Record):
    run_id: str
    outcome: Outcome
    budget_dimension: Dimension | None = None
    """The cap that tripped first."""
    usage: Usage
    usage_by_step: dict[str, Usage] = {}
    total_usage: Usage = Usage()
    """Of this run and all that it goes on from."""
    root_run_id: str = ""
    """The first run of the chain; its own id if it resumes none."""
    resumed_from: str | None = None
    resume_reason: str | None = None
    audit_head: str | None = None
    """The last hash of its audit log. Keep it where the agent cannot write."""
    tenant: str | None = None
    quota_resets_at: datetime | None = None
    """After a stop by `tenant_quota`, unless that is a total."""
    takeovers: int = 0
    """How many times it passed from one worker to another."""


class GraphResult(_Record, Generic[OutputT]):
    """A run's outcome and its work. It has this shape on every ending, and always dumps to JSON."""

    metadata: Metadata
    results: Results[OutputT]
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

    @property
    def exception(self) -> BaseException | None:
        """The exception behind a failure. It is not part of the JSON."""
        return self._exception

    def new_messages(self) -> list[ModelMessage]:
        """This turn of the chat. Add it to the `message_history` of the next run."""
        if self._exchange or self._query is None:
            return list(self._exchange or ())
        if self.results.output is None:
            return [self._query]
        return [self._query, ModelResponse([TextPart(as_text(without_files(self.results.output)[0]))])]

    def raise_for_outcome(self) -> Self:
        """Raise `RunFailed` unless the outcome is `ok`."""
        if self.metadata.outcome != "ok":
            raise RunFailed(self) from self._exception
        return self


def attach(
    result: GraphResult[Any],
    exception: BaseException | None,
    stop: Stop | None,
    query: ModelRequest,
    exchange: list[ModelMessage] | None,
) -> None:
    """Give `result` the parts that stay outside its JSON. `exchange` is a bare agent's own messages."""
    result._exception, result._stop, result._query, result._exchange = exception, stop, query, exchange


def stop_of(result: GraphResult[Any]) -> Stop | None:
    return result._stop


class RunFailed(Exception):
    """Raised by `raise_for_outcome`. `result` has the run's finished work."""

    def __init__(self, result: GraphResult[Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.metadata.outcome}: {self.result.error}"
