"""Makes a value fit for a model to read: files are taken out to be attached, and what cannot be shown is named."""

import dataclasses
from collections import deque
from collections.abc import Iterator, MappingView
from typing import Any

from pydantic import BaseModel

from agent_utilities.models.text import FILES, as_json, members_of, repr_owner

_MOST_DEPTH = 30
_COLLECTIONS: Any = (list, tuple, set, frozenset, deque, MappingView)


class Readable:
    """A value as a model can read it, with a note in place of each file in it."""

    def __init__(self, value: Any) -> None:
        self.files: list[Any] = []
        self.unreadable: dict[str, None] = {}
        """The types in it of which a model can be shown only the name, such as a generator."""
        self._inside: set[int] = set()
        self.value = self._of(value)

    def _of(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, FILES):
            self.files.append(value)
            return f"(attached file {len(self.files)})"
        if isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value)):
            # Its class says how it is written, which may mask a field or add one. So parts are swapped in that output.
            parts = list(_parts_without_a_form(value, set(), _MOST_DEPTH))
            return self._swapped(as_json(value), _Forms(parts)) if parts else value
        if (members := members_of(value)) is not None or isinstance(value, _COLLECTIONS):
            return self._of_a_collection(value, members)
        if _is_unreadable(value):
            self.unreadable[type(value).__name__] = None
            return f"(a {type(value).__name__}, which cannot be shown)"
        return value

    def _of_a_collection(self, value: Any, members: dict[Any, Any] | None) -> Any:
        if id(value) in self._inside or len(self._inside) > _MOST_DEPTH:
            return "(a circular reference)" if id(value) in self._inside else value
        self._inside.add(id(value))
        read = list(map(self._of, value)) if members is None else {key: self._of(it) for key, it in members.items()}
        self._inside.remove(id(value))
        return read

    def _swapped(self, data: Any, forms: "_Forms") -> Any:
        if (part := forms.part_written_as(data)) is not None:
            return self._of(part)
        if isinstance(data, dict):
            return {key: self._swapped(it, forms) for key, it in data.items()}
        return [self._swapped(it, forms) for it in data] if isinstance(data, list) else data


class _Forms:
    """Finds files and objects with no JSON form again in JSON data: a file by its fields, and any other by its repr."""

    def __init__(self, parts: list[Any]) -> None:
        self._files = [(as_json(it), it) for it in parts if isinstance(it, FILES)]
        self._others = {as_json(it): it for it in parts if not isinstance(it, FILES)}

    def part_written_as(self, data: Any) -> Any:
        if isinstance(data, dict) and "kind" in data:
            return next((file for form, file in self._files if form == data), None)
        return self._others.get(data) if isinstance(data, str) else None


def _parts_without_a_form(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Yield the files and the unreadable objects in a value."""
    if value is None or isinstance(value, str | int | float) or id(value) in seen or not depth:
        return
    seen.add(id(value))
    members = members_of(value)
    if isinstance(value, FILES):
        yield value
    elif members is not None or isinstance(value, _COLLECTIONS):
        for it in value if members is None else members.values():
            yield from _parts_without_a_form(it, seen, depth - 1)
    elif _is_unreadable(value):
        yield value


def _is_unreadable(value: object) -> bool:
    """Whether it is an iterator, which reading would use up, or has no `repr` but its type and address."""
    return isinstance(value, Iterator) or repr_owner(value) is object
