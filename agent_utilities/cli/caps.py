"""A flag for each cap, named for its field."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent_utilities.models.caps import CAPS, INPUT_LIMIT, CapRow, field_of, flag_of
from agent_utilities.models.errors import ConfigurationError

if TYPE_CHECKING:
    from agent_utilities.targets.setup import Setup

Flags = Mapping[str, Any]
"""The cap flags that were given, by field name. None lifts a cap."""

_FLAGS = {field_of(cap): row for cap, row in CAPS.items()} | {
    INPUT_LIMIT: CapRow("input tokens", "Input tokens of any one request.")
}


def with_cap_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `caps` with a flag for each cap."""

    @functools.wraps(command)
    def flagged(**arguments: Any) -> None:
        given = {name: text.strip() for name in _FLAGS if (text := arguments.pop(name)) is not None}
        command(caps={name: None if it.lower() in ("none", "null") else it for name, it in given.items()}, **arguments)

    signature = inspect.signature(command)
    parameters = [it for it in signature.parameters.values() if it.name != "caps"]
    for name, row in _FLAGS.items():
        kind = Annotated[str | None, typer.Option(flag_of(name), metavar=row.unit, help=row.help)]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    vars(flagged)["__signature__"] = signature.replace(parameters=parameters)
    flagged.__annotations__ = {it.name: it.annotation for it in parameters}
    return flagged


def with_caps(setup: "Setup[Any, Any]", flags: Flags) -> "Setup[Any, Any]":
    """Return `setup` with the flags' caps in place of its own."""
    from dataclasses import replace

    from agent_utilities.models.usage import ExecutionBudget
    from agent_utilities.orchestration.loop_guards import LoopGuards

    caps, guards = {name: value for name, value in flags.items() if name != INPUT_LIMIT}, setup.guards
    with naming_flags(flags):
        if INPUT_LIMIT in flags:
            guards = (guards or LoopGuards()).model_copy(update={INPUT_LIMIT: flags[INPUT_LIMIT]})
        return replace(setup, budget=(setup.budget or ExecutionBudget()).model_copy(update=caps), guards=guards)


@contextmanager
def naming_flags(flags: Flags) -> Iterator[None]:
    """Reword the errors of settings that are made from `flags`, so that they name the flags."""
    try:
        yield
    except ConfigurationError as error:
        from agent_utilities.targets.problems import problems_in

        if error.validation is None:
            raise
        problems = problems_in(*error.validation, dict(flags))
        raise ConfigurationError("\n".join(f"{flag_of(str(at[0]))}: {problem}" for at, problem in problems)) from None
