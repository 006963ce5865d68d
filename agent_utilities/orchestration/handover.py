"""Brings a run to rest, so that it can leave its worker with no call cut off."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any

from agent_utilities.budget.account import Next
from agent_utilities.budget.admission import new_alarm
from agent_utilities.budget.ledger import Ledger
from agent_utilities.gateway.actions import Action, Priced
from agent_utilities.models import events

_LOOK_SECONDS = 0.02


class Handover:
    """A run that has one is left to another worker when it is cancelled, unless it `is_called_off`."""

    def __init__(self) -> None:
        self.is_called_off = False
        self._lock, self._never = threading.Lock(), new_alarm()
        self._parks_between_turns = self._parks_anywhere = False
        self._steps_and_tools: set[object] = set()
        self._on_the_wire: set[object] = set()
        self._parked: set[object] = set()

    def reader(self, ledger: Ledger) -> events.Emit:
        ledger.set_pace(self._pace)
        return self._read

    async def come_to_rest(self, work: asyncio.Task[Any], seconds: float) -> None:
        """For half the time, work that could not simply go on elsewhere may finish. Then no more calls are admitted."""
        loop = asyncio.get_running_loop()
        began, self._parks_between_turns = loop.time(), True
        while not work.done() and (waited := loop.time() - began) < seconds and not self._is_at_rest():
            self._parks_anywhere = waited > seconds / 2
            await asyncio.wait([work], timeout=_LOOK_SECONDS)

    def release(self) -> None:
        """Once the run is over, so that no thread stays parked."""
        self._parks_between_turns = self._parks_anywhere = False
        self._never.set_result(None)

    def _is_at_rest(self) -> bool:
        with self._lock:
            return not self._on_the_wire and len(self._parked) >= len(self._steps_and_tools)

    def _pace(self, call: Next, within: tuple[object, ...]) -> Future[None] | None:
        if not self._parks_between_turns:
            return None
        actions = [it for it in within if isinstance(it, Action)]
        is_midway = any(it.kind != "agent" or it.write_id for it in actions) or any(
            isinstance(it, Priced) for it in within
        )
        if not (self._parks_anywhere or (call in ("step", "hold") and not is_midway)):
            return None
        with self._lock:
            self._parked.update(it for it in actions if it.is_a_tool or it.kind != "call")
            if call == "step":
                self._parked.add(object())
        return self._never

    def _read(self, event: events.Event, graph: str = "") -> None:
        if isinstance(event, events.Nested):
            return self._read(event.event, event.graph)
        with self._lock:
            match event:
                case events.StepStarted():
                    self._steps_and_tools.add((graph, event.step_id))
                case events.StepFinished() | events.RoleFinished() | events.StepFailed():
                    self._steps_and_tools.discard((graph, event.step_id))
                case events.ToolChanged(status="began", bars=[]):
                    self._steps_and_tools.add(event.trail[-1])
                case events.ToolChanged():
                    self._steps_and_tools.discard(event.trail[-1])
                case events.Held(channel="model"):
                    self._on_the_wire.add(("hold", event.hold_id))
                case events.Spent():
                    self._on_the_wire.discard(("hold", event.hold_id))
                case events.ExternalCallStarted():
                    self._on_the_wire.add(("call", event.seq))
                case events.ExternalCallEnded():
                    self._on_the_wire.discard(("call", event.seq))
        return None
