"""The SQL of conversations. A turn is one row, so two that end at once cannot interleave.

The row has the query and any answer. How the turn stands is for its chain of runs to say, whatever became of them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from agent_utilities.store.sql.database import Database

_NEXT_NUMBER = "(SELECT COALESCE(MAX(other.number), 0) + 1 FROM turns other WHERE other.conversation = {})"
_ONLY_OUTCOME = "(SELECT MAX(outcome) FROM runs WHERE runs.root_id = turns.root_id HAVING COUNT(*) = 1)"


@dataclass(frozen=True)
class NewTurn:
    """A turn that begins."""

    conversation: str
    root_id: str
    """The id of the first run in its chain."""
    query: str


@dataclass(frozen=True)
class Answer:
    """A turn's answer, which takes the place of any earlier one."""

    root_id: str
    output: str
    messages: str
    first_shown: int | None
    """The number of the oldest turn to show to models from now on, if some have just given way."""


class TurnRow(NamedTuple):
    """A stored turn. Its query, output and messages are JSON, and the last two are None until it has an answer."""

    root_id: str
    number: int
    query: str
    output: str | None
    messages: str | None
    only_outcome: str | None
    """The outcome of its first run, unless that was resumed. Most turns need no more said of their runs."""


def begin(database: Database, turn: NewTurn) -> None:
    """Add a turn to the end of its conversation, unless it has begun before. Call it inside a transaction."""
    next_number = f"(SELECT {_NEXT_NUMBER.format('?')} AS number) next WHERE true"  # SQLite's parser needs a WHERE.
    database.queue_change(
        f"INSERT INTO turns SELECT ?, ?, number, number, 1, ?, NULL, NULL FROM {next_number} ON CONFLICT DO NOTHING",
        *(turn.root_id, turn.conversation, turn.query, turn.conversation),
    )


def answer(database: Database, answer: Answer) -> None:
    """Give a turn its answer, and move it to the end of its conversation. Call it inside a transaction."""
    if answer.first_shown is not None:
        database.queue_change(
            "UPDATE turns SET is_shown = 0 WHERE is_shown = 1 AND number < ? "
            "AND conversation = (SELECT conversation FROM turns WHERE root_id = ?)",
            *(answer.first_shown, answer.root_id),
        )
    database.queue_change(
        f"UPDATE turns SET output = ?, messages = ?, is_shown = 1, number = {_NEXT_NUMBER.format('turns.conversation')}"
        " WHERE root_id = ?",
        *(answer.output, answer.messages, answer.root_id),
    )


def shown(database: Database, conversation: str) -> list[TurnRow]:
    """Return the turns that have not given way, oldest first."""
    return _in_order(database, "conversation = ? AND is_shown = 1", conversation)


def seen_by(database: Database, root_id: str, first: int, last: int) -> list[TurnRow]:
    """Return the turns that had these numbers or one between when a turn began, as they now stand, oldest first."""
    of_its_conversation = "conversation = (SELECT conversation FROM turns WHERE root_id = ?) AND root_id <> ?"
    in_its_window = "number >= ? AND first_number <= ?"  # A turn's number rises whenever it is answered.
    return _in_order(database, f"{of_its_conversation} AND {in_its_window}", root_id, root_id, first, last)


def _in_order(database: Database, condition: str, *values: object) -> list[TurnRow]:
    sql = f"SELECT root_id, number, query, NULL, messages, {_ONLY_OUTCOME} FROM turns WHERE {condition}"
    return [TurnRow(*it) for it in database.rows(f"{sql} ORDER BY number, root_id", *values)]


def count_dropped(database: Database, conversation: str) -> int:
    """Return how many turns have given way."""
    [(count,)] = database.rows("SELECT COUNT(*) FROM turns WHERE conversation = ? AND is_shown = 0", conversation)
    return int(count)


def latest(database: Database, conversation: str, limit: int) -> list[TurnRow]:
    """Return the latest turns, oldest first, and without their messages."""
    sql = "SELECT root_id, number, query, output, NULL, NULL FROM turns WHERE conversation = ?"
    found = database.rows(f"{sql} ORDER BY number DESC, root_id DESC LIMIT ?", conversation, limit)
    return [TurnRow(*it) for it in reversed(found)]
