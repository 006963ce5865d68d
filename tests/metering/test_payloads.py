"""Large results: cut for the model, whole for the caller."""

import json
import re

import pytest
from pydantic_ai import Agent, BinaryContent, ToolReturn
from pydantic_ai.capabilities import ProcessEventStream

from agent_utilities import AgentGraph, ExecutionBudget, LoopGuards, run_graph
from tests.helpers import (
    Scripted,
    calls_then_answers,
    chain,
    dimension,
    drain,
    in_turn,
    output,
    plan,
    searcher,
    statuses,
    step,
)
from tests.provider import WIRES, Say

pytestmark = pytest.mark.anyio

MARKER = re.compile(r'\n\[Truncated at byte \d+ of \d+\. For more: read_cut_text\(key="(\w+)", offset=(\d+)\)\]')


def newest_part(scripted):
    """The part that opens the last message of the model's latest request."""
    messages, _ = scripted.requests[-1]
    return messages[-1].parts[0]


@pytest.mark.parametrize(
    "whole", ["word " * 900, "雪の日 🌨 " * 300, {"rows": list(range(900))}], ids=["ascii", "wide", "json"]
)
async def test_paging_gives_back_exactly_what_was_cut(whole):
    pages = []

    def script(turn):
        if turn == 0:
            return [("fetch", {})]
        page = newest_part(scripted).content
        assert len(page.encode()) <= 1_000
        pages.append(MARKER.sub("", page))
        more = MARKER.search(page)
        return [("read_cut_text", {"key": more[1], "offset": int(more[2])})] if more else "read it all"

    async def fetch():
        return whole

    scripted = Scripted(script)
    result = await run_graph(Agent(scripted.model, tools=[fetch]), "go", guards=LoopGuards(max_payload_bytes=1_000))
    assert output(result) == "read it all"
    text = "".join(pages)
    read_back = json.loads(text) if isinstance(whole, dict) else text
    assert read_back == whole
    tool_return = result.new_messages()[2].parts[0]
    assert tool_return.content == whole


async def test_a_page_that_does_not_exist_is_a_failed_call():
    moves = [[("search", {"page": 1})], [("read_cut_text", {"key": "made up", "offset": 0})], "answer"]
    result = await run_graph(searcher(Scripted(moves.__getitem__).model, text="word " * 9_000), "go")
    assert output(result) == "answer"
    assert statuses(result) == ["ok", "error"]
    assert "no such text" in result.tool_calls[1].result_preview


@pytest.mark.parametrize("wire", WIRES)
async def test_an_agent_with_no_tools_can_page_through_a_cut_input_while_streaming(provide, wire):
    def script(seen):
        more = MARKER.search(seen.text)
        return (
            Say("read")
            if "the end" in seen.text
            else Say(calls=[("read_cut_text", {"key": more[1], "offset": int(more[2])})])
        )

    reader = Agent(provide(script).model(wire), capabilities=[ProcessEventStream(drain)])
    result = await run_graph(chain(a=lambda ctx: "word " * 9_000 + "the end", b=reader), "go")
    assert output(result) == "read"
    assert statuses(result) == ["ok"]


async def test_a_result_of_exactly_the_limit_is_whole_and_no_tool_is_offered():
    scripted = calls_then_answers(("search", {"page": 1}))
    await run_graph(searcher(scripted.model, text="x" * 31_998), "go")
    assert "x" * 31_998 in scripted.shown()
    _, info = scripted.requests[-1]
    assert [tool.name for tool in info.function_tools] == ["search"]


async def test_an_image_beside_a_long_text_is_not_cut():
    image = BinaryContent(b"\x89PNG" * 50_000, media_type="image/png")

    async def screenshot():
        return ["word " * 20_000, image]

    scripted = calls_then_answers(("screenshot", {}))
    await run_graph(Agent(scripted.model, tools=[screenshot]), "go")
    text, file = newest_part(scripted).content
    assert len(text) < 32_000
    assert file == image


