"""The dispatcher: runs a plan's steps, each the moment that its own needs are done."""

import asyncio
from collections import Counter, deque

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.graph.endings import Failure, Output, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import Assignment, LoopContext, Start, finish, start
from agent_utilities.models.errors import BudgetExceeded, StoreFailed
from agent_utilities.models.events import StepFinished
from agent_utilities.models.plan import Step, StepContext
from agent_utilities.models.stop import Stop


async def dispatcher_step(ctx: LoopContext) -> Setback | None:
    """Start what is ready, wake when a step ends, and route on when nothing more can run.

    `check_caps` comes before each start and before routing on. After a stop nothing starts, but running steps are
    awaited, so that what is paid for is kept.
    """
    state, schedule = ctx.state, _Schedule(ctx.state)
    running: dict[str, asyncio.Task[None]] = {}
    ended: asyncio.Queue[str] = asyncio.Queue()

    async def run(step: Step, assignment: Assignment, started: Start) -> None:
        try:
            ending = await finish(ctx, assignment, started)
            schedule.record(step, ending, is_within_budget=not started.ledger.account.stop)
        finally:
            ended.put_nowait(step.id)

    try:
        while True:
            while schedule.ready and _has_room(state, len(running)) and not check_caps(state):
                await ctx.deps.wait_for_readers()
                step = schedule.ready.popleft()
                assignment = _assignment_for(step, state)
                started = start(ctx, assignment)
                if isinstance(started, Start):
                    running[step.id] = asyncio.create_task(run(step, assignment, started))
                else:
                    schedule.record(step, started, is_within_budget=False)
            if not running:
                break
            task = running.pop(await ended.get())
            if not task.cancelled():
                task.result()
    finally:
        await cancel_and_wait(running.values())
    fault = state.ledger.fault
    setback = check_caps(state) or min(state.step_stops, key=lambda it: it.at, default=None) or schedule.first_failure
    return setback or (Failure(None, StoreFailed(fault)) if fault else None)


def check_caps(state: GraphState) -> Stop | None:
    """Return the stop if the run has run out of transitions, tool calls, tokens, money or time.

    The ledger is the rule underneath: a cap has run out once it has denied a call or been overdrawn, and a stop on
    any other cap ends the run here too.
    """
    denial = state.ledger.check(
        {"node_transitions": 0, "tool_calls": 0, "total_tokens": 0, "cost_usd": 0, "duration": 0}
    )
    return state.stop if isinstance(denial, BudgetExceeded) else None


def _has_room(state: GraphState, running: int) -> bool:
    """Whether another step may run beside those that do."""
    if running >= state.graph.max_concurrency or state.ledger.fault:
        return False
    # A denial stops the running steps too, so they get to finish before the start that is one too many.
    return not running or state.ledger.left("node_transitions") != 0


def _assignment_for(step: Step, state: GraphState) -> Assignment:
    specialist = state.graph.team[step.specialist]
    request, inputs, notes = state.request, {}, [str(state.objection)] if state.objection else []
    for need in step.needs:
        if need in state.results:
            inputs[need] = state.results[need]
        else:
            failure = state.failures.get(need) or f"Step {need!r} ran out of budget."
            notes.append(f"{failure}\nIt was optional, so go on without it.")
    context = StepContext(
        query=request.query,
        task=step.task,
        deps=request.deps,
        inputs=inputs,
        feedback="\n".join(notes) or None,
        attachments=request.attachments,
        message_history=request.message_history,
    )
    return Assignment(
        step.id,
        specialist.worker,
        context,
        state.finished,
        step.specialist,
        specialist.caps,
        specialist.effect,
        state.plan.steps,
    )


class _Schedule:
    """Which of the plan's unfinished steps are ready. Those behind a failed step never are."""

    def __init__(self, state: GraphState) -> None:
        steps, spared = [*state.plan.steps, *state.resumed.reopened], state.resumed.spared
        to_run = {step.id: step for step in steps if step.id not in state.finished and step.id not in spared}
        self.ready: deque[Step] = deque()
        self.first_failure: Failure | None = None
        self._state = state
        self._unmet: Counter[str] = Counter()
        self._dependants: dict[str, list[Step]] = {}
        for step in to_run.values():
            for need in step.needs:
                if need in to_run:
                    self._unmet[step.id] += 1
                    self._dependants.setdefault(need, []).append(step)
            if step.id not in self._unmet:
                self.ready.append(step)

    def record(self, step: Step, ending: Output | Failure | Stop, *, is_within_budget: bool) -> None:
        state = self._state
        # Going on without a step that a person may yet settle would build on a guess.
        can_be_spared = step.optional and not state.outside.needs_review(step.id)
        if isinstance(ending, Output):
            state.finished[step.id], state.results[step.id] = step, ending.value
            state.resumed.forget(state.graph.roles)
            state.emit(StepFinished(step.id, ending.value))
        elif isinstance(ending, Failure):
            state.failures[step.id] = ending
            if not can_be_spared:
                self.first_failure = self.first_failure or ending
        if can_be_spared or (isinstance(ending, Output) and is_within_budget):
            for dependant in self._dependants.get(step.id, ()):
                self._unmet[dependant.id] -= 1
                if not self._unmet[dependant.id]:
                    self.ready.append(dependant)
