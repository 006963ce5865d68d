"""The graphs, agents and stores that the work is done on."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, RequestUsage, TextPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from agent_utilities import (
    AgentGraph,
    ExecutionBudget,
    GraphResult,
    Plan,
    Step,
    StepContext,
    current_run,
    run_graph,
)
from benchmarks.measuring import Work
from benchmarks.performance.ours import PRICES, add_one

Prepare = Callable[[int, Path], Awaitable[Work]]
"""Gets a size and the path for a new store, does what is not to be timed, and returns the work that is."""

UNLIMITED = ExecutionBudget(**dict.fromkeys(ExecutionBudget.model_fields))
OPTIONS: dict[str, Any] = {"budget": UNLIMITED, "prices": PRICES}
SENTENCE = "There is nothing of note on this page. "

_filled: dict[int, Path] = {}


def output_of(result: GraphResult[Any]) -> Any:
    return result.raise_for_outcome().results.output


def chain(steps: int, last: Any = add_one) -> AgentGraph:
    """Function steps in a row, whose answer is their number."""
    plan = [
        Step(id=f"s{i}", specialist="add" if i < steps - 1 else "last", needs=[f"s{i - 1}"][:i]) for i in range(steps)
    ]
    return AgentGraph({"add": add_one, "last": last}, Plan(steps=plan), name="chain")


def over(items: list[Any], worker: Any, **more: Any) -> AgentGraph:
    """A step that gives `items`, and then `worker`: mapped over them unless `more` says otherwise."""

    async def give(ctx: StepContext) -> list[Any]:
        return items

    plan = [Step(id="list", specialist="give"), Step(id="work", specialist="work", **(more or {"over": "list"}))]
    return AgentGraph({"give": give, "work": worker}, Plan(steps=plan))


def speaker(words: int = 20) -> Agent[None, str]:
    """An agent that answers with so many words, each of them a piece of its own when it is streamed."""

    async def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        return ModelResponse([TextPart("word " * words)], usage=RequestUsage(input_tokens=100, output_tokens=words))

    async def stream(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str]:
        for _ in range(words):
            await asyncio.sleep(0)
            yield "word "

    return Agent(FunctionModel(reply, stream_function=stream, model_name="scripted"), name="speaker")


async def order(ctx: StepContext) -> int:
    return await current_run().ask("How many?", int) if ctx.query == "ask" else 1


async def fill(store: Path, runs: int) -> None:
    """Make `store` one with so many runs. Each has one of ten labels, and one in ten waits for an answer."""
    if runs not in _filled:
        _filled[runs] = original = store.with_name(f"filled-{runs}.db")
        for start in range(0, runs, 100):
            await asyncio.gather(
                *(
                    run_graph(order, "go" if n % 10 else "ask", store=original, labels={"team": str(n % 10)})
                    for n in range(start, min(start + 100, runs))
                )
            )
    shutil.copy(_filled[runs], store)
