"""A coordinator delegates to a researcher, and one budget covers both.

python examples/delegate.py openai:gpt-5.2 "When does the shop open?"
"""

import argparse
import asyncio
from collections.abc import Awaitable, Callable

from pydantic_ai import Agent, RunContext
from pydantic_ai.models import Model, infer_model

from agent_utilities import ExecutionBudget, Price, run_graph

# Just enough for one delegation and one lookup, with a request before and after each.
BUDGET = ExecutionBudget(max_duration_seconds=6, max_model_requests=4, max_tool_calls=2)
SECONDS_PER_TOOL = 1

FACTS = {"open": "The shop opens at 9.", "return": "Returns are taken for 30 days."}


async def look_in_facts(topic: str) -> str:
    return " ".join(fact for word, fact in FACTS.items() if word in topic.lower()) or "Nothing is known of that."


def build_coordinator(model: Model, source: Callable[[str], Awaitable[str]] = look_in_facts) -> Agent[object, str]:
    researcher = Agent(
        model, name="researcher", instructions="Look up once, then answer.", tool_timeout=SECONDS_PER_TOOL
    )
    coordinator = Agent(model, name="coordinator", instructions="Ask the researcher once, then answer.")

    @researcher.tool_plain
    async def lookup(topic: str) -> str:
        """Look a topic up."""
        return await source(topic)

    # This call waits for two model requests and a lookup, so it has the deadline rather than the tools' second.
    @coordinator.tool
    async def research(ctx: RunContext[object], question: str) -> str:
        """Have the researcher answer a question."""
        # The run counts the researcher once, with or without `usage=`. That only feeds pydantic-ai's own totals.
        return (await researcher.run(question, usage=ctx.usage)).output

    return coordinator


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("question", nargs="?", default="When does the shop open?")
    parser.add_argument("--self-hosted", action="store_true", help="the model costs nothing")
    args = parser.parse_args()
    model = infer_model(args.model)
    prices = {model.model_name: Price(input_mtok=0, output_mtok=0)} if args.self_hosted else None

    result = await run_graph(build_coordinator(model), args.question, budget=BUDGET, prices=prices)

    print(result.results.output or result.error)
    for call in result.tool_calls:
        print(f"{call.seq}. {call.agent} called {call.tool_name}: {call.status} after {call.duration_seconds:.2f} s")
    print(result.metadata.outcome, result.metadata.usage)


if __name__ == "__main__":
    asyncio.run(main())
