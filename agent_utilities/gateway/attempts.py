"""One external call, over all its attempts: approve, count, send, record, and decide whether to send again."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from agent_utilities.gateway import approvals
from agent_utilities.gateway.actions import Action, Caller
from agent_utilities.gateway.doubts import Doubt, causes, describe, doubt_after_attempt, is_timeout
from agent_utilities.gateway.retries import NO_ANSWER_STATUSES, Retry
from agent_utilities.gateway.write import Write
from agent_utilities.models.errors import BudgetExceeded, StoreFailed, cause_of
from agent_utilities.models.events import ExternalCallEnded, ExternalCallStarted
from agent_utilities.models.external import Channel, Effect, ExternalStatus, Reach, Repeat

T = TypeVar("T")

# Each keeps its frames alive, and a loop can swallow any number of them.
_MOST_KNOWN_ERRORS = 9


@dataclass(slots=True)
class Operation:
    """What a call's retries and redirect hops share."""

    id: str | None = None


@dataclass(slots=True)
class Reply(Generic[T]):
    value: T
    code: int
    is_accepted: bool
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

        self.write: Write | None = None
        self.seq: int | None = None
        """That of the attempt in flight, or the last."""
        self.deadline: float | None = None
        self.may_have_arrived = False
        """Whether the other side may have received the attempt."""
        self._is_out_of_time = False
        self._is_recorded = False

    @abstractmethod
    def action(self) -> Action: ...

    async def prepare_attempt(self, attempts: int) -> None:
        """The last check before an attempt is counted."""

    @abstractmethod
    async def exchange(self) -> Reply[T]: ...

    @abstractmethod
    def is_transient(self, error: Exception) -> bool: ...

    @abstractmethod
    def timeout_error(self) -> Exception: ...

    def replayed(self, answer: T) -> T:
        return answer

    async def make(self) -> T:
        if self.caller.ledger.is_paced:
            await self.caller.ledger.keep_pace("call", self.caller.within)
        try:
            if self.effect == "write":
                for action in self.caller.actions:
                    action.writes_through_gateway = True
            self.caller.raise_if_over()
            if self.effect == "read":
                return await self._attempts(None)
            answer = await self.session.writes.perform(self.caller, self.action(), self._attempts, self._replay)
            if self.session.record:
                await self.session.record.committed()
            return answer
        except Exception as error:
            await self.refuse(error)
            raise

    async def refuse(self, error: Exception) -> None:
        """Record a denial, unless `error` is how an attempt ended."""
        self.caller.report_denial(error)
        for action in self.caller.actions:
            action.known_errors = (*action.known_errors, error)[-_MOST_KNOWN_ERRORS:]
        if not self._is_recorded:
            self._start()
            self.end("denied", reason=str(error), cause=cause_of(error))
            await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.

    def end(self, status: ExternalStatus, code: int | None = None, reason: str = "", cause: str = "") -> None:
        assert self.seq is not None
        self.session.emit(ExternalCallEnded(self.caller.step_id, self.seq, status, code, reason, self._now(), cause))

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
                "timeout" if is_timeout(error) else "error",
                reason=describe(error),
                cause=cause_of(error),
            )
        return error

    async def _attempts(self, write: Write | None) -> T:
        self.write = write
        if self.approval:
            self._require_room()
            details = self.action().details
            approval = await approvals.ask(self.caller, *self.approval, cost=self.caller.max_usd, details=details)
            if write:
                write.approval = approval
        repeats: Repeat | None = None
        for attempts in itertools.count(1):
            outcome = await self._attempt(attempts, repeats)
            delay = self._delay_after(outcome, attempts)
            if delay is None:
                break
            cause = f"HTTP {outcome.code}" if isinstance(outcome, Reply) else describe(outcome)
            is_ambiguous = bool(write and write.doubt)
            repeats = Repeat(seq=self.seq or 0, cause=cause, is_ambiguous=is_ambiguous, delay_seconds=delay)
            self._is_recorded = False
            self._require_room()
            await self.caller.ledger.pause(delay)

        if write and write.doubt:
            raise write.ambiguity() from (None if isinstance(outcome, Reply) else outcome)
        if not isinstance(outcome, Reply):
            raise outcome
        if write:
            write.was_accepted = outcome.is_accepted
        return outcome.value

    async def _attempt(self, attempts: int, repeats: Repeat | None) -> Reply[T] | Exception:
        ledger, write = self.caller.ledger, self.write
        self._set_deadline()
        await self.prepare_attempt(attempts)
        self.caller.raise_if_over()
        if write:
            self.session.writes.admit(write, "external_attempts")
        else:
            ledger.count("external_attempts")
        self._start(repeats, is_admitted=True)
        self.may_have_arrived = False
        timer = asyncio.timeout_at(self.deadline)
        try:
            async with timer:
                if self.session.record:
                    await self.session.record.before_acting(ledger)
                reply = await self.exchange()
        except BaseException as raised:
            error = self.failed(raised, has_expired=timer.expired())
            if write and self.may_have_arrived:
                write.doubt = doubt_after_attempt(error, earlier=write.doubt)
            if isinstance(error, BudgetExceeded | StoreFailed) or not isinstance(error, Exception):
                raise error from None
            return error
        self.end("answered", reply.code)
        if write and reply.http_status in NO_ANSWER_STATUSES:
            write.doubt = Doubt(f"a proxy answered {reply.code} in the server's place", may_be_running=True)
        elif write and reply.is_accepted:  # Being turned away says nothing of an earlier attempt.
            write.doubt = None
        return reply

    def _delay_after(self, outcome: Reply[T] | Exception, attempts: int) -> float | None:
        """None if there is to be no other attempt."""
        if isinstance(outcome, Reply):
            is_worth_it = outcome.http_status in self.retry.statuses
        else:
            is_worth_it = self.is_transient(outcome)
        if not is_worth_it or attempts >= self.retry.attempts:
            return None
        if self.write and self.write.doubt and not self.is_idempotent:
            return None
        asked = outcome.retry_after if isinstance(outcome, Reply) else None
        delay = self.retry.delay_after(attempts) if asked is None else asked
        return delay if self.caller.ledger.has_time_for(delay) else None

    def _replay(self, answer: T) -> T:
        answer = self.replayed(answer)
        self._start()
        self.end("replayed")
        return answer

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
