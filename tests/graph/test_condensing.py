"""Inputs that do not fit one request: none is left out, and a text that is cut is reported."""

import base64
import itertools
import random
import re
import sqlite3
import threading
from collections import UserDict
from contextlib import closing
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, PlainSerializer
from pydantic_ai import Agent, BinaryContent, ModelRequest, UserPromptPart
from pydantic_ai.capabilities import ProcessHistory

from agent_utilities import (
    AgentGraph,
    ExecutionBudget,
    LoopGuards,
    Specialist,
    load_run,
    resume_graph,
    run_graph,
    stream_graph,
)
from tests.clock import virtual_clock
from tests.helpers import Chain, Scripted, chain, dimension, each, giving, mapped, output, plan, say_json, step
from tests.provider import WIRES, Say

pytestmark = pytest.mark.anyio

SMALL = LoopGuards(per_request_input_tokens_limit=4_000)
WIDE = ExecutionBudget(max_node_transitions=None)
FILLER = "Nothing of note. " * 30
MARKER = re.compile(r'read_cut_text\(key=\\?"(\w+)\\?", offset=(\d+)\)')


class Finding(BaseModel):
    summary: str
    risk: str


def findings(count=100):
    return [Finding(summary=FILLER, risk=f"ALARM-{n}" if n % 33 == 0 else "low") for n in range(count)]


ALARMS = "ALARM-0 ALARM-33 ALARM-66 ALARM-99"


def alarms_in(text):
    return " ".join(sorted(set(re.findall(r"ALARM-\d+", text)))) or "Nothing."


def repeater(script=alarms_in):
    """A model that repeats whatever alarm it is shown."""
    model = Scripted(lambda turn: script(model.shown(next(answered))))
    answered = itertools.count()
    return model


def is_for_notes(text):
    return "Do not answer yet" in text


@pytest.mark.parametrize(
    "result",
    [
        findings(),
        {"report": {"findings": findings()}, "by": "me"},
        {f"file{n}.txt": it for n, it in enumerate(findings())},
        [[it] for it in findings()],
        [findings()],
        [it.summary + it.risk for it in findings()],
    ],
    ids=["list", "nested", "mapping", "lists", "one large item", "texts"],
)
async def test_every_finding_reaches_a_model_whatever_holds_it(result):
    model = repeater()
    ended = await run_graph(chain(a=giving(result), b=Agent(model.model)), "go", guards=SMALL)
    assert output(ended) == ALARMS
    assert (ended.results.condensed_inputs, ended.results.cut_inputs) == ({"b": ["a"]}, [])
    assert sum(model.shown(n).count(FILLER) for n in range(len(model.requests))) == 100
    assert ended.metadata.usage_by_step["b"].model_requests == len(model.requests) > 5
    assert ended.metadata.usage.node_transitions == 2


async def test_a_list_over_the_payload_limit_is_shown_whole_if_it_fits():
    model = repeater()
    result = await run_graph(chain(a=giving(findings()), b=Agent(model.model)), "go")
    assert (output(result), len(model.requests), result.results.condensed_inputs) == (ALARMS, 1, {})


@pytest.mark.parametrize("wire", WIRES)
async def test_notes_are_asked_of_the_agent_itself_with_no_tool_no_schema_and_none_of_its_output_cap(provide, wire):
    def redact(messages):
        parts = [UserPromptPart(it.content.replace("note.", "[gone]")) for it in messages[-1].parts]
        return [*messages[:-1], ModelRequest(parts, instructions=messages[-1].instructions)]

    def script(seen):
        answer = {"summary": "", "risk": alarms_in(seen.text)}
        return Say(alarms_in(seen.text)) if is_for_notes(seen.text) else Say(calls=[("final_result", answer)])

    provider = provide(script)
    settings = {"max_tokens": 50} | ({} if wire == "responses" else {"stop_sequences": ["END"]})
    agent = Agent(
        provider.model(wire),
        output_type=Finding,
        instructions="You audit.",
        model_settings=settings,
        capabilities=[ProcessHistory(redact)],
    )
    agent.tool_plain(name="search")(lambda: "")
    agent.output_validator(lambda it: it)
    result = await run_graph(chain(a=giving(findings(40)), b=agent), "go", guards=SMALL)
    *notes, last = provider.requests
    assert output(result).risk == "ALARM-0 ALARM-33"
    assert len(notes) > 1
    assert all(it.tools == "[]" and it.cap > 50 and "You audit." in it.text for it in notes)
    assert not any("END" in str(it.body) or None in it.body.values() or "note." in it.text for it in notes)
    assert ("search" in last.tools, last.cap) == (True, 50)
    assert max(it.input for it in provider.bills) <= 4_000
    assert result.metadata.usage.total_tokens == provider.tokens


