"""`stream_graph` and `stream_resume`, which run a graph and yield its events."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, ParamSpec, Self

import anyio

from agent_utilities.budget.deadline import abandon
from agent_utilities.events import Event, RunFinished
from agent_utilities.models.result import GraphResult, OutputT
from agent_utilities.models.signatures import named
from agent_utilities.models.usage import Usage
from agent_utilities.orchestration.engine import run_graph, run_with
from agent_utilities.orchestration.request import RunOptions
from agent_utilities.resume.api import resume_graph, resume_with
from agent_utilities.streaming.answer import AnswerText
from agent_utilities.streaming.queue import EventQueue

P = ParamSpec("P")


class RunStream(Generic[OutputT]):
    """A run's events, ending with its result. The run starts when it is opened or first read.

    Leaving it cancels the run. With `async with`, leaving waits until the run has ended and is stored.
    """

    def __init__(
        self, start: Callable[[RunOptions], Coroutine[Any, Any, GraphResult[OutputT]]], options: RunOptions
    ) -> None:
        self._start, self._options = start, options
        self._running: tuple[asyncio.Task[GraphResult[OutputT]], EventQueue] | None = None
        self._results: list[GraphResult[OutputT]] = []
        self._is_over = False

    @property
    def result(self) -> GraphResult[OutputT] | None:
        """The run's result, or None until it has ended.

        If the stream was left early, its outcome is `cancelled` and it has the finished work.
        """
        return self._results[0] if self._results else None

    @property
    def usage(self) -> Usage:
        """What the run has used by now, which can be ahead of the events."""
        ledger = self._running[1].ledger if self._running else None
        return ledger.usage() if ledger else Usage()

    async def open(self) -> Self:
        """Start the run, and return this stream once it has begun. A `ConfigurationError` is raised here."""
        if not self._is_over:
            task, queue = self._running or self._begin()
            if not (await _has_more(task, queue) or task.cancelled()):
                task.result()
        return self

    async def text(self) -> AsyncGenerator[str]:
        """Yield only the answer's text, in place of the events. Closing this early cancels the run."""
        answer, last_part = AnswerText(), 0
        async with self:
            async for event in self:
                if piece := answer.read(event):
                    yield piece.text if piece.part == last_part else f"\n\n{piece.text}"
                    last_part = piece.part

    async def aclose(self) -> None:
        """Cancel the run, unless it has ended."""
        self._is_over = True
        if self._running:
            _cancel(task := self._running[0])
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> AsyncIterator[Event[OutputT]]:
        return self

    async def __anext__(self) -> Event[OutputT]:
        if self._is_over:
            raise StopAsyncIteration
        task, queue = self._running or self._begin()
        if await _has_more(task, queue):
            return queue.take()
        self._is_over = True
        if result := self.result if task.cancelled() else task.result():
            return last_event_of(result)
        raise StopAsyncIteration  # It was cancelled before it began.

    def _begin(self) -> tuple[asyncio.Task[GraphResult[OutputT]], EventQueue]:
        # The task must not refer to this stream, or a reader that drops it would go unnoticed.
        queue = EventQueue()
        options = replace(self._options, watcher=queue, on_result=(*self._options.on_result, self._results.append))
        task = asyncio.create_task(self._start(options))
        task.add_done_callback(lambda _: queue.end())
        weakref.finalize(self, _cancel_soon, task)
        self._running = task, queue
        return self._running


async def _has_more(task: asyncio.Task[Any], queue: EventQueue) -> bool:
    try:
        return await queue.has_more()
    except asyncio.CancelledError:  # The traceback can keep a stream from being dropped for a long time.
        _cancel(task)
        raise


def last_event_of(result: GraphResult[OutputT]) -> RunFinished[OutputT]:
    """Return the `RunFinished` event that carries `result`."""
    return RunFinished.model_construct(seconds=result.metadata.usage.duration_seconds, result=result)


def _cancel(task: asyncio.Task[Any]) -> None:
    if not task.cancelling():  # A second cancellation would cut short the storing of its result.
        abandon(task)


def _cancel_soon(task: asyncio.Task[Any]) -> None:
    """Cancel the task on its own event loop, from whichever thread dropped the stream."""
    with suppress(RuntimeError):  # Its loop has closed.
        task.get_loop().call_soon_threadsafe(_cancel, task)


def _streaming(
    run: Callable[P, Coroutine[Any, Any, GraphResult[OutputT]]], start: Callable[..., Any], name: str
) -> Callable[P, RunStream[OutputT]]:
    def stream(*args: P.args, **kwargs: P.kwargs) -> RunStream[OutputT]:
        return RunStream(lambda options: start(options, *args, **kwargs), RunOptions(text="live"))

    doc = f"Do as `{run.__name__}` does, and return a `RunStream` of its events."
    return named(stream, name, doc, like=run, returns=RunStream)


stream_graph = _streaming(run_graph, run_with, "stream_graph")
"""Run a graph as `run_graph` does, with the same arguments, and return a `RunStream` of its events."""
stream_resume = _streaming(resume_graph, resume_with, "stream_resume")
"""Resume a run as `resume_graph` does, with the same arguments, and return a `RunStream` of its events."""
