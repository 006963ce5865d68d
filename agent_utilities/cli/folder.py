"""A folder's files, as the demo's tools see them."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic_ai import ToolFailed

from agent_utilities.models.printing import decoded
from agent_utilities.models.text import as_text

MOST_FILES = 5_000
_LISTED = 20
_EXCERPT_CHARACTERS = 3_000
_MOST_BYTES = 100_000
_GENERATED = {"__pycache__", "node_modules", "venv"}


class Folder:
    """The files that the demo surveys.

    Hidden files and links are left out, and only a file that was listed can be read.
    """

    def __init__(self, root: Path) -> None:
        found = list(itertools.islice(_walk(root), MOST_FILES))
        self._paths = {as_text(path.relative_to(root).as_posix()): path for path, _ in found}
        self.sizes = dict(zip(self._paths, (size for _, size in found), strict=True))

    def list_files(self, largest_first: bool = False) -> list[str]:
        """List the first 20 files: those nearest the top of the folder, or the largest."""
        if largest_first:
            return sorted(self.sizes, key=self.sizes.__getitem__, reverse=True)[:_LISTED]
        return sorted(self.sizes, key=lambda name: (name.count("/"), "readme" not in name.lower(), name))[:_LISTED]

    def read_file(self, name: str) -> str:
        """Read the start of one of the listed files."""
        if name not in self._paths:
            raise ToolFailed(f"There is no file {name!r}. Use a name from list_files.")
        try:
            with self._paths[name].open("rb") as file:
                data = file.read(_MOST_BYTES)
        except OSError as error:
            raise ToolFailed(f"{name} cannot be read: {error.strerror}.") from None
        if len(data) == _MOST_BYTES:
            data = data.rpartition(b"\n")[0] or data  # Whole lines, so that no character is split.
        text = decoded(data)
        return "(not text)" if text is None or "\0" in text else "\n".join(text[:_EXCERPT_CHARACTERS].splitlines())


def _walk(root: Path) -> Iterator[tuple[Path, int]]:
    for parent, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _GENERATED)
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if os.path.isfile(path) and not os.path.islink(path):
                yield path, path.stat().st_size
