"""A run's one ordered stream of events."""

import logging
import threading

from agent_utilities.models.calls import DenialLimit, OpenCalls
from agent_utilities.models.events import Emit, Event, RunFinished

event_logger = logging.getLogger("agent_utilities.events")


class EventStream:
    """Passes every reader the same events in the same order, whichever thread emits them.

    Every start of a step or a call has one end, and `RunFinished` comes last.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open_calls, self.denials = OpenCalls(), DenialLimit()
        self._readers: list[tuple[Emit, bool]] = []

    def subscribe(self, reader: Emit, *, wants_every_denial: bool = False) -> None:
        """Add a reader, which gets each event after those that were added before it."""
        self._readers.append((reader, wants_every_denial))

    def emit(self, event: Event) -> None:
        """Pass an event to the readers."""
        with self.lock:
            if not self.open_calls.note(event):
                return
            is_recorded = self.denials.lets_through(event)
            for reader, wants_every_denial in self._readers:
                if is_recorded or wants_every_denial:
                    reader(event)
            if isinstance(event, RunFinished):
                self._readers = []

    def cut_off(self, cause: str, now: float, *, is_out_of_time: bool) -> None:
        """End every step and call that is still open."""
        with self.lock:
            for end in self.open_calls.ends(cause, now, is_out_of_time=is_out_of_time):
                self.emit(end)


def log_event(run_id: str, event: Event) -> None:
    """Write an event to the debug log."""
    event_logger.debug("run %s: %r", run_id, event, extra={"run_id": run_id, "event": event})
