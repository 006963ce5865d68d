"""Loads a stored run with all the runs that it goes on from, and works out what each used."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from agent_utilities.audit.chain import hash_in
from agent_utilities.budget.account import usage_of
from agent_utilities.budget.claim import to_picos
from agent_utilities.models import events
from agent_utilities.models.calls import OpenCalls
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import Event, Held, TakenOver
from agent_utilities.models.usage import Usage
from agent_utilities.store.journal import LARGE, Closing, Entry, Opening, item_of
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Database, OpenMode
from agent_utilities.store.sql.opening import as_callers_mistake, in_transaction, open_store
from agent_utilities.store.writer import wait_for_endings

T = TypeVar("T")


@dataclass
class StoredRun:
    """One run, as its journal shows it."""

    row: runs.RunRow
    opening: Opening
    closing: Closing | None
    """The journal's last entry, with the result. None if the run is still going, or its process died."""
    last_record: str | None
    """The last line of its audit log. None until a worker has had a submitted run."""
    entries: int
    """The number of entries in its journal."""
    events: list[Event] = field(default_factory=list)
    """Its events, with an end for every start unless the run is alive."""
    times: list[float | None] = field(default_factory=list)
    """For each event, the seconds since the run began."""
    left_open: list[Event] = field(default_factory=list)
    """The starts that have no end in the journal."""
    missing_ends: list[Event] = field(default_factory=list)
    """The events that end those in `left_open`, should the run go no further."""
    has_died: bool = False
    """Whether its last worker was lost, rather than drained. It applies to a submitted run that nobody has."""

    def read(self, journal: Sequence[tuple[Event, float | None]]) -> None:
        """Take the journal's events, and end what a death or a takeover cut off."""
        calls, last_seen = OpenCalls(), 0.0

        def add(event: Event, seconds: float | None) -> None:
            if calls.note(event):
                self.events.append(event)
                is_cut_off = isinstance(event, events.EndEvent) and event.is_cut_off  # Its entry can be much later.
                self.times.append(self.times[-1] if is_cut_off and self.closing is None else seconds)
            elif isinstance(event, events.ExternalCallEnded):  # Formats 1 to 3 say this by a second end.
                add(events.DownloadFailed(event.step_id, event.seq, event.status, event.reason, event.at), seconds)

        for event, seconds in journal:
            for end in calls.ends("cancelled", last_seen) if isinstance(event, TakenOver) else ():
                add(end, seconds)
            add(event, seconds)
            last_seen = getattr(event, "at", last_seen)
        self.has_died = self.last_record is not None and not (journal and isinstance(journal[-1][0], events.Drained))
        self.left_open, self.missing_ends = list(calls.starts.values()), calls.ends("cancelled", last_seen)
        for end in self.missing_ends:
            calls.note(end)
        if not self.row.is_alive:
            self.times += self.times[-1:] * len(self.missing_ends)
            self.events += self.missing_ends

    @property
    def audit_head(self) -> str | None:
        """The hash of its last audit record, if it has one."""
        return hash_in(self.last_record) if self.last_record else None

    @property
    def takeovers(self) -> list[TakenOver]:
        return [event for event in self.events if isinstance(event, TakenOver)]

    @property
    def open_holds(self) -> list[Held]:
        """The holds that its journal never settles."""
        return [start for start in self.left_open if isinstance(start, Held)]

    @cached_property
    def usage(self) -> Usage:
        """What the run used: as its result says, or else summed from its events."""
        if self.closing:
            return Usage.model_validate(self.closing.result["metadata"]["usage"])
        until = self.row.read_at if self.row.is_queued else self.row.lease_until - runs.LEASE_SECONDS
        seconds = max(until - self.row.started_at, 0)
        return sum(self.usage_by_step.values(), Usage(duration_seconds=seconds))

    @cached_property
    def usage_by_step(self) -> dict[str, Usage]:
        """What each step used, apart from time. A mapped step has the use of its items."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for event in self.events:
            if amounts := use_in(event):
                used[self.step_of(getattr(event, "step_id", ""))].update(amounts)
        for hold in self.open_holds if self.row.is_alive else ():
            used[self.step_of(hold.step_id)].update(reserved_cost_usd=to_picos(hold.cost_usd))
        return {step_id: usage_of(amounts) for step_id, amounts in used.items()}

    def step_of(self, id: str) -> str:
        """Return the id of an item's mapped step, and any other id as it is."""
        return self._mapped_steps.get(id, id)

    @cached_property
    def _mapped_steps(self) -> dict[str, str]:
        return {it.step_id: it.item_of for it in self.events if isinstance(it, events.StepStarted) and it.item_of}

    def timed_usage_by_step(self) -> dict[str, Usage]:
        """Return `usage_by_step` with each step's time on the workers so far."""
        began: dict[str, float] = {}
        seconds: defaultdict[str, float] = defaultdict(float)
        for time, event in zip(self.times, self.events, strict=True):
            if isinstance(event, events.StepStarted):
                began[event.step_id] = time or 0
            elif isinstance(event, events.StepFinished | events.RoleFinished | events.StepFailed):
                seconds[event.step_id] += (time or 0) - began.pop(event.step_id, time or 0)
        return {id: it + Usage(duration_seconds=seconds[id]) for id, it in self.usage_by_step.items()}


