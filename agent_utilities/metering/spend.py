"""A block that holds money for something other than a model."""

import secrets
from collections.abc import Awaitable
from contextlib import ExitStack
from decimal import Decimal
from typing import Self

from pydantic import TypeAdapter, ValidationError

from agent_utilities.budget.admission import Hold
from agent_utilities.budget.claim import Bill, Claim, to_picos, to_usd
from agent_utilities.budget.intended import IntendedAction
from agent_utilities.budget.threads import run_on_a_spare_loop, running_loop
from agent_utilities.context import Caller, Enclosing, SpendBlock, current_caller
from agent_utilities.gateway import approvals
from agent_utilities.metering import holds
from agent_utilities.models.caps import show
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.usage import Usd

_USD = TypeAdapter[Decimal](Usd)

_Reservation = tuple[Hold, IntendedAction]


class Spend(SpendBlock):
    """A block that holds money from the budget for something other than a model, until `settle` books its cost.

    Enter it with `async with`, or with `with` in a sync tool or step. Leaving it unsettled charges the whole hold.
    """

    def __init__(self, caller: Caller, name: str, max_usd: Decimal | float | None) -> None:
        super().__init__(name, secrets.token_hex(8), None if max_usd is None else to_usd(_picos("max_usd", max_usd)))
        self._caller, self._ledger = caller, caller.ledger
        self._holds: list[Hold] = []
        self._inside = ExitStack()

    def settle(self, usd: Decimal | float) -> None:
        """Book what the action did cost, even if that is more than was held."""
        cost = _picos("The amount", usd)
        overage = 0 if self.max_usd is None else max(cost - self._held(), 0)
        cost = self._not_yet_charged(cost)
        self._book(Bill(cost=cost, overage=min(overage, cost)))

    def enlarge(self, *, max_usd: Decimal | float) -> Awaitable[None]:
        """Raise the hold to `max_usd` in all. That needs approval, and room in the budget."""
        return self._caller.run.portal.awaitable_or_result(self._enlarge(to_usd(_picos("max_usd", max_usd))))

    async def __aenter__(self) -> Self:
        return self._enter(await self._open())

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
        if not self._ledger.is_closed:
            await self._caller.run.wait_for_commit()

    def __enter__(self) -> Self:
        if running_loop():
            raise RuntimeError("In async code use `async with run.spend(...)`: waiting here would block the run.")
        if self.max_usd is None:  # Its approver belongs on the run's loop.
            return self._enter(self._caller.run.portal.run_from_thread(self._open()))
        # Not on the run's loop, which may be waiting for this thread.
        return self._enter(run_on_a_spare_loop(self._open()))

    def __exit__(self, *_: object) -> None:
        self._inside.close()
        if self._holds:
            held = self._not_yet_charged(self._held())
            self._book(Bill(cost=held, estimated_cost=held, is_reported=False))

    async def _open(self) -> list[_Reservation]:
        if self.max_usd is None:
            return await self._reserve_all_that_is_left()
        return [await self._reserve(self._caller, _claim(to_picos(self.max_usd)))]

    def _enter(self, reservations: list[_Reservation]) -> Self:
        for hold, action in reservations:
            action.begin()
            self._holds.append(hold)
        self._inside.enter_context(self._within(current_caller() or self._caller))
        return self

    def _within(self, caller: Caller) -> Caller:
        return caller.within(Enclosing(blocks=(self,)))

    async def _reserve(self, caller: Caller, claim: Claim) -> _Reservation:
        with caller.reporting_denial("spend", self.name):
            hold = await holds.reserve(caller, claim, owners=(self,))
        return hold, await holds.announce(caller, hold, self.name, self.id)

    async def _reserve_all_that_is_left(self) -> list[_Reservation]:
        least = int(self._ledger.has_cost_cap)
        if least and self._ledger.left("cost_usd") is None:
            raise ConfigurationError(
                f"{self.name!r} has no bound, and would hold all that is left of the tenant's quota. Give it a "
                "max_usd, or give the run a max_cost_usd."
            )
        await self._ask(f"Spend on {self.name!r}, whose cost has no bound", None, least)
        hold, action = await self._reserve(self._caller, _claim(least))  # This waits, should others hold everything.
        try:
            rest = _claim(self._ledger.left("cost_usd") or 0, is_unbounded=True)
            return [(hold, action), await self._reserve(self._within(self._caller), rest)]
        except BaseException as error:
            action.withdraw(error)
            raise

    async def _enlarge(self, usd: Decimal) -> None:
        self._require_open()
        more = to_picos(usd) - self._held()
        if more > 0:
            amounts = (show("cost_usd", it) for it in (to_usd(self._held()), usd))
            await self._ask(f"Enlarge the hold on {self.name!r} from {' to '.join(amounts)}", usd, to_picos(usd))
            self._require_open()
            hold, action = await self._reserve(self._within(self._caller), _claim(more))
            try:
                self._require_open()  # The block may have been settled while this waited.
            except RuntimeError as error:
                action.withdraw(error)
                raise
            action.begin()
            self._holds.append(hold)
            self.max_usd = usd

    async def _ask(self, summary: str, cost: Decimal | None, picos: int) -> None:
        """Ask for approval of a hold. An approval never raises a cap, so nobody is asked about what could not fit."""
        if not self._ledger.could_admit(claim := _claim(picos)):
            with self._caller.reporting_denial("spend", self.name):
                raise self._ledger.deny(claim)
        await approvals.ask(self._caller, summary, self.name, cost=cost, covers="once")

    def _not_yet_charged(self, picos: int) -> int:
        """Return `picos`, less what was charged for this block's writes before the run was resumed."""
        charged = (self._caller.run.replay.charged.get(id, Decimal(0)) for id in self.paid_in)
        return max(picos - sum(map(to_picos, charged)), 0)

    def _held(self) -> int:
        return sum(hold.amounts["cost_usd"] for hold in self._holds)

    def _require_open(self) -> None:
        if not self._holds:
            raise RuntimeError(f"The hold {self.name!r} is not open. Settle it once, inside its block.")

    def _book(self, bill: Bill) -> None:
        self._require_open()
        (first, *rest), self._holds = self._holds, []
        holds.settle(self._caller, first, bill, self.name)
        for hold in rest:
            holds.settle(self._caller, hold, Bill(), self.name)


def _claim(picos: int, is_unbounded: bool = False) -> Claim:
    return Claim(fixed_cost=picos, is_spend_block=True, is_unbounded=is_unbounded)


def _picos(name: str, usd: Decimal | float) -> int:
    try:
        # Through 12 places, so that the noise of float arithmetic is not booked.
        return to_picos(_USD.validate_python(round(usd, 12) if isinstance(usd, float) else usd))
    except ValidationError:
        raise ConfigurationError(f"{name} must be a finite number of dollars, 0 or more, not {usd!r}.") from None
