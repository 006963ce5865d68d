"""Tool calls: counted, timed, recorded, and noticed when they go round."""

import asyncio
import json

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ApprovalRequired, DeferredToolResults, ModelRetry, ToolFailed
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks

from agent_utilities import AgentGraph, ExecutionBudget, LoopGuards, run_graph
from tests.clock import virtual_clock
from tests.helpers import Scripted, calls_then_answers, dimension, done, output, plan, searcher, statuses, step

pytestmark = pytest.mark.anyio


class Report(BaseModel):
    total: int


async def lookup(key: int) -> str:
    if key == 2:
        raise ModelRetry("try again")
    if key == 3:
        raise ToolFailed("no such key")
    return "found"


MIXED = [("lookup", {"key": key}) for key in (1, 2, 3, "four")] + [("lookup", '{"key": '), ("no_such_tool", {})]


async def test_failed_malformed_and_unknown_calls_are_attempts_in_the_order_of_the_reply():
    result = await run_graph(Agent(calls_then_answers(*MIXED).model, name="clerk", tools=[lookup], retries=9), "go")
    assert output(result) == "answer"
    assert statuses(result) == ["ok"] + ["error"] * 5
    assert [call.seq for call in result.tool_calls] == [1, 2, 3, 4, 5, 6]
    assert [(call.tool_name, call.args) for call in result.tool_calls] == MIXED
    assert {(call.step_id, call.agent) for call in result.tool_calls} == {("main", "clerk")}
    assert result.metadata.usage.tool_calls == 6
    assert result.metadata.usage.successful_tool_calls == 1


async def test_a_model_that_only_sends_malformed_calls_meets_the_cap():
    scripted = Scripted(lambda turn: [("lookup", {"key": f"bad {turn}"})])
    result = await run_graph(
        Agent(scripted.model, tools=[lookup], retries=99), "go", budget=ExecutionBudget(max_tool_calls=3)
    )
    assert dimension(result) == "tool_calls"
    assert statuses(result) == ["error"] * 3 + ["denied"]


async def test_the_malformed_call_that_uses_up_the_retries_is_recorded_too():
    result = await run_graph(Agent(Scripted(lambda turn: [("lookup", {})]).model, tools=[lookup]), "go")
    assert result.metadata.outcome == "error"
    assert statuses(result) == ["error", "error"]


@pytest.mark.parametrize("beside", [[], [("lookup", {"key": 1})]])
async def test_an_output_tool_is_free_and_so_is_a_call_that_it_makes_moot(beside):
    scripted = Scripted(lambda turn: [("final_result", {"total": 3}), *beside])
    agent = Agent(scripted.model, output_type=Report, tools=[lookup], end_strategy="early")
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_tool_calls=0))
    assert output(result) == Report(total=3)


async def test_a_call_that_waits_for_approval_is_one_attempt():
    async def send(ctx) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "sent"

    async def approve(ctx, requests):
        return DeferredToolResults(approvals={call.tool_call_id: True for call in requests.approvals})

    agent = Agent(calls_then_answers(("send", {})).model, capabilities=[HandleDeferredToolCalls(approve)])
    agent.tool(send)
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_tool_calls=1))
    assert output(result) == "answer"
    assert statuses(result) == ["ok"]


@virtual_clock
async def test_a_tool_that_raises_fails_its_step_and_the_exception_is_kept(caplog):
    async def explode() -> str:
        await asyncio.sleep(1)
        raise KeyError("row 7")

    async def slow() -> None:
        await asyncio.sleep(9)

    agent = Agent(
        calls_then_answers(("lookup", {"key": 1}), ("explode", {}), ("slow", {})).model, tools=[lookup, explode, slow]
    )
    result = await run_graph(agent, "go")
    assert result.metadata.outcome == "error"
    assert statuses(result) == ["ok", "error", "interrupted"]
    assert [it.result for it in result.results.unfinished["main"].tool_results] == ["found"]
    assert isinstance(result.exception, KeyError)
    _, logged, _ = caplog.records[0].exc_info
    assert logged is result.exception


@virtual_clock
@pytest.mark.parametrize(
    ("own", "guard", "left", "took", "outcome"),
    [
        (1, None, 9, 1, "ok"),
        (5, 2, 9, 2, "ok"),
        (None, 2, 9, 2, "ok"),
        (1, 2, 9, 1, "ok"),
        (5, 4, 3, 3, "budget_exceeded"),
    ],
)
async def test_a_tools_timeout_is_the_least_of_its_own_the_guard_and_the_time_left(own, guard, left, took, outcome):
    async def slow() -> None:
        await asyncio.sleep(100)

    agent = Agent(calls_then_answers(("slow", {})).model, tools=[slow], tool_timeout=own)
    budget, guards = ExecutionBudget(max_duration_seconds=left), LoopGuards(tool_timeout_seconds=guard)
    result = await run_graph(agent, "go", budget=budget, guards=guards)
    assert result.metadata.outcome == outcome
    assert statuses(result) == ["timeout"]
    assert result.tool_calls[0].duration_seconds == pytest.approx(took)


