"""What models, tools and chats really produce: ids used twice, calls with no answer, and lone surrogates."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelRetry, ToolFailed, ToolReturn
from pydantic_ai.direct import model_request
from pydantic_ai.messages import (
    BinaryContent,
    ModelRequest,
    ModelResponse,
    TextContent,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from agent_utilities import ConfigurationError, LoopGuards, load_run, run_graph
from tests.helpers import Chain, dimension, fan, in_turn, output, searcher
from tests.provider import WIRES, Provider, Say

pytestmark = pytest.mark.anyio

BAD, ESCAPED = "caf\udce9", "caf\\udce9"
SEARCHES = in_turn(
    Say(calls=[("search", {"page": 1}), ("search", {"page": 2})]), Say(calls=[("search", {"page": 3})]), Say("Done.")
)
ASKED = ModelRequest([UserPromptPart("Look it up.")])
CALLED = ModelResponse([ToolCallPart("search", {"page": 8}, "a"), ToolCallPart("search", {"page": 9}, "b")])


@pytest.fixture
def provide_one_id(provide):
    """Starts a provider that puts the same id on every call."""

    def start(script, id="same"):
        def write(seen, say):
            written = Provider._write(provider, seen, say)
            written.calls[:] = [(id, name, args) for _, name, args in written.calls]
            return written

        provider = provide(script)
        provider._write = write
        return provider

    return start


def answers_in(seen):
    """Each call's page with its answer, from a chat request in which every call has an id and an answer of its own."""
    messages = seen.body["messages"]
    calls = [call for it in messages for call in it.get("tool_calls", ())]
    answers = [(it["tool_call_id"], it["content"]) for it in messages if it["role"] == "tool"]
    assert sorted({call["id"] for call in calls}) == sorted(id for id, _ in answers)
    return [(json.loads(call["function"]["arguments"])["page"], dict(answers)[call["id"]]) for call in calls]


def is_valid(seen):
    return not re.search("[\ud800-\udfff]", json.dumps(seen.body, ensure_ascii=False))


@pytest.mark.parametrize("id", ["same", ""])
@pytest.mark.parametrize("wire", WIRES)
async def test_calls_that_share_an_id_all_run_and_are_sent_back_with_ids_of_their_own(provide_one_id, wire, id):
    provider = provide_one_id(SEARCHES, id)
    result = await run_graph(searcher(provider.model(wire), streamed=wire == "anthropic"), "go")

    assert output(result) == "Done."
    assert [call.result_preview for call in result.tool_calls] == ["1 a page", "2 a page", "3 a page"]
    assert result.metadata.usage.tool_calls == 3
    ids = re.findall(r'"(?:id|tool_call_id|call_id|tool_use_id)": "([\w-]+)"', json.dumps(provider.requests[-1].body))
    assert [ids.count(it) for it in set(ids)] == [2, 2, 2]


async def test_calls_that_share_an_id_run_in_an_agent_that_a_step_streams(provide_one_id):
    provider = provide_one_id(SEARCHES)

    async def streams(ctx):
        async with searcher(provider.model()).run_stream("go") as stream:
            return await stream.get_output()

    assert output(await run_graph(streams, "go")) == "Done."
    assert answers_in(provider.requests[-1]) == [(1, "1 a page"), (2, "2 a page"), (3, "3 a page")]


async def test_equal_calls_that_share_an_id_each_run_once_across_a_resume(provide_one_id, store):
    twice, tickets = Say(calls=[("take", {"page": 0})] * 2), []

    async def take(page: int) -> str:
        tickets.append(len(tickets))
        return f"ticket {len(tickets)}"

    provider = provide_one_id(in_turn(twice, twice, Say("Done.")))
    chain = Chain(Agent(provider.model(), tools=[take]), store)

    assert dimension(await chain.run(max_tool_calls=1)) == "tool_calls"
    assert output(await chain.resume()) == "Done."
    assert sorted(answers_in(provider.requests[-1])) == [(0, f"ticket {n}") for n in (1, 2, 3, 4)]
    assert len(tickets) == 4


async def test_a_history_that_has_one_id_twice_keeps_each_answer_with_its_call(provide_one_id):
    calls = ModelResponse([ToolCallPart("search", {"page": page}, "same") for page in (8, 9)])
    answers = ModelRequest([ToolReturnPart("search", text, "same") for text in ("eight", "nine")])
    provider = provide_one_id(in_turn(Say(calls=[("search", {"page": 1})]), Say("Done.")))
    await run_graph(searcher(provider.model()), "go", message_history=[ASKED, calls, answers])

    assert answers_in(provider.requests[-1]) == [(8, "eight"), (9, "nine"), (1, "1 a page")]


@pytest.mark.parametrize("is_a_graph", [False, True])
@pytest.mark.parametrize(
    "rest",
    [[], [ModelRequest([ToolReturnPart("search", "eight", "a")])], [ASKED, ModelResponse([TextPart("No.")])]],
    ids=["at the end", "half answered", "in the middle"],
)
async def test_a_historys_unanswered_call_is_not_run_and_the_chat_goes_on(provide, rest, is_a_graph):
    provider, history = provide(in_turn(Say("Done."))), [ASKED, CALLED, *rest]
    agent, before = searcher(provider.model()), copy.deepcopy(history)
    graph = fan(agent, 1) if is_a_graph else agent
    first = await run_graph(graph, "Never mind.", message_history=history)
    second = await run_graph(graph, "Thanks.", message_history=history + first.new_messages())

    assert output(first) == output(second) == "Done."
    assert first.tool_calls == second.tool_calls == []
    assert all("interrupted" in dict(answers_in(seen))[9] for seen in provider.requests)
    assert "Never mind." in provider.requests[-1].text
    assert history == before


