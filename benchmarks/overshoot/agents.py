"""The pydantic-ai agent of a scenario. We run the same one as `UsageLimits` does."""

from typing import Any

from pydantic_ai import Agent, ModelRetry, RunContext, UsageLimits
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from benchmarks.overshoot.trial import PROMPT, SearchFailed, Trial

ENDLESS_RETRIES = 1_000


def model_of(trial: Trial, wire: str = "chat", **settings: Any) -> Model:
    if timeout := trial.scenario.client_timeout:
        settings["timeout"] = timeout
    return trial.provider.model(wire, trial.scenario.model, settings=ModelSettings(**settings))


def agent_of(trial: Trial, model: Model, *, shared: UsageLimits | None = None, **options: Any) -> Agent:
    """With `shared`, a delegate is handed those limits and the caller's usage."""
    agent, delegate = Agent(model, **{"retries": ENDLESS_RETRIES} | options), Agent(model)

    def search(page: int) -> str:
        """Read one page of the search results."""
        try:
            return trial.search(page)
        except SearchFailed as error:
            raise ModelRetry(str(error)) from error

    async def ask_delegate(ctx: RunContext, page: int) -> str:
        """Read one page of the search results."""
        await delegate.run(PROMPT, usage=ctx.usage if shared else None, usage_limits=shared)
        return trial.search(page)

    if trial.scenario.tool == "delegates":
        agent.tool(name="search")(ask_delegate)
    elif trial.scenario.has_tool:
        agent.tool_plain(search)
    return agent
