"""A store in a SQLite file."""

import os
import sqlite3
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from agent_utilities.store.sql.database import BUSY_SECONDS, Busy, Database, DatabaseError, Missing, OpenMode, marks

_PRIVATE = 0o600
_LOG_PAGES = 100  # A short log is soon written over, which syncs faster than one that grows.


class Sqlite(Database):
    """A store's database in a SQLite file.

    Opening it changes nothing, except that it makes a file that is not there.
    """

    def __init__(self, path: Path, open_mode: OpenMode) -> None:
        self.name = str(path)
        self._path = path
        with _explained():
            if open_mode == "create" and not path.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(_PRIVATE)  # SQLite gives the files beside it the same mode.
            if not path.is_file():
                raise DatabaseError("it is not a file") if path.exists() else Missing("there is no such file")
            self._identity = path.stat()
            if self._identity.st_size == 1:  # SQLite would take it for empty, and write over it.
                raise DatabaseError("it is not a store")
            is_read_only = not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK))
            if is_read_only and open_mode != "read":
                raise DatabaseError("it or its folder is read-only")
            # A reader must otherwise be able to make the files of the write-ahead log.
            is_at_rest = is_read_only and not Path(f"{path.resolve()}-wal").exists()
            mode = "immutable=1" if is_at_rest else "mode=ro" if is_read_only else "mode=rw"
            self._sql = sqlite3.connect(f"{path.as_uri()}?{mode}", timeout=BUSY_SECONDS, uri=True, isolation_level=None)

    def close(self) -> None:
        self._sql.close()

    def tables(self) -> set[str]:
        return {name for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def prepare_to_write(self) -> None:
        for path in (Path(f"{self._path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm")):
            with suppress(OSError):  # It is not there, or it is someone else's.
                if stat.S_IMODE(path.stat().st_mode) != _PRIVATE:
                    path.chmod(_PRIVATE)
        given_up_at = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self.rows("PRAGMA journal_mode = WAL")
                break
            except Busy:  # This alone does not wait for a lock by itself.
                if time.monotonic() > given_up_at:
                    raise
                time.sleep(0.01)
        self.rows("PRAGMA synchronous = FULL")  # The intent to write must outlast a power cut too.
        self.rows("PRAGMA secure_delete = ON")
        self.rows(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")

    def prepare_to_migrate(self) -> None:
        pass  # Any transaction that writes has the whole file to itself.

    def leave_no_trace(self) -> None:
        self.rows("PRAGMA busy_timeout = 250")  # Live runs cannot commit while this waits for a reader.
        self.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        self.rows(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1_000}")

    def now(self) -> float:
        return time.time()

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        with _explained():
            # SQLite would go on writing to a file that has been deleted.
            if writes and not os.path.samestat(self._identity, self._path.stat()):
                raise DatabaseError("another file has taken its place")
            self._sql.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            try:
                yield
                self._sql.commit()
            except BaseException:
                self._sql.rollback()
                raise

    def rows(self, sql: str, *values: object) -> list[Any]:
        with _explained():
            return self._sql.execute(sql, values).fetchall()

    def change(self, sql: str, *values: object) -> int:
        return self._sql.execute(sql, values).rowcount

    def insert(self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = "") -> None:
        if rows:
            self._sql.executemany(f"INSERT INTO {table} VALUES {marks(rows[0])} {on_conflict}", rows)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        message = "it is not a store" if code == sqlite3.SQLITE_NOTADB else str(error)
        raise (Busy if code == sqlite3.SQLITE_BUSY else DatabaseError)(message) from error
    except OSError as error:
        raise DatabaseError(str(error.strerror).lower()) from error
