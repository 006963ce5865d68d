"""The holds of one run and of all that is nested in it, and the calls that wait for room."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from agent_utilities.budget.account import Account
from agent_utilities.budget.claim import Bill, to_usd
from agent_utilities.budget.intended import IntendedActions
from agent_utilities.budget.queue import Chain, Demand, HoldQueue, Room
from agent_utilities.budget.threads import new_alarm
from agent_utilities.models.caps import HELD_CAPS, Cap, HeldCap, show
from agent_utilities.models.errors import HOW_TO_DETACH, BudgetExceeded, StoreFailed
from agent_utilities.models.stop import Stop

Owners = tuple[Hashable, ...]
"""The things that can wait for a call, such as a task or a `spend` block. The ledger only tells them apart."""


class NoRoom(Exception):
    """A tentative request does not fit. Nothing was stopped."""


@dataclass(eq=False, slots=True)
class HoldRequest(Demand):
    """One call's request to the ledger, and its answer once there is one."""

    owners: Owners = ()
    """The hold's owners. It cannot be settled while any of them waits."""
    waiters: Owners = ()
    """The owners that cannot go on until this call does."""
    is_tentative: bool = False
    """Whether a lack of room is `NoRoom` and stops nothing, since the caller may be able to make the claim smaller."""
    needs_quota: bool = False
    answer: "Hold | Exception | None" = None
    answered: Future[None] | None = None
    """A future that is set when the answer comes. It is made only for a request that has to wait."""

    def hold(self) -> "Hold":
        """Return the hold that it was given, or raise its denial."""
        if isinstance(self.answer, Exception):
            raise self.answer
        assert self.answer is not None
        return self.answer


@dataclass(eq=False, slots=True)
class Hold:
    """A call's worst case, kept from other calls until it is settled."""

    request: HoldRequest
    output_cap: int
    amounts: dict[HeldCap, int]
    id: int
    is_pending: bool = False
    """Whether a quota has yet to grant the hold, so that its call has not been sent."""
    is_announced: bool = False
    """Whether the hold is on record. Its call is not sent before that."""
    on_settle: Callable[[Bill], None] | None = None
    on_cut: Callable[[], Stop] | None = None
    """Stops the run for a reply that needs more output. It is set if a quota lowered the output cap."""

    def whole_bill(self) -> Bill:
        """Return what the call is charged when nobody reports what it used. Unknown is not free."""
        claim, cost = self.request.claim, self.amounts["cost_usd"]
        return Bill(claim.input_tokens, self.output_cap * claim.replies, cost, estimated_cost=cost, is_reported=False)


