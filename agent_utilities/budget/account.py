"""One budget's caps and running totals. The ledger does the locking."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from agent_utilities.budget.claim import HELD, Bill, to_picos, to_usd
from agent_utilities.budget.pace import Pace
from agent_utilities.budget.tenant import QuotaProtocol
from agent_utilities.models.stop import Amount, Cap, Stop
from agent_utilities.models.usage import ExecutionBudget, Usage


@dataclass(eq=False, slots=True)
class Account:
    caps: dict[Cap, int]
    """Only the caps that apply. Time is kept apart, as a deadline."""
    seconds: float | None
    opened_at: float
    step_id: str | None
    ended_at: float | None = None
    spent: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    held: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    sharers: int = 0
    """Steps and delegates that are drawing on it now."""
    stop: Stop | None = None
    is_closed: bool = False
    fault: str | None = None
    """Why the run's record cannot be written."""
    pace: Pace | None = None
    tenant: QuotaProtocol | None = None
    carried: Mapping[str, int] | None = None
    seconds_carried: float = 0
    """The part of `spent`, and of its time, that came before this worker."""
    set_aside: dict[Cap, int] = field(default_factory=dict)
    seconds_set_aside: float = 0
    """For the wrap-up. `caps` and `seconds` are less these."""

    @classmethod
    def open(cls, budget: ExecutionBudget | None, now: float, step_id: str | None) -> "Account":
        if budget is None:
            return cls({}, None, now, step_id)
        caps: dict[Cap, int | None] = {
            "node_transitions": budget.max_node_transitions,
            "tool_calls": budget.max_tool_calls,
            "model_requests": budget.max_model_requests,
            "external_attempts": budget.max_external_attempts,
            "side_effects": budget.max_side_effects,
            "total_tokens": budget.max_total_tokens,
            "cost_usd": None if budget.max_cost_usd is None else to_picos(budget.max_cost_usd),
        }
        applied = {cap: limit for cap, limit in caps.items() if limit is not None}
        return cls(applied, budget.max_duration_seconds, now, step_id)

    def unspent(self, cap: Cap) -> int:
        return self.caps[cap] - self.spent[cap]

    def free(self, cap: Cap) -> int:
        return self.unspent(cap) - self.held[cap]

    def fair_share(self, cap: Cap) -> int:
        return min(self.unspent(cap) // (self.sharers or 1), self.free(cap))

    def charge(self, bill: Bill) -> None:
        self.spent["input_tokens"] += bill.input_tokens
        self.spent["output_tokens"] += bill.output_tokens
        self.spent["total_tokens"] += bill.tokens
        self.spent["cost_usd"] += bill.cost
        self.spent["estimated_cost_usd"] += bill.estimated_cost
        self.spent["overage_cost_usd"] += bill.overage

    def carry_over(self, used: Mapping[str, int], seconds: float | None, stop: Stop | None, now: float) -> None:
        self.carried = dict(used)
        for name, amount in used.items():
            self.spent[name] += amount
        if seconds is not None:
            self.opened_at, self.seconds_carried = now - seconds, seconds
        if stop:
            self.stop_on(stop, now)
        for cap in HELD:
            if cap in self.caps and self.unspent(cap) < 0:
                self.trip(cap, 0, now)

    def keep_back(self, amounts: Mapping[Cap, int], seconds: float) -> None:
        self.set_aside = {cap: amount for cap, amount in amounts.items() if cap in self.caps}
        self.caps = {cap: limit - self.set_aside.get(cap, 0) for cap, limit in self.caps.items()}
        if self.seconds is not None:
            self.seconds_set_aside, self.seconds = seconds, self.seconds - seconds

    def reopened(self) -> "Account":
        """Another account on the same totals, which has what was kept back too."""
        self.caps = {cap: limit + self.set_aside.get(cap, 0) for cap, limit in self.caps.items()}
        seconds = None if self.seconds is None else self.seconds + self.seconds_set_aside
        anew = replace(self, seconds=seconds, ended_at=None, stop=None, is_closed=False, sharers=0)
        return replace(anew, set_aside={}, seconds_set_aside=0)

    def trip(self, cap: Cap, needed: float, now: float, *, held: int = 0, note: str = "") -> Stop:
        """Stop for good. Only the first reason is kept."""
        if self.stop is None:
            amounts: list[Amount]
            if cap == "duration":
                aside = self.seconds_set_aside
                amounts = [(self.seconds or 0) + aside, now - self.opened_at, needed, 0, aside]
            else:
                aside = self.set_aside.get(cap, 0)
                whole = [self.caps[cap] + aside, self.spent[cap], int(needed), held, aside]
                amounts = [to_usd(amount) if cap == "cost_usd" else amount for amount in whole]
            limit, used, more, in_the_way, spared = amounts
            self.stop = Stop(cap, limit, used, more, now, self.step_id, in_the_way, note, set_aside=spared)
        return self.stop

    def stop_on(self, stop: Stop, now: float) -> Stop:
        """For a stop that was made elsewhere, by another clock."""
        self.stop = self.stop or replace(stop, at=now)
        return self.stop

    def usage(self, now: float, *, only_here: bool) -> Usage:
        amounts, seconds = dict(self.spent), (now if self.ended_at is None else self.ended_at) - self.opened_at
        if only_here and self.carried is not None:
            seconds -= self.seconds_carried
            for name, amount in self.carried.items():
                amounts[name] -= amount
        if held := self.held.get("cost_usd"):
            amounts["reserved_cost_usd"] = held
        return usage_of(amounts, seconds)


def usage_of(amounts: Mapping[str, int], seconds: float = 0) -> Usage:
    """`amounts` go by its fields, with money in picodollars."""
    values: dict[str, Any] = {"duration_seconds": seconds}
    for name, amount in amounts.items():
        values[name] = to_usd(amount) if name.endswith("_usd") else amount
    return Usage.model_validate(values)
