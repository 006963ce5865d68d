"""What a live run has queued for its store, and how it waits for that to be committed."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from agent_utilities.budget.threads import new_alarm
from agent_utilities.store.journal import Entry
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Database
from agent_utilities.store.sql.runs import LEASE_SECONDS, Batch, Ending, NewRun, Takeover

Waiter = Callable[[], object]

lock = threading.Lock()
"""Guards the fields of every outbox and every writer."""


class Participant(Protocol):
    """Work that is done in the transactions which renew a run's lease, as that of its quota is."""

    def check(self, database: Database | None) -> None:
        """Raise if the run cannot begin in this store, or in one that is not there."""

    def outstanding(self) -> Any:
        """Return what the next transaction has to do, or None."""

    def apply(self, database: Database, outstanding: Sequence[Any], *, may_repeat: bool) -> Any:
        """Do what is outstanding for all the runs in a transaction, and return their answers."""

    def deliver(self, sent: Any, answers: Any) -> bool:
        """Take the answers once they are committed. Return whether it has to ask again."""


class Writer(Protocol):
    """The thread that commits outboxes to a store."""

    failed_at: float

    def wake(self, outbox: "Outbox", *, is_urgent: bool) -> None:
        """Mark an outbox as due for a commit. Call it with `lock` held."""


@dataclass(eq=False)
class Outbox:
    """What one live run has queued for the store's thread to commit. It is safe to call from any thread."""

    address: Address
    run_id: str
    holder: str
    start: NewRun | Takeover
    on_fault: Callable[[str], None]
    on_audit: Callable[[int, str], None]
    """A callback that gets the number and the line of the last audit record of each commit."""

    participant: Participant | None = None
    opened: Future[None] = field(default_factory=new_alarm)
    closed: Future[None] = field(default_factory=new_alarm)
    """A future that is done once the run's caller need wait no longer for its last commit."""
    cancelled: Future[None] = field(default_factory=new_alarm)
    """A future that is done once a commit has found that the run is asked to stop."""
    fault: str | None = None
    renewed_at: float = 0
    """When the lease was last renewed, by the wall clock, which goes on while the machine sleeps."""
    journal: list[tuple[int, Entry]] = field(default_factory=list)
    audit: list[tuple[int, str]] = field(default_factory=list)
    events: list[tuple[int, str]] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)
    is_closing: bool = False
    ending: Ending | None = None
    writer: Writer | None = None

    @property
    def holds_lease(self) -> bool:
        """Whether the run's lease holds, with time to spare for a call to leave."""
        return time.time() - self.renewed_at < LEASE_SECONDS / 2

    @property
    def displaces_a_holder(self) -> bool:
        """Whether it resumes or takes over a run whose process has not ended it, and may be alive."""
        row = self.start.row if isinstance(self.start, Takeover) else self.start.resumes
        return row is not None and row.holder is not None and row.outcome is None

    def put(self, journal: list[tuple[int, Entry]], audit: list[tuple[int, str]]) -> None:
        """Queue numbered journal entries and audit lines, without waiting for their commit."""
        with lock:
            self.journal += journal
            self.audit += audit
            if self.writer and not self.fault:
                self.writer.wake(self, is_urgent=False)

    def publish(self, number: int, event: str) -> None:
        """Queue a public event, as JSON, for those who follow the run."""
        with lock:
            self.events.append((number, event))
        self.wake_writer(is_urgent=False)

    def wake_writer(self, *, is_urgent: bool) -> None:
        """Wake the store's thread to commit what is queued, and do the participant's outstanding work."""
        with lock:
            if self.writer and not self.fault:
                self.writer.wake(self, is_urgent=is_urgent)

    def commit(self, waiter: Waiter) -> None:
        """Call `waiter` once all that was put is committed, or there is a `fault`.

        It is called in a long outage too, when `holds_lease` is False: finished work can go on, but no call can leave.
        """
        with lock:
            if self.writer and not self.fault:
                self.waiters.append(waiter)
                self.writer.wake(self, is_urgent=True)
                return
        waiter()

    def close(self, ending: Ending | None) -> Future[None]:
        """Ask for the run's last commit, and return a future that is done once it is made, or an outage drags on.

        With no `ending`, a submitted run is left to another worker, and any other never started and leaves nothing.
        After a fault, this tries once more.
        """
        with lock:
            self.is_closing, self.ending = True, ending
            if self.writer:
                self.writer.wake(self, is_urgent=True)
        return self.closed

    def batch(self) -> Batch:
        """Return a copy of all that is queued and not yet committed."""
        with lock:
            queued = list(self.journal), list(self.audit), list(self.events)
            return Batch(self.run_id, self.holder, *queued, self.is_closing, self.ending)
