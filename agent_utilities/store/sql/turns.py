"""The SQL of conversations. A turn is one row, so two that end at once cannot interleave."""

from dataclasses import dataclass

from agent_utilities.store.sql.database import Database


@dataclass(frozen=True)
class NewTurn:
    """A turn to put at the end of its conversation."""

    conversation: str
    root_id: str
    """The id of the first run in its chain. A resume's turn takes the place of the earlier one."""
    summary: str
    messages: str
    first_shown: int | None
    """The number of the oldest turn to show to models from now on, if some have just given way."""


def put(database: Database, turn: NewTurn) -> None:
    """Add a turn, inside a transaction."""
    conversation = turn.conversation
    database.queue_change("DELETE FROM turns WHERE root_id = ?", turn.root_id)
    if turn.first_shown is not None:
        sql = "UPDATE turns SET is_shown = 0 WHERE conversation = ? AND is_shown = 1 AND number < ?"
        database.queue_change(sql, conversation, turn.first_shown)
    database.queue_change(
        "INSERT INTO turns SELECT ?, ?, COALESCE(MAX(number), 0) + 1, 1, ?, ? FROM turns WHERE conversation = ?",
        *(turn.root_id, conversation, turn.summary, turn.messages, conversation),
    )


def shown(database: Database, conversation: str) -> list[tuple[int, str]]:
    """Return the number and the messages of each turn that has not given way, oldest first."""
    sql = "SELECT number, messages FROM turns WHERE conversation = ? AND is_shown = 1 ORDER BY number, root_id"
    return database.rows(sql, conversation)


def count_dropped(database: Database, conversation: str) -> int:
    """Return how many turns have given way."""
    [(count,)] = database.rows("SELECT COUNT(*) FROM turns WHERE conversation = ? AND is_shown = 0", conversation)
    return int(count)


def summaries(database: Database, conversation: str, limit: int) -> list[str]:
    """Return the summaries of the latest turns, oldest first."""
    sql = "SELECT summary FROM turns WHERE conversation = ? ORDER BY number DESC, root_id DESC LIMIT ?"
    return [it for (it,) in reversed(database.rows(sql, conversation, limit))]
