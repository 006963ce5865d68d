"""What one run has for the store, until the thread in `writer.py` has committed it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from agent_utilities.budget.threads import new_alarm
from agent_utilities.store.journal import Entry
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.runs import LEASE_SECONDS, Batch, NewRun, Takeover
from agent_utilities.store.tenants.tab import Tab

Waiter = Callable[[], object]

lock = threading.Lock()
"""Guards the fields of every outbox and every writer."""


class Writer(Protocol):
    def wake(self, outbox: "Outbox", *, is_urgent: bool) -> None: ...


@dataclass(eq=False)
class Outbox:
    """Safe to call from any thread."""

    address: Address
    run_id: str
    holder: str
    start: NewRun | Takeover
    on_fault: Callable[[str], None]
    on_audit: Callable[[int, str], None]
    """Gets the number and the line of the last record of each commit."""

    tab: Tab | None = None
    opened: Future[None] = field(default_factory=new_alarm)
    closed: Future[None] = field(default_factory=new_alarm)
    fault: str | None = None
    renewed_at: float = 0
    """By the wall clock, which goes on while the machine sleeps."""
    journal: list[tuple[int, Entry]] = field(default_factory=list)
    audit: list[tuple[int, str]] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)
    is_closing: bool = False
    ending: tuple[str, str] | None = None
    writer: Writer | None = None

    @property
    def holds_lease(self) -> bool:
        """With time to spare for a call to leave."""
        return time.time() - self.renewed_at < LEASE_SECONDS / 2

    @property
    def is_abandoned(self) -> bool:
        return self.is_closing and self.ending is None and isinstance(self.start, NewRun)

    def put(self, journal: list[tuple[int, Entry]], audit: list[tuple[int, str]]) -> None:
        with lock:
            self.journal += journal
            self.audit += audit
            if self.writer and not self.fault:
                self.writer.wake(self, is_urgent=False)

    def wake_writer(self, is_urgent: bool) -> None:
        """For what its tab has."""
        with lock:
            if self.writer and not self.fault:
                self.writer.wake(self, is_urgent=is_urgent)

    def commit(self, waiter: Waiter) -> None:
        """Call `waiter` once all that was put is committed, or there is a `fault`."""
        with lock:
            if self.writer and not self.fault:
                self.waiters.append(waiter)
                self.writer.wake(self, is_urgent=True)
                return
        waiter()

    def close(self, ending: tuple[str, str] | None) -> Future[None]:
        """With no `ending`, a submitted run is left to another worker, and any other never started and leaves nothing.

        After a fault, this tries once more.
        """
        with lock:
            self.is_closing, self.ending = True, ending
            if self.writer:
                self.writer.wake(self, is_urgent=True)
        return self.closed

    def batch(self) -> Batch:
        with lock:
            return Batch(self.run_id, self.holder, list(self.journal), list(self.audit), self.is_closing, self.ending)
