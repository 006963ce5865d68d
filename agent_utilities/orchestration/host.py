"""What a stream, a command or a server asks of a run, beyond the arguments of `run_graph` or `resume_graph`."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from agent_utilities.gateway.definition import Approver
from agent_utilities.metering.scope import TextWanted
from agent_utilities.models.result import GraphResult

if TYPE_CHECKING:  # Only a stream needs the public events, which are slow to import.
    from agent_utilities.streaming.queue import EventQueue
    from agent_utilities.temporal.drain import Drain

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Host:
    since: float | None = None
    """When the run was asked for, on the event loop's clock. Its deadline counts from then."""
    person: Approver | None = None
    """Is asked if the gateway has no approver."""
    origin: dict[str, Any] | None = None
    """Is stored with the run."""
    text: TextWanted = None
    feed: "EventQueue | None" = None
    drain: "Drain | None" = None
    on_result: tuple[Callable[[GraphResult[Any]], object], ...] = ()
    """Each gets the result of a cancelled run too."""

    async def run(self, start: Callable[[], Awaitable[T]]) -> T:
        """`start` calls `run_graph` or `resume_graph`."""
        token = host_of_next_run.set(self)
        try:
            return await start()
        finally:
            host_of_next_run.reset(token)


_NOBODY = Host()
host_of_next_run: ContextVar[Host] = ContextVar("agent_utilities_host", default=_NOBODY)


def take_host() -> Host:
    """The runs nested in this one do not get it."""
    if (host := host_of_next_run.get()) is not _NOBODY:
        host_of_next_run.set(_NOBODY)
    return host
