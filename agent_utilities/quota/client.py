"""Takes each hold that a run has admitted on to its tenant's quota, by way of the thread that writes the store."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from agent_utilities.budget.admission import Admission, Hold, NoRoom
from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import call, new_alarm
from agent_utilities.models.caps import HELD_CAPS, Amount, HeldCap
from agent_utilities.models.errors import BudgetExceeded, ConfigurationError
from agent_utilities.models.stop import Stop
from agent_utilities.quota import sql
from agent_utilities.quota.rules import Ask, AsksAndBills, Grant, QuotaAnswer
from agent_utilities.quota.terms import Quota
from agent_utilities.store.outbox import Outbox
from agent_utilities.store.sql.database import Database
from agent_utilities.store.sql.opening import in_transaction


class QuotaClient:
    """One run's link to its tenant's quota. Its ledger calls `confirm`, and the store's thread calls the rest.

    Asks travel in the transaction that renews the run's lease, so a process that has lost its run cannot reserve.
    """

    def __init__(self, tenant: str, ledger: Ledger, outbox: Outbox) -> None:
        self.tenant = tenant
        self._ledger, self._admission, self._outbox = ledger, ledger.admission, outbox
        self._lock = threading.Lock()
        self._asks: dict[str, _QuotaReservation] = {}
        self._bills: dict[str, Bill] = {}

    # For the ledger

    async def confirm(self, hold: Hold) -> bool:
        """Get a pending hold granted, or raise its denial. Return False if it was withdrawn, to be asked for again."""
        admission, id = self._admission, self._id_of(hold)
        reservation = _QuotaReservation(admission, hold, self._stop_run)
        with admission.lock:
            if reservation.open():
                hold.on_settle = partial(self._settle, id)
                with self._lock:
                    self._asks[id] = reservation
                self._outbox.wake_writer(is_urgent=True)
        try:
            await Ledger(admission, hold.request.chain).wait_for(reservation.alarm)
        except BaseException:
            reservation.abandon()
            raise
        return reservation.conclude()

    async def left(self) -> dict[HeldCap, Amount]:
        """Return what the tenant has not spent of each cap, or nothing if the store cannot be read now."""

        def read() -> Quota:
            with in_transaction(self._outbox.address, "read") as database:
                return sql.read(database, self.tenant)[0]

        try:
            quota = await call(read)
        except ConfigurationError:
            return {}
        left: dict[HeldCap, Amount] = {"cost_usd": max(quota.max_cost_usd - quota.cost_usd, 0)}
        if quota.max_total_tokens is not None:
            left["total_tokens"] = max(quota.max_total_tokens - quota.total_tokens, 0)
        return left

    def _settle(self, id: str, bill: Bill) -> None:
        """Queue a hold's bill. This also takes back an ask that has had no answer."""
        with self._lock:
            self._asks.pop(id, None)
            self._bills[id] = bill
        self._outbox.wake_writer(is_urgent=False)

    def _stop_run(self, stop: Stop) -> Stop:
        return self._ledger.account.stop_on(stop, self._ledger.clock())

    def _id_of(self, hold: Hold) -> str:
        return f"{self._outbox.holder}-{hold.id}"

    # For the store's thread

    def check(self, database: Database | None) -> None:
        """Raise `ConfigurationError` unless the tenant has a quota."""
        if database is None:
            raise sql.no_quota(self.tenant) from None
        sql.require(database, self.tenant)

    def outstanding(self) -> AsksAndBills | None:
        """Return what the next transaction has to take to the quota, if anything."""
        if not (self._asks or self._bills):
            return None
        with self._admission.lock, self._lock:
            owners, stuck = _owners_of_granted(self._admission), self._stuck_holds()
            asks = [
                Ask(id, it.claim, not owners.isdisjoint(it.hold.request.waiters), stuck)
                for id, it in self._asks.items()
            ]
            bills = dict(self._bills)
        outbox = self._outbox
        return AsksAndBills(self.tenant, outbox.run_id, outbox.holder, asks, bills) if asks or bills else None

    @staticmethod
    def apply(database: Database, outstanding: Sequence[AsksAndBills], *, may_repeat: bool) -> dict[str, QuotaAnswer]:
        """Settle the bills and answer the asks of all the runs in one transaction."""
        return sql.settle_and_reserve(database, outstanding, may_repeat=may_repeat)

    def deliver(self, sent: AsksAndBills, answers: Mapping[str, QuotaAnswer]) -> bool:
        """Give the ledger its answers, once they are committed. Return whether a call still waits for one."""
        with self._lock:
            for id in sent.bills:
                del self._bills[id]
            asked = {ask.id: self._asks[ask.id] for ask in sent.asks if ask.id in self._asks}
            self._asks = {id: it for id, it in self._asks.items() if id not in answers}
        for id, reservation in asked.items():
            reservation.hear(answers.get(id))
        return bool(self._asks)

    def _stuck_holds(self) -> list[str]:
        """List the granted holds that cannot be settled while the calls inside them wait."""
        holds = self._admission.holds
        requests = (*self._admission.waiting, *(hold.request for hold in holds if hold.is_pending))
        waiters = {it for request in requests for it in request.waiters}
        stuck = (it for it in holds if it.on_settle and not it.is_pending and not waiters.isdisjoint(it.request.owners))
        return sorted(map(self._id_of, stuck))


