"""The commands that list, show, measure and delete stored runs."""

from typing import Annotated

import typer

from agent_utilities.cli.common import AsJson, RunId, Store, opened, replay_of
from agent_utilities.models.printing import one_line

app = typer.Typer(no_args_is_help=True, help="List, show, measure and delete stored runs.")


@app.command("list")
def list_runs(
    store: Store = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List runs, the newest first."""
    from agent_utilities.cli import listings
    from agent_utilities.store.sql import runs

    with opened(store) as database:
        rows = runs.latest(database, limit + 1)
    listings.print_runs(rows[:limit], as_json=as_json)
    if len(rows) > limit and not as_json:
        typer.echo("There are older runs. Raise --limit to list them.", err=True)


@app.command("show")
def show_run(run_id: RunId, store: Store = None, as_json: AsJson = False) -> None:
    """Show a run's outcome, spend, kept work and handoff."""
    from agent_utilities.cli import listings

    listings.print_run(replay_of(run_id, store), as_json=as_json)


@app.command()
def stats(
    store: Store = None,
    graph: Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs of this graph.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="Only so many of the newest.")] = 10_000,
    as_json: AsJson = False,
) -> None:
    """Show the use of each cap at the median and the 95th percentile, and how often it stopped a run."""
    from agent_utilities.cli import listings
    from agent_utilities.report.stats import stats_of

    with opened(store) as database, database.transaction(writes=False):
        measured = stats_of(database, graph, limit)
    listings.print_stats(measured, as_json=as_json)


@app.command("delete")
def delete_run(
    run_id: RunId,
    store: Store = None,
    chain: Annotated[bool, typer.Option("--chain", help="With the runs that it resumes and that resume it.")] = False,
) -> None:
    """Delete a run's journal and audit log for good."""
    from agent_utilities.store.sql import runs

    with opened(store, "write") as database:
        for deleted in runs.delete(database, run_id, with_its_chain=chain):
            typer.echo(f"Deleted {one_line(deleted)}")
