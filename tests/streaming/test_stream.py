"""`stream_graph` tells a run as it happens, and its reader sets the pace."""

import asyncio
import gc
import json
import threading
from dataclasses import replace

import pytest
from pydantic_ai import Agent, ModelResponse, ModelRetry, TextPart, Tool
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    ExecutionBudget,
    LoopGuards,
    ScopeDenied,
    Verdict,
    current_run,
    events,
    load_run,
    run_graph,
    stream_graph,
    stream_resume,
)
from tests.clock import now, virtual_clock
from tests.helpers import PRICES, Scripted, chain, dimension, done, fan, in_turn, output, plan, searcher, step, turns
from tests.provider import WIRES, Refuse, Say
from tests.site import API, Remote

pytestmark = pytest.mark.anyio

UNCAPPED = dict.fromkeys(ExecutionBudget.model_fields)


async def read_all(stream):
    return [event async for event in stream]


async def told(graph, **options):
    return await read_all(stream_graph(graph, "go", **options))


def of(kind, seen):
    return [event for event in seen if isinstance(event, kind)]


def text_on_show(seen):
    replies = {}
    for event in seen:
        if isinstance(event, events.TextDelta):
            replies[event.reply] = replies.get(event.reply, "") + event.text
        elif isinstance(event, events.TextDiscarded):
            del replies[event.reply]
    return list(replies.values())


def endless():
    return Scripted(lambda turn: [("search", {"page": turn})])


async def test_a_run_is_told_in_order_and_ends_with_its_result():
    model = turns(("search", {"page": 1}))
    seen = await told(chain(look=searcher(model.model), sum_up=done), prices=PRICES, run_id="r")

    assert [event.type for event in seen] == [
        *("run_started", "plan_made", "step_started", "held", "spent", "tool_call_started", "tool_call_ended"),
        *("held", "spent", "text_delta", "step_finished", "step_started", "step_finished", "run_finished"),
    ]
    result = seen[-1].result
    assert seen[0].run_id == "r"
    assert output(result) == "done"
    spent = sum(it.cost_usd for it in of(events.Spent, seen))
    assert spent == result.metadata.usage.cost_usd > 0
    assert of(events.ToolCallEnded, seen)[0].result_preview == "1 a page"
    assert result.tool_calls[0].result_preview == "1 a page"
    dumped = [json.loads(event.model_dump_json()) for event in seen]
    assert [it["type"] for it in dumped] == [event.type for event in seen]


@virtual_clock
async def test_text_arrives_while_the_reply_is_still_being_written():
    async def slowly(messages, info):
        for word in ("one ", "two ", "three"):
            yield word
            await asyncio.sleep(10)

    start, heard = now(), []
    async for event in stream_graph(Agent(FunctionModel(stream_function=slowly)), "go"):
        if event.type == "text_delta":
            heard.append((event.text, round(now() - start)))
    assert heard == [("one ", 0), ("two ", 10), ("three", 20)]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_streamed_run_costs_what_the_provider_bills(provide, wire):
    provider = provide(in_turn(Say("Looking.", [("search", {"page": 1})]), Say("Found it.")))
    seen = await told(searcher(provider.model(wire)))

    assert text_on_show(seen) == ["Looking.", "Found it."]
    assert all(it.body.get("stream") or "stream" in it.path for it in provider.requests)
    usage = seen[-1].result.metadata.usage
    assert usage.total_tokens == provider.tokens
    assert usage.estimated_cost_usd == 0


@pytest.mark.parametrize("first", [Say("word " * 20_000), Say("half", ends="broken"), Say("half", ends="early")])
async def test_a_reply_that_is_asked_for_again_is_discarded(provide, first):
    seen = await told(Agent(provide(in_turn(first, Say("whole"))).model()))
    assert text_on_show(seen) == ["whole"]
    assert output(seen[-1].result) == "whole"
    assert len(of(events.TextDiscarded, seen)) == 1


async def test_a_reply_that_a_validator_turns_down_is_discarded(provide):
    agent = Agent(provide(in_turn(Say("rude"), Say("kind"))).model())

    @agent.output_validator
    def be_kind(text: str) -> str:
        if text == "rude":
            raise ModelRetry("Be kind.")
        return text

    assert text_on_show(await told(agent)) == ["kind"]


async def test_a_fallback_can_still_judge_a_reply(provide):
    def is_poor(response: ModelResponse) -> bool:
        return response.text == "poor"

    first, second = (provide(in_turn(Say(text))).model() for text in ("poor", "good"))
    seen = await told(Agent(FallbackModel(first, second, fallback_on=is_poor)))
    assert text_on_show(seen) == ["good"]
    assert output(seen[-1].result) == "good"


