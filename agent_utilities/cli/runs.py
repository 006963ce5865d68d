"""The commands that list, show and delete stored runs."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import typer
from rich.console import Console

from agent_utilities.cli.common import RunId, Store, misuse, opened
from agent_utilities.cli.report import plain, print_result
from agent_utilities.models.stop import show
from agent_utilities.models.text import one_line
from agent_utilities.orchestration.loading import stored_result
from agent_utilities.store import runs
from agent_utilities.store.database import path_of
from agent_utilities.store.history import load_history

app = typer.Typer(no_args_is_help=True, help="List, show and delete stored runs.")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_OBJECTIVE_CHARACTERS = 40


@app.command("list")
def list_runs(
    store: Store,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List runs, the newest first."""
    with opened(store) as database:
        rows = runs.latest(database, limit + 1)
    listed = [_listed(row) for row in rows[:limit]]
    if as_json:
        print(json.dumps(listed))
        return
    # Not a Rich table, which would cut an id short to fit.
    lines = [["RUN", "STARTED (UTC)", "STATE", "COST", "RESUMED AS", "OBJECTIVE"], *map(_cells, rows[:limit])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())
    if len(rows) > limit:
        typer.echo("There are older runs. Raise --limit to list them.", err=True)


@app.command("show")
def show_run(run_id: RunId, store: Store, as_json: AsJson = False) -> None:
    """Show a run's outcome, spend, kept work and handoff."""
    with misuse():
        history = load_history(path_of(store), run_id, "read")
    result, row = stored_result(history), history.last.row
    if as_json:
        print(json.dumps(result.model_dump(mode="json")))
        return
    metadata, console = result.metadata, Console()
    total = metadata.total_usage
    facts = {
        "Run": row.id,
        "Started": f"{_started(row):%Y-%m-%d %H:%M:%S} UTC",
        "Resumed from": row.resumed_from,
        "Reason": metadata.resume_reason,
        "Total of the chain": row.resumed_from and f"{show('cost_usd', total.cost_usd)}, {total.total_tokens:,} tokens",
        "Resumed as": row.resumed_as,
        "Audit head": metadata.audit_head,
    }
    for name, fact in facts.items():
        if fact:
            console.print(plain(one_line(f"{name}: {fact}")), soft_wrap=True)
    print_result(console, result, history.last.opening.budget)
    if result.handoff:
        console.print("\n[bold]Handoff")
        console.print(plain(str(result.handoff)), soft_wrap=True)


@app.command("delete")
def delete_run(
    run_id: RunId,
    store: Store,
    chain: Annotated[bool, typer.Option("--chain", help="With the runs that it resumes and that resume it.")] = False,
) -> None:
    """Delete a run's journal and audit log for good."""
    with opened(store, "write") as database:
        for deleted in runs.delete(database, run_id, with_its_chain=chain):
            typer.echo(f"Deleted {one_line(deleted)}")


def _listed(row: runs.Row) -> dict[str, str | None]:
    return {
        "run_id": row.id,
        "started": _started(row).isoformat(timespec="seconds"),
        "state": _state(row),
        "cost_usd": row.cost_usd,
        "resumed_from": row.resumed_from,
        "resumed_as": row.resumed_as,
        "objective": row.objective,
    }


def _cells(row: runs.Row) -> list[str]:
    cost = "-" if row.cost_usd is None else show("cost_usd", Decimal(row.cost_usd))
    started, objective = f"{_started(row):%Y-%m-%d %H:%M:%S}", row.objective[:_OBJECTIVE_CHARACTERS]
    return [one_line(it) for it in (row.id, started, _state(row), cost, row.resumed_as or "-", objective)]


def _state(row: runs.Row) -> str:
    return row.outcome or ("running" if row.is_alive else "died")


def _started(row: runs.Row) -> datetime:
    return datetime.fromtimestamp(row.started_at, UTC)
