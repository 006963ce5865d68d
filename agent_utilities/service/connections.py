"""Closes the connections of callers that keep the server waiting."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from agent_utilities.service.bodies import SECONDS_FOR_A_CALLER


class Connection(H11Protocol):
    """A uvicorn connection that waits only so long for a request's headers, or for its answer to be read.

    Uvicorn times only the silence between requests. While a request is being answered and nothing is waiting to be
    sent, it is the caller who waits, and that has no limit here. A body is timed where it is read.
    """

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # So that `pause_writing` tells of any byte that cannot be sent.
        self._start_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(SECONDS_FOR_A_CALLER, self._check, self.transport.get_write_buffer_size())

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if unsent < unsent_before:  # It reads, however slowly.
            self._start_timer()
        elif unsent or not is_answering:
            self.transport.abort()  # `close` would wait until all was sent.
