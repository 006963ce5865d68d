"""A YAML file as plain data, with the environment put in, and the line of each part for error messages."""

import os
import re
import unicodedata
import warnings
from collections.abc import Callable
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.printing import decoded
from agent_utilities.targets.expansion import MOST_CHARACTERS, MOST_LEVELS, ExpandsTooFar, expanded_size
from agent_utilities.targets.problems import KeyPath

_MOST_BYTES = 1_000_000
_SHORTEST_SECRET = 6
_VARIABLE = re.compile(r"\$(?P<escape>\$)?\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")
_EDITORS_VARIABLE = re.compile(
    r"\$(?P<escape>\$)?\{(?:(?P<env>env:)?(?P<name>[A-Za-z_]\w*|/)(?::-(?P<default>[^}]*))?"
    r"|(?P<source>input|file|command|config|workspaceFolder):[^}]*)\}"
)
_BARE_VARIABLE = re.compile(r"(?<![^\s:])\$[A-Z_][A-Z0-9_]*(?![^\s:/])")
_MAY_BE_BLANK = (
    "budget",
    "guards",
    "prices",
    "gateway",
    "tools",
    "mcp_servers",
    "capabilities",
    "needs",
    "model_settings",
)
_TEXT_TAG = "tag:yaml.org,2002:str"


