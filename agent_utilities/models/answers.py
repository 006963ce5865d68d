"""Checks what a person gives, an answer or an edit, against its JSON Schema.

The schema is all that the store has of a type, so a wrong answer is refused before a resume begins, with no graph.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cache, partial
from typing import Any
from uuid import UUID

import jsonschema
from pydantic import AnyUrl, TypeAdapter
from pydantic_core import to_jsonable_python
from referencing import Registry
from referencing.exceptions import Unresolvable

from agent_utilities.models.masking import MASK, Masker
from agent_utilities.models.settings import MOST_PROBLEMS

MOST_ANSWER_BYTES = 100_000

_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID, "uri": AnyUrl}
_PROBLEM_CHARACTERS = 300


def checked_answer(given: Any, schema: dict[str, Any]) -> Any:
    """Return an answer as JSON data that fits `schema`, or raise `ValueError` with the fields that do not.

    Forms and terminals give only text, so where the schema wants something else, text is read as that.
    """
    return _fitted(_as_data(given), schema)


def checked_edit(given: Any, arguments: Any, schema: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call's `arguments` with those of an edit in their place, or raise `ValueError`."""
    edit = _as_data(given)
    if not isinstance(edit := _read(edit) if isinstance(edit, str) else edit, dict):
        raise ValueError('an edit must be a JSON object of arguments, as in {"usd": 40}')
    # A form sends back all that it was shown, in which secrets are masked.
    masked = {name: shown for name, shown in Masker().data(arguments).items() if shown != arguments.get(name)}
    changed = {name: value for name, value in edit.items() if name not in masked or value != masked[name]}
    for name, value in changed.items():
        # Whatever the schema allows: a tool that ignores a misspelt name would run with the model's value.
        if name not in arguments and name not in schema.get("properties", {}):
            raise ValueError(f"{name:.200}: the tool has no such argument")
        if MASK in json.dumps(value) and MASK not in json.dumps(arguments.get(name)):
            raise ValueError(f"{name}: it has {MASK}, which stands for a secret. Give its whole value, or leave it out")
    return dict(_fitted({**arguments, **changed}, schema))


def _as_data(given: Any) -> Any:
    try:
        text = json.dumps(to_jsonable_python(given), allow_nan=False, ensure_ascii=False)
        size = len(text.encode())
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON data or a model of such data") from None
    if size > MOST_ANSWER_BYTES:
        raise ValueError(f"it is {size:,} bytes, over the limit of {MOST_ANSWER_BYTES:,}")
    return json.loads(text)


def _fitted(data: Any, schema: dict[str, Any]) -> Any:
    # With a registry of its own, it fetches no schema that an MCP server refers to.
    validator = jsonschema.Draft202012Validator(schema, format_checker=_format_checker(), registry=Registry())
    try:
        for _ in ("the whole", "its fields"):
            texts = {tuple(it.absolute_path): it.instance for it in _wrong_texts(validator.iter_errors(data))}
            for path, text in texts.items():
                data = _with(data, path, _read(str(text)))
        problems = [jsonschema.exceptions.best_match([it]) for it in validator.iter_errors(data)]
    except (re.error, Unresolvable):  # The type itself still checks it, where it is used.
        return data
    if problems:
        raise ValueError("; ".join(map(_described, problems[:MOST_PROBLEMS])))
    return data


def _wrong_texts(errors: Iterable[jsonschema.ValidationError]) -> Iterator[jsonschema.ValidationError]:
    for error in errors:
        if isinstance(error.instance, str):
            yield error
        else:
            yield from _wrong_texts(error.context or ())


def _read(text: str) -> Any:
    """Return the JSON value, or the yes or no, that `text` spells. Other text stays as it is."""
    with suppress(ValueError, RecursionError):
        return _as_data(json.loads(text))
    with suppress(ValueError):
        return TypeAdapter(bool).validate_python(text.strip())
    return text


def _with(data: Any, path: tuple[Any, ...], value: Any) -> Any:
    if not path:
        return value
    data[path[0]] = _with(data[path[0]], path[1:], value)
    return data


def _described(error: jsonschema.ValidationError) -> str:
    place, message = ".".join(map(str, error.absolute_path)), error.message
    if len(message) > _PROBLEM_CHARACTERS:  # It begins with the value, and ends with what is wrong.
        message = f"... {message[-_PROBLEM_CHARACTERS:]}"
    return f"{place}: {message}" if place else message


@cache
def _format_checker() -> jsonschema.FormatChecker:
    """Return a checker that reads formats as pydantic does, which wrote them."""
    checker = jsonschema.FormatChecker(formats=())
    for name, kind in _FORMATS.items():
        checker.checks(name, raises=ValueError)(partial(_is_a, TypeAdapter(kind)))
    return checker


def _is_a(adapter: TypeAdapter[Any], value: object) -> bool:
    if isinstance(value, str):
        adapter.validate_python(value)
    return True
