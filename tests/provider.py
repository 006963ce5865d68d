"""A scripted provider on loopback, reached through the real SDKs. Its own bill is what a run is checked against."""

import json
import math
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests import wires

WIRES = ["chat", "responses", "anthropic", "google"]
_INPUT_FIELDS = ("messages", "input", "instructions", "system", "contents", "systemInstruction")
_FRAMING = ("role", "type", "status", "id", "call_id", "tool_call_id", "tool_use_id", "data", "url", "file_data")


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # Name, and arguments as an object or as raw text.
    reasoning: int = 0
    cache_read: int = 0
    cache_write: int = 0
    input: int | None = None  # To bill, instead of what the request holds.
    has_usage: bool = True
    obeys_cap: bool = True
    ends: str = "whole"  # A stream can also be "broken", or "early": closed cleanly before its last events.
    waits_for: threading.Event | None = None
    extra: dict = field(default_factory=dict)


@dataclass
class Refuse:
    status: int
    message: str = "scripted failure"
    code: str | None = None
    retry_after: str | None = "0"


@dataclass
class Seen:
    number: int
    wire: str
    path: str
    body: dict

    @property
    def text(self):
        return "\n".join(_strings([self.body.get(name) for name in _INPUT_FIELDS]))

    @property
    def cap(self):
        fields = self.body | self.body.get("generationConfig", {})
        names = ("max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens")
        return max((fields[name] for name in names if fields.get(name)), default=None)

    @property
    def tools(self):
        return json.dumps(self.body.get("tools", []), separators=(",", ":"))


class Provider:
    def __init__(self, script, *, bytes_per_token=4, counter_works=True):
        self.requests, self.counted, self.bills = [], [], []
        self._script, self._bytes_per_token, self._counter_works = script, bytes_per_token, counter_works
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size, self._server.provider = 128, self
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def model(self, wire="chat", name=None, **options):
        if wire == "anthropic":
            provider = AnthropicProvider(base_url=self.url, api_key="none")
            return AnthropicModel(name or "claude-sonnet-4-5", provider=provider, **options)
        if wire == "google":
            provider = GoogleProvider(base_url=self.url, api_key="none")
            return GoogleModel(name or "gemini-2.5-flash", provider=provider, **options)
        kind = OpenAIChatModel if wire == "chat" else OpenAIResponsesModel
        return kind(name or "gpt-4o", provider=OpenAIProvider(base_url=f"{self.url}/v1", api_key="none"), **options)

    @property
    def tokens(self):
        return sum(bill.input + bill.output for bill in self.bills)

    def usd(self, input_mtok=2.5, output_mtok=10):
        return sum(bill.input * input_mtok + bill.output * output_mtok for bill in self.bills) / 1e6

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def respond(self, path, body):
        """The status, the headers, and the reply: an object, or a list of events and how the stream ends."""
        wire = next(wire for part, wire in _PATHS.items() if part in path)
        seen = Seen(0, wire, path, body)
        if path.split("?")[0].endswith(("count_tokens", "input_tokens", "countTokens")):
            self.counted.append(seen)
            count = self._input_tokens(seen)
            return (200, {}, {"input_tokens": count, "totalTokens": count}) if self._counter_works else (404, {}, {})
        with self._lock:
            self.requests.append(seen)
            seen.number = len(self.requests)
        say = self._script(seen) if seen.number < 500 else Refuse(403, "nothing stopped this run")
        if isinstance(say, Refuse):
            error = {"message": say.message, "type": say.code or "error", "code": say.code or say.status}
            return say.status, {"retry-after": say.retry_after}, {"type": "error", "error": error}
        written = self._write(seen, say)
        self.bills.append(written)
        if say.waits_for:
            say.waits_for.wait(30)
        if wire == "embeddings":
            usage = {"prompt_tokens": written.input, "total_tokens": written.input}
            return 200, {}, {"model": written.model, "data": [{"index": 0, "embedding": [0.5]}], "usage": usage}
        whole, events = getattr(wires, wire)(written)
        return 200, {}, (events, say.ends) if body.get("stream") or "stream" in path else whole

    def _write(self, seen, say):
        calls = [
            (f"call_{seen.number}_{i}", name, args if isinstance(args, str) else json.dumps(args))
            for i, (name, args) in enumerate(say.calls)
        ]
        wanted = say.reasoning + self._count(say.text + "".join(name + args for _, name, args in calls))
        output = min(wanted, seen.cap) if seen.cap and say.obeys_cap else wanted
        is_cut = output < wanted
        return wires.Written(
            model=seen.body.get("model") or seen.path.split("/")[-1].split(":")[0],
            text=say.text[: len(say.text) * output // wanted] if is_cut else say.text,
            calls=calls,
            is_cut=is_cut,
            input=say.input or self._input_tokens(seen),
            output=output * seen.body.get("n", 1),
            cache_read=say.cache_read,
            cache_write=say.cache_write,
            reasoning=min(say.reasoning, output),
            has_usage=say.has_usage,
            extra=say.extra,
        )

    def _input_tokens(self, seen):
        return self._count(seen.text + seen.tools)

    def _count(self, text):
        return math.ceil(len(text.encode()) / self._bytes_per_token)


_PATHS = {
    "/chat/": "chat",
    "/responses": "responses",
    "/messages": "anthropic",
    "/models/": "google",
    "/embeddings": "embeddings",
}


def _strings(value):
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _FRAMING]
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [] if value is None else [str(value)]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # A caller that hangs up is still billed.
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, headers, reply = self.server.provider.respond(self.path, body)
        missing = 0
        if isinstance(reply, tuple):
            events, ends = reply
            if ends != "whole":
                events, self.close_connection = (
                    events[: -2 if len(events) > 2 and "/resp" not in self.path else -1],
                    True,
                )
            frames = [
                (f"event: {it['type']}\n" if "type" in it else "") + f"data: {json.dumps(it)}\n\n" for it in events
            ]
            data, kind, missing = "".join(frames).encode(), "text/event-stream", ends == "broken"
        else:
            data, kind = json.dumps(reply).encode(), "application/json"
        self.send_response(status)
        for name, value in {"content-type": kind, "content-length": len(data) + missing, **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
