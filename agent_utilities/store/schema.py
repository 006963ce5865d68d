"""The store's tables, and the steps that bring an older store up to them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.store.database import Access, Database, DatabaseError

Migration = Sequence[str]

# A store's format is the number of these that it has had. A released one is never changed: add another.
# The SQL is what SQLite and PostgreSQL have in common.
MIGRATIONS: Sequence[Migration] = [
    [
        "CREATE TABLE agent_utilities_format (version INTEGER NOT NULL)",
        "INSERT INTO agent_utilities_format VALUES (0)",
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            root_id TEXT NOT NULL,
            resumed_from TEXT UNIQUE,
            started_at DOUBLE PRECISION NOT NULL,
            holder TEXT,
            lease_until DOUBLE PRECISION NOT NULL,
            objective TEXT NOT NULL,
            outcome TEXT,
            cost_usd TEXT
        )""",
        "CREATE INDEX runs_by_root ON runs (root_id)",
        """CREATE TABLE journal (
            run_id TEXT NOT NULL,
            seq BIGINT NOT NULL,
            kind TEXT NOT NULL,
            data TEXT NOT NULL,
            PRIMARY KEY (run_id, seq)
        )""",
        """CREATE TABLE audit (
            run_id TEXT NOT NULL,
            seq BIGINT NOT NULL,
            record TEXT NOT NULL,
            PRIMARY KEY (run_id, seq)
        )""",
    ],
    [],  # Journal entries have more fields and kinds, which an earlier version would take for damage.
]


def open_store(path: Path, access: Access, migrations: Sequence[Migration] = MIGRATIONS) -> Database:
    """In the newest format. A file that is refused is left as it was."""
    database = Database(path, access)
    try:
        with database.transaction(writes=False):
            version = _format_of(database, len(migrations))
        if version == 0 and access != "create":
            raise DatabaseError("it is empty")
        if access == "read" and not any(migrations[version:]):
            return database  # It can be read as it is, and may be read-only.
        database.prepare_to_write()
        if version < len(migrations):
            _migrate(database, migrations)
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def as_callers_mistake(path: Path) -> Iterator[None]:
    """Before a run starts, a store that will not do is for the caller to mend."""
    try:
        yield
    except DatabaseError as error:
        raise ConfigurationError(f"The store {str(path)!r} cannot be used: {error}.") from error


def _format_of(database: Database, newest: int) -> int:
    tables = database.tables()
    if not tables:
        return 0
    rows = database.rows("SELECT version FROM agent_utilities_format") if "agent_utilities_format" in tables else []
    if len(rows) != 1 or not isinstance(version := rows[0][0], int) or version < 1:
        raise DatabaseError("it is a database, but not a store")
    if version > newest:
        raise DatabaseError(
            f"a newer version of agent-utilities wrote it, in format {version}. This one reads up to {newest}, so "
            "upgrade it"
        )
    return version


def _migrate(database: Database, migrations: Sequence[Migration]) -> None:
    with database.transaction():  # All or nothing. Another process may have got there first.
        for migration in migrations[_format_of(database, len(migrations)) :]:
            for statement in migration:
                database.change(statement)
        database.change("UPDATE agent_utilities_format SET version = ?", len(migrations))
