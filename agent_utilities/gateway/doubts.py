"""Reads from an exception whether work that the engine cannot see into may have taken effect."""

import asyncio
import re
from collections.abc import Iterator
from typing import Literal

from agent_utilities.gateway.retries import NO_ANSWER_STATUSES
from agent_utilities.models.errors import GatewayError

# By name, since each library has its own: requests.ReadTimeout, smtplib.SMTPServerDisconnected, mcp's and so on.
_TIMED_OUT = re.compile(r"Timeout|TimedOut|DeadlineExceeded")
_DROPPED = re.compile(
    r"Disconnected|Connection(Closed|Lost|Reset|Aborted)|BrokenPipe|IncompleteRead|RemoteProtocol|\b(Read|Write)Error"
)
_NEVER_SENT = re.compile(r"Connect(Timeout|Error)|PoolTimeout|ConnectionRefused")

Loss = Literal["was cut off", "timed out", "lost its connection"]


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


def loss_in(error: BaseException, known: tuple[BaseException, ...] = ()) -> Loss | None:
    """How an answer was lost, in any of the failures behind `error`. `known` ones are accounted for."""
    if isinstance(error, asyncio.CancelledError):
        return "was cut off"
    found = list(causes(error, implicit=True))
    failures = [with_originals(it) for it in found]
    harmless = {id(it) for failure in failures if _is_harmless(failure, known) for it in failure}
    suspects = [it for it in found if id(it) not in harmless]
    if any(_status_of(it) in NO_ANSWER_STATUSES for it in suspects):
        return "timed out"
    names = " ".join(map(_names, suspects))
    return "timed out" if _TIMED_OUT.search(names) else "lost its connection" if _DROPPED.search(names) else None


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
