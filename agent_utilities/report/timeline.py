"""When each step and each call of a stored run began and ended."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from agent_utilities.graph.items import ItemCount
from agent_utilities.models import events
from agent_utilities.models.calls import key_of
from agent_utilities.models.caps import show, show_cache_use
from agent_utilities.models.errors import is_blocking
from agent_utilities.models.masking import Masker
from agent_utilities.models.text import as_json, as_text
from agent_utilities.store.history import StoredRun

Kind = events.Metered | Literal["tool", "gateway"]

_DETAIL_CHARACTERS = 300
_MOST_LANES = 8
_MOST_CALLS_OF_ITEMS = 1_000


@dataclass
class Span:
    """A step or a call on the timeline, with its start and end in seconds since the run began."""

    kind: Kind
    step_id: str
    name: str
    start: float
    end: float
    status: str = "interrupted"
    detail: str = ""
    cause: str = ""

    @property
    def state(self) -> str:
        """The word to show for a step, such as finished, stopped or failed."""
        if self.status == "interrupted" or is_blocking(self.cause):
            return "stopped"
        return "finished" if self.status == "ok" else self.status

    @property
    def is_fine(self) -> bool:
        """Whether it ended well."""
        return self.status in ("ok", "answered", "replayed", "approved")


@dataclass
class TimelineRow:
    """A step's span, and its calls in lanes below it."""

    step: Span
    lanes: list[list[Span]] = field(default_factory=list)
    items: ItemCount | None = None
    """For a mapped step, how far it came. The calls of its items are its own."""

    def add(self, call: Span) -> None:
        """Put a call in the first lane that is free, so that calls that overlap go in lanes of their own."""
        if self.items and call.is_fine and sum(map(len, self.lanes)) >= _MOST_CALLS_OF_ITEMS:
            return
        lane = next((it for it in self.lanes if it[-1].end <= call.start), None)
        if lane is None and len(self.lanes) < _MOST_LANES:
            self.lanes.append(lane := [])
        (self.lanes[-1] if lane is None else lane).append(call)


def timed(run: StoredRun) -> Iterator[tuple[float, events.Event]]:
    """Yield each of a run's events with its time.

    A run of format 1 has no times, so its events are spread evenly over its duration.
    """
    for number, (seconds, event) in enumerate(zip(run.times, run.events, strict=True)):
        yield run.usage.duration_seconds * number / len(run.events) if seconds is None else seconds, event


class Timeline:
    """A stored run's steps and calls as spans of time, with a row for each start of a step."""

    def __init__(self, run: StoredRun, masker: Masker) -> None:
        self.seconds = max([run.usage.duration_seconds, *filter(None, run.times), 1e-6])
        self.rows: list[TimelineRow] = []
        self.calls: list[Span] = []
        self._masker, self._open = masker, dict[Hashable, Span]()
        self._left_open = "running" if run.row.is_alive else "interrupted"
        self._rows: dict[str, TimelineRow] = {}
        """The latest row of each step, and that of each item's step."""
        placed: list[tuple[TimelineRow | None, Span]] = []
        for seconds, event in timed(run):
            if call := self._read(seconds, event):
                self.calls.append(call)
                placed.append((self._rows.get(call.step_id), call))
        for row, call in placed:
            if row:
                row.add(call)

    @property
    def denials(self) -> list[Span]:
        return [call for call in self.calls if call.status == "denied"]

    def _read(self, now: float, event: events.Event) -> Span | None:
        """Begin or end a span. Return it if it is that of a call which `event` begins."""
        key = ("approval", event.id) if isinstance(event, events.ApprovalChanged) else key_of(event)

        def begin(kind: Kind, name: str, detail: object = "") -> Span:
            step_id, shown = getattr(event, "step_id", ""), self._text(detail)
            self._open[key] = Span(kind, step_id, self._text(name), now, self.seconds, self._left_open, shown)
            return self._open[key]

        def end(status: str, detail: object = "") -> None:
            if span := self._open.pop(key, None):
                span.end, span.status, span.cause = now, status, getattr(event, "cause", "")
                span.detail = " → ".join(filter(None, [span.detail, self._text(detail)]))

        match event:
            case events.EndEvent(is_cut_off=True):
                end("interrupted")
            case events.StepStarted(step_id, item_of=str(mapped)):
                self._rows[step_id] = self._rows[mapped]
            case events.StepStarted(step_id):
                items = None if event.items is None else ItemCount(event.items, event.items_kept)
                self.rows.append(TimelineRow(begin("step", step_id), items=items))
                self._rows[step_id] = self.rows[-1]
            case events.StepFinished(step_id) if count := self._count_for(step_id):
                count.done += 1
            case events.StepFailed(step_id, cause) if count := self._count_for(step_id):
                count.note_failure(cause, will_retry=event.will_retry)
            case events.StepFinished() | events.RoleFinished():
                end("ok")
            case events.StepFailed():
                end("failed", event.cause)
            case events.Held():
                return begin(event.channel, event.on, f"held {_amounts(event)}")
            case events.Spent():
                verb = "spent" if event.is_reported else "charged, as estimated,"
                cached = show_cache_use(event.cache_read_tokens, event.cache_write_tokens)
                end(event.failure or "ok", f"{verb} {_amounts(event)}" + (cached and f" ({cached})"))
            case events.ToolCallStarted():
                return begin("tool", event.tool_name, event.args)
            case events.ToolCallEdited() if call := self._open.get(("tool", event.attempt_id)):
                call.detail += f" → edited to {self._text(event.args)}"
            case events.ToolCallEnded():
                end(event.status, event.text)
            case events.ExternalCallStarted():
                return begin("gateway", f"{event.method} {event.target}")
            case events.ExternalCallEnded():
                end(event.status, event.reason or event.code or "")
            case events.ApprovalChanged(status="asked"):
                asked = begin("approval", event.summary)
                asked.status = "pending"
                return asked
            case events.ApprovalChanged():
                end(event.status)
            case events.Denied():
                denial = begin(event.channel, event.on)
                end("denied", event.cause)
                return denial
        return None

    def _count_for(self, item_id: str) -> ItemCount | None:
        row = self._rows.get(item_id)
        return row.items if row and row.step.step_id != item_id else None

    def _text(self, value: object) -> str:
        text = as_text(self._masker.data(as_json(value)))
        return text if len(text) <= _DETAIL_CHARACTERS else f"{text[:_DETAIL_CHARACTERS]} ..."


def _amounts(event: events.Held | events.Spent) -> str:
    tokens = event.tokens
    return show("cost_usd", event.cost_usd) + (f", {tokens:,} tokens" if tokens else "")
