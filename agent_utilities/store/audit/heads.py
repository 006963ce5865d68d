"""Hands the audit log's head to the user's hook as it moves."""

import asyncio
import contextvars
import logging
from contextlib import suppress

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.budget.threads import call
from agent_utilities.store.audit.chain import hash_in
from agent_utilities.store.audit.definition import HeadHook

logger = logging.getLogger("agent_utilities")


class Heads:
    """One call at a time, with the latest head. So a slow hook skips heads, and never holds the run up."""

    def __init__(self, run_id: str, hook: HeadHook | None) -> None:
        self._run_id, self._hook = run_id, hook
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._latest: tuple[int, str] | None = None
        self._shipped: tuple[int, str] | None = None
        self._shipping: asyncio.Task[None] | None = None

    @property
    def committed(self) -> str | None:
        return hash_in(self._latest[1]) if self._latest else None

    def move(self, seq: int, line: str) -> None:
        """From the writer's thread."""
        self._latest = seq, line
        if self._hook is not None:
            with suppress(RuntimeError):  # The run's loop has closed.
                self._loop.call_soon_threadsafe(self._start, context=self._context)

    async def finish(self, seconds: float) -> None:
        if self._hook is not None:
            self._start()
        if self._shipping and not (await asyncio.wait([self._shipping], timeout=seconds))[0]:
            logger.warning("on_head did not return in time, so run %s may not have shipped its head", self._run_id)
            await cancel_and_wait([self._shipping], grace_seconds=0)

    def _start(self) -> None:
        if self._latest != self._shipped and (self._shipping is None or self._shipping.done()):
            self._shipping = self._loop.create_task(self._ship(), context=self._context.copy())

    async def _ship(self) -> None:
        while self._hook is not None and self._latest and self._latest != self._shipped:
            seq, line = self._shipped = self._latest
            try:
                await call(self._hook, self._run_id, seq, hash_in(line))
            except Exception:
                logger.warning("on_head failed for record %d of run %s", seq, self._run_id, exc_info=True)
