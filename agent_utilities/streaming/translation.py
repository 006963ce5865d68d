"""Tells a run's own events as the public ones: masked, numbered like the result, and with every start ended."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from agent_utilities import events as public
from agent_utilities.budget.ledger import Ledger
from agent_utilities.models import events
from agent_utilities.models.denials import Denials
from agent_utilities.models.masking import Masker
from agent_utilities.models.plan import Plan
from agent_utilities.models.text import as_json, as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.recorder import preview_of


class EventTranslator:
    def __init__(
        self, run_id: str, budget: ExecutionBudget, ledger: Ledger, masker: Masker, put: Callable[[public.Event], None]
    ) -> None:
        self._run_id, self._budget, self._ledger, self._masker, self._put = run_id, budget, ledger, masker, put
        self._denials, self._tool_numbers = Denials(), itertools.count(1)
        self._steps: dict[str, None] = {}
        self._tools: dict[int, tuple[int, events.ToolCallStarted]] = {}
        self._calls: dict[int, events.ExternalCallStarted] = {}
        self._holds: dict[int, events.Held] = {}

    def carry_over(self, plan: Plan, results: Mapping[str, Any]) -> None:
        self._say(public.PlanMade, plan=plan)
        for step_id, result in results.items():
            self._say(public.StepFinished, step_id=step_id, result=result, is_carried_over=True)

    def read(self, event: events.Event) -> None:
        seq = next(self._tool_numbers) if isinstance(event, events.ToolCallStarted) else 0
        if not self._denials.should_record(event):
            return
        match event:
            case events.RunStarted():
                self._say(public.RunStarted, run_id=self._run_id, budget=self._budget)
            case events.PlanMade():
                self._say(public.PlanMade, plan=event.plan)
            case events.StepStarted():
                if event.is_wrap_up and (stop := self._ledger.stop):
                    self._end_all(stop.dimension)
                self._steps[event.step_id] = None
                self._say(public.StepStarted, step_id=event.step_id)
            case events.StepFinished(step_id, result) | events.RoleFinished(step_id, result):
                self._steps.pop(step_id, None)
                self._say(public.StepFinished, step_id=step_id, result=result)
            case events.StepFailed() if event.step_id in self._steps:
                del self._steps[event.step_id]
                self._say(public.StepFailed, step_id=event.step_id, cause=event.cause)
            case events.Objected():
                self._say(public.DraftRejected, feedback=as_text(event.feedback))
            case events.TextStreamed():
                self._say(public.TextDelta, step_id=event.step_id, reply=event.hold_id, text=as_text(event.text))
            case events.TextWithdrawn():
                self._say(public.TextDiscarded, step_id=event.step_id, reply=event.hold_id)
            case events.ToolCallStarted():
                self._tools[event.attempt_id] = seq, event
                name, args = as_text(event.tool_name), self._masker.data(as_json(event.args))
                self._say(public.ToolCallStarted, step_id=event.step_id, seq=seq, tool_name=name, args=args)
            case events.ToolCallEnded() if event.attempt_id in self._tools:
                self._end_tool(event)
            case events.ExternalCallStarted():
                self._start_call(event)
            case events.ExternalCallEnded() if event.seq in self._calls:
                self._end_call(event)
            case events.ApprovalChanged(step_id, id, status):
                summary = self._text(event.summary)
                self._say(public.ApprovalChanged, step_id=step_id, id=id, status=status, summary=summary)
            case events.Held():
                self._holds[event.hold_id] = event
                self._say(public.Held, **_amounts_of(event))
            case events.Spent() if self._holds.pop(event.hold_id, None):
                self._spend(event, is_estimated=not event.is_reported)
            case events.Denied():
                self._deny(event.step_id, event.channel, event.on, event.cause)
            case events.RunFinished():
                self._end_all("cancelled" if event.outcome == "cancelled" or not event.stop else event.stop.dimension)

    def _end_tool(self, event: events.ToolCallEnded) -> None:
        seq, started = self._tools.pop(event.attempt_id)
        if event.status == "denied":
            self._deny(event.step_id, "tool", started.tool_name, event.cause)
        self._say(
            public.ToolCallEnded,
            step_id=event.step_id,
            seq=seq,
            tool_name=as_text(started.tool_name),
            status=event.status,
            result_preview=preview_of(event.text, self._masker),
            duration_seconds=event.duration_seconds,
        )

    def _start_call(self, event: events.ExternalCallStarted) -> None:
        self._calls[event.seq] = event
        self._say(
            public.ExternalCallStarted,
            step_id=event.step_id,
            seq=event.seq,
            channel=event.channel,
            effect=event.effect,
            method=self._text(event.method),
            target=self._text(event.target),
        )

    def _end_call(self, event: events.ExternalCallEnded) -> None:
        started, step_id = self._calls.pop(event.seq), event.step_id
        if event.status == "denied":
            self._deny(step_id, started.channel, f"{started.method} {started.target}", event.cause)
        self._say(public.ExternalCallEnded, step_id=step_id, seq=event.seq, status=event.status, code=event.code)

    def _spend(self, event: events.Held | events.Spent, *, is_estimated: bool) -> None:
        self._say(public.Spent, **_amounts_of(event), is_estimated=is_estimated, usage=self._ledger.usage())

    def _deny(self, step_id: str, what: str, name: str, cause: str) -> None:
        self._say(public.Denied, step_id=step_id, what=what, name=self._text(name), cause=cause)

    def _end_all(self, cause: str) -> None:
        """What was cut off has no event of its own."""
        now = self._ledger.clock()
        status: Literal["timeout", "interrupted"] = "timeout" if cause == "duration" else "interrupted"
        for hold in self._holds.values():
            self._spend(hold, is_estimated=True)
        for call in list(self._calls.values()):
            self._end_call(events.ExternalCallEnded(call.step_id, call.seq, status, None, "", now))
        for id, (_, tool) in list(self._tools.items()):
            self._end_tool(events.ToolCallEnded(tool.step_id, id, status, None, "", now - tool.at))
        for step_id in self._steps:
            self._say(public.StepFailed, step_id=step_id, cause=cause)
        self._holds, self._steps = {}, {}

    def _text(self, text: str) -> str:
        return self._masker.text(as_text(text))

    def _say(self, kind: type[public.Event], **fields: Any) -> None:
        self._put(kind.model_construct(seconds=self._ledger.seconds_open, **fields))


def _amounts_of(event: events.Held | events.Spent) -> dict[str, Any]:
    return {
        "step_id": event.step_id,
        "hold": event.hold_id,
        "name": as_text(event.on),
        "tokens": event.tokens,
        "cost_usd": event.cost_usd,
    }
