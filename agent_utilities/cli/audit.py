"""The commands that export, verify and read audit logs."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from agent_utilities.audit import chain
from agent_utilities.cli.common import FAILED, MISUSE, RunId, Store, fail, opened, print_lines

app = typer.Typer(no_args_is_help=True, help="Export, verify and read audit logs.")


def _checked_head(head: str | None) -> str | None:
    if head is not None and not re.fullmatch(r"[0-9a-f]{64}", head := head.strip().lower()):
        fail("That is no head. Give the 64 hexadecimal digits of metadata.audit_head.", FAILED)
    return head


Export = Annotated[Path, typer.Argument(metavar="FILE", help="From audit export, or - for standard input.")]
Head = Annotated[
    str | None, typer.Option(metavar="HASH", callback=_checked_head, help="A head that was kept away from the store.")
]


@app.command()
def export(run_id: RunId, store: Store = None) -> None:
    """Print a run's audit log as JSON Lines."""
    from agent_utilities.store.sql import runs

    with opened(store) as database:
        runs.row(database, run_id)
        lines = runs.audit(database, run_id)
    print_lines(lines)


@app.command()
def verify(file: Export, head: Head = None) -> None:
    """Check an export's hash chain, with no store and no key. Exits 0, or 1 naming the first bad record."""
    checked = _checked(file, head)
    count = len(checked.records)
    typer.echo(f"The chain of {count} records is whole. Its last hash is {checked.records[-1]['hash']}.")
    if not checked.has_ended:
        typer.echo("It does not reach the run's end: the run is going on, or died, or the log was cut off.")
    if head is None:
        typer.echo("Without --head, a log that was cut off or wholly rewritten cannot be told from a true one.")
    elif checked.vouched < count:
        typer.echo(f"The head vouches for the first {checked.vouched} only. Check the rest against a later head.")


@app.command()
def read(
    file: Export,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="The private key, if it is sealed.")] = None,
    head: Head = None,
) -> None:
    """Verify an export, and print its records unsealed as JSON Lines."""
    from agent_utilities.audit import sealing  # Slow to import.

    records = _checked(file, head).records
    if any("sealed" in record for record in records):
        if key is None:
            fail("The log is sealed. Give its private key with --key.", MISUSE)
        try:
            private = sealing.private_key(_bytes_of(key).decode(errors="replace"))
        except ValueError as error:
            fail(f"{key}: {error}.", MISUSE)
        try:
            records = [sealing.unsealed(record, private) for record in records]
        except chain.Broken as broken:
            fail(broken, FAILED)
    print_lines(map(json.dumps, records))


@app.command()
def keygen(
    name: Annotated[Path, typer.Argument(help="The keys go to NAME.key and NAME.pub.")] = Path("audit"),
) -> None:
    """Make a key pair for sealing. Give runs the public key, and keep the private one away from them."""
    from agent_utilities.audit import sealing

    private, public = paths = Path(f"{name}.key"), Path(f"{name}.pub")
    if taken := next(filter(os.path.lexists, paths), None):
        fail(f"{taken} is there already, and what was sealed to it would be lost. Give another NAME.", MISUSE)
    try:
        for path, pem, mode in zip(paths, sealing.new_keys(), (0o600, 0o644), strict=True):
            path.touch(mode, exist_ok=False)
            path.write_bytes(pem)
    except OSError as error:
        fail(f"{error.filename} could not be written: {error.strerror}.", MISUSE)
    typer.echo(f"Private key: {private}\nPublic key: {public}")


def _checked(file: Path, head: str | None) -> chain.Checked:
    try:
        return chain.check(_bytes_of(file), head)
    except chain.Broken as broken:
        fail(broken, FAILED)


def _bytes_of(file: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        fail(f"{file} could not be read: {error.strerror}.", FAILED)
