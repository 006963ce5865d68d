"""The exceptions that users meet."""

from collections.abc import Iterator
from typing import Any

from agent_utilities.models.caps import is_dimension
from agent_utilities.models.stop import Stop


class ConfigurationError(ValueError):
    """The caller's mistake. The message names the fix."""

    validation: tuple[type[Any], list[Any]] | None = None
    """For settings, their class and pydantic's errors, from which a graph file or a request can say where."""


class UnknownPrice(ConfigurationError):
    """A model has no price, under a cost cap."""


class NoStore(ConfigurationError):
    """Nothing has been stored there yet."""


class StoreUnreachable(ConfigurationError):
    """The store's database cannot be connected to."""


class UnknownRun(ConfigurationError):
    """The store has no run of that id."""


class RunConflict(ConfigurationError):
    """The run's id is taken, or the run is in no state to be resumed."""


class AlreadyResumed(RunConflict):
    """A run can be resumed once. To go on further, resume its `successor`."""

    def __init__(self, run_id: str, successor: str) -> None:
        super().__init__(run_id, successor)
        self.run_id, self.successor = run_id, successor

    def __str__(self) -> str:
        return f"Run {self.run_id!r} was already resumed, as run {self.successor!r}. Load or resume that one."


class StoreFailed(RuntimeError):
    """The run's record could not be written, so nothing more is admitted."""


class BudgetExceeded(Exception):
    """A call was denied. The ledger keeps the stop, so catching this admits nothing more."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop)
        self.stop = stop


class Stalled(Exception):
    """An agent went round the same calls with the same results."""


class ReplyCut(Exception):
    """A reply ran into the model's own output limit."""


class GatewayError(Exception):
    """The gateway refused a call or gave it up. Raised in a tool, it goes back to the model as a failed call."""


class ScopeDenied(GatewayError):
    """The call is outside what the gateway allows, and was not sent."""


class ApprovalRefused(GatewayError):
    """The approver said no."""


class NotWritten(GatewayError):
    """Raise it in a declared write or in the sender of a `write`, to say that nothing took effect."""


class AmbiguousWrite(GatewayError):
    """A write may or may not have taken effect. It is not sent again until a lookup or a person settles that."""

    def __init__(self, message: str, id: str = "") -> None:
        super().__init__(message)
        self.id = id
        """That of its entry in `handoff.pending`."""


class LeftPending(Exception):
    """A step cannot go on until a person decides, or a remote job calls back."""


class AwaitsApproval(LeftPending):
    pass


class UnsettledWrite(AmbiguousWrite, LeftPending):
    """A write waits for a person's decision. An agent stops there rather than work round it."""


def cause_of(error: BaseException | Stop) -> str:
    """In a word that holds nothing of the call's contents."""
    stop = error.stop if isinstance(error, BudgetExceeded) else error
    return stop.dimension if isinstance(stop, Stop) else type(error).__name__


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, GatewayError) else f"{type(error).__name__}: {error}"
    return text.removesuffix(": ").removesuffix(".")


def causes(error: BaseException, *, implicit: bool = False) -> Iterator[BaseException]:
    """Yield `error` and all that led to it. `implicit` adds what was being handled when each was raised."""
    seen, queue = set(), [error]
    while queue:
        cause = queue.pop(0)
        if id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            queue += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
            queue += [it for it in (cause.__cause__, cause.__context__ if implicit else None) if it is not None]


def was_blocked(error: BaseException) -> bool:
    """Whether a cap, the store or something that is pending is behind `error`."""
    blockers = (BudgetExceeded, LeftPending, AmbiguousWrite, StoreFailed)
    return any(isinstance(it, blockers) for it in causes(error, implicit=True))


def is_blocking(cause: str) -> bool:
    """Whether work that ended by `cause` was stopped from outside, rather than failed."""
    return is_dimension(cause) or cause in (
        "cancelled",
        *(it.__name__ for it in (LeftPending, AwaitsApproval, UnsettledWrite)),
    )
