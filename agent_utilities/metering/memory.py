"""Keeps what has been learned about an agent, a model or a run for as long as that object lives."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Memory(Generic[T]):
    """A value for each object, made on first use. Agents and models cannot be hashed, so it goes by their ids."""

    def __init__(self, new: Callable[[], T]) -> None:
        self._new = new
        self._values: dict[int, T] = {}

    def of(self, owner: object) -> T:
        """Return the value of `owner`."""
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None)
            self._values.setdefault(id(owner), self._new())
        return self._values[id(owner)]
