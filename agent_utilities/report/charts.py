"""The use of each cap over a run's time."""

from collections import Counter
from dataclasses import dataclass

from agent_utilities.budget.claim import PICOS_PER_USD, to_picos
from agent_utilities.models import events
from agent_utilities.models.caps import CAPS, Amount, Cap
from agent_utilities.models.usage import limit_of, use_of
from agent_utilities.report.timeline import timed
from agent_utilities.store.history import StoredRun, use_in

Points = list[tuple[float, float]]


@dataclass
class Chart:
    """The drawing of one cap's use over time. Heights and widths are percentages."""

    cap: Cap
    used: Amount
    limit: Amount | None
    spent: str
    """The SVG path of what was spent."""
    held: str | None
    """The SVG path of what was spent and held together. None for a cap that is never held."""
    ceiling: float | None


def charts_of(run: StoredRun, seconds: float) -> list[Chart]:
    """Return a chart for each cap, over a time axis of `seconds`."""
    spent, held = _series(run)
    charts = []
    for cap in CAPS:
        used, limit = use_of(run.usage, cap), limit_of(run.opening.budget, cap)
        top = max([float(limit or 0), float(used), *(amount for _, amount in held.get(cap, ()))]) or 1
        last = [(seconds, float(used))]
        line = f"M0,100L100,{100 - 100 * float(used) / top:.1f}" if cap == "duration" else None
        charts.append(
            Chart(
                cap,
                used,
                limit,
                spent=line or _stairs([*spent[cap], *last], seconds, top),
                held=_stairs([*held[cap], *last], seconds, top) if cap in held else None,
                ceiling=None if limit is None else 100 - 100 * float(limit) / top,
            )
        )
    return charts


def _series(run: StoredRun) -> tuple[dict[Cap, Points], dict[Cap, Points]]:
    spent: dict[Cap, Points] = {cap: [] for cap in CAPS}
    held: dict[Cap, Points] = {"cost_usd": [], "total_tokens": []}
    totals, holds = Counter[str](), dict[int, dict[str, int]]()
    for now, event in timed(run):
        totals.update(change := use_in(event))
        for cap in spent.keys() & change.keys():
            spent[cap].append((now, _in_units(cap, totals[cap])))
        if isinstance(event, events.Held):
            tokens = event.tokens
            holds[event.hold_id] = {"cost_usd": to_picos(event.cost_usd), "total_tokens": tokens}
        elif isinstance(event, events.Spent):
            holds.pop(event.hold_id, None)
        else:
            continue
        for cap, points in held.items():
            points.append((now, _in_units(cap, totals[cap] + sum(hold[cap] for hold in holds.values()))))
    return spent, held


def _in_units(cap: str, amount: int) -> float:
    return amount / PICOS_PER_USD if cap == "cost_usd" else amount


def _stairs(points: Points, seconds: float, top: float) -> str:
    heights = {round(100 * now / seconds, 1): round(100 - 100 * amount / top, 1) for now, amount in points}
    return "M0,100" + "".join(f"H{x:g}V{y:g}" for x, y in heights.items())
