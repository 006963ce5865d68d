"""`run_worker`: takes submitted runs from a queue."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from agent_utilities.background.ending import SECONDS_TO_EVICT, end
from agent_utilities.budget.deadline import cancel_and_wait, to_its_end
from agent_utilities.budget.threads import call
from agent_utilities.models.errors import ConfigurationError, RunConflict, StoreUnreachable, UnknownRun
from agent_utilities.orchestration.engine import Runnable
from agent_utilities.orchestration.request import as_graph
from agent_utilities.store.history import load_row
from agent_utilities.store.sql.address import Address, Location, address_of
from agent_utilities.store.sql.database import DatabaseError
from agent_utilities.store.sql.runs import RunRow, Ticket
from agent_utilities.targets.loading import NO_NAMES, as_target
from agent_utilities.targets.setup import Setup, check
from agent_utilities.temporal.connection import Temporal, connected, gist_of, task_queue_of
from agent_utilities.temporal.drain import Drain
from agent_utilities.temporal.takeover import take_over
from agent_utilities.temporal.workflow import CALL_OFF, HEARTBEAT_SECONDS, WORK, RunWorkflow

logger = logging.getLogger("agent_utilities")

_SECONDS_TO_STORE = 5
_BENIGN = ApplicationErrorCategory.BENIGN  # Or the SDK logs a traceback beside our one line.


async def run_worker(
    target: Setup[Any, Any] | Runnable[Any, Any] | str | os.PathLike[str],
    *,
    temporal: Temporal,
    store: Location,
    queue: str | None = None,
    max_runs: int = 100,
    grace_seconds: float = 20,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Run what is submitted to `queue`, which is the graph's name by default, until this is cancelled.

    It then takes no more, and drains its runs to other workers within `grace_seconds`. `on_ready` is given the queue's
    name.
    """
    setup, address = as_target(target).setup, address_of(store)
    if not (isinstance(max_runs, int) and max_runs >= 1 and 0 <= grace_seconds <= 86_400):
        raise ConfigurationError("max_runs must be at least 1, and grace_seconds from 0 to 86,400.")
    task_queue = task_queue_of(queue := _default_queue(setup) if queue is None else queue)
    await check(setup, address)
    client, activities = await connected(temporal), _Activities(setup, address, grace_seconds)
    # Two, since a cancellation reaches a run through its workflow, and must while this drains its runs.
    workers = (
        Worker(
            client,
            task_queue=task_queue,
            activities=[activities.work, activities.call_off],
            max_concurrent_activities=max_runs,
            max_concurrent_activity_task_polls=1,  # Each open poll of a paused worker can swallow a delivery.
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
            graceful_shutdown_timeout=timedelta(seconds=grace_seconds + _SECONDS_TO_STORE),
        ),
        Worker(
            client,
            task_queue=task_queue,
            workflows=[RunWorkflow],
            max_cached_workflows=0,  # A cached one waits for its dead worker before another may go on with it.
            max_concurrent_workflow_tasks=10,  # More would time out while they waited for a busy event loop.
            max_concurrent_workflow_task_polls=2,
            disable_eager_activity_execution=True,
        ),
    )
    tasks = [asyncio.create_task(worker.run()) for worker in workers]
    try:
        while not (all(worker.is_running for worker in workers) or any(task.done() for task in tasks)):
            await asyncio.wait(tasks, timeout=0.01)
        if on_ready is not None and not any(task.done() for task in tasks):
            on_ready(queue)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        activities.is_stopping.set()
        await to_its_end(_shut_down(workers, tasks))
    for error in filter(None, [task.exception() for task in tasks]):
        raise ConfigurationError(f"Temporal refused this worker: {gist_of(error)}") from error


def _default_queue(setup: Setup[Any, Any]) -> str:
    if (name := as_graph(setup.graph, "").name) in NO_NAMES:
        raise ConfigurationError(
            f"Any graph without a name is called {name!r}, so this worker could take another's runs. Name the graph "
            "(name: in a graph file, name= in Python), or the queue (--queue, or queue= in Python)."
        )
    return name


