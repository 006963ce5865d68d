"""Lets a reader that is behind, or a worker that is leaving, make a run's calls wait."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

Next = Literal["step", "hold", "tool", "call"]
Pace = Callable[[Next, tuple[object, ...]], Future[None] | None]
"""Given a call and what it is inside, what it must wait for."""

ON_A_POOL = object()
"""Is among what a call is inside if a thread pool runs it. The run's event loop may be blocked until it returns."""


class Parking(Future[None]):
    """A wait that only the end of the run cancels, so that no timeout of the caller's can see it."""
