"""The rule by which a call is admitted, kept waiting or denied. A run's ledger and a tenant's quota share it.

A call draws on a chain of accounts: its step's, its run's, and those of any runs above. It is

- denied if its least worst case does not fit what is *unspent* in each, since waiting cannot help;
- admitted if it fits what is *free*, which is unspent less what other calls hold;
- otherwise kept waiting, in order, until those holds are settled.

A hold can itself be waiting: a `spend` block with a model call inside. When all the holds in a call's way are
like that, one such call goes on with what is free, or is denied. So nothing deadlocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from agent_utilities.budget.account import Account
from agent_utilities.budget.claim import USEFUL_OUTPUT, Claim
from agent_utilities.models.caps import HELD_CAPS, HeldCap
from agent_utilities.models.stop import Stop

Chain = tuple[Account, ...]
"""The accounts that a call draws on, innermost first."""
Room = Callable[[Account, HeldCap], int]
"""A measure of what an account has left, such as `Account.unspent` or `Account.free`."""


@dataclass(eq=False, slots=True)
class Demand:
    """A claim on a chain of accounts."""

    chain: Chain
    claim: Claim
    limits: list[tuple[Account, HeldCap]] = field(init=False)

    def __post_init__(self) -> None:
        self.limits = [(account, cap) for account in self.chain for cap in HELD_CAPS if cap in account.caps]

    def output_within(self, room: Room) -> int:
        """Return the largest output cap that fits `room` in every account."""
        output = self.claim.most_output
        for account, cap in self.limits:
            output = min(output, self.claim.output_within(cap, room(account, cap)))
        return output

    def can_ever_fit(self) -> bool:
        """Whether it fits once the calls in flight are out of the way, should they cost nothing."""
        return self.output_within(Account.unspent) >= self.claim.least_output

    def output_cap(self) -> int:
        """Return the output cap to grant: a fair share, but a useful amount if the budget has that much."""
        most = self.output_within(Account.unspent)
        if self.claim.takes_all_room:
            return most
        share, useful = self.output_within(Account.fair_share), max(self.claim.useful_output, self.claim.least_output)
        # A cap this small may cut the reply, which wastes all of it. So it is no larger than is known to be useful.
        return min(most, useful if share < min(most, USEFUL_OUTPUT) else max(share, useful))

    def short_at(self) -> set[Account]:
        """Return the accounts at which other calls' holds are in its way."""
        output = self.output_cap()
        return {account for account, cap in self.limits if self.claim.amount(cap, output) > account.free(cap)}

    def shortfall(self, room: Room, output: int, now: float) -> tuple[Account, Stop]:
        """Describe the innermost cap with too little `room` for `output`, so that no more is stopped than must be."""
        claim = self.claim

        def output_under(limit: tuple[Account, HeldCap]) -> int:
            fitting = claim.output_within(limit[1], room(*limit))
            return fitting if fitting >= claim.least_output else -1

        account, cap = min(self.limits, key=output_under)
        held = account.unspent(cap) - room(account, cap)
        return account, account.shortfall(cap, claim.amount(cap, output), now, held=held, note=claim.note)


DemandT = TypeVar("DemandT", bound=Demand)


class HoldQueue(ABC, Generic[DemandT]):
    """Answers the demands that wait, in order. A subclass knows the holds, and acts on each answer."""

    def __init__(self) -> None:
        self.waiting: list[DemandT] = []

    @abstractmethod
    def admit(self, demand: DemandT, output: int) -> None:
        """Hold the demand's worst case at this output cap, and take it off the queue."""

    @abstractmethod
    def deny(self, demand: DemandT, room: Room) -> None:
        """Deny the demand for its lack of `room`, and take it off the queue."""

    @abstractmethod
    def is_inside_a_hold(self, demand: DemandT) -> bool:
        """Whether an open hold cannot be settled until the demand is answered."""

    @abstractmethod
    def are_all_stuck(self, accounts: Collection[Account], blocked: Collection[DemandT]) -> bool:
        """Whether every hold on these accounts waits for one of the `blocked` demands."""

    def turn_away(self, demand: DemandT) -> bool:
        """Deny the demand if waiting cannot help it, and return whether it was denied."""
        if demand.can_ever_fit():
            return False
        self.deny(demand, Account.unspent)
        return True

    def answer_all(self) -> None:
        """Admit or deny every waiting demand that need wait no longer."""
        while self.waiting and self._answer_one():
            pass

    def _answer_one(self) -> bool:
        queued_at: set[Account] = set()
        blocked: dict[DemandT, set[Account]] = {}
        for demand in self.waiting:
            if self.turn_away(demand):
                return True
            short = demand.short_at()
            if not short and queued_at.isdisjoint(demand.chain):
                self.admit(demand, demand.output_cap())
                return True
            if self.is_inside_a_hold(demand):
                if not short:  # It skips the queue: those ahead may be waiting for it.
                    self.admit(demand, demand.output_cap())
                    return True
                blocked[demand] = short
            queued_at |= short
        return self._break_deadlock(blocked)

    def _break_deadlock(self, blocked: dict[DemandT, set[Account]]) -> bool:
        stuck = [demand for demand, short in blocked.items() if self.are_all_stuck(short, blocked)]
        for demand in stuck:
            output = min(demand.output_within(Account.free), demand.output_cap())
            if output >= demand.claim.least_output:
                self.admit(demand, output)
                return True
        if stuck:
            self.deny(stuck[0], Account.free)
        return bool(stuck)