async def test_the_verifier_sees_every_finding_with_the_draft_in_view(provide):
    def script(seen):
        if "Judge whether" in seen.text:
            return say_json({"ok": False, "feedback": alarms_in(seen.text)})
        return Say(alarms_in(seen.text) if is_for_notes(seen.text) else "Nothing is critical.")

    provider, found = provide(script), findings()
    steps = plan(*(step(f"s{n}", task=str(n)) for n in range(100)))
    graph = AgentGraph({"worker": lambda ctx: found[int(ctx.task)]}, steps, provider.model(), provider.model())
    result = await run_graph(graph, "go", guards=SMALL, budget=WIDE)
    assert (result.metadata.outcome, ALARMS in result.error) == ("unverified", True)
    assert sum(it.text.count(FILLER) for it in provider.requests if "Nothing is critical." in it.text) == 100


async def test_an_item_stays_with_its_result_and_a_small_input_stays_as_it_is():
    model = repeater()
    items = [f"{FILLER}ticket-{n}." for n in range(40)]
    graph = mapped(
        lambda ctx: ctx.item[-10:] + FILLER,
        items,
        step("brief", "brief"),
        team={"brief": giving("Be short.")},
        synthesizer=model.model,
    )
    result = await run_graph(graph, "go", guards=SMALL)
    for request in range(len(model.requests) - 1):
        shown = model.shown(request)
        assert re.findall(r"list\[(\d+)\]", shown) == re.findall(r"each\[(\d+)\]", shown) != []
    assert result.results.condensed_inputs == {"synthesizer": ["list", "each"]}
    assert "Be short." in model.shown()


@pytest.mark.parametrize("look_up", [each("b", "worker", "rows", over="who"), step("b", "worker", "rows", "who")])
async def test_notes_are_taken_with_the_item_and_the_small_inputs_in_view(look_up):
    def keep_what_is_asked_for(text):
        return " ".join(re.findall(r"customer 77 owes \d+", text)) * ("wanted: 77" in text) or "Nothing."

    team = {"who": giving(["wanted: 77"]), "rows": giving([f"{FILLER}customer {n} owes {2 * n}" for n in range(100)])}
    team["worker"] = Agent(repeater(keep_what_is_asked_for).model)
    result = await run_graph(
        AgentGraph(team, plan(step("who", "who"), step("rows", "rows"), look_up)), "go", guards=SMALL
    )
    assert "customer 77 owes 154" in output(result)


@pytest.mark.parametrize("crowd", ["instructions", "tools", "base64"])
async def test_no_request_passes_the_limit_however_much_else_it_holds(provide, crowd):
    provider = provide(lambda seen: Say(alarms_in(seen.text)), bytes_per_token=1.5 if crowd == "base64" else 4)
    agent = Agent(provider.model(), instructions="Be careful. " * 750 * (crowd == "instructions"))
    agent.tool_plain(name="look", description="It looks. " * 900 * (crowd == "tools") or "It looks.")(lambda: "")
    noise = base64.b64encode(random.Random(1).randbytes(300)).decode()
    found = [f"{noise} {it.risk}" for it in findings()] if crowd == "base64" else findings(20)
    result = await run_graph(chain(a=giving(found), b=agent), "go", guards=SMALL)
    assert output(result) == (ALARMS if crowd == "base64" else "ALARM-0")
    assert max(it.input for it in provider.bills) <= 4_000


