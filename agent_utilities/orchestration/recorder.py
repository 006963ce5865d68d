"""Reads a run's events into its record of calls, of unfinished work and of what is pending."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from agent_utilities.models import events
from agent_utilities.models.calls import MOST_DENIALS
from agent_utilities.models.external import EarlierWrite, ExternalCall, Repeat
from agent_utilities.models.handoff import Completed, Pending
from agent_utilities.models.masking import Masker
from agent_utilities.models.result import CutInput, ToolCall, ToolResult, Unfinished
from agent_utilities.models.text import as_json, as_text, for_a_person
from agent_utilities.store.codec.values import Stored

_PREVIEW_CHARACTERS = 200
_SCANNED_CHARACTERS = 400  # More than is shown, to catch a secret that the preview cuts through.

# A write that has started and not ended when its step is over is ambiguous, though nobody is left to say so.
_NEEDING_REVIEW = ("started", "ambiguous", "asked", "awaiting_callback")
_JOB_SUMMARIES = {
    "running": 'The job is not known to have ended. Resume to poll it again, or decide "skip" to go on without it.',
    "awaiting_callback": "The job will call back.",
    "cancelled": "The job was cancelled.",
    "done": "The job is done.",
}


@dataclass(slots=True)
class _Work:
    """What a step that has not finished has produced so far."""

    texts: list[events.TextWritten] = field(default_factory=list)
    tool_results: list[tuple[ToolCall, Any]] = field(default_factory=list)
    partial_results: dict[str, Any] = field(default_factory=dict)


class Recorder:
    """Keeps what a run's result says of its calls and of its unfinished steps."""

    def __init__(self) -> None:
        self.masker = Masker()
        self.pending = PendingLog(self.masker)
        self.tool_calls: dict[int, ToolCall] = {}
        """The tool calls by the ids of their attempts, in the order in which they began."""
        self._external: dict[int, events.ExternalCallEnded] = {}
        self._unsent = 0
        self._work: dict[str, _Work | None] = {}
        """What each unfinished step has produced. Most have None, until they finish."""
        self._mapped_steps: dict[str, str] = {}
        """The id of the step of each item that is running."""
        self.cuts: dict[str, dict[str, CutInput]] = {}
        """The inputs that were cut, by the id of the step that was shown them and then by name."""
        self.unreadable: dict[str, str] = {}
        """Why an agent went without a part of a result, by the id of the step that gave it."""
        self.condensed_inputs: dict[str, list[str]] = {}
        self.dropped_turns = 0
        """The most turns of the run's history that any agent went without."""

    def read(self, event: events.Event) -> None:
        """Record an event of the live run."""
        if isinstance(event, events.StepFinished):
            self._end_item(event)
            self._work.pop(event.step_id, None)
        elif isinstance(event, events.Pendable):
            self.pending.read(event)
        else:
            self._record(event)

    def read_stored(self, stored: Iterable[events.Event]) -> None:
        """Record the run's own journal. A finished step's work is kept, since a resume may reopen the step."""
        for event in stored:
            self._record(event)

    def carry_over(self, stored: Iterable[events.Event]) -> None:
        """Record the unfinished work of earlier runs, but not their calls."""
        for event in stored:
            self._record(event)
            if isinstance(event, events.StepStarted) and event.is_wrap_up:
                del self._work[event.step_id]
        self.tool_calls, self._external, self._unsent = {}, {}, 0

    def external_calls(self) -> list[ExternalCall]:
        """List the attempts through the gateway, with every secret that is known by now masked."""
        return [
            ExternalCall(
                seq=end.seq,
                step_id=end.step_id,
                operation=as_text(end.start.operation),
                channel=end.start.channel,
                effect=end.start.effect,
                method=self.masker.text(as_text(end.start.method)),
                target=self.masker.text(as_text(end.start.target)),
                status=end.status,
                code=end.code,
                reason=self.masker.text(as_text(end.reason)),
                repeats=end.start.repeats and self._masked(end.start.repeats),
                duration_seconds=end.at - end.start.at,
            )
            for end in map(self._external.__getitem__, sorted(self._external))
        ]

    def cut_inputs(self) -> list[CutInput]:
        """List the long texts of which an agent was shown only the start."""
        return [it for cuts in self.cuts.values() for it in cuts.values()]

    def unfinished(self, finished: Container[str]) -> dict[str, Unfinished]:
        """Return what each step that started, and is not among the `finished`, had done."""
        return {
            step_id: Unfinished(
                text=_joined(work.texts),
                tool_results=[
                    ToolResult(tool_name=call.tool_name, args=call.args, result=result)
                    for call, result in work.tool_results
                ],
                partial_results={
                    id: it.plain() if isinstance(it, Stored) else it for id, it in work.partial_results.items()
                },
            )
            for step_id in self._work
            if step_id not in finished and (work := self._work_of(step_id))
        }

    def _masked(self, repeats: Repeat) -> Repeat:
        return repeats.model_copy(update={"cause": self.masker.text(as_text(repeats.cause))})

    def _record(self, event: events.Event) -> None:
        match event:
            case events.StepStarted():
                # A new start is briefed anew, but a nested run's finished steps do not start again.
                if not ((work := self._work.setdefault(event.step_id)) and work.partial_results):
                    self.cuts.pop(event.step_id, None)
                if event.item_of:
                    self._mapped_steps[event.step_id] = event.item_of
            case events.StepFinished():
                self._end_item(event)
            case events.InputCut(step_id, name, total, unread):
                cut = CutInput(step_id=step_id, input=as_text(name), total_bytes=total, unread_bytes=unread)
                self.cuts.setdefault(step_id, {})[name] = cut
            case events.InputUnreadable(step_id, name, kinds):
                self.unreadable[name] = (
                    f"{step_id!r} could not be shown the {kinds} in it. Return text, a dict or a dataclass."
                )
            case events.InputsCondensed():
                self.condensed_inputs[event.step_id] = event.inputs
            case events.TurnsDropped():
                self.dropped_turns = max(self.dropped_turns, event.count)
            case events.RoleFinished():
                self._work.pop(event.step_id, None)
            case events.ToolCallStarted():
                self._start_tool_call(event)
            case events.ToolCallEdited():
                self.tool_calls[event.attempt_id].args = self.masker.data(as_json(event.args))
            case events.ToolCallEnded():
                self._end_tool_call(event)
            case events.ExternalCallEnded():
                self._unsent += not event.start.is_admitted
                if event.start.is_admitted or self._unsent <= MOST_DENIALS:
                    self._external[event.seq] = event
            case events.DownloadFailed() if answered := self._external.get(event.seq):
                failed = replace(answered, status=event.status, code=None, reason=event.reason, at=event.at)
                failed.start, self._external[event.seq] = answered.start, failed
            case events.TextWritten() if work := self._work_of(event.step_id):
                work.texts.append(event)
            case events.Nested(depth=1, event=events.StepFinished() as step) if work := self._work_of(event.step_id):
                work.partial_results[step.step_id] = step.result

    def _end_item(self, event: events.StepFinished) -> None:
        """Keep an item's result as the work of its step, which may not finish."""
        if (step_id := self._mapped_steps.pop(event.step_id, None)) and (work := self._work_of(step_id)):
            self._work.pop(event.step_id, None)
            work.partial_results[event.step_id] = event.result

    def _work_of(self, step_id: str) -> _Work | None:
        """Return what a step has produced, or None unless it has started and not finished."""
        if step_id in self._work and self._work[step_id] is None:
            self._work[step_id] = _Work()
        return self._work.get(step_id)

    def _start_tool_call(self, event: events.ToolCallStarted) -> None:
        self.tool_calls[event.attempt_id] = ToolCall(
            seq=len(self.tool_calls) + 1,
            step_id=event.step_id,
            agent=event.agent,
            tool_name=as_text(event.tool_name),
            args=self.masker.data(as_json(event.args)),
            status="interrupted",
        )

    def _end_tool_call(self, event: events.ToolCallEnded) -> None:
        call = self.tool_calls[event.attempt_id]
        call.status, call.duration_seconds = event.status, event.duration_seconds
        call.result_preview = self.masker.text(as_text(event.text[:_SCANNED_CHARACTERS]))[:_PREVIEW_CHARACTERS]
        if event.status in ("ok", "replayed") and (work := self._work_of(event.step_id)):
            work.tool_results.append((call, event.result))