async def _shut_down(workers: Sequence[Worker], tasks: Sequence[asyncio.Task[None]]) -> None:
    for worker, task in zip(workers, tasks, strict=True):
        stopping = asyncio.create_task(worker.shutdown())  # It never returns if the worker could not start.
        await asyncio.wait([task])
        stopping.cancel()


class _Activities:
    """A worker's Temporal activities.

    No text of a run may get into what these return or raise, since Temporal keeps that.
    """

    def __init__(self, setup: Setup[Any, Any], address: Address, grace_seconds: float) -> None:
        self._setup, self._address, self._grace_seconds = setup, address, grace_seconds
        self.is_stopping = asyncio.Event()

    @activity.defn(name=WORK)
    async def work(self, ticket: Ticket) -> None:
        """Take a run over, and work on it until it ends or is drained."""
        drain = Drain()
        await self._attend(ticket, self._work(ticket, drain), drain)

    @activity.defn(name=CALL_OFF)
    async def call_off(self, ticket: Ticket) -> None:
        """End a run as cancelled, unless it is over already."""
        await self._attend(ticket, end(self._address, ticket, "cancelled", audit=self._setup.audit), Drain())

    async def _work(self, ticket: Ticket, drain: Drain) -> None:
        # Its last worker may still be draining it.
        patience = max(SECONDS_TO_EVICT, self._grace_seconds + 2 * _SECONDS_TO_STORE)
        try:
            await take_over(self._setup.graph, self._address, ticket, drain, patience, **self._setup.options)
        except (RunConflict, UnknownRun, StoreUnreachable):
            raise
        except Exception as error:
            if isinstance(error.__cause__, DatabaseError):
                raise
            logger.warning("Run %s could not be taken up: %s", ticket.run_id, error)
            await end(self._address, ticket, "error", f"Its worker could not take it up: {error}", self._setup.audit)

    async def _attend(self, ticket: Ticket, work: Coroutine[Any, Any, object], drain: Drain) -> None:
        """Await `work` while sending heartbeats.

        Return only if the store says that the run is over, and otherwise raise, for Temporal to deliver it again.
        """
        beating = asyncio.create_task(_beat())
        try:
            if self.is_stopping.is_set():
                work.close()
            else:
                await self._until_done_or_told(asyncio.create_task(work), drain)
            row: RunRow = await call(load_row, self._address, ticket.run_id)
        except UnknownRun:
            logger.warning("Run %s is not in this worker's store", ticket.run_id)
            raise ApplicationError(
                "This worker's store has no such run.", non_retryable=True, category=_BENIGN
            ) from None
        except Exception as error:
            logger.warning("Run %s is to be delivered again: %s", ticket.run_id, error)
            raise ApplicationError(type(error).__name__, category=_BENIGN) from None
        finally:
            beating.cancel()
        if row.ticket == ticket and not row.is_over:
            soon = timedelta(seconds=0.1) if self.is_stopping.is_set() else None
            raise ApplicationError("Handed over.", category=_BENIGN, next_retry_delay=soon)

    async def _until_done_or_told(self, work: asyncio.Task[object], drain: Drain) -> None:
        stopping = asyncio.create_task(self.is_stopping.wait())
        try:
            with suppress(asyncio.CancelledError):  # Temporal has given this attempt up, or the run is called off.
                await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not _is_called_off():
                with suppress(asyncio.CancelledError):
                    await drain.come_to_rest(work, self._grace_seconds)
        finally:
            stopping.cancel()
            drain.is_called_off = _is_called_off()
            await cancel_and_wait([] if work.done() else [work])
            drain.release()
        if not work.cancelled():
            work.result()


def _is_called_off() -> bool:
    details = activity.cancellation_details()
    return bool(details and details.cancel_requested)


async def _beat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(HEARTBEAT_SECONDS / 2)
