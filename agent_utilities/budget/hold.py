"""A call's request to the ledger, and the hold that answers it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from agent_utilities.budget.account import Account
from agent_utilities.budget.claim import HELD, USEFUL_OUTPUT, Bill, Claim, HeldCap
from agent_utilities.budget.tenant import QuotaProtocol
from agent_utilities.models.stop import Stop

Chain = tuple[Account, ...]
"""Innermost first."""


class NoRoom(Exception):
    """A tentative request does not fit. Nothing was stopped."""


@dataclass(eq=False, slots=True)
class HoldRequest:
    chain: Chain
    claim: Claim
    owners: tuple[object, ...] = ()
    """The hold cannot be settled while any of these waits."""
    within: tuple[object, ...] = ()
    """The owners that cannot go on until this call does."""
    is_tentative: bool = False
    """The caller may be able to make the claim smaller, so a lack of room is `NoRoom` and stops nothing."""
    is_backed: bool = False
    """Its hold is to be granted by a tenant too."""
    limits: list[tuple[Account, HeldCap]] = field(init=False)
    answer: "Hold | Exception | None" = None
    answered: Future[None] | None = None
    """Made only for a request that has to wait."""

    def __post_init__(self) -> None:
        self.limits = [(account, cap) for account in self.chain for cap in HELD if cap in account.caps]

    def output_within(self, room: Callable[[Account, HeldCap], int]) -> int:
        output = self.claim.most_output
        for account, cap in self.limits:
            output = min(output, self.claim.output_within(cap, room(account, cap)))
        return output

    def output_cap(self) -> int:
        """A fair share, but a useful amount if the budget has that much."""
        most = self.output_within(Account.unspent)
        if self.claim.takes_all_room:
            return most
        return min(most, max(self.output_within(Account.fair_share), USEFUL_OUTPUT, self.claim.least_output))

    def short_at(self) -> set[Account]:
        """The accounts at which other calls' holds are in its way."""
        output = self.output_cap()
        return {account for account, cap in self.limits if self.claim.amount(cap, output) > account.free(cap)}

    def hold(self) -> "Hold":
        if isinstance(self.answer, Exception):
            raise self.answer
        assert self.answer is not None
        return self.answer


@dataclass(eq=False, slots=True)
class Hold:
    request: HoldRequest
    output_cap: int
    amounts: dict[HeldCap, int]
    id: int
    tenant: QuotaProtocol | None = None
    """Once that has been asked for it too."""
    is_pending: bool = False
    """The tenant has yet to grant it, so its call has not left."""
    if_cut: Stop | None = None
    """If the tenant lowered its output cap, the stop for a reply that needs more."""

    def whole_bill(self) -> Bill:
        """Unknown is not free: what a call is charged when nobody reports what it used."""
        claim, cost = self.request.claim, self.amounts["cost_usd"]
        return Bill(claim.input_tokens, self.output_cap * claim.replies, cost, estimated_cost=cost, is_reported=False)
