"""What the commands share."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.text import as_text, one_line
from agent_utilities.store.database import Access, Database, path_of
from agent_utilities.store.schema import as_callers_mistake, open_store

FAILED, MISUSE = 1, 2

Store = Annotated[str, typer.Option("--store", metavar="PATH", help="The store's SQLite file.", show_default=False)]
RunId = Annotated[str, typer.Argument(metavar="RUN_ID", callback=as_text, show_default=False)]


def fail(message: object, code: int) -> NoReturn:
    print(f"Error: {one_line(as_text(str(message)))}", file=sys.stderr)
    raise typer.Exit(code)


def print_lines(lines: Iterable[str]) -> None:
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # Typer ends quietly on it.
    except OSError as error:
        fail(f"The output could not be written: {error.strerror}.", FAILED)


@contextmanager
def misuse() -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        fail(error, MISUSE)


@contextmanager
def opened(store: str, access: Access = "read") -> Iterator[Database]:
    with misuse(), as_callers_mistake(path := path_of(store)), open_store(path, access) as database:
        yield database
