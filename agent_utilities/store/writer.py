"""The thread that writes to a store, so that no event loop waits on a disk or a network.

A process has one for each store that it has live runs in. It commits what all those runs have queued in one
transaction, and renews their leases even while their event loops are blocked.

An outage, in which the store is out of reach, locked or read-only, fails no run. What is queued stays queued, however
long that takes and even if its run has ended, and is then committed unless the run has been taken over.
"""

import atexit
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from agent_utilities.store.outbox import Outbox, Waiter, lock
from agent_utilities.store.sql import outages, runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Busy, Database, Missing, Unreachable
from agent_utilities.store.sql.opening import as_callers_mistake, open_store
from agent_utilities.store.sql.runs import RENEWAL_SECONDS, Batch, NewRun, Takeover

logger = logging.getLogger("agent_utilities")

T = TypeVar("T")

# How long what nobody waits for can wait to share the commit of something that somebody does.
_LINGER_SECONDS = 0.01
_AT_ONCE = -math.inf
_WAIT_AT_EXIT_SECONDS = 5
# How much of an outage is waited out by a run that has yet to begin, and by work that is finished.
_PATIENCE_SECONDS = 30
_RECONNECT_SECONDS = 0.2
_ASK_AGAIN_SECONDS = 0.03

_writers: dict[tuple[int, Address], "_Writer"] = {}
_progress = threading.Condition(lock)
"""Notified when a writer lets a run go, or finds its store away."""


