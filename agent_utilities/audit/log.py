"""One live run's audit log, and the `Audit` settings that protect it."""

import asyncio
import contextvars
import itertools
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from agent_utilities.audit import chain
from agent_utilities.audit.chain import AuditRecord, hash_in
from agent_utilities.audit.records import usd
from agent_utilities.budget.claim import to_usd
from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import call
from agent_utilities.models.settings import Settings

HeadHook = Callable[[str, int, str], object]


def _checked_key(pem: str) -> str:
    from agent_utilities.audit import sealing  # Slow to import.

    sealing.public_key(pem)
    return pem


class Audit(Settings):
    """Settings that further protect the audit log, which every stored run has."""

    public_key: Annotated[str, AfterValidator(_checked_key)] | None = None
    """The text of the recipient's key. Records are sealed so that only its private half opens them."""
    on_head: HeadHook | None = None
    """A hook that gets the run's id, and the number and hash of its latest committed record, as the run goes."""

    secret_fields = ("public_key",)

    if TYPE_CHECKING:

        def __init__(self, *, public_key: str | bytes | None = ..., on_head: HeadHook | None = ...) -> None: ...


class AuditLog:
    """Stamps, seals and chains one live run's audit records. `RunRecord` does the locking."""

    def __init__(self, run_id: str, ledger: Ledger, public_key: str | None, last_line: str | None) -> None:
        """Start a log, or go on from `last_line`, which another worker wrote."""
        last: AuditRecord = json.loads(last_line) if last_line else {"hash": chain.START, "seq": 0}
        self.head: str = last["hash"]
        self._run_id, self._ledger = run_id, ledger
        self._numbers = itertools.count(last["seq"] + 1)
        self._seal = _sealer(public_key) if public_key else None

    def add(self, record: AuditRecord, *, is_last: bool) -> tuple[int, str]:
        """Chain a record to the log, and return its number and its line."""
        contents = record | self._stamp()
        envelope: AuditRecord = {"run_id": self._run_id, "seq": next(self._numbers), "prev": self.head}
        if is_last:
            envelope["last"] = True
        body = {"sealed": self._seal(contents, envelope)} if self._seal else contents
        self.head, line = chain.link(envelope | body)
        return envelope["seq"], line

    def _stamp(self) -> AuditRecord:
        with self._ledger.admission.lock:
            account = self._ledger.account
            left = {cap: max(account.free(cap), 0) for cap in account.caps}
            held, spent = account.held["cost_usd"], account.spent["cost_usd"]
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


def _sealer(pem: str) -> Callable[[AuditRecord, AuditRecord], str]:
    from agent_utilities.audit import sealing  # Slow to import.

    key = sealing.public_key(pem)
    return lambda contents, envelope: sealing.seal(contents, envelope, key)


logger = logging.getLogger("agent_utilities")


class HeadPublisher:
    """Passes the audit log's head to the `on_head` hook as records are committed.

    It makes one call at a time, with the latest head. So a slow hook skips heads, and never blocks the run.
    """

    def __init__(self, run_id: str, hook: HeadHook | None) -> None:
        self._run_id, self._hook = run_id, hook
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._latest: tuple[int, str] | None = None
        self._shipped: tuple[int, str] | None = None
        self._shipping: asyncio.Task[None] | None = None

    @property
    def committed(self) -> str | None:
        """The hash of the latest committed record, if there is one."""
        return hash_in(self._latest[1]) if self._latest else None

    def move(self, seq: int, line: str) -> None:
        """Note a newly committed head, and have the hook called. The store's thread calls this."""
        self._latest = seq, line
        if self._hook is not None:
            with suppress(RuntimeError):  # The run's loop has closed.
                self._loop.call_soon_threadsafe(self._start, context=self._context)

    async def finish(self, seconds: float) -> None:
        """Wait up to `seconds` for the hook to take the latest head, and then cancel it."""
        if self._hook is not None:
            self._start()
        if self._shipping and not (await asyncio.wait([self._shipping], timeout=seconds))[0]:
            logger.warning("on_head did not return in time, so run %s may not have shipped its head", self._run_id)
            await cancel_and_wait([self._shipping], grace_seconds=0)

    def _start(self) -> None:
        if self._latest != self._shipped and (self._shipping is None or self._shipping.done()):
            self._shipping = self._loop.create_task(self._ship(), context=self._context.copy())

    async def _ship(self) -> None:
        while self._hook is not None and self._latest and self._latest != self._shipped:
            seq, line = self._shipped = self._latest
            try:
                await call(self._hook, self._run_id, seq, hash_in(line))
            except Exception:
                logger.warning("on_head failed for record %d of run %s", seq, self._run_id, exc_info=True)
