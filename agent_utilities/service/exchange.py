"""One request that starts a run, from its arrival to its answer."""

import asyncio
import json
import logging
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from fastapi import HTTPException, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.events import Event, RunFinished
from agent_utilities.models.errors import ConfigurationError, RunConflict, StoreUnreachable
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import GraphResult, Unfinished
from agent_utilities.models.text import as_json
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.service import bodies
from agent_utilities.service.bodies import BodyT
from agent_utilities.service.capacity import Capacity, going_down
from agent_utilities.streaming.api import RunStream, last_event_of

T = TypeVar("T")

logger = logging.getLogger("agent_utilities")

_KEEP_ALIVE_SECONDS = 15
_SECONDS_FOR_A_STALLED_READER = 30
_PIECE_BYTES = 65_536
_JSON_HEADERS = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class ServerSettings:
    """The settings that hold for every run of one server."""

    budget: ExecutionBudget
    capacity: Capacity
    max_body_bytes: int
    origin: dict[str, Any] | None


class Exchange(Response, Generic[BodyT]):
    """Reads a request, runs its graph, and answers with JSON or server-sent events.

    It is a response, so that one block holds the request's place, watches its connection and ends its run.
    """

    def __init__(
        self,
        request: Request,
        settings: ServerSettings,
        model: type[BodyT],
        start: Callable[[BodyT, ExecutionBudget, RunOptions], Coroutine[Any, Any, GraphResult[Any]]],
        *,
        status_of_a_mistake: int,
    ) -> None:
        super().__init__()
        self._request, self._settings, self._model, self._start = request, settings, model, start
        self._status_of_a_mistake, self._arrived_at = status_of_a_mistake, asyncio.get_running_loop().time()
        self._result: GraphResult[Any] | None = None
        self._unsent = bytearray()
        """The bytes still to send, such as what a cancelled write had left of its event."""
        self._is_streaming = self._has_stalled = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        bodies.check_headers(self._request, self._settings.max_body_bytes)
        with (capacity := self._settings.capacity).place():
            reading = bodies.read(self._request, self._model, self._settings.max_body_bytes)
            if body := await _unless(reading, capacity.closing.wait()):
                await _unless(self._run(body, send), capacity.closing.wait(), _until_hung_up(receive))
            if self._result is None:  # If the caller has gone, only middleware sees this.
                raise going_down() if capacity.closing.is_set() else HTTPException(499, "The caller hung up.")
            result = _for_callers(self._result)
            text = _frame(last_event_of(result)) if self._is_streaming else _json_of(result)
            if not self._is_streaming:
                headers = [*_JSON_HEADERS, (b"content-length", b"%d" % len(text))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await _unless(self._write(send, text, is_last=True), _a_moment_after(capacity.closing))
        if self.background:
            await self.background()

    async def _run(self, body: BodyT, send: Send) -> None:
        budget = bodies.lowered(self._settings.budget, body.budget)
        origin = self._settings.origin and self._settings.origin | {
            "flags": as_json(budget.model_dump(exclude_unset=True))
        }
        options = RunOptions(since=self._arrived_at, origin=origin, on_result=(self._keep,))
        start, seconds = partial(self._start, body, budget), budget.max_duration_seconds
        accepts_events = re.search(
            r"text/event-stream(?! *; *q=0(\.0*)? *(,|$))", self._request.headers.get("accept", "")
        )
        try:
            async with self._settings.capacity.slot(None if seconds is None else self._arrived_at + seconds):
                if accepts_events if body.stream is None else body.stream:
                    await self._send_events(RunStream(start, replace(options, text="live")), send)
                else:
                    await start(options)
        except RunConflict as error:
            raise HTTPException(409, str(error)) from None
        except StoreUnreachable as error:
            raise store_is_down(error) from None
        except ConfigurationError as error:
            logger.warning("A run could not start: %s", error)
            raise HTTPException(self._status_of_a_mistake, str(error)) from None

    async def _send_events(self, stream: RunStream[Any], send: Send) -> None:
        """Send all of a run's events but the last, which has the result."""
        async with stream:
            event = await anext(stream)  # Before the status is sent, since the run may be refused.
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            while not isinstance(event, RunFinished) and await self._write(send, _frame(event)):
                following = asyncio.ensure_future(anext(stream))
                try:
                    while not (await asyncio.wait([following], timeout=_KEEP_ALIVE_SECONDS))[0]:
                        await self._write(send, ": waiting\n\n")
                finally:
                    following.cancel()
                event = following.result()

    async def _write(self, send: Send, text: str, *, is_last: bool = False) -> bool:
        """Send text, and return False once the caller has stopped reading.

        It goes in pieces, so that little is buffered for such a caller.
        """
        self._unsent += text.encode()
        try:
            while self._unsent and not self._has_stalled:
                piece = bytes(self._unsent[:_PIECE_BYTES])
                has_more = not is_last or len(piece) < len(self._unsent)
                async with asyncio.timeout(_SECONDS_FOR_A_STALLED_READER):
                    await send({"type": "http.response.body", "body": piece, "more_body": has_more})
                del self._unsent[: len(piece)]
        except (TimeoutError, OSError):
            self._has_stalled = True
        return not self._has_stalled

    def _keep(self, result: GraphResult[Any]) -> None:
        self._result = result


def as_response(result: GraphResult[Any]) -> Response:
    """Return a result as a JSON response, without what callers must not see."""
    return Response(
        _json_of(_for_callers(result)), media_type="application/json", headers={"Cache-Control": "no-store"}
    )


def store_is_down(error: StoreUnreachable) -> HTTPException:
    """Log that the store is out of reach, and return the 503 for it."""
    logger.warning("%s", error)
    return HTTPException(503, "The server cannot reach its store. Try again shortly.", {"Retry-After": "5"})


async def _unless(work: Coroutine[Any, Any, T], *ends: Coroutine[Any, Any, Any]) -> T | None:
    """Return the result of `work`. If one of `ends` comes first, cancel it, wait for it to unwind, and return None."""
    task = asyncio.create_task(work)
    tasks = [task, *map(asyncio.create_task, ends)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait([it for it in tasks if not it.done()])
    return None if task.cancelled() else task.result()


def _for_callers(result: GraphResult[Any]) -> GraphResult[Any]:
    """Return a result without what a stopped step's tools and nested runs gave it.

    A caller could get at those by lowering a cap. To mask them would miss the secrets that only the run's own masker
    had learnt.
    """
    masker = Masker()
    unfinished = {id: Unfinished(text=masker.text(it.text)) for id, it in result.results.unfinished.items()}
    return result.model_copy(update={"results": result.results.model_copy(update={"unfinished": unfinished})})


def _frame(event: Event[Any]) -> str:
    return f"event: {event.type}\ndata: {_json_of(event)}\n\n"


def _json_of(model: BaseModel) -> str:
    """Dump a model as JSON in ASCII, since some clients also break lines at Unicode's separators."""
    return json.dumps(model.model_dump(mode="json"), separators=(",", ":"))


async def _a_moment_after(event: asyncio.Event) -> None:
    await event.wait()
    await asyncio.sleep(1)


async def _until_hung_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