class _TooSoon(Exception):
    """Raised to put off a takeover, while the run's holder may be on its way back from an outage."""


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
        self.failed_at = -math.inf
        """When the last try that met an outage began."""
        self._key, self._address = key, key[1]
        self._due: dict[Outbox, None] = {}
        self._alarm = threading.Condition(lock)
        self._commit_at = self._wakes_at = math.inf
        self._renew_at = time.monotonic() + RENEWAL_SECONDS
        self._queued: set[Outbox] = set()
        """The outboxes that have to ask again: for a tenant's quota, or for a run that they would take over."""
        self._ask_at = math.inf
        self._database: Database | None = None
        self._lost_at: float | None = None
        """When the outage began, if there is one."""
        self._in_doubt: set[Outbox] = set()
        """The outboxes whose last commit may have been made, though it failed."""
        threading.Thread(target=self._work, name="agent-utilities-store", daemon=True).start()

    def wake(self, outbox: Outbox, *, is_urgent: bool) -> None:
        """Mark an outbox as due for a commit. Call it with `lock` held."""
        if outbox in self.outboxes:
            self._due[outbox] = None
            self._commit_at = _AT_ONCE if is_urgent else min(self._commit_at, time.monotonic() + _LINGER_SECONDS)
            if self._commit_at < self._wakes_at:
                self._alarm.notify()

    def _work(self) -> None:
        while due := self._wait_for_work():
            tried_at = time.monotonic()
            try:
                self._commit([it for it in due if it.opened.done()])
                for outbox in (it for it in due if not it.opened.done()):
                    self._begin(outbox)
            except (Busy, Unreachable) as error:
                self._wait_out(error, due, tried_at)

    def _wait_for_work(self) -> list[Outbox]:
        """Wait until some outboxes are due, and return them. The list is empty when the last run has left."""
        with lock:
            while self.outboxes:
                now = time.monotonic()
                if now >= self._renew_at:
                    self._due |= dict.fromkeys(it for it in self.outboxes if not it.fault)
                    self._commit_at, self._renew_at = now, now + RENEWAL_SECONDS
                if now >= self._ask_at:
                    self._due |= dict.fromkeys(self._queued & self.outboxes)
                    self._commit_at, self._ask_at = now, math.inf
                    self._queued.clear()
                if now >= self._commit_at:
                    due, self._due, self._commit_at = list(self._due), {}, math.inf
                    if due:
                        self._wakes_at = now + _LINGER_SECONDS  # More is likely soon, and then need not wake it.
                        return due
                unwoken = self._wakes_at if self._wakes_at > now else math.inf
                self._wakes_at = min(unwoken, self._commit_at, self._renew_at, self._ask_at)
                self._alarm.wait(self._wakes_at - now)
            del _writers[self._key]
        return []

    def _begin(self, outbox: Outbox) -> None:
        start, batch = outbox.start, outbox.batch()

        def begin(database: Database) -> bool:
            if isinstance(start, Takeover):
                runs.take_over(database, start)
            else:
                runs.begin(database, start)
            if time.monotonic() - tried_at > RENEWAL_SECONDS:  # It waited for a lock, as the holder may be doing.
                outages.note(self._address)
            if outbox.displaces_a_holder and outbox not in self._in_doubt and outages.is_recent(self._address):
                raise _TooSoon
            if outbox.participant:
                outbox.participant.check(database)
            return runs.append(database, [batch], may_repeat=outbox in self._in_doubt).get(outbox.holder, False)

        if batch.is_last:
            self._refuse(outbox, Unreachable("it did not answer in time"))
            return
        try:
            self._database = self._database or _opened_for(outbox)
            tried_at = time.monotonic()
            is_cancelled, began_at = self._transact([outbox], begin)
        except _TooSoon:
            self._ask_again(outbox, 0)
        except Exception as error:
            if self._database and isinstance(error, Busy | Unreachable):
                raise
            self._refuse(outbox, error)
        else:
            if is_cancelled:
                outbox.cancelled.set_result(None)
            self._committed(outbox, batch, began_at, [])
            outbox.opened.set_result(None)

    def _refuse(self, outbox: Outbox, error: Exception) -> None:
        """Tell a run that it has not begun. If it may be in the store after all, its last commit will undo that."""
        if outbox not in self._in_doubt:
            self._release(outbox)
        elif outbox.is_closing:
            outbox.wake_writer(is_urgent=True)
        try:
            with as_callers_mistake(self._address):
                raise error
        except Exception as mistake:
            outbox.opened.set_exception(mistake)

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
            for outbox, batch in zip(outboxes, batches, strict=True):
                if batch.is_last and not batch.ending and isinstance(outbox.start, NewRun) and batch.holder in holders:
                    runs.erase(database, batch.run_id)  # It never started.
            ours = [it for it in outstanding if it.holder in holders]
            if not (participant := ours[0].participant if ours else None):
                return holders, None
            return holders, participant.apply(database, [outstanding[it] for it in ours], may_repeat=may_repeat)

        try:
            (holders, answers), began_at = self._transact(outboxes, commit)
        except (Busy, Unreachable):
            raise
        except Exception as error:
            if len(outboxes) > 1:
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
        """Do `work` in a transaction, and return its result and when the transaction began."""
        assert self._database is not None
        began_at = time.time()
        with self._database.transaction():
            result = work(self._database)
            self._in_doubt.update(outboxes)
        self._in_doubt.difference_update(outboxes)
        if self._lost_at is not None:
            logger.info("The store %r is back after %.1f s", str(self._address), time.monotonic() - self._lost_at)
            self._lost_at = None
        return result, began_at

    def _wait_out(self, error: Exception, due: list[Outbox], tried_at: float) -> None:
        """Pause after a try that met an outage, and leave its outboxes due for the next."""
        outages.note(self._address)
        if self._lost_at is None:
            self._lost_at = tried_at
            logger.warning("The store %r is away, and its runs wait for it: %s", str(self._address), error)
        seconds = time.monotonic() - self._lost_at
        with lock:
            self._due |= dict.fromkeys(it for it in due if it in self.outboxes)
            self._commit_at, self.failed_at, outboxes = _AT_ONCE, tried_at, list(self.outboxes)
            _progress.notify_all()
        for outbox in outboxes if seconds > _PATIENCE_SECONDS else ():
            if outbox.opened.done():
                self._let_go_on(outbox)
            else:
                self._refuse(outbox, error)
        time.sleep(min(max(_RECONNECT_SECONDS, seconds / 30), RENEWAL_SECONDS))

    def _let_go_on(self, outbox: Outbox) -> None:
        """Stop a run's finished work and its result from waiting for a commit. All that it has queued is kept."""
        with lock:
            waiters, outbox.waiters, outbox.renewed_at = outbox.waiters, [], 0
        for waiter in waiters:
            waiter()
        if outbox.is_closing and not outbox.closed.done():
            outbox.closed.set_result(None)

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
        if batch.ending and not outbox.fault:  # Its caller may have had the result already.
            logger.warning("The end of run %s was not stored. %s", outbox.run_id, fault)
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
            is_last = self.outboxes == {outbox}
        if is_last and self._database:  # First, so that a caller who copies the file then gets it whole.
            self._database.close()
            self._database = None
        with lock:
            self.outboxes.discard(outbox)
            self._due.pop(outbox, None)
            outbox.writer, outbox.is_closing = None, True
            _progress.notify_all()
        self._in_doubt.discard(outbox)
        self._let_go_on(outbox)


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


def wait_for_endings(address: Address | None = None) -> None:
    """Wait for the last commits of this process's closing runs, unless one more try at them meets an outage.

    A run can return before its last commit, at its deadline or in an outage.
    """
    asked_at = time.monotonic()
    with lock:
        endings = _endings(address)
        _progress.wait_for(lambda: all(not it.writer or it.writer.failed_at >= asked_at for it in endings))


def _endings(address: Address | None = None) -> list[Outbox]:
    """List this process's runs that have ended and have yet to be committed. Call it with `lock` held."""
    ours = (writer for (pid, of), writer in _writers.items() if pid == os.getpid() and address in (None, of))
    return [it for writer in ours for it in writer.outboxes if it.is_closing]


@atexit.register
def _commit_before_exit() -> None:
    with lock:
        _progress.wait_for(lambda: not _endings(), _WAIT_AT_EXIT_SECONDS)
        lost = _endings()
    for outbox in (it for it in lost if it.ending):
        logger.warning("The end of run %s was never stored, so the store will take it to have died", outbox.run_id)
