"""The event loops that blocking calls borrow."""

import asyncio
import atexit
import contextvars
import functools
import heapq
import itertools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agent_utilities.budget.threads import LastingLoop, cancel_tasks, close_without_waiting, in_a_free_thread

T = TypeVar("T")

_MOST_IDLE_LOOPS = 32  # Each has a few file descriptors, and its clients' connections.
_BLOCKED_AFTER_SECONDS = 1
_WAIT_AT_EXIT_SECONDS = 0.1


class LoopPool:
    """Lends event loops to blocking calls, and keeps them open, since an async client works only on its first loop.

    A call runs in its own thread, on the oldest loop that is free. So calls in turn get the same loop, and calls that
    overlap cannot hold each other up.
    """

    def __init__(self) -> None:
        self._ages = itertools.count()
        self._inherited: list[_PooledLoop] = []
        self._idle: list[_PooledLoop] = []
        self._lock = threading.Lock()
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` in this thread and in a copy of its context, and return its result. Ctrl-C cancels it."""
        pooled, has_ended = self._take(), False

        async def run_to_the_end() -> T:
            nonlocal has_ended
            try:
                return await work
            finally:
                has_ended = True

        try:
            return pooled.runner.run(run_to_the_end(), context=contextvars.copy_context())
        finally:
            if has_ended:
                self._give_back(pooled)
            else:  # A second Ctrl-C, or a signal's handler, broke into the loop and may have lost a callback.
                close_without_waiting(pooled.runner)

    def _take(self) -> "_PooledLoop":
        while True:
            with self._lock:
                pooled = heapq.heappop(self._idle) if self._idle else None
            if pooled is None:
                return _PooledLoop(next(self._ages))
            paused = pooled.pause()
            if wait([paused], _BLOCKED_AFTER_SECONDS).done:
                return pooled
            paused.add_done_callback(functools.partial(self._give_back, pooled))

    def _give_back(self, pooled: "_PooledLoop", *_: object) -> None:
        with self._lock:
            if has_room := len(self._idle) < _MOST_IDLE_LOOPS:
                pooled.go_on()
                heapq.heappush(self._idle, pooled)
        if not has_room:
            close_without_waiting(pooled.runner)

    def _start_afresh(self) -> None:
        self._inherited += self._idle  # If they were collected, their tasks would clean up what is the parent's.
        self._idle, self._lock = [], threading.Lock()

    def _close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for pooled in idle:
            if pooled.has_tasks:
                cancel_tasks(pooled.runner.get_loop(), _WAIT_AT_EXIT_SECONDS)
            else:
                pooled.runner.get_loop().close()


def _new_runner() -> asyncio.Runner:
    runner = asyncio.Runner(loop_factory=LastingLoop)
    contextvars.Context().run(runner.get_loop)  # Or it would keep its first caller's context alive.
    return runner


@dataclass(order=True)
class _PooledLoop:
    """A pool's event loop. Between calls, a thread runs the tasks that are left on it, such as a client's own."""

    age: int
    runner: asyncio.Runner = field(default_factory=_new_runner, compare=False)
    _between_calls: tuple[asyncio.Future[None], Future[None]] | None = field(default=None, compare=False)

    @property
    def has_tasks(self) -> bool:
        return self._between_calls is not None

    def go_on(self) -> None:
        """Have a thread run the loop until `pause`, if it has any tasks."""
        loop = self.runner.get_loop()
        if asyncio.all_tasks(loop):
            is_wanted = loop.create_future()
            self._between_calls = is_wanted, in_a_free_thread(lambda: loop.run_until_complete(is_wanted))

    def pause(self) -> Future[None]:
        """Ask for the loop, and return a future that is done once no thread is running it."""
        if self._between_calls is None:
            paused: Future[None] = Future()
            paused.set_result(None)
            return paused
        (is_wanted, paused), self._between_calls = self._between_calls, None
        self.runner.get_loop().call_soon_threadsafe(is_wanted.set_result, None)
        return paused
