"""The exceptions that users meet."""

from agent_utilities.models.stop import Stop


class ConfigurationError(ValueError):
    """The caller's mistake. The message names the fix."""


class UnknownPrice(ConfigurationError):
    """A model has no price, under a cost cap."""


class BudgetExceeded(Exception):
    """A call was denied. The ledger keeps the stop, so catching this admits nothing more."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop)
        self.stop = stop


class Stalled(Exception):
    """An agent went round the same calls with the same results."""


class ReplyCut(Exception):
    """A reply ran into the model's own output limit."""
