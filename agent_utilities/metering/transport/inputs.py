"""Takes the JSON of a raw request apart into the texts, the files and the tools that count towards its bill."""

import base64
import threading
from collections import OrderedDict
from typing import Any

from pydantic_ai.messages import BinaryContent, CachePoint, DocumentUrl, ImageUrl

from agent_utilities.metering.estimate import BUILT_IN_TOOL_TOKENS, STORED_INPUT, TOOL_FRAME, Contents
from agent_utilities.metering.native_tools import PaidTool
from agent_utilities.metering.transport.apis import Api
from agent_utilities.metering.transport.replies import Json, Reply
from agent_utilities.models.text import as_sent

_IMAGE = ImageUrl("image.png")
_ELSEWHERE = DocumentUrl("document.pdf")  # Stands for a file that is given by its id or its URL.
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_OTHER_FILES = (
    *("file", "input_file", "document", "document_url", "container_upload"),
    *("input_audio", "audio_url", "video_url"),
)
_GEMINI_FILES = ("inlineData", "inline_data", "fileData", "file_data")
_PLAIN = {"role", "content"}
_HOLDERS = ("content", "parts", "output", "functionResponse", "function_response")

_OWN_TOOLS = ("function", "custom", "namespace", "functionDeclarations", "function_declarations")
_CLIENT_TOOLS = ("bash", "text_editor", "computer", "memory", "tool_search", "local_shell", "apply_patch")

_MOST_STORED = 10_000
_stored_tokens: OrderedDict[str, int] = OrderedDict()
_lock = threading.Lock()


def remember(reply: Reply, input_tokens: int, output_tokens: int) -> None:
    """Remember the size of what the provider has stored of a reply, for the requests that refer to it by id."""
    with _lock:
        for number, id in enumerate(reply.stored_ids):
            _stored_tokens[id] = output_tokens + (0 if number else input_tokens)
        while len(_stored_tokens) > _MOST_STORED:
            _stored_tokens.popitem(last=False)


class Input:
    """The input of one request: its `contents`, its `paid_tools`, and the `options` that are left."""

    def __init__(self, api: Api, body: Json) -> None:
        self.contents, self.options = Contents(), api.options(body)
        self.paid_tools: list[PaidTool] = []
        contents = self.contents
        for tool in _listed(body.get("tools")):
            self._add_tool(tool)
        contents.texts += (self._text_of(it) for name in api.preamble for it in _listed(body.get(name)))
        contents.has_tools = any(body.get(it) for it in ("tools", "functions", "response_format", "output_config"))
        contents.preamble = len(contents.texts)
        contents.texts += map(self._text_of, _listed(body.get(api.input)))
        if stored := _stored_tokens.get(str(self.options.get("previous_response_id"))):
            contents.hidden_reasoning_tokens += stored
            self.options["after"] = self.options.pop("previous_response_id")  # Its size is known.

    def _add_tool(self, tool: Any) -> None:
        self.contents.texts.append(TOOL_FRAME + self._text_of(tool))
        if not isinstance(tool, dict) or ("type" not in tool and ("name" in tool or "function" in tool)):
            return
        for kind in [str(tool["type"] or "custom")] if "type" in tool else tool:  # Gemini's have no type.
            if kind not in _OWN_TOOLS:
                self.contents.overhead += BUILT_IN_TOOL_TOKENS
                if not kind.startswith(_CLIENT_TOOLS) and (kind != "shell" or "container" in as_sent(tool)):
                    uses = tool.get("max_uses") if kind.startswith("web_search") else None
                    self.paid_tools.append(PaidTool(kind, uses if isinstance(uses, int) else None))

    def _text_of(self, item: Any) -> str:
        if (
            type(item) is dict and item.keys() == _PLAIN and type(item["content"]) is str
        ):  # The common case, made quick.
            return item["content"]
        return as_sent(self._without_files(item))

    def _without_files(self, item: Any) -> Any:
        """Return a message or a part of one, with its files and its cache breakpoints moved to `contents`."""
        if isinstance(item, list):
            return list(map(self._without_files, item))
        if not isinstance(item, dict):
            return item
        if (file := _file_in(item)) is not None:
            self.contents.files.append(file)
            return hash(as_sent(item))
        if item.get("type") in ("reasoning", "item_reference") and not item.get("encrypted_content"):
            if (stored := _stored_tokens.get(str(item.get("id")))) is not None:
                self.contents.hidden_reasoning_tokens += stored
            elif item.get("id"):
                self.contents.files.append(STORED_INPUT)
        if isinstance(mark := item.get("cache_control"), dict):
            self.contents.cache_points.append(CachePoint(ttl="1h" if mark.get("ttl") == "1h" else "5m"))
        kept = ((name, it) for name, it in item.items() if name != "cache_control")
        return {name: self._without_files(it) if name in _HOLDERS else it for name, it in kept}


def to_embed(api: Api, body: Json) -> list[str | int]:
    """List each input that is to be embedded: its text, or the number of its tokens if it is given as those."""
    inputs = _listed(body.get(api.input) or body.get("content"))
    if inputs and isinstance(inputs[0], int):
        return [len(inputs)]
    return [len(it) if isinstance(it, list) else as_sent(it) for it in inputs]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _file_in(part: Json) -> object | None:
    """Return the file that a part of a message is, if it is one."""
    kind = part.get("type") or next((it for it in _GEMINI_FILES if it in part), None)
    if kind in _IMAGES:
        return _IMAGE
    if kind not in _OTHER_FILES and kind not in _GEMINI_FILES:
        return None
    source = part.get("source") or part.get(kind) or part
    if not isinstance(source, dict):
        return _ELSEWHERE
    if source.get("type") in ("text", "content"):
        return None
    media_type = source.get("media_type") or source.get("mimeType") or source.get("mime_type")
    data = source.get("data") or source.get("file_data") or source.get("url") or ""
    if str(data).startswith("data:"):
        media_type, _, data = data.removeprefix("data:").partition(";base64,")
    elif "url" in source:
        data = ""
    media_type = str(media_type or ("audio/wav" if kind == "input_audio" else "application/pdf"))
    if media_type.startswith("image/"):
        return _IMAGE
    try:
        return BinaryContent(base64.urlsafe_b64decode(data), media_type=media_type) if data else _ELSEWHERE
    except (ValueError, TypeError):
        return _ELSEWHERE
