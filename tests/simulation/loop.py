"""An event loop on a virtual clock that repeats exactly, although the store has threads of its own.

What a thread posts is kept back until the loop has nothing else to do and every thread is parked. So a commit takes no
virtual time, and is always heard of at the same point.
"""

import asyncio
import gc
import selectors
import sys
import threading
import time

_MOST_ROUNDS = 200_000


class Stuck(Exception):
    pass


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._now, self._rounds, self._posted = 0.0, 0, []
        self._other_threads = set(threading.enumerate())
        selector = selectors.SelectSelector()
        selector.select = self._wait
        super().__init__(selector)

    def time(self):
        return self._now

    def call_soon_threadsafe(self, callback, *args, context=None):
        if threading.current_thread() in self._other_threads:
            return self.call_soon(callback, *args, context=context)
        return self._posted.append((callback, args, context))

    def _wait(self, timeout):
        self._rounds += 1
        if self._rounds > _MOST_ROUNDS:
            self._rounds = 0
            raise Stuck("The event loop is going round without end.")
        if timeout == 0:
            return []
        while not _are_parked(set(threading.enumerate()) - self._other_threads):
            time.sleep(0.0001)
        posted, self._posted = self._posted, []
        for callback, args, context in posted:
            self.call_soon(callback, *args, context=context)
        if not posted:
            if timeout is None:
                raise Stuck("Every task is waiting, and no timer is set.")
            self._now += timeout
        return []


def _are_parked(threads):
    """Each waits on a condition that nobody has notified. Only the standard library's frames are read."""
    gc.disable()  # A collection could let a thread leave the frame whose locals are being read, which crashes CPython.
    try:
        return _are_all_waiting(threads, sys._current_frames())
    finally:
        gc.enable()


def _are_all_waiting(threads, frames):
    for thread in threads:
        frame = frames.get(thread.ident)
        if frame is None or frame.f_code is not threading.Condition.wait.__code__:
            return False
        if frame.f_locals.get("waiter") not in frame.f_locals["self"]._waiters:
            return False
    return True
