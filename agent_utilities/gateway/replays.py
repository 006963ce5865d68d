"""Keeps a retry or a new plan from repeating a write that was accepted.

An accepted write may be repeated on purpose. It is repeated by accident when the tool call that made it fails and is
tried again, or when its step is planned again. Then the first answer is given instead, unless it may be stale.
"""

from agent_utilities.gateway.write import Write
from agent_utilities.models.errors import GatewayError


class Replays:
    """`Writes` does the locking."""

    def __init__(self) -> None:
        self._accepted: list[Write] = []

    def add(self, write: Write) -> None:
        self._accepted.append(write)

    def inside(self, action: object) -> list[Write]:
        return [write for write in self._accepted if action in write.enclosing]

    def take(self, write: Write) -> Write | None:
        """The earlier write whose answer `write` is to be given."""
        suspects = [it for it in self._accepted for outer in it.enclosing if outer.has_failed or outer.is_replanned]
        suspects += [it for it in self._accepted if it.action.is_replanned]
        earlier = next((it for it in suspects if _is_repeated_by_accident(it, write)), None)
        if earlier is None:
            return None
        since = self._accepted[self._accepted.index(earlier) + 1 :]
        if later := next((it for it in since if _may_have_undone(it, earlier)), None):
            raise GatewayError(
                f"{write.action.summary} was not sent again: it was accepted before ({earlier.id}), in work that is "
                f"now being done over, and {later.action.summary} followed it. Go on from what is already done."
            )
        earlier.enclosing, earlier.action = write.enclosing, write.action
        return earlier


def _is_repeated_by_accident(earlier: Write, write: Write) -> bool:
    if not write.action.can_be_replayed or _nearest_effect(write) == "read":
        return False
    is_in_the_same_step = earlier.enclosing[:1] == write.enclosing[:1]
    if not is_in_the_same_step and not any(action.is_replanned for action in earlier.actions):
        return False
    # Unlike a bar, a replay says that the write was made, so it takes a match in every particular.
    return (
        bool(earlier.action.keys & write.action.keys)
        and earlier.operation == write.operation
        and earlier.action.particulars() == write.action.particulars()
    )


def _nearest_effect(write: Write) -> str | None:
    return next((action.effect for action in reversed(write.enclosing) if action.effect), None)


def _may_have_undone(later: Write, earlier: Write) -> bool:
    sites = later.action.site, earlier.action.site
    return later.action not in earlier.caller.actions and (None in sites or sites[0] == sites[1])
