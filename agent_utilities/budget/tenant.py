"""The rules of a tenant's quota. They are those of `admission.py`, for calls that share nothing but a store.

A call that its run has admitted asks its tenant next. It is

- denied if its least worst case does not fit what is unspent;
- granted if it fits what is free, with a lower output cap if need be;
- otherwise kept waiting, in order.

Every process works out the answers for the whole queue, and acts on those for its own calls.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from agent_utilities.budget.claim import USEFUL_OUTPUT, Bill, Claim, HeldCap, to_usd
from agent_utilities.models.stop import QuotaWindow, Stop

Room = Mapping[HeldCap, int]


@dataclass(frozen=True, slots=True)
class Ask:
    id: str
    claim: Claim
    is_holder: bool = False
    """It is inside a hold, so those ahead of it may be waiting for it."""
    stuck: Collection[str] = ()
    """The ids of its run's holds that cannot be settled while the calls inside them wait."""


@dataclass(frozen=True, slots=True)
class Grant:
    output: int
    if_cut: Stop | None = None
    """If the quota lowered the output cap, the stop for a reply that needs more."""


QuotaAnswer = Grant | Stop
OnAnswer = Callable[[QuotaAnswer | None], None]
"""It gets None each time that the call is told to wait."""


class QuotaProtocol(Protocol):
    """A run's tenant, as its ledger needs it. Neither method waits."""

    def ask(self, hold_id: int, claim: Claim, on_answer: OnAnswer) -> None: ...

    def settle(self, hold_id: int, bill: Bill) -> None:
        """It also takes back an ask that has had no answer."""

    def id_of(self, hold_id: int) -> str:
        """Among all the tenant's holds."""


@dataclass
class Standing:
    """Of a tenant, in the current window."""

    window: QuotaWindow
    caps: Room
    spent: Room
    held: Room
    unspent: Room = field(init=False)
    free: dict[HeldCap, int] = field(init=False)

    def __post_init__(self) -> None:
        self.unspent = {cap: limit - self.spent[cap] for cap, limit in self.caps.items()}
        self.free = {cap: room - self.held[cap] for cap, room in self.unspent.items()}

    def has_room_for_all(self, asks: Sequence[Ask]) -> bool:
        return all(
            sum(it.claim.amount(cap, it.claim.most_output) for it in asks) <= room for cap, room in self.free.items()
        )

    def answers(self, queue: Sequence[Ask], holds: Collection[str]) -> Iterator[tuple[Ask, QuotaAnswer]]:
        """For all who can be answered, given the ids of the open `holds`."""
        waiting: list[Ask] = []
        for ask in queue:
            claim, most = ask.claim, _output_within(ask.claim, self.unspent)
            if most < claim.least_output:
                yield ask, self._stop(claim, claim.least_output, self.unspent)
                continue
            fits = _output_within(claim, self.free)
            output = most if claim.takes_all_room else min(most, max(fits, USEFUL_OUTPUT, claim.least_output))
            if fits >= output and (ask.is_holder or not waiting):
                yield ask, self._grant(claim, output)
            else:
                waiting.append(ask)
        stuck = {id for ask in queue for id in ask.stuck}
        holders = [it for it in waiting if it.is_holder]
        if holders and len(waiting) == len(queue) and stuck.issuperset(holds):
            yield self._break_deadlock(holders)

    def grant_of(self, claim: Claim, output: int) -> Grant:
        return Grant(output, self._stop(claim, output + 1, self.unspent) if output < claim.most_output else None)

    def _break_deadlock(self, holders: list[Ask]) -> tuple[Ask, QuotaAnswer]:
        for ask in holders:
            if (output := _output_within(ask.claim, self.free)) >= ask.claim.least_output:
                return ask, self._grant(ask.claim, output)
        return holders[0], self._stop(holders[0].claim, holders[0].claim.least_output, self.free)

    def _grant(self, claim: Claim, output: int) -> Grant:
        for cap in self.caps:
            self.free[cap] -= claim.amount(cap, output)
        return self.grant_of(claim, output)

    def _stop(self, claim: Claim, output: int, room: Room) -> Stop:
        cap = min(self.caps, key=lambda cap: claim.output_within(cap, room[cap]))
        whole = self.caps[cap], self.spent[cap], claim.amount(cap, output), self.unspent[cap] - room[cap]
        limit, used, needed, held = (to_usd(it) if cap == "cost_usd" else it for it in whole)
        return Stop("tenant_quota", limit, used, needed, 0, None, held, claim.note, quota=(cap, self.window))


def _output_within(claim: Claim, room: Room) -> int:
    return min(claim.output_within(cap, amount) for cap, amount in room.items())