@dataclass
class History:
    """A run and all that it goes on from."""

    chain: list[StoredRun]
    """The runs, oldest first. Each resumes the one before."""

    @property
    def first(self) -> StoredRun:
        return self.chain[0]

    @property
    def last(self) -> StoredRun:
        return self.chain[-1]

    @property
    def events(self) -> list[Event]:
        return [event for run in self.chain for event in run.events]

    @property
    def usage(self) -> Usage:
        return sum((run.usage for run in self.chain), Usage())


def load_history(address: Address, run_id: str, mode: OpenMode) -> History:
    """Load a run and all that it goes on from. It reads the disk, so call it in a thread."""
    wait_for_endings(address)
    with (
        as_callers_mistake(address),
        open_store(address, mode) as database,
        database.transaction(writes=False),
        reading_journal_of(run_id),
    ):
        return history_of(database, run_id)


def history_of(database: Database, run_id: str) -> History:
    """Read a run and all that it goes on from, inside a transaction."""
    return History([_load(database, row) for row in runs.leading_to(database, run_id)])


def opening_of(database: Database, run_id: str) -> Opening:
    with reading_journal_of(run_id):
        return _item_in(runs.first_entry(database, run_id), Opening, database, run_id)


def closing_of(database: Database, run_id: str) -> Closing:
    """Read the last entry of a run that has an outcome."""
    with reading_journal_of(run_id):
        return _item_in(runs.last_entry(database, run_id), Closing, database, run_id)


def load_row(address: Address, run_id: str, tenant: str | None = None) -> runs.RunRow:
    """Load a run's row of the `runs` table, if it is any given tenant's. It reads the disk, so call it in a thread."""
    wait_for_endings(address)
    with in_transaction(address, "read") as database:
        return runs.row(database, run_id, tenant)


def load_opening(address: Address, run_id: str) -> tuple[runs.RunRow, Opening]:
    """Load a run's row and its journal's first entry. It reads the disk, so call it in a thread."""
    wait_for_endings(address)
    with in_transaction(address, "read") as database:
        return runs.row(database, run_id), opening_of(database, run_id)


@contextmanager
def reading_journal_of(run_id: str) -> Iterator[None]:
    """Turn an error in decoding a run's journal into a `DatabaseError` that says it is damaged."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AssertionError, AttributeError) as error:
        if isinstance(error, ConfigurationError):
            raise
        raise runs.damaged_journal(run_id) from error


def large_value(database: Database, run_id: str, id: str) -> str | None:
    """Return the JSON of a large value of a run, or of the chain that begins with it."""
    sql = "SELECT data FROM journal WHERE kind = ? AND run_id IN (SELECT id FROM runs WHERE id = ? OR root_id = ?)"
    return next((data for (data,) in database.rows(sql, LARGE + id, run_id, run_id)), None)


def _item_in(entry: Entry, kind: type[T], database: Database, run_id: str) -> T:
    item, _ = item_of(entry, partial(large_value, database, run_id))
    if not isinstance(item, kind):
        raise ValueError(f"It has no {kind.__name__}.")
    return item


def _load(database: Database, row: runs.RunRow) -> StoredRun:
    entries = runs.journal(database, row.id)
    large = {it.kind.removeprefix(LARGE): it.data for it in entries if it.kind.startswith(LARGE)}
    timed: list[tuple[Any, float | None]] = [item_of(it, large.get) for it in entries if not it.kind.startswith(LARGE)]
    opening, _ = timed.pop(0)
    if not isinstance(opening, Opening):
        raise ValueError("It has no opening.")
    closing = timed.pop()[0] if timed and isinstance(timed[-1][0], Closing) else None
    last = runs.audit(database, row.id, only_last=True)
    run = StoredRun(row, opening, closing, last[0] if last else None, len(entries))
    run.read(timed)
    return run


def use_in(event: events.Event) -> dict[str, int]:
    """Return what an event adds to a run's usage, by field of `Usage`. Money is in picodollars."""
    match event:
        case events.Nested():
            return use_in(event.event)
        case events.StepStarted(is_wrap_up=False, goes_on=False, items=None):
            return {"node_transitions": 1}
        case events.Held(channel="model"):
            return {"model_requests": 1}
        case events.Spent(is_unsent=True):
            return {"model_requests": -1}
        case events.Spent():
            money = ("cost_usd", "estimated_cost_usd", "overage_cost_usd")
            tokens = {
                "input_tokens": event.input_tokens,
                "cache_read_tokens": event.cache_read_tokens,
                "cache_write_tokens": event.cache_write_tokens,
                "output_tokens": event.output_tokens,
                "total_tokens": event.tokens,
            }
            return tokens | {name: to_picos(getattr(event, name)) for name in money}
        case events.ToolCallStarted(is_admitted=True):
            return {"tool_calls": 1}
        case events.ToolCallEnded(status="ok"):
            return {"successful_tool_calls": 1}
        case events.ExternalCallStarted(is_admitted=True):
            return {"external_attempts": 1}
        case events.CapCounted():
            return {event.cap: 1}
    return {}
