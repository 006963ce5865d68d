"""A run's connections: httpcore2's pool and HTTP, over asyncio's own streams.

httpx2's transport goes through anyio, which yields to the event loop several times in each read and write. Leaving
that out pays for most of what the gateway adds to a request.
"""

import asyncio
import os
import selectors
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Awaitable
from functools import lru_cache
from typing import Any, TypeVar, cast

import httpcore2
import httpx2

T = TypeVar("T")

# Idle connections are dropped before the five seconds usual with servers: a write that crosses a close is ambiguous.
_IDLE_SECONDS = 2
_FAILURES = (httpcore2.TimeoutException, httpcore2.NetworkError, httpcore2.ProtocolError)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Connections(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            max_connections=None,
            max_keepalive_connections=20,
            keepalive_expiry=_IDLE_SECONDS,
            network_backend=_Backend(),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        where = httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        outgoing = httpcore2.Request(
            request.method, where, headers=request.headers.raw, content=request.stream, extensions=request.extensions
        )
        try:
            reply = await self._pool.handle_async_request(outgoing)
        except _FAILURES as error:
            raise _as_httpx2(error) from error
        return httpx2.Response(reply.status, headers=reply.headers, stream=_Body(reply), extensions=reply.extensions)

    async def aclose(self) -> None:
        await self._pool.aclose()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, reply: httpcore2.Response) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in cast(AsyncIterable[bytes], self._reply.stream):
                yield chunk
        except _FAILURES as error:
            raise _as_httpx2(error) from error

    async def aclose(self) -> None:
        await self._reply.aclose()


class _Reader(asyncio.StreamReader):
    unread = 0
    failure: BaseException | None = None

    def set_exception(self, exc: BaseException) -> None:
        """Put off, so that an answer which arrived before a reset is still read."""
        self.failure = exc
        self.feed_eof()

    def feed_data(self, data: Any) -> None:
        self.unread += len(data)
        super().feed_data(data)


class _Stream(httpcore2.AsyncNetworkStream):
    def __init__(self, reader: _Reader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            data = await _within(timeout, self._reader.read(max_bytes))
            if not data and self._reader.failure:
                raise self._reader.failure
        except OSError as error:
            raise (httpcore2.ReadTimeout if isinstance(error, TimeoutError) else httpcore2.ReadError)(error) from error
        self._reader.unread -= len(data)
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not buffer:
            return
        try:
            self._writer.write(buffer)
            await _within(timeout, self._writer.drain())
        except OSError as error:
            raise (httpcore2.WriteTimeout if isinstance(error, TimeoutError) else httpcore2.WriteError)(
                error
            ) from error

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.AsyncNetworkStream:
        try:
            await _within(timeout, self._writer.start_tls(ssl_context, server_hostname=server_hostname))
        except OSError as error:
            raise _not_connected(error) from error
        return self

    async def aclose(self) -> None:
        self._writer.transport.abort()  # `close` would go on sending what is buffered.

    def get_extra_info(self, info: str) -> Any:
        if info != "is_readable":
            return self._writer.get_extra_info(info)
        # An idle connection with anything to read has been closed, or is out of step, and must not be reused.
        if self._reader.unread or self._writer.is_closing():
            return True
        with _Selector() as selector:
            selector.register(self._writer.get_extra_info("socket"), selectors.EVENT_READ)
            return bool(selector.select(0))


class _Backend(httpcore2.AsyncNetworkBackend):
    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, local_address: Any = None, socket_options: Any = None
    ) -> httpcore2.AsyncNetworkStream:
        loop, reader = asyncio.get_running_loop(), _Reader()
        try:
            async with asyncio.timeout(timeout):
                transport, protocol = await loop.create_connection(
                    lambda: asyncio.StreamReaderProtocol(reader), host, port, happy_eyeballs_delay=0.25
                )
        except (OSError, UnicodeError) as error:
            raise _not_connected(error) from error
        return _Stream(reader, asyncio.StreamWriter(transport, protocol, reader, loop))


async def _within(seconds: float | None, work: Awaitable[T]) -> T:
    if seconds is None:
        return await work
    async with asyncio.timeout(seconds):
        return await work


def _not_connected(error: Exception) -> Exception:
    return (httpcore2.ConnectTimeout if isinstance(error, TimeoutError) else httpcore2.ConnectError)(error)


def _as_httpx2(error: Exception) -> Exception:
    """The two packages name their errors alike."""
    return cast(Exception, getattr(httpx2, type(error).__name__)(str(error)))


@lru_cache(maxsize=4)
def _ssl_context(*_environment: str | None) -> ssl.SSLContext:
    """Made once: reading the trust store blocks for tens of milliseconds."""
    return httpx2.create_ssl_context()
