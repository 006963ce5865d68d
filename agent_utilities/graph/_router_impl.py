"""The dispatcher: runs a plan's steps, each the moment that its own needs are done."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterable

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.graph.endings import Failure, Output, Setback
from agent_utilities.graph.mapping import MappedStep, list_for
from agent_utilities.graph.replanned_items import ReplannedItems
from agent_utilities.graph.sharing import Layout, SharedInputs
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import Assignment, Item, LoopContext, Start, finish, start, step_assignment
from agent_utilities.models.caps import Cap
from agent_utilities.models.errors import BudgetExceeded, StoreFailed
from agent_utilities.models.plan import Step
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
    """Run the plan's steps, and return the setback, if any, once nothing more can run.

    What earlier plans left to finish, or a resume has to make again for them, comes first. Otherwise a step could run
    beside the one that does it over, and neither would retrace the other's writes.
    """
    state, replanned = ctx.state, ReplannedItems(ctx)
    steps = [*replanned.dropped.values(), *state.plan.steps, *state.resumed.reopened]
    if earlier := _with_their_needs({*replanned.dropped, *state.resumed.of_earlier_plans}, steps):
        setback = await _dispatch(ctx, earlier, replanned)
        for step in (it for it in earlier if it.id in state.set_aside):
            ctx.deps.give_up(step.id)
        if setback:
            return setback
    return await _dispatch(ctx, steps, replanned)


def _with_their_needs(ids: set[str], steps: list[Step]) -> list[Step]:
    """Pick out the steps with these ids, and all that they wait for."""
    while ids and (more := {id for it in steps if it.id in ids for id in it.waits_for} - ids):
        ids = ids | more
    return [it for it in steps if it.id in ids]


async def _dispatch(ctx: LoopContext, steps: list[Step], replanned: ReplannedItems) -> Setback | None:
    """Start what is ready, and wake when a step ends.

    `check_caps` comes before each round of starts, and before routing on. After a stop nothing starts, but running
    steps are awaited, so that what is paid for is kept.
    """
    state, dispatch = ctx.state, _Dispatch(ctx, steps, replanned)
    try:
        while True:
            if not check_caps(state):
                await dispatch.start_ready_steps()
            if not dispatch.running:
                break
            await dispatch.wait_for_an_end()
    finally:
        await cancel_and_wait(dispatch.running.values())
    dispatch.end_mapped_steps()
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

    def __init__(self, ctx: LoopContext, steps: list[Step], replanned: ReplannedItems) -> None:
        self.running: dict[str, asyncio.Task[None]] = {}
        self._ctx, self._state, self._replanned = ctx, ctx.state, replanned
        self._schedule = _Schedule(ctx.state, steps)
        self._shared: dict[int, SharedInputs] = {}
        self._mapped: dict[str, MappedStep] = {}
        self._ended: list[str] = []
        self._has_ended = asyncio.Event()

    async def start_ready_steps(self) -> None:
        """Start as many ready steps as there is room for. The ledger counts each as a transition, or denies it."""
        ctx, schedule, loop = self._ctx, self._schedule, asyncio.get_running_loop()
        room = self._room()
        while schedule.ready and len(self.running) < room:
            await ctx.deps.wait_for_readers()
            step, item = schedule.ready.popleft(), None
            if step.over is None:
                self._replanned.make_way_for(step)
            elif not (item := self._next_item(step)):
                continue
            assignment = step_assignment(self._state, step, item, self._layout_of(step))
            started = start(ctx, assignment)
            if isinstance(started, Start):
                self.running[assignment.id] = loop.create_task(self._run(step, assignment, started))
                continue
            is_its_own_stop = isinstance(started, Stop) and started.step_id == assignment.id
            self._record(step, item, started, is_within_budget=not is_its_own_stop)
            if self._state.ledger.stop or self._state.ledger.fault:
                return

    def end_mapped_steps(self) -> None:
        """End the mapped steps that a stop has left with items to run."""
        for mapped in list(self._mapped.values()):
            self._end(mapped)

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
        if not team[step.specialist].is_an_agent:
            return None
        agent = team[step.specialist].worker
        if id(agent) not in self._shared:
            steps = [
                it
                for it in (*self._state.plan.steps, *self._state.resumed.reopened)
                if team[it.specialist].worker is agent
            ]
            self._shared[id(agent)] = SharedInputs(steps)
        return self._shared[id(agent)].layout_of(step)

    def _room(self) -> int:
        """Return how many steps and items may be running once this round of starts is over."""
        state, left = self._state, self._state.ledger.left("node_transitions")
        if state.ledger.fault:
            return 0
        # A denial stops the running steps too, so they get to finish before the start that is one too many.
        most = state.graph.max_concurrency
        return most if left is None else min(max(len(self.running) + left, 1), most)

    def _next_item(self, step: Step) -> Item | None:
        """Take a mapped step's next item. If it has none to run, end it."""
        if step.id not in self._mapped:
            if isinstance(values := list_for(step, self._state), Failure):
                self._schedule.record(step, values, is_optional=step.optional or step.over not in self._state.results)
                return None
            is_dropped = step.id in self._replanned.dropped
            self._mapped[step.id] = MappedStep(self._ctx, step, values, is_dropped=is_dropped)
            if not is_dropped:
                self._replanned.make_way_for(step)
        mapped = self._mapped[step.id]
        if not (item := mapped.take()):
            self._end(mapped)
        elif mapped.has_more:
            self._schedule.ready.append(step)  # At the back, so that a long list holds up no other step.
        return item

    async def _run(self, step: Step, assignment: Assignment, started: Start) -> None:
        try:
            ending = await finish(self._ctx, assignment, started)
            self._record(step, assignment.item, ending, is_within_budget=not started.ledger.account.stop)
        finally:
            self._ended.append(assignment.id)
            self._has_ended.set()

    def _record(
        self, step: Step, item: Item | None, ending: Output | Failure | Stop, *, is_within_budget: bool
    ) -> None:
        if item is None:
            self._schedule.record(step, ending, is_optional=step.optional, is_within_budget=is_within_budget)
            return
        mapped = self._mapped[step.id]
        mapped.record(item, ending, is_within_budget=is_within_budget)
        if mapped.is_over:
            self._end(mapped)

    def _end(self, mapped: MappedStep) -> None:
        step, ending = self._mapped.pop(mapped.step.id).step, mapped.end()
        is_optional = step.optional and not mapped.needs_review
        is_within_budget = not mapped.stop or (is_optional and isinstance(ending, Output))  # Its items were spared.
        self._schedule.record(step, ending, is_optional=is_optional, is_within_budget=is_within_budget)


