"""Prints stored runs and quotas, for a person or as JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import typer
from rich.console import Console

from agent_utilities.cli.common import print_lines
from agent_utilities.cli.summary import plain, print_result
from agent_utilities.models.caps import field_of, show
from agent_utilities.models.printing import one_line
from agent_utilities.orchestration.listing import ListedRun
from agent_utilities.orchestration.loading import stored_result
from agent_utilities.orchestration.pruning import OldRuns
from agent_utilities.quota.terms import Quota
from agent_utilities.report.stats import Stats
from agent_utilities.resume.replay import ReplayState
from agent_utilities.store.sql import runs

_OBJECTIVE_CHARACTERS, _PENDING_LISTED = 40, 2


def print_runs(found: Sequence[tuple[runs.RunRow, ListedRun]], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps([_listed(*it) for it in found]))
        return
    heads = ["RUN", "STARTED (UTC)", "STATE", "COST", "RESUMED AS", "PENDING", "OBJECTIVE"]
    _print_table([heads, *(_cells(*it) for it in found)])


def print_run(replay: ReplayState, *, as_json: bool) -> None:
    result, history = stored_result(replay), replay.history
    row = history.last.row
    if as_json:
        print(json.dumps(result.model_dump(mode="json")))
        return
    metadata, console = result.metadata, Console()
    total = metadata.total_usage
    facts = {
        "Run": row.id,
        "Started": f"{_started(row):%Y-%m-%d %H:%M:%S} UTC",
        "Tenant": row.tenant,
        "Conversation": metadata.conversation_id,
        "Labels": " ".join(f"{name}={value}" for name, value in metadata.labels.items()),
        "Queue": row.queue,
        "Takeovers": metadata.takeovers,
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


def print_stats(stats: Stats, *, as_json: bool) -> None:
    count = stats.outcomes.total()
    if as_json:
        use = {cap: vars(spread) for cap, spread in stats.use.items()}
        print(json.dumps({"runs": count, **vars(stats), "use": use}, default=str))
        return
    if not count:
        typer.echo("No such run has ended yet.")
        return

    def stopped(dimension: str) -> str:
        return f"{times:,} ({times / count:.0%})" if (times := stats.stops[dimension]) else "0"

    typer.echo(f"{count:,} run(s): {_tally(stats.outcomes)}.\n")
    lines = [["CAP", "MEDIAN", "P95", "MOST", "STOPS"]]
    lines += (
        [field_of(cap), *(show(cap, it) for it in vars(use).values()), stopped(cap)] for cap, use in stats.use.items()
    )
    lines += ([dimension, "-", "-", "-", stopped(dimension)] for dimension in stats.stops if dimension not in stats.use)
    _print_table(lines, has_figures=True)
    if stats.stops:
        typer.echo("\nA run that a cap stopped needed more than it used, so these figures are low for it.")
    if stats.with_estimates:
        typer.echo(f"\n{stats.with_estimates:,} run(s) were charged the worst case of a call, which makes theirs high.")
    if len(stats.graphs) > 1:
        typer.echo(f"\nThese are runs of several graphs: {_tally(stats.graphs)}. Choose one with --graph.")


def print_pruned(pruned: Iterable[OldRuns], *, is_dry_run: bool, as_json: bool) -> None:
    """Print each old run as it is deleted or kept, and then how many were."""
    deleted, kept = list[str](), dict[str, str]()
    delete, keep = ("Would delete", "Would keep") if is_dry_run else ("Deleted", "Kept")
    for old in pruned:
        ids, reason = [it.id for it in old.rows], old.kept_because
        if reason:
            kept |= dict.fromkeys(ids, reason)
        else:
            deleted += ids
        if not as_json:
            print_lines(one_line(f"{keep} {id}: {reason}" if reason else f"{delete} {id}") for id in ids)
    if as_json:
        print(json.dumps({"dry_run": is_dry_run, "deleted": deleted, "kept": kept}))
    else:
        typer.echo(f"{delete} {len(deleted):,} run(s). {keep} {len(kept):,} that are as old.", err=True)


def print_quotas(quotas: Sequence[Quota], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps([it.model_dump(mode="json") for it in quotas]))
        return
    lines = [["TENANT", "PER", "MAX COST", "SPENT", "OF IT ESTIMATED", "HELD", "MAX TOKENS", "TOKENS", "RESETS (UTC)"]]
    for it in quotas:
        money = (
            show("cost_usd", usd) for usd in (it.max_cost_usd, it.cost_usd, it.estimated_cost_usd, it.reserved_cost_usd)
        )
        tokens = ("none" if count is None else f"{count:,}" for count in (it.max_total_tokens, it.total_tokens))
        lines.append(
            [it.tenant, it.per, *money, *tokens, f"{it.resets_at:%Y-%m-%d %H:%M}" if it.resets_at else "never"]
        )
    _print_table(lines, has_figures=True)
    adjusted = [
        [quota.tenant, f"{it.at:%Y-%m-%d %H:%M}", f"{it.cost_usd:+,f}", f"{it.total_tokens:+,}", one_line(it.reason)]
        for quota in quotas
        for it in quota.adjustments
    ]
    if adjusted:
        typer.echo()
        _print_table([["TENANT", "ADJUSTED (UTC)", "USD", "TOKENS", "REASON"], *adjusted])


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{times:,} {one_line(name)}" for name, times in counts.most_common())


def _print_table(lines: list[list[str]], *, has_figures: bool = False) -> None:
    """Print lines in aligned columns. It is not a Rich table, which would cut an id short to fit."""
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for head, *cells in lines:
        typer.echo(
            "  ".join([head.ljust(first), *map(str.rjust if has_figures else str.ljust, cells, widths)]).rstrip()
        )


def _listed(row: runs.RunRow, run: ListedRun) -> dict[str, object]:
    started = run.started_at.isoformat(timespec="seconds")
    more = {"started": started, "state": row.state, "queue": row.queue, "cost_usd": row.cost_usd}
    return run.model_dump(mode="json", exclude={"started_at"}) | more


def _cells(row: runs.RunRow, run: ListedRun) -> list[str]:
    cost = "-" if run.cost_usd is None else show("cost_usd", run.cost_usd)
    started, objective = f"{run.started_at:%Y-%m-%d %H:%M:%S}", run.objective[:_OBJECTIVE_CHARACTERS]
    ids = [it.id for it in run.pending]
    pending = ",".join(ids[:_PENDING_LISTED]) + (f",+{more}" if (more := len(ids[_PENDING_LISTED:])) else "")
    return [one_line(it) for it in (row.id, started, row.state, cost, row.resumed_as or "-", pending or "-", objective)]


def _started(row: runs.RunRow) -> datetime:
    return datetime.fromtimestamp(row.started_at, UTC)
