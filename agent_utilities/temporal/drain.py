"""Brings a run to rest, so that it can leave its worker with no call cut off.

A call that the next worker can simply make is parked for good. The run is at rest once nothing is in flight, and every
step and tool that is running has a parked call inside it.
"""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

from agent_utilities.budget.ledger import Ledger
from agent_utilities.context import Action, Caller, Enclosing, Parking, Run
from agent_utilities.models import events
from agent_utilities.models.calls import CallKey, key_of
from agent_utilities.models.nodes import NodePath
from agent_utilities.orchestration.events import EventStream

_LOOK_SECONDS = 0.02


class Drain:
    """Brings one run to rest, so that its worker can let it go.

    A run that has one is left to another worker when it is cancelled, unless it `is_called_off`.
    """

    def __init__(self) -> None:
        self.is_called_off = False
        self._is_tainted = False
        """Whether work has ended without a call that was parked inside it, so that nothing that follows is a result."""
        self._lock, self._never = threading.Lock(), Parking()
        self._never.set_running_or_notify_cancel()
        self._ledger: Ledger | None = None
        self._stream = EventStream()
        self._leaves_at = 0.0
        self._parks_agents = self._parks_code = self._is_leaving = False
        self._steps: dict[CallKey | None, str] = {}
        """The nodes of the steps that are running."""
        self._tools: set[str] = set()
        self._parked: set[str] = set()
        self._followed: set[str] = set()
        """The nodes whose work the journal can follow. Any other tool but a read is barred if it is cut off."""
        self._writes_in_flight: set[str] = set()

    def guard(self, journal: events.Emit, run: Run, stream: EventStream) -> events.Emit:
        """Attach this drain to a run, and return the reader of events that takes the place of its `journal`."""
        run.backpressure.append(self._backpressure)
        ledger = self._ledger = run.ledger
        self._stream = stream

        def read(event: events.Event) -> None:
            with self._lock:
                self._followed.update(events.followed_by(event))
                self._follow(event)
            # Code that catches the drain's cancellation and returns has not finished.
            if not ((self._is_tainted or (self._is_leaving and ledger.is_closed)) and _finishes_work(event)):
                journal(event)

        return read

    async def come_to_rest(self, work: asyncio.Task[Any], seconds: float) -> None:
        """Park the run's calls, and wait up to `seconds` for it to come to rest or end.

        Functions and tools would start again from the top, so they get half the time before they are parked too.
        """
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
        """Let every parked call go. Call it once the run is over, so that no thread stays parked."""
        self._parks_agents = False
        self._never.set_result(None)

    def _is_at_rest(self) -> bool:
        with self._stream.lock, self._lock:
            has_calls = any(kind in ("hold", "external") for kind, _ in self._stream.open_calls.starts)
            are_all_parked = self._parked >= {*self._steps.values(), *self._tools}
            return self._is_tainted or (are_all_parked and not (has_calls or self._writes_in_flight))

    def _backpressure(self, action: Action, caller: Caller | None) -> Future[None] | None:
        if not self._parks_agents or action == "tool":  # A tool call is counted already.
            return None
        ledger, path = (caller.ledger, caller.path) if caller else (self._ledger, [])
        if (caller and not path) or (ledger and ledger.deadline is not None and ledger.deadline < self._leaves_at):
            return None  # A wrap-up, or work whose deadline is near, is better finished here.
        with self._lock:
            if not self._may_park(caller.enclosing if caller else Enclosing(), path):
                return None
            self._parked.update(path)
        return self._never

    def _may_park(self, enclosing: Enclosing, path: NodePath) -> bool:
        tries = enclosing.tries
        if any(it.write_id for it in tries) or enclosing.blocks:
            return False  # That would leave the write in doubt, or the block charged whole.
        if not self._parks_code:
            return all(it.kind == "agent" for it in tries)
        only_read = all(it.effect == "read" for it in tries if it.kind == "tool")
        return only_read or self._followed >= self._tools.intersection(path)

    def _follow(self, event: events.Event) -> None:
        match event.event if isinstance(event, events.Nested) else event:
            case events.StepStarted(path=path, items=None):  # A mapped step rests when its items do.
                self._steps[key_of(event)] = path[-1]
            case events.StepFinished() | events.RoleFinished() | events.StepFailed() as end:
                was_parked = self._steps.pop(key_of(event), None) in self._parked
                self._is_tainted |= was_parked and not end.is_cut_off
            case events.ToolChanged(status="began", bars=[], path=path):
                self._tools.add(path[-1])
            case events.ToolChanged(path=path):
                self._tools.discard(path[-1])
                self._is_tainted |= path[-1] in self._parked
            case events.WriteChanged(status="started", id=id):
                self._writes_in_flight.add(id)
            case events.WriteChanged(id=id):
                self._writes_in_flight.discard(id)


def _finishes_work(event: events.Event) -> bool:
    match event:
        case (
            events.ToolChanged(status="returned" | "failed")
            | events.WriteChanged(status="done")
            | events.WorkReturned()
        ):
            return True
    return isinstance(event, events.GraphEvent | events.Nested)
