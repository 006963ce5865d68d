"""Journals an agent's turns, and takes up its conversation where an earlier run left it."""

from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.metering.contents import contents_of
from agent_utilities.metering.gauge import Measure
from agent_utilities.metering.scope import Scope
from agent_utilities.models.events import Replied, ReplyRejected
from agent_utilities.models.text import as_text
from agent_utilities.models.units import Unit
from agent_utilities.store.encoding.classes import classes_named_by
from agent_utilities.store.encoding.identity import traits_of
from agent_utilities.store.encoding.messages import dump_messages, load_messages
from agent_utilities.store.encoding.values import Classes


class Turns:
    """Those of one agent run, or the one of a direct request."""

    def __init__(self, scope: Scope, *, is_the_steps_own: bool = False) -> None:
        assert scope.run.record is not None
        assert scope.unit is not None
        self.measure: Measure | None = None
        """That of the request whose reply was recalled."""
        self.classes = Classes([])
        """Those that the agent's tools name."""
        self._scope, self._outer, self._record = scope, scope.unit, scope.run.record
        self._is_the_steps_own = is_the_steps_own
        self._agent: Unit | None = None
        self._turn: Unit | None = None
        self._count = 0
        self._journalled: list[ModelMessage] = []

    @property
    def has_begun(self) -> bool:
        return self._agent is not None

    def begin(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters, model: str, ctx: RunContext[Any] | None
    ) -> list[ModelMessage] | None:
        """On the first request. Gives the conversation that this one had before, up to its last reply."""
        if self._is_the_steps_own:
            self._agent = self._outer.next_child("agent")
        else:  # Its reply may be reused only if it is asked the very same thing.
            deps = traits_of(ctx.deps, self._scope.run.deps) if ctx else ""
            self._agent = self._outer.next_child("agent", model, _asked(messages, parameters), deps)
        recall = self._record.recall
        if not (turns := recall.turns.get(self._agent.id)):
            return None
        stored: list[Any] = []
        self.classes = classes_named_by(ctx.agent if ctx else None)
        for turn in turns:
            stored[turn.kept :] = [*turn.messages, turn.reply]
        # pydantic-ai tells an agent run's own messages from its history by their `run_id`.
        ours, now = {turn.agent_run_id for turn in turns}, ctx.run_id if ctx else None
        self._journalled = [
            replace(it, run_id=now) if it.run_id in ours else it for it in load_messages(stored, self.classes)
        ]
        self._count, self._turn, self.measure = len(turns), Unit(turns[-1].trail), turns[-1].measure
        self._scope.run.session.writes.resume_inside(self._scope.caller(), self._agent.id)
        return list(self._journalled)

    async def keep(
        self, history: list[ModelMessage], reply: ModelResponse, agent_run_id: str = "", measure: Measure | None = None
    ) -> None:
        """Only what is new goes in, so that the journal grows with the conversation and not with its square."""
        assert self._agent is not None
        pairs = enumerate(zip(history, self._journalled, strict=False))
        common = min(len(history), len(self._journalled))
        kept = next((index for index, (now, then) in pairs if now is not then and not _is_same(now, then)), common)
        self._turn, self._journalled = self._agent.child(), [*history, reply]
        *messages, dumped = dump_messages([*history[kept:], reply])
        trail, step_id = self._turn.trail, self._scope.step_id
        self._scope.run.emit(Replied(step_id, trail, self._count, agent_run_id, kept, messages, dumped, measure))
        self._count += 1
        await self._record.committed()

    def reject(self) -> None:
        if self._turn:
            self._scope.run.emit(ReplyRejected(self._scope.step_id, self._turn.trail))

    def unit_of(self, call: ToolCallPart) -> Unit:
        """A call that no reply of this run made, as from a history, belongs to what is around the agent."""
        return (self._turn or self._outer).child_named("tool", call.tool_call_id, call.tool_name, call.args)


def _is_same(now: ModelMessage, then: ModelMessage) -> bool:
    return type(now) is type(then) and now.parts == then.parts and now.run_id == then.run_id


def _asked(messages: list[ModelMessage], parameters: ModelRequestParameters) -> list[str]:
    contents = contents_of(messages, parameters)
    return [*contents.texts, *map(as_text, contents.files)]
