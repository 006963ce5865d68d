"""One request that starts a run, from its arrival to its answer."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Generic

from fastapi import HTTPException, Request, Response
from starlette.types import Receive, Scope, Send

from agent_utilities.budget.deadline import unless
from agent_utilities.events import RunFinished
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_json
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.service import bodies
from agent_utilities.service.bodies import BodyT
from agent_utilities.service.capacity import Capacity, going_down
from agent_utilities.service.launch import Launch, Workers, start_in_background
from agent_utilities.service.responses import (
    EVENT_HEADERS,
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    Started,
    a_moment_after,
    as_response,
    frame,
    json_of,
    keep_server_up,
)
from agent_utilities.streaming.api import RunStream, last_event_of

_PIECE_BYTES = 65_536
_JSON_HEADERS = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]
_EVENT_HEADERS = [(name.encode(), value.encode()) for name, value in EVENT_HEADERS.items()]


@dataclass(frozen=True)
class ServerSettings:
    """The settings that hold for every run of one server."""

    budget: ExecutionBudget
    capacity: Capacity
    max_body_bytes: int
    origin: dict[str, Any] | None
    workers: Workers | None

    def options_for(self, launch: Launch, arrived_at: float) -> RunOptions:
        """Return the options of a run whose request arrived then. A command that resumes it gets the same caps."""
        origin = self.origin and self.origin | {"flags": as_json(launch.budget.model_dump(exclude_unset=True))}
        return RunOptions(since=arrived_at, origin=origin)


class Exchange(Response, Generic[BodyT]):
    """Reads a request, runs its graph, and answers with JSON, server-sent events or the id of a background run.

    It is a response, so that one block holds the request's place, watches its connection and ends its run.
    """

    def __init__(
        self,
        request: Request,
        settings: ServerSettings,
        model: type[BodyT],
        launch_of: Callable[[BodyT, ExecutionBudget], Awaitable[Launch]],
    ) -> None:
        super().__init__()
        self._request, self._settings, self._model, self._launch_of = request, settings, model, launch_of
        self._arrived_at = asyncio.get_running_loop().time()
        self._result: GraphResult[Any] | None = None
        self._unsent = bytearray()
        """The bytes still to send, such as what a cancelled write had left of its event."""
        self._is_streaming = self._has_stalled = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        settings, capacity = self._settings, self._settings.capacity
        bodies.check_headers(self._request, settings.max_body_bytes)
        with ExitStack() as place:
            place.enter_context(capacity.place())
            reading = bodies.read(self._request, self._model, settings.max_body_bytes)
            if not (body := await unless(reading, capacity.closing.wait())):
                raise going_down()
            launch = await self._launch_of(body, bodies.lowered(settings.budget, body.budget))
            options = settings.options_for(launch, self._arrived_at)
            if body.background:
                run_id = await start_in_background(launch, options, capacity, place, settings.workers)
                await as_response(Started(run_id=run_id), 202)(scope, receive, send)
                await keep_server_up(scope, run_id)
            else:
                await unless(self._run(body, launch, options, send), capacity.closing.wait(), _until_hung_up(receive))
                await self._send_result(send)
        if self.background:
            await self.background()

    async def _run(self, body: BodyT, launch: Launch, options: RunOptions, send: Send) -> None:
        options, seconds = replace(options, on_result=(self._keep,)), launch.budget.max_duration_seconds
        accepts_events = re.search(
            r"text/event-stream(?! *; *q=0(\.0*)? *(,|$))", self._request.headers.get("accept", "")
        )
        with launch.refusals():
            async with self._settings.capacity.slot(None if seconds is None else self._arrived_at + seconds):
                if accepts_events if body.stream is None else body.stream:
                    await self._send_events(RunStream(launch.run, replace(options, text="live")), send)
                else:
                    await launch.run(options)

    async def _send_result(self, send: Send) -> None:
        closing = self._settings.capacity.closing
        if self._result is None:  # If the caller has gone, only middleware sees this.
            raise going_down() if closing.is_set() else HTTPException(499, "The caller hung up.")
        text = frame(last_event_of(self._result)) if self._is_streaming else json_of(self._result)
        if not self._is_streaming:
            headers = [*_JSON_HEADERS, (b"content-length", b"%d" % len(text))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await unless(self._write(send, text, is_last=True), a_moment_after(closing))

    async def _send_events(self, stream: RunStream[Any], send: Send) -> None:
        """Send all of a run's events but the last, which has the result."""
        async with stream:
            event = await anext(stream)  # Before the status is sent, since the run may be refused.
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            while not isinstance(event, RunFinished) and await self._write(send, frame(event)):
                following = asyncio.ensure_future(anext(stream))
                try:
                    while not (await asyncio.wait([following], timeout=KEEP_ALIVE_SECONDS))[0]:
                        await self._write(send, KEEP_ALIVE)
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
                async with asyncio.timeout(bodies.SECONDS_FOR_A_CALLER):
                    await send({"type": "http.response.body", "body": piece, "more_body": has_more})
                del self._unsent[: len(piece)]
        except (TimeoutError, OSError):
            self._has_stalled = True
        return not self._has_stalled

    def _keep(self, result: GraphResult[Any]) -> None:
        self._result = result


async def _until_hung_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
