"""A model whose JSON Schema describes each field by the docstring under it."""

import inspect
import textwrap
from functools import lru_cache

from pydantic import BaseModel, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema


class Documented(BaseModel):
    """A pydantic model whose JSON Schema describes each field by the docstring under it.

    The docstrings are read only when a schema is wanted: `use_attribute_docstrings` adds a quarter to our import time.
    """

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for base in cls.__mro__[: cls.__mro__.index(Documented)]:
            for name in _docstrings_in(base).keys() & properties.keys():
                properties[name].setdefault("description", _docstrings_in(base)[name])
        return schema


@lru_cache(maxsize=256)
def _docstrings_in(model: type) -> dict[str, str]:
    import griffe

    try:
        source = textwrap.dedent(inspect.getsource(model))
    except (OSError, TypeError):  # It was made at run time.
        return {}
    [parsed] = griffe.visit("model", None, source).classes.values()  # type: ignore[arg-type]
    return {name: it.docstring.value for name, it in parsed.attributes.items() if it.docstring}