class Document:
    """A parsed YAML file, whose `data` has the environment's variables put in.

    Without `needs_models`, the variables of a model's provider, such as its key, need not be set.
    """

    def __init__(self, path: Path, shown_as: str, *, needs_models: bool) -> None:
        self._name, self._secrets, self.needs_models = shown_as, set[str](), needs_models
        self.overridden: set[str] = set()
        """The variables that are set, and have a default in the file."""
        self._folder = path.absolute().parent
        text = self._text_of(path)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of an anchor that is used again, which YAML allows.
                yaml = YAML(typ="safe", pure=True)
                self._root: Node | None = yaml.compose(text)
                self._characters = expanded_size(self._root).characters if self._root else 0
                self._check_keys(self._root, (), set())
                self.data = self._root and self._filled(yaml.constructor.construct_document(self._root), ())
        except MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = " The file has a no-break space, which YAML does not take for a space." if "\xa0" in text else ""
            raise ConfigurationError(f"{shown_as}{line}: {_plainly(error)}{hint}") from None
        except ExpandsTooFar as error:
            raise ConfigurationError(f"{shown_as}, line {error.line}: {error}") from None
        except ConfigurationError:
            raise
        except RecursionError:
            raise ConfigurationError(f"{shown_as} is nested more than {MOST_LEVELS} levels deep.") from None
        except (YAMLError, ValueError, TypeError) as error:
            raise ConfigurationError(f"{shown_as} is not YAML: {str(error).splitlines()[0]}.") from None

    def error(self, *problems: tuple[KeyPath, str]) -> ConfigurationError:
        """Return an error that lists each problem with its line, and hides secrets from the environment."""
        message = "\n".join(dict.fromkeys(self._describe(*problem) for problem in problems))
        for secret in sorted(self._secrets, key=len, reverse=True):
            message = message.replace(secret, "***")
        return ConfigurationError(message)

    def _describe(self, place: KeyPath, problem: str) -> str:
        line = self._line_of(place)
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).removeprefix(".")
        return f"{self._name}, line {line}: {path}: {problem}" if path else f"{self._name}: {problem}"

    def _line_of(self, place: KeyPath) -> int:
        """Return the line number of as much of `place` as is in the file."""
        node, line = self._root, 0
        for key in place:
            if isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                line = node.start_mark.line
            elif isinstance(node, MappingNode) and (found := [it for it in node.value if it[0].value == key]):
                line, node = found[0][0].start_mark.line, found[0][1]
            else:
                break
        return line + 1

    def _text_of(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise ConfigurationError(f"{self._name} could not be read: {error.strerror}.") from None
        if len(data) > _MOST_BYTES:
            raise ConfigurationError(f"{self._name} is over the limit of {_MOST_BYTES:,} bytes for a graph file.")
        text = decoded(data)
        if text is None:
            raise ConfigurationError(f"{self._name} is not text. Save it as UTF-8.")
        return text

    def _filled(self, value: Any, place: KeyPath) -> Any:
        if isinstance(value, dict):
            if value.get("disabled") is True and _within_a_server(place) == ():
                return {"disabled": True}  # Its secrets need not be set, nor its keys be ones that we can honour.
            return {key: self._filled(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._filled(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, str) and (keys := _within_a_server(place)):
            if keys[0] in ("env", "headers") and _BARE_VARIABLE.search(value):
                raise self.error((place, "editors differ on whether $NAME is a variable. Write it as ${NAME}."))
            return self._substituted(value, place, _EDITORS_VARIABLE, self._editors_variable)
        if isinstance(value, str):
            return self._substituted(value, place, _VARIABLE, self._variable)
        return str(value) if isinstance(value, date) else value

    def _substituted(
        self, text: str, place: KeyPath, variable: re.Pattern[str], value_of: Callable[[re.Match[str], KeyPath], str]
    ) -> str:
        """Return `text` with its variables put in. Their values count towards the limit on the file's size."""

        def counted(match: re.Match[str]) -> str:
            value = value_of(match, place)
            self._characters += len(value) - len(match[0])
            if self._characters > MOST_CHARACTERS:
                raise self.error((place, f"its variables take the file past {MOST_CHARACTERS:,} characters."))
            return value

        end = text.rfind("}") + 1  # After that, each `${` would be searched to the end in vain.
        return variable.sub(counted, text[:end]) + text[end:]

    def _check_keys(self, node: Node | None, place: KeyPath, seen: set[int]) -> None:
        """Refuse keys that are repeated, blank or not text, and drop those that may be blank.

        It works on the file as it is written, before merges and aliases hide what it says twice or leaves blank.
        """
        if id(node) in seen:
            return
        seen.add(id(node))
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self._check_keys(item, (*place, index), seen)
        elif isinstance(node, MappingNode):
            names = set[str]()
            for key, value in node.value:
                if not isinstance(key, ScalarNode):
                    raise self.error((place, "it has a key that is not text."))
                if key.value != "<<":
                    key.tag = _TEXT_TAG
                if (name := unicodedata.normalize("NFC", key.value)) in names:
                    line = key.start_mark.line + 1
                    raise ConfigurationError(f'{self._name}, line {line}: the key "{name}" is there twice.')
                names.add(name)
                if _is_blank(value) and name not in _MAY_BE_BLANK:
                    raise self.error(((*place, key.value), _why_blank(name, node)))
                self._check_keys(value, (*place, key.value), seen)
            node.value = [(key, value) for key, value in node.value if not _is_blank(value)]

    def _editors_variable(self, match: re.Match[str], place: KeyPath) -> str:
        """Return the value of a variable in an MCP server's entry, where those of editors are known too."""
        if match["escape"] or match["env"]:
            return self._variable(match, place)
        if match["source"]:
            problem = f"only an editor can fill in {match[0]}. Use ${{NAME}} for an environment variable."
            raise self.error((place, problem))
        match match["name"]:
            case "workspaceFolder":
                return str(self._folder)
            case "workspaceFolderBasename":
                return self._folder.name
            case "userHome":
                return str(Path.home())
            case "pathSeparator" | "/":
                return os.sep
        return self._variable(match, place)

    def _variable(self, match: re.Match[str], place: KeyPath) -> str:
        is_escaped, name, default = match.group("escape", "name", "default")
        if is_escaped:
            return match[0][1:]
        if not (value := os.environ.get(name)):
            if default is not None:
                return default
            if not self.needs_models and ("model", "provider") in pairwise(place):
                return match[0]
            raise self.error((place, f"the environment variable {name} is not set."))
        if default is not None:
            self.overridden.add(name)
        if len(value) >= _SHORTEST_SECRET and not (place and place[-1] == "model"):
            self._secrets.add(value)
        return value


def _within_a_server(place: KeyPath) -> KeyPath | None:
    """Return the rest of `place` after an MCP server's name, or None if it is not in a server's entry."""
    match place:
        case ("specialists", _, "mcp_servers", _, *rest) | (
            "planner" | "synthesizer" | "verifier",
            "mcp_servers",
            _,
            *rest,
        ):
            return tuple(rest)
    return None


def _is_blank(node: Node) -> bool:
    """Whether a key has nothing after it. YAML reads that as null, which would lift a cap or drop an approval."""
    return isinstance(node, ScalarNode) and not node.value and str(node.tag).endswith(":null")


def _why_blank(key: str, holder: MappingNode) -> str:
    if ":" in key:
        return "put a space after the colon."
    if holder.flow_style:
        return "it has no value. Inside {...}, a comma ends a value that is not in quotes."
    return "it has no value. Give it one, or take it out. Only null lifts a cap."


def _plainly(error: MarkedYAMLError) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        return "YAML is indented with spaces, and this line has a tab."
    if "mapping values are not allowed" in problem:
        return "this is not YAML. Check its indentation, and put quotes around text that has ': ' in it."
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"this is not YAML: {problem}{context}."
