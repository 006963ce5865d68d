"""Prints a run's result for a person."""

import textwrap
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from agent_utilities.models.caps import CAPS, show
from agent_utilities.models.printing import one_line
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget, limit_of, use_of


def print_result(console: Console, result: GraphResult[Any], budget: ExecutionBudget) -> None:
    outcome, results = result.metadata.outcome, result.results
    console.print(Text.assemble("Outcome: ", (outcome, "bold green" if outcome == "ok" else "bold yellow")))
    if result.error:
        console.print(plain(result.error))
    if results.output is not None:
        _section(console, "Answer", plain(as_text(results.output)))
    _section(console, "Spend", _spend(result, budget))

    kept = [f"{step_id}: finished. {_gist(value)}" for step_id, value in results.partial_results.items()]
    kept += (
        f"{step_id}: unfinished, with {len(work.tool_results)} tool result(s). {_gist(work.text)}"
        for step_id, work in results.unfinished.items()
    )
    _section(console, "Kept", plain("\n".join(kept) or "Nothing had been done."))


def plain(text: str, style: str = "") -> Text:
    """As text and nothing else: neither Rich's markup nor a terminal's control codes act."""
    return Text("\n".join(map(one_line, as_text(text).split("\n"))), style)


def _spend(result: GraphResult[Any], budget: ExecutionBudget) -> Table:
    usage = result.metadata.usage
    table = Table("", "used", "cap", "", box=None, pad_edge=False)
    table.columns[1].justify = table.columns[2].justify = "right"
    for cap in CAPS:
        used, limit = use_of(usage, cap), limit_of(budget, cap)
        note = "[yellow]stopped the run" if cap == result.metadata.budget_dimension else ""
        if cap == "cost_usd" and usage.estimated_cost_usd:
            note = f"{show(cap, usage.estimated_cost_usd)} of it estimated {note}"
        table.add_row(cap, show(cap, used), "none" if limit is None else show(cap, limit), note)
    return table


def _section(console: Console, title: str, body: Text | Table) -> None:
    console.print(f"\n[bold]{title}")
    console.print(Padding(body, (0, 0, 0, 2), expand=False))


def _gist(value: Any) -> str:
    return textwrap.shorten(as_text(value)[:500], 50, placeholder=" ...")
