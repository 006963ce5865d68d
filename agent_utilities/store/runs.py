"""The SQL of runs: beginning, appending under a lease, reading and deleting."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent_utilities.models.errors import AlreadyResumed, ConfigurationError, RunConflict, UnknownRun
from agent_utilities.store.database import Database
from agent_utilities.store.journal import Entry

LEASE_SECONDS = 6
RENEWAL_SECONDS = 1

_ROWS = """
    SELECT run.id, run.root_id, run.resumed_from, next.id, run.started_at, run.holder, run.lease_until, run.objective,
        run.outcome, run.cost_usd
    FROM runs run LEFT JOIN runs next ON next.resumed_from = run.id
"""


@dataclass(frozen=True)
class Row:
    read_at: float
    id: str
    root_id: str
    resumed_from: str | None
    resumed_as: str | None
    started_at: float
    holder: str | None
    """Who may append to it. None once it has ended or been taken over."""
    lease_until: float
    objective: str
    outcome: str | None
    cost_usd: str | None

    @property
    def is_alive(self) -> bool:
        return self.holder is not None and self.lease_until > self.read_at

    @property
    def state(self) -> str:
        return self.outcome or ("running" if self.is_alive else "died")


@dataclass(frozen=True)
class NewRun:
    id: str
    holder: str
    objective: str
    resumes: Row | None


@dataclass(frozen=True)
class Batch:
    run_id: str
    holder: str
    journal: Sequence[tuple[int, Entry]]
    audit: Sequence[tuple[int, str]]
    ending: tuple[str, str] | None
    """The outcome and the cost."""


def begin(database: Database, run: NewRun) -> None:
    """Inside a transaction. Of two that resume one run, the second is refused."""
    if old := run.resumes:
        # Taking the holder away fences off a process that is only paused. An unchanged lease shows that the
        # journal has not grown since it was read.
        is_ours = database.change(
            "UPDATE runs SET holder = NULL WHERE id = ? AND lease_until = ?", old.id, old.lease_until
        )
        require_not_resumed(row(database, old.id))
        if not is_ours:
            raise still_running(old.id)
    values = (run.id, old.root_id if old else run.id, old and old.id, database.now(), run.holder, run.objective)
    is_new = database.change(
        "INSERT INTO runs (id, root_id, resumed_from, started_at, holder, objective, lease_until) "
        "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING",
        *values,
        database.now() + LEASE_SECONDS,
    )
    if not is_new:
        raise RunConflict(f"The store already has a run {run.id!r}. Give this one another id, or resume that one.")


def append(database: Database, batch: Batch) -> bool:
    """Inside a transaction. It renews the lease. False, and nothing is written, if the run has been taken over."""
    id, until = batch.run_id, round(database.now(), 1) + LEASE_SECONDS  # An unchanged row need not be written.
    if not database.change("UPDATE runs SET lease_until = ? WHERE id = ? AND holder = ?", until, id, batch.holder):
        return False
    if batch.journal:
        database.change_many("INSERT INTO journal VALUES (?, ?, ?, ?)", [(id, n, *it) for n, it in batch.journal])
    if batch.audit:
        database.change_many("INSERT INTO audit VALUES (?, ?, ?)", [(id, *it) for it in batch.audit])
    if batch.ending:
        database.change("UPDATE runs SET holder = NULL, outcome = ?, cost_usd = ? WHERE id = ?", *batch.ending, id)
    return True


def erase(database: Database, run_id: str) -> None:
    """Inside a transaction."""
    database.change("DELETE FROM journal WHERE run_id = ?", run_id)
    database.change("DELETE FROM audit WHERE run_id = ?", run_id)
    database.change("DELETE FROM runs WHERE id = ?", run_id)


def delete(database: Database, run_id: str, *, with_its_chain: bool) -> list[str]:
    """A chain goes whole: a later run reads the earlier journals, and an earlier one could be resumed twice."""
    with database.transaction():
        chain = _chain(database, row(database, run_id).root_id)
        ids = [it.id for it in chain]
        if len(chain) > 1 and not with_its_chain:
            raise ConfigurationError(
                f"Run {run_id!r} is part of a chain of resumed runs, which can only be deleted whole: "
                f"{', '.join(map(repr, ids))}. Pass --chain to do that."
            )
        if chain[-1].is_alive:
            raise still_running(chain[-1].id)
        for id in ids:
            erase(database, id)
    database.leave_no_trace()
    return ids


def row(database: Database, run_id: str) -> Row:
    found = _rows(database, "WHERE run.id = ?", run_id)
    if not found:
        raise UnknownRun(f"The store {database.name!r} has no run {run_id!r}.")
    return found[0]


def latest(database: Database, limit: int) -> list[Row]:
    return _rows(database, "ORDER BY run.started_at DESC, run.id LIMIT ?", limit)


def ended(database: Database) -> list[str]:
    """The ids of those that were not cancelled, the newest first."""
    sql = "SELECT id FROM runs WHERE outcome <> 'cancelled' ORDER BY started_at DESC, id"
    return [it for (it,) in database.rows(sql)]


def ends_of_journal(database: Database, run_id: str) -> list[str]:
    """The data of its first entry and its last."""
    sql = "SELECT data FROM journal WHERE run_id = ? ORDER BY seq {} LIMIT 1"
    return [it for order in ("ASC", "DESC") for (it,) in database.rows(sql.format(order), run_id)]


def leading_to(database: Database, run_id: str) -> list[Row]:
    """The run, after all that it goes on from."""
    chain = _chain(database, row(database, run_id).root_id)
    return chain[: [it.id for it in chain].index(run_id) + 1]


def journal(database: Database, run_id: str) -> list[Entry]:
    return [Entry(*it) for it in database.rows("SELECT kind, data FROM journal WHERE run_id = ? ORDER BY seq", run_id)]


def audit(database: Database, run_id: str, *, only_last: bool = False) -> list[str]:
    order = "DESC LIMIT 1" if only_last else ""
    return [it for (it,) in database.rows(f"SELECT record FROM audit WHERE run_id = ? ORDER BY seq {order}", run_id)]


def require_not_resumed(run: Row) -> None:
    if run.resumed_as is not None:
        raise AlreadyResumed(run.id, run.resumed_as)


def still_running(run_id: str) -> ConfigurationError:
    return RunConflict(f"Run {run_id!r} is still running. Wait for it to end, or stop its process.")


def _chain(database: Database, root_id: str) -> list[Row]:
    by_id = {it.id: it for it in _rows(database, "WHERE run.root_id = ?", root_id)}
    chain = [by_id[root_id]]
    while (next_id := chain[-1].resumed_as) is not None:
        chain.append(by_id[next_id])
    return chain


def _rows(database: Database, clause: str, *values: object) -> list[Row]:
    now = database.now()
    return [Row(now, *it) for it in database.rows(f"{_ROWS} {clause}", *values)]
