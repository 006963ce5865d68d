"""The result, and the events behind it."""

import dataclasses
import functools
import itertools
import json
import logging
import threading
from typing import Generic, NamedTuple, TypeVar

import pytest
from pydantic import BaseModel, field_validator
from pydantic_ai import Agent

from agent_utilities import AgentGraph, ExecutionBudget, GraphResult, RunFailed, run_graph
from tests.helpers import PRICES, Scripted, broken, calls_then_answers, chain, done, fan, output, plan, searcher, step

pytestmark = pytest.mark.anyio


class Unprintable:
    def __repr__(self):
        raise ValueError


def circular():
    value = {"kept": 1}
    value["itself"] = value
    return value


@pytest.mark.parametrize(
    "value",
    [
        object(),
        Unprintable(),
        circular(),
        b"\xff",
        float("nan"),
        "caf\udce9",
        {"caf\udce9": 1},
        {(1, 2): {3}},
        [itertools.count()],
        10**5_000,
    ],
    ids=lambda value: type(value).__name__,
)
async def test_a_result_that_cannot_be_serialised_loses_nothing(value):
    async def give(ctx):
        return value

    reader = Agent(Scripted(lambda turn: "read").model)
    result = await run_graph(
        AgentGraph(
            {"give": give, "reader": reader}, plan(step("a", "give"), step("b", "reader", "a"), step("c", "give"))
        ),
        "go",
    )
    assert result.metadata.outcome == "ok"
    assert result.results.partial_results["a"] in [value]  # A list is a copy, and NaN equals nothing.
    stored = json.loads(result.model_dump_json(), parse_constant=pytest.fail, parse_int=str)
    assert stored["results"]["output"]["b"] == "read"
    assert result.model_dump(mode="json")["metadata"]["outcome"] == "ok"


async def test_text_that_is_not_unicode_cannot_break_the_dump(caplog):
    caplog.set_level(logging.ERROR, "agent_utilities")  # pytest-xdist could not send the logged traceback on.

    async def fail(ctx):
        raise OSError("caf\udce9")

    result = await run_graph(fail, "caf\udce9", run_id="caf\udce9")
    assert "caf\\udce9" in json.loads(result.model_dump_json())["error"]


async def test_every_ending_has_the_same_shape_and_reads_back():
    def shape(data):
        return {key: list(value) for key, value in data.items() if key in ("metadata", "results")}, list(data)

    results = [
        await run_graph(done, "go"),
        await run_graph(broken, "go"),
        await run_graph(
            searcher(calls_then_answers(("search", {"page": 1})).model),
            "go",
            budget=ExecutionBudget(max_model_requests=1),
        ),
    ]
    dumps = [result.model_dump_json() for result in results]
    shapes = [shape(json.loads(dump)) for dump in dumps]
    assert all(it == shapes[0] for it in shapes)
    assert [GraphResult.model_validate_json(dump).model_dump_json() for dump in dumps] == dumps
    assert [result.error is None for result in results] == [True, False, False]


async def test_raise_for_outcome_chains_the_users_exception_and_carries_the_work():
    assert (await run_graph(done, "go")).raise_for_outcome().results.output == "done"
    result = await run_graph(chain(a=done, b=broken), "go")
    with pytest.raises(RunFailed, match=r"error: .*no such table") as raised:
        result.raise_for_outcome()
    assert isinstance(raised.value.__cause__, RuntimeError)
    assert raised.value.result.results.partial_results == {"a": "done"}


async def test_an_output_type_whose_validator_crashes_does_not_lose_the_run():
    class Fragile(BaseModel):
        s0: str

        @field_validator("s0")
        @classmethod
        def crash(cls, value):
            raise KeyError(value)

    result = await run_graph(fan(done, 2, output_type=Fragile), "go")
    assert result.metadata.outcome == "error"
    assert len(result.results.partial_results) == 2
    assert isinstance(result.exception, KeyError)


async def test_usage_by_step_adds_up_to_the_runs():
    agent = searcher(calls_then_answers(("search", {"page": 1})).model)
    result = await run_graph(fan(agent, 3, synthesizer=agent), "go", prices=PRICES)
    for name in ("node_transitions", "tool_calls", "model_requests", "total_tokens", "cost_usd"):
        by_step = [getattr(usage, name) for usage in result.metadata.usage_by_step.values()]
        assert sum(by_step) == getattr(result.metadata.usage, name) > 0


