"""Reads a run's events into its record of tool calls and unfinished work.

Events are read in small batches: that is several times cheaper than one by one, and leaves little for the deadline.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from agent_utilities.models import events
from agent_utilities.models.result import ToolCall, ToolResult, ToolStatus, Unfinished
from agent_utilities.models.text import as_json, as_text
from agent_utilities.orchestration.externals import Externals
from agent_utilities.orchestration.masking import Masker
from agent_utilities.store.encoding.values import Stored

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
        self.externals = Externals(self.masker)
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

    def read_stored(self, stored: Iterable[events.Event], matters: Iterable[events.ExternalEvent]) -> None:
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
        for matter in matters:
            self.externals.read(matter)

    def carry_over(self, stored: Iterable[events.Event], matters: Iterable[events.ExternalEvent]) -> None:
        """From earlier runs: their unfinished work and what they left open, but not their calls."""
        for event in stored:
            self._record(event)
            if isinstance(event, events.StepStarted) and event.is_wrap_up:
                del self._work[event.step_id]
        self._calls, self._running = [], {}
        for matter in matters:
            # Only a job that this run finds unfinished again is waited for.
            if isinstance(matter, events.JobChanged) and matter.status == "awaiting_callback":
                matter = replace(matter, status="running")
            self.externals.read(matter)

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
