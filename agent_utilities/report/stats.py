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
    p50: Amount
    p95: Amount
    max: Amount


@dataclass(frozen=True)
class Stats:
    graphs: Counter[str]
    outcomes: Counter[str]
    stops: Counter[str]
    """By dimension."""
    with_estimates: int
    """The runs that were charged a whole hold for some call."""
    use: dict[Cap, Spread]
    """Empty if there are no runs."""


def stats_of(database: Database, graph: str | None, limit: int) -> Stats:
    """Of the newest runs that ended by themselves."""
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
    """By nearest rank, so that each figure is one that a run really used."""
    return Spread(*(amounts[math.ceil(len(amounts) * percent / 100) - 1] for percent in (50, 95, 100)))
