"""Reads a run's events into its record of calls, of unfinished work and of what is pending."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from agent_utilities.models import events
from agent_utilities.models.denials import Denials
from agent_utilities.models.external import EarlierWrite, ExternalCall
from agent_utilities.models.handoff import Completed, Pending
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import ToolCall, ToolResult, ToolStatus, Unfinished
from agent_utilities.models.text import as_json, as_text, for_a_person
from agent_utilities.store.codec.values import Stored

_BATCH = 64
_PREVIEW_CHARACTERS = 200
_SCANNED_CHARACTERS = 400  # More than is shown, to catch a secret that the preview cuts through.


@dataclass(slots=True)
class _Running:
    call: ToolCall
    started_at: float


@dataclass(slots=True)
class _Work:
    texts: list[events.TextWritten] = field(default_factory=list)
    tool_results: list[tuple[ToolCall, Any]] = field(default_factory=list)
    nested_results: dict[str, Any] = field(default_factory=dict)


class Recorder:
    def __init__(self) -> None:
        self.masker = Masker()
        self.externals = ExternalRecorder(self.masker)
        self._calls: list[ToolCall] = []
        self._running: dict[int, _Running] = {}
        self._work: dict[str, _Work] = {}
        self._unread: list[events.Event] = []

    def read(self, event: events.Event) -> None:
        if isinstance(event, events.ExternalEvent):
            self.externals.read(event)  # At once, since the graph asks what needs review.
            return
        self._unread.append(event)
        if len(self._unread) >= _BATCH or isinstance(event, events.RunFinished):
            self.catch_up()

    def read_stored(self, stored: Iterable[events.Event], pendables: Iterable[events.ExternalEvent]) -> None:
        """A journal's events, and its writes, approvals and jobs as they stand after all of them."""
        last_seen = 0.0
        for event in stored:
            self._record(event)
            last_seen = getattr(event, "at", last_seen)
            if isinstance(event, events.ExternalCallStarted | events.ExternalCallEnded):
                self.externals.read(event)
            elif isinstance(event, events.TakenOver):  # The next worker has another clock.
                self.tool_calls("interrupted", last_seen)
                self._running.clear()
                self.externals.cut_off(last_seen)
        for pendable in pendables:
            self.externals.read(pendable)

    def carry_over(self, stored: Iterable[events.Event], pendables: Iterable[events.ExternalEvent]) -> None:
        """From earlier runs: their unfinished work and what they left open, but not their calls."""
        for event in stored:
            self._record(event)
            if isinstance(event, events.StepStarted) and event.is_wrap_up:
                del self._work[event.step_id]
        self._calls, self._running = [], {}
        for pendable in pendables:
            # Only a job that this run finds unfinished again is waited for.
            if isinstance(pendable, events.JobChanged) and pendable.status == "awaiting_callback":
                pendable = replace(pendable, status="running")
            self.externals.read(pendable)

    def _record(self, event: events.Event) -> None:
        match event:
            case events.StepStarted():
                self._work.setdefault(event.step_id, _Work())
            case events.RoleFinished():
                self._work.pop(event.step_id, None)
            case events.ToolCallStarted():
                self._start_call(event)
            case events.ToolCallEnded() if event.attempt_id in self._running:
                self._end_call(event)
            case events.TextWritten() if work := self._work.get(event.step_id):
                work.texts.append(event)
            case events.Nested(depth=1, event=events.StepFinished() as step) if work := self._work.get(event.step_id):
                work.nested_results[step.step_id] = (
                    step.result.plain() if isinstance(step.result, Stored) else step.result
                )

    def catch_up(self) -> None:
        batch, self._unread = self._unread, []
        for event in batch:
            if isinstance(event, events.StepFinished):  # A stored step's work is kept, since a resume may take it back.
                self._work.pop(event.step_id, None)
            else:
                self._record(event)

    def tool_calls(self, status_if_running: ToolStatus, now: float) -> list[ToolCall]:
        for running in self._running.values():
            running.call.status = status_if_running
            running.call.duration_seconds = now - running.started_at
        return self._calls

    def unfinished(self, finished: Container[str]) -> dict[str, Unfinished]:
        return {
            step_id: Unfinished(
                text=_joined(work.texts),
                tool_results=[
                    ToolResult(tool_name=call.tool_name, args=call.args, result=result)
                    for call, result in work.tool_results
                ],
                partial_results=work.nested_results,
            )
            for step_id, work in self._work.items()
            if step_id not in finished
        }

    def _start_call(self, event: events.ToolCallStarted) -> None:
        call = ToolCall(
            seq=len(self._calls) + 1,
            step_id=event.step_id,
            agent=event.agent,
            tool_name=as_text(event.tool_name),
            args=self.masker.data(as_json(event.args)),
            status="interrupted",
        )
        self._calls.append(call)
        self._running[event.attempt_id] = _Running(call, event.at)

    def _end_call(self, event: events.ToolCallEnded) -> None:
        call = self._running.pop(event.attempt_id).call
        call.status, call.duration_seconds = event.status, event.duration_seconds
        call.result_preview = preview_of(event.text, self.masker)
        if event.status in ("ok", "replayed") and (work := self._work.get(event.step_id)):
            work.tool_results.append((call, event.result))


