"""Which run and which step the current code belongs to."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal, Protocol

import httpx2
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.usage import UsageLimits

from agent_utilities.budget.claim import Bill, to_usd
from agent_utilities.budget.hold import Hold
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.prices import Tariff
from agent_utilities.gateway.caller import Caller, note_in_flight, raise_if_cut_off
from agent_utilities.gateway.session import Session
from agent_utilities.graph.state import Payloads
from agent_utilities.models.errors import cause_of
from agent_utilities.models.events import Emit, Held, Metered, Spent
from agent_utilities.models.nodes import Node
from agent_utilities.models.usage import Price
from agent_utilities.store.record import RunRecord
from agent_utilities.writes.tries import Try

TextWanted = Literal["live", "live where that is known to cost nothing"] | None
"""How the reader of a run's events wants its models' text."""

_UNTRACED = nullcontext()


class RepeatDetector(Protocol):
    def observe(self, calls: Iterable[tuple[str, Any, str]]) -> str | None:
        """Take one turn's (tool, arguments, result)s. Give a warning for the model, or raise `Stalled`."""


class Guards(Protocol):
    """The limits on any single call, as metering needs them."""

    @property
    def per_request_input_tokens_limit(self) -> int | None: ...
    @property
    def count_tokens_before_request(self) -> bool: ...
    @property
    def max_payload_bytes(self) -> int | None: ...
    @property
    def tool_timeout_seconds(self) -> float | None: ...
    @property
    def native_tool_allowance_usd(self) -> Decimal | None: ...
    def usage_limits(self, given: UsageLimits | None) -> UsageLimits: ...
    def repeat_detector(self) -> RepeatDetector: ...


class Tracing(Protocol):
    def in_step(self, step_id: str) -> AbstractContextManager[object]:
        """Makes the step's span the current one."""

    def for_agent(self) -> AbstractCapability[Any]: ...

    def note_denied_tool(self) -> None:
        """On the current span. The denial's event came before there was one."""


@dataclass(frozen=True)
class Run:
    id: str
    root_id: str
    ledger: Ledger
    guards: Guards
    guarded: Ledger
    """The ledger that a guard's denial stops: that of the run on which the guards were set."""
    prices: Mapping[str, Price]
    emit: Emit
    session: Session
    record: RunRecord | None
    deps: Any
    text: TextWanted
    tracing: Tracing | None
    tariffs: dict[tuple[str, str, str | None], Tariff | None] = field(default_factory=dict)
    replies: dict[str, set[int]] = field(default_factory=dict)
    """By step, the holds of the replies whose text its reader has been shown."""

    def in_step(self, step_id: str) -> AbstractContextManager[object]:
        return self.tracing.in_step(step_id) if self.tracing else _UNTRACED


@dataclass(slots=True)
class Scope:
    run: Run
    step_id: str
    ledger: Ledger
    node: Node | None
    within: tuple[object, ...] = ()
    """The `spend` blocks, agent runs and tries that this code is inside, and so holds up."""
    task: object = None
    """That of the step or the tool. It may be the one that reads a stream which runs in another."""
    payloads: Payloads | None = None
    """Set only until the step's own agent starts, which takes over what was cut from its prompt."""
    http: httpx2.AsyncClient | None = None
    http_sync: httpx2.Client | None = None

    def caller(self) -> Caller:
        return Caller(self.run.session, self.step_id, self.ledger, self.within, self.node)

    @contextmanager
    def inside(self, work: Try) -> Iterator[None]:
        outer = current_scope.get()
        current_scope.set(replace(self, within=(*self.within, work)))
        try:
            yield
        finally:
            current_scope.set(outer)

    def waiting_here(self) -> tuple[object, ...]:
        """All that a call made now holds up. This scope may have been made further out than the call is."""
        here = current_scope.get()
        within = self.within if here is None or here is self else (*self.within, *here.within)
        raise_if_cut_off(within)
        return (*within, asyncio.current_task())

    async def announce(self, hold: Hold, on: str, block: str | None = None) -> None:
        """Put a hold on record before its call leaves. If that fails, the hold is released."""
        worst, channel = hold.whole_bill(), _channel_of(hold)
        tokens, cost = (worst.input_tokens, worst.output_tokens), to_usd(worst.cost)
        if channel == "model":
            note_in_flight(self.within, hold)
        self.run.emit(Held(self.step_id, hold.id, channel, on, *tokens, cost, block))
        try:
            if self.run.record:
                await self.run.record.before_acting(self.ledger)
        except BaseException as error:
            if self.ledger.release(hold):
                self._report(hold, Bill(), on, error)
            raise

    def settle(self, hold: Hold, bill: Bill, *, on: str, failure: BaseException | None = None) -> None:
        if self.ledger.settle(hold, bill):
            self._report(hold, bill, on, failure)

    def report_denial(self, channel: Metered, on: str, error: BaseException) -> None:
        self.caller().report_denial(error, channel, on)

    def _report(self, hold: Hold, bill: Bill, on: str, failure: BaseException | None) -> None:
        cost, estimated, overage = (to_usd(it) for it in (bill.cost, bill.estimated_cost, bill.overage))
        tokens, cause = (bill.input_tokens, bill.output_tokens), cause_of(failure) if failure else ""
        note_in_flight(self.within, hold, has_ended=True)
        self.run.emit(Spent(self.step_id, hold.id, on, *tokens, cost, estimated, overage, bill.is_reported, cause))


def _channel_of(hold: Hold) -> Metered:
    return "spend" if hold.request.claim.is_spend_block else "model"


current_scope: ContextVar[Scope | None] = ContextVar("agent_utilities_scope", default=None)
