"""A YAML file as plain data, with the environment put in, and the line of each part for error messages."""

import os
import re
import warnings
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import charset_normalizer
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from agent_utilities.models.errors import ConfigurationError

Place = Sequence[str | int]

_MOST_BYTES = 1_000_000
_MOST_VALUES = 100_000  # Aliases of aliases can make a small file endless.
_SHORTEST_SECRET = 6
_VARIABLE = re.compile(r"\$(\$)?\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_MAY_BE_BLANK = ("budget", "guards", "prices", "gateway", "tools", "mcp_servers", "capabilities", "needs")


class Document:
    def __init__(self, path: Path, shown_as: str) -> None:
        self._name, self._secrets, self._count = shown_as, set[str](), 0
        self.overridden: set[str] = set()
        """The variables that are set, and have a default in the file."""
        text = self._text_of(path)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of an anchor that is used again, which YAML allows.
                self._root: Node | None = YAML(typ="safe", pure=True).compose(text)
                self.data = self._filled(YAML(typ="safe", pure=True).load(text), ())
        except MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = " The file has a no-break space, which YAML does not take for a space." if "\xa0" in text else ""
            raise ConfigurationError(f"{shown_as}{line}: {_plainly(error)}{hint}") from None
        except ConfigurationError:
            raise
        except RecursionError:
            raise ConfigurationError(f"{shown_as} is nested too deeply, or an alias is inside itself.") from None
        except (YAMLError, ValueError, TypeError) as error:
            raise ConfigurationError(f"{shown_as} is not YAML: {str(error).splitlines()[0]}.") from None

    def error(self, *problems: tuple[Place, str]) -> ConfigurationError:
        message = "\n".join(dict.fromkeys(self._describe(*problem) for problem in problems))
        for secret in sorted(self._secrets, key=len, reverse=True):
            message = message.replace(secret, "***")
        return ConfigurationError(message)

    def _describe(self, place: Place, problem: str) -> str:
        line, _ = self._find(place)
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).removeprefix(".")
        return f"{self._name}, line {line}: {path}: {problem}" if path else f"{self._name}: {problem}"

    def _find(self, place: Place) -> tuple[int, Node | None]:
        """The line of as much of `place` as is there, and its node if all is."""
        node, line = self._root, 0
        for key in place:
            if isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                line = node.start_mark.line
            elif isinstance(node, MappingNode) and (found := [it for it in node.value if it[0].value == key]):
                line, node = found[0][0].start_mark.line, found[0][1]
            else:
                return line + 1, None
        return line + 1, node

    def _text_of(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise ConfigurationError(f"{self._name} could not be read: {error.strerror}.") from None
        if len(data) > _MOST_BYTES:
            raise ConfigurationError(f"{self._name} is over the limit of {_MOST_BYTES:,} bytes for a graph file.")
        text = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
        if text is None:
            raise ConfigurationError(f"{self._name} is not text. Save it as UTF-8.")
        return str(text)

    def _filled(self, value: Any, place: Place) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise self.error(((), f"its aliases come to more than {_MOST_VALUES:,} values."))
        if isinstance(value, dict):
            items = ((str(key), item) for key, item in value.items())
            return {
                key: self._filled(item, (*place, key))
                for key, item in items
                if item is not None or not self._is_left_out((*place, key))
            }
        if isinstance(value, list):
            return [self._filled(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _VARIABLE.sub(lambda match: self._variable(match, place), value)
        return str(value) if isinstance(value, date) else value

    def _is_left_out(self, place: Place) -> bool:
        """YAML reads a key with nothing after it as null, which would lift a cap or drop an approval."""
        _, node = self._find(place)
        if not isinstance(node, ScalarNode) or node.value or place[0] == "deps":
            return False
        if (key := str(place[-1])) in _MAY_BE_BLANK:
            return True
        if ":" in key:
            raise self.error((place, "put a space after the colon."))
        if getattr(self._find(place[:-1])[1], "flow_style", False):
            raise self.error((place, "it has no value. Inside {...}, a comma ends a value that is not in quotes."))
        raise self.error((place, "it has no value. Give it one, or take it out. Only null lifts a cap."))

    def _variable(self, match: re.Match[str], place: Place) -> str:
        is_escaped, name, default = match.groups()
        if is_escaped:
            return match[0][1:]
        if not (value := os.environ.get(name)):
            if default is None:
                raise self.error((place, f"the environment variable {name} is not set."))
            return default
        if default is not None:
            self.overridden.add(name)
        if len(value) >= _SHORTEST_SECRET and not (place and place[-1] == "model"):
            self._secrets.add(value)
        return value


def _plainly(error: MarkedYAMLError) -> str:
    problem = str(error.problem)
    if duplicate := re.match(r'found duplicate key (".*?") with', problem):
        return f"the key {duplicate[1]} is there twice."
    if "'\\t'" in problem:
        return "YAML is indented with spaces, and this line has a tab."
    if "mapping values are not allowed" in problem:
        return "this is not YAML. Check its indentation, and put quotes around text that has ': ' in it."
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"this is not YAML: {problem}{context}."