async def test_a_history_that_ends_in_a_suspended_reply_is_refused(provide):
    provider = provide(in_turn(Say("Done.")))
    history = [ASKED, ModelResponse([TextPart("So far")], state="suspended")]
    with pytest.raises(ConfigurationError, match="message_history ends in a suspended reply"):
        await run_graph(Agent(provider.model()), "go", message_history=history)
    assert not provider.requests


class Listing(BaseModel):
    name: str = Field(serialization_alias="fileName")
    owner: str = Field(default="private", exclude=True)


@dataclass
class Folder:
    files: set


RESULTS = {
    "text": (BAD, ESCAPED),
    "long text": (BAD + " word" * 50_000, ESCAPED),
    "nested": ({"files": [(BAD, 1)]}, json.dumps({"files": [[ESCAPED, 1]]}, separators=(",", ":"))),
    "key": ({BAD: 1}, json.dumps(ESCAPED)),
    "model": (Listing(name=BAD), f'{{"fileName":{json.dumps(ESCAPED)}}}'),
    "paths": (Folder({Path(BAD)}), f'{{"files":[{json.dumps(ESCAPED)}]}}'),
    "beside an image": ([BAD, BinaryContent(b"png", media_type="image/png")], "base64,cG5n"),
    "tool return": (ToolReturn([BAD], content=[TextContent(BAD)], metadata=BAD), ESCAPED),
    "extra content": (ToolReturn(BAD, content=f"extra {BAD}"), f"extra {ESCAPED}"),
    "retry": (ModelRetry(BAD), "udce9"),
    "failure": (ToolFailed(BAD), "udce9"),
}


@pytest.mark.parametrize("kind", RESULTS)
async def test_a_surrogate_in_a_tools_result_is_escaped_before_and_after_a_resume(provide, tmp_path, kind):
    value, shown = RESULTS[kind]

    async def look():
        if isinstance(value, Exception):
            raise value
        return value

    provider = provide(in_turn(Say(calls=[("look", {})]), Say(calls=[("search", {"page": 1})]), Say("Done.")))
    agent = searcher(provider.model())
    agent.tool_plain(look)
    chain = Chain(agent, tmp_path / "runs.db")
    stopped = await chain.run(max_tool_calls=1)

    assert dimension(stopped) == "tool_calls"
    assert "udce9" in stopped.model_dump_json()
    assert output(await chain.resume()) == "Done."
    for seen in provider.requests[1:]:
        assert is_valid(seen)
        assert shown in seen.text or shown in str(seen.body)


@pytest.mark.parametrize("wire", WIRES)
async def test_surrogates_in_a_query_a_history_and_instructions_are_escaped(provide, tmp_path, wire):
    history = [
        ModelRequest([UserPromptPart(f"asked {BAD}")]),
        ModelResponse([ToolCallPart("look", {BAD: BAD}, "a"), ToolCallPart("look", f'{{"name": "{BAD}"}}', "b")]),
        ModelRequest([ToolReturnPart("look", {"name": BAD}, id) for id in "ab"]),
    ]
    provider, found = provide(in_turn(Say(calls=[("look", {})]), Say("Done."))), {"name": BAD}
    agent = Agent(provider.model(wire), instructions=f"told {BAD}", system_prompt=f"system {BAD}")
    agent.tool_plain(name="look", description=BAD)(lambda: found)
    result = await run_graph(agent, f"query {BAD}", message_history=history, store=tmp_path / "runs.db")

    assert output(result) == output(await load_run(result.metadata.run_id, store=tmp_path / "runs.db")) == "Done."
    for seen in provider.requests:
        assert is_valid(seen)
        assert all(f"{word} {ESCAPED}" in seen.text for word in ("asked", "told", "system", "query"))
    assert result.new_messages()[2].parts[0].content == found == {"name": BAD}


async def test_a_surrogate_that_a_model_writes_reaches_its_tool_and_the_answer(provide, store):
    provider, got = provide(in_turn(Say(calls=[("look", {"names": {BAD: BAD}})] * 2), Say(BAD))), []
    provider._count = len  # Its own count is of UTF-8.

    async def look(names: dict) -> str:
        got.append(names)
        return "seen"

    chain = Chain(Agent(provider.model("anthropic"), tools=[look]), store)
    assert dimension(await chain.run(max_tool_calls=1)) == "tool_calls"
    result = await chain.resume()

    assert output(result) == BAD
    assert got == [{BAD: BAD}] * 2
    assert json.loads(result.model_dump_json())["results"]["output"] == ESCAPED
    assert is_valid(provider.requests[-1])


async def test_a_function_gets_its_query_as_it_is_and_its_direct_request_is_escaped(provide):
    provider = provide(in_turn(Say("Done.")))

    async def asks(ctx):
        await model_request(provider.model(), [ModelRequest.user_text_prompt(ctx.query)])
        return ctx.query

    assert output(await run_graph(asks, BAD)) == BAD
    assert provider.requests[0].text == ESCAPED


async def test_a_surrogate_is_escaped_where_results_are_never_cut(provide):
    provider = provide(SEARCHES)
    result = await run_graph(searcher(provider.model(), text=BAD), "go", guards=LoopGuards(max_payload_bytes=None))

    assert output(result) == "Done."
    assert answers_in(provider.requests[-1]) == [(page, f"{page} {ESCAPED}") for page in (1, 2, 3)]
