"""The ledger that every call asks first: reserve, send, settle."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from agent_utilities.budget.account import Account
from agent_utilities.budget.admission import Admission, Hold, HoldRequest, Owners
from agent_utilities.budget.claim import Bill, Claim, from_units
from agent_utilities.budget.intended import IntendedAction, Undo
from agent_utilities.budget.queue import Chain, Demand
from agent_utilities.budget.threads import new_alarm
from agent_utilities.models.caps import CAPS, Amount, Cap, CountedCap, HeldCap, field_of
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget, Usage

_LATE_SECONDS = 0.05


class QuotaProtocol(Protocol):
    """A limit that is kept outside the run, and has to grant each hold too."""

    async def confirm(self, hold: Hold) -> bool:
        """Get a pending hold granted, or raise its denial. Return False if it was withdrawn, to be asked for again."""

    async def left(self) -> Mapping[HeldCap, Amount]:
        """Return what is not spent of each cap, or nothing if that cannot be read now."""


class Ledger:
    """Admits calls against one budget, and through it every budget above. Safe to call from any thread.

    A denial is final for the budget that made it, and for all below.
    """

    def __init__(self, admission: Admission, chain: Chain, quota: QuotaProtocol | None = None) -> None:
        self.admission, self._lock, self.clock = admission, admission.lock, admission.clock
        self.chain, self.account, self.quota = chain, chain[0], quota

    @classmethod
    def open(cls, budget: ExecutionBudget, clock: Callable[[], float], since: float | None = None) -> "Ledger":
        """Open the ledger of a run that is nested in no other. Its deadline counts from `since`, or from now."""
        return cls(Admission(clock), (Account.open(budget, clock() if since is None else since, None),))

    def child(self, budget: ExecutionBudget | None = None, step_id: str | None = None) -> "Ledger":
        """Open a ledger for a step, a delegate or a nested run. It has a fair share of this one until it `end`s."""
        with self._lock:
            for account in self.chain:
                account.sharers += 1
        return Ledger(self.admission, (Account.open(budget, self.clock(), step_id), *self.chain), self.quota)

    def subtotal(self) -> "Ledger":
        """Open a ledger that only adds up those below it. It has no caps, and takes no share of its own."""
        account = Account.open(None, self.clock(), None)
        account.has_a_share = False
        return Ledger(self.admission, (account, *self.chain), self.quota)

    def end(self) -> None:
        """Stop the clock and give up the fair share."""
        with self._lock:
            if self.account.ended_at is None:
                self.admission.outermost_stop(self.chain)  # Work that ran past its deadline is over budget.
                self.account.ended_at = self.clock()
                for account in self.chain[1:] if self.account.has_a_share else ():
                    account.sharers -= 1

    def shut(self) -> None:
        """Admit nothing more, and leave the calls in flight to settle as they are cancelled."""
        with self._lock:
            self.account.is_closed = True
            self.admission.serve()

    def close(self) -> None:
        """End, admit nothing more, release what has not begun, and charge every call in flight its whole hold."""
        with self._lock:
            self.end()
            self.shut()
        self.admission.intended.withdraw_all(self.account, asyncio.CancelledError())
        with self._lock:
            for hold in self.admission.holds_on([self.account]):
                if hold.is_announced:
                    self.admission.settle(hold, hold.whole_bill())
                else:
                    self.admission.withdraw(hold.request)

    # Spending

    async def reserve(
        self, claim: Claim, *, owners: Owners = (), waiters: Owners = (), is_tentative: bool = False
    ) -> Hold:
        """Hold a call's worst case, waiting for other holds if need be, or raise `BudgetExceeded`."""
        while True:
            request = HoldRequest(self.chain, claim, owners, waiters, is_tentative, needs_quota=bool(self.quota))
            with self._lock:
                self.admission.submit(request)
            try:
                if request.answered:
                    await self.wait_for(request.answered)
                elif isinstance(request.answer, Exception):
                    await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.
            except asyncio.CancelledError:
                with self._lock:
                    self.admission.withdraw(request)
                raise
            hold = request.hold()
            if self.quota is None or await self.quota.confirm(hold):
                return hold

    def reserve_now(self, claim: Claim, owners: Owners) -> Hold | None:
        """Hold a call's worst case if that takes no wait, or return None. It needs no event loop."""
        if self.quota:
            return None
        request = HoldRequest(self.chain, claim, owners, is_tentative=True)
        with self._lock:
            self.admission.submit(request)
            if isinstance(request.answer, Hold):
                return request.answer
            self.admission.withdraw(request)
        return None

    def intend(self, record: Callable[[], object], undo: Undo) -> IntendedAction:
        """Put an action on record by calling `record`. Should this ledger close before it begins, `undo` is called."""
        action = IntendedAction(self.admission.intended, self.chain, undo, self._raise_if_closed)
        action.declare(record)
        return action

    def _raise_if_closed(self) -> None:
        if self.is_closed:
            self.require()

    def settle(self, hold: Hold, bill: Bill) -> bool:
        """Book a call's bill. Return False if `close` has settled it already, since it outlived its run."""
        with self._lock:
            return self.admission.settle(hold, bill)

    def release(self, hold: Hold) -> bool:
        """Release the hold of a call that was not sent after all. Return False if it was settled before."""
        with self._lock:
            was_open = hold in self.admission.holds
            self.admission.withdraw(hold.request)
            return was_open

    def count(self, *caps: CountedCap) -> None:
        """Use one of each cap, or use none and raise `BudgetExceeded`."""
        with self._lock:
            if denial := self.admission.denial(self.chain, dict.fromkeys(caps, 1)):
                self.admission.serve()
                raise denial
            for account in self.chain:
                for cap in caps:
                    account.spent[cap] += 1

    def count_tool_success(self) -> None:
        """Add to `successful_tool_calls`, which has no cap."""
        with self._lock:
            for account in self.chain:
                account.spent["successful_tool_calls"] += 1

    # Stopping

    @property
    def stop(self) -> Stop | None:
        """Why nothing more is admitted: a denial, a bill that passed a cap, or the deadline."""
        with self._lock:
            return self.admission.outermost_stop(self.chain)

    @property
    def fault(self) -> str | None:
        """Why the run's record cannot be written."""
        for account in self.chain:
            if account.fault:
                return account.fault
        return None

    @property
    def is_closed(self) -> bool:
        """Whether its work is over, or is being cancelled."""
        return any(account.is_closed for account in self.chain)

    @property
    def is_being_cancelled(self) -> bool:
        """Whether work that it is part of was shut with no stop, and has yet to end."""
        return any(it.is_closed and it.stop is None and it.ended_at is None for it in self.chain)

    def check(self, needed: Mapping[Cap, int]) -> Exception | None:
        """Return the denial unless the work may go on, with `needed` more of each cap. It uses nothing."""
        with self._lock:
            if denial := self.admission.denial(self.chain, needed):
                self.admission.serve()
            return denial

    def require(self, *caps: CountedCap) -> None:
        """Raise unless the work may go on, with one more of each cap. It uses nothing."""
        if denial := self.check(dict.fromkeys(caps, 1)):
            raise denial

    def deny(self, claim: Claim, after: Hold | None = None) -> BudgetExceeded:
        """Stop on the cap that leaves `claim` the least room, or on the quota that cut the reply before it."""
        with self._lock:
            if after and after.on_cut:
                return self._stopped(after.on_cut())
            return self._stopped(self.admission.trip(Demand(self.chain, claim), Account.unspent))

    def deny_wait(self, seconds: float) -> BudgetExceeded:
        """Stop on the nearest deadline, which a wait of `seconds` would pass."""
        with self._lock:
            timed = [account for account in self.chain if account.seconds is not None]
            nearest = min(timed, key=lambda it: it.opened_at + (it.seconds or 0))
            return self._stopped(nearest.trip("duration", seconds, self.clock()))

    def expire(self) -> None:
        """Stop on the deadline and admit nothing more. Its timer can fire a clock tick early."""
        with self._lock:
            self.account.is_closed = True
            self.deny_wait(0)

    def stop_with(self, stop: Stop) -> BudgetExceeded:
        """Stop on a limit that is kept elsewhere."""
        with self._lock:
            self.account.stop = self.stop or stop
            return self._stopped(self.account.stop)

    def fail(self, fault: str) -> None:
        """Admit nothing more, since the run's record cannot be written. `fault` says why."""
        with self._lock:
            self.account.fault = self.account.fault or fault
            self.admission.serve()

    def _stopped(self, stop: Stop) -> BudgetExceeded:
        self.admission.serve()
        return BudgetExceeded(stop)

    # Time

    @property
    def deadline(self) -> float | None:
        """The nearest of the chain's deadlines, on `clock`."""
        return min((it.opened_at + it.seconds for it in self.chain if it.seconds is not None), default=None)

    @property
    def seconds_left(self) -> float | None:
        """The time until the nearest deadline, or None if there is none."""
        deadline = self.deadline
        return None if deadline is None else max(deadline - self.clock(), 0)

    @property
    def seconds_to_wait(self) -> float | None:
        """The longest that a wait may take. The run's loop ends it sooner, unless it waits for the caller's thread."""
        left = self.seconds_left
        return None if left is None else left + _LATE_SECONDS

    @property
    def seconds_open(self) -> float:
        """The time since this ledger's own account was opened."""
        return self.clock() - self.account.opened_at

    def has_time_for(self, seconds: float) -> bool:
        """Whether a wait of `seconds` would end before the deadline."""
        left = self.seconds_left
        return left is None or seconds < left

    async def pause(self, seconds: float | None, *, until: Future[None] | None = None) -> None:
        """Sleep for `seconds`, or with no limit if that is None.

        Wake as soon as nothing more can be admitted, or `until` is done.
        """
        alarm = new_alarm()
        with self._lock:
            self.admission.alarms[alarm] = partial(self.admission.refusal, self.chain)
            self.admission.serve()
        try:
            alarms = [asyncio.wrap_future(it) for it in (alarm, until) if it]
            await asyncio.wait(alarms, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            with self._lock:
                del self.admission.alarms[alarm]

    async def wait_for(self, future: Future[None]) -> bool:
        """Wait for `future`. If the deadline comes first, stop on that and return False."""
        try:
            async with asyncio.timeout(self.seconds_to_wait):
                await asyncio.wrap_future(future)
        except TimeoutError:
            self.deny_wait(0)
            return False
        return True

    # Reading

    @property
    def has_cost_cap(self) -> bool:
        """Whether a cost cap or a quota applies, so that a call has to have a price."""
        return self.quota is not None or any("cost_usd" in account.caps for account in self.chain)

    def left(self, cap: Cap) -> int | None:
        """Return what is neither spent nor held, in an account's units, or None if there is no such cap."""
        with self._lock:
            free = [it.free(cap) for it in self.chain if cap in it.caps]
        return max(min(free), 0) if free else None

    def unspent(self, cap: Cap, *, for_each: bool = False) -> int | None:
        """Return what is not spent, whatever is held, or None if there is no such cap.

        With `for_each`, return one equal part of that for each step and delegate that is running.
        """
        with self._lock:
            amounts = [it.unspent(cap) // ((for_each and it.sharers) or 1) for it in self.chain if cap in it.caps]
        return min(amounts) if amounts else None

    def could_admit(self, claim: Claim) -> bool:
        """Whether `claim` fits once the calls in flight are out of the way, should they cost nothing."""
        with self._lock:
            return Demand(self.chain, claim).can_ever_fit()

    def would_queue(self, claim: Claim) -> bool:
        """Whether `claim` would have to wait for other calls' holds."""
        with self._lock:
            if not self.admission.holds:
                return False
            demand = Demand(self.chain, claim)
            return demand.can_ever_fit() and bool(self.admission.waiting or demand.short_at())

    def remaining(self) -> ExecutionBudget:
        """Return what is left of every cap, under all the budgets of the chain."""
        with self._lock:
            left = {cap: self.left(cap) for cap in CAPS}
        caps: dict[str, Any] = {field_of(cap): None if it is None else from_units(cap, it) for cap, it in left.items()}
        caps[field_of("duration")] = self.seconds_left
        return ExecutionBudget(**caps)

    def usage(self, *, only_here: bool = False) -> Usage:
        """Return what has been used. `only_here` leaves out what a takeover carried over."""
        with self._lock:
            return self.account.usage(self.clock(), only_here=only_here)
