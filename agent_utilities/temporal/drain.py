"""Brings a run to rest, so that it can leave its worker with no call cut off.

A call that the next worker can simply make is parked for good. The run is at rest once nothing is in flight, and every
step and tool that is running has a parked call inside it.
"""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.pace import Next, Parking
from agent_utilities.gateway.caller import SpendBlock
from agent_utilities.metering.scope import current_scope
from agent_utilities.models import events
from agent_utilities.models.nodes import NodePath, path_of
from agent_utilities.writes.tries import Try

_LOOK_SECONDS = 0.02


class Drain:
    """A run that has one is left to another worker when it is cancelled, unless it `is_called_off`."""

    def __init__(self) -> None:
        self.is_called_off = False
        self._is_tainted = False
        """Work has ended without a call that was parked inside it, so nothing that follows is a result."""
        self._lock, self._never = threading.Lock(), Parking()
        self._never.set_running_or_notify_cancel()
        self._ledger: Ledger | None = None
        self._leaves_at = 0.0
        self._parks_agents = self._parks_code = self._is_leaving = False
        self._steps: dict[tuple[str, str], str] = {}
        self._tools: set[str] = set()
        self._parked: set[str] = set()
        self._followed: set[str] = set()
        """Units whose work the journal can follow. Any other tool but a read is barred if it is cut off."""
        self._in_flight: set[tuple[str, object]] = set()

    def around(self, record: events.Emit, ledger: Ledger) -> events.Emit:
        """The reader of the run's events that takes the place of its `record`."""
        ledger.set_pace(self._pace)
        self._ledger = ledger

        def read(event: events.Event) -> None:
            with self._lock:
                self._followed.update(events.followed_by(event))
                self._follow(event)
            # Code that catches the handover's cancellation and returns has not finished.
            if not ((self._is_tainted or (self._is_leaving and ledger.is_closed)) and _finishes_work(event)):
                record(event)

        return read

    async def come_to_rest(self, work: asyncio.Task[Any], seconds: float) -> None:
        """Functions and tools would start again from the top, so they get half the time before they are parked too."""
        loop = asyncio.get_running_loop()
        self._leaves_at, self._parks_agents = loop.time() + seconds, True
        try:
            while not work.done() and (left := self._leaves_at - loop.time()) > 0 and not self._is_at_rest():
                self._parks_code = left < seconds / 2
                await asyncio.wait([work], timeout=_LOOK_SECONDS)
        finally:
            self._is_leaving = True

    def leaves(self, *, is_cut_short: bool) -> bool:
        """Whether a run that is ending here is to go on elsewhere."""
        return (is_cut_short or self._is_tainted) and not self.is_called_off

    def release(self) -> None:
        """Once the run is over, so that no thread stays parked."""
        self._parks_agents = False
        self._never.set_result(None)

    def _is_at_rest(self) -> bool:
        with self._lock:
            return self._is_tainted or (not self._in_flight and self._parked >= {*self._steps.values(), *self._tools})

    def _pace(self, call: Next, within: tuple[object, ...]) -> Future[None] | None:
        if not self._parks_agents or call == "tool":  # A tool call is counted already.
            return None
        scope = current_scope.get()
        ledger, path = (scope.ledger, path_of(scope.node)) if scope else (self._ledger, [])
        if (scope and not path) or (ledger and ledger.deadline is not None and ledger.deadline < self._leaves_at):
            return None  # A wrap-up, or work whose deadline is near, is better finished here.
        with self._lock:
            if not self._may_park(within, path):
                return None
            self._parked.update(path)
        return self._never

    def _may_park(self, within: tuple[object, ...], path: NodePath) -> bool:
        tries = [it for it in within if isinstance(it, Try)]
        if any(it.write_id for it in tries) or any(isinstance(it, SpendBlock) for it in within):
            return False  # That would leave the write in doubt, or the block charged whole.
        if not self._parks_code:
            return all(it.kind == "agent" for it in tries)
        only_read = all(it.effect == "read" for it in tries if it.kind == "tool")
        return only_read or self._followed >= self._tools.intersection(path)

    def _follow(self, event: events.Event, graph: str = "") -> None:
        match event:
            case events.Nested():
                self._follow(event.event, event.graph)
            case events.StepStarted():
                self._steps[graph, event.step_id] = event.path[-1]
            case events.StepFinished() | events.RoleFinished() | events.StepFailed():
                self._is_tainted |= self._steps.pop((graph, event.step_id), None) in self._parked
            case events.ToolChanged(status="began", bars=[]):
                self._tools.add(event.path[-1])
            case events.ToolChanged():
                self._tools.discard(event.path[-1])
                self._is_tainted |= event.path[-1] in self._parked
            case events.WriteChanged(status="started"):
                self._in_flight.add(("write", event.id))
            case events.WriteChanged():
                self._in_flight.discard(("write", event.id))
            case events.Held():
                self._in_flight.add(("hold", event.hold_id))
            case events.Spent():
                self._in_flight.discard(("hold", event.hold_id))
            case events.ExternalCallStarted():
                self._in_flight.add(("call", event.seq))
            case events.ExternalCallEnded():
                self._in_flight.discard(("call", event.seq))


def _finishes_work(event: events.Event) -> bool:
    match event:
        case (
            events.ToolChanged(status="returned" | "failed")
            | events.WriteChanged(status="done")
            | events.WorkReturned()
        ):
            return True
    return isinstance(event, events.GraphEvent | events.Nested)
