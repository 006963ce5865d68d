"""What a tool or a step can ask of the run that it is in."""

import asyncio
from dataclasses import replace
from decimal import Decimal
from typing import Self

from pydantic import TypeAdapter, ValidationError
from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.models import Model, infer_model

from agent_utilities.budget.admission import Hold
from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.money import to_picos
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.embeddings import MeteredEmbeddingModel
from agent_utilities.metering.model import meter
from agent_utilities.metering.scope import Scope, current_scope
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.usage import ExecutionBudget, Usage, Usd

_USD = TypeAdapter[Decimal](Usd)


def current_run() -> "CurrentRun":
    """The run that this tool or step is in."""
    scope = current_scope.get()
    if scope is None:
        raise RuntimeError(
            "current_run() works only inside a tool or a step of run_graph. To reach it from a thread of your own, "
            "start the thread with asyncio.to_thread."
        )
    return CurrentRun(scope)


class CurrentRun:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def run_id(self) -> str:
        return self._scope.run.id

    @property
    def remaining(self) -> ExecutionBudget:
        """What is neither spent nor held, under every budget that applies here."""
        return self._scope.ledger.remaining()

    @property
    def deadline(self) -> float | None:
        """On the event loop's clock, as `asyncio.timeout_at` takes it."""
        return self._scope.ledger.deadline

    @property
    def usage(self) -> Usage:
        """What the whole run has used so far."""
        return self._scope.run.ledger.usage()

    def spend(self, name: str, *, max_usd: Decimal | float) -> "Spend":
        """Hold the most that an action can cost, for the length of a block."""
        return Spend(self._scope, name, _picos("max_usd", max_usd))

    def model(self, model: Model | str) -> Model:
        """`model`, metered, for requests made without an `Agent`."""
        return meter(infer_model(model), Conversation(self._scope))

    def embedding_model(self, model: EmbeddingModel | str) -> EmbeddingModel:
        """`model`, metered, to give to an `Embedder`."""
        return MeteredEmbeddingModel(model, self._scope)


class Spend:
    """`async with` it, or `with` it in a sync tool or step. Leaving it unsettled charges the whole hold."""

    def __init__(self, scope: Scope, name: str, most: int) -> None:
        self._scope = scope
        self._name = name
        self._claim = Claim(fixed_cost=most)
        self._hold: Hold | None = None
        self._outer: Scope | None = None

    def settle(self, usd: Decimal | float) -> None:
        """Book what the action did cost, even if that is more than was held."""
        self._book(Bill(cost=_picos("The amount", usd)))

    async def __aenter__(self) -> Self:
        within = self._scope.waiting_here()
        return self._enter(await self._scope.ledger.reserve(self._claim, owners=(self,), within=within))

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def __enter__(self) -> Self:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise RuntimeError("In async code use `async with run.spend(...)`: waiting here would block the run.")
        within = self._scope.waiting_here()
        return self._enter(self._scope.ledger.reserve_in_thread(self._claim, owners=(self,), within=within))

    def __exit__(self, *_: object) -> None:
        current_scope.set(self._outer)
        if self._hold:
            self._book(self._hold.whole_bill())

    def _enter(self, hold: Hold) -> Self:
        self._hold, self._outer = hold, current_scope.get()
        here = self._outer or self._scope
        current_scope.set(replace(here, within=(*here.within, self)))
        return self

    def _book(self, bill: Bill) -> None:
        hold, self._hold = self._hold, None
        if hold is None:
            raise RuntimeError(f"The hold {self._name!r} is not open. Settle it once, inside its block.")
        self._scope.settle(hold, bill, on=self._name)


def _picos(name: str, usd: Decimal | float) -> int:
    try:
        # Through 12 places, so that the noise of float arithmetic is not booked.
        return to_picos(_USD.validate_python(round(usd, 12) if isinstance(usd, float) else usd))
    except ValidationError:
        raise ConfigurationError(f"{name} must be a finite number of dollars, 0 or more, not {usd!r}.") from None
