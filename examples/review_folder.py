"""Reviews every file of a folder with a plan of three steps. It stops at a cap, and finishes in one resume.

python examples/review_folder.py openai:gpt-5.2 agent_utilities --pattern '*.py' --most 200

The model `test` needs no key, and finds nothing. The resume is given what the stop suggests, however much that is.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path
from typing import Literal

from charset_normalizer import from_path
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models import Model, infer_model

from agent_utilities import (
    AgentGraph,
    ExecutionBudget,
    GraphResult,
    Plan,
    Price,
    Specialist,
    Step,
    StepContext,
    resume_graph,
    run_graph,
)

BUDGET = ExecutionBudget(max_node_transitions=80, max_cost_usd=1)
EACH_FILE = ExecutionBudget(max_model_requests=6)


class File(BaseModel):
    path: str
    text: str


class Finding(BaseModel):
    summary: str
    risk: Literal["low", "medium", "critical"]


def read(ctx: StepContext[Path], pattern: str, most: int) -> list[File]:
    """Reads the text files whose names match a pattern."""
    files = []
    for path in sorted(ctx.deps.rglob(pattern)):
        name = path.relative_to(ctx.deps).as_posix()
        is_visible = path.is_file() and not path.is_symlink() and "/." not in f"/{name}"
        if (
            is_visible
            and len(files) < most
            and (text := from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best())
        ):
            files.append(File(path=name, text=str(text)))
    return files


def build_graph(model: Model, pattern: str, most: int) -> AgentGraph[Path, str]:
    reviewer = Specialist(Agent(model, output_type=Finding), budget=EACH_FILE, retries=1)
    steps = [
        Step(id="files", specialist="read", args={"pattern": pattern, "most": most}),
        Step(id="findings", specialist="review", task="Review this file in one sentence.", over="files", optional=True),
        Step(id="report", specialist="write", task="Say which files need attention first.", needs=["findings"]),
    ]
    return AgentGraph({"read": read, "review": reviewer, "write": Agent(model)}, Plan(steps=steps), output_type=str)


def show(result: GraphResult[str]) -> None:
    usage = result.metadata.usage
    print(f"{result.metadata.outcome}: {usage.model_requests} requests, ${usage.cost_usd:.2f}")
    print(result.results.output or result.error)
    for why in result.results.left_out.values():
        print(why)
    for cut in result.results.cut_inputs:
        print(f"{cut.unread_bytes:,} bytes of {cut.input} were never read.")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pattern", default="*")
    parser.add_argument("--most", type=int, default=200, help="the most files to review")
    parser.add_argument("--self-hosted", action="store_true", help="the model costs nothing")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    model = infer_model(args.model)
    prices = {model.model_name: Price(input_mtok=0, output_mtok=0)} if args.self_hosted else None
    graph = build_graph(model, args.pattern, args.most)

    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch) / "runs.db"
        query = "Is anything in this folder a risk to its users?"
        result = await run_graph(graph, query, deps=args.folder, budget=BUDGET, prices=prices, store=store)
        show(result)
        if result.handoff and result.metadata.outcome == "budget_exceeded":
            budget = result.handoff.suggested_budget
            print(f"\nResuming with {budget.max_node_transitions} transitions and ${budget.max_cost_usd}.")
            show(await resume_graph(graph, result.metadata.run_id, deps=args.folder, budget=budget, store=store))


if __name__ == "__main__":
    asyncio.run(main())
