"""A run's one ordered stream of events, and two of its readers."""

import logging
import threading
from dataclasses import replace

from agent_utilities.metering.scope import Scope
from agent_utilities.models.events import Emit, Event, GraphEvent, Nested, RunFinished, WorkEvent
from agent_utilities.models.nodes import Node

logger = logging.getLogger("agent_utilities.events")


class EventStream:
    """Every reader gets the same events in the same order, from whichever thread. `RunFinished` is the last."""

    def __init__(self, *readers: Emit | None) -> None:
        self._readers = [reader for reader in readers if reader]
        self.lock = threading.RLock()

    def emit(self, event: Event) -> None:
        with self.lock:
            for reader in self._readers:
                reader(event)
            if isinstance(event, RunFinished):
                self._readers = []


def log_reader(run_id: str) -> Emit | None:
    def read(event: Event) -> None:
        logger.debug("run %s: %r", run_id, event, extra={"run_id": run_id, "event": event})

    return read if logger.isEnabledFor(logging.DEBUG) else None


def parent_reader(parent: Scope, node: Node | None) -> Emit:
    """To the run above, what a nested run does is the work of one step."""

    def read(event: Event) -> None:
        if isinstance(event, WorkEvent):
            parent.run.emit(replace(event, step_id=parent.step_id))
        elif isinstance(event, GraphEvent):
            parent.run.emit(Nested(parent.step_id, node.id if node else "", 1, event))
        elif isinstance(event, Nested):
            parent.run.emit(replace(event, step_id=parent.step_id, depth=event.depth + 1))

    return read
