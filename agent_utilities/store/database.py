"""The connection to a store. All that is particular to SQLite is here; `runs.py` has the SQL."""

import os
import re
import sqlite3
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self

from agent_utilities.models.errors import ConfigurationError

Location = str | os.PathLike[str]
Access = Literal["read", "write", "create"]

_BUSY_SECONDS = 15
_PRIVATE = 0o600
_LOG_PAGES = 100  # A short log is soon written over, which syncs faster than one that grows.


class DatabaseError(Exception):
    """The store could not be read or written. The message names the cause."""

    def __init__(self, message: str, *, is_busy: bool = False) -> None:
        super().__init__(message)
        self.is_busy = is_busy
        """Another process has the lock."""


def path_of(location: Location) -> Path:
    if not isinstance(location, str | os.PathLike):
        raise ConfigurationError(f"store must be the path of a SQLite file, not {type(location).__name__}.")
    text = os.fspath(location).removeprefix("sqlite:///")
    if scheme := re.match(r"([A-Za-z][\w+]+)://", text):  # The rest may hold a password.
        raise ConfigurationError(f"A {scheme[1]}:// store is not supported. Give the path of a SQLite file.")
    if text in ("", ":memory:") or "\0" in text:
        raise ConfigurationError(f"store must be the path of a SQLite file, not {text!r}. For no store, pass None.")
    return Path(os.path.abspath(os.path.expanduser(text)))


class Database:
    """Use it from one thread. Opening it changes nothing, but for making a file that is not there."""

    def __init__(self, path: Path, access: Access) -> None:
        self.name = str(path)
        self._path = path
        with _explained():
            if access == "create" and not path.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(_PRIVATE)  # SQLite gives the files beside it the same mode.
            if not path.is_file():
                raise DatabaseError("it is not a file" if path.exists() else "there is no such file")
            self._identity = path.stat()
            if self._identity.st_size == 1:  # SQLite would take it for empty, and write over it.
                raise DatabaseError("it is not a store")
            is_read_only = not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK))
            if is_read_only and access != "read":
                raise DatabaseError("it or its folder is read-only")
            # A reader must otherwise be able to make the files of the write-ahead log.
            is_at_rest = is_read_only and not Path(f"{path.resolve()}-wal").exists()
            mode = "immutable=1" if is_at_rest else "mode=ro" if is_read_only else "mode=rw"
            self._sql = sqlite3.connect(
                f"{path.as_uri()}?{mode}", timeout=_BUSY_SECONDS, uri=True, isolation_level=None
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sql.close()

    def tables(self) -> set[str]:
        return {name for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def prepare_to_write(self) -> None:
        """Call it once the file is known to be a store, or empty."""
        for path in (Path(f"{self._path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm")):
            with suppress(OSError):  # It is not there, or it is someone else's.
                if stat.S_IMODE(path.stat().st_mode) != _PRIVATE:
                    path.chmod(_PRIVATE)
        given_up_at = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self.rows("PRAGMA journal_mode = WAL")
                break
            except DatabaseError as error:  # This alone does not wait for a lock by itself.
                if not error.is_busy or time.monotonic() > given_up_at:
                    raise
                time.sleep(0.01)
        self.rows("PRAGMA synchronous = FULL")  # The intent to write must outlast a power cut too.
        self.rows("PRAGMA secure_delete = ON")
        self.rows(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")

    def leave_no_trace(self) -> None:
        """Of deleted rows, in the write-ahead log."""
        self.rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def now(self) -> float:
        """The time by which leases are kept."""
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
        """Inside a transaction. Gives the number of rows."""
        return self._sql.execute(sql, values).rowcount

    def change_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._sql.executemany(sql, rows)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        message = "it is not a store" if code == sqlite3.SQLITE_NOTADB else str(error)
        raise DatabaseError(message, is_busy=code == sqlite3.SQLITE_BUSY) from error
    except OSError as error:
        raise DatabaseError(str(error.strerror).lower()) from error
