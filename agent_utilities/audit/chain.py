"""The audit log's hash chain: linking records, and checking an export with nothing but the file."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

START = "0" * 64

AuditRecord = dict[str, Any]

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Broken(ValueError):
    """Raised when an audit log fails its check. The message names the first bad record."""


@dataclass(frozen=True)
class Checked:
    """The records of an export whose hash chain is whole."""

    records: list[AuditRecord]
    vouched: int
    """The number of records that the head covers. 0 if no head was given."""

    @property
    def has_ended(self) -> bool:
        """Whether the log reaches the run's end."""
        return bool(self.records[-1].get("last"))


def link(record: AuditRecord) -> tuple[str, str]:
    """Return a record's hash, and its line of the log. The record must have `run_id`, `seq` and `prev`."""
    text = canonical(record)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return digest, f'{text[:-1]},"hash":"{digest}"}}'


def hash_in(line: str) -> str:
    """Return the hash that a line of the log states."""
    return str(json.loads(line)["hash"])


def check(export: bytes, head: str | None = None) -> Checked:
    """Verify an export's hash chain, and that it has `head` if one is given. Raise `Broken` if not."""
    records: list[AuditRecord] = []
    for number, line in _lines(export):
        try:
            record = _next_record(line, records[-1] if records else None)
        except Broken as fault:
            raise Broken(f"Record {len(records) + 1} (line {number}) {fault}.") from None
        records.append(record)
    if not records:
        raise Broken("The file has no records.")
    hashes = [record["hash"] for record in records]
    if head is not None and head not in hashes:
        if records[-1].get("last"):
            raise Broken(
                f"Record {len(records)} ends the log with another hash: it was rewritten, or is another run's."
            )
        raise Broken(f"Record {len(records) + 1} is missing: the log is cut off before the head, or was rewritten.")
    return Checked(records, 0 if head is None else hashes.index(head) + 1)


def _lines(export: bytes) -> Iterator[tuple[int, str]]:
    text = export.decode(json.detect_encoding(export), errors="replace")
    return ((number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip())


def _next_record(line: str, previous: AuditRecord | None) -> AuditRecord:
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or not record.keys() >= {"run_id", "seq", "prev", "hash"}:
        raise Broken("is not an audit record")
    if link({name: it for name, it in record.items() if name != "hash"})[0] != record["hash"]:
        raise Broken("was changed: it does not match its hash")
    if previous and previous.get("last"):
        raise Broken("comes after the run's end")
    if record["seq"] != (previous["seq"] + 1 if previous else 1):
        raise Broken(f"is missing or out of order: record {str(record['seq'])[:20]!r} is in its place")
    if record["prev"] != (previous["hash"] if previous else START):
        raise Broken("does not follow from the one before: one of the two was replaced")
    if previous and record["run_id"] != previous["run_id"]:
        raise Broken("is another run's")
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> AuditRecord:
    """Build a JSON object, refusing a repeated name: a person would read the first value, the hash cover the second."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("A name is repeated.")
    return record
