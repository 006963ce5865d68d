"""Says whether a write is done, refused or ambiguous. Only what is known leaves the safe side."""

from dataclasses import dataclass
from typing import Literal

import httpx2
from pydantic_ai import ModelRetry

from agent_utilities.models.errors import NotWritten, causes, describe


@dataclass(frozen=True, slots=True)
class Doubt:
    """Why a write is ambiguous."""

    reason: str
    may_be_running: bool = True
    """Whether the other side may still be at it, so that finding no trace of it proves nothing."""


WriteOutcome = Literal["done", "refused"] | Doubt


def of_status(status: int, headers: httpx2.Headers) -> WriteOutcome:
    """Return a write's outcome by its HTTP status.

    A 307 or 308 asks for the request to be made elsewhere, so this one was refused.
    """
    if 200 <= status < 300 or status in (302, 303):
        return "done"
    is_turned_away = (400 <= status < 500 and status != 408) or (status == 503 and "retry-after" in headers)
    if is_turned_away or status in (301, 307, 308):
        return "refused"
    # Any other error can come from a proxy that gave up on a server which has not.
    return Doubt(f"it was answered {status}", may_be_running=status != 500)


def of_error(error: BaseException) -> Doubt:
    """Return the doubt about a write that raised. Only a dropped connection shows that the other side has stopped."""
    was_dropped = isinstance(error, ConnectionError | httpx2.NetworkError | httpx2.RemoteProtocolError)
    reason = f"it ended with {describe(error)}" if isinstance(error, Exception) else "it was cut off"
    return Doubt(reason, may_be_running=not was_dropped)


def after(before: WriteOutcome, attempt: WriteOutcome) -> WriteOutcome:
    """Return a write's outcome after another attempt. Being turned away says nothing of an earlier one."""
    if attempt == "done" or not isinstance(before, Doubt):
        return attempt
    return attempt if isinstance(attempt, Doubt) and attempt.may_be_running else before


def says_not_written(error: BaseException, handled_outside: BaseException | None) -> bool:
    """Whether a declared write's own exception says that nothing took effect.

    `handled_outside` is what was being handled when the write began, which Python makes the context of any exception.
    """
    if isinstance(error, ModelRetry):
        behind = next((it for it in causes(error, implicit=True) if it is not error), None)
        return behind is None or behind is handled_outside or isinstance(behind, NotWritten)
    return isinstance(error, NotWritten)
