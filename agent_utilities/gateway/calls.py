"""A kind of external call, and the attempts at one: approve, count, send, record, and decide whether to send again.

A new kind is a subclass of `Call`, a name in `Channel`, its scopes on `Gateway`, and a method of `CurrentRun`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import httpx2

from agent_utilities.context import Caller
from agent_utilities.gateway import approvals
from agent_utilities.gateway.credentials import Scrubber
from agent_utilities.gateway.definition import Gateway
from agent_utilities.models.errors import BudgetExceeded, GatewayError, StoreFailed, cause_of, causes, describe
from agent_utilities.models.events import DownloadFailed, ExternalCallEnded, ExternalCallStarted
from agent_utilities.models.external import Channel, Effect, ExternalStatus, Reach, Repeat
from agent_utilities.writes import outcomes
from agent_utilities.writes.outcomes import Doubt, WriteOutcome
from agent_utilities.writes.tries import Outgoing

T = TypeVar("T")
U = TypeVar("U")


@dataclass(slots=True)
class Operation:
    """One logical operation: the state that a call's retries and redirect hops share."""

    id: str | None = None
    write: Outgoing | None = None
    """Its last hop that was a write."""
    is_moved: bool = False
    """Whether that write was answered 307 or 308, so that the next hop is the same write."""


@dataclass(slots=True)
class Reply(Generic[T]):
    """The answer to one attempt, with what is needed to record it and to decide on a retry."""

    value: T
    code: int
    """The HTTP status, or the command's exit status."""
    outcome: WriteOutcome
    """What the answer means for a write: done, refused or in doubt."""
    http_status: int | None = None
    retry_after: float | None = None


@dataclass(eq=False)
class Call(ABC, Generic[T]):
    """One external call. A subclass says what is allowed and how to send it, and `Attempts` does the rest."""

    channel: ClassVar[Channel]
    method: str
    target: str
    """Where the call goes. It and `method` go on record, so they hold no secret."""
    effect: Effect = "write"
    reach: Reach = "out_of_scope"
    timeout: float | None = None
    """The seconds that one attempt may take."""
    has_idempotency_key: bool = False
    is_paid_for: bool = False
    """Whether it is a read that costs money each time, and so is retried as sparingly as a write."""
    approval: tuple[str, str] | None = None
    """The summary and the target to ask a person about. None if the call needs no approval."""
    details: Any = None
    """The body or the command, for a person to see."""
    scrubber: Scrubber | None = None
    """The scrubber for its errors, if they could have more secrets than the gateway's."""

    @abstractmethod
    def check_scope(self, gateway: Gateway) -> None:
        """Fill in the fields by the scope that allows the call, or raise `ScopeDenied`."""

    @abstractmethod
    async def send(self, attempts: "Attempts[T]") -> Reply[T]:
        """Make one attempt. Set `attempts.may_have_arrived` before anything leaves."""

    @abstractmethod
    def as_write(self) -> Outgoing:
        """Describe the call to the write log."""

    async def prepare(self, attempts: "Attempts[T]") -> None:
        """Make any last check, before an attempt is counted."""

    def is_transient(self, error: Exception) -> bool:
        """Whether another attempt could fare better."""
        return isinstance(error, OSError)

    def timeout_error(self, *, may_have_arrived: bool) -> Exception:
        """Return the error for an attempt that outlasted `timeout`."""
        return TimeoutError(f"The call did not end within {self.timeout:g} seconds.")


