"""Sends one of several steps that share a prefix ahead, so that the others read it from the provider's cache."""

from agent_utilities.budget.threads import new_alarm
from agent_utilities.context import Caller

_LONGEST_WAIT_SECONDS = 10
_SHARE_OF_THE_TIME_LEFT = 10


class SendingAhead:
    """One attempt's part in that: it waits for the one that went ahead, or else goes ahead itself."""

    def __init__(self, caller: Caller, prefix: int) -> None:
        self._ledger, self._sent_ahead, self._prefix = caller.ledger, caller.run.sent_ahead, prefix
        self._has_begun = new_alarm()

    async def wait(self) -> bool:
        """Wait until the prefix can be read, unless this is the first to send it. False if time ran out."""
        ledger, left, patience = self._ledger, self._ledger.seconds_left, float(_LONGEST_WAIT_SECONDS)
        if left is not None:
            patience = min(patience, left / _SHARE_OF_THE_TIME_LEFT) if left >= patience else 0
        until = ledger.clock() + patience
        while (ahead := self._sent_ahead.setdefault(self._prefix, self._has_begun)) is not self._has_begun:
            if ahead.done():
                return True
            await ledger.pause(max(until - ledger.clock(), 0), until=ahead)
            if not ahead.done():
                return False
        return True

    def end(self, *, has_written: bool) -> None:
        """Let the others go. If nothing was written, the next of them goes ahead."""
        if self._has_begun.done():
            return
        if not has_written and self._sent_ahead.get(self._prefix) is self._has_begun:
            del self._sent_ahead[self._prefix]
        self._has_begun.set_result(None)
