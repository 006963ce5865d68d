"""Keeps a chat in the store: gives a run the turns so far, and adds its own."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, TextPart, UserPromptPart

from agent_utilities.budget.threads import call
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import ConfigurationError, NoStore
from agent_utilities.models.labels import checked_conversation_id
from agent_utilities.models.result import GraphResult, exchange_of
from agent_utilities.models.settings import checked_tenant
from agent_utilities.models.text import as_text, digest
from agent_utilities.models.turns import Turn, for_the_user, turn_numbers, without_system_prompt
from agent_utilities.orchestration.listing import checked_limit
from agent_utilities.orchestration.loading import ending_of
from agent_utilities.orchestration.request import ChatWindow, RunRequest, as_graph, context_of
from agent_utilities.store.codec.classes import classes_of_prompts
from agent_utilities.store.codec.large import LargeValues, loads
from agent_utilities.store.codec.messages import dump_messages, load_messages
from agent_utilities.store.codec.values import dumps
from agent_utilities.store.history import large_value
from agent_utilities.store.sql import runs, turns
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.database import Database, DatabaseError
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.runs import RunRow
from agent_utilities.store.sql.turns import Answer, NewTurn, TurnRow
from agent_utilities.store.writer import wait_for_endings

# So that a turn which was stopped for its size cannot crowd the others out.
_CHARACTERS_OF_A_STOPPED_TURN = 2_000
_ANSWERED = ("ok", "unverified")


async def load_conversation(
    graph: Any, conversation_id: str, *, store: Location, tenant: str | None = None, limit: int = 100
) -> list[Turn]:
    """Return the latest turns of a conversation with `graph`, oldest first. One that has not begun has none."""
    tenant = None if tenant is None else checked_tenant(tenant)
    key = _key_of(as_graph(graph, ""), tenant, checked_conversation_id(conversation_id))
    found: list[Turn] = await call(_read_turns, address_of(store), key, checked_limit(limit))
    return found


async def with_conversation(request: RunRequest) -> RunRequest:
    """Return a request with its turn, and with its conversation so far as its history, if it has none yet."""
    if request.conversation_id is None:
        return request
    key = _key_of(request.graph, request.tenant, request.conversation_id)
    request = replace(request, turn=NewTurn(key, request.root_id, json.dumps(as_text(request.context.query))))
    if not any(run.opening.workers for run in request.chain):  # A submitted run may never have had a worker.
        history, window = await call(_read_history, request.store, key)
        request = replace(request, window=window, has_new_history=True)
    elif shown := request.window.shown:
        history = await call(_read_history_again, request.store, request.root_id, shown)
    else:
        return request
    return replace(request, context=context_of(request.prompt, request.context.deps, history))


def answer_of(request: RunRequest, result: GraphResult[Any], values: LargeValues) -> Answer | None:
    """Return the answer that a run gives to its turn, if it has both. Its large values go to the run's journal."""
    if request.conversation_id is None or not (exchange := exchange_of(result)):
        return None
    window, first_shown = request.window, None
    if result.metadata.budget_dimension == "request_input_tokens":  # The answer is a wrap-up.
        exchange = [_start_of(request.context.query), exchange[-1]]
    elif (dropped := result.results.dropped_turns - window.dropped_turns) and (numbers := window.numbers):
        first_shown = numbers[dropped] if dropped < len(numbers) else numbers[-1] + 1
    messages = dump_messages(list(map(without_system_prompt, exchange)), values)
    return Answer(request.root_id, dumps(values.shown(result.results.output)), dumps(messages), first_shown)


def _start_of(query: str) -> ModelRequest:
    return ModelRequest([UserPromptPart(query[:_CHARACTERS_OF_A_STOPPED_TURN] or "(a file)")])


def _key_of(graph: AgentGraph[Any, Any], tenant: str | None, id: str | None) -> str:
    """Return what the store knows a conversation by. A graph with no name is known by its specialists."""
    if id is None:
        raise ConfigurationError("conversation_id must be of type str, not None.")
    return digest([tenant, sorted(graph.team) if graph.name == AgentGraph.name else graph.name, id])


