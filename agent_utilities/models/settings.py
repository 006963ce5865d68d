"""The base of every limit that a user sets."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails, PydanticUndefined

from agent_utilities.models.errors import ConfigurationError


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


NUMBER = BeforeValidator(_not_a_bool)
Count = Annotated[int, Field(ge=0), NUMBER]
Seconds = Annotated[float, Field(ge=0), NUMBER]


class Settings(BaseModel):
    """Frozen and strict about names: a cap that is silently ignored is no cap."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = " ".join(self._explain(problem) for problem in error.errors())
            raise ConfigurationError(f"{type(self).__name__}: {problems}") from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Unlike pydantic's own, this checks `update`."""
        return type(self)(**{**self.model_dump(exclude_unset=True), **(update or {})})

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            known = difflib.get_close_matches(name, cls.model_fields, n=1) or cls.model_fields
            return f"there is no field {name}. Did you mean {' or '.join(known)}?"
        if problem["type"] == "missing":
            return f"{name} is required."
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        lift = (
            " Pass None for no limit." if cls.model_fields[name].default not in (None, False, PydanticUndefined) else ""
        )
        return f"{name}={problem['input']!r} is refused: {reason}.{lift}"
