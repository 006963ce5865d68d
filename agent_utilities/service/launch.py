"""The run that a request asks for, and the ways to start it: in this process, or on workers."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException

from agent_utilities.background.following import wait_until_over
from agent_utilities.background.starting import leave_running, start_with
from agent_utilities.budget.deadline import unless
from agent_utilities.models.errors import (
    ConfigurationError,
    RunConflict,
    StoreUnreachable,
    TemporalUnreachable,
    UnknownRun,
)
from agent_utilities.models.result import GraphResult
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.engine import run_with
from agent_utilities.orchestration.request import Query, RunOptions
from agent_utilities.resume.api import resume_with
from agent_utilities.service.capacity import Capacity, going_down
from agent_utilities.store.sql.address import Address
from agent_utilities.targets.loading import Target
from agent_utilities.targets.setup import Setup

if TYPE_CHECKING:
    from agent_utilities.temporal import Client
    from agent_utilities.temporal.connection import Temporal

logger = logging.getLogger("agent_utilities")


@dataclass(frozen=True)
class Launch:
    """A new run of a setup, or the resume of a stored one."""

    setup: Setup[Any, Any]
    store: Address | None
    budget: ExecutionBudget
    arguments: dict[str, Any]
    """The arguments that `run_graph` and `Client.submit` share, or else those of the two ways to resume."""
    query: Query = ""
    resumes: str | None = None
    is_for_a_browser: bool = False

    async def run(self, options: RunOptions) -> GraphResult[Any]:
        """Do the run in this process."""
        arguments: dict[str, Any] = self.setup.options | self.arguments | {"budget": self.budget, "store": self.store}
        if self.resumes is None:
            return await run_with(options, self.setup.graph, self.query, **arguments)
        return await resume_with(options, self.setup.graph, self.resumes, **arguments)

    async def submit(self, client: "Client", queue: str) -> str:
        """Queue the run for workers, and return its id."""
        budget = ExecutionBudget(**dict(self.budget))  # With every cap set, so that none is a worker's own.
        arguments: dict[str, Any] = self.arguments | {
            "budget": budget,
            "guards": self.setup.guards,
            "keep_events": True,
        }
        if self.resumes is None:
            return await client.submit(queue, self.query, **arguments)
        return await client.resume(self.resumes, queue=queue, **arguments)

    @contextmanager
    def refusals(self) -> Iterator[None]:
        """Answer a run that cannot start with the status for its cause. A new run's mistakes are the server's own."""
        try:
            with store_errors():
                yield
        except RunConflict as error:
            raise HTTPException(409, str(error)) from None
        except TemporalUnreachable as error:
            raise _out_of_reach("workers", error) from None
        except ConfigurationError as error:
            logger.warning("A run could not start: %s", error)
            if self.resumes is not None:
                raise HTTPException(422, str(error)) from None
            detail = "The run could not start. The server's log says why." if self.is_for_a_browser else str(error)
            raise HTTPException(500, detail) from None


@contextmanager
def store_errors() -> Iterator[None]:
    """Answer 503 for a store that is out of reach, and 404 for a run that was deleted just now."""
    try:
        yield
    except StoreUnreachable as error:
        raise _out_of_reach("store", error) from None
    except UnknownRun:
        raise HTTPException(404, "There is no such run.") from None


def _out_of_reach(what: str, error: Exception) -> HTTPException:
    logger.warning("%s", error)
    return HTTPException(503, f"The server cannot reach its {what}. Try again shortly.", {"Retry-After": "5"})


class Workers:
    """The workers to which a server hands its background runs."""

    def __init__(self, temporal: "Temporal", queue: str, graph: str) -> None:
        self.queue, self._temporal, self._graph = queue, temporal, graph

    async def client(self, store: Address, origin: dict[str, Any] | None) -> "Client":
        """Return a client for one run, after connecting if that has not been done."""
        from agent_utilities.temporal import Client  # It needs an extra.
        from agent_utilities.temporal.connection import connected

        self._temporal = await connected(self._temporal)
        client = Client(self._temporal, store)
        client.origin, client.graph = origin, self._graph
        return client


def workers_for(target: Target, temporal: "Temporal | None", queue: str | None) -> Workers | None:
    """Return the workers on `queue`, which is the graph's name by default, or None with no Temporal."""
    if temporal is None:
        if queue is not None:
            raise ConfigurationError("A queue is for runs on workers, so give Temporal's address too.")
        return None
    if not target.has_own_name:
        raise ConfigurationError(
            "A server knows its workers' runs by the graph's name, and this graph has none of its own. Give it one "
            "(name: in its file, name= on an AgentGraph or an Agent)."
        )
    from agent_utilities.temporal.connection import task_queue_of  # It needs an extra.

    task_queue_of(queue := target.name if queue is None else queue)
    return Workers(temporal, queue, target.name)


async def start_in_background(
    launch: Launch, options: RunOptions, capacity: Capacity, place: ExitStack, workers: Workers | None
) -> str:
    """Start a run that outlives its request, and return its id. It keeps the request's `place` until it ends."""
    if launch.store is None:
        raise HTTPException(422, "This server has no store, which a run in the background needs.")
    if capacity.draining.is_set():
        raise going_down()
    if workers:
        return await _hand_over(launch, launch.store, options, capacity, place, workers)

    async def run(options: RunOptions) -> None:
        async with AsyncExitStack() as held:
            held.enter_context(place.pop_all())
            options = replace(options, wait_for_turn=lambda: held.enter_async_context(capacity.turn()))
            await unless(launch.run(options), capacity.closing.wait())

    with launch.refusals():
        run_id = await start_with(run, options)
    if run_id is None:
        raise going_down()
    return run_id


async def _hand_over(
    launch: Launch, store: Address, options: RunOptions, capacity: Capacity, place: ExitStack, workers: Workers
) -> str:
    with launch.refusals():
        client = await workers.client(store, options.origin)
        run_id = await launch.submit(client, workers.queue)

    async def see_it_out(place: ExitStack) -> None:
        with place:  # Waiting also ends a run that no worker has taken by its deadline.
            await unless(client.result(run_id), wait_until_over(store, run_id), capacity.draining.wait())

    leave_running(asyncio.create_task(see_it_out(place.pop_all())))
    return run_id
