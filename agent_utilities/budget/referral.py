"""Takes a hold that its run has admitted on to the run's tenant."""

from concurrent.futures import Future
from dataclasses import replace

from agent_utilities.budget.account import Account
from agent_utilities.budget.admission import Admission, Hold, NoRoom, new_alarm
from agent_utilities.budget.claim import HELD, Claim
from agent_utilities.budget.tenant import Answer, Grant
from agent_utilities.models.errors import BudgetExceeded

_MORE_THAN_ANY_QUOTA = 10**28


class Referral:
    """Enter it, and wait for the future that it gives. On leaving, the hold is the tenant's too, or is withdrawn."""

    def __init__(self, admission: Admission, hold: Hold, backed: Account) -> None:
        self._admission, self._hold, self._backed = admission, hold, backed
        self._claim, self._alarm = _claim_on_tenant(hold), new_alarm()
        self._answer: Answer | None = None

    def __enter__(self) -> Future[None]:
        admission, hold, tenant = self._admission, self._hold, self._backed.tenant
        with admission.lock:
            admission.sleeping[self._alarm] = hold.request.chain  # A stop ends the wait too.
            admission.serve()
            if tenant and not self._alarm.done():
                hold.tenant = tenant
                tenant.ask(hold.id, self._claim, self._hear)
        return self._alarm

    def __exit__(self, _: object, interruption: BaseException | None, __: object) -> None:
        admission, hold, answer = self._admission, self._hold, self._answer
        with admission.lock:
            del admission.sleeping[self._alarm]
            refusal = admission.refusal(hold.request.chain)
            if isinstance(answer, Grant) and not (refusal or interruption):
                self._accept(answer)
                return
            if not (refusal or interruption or isinstance(answer, Grant | None)):
                is_final = not hold.request.is_tentative
                refusal = BudgetExceeded(self._backed.stop_on(answer, admission.clock())) if is_final else NoRoom()
            admission.withdraw(hold.request)
        if refusal and not interruption:
            raise refusal

    def _hear(self, answer: Answer) -> None:
        with self._admission.lock:
            self._answer = answer
            if not self._alarm.done():
                self._alarm.set_result(None)

    def _accept(self, grant: Grant) -> None:
        hold = self._hold
        hold.is_pending, hold.if_cut = False, grant.if_cut
        amounts = {cap: self._claim.amount(cap, grant.output) for cap in HELD}
        self._admission.resize(hold, min(grant.output, hold.output_cap), amounts)


def _claim_on_tenant(hold: Hold) -> Claim:
    """A quota can only lower what the run allows."""
    claim = hold.request.claim
    if not claim.is_unbounded:
        return replace(claim, most_output=hold.output_cap)
    has_cap = any(cap == "cost_usd" for _, cap in hold.request.limits)
    most = claim.fixed_cost if has_cap else _MORE_THAN_ANY_QUOTA
    return replace(claim, fixed_cost=0, cost_per_output=1, most_output=most)  # Its "output" is picodollars.


def stuck_holds(admission: Admission) -> tuple[set[int], set[int]]:
    pending = [hold for hold in admission.holds if hold.is_pending]
    granted = [hold for hold in admission.holds if hold.request.owners and not hold.is_pending]
    owners = {owner for hold in granted for owner in hold.request.owners}
    waiting = {it for request in (*admission.waiting, *(hold.request for hold in pending)) for it in request.within}
    return (
        {hold.id for hold in pending if not owners.isdisjoint(hold.request.within)},
        {hold.id for hold in granted if not waiting.isdisjoint(hold.request.owners)},
    )
