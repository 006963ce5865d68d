"""Finds a Python object by `module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.settings import did_you_mean


def imported(reference: str, folder: Path) -> Any:
    """Import and return the object that `module:name` or `file.py:name` names.

    A file is looked for in `folder`, and a module there first, as it would be by a script in that folder.
    """
    source, _, name = reference.rpartition(":")
    if not source or not all(map(str.isidentifier, name.split("."))):
        raise ConfigurationError(f"{reference!r} names no Python object. Write module:name or file.py:name.")
    found: Any = _module(source, folder)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigurationError(f"{source} has no {name}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    return found


def _module(source: str, folder: Path) -> ModuleType:
    path = (folder / Path(source).expanduser()).resolve() if source.endswith(".py") else None
    if path and not path.is_file():
        raise ConfigurationError(f"There is no file {path}.")
    if str(home := path.parent if path else folder) not in sys.path:
        sys.path.insert(0, str(home))
    try:
        return _from_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not path and f"{source}.".startswith(f"{error.name}."):
            raise ConfigurationError(f"There is no module {source!r}, installed or in {folder}.") from error
        raise ConfigurationError(f"{source} could not be imported{_place_of(error, home)}: {_gist(error)}") from error


def _from_file(path: Path) -> ModuleType:
    """Import a file, under its own name if that is free, so that its neighbours' imports get the same module."""
    name = path.stem.replace(".", "_")
    if (known := _origin_of(name)) and Path(known).resolve() != path:
        name = f"{name}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _origin_of(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) or "built in"
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def _place_of(error: BaseException, home: Path) -> str:
    frames = [it for it in traceback.extract_tb(error.__traceback__) if "site-packages" not in it.filename]
    last = next((it for it in reversed(frames) if Path(it.filename).is_relative_to(home)), None)
    return f" ({Path(last.filename).name}, line {last.lineno})" if last and last.filename != __file__ else ""


def _gist(error: BaseException) -> str:
    return str(error) if isinstance(error, ConfigurationError) else f"{type(error).__name__}: {error}"
