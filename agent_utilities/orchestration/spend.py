"""A block that holds money for something other than a model."""

from collections.abc import Awaitable
from dataclasses import replace
from decimal import Decimal
from typing import Self

from pydantic import TypeAdapter, ValidationError

from agent_utilities.budget.admission import Hold
from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.money import to_picos, to_usd
from agent_utilities.budget.threads import running_loop
from agent_utilities.gateway import approvals
from agent_utilities.gateway.actions import Priced
from agent_utilities.metering.scope import Scope, current_scope
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.stop import show
from agent_utilities.models.usage import Usd

_USD = TypeAdapter[Decimal](Usd)


class Spend(Priced):
    """`async with` it, or `with` it in a sync tool or step. Leaving it unsettled charges the whole hold."""

    def __init__(self, scope: Scope, name: str, max_usd: Decimal | float | None) -> None:
        self.max_usd = None if max_usd is None else to_usd(_picos("max_usd", max_usd))
        self._scope, self._ledger = scope, scope.ledger
        self._name = name
        self._holds: list[Hold] = []
        self._outer: Scope | None = None

    def settle(self, usd: Decimal | float) -> None:
        """Book what the action did cost, even if that is more than was held."""
        cost = _picos("The amount", usd)
        self._book(Bill(cost=cost, overage=0 if self.max_usd is None else max(cost - self._held(), 0)))

    def enlarge(self, *, max_usd: Decimal | float) -> Awaitable[None]:
        """Hold `max_usd` in all. It needs approval, and room in the budget."""
        return self._scope.run.session.awaitable_or_result(self._enlarge(to_usd(_picos("max_usd", max_usd))))

    async def __aenter__(self) -> Self:
        if self.max_usd is None:
            await self._hold_all_that_is_left()
        else:
            await self._hold(to_picos(self.max_usd))
        return self._enter()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def __enter__(self) -> Self:
        if running_loop():
            raise RuntimeError("In async code use `async with run.spend(...)`: waiting here would block the run.")
        if self.max_usd is None:
            self._scope.run.session.wait_for(self._hold_all_that_is_left())
        else:
            claim, within = _claim(to_picos(self.max_usd)), self._scope.waiting_here()
            self._holds.append(self._ledger.reserve_in_thread(claim, owners=(self,), within=within))
        return self._enter()

    def __exit__(self, *_: object) -> None:
        current_scope.set(self._outer)
        if self._holds:
            held = self._held()
            self._book(Bill(cost=held, estimated_cost=held, is_reported=False))

    def _enter(self) -> Self:
        self._outer = current_scope.get()
        here = self._outer or self._scope
        current_scope.set(replace(here, within=(*here.within, self)))
        return self

    async def _hold(self, picos: int) -> None:
        was_open = bool(self._holds)
        within = (*self._scope.waiting_here(), *([self] if was_open else []))
        hold = await self._ledger.reserve(_claim(picos), owners=(self,), within=within)
        if was_open and not self._holds:  # The block was settled while this waited.
            self._ledger.settle(hold, Bill())
            self._require_open()
        self._holds.append(hold)

    async def _hold_all_that_is_left(self) -> None:
        least = int(self._ledger.has_cost_cap)
        await self._ask(f"Spend on {self._name!r}, whose cost has no bound", None, least)
        await self._hold(least)  # This waits, should other calls hold everything.
        try:
            await self._hold(self._ledger.left("cost_usd") or 0)
        except BaseException:
            self._book(Bill())
            raise

    async def _enlarge(self, usd: Decimal) -> None:
        self._require_open()
        more = to_picos(usd) - self._held()
        if more > 0:
            amounts = (show("cost_usd", it) for it in (to_usd(self._held()), usd))
            await self._ask(f"Enlarge the hold on {self._name!r} from {' to '.join(amounts)}", usd, to_picos(usd))
            self._require_open()
            await self._hold(more)
            self.max_usd = usd

    async def _ask(self, summary: str, cost: Decimal | None, picos: int) -> None:
        """An approval never raises a cap, so nobody is asked about what could not fit."""
        if not self._ledger.could_admit(claim := _claim(picos)):
            raise self._ledger.deny(claim)
        await approvals.ask(self._scope.caller(), summary, self._name, cost=cost)

    def _held(self) -> int:
        return sum(hold.amounts["cost_usd"] for hold in self._holds)

    def _require_open(self) -> None:
        if not self._holds:
            raise RuntimeError(f"The hold {self._name!r} is not open. Settle it once, inside its block.")

    def _book(self, bill: Bill) -> None:
        self._require_open()
        (first, *rest), self._holds = self._holds, []
        self._scope.settle(first, bill, on=self._name)
        for hold in rest:
            self._ledger.settle(hold, Bill())


def _claim(picos: int) -> Claim:
    return Claim(fixed_cost=picos, is_spend_block=True)


def _picos(name: str, usd: Decimal | float) -> int:
    try:
        # Through 12 places, so that the noise of float arithmetic is not booked.
        return to_picos(_USD.validate_python(round(usd, 12) if isinstance(usd, float) else usd))
    except ValidationError:
        raise ConfigurationError(f"{name} must be a finite number of dollars, 0 or more, not {usd!r}.") from None
