"""Patches the transports of httpx and of httpx2, which have one interface."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import run_without_a_loop
from agent_utilities.context import current_caller
from agent_utilities.metering.transport.bodies import AsyncBody, Body
from agent_utilities.metering.transport.exchange import exchange, paid_call, posting_caller
from agent_utilities.metering.transport.http import Changes, HttpRequest, in_time
from agent_utilities.metering.transport.pools import keep_loops_apart
from agent_utilities.metering.transport.replies import Tap

_PHASES = ("connect", "read", "write", "pool")


def handle_request(httpx: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return the patch for `HTTPTransport.handle_request`."""

    def patch(transport: Any, request: Any) -> Any:
        if (caller := posting_caller(request.method)) and (call := paid_call(caller, request.url.path)):
            return run_without_a_loop(exchange(call, _Request(httpx, original, transport, request, is_blocking=True)))
        return original(transport, request)

    return patch


def handle_async_request(httpx: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return the patch for `AsyncHTTPTransport.handle_async_request`."""

    async def patch(transport: Any, request: Any) -> Any:
        if current_caller():
            keep_loops_apart(transport)
        if (caller := posting_caller(request.method)) and (call := paid_call(caller, request.url.path)):
            return await exchange(call, _Request(httpx, original, transport, request, is_blocking=False))
        return await original(transport, request)

    return patch


class _Request(HttpRequest[Any]):
    """A request in either library."""

    def __init__(
        self, httpx: Any, send: Callable[..., Any], transport: Any, request: Any, *, is_blocking: bool
    ) -> None:
        self._httpx, self._send, self._transport, self._request = httpx, send, transport, request
        url, self.headers, self.is_blocking = request.url, dict(request.headers.items()), is_blocking
        # The gateway connects to an address that it has checked, and names the host only in the header.
        self.origin, self.path = f"{url.scheme}://{self.headers.get('host', url.host)}", url.path

    async def send(self, changes: Changes) -> Any:
        request = self._request
        if changes.body is not None:
            framing = (b"content-length", b"transfer-encoding")
            headers = [it for it in request.headers.raw if it[0].lower() not in framing]
            headers.append((b"Content-Length", b"%d" % len(changes.body)))
            url = request.url.copy_with(path=changes.path) if changes.path else request.url
            stream = self._httpx.ByteStream(changes.body)
            request = self._httpx.Request("POST", url, headers=headers, stream=stream, extensions=request.extensions)
        if changes.seconds is not None:
            own = request.extensions.get("timeout", {})
            request.extensions = {**request.extensions, "timeout": {it: changes.timeout(own.get(it)) for it in _PHASES}}
        response = self._send(self._transport, request)
        return response if self.is_blocking else await response

    def head_of(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def never_left(self, error: BaseException) -> bool:
        httpx = self._httpx
        if isinstance(error, httpx.LocalProtocolError):  # Over HTTP/2, it can also come while the reply is read.
            return str(error).startswith("Illegal header")
        unsent = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
        return isinstance(error, (*unsent, httpx.UnsupportedProtocol))

    async def read_body(self) -> bytes:
        body: bytes = self._request.read() if self.is_blocking else await self._request.aread()
        return body

    async def read(self, response: Any, ledger: Ledger) -> bytes:
        stream = response.stream
        try:
            if self.is_blocking:
                body = b"".join(in_time(stream, ledger))
            else:
                async with asyncio.timeout(ledger.seconds_to_wait):
                    body = b"".join([chunk async for chunk in stream])
        finally:
            stream.close() if self.is_blocking else await stream.aclose()
        response.stream = self._httpx.ByteStream(body)
        if "content-encoding" in response.headers:
            body = self._httpx.Response(200, headers=response.headers, content=body).content
        return body

    def tap(self, response: Any, tap: Tap) -> None:
        source = self._httpx.Response(200, headers=response.headers.raw, stream=response.stream)
        if self.is_blocking:
            response.stream = _both(Body, self._httpx.SyncByteStream)(tap, source.iter_bytes(), source.close)
        else:
            response.stream = _both(AsyncBody, self._httpx.AsyncByteStream)(tap, source.aiter_bytes(), source.aclose)
        for name in ("content-encoding", "content-length"):
            response.headers.pop(name, None)

    def final_refusal(self, message: str) -> Any:
        error = {"type": "error", "error": {"type": "permission_error", "message": message}}
        return self._httpx.Response(403, headers={"x-should-retry": "false"}, json=error)


@cache
def _both(body: type, interface: type) -> Any:
    """Return a class of bodies that the library takes for its own."""
    return type(body.__name__, (body, interface), {})
