"""Chats that the store keeps, and chats that outgrow the input limit."""

import asyncio
import re

import pytest
from pydantic_ai import Agent, BinaryContent, ModelRequest, Tool

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    LoopGuards,
    current_run,
    load_conversation,
    load_conversation_sync,
    resume_graph,
    run_graph,
    run_graph_sync,
    set_quota,
)
from tests.databases import in_sqlite
from tests.helpers import Scripted, command, done, output, pending
from tests.provider import Say

pytestmark = pytest.mark.anyio

SMALL = LoopGuards(per_request_input_tokens_limit=4_000)


def said_in(seen):
    return [it["content"] for it in seen.body["messages"] if it["role"] in ("user", "assistant")]


def echo(seen):
    return Say(f"re: {said_in(seen)[-1]:.20}")


def texts(messages):
    return [part.content for it in messages for part in it.parts if part.part_kind in ("user-prompt", "text")]


class Chat:
    def __init__(self, graph, store, id="c1", **options):
        self.graph, self.store, self.id, self.options = graph, store, id, options

    async def say(self, query, **options):
        return await run_graph(self.graph, query, store=self.store, conversation_id=self.id, **self.options | options)

    async def resume(self, result, decisions=None, **caps):
        given = {"store": self.store, "budget": ExecutionBudget(**caps), "decisions": decisions}
        return await resume_graph(self.graph, result.metadata.run_id, **given)

    async def turns(self, **options):
        found = await load_conversation(self.graph, self.id, store=self.store, **options)
        return [(it.query, it.output) for it in found]


async def repeat_history(ctx):
    return "|".join([*texts(ctx.message_history), ctx.query])


async def test_each_turn_is_shown_the_earlier_ones_and_todays_system_prompt(provide, store):
    provider = provide(echo)
    for query, prompt in (("one", "Be brief."), ("two", "Be brief."), ("three", "Be kind.")):
        chat = Chat(Agent(provider.model(), name="help", system_prompt=prompt), store)
        result = await chat.say(query)
    assert said_in(provider.requests[-1]) == ["one", "re: one", "two", "re: two", "three"]
    assert [it["content"] for it in provider.requests[-1].body["messages"] if it["role"] == "system"] == ["Be kind."]
    assert result.metadata.conversation_id == "c1"
    assert await chat.turns(limit=2) == [("two", "re: two"), ("three", "re: three")]


async def test_a_chat_is_apart_for_each_id_tenant_and_graph(provide, store):
    await set_quota("*", max_cost_usd=1, per="day", store=store)
    provider = provide(echo)
    help, sales = (Agent(provider.model(), name=name) for name in ("help", "sales"))
    chats = [Chat(help, store), Chat(help, store, "c2"), Chat(sales, store)]
    chats += [Chat(help, store, tenant=tenant) for tenant in ("acme", "auth0|123")]
    for number, chat in [*enumerate(chats)] * 2:
        await chat.say(f"I am {number}")
    assert [said_in(it) for it in provider.requests[5:]] == [
        [f"I am {number}", f"re: I am {number}", f"I am {number}"] for number in range(5)
    ]
    assert await chats[-1].turns(tenant="globex") == []


async def test_turns_at_once_are_all_kept_whole(provide, store):
    chat = Chat(Agent((provider := provide(echo)).model()), store)
    await asyncio.gather(*(chat.say(f"q{number}") for number in range(8)))
    await chat.say("last")
    *history, _ = said_in(provider.requests[-1])
    assert sorted(history[::2]) == [f"q{number}" for number in range(8)]
    assert history[1::2] == [f"re: {it}" for it in history[::2]]


@in_sqlite
async def test_a_turn_that_was_refused_does_not_spoil_the_next(provide, store):
    chat = Chat(Agent((provider := provide(echo)).model()), store, guards=SMALL)
    await chat.say("one")
    refused = await chat.say("paste " * 20_000)
    assert refused.metadata.outcome != "ok"
    assert refused.new_messages() == []
    assert output(await chat.say("two")) == "re: two"
    assert said_in(provider.requests[-1]) == ["one", "re: one", "two"]


