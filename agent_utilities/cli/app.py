"""The commands and their options. Each imports its work when it runs, so that `--help` answers at once."""

import io
import json
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent_utilities.cli import audit, quota, runs
from agent_utilities.cli.caps import Flags, with_cap_flags
from agent_utilities.cli.common import (
    FAILED,
    MISUSE,
    TEMPORAL,
    Labels,
    Queue,
    RunId,
    Store,
    fail,
    misuse,
    print_lines,
    require_extra,
    stored_runs,
)
from agent_utilities.cli.logs import clean_logs_and_tracebacks

if TYPE_CHECKING:
    from agent_utilities.cli.running import Submission

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(runs.app, name="runs")
app.add_typer(quota.app, name="quota")
app.add_typer(audit.app, name="audit")

_TARGET_HELP = "A graph file, module:name or file.py:name."
_CAPS = "A cap's flag takes the place of the target's own cap, and 'none' lifts it."
_EXITS = (
    f"{_CAPS}\n\nExits with 0 if ok, 3 if the budget was exceeded, 4 if it needs review, 2 on misuse and 1 otherwise."
)

TargetArgument = Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET_HELP, show_default=False)]
WholeResult = Annotated[bool, typer.Option("--json", help="Print the whole result as JSON, not the answer alone.")]
NewRunId = Annotated[str | None, typer.Option("--run-id", metavar="ID", help="For the new run. Random by default.")]
Detach = Annotated[bool, typer.Option("--detach", help="With --temporal, print the run's id and do not wait.")]


@app.callback()
def main(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log failures with tracebacks.")] = False,
) -> None:
    """Run a planner and its specialist agents under a budget that the run cannot pass."""
    # pydantic-ai's banner comes with a check for updates, over the network.
    os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
    os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    clean_logs_and_tracebacks()
    if not verbose:
        logging.getLogger("agent_utilities").addHandler(logging.NullHandler())  # Failures are in the printed result.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The shell closed it, and the next file to be opened would take its place.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An answer can have what the locale's encoding has not.


@app.command(epilog=_EXITS)
@with_cap_flags
def run(
    target: TargetArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Or - for standard input.", show_default=False)],
    *,
    store: Store = None,
    as_json: WholeResult = False,
    run_id: NewRunId = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Draw on this tenant's quota too.")] = None,
    conversation_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on with this chat, or begin it.")
    ] = None,
    label: Labels = None,
    temporal: Annotated[str | None, TEMPORAL] = None,
    queue: Queue = None,
    detach: Detach = False,
    caps: Flags,
) -> None:
    """Run a graph, and print its answer."""
    with misuse():
        from agent_utilities.cli import running
        from agent_utilities.models.labels import labels_in

        given = {
            "run_id": run_id,
            "tenant": tenant,
            "conversation_id": conversation_id,
            "labels": labels_in(label or ()),
        }
        running.run(target, query, caps, store, _workers(temporal, queue, detach), as_json=as_json, **given)


@app.command(epilog=_EXITS)
@with_cap_flags
def resume(
    run_id: RunId,
    *,
    decide: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID=DECISION",
            help="approve, approve:JSON with edited arguments, refuse or refuse:REASON; answer:VALUE for a question; "
            "happened, resend or skip for an ambiguous write. Can be repeated.",
        ),
    ] = None,
    decided_by: Annotated[str | None, typer.Option(metavar="NAME", help="Who decided, for the audit log.")] = None,
    reason: Annotated[str | None, typer.Option(help="Why, for the record.")] = None,
    target: Annotated[
        str | None, typer.Option("--target", metavar="TARGET", help="If it has moved, or no command started the run.")
    ] = None,
    store: Store = None,
    as_json: WholeResult = False,
    new_run_id: NewRunId = None,
    temporal: Annotated[str | None, TEMPORAL] = None,
    queue: Queue = None,
    detach: Detach = False,
    caps: Flags,
) -> None:
    """Go on with a stored run, as a new run. It gets the same caps afresh, except those given here."""
    with misuse():
        from agent_utilities.cli import running

        workers = _workers(temporal, queue, detach)
        given = {"decided_by": decided_by, "reason": reason, "new_run_id": new_run_id}
        running.resume(run_id, target, caps, decide or [], store, workers, as_json=as_json, **given)


def _workers(temporal: str | None, queue: str | None, detach: bool) -> "Submission | None":
    from agent_utilities.cli.running import Submission

    if temporal is None:
        if queue is not None or detach:
            fail("--queue and --detach are for runs on workers, so give --temporal too.", MISUSE)
        return None
    require_extra("temporal", "temporalio")
    return Submission(temporal, queue, detach)


