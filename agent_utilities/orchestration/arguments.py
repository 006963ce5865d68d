"""Checks what a caller passes to `run_graph`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_ai.messages import CachePoint, ModelMessage, ModelRequest, ModelResponse, TextContent, UserContent

from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.plan import StepContext
from agent_utilities.models.text import FILES
from agent_utilities.models.usage import Price

Query = str | Sequence[UserContent]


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
