"""The planner's turn."""

from collections.abc import Mapping

from agent_utilities.graph import prompts
from agent_utilities.graph.checks import problem_in
from agent_utilities.graph.definition import PLANNER, asks_a_model
from agent_utilities.graph.endings import Output, Setback
from agent_utilities.graph.plan_schema import plan_type
from agent_utilities.graph.state import GraphState, Resumed
from agent_utilities.graph.steps import Assignment, LoopContext, perform, role_assignment
from agent_utilities.models.caps import CAPS, Amount, Cap, HeldCap
from agent_utilities.models.events import PlanMade, Replanning
from agent_utilities.models.plan import Plan
from agent_utilities.models.usage import limit_of


async def planner_step(ctx: LoopContext) -> Setback | None:
    """Put the next plan in the state, or return the setback. A resumed run first keeps the plan that it had."""
    state = ctx.state
    if state.resumed.has_plan:
        state.resumed.has_plan = False
        return None
    if isinstance(state.graph.planner, Plan):
        state.plan = state.graph.planner
    else:
        if state.plan.steps or state.failures:
            _replan(ctx)
        ending = await perform(ctx, _planning(state, await _left_of_quota(state)))
        if not isinstance(ending, Output):
            return ending
        state.plan = Plan(steps=ending.value.steps, final=ending.value.final)
        state.items = {id: it for id, it in state.items.items() if it.has_finished_any}
        state.failures = {key: failure for key, failure in state.failures.items() if key in state.graph.roles}
        state.failed_optional.clear()
    state.plans.append(state.plan)
    state.emit(PlanMade(state.plan))
    return None


def _replan(ctx: LoopContext) -> None:
    state = ctx.state
    state.set_aside |= state.rejected | {it.id for it in state.resumed.reopened if it.id not in state.finished}
    for id in (*state.to_be_done_over, *state.resumed.nodes.keys() - state.finished.keys() - {PLANNER}):
        ctx.deps.give_up(id)
    for items in state.items.values():
        for id, node in items.starts(finished_too=False):
            ctx.deps.give_up(id, node)
        items.forget_unfinished()
    failures = {id: str(failure) for id, failure in state.failures.items()}
    state.emit(Replanning(failures, state.to_be_done_over, state.replans))
    state.resumed = Resumed(nodes={role: node for role, node in state.resumed.nodes.items() if role == PLANNER})


async def _left_of_quota(state: GraphState) -> Mapping[HeldCap, Amount]:
    """Return what is left of the tenant's quota, if there is one and the planner has a prompt to be told in."""
    return await state.ledger.quota.left() if state.ledger.quota and asks_a_model(state.graph.roles[PLANNER]) else {}


def _planning(state: GraphState, left_of_quota: Mapping[HeldCap, Amount]) -> Assignment:
    graph, by_a_model = state.graph, asks_a_model(state.graph.roles[PLANNER])

    def problem(plan: object) -> str | None:
        if not isinstance(plan, Plan):
            return f"A planner must return a Plan, not {type(plan).__name__}."
        reason = problem_in(
            plan,
            specialists=graph.team,
            reserved=graph.reserved_ids,
            finished=state.finished,
            partly_done={id: it.step for id, it in state.items.items() if it.has_finished_any},
            by_a_model=by_a_model,
        )
        if reused := next((it for it in plan.steps if state.spared.get(it.id, it) != it), None):
            reason = reason or f"Step {reused.id!r} ran out of budget, and is not run again. Use a new id for new work."
        return reason and f"The plan is invalid. {reason}"

    def budget_note() -> str:
        used = {id: it for id, it in state.used_by_step().items() if id not in graph.roles}
        remaining = state.ledger.remaining()
        left: dict[Cap, Amount] = {cap: it for cap in CAPS if (it := limit_of(remaining, cap)) is not None}
        left |= {cap: min(it, left.get(cap, it)) for cap, it in left_of_quota.items()}
        return prompts.budget_for_a_planner(left, used)

    if not by_a_model:
        return role_assignment(state, PLANNER, problem_in=problem)
    return role_assignment(
        state,
        PLANNER,
        instructions=prompts.to_plan(graph),
        budget_note=budget_note,
        output_type=plan_type(graph),
        problem_in=problem,
    )
