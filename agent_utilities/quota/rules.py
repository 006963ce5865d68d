"""A tenant's totals, its holds and the queue for them, as one transaction changes them."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, cast, get_args

from agent_utilities.budget.account import Account
from agent_utilities.budget.claim import Bill, Claim, from_units, to_picos, to_usd
from agent_utilities.budget.queue import Demand, HoldQueue, Room
from agent_utilities.models.caps import HELD_CAPS, Cap, HeldCap, show
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.stop import QuotaWindow, Stop
from agent_utilities.quota.terms import Adjustment, Correction, Per, Quota, QuotaTerms, window_at
from agent_utilities.store.sql.outages import SECONDS_TO_COME_BACK

Amounts = Mapping[HeldCap, int]


@dataclass(frozen=True, slots=True)
class Ask:
    """A request for room in a tenant's quota, for a call that its own run has admitted."""

    id: str
    claim: Claim
    is_holder: bool = False
    """Whether the call is inside a hold, so that those ahead of it may be waiting for it."""
    stuck: Collection[str] = ()
    """The ids of its run's holds that cannot be settled while the calls inside them wait."""


@dataclass(frozen=True, slots=True)
class Grant:
    """A quota's yes, with the output cap that it allows."""

    output: int
    if_cut: Stop | None = None
    """The stop for a reply that needs more, if the quota lowered the output cap."""


QuotaAnswer = Grant | Stop