class Admission(HoldQueue[HoldRequest]):
    """Admits, denies and settles the calls of a tree of ledgers. Call its methods with `lock` held."""

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        self.clock, self.lock = clock, threading.RLock()
        self.holds: set[Hold] = set()
        self.hold_ids = itertools.count(1)
        self.intended = IntendedActions()
        self.alarms: dict[Future[None], Callable[[], object]] = {}
        """Futures to wake, each with its condition. Each is set as soon as its condition holds."""
        self._owners: Counter[Hashable] = Counter()

    def submit(self, request: HoldRequest) -> None:
        """Deny the request, admit it, or have it wait."""
        is_first = not self.waiting
        self.waiting.append(request)
        if not is_first:
            self.turn_away(request)
        self.serve()
        if request.answer is None:
            request.answered = new_alarm()

    def serve(self) -> None:
        """Answer the waiting requests that can be answered, and set the alarms that are due.

        Call it after any change.
        """
        self.answer_all()
        for alarm, is_due in self.alarms.items():
            if not alarm.done() and is_due():
                alarm.set_result(None)

    # Denying

    def denial(self, chain: Chain, needed: Mapping[Cap, int]) -> Exception | None:
        """Return why `needed` more of each cap cannot be admitted, if it cannot. A cap with too little left trips."""
        if refusal := self.refusal(chain):
            return refusal
        for account in chain:
            for cap, amount in needed.items():
                if cap in account.caps and account.unspent(cap) < amount:
                    return BudgetExceeded(account.trip(cap, amount, self.clock()))
        return None

    def refusal(self, chain: Chain) -> Exception | None:
        """Return why nothing at all can be admitted on `chain`, if that is so."""
        if stop := self.outermost_stop(chain):
            denial = BudgetExceeded(stop)
            if chain[-1].is_closed:
                denial.add_note(f"The run that this call belongs to has ended. {HOW_TO_DETACH}")
            return denial
        for account in chain:
            if account.fault:
                return StoreFailed(account.fault)
            if account.is_closed:
                return RuntimeError(
                    f"The run that this call belongs to has ended. Await it before its step returns. {HOW_TO_DETACH}"
                )
        return None

    def outermost_stop(self, chain: Chain) -> Stop | None:
        """Return the outermost stop on `chain`. A deadline that has passed trips here."""
        for account in reversed(chain):
            if account.stop is None and account.seconds is not None and account.ended_at is None:
                now = self.clock()
                if now >= account.opened_at + account.seconds:
                    account.trip("duration", 0, now)
            if account.stop:
                return account.stop
        return None

    def trip(self, demand: Demand, room: Room) -> Stop:
        """Stop the account that has too little `room` for the demand."""
        account, stop = demand.shortfall(room, demand.claim.least_output, self.clock())
        return account.stop_on(stop, stop.at)

    def _after_overage(self, request: HoldRequest) -> Exception | None:
        """Deny a `spend` block once one has cost more than it held, since the cap rests on their keeping to that."""
        if request.claim.is_spend_block:
            for account in request.chain:
                if "cost_usd" in account.caps and (overage := account.spent["overage_cost_usd"]):
                    note = (
                        f"A spend block cost {show('cost_usd', to_usd(overage))} more than it held, so no other is "
                        "admitted: give each a max_usd that it cannot pass."
                    )
                    return BudgetExceeded(account.trip("cost_usd", request.claim.fixed_cost, self.clock(), note=note))
        return None

    # The queue

    def turn_away(self, demand: HoldRequest) -> bool:
        needed: dict[Cap, int] = {"model_requests": 1} if demand.claim.is_model_request else {}
        if denial := self.denial(demand.chain, needed) or self._after_overage(demand):
            self._answer(demand, denial)
            return True
        return super().turn_away(demand)

    def admit(self, demand: HoldRequest, output: int) -> None:
        amounts = {cap: demand.claim.amount(cap, output) for cap in HELD_CAPS}
        hold = Hold(demand, output, amounts, next(self.hold_ids), is_pending=demand.needs_quota)
        self.holds.add(hold)
        self._owners.update(demand.owners)
        for account in demand.chain:
            account.spent["model_requests"] += demand.claim.is_model_request
            for cap, amount in amounts.items():
                account.held[cap] += amount
        self._answer(demand, hold)

    def deny(self, demand: HoldRequest, room: Room) -> None:
        self._answer(demand, NoRoom() if demand.is_tentative else BudgetExceeded(self.trip(demand, room)))

    def is_inside_a_hold(self, demand: HoldRequest) -> bool:
        return any(it in self._owners for it in demand.waiters)

    def are_all_stuck(self, accounts: Collection[Account], blocked: Collection[HoldRequest]) -> bool:
        waiters = {it for request in blocked for it in request.waiters}
        return all(not waiters.isdisjoint(hold.request.owners) for hold in self.holds_on(accounts))

    def _answer(self, request: HoldRequest, answer: Hold | Exception) -> None:
        self.waiting.remove(request)
        request.answer = answer
        if request.answered:
            request.answered.set_result(None)

    # Settling

    def settle(self, hold: Hold, bill: Bill) -> bool:
        """Book `bill` in full, even above the hold. Return False if the hold was settled before."""
        if hold not in self.holds:
            return False
        self.holds.remove(hold)
        for owner in hold.request.owners:
            self._owners[owner] -= 1
            if not self._owners[owner]:
                del self._owners[owner]
        if hold.on_settle:
            hold.on_settle(bill)
        for account in hold.request.chain:
            account.charge(bill)
            for cap, amount in hold.amounts.items():
                account.held[cap] -= amount
                if cap in account.caps and account.unspent(cap) < 0:
                    account.trip(cap, 0, self.clock())
        self.serve()
        return True

    def withdraw(self, request: HoldRequest) -> None:
        """Take back a request whose call was never sent, and so owes nothing."""
        if request.answer is None:
            self.waiting.remove(request)
        elif request.answer in self.holds:
            for account in request.chain:
                account.spent["model_requests"] -= request.claim.is_model_request
            self.settle(request.hold(), Bill())
        self.serve()

    def resize(self, hold: Hold, output_cap: int, amounts: dict[HeldCap, int]) -> None:
        """Change a hold to what a quota has granted."""
        for account in hold.request.chain:
            for cap, amount in amounts.items():
                account.held[cap] += amount - hold.amounts[cap]
        hold.output_cap, hold.amounts = output_cap, amounts
        self.serve()

    def holds_on(self, accounts: Iterable[Account]) -> list[Hold]:
        """List the open holds that draw on any of these accounts."""
        wanted = set(accounts)
        return [hold for hold in self.holds if not wanted.isdisjoint(hold.request.chain)]
