"""`load_setup`: from a TARGET to a `Setup`."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_ai.agent import AbstractAgent

from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.orchestration.engine import Runnable
from agent_utilities.orchestration.request import as_graph
from agent_utilities.targets.imports import imported
from agent_utilities.targets.setup import Setup

Origin = dict[str, Any]
"""How a run's target was loaded. It is stored with the run, so that `resume` can load the same thing again."""

NO_NAMES = (AgentGraph.name, "<lambda>")
"""The default names, which any number of graphs go by."""


def load_setup(target: str | os.PathLike[str]) -> Setup[Any, Any]:
    """Load a graph file, or `module:name` or `file.py:name` of a `Setup`, a graph, an agent or a function.

    It runs the Python that the target names, so load only what you would import.
    """
    return load_target(os.fspath(target)).setup


@dataclass(frozen=True)
class Target:
    """A loaded `Setup`, and where it came from."""

    setup: Setup[Any, Any]
    has_own_name: bool
    """Whether its author named the graph. A name taken from a file or a function can be another folder's too."""
    reference: str | None = None
    """The path or `module:name` that it was loaded by. None if it was given as an object."""
    variables: Collection[str] = ()
    """The environment variables without which its graph file would quietly read otherwise."""

    @property
    def name(self) -> str:
        return as_graph(self.setup.graph, "").name

    @property
    def queue(self) -> str:
        """The default queue of its workers, which is its name. It raises `ConfigurationError` if it has none."""
        if not self.has_own_name:
            raise ConfigurationError(
                f"{self.reference or 'The graph'} has no name of its own, so a worker of another graph could take the "
                "run. Give --queue to this command and to its workers, or name the graph (name: in its file, name= on "
                "an AgentGraph or an Agent)."
            )
        return self.name

    def origin(self, flags: Mapping[str, Any]) -> Origin | None:
        """Return what to store with a run to load this target again, or None if it was given as an object."""
        if self.reference is None:
            return None
        variables = sorted(self.variables)
        return {"target": self.reference, "folder": os.getcwd(), "flags": dict(flags), "variables": variables}


def as_target(given: Setup[Any, Any] | Runnable[Any, Any] | str | os.PathLike[str]) -> Target:
    """Load a target that is given by its path or name, or wrap one that is given as an object."""
    if isinstance(given, str | os.PathLike):
        return load_target(os.fspath(given))
    setup = given if isinstance(given, Setup) else Setup(given)
    return Target(setup, _own_name(setup) is not None)


def load_target(target: str, *, needs_models: bool = True) -> Target:
    """Load a graph file, `module:name` or `file.py:name`. Without `needs_models`, a graph file needs no API key."""
    if target.lower().endswith((".yaml", ".yml", ".json")):
        from agent_utilities.targets.building import setup_of  # Slow to import.
        from agent_utilities.targets.document import Document

        document = Document(path := Path(target).expanduser(), target, needs_models=needs_models)
        setup = setup_of(document, path)
        return Target(setup, bool(document.data.get("name") and _own_name(setup)), target, document.overridden)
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
    name = Path(target).name.replace(".py:", ":")
    has_own_name = _own_name(setup) not in (None, name)  # An agent that was loaded before has `name` already.
    return Target(_named(setup, name), has_own_name, target)


def _own_name(setup: Setup[Any, Any]) -> str | None:
    name = setup.graph.name if isinstance(setup.graph, AgentGraph | AbstractAgent) else None
    return None if name in NO_NAMES else name


def _named(setup: Setup[Any, Any], name: str) -> Setup[Any, Any]:
    """Name a graph or an agent that has no name, so that its runs can be told from other targets'."""
    if isinstance(setup.graph, AgentGraph) and setup.graph.name == AgentGraph.name:
        return replace(setup, graph=replace(setup.graph, name=name))
    if isinstance(setup.graph, AbstractAgent) and setup.graph.name is None:
        setup.graph.name = name
    return setup
