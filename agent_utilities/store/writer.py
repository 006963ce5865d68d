"""The thread that writes to a store, so that no event loop waits on the disk.

A process has one for each store that it has live runs in. It commits what all those runs have queued in one
transaction, and renews their leases even while their event loops are blocked.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path

from agent_utilities.budget.admission import new_alarm
from agent_utilities.store import runs
from agent_utilities.store.database import Database, DatabaseError
from agent_utilities.store.journal import Entry
from agent_utilities.store.runs import LEASE_SECONDS, RENEWAL_SECONDS, Batch, NewRun
from agent_utilities.store.schema import as_callers_mistake, open_store

# After a commit, how long what nobody waits for can wait for something that somebody does.
_LINGER_SECONDS = 0.002
_WAIT_AT_EXIT_SECONDS = 5

Waiter = Callable[[], object]

_lock = threading.Lock()
_writers: dict[tuple[int, Path], "_Writer"] = {}


@dataclass(eq=False)
class Outbox:
    """What one run has for the store. Safe to call from any thread."""

    path: Path
    run: NewRun
    on_fault: Callable[[str], None]
    on_audit: Callable[[int, str], None]
    """Gets the number and the line of the last record of each commit."""

    opened: Future[None] = field(default_factory=new_alarm)
    closed: Future[None] = field(default_factory=new_alarm)
    fault: str | None = None
    renewed_at: float = 0
    """By the wall clock, which goes on while the machine sleeps."""
    journal: list[tuple[int, Entry]] = field(default_factory=list)
    audit: list[tuple[int, str]] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)
    ending: tuple[str, str] | None = None
    is_abandoned: bool = False
    _writer: "_Writer | None" = None

    @property
    def holds_lease(self) -> bool:
        """With time to spare for a call to leave."""
        return time.time() - self.renewed_at < LEASE_SECONDS / 2

    def open(self) -> Future[None]:
        with _lock:
            key = (os.getpid(), self.path)  # A forked child has none of its parent's threads.
            writer = self._writer = _writers[key] = _writers.get(key) or _Writer(key)
            writer.outboxes.add(self)
            writer.call(self, is_urgent=True)
        return self.opened

    def put(self, journal: list[tuple[int, Entry]], audit: list[tuple[int, str]]) -> None:
        with _lock:
            self.journal += journal
            self.audit += audit
            if self._writer and not self.fault:
                self._writer.call(self, is_urgent=False)

    def commit(self, waiter: Waiter) -> None:
        """Call `waiter` once all that was put is committed, or there is a `fault`."""
        with _lock:
            if self._writer and not self.fault:
                self.waiters.append(waiter)
                self._writer.call(self, is_urgent=True)
                return
        waiter()

    def close(self, ending: tuple[str, str] | None) -> Future[None]:
        """With no `ending`, the run never started, and leaves nothing. After a fault, this tries once more."""
        with _lock:
            self.ending, self.is_abandoned = ending, ending is None
            if self._writer:
                self._writer.call(self, is_urgent=True)
        return self.closed


class _Writer:
    """`_lock` guards its fields, and those of its outboxes."""

    def __init__(self, key: tuple[int, Path]) -> None:
        self.outboxes: set[Outbox] = set()
        self._key = key
        self._due: dict[Outbox, None] = {}
        self._wake = threading.Condition(_lock)
        self._is_urgent = self._is_asleep = False
        self._renew_at = time.monotonic() + RENEWAL_SECONDS
        self._database: Database | None = None
        threading.Thread(target=self._work, name="agent-utilities-store", daemon=True).start()

    def call(self, outbox: Outbox, *, is_urgent: bool) -> None:
        if outbox in self.outboxes:
            self._due[outbox] = None
            self._is_urgent |= is_urgent
            if is_urgent or self._is_asleep:
                self._wake.notify()

    def _work(self) -> None:
        while due := self._wait_for_work():
            for outbox in due:
                if not outbox.opened.done():
                    self._begin(outbox)
                elif outbox.is_abandoned:
                    self._abandon(outbox)
            self._commit([it for it in due if it in self.outboxes and not it.is_abandoned])

    def _wait_for_work(self) -> list[Outbox]:
        """Empty when the last run has left."""
        with _lock:
            if not self.outboxes:
                del _writers[self._key]
            elif not self._is_urgent:
                self._wake.wait(_LINGER_SECONDS)
            while self.outboxes:
                if (rest := self._renew_at - time.monotonic()) <= 0:
                    self._due |= dict.fromkeys(it for it in self.outboxes if not it.fault)
                    self._renew_at = time.monotonic() + (rest := RENEWAL_SECONDS)
                if self._due:
                    break
                self._is_asleep = True
                self._wake.wait(rest)
            due, self._due, self._is_urgent, self._is_asleep = list(self._due), {}, False, False
        return due

    def _begin(self, outbox: Outbox) -> None:
        try:
            with as_callers_mistake(outbox.path):
                self._database = self._database or open_store(outbox.path, "write" if outbox.run.resumes else "create")
                batch, now = _batch_of(outbox), time.time()
                with self._database.transaction():
                    runs.begin(self._database, outbox.run)
                    runs.append(self._database, batch)
        except Exception as error:
            self._release(outbox)
            outbox.opened.set_exception(error)
            return
        self._committed(outbox, batch, now)
        outbox.opened.set_result(None)
        if outbox.is_abandoned:
            self._abandon(outbox)

    def _abandon(self, outbox: Outbox) -> None:
        assert self._database is not None
        try:
            with self._database.transaction():
                runs.erase(self._database, outbox.run.id)
        except Exception:
            pass  # Its lease will lapse.
        self._release(outbox)

    def _commit(self, outboxes: list[Outbox]) -> None:
        if not outboxes:
            return
        assert self._database is not None
        with _lock:
            waiters = [list(it.waiters) for it in outboxes]
        batches, now = [_batch_of(it) for it in outboxes], time.time()
        try:
            with self._database.transaction():
                is_ours = [runs.append(self._database, batch) for batch in batches]
        except Exception as error:
            is_busy = isinstance(error, DatabaseError) and error.is_busy
            if len(outboxes) > 1 and not is_busy:  # One run's entry must not stop the others.
                for outbox in outboxes:
                    self._commit([outbox])
                return
            for outbox, batch in zip(outboxes, batches, strict=True):
                self._failed(outbox, batch, f"The store {self._database.name!r} could not be written: {error}.")
            return
        for outbox, batch, waiting, was_ours in zip(outboxes, batches, waiters, is_ours, strict=True):
            if was_ours:
                self._committed(outbox, batch, now, waiting)
            else:
                self._failed(outbox, batch, "The run's lease lapsed, and it has been resumed elsewhere or deleted.")

    def _committed(self, outbox: Outbox, batch: Batch, at: float, waiters: list[Waiter] | None = None) -> None:
        with _lock:
            del outbox.journal[: len(batch.journal)], outbox.audit[: len(batch.audit)]
            del outbox.waiters[: len(waiters or ())]
            outbox.renewed_at = at
        if batch.audit:
            outbox.on_audit(*batch.audit[-1])
        for waiter in waiters or ():
            waiter()
        if batch.ending:
            self._release(outbox)

    def _failed(self, outbox: Outbox, batch: Batch, fault: str) -> None:
        outbox.on_fault(fault)
        with _lock:
            outbox.fault = outbox.fault or fault
            waiters, outbox.waiters = outbox.waiters, []
        for waiter in waiters:
            waiter()
        if batch.ending:
            self._release(outbox)

    def _release(self, outbox: Outbox) -> None:
        with _lock:
            self.outboxes.discard(outbox)
            self._due.pop(outbox, None)
            outbox._writer = None
            waiters, is_last = outbox.waiters, not self.outboxes
        if is_last and self._database:  # First, so that a caller who copies the file then gets it whole.
            self._database.close()
            self._database = None
        for waiter in waiters:
            waiter()
        outbox.closed.set_result(None)


def _batch_of(outbox: Outbox) -> Batch:
    with _lock:
        return Batch(outbox.run.id, outbox.run.holder, list(outbox.journal), list(outbox.audit), outbox.ending)


def wait_for_endings(path: Path | None = None, seconds: float | None = None) -> None:
    """A run that met its deadline can return before its last commit."""
    with _lock:
        ours = [writer for (pid, of), writer in _writers.items() if pid == os.getpid() and path in (None, of)]
        endings = [it.closed for writer in ours for it in writer.outboxes if it.ending or it.is_abandoned]
    wait(endings, seconds)


atexit.register(wait_for_endings, seconds=_WAIT_AT_EXIT_SECONDS)
