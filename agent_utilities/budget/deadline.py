"""Keeps a deadline even against work that ignores cancellation."""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

import anyio

from agent_utilities.budget.ledger import Ledger

T = TypeVar("T")

# How long cancelled work gets to unwind before it is left to finish by itself.
_GRACE_AT_DEADLINE_SECONDS = 0.05
_GRACE_ON_CANCEL_SECONDS = 0.5
_GRACE_TO_END_SECONDS = 1.5

# The event loop keeps only weak references to tasks.
_abandoned: set[asyncio.Task[Any]] = set()


async def run_to_deadline(work: Coroutine[Any, Any, T], ledger: Ledger) -> T | None:
    """Run `work`, close `ledger`, and return the work's result.

    Return None if the deadline came first; the ledger then has the stop.
    """
    task = asyncio.create_task(work)
    try:
        # Linux lets a long wait run over by a thousandth of its length, so stop short and wait again.
        while (left := ledger.seconds_left) is not None and left > 1 and not task.done():
            await asyncio.wait([task], timeout=left * 0.99)
        if not task.done():
            await asyncio.wait([task], timeout=left)
    except asyncio.CancelledError:
        ledger.shut()
        try:
            await cancel_and_wait([task], _GRACE_ON_CANCEL_SECONDS)
        finally:
            ledger.close()
        raise
    try:
        if not task.done():
            ledger.expire()
            await cancel_and_wait([task], _GRACE_AT_DEADLINE_SECONDS)
            if not task.done() or task.cancelled():
                return None
        return task.result()
    finally:
        ledger.close()


async def to_its_end(work: Coroutine[Any, Any, T]) -> T:
    """Await work that must not be left half done. A cancellation is passed on after it, or after a short wait."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        _keep(task)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([task], timeout=_GRACE_TO_END_SECONDS)
        raise


async def unless(work: Coroutine[Any, Any, T], *ends: Coroutine[Any, Any, Any]) -> T | None:
    """Return the result of `work`. If one of `ends` comes first, cancel it, wait for it to unwind, and return None."""
    task = asyncio.create_task(work)
    tasks = [task, *map(asyncio.create_task, ends)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait([it for it in tasks if not it.done()])
    return None if task.cancelled() else task.result()


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]], grace_seconds: float | None = None) -> None:
    """Cancel the tasks, and wait until they have ended or `grace_seconds` have passed."""
    for task in tasks:
        abandon(task)
    if tasks:
        with anyio.CancelScope(shield=True):  # A caller's anyio scope would cancel this wait too.
            await asyncio.wait(tasks, timeout=grace_seconds)


def abandon(task: asyncio.Task[Any]) -> None:
    """Cancel a task without waiting for it, and keep a reference to it until it ends."""
    task.cancel()
    _keep(task)


def _keep(task: asyncio.Task[Any]) -> None:
    _abandoned.add(task)
    task.add_done_callback(_forget)


def _forget(task: asyncio.Task[Any]) -> None:
    _abandoned.discard(task)
    if not task.cancelled():
        task.exception()  # Nobody is left to raise it to.
