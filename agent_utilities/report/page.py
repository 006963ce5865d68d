"""Fills in the page. The template escapes everything, and the page's policy allows no script and no request."""

import math
import shlex
from datetime import UTC, datetime
from typing import Any

import jinja2

from agent_utilities.models.caps import CAPS, show, show_cache_use
from agent_utilities.models.masking import Masker
from agent_utilities.models.printing import readable, without_controls
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_json, as_text
from agent_utilities.orchestration.loading import stored_result
from agent_utilities.report import plan
from agent_utilities.report.charts import charts_of
from agent_utilities.report.commands import raised_limits, resume_command
from agent_utilities.report.gaps import gaps_in
from agent_utilities.report.timeline import Timeline
from agent_utilities.resume.replay import ReplayState
from agent_utilities.store.sql.address import Address

_MOST_CHARACTERS = 20_000
_MOST_CALLS_LISTED = 2_000


def page_of(replay: ReplayState, store: Address | None) -> str:
    """Render a stored run as HTML. `store` is for the resume command on the page, and None for the default store."""
    history = replay.history
    run, result, masker = history.last, stored_result(replay), Masker()
    timeline = Timeline(run, masker)
    budget, can_resume = run.opening.budget, result.handoff and run.opening.origin and not run.row.resumed_as

    def shown(value: Any) -> str:
        text = readable(masker.data(as_json(value)))
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} ... ({len(text):,} in all)"

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("agent_utilities.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(shown=shown, at=lambda seconds: f"{100 * seconds / timeline.seconds:.2f}")
    page = environment.get_template("page.html").render(
        run=run,
        chain=history.chain,
        result=result,
        raised=raised_limits(result, budget),
        resume_command=shlex.join(resume_command(result, budget, store)) if can_resume else None,
        started=datetime.fromtimestamp(run.row.started_at, UTC),
        timeline=timeline,
        ticks=_ticks(timeline.seconds),
        stopped_at=_stopped_at(result, timeline),
        charts=charts_of(run, timeline.seconds),
        drawing=plan.drawing_of(replay),
        box=(plan.WIDTH, plan.HEIGHT),
        states=_states(result, timeline),
        progress={row.step.step_id: row.items for row in timeline.rows},
        most_calls=_MOST_CALLS_LISTED,
        labels={cap: row.label for cap, row in CAPS.items()},
        gaps_in=gaps_in,
        show=show,
        show_cache_use=show_cache_use,
    )
    return without_controls(as_text(page))


def _states(result: GraphResult[Any], timeline: Timeline) -> dict[str, str]:
    states = dict.fromkeys(result.results.unfinished, "unfinished")
    states |= dict.fromkeys(result.results.partial_results, "carried over")
    return states | {row.step.step_id: row.step.state for row in timeline.rows}


def _stopped_at(result: GraphResult[Any], timeline: Timeline) -> float | None:
    dimension = result.metadata.budget_dimension
    if dimension is None:
        return None
    return next((it.start for it in timeline.denials if it.cause == dimension), timeline.seconds)


def _ticks(seconds: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(seconds / 4))
    gap = next(unit * times for times in (1, 2, 5, 10) if seconds / (unit * times) <= 8)
    return [number * gap for number in range(math.ceil(seconds * 0.97 / gap))]
