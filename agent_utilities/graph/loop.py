"""The loop, as pydantic-graph nodes. Each turn returns a setback or None, and all the routing is here."""

from dataclasses import dataclass

from pydantic_graph import BaseNode, End

from agent_utilities.graph._router_impl import dispatcher_step
from agent_utilities.graph.definition import VERIFIER
from agent_utilities.graph.endings import Setback
from agent_utilities.graph.planning import planner_step
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import LoopContext, StepRunner
from agent_utilities.graph.synthesis import synthesizer_step
from agent_utilities.graph.verification import error_recovery_step, verifier_step


class Planner(BaseNode[GraphState, StepRunner, None]):
    """The turn that makes a plan."""

    async def run(self, ctx: LoopContext) -> "Dispatcher | Recovery":
        if setback := await planner_step(ctx):
            return Recovery(setback)
        return Dispatcher()


class Dispatcher(BaseNode[GraphState, StepRunner, None]):
    """The turn that runs the plan's steps. A plan that is not final then goes back to the planner."""

    async def run(self, ctx: LoopContext) -> "Synthesizer | Planner | Recovery":
        if setback := await dispatcher_step(ctx):
            return Recovery(setback)
        return Synthesizer() if ctx.state.plan.final else Planner()


class Synthesizer(BaseNode[GraphState, StepRunner, None]):
    """The turn that makes a draft answer from the results."""

    async def run(self, ctx: LoopContext) -> "Verifier | Recovery | End[None]":
        if setback := await synthesizer_step(ctx):
            return Recovery(setback)
        return Verifier() if VERIFIER in ctx.state.graph.roles else _answered(ctx.state)


class Verifier(BaseNode[GraphState, StepRunner, None]):
    """The turn that judges the draft answer."""

    async def run(self, ctx: LoopContext) -> "Recovery | End[None]":
        if setback := await verifier_step(ctx):
            return Recovery(setback)
        return _answered(ctx.state)


@dataclass
class Recovery(BaseNode[GraphState, StepRunner, None]):
    """The turn that follows a setback, and either plans again or ends the run."""

    setback: Setback

    async def run(self, ctx: LoopContext) -> Planner | End[None]:
        replans = error_recovery_step(ctx.state, self.setback)
        return Planner() if replans else End(None)


def _answered(state: GraphState) -> End[None]:
    state.is_answered = True
    return End(None)


async def run_loop(state: GraphState, workers: StepRunner) -> None:
    """Run the loop from the planner's turn to its end. What came of it is left in `state`."""
    ctx = LoopContext(state=state, deps=workers)
    turn: BaseNode[GraphState, StepRunner, None] | End[None] = Planner()
    while not isinstance(turn, End):  # The turns never fork, so they can do without `Graph.run` and its tasks.
        turn = await turn.run(ctx)
