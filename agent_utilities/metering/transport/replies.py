"""Reads what bears on the bill from a reply, whole or as it streams by."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, ClassVar

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, NativeToolCallPart
from pydantic_ai.usage import RequestUsage

from agent_utilities.metering.attempts import Receipt
from agent_utilities.metering.failures import may_be_billed
from agent_utilities.metering.providers.xai import TICKS_PER_USD
from agent_utilities.models.endpoints import parse_json

_END_OF_EVENT = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
# Any event that bears on the bill has one of these. Apart, each is found far sooner than all are as one pattern.
_MARKS = [
    re.compile(it)
    for it in (rb'sage\w*"\s*:\s*\{', rb'eason"\s*:\s*"', rb"error", rb"DONE", rb"_st(op|art)", rb'response"')
]

# The status that goes with an error which comes inside a reply of status 200, by a word in its type or its code.
_STATUSES = {"overloaded": 529, "rate_limit": 429, "invalid": 400, "server_error": 500, "api_error": 500}

_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError)

Json = dict[str, Any]


class Reply(Receipt):
    """One reply, as far as it has been read. A subclass knows the events of one API."""

    provider: ClassVar[str]
    flavor: ClassVar[str] = "default"
    """The names under which genai-prices knows how to read its usage."""
    usage_field: ClassVar[str] = "usage"
    total_field: ClassVar[str] = "total_tokens"

    def __init__(self, model_name: str) -> None:
        super().__init__()
        self.model_name = model_name
        self.reported: Json = {}
        """Its usage, in the API's own fields."""
        self.is_cut = False
        """Whether it ended at its output cap."""
        self.has_ended = False
        """Whether it has said why it ended."""
        self.is_over = False
        """Whether nothing follows, so that a client may stop reading."""
        self.tools_run: list[str] = []
        """The kinds of the provider-side tools that ran, one for each call."""
        self.stored_ids: list[str] = []
        """The ids by which a later request can refer to it, and then to each of its parts."""

    @property
    def has_usage(self) -> bool:
        """Whether it has reported any tokens."""
        return any(isinstance(it, int) and it for it in self.reported.values())

    def read(self, event: Json) -> None:
        """Take in one event of a stream, or a whole reply."""
        raise NotImplementedError

    def read_json(self, data: bytes) -> Any:
        """Take in a whole reply or an event's data, and return it parsed. What cannot be read stays unknown."""
        parsed = None
        with suppress(*_MALFORMED):
            parsed = parse_json(data)
            for event in parsed if isinstance(parsed, list) else [parsed]:
                if error := event.get("error") or (event if event.get("type") == "error" else None):
                    self.note_usage(event.get(self.usage_field))
                    self.note_error(error)
                else:
                    self.read(event)
                self.may_be_billed |= self.has_usage
        return parsed

    def note_status(self, status: int, body: object = None, headers: Mapping[str, str] | None = None) -> None:
        """Note that the request failed with this status."""
        self.error = ModelHTTPError(status, self.model_name, body, headers=headers)
        self.may_be_billed = self.has_begun or may_be_billed(self.error)

    def note_error(self, error: Any) -> None:
        """Note an error that came in place of the reply, or in the middle of it."""
        code, kind = (error.get("code"), error.get("type")) if isinstance(error, Mapping) else (None, None)
        status = next((it for word, it in _STATUSES.items() if word in f"{kind} {code}"), 200)
        self.note_status(int(str(code)) if re.fullmatch(r"[45]\d\d", str(code)) else status, error)

    def note_usage(self, reported: Json | None, *served_as: Json) -> None:
        """Note the usage so far, and the model and the terms that `served_as` or the usage name."""
        for fields in (*served_as, reported or {}):
            self.model_name = str(fields.get("model") or self.model_name)
            terms = ("service_tier", "speed", "inference_geo")
            self.details |= {name: fields[name] for name in terms if isinstance(fields.get(name), str)}
        if reported:
            self.reported = {**self.reported, **{name: it for name, it in reported.items() if it is not None}}
            total = self.reported.get(self.total_field)
            self.total_tokens = total if isinstance(total, int) and total else None
            self.cost = _cost_in(self.reported)

    def usage(self) -> RequestUsage | None:
        if not self.reported:
            return None
        data = {"model": self.model_name, self.usage_field: self.reported}
        provider = self.provider
        usage = RequestUsage.extract(
            data, provider=provider, provider_url="", provider_fallback=provider, api_flavor=self.flavor
        )
        if not usage.input_tokens:
            return None
        # Some servers leave reasoning out of the output, though it is in the total and in the bill.
        usage.output_tokens = max(usage.output_tokens, (self.total_tokens or 0) - usage.input_tokens)
        usage.cost = self.cost if usage.cost is None else usage.cost
        return usage

    def as_response(self) -> ModelResponse:
        """Return it as pydantic-ai would, with no more than bears on the bill."""
        usage = None
        with suppress(*_MALFORMED):
            usage = self.usage()
        return ModelResponse(
            [NativeToolCallPart(kind) for kind in self.tools_run],
            usage=usage or RequestUsage(),
            model_name=self.model_name,
            finish_reason="length" if self.is_cut else "stop",
        )


