"""Patches the adapter of requests."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import run_without_a_loop
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.transport.bodies import Body
from agent_utilities.metering.transport.exchange import exchange, paid_call, posting_caller
from agent_utilities.metering.transport.http import Changes, HttpRequest, in_time
from agent_utilities.metering.transport.replies import Reply, Tap

_CHUNK_BYTES = 512  # As in `iter_lines`. A body that is not chunked is read in pieces of this size.
_POSITIONAL = ("stream", "timeout", "verify", "cert", "proxies")


def send(adapters: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return the patch for `HTTPAdapter.send`."""

    def patch(adapter: Any, request: Any, *args: Any, **options: Any) -> Any:
        if (caller := posting_caller(request.method)) and (call := paid_call(caller, urlsplit(request.url).path)):
            options |= zip(_POSITIONAL, args, strict=False)
            return run_without_a_loop(exchange(call, _Request(original, adapter, request, options)))
        return original(adapter, request, *args, **options)

    return patch


class _Request(HttpRequest[Any]):
    """A prepared request, and the adapter that is to send it."""

    is_blocking = True

    def __init__(self, send: Callable[..., Any], adapter: Any, request: Any, options: dict[str, Any]) -> None:
        self._send, self._adapter, self._request, self._options = send, adapter, request, options
        self._url = url = urlsplit(request.url)
        self.origin, self.path = f"{url.scheme}://{url.netloc.rpartition('@')[2]}", url.path
        self.headers = request.headers

    async def send(self, changes: Changes) -> Any:
        request, adapter, timeout = self._request, self._adapter, self._options.get("timeout")
        if changes.body is not None:
            request = request.copy()
            request.url, request.body = self._url._replace(path=changes.path or self.path).geturl(), changes.body
            request.headers.pop("transfer-encoding", None)
            request.headers["Content-Length"] = str(len(changes.body))
        if isinstance(timeout, tuple):
            timeout = tuple(map(changes.timeout, timeout))
        elif isinstance(timeout, int | float | None):
            timeout = changes.timeout(timeout)
        if changes.watch and adapter.max_retries.total != 0:
            adapter = _with_counted_retries(adapter, *changes.watch)
        return self._send(adapter, request, **self._options | {"timeout": timeout})

    def head_of(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def never_left(self, error: BaseException) -> bool:
        return _never_left(getattr(error.args[0], "reason", None) if error.args else None)

    async def read_body(self) -> bytes:
        body = self._request.body or b""
        if not isinstance(body, str | bytes | bytearray):  # A file or a generator can be read only once.
            chunks = [body.read()] if hasattr(body, "read") else body
            body = self._request.body = b"".join(it.encode() if isinstance(it, str) else it for it in chunks)
            self._request.headers.pop("transfer-encoding", None)
            self._request.headers["Content-Length"] = str(len(body))
        return body.encode(errors="backslashreplace") if isinstance(body, str) else bytes(body)

    async def read(self, response: Any, ledger: Ledger) -> bytes:
        raw = response.raw
        response.raw = _Raw(raw, in_time(raw.stream(2**16, decode_content=True), ledger), raw.close)
        body: bytes = response.content  # It turns urllib3's errors into those of requests.
        response.raw = _Raw(raw, iter([body]), raw.close)
        return body

    def tap(self, response: Any, tap: Tap) -> None:
        raw = response.raw
        body = Body(tap, raw.stream(_CHUNK_BYTES, decode_content=True), lambda: (raw.close(), raw.release_conn()))
        response.raw = _Raw(raw, body, body.close)


class _Raw(io.RawIOBase):
    """Stands in for urllib3's response, with `chunks` as its body."""

    def __init__(self, real: Any, chunks: Iterator[bytes], close: Callable[[], object]) -> None:
        self._real, self._chunks, self._close, self._rest = real, chunks, close, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __del__(self) -> None:
        """Leave the body open: another may have taken its place, and a stream that is read ahead ends by itself."""

    def stream(self, *_: object, **__: object) -> Iterator[bytes]:
        return iter(self._chunks.__next__, None)  # A reader that stops does not close it, and may come back.

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, *_: object, **__: object) -> bytes:
        if size is None or size < 0:
            data, self._rest = self._rest + b"".join(self._chunks), b""
            return data
        data = self._rest or next(self._chunks, b"")
        self._rest = data[size:]
        return data[:size]

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def release_conn(self) -> None:
        """Do nothing: the connection is released when its body has been read, or is closed."""

    def close(self) -> None:
        self._close()


def _never_left(error: object) -> bool:
    errors = sys.modules["urllib3.exceptions"]
    return isinstance(error, errors.ConnectTimeoutError | errors.ProxyError)  # A refused connection is one of those.


def _with_counted_retries(adapter: Any, attempt: Attempt, reply: Reply) -> Any:
    """Copy an adapter, so that the retries which urllib3 makes inside it are counted."""
    retries = adapter.max_retries

    class Counted(type(retries)):  # type: ignore[misc]
        def increment(self, *args: Any, response: Any = None, error: Exception | None = None, **kwargs: Any) -> Any:
            if response is not None:
                reply.note_status(response.status)
            else:
                reply.error, reply.may_be_billed = error, not _never_left(error)
            return super().increment(*args, response=response, error=error, **kwargs)

        def sleep(self, response: Any = None) -> None:
            super().sleep(response)
            run_without_a_loop(attempt.begin_request(reply, is_blocking=True))

    counted, changed = object.__new__(Counted), object.__new__(type(adapter))  # `copy` would open another pool.
    counted.__dict__.update(vars(retries))
    changed.__dict__.update(vars(adapter), max_retries=counted)
    return changed
