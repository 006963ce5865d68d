"""What the store needs of a database. Its SQL is what SQLite and PostgreSQL have in common, with `?` for a value."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

OpenMode = Literal["read", "write", "create"]

BUSY_SECONDS = 15


class DatabaseError(Exception):
    """Raised when the store cannot be read or written. The message names the cause."""


class Missing(DatabaseError):
    """Raised when no store has been made at an address yet."""


class Busy(DatabaseError):
    """Raised when another process has kept the lock for too long."""


class Unreachable(DatabaseError):
    """Raised when there is no connection. A commit that was under way may or may not have been made."""


class Database(ABC):
    """A connection to a store's database. Use it from one thread."""

    name: str
    for_update = ""
    """The suffix for a SELECT whose rows are to stay as they are until the transaction is over."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def tables(self) -> set[str]: ...

    @abstractmethod
    def prepare_to_write(self) -> None:
        """Set the database up for writing. Call it once this is known to be a store, or empty."""

    @abstractmethod
    def prepare_to_migrate(self) -> None:
        """Keep every other process from migrating until the transaction is over. Call it inside one."""

    @abstractmethod
    def leave_no_trace(self) -> None:
        """Wipe what is left of deleted rows, as far as that is in a client's hands."""

    @abstractmethod
    def now(self) -> float:
        """Return the time by which leases, deadlines and quotas are kept. Call it inside a transaction."""

    @abstractmethod
    def transaction(self, *, writes: bool = True) -> AbstractContextManager[None]:
        """Run a block as one transaction. One that only reads sees one state throughout."""

    @abstractmethod
    def rows(self, sql: str, *values: object) -> list[Any]:
        """Run a query, and return all its rows."""

    @abstractmethod
    def change(self, sql: str, *values: object) -> int:
        """Run a statement, and return the number of rows that it changed. Call it inside a transaction."""

    def queue_change(self, sql: str, *values: object) -> None:
        """Make a change whose count nobody waits for, so that it can travel with the next statement."""
        self.change(sql, *values)

    @abstractmethod
    def insert(self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = "") -> None:
        """Insert rows, inside a transaction. Like `queue_change`, it may fail only with the next statement."""


def marks(values: Sized) -> str:
    """Return a placeholder for each value, as in `(?, ?, ?)`."""
    return f"({', '.join('?' * len(values))})"
