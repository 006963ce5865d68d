"""A planner and two specialists answer a question about the files in a folder.

python examples/read_files.py openai:gpt-5.2 docs "Which limits does this project have?"
"""

import argparse
import asyncio
from pathlib import Path

from charset_normalizer import from_path
from pydantic_ai import Agent, RunContext, ToolFailed
from pydantic_ai.models import Model, infer_model

from agent_utilities import AgentGraph, ExecutionBudget, Price, StepContext, run_graph

BUDGET = ExecutionBudget(max_cost_usd=0.25, max_tool_calls=20, max_duration_seconds=120)


def visible_files(folder: Path) -> dict[str, Path]:
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    return {
        name: path
        for name, path in paths.items()
        if path.is_file() and not path.is_symlink() and "/." not in f"/{name}"
    }


def lister(ctx: StepContext[Path]) -> dict[str, int]:
    """Lists every file with its size in bytes."""
    return {name: path.stat().st_size for name, path in visible_files(ctx.deps).items()}


def read_file(ctx: RunContext[Path], name: str) -> str:
    """Read a file by its name in the listing."""
    files = visible_files(ctx.deps)
    if name not in files:
        raise ToolFailed(f"There is no such file. Some that exist: {list(files)[:20]}")
    # A long file needs no care here: the run cuts it, and the model can page through the rest.
    return str(from_path(files[name], cp_isolation=["utf_8", "utf_16", "cp1252"]).best() or "It is not text.")


def build_graph(model: Model) -> AgentGraph[Path, str]:
    reader = Agent(model, deps_type=Path, description="Reads files and reports what they say.", tools=[read_file])
    return AgentGraph({"lister": lister, "reader": reader}, planner=model, output_type=str)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--self-hosted", action="store_true", help="the model costs nothing")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    model = infer_model(args.model)
    prices = {model.model_name: Price(input_mtok=0, output_mtok=0)} if args.self_hosted else None

    result = await run_graph(build_graph(model), args.question, deps=args.folder, budget=BUDGET, prices=prices)

    print(result.results.output or result.error)
    print(f"{result.metadata.outcome}; finished: {', '.join(result.results.partial_results) or 'nothing'}")
    print(result.metadata.usage)


if __name__ == "__main__":
    asyncio.run(main())
