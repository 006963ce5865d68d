"""Turns the bytes of a file that a person saved into text."""

import math


def decoded(data: bytes) -> str | None:
    """None if it is not UTF-8, UTF-16 or Windows-1252."""
    import charset_normalizer  # Slow to import, and few runs read a file.

    readings = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    # Its best guess for a short UTF-8 text can be Windows-1252.
    text = next((it for it in readings if "utf_8" in it.could_be_from_charset), readings.best())
    return None if text is None else str(text)
