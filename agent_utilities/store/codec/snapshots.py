"""Captures a value as it is now, and measures it, so that another thread can encode it while its owner changes it.

A snapshot is a pickle that stays in memory, since nothing else copies plain data as quickly.
"""

import hashlib
import io
import pickle
from collections import defaultdict
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from agent_utilities.models import text
from agent_utilities.store.codec.objects import is_restorable, members_of, rebuilt
from agent_utilities.store.codec.values import FORMS

_PICKLE_HOOKS = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__")


class TooLarge(Exception):
    """Raised as soon as a snapshot passes its limit."""


class Snapshot:
    """A value as it was. What the codec would only describe, such as a connection, is shared with the original."""

    def __init__(self, value: Any, most_bytes: float) -> None:
        """Take the snapshot. Raise `TooLarge`, or whatever pickle does for a value that contains itself."""
        self.size = 0
        self._most_bytes = most_bytes
        self._frames: list[bytes] = []
        self.shared: dict[int, Any] = {}
        """The objects that it refers to, by their ids. They are its classes, for the most part."""
        _Pickler(self).dump(value)

    def write(self, frame: Any) -> None:
        self.size += len(frame)
        if self.size > self._most_bytes:
            raise TooLarge
        self._frames.append(bytes(frame))

    def key(self) -> bytes:
        """Return what it has in common with snapshots of the same data, for as long as `shared` is kept."""
        digest = hashlib.sha256()
        for frame in self._frames:
            digest.update(frame)
        return digest.digest()

    def value(self) -> Any:
        """Make a copy of the value as it was."""
        return _Unpickler(_Frames(b"".join(self._frames)), self.shared).load()


def _shared(*_: object) -> None:
    """Stand for an object in a snapshot's `shared`. `_Unpickler` puts a lookup in this function's place."""


class _Pickler(pickle.Pickler):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # With no memo, an object is measured as often as it will be encoded.
        self._shared = snapshot.shared

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is _shared or _pickles_as_the_codec_would(kind):
            return NotImplemented
        if form := FORMS.get(kind):
            return form.restore, (form.simplify(value),)
        if _is_taken_apart(kind):
            return rebuilt, (kind, members_of(value))
        self._shared[id(value)] = value
        return _shared, (id(value),) if callable(value) else (id(value), _contents_of(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: dict[int, Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        return lambda key, *_: self._shared[key]


class _Frames(io.BytesIO):
    def read(self, size: int | None = -1) -> bytes:
        """Read in Python, so that the event loop can have its turn at each frame."""
        return super().read(size)


@lru_cache(maxsize=1_024)
def _is_taken_apart(kind: Any) -> bool:
    # A copy's `__del__` would end the original.
    return is_restorable(kind) and not issubclass(kind, Enum) and not hasattr(kind, "__del__")


@lru_cache(maxsize=1_024)
def _pickles_as_the_codec_would(kind: Any) -> bool:
    """Whether pickle's own way, which is the quicker, keeps all of an instance and runs none of its class's code."""
    base = BaseModel if issubclass(kind, BaseModel) else object
    has_hooks = any(getattr(kind, it, None) is not getattr(base, it, None) for it in _PICKLE_HOOKS)
    return kind is defaultdict or (_is_taken_apart(kind) and not has_hooks)


def _contents_of(value: Any) -> Any:
    """Return what the description of a shared object will show, so that it counts towards the size."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, list | tuple | set):
        return list(value)
    members = text.members_of(value)
    return members and dict(members)
