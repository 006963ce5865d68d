"""Waits for a remote job, without a model turn."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import httpx2
from pydantic import Field

from agent_utilities.budget.threads import call
from agent_utilities.context import Caller
from agent_utilities.gateway.http import OPERATION, AsyncClient
from agent_utilities.gateway.retries import retry_after
from agent_utilities.models.caps import show
from agent_utilities.models.errors import ConfigurationError, LeftPending
from agent_utilities.models.events import JobChanged
from agent_utilities.models.settings import NUMBER, Seconds, Settings, Timeout
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import for_a_person

logger = logging.getLogger("agent_utilities")

Until = Callable[[httpx2.Response], Awaitable[bool] | bool]
"""A function that says, from a status response, whether the job has ended."""
Estimate = float | datetime | Callable[[httpx2.Response], float | datetime | None]
"""When a job should end: in seconds from now, as a time, or as a function of the last status response."""

_KEPT_STATE_BYTES = 2_000

# The backoff when no interval is given. The default 30 checks then span 475 s of the default deadline's 600.
_FIRST_INTERVAL_SECONDS, _LONGEST_INTERVAL_SECONDS, _GROWTH = 2, 30, 1.15
_GROWING_CHECKS = 20


class PollLimits(Settings):
    """The validated limits of one poll: the seconds between checks, the most checks, and the seconds in all."""

    interval: Seconds | None
    max_checks: Annotated[int, Field(ge=1), NUMBER]
    timeout: Timeout | None


class Poll:
    """Checks a remote job's status URL through the gateway, and records the job's state."""

    def __init__(self, caller: Caller, url: str, operation: str, headers: Mapping[str, str] | None) -> None:
        self._caller, self._client, self._ledger = caller, AsyncClient(caller), caller.ledger
        self._url, self._operation, self._headers = url, operation, headers
        self._last_state: Any = None

    @property
    def _checks(self) -> int:
        return self._caller.run.session.memory.checks[self._operation, self._url]

    async def check_once(self, until: Until) -> httpx2.Response:
        """Check once on a job that calls back. Return the response if it is done, or else raise `LeftPending`."""
        self._report("running")
        response, is_done = await self._check(until)
        if is_done:
            return response
        self._report("awaiting_callback")
        raise LeftPending(f"The job {self._operation!r} is still running, and will call back.")

    async def wait(
        self, until: Until, limits: PollLimits, estimate: Estimate | None, cancel: Callable[[], Any] | None
    ) -> httpx2.Response:
        """Check on the job until `until` accepts a response, and return that response.

        If `limits` run out first, call `cancel` and stop the run.
        """
        with self._caller.reporting_denial():
            return await self._wait(until, limits, estimate, cancel)

    async def _wait(
        self, until: Until, limits: PollLimits, estimate: Estimate | None, cancel: Callable[[], Any] | None
    ) -> httpx2.Response:
        self._report("running")  # First, so that its id is kept even if no check is ever admitted.
        timer = asyncio.timeout(limits.timeout)
        try:
            async with timer:
                if response := await self._check_until(until, limits, estimate, timer.when()):
                    return response
        except TimeoutError:
            if not timer.expired():
                raise
        if self._checks < limits.max_checks:
            fault = f"would not be done within its timeout of {show('duration', limits.timeout or 0)}. Raise timeout"
        else:
            fault = f"was not done after {self._checks} checks. Raise max_checks or interval"
        if cancel is not None:
            await self._cancel(cancel)  # Before the stop, after which nothing is admitted.
        note = f"the job {self._operation!r} {fault} for its poll."
        stop = Stop("polls", limits.max_checks, self._checks, 0, at=self._ledger.clock(), note=note)
        raise self._caller.run.ledger.stop_with(stop)

    async def _check_until(
        self, until: Until, limits: PollLimits, estimate: Estimate | None, deadline: float | None
    ) -> httpx2.Response | None:
        """Return the response that shows the job done, or None if the checks or the poll's own time ran out."""
        was_waited_for = (self._operation, self._url) in self._caller.run.replay.jobs
        wait = 0 if callable(estimate) or was_waited_for else _seconds_until(estimate)
        while self._checks < limits.max_checks:
            if deadline is not None and self._ledger.clock() + wait >= deadline:
                return None
            if wait and not self._ledger.has_time_for(wait):
                raise self._ledger.deny_wait(wait)
            if wait and self._ledger.left("external_attempts") != 0:  # Otherwise the denial may as well come now.
                await self._ledger.pause(wait)
            response, is_done = await self._check(until)
            if is_done:
                return response
            expected = _seconds_until(estimate(response)) if callable(estimate) else 0
            wait = max(self._interval(limits, deadline), retry_after(response.headers) or 0, expected)
        return None

    def _interval(self, limits: PollLimits, deadline: float | None) -> float:
        if limits.interval is not None:
            return limits.interval
        grown = _FIRST_INTERVAL_SECONDS * _GROWTH ** min(self._checks - 1, _GROWING_CHECKS)
        # Backing off must not be what makes the next check miss a deadline.
        halves = [(it - self._ledger.clock()) / 2 for it in (deadline, self._ledger.deadline) if it is not None]
        return max(min(grown, _LONGEST_INTERVAL_SECONDS, *halves), _FIRST_INTERVAL_SECONDS)

    async def _check(self, until: Until) -> tuple[httpx2.Response, bool]:
        response = await self._client.get(self._url, headers=self._headers, extensions={OPERATION: self._operation})
        if response.is_error and response.status_code != 404:  # A job's page may not exist until the job is done.
            response.raise_for_status()
        self._caller.run.session.memory.checks[self._operation, self._url] += 1
        self._last_state = for_a_person(response.content, _KEPT_STATE_BYTES) or f"HTTP {response.status_code}"
        self._report("running")
        verdict = until(response)
        if is_done := bool(await verdict if inspect.isawaitable(verdict) else verdict):
            del self._caller.run.session.memory.checks[self._operation, self._url]
            self._report("done")
        return response, is_done

    async def _cancel(self, cancel: Callable[[], Any]) -> None:
        try:
            if isinstance(answer := await call(cancel), httpx2.Response):
                answer.raise_for_status()
        except Exception:
            logger.warning("The job %r could not be cancelled", self._operation, exc_info=True)
        else:
            self._report("cancelled")

    def _report(self, status: Literal["running", "awaiting_callback", "done", "cancelled"]) -> None:
        caller, state = self._caller, self._last_state
        caller.emit(JobChanged(caller.step_id, self._operation, status, self._url, state, caller.path, caller.part_of))


def _seconds_until(estimate: object) -> float:
    if isinstance(estimate, datetime):
        return max((estimate.astimezone(UTC) - datetime.now(UTC)).total_seconds(), 0)
    if not isinstance(estimate, int | float | None):
        raise ConfigurationError(f"estimate must give seconds, a datetime or None, not {estimate!r}.")
    return max(0, estimate or 0)
