"""Opens a store, and says so plainly if it will not do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agent_utilities.models.errors import ConfigurationError, NoStore, StoreUnreachable
from agent_utilities.store.sql.address import Address, PostgresUrl
from agent_utilities.store.sql.database import Database, DatabaseError, Missing, OpenMode, Unreachable
from agent_utilities.store.sql.schema import MIGRATIONS, Migration, format_of, migrate
from agent_utilities.store.sql.sqlite import Sqlite


def open_store(address: Address, mode: OpenMode, migrations: Sequence[Migration] = MIGRATIONS) -> Database:
    """Open a store, and migrate it to the newest format unless it is only to be read.

    One that is refused is left as it was.
    """
    database = _postgres(address) if isinstance(address, PostgresUrl) else Sqlite(address, mode)
    try:
        with database.transaction(writes=False):
            version = format_of(database, len(migrations))
        if version == 0 and mode != "create":
            raise Missing("it is empty")
        if mode != "read":
            database.prepare_to_write()
            if version < len(migrations):
                migrate(database, migrations)
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def as_callers_mistake(address: Address) -> Iterator[None]:
    """Turn a `DatabaseError` into a `ConfigurationError`.

    Before a run starts, a store that will not do is for the caller to mend.
    """
    try:
        yield
    except DatabaseError as error:
        kind = {Missing: NoStore, Unreachable: StoreUnreachable}.get(type(error), ConfigurationError)
        raise kind(f"The store {str(address)!r} cannot be used: {error}.") from error


@contextmanager
def in_transaction(address: Address, mode: OpenMode) -> Iterator[Database]:
    """Open a store for one transaction. It waits on the store, so use it in a thread."""
    with (
        as_callers_mistake(address),
        open_store(address, mode) as database,
        database.transaction(writes=mode != "read"),
    ):
        yield database


def prepare_store(address: Address) -> None:
    """Create or migrate a store, so as to fail now on what would fail every run."""
    with as_callers_mistake(address):
        open_store(address, "create").close()


def _postgres(url: PostgresUrl) -> Database:
    try:
        from agent_utilities.store.sql.postgres import Postgres
    except ImportError as error:
        raise ConfigurationError(
            "A PostgreSQL store needs the postgres extra. From a checkout: pip install '.[postgres]'"
        ) from error
    return Postgres(url)
