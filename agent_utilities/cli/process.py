"""What the commands change about their own process: its output, its signals and its interpreter."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress


@contextmanager
def only_to_standard_error() -> Iterator[None]:
    """Send standard output to standard error: what a user's code or its subprocesses print is not the answer."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def cancel_on(*names: str) -> None:
    """Cancel the current task on these signals, as asyncio does on Ctrl-C."""
    task = asyncio.current_task()
    assert task is not None
    with suppress(NotImplementedError, RuntimeError):  # On Windows, or outside the main thread.
        for number in (getattr(signal, name) for name in names):
            if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup, it is to be ignored.
                task.get_loop().add_signal_handler(number, task.cancel)


def tune_for_many_runs() -> None:
    """Tune the garbage collector and thread switching for a server or a worker."""
    gc.freeze()  # Each full collection would go through all that was imported, and delay every deadline.
    sys.setswitchinterval(0.0005)  # The store's thread needs the interpreter back from a busy loop after every row.
