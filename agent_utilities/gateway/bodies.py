"""Bodies on their way through the gateway: bounded, told apart, and scrubbed."""

import hashlib
import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import parse_qsl

import httpx2

from agent_utilities.gateway.credentials import Scrubber
from agent_utilities.models.errors import GatewayError, ScopeDenied

_SHOWN_BYTES = 100_000


class Upload:
    """A request's body, read whole before it is sent: what is approved, compared and repeated must not change."""

    def __init__(self, request: httpx2.Request, limit: int | None) -> None:
        self._limit, self._size = limit, 0
        self._chunks: list[bytes] = []
        if (announced := request.headers.get("content-length", "")).isdecimal():
            self._check(int(announced))

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self._check(self._size)
        self._chunks.append(chunk)

    def whole(self) -> bytes:
        return b"".join(self._chunks)

    def _check(self, size: int) -> None:
        if self._limit is not None and size > self._limit:
            raise ScopeDenied(f"The request's body is over max_request_bytes ({self._limit:,}), and was not sent.")


def fingerprint(body: bytes, content_type: str) -> str:
    """The same for bodies that differ only in layout: the order of keys, white space, a multipart boundary."""
    if boundary := re.search(r'boundary="?([^";\s]+)', content_type):
        body = body.replace(boundary[1].encode(), b"")
    elif "x-www-form-urlencoded" in content_type:
        body = repr(sorted(parse_qsl(body.decode("latin-1"), True, encoding="latin-1"), key=lambda it: it[0])).encode()
    else:
        with suppress(ValueError, RecursionError):
            body = json.dumps(json.loads(body, parse_float=_number), sort_keys=True).encode()
    return hashlib.sha256(body).hexdigest()


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def for_a_person(body: bytes, limit: int = _SHOWN_BYTES) -> Any:
    """JSON as data, and anything else as text."""
    if len(body) > limit:
        return f"{body[:limit].decode(errors='replace')} ... ({len(body):,} bytes in all)"
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


async def download(response: httpx2.Response, limit: int | None, scrubber: Scrubber) -> AsyncGenerator[bytes]:
    """A response's body, decompressed."""
    size, withheld = 0, b""
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            size += len(chunk)
            check_size(size, limit)
            if scrubber:
                chunk, withheld = scrubber.split(withheld + chunk)
            yield chunk
    if withheld:
        yield withheld


def check_size(size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise GatewayError(f"The answer is over max_response_bytes ({limit:,}), and was dropped.")
