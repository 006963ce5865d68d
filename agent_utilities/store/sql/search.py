"""The SQL that finds runs by their conversation, labels, outcome, tenant, graph and age."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from agent_utilities.store.sql import runs
from agent_utilities.store.sql.database import Database, marks
from agent_utilities.store.sql.runs import RunRow

_PAGE = 200
# Where a row has none of these, only its journal can say: the run is from an older format, or has not ended.
_MAY_BE_UNKNOWN = ("graph", "outcome")


@dataclass(frozen=True)
class RunFilter:
    """What a run must have. None stands for anything."""

    conversation_id: str | None = None
    outcome: str | None = None
    tenant: str | None = None
    graph: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, str]:
        """The wanted value of each column, beginning with the one that is likely to match the fewest rows."""
        order = ["conversation_id", "outcome", "tenant", "graph"]
        order.sort(key=lambda name: name == "outcome" and self.outcome == "ok")
        return {name: getattr(self, name) for name in order if getattr(self, name) is not None}

    def may_match(self, row: RunRow) -> bool:
        """Whether nothing in the row rules its run out. One that was resumed has its outcome behind it."""
        return not (self.outcome and row.resumed_as) and all(
            (found := getattr(row, name)) == value or (found is None and name in _MAY_BE_UNKNOWN)
            for name, value in self.columns.items()
        )


def candidates(database: Database, wanted: RunFilter, before: RunRow | None) -> Iterator[RunRow]:
    """Yield the rows that have the labels and `may_match`, the newest first. Call it inside a transaction."""
    if "labels" not in database.tables():  # A store of an older format lacks most of the columns.
        return filter(wanted.may_match, () if wanted.labels else _pages(database, [], before))
    columns, labels = list(wanted.columns.items()), list(wanted.labels.items())
    by_label = labels.pop(0) if labels and wanted.conversation_id is None else None
    by_column = columns.pop(0) if columns and not by_label else None
    # SQLite has no statistics to choose an index by, so all but the best are written in a way that uses none.
    tests: list[Sequence[object]] = [
        (f"COALESCE(run.{name}, ?) = ?", value if name in _MAY_BE_UNKNOWN else "", value) for name, value in columns
    ]
    tests += (("(SELECT value FROM labels WHERE run_id = run.id AND name = ?) = ?", *label) for label in labels)
    tests += [("next.id IS NULL",)] if wanted.outcome else []
    if by_label:
        return _pages(database, [("label.name = ? AND label.value = ?", *by_label), *tests], before, "label")
    if by_column is None:
        return _pages(database, tests, before)
    name, value = by_column
    known = _pages(database, [(f"run.{name} = ?", value), *tests], before)
    unknown = _pages(database, [(f"run.{name} IS NULL",), *tests], before) if name in _MAY_BE_UNKNOWN else ()
    return heapq.merge(known, unknown, key=lambda row: (row.started_at, row.id), reverse=True)


def chains_begun_before(database: Database, time: float, last: RunRow | None) -> list[RunRow]:
    """Return the first runs of a page of chains that began before `time`, the newest first, going on from `last`."""
    test = ("run.started_at < ? AND run.id = run.root_id", time)
    return list(itertools.islice(_pages(database, [test], last), _PAGE))


def labels_of(database: Database, run_ids: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return these runs' labels, by run id."""
    labels: dict[str, dict[str, str]] = {id: {} for id in run_ids}
    for at in range(0, len(run_ids) if "labels" in database.tables() else 0, _PAGE):
        ids = run_ids[at : at + _PAGE]
        for id, name, value in database.rows(
            f"SELECT run_id, name, value FROM labels WHERE run_id IN {marks(ids)}", *ids
        ):
            labels[id][name] = value
    return labels


def _pages(
    database: Database, tests: list[Sequence[object]], last: RunRow | None, ordered_by: str = "run"
) -> Iterator[RunRow]:
    """Yield the rows after `last` that pass the tests, each of which is a condition followed by its values."""
    join = "JOIN labels label ON label.run_id = run.id" if ordered_by == "label" else ""
    time = f"{ordered_by}.started_at"
    while True:
        older = (
            [(f"{time} <= ? AND ({time} < ? OR run.id < ?)", last.started_at, last.started_at, last.id)] if last else []
        )
        where = " AND ".join(str(test[0]) for test in (*tests, *older)) or "1 = 1"
        values = (value for test in (*tests, *older) for value in test[1:])
        page = runs.rows(database, f"{join} WHERE {where} ORDER BY {time} DESC, run.id DESC LIMIT {_PAGE}", *values)
        yield from page
        if len(page) < _PAGE:
            return
        last = page[-1]
