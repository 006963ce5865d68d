"""Bounds the record of calls that were turned away. No cap does, and a loop of them must not fill the disk."""

from agent_utilities.models import events

_MOST_UNSENT = 1_000


class Denials:
    def __init__(self) -> None:
        self.left_out = 0
        self._count = 0
        self._left_out_calls: set[tuple[str, int]] = set()

    def should_record(self, event: events.Event) -> bool:
        """Count the event, and say whether it is to be recorded."""
        match event:
            case events.Denied():
                return self._has_room(None)
            case events.ToolCallStarted(is_admitted=False):
                return self._has_room(("tool", event.attempt_id))
            case events.ExternalCallStarted(is_admitted=False):
                return self._has_room(("call", event.seq))
            case events.ToolCallEnded():
                return self._ends_one_on_record(("tool", event.attempt_id))
            case events.ExternalCallEnded():
                return self._ends_one_on_record(("call", event.seq))
        return True

    def _has_room(self, call: tuple[str, int] | None) -> bool:
        self._count += 1
        if self._count <= _MOST_UNSENT:
            return True
        self.left_out += 1
        if call:
            self._left_out_calls.add(call)
        return False

    def _ends_one_on_record(self, call: tuple[str, int]) -> bool:
        was_left_out = call in self._left_out_calls
        self._left_out_calls.discard(call)
        return not was_left_out