async def test_an_answer_that_the_verifier_rejects_is_discarded(provide):
    graph = AgentGraph(
        {"worker": done},
        lambda ctx: plan(step("a")),
        synthesizer=provide(in_turn(Say("vague"), Say("exact"))).model(),
        verifier=lambda ctx: Verdict(ok=ctx.output == "exact", feedback="Too vague."),
    )
    seen = await told(graph)
    assert text_on_show(seen) == ["exact"]
    assert [it.feedback for it in of(events.DraftRejected, seen)] == ["Too vague."]


async def test_an_agent_that_streams_by_itself_is_heard_once(provide):
    agent = searcher(provide(in_turn(Say("whole"))).model(), streamed=True)
    assert text_on_show(await told(agent)) == ["whole"]


async def test_a_model_that_may_not_stream_is_asked_for_whole_replies(provide):
    provider = provide(lambda it: Refuse(400, "Verify your account to stream.") if it.body["stream"] else Say("whole"))
    for _ in range(2):
        seen = await told(Agent(provider.model(name="gpt-4o-2024-05-13")))
        assert text_on_show(seen) == ["whole"]
    assert [it.body["stream"] for it in provider.requests] == [True, False, False]


async def test_a_server_with_no_usage_in_its_streams_is_streamed_from_once(provide):
    provider = provide(lambda it: Say(calls=[("search", {"page": it.number})], has_usage=not it.body["stream"]))
    seen = await told(searcher(provider.model(name="gpt-4o-2024-05-13")), budget=ExecutionBudget(max_tool_calls=2))
    assert [it.is_estimated for it in of(events.Spent, seen)] == [True, False, False]


async def test_a_refusal_is_remembered_even_if_it_took_the_last_request(provide):
    provider = provide(lambda it: Refuse(400, "stream is not supported") if it.body["stream"] else Say("whole"))
    agent, budget = Agent(provider.model(name="gpt-4o-2024-05-13")), ExecutionBudget(max_model_requests=1)
    assert text_on_show(await told(agent, budget=budget)) == []
    assert text_on_show(await told(agent, budget=budget)) == ["whole"]


async def test_a_server_is_tried_by_one_stream_at_a_time(provide):
    provider = provide(lambda it: Say("whole", has_usage=not it.body["stream"]))
    seen = await told(fan(Agent(provider.model(name="gpt-4o-2024-05-13")), 4), budget=ExecutionBudget(max_cost_usd=0.5))
    assert text_on_show(seen) == ["whole"] * 4
    assert sum(it.body["stream"] for it in provider.requests) == 1


async def test_an_error_that_only_mentions_streams_does_not_turn_them_off(provide):
    provider = provide(in_turn(*[Refuse(400, "The upload's stream is damaged.")] * 2, Say("fine")))
    for _ in range(2):
        await told(Agent(provider.model(name="gpt-4o-2024-05-13")))
    assert [it.body["stream"] for it in provider.requests] == [True, False, True]


async def test_a_models_own_request_method_is_not_passed_by():
    class Redacting(TestModel):
        async def request(self, *arguments):
            return replace(await super().request(*arguments), parts=[TextPart("####")])

    seen = await told(Agent(Redacting(custom_output_text="4111")))
    assert text_on_show(seen) == ["####"]


async def test_the_last_reply_is_discarded_if_it_is_turned_down_too():
    agent = Agent(turns().model)

    @agent.output_validator
    def never(text: str) -> str:
        raise ModelRetry("No.")

    assert text_on_show(await told(agent)) == []


@virtual_clock
async def test_a_slow_reader_does_not_run_out_a_tools_time():
    remote = Remote()

    async def publish() -> None:
        for number in range(30):
            await current_run().http.get(f"{API}/{number}")

    agent = Agent(turns(("publish", {})).model, tools=[Tool(publish, metadata={"effect": "write"})])
    stream = stream_graph(agent, "go", gateway=remote.gateway(), guards=LoopGuards(tool_timeout_seconds=5))
    async for _ in stream:
        await asyncio.sleep(1)
    assert output(stream.result) == "answer"
    assert len(remote.seen) == 30


@virtual_clock
async def test_a_read_that_times_out_ends_the_run_and_says_so():
    stream = stream_graph(Agent(Scripted(lambda turn: "late", seconds=100).model), "go")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(read_all(stream), 1)
    rest = await read_all(stream)
    assert rest[-1].result.metadata.outcome == "cancelled"


