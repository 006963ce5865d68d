"""Keeps large values out of the journal's entries, and off the event loop.

Each is captured at once, encoded later in a thread, and stored once for its run. Entries have a reference in its place,
`{"$large": id, "as": "data" or "shown"}`. The id is random, so that no user's data can pass for a reference.
"""

import json
import logging
import math
import secrets
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.text import FILES, as_json, as_sent, as_text, without_files
from agent_utilities.store.codec.snapshots import Snapshot, TooLarge
from agent_utilities.store.codec.values import Stored, dumps, encode, is_same, refused

logger = logging.getLogger("agent_utilities")

MOST_BYTES = 32_000_000
"""The size of the largest value that is stored."""
MOST_INLINE_BYTES = 64_000

_OVER_THE_LIMIT = f"over the store's limit of {MOST_BYTES // 1_000_000} MB for one value"
_KEPT_CHARACTERS_OF_A_RESULT = 30_000
_REFERENCE = "$large"

Find = Callable[[str], str | None]
"""A function that returns the stored JSON of the large value with an id, if there is one."""


class LargeValues:
    """The large values of one run. It is safe to call from any thread."""

    def __init__(self, most_inline_bytes: float = MOST_INLINE_BYTES) -> None:
        self._most_inline_bytes = most_inline_bytes
        self._lock = threading.Lock()
        self._known: dict[bytes, tuple[str, object]] = {}
        """The id of each value and the objects that its snapshot shared, by that snapshot's key."""
        self._new: list[tuple[str, Snapshot]] = []
        self._results: dict[int, tuple[object, Stored]] = {}
        """The large results of tools that have yet to be journalled as messages, by their identity."""

    def keep(self, value: Any, *, may_refuse: bool = True) -> Stored | None:
        """Return what entries are to have in place of a large value, or None for a small one.

        That is a reference, or only a description if the value is over the limit.
        """
        try:
            snapshot = _snapshot_of(value, MOST_BYTES if may_refuse else math.inf)
        except TooLarge:
            what = f"A value of type {type(value).__name__}"
            logger.warning("%s is %s. The run goes on, and a resume will not have it.", what, _OVER_THE_LIMIT)
            return refused(f"[{what} was not kept, since it is {_OVER_THE_LIMIT}.]")
        if snapshot is None or snapshot.size <= self._most_inline_bytes:
            return None
        key = snapshot.key()
        with self._lock:
            if key not in self._known:
                self._known[key] = secrets.token_hex(16), snapshot.shared
                self._new.append((self._known[key][0], snapshot))
            id, _ = self._known[key]
        return Stored({_REFERENCE: id, "as": "data"}, {_REFERENCE: id, "as": "shown"})

    def data(self, value: Any) -> Any:
        """Return a value as an entry is to have it, so that it can be restored with its types."""
        return large.data if (large := self.keep(value)) else encode(value)

    def shown(self, value: Any) -> Any:
        """Return a value as an entry is to have it, if it is only ever shown."""
        return large.shown if (large := self.keep(value)) else as_json(value)

    def whole(self, data: Any) -> Any:
        """Return JSON data as an entry is to have it, if the journal cannot do without it."""
        return large.shown if (large := self.keep(data, may_refuse=False)) else data

    def note_result(self, result: Any, text: str) -> Stored | None:
        """Keep the result of a tool call that has just ended, and remember it for the messages that will have it."""
        self._results.pop(id(result), None)
        if large := self._keep_result(result, lambda: text):
            self._results[id(result)] = result, large
        return large

    def keep_result(self, result: Any, *, is_last_use: bool) -> Stored | None:
        """Keep a tool's result that is in a message, as it was when its call ended."""
        noted = self._results.pop(id(result), None) if is_last_use else self._results.get(id(result))
        return noted[1] if noted else self._keep_result(result, lambda: as_sent(without_files(result)[0]))

    def take_new(self) -> list[tuple[str, Snapshot]]:
        """Return the values that have been kept since the last call, with their ids. Store them ahead of any entry."""
        with self._lock:
            new, self._new = self._new, []
        return new

    def _keep_result(self, result: Any, text: Callable[[], str]) -> Stored | None:
        """Keep a tool's result, or else its start, which is all that a model sees at once."""
        large = self.keep(result)
        if not (large and large.is_refused):
            return large
        return refused(f"{large.shown} It began:\n{as_text(text()[:_KEPT_CHARACTERS_OF_A_RESULT])}")


def require_storable(value: Any, what: str) -> None:
    """Raise `ConfigurationError` if a value that a resume could not do without is over the limit."""
    try:
        _snapshot_of(value, MOST_BYTES)
    except TooLarge:
        raise too_large(what) from None


def too_large(what: str) -> ConfigurationError:
    return ConfigurationError(f"{what} is {_OVER_THE_LIMIT}. Keep it elsewhere, and pass its path or its URL.")


def _snapshot_of(value: Any, most_bytes: float) -> Snapshot | None:
    """Capture a value, unless it is plainly small or cannot be captured. Raise `TooLarge` if it is over the limit."""
    if value is None or (type(value) is str and len(value) < MOST_INLINE_BYTES // 4):
        return None
    if isinstance(value, str | bytes) and len(value) > most_bytes:
        raise TooLarge
    try:
        return Snapshot(value, most_bytes)
    except TooLarge:
        raise
    except Exception:  # It contains itself, say, and the codec will only describe it.
        return None


def encoded(snapshot: Snapshot) -> str:
    """Return the JSON that a large value is stored as. It never fails, and it takes long, so call it in a thread."""
    try:
        return dumps(_data_and_shown(snapshot.value()))
    except Exception as error:  # Memory ran out, or a class ran code of its own, as in hashing a member of a set.
        lost = refused(f"[A large value was not kept, since encoding it raised {type(error).__name__}.]")
        return dumps({"data": lost.data, "shown": lost.shown})


def _data_and_shown(value: Any) -> dict[str, Any]:
    data = encode(value)
    if is_same(data, value):
        return {"plain": data}
    if isinstance(value, (bytes, *FILES)):  # What it shows can be told from the data, and would be as large again.
        return {"data": data, "shown": None}
    return {"data": data, "shown": value.plain() if isinstance(value, Stored) else as_json(value)}


def loads(text: str, find: Find) -> Any:
    """Parse stored JSON, with each large value in the place of its reference."""
    if _REFERENCE not in text:
        return json.loads(text)

    @cache
    def stored_as(id: str) -> Any:
        return (found := find(id)) and json.loads(found)

    def resolved(data: dict[str, Any]) -> Any:
        if not (isinstance(id := data.get(_REFERENCE), str) and id.isalnum() and (stored := stored_as(id))):
            return data
        if "plain" in stored:  # It is marked, so that a resumed run's loop need not go through it.
            return {"$": "plain", "v": stored["plain"]} if data["as"] == "data" else stored["plain"]
        return stored["data"] if data["as"] == "data" else Stored(stored["data"], stored["shown"]).plain()

    return json.loads(text, object_hook=resolved)
