"""The thread that writes to a store, so that no event loop waits on a disk or a network.

A process has one for each store that it has live runs in. It commits what all those runs have queued in one
transaction, and renews their leases even while their event loops are blocked.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from agent_utilities.budget.threads import new_alarm
from agent_utilities.store.journal import Entry
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Busy, Database, Missing, Unreachable
from agent_utilities.store.sql.opening import as_callers_mistake, open_store
from agent_utilities.store.sql.runs import LEASE_SECONDS, RENEWAL_SECONDS, Batch, Ending, NewRun, Takeover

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
    writer: "_Writer | None" = None

    @property
    def holds_lease(self) -> bool:
        """Whether the run's lease holds, with time to spare for a call to leave."""
        return time.time() - self.renewed_at < LEASE_SECONDS / 2

    @property
    def is_abandoned(self) -> bool:
        """Whether a new run was closed with no ending, and so is to be erased."""
        return self.is_closing and self.ending is None and isinstance(self.start, NewRun)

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
        """Call `waiter` once all that was put is committed, or there is a `fault`."""
        with lock:
            if self.writer and not self.fault:
                self.waiters.append(waiter)
                self.writer.wake(self, is_urgent=True)
                return
        waiter()

    def close(self, ending: Ending | None) -> Future[None]:
        """Ask for the run's last commit, and return a future that is done once the writer has let the run go.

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


T = TypeVar("T")

# After a commit, how long what nobody waits for can wait for something that somebody does.
_LINGER_SECONDS = 0.002
_WAIT_AT_EXIT_SECONDS = 5
_OUTAGE_SECONDS, _RECONNECT_SECONDS = 30, 0.2
_ASK_AGAIN_SECONDS = 0.03

_writers: dict[tuple[int, Address], "_Writer"] = {}


def open_outbox(outbox: Outbox) -> Future[None]:
    """Give an outbox to its store's writer, and return a future that is done once its run is in the store."""
    with lock:
        key = (os.getpid(), outbox.address)  # A forked child has none of its parent's threads.
        writer = outbox.writer = _writers[key] = _writers.get(key) or _Writer(key)
        writer.outboxes.add(outbox)
        writer.wake(outbox, is_urgent=True)
    return outbox.opened


