"""Reads whether a tool declares a read or a write, and what its failure says of what it did."""

import asyncio
import sys
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, Tool, ToolDefinition, ToolFailed
from pydantic_ai.exceptions import ToolFailedError, ToolRetriesExceeded, ToolRetryError
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from agent_utilities.models.errors import ConfigurationError, causes
from agent_utilities.models.external import Effect
from agent_utilities.writes import outcomes


def effect_of(tool: ToolDefinition | Tool[Any]) -> Effect | None:
    """Return whether a tool reads or writes, by its metadata or annotations. None for a tool that does not say."""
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
    # MCP's defaults have a tool write. pydantic-ai's own hints say nothing unless they are set.
    return "write" if _is_from_mcp(tool) or hints.read_only is False or hints.destructive else None


def check_effects(toolset: AbstractToolset[Any]) -> None:
    """Raise `ConfigurationError` if a function tool in `toolset` declares an invalid effect."""
    if isinstance(toolset, FunctionToolset):
        for tool in toolset.tools.values():
            effect_of(tool)


def as_raised(error: BaseException) -> BaseException:
    """Return a tool's own `ModelRetry` or `ToolFailed` in place of what pydantic-ai raises from it."""
    is_a_report = isinstance(error, ToolRetryError | ToolFailedError | ToolRetriesExceeded)
    return (is_a_report and error.__cause__) or error


def says_not_written(tool: ToolDefinition, error: BaseException, handled_outside: BaseException | None) -> bool:
    """Whether a declared tool's failure says that nothing took effect, as an MCP server's own tool error does."""
    raised = as_raised(error)
    if isinstance(raised, ApprovalRequired | CallDeferred):
        return True
    if _is_from_mcp(tool) and "fastmcp" in sys.modules:
        from fastmcp.exceptions import ToolError

        if isinstance(raised.__cause__ or raised, ToolError | ToolFailed):
            return True
    return outcomes.says_not_written(raised, handled_outside)


def timed_out(error: BaseException) -> bool:
    """Whether a tool timed out: by its own `timeout=`, which pydantic-ai reports as a retry, or an MCP client's."""
    if isinstance(error, ModelRetry) and isinstance(error.__context__, TimeoutError):
        return True
    return is_mcp_error(error, "RequestTimeoutError")


def was_cut_off(error: BaseException) -> bool:
    """Whether a tool was cancelled, timed out or lost its MCP connection, so that what it did is unknown."""
    return isinstance(error, asyncio.CancelledError) or timed_out(error) or is_mcp_error(error, "ConnectionClosedError")


def _is_from_mcp(tool: ToolDefinition | Tool[Any]) -> bool:
    """Whether an MCP server provides the tool. `MCPToolset` keeps the server's annotations in the metadata."""
    return bool(tool.metadata and "annotations" in tool.metadata)


def is_mcp_error(error: BaseException, name: str) -> bool:
    """Whether the MCP SDK's exception of that name is behind `error`."""
    # mcp is slow to import, and has raised nothing if nobody has imported it.
    kind = getattr(sys.modules.get("mcp.shared.exceptions"), name, ())
    return any(isinstance(it, kind) for it in causes(error))


def refuse_sampling(toolset: AbstractToolset[Any]) -> None:
    """Raise `ConfigurationError` if an MCP toolset has a sampling model, which its server could call unmetered."""
    if getattr(toolset, "sampling_model", None) is not None:
        raise ConfigurationError(
            f"{toolset.label} has a sampling_model, which its server can call outside any budget. Remove it."
        )
