"""The dispatcher: runs a plan's steps, each the moment that its own needs are done."""

import asyncio
from collections import Counter, deque

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.graph.endings import Failure, Output, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import Assignment, LoopContext, Start, finish, start
from agent_utilities.models.errors import StoreFailed
from agent_utilities.models.events import StepFinished
from agent_utilities.models.plan import Step, StepContext
from agent_utilities.models.stop import Stop


async def dispatcher_step(ctx: LoopContext) -> Setback | None:
    """Start what is ready, wake when a step ends, and route on when nothing more can run.

    The ledger is asked about every cap before each start and before routing on. It counts the transition, and has
    a stop as soon as the deadline has passed or tool calls, tokens, money or requests were denied or overdrawn.
    After a stop nothing starts, but running steps are awaited, so that what is paid for is kept.
    """
    state, ledger = ctx.state, ctx.state.ledger
    schedule, loop = _Schedule(state), asyncio.get_running_loop()
    running: dict[str, asyncio.Task[None]] = {}
    ended: asyncio.Queue[str] = asyncio.Queue()

    async def run(step: Step, assignment: Assignment, started: Start) -> None:
        try:
            schedule.record(step, await finish(ctx, assignment, started), is_within_budget=not started.ledger.own_stop)
        finally:
            ended.put_nowait(step.id)

    try:
        while True:
            while schedule.ready and _may_start(state, len(running)):
                if ledger.is_paced:
                    await ctx.deps.keep_pace()
                step = schedule.ready.popleft()
                assignment = _assignment_for(step, state)
                started = start(state, assignment)
                if isinstance(started, Start):
                    running[step.id] = loop.create_task(run(step, assignment, started))
                else:
                    schedule.record(step, started, is_within_budget=False)
            if not running:
                break
            task = running.pop(await ended.get())
            if not task.cancelled():
                task.result()
    finally:
        await cancel_and_wait(running.values())
    return state.stop or schedule.first_failure or (Failure(None, StoreFailed(ledger.fault)) if ledger.fault else None)


def _may_start(state: GraphState, running: int) -> bool:
    if running >= state.graph.max_concurrency or state.ledger.stop or state.ledger.fault:
        return False
    # A denial stops the running steps too, so they get to finish before the start that is one too many.
    return not running or state.ledger.could_count("node_transitions")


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
