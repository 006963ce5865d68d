"""Data as a person reads it, on a page or a terminal."""

import json
from typing import Any


def readable(data: Any) -> str:
    """Text as it is, and any other JSON data indented."""
    return data if isinstance(data, str) else json.dumps(data, indent=2, ensure_ascii=False)
