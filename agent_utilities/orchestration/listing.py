"""`list_runs`: finds stored runs, with what each has left pending."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import get_args

from pydantic import ConfigDict

from agent_utilities.budget.threads import call
from agent_utilities.models.documented import Documented
from agent_utilities.models.errors import ConfigurationError, NoStore
from agent_utilities.models.handoff import Pending
from agent_utilities.models.labels import checked_conversation_id, checked_labels
from agent_utilities.models.masking import with_webhooks_masked
from agent_utilities.models.result import Outcome
from agent_utilities.models.settings import checked_tenant
from agent_utilities.orchestration.loading import ending_of
from agent_utilities.orchestration.request import checked_run_id, require
from agent_utilities.store import history
from agent_utilities.store.sql import runs, search
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.database import Database, DatabaseError
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.sql.runs import RunRow, listed_name
from agent_utilities.store.sql.search import RunFilter
from agent_utilities.store.writer import wait_for_endings

MOST_LISTED = 1_000


class ListedRun(Documented):
    """A stored run, as `list_runs` gives it."""

    model_config = ConfigDict(defer_build=True)

    run_id: str
    started_at: datetime
    outcome: Outcome
    """As `load_run` would give it."""
    pending: list[Pending]
    """What it has left for a person to decide. It is empty while it runs, and once it has been resumed."""
    objective: str
    """The start of its query, with secrets masked."""
    graph: str
    tenant: str | None
    conversation_id: str | None
    labels: dict[str, str]
    cost_usd: Decimal | None
    """None unless it has ended."""
    resumed_from: str | None
    resumed_as: str | None


async def list_runs(
    *,
    store: Location,
    outcome: Outcome | None = None,
    labels: Mapping[str, str] | None = None,
    tenant: str | None = None,
    graph: str | None = None,
    conversation_id: str | None = None,
    limit: int = 50,
    before: str | None = None,
) -> list[ListedRun]:
    """List the stored runs that match all that is given, the newest first.

    `outcome` matches only runs that have not been resumed, so "needs_review" lists those that are waiting. `graph` is
    a graph's name. For the next page, pass the last `run_id` of this one as `before`.
    """
    wanted = checked_filter(outcome, labels, tenant, graph, conversation_id)
    before = None if before is None else checked_run_id(before)
    try:
        found = await call(find_runs, address_of(store), wanted, checked_limit(limit), before)
    except NoStore:  # An inbox is opened before the first run.
        return []
    return [listed for _, listed in found]


def checked_filter(
    outcome: str | None,
    labels: Mapping[str, str] | None,
    tenant: str | None,
    graph: str | None,
    conversation_id: str | None,
) -> RunFilter:
    """Build the filter for these arguments of `list_runs`, or raise `ConfigurationError`."""
    if outcome not in (None, *get_args(Outcome)):
        raise ConfigurationError(f"outcome must be one of {', '.join(get_args(Outcome))}, not {outcome!r:.200}.")
    require("graph", graph, str)
    return RunFilter(
        conversation_id=checked_conversation_id(conversation_id),
        outcome=outcome,
        tenant=None if tenant is None else checked_tenant(tenant),
        graph=None if graph is None else listed_name(graph),
        labels=checked_labels(labels),
    )


def checked_limit(limit: object) -> int:
    """Return the size of a page, or raise `ConfigurationError`."""
    if type(limit) is not int or not 1 <= limit <= MOST_LISTED:
        raise ConfigurationError(f"limit must be a whole number from 1 to {MOST_LISTED:,}, not {limit!r:.200}.")
    return limit


def find_runs(
    address: Address,
    wanted: RunFilter,
    limit: int,
    before: str | None,
    is_visible: Callable[[Database, RunRow], bool] | None = None,
) -> list[tuple[RunRow, ListedRun]]:
    """Return a page of runs, each with its row. It reads the disk, so call it in a thread."""
    wait_for_endings(address)
    with in_transaction(address, "read") as database:
        rows = search.candidates(database, wanted, None if before is None else runs.row(database, before))
        visible = (row for row in rows if is_visible is None or is_visible(database, row))
        page = list(itertools.islice(_matching(database, visible, wanted), limit))
        labels = search.labels_of(database, [row.id for row, _ in page])
    for row, listed in page:
        listed.labels = labels[row.id]
    return page


def _matching(database: Database, rows: Iterator[RunRow], wanted: RunFilter) -> Iterator[tuple[RunRow, ListedRun]]:
    for row in rows:
        listed = ListedRun(
            run_id=row.id,
            started_at=datetime.fromtimestamp(row.started_at, UTC),
            outcome=row.outcome or ("error" if row.is_over else "running"),  # type: ignore[arg-type]
            pending=[],
            objective=with_webhooks_masked(row.objective),  # An older format has them.
            graph=row.graph or "",
            tenant=row.tenant,
            conversation_id=row.conversation_id,
            labels={},
            cost_usd=None if row.cost_usd is None else Decimal(row.cost_usd),
            resumed_from=row.resumed_from,
            resumed_as=row.resumed_as,
        )
        with suppress(DatabaseError), history.reading_journal_of(row.id):  # A damaged run is listed, to be deleted.
            _add_from_the_journal(database, row, listed)
        if wanted.outcome in (None, listed.outcome) and wanted.graph in (None, listed.graph):
            yield row, listed


def _add_from_the_journal(database: Database, row: RunRow, listed: ListedRun) -> None:
    if row.graph is None:
        listed.graph = listed_name(history.opening_of(database, row.id).name)
    if row.is_over and row.outcome != "ok" and not (row.outcome and row.resumed_as):
        result = ending_of(database, row)
        listed.outcome = result.metadata.outcome
        listed.pending = result.handoff.pending if result.handoff and not row.resumed_as else []
