"""One live run's audit log: stamps each record with the state of the ledger, seals it, and links it to the last."""

import itertools
import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.money import to_usd
from agent_utilities.store.audit import chain
from agent_utilities.store.audit.auditor import usd
from agent_utilities.store.audit.chain import Record


class AuditLog:
    """`RunRecord` does the locking."""

    def __init__(self, run_id: str, ledger: Ledger, public_key: str | None, last_line: str | None) -> None:
        """It goes on from `last_line`, which another worker wrote."""
        last: Record = json.loads(last_line) if last_line else {"hash": chain.START, "seq": 0}
        self.head: str = last["hash"]
        self._run_id, self._ledger = run_id, ledger
        self._numbers = itertools.count(last["seq"] + 1)
        self._seal = _sealer(public_key) if public_key else None

    def add(self, record: Record, *, is_last: bool) -> tuple[int, str]:
        """Gives its number and its line."""
        contents = record | self._stamp()
        envelope: Record = {"run_id": self._run_id, "seq": next(self._numbers), "prev": self.head}
        if is_last:
            envelope["last"] = True
        body = {"sealed": self._seal(contents, envelope)} if self._seal else contents
        self.head, line = chain.link(envelope | body)
        return envelope["seq"], line

    def _stamp(self) -> Record:
        left, held, spent = self._ledger.balance()
        remaining: dict[str, Any] = dict(left.items())
        if "cost_usd" in left:
            remaining["cost_usd"] = usd(to_usd(left["cost_usd"]))
        if (seconds := self._ledger.seconds_left) is not None:
            remaining["duration_ms"] = int(seconds * 1_000)
        return {
            "time": datetime.now(UTC).isoformat(timespec="microseconds"),
            "elapsed_ms": int(self._ledger.seconds_open * 1_000),
            "remaining": remaining,
            "run_reserved_usd": usd(to_usd(held)),
            "run_settled_usd": usd(to_usd(spent)),
        }


def _sealer(pem: str) -> Callable[[Record, Record], str]:
    from agent_utilities.store.audit import sealing  # Slow to import.

    key = sealing.public_key(pem)
    return lambda contents, envelope: sealing.seal(contents, envelope, key)
