"""Decides which calls go, which wait and which are denied.

A call draws on a chain of accounts: its step's, its run's, and those of any runs above. It is

- denied if its least worst case does not fit what is *unspent* in each, since waiting cannot help;
- admitted if it fits what is *free*, which is unspent less what other calls hold;
- otherwise kept waiting, in order, until those holds are settled.

A hold can itself be waiting: a `spend` block with a model call inside. When all the holds in a call's way are
like that, one such call goes on with what is free, or is denied. So nothing deadlocks.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from agent_utilities.budget.account import Account
from agent_utilities.budget.claim import HELD, Bill, HeldCap, to_usd
from agent_utilities.budget.hold import Chain, Hold, HoldRequest, NoRoom
from agent_utilities.budget.threads import new_alarm
from agent_utilities.models.errors import BudgetExceeded, StoreFailed
from agent_utilities.models.stop import Cap, Stop, show


@dataclass
class Admission:
    """Shared by a run, its steps and the runs nested in it. Call its methods with `lock` held."""

    clock: Callable[[], float]
    lock: threading.RLock = field(default_factory=threading.RLock)
    holds: set[Hold] = field(default_factory=set)
    waiting: list[HoldRequest] = field(default_factory=list)
    sleeping: dict[Future[None], Chain] = field(default_factory=dict)
    referred: dict[Future[None], Chain] = field(default_factory=dict)
    """Calls that are admitted, and wait for their tenant. Unlike a sleep, that outlasts a stop."""
    hold_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def submit(self, request: HoldRequest) -> None:
        """Deny it, admit it, or have it wait."""
        if denial := self._denial(request):
            request.answer = denial
        elif not (self.waiting or request.short_at()):
            request.answer = self._hold(request, request.output_cap())
        else:
            request.answered = new_alarm()
            self.waiting.append(request)
        self.serve()

    def _denial(self, request: HoldRequest) -> Exception | None:
        counted: tuple[Cap, ...] = ("model_requests",) if request.claim.is_model_request else ()
        if denial := self.denial_of_count(request.chain, counted) or self._after_overage(request):
            return denial
        if request.output_within(Account.unspent) < request.claim.least_output:
            return self._lack_of_room(request, Account.unspent)
        return None

    def denial_of_count(self, chain: Chain, caps: Iterable[Cap]) -> Exception | None:
        """Why one more of each cannot be admitted."""
        if refusal := self.refusal(chain):
            return refusal
        for account in chain:
            for cap in caps:
                if cap in account.caps and account.unspent(cap) < 1:
                    return BudgetExceeded(account.trip(cap, 1, self.clock()))
        return None

    def refusal(self, chain: Chain) -> Exception | None:
        """Why nothing at all can be admitted on `chain`."""
        if stop := self.stop_of(chain):
            return BudgetExceeded(stop)
        for account in chain:
            if account.fault:
                return StoreFailed(account.fault)
            if account.is_closed:
                return RuntimeError(
                    "The run that this call belongs to has ended. Await it before its step returns. Start a task that "
                    "serves many runs with create_task(..., context=contextvars.Context())."
                )
        return None

    def stop_of(self, chain: Chain) -> Stop | None:
        """The outermost."""
        for account in reversed(chain):
            if account.stop is None and account.seconds is not None and account.ended_at is None:
                now = self.clock()
                if now >= account.opened_at + account.seconds:
                    account.trip("duration", 0, now)
            if account.stop:
                return account.stop
        return None

    def _after_overage(self, request: HoldRequest) -> Exception | None:
        """A cap can be kept only while `spend` blocks keep to their holds, so none is admitted after one has not."""
        if request.claim.is_spend_block:
            for account in request.chain:
                if "cost_usd" in account.caps and (overage := account.spent["overage_cost_usd"]):
                    note = (
                        f"A spend block cost {show('cost_usd', to_usd(overage))} more than it held, so no other is "
                        "admitted: give each a max_usd that it cannot pass."
                    )
                    return BudgetExceeded(account.trip("cost_usd", request.claim.fixed_cost, self.clock(), note=note))
        return None

    def _lack_of_room(self, request: HoldRequest, room: Callable[[Account, HeldCap], int]) -> Exception:
        return NoRoom() if request.is_tentative else BudgetExceeded(self.deny(request, room))

    def deny(self, request: HoldRequest, room: Callable[[Account, HeldCap], int] = Account.unspent) -> Stop:
        """Trip the innermost cap that has too little room, so that no more is stopped than must be."""
        claim = request.claim

        def shortage(limit: tuple[Account, HeldCap]) -> int:
            output = claim.output_within(limit[1], room(*limit))
            return output if output >= claim.least_output else -1

        account, cap = min(request.limits, key=shortage)
        held = account.unspent(cap) - room(account, cap)
        return account.trip(cap, claim.amount(cap, claim.least_output), self.clock(), held=held, note=claim.note)

    def _hold(self, request: HoldRequest, output: int) -> Hold:
        hold = Hold(request, output, {cap: request.claim.amount(cap, output) for cap in HELD}, next(self.hold_ids))
        hold.is_pending = request.is_backed
        self.holds.add(hold)
        for account in request.chain:
            account.spent["model_requests"] += request.claim.is_model_request
            for cap, amount in hold.amounts.items():
                account.held[cap] += amount
        return hold

    # Settling

    def settle(self, hold: Hold, bill: Bill) -> bool:
        """Book `bill` in full, even above the hold. False if the hold was settled before."""
        if hold not in self.holds:
            return False
        self.holds.remove(hold)
        if hold.tenant:
            hold.tenant.settle(hold.id, bill)
        for account in hold.request.chain:
            account.charge(bill)
            for cap, amount in hold.amounts.items():
                account.held[cap] -= amount
                if cap in account.caps and account.unspent(cap) < 0:
                    account.trip(cap, 0, self.clock())
        self.serve()
        return True

    def withdraw(self, request: HoldRequest) -> None:
        """The caller was cancelled before it sent anything, so it owes nothing."""
        if request.answer is None:
            self.waiting.remove(request)
        elif request.answer in self.holds:
            for account in request.chain:
                account.spent["model_requests"] -= request.claim.is_model_request
            self.settle(request.hold(), Bill())
        self.serve()

    def resize(self, hold: Hold, output_cap: int, amounts: dict[HeldCap, int]) -> None:
        """To what its tenant granted."""
        for account in hold.request.chain:
            for cap, amount in amounts.items():
                account.held[cap] += amount - hold.amounts[cap]
        hold.output_cap, hold.amounts = output_cap, amounts
        self.serve()

    def holds_on(self, accounts: Iterable[Account]) -> list[Hold]:
        wanted = set(accounts)
        return [hold for hold in self.holds if not wanted.isdisjoint(hold.request.chain)]

    def drawn_on(self, account: Account) -> dict[str, int]:
        """What it has used, should every call in flight be charged whole."""
        used = Counter(account.spent)
        for hold in self.holds:
            # By the totals, which a wrap-up's account shares.
            if not any(it.spent is account.spent for it in hold.request.chain):
                continue
            if hold.is_pending:
                used["model_requests"] -= hold.request.claim.is_model_request
            else:
                used.update(hold.whole_bill().amounts)
        return dict(+used)

    # Waiting

    def serve(self) -> None:
        """Answer all who can be answered. Call it after any change."""
        while self.waiting and self._answer_one():
            pass
        for alarm, chain in self.sleeping.items():
            if not alarm.done() and self.refusal(chain):
                alarm.set_result(None)
        for alarm, chain in self.referred.items():
            if not alarm.done() and any(account.is_closed or account.fault for account in chain):
                alarm.set_result(None)

    def _answer_one(self) -> bool:
        owners = {owner for hold in self.holds for owner in hold.request.owners}
        queued_at: set[Account] = set()
        blocked_holders: dict[HoldRequest, set[Account]] = {}
        for request in self.waiting:
            if error := self._denial(request):
                self._answer(request, error)
                return True
            short = request.short_at()
            # A holder skips the queue: those ahead may be waiting for it.
            is_holder = not owners.isdisjoint(request.within)
            if not short and (is_holder or queued_at.isdisjoint(request.chain)):
                self._answer(request, self._hold(request, request.output_cap()))
                return True
            queued_at |= short
            if is_holder:
                blocked_holders[request] = short
        return self._break_deadlock(blocked_holders)

    def _break_deadlock(self, blocked_holders: dict[HoldRequest, set[Account]]) -> bool:
        waiting_owners = {owner for request in blocked_holders for owner in request.within}
        stuck = [
            request
            for request, short in blocked_holders.items()
            if all(not waiting_owners.isdisjoint(hold.request.owners) for hold in self.holds_on(short))
        ]
        for request in stuck:
            output = min(request.output_within(Account.free), request.output_cap())
            if output >= request.claim.least_output:
                self._answer(request, self._hold(request, output))
                return True
        if stuck:
            self._answer(stuck[0], self._lack_of_room(stuck[0], Account.free))
        return bool(stuck)

    def _answer(self, request: HoldRequest, answer: Hold | Exception) -> None:
        self.waiting.remove(request)
        request.answer = answer
        assert request.answered is not None
        request.answered.set_result(None)
