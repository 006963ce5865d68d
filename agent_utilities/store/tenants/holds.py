"""A tenant's holds and the queue for them, as one transaction changes them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from agent_utilities.budget.claim import HELD, Bill, Claim, Held
from agent_utilities.budget.tenant import Answer, Ask, Grant, Room
from agent_utilities.store.tenants.totals import TenantTotals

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
    amounts: dict[Held, int] = field(default_factory=dict)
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

    def serve(self, outstanding: Sequence[AsksAndBills]) -> Iterator[tuple[str, Answer]]:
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