async def test_images_are_attached_at_any_depth_and_read_in_groups():
    model = repeater()
    pages = [{"number": n, "scan": BinaryContent(bytes([n]), media_type="image/png")} for n in range(60)]
    await run_graph(chain(a=giving(pages), b=Agent(model.model)), "go")
    prompts = [messages[0].parts[0].content for messages, _ in model.requests]
    images = [[it.data[0] for it in prompt if isinstance(it, BinaryContent)] for prompt in prompts]
    assert list(itertools.chain(*images)) == list(range(60))
    assert max(map(len, images)) < 25


async def test_what_a_model_cannot_read_is_reported_and_database_rows_are_read():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("SELECT 'ALARM-1' AS risk").fetchall()
    agent = Agent(repeater().model)
    result = await run_graph(chain(a=giving([rows, (it for it in rows)]), b=agent), "go")
    assert output(result) == "ALARM-1"
    assert "'b' could not be shown the generator in it" in result.results.left_out["a"]
    assert (
        "Its item is of type object, which a model cannot read"
        in (await run_graph(mapped(agent, [object()]), "go")).error
    )


async def test_notes_that_do_not_fit_are_condensed_in_turn():
    model = repeater(lambda text: alarms_in(text) + " Long notes." * 200 * is_for_notes(text))
    result = await run_graph(chain(a=giving(findings()), b=Agent(model.model)), "go", guards=SMALL)
    assert (output(result), result.results.cut_inputs) == (ALARMS, [])
    assert any("Notes on a part" in model.shown(n) for n in range(len(model.requests)))


async def test_a_long_chat_gives_way_to_notes(store):
    model, query = repeater(), "and so on " * 600
    graph = chain(a=giving(findings()), b=Agent(model.model))
    for _ in range(3):
        result = await run_graph(graph, query, guards=SMALL, store=store, conversation_id="long")
        assert (output(result), result.results.cut_inputs) == (ALARMS, [])
    assert result.results.dropped_turns


async def test_inputs_are_cut_if_the_query_leaves_no_room_for_notes_and_the_result_says_so():
    graph = chain(a=giving(findings()), b=Agent(repeater().model))
    result = await run_graph(graph, "and so on " * 1_250, guards=SMALL)
    assert [(it.input, it.unread_bytes > 40_000) for it in result.results.cut_inputs] == [("a", True)]


async def test_notes_that_will_not_shrink_are_cut_and_the_result_says_so():
    model = repeater(lambda text: text if is_for_notes(text) else "Done.")
    result = await run_graph(chain(a=giving(findings()), b=Agent(model.model)), "go", guards=SMALL)
    assert [(it.input, it.unread_bytes > 40_000) for it in result.results.cut_inputs] == [("(notes)", True)]


async def test_notes_that_are_empty_fail_the_step_and_a_resume_asks_for_those_again(tmp_path):
    model = repeater(lambda text: "" if "ALARM-33" in text and not runs.last else alarms_in(text))
    runs = Chain(chain(a=giving(findings()), b=Agent(model.model)), tmp_path / "runs.db", guards=SMALL)
    assert "notes on inputs that did not fit one request are not whole" in (await runs.run()).error
    assert output(await runs.resume()) == ALARMS


