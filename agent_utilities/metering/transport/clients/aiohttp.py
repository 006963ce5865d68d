"""Patches the session of aiohttp, by adding a middleware to each request to a paid endpoint."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from agent_utilities.budget.ledger import Ledger
from agent_utilities.metering.transport.exchange import exchange, paid_call, posting_caller
from agent_utilities.metering.transport.http import Changes, HttpRequest
from agent_utilities.metering.transport.replies import Tap
from agent_utilities.models.errors import ConfigurationError


def request(aiohttp: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return the patch for `ClientSession._request`, which all of a session's methods call."""

    async def middleware(request: Any, handler: Any) -> Any:
        if (caller := posting_caller(request.method)) and (call := paid_call(caller, request.url.path)):
            return await exchange(call, _Request(aiohttp, handler, request))
        return await handler(request)

    async def patch(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        # The session may have a base URL, so the path is known for sure only in the middleware.
        if caller := posting_caller(method.upper()):
            url = urlsplit(str(str_or_url))
            if not url.netloc or paid_call(caller, url.path):
                if not hasattr(session, "_middlewares"):
                    raise ConfigurationError("This aiohttp has no middlewares to meter it by. Install 3.12 or later.")
                given = options.get("middlewares")
                options["middlewares"] = (*((session._middlewares or ()) if given is None else given), middleware)
        return await original(session, method, str_or_url, **options)

    return patch


class _Request(HttpRequest[Any]):
    """A request, as a middleware gets it."""

    is_blocking = False

    def __init__(self, aiohttp: Any, handler: Any, request: Any) -> None:
        self._aiohttp, self._handler, self._request = aiohttp, handler, request
        self._url, self.headers = request.url, request.headers
        self.origin, self.path = str(self._url.origin()), self._url.path
        self._own_body: bytes | None = None

    async def send(self, changes: Changes) -> Any:
        request, body = self._request, changes.body or self._own_body
        if body is not None:
            request.headers.popall("content-length", None)
            await request.update_body(body)
        if changes.watch:
            request.headers["Accept-Encoding"] = "identity"  # The session may have been told not to decompress.
        request.url = self._url.with_path(changes.path, keep_query=True) if changes.path else self._url
        async with asyncio.timeout(changes.seconds):
            return await self._handler(request)

    def head_of(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status, response.headers

    def never_left(self, error: BaseException) -> bool:
        return isinstance(error, self._aiohttp.ClientConnectorError | self._aiohttp.ConnectionTimeoutError)

    async def read_body(self) -> bytes:
        self._own_body = await self._request.body.as_bytes() if self._request.body else None
        return self._own_body or b""

    async def read(self, response: Any, ledger: Ledger) -> bytes:
        try:
            async with asyncio.timeout(ledger.seconds_to_wait):
                body: bytes = await response.content.read()
        except BaseException:
            response.close()
            raise
        response.content = _reader(self._aiohttp)()
        response.content.feed_data(body)
        response.content.feed_eof()
        return body

    def tap(self, response: Any, tap: Tap) -> None:
        source, reader = response.content, _reader(self._aiohttp)()
        response.content = reader

        async def pump() -> None:
            try:
                async for chunk in tap.athrough(source.iter_any()):
                    reader.feed_data(chunk)
                reader.feed_eof()
            except Exception as error:
                reader.set_exception(error)

        task = asyncio.create_task(pump())
        reader.on_close = [tap.close, task.cancel]


class _Unpaused:
    """Stands in for a connection's flow control. A reply is bounded by its output cap."""

    connected = True

    def pause_reading(self) -> None: ...

    def resume_reading(self, *_: object, **__: object) -> None: ...


@cache
def _reader(aiohttp: Any) -> Any:
    class Reader(aiohttp.StreamReader):  # type: ignore[misc]
        """A body that we feed. A response sets an exception on its body when it is closed."""

        def __init__(self) -> None:
            super().__init__(_Unpaused(), 2**24, loop=asyncio.get_running_loop())
            self.on_close: list[Callable[[], object]] = []

        def set_exception(self, *args: Any) -> None:
            super().set_exception(*args)
            for action in self.on_close:
                action()

    return Reader
