"""A tenant's totals, its holds and the queue for them, as one transaction changes them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, get_args

from agent_utilities.budget.claim import HELD, Bill, Claim, HeldCap, to_picos, to_usd
from agent_utilities.budget.tenant import Ask, Grant, QuotaAnswer, Room, Standing
from agent_utilities.models.stop import QuotaWindow
from agent_utilities.quota.terms import Per, Quota, QuotaTerms, window_at


@dataclass
class TenantTotals:
    tenant: str
    terms: QuotaTerms
    began: dict[Per, float] = field(default_factory=dict)
    spent: dict[Per, dict[str, int]] = field(default_factory=dict)
    """Tokens and picodollars, and the part of those that is estimated."""
    held: dict[HeldCap, int] = field(default_factory=lambda: dict.fromkeys(HELD, 0))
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
        caps: dict[HeldCap, int] = {"cost_usd": to_picos(terms.max_cost_usd)}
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


# After an outage every lease has lapsed, and whoever is back first must not take the others for dead.
_SECONDS_TO_COME_BACK = 3


@dataclass(frozen=True)
class AsksAndBills:
    """The reservations that one run wants of its tenant's quota, and those that it is done with."""

    tenant: str
    run_id: str
    holder: str
    asks: Sequence[Ask]
    bills: Mapping[str, Bill]


@dataclass(frozen=True)
class HoldRow:
    id: str
    tenant: str
    run_id: str
    holder: str
    since: float
    ask: Ask | None = None
    """While it waits."""
    output: int = 0
    amounts: dict[HeldCap, int] = field(default_factory=dict)
    missed_at: float | None = None
    """When its run's lease was first seen to have lapsed."""
    charged_at: float | None = None
    """When its run's lease lapsed. The row stays, in case the run was only paused and comes back with the bill."""

    @classmethod
    def of(cls, *columns: Any) -> Self:
        *keys, data = columns
        fields = json.loads(data)
        if ask := fields.get("ask"):
            fields["ask"] = Ask(**ask | {"claim": Claim(**ask["claim"])})
        return cls(*keys, **fields)

    @property
    def columns(self) -> tuple[str, ...]:
        fields = {"since": self.since, "output": self.output, "amounts": self.amounts, "charged_at": self.charged_at}
        data = json.dumps(fields | {"missed_at": self.missed_at, "ask": self.ask and asdict(self.ask)})
        return self.id, self.tenant, self.run_id, self.holder, data

    @property
    def is_open(self) -> bool:
        return self.ask is None and self.charged_at is None


class Holds:
    """Each method can be repeated to no effect, as it is after a commit whose answer was lost."""

    def __init__(self, totals: TenantTotals, rows: Sequence[HoldRow], now: float) -> None:
        self.totals, self.rows, self._now = totals, {row.id: row for row in rows}, now

    def settle(self, id: str, bill: Bill) -> None:
        row = self.rows.pop(id, None)
        if row is None or row.ask:
            return
        if row.charged_at is None:
            self.totals.hold(row.amounts, -1)
        else:
            self.totals.charge(row.amounts, row.amounts["cost_usd"], as_of=row.charged_at, times=-1)
        amounts: Room = {"cost_usd": bill.cost, "total_tokens": bill.tokens}
        self.totals.charge(amounts, bill.estimated_cost, as_of=row.charged_at)

    def charge_the_dead(self, leases: Mapping[str, float | None], *, at_once: bool = False) -> None:
        """Unknown is not free. `leases` are by holder, with None for one that has lost its run."""
        for id, row in list(self.rows.items()):
            lease = leases[row.holder]
            if lease is not None and lease >= self._now:
                continue
            if row.is_open and lease is not None and not at_once:
                if row.missed_at is None or row.missed_at < lease:
                    self.rows[id] = replace(row, missed_at=self._now)
                    continue
                if self._now < row.missed_at + _SECONDS_TO_COME_BACK:
                    continue
            if row.is_open:
                self.totals.hold(row.amounts, -1)
                self.totals.charge(row.amounts, row.amounts["cost_usd"], as_of=lease or row.since)
                self.rows[id] = replace(row, charged_at=lease or row.since)
            if lease is None or row.ask:
                del self.rows[id]

    def serve(self, outstanding: Sequence[AsksAndBills]) -> Iterator[tuple[str, QuotaAnswer]]:
        """Queue the asks, and answer those of them that can be."""
        ours = set()
        for it in outstanding:
            for ask in it.asks:
                row = self.rows.get(ask.id) or HoldRow(ask.id, it.tenant, it.run_id, it.holder, self._now, ask)
                if row.ask:
                    self.rows[ask.id] = row if row.ask == ask else replace(row, ask=ask)
                    ours.add(ask.id)
                else:
                    yield ask.id, self.totals.standing().grant_of(ask.claim, row.output)

        queue = [row.ask for row in sorted(self.rows.values(), key=lambda row: row.since) if row.ask]
        open_ids = [id for id, row in self.rows.items() if row.is_open]
        for ask, answer in self.totals.standing().answers(queue, open_ids):
            if ask.id in ours:
                row = self.rows.pop(ask.id)
                if isinstance(answer, Grant):
                    amounts = {cap: ask.claim.amount(cap, answer.output) for cap in HELD}
                    self.rows[ask.id] = replace(row, since=self._now, ask=None, output=answer.output, amounts=amounts)
                    self.totals.hold(amounts)
                yield ask.id, answer
        self.totals.has_queue = any(row.ask for row in self.rows.values())
