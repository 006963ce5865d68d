"""Takes a hold that its run has admitted on to the run's tenant."""

from concurrent.futures import Future
from dataclasses import replace

from agent_utilities.budget.account import Account
from agent_utilities.budget.admission import Admission
from agent_utilities.budget.claim import HELD, Claim
from agent_utilities.budget.hold import Hold, NoRoom
from agent_utilities.budget.tenant import Grant, QuotaAnswer
from agent_utilities.budget.threads import new_alarm
from agent_utilities.models.errors import BudgetExceeded
from agent_utilities.models.stop import Stop


class QuotaReservation:
    """Enter it, and wait for the future that it gives. On leaving, the hold is the tenant's too, or is withdrawn."""

    def __init__(self, admission: Admission, hold: Hold, backed: Account) -> None:
        self._admission, self._hold, self._backed = admission, hold, backed
        self._chain, self._claim, self._alarm = hold.request.chain, _claim_on_tenant(hold), new_alarm()
        self._answer: QuotaAnswer | None = None
        self.is_granted = False
        """If it is not, and nothing was raised, it gave way to another call of its run, and has to start again."""

    def __enter__(self) -> Future[None]:
        admission, hold, tenant = self._admission, self._hold, self._backed.tenant
        with admission.lock:
            admission.referred[self._alarm] = self._chain
            admission.serve()
            if tenant and not self._alarm.done():
                hold.tenant = tenant
                tenant.ask(hold.id, self._claim, self._hear)
        return self._alarm

    def __exit__(self, _: object, interruption: BaseException | None, __: object) -> None:
        admission, hold, answer = self._admission, self._hold, self._answer
        with admission.lock:
            del admission.referred[self._alarm]
            if isinstance(answer, Grant) and not (interruption or self._is_too_late()):
                self._accept(answer)
                return
            refusal = admission.refusal(self._chain)
            if isinstance(answer, Stop) and not (refusal or interruption):
                is_final = not hold.request.is_tentative
                refusal = BudgetExceeded(self._backed.stop_on(answer, admission.clock())) if is_final else NoRoom()
            admission.withdraw(hold.request)
        if refusal and not interruption:
            raise refusal

    def _hear(self, answer: QuotaAnswer | None) -> None:
        admission = self._admission
        with admission.lock:
            if not self._alarm.done() and (answer or admission.refusal(self._chain) or self._is_in_a_holders_way()):
                self._answer = answer
                self._alarm.set_result(None)

    def _is_too_late(self) -> bool:
        """Another call's denial is no reason: a call that its run has admitted finishes, unless it has to wait."""
        stop = self._admission.stop_of(self._chain)
        return bool(stop and stop.dimension == "duration") or any(it.is_closed or it.fault for it in self._chain)

    def _is_in_a_holders_way(self) -> bool:
        """It waits for the tenant, perhaps for a hold whose own call waits for the room that this has in the run."""
        admission, owners = self._admission, _owners(self._admission)
        holders = (it for it in admission.waiting if not owners.isdisjoint(it.within))
        is_in_the_way = any(not it.short_at().isdisjoint(self._chain) for it in holders)
        return is_in_the_way and owners.isdisjoint(self._hold.request.within)

    def _accept(self, grant: Grant) -> None:
        hold = self._hold
        hold.is_pending, hold.if_cut, self.is_granted = False, grant.if_cut, True
        amounts = {cap: self._claim.amount(cap, grant.output) for cap in HELD}
        self._admission.resize(hold, min(grant.output, hold.output_cap), amounts)


def _claim_on_tenant(hold: Hold) -> Claim:
    """A quota can only lower what the run allows."""
    claim = hold.request.claim
    if not claim.is_unbounded:
        return replace(claim, most_output=hold.output_cap)
    return replace(claim, fixed_cost=0, cost_per_output=1, most_output=claim.fixed_cost)  # Its "output" is picodollars.


def stuck_holds(admission: Admission) -> tuple[set[int], list[str]]:
    """The pending holds that are inside others; and, as their tenants know them, the holds whose calls are waiting."""
    pending, owners = [hold for hold in admission.holds if hold.is_pending], _owners(admission)
    waiting = {it for request in (*admission.waiting, *(hold.request for hold in pending)) for it in request.within}
    stuck = (it for it in admission.holds if not it.is_pending and not waiting.isdisjoint(it.request.owners))
    return (
        {hold.id for hold in pending if not owners.isdisjoint(hold.request.within)},
        sorted(hold.tenant.id_of(hold.id) for hold in stuck if hold.tenant),
    )


def _owners(admission: Admission) -> set[object]:
    return {owner for hold in admission.holds if not hold.is_pending for owner in hold.request.owners}
