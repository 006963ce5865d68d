"""HTTP through the gateway: the httpx2 clients that tools are given, and the call that each request becomes.

Each redirect hop is a call of its own.
"""

import asyncio
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

import httpx2

from agent_utilities.budget.threads import call
from agent_utilities.context import Caller, Run, current_caller
from agent_utilities.gateway import bodies
from agent_utilities.gateway.answers import Answer, read_answer
from agent_utilities.gateway.calls import Attempts, Call, Operation, Reply
from agent_utilities.gateway.definition import Gateway
from agent_utilities.gateway.retries import retry_after
from agent_utilities.gateway.scopes import READ_METHODS, checked_headers, checked_method, closest, public_addresses
from agent_utilities.gateway.session import Session
from agent_utilities.gateway.urls import NormalUrl, label_of
from agent_utilities.models.endpoints import is_model_request
from agent_utilities.models.errors import (
    BudgetExceeded,
    ConfigurationError,
    GatewayError,
    ScopeDenied,
    causes,
    describe,
)
from agent_utilities.writes import outcomes
from agent_utilities.writes.identity import request_key
from agent_utilities.writes.tries import Outgoing

_NEVER_LEFT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_MOST_NAMED_SCOPES = 10

OPERATION = "agent_utilities.operation"
"""The request extension that names a request's logical operation."""


