"""The SQL of runs: beginning, appending under a lease, reading and deleting."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from agent_utilities.models.errors import AlreadyResumed, ConfigurationError, RunConflict, UnknownRun
from agent_utilities.models.printing import one_line
from agent_utilities.store.journal import Entry
from agent_utilities.store.sql import turns
from agent_utilities.store.sql.database import Database, DatabaseError, marks

LEASE_SECONDS = 6
RENEWAL_SECONDS = 1
LISTED_CHARACTERS = 200

_ENTRIES = "SELECT kind, data FROM journal WHERE run_id = ? ORDER BY seq"
_IDS_AT_ONCE = 500
_ROWS = "SELECT next.id, run.* FROM runs run LEFT JOIN runs next ON next.resumed_from = run.id"


@dataclass(frozen=True)
class Ticket:
    """The identity of a submitted run. Its id alone could be given to another, once it is deleted."""

    run_id: str
    submitted_at: float


@dataclass(frozen=True)
class RunRow:
    """A run's row of the `runs` table, with when it was read and which run resumed it."""

    read_at: float = field(compare=False)
    resumed_as: str | None

    # The table's columns, in order. An older store lacks those with defaults.
    id: str
    root_id: str
    resumed_from: str | None
    started_at: float
    holder: str | None
    """The token of whoever may append to the run, until it has an outcome. Each process that has a run has its own."""
    lease_until: float
    objective: str
    outcome: str | None
    cost_usd: str | None
    tenant: str | None = None
    queue: str | None = None
    """The queue of the workers to which it was submitted, if it was."""
    graph: str | None = None
    conversation_id: str | None = None
    cancelled_at: float | None = None
    """When it was asked to stop. Its holder finds that out at its next commit."""
    budget_dimension: str | None = None
    usage: str | None = None
    """What it used, as JSON, once it has ended."""

    @property
    def is_alive(self) -> bool:
        """Whether the run had no outcome and a lease that still held, when the row was read."""
        return self.holder is not None and self.outcome is None and self.lease_until > self.read_at

    @property
    def is_queued(self) -> bool:
        """Whether the run is waiting for its first worker, or for the next."""
        return self.queue is not None and not (self.outcome or self.resumed_as or self.is_alive)

    @property
    def is_over(self) -> bool:
        """Whether the run is neither alive nor waiting for a worker."""
        return not (self.is_alive or self.is_queued)

    @property
    def active_at(self) -> float:
        """When it was last written to. Each commit renews its lease, the last one too."""
        return max(self.started_at, self.lease_until - LEASE_SECONDS, self.cancelled_at or 0)

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.id, self.started_at)

    @property
    def state(self) -> str:
        """The word for the run in listings: its outcome, or else running, queued, moved or died."""
        if self.outcome or self.is_alive:
            return self.outcome or "running"
        return "queued" if self.is_queued else "moved" if self.queue else "died"


@dataclass(frozen=True)
class NewRun:
    """A run that is to be added to the store."""

    id: str
    holder: str | None
    """The token of the process that runs it. None for a run that is submitted to workers."""
    objective: str
    resumes: RunRow | None
    tenant: str | None
    graph: str
    conversation_id: str | None
    labels: Mapping[str, str]
    queue: str | None = None
    turn: turns.NewTurn | None = None


@dataclass(frozen=True)
class Takeover:
    """A new holder's claim to a submitted run that is in the store already."""

    row: RunRow
    holder: str
    opening: Entry | None
    """The entry to replace the journal's first. It comes from the run's first worker, which knows the graph."""
    graph: str
    turn: turns.NewTurn | None


@dataclass(frozen=True)
class Ending:
    """What a run's last commit records, besides its last entries."""

    outcome: str
    cost_usd: str
    budget_dimension: str | None
    usage: str
    answer: turns.Answer | None


@dataclass(frozen=True)
class Batch:
    """One run's numbered journal entries, audit lines and public events for one commit."""

    run_id: str
    holder: str
    journal: Sequence[tuple[int, Entry]]
    audit: Sequence[tuple[int, str]]
    events: Sequence[tuple[int, str]]
    is_last: bool
    ending: Ending | None
    """A last batch with none leaves the run to another worker."""


def begin(database: Database, run: NewRun) -> None:
    """Add a run's row, inside a transaction. Of two that resume one run, the second is refused."""
    if old := run.resumes:
        # Taking the holder away fences off a process that is only paused.
        is_ours = _change_holder(database, old, None)
        if _is_held(database, run.id, run.holder):
            return
        require_not_resumed(row(database, old.id))
        if not is_ours:
            raise still_running(old.id)
    now = database.now()
    values = (run.id, old.root_id if old else run.id, old and old.id, run.holder, run.objective, run.tenant, run.queue)
    is_new = database.change(
        "INSERT INTO runs (id, root_id, resumed_from, holder, objective, tenant, queue, graph, conversation_id, "
        "started_at, lease_until) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING",
        *(*values, run.graph, run.conversation_id, now, now + LEASE_SECONDS),
    )
    if is_new:
        database.insert("labels", [(run.id, *label, now) for label in run.labels.items()])
        if run.turn:
            turns.begin(database, run.turn)
    elif not _is_held(database, run.id, run.holder):
        raise RunConflict(f"The store already has a run {run.id!r}. Give this one another id, or resume that one.")


