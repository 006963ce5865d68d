"""What a tool says of its effect, and what its failure says of what it did."""

import asyncio
from typing import Any

from pydantic_ai import ModelRetry, Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from agent_utilities.gateway.doubts import causes
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.external import Effect


def effect_of(tool: ToolDefinition | Tool[Any]) -> Effect | None:
    """None for a tool that does not say."""
    if tool.metadata and "effect" in tool.metadata:
        effect = tool.metadata["effect"]
        if effect not in ("read", "write"):
            raise ConfigurationError(
                f'Tool {tool.name!r}: metadata["effect"] must be "read" or "write", not {effect!r}.'
            )
        return "read" if effect == "read" else "write"
    if (hints := tool.annotations) is None:
        return None
    if hints.read_only:
        return "read"
    return "write" if hints.read_only is False or hints.destructive else None


def check_effects(toolset: AbstractToolset[Any]) -> None:
    if isinstance(toolset, FunctionToolset):
        for tool in toolset.tools.values():
            effect_of(tool)


def timed_out(error: BaseException) -> bool:
    """By the tool's own `timeout=`, which pydantic-ai reports as a retry, or by an MCP client's."""
    if isinstance(error, ModelRetry) and isinstance(error.__context__, TimeoutError):
        return True
    return _from_mcp(error, "RequestTimeoutError")


def was_cut_off(error: BaseException) -> bool:
    return isinstance(error, asyncio.CancelledError) or timed_out(error) or _from_mcp(error, "ConnectionClosedError")


def _from_mcp(error: BaseException, name: str) -> bool:
    # By name, since mcp is slow to import.
    return any(type(it).__name__ == name and type(it).__module__.startswith("mcp.") for it in causes(error))
