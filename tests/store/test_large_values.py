"""Large values are stored once and off the event loop, and one past the limit costs the run nothing."""

import asyncio
import threading
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field, field_serializer
from pydantic_ai import Agent, BinaryContent, ModelRequest, Tool, ToolReturn, UserPromptPart

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    Verdict,
    current_run,
    list_runs,
    load_conversation,
    load_run,
    run_graph,
)
from tests.databases import in_sqlite, sql
from tests.helpers import Chain, Scripted, chain, done, giving, mapped, output, pending, plan, step, turns
from tests.store.test_stored_values import VALUES, after_a_resume

pytestmark = pytest.mark.anyio

LARGE = "needle " + "x" * 100_000
TOO_LARGE = ["needle " + "x" * 1_000_000] * 33


@dataclass
class Row:
    id: int
    text: str


class Report(BaseModel):
    body: str = Field(serialization_alias="Body")


def copies_in(store):
    rows = sql(store, "SELECT data FROM journal UNION ALL SELECT messages || output FROM turns")
    return sum(data.count(LARGE) for (data,) in rows)


def held_up_by(go_ahead):
    """A large value whose encoding waits for `go_ahead`."""

    class Slow(BaseModel):
        text: str

        @field_serializer("text")
        def wait(self, text):
            assert go_ahead.wait(10)
            return text

    return Slow(text=LARGE)


async def test_every_kind_of_value_comes_back_from_inside_a_large_one(store):
    left = [[LARGE, *VALUES]]
    assert repr(await after_a_resume(lambda ctx: left.pop(), store)) == repr([LARGE, *VALUES])


async def test_a_large_result_loads_as_the_run_gave_it(store):
    result = await run_graph(giving(Report(body=LARGE)), "go", store=store)
    loaded = await load_run(result.metadata.run_id, store=store)
    assert loaded.model_dump(mode="json") == result.model_dump(mode="json")
    assert loaded.results.output == {"Body": LARGE}


@in_sqlite
async def test_the_loop_and_other_runs_go_on_while_a_value_is_encoded_and_its_own_run_waits(store):
    go_ahead, returned, began = threading.Event(), asyncio.Event(), []

    async def first(ctx):
        returned.set()
        return held_up_by(go_ahead)

    async def second(ctx):
        began.append(go_ahead.is_set())

    slow = asyncio.create_task(run_graph(chain(first=first, second=second), "go", store=store))
    await returned.wait()
    assert output(await run_graph(done, "go", store=store)) == "done"
    go_ahead.set()
    loaded = await load_run((await slow).metadata.run_id, store=store)
    assert began == [True]
    assert loaded.results.partial_results["first"] == {"text": LARGE}


@in_sqlite
async def test_a_value_that_is_still_being_encoded_at_the_deadline_is_kept(store):
    go_ahead = threading.Event()
    runs = Chain(chain(first=giving(held_up_by(go_ahead)), second=done), store)
    stopped = await runs.run(max_duration_seconds=0.3)
    threading.Timer(0.05, go_ahead.set).start()
    loaded = await load_run(stopped.metadata.run_id, store=store)
    assert loaded.metadata.budget_dimension == "duration"
    assert loaded.results.partial_results == {"first": {"text": LARGE}}


@in_sqlite
async def test_a_value_is_stored_as_it_was_returned(store):
    rows = [Row(id, "as returned") for id in range(2_000)]

    async def first(ctx):
        asyncio.get_running_loop().call_soon(setattr, rows[-1], "text", "changed")
        return rows

    assert (await after_a_resume(first, store))[-1] == Row(1_999, "as returned")


@in_sqlite
async def test_one_list_that_a_tool_returns_twice_is_stored_as_it_was_each_time(store):
    rows = [Row(0, LARGE)]

    async def export(page: int):
        rows[0].id = page
        return ToolReturn(rows)

    runs = Chain(Agent(turns(("export", {"page": 1}), ("export", {"page": 2})).model, tools=[export]), store)
    await runs.run(max_model_requests=2)
    assert [it.parts[0].content for it in (await runs.resume()).new_messages()[2::2]] == [
        [Row(1, LARGE)],
        [Row(2, LARGE)],
    ]


async def test_a_write_tools_result_in_a_chat_is_stored_once(store):
    model = turns(("export", {}))
    agent = Agent(model.model, tools=[Tool(lambda: {"rows": LARGE}, name="export", metadata={"effect": "write"})])
    output(await run_graph(agent, "Export", store=store, conversation_id="c"))
    output(await run_graph(agent, "Thanks", store=store, conversation_id="c"))
    assert copies_in(store) == 1
    assert model.shown().count("needle") == 1


@in_sqlite
async def test_a_large_answer_is_in_its_conversation(store):
    output(await run_graph(graph := giving(LARGE), "go", store=store, conversation_id="c"))
    assert [it.output for it in await load_conversation(graph, "c", store=store)] == [LARGE]
    assert copies_in(store) == 1


@in_sqlite
async def test_a_file_that_many_agents_are_shown_is_stored_once(store):
    file, model = BinaryContent(b"\xff" * 300_000, media_type="image/png"), turns(("look", {}))
    agent = Agent(model.model, tools=[Tool(lambda: "seen", name="look")])
    runs = Chain(chain(first=agent, second=agent), store)
    await runs.run(["Describe", file], max_model_requests=3)
    output(await runs.resume())
    assert file in model.requests[-1][0][0].parts[-1].content
    assert sql(store, "SELECT SUM(LENGTH(data)) FROM journal")[0][0] < 2 * len(file.data)


