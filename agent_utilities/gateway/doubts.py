"""Reads from an exception whether work that the engine cannot see into may have taken effect."""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from agent_utilities.gateway.retries import NO_ANSWER_STATUSES
from agent_utilities.models.errors import AmbiguousWrite, AwaitsApproval, GatewayError, LeftPending

if TYPE_CHECKING:
    from agent_utilities.gateway.actions import Action, Caller

# By name, since each library has its own: requests.ReadTimeout, smtplib.SMTPServerDisconnected, mcp's and so on.
_TIMED_OUT = re.compile(r"Timeout|TimedOut|DeadlineExceeded")
_DROPPED = re.compile(
    r"Disconnected|Connection(Closed|Lost|Reset|Aborted)|BrokenPipe|IncompleteRead|RemoteProtocol|\b(Read|Write)Error"
)
_NEVER_SENT = re.compile(r"Connect(Timeout|Error)|PoolTimeout|ConnectionRefused")

Loss = Literal["was cut off", "timed out", "lost its connection"]


@dataclass(frozen=True, slots=True)
class Doubt:
    reason: str
    may_be_running: bool
    """The other side may still be at it, so finding no trace of it proves nothing."""
    was_cut_off: bool = False


def doubt_after_attempt(error: BaseException, earlier: Doubt | None = None) -> Doubt:
    """Only a connection that the other side dropped suggests that it has stopped working on the write."""
    may_be_running = _loss_in(error) != "lost its connection" or bool(earlier and earlier.may_be_running)
    return Doubt(f"its answer was lost ({describe(error)})", may_be_running, not isinstance(error, Exception))


def doubt_after_declared(caller: "Caller", action: "Action", error: BaseException, inside: list[Doubt]) -> Doubt | None:
    """Of a declared write that raised. `inside` are the doubts about the writes that it made."""
    # Waiting for a person changes nothing, and a write inside says more exactly what is in doubt.
    is_explained = action.was_only_waiting(error) or any(doubt.was_cut_off for doubt in inside)
    if not is_explained and (loss := _loss_in(error, action.known_errors)):
        return Doubt(f"it {loss}", loss != "lost its connection", loss == "was cut off")
    if caller.unit is None or action.kind == "agent":
        return None
    # A resumed run would start it from the top. That is safe for a call whose writing the journal has followed.
    if action.kind == "call" and action.writes_through_gateway:
        return None
    pending = next((it for it in causes(error) if isinstance(it, LeftPending | AmbiguousWrite)), None)
    if (isinstance(pending, AwaitsApproval) or action.was_only_waiting(error)) and not action.approvals_granted:
        return None
    was_stopped = pending or caller.ledger.stop or caller.ledger.fault or not isinstance(error, Exception)
    return Doubt("it was stopped midway", may_be_running=False) if was_stopped else None


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, GatewayError) else f"{type(error).__name__}: {error}"
    return text.removesuffix(": ").removesuffix(".")


def is_timeout(error: BaseException) -> bool:
    return bool(_TIMED_OUT.search(_names(error)))


def causes(error: BaseException, *, implicit: bool = False) -> Iterator[BaseException]:
    """`error` and all that led to it. `implicit` adds what was being handled when each was raised."""
    seen, queue = set(), [error]
    while queue:
        cause = queue.pop(0)
        if id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            queue += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
            queue += [it for it in (cause.__cause__, cause.__context__ if implicit else None) if it is not None]


def _loss_in(error: BaseException, known: tuple[BaseException, ...] = ()) -> Loss | None:
    """How an answer was lost, in any of the failures behind `error`. `known` ones are accounted for."""
    if isinstance(error, asyncio.CancelledError):
        return "was cut off"
    found = list(causes(error, implicit=True))
    failures = [with_originals(it) for it in found]
    harmless = {id(it) for failure in failures if _is_harmless(failure, known) for it in failure}
    suspects = [it for it in found if id(it) not in harmless]
    if any(is_timeout(it) or _status_of(it) in NO_ANSWER_STATUSES for it in suspects):
        return "timed out"
    return "lost its connection" if any(_DROPPED.search(_names(it)) for it in suspects) else None


def with_originals(error: BaseException | None) -> list[BaseException]:
    """`error` and those that it was raised in place of: one failure is often several exceptions."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        replaces = error.__suppress_context__ or isinstance(error.__context__, asyncio.CancelledError)
        error = error.__cause__ or (error.__context__ if replaces else None)
    return chain


def _is_harmless(failure: list[BaseException], known: tuple[BaseException, ...]) -> bool:
    return any(it in known or isinstance(it, GatewayError) or _NEVER_SENT.search(_names(it)) for it in failure)


def _status_of(error: BaseException) -> object:
    """Where httpx, requests and the SDKs built on them keep it."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _names(error: BaseException) -> str:
    return " ".join(kind.__name__ for kind in type(error).__mro__)
