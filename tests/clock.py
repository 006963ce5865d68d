"""An event loop whose clock jumps over idle time. For tests with no sockets and no threads."""

import asyncio
import selectors

import pytest


class _Jumping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise AssertionError("Deadlock: every task is waiting, and no timer is set.")
        self.now += timeout + (min(timeout / 1_000, 0.1) if timeout > 60 else 0)  # As Linux does to a long wait.
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Jumping()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def run_virtually(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)


def now():
    return asyncio.get_running_loop().time()


virtual_clock = pytest.mark.parametrize("anyio_backend", [("asyncio", {"loop_factory": VirtualLoop})], ids=["virtual"])
