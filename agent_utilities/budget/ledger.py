"""The ledger that every call asks first: reserve, send, settle."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager

from agent_utilities.budget.account import Account
from agent_utilities.budget.admission import Admission
from agent_utilities.budget.claim import Bill, Claim, to_usd
from agent_utilities.budget.hold import Chain, Hold, HoldRequest
from agent_utilities.budget.pace import Next, Pace, Parking
from agent_utilities.budget.referral import QuotaReservation, stuck_holds
from agent_utilities.budget.tenant import QuotaProtocol
from agent_utilities.budget.threads import new_alarm
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.stop import Cap, Counted, Stop
from agent_utilities.models.usage import ExecutionBudget, Usage

Owners = tuple[object, ...]
_LATE_SECONDS = 0.05


class Ledger:
    """One budget, and through it every budget above. Safe to call from any thread.

    A denial is final for the budget that made it, and for all below.
    """

    def __init__(self, admission: Admission, chain: Chain, above: "Ledger | None" = None) -> None:
        self._admission, self._lock, self.clock = admission, admission.lock, admission.clock
        self._chain, self._account = chain, chain[0]
        self._backed: Account | None = above._backed if above else None
        self.has_cost_cap: bool = "cost_usd" in chain[0].caps or bool(above and above.has_cost_cap)
        self.is_paced: bool = bool(above and above.is_paced)

    @classmethod
    def open(cls, budget: ExecutionBudget, clock: Callable[[], float], since: float | None = None) -> "Ledger":
        return cls(Admission(clock), (Account.open(budget, clock() if since is None else since, None),))

    def child(self, budget: ExecutionBudget | None = None, step_id: str | None = None) -> "Ledger":
        """A ledger for a step, a delegate or a nested run. It has a fair share of this one until it `end`s."""
        with self._lock:
            for account in self._chain:
                account.sharers += 1
        return Ledger(self._admission, (Account.open(budget, self.clock(), step_id), *self._chain), self)

    def end(self) -> None:
        """Stop the clock and give up the fair share."""
        with self._lock:
            if self._account.ended_at is None:
                self._admission.stop_of(self._chain)  # Work that ran past its deadline is over budget.
                self._account.ended_at = self.clock()
                for account in self._chain[1:]:
                    account.sharers -= 1

    def close(self) -> None:
        """End, admit nothing more, and charge every call still in flight its whole hold."""
        with self._lock:
            self.end()
            self._account.is_closed = True
            for hold in self._admission.holds_on([self._account]):
                if hold.is_pending:
                    self._admission.withdraw(hold.request)
                else:
                    self._admission.settle(hold, hold.whole_bill())
            self._admission.serve()

    # Spending

    async def reserve(
        self, claim: Claim, *, owners: Owners = (), within: Owners = (), is_tentative: bool = False
    ) -> Hold:
        """Hold a call's worst case, waiting for other holds if need be, or raise `BudgetExceeded`."""
        if self.is_paced:
            await self.keep_pace("hold", within)
        while True:
            request = HoldRequest(self._chain, claim, owners, within, is_tentative, is_backed=bool(self._backed))
            with self._lock:
                self._admission.submit(request)
            try:
                if request.answered:
                    await self._wait_for(request.answered)
                elif isinstance(request.answer, Exception):
                    await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.
            except asyncio.CancelledError:
                with self._lock:
                    self._admission.withdraw(request)
                raise
            if not self._backed:
                return request.hold()
            with (referral := QuotaReservation(self._admission, request.hold(), self._backed)) as answered:
                await asyncio.wrap_future(answered)
            if referral.is_granted:
                return request.hold()

    def settle(self, hold: Hold, bill: Bill) -> bool:
        """False if the hold was settled before, as `close` does to a call that outlives its run."""
        with self._lock:
            return self._admission.settle(hold, bill)

    def release(self, hold: Hold) -> bool:
        """Its call was not sent after all. False if the hold was settled before."""
        with self._lock:
            was_open = hold in self._admission.holds
            self._admission.withdraw(hold.request)
            return was_open

    def count(self, *caps: Counted) -> None:
        """Use one of each, or none and raise `BudgetExceeded`."""
        with self._lock:
            if denial := self._admission.denial_of_count(self._chain, caps):
                self._admission.serve()
                raise denial
            for account in self._chain:
                for cap in caps:
                    account.spent[cap] += 1

    def require(self, *caps: Counted) -> None:
        """Deny now what `count` would deny later, so that nobody waits for nothing."""
        with self._lock:
            if denial := self._admission.denial_of_count(self._chain, caps):
                self._admission.serve()
                raise denial

    def could_count(self, cap: Cap) -> bool:
        for account in self._chain:  # noqa: SIM110  A generator takes three times as long, at every step.
            if cap in account.caps and account.unspent(cap) < 1:
                return False
        return True

    def count_tool_success(self) -> None:
        with self._lock:
            for account in self._chain:
                account.spent["successful_tool_calls"] += 1

    # Stopping

    @property
    def stop(self) -> Stop | None:
        """Why nothing more is admitted: a denial, a bill that passed a cap, or the deadline."""
        with self._lock:
            return self._admission.stop_of(self._chain)

    @property
    def own_stop(self) -> Stop | None:
        return self._account.stop

    @property
    def is_closed(self) -> bool:
        """Its work is over, or is being cancelled."""
        return any(account.is_closed for account in self._chain)

    @property
    def fault(self) -> str | None:
        for account in self._chain:
            if account.fault:
                return account.fault
        return None

    def raise_if_stopped(self) -> None:
        with self._lock:
            if refusal := self._admission.refusal(self._chain):
                raise refusal

    def deny(self, claim: Claim, after: Hold | None = None) -> BudgetExceeded:
        """Stop on the cap that leaves `claim` the least room, or on the quota that cut the reply before it."""
        with self._lock:
            if after and after.if_cut and self._backed:
                stop = self._backed.stop_on(after.if_cut, self.clock())
            else:
                stop = self._admission.deny(HoldRequest(self._chain, claim))
            self._admission.serve()
        return BudgetExceeded(stop)

    def deny_wait(self, seconds: float) -> BudgetExceeded:
        """Stop on the nearest deadline, which a wait of `seconds` would pass."""
        with self._lock:
            timed = [account for account in self._chain if account.seconds is not None]
            stop = min(timed, key=lambda it: it.opened_at + (it.seconds or 0)).trip("duration", seconds, self.clock())
            self._admission.serve()
        return BudgetExceeded(stop)

    def expire(self) -> None:
        """The deadline's timer fired, which can be a clock tick early."""
        with self._lock:
            self._account.is_closed = True
            self.deny_wait(0)

    def stop_with(self, stop: Stop) -> BudgetExceeded:
        """Stop on a limit that is kept elsewhere."""
        with self._lock:
            stop = self._account.stop = self.stop or stop
            self._admission.serve()
        return BudgetExceeded(stop)

    def fail(self, fault: str) -> None:
        """Admit nothing more, since it could not be recorded."""
        with self._lock:
            self._account.fault = self._account.fault or fault
            self._admission.serve()

    # Waiting

    async def pause(self, seconds: float | None) -> None:
        """Sleep, but no longer than there is something to wake up for."""
        alarm = new_alarm()
        with self._lock:
            self._admission.sleeping[alarm] = self._chain
            self._admission.serve()
        try:
            await asyncio.wait([asyncio.wrap_future(alarm)], timeout=seconds)
        finally:
            with self._lock:
                del self._admission.sleeping[alarm]

    def set_pace(self, pace: Pace) -> None:
        self._account.pace, self.is_paced = pace, True

    async def keep_pace(self, call: Next, within: Owners) -> None:
        """Await this before a call is admitted, so that a wait holds nothing and leaves no write in doubt."""
        for account in self._chain:
            while account.pace and (go_ahead := account.pace(call, within)):
                try:
                    if not await self._wait_for(go_ahead):
                        return
                except asyncio.CancelledError:
                    if account.is_closed or not isinstance(go_ahead, Parking):
                        raise

    async def _wait_for(self, future: Future[None]) -> bool:
        """False past the deadline."""
        try:
            async with asyncio.timeout(self.seconds_to_wait):
                await asyncio.wrap_future(future)
        except TimeoutError:
            self.deny_wait(0)
            return False
        return True

    # Reading

    @property
    def deadline(self) -> float | None:
        return min((it.opened_at + it.seconds for it in self._chain if it.seconds is not None), default=None)

    @property
    def seconds_left(self) -> float | None:
        deadline = self.deadline
        return None if deadline is None else max(deadline - self.clock(), 0)

    @property
    def seconds_to_wait(self) -> float | None:
        """The run's loop ends every wait at the deadline, unless it is itself waiting for the caller's thread."""
        left = self.seconds_left
        return None if left is None else left + _LATE_SECONDS

    @property
    def seconds_allowed(self) -> float | None:
        """By its own cap."""
        return self._account.seconds

    @property
    def seconds_open(self) -> float:
        return self.clock() - self._account.opened_at

    def has_time_for(self, seconds: float) -> bool:
        left = self.seconds_left
        return left is None or seconds < left

    def left(self, cap: Cap) -> int | None:
        """What is neither spent nor held; None if there is no such cap."""
        with self._lock:
            free = [it.free(cap) for it in self._chain if cap in it.caps]
        return max(min(free), 0) if free else None

    def could_admit(self, claim: Claim) -> bool:
        """Whether `claim` fits once the calls in flight are out of the way, should they cost nothing."""
        with self._lock:
            return HoldRequest(self._chain, claim).output_within(Account.unspent) >= claim.least_output

    def remaining(self) -> ExecutionBudget:
        with self._lock:
            picos = self.left("cost_usd")
            return ExecutionBudget(
                max_node_transitions=self.left("node_transitions"),
                max_tool_calls=self.left("tool_calls"),
                max_total_tokens=self.left("total_tokens"),
                max_cost_usd=None if picos is None else to_usd(picos),
                max_duration_seconds=self.seconds_left,
                max_model_requests=self.left("model_requests"),
                max_external_attempts=self.left("external_attempts"),
                max_side_effects=self.left("side_effects"),
            )

    def balance(self) -> tuple[dict[Cap, int], int, int]:
        """What is left of each of its own caps, the money held and the money spent. Far quicker than `remaining`."""
        with self._lock:
            spent, held = self._account.spent, self._account.held
            left = {cap: max(limit - spent[cap] - held[cap], 0) for cap, limit in self._account.caps.items()}
            return left, held["cost_usd"], spent["cost_usd"]

    def usage(self, *, only_here: bool = False) -> Usage:
        """`only_here` leaves out what was carried over from other workers."""
        with self._lock:
            return self._account.usage(self.clock(), only_here=only_here)

    # Wrapping up

    def set_aside(self, amounts: Mapping[Cap, int], seconds: float) -> None:
        """Keep part of its own caps from all but `after_stop`."""
        with self._lock:
            self._account.keep_back(amounts, seconds)

    @contextmanager
    def after_stop(self) -> Iterator["Ledger"]:
        """A second ledger on the totals of this closed one, with its whole caps. This one still admits nothing."""
        with self._lock:
            reopened = self._account.reopened()
        ledger = Ledger(self._admission, (reopened, *self._chain[1:]), self)
        try:
            yield ledger
        finally:
            # So that `close` does not give up the share of the budgets above a second time.
            reopened.ended_at = self._account.ended_at = self.clock()
            ledger.close()

    # A tenant's quota

    def back_with(self, tenant: QuotaProtocol) -> None:
        """Every hold made here or below is to be granted by `tenant` too."""
        self._account.tenant, self._backed, self.has_cost_cap = tenant, self._account, True

    @contextmanager
    def frozen(self) -> Iterator[tuple[set[int], list[str]]]:
        """Gives its `stuck_holds`, and changes nothing until it is left."""
        with self._lock:
            yield stuck_holds(self._admission)

    # Going on from another worker

    def drawn(self) -> dict[str, int]:
        with self._lock:
            return self._admission.drawn_on(self._account)

    def carry_over(self, used: Mapping[str, int], seconds: float | None, stop: Stop | None) -> None:
        """It has `used` this much already, and been open for so many `seconds`. The budgets above have their own."""
        with self._lock:
            self._account.carry_over(used, seconds, stop, self.clock())

    def number_holds_after(self, last_id: int) -> None:
        self._admission.hold_ids = itertools.count(last_id + 1)

    @property
    def has_own_caps(self) -> bool:
        return bool(self._account.caps) or self._account.seconds is not None

    @property
    def has_ended(self) -> bool:
        return self._account.ended_at is not None
