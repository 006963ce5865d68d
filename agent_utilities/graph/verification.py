"""The verifier's turn, and what follows a setback."""

from agent_utilities.graph import prompts
from agent_utilities.graph.definition import PLANNER, VERIFIER
from agent_utilities.graph.endings import Failure, Objection, Output, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import LoopContext, perform, role_assignment
from agent_utilities.models.events import Objected
from agent_utilities.models.plan import Verdict


async def verifier_step(ctx: LoopContext) -> Setback | None:
    """Have the verifier judge the draft, and return its objection or another setback, or None if it passes."""
    state = ctx.state
    assignment = role_assignment(
        state, VERIFIER, instructions=prompts.TO_VERIFY, output_type=Verdict, problem_in=_not_a_verdict
    )
    ending = await perform(ctx, assignment)
    if not isinstance(ending, Output):
        return ending
    return None if ending.value.ok else Objection(ending.value.feedback)


def error_recovery_step(state: GraphState, setback: Setback) -> bool:
    """Record a setback, and return whether to go back to the planner, since another plan could help.

    After a budget stop, even of a step that was spared, no setback is replanned.
    """
    setback = state.unspared_stop or setback
    if isinstance(setback, Failure):
        state.failures[setback.step_id] = setback
    elif isinstance(setback, Objection):
        state.objection, state.rejected = setback, set(state.finished)
        state.emit(Objected(setback.feedback, state.draft.value if state.draft else None))

    has_planner = PLANNER in state.graph.roles and PLANNER not in state.failures
    # A new plan could send an ambiguous write again in other words, or go round an approval.
    can_replan = has_planner and state.replans < state.graph.max_replans and not state.outside.needs_review()
    if state.stop or state.ledger.fault or not can_replan:
        state.ended_by = setback
        return False
    state.replans += 1
    return True


def _not_a_verdict(output: object) -> str | None:
    return None if isinstance(output, Verdict) else f"A verifier must return a Verdict, not {type(output).__name__}."
