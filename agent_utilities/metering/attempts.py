"""One admitted attempt at a model request, and what the transport sees of the HTTP requests that it sends."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from decimal import Decimal

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.usage import RequestUsage

from agent_utilities.budget.admission import Hold, Owners
from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.threads import task_or_thread
from agent_utilities.context import Caller, Enclosing, OpenRequest, current_caller
from agent_utilities.metering import holds
from agent_utilities.metering.sending_ahead import SendingAhead
from agent_utilities.metering.throttle import Slot, Throttle


@dataclass(slots=True)
class Receipt:
    """What one request's reply says of its bill, as it came over the wire."""

    error: BaseException | None = None
    """How it failed: by an exception, by its status, or by an error inside a reply of status 200."""
    may_be_billed: bool = True
    has_begun: bool = False
    """Whether the model is known to have begun its reply."""
    is_cut_off: bool = False
    """Whether its stream ended with no sign that the reply had."""
    total_tokens: int | None = None
    cost: Decimal | None = None
    details: dict[str, str] = field(default_factory=dict)
    """The service tier, the speed and the region at which it was served."""

    def usage(self) -> RequestUsage | None:
        """Return the usage that the reply reports, if it was read and has one."""
        return None


@dataclass(eq=False)
class Attempt(OpenRequest):
    """One attempt at a model request, from its hold to its bill. It counts the retries that an SDK makes within it."""

    caller: Caller
    hold: Hold
    model_name: str
    is_one_request: bool = True
    """False for embeddings, which some SDKs send as a request for each text."""
    receipts: list[Receipt] = field(default_factory=list)
    """The receipts of the HTTP requests that its hold answers for."""
    retries: int = 0
    denial: Exception | None = None
    """Why a retry was not admitted. The SDK may have turned that into another error."""
    is_settled: bool = False
    was_charged: bool = False
    slot: Slot | None = None
    ahead: SendingAhead | None = None
    stream_opened_at: float | None = None
    """When it was sent, if it asks for a stream."""

    @classmethod
    async def admit(
        cls,
        caller: Caller,
        claim: Claim,
        model_name: str,
        *,
        waiters: Owners = (),
        is_blocking: bool,
    ) -> "Attempt":
        """Hold a claim and put that on record, or raise its denial."""
        with caller.reporting_denial("model", model_name):
            hold = await holds.reserve(caller, claim, (task_or_thread(),), waiters=waiters, is_blocking=is_blocking)
        (await holds.announce(caller, hold, model_name, is_blocking=is_blocking)).begin()
        return cls(caller, hold, model_name)

    @classmethod
    async def in_a_slot(
        cls,
        caller: Caller,
        model_name: str,
        throttle: Throttle,
        reserve: Callable[[], Awaitable[Hold]],
        *,
        patience: float = math.inf,
        insists: bool,
        is_blocking: bool,
    ) -> "Attempt":
        """Get a slot from the model's throttle and a hold from `reserve`, and put that on record."""
        with caller.reporting_denial("model", model_name):
            slot, hold = await throttle.admit(
                caller.ledger, reserve, patience=patience, insists=insists, is_blocking=is_blocking
            )
        try:
            (await holds.announce(caller, hold, model_name, is_blocking=is_blocking)).begin()
        except BaseException as error:
            slot.end(error)
            raise
        return cls(caller, hold, model_name, slot=slot)

    @property
    def receipt(self) -> Receipt | None:
        """The receipt of its last HTTP request, if the transport saw one."""
        return self.receipts[-1] if self.receipts else None

    def sending(self) -> AbstractContextManager[None]:
        """Return a block in which the transport takes a model request for this attempt's own."""
        return (current_caller() or self.caller).within(Enclosing(request=self))

    @property
    def expects_a_request(self) -> bool:
        """Whether the next HTTP request inside it is its own: the first, or the retry of one that failed."""
        return not self.is_settled and not (self.is_one_request and self.receipt and not self.receipt.error)

    async def begin_request(self, receipt: Receipt, *, is_blocking: bool) -> None:
        """Take the receipt of an HTTP request that is about to leave. If it is a retry, book the one that failed."""
        if failed := next((it for it in self.receipts if it.error), None):
            self.receipts.remove(failed)
            try:
                await self._book(failed, is_blocking)
            except BaseException as denial:
                self.receipts.append(failed)
                self.denial = denial if isinstance(denial, Exception) else None
                raise
        receipt.error, receipt.may_be_billed = None, True
        self.receipts.append(receipt)

    async def _book(self, failed: Receipt, is_blocking: bool) -> None:
        """Charge a failed request under a hold of its own, so that the attempt's hold is left for the retry."""
        caller, held, claim = self.caller, self.hold.request, Claim(is_model_request=True)
        if failed.may_be_billed:
            claim = replace(held.claim, least_output=self.hold.output_cap, most_output=self.hold.output_cap)
        booked = await self.admit(caller, claim, self.model_name, waiters=held.owners[:1], is_blocking=is_blocking)
        booked.settle(booked.hold.whole_bill() if failed.may_be_billed else Bill(), failed.error)
        self.retries += 1

    def explain(self, error: BaseException) -> BaseException:
        """Return the error that the reply itself named, where an SDK makes little of one inside a 200."""
        seen = self.receipt and self.receipt.error
        is_vaguer = isinstance(error, Exception) and not isinstance(error, ModelHTTPError)
        return seen if isinstance(seen, ModelHTTPError) and is_vaguer else error

    def note_stream_began(self) -> None:
        """Let the steps go that wait to read its prefix from the cache."""
        if self.ahead:
            self.ahead.end(has_written=True)

    def settle(self, bill: Bill, failure: BaseException | None = None) -> None:
        """Book its bill."""
        self.is_settled, self.was_charged = True, bill.tokens > 0
        if self.slot:
            self.slot.end(failure and self.explain(failure))
        if self.ahead:
            self.ahead.end(has_written=failure is None)
        holds.settle(self.caller, self.hold, bill, self.model_name, failure)

    def fail(self, error: BaseException, *, may_be_billed: bool, at_most: Bill | None = None) -> None:
        """Settle it after `error`: at `at_most`, by default its whole hold, or at nothing.

        The transport knows better which, if it saw.
        """
        if self.receipts:
            may_be_billed = any(it.may_be_billed for it in self.receipts)
        self.settle((at_most or self.hold.whole_bill()) if may_be_billed else Bill(), error)

    def correct(self, usage: RequestUsage) -> None:
        """Correct the usage that an SDK reports by the reply's own total, and add the cost that the reply names."""
        if receipt := self.receipt:
            if receipt.total_tokens not in (None, usage.total_tokens) and (seen := receipt.usage()):
                vars(usage).update(vars(seen), details=usage.details, cost=usage.cost)
            usage.cost = receipt.cost if usage.cost is None else usage.cost
