"""Threads and event loops that cannot delay a deadline or the process's exit."""

import asyncio
import contextvars
import functools
import inspect
import os
import selectors
import sys
import threading
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreads(ThreadPoolExecutor):
    """Runs each call in a new daemon thread, in the caller's context. A pool's threads would be joined at exit.

    It is a `ThreadPoolExecutor` only because an event loop takes no other as its default.
    """

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(fn(*args, **kwargs))
            except StopIteration as error:  # An asyncio future cannot carry it, and would never finish.
                future.set_exception(RuntimeError(f"The function raised {error!r}."))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
        return future


THREADS = DaemonThreads()


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, `def` or `async def`, without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    result = await asyncio.wrap_future(THREADS.submit(function, *args))
    return await result if inspect.isawaitable(result) else result


if sys.platform == "win32":
    _PlatformLoop = asyncio.ProactorEventLoop
else:

    class _PlatformLoop(asyncio.SelectorEventLoop):
        def __init__(self) -> None:
            # A forked child would share an epoll set with its parent, and empty it by closing its own copies.
            super().__init__(selectors.PollSelector())


class LastingLoop(_PlatformLoop):
    """An event loop that outlasts the call that made it, and that any thread can wake."""

    def __init__(self) -> None:
        contextvars.Context().run(super().__init__)  # Or it would keep its maker's context alive, and so a run.
        self.set_default_executor(DaemonThreads())

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        """Schedule a callback from any thread, as when a run on another loop frees an agent's `max_concurrency`."""
        schedule = super().call_soon if running_loop() is self else self.call_soon_threadsafe
        return schedule(callback, *args, context=context)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a new event loop, like `asyncio.run`, but without waiting for what outlived a deadline."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    runner.get_loop().set_default_executor(DaemonThreads())
    try:
        return runner.run(work)
    finally:
        close_without_waiting(runner)


def close_without_waiting(runner: asyncio.Runner) -> None:
    """Cancel what is left on a runner's loop and close it, in another thread if that could take time."""
    if asyncio.all_tasks(runner.get_loop()):
        in_a_free_thread(runner.close)
    else:
        runner.close()


def in_a_free_thread(function: Callable[[], None]) -> Future[None]:
    """Call `function` in a daemon thread that belongs to no run."""
    return contextvars.Context().run(THREADS.submit, function)


def run_on_a_spare_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a background event loop, and block this thread until it is done.

    The work must never block that loop. One loop serves all, since each takes three file descriptors.
    """
    return asyncio.run_coroutine_threadsafe(work, background_loop("spare")).result()


def background_loop(name: str) -> asyncio.AbstractEventLoop:
    """Return this process's event loop of that name, which a daemon thread runs from now on."""
    return _background_loop(name, os.getpid())


@functools.cache
def _background_loop(name: str, process: int) -> asyncio.AbstractEventLoop:
    loop, is_running = LastingLoop(), threading.Event()
    loop.call_soon(is_running.set, context=contextvars.Context())
    thread = threading.Thread(target=loop.run_forever, name=f"agent-utilities-{name}-loop", daemon=True)
    contextvars.Context().run(thread.start)
    is_running.wait()
    return loop


def cancel_tasks(loop: asyncio.AbstractEventLoop, seconds: float) -> None:
    """Cancel the tasks of a loop that another thread runs, and wait up to `seconds` for them to end."""

    async def cancel() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    with suppress(TimeoutError):
        asyncio.run_coroutine_threadsafe(cancel(), loop).result(seconds)


def running_loop() -> asyncio.AbstractEventLoop | None:
    """Return this thread's running event loop, or None."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def task_or_thread() -> Hashable:
    """Return the current task, or the current thread if it has none."""
    return (running_loop() and asyncio.current_task()) or threading.current_thread()


def run_without_a_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run, in this thread, a coroutine that blocks where it has to wait. So sync and async callers can share it."""
    try:
        work.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError(f"{work!r} waits for an event loop.")


def new_alarm() -> Future[None]:
    """Return a future that any thread can wait for, and that a waiter's cancellation leaves alone."""
    alarm: Future[None] = Future()
    alarm.set_running_or_notify_cancel()
    return alarm
