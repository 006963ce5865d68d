"""`load_setup`: from a TARGET to a `Setup`."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_ai.agent import AbstractAgent

from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.orchestration.engine import Runnable
from agent_utilities.targets.imports import imported
from agent_utilities.targets.setup import Setup


def load_setup(target: str | os.PathLike[str]) -> Setup[Any, Any]:
    """Load a graph file, or `module:name` or `file.py:name` of a `Setup`, a graph, an agent or a function.

    It runs the Python that the target names, so load only what you would import.
    """
    return load_target(os.fspath(target)).setup


def as_setup(target: Setup[Any, Any] | Runnable[Any, Any] | str | os.PathLike[str]) -> Setup[Any, Any]:
    if isinstance(target, str | os.PathLike):
        return load_setup(target)
    return target if isinstance(target, Setup) else Setup(target)


@dataclass(frozen=True)
class Target:
    setup: Setup[Any, Any]
    variables: Collection[str] = ()
    """Those without which its graph file would quietly read otherwise."""


def load_target(target: str, *, needs_models: bool = True) -> Target:
    if target.lower().endswith((".yaml", ".yml", ".json")):
        from agent_utilities.targets.building import setup_of  # Slow to import.
        from agent_utilities.targets.document import Document

        document = Document(path := Path(target).expanduser(), target)
        return Target(setup_of(document, path, needs_models=needs_models), document.overridden)
    if ":" not in target:
        raise ConfigurationError(
            f"{target!r} is no target. Give a graph file that ends in .yaml, .yml or .json, or name a Python object, "
            f"as in {target if target.endswith('.py') else 'module'}:graph."
        )
    found = imported(target, Path.cwd())
    try:
        setup = found if isinstance(found, Setup) else Setup(found)
    except ConfigurationError:
        raise ConfigurationError(
            f"{target} cannot be run: its type is {type(found).__name__}. Name an AgentGraph, a Setup, an Agent, or a "
            "function of one StepContext."
        ) from None
    return Target(_named(setup, Path(target).name.replace(".py:", ":")))


def _named(setup: Setup[Any, Any], name: str) -> Setup[Any, Any]:
    """So that its runs can be told from other targets'."""
    if isinstance(setup.graph, AgentGraph) and setup.graph.name == AgentGraph.name:
        return replace(setup, graph=replace(setup.graph, name=name))
    if isinstance(setup.graph, AbstractAgent) and setup.graph.name is None:
        setup.graph.name = name
    return setup