@virtual_clock
async def test_groups_are_read_side_by_side_up_to_the_graphs_concurrency():
    model = Scripted(lambda turn: "Notes.", seconds=1)
    graph = AgentGraph({"a": giving(findings())}, plan(step("a", "a")), synthesizer=model.model, max_concurrency=4)
    result = await run_graph(graph, "go", guards=SMALL)
    assert result.metadata.usage.duration_seconds == -(-(len(model.requests) - 1) // 4) + 1


async def test_a_stop_keeps_the_notes_and_the_suggested_budget_finishes(provide, store):
    provider = provide(lambda seen: Say(alarms_in(seen.text)))
    graph = chain(a=giving(findings()), b=Agent(provider.model()))
    budget = ExecutionBudget(max_model_requests=2, max_total_tokens=15_000, max_cost_usd=0.05)
    first = await run_graph(graph, "go", guards=SMALL, store=store, budget=budget)
    assert (first.metadata.outcome, first.results.unfinished["b"].text) == ("budget_exceeded", "")
    second = await resume_graph(graph, first.metadata.run_id, store=store, budget=first.handoff.suggested_budget)
    assert output(second) == ALARMS
    assert sum(it.text.count(FILLER) for it in provider.requests) == 100


async def test_a_model_with_a_file_in_it_is_still_written_as_its_class_says():
    class Claim(BaseModel):
        card: Annotated[str, PlainSerializer(lambda it: f"****{it[-4:]}")]
        scan: BinaryContent
        others: set[Any]

    model, scan = repeater(), BinaryContent(b"\xff\x00", media_type="image/png")
    claim = Claim(card="4111111111111111", scan=scan, others={object()})
    result = await run_graph(chain(a=giving(claim), b=Agent(model.model)), "go")
    text, file, _ = model.requests[0][0][0].parts[0].content
    assert '{"card":"****1111","scan":"(attached file 1)","others":["(a object, which cannot be shown)"]}' in text
    assert (file, list(result.results.left_out)) == (scan, ["a"])


async def test_a_mapping_of_any_class_is_shown_as_data_with_its_files_attached():
    model, scan = repeater(), BinaryContent(b"scan", media_type="image/png")
    await run_graph(chain(a=giving(UserDict(page=scan)), b=Agent(model.model)), "go")
    assert '{"page":"(attached file 1)"}' in model.shown()


async def test_a_joined_row_is_shown_with_both_columns_of_one_name():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("select 1 as id, 2 as id").fetchone()
    model = repeater()
    await run_graph(chain(a=giving(row), b=Agent(model.model)), "go")
    assert '{"id":1,"id:1":2}' in model.shown()


async def test_a_mapping_that_hides_its_values_is_not_opened():
    class Secrets(UserDict):
        def __repr__(self):
            return "Secrets(***)"

    model = repeater()
    await run_graph(chain(a=giving(Secrets(key="hunter2")), b=Agent(model.model)), "go")
    assert "Secrets(***)" in model.shown()


async def test_a_long_task_is_not_repeated_in_every_group():
    model = repeater()
    steps = plan(step("a", "a", task="Look at this. " * 400), step("b", "b", "a"))
    graph = AgentGraph({"a": giving(findings()), "b": Agent(model.model)}, steps)
    assert output(await run_graph(graph, "go", guards=SMALL)) == ALARMS
    assert len(model.requests) < 20


async def test_large_inputs_are_written_out_off_the_event_loop():
    class Row(BaseModel):
        text: Annotated[str, PlainSerializer(lambda it: threads.add(threading.current_thread()) or it)]

    threads, rows = set(), [Row(text=FILLER)] * 1_000 + [Row(text="ALARM-1")]
    assert output(await run_graph(chain(a=giving(rows), b=Agent(repeater().model)), "go")) == "ALARM-1"
    assert threads
    assert threading.current_thread() not in threads


async def test_notes_count_against_the_specialists_own_budget():
    reader = Specialist(Agent(repeater().model), budget=ExecutionBudget(max_model_requests=2))
    assert dimension(await run_graph(chain(a=giving(findings()), b=reader), "go", guards=SMALL)) == "model_requests"


async def test_a_stream_has_the_answers_text_and_none_of_the_notes(provide):
    provider = provide(lambda seen: Say("Notes." if is_for_notes(seen.text) else "The answer."))
    async with stream_graph(chain(a=giving(findings()), b=Agent(provider.model())), "go", guards=SMALL) as stream:
        events = [it async for it in stream]
    assert "".join(it.text for it in events if it.type == "text_delta") == "The answer."
    assert [(it.step_id, it.inputs) for it in events if it.type == "inputs_condensed"] == [("b", ["a"])]


async def test_a_planner_is_told_how_long_a_list_is_without_paying_to_read_it():
    plans = [plan(step("a", "a"), final=False), plan(step("a", "a"))]
    model = Scripted(lambda turn: [("final_result", plans.pop(0).model_dump())])
    result = await run_graph(AgentGraph({"a": giving(findings())}, model.model), "go", guards=SMALL)
    assert "a list of 100" in model.shown()
    assert [(it.step_id, it.input) for it in result.results.cut_inputs] == [("planner", "a")]
    assert len(model.requests) == 2


class TestALongText:
    @staticmethod
    def pager(pages):
        def script(turn):
            key, offset = MARKER.findall(model.shown())[-1] if turn < pages else ("", 0)
            return [("read_cut_text", {"key": key, "offset": int(offset)})] if turn < pages else "Read."

        model = Scripted(script)
        return Agent(model.model)

    @pytest.mark.parametrize(("pages", "unread"), [(0, 2_200), (1, 1_400), (3, 0)])
    async def test_the_result_and_the_stream_say_how_much_was_never_read(self, pages, unread):
        graph = chain(a=giving("x" * 3_000), b=self.pager(pages))
        async with stream_graph(graph, "go", guards=LoopGuards(max_payload_bytes=1_000)) as stream:
            [event] = [it async for it in stream if it.type == "input_cut"]
        [cut] = stream.result.results.cut_inputs
        assert dict(cut) == {"step_id": "b", "input": "a", "total_bytes": 3_000, "unread_bytes": unread}
        assert event.unread_bytes == unread

    async def test_pages_of_an_earlier_run_count_and_the_cut_is_stored(self, store):
        graph = chain(a=giving("x" * 3_000), b=self.pager(2), c=giving("done"))
        runs = Chain(graph, store, guards=LoopGuards(max_payload_bytes=1_000))
        stopped = await runs.run(max_model_requests=2)
        assert [it.unread_bytes for it in stopped.results.cut_inputs] == [1_400]  # The last page was never sent.
        await runs.resume(max_node_transitions=1)
        result = await runs.resume()
        assert [it.unread_bytes for it in result.results.cut_inputs] == [600]
        assert (await load_run(result.metadata.run_id, store=store)).results.cut_inputs == result.results.cut_inputs

    async def test_a_resumed_agent_is_shown_the_whole_of_one_that_is_no_longer_cut(self, tmp_path):
        model = Scripted(lambda turn: alarms_in(model.shown()) if turn else [("look", {})])
        agent = Agent(model.model)
        agent.tool_plain(name="look")(lambda: "")
        runs = Chain(
            chain(a=giving(f"{FILLER * 5} ALARM-1"), b=agent),
            tmp_path / "runs.db",
            guards=LoopGuards(max_payload_bytes=1_000),
        )
        await runs.run(max_model_requests=1)
        runs.options["guards"] = LoopGuards()
        result = await runs.resume()
        assert (output(result), len(model.requests), result.results.cut_inputs) == ("ALARM-1", 2, [])

    @pytest.mark.parametrize("others", [0, 100])
    async def test_one_inside_an_item_is_named_and_the_rest_of_the_item_is_seen(self, others):
        model = repeater()
        pages = [Finding(summary="word " * 20_000, risk="ALARM-7"), *findings(others)]
        guards = LoopGuards(per_request_input_tokens_limit=4_000, max_payload_bytes=2_000)
        result = await run_graph(chain(a=giving(pages), b=Agent(model.model)), "go", guards=guards)
        assert "ALARM-7" in output(result)
        assert [(it.input, it.total_bytes) for it in result.results.cut_inputs] == [("a[0].summary", 100_000)]
        assert MARKER.search(model.shown())

    async def test_a_cut_in_a_nested_run_is_reported_by_the_run_above(self):
        async def nested(ctx):
            return (await run_graph(chain(a=giving("x" * 50_000), b=self.pager(0)), "go")).results.output

        assert [(it.step_id, it.input) for it in (await run_graph(nested, "go")).results.cut_inputs] == [("main", "a")]
