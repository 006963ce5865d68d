"""Reads from an exception whether work that the engine cannot see into may have taken effect."""

import asyncio
import re
from collections.abc import Iterator

# By name, since each library has its own: requests.ReadTimeout, smtplib.SMTPServerDisconnected, mcp's and so on.
_NO_ANSWER = re.compile(
    r"Timeout|TimedOut|DeadlineExceeded|Disconnected|Connection(Closed|Lost|Reset|Aborted)|BrokenPipe|IncompleteRead"
    r"|RemoteProtocolError|^(Read|Write)Error$"
)
_NEVER_SENT = re.compile(r"Connect(Timeout|Error)|PoolTimeout|ConnectionRefused")


def causes(error: BaseException, *, implicit: bool = False) -> Iterator[BaseException]:
    """`error` and all that led to it. `implicit` adds what was being handled when each was raised."""
    seen, queue = set(), [error]
    while queue:
        cause = queue.pop(0)
        if id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            queue += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
            if earlier := cause.__cause__ or (cause.__context__ if implicit else None):
                queue.append(earlier)


def ended_without_answer(error: BaseException, known: tuple[BaseException, ...]) -> bool:
    if isinstance(error, asyncio.CancelledError):
        return True
    for cause in causes(error, implicit=True):
        names = [kind.__name__ for kind in type(cause).__mro__]
        if cause in known or any(map(_NEVER_SENT.search, names)):
            return False
        if any(map(_NO_ANSWER.search, names)):
            # Some libraries have one timeout for connecting and for reading, and only its cause tells which.
            return not any(_NEVER_SENT.search(type(it).__name__) for it in causes(cause))
    return False