@pytest.mark.parametrize(
    ("text", "bytes_per_token"), [("word ", 4), ("7 3 9", 1), ("QUJDa", 1.2)], ids=["prose", "digits", "base64"]
)
async def test_a_long_loop_stays_under_the_input_limit_by_giving_up_its_oldest_results(provide, text, bytes_per_token):
    script = lambda seen: Say("found") if seen.number > 20 else Say(calls=[("search", {"page": seen.number})])  # noqa: E731
    provider = provide(script, bytes_per_token=bytes_per_token)
    agent = searcher(provider.model(), text=text * 4_000)
    result = await run_graph(agent, "go", budget=ExecutionBudget(max_total_tokens=None))
    assert output(result) == "found"
    assert 30_000 < max(bill.input for bill in provider.bills) <= 50_000
    results = [it["content"] for it in provider.requests[-1].body["messages"] if it["role"] == "tool"]
    assert MARKER.fullmatch(results[0])
    assert results[-1] == f"20 {text * 4_000}"


async def test_many_results_of_one_turn_share_the_room(provide):
    provider = provide(in_turn(Say(calls=[("search", {"page": page}) for page in range(12)]), Say("found")))
    result = await run_graph(searcher(provider.model(), text="word " * 6_000), "go")
    assert output(result) == "found"
    assert 35_000 < provider.bills[-1].input <= 50_000
    assert len(MARKER.findall(provider.requests[-1].text)) == 12


async def test_many_long_texts_in_one_prompt_share_the_room_and_short_ones_stay_whole(provide):
    async def write(ctx):
        return f"{ctx.task} " * 30_000 if ctx.task != "short" else "a short result"

    provider = provide(in_turn(Say("summary")))
    steps = [step(f"s{i}", task=f"topic{i}") for i in range(20)] + [step("short", task="short")]
    result = await run_graph(AgentGraph({"worker": write}, plan(*steps), synthesizer=provider.model()), "go")
    assert output(result) == "summary"
    [request] = provider.requests
    assert len(MARKER.findall(request.text)) == len(result.results.cut_inputs) == 20
    assert "a short result" in request.text
    assert "read_cut_text" in request.tools
    assert result.results.partial_results["s0"] == "topic0 " * 30_000


async def test_a_function_gets_its_inputs_whole():
    async def write(ctx):
        return "x" * 100_000

    async def measure(ctx):
        return len(ctx.inputs["a"])

    graph = AgentGraph({"write": write, "measure": measure}, plan(step("a", "write"), step("b", "measure", "a")))
    assert output(await run_graph(graph, "go")) == 100_000


async def test_a_tool_that_returns_one_growing_list_is_held_for_at_its_real_size(provide):
    notes = []

    async def note(page: int):
        notes.append("7" * 500)
        return notes

    provider = provide(lambda seen: Say(calls=[("note", {"page": seen.number})]), bytes_per_token=1)
    result = await run_graph(
        Agent(provider.model(), tools=[note]), "go", budget=ExecutionBudget(max_total_tokens=40_000)
    )
    assert dimension(result) == "total_tokens"
    assert provider.tokens <= 40_000


async def test_the_users_own_query_is_never_cut():
    scripted = Scripted(lambda turn: "answer")
    result = await run_graph(Agent(scripted.model), "word " * 50_000)
    assert dimension(result) == "request_input_tokens"
    assert scripted.requests == []


async def test_a_long_query_in_another_script_leaves_room_for_the_inputs():
    scripted = Scripted(lambda turn: "answer")
    graph = AgentGraph({"worker": lambda ctx: "итог " * 90}, plan(step("a"), step("b")), synthesizer=scripted.model)
    assert output(await run_graph(graph, "длинный вопрос " * 4_000)) == "answer"
    assert scripted.shown().count("итог") == 180


async def test_a_tools_extra_content_is_cut_too():
    async def fetch():
        return ToolReturn("see below", content="word " * 60_000)

    scripted = calls_then_answers(("fetch", {}))
    assert output(await run_graph(Agent(scripted.model, tools=[fetch]), "go")) == "answer"
    assert MARKER.search(scripted.shown())
