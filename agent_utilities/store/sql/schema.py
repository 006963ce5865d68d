"""The store's tables, and the steps that bring an older store up to them."""

from collections.abc import Sequence
from contextlib import suppress

from agent_utilities.store.sql import summaries
from agent_utilities.store.sql.database import Database, DatabaseError

Migration = Sequence[str]

_FIRST_FORMAT_WITH_SUMMARIES = 4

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
    [  # The journal also has the write log's entries.
        "CREATE TABLE adjustments (tenant TEXT NOT NULL, made_at DOUBLE PRECISION NOT NULL, data TEXT NOT NULL)",
        "CREATE INDEX adjustments_by_tenant ON adjustments (tenant, made_at)",
        "ALTER TABLE runs ADD COLUMN graph TEXT",
        "ALTER TABLE runs ADD COLUMN conversation_id TEXT",
        "ALTER TABLE runs ADD COLUMN cancelled_at DOUBLE PRECISION",
        "ALTER TABLE runs ADD COLUMN budget_dimension TEXT",
        "ALTER TABLE runs ADD COLUMN usage TEXT",
        "CREATE INDEX runs_by_graph ON runs (graph, started_at)",
        "CREATE INDEX runs_by_outcome ON runs (outcome, started_at)",
        "CREATE INDEX runs_by_tenant ON runs (tenant, started_at) WHERE tenant IS NOT NULL",
        "CREATE INDEX runs_by_conversation ON runs (conversation_id, started_at) WHERE conversation_id IS NOT NULL",
        """CREATE TABLE labels (
            run_id TEXT NOT NULL,
            name TEXT NOT NULL,
            value TEXT NOT NULL,
            started_at DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (run_id, name)
        )""",
        "CREATE INDEX labels_by_value ON labels (name, value, started_at)",
        """CREATE TABLE turns (
            root_id TEXT PRIMARY KEY,
            conversation TEXT NOT NULL,
            first_number BIGINT NOT NULL,
            number BIGINT NOT NULL,
            is_shown INTEGER NOT NULL,
            query TEXT NOT NULL,
            output TEXT,
            messages TEXT
        )""",
        "CREATE INDEX turns_by_conversation ON turns (conversation, number, is_shown)",
        """CREATE TABLE events (
            run_id TEXT NOT NULL,
            seq BIGINT NOT NULL,
            data TEXT NOT NULL,
            PRIMARY KEY (run_id, seq)
        )""",
    ],
]


def format_of(database: Database, newest: int) -> int:
    """Return a store's format, or 0 for an empty database. Raise if it is no store, or is newer than `newest`."""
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


def migrate(database: Database, migrations: Sequence[Migration]) -> None:
    """Apply the migrations that a store has not had yet."""
    with database.transaction():  # All or nothing. Another process may have got there first.
        database.prepare_to_migrate()
        version = format_of(database, len(migrations))
        for migration in migrations[version:]:
            for statement in migration:
                database.change(statement)
        database.change("UPDATE agent_utilities_format SET version = ?", len(migrations))
    if 0 < version < _FIRST_FORMAT_WITH_SUMMARIES:
        with suppress(DatabaseError):  # Readers can do without.
            summaries.fill_in(database)
