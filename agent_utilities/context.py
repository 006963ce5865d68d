"""Which run the current code belongs to, and where in it: the `Run` and its `Caller`.

One context variable has the caller. Only `with caller` and `detached` set it.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, NamedTuple, Protocol

import httpx2
from pydantic_ai.capabilities import AbstractCapability

from agent_utilities.budget.admission import Owners
from agent_utilities.budget.intended import IntendedAction, Undo
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.portal import Portal
from agent_utilities.budget.prices import Tariff
from agent_utilities.budget.threads import task_or_thread
from agent_utilities.gateway.session import Session
from agent_utilities.graph.sharing import Brief
from agent_utilities.graph.state import Payloads
from agent_utilities.models.errors import HOW_TO_DETACH, BudgetExceeded, StoreFailed, cause_of
from agent_utilities.models.events import Denied, Emit, Event, Metered
from agent_utilities.models.nodes import Node, NodePath, path_of
from agent_utilities.models.usage import Price
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.resume.budgets import Tallies
from agent_utilities.resume.replay import Bars, ReplayState
from agent_utilities.store.record import RunRecord
from agent_utilities.writes.tries import Try
from agent_utilities.writes.writer import Writes

TextWanted = Literal["live", "live where that is known to cost nothing"] | None
"""How the reader of a run's events wants its models' text."""
Action = Literal["step", "hold", "tool", "call"]
Backpressure = Callable[[Action, "Caller | None"], Future[None] | None]
"""A function that returns the future an action must wait for, as when a reader is behind or a worker is draining."""

_UNTRACED = nullcontext()


class Parking(Future[None]):
    """A backpressure wait that only the end of the run cancels, so that no timeout of the caller's can see it."""


class Tracing(Protocol):
    """A run's spans, as the code that it runs needs them."""

    def in_step(self, step_id: str) -> AbstractContextManager[object]:
        """Make the step's span the current one."""

    def for_agent(self) -> AbstractCapability[Any]:
        """Return the capability that gives an agent its spans."""

    def note_denied_tool(self) -> None:
        """Mark the current span as denied. The denial's event came before there was one."""


@dataclass(eq=False, kw_only=True)
class Run:
    """What all the code in one run shares. A nested run inherits from the one above whatever it was not given."""

    id: str
    root_id: str
    deps: Any
    emit: Emit
    portal: Portal

    ledger: Ledger
    prices: Mapping[str, Price]
    tariffs: dict[tuple[str, str, str | None], Tariff] = field(default_factory=dict)
    client_copies: dict[object, tuple[object, Any]] = field(default_factory=dict)
    """What the last copy of each SDK client was made from, and that copy."""
    guards: LoopGuards
    guarded: Ledger
    """The ledger that a guard's denial stops: that of the run on which the guards were set."""
    tool_call_ids: Iterator[int]
    tool_uses: Counter[str] = field(default_factory=Counter)
    """How often each tool has been called, for those that have a `max_calls`."""
    shared_prefixes: dict[int, int] = field(default_factory=dict)
    """For each part of a prompt that steps share, the key of all that went before it in the first step to send it."""
    sent_ahead: dict[int, Future[None]] = field(default_factory=dict)
    """For each prefix that steps share, a future that is done once it can be read from the provider's cache."""
    turn_numbers: Mapping[datetime, int]
    """The turn of the run's history that each prompt is in, from 1, by the prompt's time."""
    has_stale_thinking: bool
    """Whether that history may have thinking that was bound to other turns than are now before it."""

    session: Session
    writes: Writes
    bars: Bars

    record: RunRecord | None
    replay: ReplayState
    tallies: Tallies | None
    """The journalled state of the run's budgets. Only a run that was submitted to workers has it."""

    tracing: Tracing | None
    text: TextWanted
    shown_replies: dict[str, set[int]] = field(default_factory=dict)
    """The hold ids of the replies whose text the run's reader has been shown, by step id."""
    backpressure: list[Backpressure]

    started_by: "Caller | None" = None
    """The step or the tool that started it, if it is nested."""
    has_finished: bool = False
    """Whether it has ended without being stopped or cancelled, which lets go of the threads that it started."""

    def in_step(self, step_id: str) -> AbstractContextManager[object]:
        """Make the step's span the current one, if the run is traced."""
        return self.tracing.in_step(step_id) if self.tracing else _UNTRACED

    async def wait_for_commit(self) -> None:
        """Wait until all so far is in the store, if there is one. It is for finished work, and never raises."""
        if self.record:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.ledger.seconds_to_wait):
                    await self.record.wait_for_commit()

    async def wait_for_readers(self, action: Action, caller: "Caller | None") -> None:
        """Wait out any backpressure. It comes before admission, so it holds nothing and leaves no write in doubt."""
        ledger = caller.ledger if caller and caller.run is self else self.ledger
        for backpressure in self.backpressure:
            while go_ahead := backpressure(action, caller):
                try:
                    if not await ledger.wait_for(go_ahead):
                        return
                except asyncio.CancelledError:
                    if ledger.chain[-1].is_closed or not isinstance(go_ahead, Parking):
                        raise