def _joined(texts: list[events.TextWritten]) -> str:
    """Join a step's replies into one text. A cut reply is left out if asking again gave a longer one."""
    kept = [
        written.text
        for written, following in zip(texts, [*texts[1:], None], strict=False)
        if written.complete or following is None or len(following.text) < len(written.text)
    ]
    return as_text("\n\n".join(kept))


class PendingLog:
    """Keeps the latest status of each write, approval and remote job."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._pendables: dict[str, events.WriteChanged | events.ApprovalChanged] = {}
        self._jobs: dict[tuple[str, str], events.JobChanged] = {}
        self._open: dict[str, events.WriteChanged | events.ApprovalChanged] = {}
        """Those of the writes and approvals that need review as they stand."""
        self._write_ids: dict[str, dict[str, None]] = {}
        """The ids of each step's writes."""

    def read(self, event: events.Pendable) -> None:
        """Record the latest state of a write, an approval or a job."""
        if isinstance(event, events.JobChanged):
            event.update(self._jobs)
        else:
            self._pendables[event.id] = self._open[event.id] = event
            if event.status not in _NEEDING_REVIEW:
                del self._open[event.id]
            if isinstance(event, events.WriteChanged):
                self._write_ids.setdefault(event.step_id, {})[event.id] = None

    def carry_over(self, earlier: Iterable[events.Pendable]) -> None:
        """Record what earlier runs left. Only a job that this run finds unfinished again is waited for."""
        for event in earlier:
            if isinstance(event, events.JobChanged) and event.status == "awaiting_callback":
                event = replace(event, status="running")
            self.read(event)

    def needs_review(self, step_id: str | None = None) -> bool:
        """Whether a write is in doubt, or an approval or a callback is awaited.

        Ask it of a step that has ended, or with None of the whole run once all have.
        """
        unsettled: list[events.Pendable] = [*self._open.values(), *self._jobs.values()]
        return any(it.status in _NEEDING_REVIEW and step_id in (None, it.step_id) for it in unsettled)

    def has(self, *statuses: str) -> bool:
        """Whether any write, approval or job has one of these statuses."""
        return any(it.status in statuses for it in self._all())

    def is_unsettled(self, *, would_be_ok: bool) -> bool:
        """Whether a run that has ended needs a person. No `ok` hides a job, or work that failed on stored answers."""
        return self.needs_review() or (would_be_ok and self.has("suspect", "running"))

    def approvals_awaited(self) -> int:
        """Return how many approvals are undecided."""
        return sum(it.status == "asked" for it in list(self._open.values()))

    def writes_of(self, step_id: str) -> list[str]:
        """Return a masked summary of each write that the step or the item has done."""
        writes = (self._pendables[id] for id in list(self._write_ids.get(step_id, ())))
        return [self._text(it.summary) for it in writes if it.status in ("done", "suspect") and it.step_id == step_id]

    def completed(self) -> list[Completed]:
        """List the writes and the jobs that are done, for the handoff."""
        return [
            Completed(
                kind="write", id=it.id, step_id=it.step_id, summary=self._text(it.summary), operation=it.operation
            )
            if isinstance(it, events.WriteChanged)
            else Completed(kind="job", id=it.id, step_id=it.step_id, summary=f"The job {it.id!r}", operation=it.id)
            for it in self._all()
            if it.status == "done"
        ]

    def entries(self) -> list[Pending]:
        """List all that is pending, for the handoff, with ambiguous writes first."""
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
            summary = self._text(pendable.summary)
            return Pending(
                kind=pendable.kind,
                id=id,
                step_id=step_id,
                summary=summary if pendable.kind == "question" else f"Awaiting approval: {summary.removesuffix('.')}.",
                details=details,
                json_schema=pendable.json_schema,
                problem=pendable.problem and self._text(pendable.problem),
            )
        return Pending(
            kind="ambiguous_write",
            id=id,
            step_id=step_id,
            summary=self._text(pendable.why_pending()),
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
