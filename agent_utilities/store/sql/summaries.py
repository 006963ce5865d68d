"""What statistics need of the runs that have ended: from their rows, or from the journals of formats 1 to 3."""

import heapq
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from agent_utilities.store.sql.database import Database, marks
from agent_utilities.store.sql.runs import damaged_journal, listed_name

_PAGE = 200
_NEWEST_FIRST = "ORDER BY started_at DESC, id"
_ENDS_OF_JOURNALS = """
    SELECT id,
        (SELECT data FROM journal WHERE run_id = id AND seq = 1 AND kind = 'opening'),
        (SELECT data FROM journal WHERE run_id = id ORDER BY seq DESC LIMIT 1)
    FROM runs WHERE id IN {}
"""


class Summary(NamedTuple):
    """A run's graph, how it ended, and its usage as JSON."""

    graph: str
    outcome: str
    budget_dimension: str | None
    usage: str


def newest(database: Database, graph: str | None, limit: int) -> list[Summary]:
    """Summarize the newest runs that ended and were not cancelled, of one graph or of all.

    Call it inside a transaction.
    """
    ended = "FROM runs WHERE outcome <> 'cancelled'"
    if "labels" in database.tables():
        test, values = ("graph IS NOT NULL", ()) if graph is None else ("graph = ?", (graph,))
        sql = f"SELECT started_at, id, {', '.join(Summary._fields)} {ended} AND {test} {_NEWEST_FIRST} LIMIT ?"
        in_rows = database.rows(sql, *values, limit)
        in_journals = database.rows(f"SELECT started_at, id {ended} AND graph IS NULL {_NEWEST_FIRST}")
    else:  # A store of an older format lacks the columns.
        in_rows, in_journals = [], database.rows(f"SELECT started_at, id {ended} {_NEWEST_FIRST}")

    def summaries() -> Iterator[Summary]:
        rows = heapq.merge(in_rows, in_journals, key=lambda row: -row[0])
        while page := list(itertools.islice(rows, _PAGE)):
            read = _from_journals(database, [id for _, id, *columns in page if not columns])
            for _, id, *columns in page:
                if not columns and id not in read:
                    raise damaged_journal(id)
                yield Summary(*columns) if columns else read[id]

    return list(itertools.islice((it for it in summaries() if graph in (None, it.graph)), limit))


def fill_in(database: Database) -> None:
    """Copy the summaries of a migrated store's runs to their rows, the newest first.

    Its transactions are short, so other processes need not wait. A run that it misses is read from its journal.
    """
    ids = [id for (id,) in database.rows(f"SELECT id FROM runs WHERE outcome IS NOT NULL {_NEWEST_FIRST}")]
    sql = "UPDATE runs SET graph = ?, budget_dimension = ?, usage = ? WHERE id = ? AND graph IS NULL"
    for at in range(0, len(ids), _PAGE):
        found = _from_journals(database, ids[at : at + _PAGE])
        with database.transaction():
            for id, it in found.items():
                database.queue_change(sql, it.graph, it.budget_dimension, it.usage, id)


def _from_journals(database: Database, ids: Sequence[str]) -> dict[str, Summary]:
    """Summarize runs from the first and last entries of their journals, leaving out any that is damaged."""
    found = {}
    for id, opening, closing in database.rows(_ENDS_OF_JOURNALS.format(marks(ids)), *ids) if ids else ():
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            graph = listed_name(json.loads(opening).get("name", "graph"))  # Format 1 has no names.
            metadata = json.loads(closing)["result"]["metadata"]
            found[id] = Summary(graph, metadata["outcome"], metadata["budget_dimension"], json.dumps(metadata["usage"]))
    return found
