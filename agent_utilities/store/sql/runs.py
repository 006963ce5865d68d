"""The SQL of runs: beginning, appending under a lease, reading and deleting."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent_utilities.models.errors import AlreadyResumed, ConfigurationError, RunConflict, UnknownRun
from agent_utilities.store.journal import Entry
from agent_utilities.store.sql.database import Database, marks

LEASE_SECONDS = 6
RENEWAL_SECONDS = 1

_ENTRIES = "SELECT kind, data FROM journal WHERE run_id = ? ORDER BY seq"
_ROWS = "SELECT next.id, run.* FROM runs run LEFT JOIN runs next ON next.resumed_from = run.id"


@dataclass(frozen=True)
class Ticket:
    """Names a submitted run. Its id alone could be given to another, once it is deleted."""

    run_id: str
    submitted_at: float


@dataclass(frozen=True)
class RunRow:
    read_at: float
    resumed_as: str | None

    # The table's columns, in order. An older store lacks those with defaults.
    id: str
    root_id: str
    resumed_from: str | None
    started_at: float
    holder: str | None
    """Who may append to it, until it has an outcome. Each process that has a run has a token of its own."""
    lease_until: float
    objective: str
    outcome: str | None
    cost_usd: str | None
    tenant: str | None = None
    queue: str | None = None
    """That of the workers to which it was submitted."""

    @property
    def is_alive(self) -> bool:
        return self.holder is not None and self.outcome is None and self.lease_until > self.read_at

    @property
    def is_queued(self) -> bool:
        """For its first worker, or for the next."""
        return self.queue is not None and not (self.outcome or self.resumed_as or self.is_alive)

    @property
    def is_over(self) -> bool:
        return not (self.is_alive or self.is_queued)

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.id, self.started_at)

    @property
    def state(self) -> str:
        if self.outcome or self.is_alive:
            return self.outcome or "running"
        return "queued" if self.is_queued else "moved" if self.queue else "died"


@dataclass(frozen=True)
class NewRun:
    id: str
    holder: str | None
    """None for one that is submitted."""
    objective: str
    resumes: RunRow | None
    tenant: str | None
    queue: str | None = None


@dataclass(frozen=True)
class Takeover:
    """Of a run that was submitted."""

    row: RunRow
    holder: str
    opening: Entry | None
    """From its first worker, which knows the graph."""


@dataclass(frozen=True)
class Batch:
    run_id: str
    holder: str
    journal: Sequence[tuple[int, Entry]]
    audit: Sequence[tuple[int, str]]
    is_last: bool
    ending: tuple[str, str] | None
    """The outcome and the cost. A last batch with none leaves the run to another worker."""


def begin(database: Database, run: NewRun) -> None:
    """Inside a transaction. Of two that resume one run, the second is refused."""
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
        "INSERT INTO runs (id, root_id, resumed_from, holder, objective, tenant, queue, started_at, lease_until) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING",
        *values,
        now,
        now + LEASE_SECONDS,
    )
    if not is_new and not _is_held(database, run.id, run.holder):
        raise RunConflict(f"The store already has a run {run.id!r}. Give this one another id, or resume that one.")


def take_over(database: Database, run: Takeover) -> None:
    """Inside a transaction."""
    id = run.row.id
    if not _change_holder(database, run.row, run.holder) and not _is_held(database, id, run.holder):
        raise still_running(id)
    require_not_resumed(row(database, id))
    if run.opening:
        database.change("UPDATE journal SET data = ? WHERE run_id = ? AND seq = 1", run.opening.data, id)


def evict(database: Database, run: RunRow) -> None:
    """Inside a transaction. The process that held `run` when it was read can do nothing more."""
    database.change("UPDATE runs SET holder = NULL WHERE id = ? AND holder = ?", run.id, run.holder)


def append(database: Database, batches: Sequence[Batch], *, may_repeat: bool = False) -> set[str]:
    """Inside a transaction. It renews the leases, and gives the holders that still have their runs.

    Nothing is written for the others. A commit whose answer was lost `may_repeat`.
    """
    ids, holders = [it.run_id for it in batches], [it.holder for it in batches]
    held = f"id IN {marks(ids)} AND holder IN {marks(holders)}"
    until = round(database.now(), 1) + LEASE_SECONDS  # An unchanged row need not be written.
    if database.change(f"UPDATE runs SET lease_until = ? WHERE {held}", until, *ids, *holders) < len(batches):
        holders = [it for (it,) in database.rows(f"SELECT holder FROM runs WHERE {held}", *ids, *holders)]
        batches = [it for it in batches if it.holder in holders]
    for batch in batches if may_repeat else ():
        for table, numbered in (("journal", batch.journal), ("audit", batch.audit)):
            if numbered:
                database.queue_change(
                    f"DELETE FROM {table} WHERE run_id = ? AND seq >= ?", batch.run_id, numbered[0][0]
                )
    database.insert("journal", [(it.run_id, seq, *entry) for it in batches for seq, entry in it.journal])
    database.insert("audit", [(it.run_id, *line) for it in batches for line in it.audit])
    for batch in batches:
        if batch.ending:
            database.queue_change("UPDATE runs SET outcome = ?, cost_usd = ? WHERE id = ?", *batch.ending, batch.run_id)
        elif batch.is_last:
            database.queue_change("UPDATE runs SET lease_until = ? WHERE id = ?", database.now() - 1, batch.run_id)
    return set(holders)


def erase(database: Database, run_id: str) -> None:
    """Inside a transaction."""
    database.change("DELETE FROM journal WHERE run_id = ?", run_id)
    database.change("DELETE FROM audit WHERE run_id = ?", run_id)
    database.change("DELETE FROM runs WHERE id = ?", run_id)


def erase_if_untouched(database: Database, run: RunRow) -> bool:
    """Inside a transaction."""
    if is_untouched := _change_holder(database, run, None):
        erase(database, run.id)
    return is_untouched


def delete(database: Database, run_id: str, *, with_its_chain: bool) -> list[str]:
    """A chain goes whole: a later run reads the earlier journals, and an earlier one could be resumed twice."""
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
        for id in ids:
            erase(database, id)
    database.leave_no_trace()
    return ids


def row(database: Database, run_id: str) -> RunRow:
    found = _rows(database, "WHERE run.id = ?", run_id)
    if not found:
        raise UnknownRun(f"The store {database.name!r} has no run {run_id!r}.")
    return found[0]


def latest(database: Database, limit: int) -> list[RunRow]:
    return _rows(database, "ORDER BY run.started_at DESC, run.id LIMIT ?", limit)


def ended(database: Database) -> list[str]:
    """The ids of those that were not cancelled, the newest first."""
    sql = "SELECT id FROM runs WHERE outcome <> 'cancelled' ORDER BY started_at DESC, id"
    return [it for (it,) in database.rows(sql)]


def leading_to(database: Database, run_id: str) -> list[RunRow]:
    """The run, after all that it goes on from."""
    chain = _chain(database, row(database, run_id).root_id)
    return chain[: [it.id for it in chain].index(run_id) + 1]


def journal(database: Database, run_id: str) -> list[Entry]:
    return [Entry(*it) for it in database.rows(_ENTRIES, run_id)]


def first_entry(database: Database, run_id: str) -> Entry:
    return Entry(*database.rows(f"{_ENTRIES} LIMIT 1", run_id)[0])


def last_entry(database: Database, run_id: str) -> Entry:
    return Entry(*database.rows(f"{_ENTRIES} DESC LIMIT 1", run_id)[0])


def audit(database: Database, run_id: str, *, only_last: bool = False) -> list[str]:
    order = "DESC LIMIT 1" if only_last else ""
    return [it for (it,) in database.rows(f"SELECT record FROM audit WHERE run_id = ? ORDER BY seq {order}", run_id)]


def require_not_resumed(run: RunRow) -> None:
    if run.resumed_as is not None:
        raise AlreadyResumed(run.id, run.resumed_as)


def still_running(run_id: str) -> ConfigurationError:
    return RunConflict(f"Run {run_id!r} is still running. Wait for it to end, or stop its process.")


def _change_holder(database: Database, run: RunRow, holder: str | None) -> bool:
    """Only if nobody has written to the run since it was read, which would have changed its lease."""
    sql = "UPDATE runs SET holder = ? WHERE id = ? AND lease_until = ? AND COALESCE(holder, '') = ?"
    return bool(database.change(sql, holder, run.id, run.lease_until, run.holder or ""))


def _is_held(database: Database, run_id: str, holder: str | None) -> bool:
    """By a commit whose answer was lost."""
    return bool(database.rows("SELECT 1 FROM runs WHERE id = ? AND holder = ?", run_id, holder))


def _chain(database: Database, root_id: str) -> list[RunRow]:
    by_id = {it.id: it for it in _rows(database, "WHERE run.root_id = ?", root_id)}
    chain = [by_id[root_id]]
    while (next_id := chain[-1].resumed_as) is not None:
        chain.append(by_id[next_id])
    return chain


def _rows(database: Database, clause: str, *values: object) -> list[RunRow]:
    found, now = database.rows(f"{_ROWS} {clause}", *values), database.now()
    return [RunRow(now, *it) for it in found]
