"""How much of each cap stored runs used, and how often each stopped one."""

import math
from collections import Counter
from dataclasses import dataclass

from agent_utilities.models.caps import CAPS, Amount, Cap
from agent_utilities.models.usage import Usage, use_of
from agent_utilities.store.history import summary_of
from agent_utilities.store.sql import runs
from agent_utilities.store.sql.database import Database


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
    graphs, outcomes, stops, usages = Counter[str](), Counter[str](), Counter[str](), list[Usage]()
    for run_id in runs.ended(database):
        run = summary_of(database, run_id)
        if graph in (None, run.graph):
            graphs[run.graph] += 1
            outcomes[run.outcome] += 1
            stops.update(filter(None, [run.budget_dimension]))
            usages.append(run.usage)
            if len(usages) == limit:
                break
    use = {cap: _spread(sorted(use_of(it, cap) for it in usages)) for cap in CAPS if usages}
    return Stats(graphs, outcomes, stops, sum(it.estimated_cost_usd > 0 for it in usages), use)


def _spread(amounts: list[Amount]) -> Spread:
    """Return the spread of sorted amounts, by nearest rank, so that each figure is one that a run really used."""
    return Spread(*(amounts[math.ceil(len(amounts) * percent / 100) - 1] for percent in (50, 95, 100)))
