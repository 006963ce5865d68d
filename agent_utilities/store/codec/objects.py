"""Takes users' objects apart and puts them together again: pydantic models, dataclasses, named tuples and enums.

A bare instance is filled in, so no constructor or validator runs a second time.
"""

import dataclasses
import typing
import zlib
from collections.abc import Callable
from dataclasses import MISSING
from enum import Enum
from functools import lru_cache, partial
from typing import Any

from pydantic import BaseModel

from agent_utilities.graph.checks import OutputType, WrongOutputType
from agent_utilities.models.errors import ConfigurationError

Members = dict[str, Any]
"""An object taken apart: its fields, under "v", and whatever else it takes to restore them."""


class SchemaMismatch(ValueError):
    """Raised when a stored value cannot be restored: its class is not among those offered, or has other fields now."""


def is_restorable(kind: type) -> bool:
    """Whether a class is a pydantic model, an enum, a dataclass or a named tuple."""
    return issubclass(kind, (BaseModel, Enum)) or dataclasses.is_dataclass(kind) or _is_a_named_tuple(kind)


def members_of(value: Any) -> Members:
    """Take an instance of a restorable class apart."""
    kind: Any = type(value)
    if isinstance(value, Enum):
        return {"v": value.value}
    fields = {name: getattr(value, name) for name in annotations_of(kind) if hasattr(value, name)}
    if isinstance(value, BaseModel):
        fields |= value.model_extra or {}
        more = {
            "unset": sorted(annotations_of(kind).keys() - value.model_fields_set),
            "hidden": _hidden_fields_of(kind),
            "private": value.__pydantic_private__,
        }
    else:
        others = getattr(value, "__dict__", {}).items()
        private = {name: it for name, it in others if name not in fields and name != "__orig_class__"}
        more = {"private": private | ({"args": value.args} if isinstance(value, BaseException) else {})}
    return {"v": fields, "shape": _shape_of(kind), **{key: it for key, it in more.items() if it}}


def as_shown(parts: Members) -> Any:
    """Return an object's visible fields as plain data, for a reader who does not have the class."""
    fields = parts["v"]
    if "shape" not in parts:
        return fields
    if [*fields] == ["root"]:
        return fields["root"]
    return {name: it for name, it in fields.items() if name not in parts.get("hidden", ())}


def rebuilt(kind: Any, parts: Members) -> Any:
    """Build an instance of `kind` from its members, or raise `SchemaMismatch` if they no longer fit it."""
    fields = parts["v"]
    if issubclass(kind, Enum) == ("shape" in parts):
        raise SchemaMismatch(f"{kind.__name__} is now another kind of class")
    if issubclass(kind, Enum):
        try:
            return kind(fields)
        except ValueError:
            raise SchemaMismatch(f"{kind.__name__} no longer has the value {fields!r}") from None
    if parts["shape"] != _shape_of(kind):
        fields = _fitted(kind, fields)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [fields[name] for name in annotations_of(kind)])

    state = fields | parts.get("private", {})
    if issubclass(kind, BaseModel):
        declared = kind.model_fields
        extra = {name: it for name, it in fields.items() if name not in declared}
        state = {
            "__dict__": {name: fields[name] for name in declared if name in fields},
            "__pydantic_fields_set__": parts["v"].keys() - parts.get("unset", ()),
            "__pydantic_extra__": extra if _allows_extra(kind) else None,
            "__pydantic_private__": parts.get("private", {} if kind.__private_attributes__ else None),
        }
    try:
        value = BaseException.__new__(kind) if issubclass(kind, BaseException) else object.__new__(kind)
        for name, member in state.items():
            object.__setattr__(value, name, member)
    except (TypeError, AttributeError) as error:
        raise SchemaMismatch(f"{kind.__name__} cannot be rebuilt from its fields ({error})") from None
    return value


@lru_cache(maxsize=1_024)
def annotations_of(kind: Any) -> dict[str, Any]:
    """Return the annotations of a class's fields, by name."""
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    names = kind._fields if _is_a_named_tuple(kind) else [field.name for field in dataclasses.fields(kind)]
    hints = hints_of(kind)
    return {name: hints.get(name, Any) for name in names}


def hints_of(annotated: object) -> dict[str, Any]:
    """Return the type hints of a class or a function. If they cannot be resolved, leave out those that are strings."""
    try:
        return typing.get_type_hints(annotated)
    except Exception:  # Such as a name that is imported only for type checkers.
        return {name: it for name, it in getattr(annotated, "__annotations__", {}).items() if not isinstance(it, str)}


def fits(value: Any, annotation: Any) -> bool:
    """Whether a value strictly matches an annotation. One that cannot be checked matches anything."""
    try:
        OutputType(annotation).conform(value, strict=True)
    except WrongOutputType:
        return False
    except ConfigurationError:
        pass  # It is no type that can be checked.
    return True


@lru_cache(maxsize=1_024)
def _shape_of(kind: Any) -> int:
    """Return a checksum of a class's fields and their annotations.

    Annotations can be wrong all along, so values are held to them only once they have changed.
    """
    return zlib.crc32(repr(annotations_of(kind)).replace(kind.__module__, "").encode())


@lru_cache(maxsize=1_024)
def _hidden_fields_of(kind: Any) -> list[str]:
    return [name for name, field in kind.model_fields.items() if field.exclude]


def _fitted(kind: Any, fields: dict[str, Any]) -> dict[str, Any]:
    annotations, defaults = annotations_of(kind), _defaults_of(kind, fields)
    for name in annotations:
        if name not in fields and name not in defaults:
            raise SchemaMismatch(f"{kind.__name__} now needs the field {name!r}")
    for name, value in fields.items():
        if name not in annotations and not _allows_extra(kind):
            raise SchemaMismatch(f"{kind.__name__} no longer has the field {name!r}")
        if not fits(value, annotations.get(name)):
            raise SchemaMismatch(f"{kind.__name__}'s field {name!r} no longer takes a {type(value).__name__}")
    return {name: make() for name, make in defaults.items() if name not in fields} | fields


def _defaults_of(kind: Any, fields: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    if issubclass(kind, BaseModel):
        optional = {name: it for name, it in kind.model_fields.items() if not it.is_required()}
        return {
            name: partial(it.get_default, call_default_factory=True, validated_data=fields)
            for name, it in optional.items()
        }
    if _is_a_named_tuple(kind):
        return {name: partial(kind._field_defaults.get, name) for name in kind._field_defaults}
    return {
        it.name: partial(getattr, it, "default") if it.default_factory is MISSING else it.default_factory
        for it in dataclasses.fields(kind)
        if it.default is not MISSING or it.default_factory is not MISSING
    }


def _allows_extra(kind: Any) -> bool:
    return issubclass(kind, BaseModel) and kind.model_config.get("extra") == "allow"


def _is_a_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")