@pytest.mark.parametrize(
    "args",
    [
        {"password": "hunter22"},
        {"headers": {"X-Api-Key": "hunter22"}},
        {"accounts": [{"accessToken": "hunter22"}]},
        {"credentials": {"user": "me", "pin": "hunter22"}},
        {"url": "https://me:hunter22@example.com/"},
        {"url": "https://example.com/?q=1&api_key=hunter22"},
        {"command": "curl -H 'Authorization: Bearer hunter22'"},
        {"note": "use hunter22", "password": "hunter22"},
        {"command": "curl -H 'Authorization: Token hunter22'"},
        {"note": "use sk-hunter22hunter22"},
        '{"password": "hunter22", ',
    ],
)
async def test_secrets_are_masked_in_arguments_and_wherever_a_preview_repeats_them(args):
    given = []

    async def echo(**arguments) -> str:
        given.append(arguments)
        return f"Got {arguments}"

    result = await run_graph(Agent(calls_then_answers(("echo", args)).model, tools=[echo]), "go")
    assert "hunter22" not in result.model_dump_json()
    assert "***" in json.dumps(result.tool_calls[0].args)
    assert given == ([args] if isinstance(args, dict) else [])


async def test_ordinary_arguments_are_not_masked():
    args = {
        "max_tokens": 5,
        "author": "Basic facts",
        "key": "row 7",
        "page_token": "abc",
        "text": "Basic sums: token = 1; 10+11",
    }
    result = await run_graph(Agent(calls_then_answers(("echo", args)).model), "go")
    assert result.tool_calls[0].args == args


async def test_a_secret_in_an_exception_is_masked_in_the_error():
    async def fetch(password: str) -> None:
        raise OSError(f"{password} was refused at https://example.com/?api_key=other-secret")

    result = await run_graph(Agent(calls_then_answers(("fetch", {"password": "hunter22"})).model, tools=[fetch]), "go")
    assert result.error == "Step 'main' failed: OSError: *** was refused at https://example.com/?api_key=***"


async def test_a_preview_shows_the_result_as_it_was_when_the_call_ended():
    notes = []

    async def note(page: int) -> list[int]:
        notes.append(page)
        return notes

    scripted = Scripted(lambda turn: "answer" if turn == 2 else [("note", {"page": turn})])
    result = await run_graph(Agent(scripted.model, tools=[note]), "go")
    assert [call.result_preview for call in result.tool_calls] == ["[0]", "[0,1]"]


class TestRepeats:
    def looping(self, pages):
        return Scripted(lambda turn: [("search", {"page": pages[turn % len(pages)]})])

    async def test_a_loop_is_warned_and_then_stalls(self):
        scripted = self.looping([1])
        result = await run_graph(searcher(scripted.model), "go")
        assert result.metadata.outcome == "stalled"
        assert len(result.tool_calls) == 5
        assert ["repeated" in scripted.shown(n) for n in range(5)] == [False, False, False, True, True]
        assert "max_repeats" in result.error

    async def test_a_longer_cycle_stalls_too(self):
        result = await run_graph(searcher(self.looping([1, 2, 3]).model), "go")
        assert result.metadata.outcome == "stalled"
        assert len(result.tool_calls) == 15

    async def test_a_call_that_keeps_failing_the_same_way_stalls(self):
        agent = Agent(Scripted(lambda turn: [("lookup", {"key": 3})]).model, tools=[lookup])
        assert (await run_graph(agent, "go")).metadata.outcome == "stalled"

    @pytest.mark.parametrize("pattern", ["new results", "new calls between", "twins in one turn", "guard lifted"])
    async def test_progress_is_not_a_repeat(self, pattern):
        polls = []

        async def search(page: int) -> str:
            polls.append(page)
            return f"{len(polls)}% done" if pattern == "new results" else "the same"

        def script(turn):
            if turn == (2 if pattern == "twins in one turn" else 20):
                return "answer"
            page = turn if pattern == "new calls between" and turn % 2 else 0
            return [("search", {"page": page})] * (9 if pattern == "twins in one turn" else 1)

        guards = LoopGuards(max_repeats=None if pattern == "guard lifted" else 5)
        result = await run_graph(Agent(Scripted(script).model, tools=[search]), "go", guards=guards)
        assert output(result) == "answer"

    async def test_a_stall_can_be_planned_around(self):
        async def planner(ctx):
            return plan(step("b", "done") if ctx.feedback else step("a", "loop"))

        graph = AgentGraph({"loop": searcher(self.looping([1]).model), "done": done}, planner)
        assert output(await run_graph(graph, "go")) == "done"


async def test_the_record_has_a_result_as_the_agents_own_hooks_left_it():
    async def redact(ctx, *, call, tool_def, args, result):
        return "redacted"

    agent = Agent(
        calls_then_answers(("lookup", {"key": 1})).model,
        tools=[lookup],
        capabilities=[Hooks(after_tool_execute=redact)],
    )
    assert (await run_graph(agent, "go")).tool_calls[0].result_preview == "redacted"