class _Writer:
    """The thread that commits this process's outboxes to one store. It ends when the last of them closes."""

    def __init__(self, key: tuple[int, Address]) -> None:
        self.outboxes: set[Outbox] = set()
        self._key = key
        self._due: dict[Outbox, None] = {}
        self._alarm = threading.Condition(lock)
        self._is_urgent = self._is_asleep = False
        self._renew_at = time.monotonic() + RENEWAL_SECONDS
        self._queued: set[Outbox] = set()
        """The outboxes with a call that waits for its tenant's quota, and has to ask again."""
        self._ask_at = 0.0
        self._database: Database | None = None
        self._lost_at: float | None = None
        self._in_doubt: set[Outbox] = set()
        """The outboxes whose last commit may have been made, though it failed."""
        threading.Thread(target=self._work, name="agent-utilities-store", daemon=True).start()

    def wake(self, outbox: Outbox, *, is_urgent: bool) -> None:
        """Mark an outbox as due for a commit. Call it with `lock` held."""
        if outbox in self.outboxes:
            self._due[outbox] = None
            self._is_urgent |= is_urgent
            if is_urgent or self._is_asleep:
                self._alarm.notify()

    def _work(self) -> None:
        while due := self._wait_for_work():
            for outbox in due:
                if not outbox.opened.done():
                    self._begin(outbox)
                elif outbox.is_abandoned:
                    self._abandon(outbox)
            self._commit([it for it in due if it in self.outboxes and not it.is_abandoned])

    def _wait_for_work(self) -> list[Outbox]:
        """Wait until some outboxes are due, and return them. The list is empty when the last run has left."""
        with lock:
            if not self.outboxes:
                del _writers[self._key]
            elif not self._is_urgent:
                self._alarm.wait(_LINGER_SECONDS)
            while self.outboxes:
                now = time.monotonic()
                if now >= self._renew_at:
                    self._due |= dict.fromkeys(it for it in self.outboxes if not it.fault)
                    self._renew_at = now + RENEWAL_SECONDS
                if self._queued and now >= self._ask_at:
                    self._due |= dict.fromkeys(self._queued & self.outboxes)
                    self._queued.clear()
                if self._due:
                    break
                self._is_asleep = True
                self._alarm.wait((min(self._renew_at, self._ask_at) if self._queued else self._renew_at) - now)
            due, self._due, self._is_urgent, self._is_asleep = list(self._due), {}, False, False
        return due

    def _begin(self, outbox: Outbox) -> None:
        start, batch = outbox.start, outbox.batch()

        def begin(database: Database) -> bool:
            if isinstance(start, Takeover):
                runs.take_over(database, start)
            else:
                runs.begin(database, start)
            if outbox.participant:
                outbox.participant.check(database)
            return runs.append(database, [batch], may_repeat=outbox in self._in_doubt).get(outbox.holder, False)

        try:
            with as_callers_mistake(outbox.address):
                self._database = self._database or _opened_for(outbox)
                is_cancelled, began_at = self._transact([outbox], begin)
        except Exception as error:
            self._release(outbox)
            outbox.opened.set_exception(error)
            return
        if is_cancelled:
            outbox.cancelled.set_result(None)
        outbox.opened.set_result(None)
        if outbox.is_abandoned:
            self._abandon(outbox)
        else:
            self._committed(outbox, batch, began_at, [])

    def _abandon(self, outbox: Outbox) -> None:
        with suppress(Exception):  # Its lease will lapse.
            self._transact([outbox], lambda database: runs.erase(database, outbox.run_id))
        self._release(outbox)

    def _commit(self, outboxes: list[Outbox]) -> None:
        if not outboxes:
            return
        with lock:
            waiters = [list(it.waiters) for it in outboxes]
        batches = [it.batch() for it in outboxes]
        outstanding = {it: sent for it in outboxes if it.participant and (sent := it.participant.outstanding())}

        def commit(database: Database) -> tuple[dict[str, bool], Any]:
            may_repeat = not self._in_doubt.isdisjoint(outboxes)
            holders = runs.append(database, batches, may_repeat=may_repeat)
            ours = [it for it in outstanding if it.holder in holders]
            if not (participant := ours[0].participant if ours else None):
                return holders, None
            return holders, participant.apply(database, [outstanding[it] for it in ours], may_repeat=may_repeat)

        try:
            (holders, answers), began_at = self._transact(outboxes, commit)
        except Exception as error:
            if len(outboxes) > 1 and not isinstance(error, Busy | Unreachable):
                for outbox in outboxes:  # One run's entry must not stop the others.
                    self._commit([outbox])
                return
            for outbox, batch in zip(outboxes, batches, strict=True):
                self._failed(outbox, batch, f"The store {str(outbox.address)!r} could not be written: {error}.")
            return
        for outbox, batch, waiting in zip(outboxes, batches, waiters, strict=True):
            if outbox.holder not in holders:
                self._failed(outbox, batch, "The run's lease lapsed, and it has been resumed elsewhere or deleted.")
                continue
            if holders[outbox.holder] and not outbox.cancelled.done():
                outbox.cancelled.set_result(None)
            if (
                outbox.participant
                and outbox in outstanding
                and outbox.participant.deliver(outstanding[outbox], answers)
            ):
                self._ask_again(outbox, time.time() - began_at)
            self._committed(outbox, batch, began_at, waiting)

    def _transact(self, outboxes: list[Outbox], work: Callable[[Database], T]) -> tuple[T, float]:
        """Do `work` in a transaction, and return its result and when the transaction began.

        It rides out a restart of the database, while the runs wait.
        """
        assert self._database is not None
        while True:
            began_at, tried_at = time.time(), time.monotonic()
            try:
                with self._database.transaction():
                    result = work(self._database)
            except Unreachable:
                self._in_doubt.update(outboxes)
                if self._lost_at and time.monotonic() - self._lost_at > _OUTAGE_SECONDS:
                    raise
                self._lost_at = self._lost_at or tried_at  # It gets a second try, however long this one took.
                time.sleep(_RECONNECT_SECONDS)
            else:
                self._lost_at = None
                self._in_doubt.difference_update(outboxes)
                return result, began_at

    def _ask_again(self, outbox: Outbox, seconds_taken: float) -> None:
        with lock:
            if not self._queued:  # The longer the queue, the less often, so that asking leaves room for settling.
                self._ask_at = time.monotonic() + min(max(_ASK_AGAIN_SECONDS, 10 * seconds_taken), RENEWAL_SECONDS)
            self._queued.add(outbox)

    def _committed(self, outbox: Outbox, batch: Batch, at: float, waiters: list[Waiter]) -> None:
        with lock:
            del outbox.journal[: len(batch.journal)], outbox.audit[: len(batch.audit)]
            del outbox.events[: len(batch.events)], outbox.waiters[: len(waiters)]
            outbox.renewed_at = at
        if batch.audit:
            outbox.on_audit(*batch.audit[-1])
        for waiter in waiters:
            waiter()
        if batch.is_last:
            self._release(outbox)

    def _failed(self, outbox: Outbox, batch: Batch, fault: str) -> None:
        outbox.on_fault(fault)
        with lock:
            outbox.fault = outbox.fault or fault
            waiters, outbox.waiters = outbox.waiters, []
        for waiter in waiters:
            waiter()
        if batch.is_last:
            self._release(outbox)

    def _release(self, outbox: Outbox) -> None:
        with lock:
            self.outboxes.discard(outbox)
            self._due.pop(outbox, None)
            outbox.writer = None
            waiters, is_last = outbox.waiters, not self.outboxes
        self._in_doubt.discard(outbox)
        if is_last and self._database:  # First, so that a caller who copies the file then gets it whole.
            self._database.close()
            self._database = None
        for waiter in waiters:
            waiter()
        outbox.closed.set_result(None)


def _opened_for(outbox: Outbox) -> Database:
    is_first = isinstance(outbox.start, NewRun) and not outbox.start.resumes
    try:
        return open_store(outbox.address, "create" if is_first and not outbox.participant else "write")
    except Missing:
        if is_first and outbox.participant:
            outbox.participant.check(None)
        raise


def renew_now(address: Address, run_id: str) -> None:
    """Have a run's lease renewed at once, if this process holds it, so that it finds out that it is cancelled."""
    with lock:
        if writer := _writers.get((os.getpid(), address)):
            for outbox in (it for it in writer.outboxes if it.run_id == run_id):
                writer.wake(outbox, is_urgent=True)


def wait_for_endings(address: Address | None = None, seconds: float | None = None) -> None:
    """Wait for the last commits of this process's closing runs. One that met its deadline can return before that."""
    with lock:
        ours = [writer for (pid, of), writer in _writers.items() if pid == os.getpid() and address in (None, of)]
        endings = [it.closed for writer in ours for it in writer.outboxes if it.is_closing]
    wait(endings, seconds)


atexit.register(wait_for_endings, seconds=_WAIT_AT_EXIT_SECONDS)
