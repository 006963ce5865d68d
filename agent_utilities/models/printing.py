"""Decodes text from a person's file, and makes text safe to show on their screen."""

import json
import math
import re
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def one_line(text: str) -> str:
    """Return `text` with a space for each line break or control code, so that it cannot pose as more than a line."""
    return "".join(char if char.isprintable() else " " for char in text)


def escaped(text: str) -> str:
    """Return `text` as one line, with every invisible character escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def without_controls(text: str) -> str:
    """Return `text` without control codes. Line breaks and tabs stay, and so does all that a terminal only shows."""
    return _CONTROLS.sub("", text)


def valid_unicode(text: str) -> str:
    """Return `text` with any lone surrogates escaped."""
    # File names that are not UTF-8 arrive as lone surrogates, which JSON cannot carry.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def decoded(data: bytes) -> str | None:
    """Decode `data` as UTF-8, UTF-16 or Windows-1252. Return None if it is none of those."""
    import charset_normalizer  # Slow to import, and few runs read a file.

    readings = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    # Its best guess for a short UTF-8 text can be Windows-1252.
    text = next((it for it in readings if "utf_8" in it.could_be_from_charset), readings.best())
    return None if text is None else str(text)


def readable(data: Any) -> str:
    """Return text as it is, and any other JSON data as indented JSON."""
    return data if isinstance(data, str) else json.dumps(data, indent=2, ensure_ascii=False)
