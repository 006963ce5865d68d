"""The built-in tool with which a model reads the rest of a text that was cut."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import ToolDefinition, ToolFailed, ToolReturn
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator
from typing_extensions import TypedDict

from agent_utilities.graph.state import PAGING_TOOL, Payloads
from agent_utilities.metering.leaves import leaves


class _Arguments(TypedDict):
    key: str
    offset: int


class Pager:
    """The agent always has the tool, since its tools are settled before a request is cut to fit.
    The model is shown it only once something has been cut.
    """

    def __init__(self, payloads: Payloads) -> None:
        self._payloads = payloads

    def tool(self, toolset: AbstractToolset[Any]) -> ToolsetTool[Any]:
        return ToolsetTool(toolset=toolset, tool_def=_PLACEHOLDER, max_retries=3, args_validator=_VALIDATOR)

    def read(self, key: str, offset: int) -> str:
        page = self._payloads.page(key, offset)
        if page is None:
            raise ToolFailed("There is no such text. Take the key and the offset from a marker.")
        return page

    def cut_extra_content(self, result: Any) -> Any:
        """A `ToolReturn`'s content becomes a user message, which could not be told from the user's own later."""
        if not isinstance(result, ToolReturn) or not result.content:
            return result
        if isinstance(result.content, str):
            return replace(result, content=self._payloads.cut(result.content))
        return replace(result, content=[self._payloads.cut(it) if isinstance(it, str) else it for it in result.content])

    def offer_if_needed(self, parameters: ModelRequestParameters, model: Model) -> ModelRequestParameters:
        others = [tool for tool in parameters.function_tools if tool.name != PAGING_TOOL]
        if self._payloads.has_cuts and (others or all(_takes_tools(leaf, parameters) for leaf in leaves(model))):
            others.append(_DEFINITION)
        return replace(parameters, function_tools=others)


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