@dataclass(eq=False)
class SpendBlock:
    """An open `spend` block."""

    name: str
    id: str
    max_usd: Decimal | None
    paid_in: set[str] = field(default_factory=set)
    """The ids of the blocks in which earlier runs were charged for this block's writes."""
    is_a_price: bool = False
    """Whether it holds a tool's flat price, which cannot stand in for a model's."""


@dataclass(eq=False, slots=True)
class AgentRun:
    """One run of an agent."""

    task: asyncio.Task[Any] | None


class OpenRequest:
    """An attempt at a model request that has its hold, so that the HTTP request which it sends needs no other."""


class Enclosing(NamedTuple):
    """The work, `spend` blocks and agent runs around some code, outermost first. None can end while that code waits."""

    tries: tuple[Try, ...] = ()
    """The tries at steps, tool calls and named writes."""
    blocks: tuple[SpendBlock, ...] = ()
    agents: tuple[AgentRun, ...] = ()
    request: OpenRequest | None = None
    """The innermost model request."""
    started_from: asyncio.AbstractEventLoop | None = None
    """The event loop that started the code's thread or gave it to a pool, and may be waiting for it."""
    may_block_the_loop: bool = False
    """Whether the run's event loop may be blocked until the code returns, as when it waits for a thread."""
    is_on_its_own_thread: bool = False
    """Whether the code is on a thread that it started by hand, which may go on to serve other runs."""

    def around(self, inner: "Enclosing") -> "Enclosing":
        """Return all this, and `inner` inside it."""
        return Enclosing(
            self.tries + inner.tries,
            self.blocks + inner.blocks,
            self.agents + inner.agents,
            inner.request or self.request,
            inner.started_from or self.started_from,
            self.may_block_the_loop or inner.may_block_the_loop,
            self.is_on_its_own_thread or inner.is_on_its_own_thread,
        )

    @property
    def step(self) -> Try | None:
        """The innermost step."""
        return next((it for it in reversed(self.tries) if it.kind in ("function", "agent")), None)

    def with_try(self, work: Try) -> "Enclosing":
        """Return all this, and a try at some work inside it."""
        return Enclosing((*self.tries, work), *self[1:])

    def waiters(self) -> Owners:
        """List what cannot go on until a call that is made now does, so that the ledger can avoid deadlock."""
        tasks = (*(it.task for it in self.agents), task_or_thread())
        return (*self.blocks, *self.agents, *filter(None, tasks))

    def raise_if_cut_off(self) -> None:
        """Raise if any of the work has failed, as for a thread that it left behind."""
        if any(it.has_failed for it in self.tries):
            raise RuntimeError(
                f"The call or the step that this belongs to was cut off, and can spend nothing more. {HOW_TO_DETACH}"
            )


