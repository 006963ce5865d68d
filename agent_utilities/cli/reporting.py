"""The work of the `report` command."""

import os
import re
import sys
from pathlib import Path

from agent_utilities.cli.common import MISUSE, fail, print_lines, replay_of, store_address
from agent_utilities.report.page import page_of

_PRIVATE = 0o600  # A page has the run's prompts and results, as the store has.


def report(run_id: str, output: str | None, store: str | None) -> None:
    """Write a stored run's page to a file that only its owner can read, or to standard output for `-`."""
    page = page_of(replay_of(run_id, store), store_address(store) if store else None).encode()
    if output == "-":
        sys.stdout.buffer.write(page)
        return
    path = Path(output or f"run-{re.sub(r'[^A-Za-z0-9_-]', '_', run_id[:100])}.html").expanduser()
    is_there = os.path.isfile(path)
    if is_there and path.suffix.lower() not in (".html", ".htm"):
        fail(f"{path} is there already, and is no HTML file. Give another --output.", MISUSE)
    try:
        if is_there:
            path.chmod(_PRIVATE)
        else:
            path.touch(_PRIVATE)
        path.write_bytes(page)
    except OSError as error:
        fail(f"{path} could not be written: {error.strerror}.", MISUSE)
    print_lines([str(path)])
