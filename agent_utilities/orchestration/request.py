"""The run request, which is what a run is asked to do, and the run options that a stream or a server adds."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic_ai.messages import (
    CachePoint,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextContent,
    UserContent,
    repair_messages,
)

from agent_utilities.audit.log import Audit
from agent_utilities.context import Run, TextWanted
from agent_utilities.gateway.definition import Gateway
from agent_utilities.gateway.session import Person
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.graph.state import GraphState
from agent_utilities.metering.call_ids import with_distinct_ids
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import Decided, Emit, Reopened
from agent_utilities.models.labels import checked_conversation_id, checked_labels, new_run_id
from agent_utilities.models.plan import StepContext
from agent_utilities.models.result import GraphResult
from agent_utilities.models.settings import checked_tenant
from agent_utilities.models.text import FILES, as_text
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.events import EventStream
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.resume.replay import ReplayState
from agent_utilities.store.history import StoredRun
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.turns import NewTurn

Query = str | Sequence[UserContent]


@dataclass(frozen=True)
class ChatWindow:
    """The part of a stored conversation that a run has as its history."""

    dropped_turns: int = 0
    """How many older turns had given way already."""
    numbers: Sequence[int] = ()
    """The store's number for each turn of the history. Only the run that read it has these."""
    shown: list[int] | None = None
    """The store's numbers for the first and the last of its turns, if the history is the conversation's."""


@dataclass(frozen=True)
class RunRequest:
    """What a run was asked to do."""

    graph: AgentGraph[Any, Any]
    is_direct: bool
    """Whether the caller gave one bare agent or function, not a graph."""
    prompt: str | list[UserContent]
    context: StepContext[Any]
    """The query, the history and the deps, from which each worker's context is made."""
    budget: ExecutionBudget | None
    guards: LoopGuards | None
    prices: Mapping[str, Price]
    gateway: Gateway | None
    store: Address | None
    audit: Audit | None
    run_id: str
    tenant: str | None
    labels: Mapping[str, str]
    conversation_id: str | None

    turn: NewTurn | None = None
    window: ChatWindow = field(default_factory=ChatWindow)
    replay: ReplayState | None = None
    """The replay state of the stored runs that this one goes on from."""
    is_a_takeover: bool = False
    """Whether the run goes on from its own journal, and keeps its id and its budget."""
    decisions: Sequence[Decided | Reopened] = ()
    reason: str | None = None
    has_new_history: bool = False
    is_a_block: bool = False
    """Whether its one step is a `budgeted` block of the caller's own code, which nothing else can run again."""

    @classmethod
    def checked(
        cls,
        graph: Any,
        query: Query,
        *,
        budget: ExecutionBudget | None = None,
        guards: LoopGuards | None = None,
        deps: Any = None,
        prices: Mapping[str, Price] | None = None,
        gateway: Gateway | None = None,
        message_history: Sequence[ModelMessage] | None = None,
        store: Location | None = None,
        audit: Audit | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
        labels: Mapping[str, str] | None = None,
        conversation_id: str | None = None,
    ) -> "RunRequest":
        """Build a request from the arguments of `run_graph`, or raise `ConfigurationError`."""
        require("budget", budget, ExecutionBudget)
        require("guards", guards, LoopGuards)
        require("gateway", gateway, Gateway)
        require("audit", audit, Audit)
        if audit and store is None:
            raise ConfigurationError("The audit log is kept in the store, so audit= needs store= too.")
        if conversation_id is not None and store is None:
            raise ConfigurationError("Conversations are kept in the store, so conversation_id= needs store= too.")
        require_one_history(conversation_id, message_history)
        prompt = prompt_of(query)
        context = context_of(prompt, deps, message_history)
        return cls(
            graph=as_graph(graph, context.query),
            is_direct=not isinstance(graph, AgentGraph),
            prompt=prompt,
            context=context,
            budget=budget,
            guards=guards,
            prices=checked_prices(prices),
            gateway=gateway,
            store=None if store is None else address_of(store),
            audit=audit,
            run_id=new_run_id(run_id),
            tenant=None if tenant is None else checked_tenant(tenant),
            labels=checked_labels(labels),
            conversation_id=checked_conversation_id(conversation_id),
        )

    @property
    def chain(self) -> list[StoredRun]:
        """The stored runs that it goes on from, and last of all itself, in a takeover."""
        return self.replay.history.chain if self.replay else []

    @property
    def root_id(self) -> str:
        """The id of the first run in the chain."""
        return self.chain[0].row.id if self.chain else self.run_id

    @property
    def taken_over(self) -> StoredRun | None:
        """This very run as the store has it, in a takeover; otherwise None."""
        return self.chain[-1] if self.is_a_takeover else None

    @property
    def runs_before(self) -> list[StoredRun]:
        """The stored runs that this one resumes, oldest first."""
        return self.chain[:-1] if self.is_a_takeover else self.chain

    @property
    def was_answered_before(self) -> bool:
        """Whether a run that this one resumes gave an answer already, such as a wrap-up."""
        results = (run.closing.result for run in self.runs_before if run.closing)
        return any(it["results"]["output"] is not None or it["metadata"]["outcome"] == "ok" for it in results)


