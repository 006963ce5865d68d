"""`load_setup`: from a TARGET to a `Setup`."""

import os
from pathlib import Path
from typing import Any

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.targets.imports import imported
from agent_utilities.targets.setup import Setup


def load_setup(target: str | os.PathLike[str]) -> Setup[Any, Any]:
    """Load a graph file, or `module:name` or `file.py:name` of a `Setup`, a graph, an agent or a function.

    It runs the Python that the target names, so load only what you would import.
    """
    return load_target(os.fspath(target), Path.cwd())


def load_target(target: str, folder: Path, *, needs_models: bool = True) -> Setup[Any, Any]:
    if is_graph_file(target):
        from agent_utilities.targets.building import load_graph_file  # Slow to import.

        return load_graph_file(folder / Path(target).expanduser(), target, needs_models=needs_models)
    if ":" not in target:
        raise ConfigurationError(
            f"{target!r} is no target. Give a graph file that ends in .yaml, .yml or .json, or name a Python object, "
            f"as in {target if target.endswith('.py') else 'module'}:graph."
        )
    found = imported(target, folder)
    try:
        return found if isinstance(found, Setup) else Setup(found)
    except ConfigurationError:
        raise ConfigurationError(
            f"{target} is a {type(found).__name__} that cannot be run. Name an AgentGraph, a Setup, an Agent, or a "
            "function of one StepContext."
        ) from None


def is_graph_file(target: str) -> bool:
    return target.lower().endswith((".yaml", ".yml", ".json"))
