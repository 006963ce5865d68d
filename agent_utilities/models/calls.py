"""Pairs the starts of steps and calls with their ends, so that no reader of events has to."""

from collections.abc import Hashable
from dataclasses import replace
from decimal import Decimal
from typing import Literal

from agent_utilities.models import events

MOST_DENIALS = 1_000
"""The most denied calls that are recorded. No cap bounds them, and a loop of them must not fill the disk."""


CallKey = tuple[Literal["hold", "external", "tool", "step"], Hashable]
"""The key that a start and its end share: their kind, and an id."""


def key_of(event: events.Event) -> CallKey | None:
    """Return the key of a start or an end, and None for any other event."""
    match event:
        case events.StepStarted() | events.StepFinished() | events.RoleFinished() | events.StepFailed():
            return ("step", event.step_id)
        case events.Held() | events.Spent():
            return ("hold", event.hold_id)
        case events.ToolCallStarted() | events.ToolCallEnded():
            return ("tool", event.attempt_id)
        case events.ExternalCallStarted() | events.ExternalCallEnded():
            return ("external", event.seq)
        case events.Nested() if key := key_of(event.event):
            return "step", (event.graph, key)
    return None


class OpenCalls:
    """The steps and the calls that have started and not ended."""

    def __init__(self) -> None:
        self.starts: dict[CallKey, events.Event] = {}

    def note(self, event: events.Event) -> bool:
        """Track a start or an end, and return whether to pass the event on.

        That is False for a second end, as from a call that was cut off and has only now returned.
        """
        if (key := key_of(event)) is None:
            return True
        own = event.event if isinstance(event, events.Nested) else event
        if not isinstance(own, events.EndEvent):
            self.starts[key] = event
            return True
        if (start := self.starts.pop(key, None)) is None:
            return isinstance(own, events.StepFinished | events.RoleFinished)  # Finished work is never dropped.
        own.start = start
        return True

    def ends(self, cause: str, now: float, *, is_out_of_time: bool = False) -> list[events.Event]:
        """Return an end event for all that is open, each call before its step. They have yet to be noted."""
        status: Literal["timeout", "interrupted"] = "timeout" if is_out_of_time else "interrupted"
        inner_first = sorted(self.starts, key=lambda it: ("hold", "external", "tool", "step").index(it[0]))
        return [_end_of(self.starts[key], cause, status, now) for key in inner_first]


def _end_of(start: events.Event, cause: str, status: Literal["timeout", "interrupted"], now: float) -> events.Event:
    match start:
        case events.Held(step_id, hold_id, _, on, input_tokens, output_tokens, cost):  # Unknown is not free.
            charged = input_tokens, output_tokens, cost, cost, Decimal(0)
            return events.Spent(step_id, hold_id, on, *charged, is_reported=False, failure=cause, is_cut_off=True)
        case events.ExternalCallStarted(step_id, seq):
            return events.ExternalCallEnded(step_id, seq, status, None, "", now, is_cut_off=True)
        case events.ToolCallStarted(step_id, attempt_id):
            return events.ToolCallEnded(step_id, attempt_id, status, None, "", now - start.at, is_cut_off=True)
        case events.StepStarted(step_id):
            return events.StepFailed(step_id, cause, is_cut_off=True)
        case events.Nested(event=events.StepStarted(step_id)):
            return replace(start, event=events.StepFailed(step_id, cause, is_cut_off=True))
    raise AssertionError(f"{start!r} starts nothing.")


class DenialLimit:
    """Keeps denied calls out of the record, once there have been `MOST_DENIALS` of them."""

    def __init__(self) -> None:
        self._count = 0
        self._left_out_calls: set[CallKey | None] = set()

    @property
    def left_out(self) -> int:
        """How many denials have been left out."""
        return max(self._count - MOST_DENIALS, 0)

    def lets_through(self, event: events.Event) -> bool:
        """Count the event if it is a denial, and return whether it is to be recorded."""
        match event:
            case events.Denied():
                self._count += 1
                return not self.left_out
            case events.ToolCallStarted(is_admitted=False) | events.ExternalCallStarted(is_admitted=False):
                self._count += 1
                if self.left_out:
                    self._left_out_calls.add(key_of(event))
                return not self.left_out
            case events.ToolCallEnded() | events.ExternalCallEnded() if key_of(event) in self._left_out_calls:
                self._left_out_calls.remove(key_of(event))
                return False
        return True
