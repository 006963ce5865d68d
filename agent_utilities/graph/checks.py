"""Checks a plan's shape, and an answer's type."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, ForwardRef

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai import NativeOutput, PromptedOutput, TextOutput, ToolOutput

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.plan import Plan, Step


def problem_in(
    plan: Plan, *, specialists: Collection[str], reserved: Collection[str], finished: Mapping[str, Step]
) -> str | None:
    """Return why `plan` cannot run and how to mend it, in words for a person or a model, or None if it can run."""
    ids: set[str] = set()
    for step in plan.steps:
        if step.id in ids:
            return f"Two steps have the id {step.id!r}. Give each its own."
        ids.add(step.id)
        if step.id in reserved:
            return f"The id {step.id!r} belongs to the graph's {step.id}. Give the step another."
        if step.specialist not in specialists:
            known = ", ".join(map(repr, specialists))
            return f"Step {step.id!r} names the unknown specialist {step.specialist!r}. Use one of {known}."
        if (done := finished.get(step.id)) and not _repeats(step, done):
            return f"Step {step.id!r} has finished with another task. Repeat it unchanged, or use a new id."
    for step in plan.steps:
        for need in step.needs:
            if need not in ids and need not in finished:
                return f"Step {step.id!r} needs {need!r}, which is not the id of a step. Add it, or drop the need."
    try:
        TopologicalSorter({step.id: step.needs for step in plan.steps}).prepare()
    except CycleError as error:
        return f"Its steps need each other in a cycle: {' -> '.join(error.args[1])}. Drop one of those needs."
    return None


def _repeats(step: Step, done: Step) -> bool:
    # With a new input, the old result would be stale.
    return (step.specialist, step.task) == (done.specialist, done.task) and set(step.needs) <= set(done.needs)


def end_steps(steps: Iterable[Step]) -> list[str]:
    """Return the ids of the steps that no other needs."""
    steps = list(steps)
    needed = {need for step in steps for need in step.needs}
    return [step.id for step in steps if step.id not in needed]


class WrongOutputType(TypeError):
    """The answer is not of the graph's `output_type`."""


class OutputType:
    """Checks answers against a graph's `output_type`. With None, any answer will do."""

    def __init__(self, wanted: Any) -> None:
        self._adapter = None if wanted is None else _adapter_for(wanted)
        self._name = wanted.__name__ if isinstance(wanted, type) else str(wanted)

    @property
    def can_be_written_by_a_model(self) -> bool:
        """Whether the type has a JSON Schema, or there is no type to meet."""
        try:
            return self._adapter is None or bool(self._adapter.json_schema())
        except PydanticUserError:
            return False

    def conform(self, answer: Any, *, strict: bool = False) -> Any:
        """Return `answer` validated as the type, or raise `WrongOutputType`."""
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
