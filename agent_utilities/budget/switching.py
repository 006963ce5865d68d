"""Gets the event loop the interpreter back promptly near a deadline, although threads are computing.

The loop lets go of the interpreter at each of its iterations, and to start a thread. It then waits Python's switch
interval of 5 ms for each thread that is busy. Ending a run takes a dozen iterations, so eight busy `def` steps would
make it half a second late.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_INTERVAL_SECONDS = 0.0002
_SECONDS_AHEAD = 2  # The loop may be slow to get to it.


class _ShortInterval:
    """Keeps the process's switch interval short for as long as any run is inside."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._usual = self._short = 0.0

    def __enter__(self) -> None:
        with self._lock:
            self._runs += 1
            if self._runs == 1:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, _INTERVAL_SECONDS))
                self._short = sys.getswitchinterval()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._runs -= 1
            if self._runs == 0 and sys.getswitchinterval() == self._short:  # Otherwise the program has set its own.
                sys.setswitchinterval(self._usual)


_SHORT_INTERVAL = _ShortInterval()


@contextmanager
def short_switch_interval(seconds_left: float | None) -> Iterator[None]:
    """Shorten the switch interval, from just before a deadline until the block ends."""
    with ExitStack() as stack:
        if seconds_left is not None:
            loop = asyncio.get_running_loop()
            stack.callback(loop.call_later(seconds_left - _SECONDS_AHEAD, stack.enter_context, _SHORT_INTERVAL).cancel)
        yield
