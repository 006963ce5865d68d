"""Bounds the runs that go on at once, and the requests that wait to."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from fastapi import HTTPException

from agent_utilities.models.errors import ConfigurationError


class Capacity:
    """A server's room for requests: `max_runs` have a slot to run, and `max_queued` more may wait for one."""

    def __init__(self, max_runs: int, max_queued: int) -> None:
        if max_runs < 1 or max_queued < 0:
            raise ConfigurationError("max_runs must be at least 1, and max_queued at least 0.")
        self.taken = 0
        self.idle_since = time.time()
        self.closing = asyncio.Event()
        """An event that is set when the server is going down, and can wait for its runs no longer."""
        self.draining = asyncio.Event()
        """An event that is set when the server is to start no more runs."""
        self._most, self._slots = max_runs + max_queued, asyncio.Semaphore(max_runs)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place for a request, from before its body is read until it is answered, or its run has ended.

        Raise a 429 if none is free.
        """
        if self.taken >= self._most:
            raise HTTPException(429, "The server is full. Try again shortly.", {"Retry-After": "1"})
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1
            self.idle_since = time.time()

    @asynccontextmanager
    async def slot(self, deadline: float | None) -> AsyncIterator[None]:
        """Wait for a slot to run, and hold it for the block. Raise a 503 if the server is draining.

        At its deadline a run goes on without a slot, since all that is left for it is to say so.
        """
        has_slot, loop = False, asyncio.get_running_loop()
        while not has_slot and (deadline is None or loop.time() < deadline):  # A timer can fire a tick early.
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    has_slot = await self._slots.acquire()
        try:
            if self.draining.is_set():
                raise going_down()
            yield
        finally:
            if has_slot:
                self._slots.release()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait for a slot for a run that is stored already. Once the server is draining, it waits to be cancelled."""
        async with self._slots:
            if not self.draining.is_set():
                yield
                return
        await asyncio.Future()

    async def wait_until_idle(self) -> None:
        """Wait until no request or run is left."""
        while self.taken:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def drain(self) -> None:
        """Start no more runs."""
        self.draining.set()
        self._slots.release()  # Each that waits is refused, and passes the slot on.


def going_down() -> HTTPException:
    """Return the 503 for a run that was not started because the server is shutting down."""
    return HTTPException(503, "The server is shutting down, and did not start the run.", {"Connection": "close"})
