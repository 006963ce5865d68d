"""Who makes an external call, and what it is part of."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal

from agent_utilities.budget.ledger import Ledger
from agent_utilities.gateway.doubts import with_originals
from agent_utilities.models.errors import BudgetExceeded, StoreFailed, cause_of
from agent_utilities.models.events import Denied, Metered
from agent_utilities.models.external import Effect
from agent_utilities.models.text import digest
from agent_utilities.models.units import Unit

if TYPE_CHECKING:
    from agent_utilities.gateway.session import Session


@dataclass(eq=False, slots=True)
class Action:
    """A step, a tool call, a request or a command, as it runs. One can be inside another."""

    summary: str
    identities: Callable[[], Iterable[Any]] = tuple
    """Two actions are the same if they share one of these. They are worked out only if that is ever asked."""
    details: Any = None
    """For a person who has to settle it. Bytes are a request's body."""
    particulars: Callable[[], object] = tuple
    """What can still tell two such actions apart, if less surely: headers, or whose tool it is."""
    older_particulars: Callable[[], object] | None = None
    """As journals up to 0.5.0 have them, if that differs."""
    site: str | None = None
    """The host that it changes, if that is known."""
    places: Callable[[], Iterable[Any]] = tuple
    """It shares one with a write that differs only in a body, a date or an id."""
    source: object = None
    """The code that names the classes of its answer."""
    stand_in: Callable[[Any, str], Any] = lambda given, note: given
    """Makes an answer for it from what a person gave, if anything, and a note on why it was not sent."""
    effect: Effect | None = None
    """As its tool or its specialist declares."""
    operation: str | None = None
    lookup: Callable[[str], Any] | None = None
    is_idempotent: bool = False
    """Making it twice doubles nothing."""
    is_approved: bool = False
    """A person approved this very call."""

    kind: Literal["call", "function", "agent"] = "call"
    """The last two are steps."""
    is_a_tool: bool = False

    write_id: str | None = None
    writes_through_gateway: bool = False
    has_failed: bool = False
    """Or was cut off. It can spend nothing more."""
    is_done_over: bool = False
    """A step that the planner may replace, or an operation that was turned down part of the way."""
    replayed: tuple[str, ...] = ()
    """The summaries of its writes that were given an earlier answer."""
    approvals_awaited: int = 0
    approvals_granted: int = 0
    cancelled_wait: BaseException | None = None
    last_write_was_accepted: bool = True
    is_counted: bool = False
    has_prepaid_effect: bool = False
    """It was counted as a side effect, which also covers the first write inside it."""
    known_errors: tuple[BaseException, ...] = ()
    """Raised inside it by the gateway, which knows that they changed nothing."""
    _keys: frozenset[str] | None = field(default=None, init=False)

    @property
    def keys(self) -> frozenset[str]:
        if self._keys is None:
            self._keys = frozenset(map(digest, self.identities()))
        return self._keys

    def was_only_waiting(self, error: BaseException) -> bool:
        """For a person, when `error` cut it off. Then nothing of it is in doubt."""
        return self.approvals_awaited > 0 or self.cancelled_wait in with_originals(error)


class SpendBlock:
    """A `spend` block, as the gateway needs it."""

    max_usd: Decimal | None
    name: str
    id: str
    repeats: set[str]
    """The ids of the blocks in which earlier runs were charged for its writes."""


@dataclass(slots=True)
class Caller:
    session: "Session"
    step_id: str
    ledger: Ledger
    within: tuple[object, ...]
    unit: Unit | None
    handling: BaseException | None = field(default_factory=sys.exception)

    @property
    def is_cleaning_up(self) -> bool:
        """It is in an `except` block of the run's own code, or in a `finally` on the way out of a failure."""
        return self.handling not in (None, self.session.handled_outside)

    @property
    def actions(self) -> list[Action]:
        """Outermost first."""
        return [it for it in self.within if isinstance(it, Action)]

    @property
    def operation(self) -> str | None:
        return next((action.operation for action in reversed(self.actions) if action.operation), None)

    @property
    def max_usd(self) -> Decimal | None:
        return next((it.max_usd for it in reversed(self.within) if isinstance(it, SpendBlock)), None)

    @property
    def part_of(self) -> list[str]:
        """The ids of the declared writes that it is in."""
        return [action.write_id for action in self.actions if action.write_id]

    @property
    def blocks(self) -> list[SpendBlock]:
        return [it for it in self.within if isinstance(it, SpendBlock)]

    def inside(self, action: Action) -> "Caller":
        return Caller(self.session, self.step_id, self.ledger, (*self.within, action), self.unit, self.handling)

    def report_denial(self, error: BaseException, channel: Metered | None = None, on: str = "") -> None:
        """With no `channel`, the call has an event of its own that says so."""
        session = self.session
        if not isinstance(error, BudgetExceeded | StoreFailed):
            return
        if channel:
            session.emit(Denied(self.step_id, channel, on, cause_of(error)))
        stop = error.stop if isinstance(error, BudgetExceeded) else None
        if (
            session.record
            and self.unit
            and (held_up := session.record.hold_up(self.step_id, self.unit, self.part_of, stop))
        ):
            session.emit(held_up)

    def raise_if_over(self) -> None:
        self.ledger.raise_if_stopped()
        raise_if_cut_off(self.within)


def raise_if_cut_off(within: tuple[object, ...]) -> None:
    for outer in within:
        if isinstance(outer, Action) and outer.has_failed:
            raise RuntimeError("The call or the step that this belongs to was cut off, and can spend nothing more.")
