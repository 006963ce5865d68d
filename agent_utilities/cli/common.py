"""What the commands share. `--help` imports this, so whatever imports pydantic-ai is imported where it is used."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from agent_utilities.models.errors import ConfigurationError, UnknownPrice, UnknownRun
from agent_utilities.models.printing import one_line, valid_unicode
from agent_utilities.store.sql.address import Address, address_of
from agent_utilities.store.sql.database import Database, OpenMode

if TYPE_CHECKING:
    from agent_utilities.resume.replay import ReplayState

FAILED, MISUSE = 1, 2
EXIT_CODES = {"ok": 0, "budget_exceeded": 3, "needs_review": 4}
_PRICE_HINT = "A graph file has that under the key prices, and a Python target in its Setup."

Store = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="PATH|URL",
        envvar="AGENT_UTILITIES_STORE",
        help="A SQLite file or a postgresql:// URL. By default, a file in your data folder.",
        show_default=False,
    ),
]
TEMPORAL = typer.Option(
    "--temporal", metavar="ADDRESS", help="Temporal's, as in 127.0.0.1:7233, to work through.", show_default=False
)
Queue = Annotated[
    str | None, typer.Option(metavar="NAME", help="The workers' queue. By default, the name given to the graph.")
]
RunId = Annotated[str, typer.Argument(metavar="RUN_ID", callback=valid_unicode, show_default=False)]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="A tag. Can be repeated.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def fail(message: object, code: int) -> NoReturn:
    """Print an error to standard error, and exit with `code`."""
    for line in valid_unicode(str(message)).split("\n"):
        print(f"Error: {one_line(line)}", file=sys.stderr)
    raise typer.Exit(code)


def print_lines(lines: Iterable[str]) -> None:
    """Print lines to standard output, or fail if it cannot be written."""
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # Typer ends quietly on it.
    except OSError as error:
        fail(f"The output could not be written: {error.strerror}.", FAILED)


@contextmanager
def misuse(price_hint: str = _PRICE_HINT) -> Iterator[None]:
    """Turn a `ConfigurationError` or Ctrl-C in the block into an error message and an exit code."""
    try:
        _check_otel_variables()
        yield
    except ConfigurationError as error:
        fail(f"{error} {price_hint}" if isinstance(error, UnknownPrice) else error, MISUSE)
    except KeyboardInterrupt:
        fail("Interrupted.", FAILED)


def _check_otel_variables() -> None:
    """Raise `ConfigurationError` for bad `OTEL_*` variables.

    OpenTelemetry reads some as it is imported, which our dependencies would do with a traceback.
    """
    if any(name.startswith("OTEL_") for name in os.environ):
        try:
            import_module("opentelemetry.propagate")
            import_module("opentelemetry.sdk.trace")
        except ValueError as error:
            raise ConfigurationError(f"The OTEL_* variables are refused: {error}") from None


def store_address(store: str | None) -> Address:
    """Return the address that `--store` gives, or else that of the default store in the user's data folder."""
    import platformdirs

    return platformdirs.user_data_path("agent-utilities", False) / "runs.db" if store is None else address_of(store)


def stored_runs(store: str | None) -> Address:
    """Return the address of a store to read runs from. Raise if it is the default one, and is not there yet."""
    path = store_address(store)
    if store is None and isinstance(path, Path) and not path.exists():
        raise UnknownRun(f"No run has been stored in {path} yet. For another store, give --store.")
    return path


@contextmanager
def opened(store: str | None, mode: OpenMode = "read") -> Iterator[Database]:
    """Open the store of a command, and report its errors as misuse."""
    from agent_utilities.store.sql.opening import as_callers_mistake, open_store

    with misuse(), as_callers_mistake(path := stored_runs(store)), open_store(path, mode) as database:
        yield database


def replay_of(run_id: str, store: str | None) -> "ReplayState":
    """Load a stored run and all that it goes on from, or exit as misuse."""
    from agent_utilities.resume.replay import load_replay

    with misuse():
        return load_replay(stored_runs(store), run_id, "read")


def require_extra(extra: str, *modules: str) -> None:
    """Exit with advice to install `extra`, unless all its `modules` are there."""
    if not all(map(find_spec, modules)):
        fail(f"That needs the {extra} extra. From a checkout: pip install '.[{extra}]'", MISUSE)
