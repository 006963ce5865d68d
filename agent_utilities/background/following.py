"""`follow_run`: a stored run's events, from any point and in any process."""

import asyncio
from collections.abc import AsyncGenerator
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from agent_utilities.background.polling import News, next_news
from agent_utilities.budget.threads import call
from agent_utilities.events import Event
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.orchestration.loading import load_run
from agent_utilities.orchestration.request import checked_run_id
from agent_utilities.store.history import load_row
from agent_utilities.store.sql import published, runs
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.outages import SECONDS_TO_COME_BACK
from agent_utilities.store.sql.published import Cursor
from agent_utilities.streaming.api import last_event_of

_HIGHEST_ID = 2**62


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
    is_behind = True
    while True:
        news = await _news_after(address, Cursor(run_id, after), at_once=is_behind)
        for id, event in news.events:
            yield id, _events().validate_json(event)
        after, is_behind = news.events[-1][0] if news.events else after, news.may_have_more
        if news.final_id:
            if news.final_id > after:
                yield news.final_id, last_event_of(await load_run(run_id, store=address))
            return


async def wait_until_over(address: Address, run_id: str) -> None:
    """Wait until a stored run is neither alive nor waiting for a worker."""
    await _news_after(address, Cursor(run_id, _HIGHEST_ID), at_once=True)


async def _news_after(address: Address, cursor: Cursor, *, at_once: bool) -> News:
    news = await next_news(address, cursor, at_once=at_once)
    if news.may_come_back:
        await asyncio.sleep(SECONDS_TO_COME_BACK)
        news = await next_news(address, cursor, at_once=True)
    return news


def has_nothing_after(address: Address, run_id: str, after: int) -> bool:
    """Whether a run is over, and `after` is its last event's id. It reads the disk, so call it in a thread."""
    with in_transaction(address, "read") as database:
        return runs.row(database, run_id).is_over and after > published.last_id(database, run_id)


@cache
def _events() -> TypeAdapter[Event[Any]]:
    return TypeAdapter(Annotated[Event, Field(discriminator="type")])
