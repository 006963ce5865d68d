"""One request that starts a run, from its arrival to its answer."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic

from fastapi import HTTPException, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.events import Event, RunFinished
from agent_utilities.models.errors import ConfigurationError, RunConflict
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_json
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.host import Host
from agent_utilities.orchestration.streaming import RunStream
from agent_utilities.service import bodies
from agent_utilities.service.bodies import BodyT
from agent_utilities.service.capacity import Capacity

logger = logging.getLogger("agent_utilities")

_KEEP_ALIVE_SECONDS = 15
_SECONDS_FOR_A_STALLED_READER = 30
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Terms:
    """What holds for every run of one server."""

    budget: ExecutionBudget
    capacity: Capacity
    max_body_bytes: int
    origin: dict[str, Any] | None


class Exchange(Response, Generic[BodyT]):
    """A response, so that one block holds the request's place, watches its connection and ends its run."""

    def __init__(
        self,
        request: Request,
        terms: Terms,
        model: type[BodyT],
        start: Callable[[BodyT, ExecutionBudget], Awaitable[GraphResult[Any]]],
        *,
        status_of_a_mistake: int,
    ) -> None:
        super().__init__()
        self._request, self._terms, self._model, self._start = request, terms, model, start
        self._status_of_a_mistake, self._arrived_at = status_of_a_mistake, asyncio.get_running_loop().time()
        self._result: GraphResult[Any] | None = None
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        bodies.check_headers(self._request, self._terms.max_body_bytes)
        with (capacity := self._terms.capacity).place():
            body = await bodies.read(self._request, self._model, self._terms.max_body_bytes)
            budget = bodies.lowered(self._terms.budget, body.budget)
            answer = asyncio.create_task(self._answer(body, budget, send))
            ends = [answer, *map(asyncio.create_task, (_until_hung_up(receive), capacity.closing.wait()))]
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel_and_wait([it for it in ends if not it.done()])
        if not answer.cancelled():
            answer.result()
        elif not capacity.closing.is_set():
            return
        if self._result is None:
            raise HTTPException(503, "The server is shutting down, and did not start the run.")
        if self._is_streaming:
            await _write(send, _frame(RunFinished.of(self._result)), is_last=True)
        else:
            await as_response(self._result)(scope, receive, send)
        if self.background:
            await self.background()

    async def _answer(self, body: BodyT, budget: ExecutionBudget, send: Send) -> None:
        headers, seconds = self._request.headers, budget.max_duration_seconds
        origin = self._terms.origin and self._terms.origin | {"flags": as_json(budget.model_dump(exclude_unset=True))}
        host = Host(since=self._arrived_at, origin=origin, on_result=(self._keep,))
        start = partial(self._start, body, budget)
        try:
            async with self._terms.capacity.turn(None if seconds is None else self._arrived_at + seconds):
                if body.stream or "text/event-stream" in headers.get("accept", ""):
                    await self._send_events(RunStream(start, replace(host, wants_text=True)), send)
                else:
                    await host.run(start)
        except RunConflict as error:
            raise HTTPException(409, str(error)) from None
        except ConfigurationError as error:
            logger.warning("A run could not start: %s", error)
            raise HTTPException(self._status_of_a_mistake, str(error)) from None

    async def _send_events(self, stream: RunStream[Any], send: Send) -> None:
        """All but the last, which has the result."""
        async with stream:
            event = await anext(stream)  # Before the status is sent, since the run may be refused.
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            while not isinstance(event, RunFinished) and await _write(send, _frame(event)):
                following = asyncio.ensure_future(anext(stream))
                try:
                    while not (await asyncio.wait([following], timeout=_KEEP_ALIVE_SECONDS))[0]:
                        await _write(send, ": waiting\n\n")
                finally:
                    following.cancel()
                event = following.result()

    def _keep(self, result: GraphResult[Any]) -> None:
        self._result = result


def as_response(result: GraphResult[Any]) -> Response:
    return Response(_json_of(result), media_type="application/json", headers={"Cache-Control": "no-store"})


async def _write(send: Send, text: str, *, is_last: bool = False) -> bool:
    """False if the caller has gone, or has stopped reading."""
    with suppress(TimeoutError, OSError):
        async with asyncio.timeout(_SECONDS_FOR_A_STALLED_READER):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
        return True
    return False


def _frame(event: Event[Any]) -> str:
    return f"event: {event.type}\ndata: {_json_of(event)}\n\n"


def _json_of(model: BaseModel) -> str:
    """In ASCII, since some clients also break lines at Unicode's separators."""
    return json.dumps(model.model_dump(mode="json"), separators=(",", ":"))


async def _until_hung_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
