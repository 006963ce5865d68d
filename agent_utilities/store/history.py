"""Loads a stored run, with all the runs that it goes on from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from agent_utilities.models import events
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import Event, Held, TakenOver
from agent_utilities.models.usage import Usage
from agent_utilities.store.audit.chain import hash_in
from agent_utilities.store.journal import Closing, Entry, Opening, item_of
from agent_utilities.store.resuming.recall import Recall
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Access, Database, DatabaseError
from agent_utilities.store.sql.opening import as_callers_mistake, in_transaction, open_store
from agent_utilities.store.usage import open_holds_in, seconds_by_step_in, usage_by_step_in
from agent_utilities.store.writer import wait_for_endings

T = TypeVar("T")


@dataclass
class StoredRun:
    row: runs.Row
    opening: Opening
    events: list[Event]
    times: list[float | None]
    """For each event, the seconds since the run began."""
    closing: Closing | None
    """None if it is still running, or its process died."""
    last_record: str | None
    """Of its audit log. None until a worker has had a submitted run."""

    @property
    def audit_head(self) -> str | None:
        return hash_in(self.last_record) if self.last_record else None

    @property
    def has_died(self) -> bool:
        """Of a submitted run that nobody has: its last worker did not hand it over."""
        return self.last_record is not None and not (self.events and isinstance(self.events[-1], events.HandedOver))

    @property
    def takeovers(self) -> list[TakenOver]:
        return [event for event in self.events if isinstance(event, events.TakenOver)]

    @property
    def open_holds(self) -> list[Held]:
        return open_holds_in(self.events)

    @cached_property
    def usage(self) -> Usage:
        if self.closing:
            return Usage.model_validate(self.closing.result["metadata"]["usage"])
        until = self.row.read_at if self.row.is_queued else self.row.lease_until - runs.LEASE_SECONDS
        seconds = max(until - self.row.started_at, 0)
        return sum(self.usage_by_step.values(), Usage(duration_seconds=seconds))

    @cached_property
    def usage_by_step(self) -> dict[str, Usage]:
        return usage_by_step_in(self.events, is_alive=self.row.is_alive)

    def timed_usage_by_step(self) -> dict[str, Usage]:
        """With each step's time on the workers so far."""
        seconds = seconds_by_step_in(zip(self.times, self.events, strict=True))
        return {id: it + Usage(duration_seconds=seconds[id]) for id, it in self.usage_by_step.items()}


@dataclass(frozen=True)
class Summary:
    graph: str
    outcome: str
    budget_dimension: str | None
    usage: Usage


class History:
    def __init__(self, chain: list[StoredRun]) -> None:
        self.chain = chain
        self.first, self.last = chain[0], chain[-1]
        self.recall = Recall([event for run in chain for event in run.events], self.first.row.root_id)
        for run in chain:
            for event in run.events:
                self.recall.read(event)
            if not run.row.is_alive:
                self.recall.end_run(has_died=run.closing is None)

    @property
    def events(self) -> list[Event]:
        return [event for run in self.chain for event in run.events]

    @property
    def usage(self) -> Usage:
        return sum((run.usage for run in self.chain), Usage())


def load_history(address: Address, run_id: str, access: Access) -> History:
    """It reads the disk, so call it in a thread."""
    wait_for_endings(address)
    with (
        as_callers_mistake(address),
        open_store(address, access) as database,
        database.transaction(writes=False),
        _reading_journal_of(run_id),
    ):
        return History([_load(database, row) for row in runs.leading_to(database, run_id)])


def load_row(address: Address, run_id: str) -> runs.Row:
    wait_for_endings(address)
    with in_transaction(address, "read") as database:
        return runs.row(database, run_id)


def load_opening(address: Address, run_id: str) -> tuple[runs.Row, Opening]:
    wait_for_endings(address)
    with in_transaction(address, "read") as database, _reading_journal_of(run_id):
        return runs.row(database, run_id), _item_in(runs.first_entry(database, run_id), Opening)


def summary_of(database: Database, run_id: str) -> Summary:
    """Of a run that has ended. It reads only the two ends of the journal."""
    with _reading_journal_of(run_id):
        opening = _item_in(runs.first_entry(database, run_id), Opening)
        metadata = _item_in(runs.last_entry(database, run_id), Closing).result["metadata"]
        usage = Usage.model_validate(metadata["usage"])
        return Summary(opening.name, metadata["outcome"], metadata["budget_dimension"], usage)


@contextmanager
def _reading_journal_of(run_id: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AssertionError, AttributeError) as error:
        if isinstance(error, ConfigurationError):
            raise
        raise DatabaseError(f"the journal of run {run_id!r} is damaged") from error


def _item_in(entry: Entry, kind: type[T]) -> T:
    item, _ = item_of(entry)
    if not isinstance(item, kind):
        raise ValueError(f"It has no {kind.__name__}.")
    return item


def _load(database: Database, row: runs.Row) -> StoredRun:
    timed = [item_of(entry) for entry in runs.journal(database, row.id)]
    items: list[Any] = [item for item, _ in timed]
    opening, closing = items.pop(0), items.pop() if items and isinstance(items[-1], Closing) else None
    if not isinstance(opening, Opening):
        raise ValueError("It has no opening.")
    last = runs.audit(database, row.id, only_last=True)
    times = [seconds for _, seconds in timed[1 : len(items) + 1]]
    return StoredRun(row, opening, items, times, closing, last[0] if last else None)