def take_over(database: Database, run: Takeover) -> None:
    """Give a submitted run its new holder, or raise if it was written to or resumed. Call it inside a transaction."""
    id = run.row.id
    if not _change_holder(database, run.row, run.holder) and not _is_held(database, id, run.holder):
        raise still_running(id)
    require_not_resumed(row(database, id))
    if run.opening:
        database.change("UPDATE journal SET data = ? WHERE run_id = ? AND seq = 1", run.opening.data, id)
        database.queue_change("UPDATE runs SET graph = ? WHERE id = ?", run.graph, id)
    if run.turn:
        turns.begin(database, run.turn)


def cancel(database: Database, run_id: str) -> None:
    """Ask a run to stop, unless it has ended. Call it inside a transaction."""
    database.change("UPDATE runs SET cancelled_at = ? WHERE id = ? AND outcome IS NULL", database.now(), run_id)


def evict(database: Database, run: RunRow) -> None:
    """Take a run from the process that held it when it was read, which can then do nothing more.

    Call it inside a transaction.
    """
    database.change("UPDATE runs SET holder = NULL WHERE id = ? AND holder = ?", run.id, run.holder)


def append(database: Database, batches: Sequence[Batch], *, may_repeat: bool = False) -> dict[str, bool]:
    """Write the batches and renew their leases, inside a transaction.

    Return whether each holder that still has its run is asked to cancel it. Nothing is written for the others. Set
    `may_repeat` after a commit whose answer was lost.
    """
    ids, holders = [it.run_id for it in batches], dict.fromkeys((it.holder for it in batches), False)
    held = f"id IN {marks(ids)} AND holder IN {marks(holders)}"
    until = round(database.now(), 1) + LEASE_SECONDS  # An unchanged row need not be written.
    renewal = f"UPDATE runs SET lease_until = ? WHERE {held}"
    if database.change(f"{renewal} AND cancelled_at IS NULL", until, *ids, *holders) < len(batches):
        database.change(renewal, until, *ids, *holders)
        found = database.rows(f"SELECT holder, cancelled_at FROM runs WHERE {held}", *ids, *holders)
        holders = {holder: cancelled_at is not None for holder, cancelled_at in found}
        batches = [it for it in batches if it.holder in holders]
    for batch in batches if may_repeat else ():
        for table, numbered in (("journal", batch.journal), ("audit", batch.audit), ("events", batch.events)):
            if numbered:
                database.queue_change(
                    f"DELETE FROM {table} WHERE run_id = ? AND seq >= ?", batch.run_id, numbered[0][0]
                )
    database.insert("journal", [(it.run_id, seq, *entry) for it in batches for seq, entry in it.journal])
    database.insert("audit", [(it.run_id, *line) for it in batches for line in it.audit])
    database.insert("events", [(it.run_id, *event) for it in batches for event in it.events])
    for batch in batches:
        if ending := batch.ending:
            database.queue_change(
                "UPDATE runs SET outcome = ?, cost_usd = ?, budget_dimension = ?, usage = ? WHERE id = ?",
                *(ending.outcome, ending.cost_usd, ending.budget_dimension, ending.usage, batch.run_id),
            )
            if ending.answer:
                turns.answer(database, ending.answer)
        elif batch.is_last:
            database.queue_change("UPDATE runs SET lease_until = ? WHERE id = ?", database.now() - 1, batch.run_id)
    return holders


def try_to_lock(database: Database, run_ids: Sequence[str]) -> bool:
    """Lock runs' rows until the transaction is over, and return whether all were there and free.

    It never waits, and so cannot deadlock with a commit of live runs.
    """
    lock = database.for_update and f"{database.for_update} SKIP LOCKED"
    return all(
        len(database.rows(f"SELECT id FROM runs WHERE id IN {marks(ids)}{lock}", *ids)) == len(ids)
        for ids in _in_batches(run_ids)
    )


def erase(database: Database, *run_ids: str) -> None:
    """Delete all that the store has of these runs, with no checks. Call it inside a transaction."""
    for ids in _in_batches(run_ids):
        for table in ("journal", "audit", "events", "labels"):
            database.queue_change(f"DELETE FROM {table} WHERE run_id IN {marks(ids)}", *ids)
        database.queue_change(f"DELETE FROM turns WHERE root_id IN {marks(ids)}", *ids)
        database.change(f"DELETE FROM runs WHERE id IN {marks(ids)}", *ids)


def erase_if_untouched(database: Database, run: RunRow) -> bool:
    """Erase a run unless it was written to since it was read, and return whether it was erased.

    Call it inside a transaction.
    """
    if is_untouched := _change_holder(database, run, None):
        erase(database, run.id)
    return is_untouched


