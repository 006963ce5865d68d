"""Journals an agent's turns and tool calls, and goes on with its conversation where an earlier run left it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic_ai import RunContext, ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart

from agent_utilities.context import Caller
from agent_utilities.models.events import ApprovalChanged, Measure, Replied, ReplyRejected, ToolChanged
from agent_utilities.models.nodes import Node, NodePath
from agent_utilities.models.turns import without_system_prompt
from agent_utilities.store.codec.classes import classes_named_by
from agent_utilities.store.codec.identity import traits_of
from agent_utilities.store.codec.messages import dump_messages, dump_result, load_messages, load_result
from agent_utilities.store.codec.values import Classes
from agent_utilities.writes.identity import tool_key


class _Call(NamedTuple):
    """A tool call, with its node's path and the digest of its tool and arguments."""

    part: ToolCallPart
    path: NodePath
    digest: str


class Turns:
    """Journals and restores the turns of one agent run, or the single turn of a direct request."""

    def __init__(self, caller: Caller, *, is_the_steps_own: bool = False) -> None:
        assert caller.node is not None
        assert caller.run.record is not None
        self.values = caller.run.record.values
        self.measure: Measure | None = None
        """The measure of the request whose reply was replayed."""
        self.classes = Classes([])
        """The classes that the agent's tools name, to restore their results with."""
        self._caller, self._outer = caller, caller.node
        self._is_the_steps_own = is_the_steps_own
        self._agent: Node | None = None
        self._turn: Node | None = None
        self._calls: dict[int, _Call] = {}
        """The calls of the latest turn, by their identity."""
        self._count = 0
        self._journalled: list[ModelMessage] = []
        self._given: dict[int, object] = {}
        """The parts of the history that the agent was started with, by their identity."""

    @property
    def has_begun(self) -> bool:
        return self._agent is not None

    def begin(
        self, asked: Callable[[], list[str]], model: str, ctx: RunContext[Any] | None
    ) -> list[ModelMessage] | None:
        """Give the agent its node, and return any conversation that it had in an earlier run, up to its last reply.

        Call it on the first request.
        """
        if self._is_the_steps_own:
            self._agent = self._outer.next_child("agent")
        else:  # Its reply may be reused only if it is asked the very same thing.
            deps = traits_of(ctx.deps, self._caller.run.deps) if ctx else ""
            self._agent = self._outer.next_child("agent", model, asked(), deps)
        replay, given = self._caller.run.replay, ctx.messages[:-1] if ctx else []
        self._given = {id(part): part for message in given for part in message.parts}
        if not (turns := replay.turns.get(self._agent.id)):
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
        self._count, self._turn, self.measure = len(turns), Node(turns[-1].path), turns[-1].measure
        self._calls = {}
        self._caller.run.writes.resume_inside(self._caller, self._agent.id)
        if not (given and turns[-1].follows_history):
            return list(self._journalled)
        first, *rest = self._journalled  # It has a system prompt if there was no history then.
        return [*given, without_system_prompt(first), *rest]

    async def keep(
        self, history: list[ModelMessage], reply: ModelResponse, agent_run_id: str = "", measure: Measure | None = None
    ) -> None:
        """Journal a turn. If the reply goes to the user's code, which may act on it unseen, wait for its commit.

        Only what is new goes in, so that the journal grows with the conversation and not with its square. Nor does
        the history that the agent was started with, as far as it is still there.
        """
        assert self._agent is not None
        given = next((at for at, it in enumerate(history) if not self._is_given(it, agent_run_id)), len(history))
        history = history[given:]
        pairs = enumerate(zip(history, self._journalled, strict=False))
        common = min(len(history), len(self._journalled))
        kept = next((index for index, (now, then) in pairs if now is not then and not _is_same(now, then)), common)
        self._turn, self._calls, self._journalled = self._agent.child(), {}, [*history, reply]
        # pydantic-ai has yet to stamp the reply. Without that, what follows it would pass for a new turn of the chat.
        stamped = replace(reply, run_id=reply.run_id or agent_run_id or None)
        *messages, dumped = dump_messages([*history[kept:], stamped], self.values)
        path, step_id = self._turn.path, self._caller.step_id
        follows = given > 0 or not self._given  # If it had no history, a resume can have one.
        self._caller.emit(Replied(step_id, path, self._count, agent_run_id, kept, messages, dumped, measure, follows))
        self._count += 1
        if not self._is_the_steps_own:  # A step's own agent can only call a tool or end, and both of those commit.
            await self._caller.run.wait_for_commit()

    def _is_given(self, message: ModelMessage, agent_run_id: str) -> bool:
        """Whether a message is of the agent's first history. It can have gained a system prompt since."""
        return message.run_id != agent_run_id and not self._given.keys().isdisjoint(map(id, message.parts))

    def reject(self) -> None:
        """Journal that the last reply was rejected."""
        if self._turn:
            self._caller.emit(ReplyRejected(self._caller.step_id, self._turn.path))

    def node_of(self, call: ToolCallPart) -> Node:
        """Return a tool call's node.

        A call that no reply of this run made, as from a history, belongs to what is around the agent.
        """
        return Node(self.identify(call).path)

    def identify(self, call: ToolCallPart) -> _Call:
        """Return what the journal knows a call of this turn by. It is worked out once, since that takes digests."""
        if id(call) not in self._calls:
            node = (self._turn or self._outer).child_named("tool", call.tool_call_id, call.tool_name, call.args)
            self._calls[id(call)] = _Call(call, node.path, tool_key(call.tool_name, call.args_as_dict()))
        return self._calls[id(call)]


