"""Keeps a run's entries in order while large values among them are encoded in a thread."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from agent_utilities.store.codec.snapshots import Snapshot
from agent_utilities.store.journal import Entry, entry_of_large
from agent_utilities.store.outbox import Outbox, Waiter
from agent_utilities.store.sql.runs import Batch, Ending
from agent_utilities.store.writer import open_outbox


class Backlog:
    """Does actions in the order given: at once, unless a slow one is ahead. It is safe to call from any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._actions: deque[Callable[[], object]] = deque()

    def add(self, action: Callable[[], object], *, is_slow: bool = False) -> None:
        with self._lock:
            if not (self._actions or is_slow):
                action()
                return
            self._actions.append(action)
            if len(self._actions) == 1:
                threading.Thread(target=self._work, name="agent-utilities-encoder", daemon=True).start()

    def _work(self) -> None:
        while True:
            self._actions[0]()
            with self._lock:
                self._actions.popleft()
                if not self._actions:
                    return


@dataclass(eq=False)
class OrderedOutbox(Outbox):
    """An outbox that also takes large values. All that follows one waits for it, so a commit covers it too."""

    _backlog: Backlog = field(default_factory=Backlog)
    _has_all: bool = False
    """Whether it is closing, and nothing of it is in the backlog."""

    def open(self) -> Future[None]:
        """Begin the run in the store with all that was put, and return a future that is done once it is there."""
        self._backlog.add(partial(open_outbox, self))
        return self.opened

    def put(self, journal: list[tuple[int, Entry]], audit: list[tuple[int, str]]) -> None:
        self._backlog.add(partial(super().put, journal, audit))

    def put_large(self, number: int, id: str, snapshot: Snapshot) -> None:
        """Queue a large value, which is to be the journal's entry with this number."""
        self._backlog.add(partial(self._encode, number, id, snapshot), is_slow=True)

    def commit(self, waiter: Waiter) -> None:
        self._backlog.add(partial(super().commit, waiter))

    def close(self, ending: Ending | None) -> Future[None]:
        # It counts as closing from now, so that a reader, or the process's exit, waits for its end.
        self.ending, self.is_closing = ending, True
        self._backlog.add(partial(self._close, ending))
        return self.closed

    def batch(self) -> Batch:
        has_all, batch = self._has_all, super().batch()
        return replace(batch, is_last=False, ending=None) if batch.is_last and not has_all else batch

    def _close(self, ending: Ending | None) -> None:
        self._has_all = True
        super().close(ending)

    def _encode(self, number: int, id: str, snapshot: Snapshot) -> None:
        with _turn_to_encode(os.getpid()):
            entry = entry_of_large(id, snapshot)
        super().put([(number, entry)], [])


@functools.cache
def _turn_to_encode(process: int) -> threading.Lock:
    """Return the lock that has a process encode one value at a time. More would only take memory, and slow its loop."""
    return threading.Lock()
