"""Keeps a retry or a new plan from repeating a write that was accepted.

An accepted write may be repeated on purpose. It is repeated by accident when the tool call that made it fails and is
tried again, or when its step is planned again. Then the first answer is given instead, unless it may be stale.
"""

from collections import defaultdict

from agent_utilities.gateway.actions import Action
from agent_utilities.gateway.write import Write
from agent_utilities.models.errors import GatewayError

# Up to here it is quicker to look at every write than to work out their keys.
_MOST_SCANNED = 128


class Replays:
    """`Writes` does the locking."""

    def __init__(self) -> None:
        self._accepted: dict[Write, list[Action]] = {}
        """In order, each with all the actions that it has been part of, replays included."""
        self._numbers: dict[Write, int] = {}
        """Of every write that was ever accepted, in order."""
        self._by_key: defaultdict[str, set[Write]] = defaultdict(set)
        self._not_indexed: list[Write] = []

    def add(self, write: Write) -> None:
        self._accepted[write] = write.enclosing
        self._numbers[write] = len(self._numbers)
        self._not_indexed.append(write)

    def inside(self, action: Action) -> list[Write]:
        return [write for write in self._accepted if action in write.enclosing]

    def take(self, write: Write) -> Write | None:
        """The earlier write whose answer `write` is to be given."""
        accepted = self._accepted if len(self._accepted) <= _MOST_SCANNED else self._sharing_a_key(write.action)
        suspects = [it for it in accepted for outer in it.enclosing if outer.has_failed or outer.is_done_over]
        suspects += [it for it in accepted if it.action.is_done_over]
        earlier = next((it for it in suspects if _is_repeated_by_accident(it, write)), None)
        if earlier is None:
            return None
        order = list(self._accepted)
        later = next((it for it in order[order.index(earlier) + 1 :] if self._may_have_undone(it, earlier)), None)
        if later and not write.action.is_idempotent:
            raise GatewayError(
                f"{write.action.summary} was not sent again: it was accepted before ({earlier.id}), in work that is "
                f"now being done over, and {later.action.summary} followed it. Check how things stand."
            )
        if later:
            del self._accepted[earlier]
            return None
        self._accepted[earlier] = [*self._accepted[earlier], *write.enclosing]
        earlier.enclosing, earlier.action = write.enclosing, write.action
        self._not_indexed.append(earlier)
        return earlier

    def _sharing_a_key(self, action: Action) -> list[Write]:
        while self._not_indexed:
            write = self._not_indexed.pop()
            for key in write.action.keys:
                self._by_key[key].add(write)
        found = {write for key in action.keys for write in self._by_key.get(key, ()) if write in self._accepted}
        return sorted(found, key=self._numbers.__getitem__)

    def _may_have_undone(self, later: Write, earlier: Write) -> bool:
        """The next write of the same try builds on it, unless that was made in cleaning up after the failure."""
        if later.action.site != earlier.action.site or later.is_in_a_read or later.action in self._accepted[earlier]:
            return False
        shared = (action for action in self._accepted[later] if action in self._accepted[earlier])
        return later.caller.is_cleaning_up or not any(it.has_failed or it.is_done_over for it in shared)


def _is_repeated_by_accident(earlier: Write, write: Write) -> bool:
    if write.action.is_approved or write.is_in_a_read:
        return False
    is_in_the_same_step = earlier.enclosing[:1] == write.enclosing[:1]
    if not is_in_the_same_step and not any(action.is_done_over for action in earlier.actions):
        return False
    # Unlike a bar, a replay says that the write was made, so it takes a match in every particular.
    return (
        bool(earlier.action.keys & write.action.keys)
        and earlier.operation == write.operation
        and (earlier.action.site is None or earlier.caller.session.gateway == write.caller.session.gateway)
        and earlier.action.particulars() == write.action.particulars()
    )
