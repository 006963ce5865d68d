"""One budget's caps and running totals. The ledger does the locking."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal

from agent_utilities.budget.claim import HELD, Bill
from agent_utilities.budget.money import to_picos, to_usd
from agent_utilities.budget.tenant import Backstop
from agent_utilities.models.stop import Amount, Cap, Stop
from agent_utilities.models.usage import ExecutionBudget, Usage

Next = Literal["step", "hold", "tool", "call"]
Pace = Callable[[Next, tuple[object, ...]], Future[None] | None]
"""Given a call and what it is inside, what it must wait for: a reader that is behind, or a worker that is leaving."""


class Parking(Future[None]):
    """A wait that only the end of the run cancels, so that no timeout of the caller's can see it."""


@dataclass(eq=False, slots=True)
class Account:
    caps: dict[Cap, int]
    """Only the caps that apply. Time is kept apart, as a deadline."""
    seconds: float | None
    opened_at: float
    step_id: str | None
    ended_at: float | None = None
    spent: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    held: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    sharers: int = 0
    """Steps and delegates that are drawing on it now."""
    stop: Stop | None = None
    is_closed: bool = False
    fault: str | None = None
    """Why the run's record cannot be written."""
    pace: Pace | None = None
    tenant: Backstop | None = None
    carried: dict[str, int] = field(default_factory=dict)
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


def usage_of(accounts: list[Account], now: float, *, only_here: bool) -> Usage:
    spent: Counter[str] = Counter()
    for account in accounts:
        spent.update(account.spent)
        if only_here and account.carried:
            spent.subtract(account.carried)
    return Usage.model_validate(
        {name: to_usd(amount) if name.endswith("_usd") else amount for name, amount in spent.items()}
        | {
            "reserved_cost_usd": to_usd(sum(account.held["cost_usd"] for account in accounts)),
            "duration_seconds": sum(
                (it.ended_at or now) - it.opened_at - only_here * it.seconds_carried for it in accounts
            ),
        }
    )
