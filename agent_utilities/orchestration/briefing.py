"""Makes the prompt of an agent's step or role, and has the agent take notes on inputs that do not fit it."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import Agent, RunContext, UnexpectedModelBehavior
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import CachePoint, UserContent
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters

from agent_utilities.context import Caller
from agent_utilities.graph import prompts
from agent_utilities.graph.condensing import Room, fit
from agent_utilities.graph.definition import PLANNER, ModelRole
from agent_utilities.graph.inputs import Piece, inputs_of
from agent_utilities.graph.sharing import Brief, Layout
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment
from agent_utilities.metering.conversation import ASSUMED_CONTEXT_WINDOW
from agent_utilities.metering.estimate import contents_of
from agent_utilities.models.events import InputsCondensed
from agent_utilities.models.nodes import Node
from agent_utilities.models.text import BYTES_PER_TOKEN, byte_length, digest

# The rest is for instructions, tools and the agent's own tool loop.
_SHARE_FOR_INPUTS = 0.7
_CHAT_CHARACTERS = 2_000
# What suits the agent's answer could cut its notes short, or ask for a tool.
_NOT_FOR_NOTES = ("stop_sequences", "tool_choice", "parallel_tool_calls")


class Briefing:
    """Briefs the agents of one run of a graph."""

    def __init__(self, query: str | list[UserContent], node: Node | None) -> None:
        self._query, self._node = query, node
        self._notes: dict[str, str] = {}
        """The notes so far by what was asked, so that no group is paid for twice."""
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def brief(
        self, agent: AbstractAgent[Any, Any], assignment: Assignment, caller: Caller
    ) -> tuple[Brief, Payloads]:
        """Return an assignment's prompt, and the texts that were cut from it."""
        context = assignment.context
        layout = assignment.layout or Layout(list(context.inputs))
        history = (
            contents_of(context.message_history, ModelRequestParameters()).texts if context.message_history else []
        )
        chat = "\n".join(history[-_CHAT_CHARACTERS:])[-_CHAT_CHARACTERS:]

        async def take_notes(groups: list[list[Piece]], words: int) -> list[str]:
            asked = [prompts.for_notes(assignment, chat, group) for group in groups]
            return await self._side_by_side(_NoteTaker(agent, assignment, caller, words), asked)

        limit, said = _input_limit(agent, caller), {**prompts.task_of(assignment), **prompts.state_of(assignment)}
        room = Room(
            _room_beside([assignment.instructions or "", *history, context.query, *said.values()], limit),
            _room_beside([prompts.TO_TAKE_NOTES, *prompts.purpose_of(assignment, chat).values()], limit),
            caller.run.guards.max_payload_bytes,
        )
        # A planner needs to know what there is, and not to have read it all.
        is_the_planner = assignment.id == PLANNER and not assignment.step
        fitted = await fit(inputs_of(assignment, layout.inputs), room, None if is_the_planner else take_notes)
        if fitted.condensed:
            caller.emit(InputsCondensed(assignment.id, fitted.condensed))
        query = () if isinstance(self._query, str) else self._query
        is_more_than_text = context.attachments or any(isinstance(it, CachePoint) for it in query)
        return prompts.brief(assignment, fitted, layout, query if is_more_than_text else ()), fitted.payloads

    async def _side_by_side(self, taker: "_NoteTaker", asked: list[str]) -> list[str]:
        """Get the notes for each prompt. After a failure no more are asked for, and those in flight are kept."""
        keys, errors = [taker.key_of(it) for it in asked], list[Exception]()
        waiting = zip(keys, asked, strict=True)

        async def work() -> None:
            while not errors and (job := next(waiting, None)):
                try:
                    await self._take(taker, *job)
                except Exception as error:
                    errors.append(error)

        async with asyncio.TaskGroup() as workers:
            for _ in range(min(taker.assignment.state.graph.max_concurrency, len(asked))):
                workers.create_task(work())
        if errors:
            raise errors[0]
        return [self._notes[it] for it in keys]

    async def _take(self, taker: "_NoteTaker", key: str, prompt: str) -> None:
        async with self._locks[key]:
            if key not in self._notes:
                # The node is the graph's, so that after a resume too, any step gets notes that another paid for.
                self._notes[key] = await taker.ask(prompt, self._node and self._node.child_named("notes", key))


def _input_limit(agent: AbstractAgent[Any, Any], caller: Caller) -> int:
    window = agent.model.context_window if isinstance(agent.model, Model) else None
    limits = (caller.run.guards.per_request_input_tokens_limit, window)
    return min((it for it in limits if it is not None), default=ASSUMED_CONTEXT_WINDOW)


def _room_beside(texts: list[str], limit: int) -> int:
    """Return the tokens for inputs, rounded so that steps whose tasks differ a little have a shared input cut alike."""
    tokens = int((limit - sum(map(byte_length, texts)) // BYTES_PER_TOKEN) * _SHARE_FOR_INPUTS)
    return tokens - tokens % 1_000 if tokens > 10_000 else tokens


@dataclass
class _NoteTaker:
    """Asks an agent for notes. It is the agent itself, so that its instructions and its capabilities apply."""

    agent: AbstractAgent[Any, Any]
    assignment: Assignment
    caller: Caller
    words: int

    def key_of(self, prompt: str) -> str:
        """Return a digest of who is asked what. Roles that are the same bare model are one reader."""
        worker, step = self.assignment.worker, self.assignment.step
        model = worker.model if isinstance(worker, ModelRole) else None
        reader = step.specialist if step else [getattr(model, "model_id", model) or self.assignment.id]
        return digest([reader, self.words, prompt])

    async def ask(self, prompt: str, node: Node | None) -> str:
        """Make one request with no tools, and return the text of its reply."""
        ledger = self.caller.ledger.child()
        try:
            with replace(self.caller, ledger=ledger, node=node, payloads=Payloads(None), is_private=True):
                return await self._first_reply(prompt)
        finally:
            ledger.end()

    async def _first_reply(self, prompt: str) -> str:
        async with self.agent.iter(
            prompt,
            deps=self.assignment.context.deps,
            instructions=prompts.TO_TAKE_NOTES.format(words=self.words),
            capabilities=[_TextOnly()],
            infer_name=False,
        ) as run:
            node: Any = run.next_node
            while not Agent.is_call_tools_node(node) and not Agent.is_end_node(node):
                node = await run.next(node)
            reply = getattr(node, "model_response", None)
            if not (reply and reply.text) or reply.finish_reason in ("length", "content_filter", "error"):
                why = reply.finish_reason if reply and reply.text else "no text"
                raise UnexpectedModelBehavior(
                    f"Its notes on inputs that did not fit one request are not whole ({why})."
                )
            return str(reply.text)


class _TextOnly(AbstractCapability[Any]):
    """Takes every tool, the output's schema and the user's output cap out of a request."""

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        given = request_context.model_request_parameters
        parameters = ModelRequestParameters(instruction_parts=given.instruction_parts, thinking=given.thinking)
        kept = {name: it for name, it in (request_context.model_settings or {}).items() if name not in _NOT_FOR_NOTES}
        settings: Any = {**kept, "max_tokens": None}  # None overrides that of the model's own settings too.
        return replace(request_context, model_request_parameters=parameters, model_settings=settings)
