"""One budget's caps and running totals. The ledger does the locking."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from agent_utilities.budget.claim import Bill, from_units, to_units
from agent_utilities.models.caps import CAPS, HELD_CAPS, Amount, Cap
from agent_utilities.models.stop import Stop
from agent_utilities.models.usage import ExecutionBudget, Usage, limit_of


@dataclass(eq=False, slots=True)
class Account:
    """One budget's caps, and what has been spent and held against them. Money is in picodollars."""

    caps: dict[Cap, int]
    """The limit of each cap that applies. Time is kept apart, as a deadline."""
    seconds: float | None
    opened_at: float
    step_id: str | None
    ended_at: float | None = None
    spent: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    held: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    sharers: int = 0
    """How many steps and delegates are drawing on the account now."""
    has_a_share: bool = True
    """Whether it is one of the sharers of the accounts above."""
    stop: Stop | None = None
    is_closed: bool = False
    fault: str | None = None
    """Why the run's record cannot be written."""
    carried: Mapping[str, int] | None = None
    """The part of `spent` that came before this worker."""
    seconds_carried: float = 0
    """The part of the account's time that came before this worker."""
    set_aside: dict[Cap, int] = field(default_factory=dict)
    """The amounts that are kept for the wrap-up. `caps` is less these."""
    seconds_set_aside: float = 0
    """The time that is kept for the wrap-up. `seconds` is less this."""

    @classmethod
    def open(cls, budget: ExecutionBudget | None, now: float, step_id: str | None) -> "Account":
        """Open an account with the caps of `budget`, or with none."""
        if budget is None:
            return cls({}, None, now, step_id)
        limits = {cap: limit_of(budget, cap) for cap in CAPS if cap != "duration"}
        caps: dict[Cap, int] = {cap: to_units(cap, limit) for cap, limit in limits.items() if limit is not None}
        return cls(caps, budget.max_duration_seconds, now, step_id)

    def unspent(self, cap: Cap) -> int:
        """Return the cap less what is spent, whatever is held."""
        return self.caps[cap] - self.spent[cap]

    def free(self, cap: Cap) -> int:
        """Return what is neither spent nor held."""
        return self.unspent(cap) - self.held[cap]

    def fair_share(self, cap: Cap) -> int:
        """Return one sharer's equal part of what is unspent, but no more than is free."""
        return min(self.unspent(cap) // (self.sharers or 1), self.free(cap))

    def charge(self, bill: Bill) -> None:
        self.spent["input_tokens"] += bill.input_tokens
        self.spent["cache_read_tokens"] += bill.cache_read_tokens
        self.spent["cache_write_tokens"] += bill.cache_write_tokens
        self.spent["output_tokens"] += bill.output_tokens
        self.spent["total_tokens"] += bill.tokens
        self.spent["cost_usd"] += bill.cost
        self.spent["estimated_cost_usd"] += bill.estimated_cost
        self.spent["overage_cost_usd"] += bill.overage

    def carry_over(self, used: Mapping[str, int], seconds: float | None, stop: Stop | None, now: float) -> None:
        """Add what was used on earlier workers, and stop the account if it had stopped or is overdrawn."""
        self.carried = dict(used)
        for name, amount in used.items():
            self.spent[name] += amount
        if seconds is not None:
            self.opened_at, self.seconds_carried = now - seconds, seconds
        if stop:
            self.stop_on(stop, now)
        for cap in HELD_CAPS:
            if cap in self.caps and self.unspent(cap) < 0:
                self.trip(cap, 0, now)

    def keep_back(self, amounts: Mapping[Cap, int], seconds: float) -> None:
        """Lower the caps and the time by what is set aside for the wrap-up."""
        self.set_aside = {cap: amount for cap, amount in amounts.items() if cap in self.caps}
        self.caps = {cap: limit - self.set_aside.get(cap, 0) for cap, limit in self.caps.items()}
        if self.seconds is not None:
            self.seconds_set_aside, self.seconds = seconds, self.seconds - seconds

    def reopened(self) -> "Account":
        """Return another account on the same totals, which also has what was kept back."""
        self.caps = {cap: limit + self.set_aside.get(cap, 0) for cap, limit in self.caps.items()}
        seconds = None if self.seconds is None else self.seconds + self.seconds_set_aside
        anew = replace(self, seconds=seconds, ended_at=None, stop=None, is_closed=False, sharers=0)
        return replace(anew, set_aside={}, seconds_set_aside=0)

    def trip(self, cap: Cap, needed: float, now: float, *, held: int = 0, note: str = "") -> Stop:
        """Stop the account for its lack of room in a cap."""
        return self.stop_on(self.shortfall(cap, needed, now, held=held, note=note), now)

    def shortfall(self, cap: Cap, needed: float, now: float, *, held: int = 0, note: str = "") -> Stop:
        """Describe the lack of room for `needed` more of a cap, without stopping anything."""
        amounts: list[Amount]
        if cap == "duration":
            aside = self.seconds_set_aside
            amounts = [(self.seconds or 0) + aside, now - self.opened_at, needed, 0, aside]
        else:
            aside = self.set_aside.get(cap, 0)
            amounts = [
                from_units(cap, it) for it in (self.caps[cap] + aside, self.spent[cap], int(needed), held, aside)
            ]
        limit, used, more, in_the_way, spared = amounts
        return Stop(cap, limit, used, more, now, self.step_id, in_the_way, note, set_aside=spared)

    def stop_on(self, stop: Stop, now: float) -> Stop:
        """Stop the account for good, as of `now`. Only the first reason is kept."""
        self.stop = self.stop or replace(stop, at=now)
        return self.stop

    def usage(self, now: float, *, only_here: bool) -> Usage:
        """Return what has been used by `now`. `only_here` leaves out what a takeover carried over."""
        amounts, seconds = dict(self.spent), (now if self.ended_at is None else self.ended_at) - self.opened_at
        if only_here and self.carried is not None:
            seconds -= self.seconds_carried
            for name, amount in self.carried.items():
                amounts[name] -= amount
        if held := self.held.get("cost_usd"):
            amounts["reserved_cost_usd"] = held
        return usage_of(amounts, seconds)


def usage_of(amounts: Mapping[str, int], seconds: float = 0) -> Usage:
    """Make a `Usage` from amounts in an account's units, keyed by the names of its fields."""
    values: dict[str, Amount] = {"duration_seconds": seconds}
    for name, units in amounts.items():
        values[name] = from_units(name, units)
    return Usage.model_validate(values)