class _Schedule:
    """Tracks which of the plan's unfinished steps are ready. Those behind a failed step never are."""

    def __init__(self, state: GraphState, steps: Iterable[Step]) -> None:
        spared = {*state.resumed.spared, *state.spared, *state.failed_optional}
        to_run = {step.id: step for step in steps if step.id not in state.finished and step.id not in spared}
        self.ready: deque[Step] = deque()
        self.first_failure: Failure | None = None
        self._state = state
        self._unmet: Counter[str] = Counter()
        self._dependants: dict[str, list[Step]] = {}
        for step in to_run.values():
            for need in step.waits_for:
                if need in to_run:
                    self._unmet[step.id] += 1
                    self._dependants.setdefault(need, []).append(step)
            if step.id not in self._unmet:
                self.ready.append(step)

    def record(
        self, step: Step, ending: Output | Failure | Stop, *, is_optional: bool, is_within_budget: bool = True
    ) -> None:
        """Record how a step ended, and make ready the steps that were waiting only for it."""
        state = self._state
        # Going on without a step that a person may yet settle would build on a guess.
        can_be_spared = is_optional and not state.outside.needs_review(step.id)
        if can_be_spared and not is_within_budget:
            state.spared[step.id] = step
        if isinstance(ending, Output):
            # A list can be a queue of the user's that goes on changing, and items are known by their place in it.
            result = ending.value.copy() if type(ending.value) in (list, deque) else ending.value
            state.finished[step.id], state.results[step.id] = step, result
            state.note_result(step.id, result)
        elif isinstance(ending, Failure):
            state.failures[step.id] = ending
            if can_be_spared:
                state.failed_optional.add(step.id)
            else:
                self.first_failure = self.first_failure or ending
        if can_be_spared or (isinstance(ending, Output) and is_within_budget):
            for dependant in self._dependants.get(step.id, ()):
                self._unmet[dependant.id] -= 1
                if not self._unmet[dependant.id]:
                    self.ready.append(dependant)