def _cost_in(usage: Json) -> Decimal | None:
    """Return the cost that a usage names, in the way of xAI, OpenRouter or Perplexity."""
    cost = usage.get("cost")
    if isinstance(ticks := usage.get("cost_in_usd_ticks"), int) and ticks > 0:
        return Decimal(ticks) / TICKS_PER_USD
    if isinstance(cost, Mapping):
        cost = cost.get("total_cost")
    if not (isinstance(cost, int | float) and 0 <= cost < float("inf")):
        return None
    # With the user's own key, the provider behind OpenRouter sends a bill of its own.
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost") if usage.get("is_byok") else None
    return Decimal(str(cost)) + Decimal(str(upstream or 0))


def _end_of_plain_events(data: bytes) -> int:
    """Return where the events at the start of `data` end that have only a piece of the text, and need no parsing."""
    end = len(data)
    for mark in _MARKS:
        if found := mark.search(data, 0, end):
            end = found.start()
    blank_line = data.rfind(b"\n\n", 0, end)
    return blank_line + 2 if blank_line >= 0 else 0


class Tap:
    """Reads a reply's server-sent events as they pass to the client. A subclass can hold some back, or raise."""

    reads_ahead = False
    """Whether the stream is to be read as it arrives, however slowly the client takes it."""

    def __init__(self, reply: Reply) -> None:
        self.reply, self._rest = reply, b""

    def through(self, chunks: Iterable[bytes]) -> Generator[bytes]:
        """Yield what the client is to get of a stream."""
        try:
            for chunk in chunks:
                yield from self._feed(chunk)
            yield from self._end()
        except BaseException as error:
            self.close(error)
            raise

    async def athrough(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """Do as `through` does, for an async stream."""
        try:
            async for chunk in chunks:
                for passed in self._feed(chunk):
                    yield passed
            for passed in self._end():
                yield passed
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        """Note that the stream will be read no further."""

    def passing(self, event: bytes, data: Any) -> Iterator[bytes]:
        """Yield what to pass on for an event that has been read."""
        yield event

    def _feed(self, chunk: bytes) -> Iterator[bytes]:
        rest = self._rest + chunk
        while rest and b"\n" in chunk:  # An event can be megabytes long, and is not searched again for each chunk.
            if self.reply.has_begun and (end := _end_of_plain_events(rest)):
                yield from self.passing(rest[:end], None)
            elif found := _END_OF_EVENT.search(rest):
                end = found.end()
                yield from self.passing(rest[:end], self._read(b"\n".join(_DATA.findall(rest, 0, end))))
            else:
                break
            rest = rest[end:]
        self._rest = rest

    def _end(self) -> Iterator[bytes]:
        """Read what is left: a last event with no blank line after it, or a reply that was no stream after all."""
        reply, rest = self.reply, self._rest
        data = self._read(b"\n".join(_DATA.findall(rest)) or rest)
        reply.is_cut_off = not (reply.has_ended or reply.reported or reply.error)
        reply.is_over = True
        yield from filter(None, self.passing(rest, data))

    def _read(self, data: bytes) -> Any:
        if data == b"[DONE]":
            self.reply.has_ended = self.reply.is_over = True
            return None
        return self.reply.read_json(data) if data else None
