"""Loads a stored run with all the runs that it goes on from, and works out what each used."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from agent_utilities.audit.chain import hash_in
from agent_utilities.budget.account import usage_of
from agent_utilities.budget.claim import to_picos
from agent_utilities.models import events
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import Event, Held, TakenOver
from agent_utilities.models.usage import Usage
from agent_utilities.resume.replay import ReplayState
from agent_utilities.store.journal import Closing, Entry, Opening, item_of
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Database, DatabaseError, OpenMode
from agent_utilities.store.sql.opening import as_callers_mistake, in_transaction, open_store
from agent_utilities.store.writer import wait_for_endings

T = TypeVar("T")


@dataclass
class StoredRun:
    row: runs.RunRow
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
        return self.last_record is not None and not (self.events and isinstance(self.events[-1], events.Drained))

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
        self.replay = ReplayState([event for run in chain for event in run.events], self.first.row.root_id)
        for run in chain:
            for event in run.events:
                self.replay.read(event)
            if not run.row.is_alive:
                self.replay.end_run(has_died=run.closing is None)

    @property
    def events(self) -> list[Event]:
        return [event for run in self.chain for event in run.events]

    @property
    def usage(self) -> Usage:
        return sum((run.usage for run in self.chain), Usage())


def load_history(address: Address, run_id: str, access: OpenMode) -> History:
    """It reads the disk, so call it in a thread."""
    wait_for_endings(address)
    with (
        as_callers_mistake(address),
        open_store(address, access) as database,
        database.transaction(writes=False),
        _reading_journal_of(run_id),
    ):
        return History([_load(database, row) for row in runs.leading_to(database, run_id)])


def load_row(address: Address, run_id: str) -> runs.RunRow:
    wait_for_endings(address)
    with in_transaction(address, "read") as database:
        return runs.row(database, run_id)


def load_opening(address: Address, run_id: str) -> tuple[runs.RunRow, Opening]:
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


def _load(database: Database, row: runs.RunRow) -> StoredRun:
    timed = [item_of(entry) for entry in runs.journal(database, row.id)]
    items: list[Any] = [item for item, _ in timed]
    opening, closing = items.pop(0), items.pop() if items and isinstance(items[-1], Closing) else None
    if not isinstance(opening, Opening):
        raise ValueError("It has no opening.")
    last = runs.audit(database, row.id, only_last=True)
    times = [seconds for _, seconds in timed[1 : len(items) + 1]]
    return StoredRun(row, opening, items, times, closing, last[0] if last else None)


def open_holds_in(journal: Sequence[events.Event]) -> list[events.Held]:
    settled = {event.hold_id for event in journal if isinstance(event, events.Spent)}
    return [event for event in journal if isinstance(event, events.Held) and event.hold_id not in settled]


def usage_by_step_in(journal: Sequence[events.Event], *, is_alive: bool) -> dict[str, Usage]:
    """Unknown is not free: if the run's process died, each open hold is charged whole."""
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for event in journal:
        if amounts := use_in(event):
            used[getattr(event, "step_id", "")].update(amounts)
    for hold in open_holds_in(journal):
        cost = to_picos(hold.cost_usd)
        if is_alive:
            used[hold.step_id].update(reserved_cost_usd=cost)
        else:
            used[hold.step_id].update(_tokens_of(hold), cost_usd=cost, estimated_cost_usd=cost)
    return {step_id: usage_of(amounts) for step_id, amounts in used.items()}


def seconds_by_step_in(timed: Iterable[tuple[float | None, events.Event]]) -> defaultdict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    running: set[str] = set()
    last = 0.0
    for time, event in timed:
        if isinstance(event, events.TakenOver):
            running.clear()
        for id in running:
            seconds[id] += (time or last) - last
        last = time or last
        if isinstance(event, events.StepStarted):
            running.add(event.step_id)
        elif isinstance(event, events.StepFinished | events.RoleFinished | events.StepFailed):
            running.discard(event.step_id)
    return seconds


def use_in(event: events.Event) -> dict[str, int]:
    match event:
        case events.Nested():
            return use_in(event.event)
        case events.StepStarted(is_wrap_up=False, goes_on=False):
            return {"node_transitions": 1}
        case events.Held(channel="model"):
            return {"model_requests": 1}
        case events.Spent():
            money = ("cost_usd", "estimated_cost_usd", "overage_cost_usd")
            return _tokens_of(event) | {name: to_picos(getattr(event, name)) for name in money}
        case events.ToolCallStarted(is_admitted=True):
            return {"tool_calls": 1}
        case events.ToolCallEnded(status="ok"):
            return {"successful_tool_calls": 1}
        case events.ExternalCallStarted(is_admitted=True):
            return {"external_attempts": 1}
        case events.SideEffectCounted():
            return {"side_effects": 1}
    return {}


def _tokens_of(event: events.Held | events.Spent) -> dict[str, int]:
    total = event.tokens
    return {"input_tokens": event.input_tokens, "output_tokens": event.output_tokens, "total_tokens": total}
