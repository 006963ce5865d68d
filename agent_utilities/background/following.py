"""`follow_run`: a stored run's events, from any point and in any process."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from agent_utilities.background.starting import leave_running
from agent_utilities.budget.threads import call
from agent_utilities.context import detached
from agent_utilities.events import Event
from agent_utilities.models.errors import ConfigurationError, StoreUnreachable, UnknownRun
from agent_utilities.orchestration.loading import load_run
from agent_utilities.orchestration.request import checked_run_id
from agent_utilities.store.history import load_row
from agent_utilities.store.sql import published, runs
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.database import Database, marks
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.published import Cursor
from agent_utilities.streaming.api import last_event_of

_POLL_SECONDS, _OUTAGE_SECONDS, _SECONDS_TO_COME_BACK = 0.05, 60, 3
_EVENTS_AT_ONCE, _RUNS_AT_ONCE, _HIGHEST_ID = 500, 400, 2**62


async def follow_run(
    run_id: str, *, store: Location, after: int = 0, tenant: str | None = None
) -> AsyncGenerator[tuple[int, Event[Any]]]:
    """Yield each event of a background run with its id, until the last, which has its result.

    To go on after a break, pass the last id that you had as `after`. Leaving does not cancel the run.
    With `tenant`, another tenant's run is refused like one that is not there.
    """
    address = address_of(store)
    if type(after) is not int or not 0 <= after < _HIGHEST_ID:
        raise ConfigurationError(f"after must be the id of an event, or 0 for all, not {after!r:.200}.")
    run_id = (await call(load_row, address, checked_run_id(run_id), tenant)).id
    while True:
        news = await _news_after(address, Cursor(run_id, after))
        for id, event in news.events:
            yield id, _events().validate_json(event)
        after = news.events[-1][0] if news.events else after
        if news.final_id:
            if news.final_id > after:
                yield news.final_id, last_event_of(await load_run(run_id, store=address))
            return


async def wait_until_over(address: Address, run_id: str) -> None:
    """Wait until a stored run is neither alive nor waiting for a worker."""
    await _news_after(address, Cursor(run_id, _HIGHEST_ID))


async def _news_after(address: Address, cursor: Cursor) -> "_News":
    news = await _Poller.of(address).wait_for(cursor)
    if news.may_come_back:
        await asyncio.sleep(_SECONDS_TO_COME_BACK)
        news = await _Poller.of(address).wait_for(cursor)
    return news


def has_nothing_after(address: Address, run_id: str, after: int) -> bool:
    """Whether a run is over, and `after` is its last event's id. It reads the disk, so call it in a thread."""
    with in_transaction(address, "read") as database:
        return runs.row(database, run_id).is_over and after > published.last_id(database, run_id)


@dataclass
class _News:
    events: list[tuple[int, str]]
    final_id: int | None
    """The id for the event with the result, if the run is over and these are the last before that."""
    may_come_back: bool = False
    """Whether it is over only by a lease that lapsed lately, as a live run's does while its store restarts."""


class _Poller:
    """Reads a store for all the followers on one event loop, in one transaction at a time, while any is waiting."""

    def __init__(self, address: Address) -> None:
        self._address, self._loop = address, asyncio.get_running_loop()
        self._waiting: dict[asyncio.Future[_News], Cursor] = {}

    @classmethod
    def of(cls, address: Address) -> "_Poller":
        key = asyncio.get_running_loop(), address
        if key not in _pollers:
            _pollers[key] = cls(address)
            with detached():
                task = asyncio.create_task(_pollers[key]._work())
            leave_running(task)
        return _pollers[key]

    def wait_for(self, cursor: Cursor) -> asyncio.Future[_News]:
        """Return a future that is done once there are events after `cursor`, or its run is over."""
        news: asyncio.Future[_News] = self._loop.create_future()
        self._waiting[news] = cursor
        return news

    async def _work(self) -> None:
        try:
            await self._poll()
        finally:
            del _pollers[self._loop, self._address]

    async def _poll(self) -> None:
        reached_at = self._loop.time()
        while asked := {future: cursor for future, cursor in self._waiting.items() if not future.done()}:
            self._waiting = dict(asked)
            try:
                found = await call(_read, self._address, set(asked.values()))
                reached_at = self._loop.time()
            except Exception as error:
                is_an_outage = isinstance(error, StoreUnreachable) and self._loop.time() - reached_at < _OUTAGE_SECONDS
                found = {} if is_an_outage else dict.fromkeys(asked.values(), error)
            for future, cursor in asked.items():
                if (news := found.get(cursor)) and not future.done():
                    (future.set_result if isinstance(news, _News) else future.set_exception)(news)
            await asyncio.sleep(_POLL_SECONDS)


_pollers: dict[tuple[asyncio.AbstractEventLoop, Address], _Poller] = {}


def _read(address: Address, cursors: Collection[Cursor]) -> dict[Cursor, _News | Exception]:
    found: dict[Cursor, _News | Exception] = {}
    with in_transaction(address, "read") as database:
        for at in range(0, len(cursors := list(cursors)), _RUNS_AT_ONCE):
            found |= _news_of(database, cursors[at : at + _RUNS_AT_ONCE])
    return found


def _news_of(database: Database, cursors: list[Cursor]) -> dict[Cursor, _News | Exception]:
    ids = [it.run_id for it in cursors]
    rows = {row.id: row for row in runs.rows(database, f"WHERE run.id IN {marks(ids)}", *ids)}
    events = published.events_after(database, cursors, _EVENTS_AT_ONCE)
    found: dict[Cursor, _News | Exception] = {}
    for cursor in cursors:
        if (row := rows.get(cursor.run_id)) is None:
            found[cursor] = UnknownRun(f"Run {cursor.run_id!r} has been deleted.")
        elif row.is_over and len(events[cursor]) < _EVENTS_AT_ONCE:
            has_lapsed = row.holder is not None and row.outcome is None
            may_come_back = has_lapsed and row.read_at - row.lease_until < _OUTAGE_SECONDS
            found[cursor] = _News(events[cursor], published.last_id(database, row.id) + 1, may_come_back)
        elif events[cursor]:
            found[cursor] = _News(events[cursor], None)
    return found


@cache
def _events() -> TypeAdapter[Event[Any]]:
    return TypeAdapter(Annotated[Event, Field(discriminator="type")])
