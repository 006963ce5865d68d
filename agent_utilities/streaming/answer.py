"""Picks the answer's text out of a run's events."""

from typing import Any, NamedTuple

from agent_utilities import events
from agent_utilities.models.text import as_text, without_files


class Piece(NamedTuple):
    """Some of the text that a user is shown."""

    part: int
    """The number of the part that it belongs to, from 0. Each reply is a part."""
    text: str


class AnswerText:
    """Gives the text of the agent that writes the answer as it comes, and any other answer whole at the end."""

    def __init__(self) -> None:
        self._parts: dict[int | None, int] = {}
        """The number of each part, by the id of its reply."""
        self._standing: dict[int, list[str]] = {}
        self._discarded: list[int] = []

    def take_discarded(self) -> list[int]:
        """Return the parts that have been discarded since the last call."""
        taken, self._discarded = self._discarded, []
        return taken

    def read(self, event: events.Event[Any]) -> Piece | None:
        """Return the text that `event` adds, if any."""
        match event:
            case events.TextDelta(is_answer=True):
                self._standing.setdefault(event.reply, []).append(event.text)
                return Piece(self._parts.setdefault(event.reply, len(self._parts)), event.text)
            case events.TextDiscarded() if self._standing.pop(event.reply, None):
                self._discarded.append(self._parts[event.reply])
            case events.RunFinished(result=result) if result.results.output is not None:
                answer = as_text(without_files(result.results.output)[0])
                shown = "".join(piece for pieces in self._standing.values() for piece in pieces)
                if not _without_spaces(shown).endswith(_without_spaces(answer)):
                    return Piece(self._parts.setdefault(None, len(self._parts)), answer)
        return None


def _without_spaces(text: str) -> str:
    return "".join(text.split())  # An agent joins the parts of a reply otherwise than a stream does.
