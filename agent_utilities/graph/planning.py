"""The planner's turn."""

from functools import lru_cache
from typing import Any

from pydantic import Field, create_model

from agent_utilities.graph import prompts
from agent_utilities.graph.checks import problem_in
from agent_utilities.graph.definition import PLANNER
from agent_utilities.graph.endings import Output, Setback
from agent_utilities.graph.state import GraphState, Resumed
from agent_utilities.graph.steps import Assignment, LoopContext, perform, role_assignment
from agent_utilities.models.events import PlanMade, Replanning
from agent_utilities.models.plan import Plan, Step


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
        ending = await perform(ctx, _planning(state))
        if not isinstance(ending, Output):
            return ending
        state.plan = Plan(steps=ending.value.steps, final=ending.value.final)
        state.failures = {key: failure for key, failure in state.failures.items() if key in state.graph.roles}
    state.emit(PlanMade(state.plan))
    return None


def _replan(ctx: LoopContext) -> None:
    state = ctx.state
    ctx.deps.note_replanned([*state.to_be_done_over, *state.resumed.nodes.keys() - state.finished.keys() - {PLANNER}])
    failures = {id: str(failure) for id, failure in state.failures.items()}
    state.emit(Replanning(failures, state.to_be_done_over, state.replans))
    state.resumed = Resumed(nodes={role: node for role, node in state.resumed.nodes.items() if role == PLANNER})


def _planning(state: GraphState) -> Assignment:
    graph = state.graph

    def problem(plan: object) -> str | None:
        if not isinstance(plan, Plan):
            return f"A planner must return a Plan, not {type(plan).__name__}."
        reason = problem_in(plan, specialists=graph.team, reserved=graph.reserved_ids, finished=state.finished)
        return reason and f"The plan is invalid. {reason}"

    def budget_note() -> str:
        used = {id: it for id, it in state.used_by_step().items() if id not in graph.roles}
        return prompts.budget_for_a_planner(state.ledger.remaining(), used)

    return role_assignment(
        state,
        PLANNER,
        left_undone=[step for step in state.plan.steps if step.id not in state.finished],
        instructions=prompts.to_plan(graph.team),
        budget_note=budget_note,
        output_type=_plan_type(tuple(graph.team)),
        problem_in=problem,
    )


@lru_cache(maxsize=128)
def _plan_type(specialists: tuple[str, ...]) -> type[Plan]:
    """Return a `Plan` whose schema lists the specialists, so that constrained decoding cannot invent one."""
    names = Field(json_schema_extra={"enum": list(specialists)})
    step: Any = create_model("Step", __base__=Step, __doc__=Step.__doc__, specialist=(str, names))
    return create_model("Plan", __base__=Plan, __doc__=Plan.__doc__, steps=(list[step], ...))
