"""The same work, on LangGraph. Each graph is compiled once, outside the timing, as ours is built once."""

import asyncio
import operator
import uuid
from collections.abc import Callable
from typing import Annotated, Any, TypedDict

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from benchmarks.measuring import Work
from benchmarks.performance.ours import LANES, lane_seconds


class Total(TypedDict):
    n: Annotated[int, operator.add]


class Results(TypedDict):
    each: Annotated[list[int], operator.add]


class Count(TypedDict):
    n: int


async def add_one(state: Count) -> Count:
    return {"n": state["n"] + 1}


def chain(steps: int, saver: BaseCheckpointSaver[Any] | None = None, *, blocks: bool = False) -> Work:
    node = (lambda state: {"n": state["n"] + 1}) if blocks else add_one
    graph = _sequence(Count, [node] * steps).compile(checkpointer=saver)

    async def run() -> None:
        config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 2 * steps}
        arguments = {"input": {"n": 0}, "config": config, "durability": "sync" if saver else None}
        assert (graph.invoke(**arguments) if blocks else await graph.ainvoke(**arguments))["n"] == steps

    return run


def side_by_side(steps: int, *, at_once: int | None = None) -> Work:
    """It keeps each step's result, as ours does."""

    async def send_all(state: Results) -> list[Send]:
        return [Send("add", {"n": 0}) for _ in range(steps)]

    async def add(state: Count) -> Results:
        return {"each": [state["n"] + 1]}

    graph = StateGraph(Results).add_node("add", add).add_conditional_edges(START, send_all).compile()

    async def run() -> None:
        assert sum((await graph.ainvoke({"each": []}, {"max_concurrency": at_once}))["each"]) == steps

    return run


def lanes() -> Work:
    graph = StateGraph(Total)
    for lane in range(LANES):
        graph.add_sequence([(f"{lane}.{i}", _wait(lane, i)) for i in range(LANES)]).add_edge(START, f"{lane}.0")
    return _adding_up_to(LANES * LANES, graph)


def lanes_as_subgraphs() -> Work:
    """A subgraph has rounds of its own, so its lane does not wait for the others."""
    graph = StateGraph(Total)
    for lane in range(LANES):
        subgraph = _sequence(Total, [_wait(lane, i) for i in range(LANES)]).compile()
        graph.add_node(f"lane{lane}", subgraph).add_edge(START, f"lane{lane}")
    return _adding_up_to(LANES * LANES, graph)


def _wait(lane: int, step: int) -> Callable[[Total], Any]:
    async def wait(state: Total) -> Total:
        await asyncio.sleep(lane_seconds(lane, step))
        return {"n": 1}

    return wait


def _sequence(state: type, nodes: list[Any]) -> Any:
    return StateGraph(state).add_sequence([(f"s{i}", node) for i, node in enumerate(nodes)]).set_entry_point("s0")


def _adding_up_to(total: int, builder: Any) -> Work:
    graph = builder.compile()

    async def run() -> None:
        assert (await graph.ainvoke({"n": 0}))["n"] == total

    return run
