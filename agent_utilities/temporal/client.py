"""`Client`: submits runs to workers, waits for them and cancels them."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

import temporalio.client
from pydantic_ai.messages import ModelMessage
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError, CancelledError, TerminatedError
from temporalio.service import RPCError, RPCStatusCode

from agent_utilities.background.ending import end
from agent_utilities.budget.threads import call
from agent_utilities.models.errors import ConfigurationError, RunConflict, StoreUnreachable, TemporalUnreachable
from agent_utilities.models.result import GraphResult, Outcome
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.loading import load_run
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.request import Query, checked_run_id
from agent_utilities.resume.decisions import Decisions
from agent_utilities.store.history import load_opening
from agent_utilities.store.sql.address import Location, address_of
from agent_utilities.store.sql.opening import prepare_store
from agent_utilities.store.sql.runs import RunRow
from agent_utilities.temporal import submitting
from agent_utilities.temporal.connection import Temporal, connected, gist_of, task_queue_of
from agent_utilities.temporal.workflow import RunWorkflow

logger = logging.getLogger("agent_utilities")

_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 5.0, 30.0
_OUTAGE_SECONDS, _RETRY_SECONDS = 60, 0.5
_CALL_TIMEOUT = timedelta(seconds=5)
_SECONDS_FOR_A_WORKER_TO_END_IT = 0.5


class Client:
    """Submits runs to workers, waits for them and cancels them.

    Runs go into the store, and Temporal gets only their ids. Any client of the same store and Temporal can await or
    cancel one.
    """

    def __init__(self, temporal: temporalio.client.Client, store: Location) -> None:
        self._temporal, self._address = temporal, address_of(store)
        # A command or the service sets these, to be stored with the runs that it submits.
        self.origin: dict[str, Any] | None = None
        self.graph: str | None = None

    @classmethod
    async def connect(cls, temporal: Temporal, *, store: Location) -> Self:
        """Connect to Temporal and prepare the store. `temporal` is an address, or a `temporalio` client of your own."""
        address = address_of(store)
        client = cls(await connected(temporal), address)
        await call(prepare_store, address)
        return client

    async def submit(
        self,
        queue: str,
        query: Query,
        *,
        budget: ExecutionBudget | None = None,
        guards: LoopGuards | None = None,
        message_history: Sequence[ModelMessage] | None = None,
        run_id: str | None = None,
        tenant: str | None = None,
        labels: Mapping[str, str] | None = None,
        conversation_id: str | None = None,
        keep_events: bool = False,
    ) -> str:
        """Queue a run, and return its id. Its deadline counts from now.

        What is set in `budget` and `guards` takes the place of the worker's own, and the rest stays the worker's.
        With `keep_events`, its workers stream its text and store its events, for `follow_run`.
        """
        task_queue_of(queue)
        run = await submitting.submit(
            self._address,
            queue,
            query,
            graph=self.graph or queue,
            origin=self.origin,
            budget=budget,
            guards=guards,
            message_history=message_history,
            run_id=run_id,
            tenant=tenant,
            labels=labels,
            conversation_id=conversation_id,
            keep_events=keep_events,
        )
        return await self._queue(run)

    async def resume(
        self,
        run_id: str,
        *,
        budget: ExecutionBudget,
        decisions: Decisions | None = None,
        decided_by: str | None = None,
        reason: str | None = None,
        guards: LoopGuards | None = None,
        queue: str | None = None,
        new_run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        keep_events: bool = False,
    ) -> str:
        """Queue a new run that goes on from `run_id`, as `resume_graph` would, and return its id.

        `queue` is that run's own by default, and must be given if it was never on one.
        """
        if queue is not None:
            task_queue_of(queue)
        run = await submitting.submit_resume(
            self._address,
            queue,
            run_id,
            origin=self.origin,
            budget=budget,
            guards=guards,
            decisions=decisions,
            decided_by=decided_by,
            reason=reason,
            new_run_id=new_run_id,
            labels=labels,
            keep_events=keep_events,
        )
        return await self._queue(run)

    async def result(self, run_id: str) -> GraphResult[Any]:
        """Wait for the run to end, and return what `load_run` would. To give up waiting does not cancel it."""
        looks = 0
        while True:
            run, seconds_left = await self._look(run_id)
            if run.is_over:
                return await load_run(run.id, store=self._address)
            if seconds_left is not None and seconds_left <= 0 and run.is_queued:
                await self._end(run, "budget_exceeded", f"No worker had it. Is one running on the queue {run.queue!r}?")
                continue
            if (looks := looks + 1) == 2 and run.holder is None:
                logger.info("Run %s is still waiting for a worker on the queue %r.", run.id, run.queue)
            seconds = _FIRST_LOOK_SECONDS if looks == 1 else _LOOK_SECONDS
            if seconds_left is not None:
                seconds = min(seconds, max(seconds_left, 0) + _SECONDS_FOR_A_WORKER_TO_END_IT)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    ending = await self._workflows_end(run)
                if ending:
                    await self._end(run, *ending)

    async def cancel(self, run_id: str) -> GraphResult[Any]:
        """Stop the run, and return its result with the work that was finished. One that has ended stays as it is."""
        run, _ = await self._look(run_id)
        if not run.is_over:
            try:
                await self._handle(run).cancel(rpc_timeout=_CALL_TIMEOUT)
            except (RPCError, RuntimeError) as error:
                is_lost = isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND
                if not is_lost and (await self._look(run_id))[0].is_alive:  # A queued one needs only the store.
                    raise ConfigurationError(
                        f"Run {run_id!r} is still going, since Temporal did not take its cancellation: {gist_of(error)}"
                    ) from error
            await self._end(run, "cancelled")
        return await self.result(run_id)

    async def _queue(self, run: RunRow) -> str:
        try:
            await self._start(run)
        except RPCError as error:
            if await submitting.withdraw(self._address, run):  # Otherwise only the answer was lost: a worker has it.
                raise TemporalUnreachable(f"Temporal did not take the run: {gist_of(error)}") from error
        except BaseException:
            await submitting.withdraw(self._address, run)
            raise
        return run.id

    async def _start(self, run: RunRow) -> None:
        await self._temporal.start_workflow(
            RunWorkflow.run,
            run.ticket,
            id=self._handle(run).id,
            task_queue=task_queue_of(run.queue or ""),
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            task_timeout=timedelta(seconds=5),
            rpc_timeout=_CALL_TIMEOUT,
        )

    async def _workflows_end(self, run: RunRow) -> tuple[Outcome, str] | None:
        """Wait for a run's workflow to end. If it was given up, return the outcome and reason to end the run with."""
        try:
            await self._handle(run).result()
        except temporalio.client.WorkflowFailureError as failure:
            if isinstance(failure.cause, CancelledError | TerminatedError):
                return "cancelled", ""
            cause = failure.cause.__cause__ or failure.cause
            hint = " Give workers on one queue the same store." if isinstance(cause, ApplicationError) else ""
            return "error", f"Temporal gave it up: {cause}{hint}"
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                await asyncio.sleep(_RETRY_SECONDS)
                return None
        # Its submitter died half way, Temporal has lost it, or the store was put back to before its end.
        if (now := (await self._look(run.id))[0]).is_queued:
            with suppress(RPCError):
                await self._start(run)
        if not now.is_over:
            await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _end(self, run: RunRow, outcome: Outcome, reason: str = "") -> None:
        """End a run in the store and terminate its workflow, unless a worker ends the run first."""
        with suppress(RunConflict, StoreUnreachable, RPCError, RuntimeError):
            if await end(self._address, run.ticket, outcome, reason):
                await self._handle(run).terminate(reason=outcome, rpc_timeout=_CALL_TIMEOUT)

    async def _look(self, run_id: str) -> tuple[RunRow, float | None]:
        """Return a submitted run's row, and the seconds to its deadline if that is known."""
        loop = asyncio.get_running_loop()
        given_up_at = loop.time() + _OUTAGE_SECONDS
        while True:
            try:
                run, opening = await call(load_opening, self._address, checked_run_id(run_id))
                break
            except StoreUnreachable:
                if loop.time() > given_up_at:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
        if run.queue is None:
            raise ConfigurationError(f"Run {run_id!r} was not submitted to a worker.")
        seconds = None if "max_duration_seconds" in opening.unset_caps else opening.budget.max_duration_seconds
        return run, None if seconds is None else run.started_at + seconds - run.read_at

    def _handle(self, run: RunRow) -> temporalio.client.WorkflowHandle[Any, Any]:
        # The time keeps apart runs of one id, in different stores or after a deletion.
        return self._temporal.get_workflow_handle(f"{run.id[:200]}@{run.started_at:.6f}")
