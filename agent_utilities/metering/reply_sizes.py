"""Remembers how long an agent's replies are, so that its requests hold what it is likely to write."""

from collections import deque

from agent_utilities.budget.claim import USEFUL_OUTPUT, Claim

_RUNS_REMEMBERED = 16
_LEAST_USEFUL_OUTPUT = 512


class ReplySizes:
    """The longest reply in each of one agent's latest runs on one model."""

    def __init__(self) -> None:
        self.enough: int | None = None
        """An output cap with room for twice the longest of them. None until one is known."""
        self.waiting: dict[int, Claim] = {}
        """The claims that are to follow `enough` while they wait for room, by their ids."""
        self._longest: deque[int] = deque(maxlen=_RUNS_REMEMBERED)

    @property
    def useful_output(self) -> int:
        """The output cap that is worth waiting for, when parallel steps are short of room."""
        return self.enough or USEFUL_OUTPUT

    def note(self, tokens: int) -> None:
        """Remember the longest reply of a run that has come to its answer, or to a reply that was cut."""
        self._longest.append(tokens)
        self.enough = max(2 * max(tuple(self._longest)), _LEAST_USEFUL_OUTPUT)
        for claim in tuple(self.waiting.values()):
            claim.useful_output = self.enough
