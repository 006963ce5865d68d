"""Translates a run's own events into the public ones, which are masked and numbered like the result."""

from collections.abc import Callable, Iterable
from typing import Any

from agent_utilities import events as public
from agent_utilities.context import Run
from agent_utilities.graph.state import GraphState
from agent_utilities.models import events
from agent_utilities.models.calls import OpenCalls
from agent_utilities.models.copies import copy_of
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.recorder import Recorder


class EventTranslator:
    """Reads one run's events, after its recorder has, and passes the public ones to `put`."""

    def __init__(
        self,
        run: Run,
        budget: ExecutionBudget,
        state: GraphState,
        recorder: Recorder,
        put: Callable[[public.Event], None],
    ) -> None:
        self._run, self._budget, self._state, self._recorder, self._put = run, budget, state, recorder, put
        self._open = OpenCalls()

    def read(self, event: events.Event) -> None:
        """Translate one of the run's own events, and `put` the public events for it, if it has any."""
        ledger = self._run.ledger
        if isinstance(event, events.StepStarted) and event.is_wrap_up and (stop := ledger.stop):
            # A reader is shown all other work as over. The result still takes what ends during the wrap-up.
            for end in self._open.ends(stop.dimension, ledger.clock(), is_out_of_time=stop.dimension == "duration"):
                self.read(end)
        if self._open.note(event):
            self._translate(event)

    def take_over(self, cut_off: Iterable[events.Event]) -> None:
        """Tell the ends of what the run's last worker left open, and that another goes on."""
        for end in cut_off:
            if isinstance(end, events.Spent):
                self._translate(events.TextWithdrawn(end.step_id, end.hold_id))
            self._translate(end)
        self._publish(public.TakenOver)

    def _translate(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._start_run()
            case events.PlanMade():
                self._publish(public.PlanMade, plan=event.plan)
            case events.StepStarted():
                self._publish(
                    public.StepStarted,
                    step_id=event.step_id,
                    items=event.items,
                    items_kept=event.items_kept,
                    item_of=event.item_of,
                )
            case events.StepFinished(step_id, result) | events.RoleFinished(step_id, result):
                self._publish(public.StepFinished, step_id=step_id, result=result)
            case events.StepFailed():
                self._publish(public.StepFailed, step_id=event.step_id, cause=event.cause, will_retry=event.will_retry)
            case events.InputCut():
                self._publish(public.InputCut, **dict(self._recorder.cuts[event.step_id][event.input]))
            case events.InputsCondensed():
                self._publish(public.InputsCondensed, step_id=event.step_id, inputs=list(event.inputs))
            case events.Objected():
                self._publish(public.DraftRejected, feedback=as_text(event.feedback))
            case events.TextStreamed():
                self._publish(
                    public.TextDelta,
                    step_id=event.step_id,
                    reply=event.hold_id,
                    text=as_text(event.text),
                    is_answer=event.is_answer,
                )
            case events.TextWithdrawn():
                self._publish(public.TextDiscarded, step_id=event.step_id, reply=event.hold_id)
            case events.ToolCallStarted():
                call = self._recorder.tool_calls[event.attempt_id]
                args = copy_of(call.args)
                self._publish(
                    public.ToolCallStarted, step_id=call.step_id, seq=call.seq, tool_name=call.tool_name, args=args
                )
            case events.ToolCallEdited():
                call = self._recorder.tool_calls[event.attempt_id]
                self._publish(public.ToolCallEdited, step_id=call.step_id, seq=call.seq, args=copy_of(call.args))
            case events.ToolCallEnded():
                self._end_tool(event)
            case events.ExternalCallStarted():
                self._start_call(event)
            case events.ExternalCallEnded():
                self._end_call(event)
            case events.ApprovalChanged(step_id, id, status):
                summary = self._text(event.summary)
                self._publish(
                    public.ApprovalChanged, step_id=step_id, id=id, status=status, summary=summary, kind=event.kind
                )
            case events.Held():
                self._publish(public.Held, **_amounts_of(event))
            case events.Spent():
                usage = self._run.ledger.usage()
                self._publish(public.Spent, **_amounts_of(event), is_estimated=not event.is_reported, usage=usage)
            case events.Denied():
                self._deny(event.step_id, event.channel, event.on, event.cause)

    def _start_run(self) -> None:
        """Announce the run, and the plan and the results that it has from the run that it resumes."""
        self._publish(public.RunStarted, run_id=self._run.id, budget=self._budget)
        if self._state.plan.steps:
            self._publish(public.PlanMade, plan=self._state.plan)
            for step_id, result in self._state.results.items():
                self._publish(public.StepFinished, step_id=step_id, result=result, is_carried_over=True)

    def _end_tool(self, event: events.ToolCallEnded) -> None:
        call = self._recorder.tool_calls[event.attempt_id]
        if event.status == "denied":
            self._deny(call.step_id, "tool", call.tool_name, event.cause)
        self._publish(
            public.ToolCallEnded,
            step_id=call.step_id,
            seq=call.seq,
            tool_name=call.tool_name,
            status=event.status,
            result_preview=call.result_preview,
            duration_seconds=event.duration_seconds,
        )

    def _start_call(self, event: events.ExternalCallStarted) -> None:
        self._publish(
            public.ExternalCallStarted,
            step_id=event.step_id,
            seq=event.seq,
            channel=event.channel,
            effect=event.effect,
            method=self._text(event.method),
            target=self._text(event.target),
        )

    def _end_call(self, event: events.ExternalCallEnded) -> None:
        start, step_id = event.start, event.step_id
        if event.status == "denied":
            self._deny(step_id, start.channel, f"{start.method} {start.target}", event.cause)
        self._publish(public.ExternalCallEnded, step_id=step_id, seq=event.seq, status=event.status, code=event.code)

    def _deny(self, step_id: str, what: str, name: str, cause: str) -> None:
        self._publish(public.Denied, step_id=step_id, what=what, name=self._text(name), cause=cause)

    def _text(self, text: str) -> str:
        return self._recorder.masker.text(as_text(text))

    def _publish(self, kind: type[public.Event], /, **fields: Any) -> None:
        self._put(kind.model_construct(seconds=self._run.ledger.seconds_open, **fields))


def _amounts_of(event: events.Held | events.Spent) -> dict[str, Any]:
    return {
        "step_id": event.step_id,
        "hold": event.hold_id,
        "name": as_text(event.on),
        "tokens": event.tokens,
        "cost_usd": event.cost_usd,
    }