@in_sqlite
async def test_a_tool_result_past_the_limit_stops_nothing_and_a_resumed_model_is_told(store, caplog):
    left, model = [TOO_LARGE], turns(("export", {}), ("look", {}))
    tools = [Tool(lambda: left.pop(), name="export"), Tool(lambda: "seen", name="look")]
    runs = Chain(Agent(model.model, tools=tools), store)
    await runs.run(max_model_requests=2)
    assert caplog.text.count("over the store's limit of 32 MB") == 1
    assert output(await runs.resume()) == "answer"
    assert 'limit of 32 MB for one value.] It began:\n["needle xxx' in model.shown()


@in_sqlite
async def test_a_step_whose_result_was_refused_runs_again_for_a_model_and_writes_once(store):
    sent, model = [], Scripted(lambda turn: "answer")

    async def export(ctx):
        await current_run().write("notify", lambda: sent.append(1))
        return TOO_LARGE if runs.last is None else "the data"

    runs = Chain(AgentGraph({"worker": export}, plan(step("export")), synthesizer=model.model), store)
    await runs.run(max_node_transitions=1)
    assert output(await runs.resume()) == "answer"
    assert "the data" in model.shown()
    assert sent == [1]


@in_sqlite
async def test_a_write_whose_answer_was_refused_is_not_sent_again(store):
    sent = []

    async def export(ctx):
        await current_run().write("export", lambda: sent.append(1) or TOO_LARGE)
        await current_run().write("notify", lambda: sent.append(2))

    runs = Chain(export, store)
    await runs.run(max_side_effects=1)
    assert pending(await runs.resume()) == ["ambiguous_write"]
    assert "too large to store" in runs.last.error
    output(await runs.resume("happened"))
    assert sent == [1, 2]


@in_sqlite
async def test_once_refuses_a_value_that_a_resume_could_not_have(store):
    values = ["an id", TOO_LARGE]

    async def work(ctx):
        return await current_run().once("rows", values.pop)

    runs = Chain(work, store)
    assert "once('rows') is over the store's limit of 32 MB" in (await runs.run()).error
    assert output(await runs.resume()) == "an id"


@in_sqlite
async def test_items_are_kept_although_their_list_is_past_the_limit(store):
    started = []

    async def work(ctx):
        started.append(ctx.item)
        return TOO_LARGE[0] if ctx.item else "first"

    async def count(ctx):
        return len(ctx.inputs["each"])

    runs = Chain(mapped(work, list(range(34)), step("count", "count", "each"), team={"count": count}), store)
    stopped = await runs.run(max_node_transitions=35)
    loaded = await load_run(stopped.metadata.run_id, store=store)
    assert loaded.results.partial_results["each"] == ["first", *TOO_LARGE]
    assert output(await runs.resume()) == 34
    assert len(started) == 34


@in_sqlite
async def test_an_output_past_the_limit_is_an_error_to_every_reader_and_the_caller_gets_it_as_a_draft(store):
    result = await run_graph(giving(TOO_LARGE), "go", store=store)
    assert result.results.draft == TOO_LARGE
    assert "The output is over the store's limit of 32 MB" in result.error
    loaded, [listed] = await load_run(result.metadata.run_id, store=store), await list_runs(store=store)
    assert result.metadata.outcome == loaded.metadata.outcome == listed.outcome == "error"
    assert (loaded.error, loaded.results.output) == (result.error, None)


@in_sqlite
async def test_an_unverified_output_past_the_limit_does_not_load_as_its_description(store):
    team, objection = {"worker": giving(TOO_LARGE)}, giving(Verdict(ok=False, feedback="No."))
    result = await run_graph(AgentGraph(team, plan(step("a")), verifier=objection, max_replans=0), "go", store=store)
    loaded = await load_run(result.metadata.run_id, store=store)
    assert (loaded.metadata.outcome, loaded.results.output) == ("unverified", None)
    assert "Its output is missing" in loaded.error


@in_sqlite
async def test_once_copies_a_large_value_off_the_event_loop(store):
    threads = set()

    class Noted(BaseModel):
        text: str

        def __deepcopy__(self, memo=None):
            threads.add(threading.current_thread())
            return super().__deepcopy__(memo)

    async def work(ctx):
        return len((await current_run().once("rows", lambda: Noted(text=LARGE * 10))).text)

    assert output(await run_graph(work, "go", store=store)) == len(LARGE) * 10
    assert threads
    assert threading.current_thread() not in threads


@in_sqlite
@pytest.mark.parametrize("what", ["The query", "message_history"])
async def test_what_a_run_is_asked_is_refused_past_the_limit(store, what):
    query = ["go", BinaryContent(bytes(33_000_000), media_type="image/png")] if what == "The query" else "go"
    history = [ModelRequest([UserPromptPart("x" * 10_000)])] * 3_300 if what == "message_history" else None
    with pytest.raises(ConfigurationError, match=f"{what} is over the store's limit of 32 MB"):
        await run_graph(done, query, message_history=history, store=store)
    assert not store.exists()


@in_sqlite
@pytest.mark.parametrize("value", [{"rows": [LARGE]}, {"$large": "0" * 32, "as": "data"}, {"$": "plain", "v": LARGE}])
async def test_plain_data_comes_back_whatever_it_looks_like(store, value):
    left = [value]
    assert await after_a_resume(lambda ctx: left.pop(), store) == value


@in_sqlite
@pytest.mark.parametrize("text", ["small", LARGE[:5_000]], ids=["small", "large"])
async def test_a_value_that_contains_itself_is_described(store, text):
    rows = [text]
    rows.append(rows)
    result = await run_graph(giving(rows), "go", store=store)
    assert (await load_run(result.metadata.run_id, store=store)).results.output[0] == text
