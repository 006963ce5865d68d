"""Finds the classes that a graph's own code names, to restore its values with."""

import dataclasses
import inspect
import typing
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from types import CodeType, ModuleType
from typing import Any, cast

from pydantic import BaseModel, RootModel
from pydantic_ai import NativeOutput, PromptedOutput, TextOutput, ToolOutput, ToolReturn
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import CachePoint, TextContent
from pydantic_ai.toolsets import FunctionToolset

from agent_utilities.models.external import SshResult
from agent_utilities.models.plan import Plan, Verdict
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import FILES
from agent_utilities.store.encoding.objects import hints_of, is_restorable
from agent_utilities.store.encoding.values import Classes

_ALWAYS = (*FILES, TextContent, CachePoint, ToolReturn, Plan, Verdict, SshResult, GraphResult)


def classes_named_by(*sources: object) -> Classes:
    """`sources` are types, agents and functions. A class brings those of its fields, and its subclasses."""
    seen: dict[int, object] = {}
    queue: list[object] = [*_ALWAYS, *sources]
    while queue:
        source = queue.pop()
        if id(source) not in seen:
            seen[id(source)] = source
            queue += _named_by(source)
    return Classes(it for it in seen.values() if _is_a_class(it) and is_restorable(it))


class ClassesOnDemand(Classes):
    """Finding them takes milliseconds, and most values have no class to look up."""

    def __init__(self, sources: tuple[object, ...]) -> None:
        self._sources = sources

    @cached_property
    def _found(self) -> Classes:
        return classes_named_by(*self._sources)

    def find(self, name: str, module: str) -> type:
        return self._found.find(name, module)


@cache
def classes_of_prompts() -> Classes:
    """Finding them takes longer than the rest of starting a run."""
    return classes_named_by()


def declared_output(worker: object) -> Any:
    """None if it declares none."""
    if isinstance(worker, AbstractAgent):
        return getattr(worker.output_type, "outputs", getattr(worker.output_type, "output", worker.output_type))
    return hints_of(_function_of(worker)).get("return")


def _named_by(source: object) -> Iterator[object]:
    if isinstance(source, list | tuple):
        yield from source
    elif origin := typing.get_origin(source):
        yield from (origin, *typing.get_args(source))
    elif isinstance(source, type):
        yield from _named_by_class(source)
    elif isinstance(source, AbstractAgent):
        tools = [it.tools.values() for it in source.toolsets if isinstance(it, FunctionToolset)]
        yield from (source.output_type, *(tool.function for toolset in tools for tool in toolset))
    elif isinstance(source, NativeOutput | PromptedOutput | ToolOutput | TextOutput):
        yield from (getattr(source, name, None) for name in ("outputs", "output", "output_function"))
    elif callable(source):
        yield from _named_by_function(_function_of(source))
    elif type(source).__name__ == "TypeAliasType":
        yield getattr(source, "__value__", None)
    elif dataclasses.is_dataclass(source):  # Such as a graph that a step runs, or a `Specialist`.
        members = [getattr(source, it.name, None) for it in dataclasses.fields(source)]
        yield from (it for member in members for it in (member.values() if isinstance(member, dict) else [member]))


def _named_by_class(kind: type) -> Iterator[object]:
    if issubclass(kind, BaseModel):
        yield from (field.annotation for field in kind.model_fields.values())
        is_open_ended = kind in (BaseModel, RootModel) or not kind.model_fields
    else:
        yield from _field_types_of(cast(Hashable, kind)) if is_restorable(kind) or issubclass(kind, dict) else ()
        is_open_ended = not dataclasses.is_dataclass(kind)
    if not is_open_ended:
        yield from type.__subclasses__(kind)


@lru_cache(maxsize=1_024)
def _field_types_of(kind: Hashable) -> tuple[object, ...]:
    """Resolving those of pydantic-ai's classes would block the event loop for 50 ms at every resume."""
    return tuple(hints_of(kind).values())


def _named_by_function(function: Any) -> Iterator[object]:
    if not inspect.isfunction(function):
        return
    yield hints_of(function).get("return")
    names = set(_names_in(function.__code__))
    used = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            used.append(cell.cell_contents)
    used += [vars(it)[name] for it in used if isinstance(it, ModuleType) for name in names & vars(it).keys()]
    # Helpers are followed within the function's own package, and not into libraries.
    package = (function.__module__ or "").partition(".")[0]
    yield from (it for it in used if not inspect.isfunction(it) or (it.__module__ or "").partition(".")[0] == package)
    yield from (hints_of(it).get("return") for it in used if inspect.isfunction(it))
    yield from (type(it) for it in used if is_restorable(type(it)))
    yield from (it for it in list(function.__globals__.values()) if _is_a_class(it) and is_restorable(it))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _function_of(worker: Any) -> Any:
    worker = worker.func if isinstance(worker, partial) else worker
    if not inspect.isroutine(worker) and callable(worker):
        worker = type(worker).__call__
    return inspect.unwrap(getattr(worker, "__func__", worker))


def _is_a_class(candidate: object) -> typing.TypeGuard[type]:
    return isinstance(candidate, type) and typing.get_origin(candidate) is None