class HttpCall(Call[Answer]):
    """One HTTP request, or one redirect hop, as a call through the gateway."""

    channel = "http"

    def __init__(self, run: Run, operation: Operation, request: httpx2.Request, *, is_streamed: bool) -> None:
        super().__init__(request.method, "", "read" if request.method in READ_METHODS else "write")
        self._run, self._operation, self._request, self._is_streamed = run, operation, request, is_streamed
        self._body = b""
        self._address: str | Exception | None = None
        """The public address that was checked for an open-web host, or the error that says why there is none."""

    def check_scope(self, gateway: Gateway) -> None:
        request = self._request
        try:
            self._place = place = NormalUrl.of(request.url)
            self.target = place.label
            checked_method(self.method)
            self._headers = checked_headers(request.headers, place)
        except ValueError as error:
            self.target = label_of(request.url)
            raise ScopeDenied(f"{self.method} {self.target} was not sent: {error}.") from None

        self.effect = gateway.effect_of(self.method, place)
        allowed = gateway.read if self.effect == "read" else gateway.write
        if scope := closest(allowed, self.method, place):
            if any(it.prefix.may_cover(place) and it.has_method(self.method) for it in gateway.approve):
                self.approval = f"{self.method} {self.target}", str(place.url)
        elif scope := closest(gateway.ask, self.method, place):
            self.approval = f"{self.method} {self.target}, which is outside the gateway's scope", str(place.url)
        else:
            named = ", ".join(map(str, allowed[:_MOST_NAMED_SCOPES])) or "nothing"
            raise ScopeDenied(
                f"{self.method} {self.target} was not sent: the gateway's {self.effect} scope is {named}."
            )
        self._is_open_web = scope.prefix.is_open_web
        self.reach = "open_web" if self._is_open_web else "out_of_scope" if scope in gateway.ask else "scoped"
        self._limit = _first_set(scope.max_response_bytes, gateway.max_response_bytes)
        self._named = {name.lower(): value for name, value in request.headers.raw}
        limit = _first_set(scope.max_request_bytes, gateway.max_request_bytes)
        self.upload = bodies.Bounded(limit, bodies.request_too_large).expect(self._named.get(b"content-length"))
        """The request's body. It is gathered whole, since what is approved and repeated must not change."""

    async def read_request(self) -> None:
        """Take the body from `upload`, once all of it is there, and the request's timeout and idempotency key."""
        body = self._body = self.upload.whole()
        self.details = body or None
        self._request.stream = httpx2.ByteStream(body)  # A redirect sends it again, and a generator is used up.
        phases = self._request.extensions.get("timeout", {})
        if phases.get("read") is not None:
            self.timeout = max(seconds for seconds in phases.values() if seconds is not None)
        self._phases = {phase: seconds for phase, seconds in phases.items() if seconds != self.timeout}
        if is_model_request(self.method, self._place.url.path, body):
            self.effect, self.is_paid_for = "read", True
        if self.effect == "write":
            fingerprint = partial(bodies.fingerprint, body, self._named.get(b"content-type", b"").decode("latin-1"))
            # A large one would block the event loop and the deadline.
            self._fingerprint = await call(fingerprint) if len(body) > bodies.LARGE_BYTES else fingerprint()
            self.has_idempotency_key = bool(self._named.get(b"idempotency-key", b"").strip())

    def as_write(self) -> Outgoing:
        place = self._place
        moved, self._operation.is_moved = self._operation.is_moved and self._operation.write, False
        path, query = [it for it in place.segments if it], sorted(place.url.params.multi_items(), key=lambda it: it[0])
        target = ("http", self.method, place.scheme, place.host, place.port, path, query, self._fingerprint)
        key = moved.key if moved else request_key(target, self._named)
        self._run.replay.old_writes.give_key(target, self._named, key)
        return Outgoing("http", key, f"{self.method} {self.target}", self.details, Answer.restored, Answer.standing_in)

    async def prepare(self, attempts: Attempts[Answer]) -> None:
        place = self._place
        self._route = self._run.session.route_to(place, is_open_web=self._is_open_web)
        self.scrubber = self._route.scrubber
        if self._is_open_web:
            attempts.caller.raise_if_over()
            try:
                async with asyncio.timeout_at(attempts.deadline):
                    addresses = await public_addresses(place.host, place.port, self._run.session.gateway.resolver)
                self._address = addresses[(attempts.number - 1) % len(addresses)]
            except (OSError, UnicodeError) as error:
                self._address = error
        if self.has_idempotency_key:
            key = (place.host, place.port, self._named[b"idempotency-key"].strip())
            if self._run.session.memory.idempotency_keys.setdefault(key, self._fingerprint) != self._fingerprint:
                raise GatewayError(
                    "This Idempotency-Key was sent before with another body. A new write takes a new key."
                )

    async def send(self, attempts: Attempts[Answer]) -> Reply[Answer]:
        request = self._with_credentials(attempts)
        attempts.may_have_arrived = True
        try:
            # The meter is below, and has to find the caller, though the client may be in use outside its step.
            with nullcontext() if current_caller() is attempts.caller else replace(attempts.caller):
                response = await self._route.transport.handle_async_request(request)
        except (BudgetExceeded, ConfigurationError) as denial:
            # The meter denies a request before it leaves, unless the deadline broke it off.
            attempts.may_have_arrived = attempts.may_have_arrived and denial.__cause__ is not None
            raise
        except _NEVER_LEFT as error:
            attempts.may_have_arrived = False
            *_, root = causes(error, implicit=True)
            if isinstance(root, OSError) and str(root) not in str(error):  # httpx2 says only that all attempts failed.
                error.args = (f"{error}: {root}",)
            raise
        attempts.may_have_arrived, status = True, response.status_code
        # Through a tunnel the site answers, and any likeness to the proxy's password in that is its own data.
        scrubber = self._run.session.gateway.scrubber if self._place.scheme == "https" else self._route.scrubber
        try:
            answer = await read_answer(
                attempts, self.method, response, self._limit, scrubber, is_streamed=self._is_streamed
            )
        except BaseException:
            await response.aclose()
            raise
        self._operation.is_moved = self.effect == "write" and status in (307, 308)
        outcome = outcomes.of_status(status, response.headers)
        return Reply(answer, status, outcome, status, retry_after(response.headers) if status >= 400 else None)

    def is_transient(self, error: Exception) -> bool:
        return isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.LocalProtocolError)

    def timeout_error(self, *, may_have_arrived: bool) -> Exception:
        kind = httpx2.ReadTimeout if may_have_arrived else httpx2.ConnectTimeout
        return kind(f"No whole answer came within {self.timeout:g} seconds.")

    def _with_credentials(self, attempts: Attempts[Answer]) -> httpx2.Request:
        """Return the request to send, with credentials. It is a copy, so nothing the caller can reach ever has one."""
        place, body = self._place, self._body
        url, headers = place.url, self._headers
        extensions: dict[str, Any] = {"timeout": self._phases}
        added: dict[bytes, bytes] = {}
        if body or self.method not in READ_METHODS:
            added[b"content-length"] = b"%d" % len(body)
        if self.effect == "write":
            extensions["trace"] = partial(_follow, attempts)
        for credential in self._run.session.gateway.credentials_in_order:
            if not credential.prefix.covers(place):
                continue
            added |= {name.lower().encode(): it.get_secret_value().encode() for name, it in credential.headers.items()}
            if credential.params:
                url = credential.added_to(url)
        if isinstance(self._address, Exception):
            raise httpx2.ConnectError(f"{place.host} could not be resolved: {describe(self._address)}")
        if self._address:
            url, extensions["sni_hostname"] = url.copy_with(host=self._address), place.host
            # The pool goes by address, and would reuse a connection whose certificate was for another name.
            added[b"connection"] = b"close"
        if added:
            headers = [*(header for header in headers if header[0].lower() not in added), *added.items()]
        stream = httpx2.ByteStream(body)
        return httpx2.Request(self.method, url, headers=headers, stream=stream, extensions=extensions)


def _first_set(own: int | None, default: int | None) -> int | None:
    return default if own is None else own


async def _follow(attempts: Attempts[Answer], event: str, info: dict[str, Any]) -> None:
    """Track whether a write has left. One that is cut off while it connects, or asks a proxy for a tunnel, has not."""
    if event.endswith("connect_tcp.started"):
        attempts.may_have_arrived = False
    elif event.endswith("send_request_headers.started"):
        attempts.may_have_arrived = info["request"].method != b"CONNECT"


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
            run.portal.run_from_thread(attempts.refuse(denial))
            raise
        return run.portal.run_from_thread(_make(call, attempts))


class AsyncClient(httpx2.AsyncClient):
    """An httpx2 client whose requests all go through the run's gateway.

    Closing it does nothing, since an SDK may: the connections are the run's, and close with it.
    """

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
    """The synchronous form of `AsyncClient`, for code in a thread."""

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
    """Tell the transport whose request this is. If a redirect fails after a write was done, say so in the error."""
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
