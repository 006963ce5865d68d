"""What the prompts of one agent's steps have in common. That goes first, where a provider's cache can serve it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pydantic_ai.messages import CachePoint, UserContent

from agent_utilities.models.plan import Step


@dataclass(frozen=True)
class Layout:
    """The order of a prompt's inputs, and how much of it other prompts begin with too."""

    inputs: Sequence[str]
    """The ids of the steps whose results it has."""
    shared: Sequence[int] = ()
    """For each prefix that others share, how many of the inputs follow the request in it."""
    has_siblings: bool = False
    """Whether those others are steps of the same plan, which may be starting at the same time."""


class SharedInputs:
    """Lays out the prompts of the steps that a plan gives to one agent."""

    def __init__(self, steps: Sequence[Step]) -> None:
        steps = [*steps, *(it for it in steps if it.over is not None)]  # Its items share with one another.
        readers = Counter(need for step in steps for need in dict.fromkeys(step.inputs))
        self._ranks = {need: (-count, at) for at, (need, count) in enumerate(readers.items()) if count > 1}
        self._sharers = Counter(prefix for step in steps for prefix in _prefixes(self._order(step)))

    def layout_of(self, step: Step) -> Layout:
        """Put the inputs that most steps need first, and find where each group of steps parts ways."""
        order = self._order(step)
        sharers = [*(self._sharers[it] for it in _prefixes(order)), 0]
        ends = [at for at, (these, then) in enumerate(itertools.pairwise(sharers)) if these > max(then, 1)]
        return Layout(order, ends, has_siblings=bool(ends))

    def _order(self, step: Step) -> list[str]:
        return sorted(dict.fromkeys(step.inputs), key=lambda need: self._ranks.get(need, (0, 0)))


def _prefixes(inputs: list[str]) -> list[int]:
    """List a key for each prefix of `inputs`, from the empty one."""
    return list(itertools.accumulate(inputs, lambda before, it: hash((before, it)), initial=0))


@dataclass
class Brief:
    """An assignment's prompt, in pieces between which a cache's breakpoint can go."""

    pieces: list[UserContent]
    shared: list[int] = field(default_factory=list)
    """For each prefix that other prompts share, how many pieces it has."""
    has_siblings: bool = False

    @cached_property
    def content(self) -> str | list[UserContent]:
        """The prompt as the agent is given it: one text, unless it has files."""
        items: list[UserContent] = []
        for is_text, group in itertools.groupby(self.pieces, lambda it: isinstance(it, str)):
            run = list(group)
            items += ["".join(map(str, run))] if is_text else run
        return items[0] if len(items) == 1 and isinstance(items[0], str) else items

    def with_breakpoints(self, breakpoint: CachePoint, most: int) -> list[UserContent]:
        """Return the pieces, with a breakpoint after each of the `most` longest prefixes that are shared."""
        pieces = list(self.pieces)
        for end in reversed(self.shared[-most:]):
            pieces.insert(end, breakpoint)
        return pieces