def _read_history(address: Address, key: str) -> tuple[list[ModelMessage], ChatWindow]:
    wait_for_endings(address)
    history, numbers = list[ModelMessage](), list[int]()
    with suppress(NoStore), in_transaction(address, "read") as database:
        if "turns" in database.tables():
            for row, messages in _with_messages(database, rows := turns.shown(database, key)):
                history += messages
                numbers += [row.number] * max(turn_numbers(messages).values(), default=0)
            shown = [rows[0].number, rows[-1].number] if rows else None
            return history, ChatWindow(turns.count_dropped(database, key), numbers, shown)
    return [], ChatWindow()


def _read_history_again(address: Address, root_id: str, shown: list[int]) -> list[ModelMessage]:
    """Return the turns that an earlier run of a turn was shown, as they now stand, less any that were deleted."""
    with in_transaction(address, "read") as database:
        found = _with_messages(database, turns.seen_by(database, root_id, *shown))
        return [it for _, messages in found for it in messages]


def _read_turns(address: Address, key: str, limit: int) -> list[Turn]:
    wait_for_endings(address)
    with suppress(NoStore), in_transaction(address, "read") as database:
        if "turns" in database.tables():
            rows = turns.latest(database, key, limit)
            chains = runs.chains(database, [it.root_id for it in rows])
            return [_turn(database, it, chains[it.root_id][-1]) for it in rows]
    return []


def _turn(database: Database, row: TurnRow, run: RunRow) -> Turn:
    result = ending_of(database, run) if run.is_over and run.outcome not in _ANSWERED else None
    return Turn(
        run_id=run.id,
        outcome=result.metadata.outcome if result else run.outcome or "running",  # type: ignore[arg-type]
        query=json.loads(row.query),
        output=loads(row.output or "null", partial(large_value, database, row.root_id)),
        pending=list(map(for_the_user, result.handoff.pending)) if result and result.handoff else [],
    )


def _with_messages(database: Database, rows: list[TurnRow]) -> Iterator[tuple[TurnRow, list[ModelMessage]]]:
    """Yield each turn with what later turns are shown of it."""
    for row, messages in zip(rows, _stored_messages(database, rows), strict=True):
        yield row, messages if row.only_outcome in _ANSWERED else _with_any_note(database, row, messages)


def _stored_messages(database: Database, rows: list[TurnRow]) -> list[list[ModelMessage]]:
    """Return each turn's messages. They are decoded together, which is the quicker."""
    try:
        stored = [loads(it.messages or "[]", partial(large_value, database, it.root_id)) for it in rows]
        messages = iter(load_messages([it for turn in stored for it in turn], classes_of_prompts()))
    except (ValueError, TypeError, LookupError) as error:
        if len(rows) == 1:
            raise DatabaseError(f"the turn of run {rows[0].root_id!r} is damaged") from error
        return [_stored_messages(database, [it])[0] for it in rows]  # To name the one.
    return [list(islice(messages, len(turn))) for turn in stored]


def _with_any_note(database: Database, row: TurnRow, messages: list[ModelMessage]) -> list[ModelMessage]:
    """Return a turn's messages, with a note of what it has done, if it is unfinished and has done anything."""
    chain = runs.chains(database, [row.root_id])[row.root_id]
    results = [] if chain[-1].outcome in _ANSWERED else [ending_of(database, it) for it in chain if it.is_over]
    if not (results and (facts := " ".join(_loose_ends(results)))):
        return messages
    state = f"it ended {results[-1].metadata.outcome}" if chain[-1].is_over else "it is being resumed"
    note = f"(This turn is unfinished: {state}. {facts[:_CHARACTERS_OF_A_STOPPED_TURN]})"
    return [*(messages or [_start_of(json.loads(row.query))]), ModelResponse([TextPart(note)])]


def _loose_ends(results: Sequence[GraphResult[Any]]) -> Iterator[str]:
    """Say what a turn's runs have done or are waiting for, so that a model does not begin it again unawares."""
    handoff = results[-1].handoff
    assert handoff is not None
    if results[-1].metadata.outcome == "cancelled":
        yield "It was stopped."
    for it in handoff.pending:
        details = as_text(it.details) if it.kind == "approval" and it.json_schema is not None else ""
        yield f"Pending {it.kind.replace('_', ' ')}: {it.summary} {details}".rstrip()
    yield from (f"Done: {it.summary}." for it in handoff.completed if it.kind != "step")
    calls = (it for result in results for it in result.tool_calls if it.status not in ("denied", "replayed"))
    yield from dict.fromkeys(f"Called {it.tool_name} with {as_text(it.args)}: {it.status}." for it in calls)
