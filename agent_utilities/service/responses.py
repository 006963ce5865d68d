"""What the service sends: results as JSON, and events as server-sent events."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from agent_utilities.background.starting import wait_for_run
from agent_utilities.budget.deadline import abandon, unless
from agent_utilities.events import Event, RunFinished
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import GraphResult, Unfinished
from agent_utilities.models.turns import Turn
from agent_utilities.orchestration.listing import ListedRun
from agent_utilities.streaming.api import last_event_of

logger = logging.getLogger("agent_utilities")

KEEP_ALIVE_SECONDS, KEEP_ALIVE = 15, ": waiting\n\n"
EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}


class Started(BaseModel):
    """The answer for a run that goes on in the background."""

    run_id: str


class RunPage(BaseModel):
    """A page of runs, the newest first."""

    runs: list[ListedRun]
    next: str | None
    """What to pass as `before` for the next page, if there is one."""


class TurnPage(BaseModel):
    """The latest turns of a conversation, oldest first."""

    turns: list[Turn]


def as_response(model: BaseModel, status: int = 200) -> Response:
    """Return a model as a JSON response. A result goes without what callers must not see."""
    return Response(json_of(model), status, {"Cache-Control": "no-store"}, "application/json")


def json_of(model: BaseModel) -> str:
    """Dump a model as JSON in ASCII, since some clients also break lines at Unicode's separators."""
    if isinstance(model, GraphResult):
        model = _for_callers(model)
    elif isinstance(model, RunFinished):
        model = last_event_of(_for_callers(model.result))
    return json.dumps(model.model_dump(mode="json"), separators=(",", ":"))


def frame(event: Event[Any], id: int | None = None) -> str:
    """Return an event as a server-sent one."""
    id_line = "" if id is None else f"id: {id}\n"
    return f"{id_line}event: {event.type}\ndata: {json_of(event)}\n\n"


def event_stream(
    frames: AsyncIterator[str],
    closing: asyncio.Event | None,
    headers: Mapping[str, str] | None = None,
    if_cut_off: str = KEEP_ALIVE,
    run_id: str | None = None,
) -> Response:
    """Return a response that sends frames as they come. If the server is `closing` first, it ends with `if_cut_off`.

    With `run_id`, it keeps the server up for that run, even if its caller goes.
    """
    content = _kept_alive(frames, closing or asyncio.Event(), if_cut_off)
    response = _EventStream(content, headers=EVENT_HEADERS | dict(headers or {}))
    response.run_id = run_id
    return response


async def keep_server_up(scope: Scope, run_id: str) -> None:
    """Keep an answered request going until its run has ended, since a server that shuts down waits only for requests.

    Under the service's own lifespan there is no need: that ends the runs itself.
    """
    if not getattr(getattr(scope.get("app"), "state", None), "finishes_background_runs", False):
        await wait_for_run(run_id)


class _EventStream(StreamingResponse):
    run_id: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await super().__call__(scope, receive, send)
        if self.run_id:  # Not as `background`, which would displace the route's own tasks.
            await keep_server_up(scope, self.run_id)


async def _kept_alive(frames: AsyncIterator[str], closing: asyncio.Event, if_cut_off: str) -> AsyncGenerator[str]:
    queue: asyncio.Queue[str | None] = asyncio.Queue(1)

    async def read() -> bool:
        async for frame in frames:
            await queue.put(frame)
        return True

    async def read_until_closing() -> None:
        try:
            if not await unless(read(), a_moment_after(closing)):
                await queue.put(if_cut_off)
        except Exception as error:  # The status has been sent. A client that connects again is told.
            logger.warning("A run could not be followed to its end: %s", error)
        await queue.put(None)

    reading = asyncio.create_task(read_until_closing())
    try:
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    text = await queue.get()
            except TimeoutError:
                text = KEEP_ALIVE
            if text is None:
                return
            yield text
    finally:
        abandon(reading)


async def a_moment_after(event: asyncio.Event) -> None:
    """Wait until a second after `event` is set, which is time for the last of an answer."""
    await event.wait()
    await asyncio.sleep(1)


def _for_callers(result: GraphResult[Any]) -> GraphResult[Any]:
    """Return a result without what a stopped step's tools and nested runs gave it.

    A caller could get at those by lowering a cap. To mask them would miss the secrets that only the run's own masker
    had learnt.
    """
    masker = Masker()
    unfinished = {id: Unfinished(text=masker.text(it.text)) for id, it in result.results.unfinished.items()}
    return result.model_copy(update={"results": result.results.model_copy(update={"unfinished": unfinished})})
