"""How much of each cap stored runs used, and how often each stopped one."""

import math
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

from agent_utilities.models.caps import CAPS, Amount, Cap
from agent_utilities.models.usage import Usage, usage_field_of
from agent_utilities.store.sql import summaries
from agent_utilities.store.sql.database import Database
from agent_utilities.store.sql.runs import listed_name


@dataclass(frozen=True)
class Spread:
    """The median, the 95th percentile and the maximum of one cap's use."""

    p50: Amount
    p95: Amount
    max: Amount


@dataclass(frozen=True)
class Stats:
    """Statistics of stored runs: their graphs, their outcomes, and what they used."""

    graphs: Counter[str]
    outcomes: Counter[str]
    stops: Counter[str]
    """The number of runs that each dimension stopped."""
    with_estimates: int
    """The number of runs that were charged a whole hold for some call."""
    use: dict[Cap, Spread]
    """The spread of each cap's use. Empty if there are no runs."""


def stats_of(database: Database, graph: str | None, limit: int) -> Stats:
    """Return the statistics of the newest `limit` runs that ended by themselves, of one graph or of all."""
    runs = summaries.newest(database, graph and listed_name(graph), limit)
    amounts_in = attrgetter("estimated_cost_usd", *map(usage_field_of, CAPS))
    rows = [amounts_in(Usage.model_validate_json(it.usage)) for it in runs]
    estimates, *uses = zip(*rows, strict=True) if rows else [()]
    return Stats(
        graphs=Counter(it.graph for it in runs),
        outcomes=Counter(it.outcome for it in runs),
        stops=Counter(it.budget_dimension for it in runs if it.budget_dimension),
        with_estimates=sum(it > 0 for it in estimates),
        use={cap: _spread(sorted(amounts)) for cap, amounts in zip(CAPS, uses, strict=False)},
    )


def _spread(amounts: list[Amount]) -> Spread:
    """Return the spread of sorted amounts, by nearest rank, so that each figure is one that a run really used."""
    return Spread(*(amounts[math.ceil(len(amounts) * percent / 100) - 1] for percent in (50, 95, 100)))
