"""`run` and `resume`."""

import asyncio
import json
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import typer
from rich.console import Console

from agent_utilities.cli import exporting
from agent_utilities.cli.caps import Flags
from agent_utilities.cli.common import EXIT_CODES, FAILED, history_of, only_to_standard_error, print_lines, store_path
from agent_utilities.cli.live import LiveView
from agent_utilities.cli.next_steps import print_ending
from agent_utilities.cli.origin import Origin, again, first_time
from agent_utilities.cli.prompt import Person
from agent_utilities.models.decoding import decoded
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.printing import valid_unicode, without_controls
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_json
from agent_utilities.orchestration.arguments import as_graph
from agent_utilities.orchestration.engine import run_graph
from agent_utilities.orchestration.host import Host
from agent_utilities.orchestration.resume import resume_graph
from agent_utilities.orchestration.streaming import RunStream
from agent_utilities.orchestration.sync import run_blocking
from agent_utilities.targets.setup import Setup

_Start = Callable[[], Awaitable[GraphResult[Any]]]


def run(target: str, query: str, flags: Flags, store: str | None, run_id: str | None, *, as_json: bool) -> NoReturn:
    text, (setup, origin) = _query_of(query), first_time(target, flags)
    start = partial(run_graph, setup.graph, text, store=store_path(store), run_id=run_id, **setup.options)
    _perform(start, setup, origin, store_path(store) if store else None, as_json)


def resume(
    run_id: str,
    target: str | None,
    flags: Flags,
    decisions: Sequence[str],
    reason: str | None,
    store: str | None,
    new_run_id: str | None,
    *,
    as_json: bool,
) -> NoReturn:
    path, before = store_path(store), history_of(run_id, store).last.opening
    setup, origin = again(before, target, flags)
    given = {"decisions": _decisions_of(decisions), "reason": reason, "new_run_id": new_run_id, **setup.options}
    start = partial(resume_graph, setup.graph, run_id, store=path, **given)
    _perform(start, setup, origin, path if store else None, as_json)


def _perform(start: _Start, setup: Setup[Any, Any], origin: Origin, store: Path | None, wants_json: bool) -> NoReturn:
    console = Console(file=sys.stderr, highlight=False)
    with exporting.telemetry():
        with only_to_standard_error():
            result = run_blocking(_watch(start, as_graph(setup.graph, "").name, origin, console))
        if result is None:
            console.print("Interrupted before the run began.")
            raise typer.Exit(FAILED)
        try:
            if wants_json:
                print_lines([json.dumps(result.model_dump(mode="json"))])
            elif (output := result.results.output) is not None:
                data = as_json(output)
                print_lines([without_controls(data if isinstance(data, str) else _indented(data))])
        finally:
            print_ending(console, result, setup, store)
    raise typer.Exit(EXIT_CODES.get(result.metadata.outcome, FAILED))


async def _watch(start: _Start, name: str, origin: Origin, console: Console) -> GraphResult[Any] | None:
    view = LiveView(name, console) if console.is_terminal and not console.is_dumb_terminal else None
    person = Person(console, view).decide if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None
    host = Host(origin=origin, person=person, text="live where that is known to cost nothing" if view else None)
    stream = RunStream(start, host)
    _cancel_on("SIGTERM", "SIGHUP")  # asyncio does so on Ctrl-C.
    with suppress(asyncio.CancelledError), view.showing(stream) if view else nullcontext():
        async with stream:
            async for event in stream:
                if view:
                    view.read(event)
    return stream.result


def _cancel_on(*names: str) -> None:
    task = asyncio.current_task()
    assert task is not None
    with suppress(NotImplementedError, RuntimeError):  # On Windows, or outside the main thread.
        for number in (getattr(signal, name) for name in names):
            if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup, it is to be ignored.
                task.get_loop().add_signal_handler(number, task.cancel)


def _query_of(query: str) -> str:
    text = decoded(sys.stdin.buffer.read()) if query == "-" else valid_unicode(query)
    if not (text and text.strip()):
        raise ConfigurationError("QUERY is not text." if text is None else "QUERY is empty.")
    return text


def _decisions_of(given: Sequence[str]) -> dict[str, str]:
    decisions: dict[str, str] = {}
    for text in given:
        id, _, decision = text.partition("=")
        if not decision:
            raise ConfigurationError(f"--decide takes ID=DECISION, as in approval-1=approve, not {text!r}.")
        if decisions.setdefault(id, decision) != decision:
            raise ConfigurationError(f"--decide has two decisions on {id!r}.")
    return decisions


def _indented(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False)