async def test_denials_are_told_with_their_cause():
    async def fetch(ctx):
        with pytest.raises(ScopeDenied):
            await current_run().http.get("https://elsewhere.example/?token=abcdefgh")

    seen = await told(chain(a=fetch, b=searcher(endless().model)), budget=ExecutionBudget(max_tool_calls=1))
    assert [(it.what, it.name, it.cause) for it in of(events.Denied, seen)] == [
        ("http", "GET https://elsewhere.example/", "ScopeDenied"),
        ("tool", "search", "tool_calls"),
        ("model", "scripted", "tool_calls"),
    ]


async def test_secrets_in_arguments_are_masked():
    def log_in(password: str) -> str:
        return f"welcome, {password}"

    seen = await told(Agent(turns(("log_in", {"password": "hunter2hunter2"})).model, tools=[log_in]))
    assert "hunter2" not in "".join(event.model_dump_json() for event in seen[:-1])


@virtual_clock
async def test_all_that_started_ends_when_the_deadline_cuts_it_off():
    async def hang(page: int) -> None:
        async with current_run().spend("crane", max_usd=1):
            await asyncio.sleep(100)

    agent = Agent(turns(("hang", {"page": 1})).model, tools=[hang])
    seen = await told(agent, budget=ExecutionBudget(max_duration_seconds=5))
    ended = {event.type: event for event in seen}
    assert ended["tool_call_ended"].status == "timeout"
    assert ended["step_failed"].cause == "duration"
    assert sum(it.cost_usd for it in of(events.Spent, seen)) == 1
    assert seen[-1].result.metadata.usage.cost_usd == 1


@virtual_clock
async def test_a_slow_reader_holds_the_run_back_and_misses_nothing():
    model = endless()
    stream = stream_graph(searcher(model.model), "go", budget=ExecutionBudget(max_tool_calls=50))
    await anext(stream)
    await asyncio.sleep(60)
    assert len(model.requests) <= 5

    rest = [event async for event in stream]
    assert dimension(rest[-1].result) == "tool_calls"
    assert len(of(events.ToolCallEnded, rest)) == 51


@virtual_clock
async def test_the_deadline_ends_a_run_whose_reader_has_stalled_with_nothing_left_in_doubt():
    remote = Remote()

    async def post_on(ctx):
        for number in range(1_000):
            await current_run().http.post(f"{API}/notes", json=number)

    gateway = remote.gateway()
    budget = ExecutionBudget(**UNCAPPED | {"max_duration_seconds": 5})
    stream = stream_graph(post_on, "go", gateway=gateway, budget=budget)
    await anext(stream)
    await asyncio.sleep(60)
    assert dimension(stream.result) == "duration"
    assert stream.result.handoff.pending == []
    assert stream.result.metadata.usage.side_effects == len(remote.seen) <= 8


async def test_a_thread_waits_for_the_reader_too():
    bought, seventh = [], threading.Event()

    def buy_on(ctx):
        while True:
            with current_run().spend("sweet", max_usd=0) as hold:
                hold.settle(0)
            bought.append(1)
            if len(bought) == 7:
                seventh.set()

    async with stream_graph(buy_on, "go") as stream:
        await anext(stream)
        await asyncio.to_thread(seventh.wait, 10)
        await asyncio.sleep(0.1)
        assert 7 <= len(bought) <= 9


@virtual_clock
async def test_text_that_piles_up_is_one_event():
    async def chatter(messages, info):
        for _ in range(500):
            yield "la "

    stream = stream_graph(Agent(FunctionModel(stream_function=chatter)), "go")
    await anext(stream)
    await asyncio.sleep(1)
    rest = await read_all(stream)
    assert [it.text for it in of(events.TextDelta, rest)] == ["la " * 500]


async def leave_by_break(stream_of):
    async for event in stream_of():
        if event.type == "spent":
            break


async def leave_by_error(stream_of):
    with pytest.raises(KeyError):
        async with stream_of() as stream:
            await anext(stream)
            raise KeyError
    return stream


async def leave_by_cancellation(stream_of):
    stream = stream_of()

    async def read():
        async for _ in stream:
            pass

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(read(), 1.5)
    return stream


