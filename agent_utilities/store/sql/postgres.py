"""A store in PostgreSQL, in a schema of its own.

Each statement goes as one message, with no COPY and no pipeline. A process that is paused is then always idle in its
transaction, which the server soon ends, so its locks block nobody. All settings are local to a transaction.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from agent_utilities.store.sql import outages
from agent_utilities.store.sql.address import PostgresUrl, bad_url
from agent_utilities.store.sql.database import BUSY_SECONDS, Busy, Database, DatabaseError, Unreachable, marks

SCHEMA = "agent_utilities"

_MOST_CONNECTIONS = 4
_IDLE_SECONDS, _SLOWEST_BYTES_A_SECOND = 2, 100_000
_SECONDS_TO_WRITE, _SECONDS_TO_READ = BUSY_SECONDS + 5, 120
# After a failover, the name that led to a read-only server may lead to the new primary.
_SECONDS_TO_KEEP_READ_ONLY = 5
_MIGRATION_LOCK = 0x6167656E7475
# Without these, a host that has gone silent would be waited for as long as the kernel likes.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "fallback_application_name": "agent-utilities",
}
_BEGIN_TO_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_MAY_IDLE = "SET LOCAL idle_in_transaction_session_timeout = '{}s'"
_BEGIN_TO_WRITE = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; {_MAY_IDLE.format(_IDLE_SECONDS)}"
)
_SETTINGS = (
    f"SET LOCAL search_path = {SCHEMA}; SET LOCAL lock_timeout = '{BUSY_SECONDS}s'; SET LOCAL extra_float_digits = 1"
)
_CLOCK_AND_READ_ONLY = (
    "SELECT date_part('epoch', clock_timestamp()), "
    "pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean"
)


class _Connection(psycopg.Connection[Any]):
    """A connection that waits only so long for an answer.

    A proxy can keep a connection alive and pass nothing on, and no setting of libpq's bounds that wait.
    """

    seconds_to_answer: float = _SECONDS_TO_WRITE
    read_only_since: float | None = None

    def is_fit(self, *, to_write: bool) -> bool:
        """Whether it can be used again. A read-only one serves only to read, and not for long."""
        if self.closed or self.read_only_since is None:
            return not self.closed
        return not to_write and time.monotonic() - self.read_only_since < _SECONDS_TO_KEEP_READ_ONLY

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.seconds_to_answer)
        except psycopg.OperationalError:
            if self.info.transaction_status == TransactionStatus.ACTIVE:
                self.close()
            raise


@dataclass
class _Pool:
    """A process's connections to one database.

    psycopg's own pool connects in the background, so a wrong password would reach the caller as a timeout.
    """

    places: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_MOST_CONNECTIONS))
    idle: list[_Connection] = field(default_factory=list)


_pools: dict[tuple[int, PostgresUrl], _Pool] = {}


class Postgres(Database):
    """A store's database in PostgreSQL. It reconnects by itself, at the start of a transaction."""

    for_update = " FOR UPDATE"

    def __init__(self, url: PostgresUrl) -> None:
        self.name, self._url = str(url), url
        try:
            self._options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url.whole)
        except (psycopg.Error, UnicodeError):
            raise bad_url() from None
        self._options["client_encoding"] = "utf8"
        self._pool = _pools.setdefault((os.getpid(), url), _Pool())  # A forked child must not use its parent's.
        if not self._pool.places.acquire(timeout=BUSY_SECONDS):
            raise Unreachable("it does not answer")
        self._connection: _Connection | None = None
        with suppress(IndexError):
            self._connection = self._pool.idle.pop()
        self._cursor: psycopg.ClientCursor[Any] | None = None
        self._clock_offset = 0.0
        self._seconds_to_answer = _SECONDS_TO_WRITE
        self._unsent: list[tuple[str, Sequence[object]]] = []

    def close(self) -> None:
        if self._connection and not self._connection.closed:
            self._pool.idle.append(self._connection)
        self._connection = None
        self._pool.places.release()

    def tables(self) -> set[str]:
        return {name for (name,) in self.rows("SELECT tablename FROM pg_tables WHERE schemaname = ?", SCHEMA)}

    def prepare_to_write(self) -> None:
        if not (self._connection and self._connection.is_fit(to_write=True)):
            self._reconnect(to_write=True)

    def prepare_to_migrate(self) -> None:
        self.rows("SELECT pg_advisory_xact_lock(?)", _MIGRATION_LOCK)
        # IF NOT EXISTS needs the right to make a schema even when there is one.
        if not self.rows("SELECT 1 FROM pg_namespace WHERE nspname = ?", SCHEMA):
            self.change(f"CREATE SCHEMA {SCHEMA}")

    def leave_no_trace(self) -> None:
        pass

    def now(self) -> float:
        return time.monotonic() + self._clock_offset

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        try:
            self._seconds_to_answer = _SECONDS_TO_WRITE
            self._begin(to_write=writes)
            self._seconds_to_answer = _SECONDS_TO_WRITE if writes else _SECONDS_TO_READ
            yield
            self._execute("COMMIT")
        except BaseException:
            if self._connection:
                try:
                    self._connection.rollback()
                except psycopg.Error:
                    self._connection.close()
            raise
        finally:
            self._cursor, self._unsent = None, []

    def rows(self, sql: str, *values: object) -> list[Any]:
        if any(isinstance(it, str) and "\0" in it for it in values):  # No text here can hold that, so none equals it.
            return []
        if self._cursor is None:
            with self.transaction(writes=False):
                return self.rows(sql, *values)
        return self._execute(sql, values).fetchall()

    def change(self, sql: str, *values: object) -> int:
        return self._execute(sql, values).rowcount

    def queue_change(self, sql: str, *values: object) -> None:
        self._unsent.append((sql, values))

    def insert(self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = "") -> None:
        if rows:
            places = ", ".join([marks(rows[0])] * len(rows))
            self.queue_change(f"INSERT INTO {table} VALUES {places} {on_conflict}", *(it for row in rows for it in row))

    def _begin(self, *, to_write: bool) -> None:
        if self._connection and self._connection.is_fit(to_write=to_write):
            with suppress(Unreachable):  # The server has closed it, or stopped taking writes, since its last use.
                self._begin_on(self._connection, to_write=to_write)
                return
        self._begin_on(self._reconnect(to_write=to_write), to_write=to_write)

    def _begin_on(self, connection: _Connection, *, to_write: bool) -> None:
        self._cursor = psycopg.ClientCursor(connection)
        begin = _BEGIN_TO_WRITE if to_write else _BEGIN_TO_READ
        [(now, is_read_only)] = self._execute(f"{begin}; {_SETTINGS}; {_CLOCK_AND_READ_ONLY}")
        self._clock_offset = now - time.monotonic()
        connection.read_only_since = (connection.read_only_since or time.monotonic()) if is_read_only else None
        if is_read_only and to_write:
            connection.close()
            raise Unreachable("it takes no writes")

    def _reconnect(self, *, to_write: bool) -> _Connection:
        """Replace the connection with one to the host that takes writes. To read, any other will do in its absence."""
        if self._connection:
            self._connection.close()
        if not to_write and "," in self._options.get("host", ""):
            with suppress(Unreachable):  # A standby can be behind, and lack a chat's last turn.
                return self._connect(needs_writes=True)
        return self._connect(needs_writes=to_write)

    def _connect(self, *, needs_writes: bool) -> _Connection:
        options: dict[str, Any] = ({"target_session_attrs": "read-write"} if needs_writes else {}) | self._options
        try:
            self._connection = _Connection.connect(autocommit=True, prepare_threshold=None, **options)
        except psycopg.Error as error:
            outages.note(self._url)
            raise Unreachable(_gist(error)) from error
        return self._connection

    def _execute(self, sql: str, values: Sequence[object] = ()) -> psycopg.ClientCursor[Any]:
        statements, self._unsent = [*self._unsent, (sql, values)], []
        sql, values = "; ".join(sql for sql, _ in statements), [it for _, values in statements for it in values]
        # The server counts the time that a message takes to arrive as idle.
        if seconds := sum(len(it) for it in values if isinstance(it, str)) // _SLOWEST_BYTES_A_SECOND:
            self._send(_MAY_IDLE.format(_IDLE_SECONDS + seconds), (), 0)
            sql = f"{_MAY_IDLE.format(_IDLE_SECONDS)}; {sql}"
        return self._send(sql, values, seconds)

    def _send(self, sql: str, values: Sequence[object], seconds: float) -> psycopg.ClientCursor[Any]:
        assert self._connection is not None
        assert self._cursor is not None
        self._connection.seconds_to_answer = self._seconds_to_answer + seconds
        try:
            return self._cursor.execute(sql.replace("?", "%s").encode(), values).set_result(-1)
        except psycopg.errors.LockNotAvailable as error:
            raise Busy("it is locked") from error
        except psycopg.Error as error:
            raise (Unreachable if self._cursor.connection.closed else DatabaseError)(_gist(error)) from error


def _gist(error: psycopg.Error) -> str:
    """Return an error's first line. The rest can quote the statement, with a run's contents in it."""
    return " ".join(str(error).partition("\n")[0].split()).removesuffix(".")


@atexit.register
def _close_idle_connections() -> None:
    for (pid, _), pool in list(_pools.items()):
        while pid == os.getpid() and pool.idle:
            pool.idle.pop().close()
