"""Actions that are admitted and on record, and have yet to begin.

A call that its run's end cuts off is charged whole, or left in doubt. One that had not begun owes nothing, but its
thread may not come to say so in time. So closing a ledger withdraws such actions, and none can begin after that.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from agent_utilities.budget.account import Account
from agent_utilities.budget.queue import Chain

Undo = Callable[[BaseException], None]
"""A function that releases what an action reserved, and records that it never began. It is given the reason."""


class IntendedActions:
    """The actions in a tree of ledgers that have yet to begin."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """It is held while an action is recorded or undone, so take it before any other of the run's locks."""
        self.open: dict[IntendedAction, None] = {}

    def withdraw_all(self, account: Account, reason: BaseException) -> None:
        """Withdraw the actions that draw on an account."""
        with self.lock:
            for action in [it for it in self.open if account in it.chain]:
                action.withdraw(reason)


@dataclass(eq=False, slots=True)
class IntendedAction:
    """One action from its record to its start. It either begins or is undone, and only once."""

    intended: IntendedActions
    chain: Chain
    undo: Undo
    raise_if_closed: Callable[[], None]

    def declare(self, record: Callable[[], object]) -> None:
        """Put it on record by calling `record`, or raise if its ledger is closed."""
        with self.intended.lock:
            self.raise_if_closed()
            record()
            self.intended.open[self] = None

    def begin(self) -> None:
        """Mark the action as begun, or withdraw it and raise if its ledger is closed."""
        with self.intended.lock:
            try:
                self.raise_if_closed()
            except Exception as denial:
                self.withdraw(denial)
                raise
            self.intended.open.pop(self, None)

    def withdraw(self, reason: BaseException) -> None:
        """Undo it, unless it has begun or been undone."""
        with self.intended.lock:
            if self in self.intended.open:
                del self.intended.open[self]
                self.undo(reason)