@dataclass(slots=True)
class Caller:
    """The code that makes a call: its run, its step, the ledger that it draws on, and what it is inside."""

    run: Run
    step_id: str
    ledger: Ledger
    node: Node | None
    """The caller's node; None with no store."""
    enclosing: Enclosing = field(default_factory=Enclosing)
    payloads: Payloads | None = None
    """What was cut from the step's prompt. It is set only until the step's own agent starts, and takes it over."""
    brief: Brief | None = None
    """The step's prompt, for the same time."""
    is_private: bool = False
    """Whether its agent's text is neither streamed to the run's reader nor kept as unfinished work."""
    writes_the_answer: bool = False
    """Whether the text of the step's own agent will be the run's answer as it stands. It is set as `payloads` is."""
    http: httpx2.AsyncClient | None = None
    http_sync: httpx2.Client | None = None
    _outer: "Caller | None" = field(init=False, repr=False)

    # Moving

    def __enter__(self) -> None:
        """Make this the current caller. Each is entered once."""
        self._outer = _current.get()
        _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.set(self._outer)  # Not `reset`: a stream can be closed from another context.

    def within(self, inner: Enclosing) -> "Caller":
        """Return a copy of this caller that is also inside `inner`."""
        return replace(self, enclosing=self.enclosing.around(inner))

    def inside(self, work: Try) -> "Caller":
        """Return a copy of this caller that is inside a try at some work."""
        return replace(self, enclosing=self.enclosing.with_try(work))

    def nearest(self) -> "Caller":
        """Return the current caller if it shares this one's gateway, and otherwise this one.

        So a client that is kept, and used in another step or tool call, spends as part of that one.
        """
        here, run = current_caller(), self.run
        return (
            here if here and here.run.writes is run.writes and here.run.session.gateway is run.session.gateway else self
        )

    # Where it is

    @property
    def tries(self) -> Sequence[Try]:
        """The work around it, outermost first."""
        return self.enclosing.tries

    @property
    def step(self) -> Try | None:
        """The try at the innermost step around it."""
        return self.enclosing.step

    @property
    def path(self) -> NodePath:
        return path_of(self.node)

    @property
    def operation(self) -> str | None:
        """The name of the innermost named write around it."""
        return next((it.name for it in reversed(self.tries) if it.kind == "named"), None)

    @property
    def part_of(self) -> list[str]:
        """The ids of the declared and named writes around it."""
        return [it.write_id for it in self.tries if it.write_id]

    @property
    def max_usd(self) -> Decimal | None:
        """The bound of the innermost `spend` block around it."""
        return next((it.max_usd for it in reversed(self.enclosing.blocks)), None)

    @property
    def block_ids(self) -> list[list[str]]:
        """The name and the id of each `spend` block around it."""
        return [[block.name, block.id] for block in self.enclosing.blocks]

    # Before and after a call

    def emit(self, event: Event) -> None:
        self.run.emit(event)

    def raise_if_over(self) -> None:
        """Raise if its budget has stopped, or its work was cut off."""
        self.ledger.require()
        self.enclosing.raise_if_cut_off()

    async def before_acting(self) -> None:
        """Wait until all so far is in the store, if there is one. Raise if it cannot be written in time."""
        if self.run.record:
            try:
                async with asyncio.timeout(self.ledger.seconds_to_wait):
                    await self.run.record.before_acting(self.ledger)
            except TimeoutError:
                raise self.ledger.deny_wait(0) from None

    async def intend(self, record: Callable[[], object], undo: Undo) -> IntendedAction:
        """Put an action on record by calling `record`, and wait until it may `begin`. If it may not, call `undo`."""
        action = self.ledger.intend(record, undo)
        try:
            await self.before_acting()
            (current_caller() or self).enclosing.raise_if_cut_off()
        except BaseException as error:
            action.withdraw(error)
            raise
        return action

    async def confirm_approvals(self) -> None:
        """Ask again where an earlier run's yes was for another write than the new one that now follows it."""
        await self.run.replay.approvals.confirm(self.path, self.run.writes.reached)

    def note_in_flight(self, call: object, *, has_ended: bool = False) -> None:
        """Tell work that is being done over of a call, after which it may still come to an earlier write."""
        for redo in filter(None, (it.redo for it in self.tries)):
            (redo.calls_in_flight.discard if has_ended else redo.calls_in_flight.add)(call)

    def note_charged(self, blocks: list[list[str]]) -> None:
        """Tell the `spend` blocks around a write that it was paid for before, in these blocks."""
        for block in self.enclosing.blocks:
            block.paid_in.update(id for name, id in blocks if name == block.name and id != block.id)

    def report_denial(self, error: BaseException, channel: Metered | None = None, on: str = "") -> None:
        """Record `error` if it is a denial. With no `channel`, the call has an event of its own that says so."""
        if not isinstance(error, BudgetExceeded | StoreFailed):
            return
        if channel:
            self.emit(Denied(self.step_id, channel, on, cause_of(error)))
        stop, record = error.stop if isinstance(error, BudgetExceeded) else None, self.run.record
        if record and self.node and (blocked := record.blocked(self.step_id, self.node, self.part_of, stop)):
            self.emit(blocked)

    @contextmanager
    def reporting_denial(self, channel: Metered | None = None, on: str = "") -> Iterator[None]:
        """Record a denial that the block raises, and let it go on up."""
        try:
            yield
        except Exception as error:
            self.report_denial(error, channel, on)
            raise


_current: ContextVar[Caller | None] = ContextVar("agent_utilities_caller", default=None)
if hasattr(os, "register_at_fork"):  # A child has only a copy of the ledger, and none of the run's threads.
    os.register_at_fork(after_in_child=lambda: _current.set(None))


def current_caller() -> Caller | None:
    """Return the caller that the current code runs as, or None outside a run."""
    caller = _current.get()
    if caller and caller.enclosing.is_on_its_own_thread:
        while caller and caller.run.has_finished:
            caller = caller.run.started_by
    return caller


def require_caller() -> Caller:
    """Return the current caller, or raise outside a run."""
    caller = current_caller()
    if caller is None:
        raise RuntimeError(
            "current_run() works only inside a tool or a step of run_graph, or inside `with budgeted(...)`."
        )
    return caller


@contextmanager
def detached() -> Iterator[None]:
    """Leave the current run for a block. Tasks, threads and pool jobs that start inside it belong to no run.

    Nothing that they spend is counted, and they can outlive the run.
    """
    outer = _current.get()
    _current.set(None)
    try:
        yield
    finally:
        _current.set(outer)
