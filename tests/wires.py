"""How each provider's API writes a reply, whole and as a stream of events."""

import json
from dataclasses import dataclass


@dataclass
class Written:
    """A reply as the provider billed it. `input` includes the cached tokens, and `output` the reasoning."""

    model: str
    text: str
    calls: list[tuple[str, str, str]]  # Id, name, arguments as JSON text.
    is_cut: bool
    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int
    has_usage: bool
    extra: dict


def chat(reply):
    calls = [
        {"index": i, "id": id, "type": "function", "function": {"name": name, "arguments": args}}
        for i, (id, name, args) in enumerate(reply.calls)
    ]
    message = {"role": "assistant", "content": reply.text or None, "tool_calls": calls or None}
    finish = "length" if reply.is_cut else "tool_calls" if calls else "stop"
    usage = reply.has_usage and {
        "prompt_tokens": reply.input,
        "completion_tokens": reply.output,
        "total_tokens": reply.input + reply.output,
        "prompt_tokens_details": {"cached_tokens": reply.cache_read},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning},
    }
    base = {"id": "c1", "created": 1_798_000_000, "model": reply.model, **reply.extra}
    choice = {"index": 0, "finish_reason": finish}
    chunk = {**base, "object": "chat.completion.chunk"}
    whole = {**base, "object": "chat.completion", "choices": [{**choice, "message": message}], "usage": usage or None}
    return whole, [
        {**chunk, "choices": [{"index": 0, "delta": message}]},
        {**chunk, "choices": [{**choice, "delta": {}}]},
        {**chunk, "choices": [], "usage": usage or None},
    ]


def responses(reply):
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    items = [{"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": [text]}]
    items = items if reply.text else []
    items += [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": args}
        for id, name, args in reply.calls
    ]
    usage = reply.has_usage and {
        "input_tokens": reply.input,
        "output_tokens": reply.output,
        "total_tokens": reply.input + reply.output,
        "input_tokens_details": {"cached_tokens": reply.cache_read},
        "output_tokens_details": {"reasoning_tokens": reply.reasoning},
    }
    status = "incomplete" if reply.is_cut else "completed"
    whole = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1_798_000_000,
        "model": reply.model,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut else None,
        "output": items,
        "usage": usage or None,
        **reply.extra,
    }
    opening = {**whole, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events = [{"type": "response.created", "response": opening}]
    for index, item in enumerate(items):
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        if item["type"] == "message":
            events.append({"type": "response.output_item.added", "item": {**item, "content": []}, **place})
            events.append({"type": "response.output_text.delta", "delta": reply.text, "logprobs": [], **place})
        else:
            events.append({"type": "response.output_item.added", "item": item, **place})
    events.append({"type": f"response.{status}", "response": whole})
    return whole, [{**event, "sequence_number": number} for number, event in enumerate(events)]


def anthropic(reply):
    blocks = [{"type": "text", "text": reply.text}] if reply.text else []
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": _object(args)} for id, name, args in reply.calls]
    usage = {
        "input_tokens": reply.input - reply.cache_read - reply.cache_write,
        "cache_read_input_tokens": reply.cache_read,
        "cache_creation_input_tokens": reply.cache_write,
        "output_tokens": reply.output,
        **reply.extra.get("usage", {}),
    }
    stop = reply.extra.get("stop_reason") or (
        "max_tokens" if reply.is_cut else "tool_use" if reply.calls else "end_turn"
    )
    blocks = reply.extra.get("blocks", []) + blocks
    whole = {"id": f"msg_{reply.input}", "type": "message", "role": "assistant", "model": reply.model}
    events = [{"type": "message_start", "message": {**whole, "content": [], "usage": {**usage, "output_tokens": 1}}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start, delta = block, {"type": "input_json_delta", "partial_json": json.dumps(block.get("input"))}
        events.append({"type": "content_block_start", "index": index, "content_block": start | _no_input(start)})
        if block["type"] == "text" or "input" in block:
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}]
    return {**whole, "content": blocks, "stop_reason": stop, "usage": usage}, events


def google(reply):
    parts = [{"text": reply.text}] if reply.text else []
    parts += [{"functionCall": {"id": id, "name": name, "args": _object(args)}} for id, name, args in reply.calls]
    usage = {
        "promptTokenCount": reply.input,
        "cachedContentTokenCount": reply.cache_read,
        "candidatesTokenCount": reply.output - reply.reasoning,
        "thoughtsTokenCount": reply.reasoning,
        "totalTokenCount": reply.input + reply.output,
    }
    content = {"content": {"role": "model", "parts": parts}}
    ending = {"finishReason": "MAX_TOKENS" if reply.is_cut else "STOP", **reply.extra}
    base = {"modelVersion": reply.model, "responseId": "g1"}
    whole = {**base, "candidates": [content | ending], **({"usageMetadata": usage} if reply.has_usage else {})}
    return whole, [
        {
            **base,
            "candidates": [content],
            **({"usageMetadata": {"promptTokenCount": reply.input}} if reply.has_usage else {}),
        },
        {**whole, "candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}, **ending}]},
    ]


def _object(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


def _no_input(block):
    return {"input": {}} if "input" in block else {}
