"""One live run's asks and bills, on their way between its ledger and its tenant's quota."""

import threading
from collections.abc import Callable, Mapping

from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.tenant import Ask, OnAnswer, QuotaAnswer
from agent_utilities.quota.rules import AsksAndBills


class QuotaClient:
    """The ledger calls `ask` and `settle`, and the store's thread the rest."""

    def __init__(self, tenant: str, run_id: str, holder: str, ledger: Ledger, wake: Callable[[bool], None]) -> None:
        """`wake` gets the store's thread to come, and is told whether somebody waits for that."""
        self.tenant = tenant
        self._run_id, self._holder, self._ledger, self._wake = run_id, holder, ledger, wake
        self._lock = threading.Lock()
        self._asks: dict[int, tuple[Claim, OnAnswer]] = {}
        self._bills: dict[str, Bill] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._asks)

    def ask(self, hold_id: int, claim: Claim, on_answer: OnAnswer) -> None:
        with self._lock:
            self._asks[hold_id] = claim, on_answer
        self._wake(True)

    def settle(self, hold_id: int, bill: Bill) -> None:
        with self._lock:
            self._asks.pop(hold_id, None)
            self._bills[self.id_of(hold_id)] = bill
        self._wake(False)

    def outstanding(self) -> AsksAndBills | None:
        if not (self._asks or self._bills):
            return None
        with self._ledger.frozen() as (holders, stuck), self._lock:
            asks = [Ask(self.id_of(id), claim, id in holders, stuck) for id, (claim, _) in self._asks.items()]
            bills = dict(self._bills)
        return AsksAndBills(self.tenant, self._run_id, self._holder, asks, bills) if asks or bills else None

    def deliver(self, sent: AsksAndBills, answers: Mapping[str, QuotaAnswer]) -> None:
        """Give the ledger its answers, once they are committed."""
        with self._lock:
            for id in sent.bills:
                del self._bills[id]
            asked = {ask.id for ask in sent.asks}
            answered = [
                (it[1], answers.get(self.id_of(id))) for id, it in self._asks.items() if self.id_of(id) in asked
            ]
            self._asks = {id: it for id, it in self._asks.items() if self.id_of(id) not in answers}
        for on_answer, answer in answered:
            on_answer(answer)

    def id_of(self, hold_id: int) -> str:
        return f"{self._holder}-{hold_id}"
