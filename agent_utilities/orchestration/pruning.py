"""Deletes the runs that have been at rest for a long time, and keeps those that someone may still need.

What goes or stays together is a chain of resumes, or all the chains of a conversation.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from agent_utilities.orchestration.loading import ending_of
from agent_utilities.quota.rules import HoldRow
from agent_utilities.store.sql import runs, search
from agent_utilities.store.sql.database import Database, DatabaseError
from agent_utilities.store.sql.runs import RunRow

# A transaction that writes has a SQLite store to itself, and every live run waits for it.
_SECONDS_TO_A_TRANSACTION = 0.02


@dataclass
class OldRuns:
    """The runs of a chain or a conversation, none of which has been active lately."""

    rows: list[RunRow]
    kept_because: str | None
    """Why they stay all the same. None if they go."""


def prune(database: Database, seconds: float, *, is_dry_run: bool) -> Iterator[OldRuns]:
    """Delete what has not been active for `seconds`, and yield each chain or conversation once it is gone or kept."""
    for page in _old_runs(database, seconds):
        yield from (it for it in page if it.kept_because or is_dry_run)
        if not is_dry_run:
            yield from _erased(database, deque(it for it in page if not it.kept_because))
    if not is_dry_run:
        database.leave_no_trace()


def _old_runs(database: Database, seconds: float) -> Iterator[list[OldRuns]]:
    """Find the old runs a page at a time, by transactions that only read."""
    with database.transaction(writes=False):
        cutoff = database.now() - seconds
    last, seen = None, set[str]()
    while True:
        with database.transaction(writes=False):
            firsts, page = search.chains_begun_before(database, cutoff, last), []
            holding = _with_open_holds(database)
            for first in (it for it in firsts if it.id not in seen):
                rows = _together_with(database, first) if first.resumed_as or first.conversation_id else [first]
                seen.update(it.root_id for it in rows)
                if all(it.active_at < cutoff for it in rows):
                    reasons = (_reason_to_keep(database, it, holding) for it in rows)
                    page.append(OldRuns(rows, next(filter(None, reasons), None)))
        if not firsts:
            return
        yield page
        last = firsts[-1]


def _together_with(database: Database, run: RunRow) -> list[RunRow]:
    """Return the rows of a run's conversation, or else of its chain, oldest first.

    A turn that waits for a worker has no graph yet, so a conversation is known here by its id and its tenant alone.
    """
    order = "ORDER BY run.started_at, run.id"
    if run.conversation_id is None:
        return runs.rows(database, f"WHERE run.root_id = ? {order}", run.root_id)
    test = "run.conversation_id = ? AND COALESCE(run.tenant, '') = ?"
    return runs.rows(database, f"WHERE {test} {order}", run.conversation_id, run.tenant or "")


def _with_open_holds(database: Database) -> set[str]:
    """Return the ids of the runs that still hold some of a tenant's quota."""
    holds = database.rows("SELECT * FROM holds") if "holds" in database.tables() else []
    return {hold.run_id for columns in holds if (hold := HoldRow.of(*columns)).is_open}


def _reason_to_keep(database: Database, run: RunRow, holding: set[str]) -> str | None:
    if not run.is_over:
        return f"run {run.id!r} is {run.state}"
    if run.id in holding:
        return f"run {run.id!r} has a hold on its tenant's quota that was never settled"
    if run.resumed_as or run.outcome == "ok":
        return None
    try:
        handoff = ending_of(database, run).handoff
    except DatabaseError as error:  # What it has pending is not known.
        return str(error)
    if handoff and handoff.pending:
        return f"run {run.id!r} has {len(handoff.pending):,} pending, such as {handoff.pending[0].id!r}"
    return None


def _erased(database: Database, waiting: deque[OldRuns]) -> Iterator[OldRuns]:
    """Erase runs in short transactions, and leave the store to others for as long after each."""
    while waiting:
        done: list[OldRuns] = []
        with database.transaction():
            began = time.monotonic()
            while waiting and (not done or time.monotonic() < began + _SECONDS_TO_A_TRANSACTION):
                done.append(old := waiting.popleft())
                ids = [it.id for it in old.rows]
                # A resume writes to the row of the run that it resumes, so one of the two finds the other's work.
                if runs.try_to_lock(database, ids) and _together_with(database, old.rows[0]) == old.rows:
                    runs.erase(database, *ids)
                else:
                    old.kept_because = "it has just been used"
        yield from done
        time.sleep(time.monotonic() - began)
