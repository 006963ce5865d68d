"""One run's use of a gateway: its connections and its memory, until the run ends."""

import asyncio
import concurrent.futures
import itertools
import threading
from collections import Counter
from collections.abc import Awaitable, Coroutine
from functools import cached_property
from http.cookiejar import CookieJar
from typing import Any, TypeVar, cast

import anyio
import httpx2

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import running_loop
from agent_utilities.gateway.connections import Connections
from agent_utilities.gateway.definition import Approver, Gateway
from agent_utilities.models.events import Emit
from agent_utilities.resume.bars import Bars
from agent_utilities.store.record import RunRecord
from agent_utilities.writes.log import WriteLog
from agent_utilities.writes.writer import Writes

T = TypeVar("T")

_NOTHING_IN_SCOPE = Gateway()


class Session:
    """All sending is done on the run's event loop, whichever thread asks, so that it can be timed and cancelled."""

    def __init__(
        self,
        gateway: Gateway | None,
        run_id: str,
        ledger: Ledger,
        emit: Emit,
        record: RunRecord | None,
        parent: "Session | None",
        person: Approver | None,
    ) -> None:
        self.gateway: Gateway = gateway or (parent.gateway if parent else _NOTHING_IN_SCOPE)
        self.person: Approver | None = person or (parent.person if parent else None)
        """Whoever is at the terminal."""
        self.approver = self.person if self.gateway.approver is None else self.gateway.approver
        self.run_id, self.ledger, self.emit, self.record = run_id, ledger, emit, record
        # Shared with the runs above, so that nesting is no way round an ambiguous write.
        self.writes: Writes = parent.writes if parent else Writes(record.replay.writes if record else WriteLog())
        self.bars: Bars = parent.bars if parent else record.replay.bars if record else Bars()
        self.idempotency_keys: dict[tuple[object, ...], str] = parent.idempotency_keys if parent else {}
        """The fingerprint of the body that each was first sent with."""
        calls, attempts = record.stints.last_numbers if record and record.stints else (0, 0)
        self.seqs: itertools.count[int] = parent.seqs if parent else itertools.count(calls + 1)
        self.attempt_ids: itertools.count[int] = parent.attempt_ids if parent else itertools.count(attempts + 1)
        approvals = record.replay.approvals.last_number if record else 0
        self.approval_numbers: itertools.count[int] = (
            parent.approval_numbers if parent else itertools.count(approvals + 1)
        )
        self.checks: Counter[tuple[str, str]] = parent.checks if parent else Counter()
        """Of unfinished jobs, by id and URL: polling one again does not start its count anew."""
        self.undecided: dict[str, str] = parent.undecided if parent else {}
        """The ids of pending approvals, by what was asked."""

        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._guests: set[concurrent.futures.Future[Any]] = set()
        self._pool: Connections | None = None

    @cached_property
    def cookies(self) -> CookieJar:
        return CookieJar()

    @property
    def transport(self) -> httpx2.AsyncBaseTransport:
        if self.gateway.transport is not None:
            return self.gateway.transport
        self._pool = self._pool or Connections()
        return self._pool

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """From any event loop."""
        if running_loop() is self._loop:
            return await work
        timer = asyncio.timeout(self.ledger.seconds_to_wait)
        try:
            async with timer:
                return await asyncio.wrap_future(self._submit(work))
        except TimeoutError:
            if timer.expired():
                raise self.ledger.deny_wait(0) from None
            raise

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """From a thread."""
        if running_loop() is self._loop:
            work.close()
            raise RuntimeError("This would block the run's event loop. In async code, await current_run().http.")
        guest = self._submit(work)
        try:
            guest.exception(self.ledger.seconds_to_wait)
        except TimeoutError:
            guest.cancel()
            raise self.ledger.deny_wait(0) from None
        except concurrent.futures.CancelledError:
            raise self._closed() from None
        return guest.result()

    def awaitable_or_result(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """In a thread, where an approval that is never awaited would let the action go ahead, do it now."""
        return work if running_loop() else cast(Awaitable[T], self.wait_for(work))

    async def close(self) -> None:
        """Call it once the ledger is closed."""
        with self._lock:
            guests = list(self._guests)
        for guest in guests:
            guest.cancel()
        if self._pool:
            with anyio.CancelScope(shield=True):
                await self._pool.aclose()

    def _submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._lock:
            if self.ledger.is_closed:
                work.close()
                raise self._closed()
            guest = asyncio.run_coroutine_threadsafe(work, self._loop)
            self._guests.add(guest)
        guest.add_done_callback(self._leave)
        return guest

    def _leave(self, guest: concurrent.futures.Future[Any]) -> None:
        with self._lock:
            self._guests.discard(guest)

    def _closed(self) -> RuntimeError:
        return RuntimeError("The run that this call belongs to has ended, and its gateway is closed.")
