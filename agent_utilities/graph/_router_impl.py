"""The dispatcher: runs a plan's steps, each the moment that its own needs are done."""

import asyncio
from collections import Counter, deque

from pydantic_ai.agent import AbstractAgent

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.graph.endings import Failure, Output, Setback
from agent_utilities.graph.sharing import Layout, SharedInputs
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import Assignment, LoopContext, Start, finish, start
from agent_utilities.models.caps import Cap
from agent_utilities.models.errors import BudgetExceeded, StoreFailed
from agent_utilities.models.events import StepFinished
from agent_utilities.models.plan import Step, StepContext
from agent_utilities.models.stop import Stop

ENFORCED_CAPS: dict[Cap, int] = {
    "node_transitions": 0,
    "tool_calls": 0,
    "total_tokens": 0,
    "cost_usd": 0,
    "duration": 0,
}
"""The five caps that the dispatcher enforces, each with the least that must be left of it."""


async def dispatcher_step(ctx: LoopContext) -> Setback | None:
    """Start what is ready, wake when a step ends, and return the setback, if any, once nothing more can run.

    `check_caps` comes before each round of starts, and before routing on. After a stop nothing starts, but running
    steps are awaited, so that what is paid for is kept.
    """
    state, dispatch = ctx.state, _Dispatch(ctx)
    try:
        while True:
            if not check_caps(state):
                await dispatch.start_ready_steps()
            if not dispatch.running:
                break
            await dispatch.wait_for_an_end()
    finally:
        await cancel_and_wait(dispatch.running.values())
    return check_caps(state) or dispatch.setback()


def check_caps(state: GraphState) -> Stop | None:
    """Return the stop if the run has run out of transitions, tool calls, tokens, money or time.

    The ledger is the rule underneath: a cap has run out once it has denied a call or been overdrawn, and a stop on
    any other cap ends the run here too.
    """
    denial = state.ledger.check(ENFORCED_CAPS)
    return state.unspared_stop if isinstance(denial, BudgetExceeded) else None


class _Dispatch:
    """The steps that one turn of the dispatcher has running."""

    def __init__(self, ctx: LoopContext) -> None:
        self.running: dict[str, asyncio.Task[None]] = {}
        self._ctx, self._state, self._schedule = ctx, ctx.state, _Schedule(ctx.state)
        self._shared: dict[int, SharedInputs] = {}
        self._ended: list[str] = []
        self._has_ended = asyncio.Event()

    async def start_ready_steps(self) -> None:
        """Start as many ready steps as there is room for. The ledger counts each as a transition, or denies it."""
        ctx, schedule, loop = self._ctx, self._schedule, asyncio.get_running_loop()
        while schedule.ready and self._has_room():
            await ctx.deps.wait_for_readers()
            step = schedule.ready.popleft()
            assignment = _assignment_for(step, self._state, self._layout_of(step))
            started = start(ctx, assignment)
            if isinstance(started, Start):
                self.running[step.id] = loop.create_task(self._run(step, assignment, started))
                continue
            schedule.record(
                step, started, is_within_budget=not (isinstance(started, Stop) and started.step_id == step.id)
            )
            if self._state.ledger.stop:
                return

    async def wait_for_an_end(self) -> None:
        """Wait until at least one running step has ended."""
        await self._has_ended.wait()
        self._has_ended.clear()
        while self._ended:
            task = self.running.pop(self._ended.pop())
            if not task.cancelled():
                task.result()

    def setback(self) -> Setback | None:
        """Return what keeps the plan from being done."""
        state = self._state
        if setback := state.unspared_stop or self._schedule.first_failure:
            return setback
        return Failure(None, StoreFailed(state.ledger.fault)) if state.ledger.fault else None

    def _layout_of(self, step: Step) -> Layout | None:
        """Return the layout of a step's prompt, if its specialist is an agent."""
        team = self._state.graph.team
        if not isinstance(agent := team[step.specialist].worker, AbstractAgent):
            return None
        if id(agent) not in self._shared:
            steps = [
                it
                for it in (*self._state.plan.steps, *self._state.resumed.reopened)
                if team[it.specialist].worker is agent
            ]
            self._shared[id(agent)] = SharedInputs(steps)
        return self._shared[id(agent)].layout_of(step)

    def _has_room(self) -> bool:
        state = self._state
        if len(self.running) >= state.graph.max_concurrency or state.ledger.fault:
            return False
        # A denial stops the running steps too, so they get to finish before the start that is one too many.
        return not self.running or state.ledger.left("node_transitions") != 0

    async def _run(self, step: Step, assignment: Assignment, started: Start) -> None:
        try:
            ending = await finish(self._ctx, assignment, started)
            self._schedule.record(step, ending, is_within_budget=not started.ledger.account.stop)
        finally:
            self._ended.append(step.id)
            self._has_ended.set()


def _assignment_for(step: Step, state: GraphState, layout: Layout | None) -> Assignment:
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
        layout=layout,
    )


class _Schedule:
    """Tracks which of the plan's unfinished steps are ready. Those behind a failed step never are."""

    def __init__(self, state: GraphState) -> None:
        steps, spared = [*state.plan.steps, *state.resumed.reopened], {*state.resumed.spared, *state.spared}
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
        """Record how a step ended, and make ready the steps that were waiting only for it."""
        state = self._state
        # Going on without a step that a person may yet settle would build on a guess.
        can_be_spared = step.optional and not state.outside.needs_review(step.id)
        if can_be_spared and not is_within_budget:
            state.spared[step.id] = step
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
