"""Makes the prompt of an agent's step or role, and has the agent take notes on inputs that do not fit it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from pydantic_ai import Agent, RunContext, UnexpectedModelBehavior
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import CachePoint, UserContent
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters

from agent_utilities.budget.threads import call
from agent_utilities.context import Caller
from agent_utilities.graph import prompts
from agent_utilities.graph.condensing import LEAST_ROOM_TOKENS, Room, fit
from agent_utilities.graph.definition import PLANNER
from agent_utilities.graph.inputs import FILE_TOKENS, Piece, inputs_of, is_large
from agent_utilities.graph.sharing import Brief, Layout
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment
from agent_utilities.metering.conversation import ASSUMED_CONTEXT_WINDOW
from agent_utilities.metering.estimate import contents_of
from agent_utilities.models.events import InputsCondensed, InputUnreadable
from agent_utilities.models.nodes import Node
from agent_utilities.models.text import BYTES_PER_TOKEN, byte_length, digest, likely_tokens

# The rest is for instructions, tools and the agent's own tool loop.
_SHARE_FOR_INPUTS = 0.7
_SHARE_WORTH_CHECKING, _FULL = 0.05, 0.9
_CHAT_CHARACTERS = 2_000
# What suits the agent's answer could cut its notes short, or ask for a tool.
_NOT_FOR_NOTES = ("stop_sequences", "tool_choice", "parallel_tool_calls")

T = TypeVar("T")
Prompt = str | list[UserContent]


class Crowded(Exception):
    """An agent's own instructions and tools leave too little room for its prompt. Nothing was sent."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


@dataclass
class Briefed:
    """An assignment's prompt, and what goes with it."""

    brief: Brief | None
    payloads: Payloads
    """The texts that were cut from it."""
    capabilities: list[AbstractCapability[Any]]


class Briefing:
    """Briefs the agents of one run of a graph."""

    def __init__(self, query: Prompt, node: Node | None) -> None:
        self._query, self.node = query, node
        self.notes: dict[str, str] = {}
        """The notes so far by what was asked, so that a step that is tried again does not pay for them again."""

    async def brief(
        self, agent: AbstractAgent[Any, Any], assignment: Assignment, caller: Caller, reserved: int
    ) -> Briefed:
        """Return an assignment's prompt, with `reserved` tokens left for the agent's own instructions and tools.

        Those are known only once it runs. If they take much more, this or the agent's run raises `Crowded`.
        """
        context, reader = assignment.context, _Reader(self, agent, assignment, caller, reserved)
        layout, room = assignment.layout or Layout(list(context.inputs)), reader.room()
        inputs = await reader.compute(partial(inputs_of, assignment, layout.inputs))
        for it in (it for it in inputs if it.content.unreadable):
            kinds = " or ".join(it.content.unreadable)
            if it.is_its_own and assignment.item and isinstance(it.content.value, str):
                raise TypeError(f"Its item is of type {kinds}, which a model cannot read. Give text or a dict.")
            caller.emit(InputUnreadable(assignment.id, it.name, kinds))
        fitted = await fit(inputs, room, reader)
        if fitted.condensed:
            caller.emit(InputsCondensed(assignment.id, fitted.condensed))
        query = () if isinstance(self._query, str) else self._query
        is_more_than_text = context.attachments or any(isinstance(it, CachePoint) for it in query)
        brief = prompts.brief(assignment, fitted, layout, query if is_more_than_text else ())
        could_shrink = _least_tokens([it.text for it in fitted.inputs]) > reader.limit * _SHARE_WORTH_CHECKING
        check = _RoomCheck(reader.limit, reserved, _least_tokens(reader.history))
        return Briefed(brief, fitted.payloads, [check] if could_shrink and room.max_payload_bytes else [])


