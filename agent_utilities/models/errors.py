"""The exceptions that users meet."""

from collections.abc import Iterator
from typing import Any

from agent_utilities.models.caps import is_dimension
from agent_utilities.models.masking import with_webhooks_masked
from agent_utilities.models.stop import Stop

HOW_TO_DETACH = "Start work that is to outlive its run, or to serve many runs, inside `with detached():`."


class _MayNameAUrl(Exception):
    """An error whose message leaves out a webhook's secret, since callers log it and models are shown it."""

    def __str__(self) -> str:
        return with_webhooks_masked(super().__str__())


class ConfigurationError(_MayNameAUrl, ValueError):
    """Raised for a mistake in the caller's arguments or settings. The message names the fix."""

    validation: tuple[type[Any], list[Any]] | None = None
    """The class of the refused settings and pydantic's errors, so that a graph file or a request can say where."""


class UnknownPrice(ConfigurationError):
    """A model has no known price, and a cost cap needs one."""


class NoStore(ConfigurationError):
    """There is no store at that location: nothing has been stored there yet."""


class StoreUnreachable(ConfigurationError):
    """The store's database cannot be connected to."""


class TemporalUnreachable(ConfigurationError):
    """Temporal cannot be connected to, or did not take a run."""


class UnknownRun(ConfigurationError):
    """The store has no run of that id."""


class RunConflict(ConfigurationError):
    """The run's id is taken, or the run is in no state to be resumed."""


class AlreadyResumed(RunConflict):
    """The run has been resumed already, which can be done only once. To go on further, resume its `successor`."""

    def __init__(self, run_id: str, successor: str) -> None:
        super().__init__(run_id, successor)
        self.run_id, self.successor = run_id, successor

    def __str__(self) -> str:
        return f"Run {self.run_id!r} was already resumed, as run {self.successor!r}. Load or resume that one."


class StoreFailed(RuntimeError):
    """The run's record could not be written, so nothing more is admitted."""


class BudgetExceeded(Exception):
    """A budget denied a call. The ledger keeps the stop, so catching this admits nothing more."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop)
        self.stop = stop


class Stalled(Exception):
    """An agent kept repeating the same calls with the same results."""


class ReplyCut(Exception):
    """A reply was cut short, by the model's own output limit or in a stream that cannot be asked for again."""


class GatewayError(_MayNameAUrl):
    """The gateway refused a call or gave it up. Raised in a tool, it goes back to the model as a failed call."""


class ScopeDenied(GatewayError):
    """The call is outside what the gateway allows, and was not sent."""


class ApprovalRefused(GatewayError):
    """A person refused an approval, or to answer a question."""


class NotWritten(GatewayError):
    """A write had no effect. Raise it in a declared write, or in the sender of a `write`, to say so."""


class AmbiguousWrite(GatewayError):
    """A write may or may not have taken effect. It is not sent again until a lookup or a person settles that."""

    def __init__(self, message: str, id: str = "") -> None:
        super().__init__(message)
        self.id = id
        """The id of the write's entry in `handoff.pending`."""


class LeftPending(_MayNameAUrl):
    """A step cannot go on until a person decides, or a remote job calls back."""


class AwaitsApproval(LeftPending):
    """A step cannot go on until a person approves, answers or refuses what it asked."""


class UnsettledWrite(AmbiguousWrite, LeftPending):
    """A write waits for a person's decision. An agent stops there rather than work round it."""


def cause_of(error: BaseException | Stop) -> str:
    """Return the stop's dimension or the error's class name: a word that holds nothing of the call's contents."""
    stop = error.stop if isinstance(error, BudgetExceeded) else error
    return stop.dimension if isinstance(stop, Stop) else type(error).__name__


def describe(error: BaseException) -> str:
    """Return an error's message with no final full stop, after its class name unless it is a `GatewayError`."""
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
