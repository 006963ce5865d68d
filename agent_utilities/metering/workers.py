"""Runs the agent or the function behind a job, inside the run's scope."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic_ai import ModelRetry, NativeOutput, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, OutputContext, ReinjectSystemPrompt
from pydantic_ai.messages import ModelMessage, UserContent
from pydantic_ai.models import Model, ModelRequestParameters

from agent_utilities.budget.threads import call
from agent_utilities.budget.tokens import BYTES_PER_TOKEN
from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.graph.copies import copy_of
from agent_utilities.graph.definition import PLANNER, VERIFIER, ModelRole
from agent_utilities.graph.jobs import Job, Start
from agent_utilities.graph.prompts import brief
from agent_utilities.graph.state import Payloads
from agent_utilities.metering.contents import contents_of
from agent_utilities.metering.leaves import has_native_output
from agent_utilities.metering.scope import Run, Scope, current_scope
from agent_utilities.models.events import TextWithdrawn
from agent_utilities.models.plan import Plan
from agent_utilities.models.text import byte_length
from agent_utilities.models.units import Unit


@dataclass
class ScopedWorkers:
    of_run: Run
    unit: Unit | None
    within: tuple[object, ...]
    query: str | list[UserContent]
    is_direct: bool
    """The run is one bare agent or function, not a graph."""
    direct_messages: list[ModelMessage] | None = None
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _steps: dict[str, Action] = field(default_factory=dict)

    def note_replanned(self, step_ids: Collection[str]) -> None:
        for step_id in self._steps.keys() & step_ids:
            self._steps[step_id].is_done_over = True
        if self.of_run.record and self.unit:
            self.of_run.record.recall.do_over(self.unit.id, step_ids)

    async def keep_pace(self) -> None:
        await self.of_run.ledger.keep_pace("step", self.within)

    async def run(self, job: Job, start: Start) -> Any:
        run, ledger, unit, writes = self.of_run, start.ledger, start.unit, self.of_run.session.writes
        while shown := run.replies.get(job.id):  # It is being done over.
            run.emit(TextWithdrawn(job.id, shown.pop()))
        action = self._steps[job.id] = self._action_of(job, unit)
        scope = Scope(run, job.id, ledger, unit, (*self.within, action), asyncio.current_task(self._loop))
        current_scope.set(scope)  # Each job has a task of its own, so this needs no undoing.
        with run.in_step(job.id):
            if run.record and unit:
                run.record.recall.enter(unit)
                await run.record.before_acting(ledger)
            try:
                if job.effect == "write":
                    return await writes.declare(self._caller(scope), action, partial(self._work, job, scope))
                if writes.bars_anything:
                    await writes.check(self._caller(scope), action)
                return await self._work(job, scope)
            except BaseException:
                action.has_failed = True
                raise

    def _caller(self, scope: Scope) -> Caller:
        return replace(scope.caller(), within=self.within)

    def _action_of(self, job: Job, unit: Unit | None) -> Action:
        graph = (self.of_run.root_id, self.unit.id) if self.unit else self.of_run.id  # The former outlasts a resume.
        step = ("step", graph, job.specialist or job.id, job.context.task, list(job.context.inputs.values()))
        return Action(
            f"The step {job.id!r}",
            lambda: [step, unit.id] if unit else [step],
            job.context.task,
            source=job.worker,
            effect=job.effect,
            kind="agent" if isinstance(job.worker, AbstractAgent) else "function",
        )

    async def _work(self, job: Job, scope: Scope) -> Any:
        worker = job.worker.agent if isinstance(job.worker, ModelRole) else job.worker
        if isinstance(worker, AbstractAgent):
            return await self._run_agent(worker, job, scope)
        context = job.context
        if context.inputs or context.output is not None:
            context.inputs = {id: copy_of(result) for id, result in context.inputs.items()}
            context.output = copy_of(context.output)
        result = await call(worker, context)
        if job.fault_in and (fault := job.fault_in(result)):
            raise ValueError(fault)
        return result

    async def _run_agent(self, agent: AbstractAgent[Any, Any], job: Job, scope: Scope) -> Any:
        payloads = scope.payloads = Payloads(self.of_run.guards.max_payload_bytes)
        history = job.context.message_history
        capabilities: list[AbstractCapability[Any]] = [_OutputCheck(job.fault_in)] if job.fault_in else []
        if history:  # With a history, pydantic-ai takes the system prompt from it, and it may be another agent's.
            capabilities.append(ReinjectSystemPrompt(replace_existing=not self.is_direct))
        prompt = self.query if self.is_direct else self._prompt(job, payloads)
        result = await agent.run(
            prompt,
            deps=job.context.deps,
            message_history=history or None,
            instructions=job.instructions,
            output_type=_output_type(agent, job, payloads),
            capabilities=capabilities,
            infer_name=False,
        )
        if self.is_direct:
            self.direct_messages = result.new_messages()
        return result.output

    def _prompt(self, job: Job, payloads: Payloads) -> str | list[UserContent]:
        context, room = job.context, self.of_run.guards.per_request_input_tokens_limit
        if room is not None:
            history = contents_of(context.message_history, ModelRequestParameters()).texts
            room -= sum(map(byte_length, [job.instructions or "", *history])) // BYTES_PER_TOKEN
        text, files = brief(job, payloads, room)
        query = self.query if context.attachments else []  # As it is, so that each file stays by its words.
        return [*query, text, *files] if query or files else text


def output_type_of(agent: AbstractAgent[Any, Any]) -> Any:
    own = getattr(agent.output_type, "outputs", agent.output_type)  # Inside `NativeOutput` and the like.
    return getattr(own, "output", own)


def gives(agent: AbstractAgent[Any, Any], wanted: Any) -> bool:
    return wanted is None or bool(output_type_of(agent) == wanted)


def _output_type(agent: AbstractAgent[Any, Any], job: Job, payloads: Payloads) -> Any:
    """None leaves an agent its own, as one with output validators must have."""
    wanted = job.output_type
    if gives(agent, Plan if job.id == PLANNER and wanted else wanted):
        return None
    # Small models write valid plans far more often under a schema than as a tool call.
    is_plain_role = isinstance(job.worker, ModelRole) and job.id in (PLANNER, VERIFIER) and not payloads.has_cuts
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
