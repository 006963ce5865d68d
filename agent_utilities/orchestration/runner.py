"""Runs the agent or the function behind an assignment, as a caller in the run."""

import asyncio
import itertools
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic_ai import DeferredToolRequests, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.messages import ModelMessage

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import call
from agent_utilities.context import Caller, Enclosing, Run
from agent_utilities.graph.definition import SYNTHESIZER
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment, Start
from agent_utilities.models.copies import CopyAbandoned, copy_of, is_data
from agent_utilities.models.events import InputCut, TextWithdrawn
from agent_utilities.models.nodes import Node, path_of
from agent_utilities.orchestration.briefing import Briefed, Briefing, Crowded
from agent_utilities.orchestration.labels import GraphLabels, StepAsked, what_is_asked
from agent_utilities.orchestration.outputs import OutputCheck, agent_for, output_type_for, writes_the_answer
from agent_utilities.orchestration.request import RunRequest
from agent_utilities.store.codec.classes import restored
from agent_utilities.store.codec.identity import content_of
from agent_utilities.writes import declared
from agent_utilities.writes.identity import step_key
from agent_utilities.writes.tries import Outgoing, Try

_MOST_BYTES_COPIED_ON_THE_LOOP = 60_000


class Runner:
    """Runs the steps and the roles of one run of a graph, each as a caller of its own."""

    def __init__(self, run: Run, node: Node | None, parent: Caller | None, request: RunRequest) -> None:
        self.direct_messages: list[ModelMessage] | None = None
        """The new messages of a bare agent, once it has finished."""
        self._run, self._node, self._parent = run, node, parent
        self._query, self._is_direct = request.prompt, request.is_direct
        self._enclosing = parent.enclosing if parent else Enclosing()
        id = (node.id or run.root_id) if node else run.id
        self._graph = GraphLabels(id, request.prompt, run.deps, self._enclosing.step)
        self._starts, self._loop = itertools.count(), asyncio.get_running_loop()
        self._copying, self._briefing = asyncio.Lock(), Briefing(request.prompt, node)
        self._work_ids: dict[str, str] = {}
        """The work id of each step's latest start, by step id."""
        self._without_value: dict[int, tuple[object, str]] = {}
        """The items that cannot be digested, each with a token that only it has. It is held, since ids are reused."""

    def wait_for_readers(self) -> Awaitable[None]:
        return self._run.wait_for_readers("step", self._parent)

    def open_ledger(self, assignment: Assignment, node: Node | None) -> Ledger:
        above = assignment.item.ledger if assignment.item else self._run.ledger
        ledger = above.child(assignment.budget, assignment.id)
        self.follow(ledger, node)
        return ledger

    def follow(self, ledger: Ledger, node: Node | None) -> None:
        if node and self._run.tallies:
            self._run.tallies.follow(node.id, ledger)

    def give_up(self, id: str, earlier_node: str | None = None) -> None:
        run = self._run
        progress = run.replay.graphs.get(self._node.id) if self._node else None
        if work := self._work_ids.get(id) or earlier_node or (progress and progress.nodes.get(id)):
            run.writes.give_up(work, id, run.emit)

    def digest_of(self, item: object) -> str:
        if content := content_of(item, self._run.deps):
            return content
        return self._without_value.setdefault(id(item), (item, uuid.uuid4().hex))[1]

    async def run(self, assignment: Assignment, start: Start) -> Any:
        run = self._run
        while shown := run.shown_replies.get(assignment.id):  # It is being done over.
            run.emit(TextWithdrawn(assignment.id, shown.pop()))
        work = self._try_at(assignment, start.node)
        caller = Caller(run, assignment.id, start.ledger, start.node, self._enclosing.with_try(work))
        with caller, run.in_step(assignment.id):
            if work.kind != "agent":  # An agent waits for the commit before each of its calls.
                await caller.before_acting()
            run.writes.begin(caller)
            code = self._run_agent if work.kind == "agent" else self._call_function
            if work.effect == "write":
                return await run.writes.run(caller, self._as_one_write(assignment, caller, code))
            return await run.writes.run(caller, code(assignment, caller))

    def _try_at(self, assignment: Assignment, node: Node | None) -> Try:
        """Describe this start to the write log."""
        graph, step = self._graph, assignment.step
        if assignment.id == SYNTHESIZER and not step:  # Each draft is the last one done over.
            id = f"{graph.id}/{SYNTHESIZER}"
        else:
            id = node.id if node else f"{graph.id}/{next(self._starts)}"
        self._work_ids[assignment.id] = id
        return Try(
            "agent" if assignment.asks_a_model else "function",
            id,
            step.specialist if step else assignment.id,
            f"The step {assignment.id!r}",
            assignment.id,
            self._run.emit,
            step=graph.outer,
            path=path_of(node),
            parent=graph.id,
            plan=assignment.state.plan if step else None,
            asked=StepAsked(graph, assignment),
            effect=assignment.specialist.effect if assignment.specialist else None,
            task=asyncio.current_task(self._loop),
        )

    async def _as_one_write(self, assignment: Assignment, caller: Caller, code: Callable[..., Awaitable[Any]]) -> Any:
        work, task, step, item = caller.tries[-1], assignment.context.task, assignment.step, assignment.item
        key = step_key(work.name, what_is_asked(task, step, assignment.item_key))
        more = {"args": step.args} if step and step.args else {}
        more |= {"item": assignment.context.item} if item else {}
        details = {"task": task, **more} if more else task
        outgoing = Outgoing(work.kind, key, work.summary, details, lambda kept: restored(kept, assignment.worker))
        return await declared.make(self._run.writes, caller, outgoing, work, partial(code, assignment, caller))

    async def _call_function(self, assignment: Assignment, caller: Caller) -> Any:
        function: Any = assignment.worker
        context = assignment.context
        for id, result in context.inputs.items():
            context.inputs[id] = await self._copied(result, caller.ledger)
        if context.output is not None:
            context.output = await self._copied(context.output, caller.ledger)
        if is_data(context.item):
            context.item = await self._copied(context.item, caller.ledger)
        if (step := assignment.step) and (specialist := assignment.specialist):
            args = specialist.arguments.validated(step.args)
            result = await (
                function(context, **args) if specialist.is_async else call(partial(function, **args), context)
            )
        else:
            result = await call(function, context)
        if isinstance(result, DeferredToolRequests):
            raise UserError(
                "It returned DeferredToolRequests, whose calls have no results yet. Take that out of its agent's "
                "output types, and they are put to a person."
            )
        if assignment.problem_in and (problem := assignment.problem_in(result)):
            raise ValueError(problem)
        return result

    async def _copied(self, value: Any, ledger: Ledger) -> Any:
        """Copy an input. Large ones are copied in a thread, one at a time, so that they cannot hold up the deadline."""
        try:
            return copy_of(value, lambda size: size > _MOST_BYTES_COPIED_ON_THE_LOOP)
        except CopyAbandoned:
            async with self._copying:
                return await call(copy_of, value, lambda _: ledger.is_closed)

    async def _run_agent(self, assignment: Assignment, caller: Caller) -> Any:
        agent, reserved = await agent_for(assignment), 0
        if self._is_direct:
            return await self._ask(
                agent, assignment, caller, Briefed(None, Payloads(self._run.guards.max_payload_bytes), [])
            )
        while True:
            try:
                return await self._ask(
                    agent, assignment, caller, await self._briefing.brief(agent, assignment, caller, reserved)
                )
            except Crowded as crowded:
                reserved = crowded.tokens

    async def _ask(
        self, agent: AbstractAgent[Any, Any], assignment: Assignment, caller: Caller, briefed: Briefed
    ) -> Any:
        caller.brief, caller.payloads = briefed.brief, briefed.payloads
        caller.writes_the_answer = bool(self._run.text) and await writes_the_answer(agent, assignment)
        history, capabilities = assignment.context.message_history, briefed.capabilities
        if assignment.problem_in:
            capabilities.append(OutputCheck(assignment.problem_in))
        if history:  # With a history, pydantic-ai takes the system prompt from it, and it may be another agent's.
            capabilities.append(ReinjectSystemPrompt(replace_existing=not self._is_direct))
        is_sent = True
        try:
            result = await agent.run(
                briefed.brief.content if briefed.brief else self._query,
                deps=assignment.context.deps,
                message_history=history or None,
                instructions=assignment.instructions,
                output_type=await output_type_for(agent, assignment, briefed.payloads),
                capabilities=capabilities,
                infer_name=False,
            )
        except Crowded:
            is_sent = False
            raise
        finally:
            for name, total, unread in briefed.payloads.unread() if is_sent else ():
                caller.emit(InputCut(assignment.id, name, total, unread))
        if isinstance(result.output, DeferredToolRequests):
            calls = [*result.output.approvals, *result.output.calls]
            raise UserError(
                f"The tool {calls[0].tool_name!r} deferred its call again after that was settled. Raise "
                "ApprovalRequired only while ctx.tool_call_approved is False."
            )
        if self._is_direct:
            self.direct_messages = result.new_messages()
        return result.output
