"""The tool with which a model reads on in a text that was cut."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import RunContext, ToolDefinition, ToolFailed, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, UserPromptPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator
from typing_extensions import TypedDict

from agent_utilities.graph.state import PAGING_TOOL, Payloads
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.underlying import is_test_model, underlying_models
from agent_utilities.models.errors import ConfigurationError


class _Arguments(TypedDict):
    """The arguments of the paging tool."""

    key: str
    offset: int


class Paging(AbstractCapability[Any]):
    """Gives an agent the paging tool, outside all its own capabilities, so that none renames, wraps or sees it."""

    def __init__(self, payloads: Payloads) -> None:
        self._payloads = payloads

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _WithPaging(toolset, self._payloads)


@dataclass
class _WithPaging(WrapperToolset[Any]):
    """Adds to a toolset the paging tool, with which a model reads on in a text that was cut.

    An agent always has the tool, since its tools are settled before a request is cut to fit. Whether the model is shown
    it is for `PagingOffer` to say.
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


class PagingOffer:
    """Decides whether one agent run's model is shown the paging tool. Once shown, it stays.

    A tool that came midway would void the provider's cache, so an agent whose tools' results may be cut has it from the
    start. A test model has no cache, and calls whatever it is shown, so it waits for the first cut.
    """

    def __init__(self, payloads: Payloads) -> None:
        self.came_midway = False
        self._payloads, self._is_shown, self._is_first = payloads, False, True

    def apply(self, parameters: ModelRequestParameters, model: Model) -> ModelRequestParameters:
        """Return `parameters` with the paging tool, or without it."""
        tools = [tool for tool in parameters.function_tools if tool.name != PAGING_TOOL]
        if not self._is_shown and self._is_needed(parameters, model, has_tools=bool(tools)):
            self._is_shown, self.came_midway = True, not self._is_first
        self._is_first = False
        return replace(parameters, function_tools=[*tools, _DEFINITION] if self._is_shown else tools)

    def note_pages_in(self, messages: Sequence[ModelMessage]) -> None:
        """Note the pages that a resumed agent had asked for."""
        calls = (call for it in messages if isinstance(it, ModelResponse) for call in it.tool_calls)
        for call in calls if self._payloads.has_cuts else ():
            if call.tool_name == PAGING_TOOL:
                with suppress(ValidationError):
                    self._payloads.page(**_VALIDATOR.validate_python(call.args_as_dict()))

    def _is_needed(self, parameters: ModelRequestParameters, model: Model, *, has_tools: bool) -> bool:
        if self._payloads.has_cuts:
            return has_tools or all(_takes_tools(it, parameters) for it in underlying_models(model))
        may_cut = self._is_first and has_tools and self._payloads.max_bytes is not None
        return may_cut and not all(map(is_test_model, underlying_models(model)))


def with_current_prompt(earlier: list[ModelMessage], now: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Return a resumed conversation with today's prompt in place of its own, if a text in that is no longer cut so.

    The model could not page through the old one, and what the result says of its inputs would be untrue.
    """
    at = len(now) - 1
    if at >= len(earlier) or not isinstance(old := earlier[at], ModelRequest):
        return earlier
    before, current = ([it for it in message.parts if isinstance(it, UserPromptPart)] for message in (old, now[at]))
    if not current or _markers_in(before[-1:]) <= _markers_in(current[-1:]):
        return earlier
    parts = [current[-1] if it is before[-1] else it for it in old.parts]
    return [*earlier[:at], replace(old, parts=parts), *earlier[at + 1 :]]


def _markers_in(prompts: list[UserPromptPart]) -> set[str]:
    contents = (
        it for prompt in prompts for it in ([prompt.content] if isinstance(prompt.content, str) else prompt.content)
    )
    return {found for it in contents if isinstance(it, str) for found in _MARKER.findall(it)}


def _cut_extra_content(result: Any, payloads: Payloads) -> Any:
    """Cut the extra content of a `ToolReturn`, as soon as the tool returns it.

    It becomes a user message, which could not be told from the user's own later.
    """
    if not isinstance(result, ToolReturn) or not result.content:
        return result
    if isinstance(result.content, str):
        return replace(result, content=payloads.cut(result.content))
    return replace(result, content=[payloads.cut(it) if isinstance(it, str) else it for it in result.content])


def _takes_tools(model: Model, parameters: ModelRequestParameters) -> bool:
    if not quirks_of(model).mixes_tools and (parameters.output_mode == "native" or parameters.native_tools):
        return False
    return model.profile.get("supports_tools", True)


_MARKER = re.compile(rf"{PAGING_TOOL}\(key=[^)]*\)")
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
