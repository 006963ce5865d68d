"""Reads a run's events into audit records: each decision before its call, and the outcome after.

A record has only what the engine wrote, short names, and digests. No text of a prompt, a body or an error gets in.
"""

import hashlib
import re
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from agent_utilities.audit.chain import AuditRecord
from agent_utilities.models import events
from agent_utilities.models.calls import key_of
from agent_utilities.models.text import as_text, digest

_NAME = re.compile(r"[\w.:/-][\w.:/ -]{0,63}(\[\d{1,9}\])?")  # An item has its index after its step's id.
_DESTINATIONS = {
    "model": "model_provider",
    "spend": "paid_service",
    "approval": "person",
    "question": "person",
    "write": "outside",
}


class Auditor:
    """Turns one run's events into audit records, and pairs each outcome with its decision."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self._name = lru_cache(maxsize=256)(lambda name: fit_to_show(name, mask))
        self._open: dict[Hashable, AuditRecord] = {}
        """The decisions whose outcomes are still to come."""

    def read(self, event: events.Event) -> AuditRecord | None:
        """Return the record that an event makes, if it makes one."""
        if isinstance(event, events.Nested):
            record = self._read(event.event, key_of(event))
            return record and record | {"step_id": self._name(event.step_id)}
        return self._read(event, key_of(event))

    def _read(self, event: events.Event, key: Hashable) -> AuditRecord | None:
        match event:
            case events.EndEvent(is_cut_off=True):
                return self._cut_off(key, "interrupted")
            case events.StepStarted():
                return self._admit(key, event, "step", event.path[-1], event.step_id)
            case events.StepFinished() | events.RoleFinished():
                return self._end(key, "ok")
            case events.StepFailed():
                return self._end(key, "failed", reason=event.cause)
            case events.Denied():
                return self._decide(event, event.channel, "", event.on, "denied", reason=event.cause)
            case events.Held():
                held = {"reserved_usd": usd(event.cost_usd), "reserved_tokens": event.tokens}
                return self._admit(key, event, event.channel, event.hold_id, event.on, **held)
            case events.Spent():
                outcome = "failed" if event.failure else "ok" if event.is_reported else "unreported"
                settled = {"settled_usd": usd(event.cost_usd), "estimated_usd": usd(event.estimated_cost_usd)}
                return self._end(key, outcome, reason=event.failure, settled_tokens=event.tokens, **settled)
            case events.ToolCallStarted():
                decision = self._admit(key, event, "tool", event.attempt_id, event.tool_name, digest=digest(event.args))
                return decision if event.is_admitted else self._not_admitted(decision)
            case events.ToolCallEnded():
                return self._end(key, event.status, reason=event.cause)
            case events.ExternalCallStarted():
                return self._call(event, key)
            case events.ExternalCallEnded():
                return self._end(key, event.status, reason=event.cause, code=event.code)
            case events.WriteChanged():
                return self._write(event)
            case events.WriteReplayed():
                return self._decide(event, "write", "", "", "replayed", operation=event.id)
            case events.ToolCallEdited() if call := self._open.get(("tool", event.attempt_id)):
                call["digest"] = digest(event.args)
                return call | {"outcome": "edited"}
            case events.ApprovalChanged():
                return self._decide(event, event.kind, "", "", event.status, operation=event.id, digest=event.question)
            case events.Decided():
                return self._decision_of_a_person(event)
        return None

    def restore(self, stored: Iterable[events.Event]) -> None:
        """Learn from a run's journal which decisions of its last worker have had no outcome."""
        for event in stored:
            if isinstance(event, events.TakenOver):
                self._open.clear()
            self.read(event)
        for decision in self._open.values():
            decision.pop("digest", None)  # The journal has only a likeness of what it was made of.

    def left_open(self) -> list[AuditRecord]:
        """Return outcomes for the decisions that no event has ended: writes in flight, and a drained run's steps."""
        outcomes = {key: "ambiguous" if it["channel"] == "write" else "interrupted" for key, it in self._open.items()}
        return [record for key, outcome in outcomes.items() if (record := self._cut_off(key, outcome))]

    def _cut_off(self, key: Hashable, outcome: str) -> AuditRecord | None:
        held = self._open.get(key, {}).get("reserved_usd")
        return self._end(key, outcome, settled_usd=held, estimated_usd=held)

    def _call(self, event: events.ExternalCallStarted, key: Hashable) -> AuditRecord | None:
        decision = self._admit(
            key,
            event,
            event.channel,
            "",
            event.method,
            operation=self._name(event.operation),
            attempt=event.seq,
            effect=event.effect,
            destination=event.reach,
            digest=_sha256(event.target),
            reason="retry" if event.repeats else "",
        )
        return decision if event.is_admitted else self._not_admitted(decision)

    def _decision_of_a_person(self, event: events.Decided) -> AuditRecord:
        is_on_a_write = event.decision in ("happened", "resend", "skip")
        channel = "write" if is_on_a_write else event.id.partition("-")[0]
        record = self._decide(event, channel, "", "", event.decision, operation=event.id, reason="decisions")
        if not is_on_a_write and event.value is not None:
            record["digest"] = digest(event.value)
        return record | ({"by": self._mask(event.by)} if event.by else {})

    def _write(self, event: events.WriteChanged) -> AuditRecord | None:
        if ("write", event.id) in self._open:
            return self._end(("write", event.id), event.status)
        body = event.details
        more = {"operation": event.id, "digest": _sha256(body) if isinstance(body, bytes) else digest(body)}
        if event.status == "started":
            return self._admit(("write", event.id), event, "write", "", event.operation or "", **more)
        if event.earlier and event.intent:
            return self._decide(event, "write", "", "", "denied", reason=f"may repeat {event.earlier[0].id}", **more)
        return self._decide(event, "write", "", "", event.status, operation=event.id, phase="outcome")

    def _decide(self, event: Any, channel: str, id: object, name: str, outcome: str, **more: Any) -> AuditRecord:
        named = {"step_id": self._name(getattr(event, "step_id", "")), "name": self._name(name)}
        return _record("decision", channel, id, outcome) | named | more

    def _admit(self, key: Hashable, event: Any, channel: str, id: object, name: str, **more: Any) -> AuditRecord:
        decision = self._open[key] = self._decide(event, channel, id, name, "allowed", **more)
        return decision

    def _not_admitted(self, decision: AuditRecord) -> AuditRecord | None:
        """Withhold the decision on a call that was not admitted.

        The event that ends it says why, and makes its one record.
        """
        decision["outcome"] = None
        return None

    def _end(self, key: Hashable, outcome: str, **more: Any) -> AuditRecord | None:
        if (decision := self._open.pop(key, None)) is None:
            return None
        return decision | {
            "phase": "outcome" if decision["outcome"] else "decision",
            "outcome": outcome,
            "reason": "",
            **more,
        }


