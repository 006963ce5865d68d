"""Bounds, fingerprints and scrubs bodies on their way through the gateway."""

import hashlib
import io
import json
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Self
from urllib.parse import parse_qsl

import httpx2

from agent_utilities.gateway.credentials import Scrubber
from agent_utilities.models.errors import GatewayError, ScopeDenied

LARGE_BYTES = 64_000
"""The size above which a body is fingerprinted in a thread. Up to it, that takes a few milliseconds at most."""


class Bounded:
    """Gathers a body, and raises the `too_large` error once it passes a limit."""

    def __init__(self, limit: int | None, too_large: Callable[[int], GatewayError]) -> None:
        self._limit, self._too_large, self._size = limit, too_large, 0
        self._chunks: list[bytes] = []

    def expect(self, content_length: bytes | None) -> Self:
        """Raise at once if the announced `Content-Length` is over the limit."""
        if content_length and content_length.isdigit():
            self._check(int(content_length))
        return self

    def count(self, chunk: bytes) -> None:
        """Count a chunk against the limit, without keeping it."""
        self._size += len(chunk)
        self._check(self._size)

    def add(self, chunk: bytes) -> None:
        """Count a chunk against the limit, and keep it."""
        self.count(chunk)
        self._chunks.append(chunk)

    def whole(self) -> bytes:
        return b"".join(self._chunks)

    def _check(self, size: int) -> None:
        if self._limit is not None and size > self._limit:
            raise self._too_large(self._limit)


def request_too_large(limit: int) -> GatewayError:
    return ScopeDenied(f"The request's body is over max_request_bytes ({limit:,}), and was not sent.")


def answer_too_large(limit: int) -> GatewayError:
    return GatewayError(f"The answer is over max_response_bytes ({limit:,}), and was dropped.")


def fingerprint(body: bytes, content_type: str) -> str:
    """Return a hash that is the same for bodies that differ only in layout.

    Layout is the order of keys, white space, or a multipart boundary.
    """
    if boundary := re.search(r'boundary="?([^";\s]+)', content_type):
        body = body.replace(boundary[1].encode(), b"")
    elif "x-www-form-urlencoded" in content_type:
        body = repr(sorted(parse_qsl(body.decode("latin-1"), True, encoding="latin-1"), key=lambda it: it[0])).encode()
    else:
        with suppress(ValueError, RecursionError):
            body = _tidy_json_in_steps(body) if len(body) > LARGE_BYTES else _tidy_json(body)
    return hashlib.sha256(body).hexdigest()


def _tidy_json(body: bytes) -> bytes:
    return json.dumps(json.loads(body, parse_float=_number), sort_keys=True).encode()


def _tidy_json_in_steps(body: bytes) -> bytes:
    """Return the same as `_tidy_json`, without blocking the event loop from a thread.

    That one runs in C, and keeps the interpreter's lock from end to end. Here the hooks and `iterencode` are Python
    code, in which the event loop can take its turn.
    """
    value = json.loads(body, parse_float=_number, parse_int=lambda text: int(text), object_hook=lambda it: it)
    text = io.StringIO()
    text.writelines(json.JSONEncoder(sort_keys=True).iterencode(value))
    return text.getvalue().encode()


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


async def streamed(response: httpx2.Response, bound: Bounded, scrubber: Scrubber) -> AsyncGenerator[bytes]:
    """Yield a response's body as it arrives: decompressed, bounded and scrubbed."""
    withheld = b""
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            bound.count(chunk)
            if scrubber:
                chunk, withheld = scrubber.split(withheld + chunk)
            yield chunk
    if withheld:
        yield withheld
