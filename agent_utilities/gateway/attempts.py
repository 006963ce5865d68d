"""One external call, over all its attempts: approve, count, send, record, and decide whether to send again."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import httpx2

from agent_utilities.gateway import approvals
from agent_utilities.gateway.caller import Caller, note_in_flight
from agent_utilities.gateway.retries import Retry
from agent_utilities.models.errors import BudgetExceeded, StoreFailed, cause_of, causes, describe
from agent_utilities.models.events import ExternalCallEnded, ExternalCallStarted
from agent_utilities.models.external import Channel, Effect, ExternalStatus, Reach, Repeat
from agent_utilities.writes import outcomes
from agent_utilities.writes.outcomes import Doubt, WriteOutcome
from agent_utilities.writes.outgoing import Outgoing

T = TypeVar("T")


@dataclass(slots=True)
class Operation:
    """What a call's retries and redirect hops share."""

    id: str | None = None
    write: Outgoing | None = None
    """Its last hop that was a write."""
    is_moved: bool = False
    """That was answered 307 or 308, so the next hop is the same write."""


@dataclass(slots=True)
class Reply(Generic[T]):
    value: T
    code: int
    outcome: WriteOutcome
    """What it means for a write."""
    http_status: int | None = None
    retry_after: float | None = None


class Call(ABC, Generic[T]):
    """A channel fills in the attributes as it checks the call's scope, and says how one attempt is made."""

    channel: ClassVar[Channel]

    def __init__(self, caller: Caller, operation: Operation, method: str, target: str, effect: Effect) -> None:
        self.caller, self.session, self.operation = caller, caller.session, operation
        self.method, self.target, self.effect = method, target, effect
        self.retry: Retry = caller.session.gateway.read_retry
        self.reach: Reach = "out_of_scope"
        self.timeout: float | None = None
        self.is_idempotent = effect == "read"
        self.approval: tuple[str, str] | None = None
        """The summary and the target to ask a person about."""

        self.write: Outgoing | None = None
        self.seq: int | None = None
        """That of the attempt in flight, or the last."""
        self.deadline: float | None = None
        self.may_have_arrived = False
        """Whether the other side may have received the attempt."""
        self._is_out_of_time = False
        self._is_recorded = False

    @abstractmethod
    def details(self) -> Any:
        """Give the body or the command, for a person to see."""

    @abstractmethod
    def outgoing(self) -> Outgoing:
        """Describe it to the write log."""

    async def prepare_attempt(self, attempts: int) -> None:
        """The last check before an attempt is counted."""

    @abstractmethod
    async def exchange(self) -> Reply[T]: ...

    @abstractmethod
    def is_transient(self, error: Exception) -> bool: ...

    @abstractmethod
    def timeout_error(self) -> Exception: ...

    async def make(self) -> T:
        if self.caller.ledger.is_paced:
            await self.caller.ledger.keep_pace("call", self.caller.within)
        try:
            if self.effect == "read":
                self.caller.raise_if_over()
                return await self._attempts()
            write = self.write = self.operation.write = self.outgoing()
            answer = await self.session.writes.perform(self.caller, write, self._attempts)
            if write.was_replayed:
                self._start()
                self.end("replayed")
            if self.session.record and not self.caller.operation:  # A named write is committed whole, as it ends.
                await self.session.record.committed()
            return answer
        except Exception as error:
            await self.refuse(error)
            raise

    async def refuse(self, error: Exception) -> None:
        """Record a denial, unless `error` is how an attempt ended."""
        self.caller.report_denial(error)
        for work in self.caller.tries if self.effect == "write" and not self.write else ():
            work.last_write_was_refused = True
        if not self._is_recorded:
            self._start()
            self.end("denied", reason=str(error), cause=cause_of(error))
            await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.

    def end(self, status: ExternalStatus, code: int | None = None, reason: str = "", cause: str = "") -> None:
        assert self.seq is not None
        self.session.emit(ExternalCallEnded(self.caller.step_id, self.seq, status, code, reason, self._now(), cause))

    def report_doubt(self) -> Exception:
        """Record that the write is ambiguous, and give the error to raise for it."""
        assert self.write is not None
        writes = self.session.writes
        writes.report(self.caller, self.write)
        return writes.doubts.error_for(writes.log.writes[self.write.id])

    def failed(self, error: BaseException, *, has_expired: bool) -> BaseException:
        """Record how the attempt in flight broke off. Gives the error to raise for it."""
        if not isinstance(error, Exception):
            self.end("timeout" if self.caller.ledger.seconds_left == 0 else "interrupted")
            return error
        if scrubber := self.session.gateway.scrubber:  # An error can quote what the server sent.
            for cause in causes(error, implicit=True):
                cause.args = tuple(scrubber.text(it) if isinstance(it, str) else it for it in cause.args)
        if has_expired:
            error = self.caller.ledger.deny_wait(0) if self._is_out_of_time else self.timeout_error()
            self.end("timeout", reason=str(error), cause=cause_of(error))
        else:
            self.end(
                "timeout" if isinstance(error, TimeoutError | httpx2.TimeoutException) else "error",
                reason=describe(error),
                cause=cause_of(error),
            )
        return error

    async def _attempts(self) -> T:
        note_in_flight(self.caller.within, self)
        try:
            return await self._until_answered()
        finally:
            note_in_flight(self.caller.within, self, has_ended=True)

    async def _until_answered(self) -> T:
        write = self.write
        if self.approval:
            self._require_room()
            approval = await approvals.ask(
                self.caller, *self.approval, cost=self.caller.max_usd, details=self.details()
            )
            if write:
                write.approval = approval
        repeats: Repeat | None = None
        for attempts in itertools.count(1):
            outcome = await self._attempt(attempts, repeats)
            delay = self._delay_after(outcome, attempts)
            if delay is None:
                break
            cause = f"HTTP {outcome.code}" if isinstance(outcome, Reply) else describe(outcome)
            repeats = Repeat(seq=self.seq or 0, cause=cause, is_ambiguous=self._is_in_doubt(), delay_seconds=delay)
            self._is_recorded = False
            self._require_room()
            await self.caller.ledger.pause(delay)

        if self._is_in_doubt():
            raise self.report_doubt() from (None if isinstance(outcome, Reply) else outcome)
        if not isinstance(outcome, Reply):
            raise outcome
        return outcome.value

    async def _attempt(self, attempts: int, repeats: Repeat | None) -> Reply[T] | Exception:
        ledger, write = self.caller.ledger, self.write
        self._set_deadline()
        await self.prepare_attempt(attempts)
        self.caller.raise_if_over()
        if write:
            self.session.writes.admit(self.caller, write, "external_attempts")
        else:
            ledger.count("external_attempts")
        self._start(repeats, is_admitted=True)
        self.may_have_arrived = False
        timer = asyncio.timeout_at(self.deadline)
        try:
            async with timer:
                await self.caller.before_acting()
                reply = await self.exchange()
        except BaseException as raised:
            error = self.failed(raised, has_expired=timer.expired())
            if write and self.may_have_arrived:
                write.outcome = outcomes.after(write.outcome, outcomes.of_error(error))
            if isinstance(error, BudgetExceeded | StoreFailed) or not isinstance(error, Exception):
                raise error from None
            return error
        self.end("answered", reply.code)
        if write:
            write.outcome = outcomes.after(write.outcome, reply.outcome)
        return reply

    def _delay_after(self, outcome: Reply[T] | Exception, attempts: int) -> float | None:
        """None if there is to be no other attempt."""
        if isinstance(outcome, Reply):
            is_worth_it = outcome.http_status in self.retry.statuses
        else:
            is_worth_it = self.is_transient(outcome)
        if not is_worth_it or attempts >= self.retry.attempts:
            return None
        if self._is_in_doubt() and not self.is_idempotent:
            return None
        asked = outcome.retry_after if isinstance(outcome, Reply) else None
        delay = self.retry.delay_after(attempts) if asked is None else asked
        return delay if self.caller.ledger.has_time_for(delay) else None

    def _is_in_doubt(self) -> bool:
        return bool(self.write and isinstance(self.write.outcome, Doubt))

    def _require_room(self) -> None:
        if self.write:
            self.session.writes.require_room(self.caller, "external_attempts")
        else:
            self.caller.ledger.require("external_attempts")

    def _set_deadline(self) -> None:
        own, runs = None if self.timeout is None else self._now() + self.timeout, self.caller.ledger.deadline
        self._is_out_of_time = runs is not None and (own is None or runs <= own)
        self.deadline = runs if self._is_out_of_time else own

    def _start(self, repeats: Repeat | None = None, *, is_admitted: bool = False) -> None:
        self.seq, self._is_recorded = next(self.session.seqs), True
        operation = self.operation.id = self.operation.id or self.caller.operation or f"call-{self.seq}"
        self.session.emit(
            ExternalCallStarted(
                self.caller.step_id,
                self.seq,
                operation,
                self.channel,
                self.effect,
                self.method,
                self.target,
                repeats,
                self.reach,
                is_admitted,
                self._now(),
            )
        )

    def _now(self) -> float:
        return self.caller.ledger.clock()
