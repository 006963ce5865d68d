"""Keeps a chat in the store: gives a run the turns so far, and makes its own turn from its result."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, SystemPromptPart, TextPart, UserPromptPart

from agent_utilities.budget.threads import call
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import ConfigurationError, NoStore
from agent_utilities.models.labels import checked_conversation_id
from agent_utilities.models.result import GraphResult, exchange_of
from agent_utilities.models.settings import checked_tenant
from agent_utilities.models.text import as_json, as_text, digest
from agent_utilities.models.turns import Turn, turn_begun_by
from agent_utilities.orchestration.listing import checked_limit
from agent_utilities.orchestration.request import Chat, RunRequest, as_graph, context_of
from agent_utilities.store.codec.classes import classes_of_prompts
from agent_utilities.store.codec.messages import dump_messages, load_messages
from agent_utilities.store.sql import turns
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.database import DatabaseError
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.turns import NewTurn
from agent_utilities.store.writer import wait_for_endings

# So that a turn which was stopped for its size cannot stop the next.
_UNANSWERED_CHARACTERS = 2_000


async def load_conversation(
    graph: Any, conversation_id: str, *, store: Location, tenant: str | None = None, limit: int = 100
) -> list[Turn]:
    """Return the latest turns of a conversation with `graph`, oldest first. One that has not begun has none."""
    tenant = None if tenant is None else checked_tenant(tenant)
    key = _key_of(as_graph(graph, ""), tenant, checked_conversation_id(conversation_id))
    found: list[Turn] = await call(_read_turns, address_of(store), key, checked_limit(limit))
    return found


async def with_conversation(request: RunRequest) -> RunRequest:
    """Return a request with its conversation so far as its history. A run that goes on has that already."""
    has_begun = any(run.opening.workers for run in request.chain)  # A submitted run may never have had a worker.
    if request.conversation_id is None or has_begun:
        return request
    history, chat = await call(_read_history, request.store, _key_for(request))
    return replace(
        request, context=context_of(request.prompt, request.context.deps, history), chat=chat, has_new_history=True
    )


def turn_of(request: RunRequest, result: GraphResult[Any]) -> NewTurn | None:
    """Return the turn that a run adds to its conversation, if any.

    A turn with no answer is kept only if the next has to know of it, and never in place of an answer.
    """
    if request.conversation_id is None or (not (exchange := exchange_of(result)) and request.was_answered_before):
        return None
    query, first_shown = as_text(request.context.query), None
    if not exchange:
        if not (facts := " ".join(_loose_ends(result))):
            return None
        note = f"(This turn has no answer: it ended {result.metadata.outcome}. {facts[:_UNANSWERED_CHARACTERS]})"
        asked = ModelRequest([UserPromptPart(query[:_UNANSWERED_CHARACTERS] or "(a file)")])
        exchange = [asked, ModelResponse([TextPart(note)])]
    elif (dropped := result.results.dropped_turns - request.chat.dropped_turns) and (numbers := request.chat.numbers):
        first_shown = numbers[dropped] if dropped < len(numbers) else numbers[-1] + 1
    metadata = result.metadata
    turn = Turn(run_id=metadata.run_id, outcome=metadata.outcome, query=query, output=as_json(result.results.output))
    messages = json.dumps(dump_messages(list(map(_without_system_prompt, exchange))))
    return NewTurn(_key_for(request), request.root_id, json.dumps(turn.model_dump()), messages, first_shown)


def _loose_ends(result: GraphResult[Any]) -> Iterator[str]:
    """Say what an unanswered turn has done or is waiting for, so that a model does not begin it again unawares."""
    assert result.handoff is not None
    if result.metadata.outcome == "cancelled":
        yield "It was stopped."
    for it in result.handoff.pending:
        details = as_text(it.details) if it.kind == "approval" and it.details is not None else ""
        yield f"Pending {it.kind.replace('_', ' ')}: {it.summary} {details}".rstrip()
    yield from (f"Done: {it.summary}." for it in result.handoff.completed if it.kind != "step")
    calls = [call for work in result.results.unfinished.values() for call in work.tool_results]
    yield from (f"Called {it.tool_name} with {as_text(it.args)}." for it in calls)


def _without_system_prompt(message: ModelMessage) -> ModelMessage:
    """Leave the system prompt out, so that each turn has the agent's current one."""
    if not isinstance(message, ModelRequest):
        return message
    return replace(message, parts=[it for it in message.parts if not isinstance(it, SystemPromptPart)])


def _key_for(request: RunRequest) -> str:
    return _key_of(request.graph, request.tenant, request.conversation_id)


def _key_of(graph: AgentGraph[Any, Any], tenant: str | None, id: str | None) -> str:
    """Return what the store knows a conversation by. A graph with no name is known by its specialists."""
    if id is None:
        raise ConfigurationError("conversation_id must be of type str, not None.")
    return digest([tenant, sorted(graph.team) if graph.name == AgentGraph.name else graph.name, id])


def _read_history(address: Address, key: str) -> tuple[list[ModelMessage], Chat]:
    wait_for_endings(address)
    history, numbers = list[ModelMessage](), list[int]()
    try:
        with in_transaction(address, "read") as database:
            if "turns" not in database.tables():
                return [], Chat()
            for number, stored in turns.shown(database, key):
                try:
                    history += (messages := load_messages(json.loads(stored), classes_of_prompts()))
                except (ValueError, TypeError, LookupError) as error:
                    raise DatabaseError(f"turn {number} of the conversation is damaged") from error
                numbers += [number for it in messages if turn_begun_by(it)]
            return history, Chat(turns.count_dropped(database, key), numbers)
    except NoStore:
        return [], Chat()


def _read_turns(address: Address, key: str, limit: int) -> list[Turn]:
    wait_for_endings(address)
    try:
        with in_transaction(address, "read") as database:
            found = turns.summaries(database, key, limit) if "turns" in database.tables() else []
    except NoStore:
        return []
    return [Turn(**json.loads(it)) for it in found]
