"""Who makes an external call, and what it is part of."""

import asyncio
from dataclasses import dataclass, field, replace
from decimal import Decimal

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import running_loop
from agent_utilities.gateway.session import Session
from agent_utilities.models.errors import BudgetExceeded, StoreFailed, cause_of
from agent_utilities.models.events import Denied, Event, Metered
from agent_utilities.models.nodes import Node, NodePath, path_of
from agent_utilities.writes.tries import Try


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
    node: Node | None
    task: object = field(default_factory=lambda: running_loop() and asyncio.current_task())

    @property
    def tries(self) -> list[Try]:
        """Outermost first."""
        return [it for it in self.within if isinstance(it, Try)]

    @property
    def step(self) -> Try | None:
        return innermost_step(self.within)

    @property
    def path(self) -> NodePath:
        return path_of(self.node)

    @property
    def operation(self) -> str | None:
        return next((it.name for it in reversed(self.tries) if it.kind == "named"), None)

    @property
    def max_usd(self) -> Decimal | None:
        return next((it.max_usd for it in reversed(self.blocks)), None)

    @property
    def part_of(self) -> list[str]:
        """The ids of the declared and named writes that it is in."""
        return [it.write_id for it in self.tries if it.write_id]

    @property
    def blocks(self) -> list[SpendBlock]:
        return [it for it in self.within if isinstance(it, SpendBlock)]

    @property
    def block_ids(self) -> list[list[str]]:
        return [[block.name, block.id] for block in self.blocks]

    def inside(self, work: Try) -> "Caller":
        return replace(self, within=(*self.within, work))

    def emit(self, event: Event) -> None:
        self.session.emit(event)

    async def before_acting(self) -> None:
        """Wait until all so far is in the store, if there is one."""
        if self.session.record:
            await self.session.record.before_acting(self.ledger)

    async def confirm_approvals(self) -> None:
        """Ask again where an earlier run's yes was for another write than the new one that now follows it."""
        if self.session.record:
            await self.session.record.replay.approvals.confirm(self.path, self.session.writes.reached)

    def note_charged(self, blocks: list[list[str]]) -> None:
        """Tell the `spend` blocks around a write that it was paid for before, in these blocks."""
        for block in self.blocks:
            block.repeats.update(id for name, id in blocks if name == block.name and id != block.id)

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
            and self.node
            and (blocked := session.record.hold_up(self.step_id, self.node, self.part_of, stop))
        ):
            session.emit(blocked)

    def raise_if_over(self) -> None:
        self.ledger.raise_if_stopped()
        raise_if_cut_off(self.within)


def innermost_step(within: tuple[object, ...]) -> Try | None:
    return next((it for it in reversed(within) if isinstance(it, Try) and it.kind in ("function", "agent")), None)


def note_in_flight(within: tuple[object, ...], call: object, *, has_ended: bool = False) -> None:
    """Tell work that is being done over of a call, after which it may still come to an earlier write."""
    for outer in within:
        if isinstance(outer, Try) and outer.redo:
            (outer.redo.calls_in_flight.discard if has_ended else outer.redo.calls_in_flight.add)(call)


def raise_if_cut_off(within: tuple[object, ...]) -> None:
    for outer in within:
        if isinstance(outer, Try) and outer.has_failed:
            raise RuntimeError("The call or the step that this belongs to was cut off, and can spend nothing more.")
