"""Runs the agent or the function behind a job, inside the run's scope."""

import asyncio
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_ai import ModelRetry, NativeOutput, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, OutputContext, ReinjectSystemPrompt
from pydantic_ai.messages import ModelMessage, UserContent
from pydantic_ai.models import Model, ModelRequestParameters

from agent_utilities.budget.threads import call
from agent_utilities.gateway.caller import Caller, innermost_step
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, VERIFIER, ModelRole
from agent_utilities.graph.prompts import brief
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment, Start
from agent_utilities.metering.estimate import contents_of
from agent_utilities.metering.labels import GraphLabels, StepAsked
from agent_utilities.metering.scope import Run, Scope, current_scope
from agent_utilities.metering.underlying import has_native_output
from agent_utilities.models.copies import copy_of
from agent_utilities.models.events import TextWithdrawn
from agent_utilities.models.nodes import Node
from agent_utilities.models.plan import Plan
from agent_utilities.models.text import BYTES_PER_TOKEN, byte_length
from agent_utilities.store.codec.classes import restored
from agent_utilities.writes import declared
from agent_utilities.writes.identity import step_key
from agent_utilities.writes.outgoing import Outgoing
from agent_utilities.writes.tries import Try


@dataclass
class Runner:
    of_run: Run
    node: Node | None
    within: tuple[object, ...]
    query: str | list[UserContent]
    is_direct: bool
    """The run is one bare agent or function, not a graph."""
    direct_messages: list[ModelMessage] | None = None
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _work_ids: dict[str, str] = field(default_factory=dict)
    """By step, that of its latest start."""
    _starts: "itertools.count[int]" = field(default_factory=itertools.count)
    _graph: GraphLabels = field(init=False)

    def __post_init__(self) -> None:
        run = self.of_run
        id = (self.node.id or run.root_id) if self.node else run.id
        self._graph = GraphLabels(id, self.query, run.deps, innermost_step(self.within))

    def note_replanned(self, step_ids: Collection[str]) -> None:
        run = self.of_run
        progress = run.record.replay.graphs.get(self.node.id) if run.record and self.node else None
        for step_id in step_ids:
            if id := self._work_ids.get(step_id) or (progress and progress.nodes.get(step_id)):
                run.session.writes.give_up(id, step_id, run.emit)

    async def keep_pace(self) -> None:
        await self.of_run.ledger.keep_pace("step", self.within)

    async def run(self, assignment: Assignment, start: Start) -> Any:
        run, ledger, node, writes = self.of_run, start.ledger, start.node, self.of_run.session.writes
        while shown := run.replies.get(assignment.id):  # It is being done over.
            run.emit(TextWithdrawn(assignment.id, shown.pop()))
        task = asyncio.current_task(self._loop)
        work = self._try_at(assignment, node, task)
        scope = Scope(run, assignment.id, ledger, node, (*self.within, work), task)
        caller = Caller(run.session, assignment.id, ledger, scope.within, node, task)
        current_scope.set(scope)  # Each job has a task of its own, so this needs no undoing.
        with run.in_step(assignment.id):
            await caller.before_acting()
            writes.begin(caller)
            code = (
                self._as_one_write(assignment, scope, caller)
                if assignment.effect == "write"
                else self._work(assignment, scope)
            )
            return await writes.run(caller, code)

    def _try_at(self, assignment: Assignment, node: Node | None, task: object) -> Try:
        graph = self._graph
        if assignment.id == SYNTHESIZER and not assignment.specialist:  # Each draft is the last one done over.
            id = f"{graph.id}/{SYNTHESIZER}"
        else:
            id = node.id if node else f"{graph.id}/{next(self._starts)}"
        self._work_ids[assignment.id] = id
        return Try(
            "agent" if isinstance(assignment.worker, (AbstractAgent, ModelRole)) else "function",
            id,
            assignment.specialist or assignment.id,
            f"The step {assignment.id!r}",
            assignment.id,
            self.of_run.emit,
            step=graph.outer,
            path=node.path if node else (),
            parent=graph.id,
            plan=assignment.plan,
            asked=StepAsked(graph, assignment),
            effect=assignment.effect,
            task=task,
        )

    async def _as_one_write(self, assignment: Assignment, scope: Scope, caller: Caller) -> Any:
        work, task = caller.tries[-1], assignment.context.task
        outgoing = Outgoing(
            work.kind, step_key(work.name, task), work.summary, task, lambda kept: restored(kept, assignment.worker)
        )
        return await declared.make(
            caller.session.writes, caller, outgoing, work, partial(self._work, assignment, scope)
        )

    async def _work(self, assignment: Assignment, scope: Scope) -> Any:
        worker = assignment.worker.agent if isinstance(assignment.worker, ModelRole) else assignment.worker
        if isinstance(worker, AbstractAgent):
            return await self._run_agent(worker, assignment, scope)
        context = assignment.context
        if context.inputs or context.output is not None:
            context.inputs = {id: copy_of(result) for id, result in context.inputs.items()}
            context.output = copy_of(context.output)
        result = await call(worker, context)
        if assignment.fault_in and (fault := assignment.fault_in(result)):
            raise ValueError(fault)
        return result

    async def _run_agent(self, agent: AbstractAgent[Any, Any], assignment: Assignment, scope: Scope) -> Any:
        payloads = scope.payloads = Payloads(self.of_run.guards.max_payload_bytes)
        history = assignment.context.message_history
        capabilities: list[AbstractCapability[Any]] = [_OutputCheck(assignment.fault_in)] if assignment.fault_in else []
        if history:  # With a history, pydantic-ai takes the system prompt from it, and it may be another agent's.
            capabilities.append(ReinjectSystemPrompt(replace_existing=not self.is_direct))
        prompt = self.query if self.is_direct else self._prompt(assignment, payloads)
        result = await agent.run(
            prompt,
            deps=assignment.context.deps,
            message_history=history or None,
            instructions=assignment.instructions,
            output_type=_output_type(agent, assignment, payloads),
            capabilities=capabilities,
            infer_name=False,
        )
        if self.is_direct:
            self.direct_messages = result.new_messages()
        return result.output

    def _prompt(self, assignment: Assignment, payloads: Payloads) -> str | list[UserContent]:
        context, room = assignment.context, self.of_run.guards.per_request_input_tokens_limit
        if room is not None:
            history = contents_of(context.message_history, ModelRequestParameters()).texts
            room -= sum(map(byte_length, [assignment.instructions or "", *history])) // BYTES_PER_TOKEN
        text, files = brief(assignment, payloads, room)
        query = self.query if context.attachments else []  # As it is, so that each file stays by its words.
        return [*query, text, *files] if query or files else text


