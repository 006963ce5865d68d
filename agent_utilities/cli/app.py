"""The commands and their options."""

import logging
from pathlib import Path
from typing import Annotated

import pydantic_ai
import typer

from agent_utilities.cli import audit, runs
from agent_utilities.cli.demo import run_demo
from agent_utilities.models.errors import ConfigurationError, UnknownPrice
from agent_utilities.models.usage import Price

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(runs.app, name="runs")
app.add_typer(audit.app, name="audit")


@app.callback()
def main() -> None:
    """Run a planner and its specialist agents under a budget that the run cannot pass."""
    pydantic_ai.BANNER_ENABLED = False  # The banner comes with a check for updates, over the network.
    logging.getLogger("agent_utilities").addHandler(logging.NullHandler())  # Failures are in the printed result.


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The folder to survey.")] = Path(),
    model: Annotated[
        str | None, typer.Option(help="A model such as openai:gpt-5.2, which is sent file names and excerpts.")
    ] = None,
    price: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="INPUT OUTPUT", help="USD per million tokens, for a model with no known price."),
    ] = None,
) -> None:
    """Survey a folder twice: once within budget, and once into a cap. Needs no key without --model."""
    try:
        succeeded = run_demo(folder, model, Price(input_mtok=price[0], output_mtok=price[1]) if price else None)
    except ConfigurationError as error:
        hint = " On the command line, that is --price INPUT OUTPUT." if isinstance(error, UnknownPrice) else ""
        typer.echo(f"Error: {error}{hint}", err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(0 if succeeded else 1)
