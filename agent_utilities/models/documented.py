"""A model whose JSON Schema describes each field by the docstring under it."""

import ast
import inspect
import itertools
import textwrap
from functools import lru_cache

from pydantic import BaseModel, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema


class Documented(BaseModel):
    # pydantic's `use_attribute_docstrings` reads the source as each class is made, which took a third of our import.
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
    try:
        source = inspect.getsource(model)
    except (OSError, TypeError):  # It was made at run time.
        return {}
    found = {}
    for field, below in itertools.pairwise(ast.iter_child_nodes(ast.parse(textwrap.dedent(source)).body[0])):
        match field, below:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found
