"""Prints how a run ended, and what to do next."""

import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from agent_utilities.models.caps import CAPS, INPUT_LIMIT, field_of, flag_of, show, show_cache_use
from agent_utilities.models.masking import Masker
from agent_utilities.models.printing import one_line
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget, limit_of, use_of
from agent_utilities.report.commands import command_for, resume_command
from agent_utilities.report.gaps import gaps_in
from agent_utilities.store.sql.address import Address


def print_result(console: Console, result: GraphResult[Any], budget: ExecutionBudget) -> None:
    """Print a run's outcome, answer, spend and kept work."""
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
    """Return `text` as text and nothing else: neither Rich's markup nor a terminal's control codes act."""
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
        if cap == "total_tokens" and (cached := show_cache_use(usage.cache_read_tokens, usage.cache_write_tokens)):
            note = f"{cached} {note}"
        table.add_row(cap, show(cap, used), "none" if limit is None else show(cap, limit), note)
    return table


def _section(console: Console, title: str, body: Text | Table) -> None:
    console.print(f"\n[bold]{title}")
    console.print(Padding(body, (0, 0, 0, 2), expand=False))


def _gist(value: Any) -> str:
    return textwrap.shorten(Masker().text(as_text(value)[:500]), 50, placeholder=" ...")


_CHOICES = {
    "approval": "approve or refuse",
    "question": "answer:VALUE or refuse",
    "ambiguous_write": "happened, resend or skip",
}
_DETAIL_CHARACTERS = 500


def print_ending(
    console: Console, result: GraphResult[Any], budget: ExecutionBudget, store: Address | None, *via: str
) -> None:
    """Print a run's outcome and cost, and the commands to go on with.

    `via` are the flags that sent the run to a worker.
    """
    metadata, handoff = result.metadata, result.handoff

    def say(*parts: Text | str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)  # Unwrapped, so that a command can be copied.

    def command(words: list[str]) -> Text:
        return plain(shlex.join([*_program(), *words]), "bold")

    cost = show("cost_usd", metadata.usage.cost_usd)
    if estimated := metadata.usage.estimated_cost_usd:
        cost = f"up to {cost} ({show('cost_usd', estimated)} of it assumed, for calls with no reported cost)"
    if metadata.resumed_from:
        cost += f" ({show('cost_usd', metadata.total_usage.cost_usd)} with the runs before)"
    kept = f", and kept {len(result.results.partial_results)} finished step(s)" if handoff else ""
    if console.is_terminal and result.results.output is not None:
        say()
    say((metadata.outcome, "bold yellow" if handoff else "bold green"), f": spent {cost}{kept}.")
    for gap in gaps_in(result.results):
        say(plain(gap, "yellow"))
    if handoff:
        say(plain(_in_the_commands_words(result)))
        if metadata.budget_dimension != "request_input_tokens":  # The command below raises that one.
            for advice in handoff.other_limits:
                say(plain(advice))
        for it in (it for it in handoff.pending if it.kind in _CHOICES):
            details = "" if it.details is None else f" It holds: {as_text(it.details)[:_DETAIL_CHARACTERS]}"
            say(plain(f"Decide on {it.id}: {_CHOICES[it.kind]}.{details}"))
        say(("Resume: ", "dim"), command(resume_command(result, budget, store, *via)))
    say(("Report: ", "dim"), command(command_for("report", metadata.run_id, store)))


def _in_the_commands_words(result: GraphResult[Any]) -> str:
    field = field_of(result.metadata.budget_dimension or "duration")
    error = (result.error or "").replace(f"{field} in the ExecutionBudget", flag_of(field))
    return error.replace(f"{INPUT_LIMIT} in LoopGuards", flag_of(INPUT_LIMIT))


def _program() -> list[str]:
    """Return the words that start this program, as they have to be typed."""
    name, started_as = "agent-utilities", sys.argv[0]
    if Path(started_as).name == "__main__.py" and Path(started_as).parent.name == "agent_utilities":
        return [sys.executable, "-m", "agent_utilities"]
    is_on_the_path = os.path.realpath(shutil.which(name) or "") == os.path.realpath(started_as)
    return [started_as if Path(started_as).stem == name and not is_on_the_path else name]
