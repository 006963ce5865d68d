"""Checks a plan, and an answer's type."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from types import MappingProxyType
from typing import Any, ForwardRef, Protocol

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai import NativeOutput, PromptedOutput, TextOutput, ToolOutput

from agent_utilities.graph.arguments import Arguments, WrongArguments
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.plan import Plan, Step

_NO_STEPS: Mapping[str, Step] = MappingProxyType({})


class Signature(Protocol):
    """What a specialist takes and gives, as far as a plan is held to it."""

    @property
    def arguments(self) -> Arguments: ...
    @property
    def gives_a_list(self) -> bool | None: ...
    @property
    def is_an_agent(self) -> bool: ...


def problem_in(
    plan: Plan,
    *,
    specialists: Mapping[str, Signature],
    reserved: Collection[str],
    finished: Mapping[str, Step] = _NO_STEPS,
    partly_done: Mapping[str, Step] = _NO_STEPS,
    by_a_model: bool = False,
) -> str | None:
    """Return why `plan` cannot run and how to mend it, in words for a person or a model, or None if it can run."""

    def problems() -> Iterator[str]:
        if by_a_model and not (plan.steps or plan.final):
            yield "It has no steps, so there is nothing to wait for. Add a step, or set `final` to true."
        yield from _problems_with_ids(plan, reserved, finished, partly_done)
        for step in plan.steps:
            yield from _problems_with_specialist(step, specialists, by_a_model=by_a_model)
        known = {**partly_done, **finished, **{step.id: step for step in plan.steps}}
        for step in plan.steps:
            yield from _problems_with_needs(step, known, specialists, by_a_model=by_a_model)
        try:
            TopologicalSorter({step.id: step.waits_for for step in plan.steps}).prepare()
        except CycleError as error:
            yield f"Its steps need each other in a cycle: {' -> '.join(error.args[1])}. Drop one of those needs."

    return next(problems(), None)


def _problems_with_ids(
    plan: Plan, reserved: Collection[str], finished: Mapping[str, Step], partly_done: Mapping[str, Step]
) -> Iterator[str]:
    ids: set[str] = set()
    for step in plan.steps:
        if step.id in ids:
            yield f"Two steps have the id {step.id!r}. Give each its own."
        ids.add(step.id)
        if step.id in reserved:
            yield f"The id {step.id!r} belongs to the graph's {step.id}. Give the step another."
        if (done := finished.get(step.id) or partly_done.get(step.id)) and not repeats(step, done):
            what = "finished" if step.id in finished else "finished some items"
            yield f"Step {step.id!r} has {what} with another task. Repeat it unchanged, or use a new id."
    mapped = {it.id for it in (*finished.values(), *partly_done.values(), *plan.steps) if it.over is not None}
    for id in (*ids, *finished) if mapped else ():
        if (whole := id.rpartition("[")[0]) in mapped:
            yield f"The id {id!r} is like those of the items of step {whole!r}. Give one of the two steps another."


def repeats(step: Step, done: Step) -> bool:
    """Whether `step` is the same work as `done`. With a new input, the old result would be stale."""
    same = all(getattr(step, name) == getattr(done, name) for name in ("specialist", "task", "args", "over"))
    return same and set(step.inputs) <= set(done.inputs)


def _problems_with_specialist(step: Step, specialists: Mapping[str, Signature], *, by_a_model: bool) -> Iterator[str]:
    if step.specialist not in specialists:
        known = ", ".join(map(repr, specialists))
        yield f"Step {step.id!r} names the unknown specialist {step.specialist!r}. Use one of {known}."
        return
    try:
        specialists[step.specialist].arguments.validated(step.args, by_a_model=by_a_model)
    except WrongArguments as error:
        note = "" if step.over is None or by_a_model else " An item is no argument: a function reads it as ctx.item."
        yield f"Step {step.id!r} has wrong args for {step.specialist!r} ({error}).{note}"


def _problems_with_needs(
    step: Step, known: Mapping[str, Step], specialists: Mapping[str, Signature], *, by_a_model: bool
) -> Iterator[str]:
    for need in step.inputs:
        if need not in known:
            yield f"Step {step.id!r} needs {need!r}, which is not the id of a step. Add it, or drop the need."
    if step.over is None:
        return
    if (source := known.get(step.over)) is None:
        yield f"Step {step.id!r} goes over {step.over!r}, which is not the id of a step. Name one that gives a list."
        return
    # A function's annotation can be wrong, and whoever wrote a plan in code may know that.
    giver = specialists[source.specialist]
    if source.over is None and giver.gives_a_list is False and (by_a_model or giver.is_an_agent):
        fix = "Drop `over`, or name another step" if by_a_model else "Give that agent an output_type such as list[str]"
        yield f"Step {step.id!r} goes over {step.over!r}, whose specialist gives no list. {fix}."


def end_steps(steps: Iterable[Step]) -> list[str]:
    """Return the ids of the steps that no other needs."""
    steps = list(steps)
    needed = {need for step in steps for need in step.waits_for}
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
