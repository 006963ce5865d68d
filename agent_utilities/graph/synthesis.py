"""Turns the finished steps into the answer."""

from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from agent_utilities.graph import prompts
from agent_utilities.graph.definition import SYNTHESIZER
from agent_utilities.graph.jobs import Job, Node, perform
from agent_utilities.graph.plans import end_steps
from agent_utilities.graph.state import Answer, Failure, GraphState, Next, Setback


async def synthesizer_step(node: Node) -> Next | Setback:
    state, graph = node.state, node.state.graph
    ends = _end_steps(state)
    results = {step_id: state.results[step_id] for step_id in ends if step_id in state.results}

    if graph.synthesizer is None and len(ends) == 1:
        with suppress(ValidationError):
            state.draft = Answer(graph.conform(results[ends[0]], strict=True))
            return Next.VERIFY

    if SYNTHESIZER in graph.roles:
        ending = await perform(node, _synthesis_job(state))
        if not isinstance(ending, Answer):
            return ending
        state.draft, source = ending, SYNTHESIZER
    elif not results and state.failures:
        return next(iter(state.failures.values()))  # Every step was optional, and none left an answer.
    elif len(ends) == 1:
        state.draft, source = Answer(results[ends[0]]), ends[0]
    else:
        state.draft, source = Answer(results), SYNTHESIZER

    try:
        state.draft = Answer(graph.conform(state.draft.value, strict=False))
    except ValidationError as error:
        mismatch = TypeError(f"The answer is not of the graph's output_type. {error}")
        return Failure(source, mismatch)
    return Next.VERIFY


def _end_steps(state: GraphState) -> list[str]:
    """The plan's end steps; or, if it has none with a result, the last steps that have one."""
    ends = end_steps(state.plan.steps)
    if any(step_id in state.results for step_id in ends):
        return ends
    return end_steps([step for step in state.plan.steps if step.id in state.results] or state.finished.values())


def _synthesis_job(state: GraphState) -> Job:
    return Job(
        SYNTHESIZER,
        state.graph.roles[SYNTHESIZER],
        replace(state.request, inputs=dict(state.results), feedback=state.feedback),
        finished=state.finished,
        instructions=prompts.SYNTHESIZER,
        output_type=state.graph.output_type,
    )
