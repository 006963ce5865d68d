"""Runs the agent or the function behind an assignment, as a caller in the run."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_ai import ModelRetry, NativeOutput, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, OutputContext, ReinjectSystemPrompt
from pydantic_ai.messages import CachePoint, ModelMessage
from pydantic_ai.models import Model, ModelRequestParameters

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import call
from agent_utilities.context import Caller, Enclosing, Run
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, VERIFIER, ModelRole, gives
from agent_utilities.graph.prompts import brief
from agent_utilities.graph.sharing import Brief
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment, Start
from agent_utilities.metering.estimate import contents_of
from agent_utilities.metering.underlying import has_native_output
from agent_utilities.models.copies import CopyAbandoned, copy_of
from agent_utilities.models.events import TextWithdrawn
from agent_utilities.models.nodes import Node, path_of
from agent_utilities.models.plan import Plan
from agent_utilities.models.text import BYTES_PER_TOKEN, byte_length, digest
from agent_utilities.orchestration.request import RunRequest
from agent_utilities.store.codec.classes import restored
from agent_utilities.store.codec.identity import traits_of
from agent_utilities.writes import declared
from agent_utilities.writes.identity import step_key
from agent_utilities.writes.tries import Labels, Outgoing, Try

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
        self._copying = asyncio.Lock()
        self._work_ids: dict[str, str] = {}
        """The work id of each step's latest start, by step id."""

    def wait_for_readers(self) -> Awaitable[None]:
        return self._run.wait_for_readers("step", self._parent)

    def open_ledger(self, assignment: Assignment, node: Node | None) -> Ledger:
        ledger = self._run.ledger.child(assignment.budget, assignment.id)
        if node and self._run.tallies:
            self._run.tallies.follow(node.id, ledger)
        return ledger

    def note_replanned(self, step_ids: Collection[str]) -> None:
        run = self._run
        progress = run.replay.graphs.get(self._node.id) if self._node else None
        for step_id in step_ids:
            if id := self._work_ids.get(step_id) or (progress and progress.nodes.get(step_id)):
                run.writes.give_up(id, step_id, run.emit)

    async def run(self, assignment: Assignment, start: Start) -> Any:
        run = self._run
        while shown := run.shown_replies.get(assignment.id):  # It is being done over.
            run.emit(TextWithdrawn(assignment.id, shown.pop()))
        enclosing = self._enclosing.with_try(self._try_at(assignment, start.node))
        caller = Caller(run, assignment.id, start.ledger, start.node, enclosing)
        with caller, run.in_step(assignment.id):
            await caller.before_acting()
            run.writes.begin(caller)
            work = self._as_one_write if assignment.effect == "write" else self._work
            return await run.writes.run(caller, work(assignment, caller))

    def _try_at(self, assignment: Assignment, node: Node | None) -> Try:
        """Describe this start to the write log."""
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
            self._run.emit,
            step=graph.outer,
            path=path_of(node),
            parent=graph.id,
            plan=assignment.plan,
            asked=StepAsked(graph, assignment),
            effect=assignment.effect,
            task=asyncio.current_task(self._loop),
        )

    async def _as_one_write(self, assignment: Assignment, caller: Caller) -> Any:
        work, task = caller.tries[-1], assignment.context.task
        key = step_key(work.name, task)
        outgoing = Outgoing(work.kind, key, work.summary, task, lambda kept: restored(kept, assignment.worker))
        return await declared.make(self._run.writes, caller, outgoing, work, partial(self._work, assignment, caller))

    async def _work(self, assignment: Assignment, caller: Caller) -> Any:
        worker = assignment.worker.agent if isinstance(assignment.worker, ModelRole) else assignment.worker
        if isinstance(worker, AbstractAgent):
            return await self._run_agent(worker, assignment, caller)
        context = assignment.context
        for id, result in context.inputs.items():
            context.inputs[id] = await self._copied(result, caller.ledger)
        if context.output is not None:
            context.output = await self._copied(context.output, caller.ledger)
        result = await call(worker, context)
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

    async def _run_agent(self, agent: AbstractAgent[Any, Any], assignment: Assignment, caller: Caller) -> Any:
        payloads = caller.payloads = Payloads(self._run.guards.max_payload_bytes)
        history = assignment.context.message_history
        capabilities: list[AbstractCapability[Any]] = (
            [_OutputCheck(assignment.problem_in)] if assignment.problem_in else []
        )
        if history:  # With a history, pydantic-ai takes the system prompt from it, and it may be another agent's.
            capabilities.append(ReinjectSystemPrompt(replace_existing=not self._is_direct))
        caller.brief = None if self._is_direct else self._brief(assignment, payloads)
        result = await agent.run(
            caller.brief.content if caller.brief else self._query,
            deps=assignment.context.deps,
            message_history=history or None,
            instructions=assignment.instructions,
            output_type=_output_type(agent, assignment, payloads),
            capabilities=capabilities,
            infer_name=False,
        )
        if self._is_direct:
            self.direct_messages = result.new_messages()
        return result.output

    def _brief(self, assignment: Assignment, payloads: Payloads) -> Brief:
        context, room = assignment.context, self._run.guards.per_request_input_tokens_limit
        if room is not None:
            history = contents_of(context.message_history, ModelRequestParameters()).texts
            room -= sum(map(byte_length, [assignment.instructions or "", *history])) // BYTES_PER_TOKEN
        is_more_than_text = context.attachments or (
            not isinstance(self._query, str) and any(isinstance(it, CachePoint) for it in self._query)
        )
        return brief(assignment, payloads, room, self._query if is_more_than_text else ())


def _output_type(agent: AbstractAgent[Any, Any], assignment: Assignment, payloads: Payloads) -> Any:
    """Return the output type to run the agent with.

    None leaves it its own, which one with output validators must keep.
    """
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

    problem_in: Callable[[Any], str | None]

    async def after_output_process(self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any) -> Any:
        if not ctx.partial_output and (problem := self.problem_in(output)):
            raise ModelRetry(problem)
        return output


@dataclass
class GraphLabels:
    """Makes the labels by which the write log recognises the steps of one run of a graph."""

    id: str
    """The id of the graph's run. With a store, it outlasts a resume."""
    query: object
    run_deps: Any
    outer: Try | None
    """The step that the graph is nested in. Each try at that runs it anew, so it is known by its query and deps."""
    _known: dict[tuple[str, str], Labels] = field(default_factory=dict)

    def of(self, step_id: str, task: str, deps: Any) -> Labels:
        """Return a step's labels, from the most exact to the loosest."""
        if (step_id, task) not in self._known:
            asked = [self.query, traits_of(deps, self.run_deps) or self.id] if self.outer else self.id
            exact = [digest([asked, step_id, task]), digest([asked, task])]
            self._known[step_id, task] = [*exact, digest([self.id, step_id]), self.id, ""]
        return self._known[step_id, task]


@dataclass(slots=True)
class StepAsked:
    """Supplies the labels of one step, and those of its specialist's unfinished steps in the same plan."""

    graph: GraphLabels
    assignment: Assignment

    def labels(self) -> Labels:
        return self.graph.of(self.assignment.id, self.assignment.context.task, self.assignment.context.deps)

    def beside(self) -> list[Labels]:
        assignment = self.assignment
        steps = (
            it for it in assignment.plan if it.specialist == assignment.specialist and it.id not in assignment.finished
        )
        return [self.graph.of(it.id, it.task, assignment.context.deps) for it in steps]
