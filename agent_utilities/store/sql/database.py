"""What the store needs of a database. Its SQL is what SQLite and PostgreSQL have in common, with `?` for a value."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

OpenMode = Literal["read", "write", "create"]

BUSY_SECONDS = 15


class DatabaseError(Exception):
    """The store could not be read or written. The message names the cause."""


class Missing(DatabaseError):
    """No store has been made there yet."""


class Busy(DatabaseError):
    """Another process has kept the lock."""


class Unreachable(DatabaseError):
    """There is no connection. A commit that was under way may or may not have been made."""


class Database(ABC):
    """Use it from one thread."""

    name: str
    for_update = ""
    """Ends a SELECT whose rows are to stay as they are until the transaction is over."""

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
        """Call it once this is known to be a store, or empty."""

    @abstractmethod
    def prepare_to_migrate(self) -> None:
        """Inside a transaction. Keeps every other process from migrating until that is over."""

    @abstractmethod
    def leave_no_trace(self) -> None:
        """Of deleted rows, as far as that is in a client's hands."""

    @abstractmethod
    def now(self) -> float:
        """Inside a transaction. The time by which leases, deadlines and quotas are kept."""

    @abstractmethod
    def transaction(self, *, writes: bool = True) -> AbstractContextManager[None]:
        """One that only reads sees one state throughout."""

    @abstractmethod
    def rows(self, sql: str, *values: object) -> list[Any]: ...

    @abstractmethod
    def change(self, sql: str, *values: object) -> int:
        """Inside a transaction. Gives the number of rows."""

    def queue_change(self, sql: str, *values: object) -> None:
        """A change whose count nobody waits for, so that it can travel with the next statement."""
        self.change(sql, *values)

    @abstractmethod
    def insert(self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = "") -> None:
        """Inside a transaction. Like `queue_change`, it may fail only with the next statement."""


def marks(values: Sized) -> str:
    return f"({', '.join('?' * len(values))})"
