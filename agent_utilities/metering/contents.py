"""Takes a request apart into the texts and files that a provider will count."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import ToolDefinition
from pydantic_ai.messages import (
    BaseToolCallPart,
    BaseToolReturnPart,
    CachePoint,
    CapabilityPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    StructuredContent,
    SystemPromptPart,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestParameters

from agent_utilities.models.text import FILES, as_sent

# Stands for the JSON that a provider puts around each tool's name and schema.
_TOOL_FRAME = " " * 100


@dataclass(slots=True)
class Contents:
    texts: list[str] = field(default_factory=list)
    files: list[Any] = field(default_factory=list)
    cache_points: list[CachePoint] = field(default_factory=list)
    hidden_reasoning_tokens: int = 0
    """Reasoning that goes back by reference or encrypted, and is billed as input at its full length."""
    has_tools: bool = False
    preamble: int = 0
    """How many of `texts` are instructions and schemas, ahead of the messages."""

    def add_messages(self, messages: Iterable[ModelMessage], replies: "Replies | None" = None) -> None:
        texts = self.texts
        for message in messages:
            if replies and (known := replies.get(id(message.parts))):
                _, reply = known
                texts += reply.texts
                self.files += reply.files
                self.hidden_reasoning_tokens += reply.hidden_reasoning_tokens
                continue
            reasons = False
            for part in message.parts:
                if type(part) is ToolReturnPart and type(part.content) is str:  # The common case, made quick.
                    texts += (part.tool_call_id, part.content)
                elif isinstance(part, BaseToolCallPart):
                    texts += (part.tool_name, part.tool_call_id, as_sent(part.args))
                    reasons = reasons or bool(part.provider_details)
                elif isinstance(part, BaseToolReturnPart):
                    text, files = split_result(part.content)
                    texts += (part.tool_call_id, text)
                    self.files += files
                elif isinstance(part, TextPart | SystemPromptPart | ThinkingPart):
                    texts.append(part.content)
                    reasons = reasons or isinstance(part, ThinkingPart) or bool(getattr(part, "provider_details", None))
                elif isinstance(part, UserPromptPart):
                    self._add_user_content(part.content)
                elif isinstance(part, CapabilityPart):
                    self._add_user_content(part.model_content())
                elif isinstance(file := getattr(part, "content", None), FILES):
                    self.files.append(file)
                else:
                    texts.append(as_sent(part))  # All its fields are at least what is sent of it.
            if reasons and isinstance(message, ModelResponse):
                self.hidden_reasoning_tokens += message.usage.output_reasoning_tokens or message.usage.output_tokens

    def _add_user_content(self, content: Any) -> None:
        for item in content if isinstance(content, list | tuple) else [content]:
            if isinstance(item, FILES):
                self.files.append(item)
            elif isinstance(item, CachePoint):
                self.cache_points.append(item)
            elif isinstance(item, StructuredContent):
                self.texts.append(item.render())
            else:
                self.texts.append(item.content if isinstance(item, TextContent) else as_sent(item))


Replies = dict[int, tuple[object, Contents]]
"""Replies that were taken apart before, by the id of their parts, which are kept so that the id stays theirs."""


def contents_of(
    messages: Sequence[ModelMessage], parameters: ModelRequestParameters, replies: Replies | None = None
) -> Contents:
    """Old requests are read again every time: a tool that returns one growing list changes them."""
    tools = [*parameters.function_tools, *parameters.output_tools]
    texts = [_tool_text(tool) for tool in tools]
    if parameters.instruction_parts is not None:
        texts += (part.content for part in parameters.instruction_parts)
    elif last := next((it for it in reversed(messages) if isinstance(it, ModelRequest) and it.instructions), None):
        texts.append(last.instructions or "")
    # While the mode is open, the schema is in both places, and only one is sent.
    if parameters.output_object and not (parameters.output_mode == "auto" and parameters.output_tools):
        texts += (as_sent(parameters.output_object), parameters.prompted_output_template or _TOOL_FRAME)
    contents = Contents(texts, has_tools=bool(tools or parameters.native_tools), preamble=len(texts))
    contents.add_messages(messages, replies)
    return contents


def split_result(content: Any) -> tuple[str, Sequence[Any]]:
    """A tool result's text, and its files."""
    if isinstance(content, str):
        return content, ()
    items = content if isinstance(content, list | tuple) else [content]
    if any(issubclass(kind, FILES) for kind in set(map(type, items))):
        return as_sent([it for it in items if not isinstance(it, FILES)]), [it for it in items if isinstance(it, FILES)]
    return as_sent(content), ()


def _tool_text(tool: ToolDefinition) -> str:
    returns = as_sent(tool.return_schema) if tool.include_return_schema else ""
    return f"{_TOOL_FRAME}{tool.name}{tool.description or ''}{as_sent(tool.parameters_json_schema)}{returns}"
