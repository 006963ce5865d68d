"""Gives an async transport of httpx or httpx2 separate connections for each event loop.

A connection works only on the loop that opened it, but one SDK client serves runs on any number of loops. Neither
library has a public way to reach a transport's pool, or to make an empty pool with another's settings.
"""

import asyncio
import copy
from contextlib import suppress
from typing import Any

from agent_utilities.budget.threads import running_loop

_STATE = ("_connections", "_requests")


def keep_loops_apart(transport: Any) -> None:
    """Have `transport` keep a pool for each event loop from now on. One of an unknown make is left alone."""
    pool = getattr(transport, "_pool", None)
    if not isinstance(pool, _PoolPerLoop) and all(isinstance(getattr(pool, it, None), list) for it in _STATE):
        transport._pool = _PoolPerLoop(pool)


class _PoolPerLoop:
    """Stands in for an httpcore pool, and sends through a copy of it for the running event loop."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._copies: dict[asyncio.AbstractEventLoop | None, Any] = {}

    async def handle_async_request(self, request: Any) -> Any:
        if (pool := self._copies.get(loop := running_loop())) is None:
            for closed in [it for it in list(self._copies) if it and it.is_closed()]:
                self._copies.pop(closed, None)
            pool = self._copies[loop] = copy.copy(self._original)
            vars(pool).update({name: [] for name in _STATE})
        return await pool.handle_async_request(request)

    async def aclose(self) -> None:
        """Close this loop's connections. Those of other loops close once nothing uses them."""
        copies, self._copies = self._copies, {}
        if pool := copies.get(running_loop()):
            await pool.aclose()
        with suppress(RuntimeError):  # What it opened before any run may be on a loop that has closed.
            await self._original.aclose()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
