"""A specialist's typed arguments: their schema for a planner, and their validation."""

import copy
import inspect
import json
import typing
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from agent_utilities.models.errors import ConfigurationError, describe
from agent_utilities.models.plan import parsed
from agent_utilities.models.text import has_surrogate

_MOST_PROBLEMS = 5


class WrongArguments(ValueError):
    """A step's arguments do not fit its specialist's schema."""


class Arguments:
    """The arguments that a specialist takes. With no `kind`, it takes none."""

    def __init__(self, kind: Any = None, offered: Any = None, with_own_defaults: Collection[str] = ()) -> None:
        self.offered = offered
        """The type that a model planner is shown and held to. None if there is nothing for it to give."""
        self._with_own_defaults = with_own_defaults
        self._adapter: TypeAdapter[Any] | None = kind and TypeAdapter(kind)

    @classmethod
    def of_type(cls, kind: Any) -> Self:
        """Return the arguments that a pydantic model, a dataclass or a `TypedDict` describes."""
        if not (isinstance(kind, type) and "properties" in (_schema_of(kind) or ())):
            raise ConfigurationError(f"args must be a pydantic model whose fields have a JSON form, not {kind!r}.")
        return cls(kind, kind)

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Self:
        """Return a function's parameters after the first.

        A default can be a secret or a client, or bind a loop's variable. So a model is never shown one, and is offered
        a parameter that has one only if it is annotated as data.
        """
        parameters = _parameters_of(function)
        bound = function.keywords if isinstance(function, partial) else {}
        fields, offered = {}, {}
        for it in parameters:
            if it.kind not in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY) or it.name in bound:
                continue
            kind = Any if it.annotation is it.empty else resolved(it.annotation, function)
            is_data = kind is not None and _is_data(kind, it.default)
            if it.default is it.empty and not is_data:
                raise ConfigurationError(
                    f"Its parameter {it.name!r} is annotated {inspect.formatannotation(it.annotation)}, which "
                    f"{'cannot be looked up' if kind is None else 'has no JSON form'}, so no plan could give it. "
                    "Bind it with functools.partial, or hand it over in deps."
                )
            if is_data:
                fields[it.name] = _with_default(kind, it.default)
                if it.default is it.empty or it.annotation is not it.empty:
                    offered[it.name] = fields[it.name]
        takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters)
        kind = typed_dict("Arguments", fields, is_open=takes_any) if fields or takes_any else None
        has_its_own = {
            it.name for it in parameters if it.default is not it.empty and not isinstance(it.default, FieldInfo)
        }
        return cls(kind, typed_dict(_name_for(function), offered) if offered else None, has_its_own)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of what a model planner may give."""
        schema = (self.offered and _schema_of(self.offered)) or {}
        return {key: it for key, it in schema.items() if key != "title"}

    @cached_property
    def has_a_fixed_shape(self) -> bool:
        """Whether a strict schema can describe them, which rules out a value of any type and a mapping."""
        return not self.offered or _is_fixed(self.schema, self.schema.get("$defs", {}), ())

    def validated(self, given: Mapping[str, Any], *, by_a_model: bool = False) -> Any:
        """Return a step's arguments with their types, or raise `WrongArguments`."""
        if given:
            _refuse_unknown(given, self.schema if by_a_model else self._whole_schema)
        if self._adapter is None:
            return {}
        try:
            valid = self._validate(self._adapter, given)
        except ValidationError as error:
            problems = error.errors()
        except Exception as error:  # A validator's own.
            raise WrongArguments(describe(error)) from error
        else:
            for name in (it for it in self._with_own_defaults if it not in given):
                valid.pop(name, None)  # An annotation can have another default than the function's.
            return valid
        # Models write null for an argument that they mean to leave out, and a list or an object as text.
        wrong = {it["loc"][0] for it in problems if it["loc"]}
        mended = {
            key: parsed(it) if key in wrong else it for key, it in given.items() if it is not None or key not in wrong
        }
        if len(mended) < len(given) or any(it is not given[key] for key, it in mended.items()):
            return self.validated(mended)
        described = (": ".join(filter(None, [".".join(map(str, it["loc"])), it["msg"]])) for it in problems)
        raise WrongArguments("; ".join(list(described)[:_MOST_PROBLEMS]))

    def _validate(self, adapter: TypeAdapter[Any], given: Mapping[str, Any]) -> Any:
        """Validate as JSON, which even a strict model takes a date from. A misspelt key is refused at any depth."""
        extra: Literal["forbid"] | None = None if self._takes_other_keys else "forbid"
        if has_surrogate(json.dumps(given, ensure_ascii=False)):  # Such as a file's name, which JSON cannot carry.
            return adapter.validate_python(copy.deepcopy(given), extra=extra)
        return adapter.validate_json(json.dumps(given), extra=extra)

    @cached_property
    def _takes_other_keys(self) -> bool:
        objects = [self._whole_schema, *self._whole_schema.get("$defs", {}).values()]
        return any(it.get("additionalProperties") for it in objects)

    @cached_property
    def _whole_schema(self) -> dict[str, Any]:
        return _inlined(self._adapter.json_schema()) if self._adapter else {}


