"""Finds the classes that a graph's types and annotations name, to restore its values with."""

import dataclasses
import inspect
import typing
from collections.abc import Hashable, Iterator
from functools import cached_property, lru_cache, partial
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
from agent_utilities.store.codec.identity import bound_to
from agent_utilities.store.codec.objects import hints_of, is_restorable
from agent_utilities.store.codec.values import Classes, Stored

_ALWAYS = (*FILES, TextContent, CachePoint, ToolReturn, Plan, Verdict, SshResult, GraphResult)


def classes_named_by(*sources: object) -> Classes:
    """Return the restorable classes that `sources` name, which are types, agents and functions.

    A class brings those of its fields, and its subclasses.
    """
    return _OnDemand(sources)


def _collect(*sources: object) -> Classes:
    seen: dict[int, object] = {}
    queue: list[object] = [*_ALWAYS, *sources]
    while queue:
        source = queue.pop()
        if id(source) not in seen:
            seen[id(source)] = source
            queue += _named_by(source)
    return Classes(it for it in seen.values() if _is_a_class(it) and is_restorable(it))


def restored(kept: Any, *sources: object) -> Any:
    """Restore a value from the journal with the classes that `sources` name. Return one of this run as it is."""
    return kept.restored(classes_named_by(*sources)) if isinstance(kept, Stored) else kept


class _OnDemand(Classes):
    """Classes that are collected only at the first lookup. That takes milliseconds, and most values need none."""

    def __init__(self, sources: tuple[object, ...]) -> None:
        self._sources = sources

    @cached_property
    def _found(self) -> Classes:
        are_fixed = all(isinstance(it, type) for it in self._sources)
        return (_collect_once if are_fixed else _collect)(*self._sources)

    def find(self, name: str, module: str) -> type:
        return self._found.find(name, module)


_collect_once = lru_cache(maxsize=64)(_collect)


def classes_of_prompts() -> Classes:
    """Return the classes that any prompt may hold."""
    return classes_named_by()


def declared_output(worker: object) -> Any:
    """Return an agent's output type or a function's return annotation, or None if it declares none."""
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
    """Return the types of a class's fields.

    Cached, since resolving those of pydantic-ai's classes would block the event loop for 50 ms at every resume.
    """
    return tuple(hints_of(kind).values())


def _named_by_function(function: Any) -> Iterator[object]:
    """Yield its return type, what it is bound to, and the classes in its module, which may have been renamed."""
    if inspect.isfunction(function):
        yield hints_of(function).get("return")
        yield from bound_to(function).values()
        yield from (it for it in list(function.__globals__.values()) if _is_a_class(it) and is_restorable(it))


def _function_of(worker: Any) -> Any:
    worker = worker.func if isinstance(worker, partial) else worker
    if not inspect.isroutine(worker) and callable(worker):
        worker = type(worker).__call__
    return inspect.unwrap(getattr(worker, "__func__", worker))


def _is_a_class(candidate: object) -> typing.TypeGuard[type]:
    return isinstance(candidate, type) and typing.get_origin(candidate) is None
