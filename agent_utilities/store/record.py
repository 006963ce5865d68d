"""One live run's record: its journal and its audit log, both read from its events."""

import asyncio
import itertools
import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from agent_utilities.audit.chain import AuditRecord
from agent_utilities.audit.log import AuditLog, HeadHook, HeadPublisher
from agent_utilities.audit.records import Auditor, of_open_hold, of_run, usd
from agent_utilities.budget.ledger import Ledger
from agent_utilities.models import events
from agent_utilities.models.errors import StoreFailed, StoreUnreachable
from agent_utilities.models.nodes import Node
from agent_utilities.models.printing import one_line
from agent_utilities.models.result import GraphResult
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_text, digest
from agent_utilities.store.backlog import OrderedOutbox
from agent_utilities.store.codec.large import LargeValues
from agent_utilities.store.history import StoredRun
from agent_utilities.store.journal import Closing, Item, Opening, entry_of
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.runs import LISTED_CHARACTERS, Ending, NewRun, RunRow, Takeover, listed_name
from agent_utilities.store.sql.turns import Answer, NewTurn

_LEAST_WAIT_TO_OPEN_SECONDS = 2
_WAIT_PAST_DEADLINE_SECONDS = 0.035
_LATEST_SECONDS = 0.09  # A run is to return within 100 ms of its deadline.
_WAIT_AFTER_TROUBLE_SECONDS = 1
_LEAST_WAIT_FOR_HOOK_SECONDS, _WAIT_FOR_HOOK_SECONDS = 0.005, 5