class _QuotaReservation:
    """One hold's wait for its tenant's answer. Unlike a wait for the ledger, it outlasts another call's denial."""

    def __init__(self, admission: Admission, hold: Hold, stop_run: Callable[[Stop], Stop]) -> None:
        self.hold, self.claim, self.alarm = hold, _claim_on_tenant(hold), new_alarm()
        self._admission, self._chain, self._stop_run = admission, hold.request.chain, stop_run
        self._answer: QuotaAnswer | None = None

    def open(self) -> bool:
        """Begin to wait. Return False if the run is over already. Call it with the ledger's lock held."""
        self._admission.alarms[self.alarm] = self._is_over
        self._admission.serve()
        return not self.alarm.done()

    def hear(self, answer: QuotaAnswer | None) -> None:
        """Take the quota's answer. None says to wait, which it does unless it has a reason not to."""
        admission = self._admission
        with admission.lock:
            if not self.alarm.done() and (answer or admission.refusal(self._chain) or self._is_in_a_holders_way()):
                self._answer = answer
                self.alarm.set_result(None)

    def conclude(self) -> bool:
        """Accept a grant, or else withdraw the hold and raise its denial, if it has one."""
        admission, answer = self._admission, self._answer
        with admission.lock:
            if isinstance(answer, Grant) and not self._is_too_late():
                del admission.alarms[self.alarm]
                self._accept(answer)
                return True
            refusal = admission.refusal(self._chain)
            if isinstance(answer, Stop) and not refusal:
                refusal = NoRoom() if self.hold.request.is_tentative else BudgetExceeded(self._stop_run(answer))
            self.abandon()
        if refusal:
            raise refusal
        return False

    def abandon(self) -> None:
        """Stop waiting, and withdraw the hold."""
        with self._admission.lock:
            del self._admission.alarms[self.alarm]
            self._admission.withdraw(self.hold.request)

    def _accept(self, grant: Grant) -> None:
        hold = self.hold
        hold.is_pending, hold.on_cut = False, partial(self._stop_run, grant.if_cut) if grant.if_cut else None
        amounts = {cap: self.claim.amount(cap, grant.output) for cap in HELD_CAPS}
        self._admission.resize(hold, min(grant.output, hold.output_cap), amounts)

    def _is_over(self) -> bool:
        return any(account.is_closed or account.fault for account in self._chain)

    def _is_too_late(self) -> bool:
        """Whether the run's time is up. Another call's denial is no reason: a call that was admitted finishes."""
        stop = self._admission.outermost_stop(self._chain)
        return bool(stop and stop.dimension == "duration") or self._is_over()

    def _is_in_a_holders_way(self) -> bool:
        """Whether it may be waiting for a hold whose own call waits for the room that this has in the run."""
        owners = _owners_of_granted(self._admission)
        holders = (it for it in self._admission.waiting if not owners.isdisjoint(it.waiters))
        is_in_the_way = any(not it.short_at().isdisjoint(self._chain) for it in holders)
        return is_in_the_way and owners.isdisjoint(self.hold.request.waiters)


def _claim_on_tenant(hold: Hold) -> Claim:
    """Return what to ask of the quota, which can only lower what the run allows."""
    claim = hold.request.claim
    if not claim.is_unbounded:
        return replace(claim, most_output=hold.output_cap)
    return replace(claim, fixed_cost=0, cost_per_output=1, most_output=claim.fixed_cost)  # Its "output" is picodollars.


def _owners_of_granted(admission: Admission) -> set[Hashable]:
    return {owner for hold in admission.holds if not hold.is_pending for owner in hold.request.owners}
