"""The commands that list, show, measure and delete stored runs."""

import re
import shlex
from typing import Annotated

import typer

from agent_utilities.cli.common import (
    MISUSE,
    AsJson,
    Labels,
    RunId,
    Store,
    fail,
    misuse,
    opened,
    replay_of,
    stored_runs,
)
from agent_utilities.models.printing import one_line, valid_unicode

app = typer.Typer(no_args_is_help=True, help="List, show, measure and delete stored runs.")

_SECONDS_IN = {"s": 1, "h": 3_600, "d": 86_400, "w": 604_800}  # No m, which could be minutes or months.


@app.command("list")
def list_runs(
    store: Store = None,
    outcome: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as needs_review. It leaves out runs that were resumed.")
    ] = None,
    label: Labels = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")] = None,
    graph: Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs of this graph.")] = None,
    conversation_id: Annotated[str | None, typer.Option(metavar="ID", help="Only this conversation's.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most to list.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="RUN_ID", help="Only runs older than this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, the newest first."""
    from agent_utilities.cli import listings
    from agent_utilities.models.labels import labels_in
    from agent_utilities.orchestration.listing import checked_filter, find_runs

    with misuse():
        wanted = checked_filter(outcome, labels_in(label or ()), tenant, graph, conversation_id)
        found = find_runs(stored_runs(store), wanted, limit + 1, before and valid_unicode(before))
    listings.print_runs(found[:limit], as_json=as_json)
    if len(found) > limit and not as_json:
        last = shlex.quote(one_line(found[limit - 1][0].id))
        typer.echo(f"There are older runs. Raise --limit to list them, or add --before {last}.", err=True)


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


@app.command()
def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="The time since the last activity, such as 90s, 12h, 30d or 4w.")
    ],
    store: Store = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would go, and change nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old runs' journals and audit logs for good.

    A chain of resumes goes whole or not at all, and so does a conversation. One that is running, is queued or has
    anything pending is kept.
    """
    if not (age := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([shdw])", older_than)):
        fail(f"--older-than takes a number and s, h, d or w, as in 30d, not {older_than!r:.200}.", MISUSE)
    from agent_utilities.cli import listings
    from agent_utilities.orchestration import pruning

    with opened(store, "read" if dry_run else "write") as database:
        pruned = pruning.prune(database, float(age[1]) * _SECONDS_IN[age[2]], is_dry_run=dry_run)
        listings.print_pruned(pruned, is_dry_run=dry_run, as_json=as_json)
