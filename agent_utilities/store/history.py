"""Loads a stored run, with all the runs that it goes on from."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from agent_utilities.budget.account import usage_of
from agent_utilities.budget.money import to_picos
from agent_utilities.models import events
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import Event, Held, TakenOver
from agent_utilities.models.usage import Usage
from agent_utilities.store.audit.chain import hash_in
from agent_utilities.store.journal import Closing, Opening, item_of
from agent_utilities.store.resuming.recall import Recall
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Access, Database, DatabaseError
from agent_utilities.store.sql.opening import as_callers_mistake, in_transaction, open_store
from agent_utilities.store.writer import wait_for_endings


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
        settled = {event.hold_id for event in self.events if isinstance(event, events.Spent)}
        return [event for event in self.events if isinstance(event, events.Held) and event.hold_id not in settled]

    @cached_property
    def usage(self) -> Usage:
        if self.closing:
            return Usage.model_validate(self.closing.result["metadata"]["usage"])
        until = self.row.read_at if self.row.is_queued else self.row.lease_until - runs.LEASE_SECONDS
        seconds = max(until - self.row.started_at, 0)
        return sum(self.usage_by_step.values(), Usage(duration_seconds=seconds))

    @cached_property
    def usage_by_step(self) -> dict[str, Usage]:
        """By its events. Unknown is not free: if its process died, each open hold is charged whole."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for event in self.events:
            if amounts := use_in(event):
                used[getattr(event, "step_id", "")].update(amounts)
        for hold in self.open_holds:
            cost = to_picos(hold.cost_usd)
            if self.row.is_alive:
                used[hold.step_id].update(reserved_cost_usd=cost)
            else:
                used[hold.step_id].update(_tokens_of(hold), cost_usd=cost, estimated_cost_usd=cost)
        return {step_id: usage_of(amounts) for step_id, amounts in used.items()}

    def timed_usage_by_step(self) -> dict[str, Usage]:
        """With each step's time on the workers so far."""
        seconds: defaultdict[str, float] = defaultdict(float)
        running: set[str] = set()
        last = 0.0
        for time, event in zip(self.times, self.events, strict=True):
            if isinstance(event, events.TakenOver):
                running.clear()
            for id in running:
                seconds[id] += (time or last) - last
            last = time or last
            if isinstance(event, events.StepStarted):
                running.add(event.step_id)
            elif isinstance(event, events.StepFinished | events.RoleFinished | events.StepFailed):
                running.discard(event.step_id)
        return {id: it + Usage(duration_seconds=seconds[id]) for id, it in self.usage_by_step.items()}


class History:
    def __init__(self, chain: list[StoredRun]) -> None:
        self.chain = chain
        self.first, self.last = chain[0], chain[-1]
        self.recall = Recall()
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
    with as_callers_mistake(address), open_store(address, access) as database, database.transaction(writes=False):
        try:
            return History([_load(database, row) for row in runs.leading_to(database, run_id)])
        except (ValueError, TypeError, LookupError, AssertionError, AttributeError) as error:
            if isinstance(error, ConfigurationError):
                raise
            raise DatabaseError(f"the journal of run {run_id!r} is damaged") from error


def load_row(address: Address, run_id: str) -> runs.Row:
    wait_for_endings(address)
    with in_transaction(address, "read") as database:
        return runs.row(database, run_id)


def load_opening(address: Address, run_id: str) -> tuple[runs.Row, Opening]:
    wait_for_endings(address)
    with in_transaction(address, "read") as database:
        row, [first] = runs.row(database, run_id), runs.journal(database, run_id, only_first=True)
    return row, cast(Opening, item_of(first)[0])


def _load(database: Database, row: runs.Row) -> StoredRun:
    timed = [item_of(entry) for entry in runs.journal(database, row.id)]
    items: list[Any] = [item for item, _ in timed]
    opening, closing = items.pop(0), items.pop() if items and isinstance(items[-1], Closing) else None
    if not isinstance(opening, Opening):
        raise ValueError("It has no opening.")
    last = runs.audit(database, row.id, only_last=True)
    times = [seconds for _, seconds in timed[1 : len(items) + 1]]
    return StoredRun(row, opening, items, times, closing, last[0] if last else None)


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