@app.command()
def cancel(run_id: RunId, *, temporal: Annotated[str | None, TEMPORAL] = None, store: Store = None) -> None:
    """Cancel a stored run, in whichever process it is. Its finished work is kept."""
    with misuse():
        if temporal is None:
            from agent_utilities.sync import cancel_run_sync

            outcome = cancel_run_sync(run_id, store=stored_runs(store)).metadata.outcome
        else:
            require_extra("temporal", "temporalio")
            from agent_utilities.cli import working

            outcome = working.cancel(run_id, temporal, store).metadata.outcome
    if outcome == "running":
        fail("It has been asked to stop, and its process has yet to answer.", FAILED)
    print_lines(["Cancelled." if outcome == "cancelled" else f"It had ended already: {outcome}."])


@app.command()
def worker(
    target: TargetArgument,
    *,
    temporal: Annotated[str, TEMPORAL],
    store: Store = None,
    queue: Queue = None,
    max_runs: Annotated[int, typer.Option(min=1, max=100_000, help="Runs at once.")] = 100,
    grace_seconds: Annotated[float, typer.Option(min=0, help="For calls in flight, once it is told to stop.")] = 20,
) -> None:
    """Take submitted runs from Temporal. On SIGTERM or Ctrl-C, hand them over to other workers."""
    require_extra("temporal", "temporalio")
    with misuse():
        from agent_utilities.cli import working

        working.work(target, temporal, store, queue, max_runs, grace_seconds)


@app.command()
def report(
    run_id: RunId,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="By default run-ID.html. - is standard output.")
    ] = None,
    store: Store = None,
) -> None:
    """Write one HTML page on a stored run: its plan, its timeline and where the money went."""
    from agent_utilities.cli import reporting

    reporting.report(run_id, output, store)


@app.command()
def graph(target: TargetArgument) -> None:
    """Check a graph, and print it as a Mermaid flowchart."""
    from agent_utilities.cli.origin import loaded
    from agent_utilities.orchestration.request import as_graph
    from agent_utilities.targets.mermaid import mermaid

    with misuse():
        setup = loaded(target, needs_models=False).setup
    print_lines([mermaid(as_graph(setup.graph, ""))])


@app.command(epilog=_CAPS)
@with_cap_flags
def serve(
    target: TargetArgument,
    *,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token, or --behind-auth.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="AGENT_UTILITIES_TOKEN", help="Callers send it as a bearer token. Prefer the variable."),
    ] = None,
    tenant_token: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TENANT=TOKEN",
            envvar="AGENT_UTILITIES_TENANT_TOKENS",
            help="A caller with this token is that tenant. Prefer the variable, with spaces or commas between them.",
        ),
    ] = None,
    tenants_decide: Annotated[
        bool, typer.Option("--tenants-decide", help="Tenants decide on their own runs' approvals and ambiguous writes.")
    ] = False,
    behind_auth: Annotated[bool, typer.Option("--behind-auth", help="Something in front authenticates.")] = False,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="A web origin whose requests are not refused.")
    ] = None,
    max_runs: Annotated[int, typer.Option(min=1, help="Runs at once.")] = 256,
    max_queued: Annotated[int, typer.Option(min=0, help="Requests that may wait for their turn.")] = 256,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = 1_000_000,
    temporal: Annotated[str | None, TEMPORAL] = None,
    queue: Queue = None,
    store: Store = None,
    caps: Flags,
) -> None:
    """Serve a graph over HTTP. The caps are the most that a request can have.

    With --temporal, workers do its background runs.
    """
    require_extra("server", "fastapi", "uvicorn", "ag_ui")
    if temporal is not None:
        require_extra("temporal", "temporalio")
    with misuse():
        from agent_utilities.cli import serving
        from agent_utilities.service.access import Access
        from agent_utilities.service.capacity import Capacity

        access = Access(
            token, serving.tenants_of(tenant_token), behind_auth, allow_origin or (), tenants_decide=tenants_decide
        )
        capacity = Capacity(max_runs, max_queued)
        serving.serve(target, caps, store, (host, port), access, capacity, max_body_bytes, temporal, queue)


@app.command()
def schema() -> None:
    """Print the JSON Schema of graph files, for an editor."""
    from agent_utilities.targets.schema import graph_file_schema

    print_lines([json.dumps(graph_file_schema(), indent=2)])


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The folder to survey.")] = Path(),
    model: Annotated[
        str | None, typer.Option(help="A model such as openai:gpt-5.2, which is sent file names and excerpts.")
    ] = None,
    price: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="INPUT OUTPUT", help="USD per million tokens, for a model with no known price."),
    ] = None,
) -> None:
    """Survey a folder twice: once within budget, and once into a cap. Needs no key without --model."""
    from agent_utilities.cli.demo import run_demo
    from agent_utilities.models.usage import Price

    with misuse(price_hint="On the command line, that is --price INPUT OUTPUT."):
        succeeded = run_demo(folder, model, Price(input_mtok=price[0], output_mtok=price[1]) if price else None)
    raise typer.Exit(0 if succeeded else 1)
