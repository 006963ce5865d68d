"""The httpx2 clients that tools are given. Their transport is the gateway."""

from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, cast

import httpx2

from agent_utilities.context import Caller, Run
from agent_utilities.gateway.answers import Answer
from agent_utilities.gateway.calls import Attempts, Operation
from agent_utilities.gateway.http import HttpCall
from agent_utilities.gateway.session import Session
from agent_utilities.models.errors import GatewayError

OPERATION = "agent_utilities.operation"
"""The request extension that names a request's logical operation."""


@dataclass(slots=True)
class _Sending:
    """What the client knows of a request and its transport does not. It holds for each redirect hop too."""

    caller: Caller
    operation: Operation
    is_streamed: bool


_now_sending: ContextVar[_Sending] = ContextVar("agent_utilities_sending")


class _Transport(httpx2.AsyncBaseTransport, httpx2.BaseTransport):
    """Makes each request a call of the gateway. Its body is read in the caller's own task or thread."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        call, attempts, run = _call_for(request)
        try:
            call.check_scope(run.session.gateway)
            async for chunk in cast(AsyncIterable[bytes], request.stream):
                call.upload.add(chunk)
        except GatewayError as denial:
            await attempts.refuse(denial)
            raise
        return await run.portal.run(_make(call, attempts))

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        call, attempts, run = _call_for(request)
        try:
            call.check_scope(run.session.gateway)
            for chunk in cast(Iterable[bytes], request.stream):
                call.upload.add(chunk)
        except GatewayError as denial:
            run.portal.wait_for(attempts.refuse(denial))
            raise
        return run.portal.wait_for(_make(call, attempts))


class AsyncClient(httpx2.AsyncClient):
    """Closing it does nothing, since an SDK may: the connections are the run's, and close with it."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(**_options(caller.run.session))
        self._caller = caller

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        with _sending(self._caller.nearest(), request, stream):
            return await super().send(request, stream=stream, **options)

    async def aclose(self) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object, **__: object) -> None:
        pass


class SyncClient(httpx2.Client):
    """`AsyncClient`, for a thread."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(**_options(caller.run.session))
        self._caller = caller

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        with _sending(self._caller.nearest(), request, stream):
            return super().send(request, stream=stream, **options)

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object, **__: object) -> None:
        pass


def client_of(caller: Caller) -> httpx2.AsyncClient:
    """Return the caller's own client, which keeps any headers that are set on it."""
    caller.http = caller.http or AsyncClient(caller)
    return caller.http


def sync_client_of(caller: Caller) -> httpx2.Client:
    """Return the caller's own client for a thread."""
    caller.http_sync = caller.http_sync or SyncClient(caller)
    return caller.http_sync


def _options(session: Session) -> dict[str, Any]:
    timeout = session.gateway.timeout_seconds
    return {"transport": _Transport(), "cookies": session.cookies, "timeout": timeout, "follow_redirects": True}


@contextmanager
def _sending(caller: Caller, request: httpx2.Request, is_streamed: bool) -> Iterator[None]:
    operation = Operation(request.extensions.get(OPERATION))
    token = _now_sending.set(_Sending(caller, operation, is_streamed))
    try:
        yield
    except BaseException as error:
        if (write := operation.write) and write.outcome == "done":  # A later hop failed.
            caller.run.writes.expect_again(caller, write.id)
            if isinstance(error, GatewayError | httpx2.HTTPError):
                note = f"That came after a redirect: {write.summary} was accepted, and must not be repeated."
                error.args = (f"{error} {note}",)
        raise
    finally:
        _now_sending.reset(token)


def _call_for(request: httpx2.Request) -> tuple[HttpCall, Attempts[Answer], Run]:
    sending = _now_sending.get()
    call = HttpCall(sending.caller.run, sending.operation, request, is_streamed=sending.is_streamed)
    return call, Attempts(sending.caller, call, sending.operation), sending.caller.run


async def _make(call: HttpCall, attempts: Attempts[Answer]) -> httpx2.Response:
    await call.read_request()
    return (await attempts.make()).response(to_a_write=call.effect == "write")