@virtual_clock
@pytest.mark.parametrize("leave", [leave_by_break, leave_by_error, leave_by_cancellation])
async def test_a_reader_that_leaves_ends_the_run(leave):
    model = Scripted(lambda turn: [("search", {"page": turn})], seconds=1)
    gc.disable()
    try:
        still_held = await leave(lambda: stream_graph(searcher(model.model), "go"))  # noqa: F841
        await asyncio.sleep(0.1)
        made, others = len(model.requests), asyncio.all_tasks()
        await asyncio.sleep(60)
    finally:
        gc.enable()
    assert len(model.requests) == made <= 2
    assert others == asyncio.all_tasks()  # None was left to wait for the deadline.


async def test_a_run_that_is_left_keeps_its_work_and_can_be_resumed_as_a_stream(store):
    may_finish = asyncio.Event()

    async def wait(ctx):
        await may_finish.wait()
        return "late"

    graph = chain(a=done, b=wait)
    async with stream_graph(graph, "go", store=store, run_id="r") as stream:
        async for event in stream:
            if event.type == "step_started" and event.step_id == "b":
                break
    for result in (stream.result, await load_run("r", store=store)):
        assert result.metadata.outcome == "cancelled"
        assert result.results.partial_results == {"a": "done"}

    may_finish.set()
    seen = [event async for event in stream_resume(graph, "r", store=store, budget=ExecutionBudget())]
    assert [(it.step_id, it.is_carried_over) for it in of(events.StepFinished, seen)] == [("a", True), ("b", False)]


async def test_a_nested_run_is_the_work_of_its_step():
    async def outer(ctx):
        return output(await run_graph(chain(inner=Agent(turns().model)), "go"))

    seen = await told(outer)
    assert {event.step_id for event in seen if hasattr(event, "step_id")} == {"main"}
    assert text_on_show(seen) == ["answer"]


async def test_what_a_nested_run_does_over_is_discarded(provide):
    writer = provide(in_turn(Say("vague"), Say("exact"))).model()
    inner = AgentGraph(
        {"worker": done}, lambda ctx: plan(step("a")), lambda ctx: Verdict(ok=ctx.output == "exact"), writer
    )
    assert text_on_show(await told(lambda ctx: run_graph(inner, "go"))) == ["exact"]


async def test_a_mistake_is_raised_by_the_first_read():
    with pytest.raises(ConfigurationError, match="budget must be"):
        await anext(stream_graph(done, "go", budget=3))


async def test_opening_raises_a_mistake_and_loses_no_event():
    with pytest.raises(ConfigurationError, match="budget must be"):
        await stream_graph(done, "go", budget=3).open()
    opened = await read_all(await stream_graph(done, "go").open())
    assert [it.type for it in opened] == [it.type for it in await told(done)]


class TestTheAnswersText:
    ANSWER = "It has been shipped, and will be with you tomorrow."

    async def test_comes_in_pieces_without_the_plan_or_other_steps(self):
        go_on = asyncio.Event()

        async def write(messages, info):
            yield "It has "
            await go_on.wait()
            yield "been shipped."

        team = {"worker": Agent(turns().model), "teller": Agent(FunctionModel(stream_function=write))}
        planner = TestModel(custom_output_args=plan(step("look"), step("tell", "teller", "look")).model_dump())
        stream, pieces = stream_graph(AgentGraph(team, planner=planner), "go", budget=ExecutionBudget(**UNCAPPED)), []
        async for piece in stream.text():
            pieces.append(piece)
            go_on.set()
        assert pieces == ["It has ", "been shipped."]
        assert output(stream.result) == "It has been shipped."

    async def test_is_the_synthesizers(self, provide):
        graph = fan(Agent(turns().model), 2, synthesizer=provide(in_turn(Say(self.ANSWER))).model())
        assert "".join(await read_all(stream_graph(graph, "go", prices=PRICES).text())) == self.ANSWER

    async def test_has_no_draft_that_a_verifier_turns_down(self, provide):
        agent = Agent(provide(in_turn(Say("It is lost."), Say(self.ANSWER))).model())

        def verifier(ctx):
            return Verdict(ok=ctx.output == self.ANSWER, feedback="Look again.")

        graph = AgentGraph({"worker": done}, lambda ctx: plan(step("a")), synthesizer=agent, verifier=verifier)
        assert await read_all(stream_graph(graph, "go").text()) == [self.ANSWER]

    @pytest.mark.parametrize(("answer", "text"), [("done", ["done"]), ({"a": 1}, ['{"a":1}']), (None, [])])
    async def test_of_a_function_comes_whole(self, answer, text):
        assert await read_all(stream_graph(lambda ctx: answer, "go").text()) == text
