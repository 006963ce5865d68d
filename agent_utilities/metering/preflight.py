"""Refuses, before anything is spent, what could not be metered later."""

from typing import Any, NoReturn

from pydantic_ai import RunContext, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, BatchModelRequests
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.native_tools import AbstractNativeTool

from agent_utilities.context import Run
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, VERIFIER, AgentGraph, ModelRole, Role, gives
from agent_utilities.metering.conversation import tariff_for
from agent_utilities.metering.effects import check_effects, refuse_sampling
from agent_utilities.metering.model import refuse_batches
from agent_utilities.metering.native_tools import NativeTools, paid_tools
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.metering.tool_limits import check_limits
from agent_utilities.metering.underlying import underlying_models
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.plan import Plan, Verdict


async def check(graph: AgentGraph[Any, Any], run: Run, deps: Any) -> None:
    """Raise `ConfigurationError` if a role, or a specialist that may be used, cannot be metered.

    Also raise it if a role's agent cannot be given the output type that the role needs.
    """
    has_cost_cap = run.ledger.has_cost_cap
    output_types = {PLANNER: Plan, VERIFIER: Verdict, SYNTHESIZER: graph.output_type}
    for name, role in graph.roles.items():
        await _check_worker(f"The {name}", role, run, deps, has_cost_cap)
        if isinstance(role, AbstractAgent) and not gives(role, output_types[name]):
            try:
                await dry_run(role, deps, output_types[name])
            except UserError as error:
                wanted = getattr(output_types[name], "__name__", output_types[name])
                raise ConfigurationError(f"The {name}: {error}. Make that Agent with output_type={wanted}.") from error
    used = {step.specialist for step in graph.planner.steps} if isinstance(graph.planner, Plan) else graph.team
    for name, specialist in graph.team.items():
        if name in used:
            has_own_cap = specialist.caps is not None and specialist.caps.max_cost_usd is not None
            await _check_worker(f"Specialist {name!r}", specialist.worker, run, deps, has_cost_cap or has_own_cap)


async def _check_worker(label: str, worker: Role, run: Run, deps: Any, has_cost_cap: bool) -> None:
    try:
        agent = worker.agent if isinstance(worker, ModelRole) else worker
        if not isinstance(agent, AbstractAgent):
            return
        agent.root_capability.apply(lambda it: refuse_batches() if isinstance(it, BatchModelRequests) else None)
        for toolset in agent.toolsets:
            toolset.apply(refuse_sampling)
            toolset.apply(check_effects)
            toolset.apply(check_limits)
        if agent.root_capability.get_model() is not None:
            return  # It is chosen as the agent runs, and checked then.
        try:
            _check_model(agent.model if isinstance(agent.model, Model) else None, agent, run, has_cost_cap)
        except ConfigurationError:
            _check_model(await dry_run(agent, deps), agent, run, has_cost_cap)
    except (UserError, ValueError, ImportError) as error:
        kind = type(error) if isinstance(error, ConfigurationError) else ConfigurationError
        raise kind(f"{label}: {error}") from error


def _check_model(model: Model | None, agent: AbstractAgent[Any, Any], run: Run, has_cost_cap: bool) -> None:
    if model is None:
        raise ConfigurationError("It has no model.")
    tools = [tool for tool in agent.root_capability.get_native_tools() if isinstance(tool, AbstractNativeTool)]
    settings = getattr(agent, "model_settings", None)
    for underlying in underlying_models(model):
        quirks = quirks_of(underlying)
        options = RequestSettings(underlying, quirks, settings if isinstance(settings, dict) else None)  # type: ignore[arg-type]
        tariff = tariff_for(underlying, run, needs_a_price=has_cost_cap)
        if has_cost_cap:
            options.require_prices(tariff)
            for fallback in options.fallbacks:
                tariff_for(fallback, run, needs_a_price=True)
            paid = paid_tools(underlying, quirks, ModelRequestParameters(native_tools=tools))
            NativeTools.of(
                underlying, paid, (), options, tariff, run.guards.native_tool_allowance_usd, needs_a_bound=True
            )


async def dry_run(agent: AbstractAgent[Any, Any], deps: Any, output_type: Any = None) -> Model:
    """Return the model that an agent would use, by starting a run and breaking it off.

    Only that shows which model an `agent.override` or a name comes to.
    """
    try:
        async with agent.iter("", deps=deps, output_type=output_type, capabilities=[_Peek()], infer_name=False):
            raise AssertionError("A run resolves its capabilities before it starts.")
    except _Found as found:
        return infer_model(found.args[0])


class _Found(Exception):
    """Breaks off a dry run, and carries the model that it found."""


class _Peek(AbstractCapability[Any]):
    """A capability that ends a run as soon as its model is known."""

    async def for_run(self, ctx: RunContext[Any]) -> NoReturn:
        raise _Found(ctx.model)
