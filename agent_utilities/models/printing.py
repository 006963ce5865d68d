"""Makes text from anywhere safe to print."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def one_line(text: str) -> str:
    """With no line break or control code, so that it cannot pose as more than a line."""
    return "".join(char if char.isprintable() else " " for char in text)


def escaped(text: str) -> str:
    """One line in which nothing is invisible."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def without_controls(text: str) -> str:
    """Line breaks and tabs stay, and so does all that a terminal only shows."""
    return _CONTROLS.sub("", text)


def valid_unicode(text: str) -> str:
    # File names that are not UTF-8 arrive as lone surrogates, which JSON cannot carry.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