def of_run(phase: str, outcome: str, reason: str, **more: Any) -> AuditRecord:
    """Return an audit record about the run as a whole."""
    return _record(phase, "run", "", outcome) | {"reason": reason, **more}


def of_open_hold(hold: events.Held, run_id: str) -> AuditRecord:
    """Return the record that charges in full a hold which the run `run_id` left open when it died."""
    amounts = dict.fromkeys(("reserved_usd", "settled_usd", "estimated_usd"), usd(hold.cost_usd))
    return _record("outcome", hold.channel, hold.hold_id, "estimated") | amounts | {"reason": f"left open by {run_id}"}


def _record(phase: str, channel: str, id: object, outcome: str) -> AuditRecord:
    return {
        "phase": phase,
        "channel": channel,
        "destination": _DESTINATIONS.get(channel, "local"),
        "operation": f"{channel}-{id}".removesuffix("-"),
        "step_id": "",
        "name": "",
        "outcome": outcome,
        "reason": "",
        "reserved_usd": "0",
        "settled_usd": "0",
    }


def usd(amount: Decimal) -> str:
    """Format an amount as plain decimal text, with no exponent."""
    return f"{amount:f}"


def fit_to_show(name: str, mask: Callable[[str], str]) -> str:
    """Return `name` if it looks like a name and has no secret, and otherwise its digest.

    A model can write a step's id, a tool's name or a job's id.
    """
    is_a_name = _NAME.fullmatch(name) and name.count(" ") < 3 and mask(name) == name
    return name if is_a_name or not name else f"sha256:{_sha256(name)}"


def _sha256(data: str | bytes) -> str:
    return hashlib.sha256(as_text(data).encode() if isinstance(data, str) else data).hexdigest()
