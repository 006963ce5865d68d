"""The SQL that reads the public events of runs which are being followed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from agent_utilities.store.sql.database import Database


class Cursor(NamedTuple):
    """How far a run's events have been read."""

    run_id: str
    after: int


def events_after(database: Database, cursors: Sequence[Cursor], most: int) -> dict[Cursor, list[tuple[int, str]]]:
    """Return up to `most` events after each cursor, each with its id. A store of an older format has none."""
    found: dict[Cursor, list[tuple[int, str]]] = defaultdict(list)
    sql = f"""
        WITH cursors (run_id, after) AS (VALUES {", ".join(["(?, CAST(? AS BIGINT))"] * len(cursors))})
        SELECT cursors.run_id, after, seq, data FROM cursors
        JOIN events ON events.run_id = cursors.run_id AND seq > after AND seq <= after + ?
    """
    rows = (
        database.rows(sql, *(it for cursor in cursors for it in cursor), most) if "events" in database.tables() else []
    )
    for run_id, after, id, event in sorted(rows, key=lambda row: row[2]):
        found[Cursor(run_id, after)].append((id, event))
    return found


def last_id(database: Database, run_id: str) -> int:
    """Return the id of a run's latest event, or 0 if it has none."""
    if "events" not in database.tables():
        return 0
    [(last,)] = database.rows("SELECT MAX(seq) FROM events WHERE run_id = ?", run_id)
    return int(last or 0)
