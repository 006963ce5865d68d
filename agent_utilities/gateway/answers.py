"""Reads a server's answer: decompressed, bounded and scrubbed, whole or as a stream."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, cast

import httpx2

from agent_utilities.gateway import bodies
from agent_utilities.gateway.calls import Attempts
from agent_utilities.gateway.credentials import Scrubber
from agent_utilities.models.text import as_json
from agent_utilities.store.codec.classes import restored

_KEPT_EXTENSIONS = ("http_version", "reason_phrase")
_DECODED = httpx2.Client(transport=httpx2.BaseTransport()).headers["accept-encoding"].encode().split(b", ")


class _NotFollowed(httpx2.Response):
    """A 301 in answer to a write, which the client must not follow.

    Following it would make a GET of the write, whose 200 would pass for the write's.
    """

    @property
    def has_redirect_location(self) -> bool:
        return False


@dataclass(slots=True)
class Answer:
    """A server's answer to an HTTP request, in a form that the write log can keep."""

    status: int
    headers: list[tuple[bytes, bytes]]
    extensions: dict[str, Any]
    body: "bytes | Download"

    def response(self, *, to_a_write: bool) -> httpx2.Response:
        """Return it as an httpx2 response. A 301 to a write is marked as not to be followed."""
        stream = httpx2.ByteStream(self.body) if isinstance(self.body, bytes) else self.body
        kind = _NotFollowed if to_a_write and self.status == 301 else httpx2.Response
        return kind(self.status, headers=self.headers, stream=stream, extensions=self.extensions)

    @classmethod
    def restored(cls, kept: Any) -> Any:
        """Restore the kept answer of a write, or what a person gave for it. Raise `ValueError` if it was streamed."""
        answer = restored(kept, cls)
        if isinstance(answer, cls) and not isinstance(answer.body, bytes):
            raise ValueError("it was streamed")
        return answer

    @classmethod
    def standing_in(cls, given: Any, note: str) -> "Answer":
        """Make the answer for a write that a person has settled, from what they gave or else from `note`."""
        if not isinstance(given, httpx2.Response):
            given = httpx2.Response(200, json={"note": note} if given is None else as_json(given))
        return cls(given.status_code, given.headers.raw, {}, given.content)


async def read_answer(
    attempts: Attempts[Any],
    method: str,
    response: httpx2.Response,
    limit: int | None,
    scrubber: Scrubber,
    *,
    is_streamed: bool,
) -> Answer:
    """Read a response into an `Answer`: decompressed, scrubbed of secrets, and no longer than `limit`.

    With `is_streamed`, the body of a successful response is left to be read later.
    """
    status, headers = response.status_code, response.headers.raw
    body, named = bodies.Bounded(limit, bodies.answer_too_large), {it[0].lower(): it[1] for it in headers}
    has_body = method != "HEAD" and status not in (204, 304)
    encodings = [
        it.lower() for name, value in headers if name.lower() == b"content-encoding" for it in value.split(b",")
    ]
    if is_encoded := has_body and any(it.strip() in _DECODED for it in encodings):
        headers = [it for it in headers if it[0].lower() not in (b"content-encoding", b"content-length")]
    elif has_body:
        body.expect(named.get(b"content-length"))
    extensions = {key: response.extensions[key] for key in _KEPT_EXTENSIONS if key in response.extensions}
    if scrubber:
        headers = [(name, scrubber.scrub(value)) for name, value in headers]
        extensions = {key: scrubber.scrub(value) for key, value in extensions.items()}
    if is_streamed and status < 300:
        return Answer(
            status, headers, extensions, Download(attempts, response, bodies.streamed(response, body, scrubber))
        )
    async for chunk in response.aiter_bytes() if is_encoded else cast(AsyncIterable[bytes], response.stream):
        body.add(chunk)
    await response.aclose()
    return Answer(status, headers, extensions, scrubber.scrub(body.whole()))


class Download(httpx2.AsyncByteStream, httpx2.SyncByteStream):
    """A streamed body, which any thread can read."""

    def __init__(self, attempts: Attempts[Any], response: httpx2.Response, chunks: AsyncGenerator[bytes]) -> None:
        self._attempts, self._run, self._response, self._chunks = attempts, attempts.caller.run, response, chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self._run.portal.run(self._next())) is not None:
            yield chunk

    def __iter__(self) -> Iterator[bytes]:
        while (chunk := self._run.portal.run_from_thread(self._next())) is not None:
            yield chunk

    async def aclose(self) -> None:
        if not self._run.ledger.is_closed:
            await self._run.portal.run(self._close())

    def close(self) -> None:
        if not self._run.ledger.is_closed:
            self._run.portal.run_from_thread(self._close())

    async def _next(self) -> bytes | None:
        return await self._attempts.read_on(lambda: anext(self._chunks, None))

    async def _close(self) -> None:
        await self._chunks.aclose()
        await self._response.aclose()
