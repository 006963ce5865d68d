"""A tool's own limit and price: `max_calls` and `cost_usd` in its metadata."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from agent_utilities.context import Caller, Enclosing
from agent_utilities.metering.spend import Spend
from agent_utilities.metering.tool_attempts import ToolAttempt
from agent_utilities.models.errors import ConfigurationError, GatewayError
from agent_utilities.models.settings import Count, Settings
from agent_utilities.models.usage import Usd

_lock = threading.Lock()


class ToolLimits(Settings):
    """The most calls of a tool in one run, and its price for each."""

    max_calls: Count | None = None
    cost_usd: Usd | None = None

    def require_a_call_left(self, name: str, caller: Caller) -> None:
        """Raise, in words for the model, if the tool is used up."""
        if self.max_calls is not None and caller.run.tool_uses[name] >= self.max_calls:
            raise GatewayError(
                f"The tool {name!r} is used up: its limit is {self.max_calls:,} call(s) in this run. "
                "Do not call it again. Go on with what you have."
            )

    @asynccontextmanager
    async def using(self, attempt: ToolAttempt, caller: Caller) -> AsyncIterator[Caller]:
        """Take one of the tool's calls and hold its price, and yield the caller to make it as.

        Both are given back if the tool does not run, or only asks to be run later.
        """
        name, uses, has_run = attempt.call.tool_name, caller.run.tool_uses, False
        with _lock:
            self.require_a_call_left(name, caller)
            uses[name] += 1
        try:
            async with Spend(caller, name, self.cost_usd) if self.cost_usd else nullcontext() as block:
                try:
                    yield caller.within(Enclosing(blocks=(block,))) if block else caller
                except BaseException as error:
                    has_run = attempt.started_at is not None and not isinstance(error, ApprovalRequired | CallDeferred)
                    if block and not has_run:  # Otherwise it is charged as estimated.
                        block.settle(0)
                    raise
                has_run = attempt.started_at is not None
                if block:
                    block.settle((has_run and self.cost_usd) or 0)
        finally:
            with _lock:
                uses[name] -= not has_run


def limits_of(tool: ToolDefinition | Tool[Any]) -> ToolLimits | None:
    """Return the limits that a tool declares, if any. Raise `ConfigurationError` for a bad one."""
    if not tool.metadata or not (
        given := {it: tool.metadata[it] for it in ToolLimits.model_fields if it in tool.metadata}
    ):
        return None
    try:
        return ToolLimits(**given)
    except ConfigurationError as error:
        raise ConfigurationError(f"Tool {tool.name!r}: in its metadata, {str(error).partition(': ')[2]}") from None


def check_limits(toolset: AbstractToolset[Any]) -> None:
    """Raise `ConfigurationError` if a function tool in `toolset` declares a bad limit."""
    if isinstance(toolset, FunctionToolset):
        for tool in toolset.tools.values():
            limits_of(tool)
