"""Refuses a name that is used for two different writes.

Senders are compared by their code and data, since calling one to see what it sends could send it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import NameDisputed
from agent_utilities.writes.identity import name_key
from agent_utilities.writes.log import WriteLog
from agent_utilities.writes.tries import Try

Differ = Callable[[Any, Any], bool]
Fingerprint = Callable[[Any], Any]


@dataclass(slots=True)
class Use:
    """One use of a name in a call of `write`: where it was made, and its sender's code and data."""

    tries: Sequence[Try]
    """The work around it, outermost first."""
    code: object
    bound: dict[str, Any]
    """What its sender closes over, by variable."""
    fingerprints: dict[str, Any] = field(default_factory=dict)
    """A fingerprint of what each bound value held, since it can be changed in place."""


class Names:
    """The names of the writes that a run has made or been answered for."""

    def __init__(self, log: WriteLog) -> None:
        self._log = log
        self._uses: dict[str, Use] = {}

    @contextmanager
    def using(self, name: str, use: Use, differ: Differ, fingerprint: Fingerprint) -> Iterator[None]:
        """Take a name for a write, or raise `ConfigurationError` if another write has it."""
        if self._is_disputed(name, use):
            raise _refusal(name, "it was found to be so in an earlier try")
        first = self._uses.setdefault(name, use)
        if difference := self._difference(first, use, differ, fingerprint):
            work = use.tries[-1]
            self._log.record(NameDisputed(work.step_id, name), work.emit)
            raise _refusal(name, difference)
        self._uses[name] = use
        try:
            yield
        finally:
            # Taken afterwards, so that what the sender itself changes makes no difference.
            use.fingerprints = {variable: fingerprint(it) for variable, it in use.bound.items()}
            if first is use and not any(it.may_be_done for it in self._log.having(name_key(name))):
                self._uses.pop(name, None)  # It can be corrected and sent again.

    def has_one_with(self, text: str) -> bool:
        """Whether a write of the chain has `text` in its name."""
        named = (it for it in self._log.writes.values() if it.intent.kind == "named")
        return any(text in (it.event.operation or "") for it in named)

    def _is_disputed(self, name: str, use: Use) -> bool:
        """Whether the name is known to have two meanings, and this is not the work that made its write."""
        if name not in self._log.disputed_names:
            return False
        with self._log.lock:
            works = [self._log.works[it.id] for it in use.tries if it.id in self._log.works]
            done = (it for it in self._log.having(name_key(name)) if it.may_be_done)
            return any(all(it not in work.ever_had for work in works) for it in done)

    def _difference(self, first: Use, second: Use, differ: Differ, fingerprint: Fingerprint) -> str | None:
        """Return how two uses of a name differ, in words, or None if they can be the same write."""
        if first.code != second.code:
            return "its sender has other code"
        parting = next(((a, b) for a, b in zip(first.tries, second.tries, strict=False) if a is not b), None)
        if parting and not self._are_siblings(*parting):
            return None  # Work that is done over may well have other data, such as a new id.
        for variable, now in second.bound.items():
            before = first.bound.get(variable, now)
            if before is now and first.fingerprints.get(variable):
                before, now = first.fingerprints[variable], fingerprint(now)
            if differ(before, now):
                return f"its sender has other data in {variable!r}"
        return None

    def _are_siblings(self, first: Try, second: Try) -> bool:
        """Whether they are steps of one specialist in one plan, or calls of one tool in one turn."""
        place = [(it.name, it.parent, it.turn, id(it.plan)) for it in (first, second)]
        is_given_up = first.kind != "tool" and self._log.works.get(first.id) in self._log.given_up
        return first.id != second.id and place[0] == place[1] and not is_given_up


def _refusal(name: str, difference: str) -> ConfigurationError:
    return ConfigurationError(
        f"The name {name!r} is used for two different writes, and the second was not sent: {difference}. "
        "Give each write a name of its own, such as one with its row's id. "
        "If they are one write, share one sender that closes over only what it sends, and start a new run."
    )
