"""The live view: a line for each step, and a gauge for each cap."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from agent_utilities import events
from agent_utilities.graph.items import ItemCount
from agent_utilities.models.caps import CAPS, Amount, Cap, is_dimension, show
from agent_utilities.models.errors import is_blocking
from agent_utilities.models.masking import Masker
from agent_utilities.models.plan import Plan
from agent_utilities.models.printing import one_line
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget, Usage, limit_of, use_of
from agent_utilities.streaming.api import RunStream

_State = Literal["waiting", "running", "finished", "stopped", "failed"]

_MARKS = {"waiting": ("·", "dim"), "finished": ("✓", "green"), "stopped": ("■", "yellow"), "failed": ("✗", "red")}
_STYLES = {"running": "", "stopped": "yellow", "failed": "red"}
_TAIL_CHARACTERS = 200
_LINES_BESIDES_STEPS = len(CAPS) + 5
_MOST_COLUMNS = 110


@dataclass
class _Step:
    """What the view shows of one step."""

    state: _State = "waiting"
    doing: str = ""
    text: str = ""
    began: float | None = None
    ended: float | None = None
    cost: Decimal = Decimal(0)
    items: ItemCount | None = None


class LiveView:
    """Shows a run's steps and caps in the terminal as it goes.

    Rich draws it from a thread of its own, so a slow terminal does not block the run.
    """

    def __init__(self, name: str, console: Console) -> None:
        self._name, self._console = name, console
        self._started: events.RunStarted | None = None
        self._stream: RunStream[Any] | None = None
        self._steps: dict[str, _Step] = {}
        self._items: dict[str, _Step] = {}
        """The step of each item that has begun."""
        self._held_tokens: dict[int, int] = {}
        self._spinner = Spinner("dots", style="cyan")
        self._live: Live | None = None

    @contextmanager
    def showing(self, stream: RunStream[Any]) -> Iterator[None]:
        """Show the view during the block, and print its last frame afterwards."""
        self._stream = stream
        self._show()
        try:
            yield
        finally:
            self._hide()
            for step in self._steps.values():
                if step.state == "running":
                    step.state, step.doing, step.text = "stopped", "cancelled", ""
            self._held_tokens.clear()
            if self._started:
                self._console.print(self._frame())
            self._stream = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the view during the block, as while a person is asked something."""
        self._hide()
        try:
            yield
        finally:
            if self._stream:
                self._show()

    def _show(self) -> None:
        # A new one each time: one that is started again erases as many lines as it last drew.
        self._live = Live(console=self._console, get_renderable=self._frame, refresh_per_second=10, transient=True)
        self._live.start()

    def _hide(self) -> None:
        if self._live:
            self._live.stop()

    def read(self, event: events.Event[Any]) -> None:
        """Update the view with the run's next event."""
        match event:
            case events.RunStarted():
                self._started = event
            case events.PlanMade():
                steps = {id: step for id, step in self._steps.items() if step.state != "waiting"}
                for it in event.plan.steps:
                    steps.setdefault(it.id, _Step(doing=Masker().text(it.summary)))
                self._steps = steps
            case events.RunFinished() | events.TakenOver() | events.DraftRejected():
                pass
            case events.StepStarted(item_of=str(step_id)):
                self._items[event.step_id] = self._steps[step_id]
            case events.StepFinished() if count := self._count_for(event.step_id):
                count.done += 1
            case events.StepFailed() if count := self._count_for(event.step_id):
                count.note_failure(event.cause, will_retry=event.will_retry)
            case events.TextDelta() if event.step_id in self._items:
                pass  # Several items are writing at once.
            case _:
                self._update(self._items.get(event.step_id) or self._steps.setdefault(event.step_id, _Step()), event)

    def _count_for(self, item_id: str) -> ItemCount | None:
        return self._items[item_id].items if item_id in self._items else None

    def _update(self, step: _Step, event: events.Event[Any]) -> None:
        match event:
            case events.StepStarted():
                step.state, step.began, step.ended = "running", event.seconds, None
                if event.items is not None:
                    step.items, step.doing = ItemCount(event.items, event.items_kept), ""
            case events.StepFailed(will_retry=True):
                step.doing, step.text = f"{event.cause}, so it is tried again", ""
            case events.StepFinished():
                step.state, step.ended, step.text = "finished", event.seconds, ""
                step.doing = (
                    "from the run before" if event.is_carried_over else "" if step.items else _gist(event.result)
                )
            case events.StepFailed():
                step.state, step.ended, step.text = (
                    "stopped" if is_blocking(event.cause) else "failed",
                    event.seconds,
                    "",
                )
                step.doing = f"stopped by {event.cause}" if is_dimension(event.cause) else _in_words(event.cause)
            case events.Held():
                self._held_tokens[event.hold] = event.tokens
                step.doing, step.text = f"{'asking' if event.tokens else 'spending on'} {event.name}", ""
            case events.Spent():
                self._held_tokens.pop(event.hold, None)
                step.cost += event.cost_usd
            case events.TextDelta():
                step.text = (step.text + event.text)[-_TAIL_CHARACTERS:]
            case events.TextDiscarded():
                step.text = ""
            case events.ToolCallStarted():
                step.doing, step.text = f"{event.tool_name} {_gist(event.args)}", ""
            case events.ExternalCallStarted():
                step.doing, step.text = f"{event.method} {event.target}", ""
            case events.ApprovalChanged():
                step.doing, step.text = f"{event.status}: {event.summary}", ""

    def _frame(self) -> Group:
        if self._started is None or self._stream is None:
            return Group()
        usage, width = self._stream.usage, min(self._console.width, _MOST_COLUMNS)
        title = Text.assemble((one_line(self._name), "bold"), (f"  {one_line(self._started.run_id)}", "dim"))
        title.truncate(width, overflow="ellipsis")
        steps, gauges = (
            self._step_table(usage.duration_seconds, width),
            self._gauges(usage, self._started.budget, width),
        )
        return Group(title, Text(), steps, Text(), gauges, Text())

    def _step_table(self, now: float, width: int) -> Table:
        steps, room = list(self._steps.items()), max(self._console.height - _LINES_BESIDES_STEPS, 3)
        shown = steps
        if len(steps) > room:
            telling = {id for id, _ in sorted(steps, key=lambda it: _urgency(it[1]))[: room - 1]}
            shown = [(id, step) for id, step in steps if id in telling]
        names = min(max((len(id) for id, _ in shown), default=0), width // 4)
        doing = max(width - names - 24, 1)
        columns = (Column(width=size, no_wrap=True) for size in (1, names, doing))
        table = Table.grid(
            *columns, Column(width=8, justify="right"), Column(width=10, justify="right"), padding=(0, 1)
        )
        for id, step in shown:
            seconds = "" if step.began is None else f"{(step.ended or now) - step.began:.1f} s"
            table.add_row(
                self._spinner if step.state == "running" else Text(*_MARKS[step.state]),
                Text(one_line(id), "dim" if step.state == "waiting" else "bold"),
                Text(
                    one_line(step.text[-doing:] or ": ".join(map(str, filter(None, [step.items, step.doing])))),
                    _STYLES.get(step.state, "dim"),
                ),
                Text(seconds, "dim"),
                f"${step.cost:,.4f}" if step.cost else "",
            )
        if len(shown) < len(steps):
            table.add_row("", "", Text(f"and {len(steps) - len(shown):,} more steps", "dim"))
        return table

    def _gauges(self, usage: Usage, budget: ExecutionBudget, width: int) -> Table:
        held: dict[Cap, Amount] = {"cost_usd": usage.reserved_cost_usd}
        held["total_tokens"] = sum(list(self._held_tokens.values()))
        result = self._stream and self._stream.result
        tripped, cells = result.metadata.budget_dimension if result else None, max(min(width - 46, 40), 0)
        table = Table.grid(Column(width=17), Column(), Column(width=10, justify="right"), Column(), padding=(0, 1))
        for cap in CAPS:
            used, limit, style = use_of(usage, cap), limit_of(budget, cap), "yellow" if cap == tripped else "cyan"
            table.add_row(
                Text(CAPS[cap].label, "bold yellow" if cap == tripped else "dim"),
                _bar(used, held.get(cap, 0), limit, cells, style),
                f"{used:.1f} s" if cap == "duration" else show(cap, used),
                Text("with no cap" if limit is None else f"of {show(cap, limit)}", "dim", no_wrap=True),
            )
        return table


def _bar(used: Amount, held: Amount, limit: Amount | None, cells: int, style: str) -> Text:
    """Draw a gauge's bar: what is spent, then what is held for calls in flight, then what is free."""

    def filled(amount: float) -> int:
        return min(max(round(cells * amount / float(limit)), amount > 0), cells) if limit else 0

    spent, taken = filled(float(used)), filled(float(used) + float(held))
    return Text.assemble(("━" * spent, style), ("╍" * (taken - spent), f"dim {style}"), ("─" * (cells - taken), "dim"))


def _urgency(step: _Step) -> tuple[int, float]:
    return ("running", "failed", "stopped", "finished", "waiting").index(step.state), -(step.ended or 0)


def _in_words(cause: str) -> str:
    return "waits for a person" if is_blocking(cause) and cause != "cancelled" else cause


def _gist(value: Any) -> str:
    if isinstance(value, Plan):
        return f"planned {len(value.steps)} step(s)"
    return " ".join(Masker().text(as_text(value)[:_TAIL_CHARACTERS]).split())
