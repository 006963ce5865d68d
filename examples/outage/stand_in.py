"""A scripted stand-in for a model, so that the example needs no key. Set MODEL to use a real one."""

import asyncio
import json
import re
from collections.abc import AsyncIterator

from pydantic_ai import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

RECORDS = ["latency", "deploys", "logs"]
STEPS = [
    *({"id": name, "specialist": "analyst", "task": f"Read the {name} record."} for name in RECORDS),
    {"id": "cause", "specialist": "detective", "task": "Name the cause.", "needs": RECORDS},
]


def next_move(messages: list[ModelMessage], info: AgentInfo) -> TextPart | ToolCallPart:
    parts = [part for message in messages for part in message.parts]
    prompt = next(str(part.content) for part in parts if isinstance(part, UserPromptPart))
    pages = [part.model_response_object() for part in parts if isinstance(part, ToolReturnPart)]
    if info.output_tools:
        return ToolCallPart(info.output_tools[0].name, {"steps": STEPS})
    if not info.function_tools:
        return TextPart("\n".join(re.findall(r"^Result of step .*\n```\n(.*)", prompt, re.MULTILINE)))
    if pages and len(pages) >= pages[-1].get("pages", 0):
        return TextPart(" ".join(page.get("text", "") for page in pages))
    record = next(name for name in RECORDS if f"Read the {name} record." in prompt)
    return ToolCallPart("read_record", {"record": record, "page": len(pages) + 1})


async def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    await asyncio.sleep(0.3)
    return ModelResponse([next_move(messages, info)])


async def stream(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    await asyncio.sleep(0.3)
    move = next_move(messages, info)
    if isinstance(move, ToolCallPart):
        yield {0: DeltaToolCall(move.tool_name, json.dumps(move.args))}
        return
    for word in re.findall(r"\S+\s*", move.content):
        await asyncio.sleep(0.03)
        yield word


model = FunctionModel(reply, stream_function=stream, model_name="stand-in")
