"""Chats that the store keeps, and chats that outgrow the input limit."""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import replace

import pytest
from pydantic_ai import Agent, BinaryContent, ModelRequest, Tool
from pydantic_ai.capabilities import ProcessHistory

from agent_utilities import (
    ApprovalRefused,
    ConfigurationError,
    ExecutionBudget,
    LoopGuards,
    current_run,
    load_conversation,
    load_conversation_sync,
    load_run,
    resume_graph,
    run_graph,
    run_graph_sync,
    set_quota,
    stream_graph,
)
from tests.databases import in_sqlite, sql
from tests.helpers import Chain, Gate, Scripted, chain, command, done, output, pending, searcher, turns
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
@pytest.mark.parametrize("wire", ["chat", "anthropic"])
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_old_turns_give_way_to_the_providers_own_count_too(provide, store, wire, is_streamed):
    provider = provide(lambda seen: Say("word " * 100), bytes_per_token=3)
    agent, options = Agent(provider.model(wire)), {"guards": SMALL, "store": store, "conversation_id": "c1"}
    for _ in range(25):
        if is_streamed:
            result = [it async for it in stream_graph(agent, "word " * 100, **options)][-1].result
        else:
            result = await run_graph(agent, "word " * 100, **options)
        assert output(result)
    assert 0 < result.results.dropped_turns < 22
    assert sum(it.input > 4_000 for it in provider.bills) <= (0 if wire == "anthropic" else 3)  # That has a counter.


@in_sqlite
@pytest.mark.parametrize("kept", ["conversation_id", "new_messages", "all_messages"])
async def test_a_typed_agents_turns_give_way_one_by_one(provide, store, kept):
    provider = provide(lambda seen: Say(calls=[("final_result", {"response": ["noted"]})]))
    agent, history = Agent(provider.model(), output_type=list[str]), []
    for number in range(30):
        query = f"q{number} " + "word " * 150
        chat = {"store": store, "conversation_id": "c1"} if kept == "conversation_id" else {"message_history": history}
        result = await run_graph(agent, query, guards=SMALL, **chat)
        shown = provider.requests[-1].body["messages"]
        numbers = [int(it["content"].split()[0][1:]) for it in shown if it["role"] == "user"]
        assert numbers == list(range(result.results.dropped_turns, number + 1))
        assert len(numbers) > min(number, 5)
        assert shown[0]["role"] == "user"
        if kept == "all_messages":
            history = (await agent.run(query, message_history=history)).all_messages()
        else:
            history += result.new_messages()
    assert result.results.dropped_turns


@in_sqlite
async def test_a_paste_that_is_wrapped_up_does_not_crowd_out_the_chat(provide, store):
    model = (provider := provide(echo)).model()
    chat = Chat(replace(chain(first=done, agent=Agent(model)), wrap_up=model), store, guards=SMALL)
    await chat.say("I am customer 7")
    assert (await chat.say("paste " * 20_000)).results.output
    assert (await chat.say("Who am I?")).results.dropped_turns == 0
    assert "I am customer 7" in provider.requests[-1].text


def refund_and_die(store):
    def refund(usd: int) -> str:
        return "refunded"

    model = Scripted(lambda turn: os._exit(1) if turn else [("refund", {"usd": 50})])
    tool = Tool(refund, metadata={"effect": "write"})
    run_graph_sync(Agent(model.model, name="help", tools=[tool]), "Refund it", store=store, conversation_id="c1")


async def test_a_turn_whose_process_died_is_kept_with_what_it_did(store, start):
    await asyncio.to_thread(start(refund_and_die, store).join)
    sql(store, "UPDATE runs SET lease_until = 0")
    chat = Chat(Agent((model := turns()).model, name="help"), store)
    await chat.say("Refund it, I said")
    assert re.search("Refund it\n.*ended error.*Called refund.*50", model.shown())
    assert await chat.turns() == [("Refund it", None), ("Refund it, I said", "answer")]


@in_sqlite
async def test_a_failed_turn_is_told_with_the_calls_of_its_finished_steps(store):
    def then_fail(ctx):
        return [part.content for it in ctx.message_history for part in it.parts] or 1 / 0

    chat = Chat(chain(agent=searcher(turns(("search", {"page": 1})).model), last=then_fail), store)
    await chat.say("one")
    assert "Called search" in output(await chat.say("two"))[1]


