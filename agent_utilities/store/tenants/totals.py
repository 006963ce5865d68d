"""A tenant's running totals. They are kept for every kind of window, so that a quota can change its own."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self, get_args

from agent_utilities.budget.claim import HELD, Held
from agent_utilities.budget.money import to_picos, to_usd
from agent_utilities.budget.tenant import Room, Standing
from agent_utilities.models.quota import Per, Quota, QuotaTerms, window_at
from agent_utilities.models.stop import QuotaWindow


@dataclass
class TenantTotals:
    tenant: str
    terms: QuotaTerms
    began: dict[Per, float] = field(default_factory=dict)
    spent: dict[Per, dict[str, int]] = field(default_factory=dict)
    """Tokens and picodollars, and the part of those that is estimated."""
    held: dict[Held, int] = field(default_factory=lambda: dict.fromkeys(HELD, 0))
    """Whenever they were made, holds count against the current window."""
    has_queue: bool = False

    @classmethod
    def of(cls, row: tuple[str, str, str], now: float) -> Self:
        tenant, terms, totals = row
        return cls(tenant, QuotaTerms(**json.loads(terms)), **json.loads(totals)).moved_on_to(now)

    @property
    def row(self) -> tuple[str, str, str]:
        totals = {name: it for name, it in vars(self).items() if name not in ("tenant", "terms")}
        return self.tenant, self.terms.model_dump_json(), json.dumps(totals)

    def moved_on_to(self, now: float) -> Self:
        for per in get_args(Per):
            if (began := window_at(per, now)[0]) > self.began.get(per, -1):  # A clock that steps back refills nothing.
                self.began[per], self.spent[per] = began, dict.fromkeys((*HELD, "estimated"), 0)
        return self

    def hold(self, amounts: Room, times: int = 1) -> None:
        for cap, amount in amounts.items():
            self.held[cap] += times * amount

    def charge(self, amounts: Room, estimated: int, *, as_of: float | None = None, times: int = 1) -> None:
        """A window that began after `as_of` is spared."""
        for per, spent in self.spent.items():
            if as_of is None or as_of >= self.began[per]:
                for name, amount in (*amounts.items(), ("estimated", estimated)):
                    spent[name] += times * amount

    def standing(self) -> Standing:
        terms, spent = self.terms, self.spent[self.terms.per]
        caps: dict[Held, int] = {"cost_usd": to_picos(terms.max_cost_usd)}
        if terms.max_total_tokens is not None:
            caps["total_tokens"] = terms.max_total_tokens
        window = QuotaWindow(self.tenant, terms.per, window_at(terms.per, self.began[terms.per])[1])
        return Standing(window, caps, {cap: spent[cap] for cap in HELD}, dict(self.held))

    def as_quota(self) -> Quota:
        spent = self.spent[self.terms.per]
        return Quota(
            **dict(self.terms) | asdict(self.standing().window),
            cost_usd=to_usd(spent["cost_usd"]),
            estimated_cost_usd=to_usd(spent["estimated"]),
            reserved_cost_usd=to_usd(self.held["cost_usd"]),
            total_tokens=spent["total_tokens"],
            reserved_tokens=self.held["total_tokens"],
        )
