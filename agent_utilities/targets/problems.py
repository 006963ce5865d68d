"""Turns pydantic's errors on a graph file or a request into a place and a plain sentence each."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails
from typing_extensions import is_typeddict

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.settings import MOST_PROBLEMS, did_you_mean, reason_of

KeyPath = tuple[str | int, ...]

_MOST_CHARACTERS = 80
_MOST_KEYS_LISTED = 20


class RefusedKey(ValueError):
    """Raised by the check of a whole entry, for a mistake that is to be reported at one of its keys."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(reason)
        self.key = key


class UnknownKey(RefusedKey):
    """Raised for a key that does not belong. The message suggests a known key, or lists them."""

    def __init__(self, key: str, known: Collection[str]) -> None:
        listed = f" The keys are {', '.join(sorted(known))}." if 0 < len(known) <= _MOST_KEYS_LISTED else ""
        super().__init__(key, f"there is no such key here.{did_you_mean(key.lower(), known) or listed}")


class _Problem(NamedTuple):
    """One mistake in the data: its place, whether it is unknown, missing or wrong, and a sentence on it."""

    place: KeyPath
    kind: str
    text: str


def problems_in(model: type[BaseModel], errors: Sequence[ErrorDetails], data: Any) -> list[tuple[KeyPath, str]]:
    """Return the place in `data` and a sentence for each real mistake among a model's validation errors."""
    found = list(_flattened(model, errors[: 5 * MOST_PROBLEMS], data, ()))
    # A key that is missing beside an unknown one is most likely that one, misspelt.
    unknown = {it.place[:-1] for it in found if it.kind == "unknown"}
    found = [it for it in found if it.kind != "missing" or it.place[:-1] not in unknown]
    # A value that fits no member of a union fails once for each. The deepest failure is in the one that was meant.
    around = {it.place[:depth] for it in found for depth in range(len(it.place))}
    problems: dict[KeyPath, str] = {}
    for it in found:
        if it.kind != "wrong" or it.place not in around:
            problems.setdefault(it.place, it.text)
    return list(problems.items())[:MOST_PROBLEMS]


def _flattened(model: Any, errors: Sequence[ErrorDetails], data: Any, outer: KeyPath) -> Iterator[_Problem]:
    for error in errors:
        inner, value = _follow(data, error["loc"])
        place, cause = (*outer, *inner), error.get("ctx", {}).get("error")
        if isinstance(cause, ConfigurationError) and cause.validation:
            yield from _flattened(*cause.validation, value, place)
        elif isinstance(cause, RefusedKey):
            yield _Problem((*place, cause.key), "unknown", str(cause))
        elif error["type"] == "extra_forbidden":
            known = _keys_at(model, inner[:-1]) - {place[-1]}
            yield _Problem(place, "unknown", str(UnknownKey(str(place[-1]), known)))
        elif error["type"] == "missing":
            yield _Problem((*place, error["loc"][-1]), "missing", "this key is required.")
        else:
            is_secret = not {"credentials", "ssh", "headers", "env", "provider"}.isdisjoint(place)
            yield _Problem(place, "wrong", _reason(error, shows_input=not is_secret and cause is None))


def _follow(data: Any, location: KeyPath) -> tuple[KeyPath, Any]:
    """Follow an error's location into `data`, and return the place and the value there.

    It leaves out what is not in the data: pydantic also names the members of unions.
    """
    place: list[str | int] = []
    for key in location:
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and key in range(len(data))):
            place.append(key)
            data = data[key]  # type: ignore[index]
    return tuple(place), data


def _keys_at(kind: Any, place: KeyPath) -> set[str]:
    """Return the keys of any model that can stand at `place` in a `kind`."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        fields = {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
        return _keys_at(fields.get(str(place[0])), place[1:]) if place else set(fields)
    if is_typeddict(kind):
        return set(kind.__annotations__)
    is_container = getattr(kind, "__origin__", None) in (dict, list, tuple, Mapping)
    return {key for member in get_args(kind) for key in _keys_at(member, place[1:] if is_container else place)}


def _reason(error: ErrorDetails, *, shows_input: bool) -> str:
    reason = reason_of(error)
    if error["type"] in ("model_type", "dict_type", "model_attributes_type"):
        reason = "it should be keys and values"
    elif error["type"] in ("list_type", "tuple_type"):
        reason = "it should be a list"
    given = error["input"]
    shown = f", not {given!r:.{_MOST_CHARACTERS}}" if shows_input and not isinstance(given, dict | list) else ""
    return f"{reason}{shown}."