def _is_same(now: ModelMessage, then: ModelMessage) -> bool:
    return type(now) is type(then) and now.parts == then.parts and now.run_id == then.run_id


class ToolJournal:
    """Journals an agent's tool calls, and answers those that finished in an earlier run."""

    def __init__(self, caller: Caller, turns: Turns) -> None:
        self.replay = caller.run.replay
        self._caller, self._turns = caller, turns

    def is_finished(self, call: ToolCallPart) -> bool:
        """Whether the call returned or failed in an earlier run."""
        earlier = self.replay.tools.get(self._turns.node_of(call).id)
        return earlier is not None and earlier.status in ("returned", "failed")

    def answer_of(self, call: ToolCallPart) -> Any:
        """Return a finished call's stored result, or raise its stored failure."""
        earlier = self.replay.tools[self._turns.node_of(call).id]
        if earlier.status == "failed":
            raise ToolFailed(earlier.answer)
        return load_result(earlier.answer, self._turns.classes)

    def asked_about(self, call: ToolCallPart) -> list[ApprovalChanged]:
        """List what earlier runs asked a person about an unfinished call, and this run has yet to come to."""
        if not self.replay.approvals or self.is_finished(call):
            return []
        _, path, key = self._turns.identify(call)
        return self.replay.approvals.of_call(path, key)

    def twin_of(self, call: ToolCallPart, node: Node) -> list[Any]:
        """Return a list with the result of an equal call in a turn that was taken back, or an empty one."""
        twin = self.replay.take_twin(self._turns.identify(call).digest, node.path)
        return [load_result(twin.answer, self._turns.classes)] if twin else []

    def node_of(self, call: ToolCallPart) -> Node:
        return self._turns.node_of(call)

    async def begin(self, call: ToolCallPart) -> None:
        """Journal that the call begins, and wait until that is in the store."""
        (await self._caller.intend(lambda: self._report(call, "began"), lambda _: self.retryable(call))).begin()

    def returned(self, call: ToolCallPart, result: Any) -> None:
        """Journal the call's result."""
        self._report(call, "returned", dump_result(result, self._turns.values))

    def failed(self, call: ToolCallPart, text: str, bars: list[str]) -> None:
        """Journal the call's failure, with the keys of any calls that it bars."""
        self._report(call, "failed", text, bars)

    def barred(self, call: ToolCallPart, bars: list[str]) -> None:
        """Journal the bars of a call that an earlier run left cut off."""
        self._report(call, "began", bars=bars)

    def retryable(self, call: ToolCallPart) -> None:
        """Journal that the call ended in a way that lets it start again."""
        self._report(call, "retryable")

    def _report(
        self,
        call: ToolCallPart,
        status: Literal["began", "returned", "failed", "retryable"],
        answer: Any = None,
        bars: list[str] | None = None,
    ) -> None:
        _, path, digest = self._turns.identify(call)
        self._caller.emit(ToolChanged(self._caller.step_id, path, status, digest, answer, bars or []))