class Attempts(Generic[T]):
    """Makes one call, over all its attempts."""

    def __init__(self, caller: Caller, call: Call[T], operation: Operation | None = None) -> None:
        self.caller, self._call, self._operation = caller, call, operation or Operation()
        self.number = 0
        """The number of the attempt in flight, or of the last, from 1."""
        self.deadline: float | None = None
        self.may_have_arrived = False
        """Whether the other side may have received that attempt."""
        self._write: Outgoing | None = None
        self._seq = 0
        self._is_out_of_time = self._is_recorded = self._has_ended = False

    async def check_and_make(self) -> T:
        """Check the call's scope, and make it."""
        try:
            self._call.check_scope(self.caller.run.session.gateway)
        except GatewayError as denial:
            await self.refuse(denial)
            raise
        return await self.make()

    async def make(self) -> T:
        """Make a call whose scope is checked, or answer it from the write log."""
        caller, run = self.caller, self.caller.run
        await run.wait_for_readers("call", caller)
        try:
            if self._call.effect == "read":
                caller.raise_if_over()
                return await self._in_flight()
            write = self._write = self._operation.write = self._call.as_write()
            answer = await run.writes.perform(caller, write, self._in_flight)
            if write.was_replayed:
                self._start()
                self._end("replayed")
            if not caller.operation:  # A named write is committed whole, as it ends.
                await run.wait_for_commit()
            return answer
        except Exception as error:
            await self.refuse(error)
            raise

    async def refuse(self, error: Exception) -> None:
        """Record a denial, unless `error` is how an attempt ended."""
        self.caller.report_denial(error)
        for work in self.caller.tries if self._call.effect == "write" and not self._write else ():
            work.last_write_was_refused = True
        if not self._is_recorded:
            self._start()
            self._end("denied", reason=str(error), cause=cause_of(error))
            await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.

    async def read_on(self, read: Callable[[], Awaitable[U]]) -> U:
        """Read more of a streamed answer. That is still part of its attempt, and under that attempt's deadline."""
        try:
            if self.caller.ledger.is_closed:
                self.caller.raise_if_over()
            if self.deadline is not None and self._now() >= self.deadline:
                raise TimeoutError  # A chunk that is already there would never let the timer fire.
            async with asyncio.timeout_at(self.deadline):
                return await read()
        except BaseException as raised:
            error = self._failed(raised, has_expired=isinstance(raised, TimeoutError))
            if self._write:
                self._write.outcome = outcomes.of_error(error)
                ambiguity = self._report_doubt(self._write)
                if isinstance(error, Exception):
                    raise ambiguity from error
            raise error from None

    async def _in_flight(self) -> T:
        self.caller.note_in_flight(self)
        try:
            await self._get_approval()
            return await self._until_answered()
        finally:
            self.caller.note_in_flight(self, has_ended=True)

    async def _get_approval(self) -> None:
        if question := self._call.approval:
            self._require_room()
            approval = await approvals.ask(self.caller, *question, cost=self.caller.max_usd, details=self._call.details)
            if self._write:
                self._write.approval = approval

    async def _until_answered(self) -> T:
        outcome = await self._attempt(None)
        while (delay := self._delay_after(outcome)) is not None:
            cause = f"HTTP {outcome.code}" if isinstance(outcome, Reply) else describe(outcome)
            repeats = Repeat(seq=self._seq, cause=cause, is_ambiguous=self._is_in_doubt(), delay_seconds=delay)
            self._is_recorded = False
            self._require_room()
            await self.caller.ledger.pause(delay)
            outcome = await self._attempt(repeats)
        if self._write and self._is_in_doubt():
            raise self._report_doubt(self._write) from (None if isinstance(outcome, Reply) else outcome)
        if not isinstance(outcome, Reply):
            raise outcome
        return outcome.value

    async def _attempt(self, repeats: Repeat | None) -> Reply[T] | Exception:
        caller, write = self.caller, self._write
        self.number += 1
        began_at = self._now()
        self._set_deadline(began_at)
        await self._call.prepare(self)
        caller.raise_if_over()
        self.may_have_arrived, seconds_used = False, self._now() - began_at
        (await caller.intend(partial(self._admit, repeats), self._withdraw)).begin()
        self._set_deadline(self._now() - seconds_used)  # A wait for the store is none of the attempt's own time.
        timer = asyncio.timeout_at(self.deadline)
        try:
            async with timer:
                reply = await self._call.send(self)
        except BaseException as raised:
            error = self._failed(raised, has_expired=timer.expired())
            if write and self.may_have_arrived:
                write.outcome = outcomes.after(write.outcome, outcomes.of_error(error))
            if isinstance(error, BudgetExceeded | StoreFailed) or not isinstance(error, Exception):
                raise error from None
            return error
        self._end("answered", reply.code)
        if write:
            write.outcome = outcomes.after(write.outcome, reply.outcome)
        return reply

    def _admit(self, repeats: Repeat | None) -> None:
        if self._write:
            self.caller.run.writes.admit(self.caller, self._write, "external_attempts")
        else:
            self.caller.ledger.count("external_attempts")
        self._start(repeats, is_admitted=True)

    def _withdraw(self, error: BaseException) -> None:
        """Record that an admitted attempt never left."""
        self._failed(error, has_expired=False)
        if self._write:
            self.caller.run.writes.conclude(self.caller, self._write)

    def _delay_after(self, outcome: Reply[T] | Exception) -> float | None:
        """Return how long to wait before the next attempt, or None if there is to be none."""
        call, gateway = self._call, self.caller.run.session.gateway
        if call.effect == "read":
            retry = gateway.write_retry if call.is_paid_for else gateway.read_retry
        else:
            retry = gateway.idempotent_retry if call.has_idempotency_key else gateway.write_retry
        is_worth_it = (
            outcome.http_status in retry.statuses if isinstance(outcome, Reply) else call.is_transient(outcome)
        )
        if not is_worth_it or self.number >= retry.attempts or (self._is_in_doubt() and not call.has_idempotency_key):
            return None
        asked = outcome.retry_after if isinstance(outcome, Reply) else None
        delay = retry.delay_after(self.number) if asked is None else asked
        return delay if self.caller.ledger.has_time_for(delay) else None

    def _failed(self, error: BaseException, *, has_expired: bool) -> BaseException:
        """Record how the attempt in flight broke off, and return the error to raise for it."""
        ledger = self.caller.ledger
        if not isinstance(error, Exception):
            self._end("timeout" if ledger.seconds_left == 0 else "interrupted")
            return error
        # An error can quote what the server sent.
        if scrubber := self._call.scrubber or self.caller.run.session.gateway.scrubber:
            for cause in causes(error, implicit=True):
                cause.args = tuple(scrubber.text(it) if isinstance(it, str) else it for it in cause.args)
        if has_expired:
            has_left = self.may_have_arrived
            error = ledger.deny_wait(0) if self._is_out_of_time else self._call.timeout_error(may_have_arrived=has_left)
            self._end("timeout", reason=str(error), cause=cause_of(error))
        else:
            is_a_timeout = isinstance(error, TimeoutError | httpx2.TimeoutException)
            self._end("timeout" if is_a_timeout else "error", reason=describe(error), cause=cause_of(error))
        return error

    def _report_doubt(self, write: Outgoing) -> Exception:
        """Record that the write is ambiguous, and return the error to raise for it."""
        writes = self.caller.run.writes
        writes.report(self.caller, write)
        return writes.doubts.error_for(writes.log.writes[write.id])

    def _is_in_doubt(self) -> bool:
        return bool(self._write and isinstance(self._write.outcome, Doubt))

    def _require_room(self) -> None:
        if self._write:
            self.caller.run.writes.require_room(self.caller, "external_attempts")
        else:
            self.caller.ledger.require("external_attempts")

    def _set_deadline(self, began_at: float) -> None:
        own = None if self._call.timeout is None else began_at + self._call.timeout
        runs = self.caller.ledger.deadline
        self._is_out_of_time = runs is not None and (own is None or runs <= own)
        self.deadline = runs if self._is_out_of_time else own

    def _start(self, repeats: Repeat | None = None, *, is_admitted: bool = False) -> None:
        caller, call = self.caller, self._call
        self._seq, self._is_recorded, self._has_ended = next(caller.run.session.memory.seqs), True, False
        self._operation.id = self._operation.id or caller.operation or f"call-{self._seq}"
        what = call.channel, call.effect, call.method, call.target
        caller.emit(
            ExternalCallStarted(
                caller.step_id, self._seq, self._operation.id, *what, repeats, call.reach, is_admitted, self._now()
            )
        )

    def _end(self, status: ExternalStatus, code: int | None = None, reason: str = "", cause: str = "") -> None:
        """Record how the attempt ended. If that is on record already, record that its streamed body then failed."""
        step_id, now = self.caller.step_id, self._now()
        if self._has_ended:
            self.caller.emit(DownloadFailed(step_id, self._seq, status, reason, now))
        else:
            self.caller.emit(ExternalCallEnded(step_id, self._seq, status, code, reason, now, cause))
        self._has_ended = True

    def _now(self) -> float:
        return self.caller.ledger.clock()
