"""`start_graph` and `start_resume`, which begin a stored run and leave it going."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, ParamSpec, cast

from agent_utilities.background.publishing import EventPublisher
from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.context import current_caller
from agent_utilities.models.errors import HOW_TO_DETACH, ConfigurationError
from agent_utilities.models.result import GraphResult
from agent_utilities.models.signatures import named
from agent_utilities.orchestration.engine import run_graph, run_with
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.resume.api import resume_graph, resume_with

P = ParamSpec("P")

logger = logging.getLogger("agent_utilities")

# The event loop keeps only weak references to tasks.
_unawaited: set[asyncio.Task[Any]] = set()
# Those of them that are runs, which a shutdown waits for, with their ids.
_runs: dict[asyncio.Task[Any], str] = {}


async def start_with(run: Callable[[RunOptions], Coroutine[Any, Any, object]], options: RunOptions) -> str | None:
    """Begin a run in a task of its own, and return its id once it is in the store.

    Raise if it is refused. Return None if `run` gives up before then.
    """
    if current_caller():
        raise ConfigurationError(f"A run in the background would escape the budget of this one. {HOW_TO_DETACH}")
    publisher = EventPublisher()
    task = asyncio.create_task(run(replace(options, watcher=publisher, text="live")))
    refused_or_begun: list[asyncio.Future[Any]] = [task, publisher.run_id]
    try:
        await asyncio.wait(refused_or_begun, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:  # Nobody would know its id.
        await cancel_and_wait([task])
        raise
    if not publisher.run_id.done():
        task.result()
        return None
    leave_running(task)
    _runs[task] = publisher.run_id.result()
    task.add_done_callback(_runs.pop)
    return _runs[task]


async def wait_for_run(run_id: str) -> None:
    """Wait until a run has ended, if it is in the background of this event loop. To give up does not cancel it."""
    loop = asyncio.get_running_loop()
    if tasks := [task for task, id in _runs.copy().items() if id == run_id and task.get_loop() is loop]:
        await asyncio.wait(tasks)


async def finish_background_runs(grace_seconds: float = 5) -> None:
    """Give this event loop's background runs `grace_seconds` to end, and then cancel and store the rest.

    Await it when your app shuts down. A server that ends by a signal leaves them no time otherwise.
    """
    loop = asyncio.get_running_loop()
    if tasks := [it for it in list(_runs) if it.get_loop() is loop]:
        await cancel_and_wait((await asyncio.wait(tasks, timeout=grace_seconds))[1])


def leave_running(task: asyncio.Task[Any]) -> None:
    """Keep a task that nobody awaits alive until it ends, and log it if it fails."""
    _unawaited.add(task)
    task.add_done_callback(_forget)


def _forget(task: asyncio.Task[Any]) -> None:
    _unawaited.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("A run in the background failed", exc_info=error)


def _in_the_background(
    run: Callable[P, Coroutine[Any, Any, GraphResult[Any]]], run_with_options: Callable[..., Any], name: str
) -> Callable[P, Coroutine[Any, Any, str]]:
    async def start(*args: P.args, **kwargs: P.kwargs) -> str:
        if kwargs.get("store") is None:
            raise ConfigurationError(f"{name} needs store=, which is where its events and its result are read.")
        return cast(str, await start_with(lambda it: run_with_options(it, *args, **kwargs), RunOptions()))

    doc = f"Begin what `{run.__name__}` does, and return the run's id. It goes on in this event loop."
    return named(start, name, doc, like=run, returns=str)


start_graph = _in_the_background(run_graph, run_with, "start_graph")
"""Begin a run as `run_graph` does, with the same arguments, and return its id. It goes on in this event loop."""
start_resume = _in_the_background(resume_graph, resume_with, "start_resume")
"""Resume a run as `resume_graph` does, with the same arguments, and return the new run's id without waiting for it."""
