"""Reads a run's events into its record of external calls, and of what they left open."""

from typing import Any

from agent_utilities.models import events
from agent_utilities.models.denials import Denials
from agent_utilities.models.external import EarlierWrite, ExternalCall
from agent_utilities.models.handoff import Completed, Pending
from agent_utilities.models.text import as_json, as_text, for_a_person
from agent_utilities.orchestration.masking import Masker

# A write that has started and not ended when its step is over is ambiguous, though nobody is left to say so.
_NEEDING_REVIEW = ("started", "ambiguous", "asked", "awaiting_callback")
_JOB_SUMMARIES = {
    "running": 'The job is not known to have ended. Resume to poll it again, or decide "skip" to go on without it.',
    "awaiting_callback": "The job will call back.",
    "cancelled": "The job was cancelled.",
    "done": "The job is done.",
}


class Externals:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._denials = Denials()
        self._started: dict[int, events.ExternalCallStarted] = {}
        self._ended: dict[int, events.ExternalCallEnded] = {}
        self._matters: dict[str, events.WriteChanged | events.ApprovalChanged] = {}
        self._jobs: dict[tuple[str, str], events.JobChanged] = {}

    def read(self, event: events.ExternalEvent) -> None:
        if not self._denials.should_record(event):
            return
        match event:
            case events.ExternalCallStarted():
                self._started[event.seq] = event
            case events.ExternalCallEnded():
                self._ended[event.seq] = event
            case events.JobChanged():
                event.update(self._jobs)
            case _:
                self._matters[event.id] = event

    def cut_off(self, now: float) -> None:
        for seq in self._started.keys() - self._ended.keys():
            self._ended[seq] = events.ExternalCallEnded("", seq, "interrupted", None, "", now)

    def needs_review(self, step_id: str | None = None) -> bool:
        """In a step that has ended, or in the whole run once all have."""
        return any(it.status in _NEEDING_REVIEW and step_id in (None, it.step_id) for it in self._all())

    def has(self, *statuses: str) -> bool:
        return any(it.status in statuses for it in self._all())

    def is_unsettled(self, *, would_be_ok: bool) -> bool:
        """Whether a run that has ended needs a person. No `ok` hides a job, or work that failed on stored answers."""
        return self.needs_review() or (would_be_ok and self.has("suspect", "running"))

    def writes_of(self, step_id: str) -> list[str]:
        writes = (it for it in self._all() if isinstance(it, events.WriteChanged))
        return [self._text(it.summary) for it in writes if it.status in ("done", "suspect") and it.step_id == step_id]

    def calls(self, now: float, *, is_out_of_time: bool) -> list[ExternalCall]:
        cut_off = events.ExternalCallEnded("", 0, "timeout" if is_out_of_time else "interrupted", None, "", now)
        return [
            ExternalCall(
                seq=started.seq,
                step_id=started.step_id,
                operation=as_text(started.operation),
                channel=started.channel,
                effect=started.effect,
                method=self._text(started.method),
                target=self._text(started.target),
                status=ended.status,
                code=ended.code,
                reason=self._text(ended.reason),
                repeats=started.repeats,
                duration_seconds=ended.at - started.at,
            )
            for started in sorted(self._started.values(), key=lambda it: it.seq)
            for ended in [self._ended.get(started.seq, cut_off)]
        ]

    def completed(self) -> list[Completed]:
        return [
            Completed(
                kind="write", id=it.id, step_id=it.step_id, summary=self._text(it.summary), operation=it.operation
            )
            if isinstance(it, events.WriteChanged)
            else Completed(kind="job", id=it.id, step_id=it.step_id, summary=f"The job {it.id!r}", operation=it.id)
            for it in self._all()
            if it.status == "done"
        ]

    def pending(self) -> list[Pending]:
        """Ambiguous writes first."""
        entries = [
            self._pending(it)
            for it in self._all()
            if it.status in (*_NEEDING_REVIEW, "suspect", "running", "cancelled")
        ]
        return sorted(entries, key=lambda it: it.kind)

    def _pending(self, matter: events.Matter) -> Pending:
        id, step_id = matter.id, matter.step_id
        if isinstance(matter, events.JobChanged):
            return Pending(
                kind="job",
                id=id,
                step_id=step_id,
                operation=id,
                summary=_JOB_SUMMARIES[matter.status],
                details=self._text(matter.url),
                last_state=self._masker.data(as_json(matter.last_state)),
            )
        details = self._details(matter.details)
        if isinstance(matter, events.ApprovalChanged):
            summary = f"Awaiting approval: {self._text(matter.summary).removesuffix('.')}."
            return Pending(kind="approval", id=id, step_id=step_id, summary=summary, details=details)
        return Pending(
            kind="ambiguous_write",
            id=id,
            step_id=step_id,
            summary=self._text(matter.for_a_person()),
            details=details,
            operation=matter.operation,
            earlier=[
                EarlierWrite(it.id, self._text(it.summary), self._details(it.details), it.was_answered)
                for it in matter.earlier
            ],
        )

    def _details(self, details: Any) -> Any:
        return self._masker.data(as_json(for_a_person(details)))

    def _all(self) -> list[events.Matter]:
        return [*self._matters.values(), *self._jobs.values()]  # A copy, since a thread can still be adding to it.

    def _text(self, text: str) -> str:
        return self._masker.text(as_text(text))
