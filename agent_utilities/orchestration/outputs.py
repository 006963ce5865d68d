"""Has an agent give the output that its role needs: the type to ask it for, and the check of what it writes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, NativeOutput, RunContext, ToolOutput, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, OutputContext
from pydantic_ai.models import Model

from agent_utilities.context import detached
from agent_utilities.graph.definition import PLANNER, VERIFIER, ModelRole, gives
from agent_utilities.graph.state import Payloads
from agent_utilities.graph.steps import Assignment
from agent_utilities.graph.synthesis import is_the_last_word
from agent_utilities.metering.preflight import dry_run
from agent_utilities.metering.underlying import has_native_output
from agent_utilities.models.plan import Plan

# The hooks in which a capability can turn a reply down or rewrite it, as a guardrail does.
_CHECKS = (
    "after_model_request",
    "before_output_validate",
    "after_output_validate",
    "before_output_process",
    "after_output_process",
    "after_run",
)


async def _can_give(agent: AbstractAgent[Any, Any], output_type: Any, assignment: Assignment) -> bool:
    """Whether an agent can be run with another output type. One with output validators cannot."""
    try:
        with detached():
            await dry_run(agent, assignment.context.deps, output_type)
    except UserError:
        return False
    return True


async def agent_for(assignment: Assignment) -> AbstractAgent[Any, Any]:
    """Return the agent to run. A planner that is to write the answer, and can write only plans, lends its model."""
    agent: Any = assignment.worker.agent if isinstance(assignment.worker, ModelRole) else assignment.worker
    stands_in = not assignment.step and assignment.id not in assignment.state.graph.roles
    if stands_in and not await _can_give(agent, assignment.output_type, assignment):
        with detached():
            return Agent(await dry_run(agent, assignment.context.deps), name=assignment.id)
    return cast(AbstractAgent[Any, Any], agent)


async def output_type_for(agent: AbstractAgent[Any, Any], assignment: Assignment, payloads: Payloads) -> Any:
    """Return the output type to run the agent with. None leaves it its own."""
    wanted, is_the_planner = assignment.output_type, assignment.id == PLANNER
    if wanted is None or gives(agent, wanted):
        return None
    if is_the_planner and gives(agent, Plan):
        # A strict schema of any `Plan` has no room for arguments, so the marker is put on the graph's own.
        if not isinstance(agent.output_type, NativeOutput | ToolOutput):
            return None
        marked = copy.copy(agent.output_type)
        setattr(marked, "outputs" if isinstance(marked, NativeOutput) else "output", wanted)
        return marked if await _can_give(agent, marked, assignment) else None
    # Small models write valid plans far more often under a schema than as a tool call.
    team = assignment.state.graph.team.values()
    fits_a_schema = all(it.arguments.has_a_fixed_shape for it in team) if is_the_planner else assignment.id == VERIFIER
    is_plain_role = isinstance(assignment.worker, ModelRole) and fits_a_schema and not payloads.has_cuts
    if is_plain_role and isinstance(agent.model, Model) and has_native_output(agent.model):
        return NativeOutput(wanted)
    return wanted


async def writes_the_answer(agent: AbstractAgent[Any, Any], assignment: Assignment) -> bool:
    """Whether the text of an agent's last reply will be the run's answer, with nothing to check or change it first."""
    if not is_the_last_word(assignment):
        return False
    own = agent.output_type if isinstance(agent.output_type, Sequence) else get_args(agent.output_type)
    outputs = [it for it in own or [agent.output_type] if it is not DeferredToolRequests]
    if assignment.output_type is not str and (assignment.output_type is not None or outputs != [str]):
        return False
    capabilities: list[AbstractCapability[Any]] = []
    agent.root_capability.apply(capabilities.append)
    if any(getattr(type(it), hook) is not getattr(AbstractCapability, hook) for it in capabilities for hook in _CHECKS):
        return False
    return await _can_give(agent, str, assignment)


@dataclass
class OutputCheck(AbstractCapability[Any]):
    """Sends an output that will not do back to the model, with the reason."""

    problem_in: Callable[[Any], str | None]

    async def after_output_process(self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any) -> Any:
        if not ctx.partial_output and (problem := self.problem_in(output)):
            raise ModelRetry(problem)
        return output