def resolved(annotation: Any, function: Any) -> Any:
    """Return the type that one of a function's annotations names, or None if it cannot be looked up."""
    while isinstance(function, partial):
        function = function.func
    code = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    try:
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, getattr(code, "__globals__", {}), include_extras=True)["it"]
    except Exception:  # Such as a name that is imported only for type checkers.
        return None


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # Some built-ins have no signature.
        return []


def _name_for(function: Any) -> str:
    """Return a name for the type of a function's arguments, which a schema shows."""
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", "")
    return f"{name}_args" if name.isidentifier() and name.isascii() else "args"


def _is_data(kind: Any, default: object) -> bool:
    """Whether a plan could give a parameter of this type."""
    try:
        return _schema_of(typed_dict("Probe", {"it": _with_default(kind, default)})) is not None
    except Exception:  # Such as `Final`, which no field can be.
        return False


def _with_default(kind: Any, default: object) -> Any:
    """Return the type of a parameter's field. One that is left out gets the function's own default."""
    if isinstance(default, FieldInfo):
        return Annotated[kind, default]
    return kind if default is inspect.Parameter.empty else NotRequired[kind]


def typed_dict(name: str, fields: dict[str, Any], *, is_open: bool = False) -> Any:
    """Return a `TypedDict` that takes no other keys, unless it `is_open`."""
    make: Any = TypedDict
    return with_config(ConfigDict(extra="allow" if is_open else "forbid"))(make(name, fields))


def _refuse_unknown(given: Collection[str], schema: Mapping[str, Any]) -> None:
    known = schema.get("properties", {})
    unknown = [] if schema.get("additionalProperties") else [it for it in given if it not in known]
    if unknown:
        takes = ", ".join(known) or "none, so say it in the task"
        raise WrongArguments(f"there is no argument {unknown[0]!r}; it takes {takes}")


def _is_fixed(schema: Mapping[str, Any], definitions: Mapping[str, Any], around: tuple[str, ...]) -> bool:
    if reference := schema.get("$ref"):
        definition = definitions[reference.rpartition("/")[2]]
        return reference not in around and _is_fixed(definition, definitions, (*around, reference))
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return all(_is_fixed(it, definitions, around) for it in members)
    if schema.get("type") == "array":
        return _is_fixed(schema.get("items", {}), definitions, around)
    if schema.get("type") == "object":
        is_closed = "properties" in schema and not schema.get("additionalProperties")
        return is_closed and all(_is_fixed(it, definitions, around) for it in schema["properties"].values())
    return "type" in schema


class _Untitled(GenerateJsonSchema):
    """Leaves out the titles that only repeat a field's name, since a prompt pays for them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _schema_of(kind: Any) -> dict[str, Any] | None:
    try:
        return _inlined(TypeAdapter(kind).json_schema(schema_generator=_Untitled))
    except Exception:  # An annotation can be any object at all.
        return None


def _inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a schema with its properties at the top. That of a recursive model only refers to them."""
    if "$ref" not in schema:
        return schema
    return {**schema["$defs"][schema["$ref"].rpartition("/")[2]], "$defs": schema["$defs"]}