async def test_the_events_are_logged_in_order_without_prompts_or_results(caplog):
    agent = searcher(calls_then_answers(("search", {"page": 4242})).model, text="private")
    with caplog.at_level(logging.DEBUG, "agent_utilities.events"):
        await run_graph(agent, "private", run_id="r1")
    assert [type(record.event).__name__ for record in caplog.records] == [
        *("RunStarted", "PlanMade", "StepStarted"),
        *("Held", "Spent", "ToolCallStarted", "ToolCallEnded", "Held", "Spent", "TextWritten"),
        *("StepFinished", "RunFinished"),
    ]
    assert {record.run_id for record in caplog.records} == {"r1"}
    assert "private" not in caplog.text
    assert "'page'" not in caplog.text


async def test_an_iterator_inside_a_result_is_never_used_up():
    @dataclasses.dataclass
    class Box:
        name: str
        rows: object

    result = await run_graph(lambda ctx: Box("kept", iter([1, 2])), "go")
    assert json.loads(result.model_dump_json())["results"]["output"]["name"] == "kept"
    assert "kept" in result.new_messages()[1].text
    assert list(result.results.output.rows) == [1, 2]


async def test_a_step_that_changes_its_inputs_changes_no_kept_result():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Rows:
        numbers: list

    class Page(BaseModel):
        rows: Rows

    lock = threading.Lock()

    async def load(ctx):
        found = {"page": Page(rows=Rows([1, 2, 3])), "pair": ([4], lock)}
        return found | {"again": found}

    async def drain(ctx):
        found = ctx.inputs["load"]
        assert found["pair"][1] is lock
        assert found["again"]["page"] is found["page"]
        return sum(it.pop() for it in (found["page"].rows.numbers, found["pair"][0]))

    steps = step("load", "load"), step("a", "drain", "load"), step("b", "drain", "load")
    result = await run_graph(AgentGraph({"load": load, "drain": drain}, plan(*steps)), "go")
    kept = result.results.partial_results["load"]
    assert output(result) == {"a": 7, "b": 7}
    assert kept["page"].rows.numbers == [1, 2, 3]
    assert kept["pair"][0] == [4]


async def test_handles_are_handed_on_as_they_are():
    @dataclasses.dataclass(eq=False)
    class Node:
        name: str

    @dataclasses.dataclass
    class Problem(Exception):
        code: int

    node, problem = Node("a"), Problem(code=3)

    async def load(ctx):
        return {"nodes": [node], "scores": {node: 1}, "problem": problem}

    async def use(ctx):
        return ctx.inputs["load"]

    given = output(await run_graph(chain(load=load, use=use), "go"))
    assert given["nodes"][0] is node
    assert given["scores"][node] == 1
    assert given["problem"] is problem


async def test_a_large_input_is_copied_whole():
    async def load(ctx):
        return {"rows": [{"tags": [n]} for n in range(20_000)]}

    async def clear(ctx):
        for row in ctx.inputs["load"]["rows"]:
            row["tags"].clear()

    result = await run_graph(chain(load=load, clear=clear), "go")
    assert result.metadata.outcome == "ok"
    assert result.results.partial_results["load"] == await load(None)


async def test_a_part_that_is_too_deep_to_copy_is_shared_with_a_warning_and_the_rest_is_copied(caplog):
    async def load(ctx):
        return {"rows": [1], "deep": functools.reduce(lambda inner, _: [inner], range(200_000), [])}

    async def take(ctx):
        return ctx.inputs["load"]["rows"].pop()

    result = await run_graph(chain(load=load, take=take), "go")
    assert output(result) == 1
    assert result.results.partial_results["load"]["rows"] == [1]
    assert "A list could not be copied, so it is shared" in caplog.text


async def test_secrets_are_masked_in_the_log_and_its_tracebacks(caplog):
    secret = "hunter22hunter22"

    async def fetch(ctx):
        raise RuntimeError(f"GET https://example.test/?api_key={secret} failed")

    await run_graph(fetch, "go")
    assert "Traceback" in caplog.text
    assert "RuntimeError: GET https://example.test/?api_key=*** failed" in caplog.text.splitlines()
    assert secret not in caplog.text


async def test_named_tuples_and_generic_dataclasses_are_copied_too():
    T = TypeVar("T")

    @dataclasses.dataclass
    class Page(Generic[T]):
        rows: list[T]

    class Found(NamedTuple):
        page: Page

    async def load(ctx):
        return Found(Page[int]([1, 2]))

    async def clear(ctx):
        ctx.inputs["load"].page.rows.clear()

    result = await run_graph(chain(load=load, clear=clear), "go")
    assert result.metadata.outcome == "ok"
    assert result.results.partial_results["load"].page.rows == [1, 2]
