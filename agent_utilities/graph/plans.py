"""Questions about a plan's shape."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from agent_utilities.models.plan import Plan, Step


def fault_in(
    plan: Plan, *, specialists: Collection[str], reserved: Collection[str], finished: Mapping[str, Step]
) -> str | None:
    """Why `plan` cannot run and how to mend it, in words for a person or a model."""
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
    """The ids of the steps that no other needs."""
    steps = list(steps)
    needed = {need for step in steps for need in step.needs}
    return [step.id for step in steps if step.id not in needed]
