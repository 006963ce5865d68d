"""Stores values as JSON and gives them back with their types.

Anything that JSON lacks becomes `{"$": tag, "v": data}`. A class must be one that the caller offers, or a data
class that is loaded already: nothing is imported.
"""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from agent_utilities.models.errors import describe
from agent_utilities.models.text import as_json
from agent_utilities.store.codec.forms import FORMS, FORMS_BY_TAG
from agent_utilities.store.codec.objects import SchemaMismatch, as_shown, is_restorable, members_of, rebuilt

_LARGEST_PLAIN_INT = 2**63


class NotKept(ValueError):
    """The value had no form as data."""


class Classes:
    """Those to prefer. They can be local to a function, or in a module that has another name now."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._named: dict[str, list[type]] = {}
        for kind in classes:
            self._named.setdefault(kind.__qualname__, []).append(kind)

    def find(self, name: str, module: str) -> type:
        # A script's module is `__main__` in one process and has a name in the next, so the module only breaks ties.
        named = self._named.get(name, [])
        found = next((kind for kind in named if kind.__module__ == module), named[0] if len(named) == 1 else None)
        if found := found or _loaded(name, module):
            return found
        raise SchemaMismatch(
            f"its class {name} is neither named by the graph nor loaded. Import it, or annotate it as the result"
        )


def _loaded(name: str, module: str) -> type | None:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # A module's `__getattr__` can import.
    if found is None and module.startswith("agent_utilities."):  # One of our public classes, which has moved since.
        found = getattr(sys.modules["agent_utilities"], name, None)
    return found if isinstance(found, type) and is_restorable(found) else None


@dataclasses.dataclass(frozen=True, slots=True)
class Stored:
    """A value as the journal has it."""

    data: Any
    shown: Any = None

    def restored(self, classes: Classes) -> Any:
        """Raises `SchemaMismatch` or `NotKept`, and nothing else."""
        try:
            return decode(self.data, classes)
        except (SchemaMismatch, NotKept):
            raise
        except Exception as error:  # A class can run code of its own, as in hashing a member of a set.
            raise SchemaMismatch(f"rebuilding it raised {describe(error)}") from error

    @property
    def is_whole(self) -> bool:
        return _is_whole(self.data)

    def plain(self) -> Any:
        """As JSON data, for a reader who has no classes."""
        return as_json(decode(self.data, None)) if self.shown is None else self.shown


def encode(value: Any) -> Any:
    """Never fails. What cannot be restored is kept as a description."""
    try:
        return _encode(value)
    except Exception:
        return _not_kept(value)


def decode(data: Any, classes: Classes | None) -> Any:
    """With no `classes`, objects come back as dicts of what they would show in JSON."""
    if isinstance(data, list):
        return [decode(item, classes) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: decode(item, classes) for key, item in data.items()}
    tag = data["$"]
    if tag == "not kept":
        if classes is None:
            return data["v"]
        raise NotKept(f"it holds a value of class {data['class']}, which cannot be stored")
    if tag == "object":
        parts = {key: decode(item, classes) for key, item in data.items()}
        return as_shown(parts) if classes is None else rebuilt(classes.find(data["class"], data["module"]), parts)
    form, inner = FORMS_BY_TAG[tag], decode(data["v"], classes)
    return form.restore(inner) if classes or form.show is None else form.show(inner)


def _is_whole(data: Any) -> bool:
    if isinstance(data, dict):
        return data.get("$") != "not kept" and all(map(_is_whole, data.values()))
    return not isinstance(data, list) or all(map(_is_whole, data))


def _encode(value: Any) -> Any:
    kind = type(value)
    if (
        kind is str
        or value is None
        or kind is bool
        or kind is float
        or (kind is int and abs(value) < _LARGEST_PLAIN_INT)
    ):
        return value
    if kind is list:
        return [_encode(item) for item in value]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: _encode(item) for key, item in value.items()}
    if kind is Stored:
        return value.data
    if form := FORMS.get(kind):
        return {"$": form.tag, "v": _encode(form.simplify(value))}
    if is_restorable(kind):
        return {"$": "object", "class": kind.__qualname__, "module": kind.__module__, **_encode(members_of(value))}
    return _not_kept(value)


def _not_kept(value: Any) -> dict[str, Any]:
    return {"$": "not kept", "class": type(value).__qualname__, "v": as_json(value)}
