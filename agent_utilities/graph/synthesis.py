"""Turns the finished steps into the answer."""

from contextlib import suppress

from pydantic_ai.agent import AbstractAgent

from agent_utilities.graph import prompts
from agent_utilities.graph.checks import WrongOutputType, end_steps
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, VERIFIER, Role
from agent_utilities.graph.endings import Failure, Output, Setback
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import Assignment, LoopContext, perform, role_assignment


async def synthesizer_step(ctx: LoopContext) -> Setback | None:
    """Make the draft answer from the finished steps, or return the setback."""
    state, graph = ctx.state, ctx.state.graph
    answer: Output | Setback
    if graph.synthesizer is None and not (state.plan.steps or state.finished) and (writer := _writer(state)):
        instructions, output_type = prompts.to_answer_alone(graph), graph.output_type or str
        assignment = role_assignment(state, SYNTHESIZER, writer, instructions=instructions, output_type=output_type)
        answer = await perform(ctx, assignment)
    elif SYNTHESIZER not in graph.roles:
        answer = _from_end_steps(state)
    elif graph.synthesizer is None and (sole := _sole_result(state)):
        answer = sole
    else:
        assignment = role_assignment(
            state, SYNTHESIZER, instructions=prompts.TO_SYNTHESIZE, output_type=graph.output_type
        )
        answer = await perform(ctx, assignment)
    if not isinstance(answer, Output):
        return answer

    state.draft = answer
    try:
        state.draft = Output(graph.output.conform(answer.value))
    except WrongOutputType as error:
        return Failure(None, error)
    return None


def _writer(state: GraphState) -> Role | None:
    """Return who answers a request that needs no step, such as a greeting: the planner, if it asks a model."""
    graph = state.graph
    if any(it.steps for it in state.plans):  # It has given up on steps that failed.
        return None
    can_answer = isinstance(graph.planner, AbstractAgent) and graph.output.can_be_written_by_a_model
    return graph.roles.get(SYNTHESIZER) or (graph.roles[PLANNER] if can_answer else None)


def _from_end_steps(state: GraphState) -> Output | Failure:
    results = {step_id: state.results[step_id] for step_id in _finished_ends(state)}
    if not results:
        return next(
            iter(state.failures.values()), Failure(None, ValueError("No step finished, so there is no answer."))
        )
    if len(results) == 1 and len(end_steps(state.plan.steps)) <= 1:
        return Output(*results.values())
    return Output(results)


def is_the_last_word(assignment: Assignment) -> bool:
    """Whether an assignment's result, should it be text, is the run's answer, with no role or step after it."""
    state, graph = assignment.state, assignment.state.graph
    if VERIFIER in graph.roles or graph.output_type not in (None, str):
        return False
    if assignment.step is None:
        return assignment.id == SYNTHESIZER
    is_the_end = state.plan.final and not assignment.item and end_steps(state.plan.steps) == [assignment.id]
    return (
        is_the_end and graph.synthesizer is None and (SYNTHESIZER not in graph.roles or _uses_all(state, assignment.id))
    )


def _sole_result(state: GraphState) -> Output | None:
    """Return the one end step's result, if there is nothing for a model planner to put together or to convert."""
    ends = _finished_ends(state)
    if len(ends) != 1 or len(end_steps(state.plan.steps)) > 1 or not _uses_all(state, ends[0]):
        return None
    with suppress(WrongOutputType):
        return Output(state.graph.output.conform(state.results[ends[0]], strict=True))
    return None


def _uses_all(state: GraphState, end: str) -> bool:
    """Whether all finished work leads to `end`. A model that plans again seldom lists what is already done."""
    unused = {step_id for step_id in end_steps(state.finished.values()) if step_id not in state.rejected}
    return not unused - {end, *(need for step in state.plan.steps for need in step.waits_for)}


def _finished_ends(state: GraphState) -> list[str]:
    """Return the ids of the plan's end steps. One that was optional and failed yields to those that only it needed."""
    steps = state.plan.steps
    # A list must not pass for the results that a step was to make of it.
    lists = {step.over for step in steps if step.id not in state.results}
    while failed := set(ends := end_steps(steps)) - (state.results.keys() - lists):
        steps = [step for step in steps if step.id not in failed]
    return ends or [id for id in end_steps(state.finished.values()) if id not in lists]