def delete(database: Database, run_id: str, *, with_its_chain: bool) -> list[str]:
    """Delete a run that is over, in a transaction of its own, and return the ids of all that were deleted.

    A chain goes whole: a later run reads the earlier journals, and an earlier one could be resumed twice.
    """
    with database.transaction():
        root_id = row(database, run_id).root_id
        database.rows(f"SELECT id FROM runs WHERE root_id = ?{database.for_update}", root_id)
        chain = _chain(database, row(database, run_id).root_id)  # It may have changed during the wait for the lock.
        ids = [it.id for it in chain]
        if len(chain) > 1 and not with_its_chain:
            raise ConfigurationError(
                f"Run {run_id!r} is part of a chain of resumed runs, which can only be deleted whole: "
                f"{', '.join(map(repr, ids))}. Pass --chain to do that."
            )
        if chain[-1].is_alive:
            raise still_running(chain[-1].id)
        if chain[-1].is_queued:
            raise RunConflict(f"Run {chain[-1].id!r} is waiting for a worker. Cancel it first.")
        erase(database, *ids)
    database.leave_no_trace()
    return ids


def row(database: Database, run_id: str, tenant: str | None = None) -> RunRow:
    """Return a run's row, or raise `UnknownRun`, as for one that is not a given tenant's."""
    found = rows(database, "WHERE run.id = ?", run_id)
    if not found or tenant not in (None, found[0].tenant):
        raise UnknownRun(f"The store {database.name!r} has no run {run_id!r}.")
    return found[0]


def leading_to(database: Database, run_id: str) -> list[RunRow]:
    """Return the rows of all the runs that a run goes on from, oldest first, and then its own."""
    chain = _chain(database, row(database, run_id).root_id)
    return chain[: [it.id for it in chain].index(run_id) + 1]


def journal(database: Database, run_id: str) -> list[Entry]:
    """Return a run's journal entries, in order."""
    return [Entry(*it) for it in database.rows(_ENTRIES, run_id)]


def first_entry(database: Database, run_id: str) -> Entry:
    return Entry(*database.rows(f"{_ENTRIES} LIMIT 1", run_id)[0])


def last_entry(database: Database, run_id: str) -> Entry:
    return Entry(*database.rows(f"{_ENTRIES} DESC LIMIT 1", run_id)[0])


def audit(database: Database, run_id: str, *, only_last: bool = False) -> list[str]:
    """Return the lines of a run's audit log, in order."""
    order = "DESC LIMIT 1" if only_last else ""
    return [it for (it,) in database.rows(f"SELECT record FROM audit WHERE run_id = ? ORDER BY seq {order}", run_id)]


def require_not_resumed(run: RunRow) -> None:
    if run.resumed_as is not None:
        raise AlreadyResumed(run.id, run.resumed_as)


def still_running(run_id: str) -> ConfigurationError:
    """Return the error for a run that a process still holds."""
    return RunConflict(f"Run {run_id!r} is still running. Wait for it to end, or cancel it.")


def damaged_journal(run_id: str) -> DatabaseError:
    """Return the error for a run whose journal cannot be decoded."""
    return DatabaseError(f"the journal of run {run_id!r} is damaged")


def listed_name(graph: str) -> str:
    """Return a graph's name as listings have it."""
    return one_line(graph[:LISTED_CHARACTERS])


def _change_holder(database: Database, run: RunRow, holder: str | None) -> bool:
    """Set a run's holder, and return whether that was done.

    It is done only if nobody has written to the run since it was read, which would have changed its lease.
    """
    sql = "UPDATE runs SET holder = ? WHERE id = ? AND lease_until = ? AND COALESCE(holder, '') = ?"
    return bool(database.change(sql, holder, run.id, run.lease_until, run.holder or ""))


def _is_held(database: Database, run_id: str, holder: str | None) -> bool:
    """Whether `holder` has the run already, as after a commit whose answer was lost."""
    return bool(database.rows("SELECT 1 FROM runs WHERE id = ? AND holder = ?", run_id, holder))


def chains(database: Database, root_ids: Sequence[str]) -> dict[str, list[RunRow]]:
    """Return the rows of the chain that begins with each of these runs, oldest first."""
    by_id: dict[str, RunRow] = {}
    for ids in _in_batches(root_ids):
        by_id |= {it.id: it for it in rows(database, f"WHERE run.root_id IN {marks(ids)}", *ids)}
    found = {id: [by_id[id]] for id in root_ids}
    for chain in found.values():
        while (next_id := chain[-1].resumed_as) is not None:
            chain.append(by_id[next_id])
    return found


def _in_batches(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[at : at + _IDS_AT_ONCE] for at in range(0, len(ids), _IDS_AT_ONCE))


def _chain(database: Database, root_id: str) -> list[RunRow]:
    return chains(database, [root_id])[root_id]


def rows(database: Database, clause: str, *values: object) -> list[RunRow]:
    """Return the rows that `clause` selects, in which a run is `run` and the one that resumes it is `next`."""
    found, now = database.rows(f"{_ROWS} {clause}", *values), database.now()
    return [RunRow(now, *it) for it in found]
