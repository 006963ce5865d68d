"""The built-in tool with which a model reads the rest of a text that was cut."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext, ToolDefinition, ToolFailed, ToolReturn
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator
from typing_extensions import TypedDict

from agent_utilities.graph.state import PAGING_TOOL, Payloads
from agent_utilities.metering.leaves import leaves
from agent_utilities.models.errors import ConfigurationError


class _Arguments(TypedDict):
    key: str
    offset: int


@dataclass
class WithPaging(WrapperToolset[Any]):
    """An agent always has the tool, since its tools are settled before a request is cut to fit.

    The model is shown it only once something has been cut.
    """

    payloads: Payloads

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        if PAGING_TOOL in tools:
            raise ConfigurationError(f"The tool name {PAGING_TOOL!r} is taken by a built-in tool. Rename yours.")
        paging = ToolsetTool(toolset=self, tool_def=_PLACEHOLDER, max_retries=3, args_validator=_VALIDATOR)
        return {**tools, PAGING_TOOL: paging}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if name != PAGING_TOOL:
            return _cut_extra_content(await self.wrapped.call_tool(name, tool_args, ctx, tool), self.payloads)
        page = self.payloads.page(tool_args["key"], tool_args["offset"])
        if page is None:
            raise ToolFailed("There is no such text. Take the key and the offset from a marker.")
        return page


def offer_if_needed(parameters: ModelRequestParameters, model: Model, payloads: Payloads) -> ModelRequestParameters:
    tools = [tool for tool in parameters.function_tools if tool.name != PAGING_TOOL]
    if payloads.has_cuts and (tools or all(_takes_tools(leaf, parameters) for leaf in leaves(model))):
        tools.append(_DEFINITION)
    return replace(parameters, function_tools=tools)


def _cut_extra_content(result: Any, payloads: Payloads) -> Any:
    """A `ToolReturn`'s content becomes a user message, which could not be told from the user's own later."""
    if not isinstance(result, ToolReturn) or not result.content:
        return result
    if isinstance(result.content, str):
        return replace(result, content=payloads.cut(result.content))
    return replace(result, content=[payloads.cut(it) if isinstance(it, str) else it for it in result.content])


def _takes_tools(model: Model, parameters: ModelRequestParameters) -> bool:
    if model.profile.get("google_supports_tool_combination") is False and (
        parameters.output_mode == "native" or parameters.native_tools
    ):
        return False
    return model.profile.get("supports_tools", True)


_VALIDATOR = SchemaValidator(TypeAdapter(_Arguments).core_schema)
_PLACEHOLDER = ToolDefinition(name=PAGING_TOOL, parameters_json_schema={})  # pydantic-ai copies schemas on every turn.
_DEFINITION = ToolDefinition(
    name=PAGING_TOOL,
    description="Read on in a text that was truncated. Its marker gives the key and the offset.",
    parameters_json_schema={
        "type": "object",
        "properties": {"key": {"type": "string"}, "offset": {"type": "integer"}},
        "required": ["key", "offset"],
        "additionalProperties": False,
    },
)