@dataclass
class TenantTotals:
    """A tenant's row of `quotas`: its terms, what it has spent in each kind of window, and what it holds."""

    tenant: str
    terms: QuotaTerms
    began: dict[Per, float] = field(default_factory=dict)
    spent: dict[Per, dict[str, int]] = field(default_factory=dict)
    """The tokens and picodollars spent in each window, and the part of the money that is estimated."""
    held: dict[HeldCap, int] = field(default_factory=lambda: dict.fromkeys(HELD_CAPS, 0))
    """The amounts held for calls in flight. Whenever they were made, holds count against the current window."""
    has_queue: bool = False

    @classmethod
    def of(cls, row: tuple[str, str, str], now: float) -> Self:
        """Decode a row of `quotas`, with its windows moved on to `now`."""
        tenant, terms, totals = row
        return cls(tenant, QuotaTerms(**json.loads(terms)), **json.loads(totals)).moved_on_to(now)

    @property
    def row(self) -> tuple[str, str, str]:
        """These totals as a row of `quotas`."""
        totals = {name: it for name, it in vars(self).items() if name not in ("tenant", "terms")}
        return self.tenant, self.terms.model_dump_json(), json.dumps(totals)

    def moved_on_to(self, now: float) -> Self:
        """Start afresh each window that has ended by `now`, and return these same totals."""
        for per in get_args(Per):
            if (began := window_at(per, now)[0]) > self.began.get(per, -1):  # A clock that steps back refills nothing.
                self.began[per], self.spent[per] = began, dict.fromkeys((*HELD_CAPS, "estimated"), 0)
        return self

    def hold(self, amounts: Amounts, times: int = 1) -> None:
        """Add amounts to what is held, or release them with `times=-1`."""
        for cap, amount in amounts.items():
            self.held[cap] += times * amount

    def charge(self, amounts: Amounts, estimated: int, *, as_of: float | None = None, times: int = 1) -> None:
        """Add amounts to what is spent, or refund them with `times=-1`. A window that began after `as_of` is spared."""
        for per, spent in self.spent.items():
            if as_of is None or as_of >= self.began[per]:
                for name, amount in (*amounts.items(), ("estimated", estimated)):
                    spent[name] = max(spent[name] + times * amount, 0)

    def correct(self, correction: Correction) -> None:
        """Apply a correction to every window. What is given back comes first from the part that was estimated."""
        amounts: Amounts = {"cost_usd": to_picos(correction.cost_usd), "total_tokens": correction.total_tokens}
        for cap, amount in amounts.items():
            if -amount > (spent := self.spent[self.terms.per][cap]):
                raise ConfigurationError(
                    f"{cap}={getattr(correction, cap)} would give back more than the "
                    f"{show(cap, from_units(cap, spent))} that {self.tenant!r} has used in its current window. To give "
                    "it more room, raise its quota."
                )
        self.charge(amounts, min(amounts["cost_usd"], 0))

    @property
    def window(self) -> QuotaWindow:
        """The current window of the kind that the terms limit."""
        per = self.terms.per
        return QuotaWindow(self.tenant, per, window_at(per, self.began[per])[1])

    def account(self) -> Account:
        """Copy the current window's caps and totals to an account, for the ledger's rule to judge."""
        account = Account({"cost_usd": to_picos(self.terms.max_cost_usd)}, None, 0, None)
        if self.terms.max_total_tokens is not None:
            account.caps["total_tokens"] = self.terms.max_total_tokens
        for cap in HELD_CAPS:
            account.spent[cap], account.held[cap] = self.spent[self.terms.per][cap], self.held[cap]
        return account

    def has_room_for_all(self, asks: Sequence[Ask]) -> bool:
        """Whether every ask can have all that it wants, so that their order makes no difference."""
        account = self.account()
        wanted = {cap: sum(it.claim.amount(cap, it.claim.most_output) for it in asks) for cap in HELD_CAPS}
        return all(amount <= account.free(cap) for cap, amount in wanted.items() if cap in account.caps)

    def as_quota(self, adjustments: list[Adjustment]) -> Quota:
        spent = self.spent[self.terms.per]
        return Quota(
            **dict(self.terms) | asdict(self.window),
            cost_usd=to_usd(spent["cost_usd"]),
            estimated_cost_usd=to_usd(spent["estimated"]),
            reserved_cost_usd=to_usd(self.held["cost_usd"]),
            total_tokens=spent["total_tokens"],
            reserved_tokens=self.held["total_tokens"],
            adjustments=adjustments,
        )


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
    """A row of `holds`: an ask that waits, a hold that was granted, or one charged after its run's lease lapsed."""

    id: str
    tenant: str
    run_id: str
    holder: str
    since: float
    ask: Ask | None = None
    """The ask, while it waits. None once it is granted."""
    output: int = 0
    amounts: dict[HeldCap, int] = field(default_factory=dict)
    missed_at: float | None = None
    """When its run's lease was first seen to have lapsed."""
    charged_at: float | None = None
    """When its run's lease lapsed. The row stays, in case the run was only paused and comes back with the bill."""

    @classmethod
    def of(cls, *columns: Any) -> Self:
        """Decode a row of `holds`."""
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
        """Whether the hold has been granted, and not charged."""
        return self.ask is None and self.charged_at is None


class Holds:
    """A tenant's holds and totals, as one transaction changes them.

    Each method can be repeated to no effect, as it is after a commit whose answer was lost.
    """

    def __init__(self, totals: TenantTotals, rows: Sequence[HoldRow], now: float) -> None:
        self.totals, self.rows, self._now = totals, {row.id: row for row in rows}, now

    def settle(self, id: str, bill: Bill) -> None:
        """Replace a hold, or the charge that was assumed for it, with its bill. An ask that still waits is dropped."""
        row = self.rows.pop(id, None)
        if row is None or row.ask:
            return
        if row.charged_at is None:
            self.totals.hold(row.amounts, -1)
        else:
            self.totals.charge(row.amounts, row.amounts["cost_usd"], as_of=row.charged_at, times=-1)
        amounts: Amounts = {"cost_usd": bill.cost, "total_tokens": bill.tokens}
        self.totals.charge(amounts, bill.estimated_cost, as_of=row.charged_at)

    def charge_the_dead(self, leases: Mapping[str, float | None], *, at_once: bool = False) -> None:
        """Charge in full the holds of runs whose leases have lapsed, since unknown is not free, and drop their asks.

        `leases` are by holder, with None for one that has lost its run.
        """
        for id, row in list(self.rows.items()):
            lease = leases[row.holder]
            if lease is not None and lease >= self._now:
                continue
            if row.is_open and lease is not None and not at_once:
                if row.missed_at is None or row.missed_at < lease:
                    self.rows[id] = replace(row, missed_at=self._now)
                    continue
                if self._now < row.missed_at + SECONDS_TO_COME_BACK:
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
                    yield ask.id, _QuotaQueue(self.totals, [], []).grant(ask.claim, row.output)

        queue = [row.ask for row in sorted(self.rows.values(), key=lambda row: row.since) if row.ask]
        open_ids = [id for id, row in self.rows.items() if row.is_open]
        for ask, answer in _QuotaQueue(self.totals, queue, open_ids).answers():
            if ask.id in ours:
                row = self.rows.pop(ask.id)
                if isinstance(answer, Grant):
                    amounts = {cap: ask.claim.amount(cap, answer.output) for cap in HELD_CAPS}
                    self.rows[ask.id] = replace(row, since=self._now, ask=None, output=answer.output, amounts=amounts)
                    self.totals.hold(amounts)
                yield ask.id, answer
        self.totals.has_queue = any(row.ask for row in self.rows.values())