async def test_a_question_appears_once_across_a_resume(store):
    async def ask(ctx):
        return await current_run().ask("Which?") if ctx.query == "Refund it" else await repeat_history(ctx)

    first = await (chat := Chat(ask, store)).say("Refund it")
    assert await chat.turns() == [("Refund it", None)]
    second = await chat.resume(first, {"question-1": ("answer", "Order 17")})
    assert texts(first.new_messages() + second.new_messages()) == ["Refund it", "Order 17"]
    assert output(await chat.say("Thanks")) == "Refund it|Order 17|Thanks"


@in_sqlite
async def test_a_later_turn_is_told_what_an_unanswered_one_is_waiting_for(store):
    def refund(usd: int) -> str:
        return "refunded"

    model = Scripted(lambda turn: [("refund", {"usd": 50})] if len(model.requests) == 1 else "It is with us.")
    chat = Chat(Agent(model.model, tools=[Tool(refund, requires_approval=True)]), store)
    first = await chat.say("Refund it")
    assert pending(first) == ["approval"]
    await chat.say("Any news?")
    assert re.search("Refund it\n.*Pending approval.*refund.*50", model.shown())
    await chat.resume(first, {"approval-1": "approve"})
    assert await chat.turns() == [("Any news?", "It is with us."), ("Refund it", "It is with us.")]


@in_sqlite
async def test_a_file_stays_in_the_chat(store):
    chat = Chat(lambda ctx: [it.parts[0].content[1].data.decode() for it in ctx.message_history[:1]], store)
    await chat.say(["See this", BinaryContent(b"pixels", media_type="image/png")])
    assert output(await chat.say("And now?")) == ["pixels"]


@in_sqlite
@pytest.mark.parametrize("is_stored", [True, False], ids=["conversation_id", "message_history"])
async def test_the_oldest_turns_of_a_long_chat_give_way_in_batches(provide, store, is_stored):
    agent, history, dropped = Agent((provider := provide(echo)).model(), system_prompt="Be brief."), [], []
    for number in range(60):
        chat = {"store": store, "conversation_id": "c1"} if is_stored else {"message_history": history}
        result = await run_graph(agent, f"q{number} " + "word " * 100, guards=SMALL, **chat)
        assert output(result).startswith(f"re: q{number} ")
        history += result.new_messages()
        dropped.append(result.results.dropped_turns)
    assert [said_in(it)[0].split()[0] for it in provider.requests] == [f"q{count}" for count in dropped]
    assert dropped == sorted(dropped)
    assert 2 < len(set(dropped)) < 15  # So most turns begin as the last did, and hit the provider's cache.
    assert max(it.input for it in provider.bills) <= 4_000
    assert provider.requests[-1].body["messages"][0]["content"] == "Be brief."


@in_sqlite
async def test_a_deleted_runs_turn_is_gone(store):
    first = await (chat := Chat(repeat_history, store)).say("one")
    assert command("runs", "delete", first.metadata.run_id, "--store", store).exit_code == 0
    assert output(await chat.say("two")) == "two"


@in_sqlite
def test_blocking_calls_keep_and_read_a_chat(store):
    assert load_conversation_sync(done, "c1", store=store) == []
    result = run_graph_sync(done, "one", store=store, conversation_id="c1")
    [turn] = load_conversation_sync(done, "c1", store=store)
    assert (turn.run_id, turn.outcome, turn.query, turn.output) == (result.metadata.run_id, "ok", "one", "done")


@in_sqlite
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"store": None}, "store"),
        ({"message_history": [ModelRequest.user_text_prompt("hello")]}, "message_history"),
        ({"conversation_id": ""}, "conversation_id"),
        ({"conversation_id": 7}, "conversation_id"),
        ({"conversation_id": "é" * 501}, "1,000 bytes"),
    ],
)
async def test_a_mistake_is_refused(store, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        await run_graph(done, "go", **{"store": store, "conversation_id": "c1"} | options)