@in_sqlite
async def test_a_turn_stands_as_its_latest_run_does(store):
    gate = Gate()

    async def mail(ctx):
        if ctx.query == "Any news?":
            return await repeat_history(ctx)
        with suppress(ApprovalRefused):
            await current_run().approve("Mail it", details="private")
        await gate.step(ctx)
        raise RuntimeError

    async def standing():
        turn = (await load_conversation(mail, "c1", store=store))[0]
        return turn.run_id, turn.outcome, [(it.id, it.summary, it.details) for it in turn.pending]

    first = await (chat := Chat(mail, store)).say("Mail it", run_id="one")
    assert await standing() == ("one", "needs_review", [("approval-1", "", None)])
    resuming = asyncio.create_task(chat.resume(first, {"approval-1": "refuse"}))
    await gate.entered.acquire()
    assert (await standing())[1:] == ("running", [])
    told = output(await chat.say("Any news?"))
    assert "it is being resumed" in told
    assert "private" not in told
    gate.open.set()
    second = await resuming
    assert await standing() == (second.metadata.run_id, "error", [])
    assert "Mail it" not in output(await chat.say("Any news?")).split("|")[0]


@in_sqlite
async def test_a_deleted_runs_turn_is_gone(store):
    first = await (chat := Chat(repeat_history, store)).say("one")
    assert command("runs", "delete", first.metadata.run_id, "--store", store).exit_code == 0
    assert output(await chat.say("two")) == "two"


def times_stored(text, store):
    rows = sql(store, "SELECT data FROM journal UNION ALL SELECT COALESCE(messages, '') FROM turns")
    return sum(data.count(text) for (data,) in rows)


def searching_on_three():
    """A model that searches when it is told "three", and its agent."""
    model = Scripted(lambda _: [("search", {"page": 1})] if model.shown().endswith("three") else "answer")
    return model, searcher(model.model, system_prompt="Be brief.")


@in_sqlite
async def test_later_turns_store_no_copy_of_an_earlier_one(store):
    await (chat := Chat(searching_on_three()[1], store)).say("first words")
    copies = times_stored("first words", store)
    await chat.say("two")
    await chat.say("three")
    assert times_stored("first words", store) == copies


@in_sqlite
@pytest.mark.parametrize("is_trimmed", [False, True])
async def test_a_given_history_is_stored_once_and_a_resume_has_it(store, is_trimmed):
    model, agent = searching_on_three()
    history = (await agent.run("one")).all_messages()
    history = (await agent.run("second words", message_history=history)).all_messages()
    if is_trimmed:
        trim = ProcessHistory(lambda messages: messages[2:] if "one" in texts(messages) else messages)
        agent = searcher(model.model, capabilities=[trim])
    runs = Chain(agent, store, message_history=history)
    await runs.run("three", max_model_requests=1)
    runs.options = {}
    output(await runs.resume())
    assert times_stored("second words", store) == 1
    assert texts(model.requests[-1][0]) == ["one", "answer", "second words", "answer", "three"][2 * is_trimmed :]


async def test_a_turn_resumes_with_the_turns_that_it_saw_less_any_deleted_since(store):
    model, agent = searching_on_three()
    first = await (chat := Chat(agent, store)).say("first words")
    await chat.say("two")
    stopped = await chat.say("three", budget=ExecutionBudget(max_model_requests=1))
    await chat.say("later")
    assert command("runs", "delete", first.metadata.run_id, "--store", store).exit_code == 0
    assert times_stored("first words", store) == 0

    assert (await load_run(stopped.metadata.run_id, store=store)).metadata.outcome == "budget_exceeded"
    output(await chat.resume(stopped))
    assert model.shown().split("\n") == ["", "Be brief.", "two", "answer", "three", "", "1 a page"]


async def test_a_turn_resumes_with_an_earlier_turn_that_was_answered_since(store):
    model, agent = searching_on_three()
    chat, one_request = Chat(agent, store), ExecutionBudget(max_model_requests=1)
    first, second = [await chat.say("three", budget=one_request) for _ in range(2)]
    output(await chat.resume(first))

    output(await chat.resume(second))
    assert texts(model.requests[-1][0]) == ["three", "answer", "three"]


@in_sqlite
async def test_a_turn_that_gains_a_history_on_its_resume_keeps_all_its_own_messages(store):
    model, agent = searching_on_three()
    runs = Chain(agent, store)
    await runs.run("three", max_model_requests=1)
    runs.options = {"message_history": (await agent.run("one")).all_messages()}
    assert texts((await runs.resume()).new_messages()) == ["three", "answer"]
    assert texts(model.requests[-1][0]) == ["one", "answer", "three"]


@in_sqlite
async def test_the_messages_of_a_turn_that_was_resumed_twice_are_all_of_one_agent_run(store):
    runs = Chain(searcher(turns(("search", {"page": 1}), ("search", {"page": 2})).model), store)
    await runs.run(max_model_requests=1)
    await runs.resume(max_model_requests=1)
    messages = (await runs.resume()).new_messages()
    assert [it.run_id for it in messages] == [messages[-1].run_id] * 6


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
