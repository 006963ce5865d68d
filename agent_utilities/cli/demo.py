"""The demo: a planner and its specialists survey a folder."""

import asyncio
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic_ai import Agent, UserError
from pydantic_ai.models import Model, infer_model
from rich.console import Console

from agent_utilities.cli.folder import MOST_FILES, Folder
from agent_utilities.cli.scripted import scripted_model
from agent_utilities.cli.summary import plain, print_result
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.plan import StepContext
from agent_utilities.models.result import GraphResult
from agent_utilities.models.usage import ExecutionBudget, Price, Usage
from agent_utilities.orchestration.engine import run_graph

_QUERY = "What is in this folder? Count its files, and read a few of the first and a few of the largest."
_BUDGET = ExecutionBudget(max_cost_usd=0.50, max_tool_calls=30, max_model_requests=40, max_duration_seconds=300)
_PRETEND_PRICE = Price(input_mtok=2.5, output_mtok=10)


def run_demo(root: Path, model_name: str | None, price: Price | None) -> bool:
    """Survey a folder within budget, and then into a cap. Return False if the first run did not reach an answer."""
    folder = Folder(root)
    if not folder.sizes:
        raise ConfigurationError(f"{root} has no files to survey. Name a folder that has some.")
    model: Model
    console = Console(highlight=False)
    if model_name is None:
        model, price = scripted_model(), price or _PRETEND_PRICE
        note = "a scripted model at a pretend price. The files, the tools and the budget are real; no money is spent"
    else:
        model, note = _model(model_name), model_name
    console.print(plain(f"Surveying {root.resolve()} with {note}."))
    graph, prices = _survey(folder, model), {model.model_name: price} if price else {}

    async def run(title: str, budget: ExecutionBudget) -> GraphResult[Any]:
        console.print()
        console.rule(title, align="left")
        result = await run_graph(graph, _QUERY, budget=budget, prices=prices)
        print_result(console, result, budget)
        return result

    async def run_twice() -> bool:
        first = await run("1. Within budget", _BUDGET)
        if first.metadata.outcome == "error":
            return False
        await run("2. Into a cap", _too_small_for(first.metadata.usage))
        return first.metadata.outcome == "ok"

    return asyncio.run(run_twice())


def _model(name: str) -> Model:
    try:
        return infer_model(name)
    except (UserError, ValueError, ImportError) as error:
        raise ConfigurationError(str(error)) from None


def _survey(folder: Folder, model: Model) -> AgentGraph[None, Any]:
    def counter(ctx: StepContext[None]) -> str:
        """Counts all the files, by type and size."""
        kinds = Counter(PurePosixPath(name).suffix or "(no suffix)" for name in folder.sizes)
        common = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(5))
        files = f"The first {MOST_FILES:,}" if len(folder.sizes) == MOST_FILES else f"{len(folder.sizes):,}"
        return f"{files} file(s), {sum(folder.sizes.values()):,} bytes: {common}."

    reader = Agent(
        model,
        name="reader",
        description="Lists files, reads a few, and says what they hold.",
        instructions="Read at most three files, then answer in a few lines.",
        tools=[folder.list_files, folder.read_file],
    )
    return AgentGraph({"counter": counter, "reader": reader}, planner=model)


def _too_small_for(usage: Usage) -> ExecutionBudget:
    """Return a budget for the same job, with too little of something that it needed."""
    if usage.tool_calls > 1:
        return _BUDGET.model_copy(update={"max_tool_calls": usage.tool_calls // 2})
    return _BUDGET.model_copy(update={"max_node_transitions": max(usage.node_transitions - 1, 0)})