def output_type_of(agent: AbstractAgent[Any, Any]) -> Any:
    own = getattr(agent.output_type, "outputs", agent.output_type)  # Inside `NativeOutput` and the like.
    return getattr(own, "output", own)


def gives(agent: AbstractAgent[Any, Any], wanted: Any) -> bool:
    return wanted is None or bool(output_type_of(agent) == wanted)


def _output_type(agent: AbstractAgent[Any, Any], assignment: Assignment, payloads: Payloads) -> Any:
    """None leaves an agent its own, as one with output validators must have."""
    wanted = assignment.output_type
    if gives(agent, Plan if assignment.id == PLANNER and wanted else wanted):
        return None
    # Small models write valid plans far more often under a schema than as a tool call.
    is_plain_role = (
        isinstance(assignment.worker, ModelRole) and assignment.id in (PLANNER, VERIFIER) and not payloads.has_cuts
    )
    if is_plain_role and isinstance(agent.model, Model) and has_native_output(agent.model):
        return NativeOutput(wanted)
    return wanted


@dataclass
class _OutputCheck(AbstractCapability[Any]):
    """Sends an output that will not do back to the model, with the reason."""

    fault_in: Callable[[Any], str | None]

    async def after_output_process(self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any) -> Any:
        if not ctx.partial_output and (fault := self.fault_in(output)):
            raise ModelRetry(fault)
        return output
