"""Holds an answer to the graph's `output_type`."""

from typing import Any, ForwardRef

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai import NativeOutput, PromptedOutput, TextOutput, ToolOutput

from agent_utilities.models.errors import ConfigurationError


class WrongOutputType(TypeError):
    pass


class OutputType:
    def __init__(self, wanted: Any) -> None:
        self._adapter = None if wanted is None else _adapter_for(wanted)
        self._name = wanted.__name__ if isinstance(wanted, type) else str(wanted)

    @property
    def can_be_written_by_a_model(self) -> bool:
        try:
            return self._adapter is None or bool(self._adapter.json_schema())
        except PydanticUserError:
            return False

    def conform(self, answer: Any, *, strict: bool = False) -> Any:
        if self._adapter is None:
            return answer
        try:
            return self._adapter.validate_python((answer,), strict=strict)[0]
        except ValidationError as error:
            problems = "; ".join(": ".join([*map(str, it["loc"][1:]), it["msg"]]) for it in error.errors()[:3])
            raise WrongOutputType(
                f"The answer is a {type(answer).__name__}, not the graph's output_type {self._name} ({problems}). "
                "End the plan in a step that gives that type, or have a synthesizer give it."
            ) from None


def _adapter_for(wanted: Any) -> TypeAdapter[tuple[Any]]:
    if isinstance(wanted, list | tuple | str | ForwardRef | NativeOutput | PromptedOutput | TextOutput | ToolOutput):
        raise ConfigurationError(
            f"output_type must be a type, such as Report or Report | str, not {wanted!r}. "
            "To choose how a model writes it, make the synthesizer an Agent with an output_type of its own."
        )
    # In a tuple, since pydantic takes no config for a type that has its own.
    boxed: Any = tuple.__class_getitem__(wanted)
    try:
        return TypeAdapter(boxed, config=ConfigDict(arbitrary_types_allowed=True))
    except (PydanticUserError, TypeError, AttributeError) as error:
        raise ConfigurationError(f"output_type {wanted!r} cannot be validated. {error}") from None