class RunRecord:
    """Turns one live run's events into journal entries and audit records, and queues them for the store."""

    def __init__(
        self,
        address: Address,
        run_id: str,
        ledger: Ledger,
        opening: Opening,
        *,
        resumes: StoredRun | None,
        takes_over: StoredRun | None,
        tenant: str | None,
        on_head: HeadHook | None,
        mask: Callable[[str], str],
        turn: NewTurn | None = None,
        values: LargeValues | None = None,
    ) -> None:
        """Set up the record.

        `resumes` is the run before this one, and `takes_over` is this very run, if it was submitted. `values` has
        any large values of the opening's history.
        """
        self.tenant, self.values = tenant, values or LargeValues()
        self._ledger, self._opening, self._mask = ledger, opening, mask
        self._resumed, self._stored = resumes, takes_over
        self._lock = threading.RLock()
        self._auditor, self._heads = Auditor(mask), HeadPublisher(run_id, on_head)
        self._entry_numbers = itertools.count(takes_over.entries + 1 if takes_over else 1)
        self._log = AuditLog(run_id, ledger, opening.audit_key, takes_over.last_record if takes_over else None)
        self._blocked: set[tuple[str, ...]] = set()
        holder = uuid.uuid4().hex
        start: NewRun | Takeover
        if takes_over:
            start = Takeover(
                takes_over.row,
                holder,
                None if takes_over.last_record else entry_of(opening, 0, self.values),
                listed_name(opening.name),
                turn,
            )
        else:
            start = replace(new_run(run_id, holder, opening, resumes.row if resumes else None, tenant, mask), turn=turn)
        self.outbox = OrderedOutbox(address, run_id, holder, start, ledger.fail, self._heads.move)

    async def open(self, decisions: Iterable[events.Event] = ()) -> None:
        """Begin the run in the store, or take it over. If this raises, nothing of it has started."""
        if self._stored is None:
            self._put(self._opening, self._starting_records())
            self._put_large_values()
            for decision in decisions:
                self.read(decision)
        elif self._stored.last_record is None:
            decided = filter(None, map(self._auditor.read, self._stored.events))
            self._put(None, [*self._starting_records(), *decided])
        else:
            self._note_takeover(self._stored)
        left = self._ledger.seconds_left
        try:
            opened = self.outbox.open()
            if not await _is_done_within(opened, None if left is None else max(left, _LEAST_WAIT_TO_OPEN_SECONDS)):
                store = str(self.outbox.address)
                raise StoreUnreachable(f"The store {store!r} was still locked at the deadline, or out of reach.")
            opened.result()
        except BaseException:
            if self._stored:  # It may be taken over yet, and the next worker must not read that as a death.
                self._note_drain()
            self.outbox.close(None)
            raise

    def read(self, event: events.Event) -> None:
        """Queue an event's journal entry and its audit record."""
        record = self._auditor.read(event)
        self._put(event, [record] if record else [])

    def blocked(self, step_id: str, node: Node, part_of: list[str], stop: Stop | None) -> events.Blocked | None:
        """Return the event for a denial in `node`, or None if it is a nested run's own or is not the first here."""
        is_the_runs, here = self._ledger.stop or self._ledger.fault, (node.id, *part_of)
        if here in self._blocked or not (is_the_runs or (stop and stop.step_id)):
            return None
        self._blocked.add(here)
        return events.Blocked(step_id, node.path, part_of, stop.step_id if stop and not is_the_runs else None)

    async def before_acting(self, ledger: Ledger) -> None:
        """Wait until all so far is committed, under a lease that still holds. Raise `StoreFailed` if it cannot be."""
        while True:
            await self.wait_for_commit()
            if self.outbox.fault:
                raise StoreFailed(self.outbox.fault)
            if ledger.is_closed:  # Its deadline passed during the wait.
                ledger.require()
            if self.outbox.holds_lease:  # A process that was paused since its commit has to ask again.
                return

    async def wait_for_commit(self) -> None:
        """Wait until all so far is committed, or the store has failed.

        It does not raise, since it is for work that is done and must be kept even then.
        """
        committed = asyncio.get_running_loop().create_future()
        self.outbox.commit(partial(_wake, committed))
        await committed

    async def close(
        self,
        result_now: Callable[[], GraphResult[Any]],
        denials_left_out: int = 0,
        answer_of: Callable[[GraphResult[Any], LargeValues], Answer | None] = lambda *_: None,
    ) -> GraphResult[Any]:
        """Store the run's result, with its answer in any conversation, and return it.

        `result_now` is called again if the store fails only now.
        """
        self._put(None, self._auditor.left_open())
        had_fault, result = self.outbox.fault, result_now()
        outcome, cause = result.metadata.outcome, "StoreFailed" if had_fault else result.metadata.budget_dimension
        end = of_run("outcome", outcome, cause or "", denials_left_out=denials_left_out)
        self._put(None, [end], is_last=True)
        result.metadata.audit_head = self._log.head
        answer = answer_of(result, self.values)  # First, so that its large values come ahead of the last entry.
        self._put(Closing.of(result, self.values), [])
        usage, dimension = result.metadata.usage, result.metadata.budget_dimension
        closed = self.outbox.close(Ending(outcome, usd(usage.cost_usd), dimension, usage.model_dump_json(), answer))
        is_troubled = had_fault or outcome == "cancelled"
        with anyio.CancelScope(shield=True):
            await _is_done_within(closed, self._patience(_WAIT_AFTER_TROUBLE_SECONDS if is_troubled else None))
            for_the_hook = self._patience(_WAIT_FOR_HOOK_SECONDS, least=0) or 0
            await self._heads.finish(max(for_the_hook, _LEAST_WAIT_FOR_HOOK_SECONDS))
        if self.outbox.fault:
            result = result if had_fault else result_now()
            result.metadata.audit_head = self._heads.committed
        return result

    async def leave(self) -> None:
        """Give up the lease of a submitted run, so that another worker need not wait for it to lapse."""
        self._note_drain()
        with anyio.CancelScope(shield=True):
            await _is_done_within(self.outbox.close(None), _WAIT_AFTER_TROUBLE_SECONDS)
            await self._heads.finish(_WAIT_AFTER_TROUBLE_SECONDS)

    def _patience(self, most: float | None, least: float = _WAIT_PAST_DEADLINE_SECONDS) -> float | None:
        """Return how long to wait: until the deadline, or else for `least`, unless the run is late enough already."""
        if (deadline := self._ledger.deadline) is None:
            return most
        left = deadline - self._ledger.clock()
        seconds = max(left, min(least, left + _LATEST_SECONDS), 0)
        return seconds if most is None else min(seconds, most)

    def _starting_records(self) -> list[AuditRecord]:
        opening, last = self._opening, self._resumed
        start = of_run("decision", "allowed", "")
        if opening.workers or opening.audit_key:  # Until a worker has had it, nobody knows if it is to be sealed.
            start |= {"reason": self._mask(as_text(opening.reason or "")), "digest": digest(opening.query)}
        if last is None:
            return [start]
        # A run that died could not say what became of its holds, and its log stays as it was.
        charges = [] if last.closing else [of_open_hold(hold, last.row.id) for hold in last.open_holds]
        return [start | {"resumed_from": last.row.id, "previous_head": last.audit_head}, *charges]

    def _note_drain(self) -> None:
        self._put(events.Drained(), [of_run("decision", "handed_over", "")])

    def _note_takeover(self, run: StoredRun) -> None:
        self._auditor.restore(run.events[: len(run.events) - len(run.missing_ends)])
        for end in run.missing_ends:
            self.read(end)
        start = of_run("decision", "taken_over", "its worker was lost" if run.has_died else "")
        self._put(events.TakenOver(run.has_died), [*self._auditor.left_open(), start])

    def _put(self, item: Item | None, records: list[AuditRecord], *, is_last: bool = False) -> None:
        entry = entry_of(item, self._ledger.seconds_open, self.values) if item else None
        if not (entry or records):
            return
        with self._lock:
            lines = [self._log.add(record, is_last=is_last) for record in records]
            if not isinstance(item, Opening):  # That is always the first entry, and is committed with its values.
                self._put_large_values()
            self.outbox.put([(next(self._entry_numbers), entry)] if entry else [], lines)

    def _put_large_values(self) -> None:
        for id, snapshot in self.values.take_new():
            self.outbox.put_large(next(self._entry_numbers), id, snapshot)


def new_run(
    id: str,
    holder: str | None,
    opening: Opening,
    resumes: RunRow | None,
    tenant: str | None,
    mask: Callable[[str], str],
) -> NewRun:
    """Return what listings are to have of a run, with the start of its query as one masked line."""
    objective = one_line(mask(as_text(opening.query[: 2 * LISTED_CHARACTERS])))[:LISTED_CHARACTERS]
    name = listed_name(opening.name)
    return NewRun(id, holder, objective, resumes, tenant, name, opening.conversation_id, opening.labels)


def _wake(waiting: asyncio.Future[None]) -> None:
    """Resolve a future from any thread."""
    with suppress(RuntimeError):  # Its loop has closed.
        waiting.get_loop().call_soon_threadsafe(lambda: None if waiting.done() else waiting.set_result(None))


async def _is_done_within(future: Future[None], seconds: float | None) -> bool:
    waiting = asyncio.wrap_future(future)
    waiting.add_done_callback(lambda it: it.cancelled() or it.exception())  # The caller reads it from `future`.
    return bool((await asyncio.wait([waiting], timeout=seconds))[0])
