"""The dispatcher: runs a plan's steps, each the moment that its own needs are done."""

import asyncio
from collections import deque
from dataclasses import replace
from graphlib import TopologicalSorter

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.graph.jobs import Job, Node, Start, finish, start
from agent_utilities.graph.routes import Answer, Failure, Next, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import StoreFailed
from agent_utilities.models.events import StepFinished
from agent_utilities.models.plan import Step
from agent_utilities.models.stop import Stop


async def dispatcher_step(node: Node) -> Next | Setback:
    """Start what is ready, wake when a step ends, and route on when nothing more can run.

    The ledger is asked about every cap before each start and before routing on. It counts the transition, and has
    a stop as soon as the deadline has passed or tool calls, tokens, money or requests were denied or overdrawn.
    After a stop nothing starts, but running steps are awaited, so that what is paid for is kept.
    """
    state = node.state
    schedule = _Schedule(state)
    running: set[asyncio.Task[None]] = set()
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

    async def run(step: Step, job: Job, started: Start) -> None:
        schedule.record(step, await finish(node, job, started), is_within_budget=not started.ledger.own_stop)

    try:
        while True:
            while schedule.ready and _may_start(state, len(running)):
                if state.ledger.is_paced:
                    await node.deps.keep_pace()
                step = schedule.ready.popleft()
                job = _job_for(step, state)
                started = start(state, job)
                if not isinstance(started, Start):
                    schedule.record(step, started, is_within_budget=False)
                else:
                    task = asyncio.create_task(run(step, job, started))
                    task.add_done_callback(ended.put_nowait)
                    running.add(task)
            if not running:
                break
            task = await ended.get()
            running.remove(task)
            if not task.cancelled():
                task.result()
    finally:
        await cancel_and_wait(running)

    if setback := state.stop or schedule.first_failure:
        return setback
    if fault := state.ledger.fault:
        return Failure(None, StoreFailed(fault))
    return Next.SYNTHESIZE if state.plan.final else Next.PLAN


def _may_start(state: GraphState, running: int) -> bool:
    if running >= state.graph.max_concurrency or state.ledger.stop or state.ledger.fault:
        return False
    # A denial stops the running steps too, so they get to finish before the start that is one too many.
    return not running or state.ledger.left("node_transitions") != 0


def _job_for(step: Step, state: GraphState) -> Job:
    specialist = state.graph.team[step.specialist]
    missing = [
        f"{state.failures.get(need) or f'Step {need!r} ran out of budget.'}\nIt was optional, so go on without it."
        for need in step.needs
        if need not in state.results
    ]
    context = replace(
        state.request,
        task=step.task,
        inputs={need: state.results[need] for need in step.needs if need in state.results},
        feedback="\n".join(map(str, filter(None, [state.objection, *missing]))) or None,
    )
    return Job(
        step.id,
        specialist.worker,
        context,
        finished=state.finished,
        budget=specialist.caps,
        specialist=step.specialist,
        effect=specialist.effect,
    )


class _Schedule:
    """Which of the plan's unfinished steps are ready. Those behind a failed step never are."""

    def __init__(self, state: GraphState) -> None:
        self.ready: deque[Step] = deque()
        self.first_failure: Failure | None = None
        self._state = state
        steps, spared = [*state.plan.steps, *state.resumed.reopened], state.resumed.spared
        self._steps = {step.id: step for step in steps if step.id not in state.finished and step.id not in spared}
        self._order = TopologicalSorter(dict.fromkeys(self._steps, ()))  # Ties go in the plan's order.
        for step in self._steps.values():
            self._order.add(step.id, *(need for need in step.needs if need in self._steps))
        self._order.prepare()
        self._advance()

    def record(self, step: Step, ending: Answer | Failure | Stop, *, is_within_budget: bool) -> None:
        state = self._state
        # Going on without a step that a person may yet settle would build on a guess.
        can_be_spared = step.optional and not state.outside.needs_review(step.id)
        if isinstance(ending, Answer):
            state.finished[step.id], state.results[step.id] = step, ending.value
            state.resumed.forget(state.graph.roles)
            state.emit(StepFinished(step.id, ending.value))
        elif isinstance(ending, Failure):
            state.failures[step.id] = ending
            if not can_be_spared:
                self.first_failure = self.first_failure or ending
        if can_be_spared or (isinstance(ending, Answer) and is_within_budget):
            self._order.done(step.id)
            self._advance()

    def _advance(self) -> None:
        self.ready.extend(self._steps[step_id] for step_id in self._order.get_ready())
