"""The store's tables, and the steps that bring an older store up to them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agent_utilities.models.errors import ConfigurationError, NoStore, StoreUnreachable
from agent_utilities.store.address import Address, PostgresUrl
from agent_utilities.store.database import Access, Database, DatabaseError, Missing, Unreachable
from agent_utilities.store.sqlite import Sqlite

Migration = Sequence[str]

# A store's format is the number of these that it has had. A released one is never changed: add another.
# Reading migrates nothing, since a store may be read-only. So a migration only adds, and readers do without.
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
    [
        "ALTER TABLE runs ADD COLUMN tenant TEXT",
        "ALTER TABLE runs ADD COLUMN queue TEXT",
        "CREATE INDEX runs_by_start ON runs (started_at)",
        # Amounts are text, since picodollars soon pass 64 bits.
        "CREATE TABLE quotas (tenant TEXT PRIMARY KEY, terms TEXT NOT NULL, tally TEXT NOT NULL)",
        """CREATE TABLE holds (
            id TEXT PRIMARY KEY,
            tenant TEXT NOT NULL,
            run_id TEXT NOT NULL,
            holder TEXT NOT NULL,
            data TEXT NOT NULL
        )""",
        "CREATE INDEX holds_by_tenant ON holds (tenant)",
    ],
]


def open_store(address: Address, access: Access, migrations: Sequence[Migration] = MIGRATIONS) -> Database:
    """In the newest format, unless it is only to be read. One that is refused is left as it was."""
    database = _postgres(address) if isinstance(address, PostgresUrl) else Sqlite(address, access)
    try:
        with database.transaction(writes=False):
            version = _format_of(database, len(migrations))
        if version == 0 and access != "create":
            raise Missing("it is empty")
        if access != "read":
            database.prepare_to_write()
            if version < len(migrations):
                _migrate(database, migrations)
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def as_callers_mistake(address: Address) -> Iterator[None]:
    """Before a run starts, a store that will not do is for the caller to mend."""
    try:
        yield
    except DatabaseError as error:
        kind = {Missing: NoStore, Unreachable: StoreUnreachable}.get(type(error), ConfigurationError)
        raise kind(f"The store {str(address)!r} cannot be used: {error}.") from error


@contextmanager
def in_transaction(address: Address, access: Access) -> Iterator[Database]:
    """It waits on the store, so use it in a thread."""
    with (
        as_callers_mistake(address),
        open_store(address, access) as database,
        database.transaction(writes=access != "read"),
    ):
        yield database


def prepare_store(address: Address) -> None:
    """Make it, or fail now on what would fail every run."""
    with as_callers_mistake(address):
        open_store(address, "create").close()


def _postgres(url: PostgresUrl) -> Database:
    try:
        from agent_utilities.store.postgres import Postgres
    except ImportError as error:
        raise ConfigurationError(
            "A PostgreSQL store needs the postgres extra. From a checkout: pip install '.[postgres]'"
        ) from error
    return Postgres(url)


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
        database.prepare_to_migrate()
        for migration in migrations[_format_of(database, len(migrations)) :]:
            for statement in migration:
                database.change(statement)
        database.change("UPDATE agent_utilities_format SET version = ?", len(migrations))
