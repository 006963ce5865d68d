"""The loop, as a pydantic-graph graph."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic_graph import GraphBuilder

from agent_utilities.graph._router_impl import dispatcher_step
from agent_utilities.graph.jobs import Workers
from agent_utilities.graph.planning import planner_step
from agent_utilities.graph.routes import Next
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.synthesis import synthesizer_step
from agent_utilities.graph.verification import error_recovery_step, verifier_step


@cache
def the_loop() -> Any:
    builder: Any = GraphBuilder(name="agent_utilities", state_type=GraphState, deps_type=Workers, auto_instrument=False)
    planner, dispatcher, synthesizer, verifier, recovery = (
        builder.step(step)
        for step in (planner_step, dispatcher_step, synthesizer_step, verifier_step, error_recovery_step)
    )

    def on(route: Next) -> Callable[[Next], bool]:
        return lambda given: given is route

    routes = (
        builder.decision()
        .branch(builder.match(Next, matches=on(Next.PLAN)).to(planner))
        .branch(builder.match(Next, matches=on(Next.DISPATCH)).to(dispatcher))
        .branch(builder.match(Next, matches=on(Next.SYNTHESIZE)).to(synthesizer))
        .branch(builder.match(Next, matches=on(Next.VERIFY)).to(verifier))
        .branch(builder.match(Next, matches=on(Next.END)).to(builder.end_node))
        .branch(builder.match(object).to(recovery))  # Any `Setback`.
    )
    builder.add(
        builder.edge_from(builder.start_node).to(planner),
        builder.edge_from(planner, dispatcher, synthesizer, verifier, recovery).to(routes),
    )
    return builder.build()