@dataclass(eq=False, slots=True)
class _QueuedAsk(Demand):
    """An ask as a demand in the queue for holds."""

    ask: Ask

    def output_cap(self) -> int:
        """Return the output cap to grant, which is the claim's smaller one if the quota has room for two tries."""
        claim, most = self.claim, Demand.output_cap(self)
        has_two = all(claim.amount_of_two_tries(cap, claim.first_output) <= it.free(cap) for it, cap in self.limits)
        return min(most, claim.first_output) if claim.first_output and has_two else most


class _QuotaQueue(HoldQueue[_QueuedAsk]):
    """Applies the ledger's rule to a tenant's whole queue. Every process does so, and acts on its own answers."""

    def __init__(self, totals: TenantTotals, asks: Sequence[Ask], open_holds: Collection[str]) -> None:
        super().__init__()
        self._account, self._window = totals.account(), totals.window
        self.waiting = [_QueuedAsk((self._account,), ask.claim, ask) for ask in asks]
        self._are_stuck = {id for ask in asks for id in ask.stuck}.issuperset(open_holds)
        self._answers: list[tuple[Ask, QuotaAnswer]] = []

    def answers(self) -> list[tuple[Ask, QuotaAnswer]]:
        """Answer all who can be answered."""
        self.answer_all()
        return self._answers

    def grant(self, claim: Claim, output: int) -> Grant:
        """Allow a claim this output cap."""
        is_lowered = output < claim.most_output and output != claim.first_output
        return Grant(output, self._stop(claim, Account.unspent, output + 1) if is_lowered else None)

    def admit(self, demand: _QueuedAsk, output: int) -> None:
        for cap in HELD_CAPS:
            self._account.held[cap] += demand.claim.amount(cap, output)
        self._answer(demand, self.grant(demand.claim, output))

    def deny(self, demand: _QueuedAsk, room: Room) -> None:
        self._answer(demand, self._stop(demand.claim, room, demand.claim.least_output))

    def is_inside_a_hold(self, demand: _QueuedAsk) -> bool:
        return demand.ask.is_holder

    def are_all_stuck(self, accounts: Collection[Account], blocked: Collection[_QueuedAsk]) -> bool:
        return self._are_stuck and not self._answers  # An answer lets some run go on, which may settle a hold.

    def _answer(self, demand: _QueuedAsk, answer: QuotaAnswer) -> None:
        self.waiting.remove(demand)
        self._answers.append((demand.ask, answer))

    def _stop(self, claim: Claim, room: Room, output: int) -> Stop:
        demand = Demand((self._account,), claim)
        demand.limits.sort(key=lambda it: it[1] != "cost_usd")  # Of two caps that are as short, name the money.
        _, stop = demand.shortfall(room, output, 0)
        return replace(stop, dimension="tenant_quota", quota=(cast(Cap, stop.dimension), self._window))
