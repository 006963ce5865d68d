"""Remembers how long an agent's replies are, so that its requests hold what it is likely to write."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from agent_utilities.budget.claim import USEFUL_OUTPUT, Claim

_RUNS_REMEMBERED = 16
_LEAST_ENOUGH = 512


class ReplySizes:
    """The longest reply in each of one agent's latest runs on one model."""

    def __init__(self) -> None:
        self.enough: int | None = None
        """An output cap with room for twice the longest of them. None until one is known."""
        self._longest: deque[int] = deque(maxlen=_RUNS_REMEMBERED)
        self._waiting: dict[int, Claim] = {}

    def note(self, tokens: int) -> None:
        """Remember the longest reply of a run that has come to its answer, or to a reply that was cut."""
        self._longest.append(tokens)
        self.enough = max(2 * max(tuple(self._longest)), _LEAST_ENOUGH)
        for claim in tuple(self._waiting.values()):
            claim.useful_output = self.enough

    @contextmanager
    def updating(self, claim: Claim) -> Iterator[None]:
        """Keep the output that a claim waits for at `enough`, as replies come in during the block."""
        self._waiting[id(claim)], claim.useful_output = claim, self.enough or USEFUL_OUTPUT
        try:
            yield
        finally:
            del self._waiting[id(claim)]
