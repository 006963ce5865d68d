"""Counts text with OpenAI's own vocabularies, for a request whose bytes would be too many to hold."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from agent_utilities.budget.threads import call
from agent_utilities.metering.estimate import TOOL_FRAME
from agent_utilities.models.printing import valid_unicode

if TYPE_CHECKING:
    from splintr import AnyTokenizer

T = TypeVar("T")

_SLICE_CHARACTERS = 20_000  # The library keeps the GIL while it counts.
MOST_BYTES_ON_THE_LOOP = 200_000
_MOST_BYTES = 20_000_000

_miscounted: set[tuple[str, str | None]] = set()


class LocalCounter:
    """Counts the input of one model at one server, until that server reports more than was counted."""

    def __init__(self, vocabulary: str | None, model: tuple[str, str | None]) -> None:
        self._vocabulary, self._model = vocabulary, model

    def can_count(self, size: int) -> bool:
        """Whether it can be relied on, and is worth the time, for this many bytes."""
        return self._vocabulary is not None and size <= _MOST_BYTES and self._model not in _miscounted

    def distrust(self) -> None:
        """Count no more for this model and server, for the rest of the process."""
        _miscounted.add(self._model)

    def most_tokens(self, texts: Iterable[str]) -> int:
        """Return the tokens of `texts`, with a margin."""
        # The provider writes a tool's schema out in a notation of its own.
        tokens = sum(self._count(it) * (2 if it.startswith(TOOL_FRAME) else 1) for it in texts)
        return tokens + tokens // 50

    def _count(self, text: str) -> int:
        encode, text = _load(self._vocabulary).encode_ordinary, valid_unicode(text)
        return sum(len(encode(text[at : at + _SLICE_CHARACTERS])) for at in range(0, len(text), _SLICE_CHARACTERS))


async def counted(count: Callable[[], T], size: int, *, is_blocking: bool) -> T:
    """Return `count()`. A count of many bytes is made in a thread, so that it cannot hold up the deadline."""
    result: T = count() if is_blocking or size <= MOST_BYTES_ON_THE_LOOP else await call(count)
    return result


@cache
def _load(vocabulary: str) -> "AnyTokenizer":
    from splintr import Tokenizer  # It takes 35 MB, and a run with room never needs it.

    return Tokenizer.from_pretrained(vocabulary)
