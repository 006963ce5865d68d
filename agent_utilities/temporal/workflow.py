"""All that Temporal knows of a run: one workflow with one activity, and a ticket to find it by in the store.

Workflows that are under way replay this code, so it must go on making the same calls in the same order.
"""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, RetryState

from agent_utilities.store.sql.runs import Ticket

WORK, CALL_OFF = "agent-utilities-work", "agent-utilities-call-off"

HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 7


@workflow.defn(name="agent-utilities-run", sandboxed=False)
class RunWorkflow:
    """The workflow of one submitted run."""

    @workflow.run
    async def run(self, ticket: Ticket) -> None:
        """Have workers work on the run until it is over, or call it off if the workflow is cancelled."""
        try:
            await _until_done(WORK, ticket)
        except (asyncio.CancelledError, ActivityError) as error:
            if isinstance(error, ActivityError) and error.retry_state == RetryState.NON_RETRYABLE_FAILURE:
                raise
            await _until_done(CALL_OFF, ticket)  # It may have been cancelled while no worker had it.
            raise asyncio.CancelledError from None


async def _until_done(activity: str, ticket: Ticket) -> None:
    """Run an activity, with no limit on its retries and in effect none on its time.

    The run keeps its own deadline, and counts the workers that die with it.
    """
    await workflow.execute_activity(
        activity,
        ticket,
        start_to_close_timeout=timedelta(days=3650),
        heartbeat_timeout=timedelta(seconds=_SILENCE_SECONDS),
        retry_policy=RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=2)),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