class Watcher(Protocol):
    """Reads a run's events as they come, as a stream does."""

    def watch(self, run: Run, budget: ExecutionBudget, state: GraphState, recorder: Recorder) -> Emit:
        """Return the function that is to read the run's events. This is called before the first event."""


class JournalGuard(Protocol):
    """Lets a run leave its worker unfinished, to go on with another."""

    def guard(self, journal: Emit, run: Run, stream: EventStream) -> Emit:
        """Return the reader that takes the place of the run's `journal`."""

    def leaves(self, *, is_cut_short: bool) -> bool:
        """Whether a run that is ending here is to go on elsewhere."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What a stream, a command or a server asks of a run, beyond the arguments of `run_graph` or `resume_graph`."""

    since: float | None = None
    """When the run was asked for, on the event loop's clock. Its deadline counts from then."""
    person: Person | None = None
    """Whoever can be asked as the run goes."""
    origin: dict[str, Any] | None = None
    """Where the run was started from, which is stored with it."""
    text: TextWanted = None
    watcher: Watcher | None = None
    wait_for_turn: Callable[[], Awaitable[object]] | None = None
    """What the run waits for, under its deadline, once it is in the store and before its first step."""
    drain: JournalGuard | None = None
    on_result: tuple[Callable[[GraphResult[Any]], object], ...] = ()
    """Functions to call with the result, even that of a cancelled run."""


def checked_run_id(run_id: object) -> str:
    """Return `run_id` as valid Unicode, or raise `ConfigurationError` if it is not text."""
    if not isinstance(run_id, str):
        raise ConfigurationError(f"run_id must be of type str, not {type(run_id).__name__}.")
    return as_text(run_id)


def require(name: str, value: object, kind: type) -> None:
    """Raise `ConfigurationError` unless the argument `name` is None or of type `kind`."""
    if not isinstance(value, kind | None):
        raise ConfigurationError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")


def require_one_history(conversation_id: object, message_history: object) -> None:
    """Raise `ConfigurationError` if a run is given both a conversation and a history."""
    if conversation_id is not None and message_history:
        raise ConfigurationError("The store has a conversation's history. Drop message_history, or conversation_id.")


def checked_prices(prices: Mapping[str, Price] | None) -> Mapping[str, Price]:
    """Return `prices`, or no prices for None. Raise `ConfigurationError` unless each is a `Price`."""
    require("prices", prices, Mapping)
    for name, price in (prices or {}).items():
        if not isinstance(price, Price):
            raise ConfigurationError(f"prices[{name!r}] must be a Price(input_mtok=..., output_mtok=...).")
    return prices or {}


def prompt_of(query: Any) -> str | list[UserContent]:
    """Return a query as text or as a list of content, or raise `ConfigurationError` if it is neither."""
    if isinstance(query, str):
        return query
    items = list(query) if isinstance(query, list | tuple) else [query]
    if not items or not all(isinstance(item, (str, TextContent, CachePoint, *FILES)) for item in items):
        raise ConfigurationError("query must be text, or a list of text, images and files.")
    return items


def context_of(prompt: str | list[UserContent], deps: Any, history: Sequence[ModelMessage] | None) -> StepContext[Any]:
    """Build the context from which each worker's is made, with the prompt split into its text and its files."""
    items: Sequence[UserContent] = [prompt] if isinstance(prompt, str) else prompt
    texts = [item if isinstance(item, str) else item.content for item in items if isinstance(item, str | TextContent)]
    text = "\n\n".join(texts)
    attachments: list[UserContent] = [item for item in items if isinstance(item, FILES)]
    return StepContext(query=text, task=text, deps=deps, attachments=attachments, message_history=_history_of(history))


def _history_of(given: Sequence[ModelMessage] | None) -> list[ModelMessage]:
    """Return a history that a new query can follow, or raise `ConfigurationError`.

    A call that its last reply left unanswered is answered as interrupted, so that nothing runs it. pydantic-ai does
    the same for earlier ones.
    """
    if not isinstance(given, list | tuple | None) or not all(
        isinstance(message, ModelRequest | ModelResponse) for message in given or ()
    ):
        raise ConfigurationError("message_history must be a list of pydantic-ai messages, as new_messages() gives.")
    if not given:
        return []
    if isinstance(given[-1], ModelResponse) and given[-1].state == "suspended":
        raise ConfigurationError(
            "message_history ends in a suspended reply, which its provider has yet to finish, so no query can follow "
            "it. Let its agent finish it, or leave that message out."
        )
    history = with_distinct_ids(given)
    last_reply = next((it for it in reversed(history) if isinstance(it, ModelResponse)), None)
    return repair_messages(history) if last_reply and last_reply.tool_calls else history


def as_graph(given: Any, task: str) -> AgentGraph[Any, Any]:
    """Return a graph as it is, and a bare agent or function as a graph of one step with this task."""
    if isinstance(given, AgentGraph):
        return given
    try:
        return AgentGraph.of_one(given, task)
    except ConfigurationError:
        raise ConfigurationError(
            f"graph must be an AgentGraph, an Agent or a function of one StepContext, not {given!r}."
        ) from None
