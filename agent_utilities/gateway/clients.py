"""The httpx2 clients that tools are given. Their transport is the gateway."""

from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, cast

import httpx2

from agent_utilities.gateway.attempts import Operation
from agent_utilities.gateway.caller import Caller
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
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        call = _call_for(request)
        try:
            upload = call.check_scope()
            async for chunk in cast(AsyncIterable[bytes], request.stream):
                upload.add(chunk)
        except GatewayError as denial:
            await call.refuse(denial)
            raise
        return (await call.session.run(call.send(upload.whole()))).response(to_a_write=call.effect == "write")

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        call = _call_for(request)
        try:
            upload = call.check_scope()
            for chunk in cast(Iterable[bytes], request.stream):
                upload.add(chunk)
        except GatewayError as denial:
            call.session.wait_for(call.refuse(denial))
            raise
        return call.session.wait_for(call.send(upload.whole())).response(to_a_write=call.effect == "write")


class AsyncClient(httpx2.AsyncClient):
    """Closing it does nothing, since an SDK may: the connections are the run's, and close with it."""

    def __init__(self, session: Session, find_caller: Callable[[], Caller]) -> None:
        super().__init__(**_options(session))
        self._find_caller = find_caller

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        with _sending(self._find_caller(), request, stream):
            return await super().send(request, stream=stream, **options)

    async def aclose(self) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object, **__: object) -> None:
        pass


class SyncClient(httpx2.Client):
    """`AsyncClient`, for a thread."""

    def __init__(self, session: Session, find_caller: Callable[[], Caller]) -> None:
        super().__init__(**_options(session))
        self._find_caller = find_caller

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        with _sending(self._find_caller(), request, stream):
            return super().send(request, stream=stream, **options)

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object, **__: object) -> None:
        pass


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
            caller.session.writes.expect_again(caller, write.id)
            if isinstance(error, GatewayError | httpx2.HTTPError):
                note = f"That came after a redirect: {write.summary} was accepted, and must not be repeated."
                error.args = (f"{error} {note}",)
        raise
    finally:
        _now_sending.reset(token)


def _call_for(request: httpx2.Request) -> HttpCall:
    sending = _now_sending.get()
    return HttpCall(sending.caller, sending.operation, request, is_streamed=sending.is_streamed)
