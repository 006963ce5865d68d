"""The work of the `run` and `resume` commands."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import typer
from rich.console import Console

from agent_utilities.budget.threads import run_blocking
from agent_utilities.cli import otel
from agent_utilities.cli.approving import Person
from agent_utilities.cli.caps import Flags
from agent_utilities.cli.common import EXIT_CODES, FAILED, print_lines, store_address, stored_runs
from agent_utilities.cli.live import LiveView
from agent_utilities.cli.origin import for_new_run, for_resume
from agent_utilities.cli.process import cancel_on, only_to_standard_error
from agent_utilities.cli.summary import print_ending
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.printing import decoded, one_line, readable, valid_unicode, without_controls
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_json
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.engine import run_with
from agent_utilities.orchestration.request import RunOptions, as_graph
from agent_utilities.resume.api import resume_with
from agent_utilities.store.history import load_opening
from agent_utilities.store.sql.address import Address
from agent_utilities.streaming.api import RunStream
from agent_utilities.targets.loading import Origin
from agent_utilities.targets.setup import Setup

_Start = Callable[[RunOptions], Coroutine[Any, Any, GraphResult[Any]]]


@dataclass(frozen=True)
class Submission:
    """Where a run is to go, if not in this process."""

    temporal: str
    queue: str | None
    is_detached: bool


def run(
    target: str,
    query: str,
    flags: Flags,
    store: str | None,
    submission: Submission | None,
    *,
    as_json: bool,
    **given: Any,
) -> NoReturn:
    """Run a target here or on workers, print the result, and exit with its code.

    `given` has arguments for `run_graph`.
    """
    text, (found, origin) = _query_of(query), for_new_run(target, flags, needs_models=not submission)
    address, setup = store_address(store), found.setup
    command = _Command(setup, origin, address, address if store else None, as_json)
    if submission:
        queue = submission.queue or found.queue
        command.submit(lambda client: client.submit(queue, text, **given, **_limits_of(setup)), submission)
    command.perform(partial(run_with, graph=setup.graph, query=text, store=address, **given, **setup.options))


def resume(
    run_id: str,
    target: str | None,
    flags: Flags,
    decisions: Sequence[str],
    store: str | None,
    submission: Submission | None,
    *,
    as_json: bool,
    **given: Any,
) -> NoReturn:
    """Resume a stored run here or on workers, print the result, and exit with its code.

    `given` has arguments for `resume_graph`.
    """
    row, before = load_opening(address := stored_runs(store), run_id)
    found, origin = for_resume(before, target, flags, needs_models=not submission)
    given["decisions"] = _decisions_of(decisions)
    setup = found.setup
    command = _Command(setup, origin, address, address if store else None, as_json)
    if submission:
        queue = submission.queue or row.queue or found.queue
        command.submit(lambda client: client.resume(run_id, queue=queue, **given, **_limits_of(setup)), submission)
    command.perform(partial(resume_with, graph=setup.graph, run_id=run_id, store=address, **given, **setup.options))


@dataclass
class _Command:
    """One `run` or `resume` command, with its target loaded."""

    setup: Setup[Any, Any]
    origin: Origin
    address: Address
    named_store: Address | None
    wants_json: bool
    console: Console = field(default_factory=lambda: Console(file=sys.stderr, highlight=False))

    def perform(self, start: _Start) -> NoReturn:
        """Do the run in this process, print its result, and exit."""
        with otel.telemetry():
            with only_to_standard_error():
                result = run_blocking(_watch(start, as_graph(self.setup.graph, "").name, self.origin, self.console))
            if result is None:
                self.console.print("Interrupted before the run began.")
                raise typer.Exit(FAILED)
            self._end_with(result)

    def submit(self, submit: Callable[[Any], Awaitable[str]], submission: Submission) -> NoReturn:
        """Send the run to workers, print its result or, if it is detached, its id, and exit."""
        from agent_utilities.cli.working import submitted

        waits = not submission.is_detached
        ending = run_blocking(submitted(submit, submission.temporal, self.address, self.origin, waits=waits))
        if isinstance(ending, str):
            print_lines([json.dumps({"run_id": ending}) if self.wants_json else one_line(ending)])
            raise typer.Exit
        self._end_with(ending, "--temporal", submission.temporal)

    def _end_with(self, result: GraphResult[Any], *via: str) -> NoReturn:
        try:
            if self.wants_json:
                print_lines([json.dumps(result.model_dump(mode="json"))])
            elif (output := result.results.output) is not None:
                print_lines([without_controls(readable(as_json(output)))])
        finally:
            print_ending(self.console, result, self.setup.budget or ExecutionBudget(), self.named_store, *via)
        raise typer.Exit(EXIT_CODES.get(result.metadata.outcome, FAILED))


def _limits_of(setup: Setup[Any, Any]) -> dict[str, Any]:
    """Return the budget and guards to submit, with every cap set, so that a worker's own caps do not apply."""
    return {"budget": ExecutionBudget(**dict(setup.budget or ExecutionBudget())), "guards": setup.guards}


async def _watch(start: _Start, name: str, origin: Origin, console: Console) -> GraphResult[Any] | None:
    view = LiveView(name, console) if console.is_terminal and not console.is_dumb_terminal else None
    person = Person(console, view) if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None
    options = RunOptions(
        origin=origin, person=person, text="live where that is known to cost nothing" if view else None
    )
    stream = RunStream(start, options)
    cancel_on("SIGTERM", "SIGHUP")
    with suppress(asyncio.CancelledError), view.showing(stream) if view else nullcontext():
        async with stream:
            async for event in stream:
                if view:
                    view.read(event)
    return stream.result


def _query_of(query: str) -> str:
    text = decoded(sys.stdin.buffer.read()) if query == "-" else valid_unicode(query)
    if not (text and text.strip()):
        raise ConfigurationError("QUERY is not text." if text is None else "QUERY is empty.")
    return text


def _decisions_of(given: Sequence[str]) -> dict[str, object]:
    decisions: dict[str, object] = {}
    for text in given:
        id, _, after = text.partition("=")
        if not after:
            raise ConfigurationError(f"--decide takes ID=DECISION, as in approval-1=approve, not {text!r}.")
        word, colon, value = after.partition(":")
        if word == "happened" and colon:  # No schema says what type a write's answer has.
            raise ConfigurationError("A write's answer can be given only in Python, or to the service.")
        decision = (word, valid_unicode(value)) if colon else word
        if decisions.setdefault(id, decision) != decision:
            raise ConfigurationError(f"--decide has two decisions on {id!r}.")
    return decisions
