"""Polls a store for the news of runs, on behalf of all the followers on one event loop."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from agent_utilities.budget.threads import call
from agent_utilities.context import detached
from agent_utilities.models.errors import StoreUnreachable, UnknownRun
from agent_utilities.store.sql import published, runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Database, marks
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.published import Cursor

_POLL_SECONDS, _OUTAGE_SECONDS = 0.05, 60
_EVENTS_AT_ONCE, _RUNS_AT_ONCE = 500, 400


@dataclass
class News:
    """What a store has of a run after a cursor."""

    events: list[tuple[int, str]]
    final_id: int | None
    """The id for the event with the result, if the run is over and these are the last before that."""
    may_come_back: bool = False
    """Whether it is over only by a lease that lapsed lately, as a live run's does while its store restarts."""

    @property
    def may_have_more(self) -> bool:
        """Whether more events may be in the store already."""
        return len(self.events) == _EVENTS_AT_ONCE


async def next_news(address: Address, cursor: Cursor, *, at_once: bool) -> News:
    """Wait until there are events after `cursor`, or its run is over. With `at_once`, look before the next poll."""
    key = asyncio.get_running_loop(), address
    if key not in _pollers:
        _pollers[key] = _Poller(address)
    if at_once:
        _pollers[key].hurry(cursor.run_id)
    return await _pollers[key].wait_for(cursor)


def wake_followers(address: Address, run_id: str) -> None:
    """Have this process's followers of a run look at it before their next poll. Any thread can call it."""
    for (loop, polled), poller in list(_pollers.items()):
        if polled == address:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(poller.hurry, run_id)


class _Poller:
    """Reads a store for one event loop's followers, in one transaction at a time, while any is waiting."""

    def __init__(self, address: Address) -> None:
        self._address, self._loop = address, asyncio.get_running_loop()
        self._waiting: dict[asyncio.Future[News], Cursor] = {}
        self._urgent: set[str] = set()
        """The runs to read before the next poll."""
        self._woken, self._reached_at = asyncio.Event(), self._loop.time()
        with detached():
            self._task = asyncio.create_task(self._work())

    def wait_for(self, cursor: Cursor) -> asyncio.Future[News]:
        news: asyncio.Future[News] = self._loop.create_future()
        self._waiting[news] = cursor
        if cursor.run_id in self._urgent:
            self._woken.set()
        return news

    def hurry(self, run_id: str) -> None:
        self._urgent.add(run_id)
        self._woken.set()

    async def _work(self) -> None:
        try:
            await self._poll()
        finally:
            del _pollers[self._loop, self._address]

    async def _poll(self) -> None:
        poll_at = self._loop.time()
        while waiting := {future: cursor for future, cursor in self._waiting.items() if not future.done()}:
            self._waiting = dict(waiting)
            self._woken.clear()
            if self._loop.time() >= poll_at:
                self._urgent.clear()
                await self._answer(waiting)
                poll_at = self._loop.time() + _POLL_SECONDS
            elif urgent := {future: cursor for future, cursor in waiting.items() if cursor.run_id in self._urgent}:
                self._urgent -= {cursor.run_id for cursor in urgent.values()}
                await self._answer(urgent)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(poll_at):
                    await self._woken.wait()

    async def _answer(self, asked: dict[asyncio.Future[News], Cursor]) -> None:
        """Read the store, and give each follower its news if it has any. An outage is waited out for a while."""
        try:
            found = await call(_read, self._address, set(asked.values()))
            self._reached_at = self._loop.time()
        except Exception as error:
            is_waited_out = self._loop.time() - self._reached_at < _OUTAGE_SECONDS
            if isinstance(error, StoreUnreachable) and is_waited_out:
                return
            found = dict.fromkeys(asked.values(), error)
        for future, cursor in asked.items():
            if (news := found.get(cursor)) and not future.done():
                (future.set_result if isinstance(news, News) else future.set_exception)(news)


_pollers: dict[tuple[asyncio.AbstractEventLoop, Address], _Poller] = {}


def _read(address: Address, cursors: Collection[Cursor]) -> dict[Cursor, News | Exception]:
    found: dict[Cursor, News | Exception] = {}
    with in_transaction(address, "read") as database:
        for at in range(0, len(cursors := list(cursors)), _RUNS_AT_ONCE):
            found |= _news_of(database, cursors[at : at + _RUNS_AT_ONCE])
    return found


def _news_of(database: Database, cursors: list[Cursor]) -> dict[Cursor, News | Exception]:
    ids = [it.run_id for it in cursors]
    rows = {row.id: row for row in runs.rows(database, f"WHERE run.id IN {marks(ids)}", *ids)}
    events = published.events_after(database, cursors, _EVENTS_AT_ONCE)
    found: dict[Cursor, News | Exception] = {}
    for cursor in cursors:
        if (row := rows.get(cursor.run_id)) is None:
            found[cursor] = UnknownRun(f"Run {cursor.run_id!r} has been deleted.")
        elif row.is_over and len(events[cursor]) < _EVENTS_AT_ONCE:
            has_lapsed = row.holder is not None and row.outcome is None
            may_come_back = has_lapsed and row.read_at - row.lease_until < _OUTAGE_SECONDS
            found[cursor] = News(events[cursor], published.last_id(database, row.id) + 1, may_come_back)
        elif events[cursor]:
            found[cursor] = News(events[cursor], None)
    return found
