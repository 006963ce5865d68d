"""Checks the names that a caller gives a run: its id, its labels and its conversation."""

import re
import uuid
from collections.abc import Iterable, Mapping

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.printing import valid_unicode
from agent_utilities.models.settings import checked_line

# A database's index takes only so much.
_MOST_LABELS, _MOST_VALUE_BYTES, _MOST_ID_BYTES = 20, 256, 1_000


def new_run_id(given: object) -> str:
    """Return the id for a new run, which is random unless one is given, or raise `ConfigurationError`."""
    if not isinstance(given, str | None):
        raise ConfigurationError(f"run_id must be of type str, not {type(given).__name__}.")
    id = valid_unicode(given or uuid.uuid4().hex)
    if len(id.encode()) > _MOST_ID_BYTES:
        raise ConfigurationError(f"run_id is over the limit of {_MOST_ID_BYTES:,} bytes.")
    return id


def checked_conversation_id(id: object) -> str | None:
    """Return a conversation's id or None, or raise `ConfigurationError`."""
    return None if id is None else checked_line("conversation_id", id, _MOST_ID_BYTES)


def checked_labels(labels: object) -> dict[str, str]:
    """Return a copy of `labels`, or none for None. Raise `ConfigurationError` for any that is past a limit."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise ConfigurationError(f"labels must map names to text, as in {{'user': 'u-17'}}, not {labels!r:.200}.")
    if len(labels) > _MOST_LABELS:
        raise ConfigurationError(f"A run can have {_MOST_LABELS} labels, not {len(labels):,}.")
    for name in labels:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_./-]{1,64}", name)):
            raise ConfigurationError(f"{name!r:.200} cannot name a label. Use up to 64 ASCII letters, digits and _./-.")
    return {name: checked_line(f"labels[{name!r}]", value, _MOST_VALUE_BYTES) for name, value in labels.items()}


def labels_in(pairs: Iterable[str]) -> dict[str, str]:
    """Parse labels that are written as `NAME=VALUE`, or raise `ConfigurationError`."""
    labels: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not equals:
            raise ConfigurationError(f"A label is written NAME=VALUE, not {name!r:.200}.")
        if labels.setdefault(name, value) != value:
            raise ConfigurationError(f"The label {name!r:.200} has two values.")
    return checked_labels(labels)
