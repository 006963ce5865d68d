"""Checks what a caller passes to `run_graph`."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai.messages import CachePoint, ModelMessage, ModelRequest, ModelResponse, TextContent, UserContent

from agent_utilities.audit.log import Audit
from agent_utilities.gateway.definition import Gateway
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import Decided, Reopened
from agent_utilities.models.plan import StepContext
from agent_utilities.models.text import FILES, as_text
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.quota.terms import checked_tenant
from agent_utilities.store.history import History, StoredRun
from agent_utilities.store.sql.address import Address, Location, address_of

Query = str | Sequence[UserContent]


@dataclass(frozen=True)
class RunRequest:
    """What a run was asked to do."""

    graph: AgentGraph[Any, Any]
    is_direct: bool
    """It is one bare agent or function, not a graph."""
    prompt: str | list[UserContent]
    request: StepContext[Any]
    budget: ExecutionBudget | None
    guards: LoopGuards | None
    prices: Mapping[str, Price]
    gateway: Gateway | None
    store: Address | None
    audit: Audit | None
    run_id: str
    tenant: str | None

    history: History | None = None
    """The runs that it goes on from, and last of all itself, if it was submitted."""
    decisions: Sequence[Decided | Reopened] = ()
    reason: str | None = None
    has_new_history: bool = False
    was_submitted: bool = False

    @classmethod
    def checked(
        cls,
        graph: Any,
        query: Query,
        *,
        budget: ExecutionBudget | None,
        guards: LoopGuards | None,
        deps: Any,
        prices: Mapping[str, Price] | None,
        gateway: Gateway | None,
        message_history: Sequence[ModelMessage] | None = None,
        store: Location | None = None,
        audit: Audit | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
    ) -> "RunRequest":
        require("budget", budget, ExecutionBudget)
        require("guards", guards, LoopGuards)
        require("gateway", gateway, Gateway)
        require("audit", audit, Audit)
        require("run_id", run_id, str)
        if audit and store is None:
            raise ConfigurationError("The audit log is kept in the store, so audit= needs store= too.")
        prompt = prompt_of(query)
        request = request_of(prompt, deps, message_history)
        return cls(
            graph=as_graph(graph, request.query),
            is_direct=not isinstance(graph, AgentGraph),
            prompt=prompt,
            request=request,
            budget=budget,
            guards=guards,
            prices=checked_prices(prices),
            gateway=gateway,
            store=None if store is None else address_of(store),
            audit=audit,
            run_id=as_text(run_id or uuid.uuid4().hex),
            tenant=None if tenant is None else checked_tenant(tenant),
        )

    @property
    def root_id(self) -> str:
        return self.history.first.row.id if self.history else self.run_id

    @property
    def submitted(self) -> StoredRun | None:
        """The run as the store has it."""
        return self.history.last if self.history and self.was_submitted else None

    @property
    def runs_before(self) -> list[StoredRun]:
        return self.history.chain[: -1 if self.submitted else None] if self.history else []


def checked_run_id(run_id: object) -> str:
    if not isinstance(run_id, str):
        raise ConfigurationError(f"run_id must be of type str, not {type(run_id).__name__}.")
    return as_text(run_id)


def require(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind | None):
        raise ConfigurationError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")


def checked_prices(prices: Mapping[str, Price] | None) -> Mapping[str, Price]:
    require("prices", prices, Mapping)
    for name, price in (prices or {}).items():
        if not isinstance(price, Price):
            raise ConfigurationError(f"prices[{name!r}] must be a Price(input_mtok=..., output_mtok=...).")
    return prices or {}


def prompt_of(query: Any) -> str | list[UserContent]:
    if isinstance(query, str):
        return query
    items = list(query) if isinstance(query, list | tuple) else [query]
    if not items or not all(isinstance(item, (str, TextContent, CachePoint, *FILES)) for item in items):
        raise ConfigurationError("query must be text, or a list of text, images and files.")
    return items


def request_of(prompt: str | list[UserContent], deps: Any, history: Sequence[ModelMessage] | None) -> StepContext[Any]:
    items: Sequence[UserContent] = [prompt] if isinstance(prompt, str) else prompt
    if not isinstance(history, list | tuple | None) or not all(
        isinstance(message, ModelRequest | ModelResponse) for message in history or ()
    ):
        raise ConfigurationError("message_history must be a list of pydantic-ai messages, as new_messages() gives.")
    texts = [item if isinstance(item, str) else item.content for item in items if isinstance(item, str | TextContent)]
    text = "\n\n".join(texts)
    attachments: list[UserContent] = [item for item in items if isinstance(item, FILES)]
    return StepContext(query=text, task=text, deps=deps, attachments=attachments, message_history=list(history or ()))


def as_graph(given: Any, task: str) -> AgentGraph[Any, Any]:
    if isinstance(given, AgentGraph):
        return given
    try:
        return AgentGraph.of_one(given, task)
    except ConfigurationError:
        raise ConfigurationError(
            f"graph must be an AgentGraph, an Agent or a function of one StepContext, not {given!r}."
        ) from None