def preview_of(text: str, masker: Masker) -> str:
    return masker.text(as_text(text[:_SCANNED_CHARACTERS]))[:_PREVIEW_CHARACTERS]


def _joined(texts: list[events.TextWritten]) -> str:
    """A cut reply is left out if asking again gave a longer one."""
    kept = [
        written.text
        for written, following in zip(texts, [*texts[1:], None], strict=False)
        if written.complete or following is None or len(following.text) < len(written.text)
    ]
    return as_text("\n\n".join(kept))


# A write that has started and not ended when its step is over is ambiguous, though nobody is left to say so.
_NEEDING_REVIEW = ("started", "ambiguous", "asked", "awaiting_callback")
_JOB_SUMMARIES = {
    "running": 'The job is not known to have ended. Resume to poll it again, or decide "skip" to go on without it.',
    "awaiting_callback": "The job will call back.",
    "cancelled": "The job was cancelled.",
    "done": "The job is done.",
}


class ExternalRecorder:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._denials = Denials()
        self._started: dict[int, events.ExternalCallStarted] = {}
        self._ended: dict[int, events.ExternalCallEnded] = {}
        self._pendables: dict[str, events.WriteChanged | events.ApprovalChanged] = {}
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
                self._pendables[event.id] = event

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

    def _pending(self, pendable: events.Pendable) -> Pending:
        id, step_id = pendable.id, pendable.step_id
        if isinstance(pendable, events.JobChanged):
            return Pending(
                kind="job",
                id=id,
                step_id=step_id,
                operation=id,
                summary=_JOB_SUMMARIES[pendable.status],
                details=self._text(pendable.url),
                last_state=self._masker.data(as_json(pendable.last_state)),
            )
        details = self._details(pendable.details)
        if isinstance(pendable, events.ApprovalChanged):
            summary = f"Awaiting approval: {self._text(pendable.summary).removesuffix('.')}."
            return Pending(kind="approval", id=id, step_id=step_id, summary=summary, details=details)
        return Pending(
            kind="ambiguous_write",
            id=id,
            step_id=step_id,
            summary=self._text(pendable.for_a_person()),
            details=details,
            operation=pendable.operation,
            earlier=[
                EarlierWrite(it.id, self._text(it.summary), self._details(it.details), it.was_answered)
                for it in pendable.earlier
            ],
        )

    def _details(self, details: Any) -> Any:
        return self._masker.data(as_json(for_a_person(details)))

    def _all(self) -> list[events.Pendable]:
        return [*self._pendables.values(), *self._jobs.values()]  # A copy, since a thread can still be adding to it.

    def _text(self, text: str) -> str:
        return self._masker.text(as_text(text))