class _Reader:
    """One agent, as it reads an assignment's inputs. It takes its own notes, under its own instructions."""

    def __init__(
        self, briefing: Briefing, agent: AbstractAgent[Any, Any], assignment: Assignment, caller: Caller, reserved: int
    ) -> None:
        self._briefing, self._agent, self._assignment, self._caller, self._reserved = (
            briefing,
            agent,
            assignment,
            caller,
            reserved,
        )
        context = assignment.context
        self.limit = _input_limit(agent, caller)
        self.history = (
            contents_of(context.message_history, ModelRequestParameters()).texts if context.message_history else []
        )
        self._chat = "\n".join(self.history[-_CHAT_CHARACTERS:])[-_CHAT_CHARACTERS:]
        self._has_large_inputs = is_large([*context.inputs.values(), context.item, context.output])

    @property
    def takes_notes(self) -> bool:
        """All but the planner do. That needs to know what there is, and not to have read it all."""
        return self._assignment.id != PLANNER or self._assignment.step is not None

    def room(self) -> Room:
        """Return the room for inputs beside all else that a request has."""
        assignment, context = self._assignment, self._assignment.context
        free = self.limit - self._reserved - FILE_TOKENS * len(context.attachments)
        said = [context.query, *prompts.task_of(assignment).values(), *prompts.state_of(assignment).values()]
        chat = min(_least_tokens(self.history), self.limit // 2)  # The oldest turns of a longer one can give way.
        left = free - _least_tokens([assignment.instructions or "", *said])
        # More of them give way where the chat would leave too little room for notes, and so have the inputs cut.
        least = min(int(left * _SHARE_FOR_INPUTS), LEAST_ROOM_TOKENS)
        return Room(
            _rounded(max(int((left - chat) * _SHARE_FOR_INPUTS), least)),
            _rounded(
                free - _least_tokens([prompts.TO_TAKE_NOTES, *prompts.purpose_of(assignment, self._chat).values()])
            ),
            self._caller.run.guards.max_payload_bytes,
        )

    async def compute(self, work: Callable[[], T]) -> T:
        return cast(T, await call(work)) if self._has_large_inputs else work()

    async def notes_on(self, groups: list[list[Piece]], words: int) -> list[str]:
        """Ask for notes side by side. After a failure no more are asked for, and those in flight are kept."""
        asked = await self.compute(lambda: [self._keyed_prompt(group, words) for group in groups])
        notes, errors = self._briefing.notes, list[Exception]()
        waiting = iter({key: prompt for key, prompt in asked if key not in notes}.items())

        async def work() -> None:
            while not errors and (job := next(waiting, None)):
                try:
                    notes[job[0]] = await self._ask(*job, words)
                except Exception as error:
                    errors.append(error)

        async with asyncio.TaskGroup() as workers:
            for _ in range(min(self._assignment.state.graph.max_concurrency, len(asked))):
                workers.create_task(work())
        if errors:
            raise errors[0]
        return [notes[key] for key, _ in asked]

    def _keyed_prompt(self, group: list[Piece], words: int) -> tuple[str, Prompt]:
        """Return the prompt for one group, after a digest of who is asked what."""
        step, prompt = self._assignment.step, prompts.for_notes(self._assignment, self._chat, group)
        return digest([step.specialist if step else [self._assignment.id], words, prompt]), prompt

    async def _ask(self, key: str, prompt: Prompt, words: int) -> str:
        """Make one request with no tools, and return its text. Its node is the graph's, since each try has another."""
        node, ledger = (
            self._briefing.node and self._briefing.node.child_named("notes", key),
            self._caller.ledger.child(),
        )
        try:
            with replace(self._caller, ledger=ledger, node=node, payloads=Payloads(None), brief=None, is_private=True):
                return await self._first_reply(prompt, words)
        finally:
            ledger.end()

    async def _first_reply(self, prompt: Prompt, words: int) -> str:
        async with self._agent.iter(
            prompt,
            deps=self._assignment.context.deps,
            instructions=prompts.TO_TAKE_NOTES.format(words=words),
            capabilities=[_TextOnly(), _RoomCheck(self.limit, self._reserved, 0)],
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


def _input_limit(agent: AbstractAgent[Any, Any], caller: Caller) -> int:
    window = agent.model.context_window if isinstance(agent.model, Model) else None
    limits = (caller.run.guards.per_request_input_tokens_limit, window)
    return min((it for it in limits if it is not None), default=ASSUMED_CONTEXT_WINDOW)


def _least_tokens(texts: list[str]) -> int:
    """Estimate tokens on the low side, as the input limit is judged before a request is sent."""
    return sum(map(byte_length, texts)) // BYTES_PER_TOKEN


def _rounded(tokens: int) -> int:
    """Round the room down, so that steps whose tasks differ a little in length have a shared input cut alike."""
    return tokens - tokens % 1_000 if tokens > 10_000 else tokens


@dataclass
class _RoomCheck(AbstractCapability[Any]):
    """Raises `Crowded` before a first request that is too full, if leaving the agent more room would mend that."""

    limit: int
    reserved: int
    history_tokens: int

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if ctx.run_step <= 1:
            texts = contents_of(request_context.messages, request_context.model_request_parameters).texts
            prompt = [
                it for it in ([ctx.prompt] if isinstance(ctx.prompt, str) else ctx.prompt or ()) if isinstance(it, str)
            ]
            its_own = _least_tokens(texts) - _least_tokens(prompt) - self.history_tokens
            is_full = its_own + self.history_tokens + sum(map(likely_tokens, prompt)) > self.limit * _FULL
            if is_full and self.reserved + self.limit * _SHARE_WORTH_CHECKING < its_own < self.limit:
                raise Crowded(its_own)
        return request_context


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
