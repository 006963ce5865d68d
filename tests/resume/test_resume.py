"""A resumed run pays for nothing twice."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Annotated

import httpx2
import pytest
from pydantic import AfterValidator, BaseModel
from pydantic_ai import Agent, BinaryContent, ModelRequest, ModelRetry, RunContext, Tool, ToolReturn
from pydantic_ai.direct import model_request, model_request_stream

from agent_utilities import (
    AgentGraph,
    AlreadyResumed,
    BudgetExceeded,
    ConfigurationError,
    ExecutionBudget,
    Gateway,
    LoopGuards,
    Specialist,
    Verdict,
    current_run,
    load_run,
    load_run_sync,
    resume_graph,
    resume_graph_sync,
    run_graph,
    run_graph_sync,
)
from tests.helpers import (
    PRICES,
    Chain,
    Scripted,
    calls_then_answers,
    chain,
    dimension,
    done,
    in_turn,
    output,
    plan,
    say_json,
    searcher,
    statuses,
    step,
    turns,
)
from tests.provider import Say

pytestmark = pytest.mark.anyio

BUDGET = ExecutionBudget()


@pytest.fixture
def ran():
    return Counter()


@pytest.fixture
def counted(ran):
    async def work(ctx):
        ran[ctx.task] += 1
        return f"{ctx.task}({', '.join(ctx.inputs.values())})"

    return work


@pytest.fixture
def look(ran):
    async def look(page: int) -> str:
        ran[page] += 1
        return f"page {page}"

    return look


def looks(*pages):
    return turns(*([("look", {"page": it}) for it in turn] for turn in pages))


def three_steps(work, **options):
    steps = [step("a", task="a"), step("b", "worker", "a", task="b"), step("c", "worker", "b", task="c")]
    return AgentGraph({"worker": work}, plan(*steps), **options)


class TestTheChain:
    async def test_finished_steps_do_not_run_again(self, store, counted, ran):
        runs = Chain(three_steps(counted), store)
        assert dimension(await runs.run(max_node_transitions=1)) == "node_transitions"
        second = await runs.resume(max_node_transitions=1)
        assert [it.id for it in second.handoff.completed] == ["a", "b"]
        last = await runs.resume(max_node_transitions=1)
        assert output(last) == "c(b(a()))"
        assert ran == {"a": 1, "b": 1, "c": 1}
        assert list(last.results.partial_results) == ["a", "b", "c"]
        assert last.metadata.usage.node_transitions == 1
        assert last.metadata.total_usage.node_transitions == 3

    async def test_the_new_run_links_to_the_old_which_stays_as_it_was(self, store):
        async def buy(ctx):
            async with current_run().spend("it", max_usd=3):
                return current_run().run_id, current_run().root_run_id

        graph = chain(a=buy, b=buy)
        first = await run_graph(graph, "go", store=store, run_id="one", budget=ExecutionBudget(max_cost_usd=4))
        before = await load_run("one", store=store)
        assert before.model_dump_json() == first.model_dump_json()
        assert "resume_graph, with the run id 'one'" in str(before.handoff)

        second = await resume_graph(graph, "one", store=store, budget=BUDGET, reason="More funds", new_run_id="two")
        metadata = second.metadata
        assert output(second) == ("two", "one")
        assert metadata.resumed_from == "one"
        assert metadata.root_run_id == "one"
        assert metadata.resume_reason == "More funds"
        assert metadata.usage.cost_usd == 3
        assert metadata.total_usage.cost_usd == 6
        assert await load_run("one", store=store) == before
        assert (await load_run("two", store=store)).metadata == metadata

    async def test_a_run_is_resumed_once_even_by_many_at_a_time(self, store, counted, ran):
        runs = Chain(three_steps(counted), store)
        id = (await runs.run(max_node_transitions=1)).metadata.run_id
        tries = (resume_graph(runs.graph, id, store=store, budget=BUDGET) for _ in range(6))
        endings = await asyncio.gather(*tries, return_exceptions=True)
        [won] = [it for it in endings if not isinstance(it, AlreadyResumed)]
        assert {it.successor for it in endings if it is not won} == {won.metadata.run_id}
        assert ran == {"a": 1, "b": 1, "c": 1}
        with pytest.raises(AlreadyResumed, match=won.metadata.run_id):
            await resume_graph(runs.graph, id, store=store, budget=BUDGET)

    async def test_a_live_run_is_shown_and_not_resumed_and_a_cancelled_one_is(self, store):
        began, may_end = asyncio.Event(), asyncio.Event()

        async def wait(ctx):
            began.set()
            await may_end.wait()
            return "waited"

        graph = chain(a=done, b=wait)
        running = asyncio.create_task(run_graph(graph, "go", store=store, run_id="one"))
        await began.wait()
        assert (await load_run("one", store=store)).metadata.outcome == "running"
        with pytest.raises(ConfigurationError, match="still running"):
            await resume_graph(graph, "one", store=store, budget=BUDGET)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        stored = await load_run("one", store=store)
        assert stored.metadata.outcome == "cancelled"
        assert stored.results.partial_results == {"a": "done"}
        may_end.set()
        assert output(await resume_graph(graph, "one", store=store, budget=BUDGET)) == "waited"

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"budget": None}, "needs budget="),
            ({"gateway": None}, "had gateway="),
            ({"deps": None}, "had deps="),
            ({"decisions": {"write-1": "resend"}}, "not a pending approval, question or ambiguous write"),
            ({"new_run_id": "one"}, "already has a run 'one'"),
            ({"run_id": "other"}, "has no run 'other'"),
            ({"graph": done}, "no longer fits"),
        ],
    )
    async def test_a_refusal_does_not_use_up_the_chance(self, store, counted, change, message):
        given = {"graph": three_steps(counted), "run_id": "one", "store": store, "gateway": Gateway(), "deps": 1}
        await run_graph(query="go", budget=ExecutionBudget(max_node_transitions=1), **given)
        with pytest.raises(ConfigurationError, match=message):
            await resume_graph(**given | {"budget": BUDGET} | change)
        assert output(await resume_graph(**given, budget=BUDGET)) == "c(b(a()))"

    async def test_the_query_history_guards_and_prices_are_the_stored_ones(self, store):
        seen, model = [], Scripted(lambda turn: "hello")
        image, history = BinaryContent(b"\x89PNG\xff", media_type="image/png"), [ModelRequest.user_text_prompt("hi")]

        async def note(ctx):
            seen.append((ctx.query, ctx.attachments[0].data, ctx.message_history))
            await Agent(model.model).run("short")
            await Agent(model.model).run("long " * 200)

        options = {"guards": LoopGuards(per_request_input_tokens_limit=100), "prices": PRICES}
        none = ExecutionBudget(max_node_transitions=0)
        await run_graph(note, ["é", image], store=store, run_id="one", budget=none, message_history=history, **options)
        result = await resume_graph(note, "one", store=store, budget=BUDGET)
        assert seen == [("é", image.data, history)]
        assert dimension(result) == "request_input_tokens"
        assert result.metadata.usage.cost_usd == Decimal("0.02")

    async def test_a_history_that_is_given_holds_for_later_runs(self, store):
        runs = Chain(lambda ctx: len(ctx.message_history), store)
        await runs.run(max_node_transitions=0)
        runs.options["message_history"] = [ModelRequest.user_text_prompt("hi")]
        await runs.resume(max_node_transitions=0)
        runs.options.clear()
        assert output(await runs.resume()) == 1

    def test_it_all_works_without_an_event_loop(self, store, counted):
        graph = three_steps(counted)
        run_graph_sync(
            graph, "go", store=f"sqlite:///{store}", run_id="1", budget=ExecutionBudget(max_node_transitions=2)
        )
        budget = load_run_sync("1", store=str(store)).handoff.suggested_budget
        assert output(resume_graph_sync(graph, "1", store=store, budget=budget)) == "c(b(a()))"


class TestTheLoop:
    @pytest.mark.parametrize("starts", range(12))
    async def test_stopped_at_any_start_it_does_what_one_run_would(self, store, starts):
        log = []

        async def planner(ctx):
            log.append(("plan", list(ctx.inputs), ctx.feedback, ctx.output))
            if not ctx.inputs:
                return plan(step("a", task="a"), step("x", task="fail"), final=False)
            id = "c" if ctx.output else "b" if not ctx.feedback else "y"
            return plan(step(id, "worker", "a", task=id), final=id != "y")

        async def work(ctx):
            log.append((ctx.task, ctx.inputs, ctx.feedback))
            if ctx.task == "fail":
                raise RuntimeError("no such table")
            return ctx.task

        async def write(ctx):
            log.append(("write", ctx.feedback, ctx.output))
            return tuple(ctx.inputs)

        async def verify(ctx):
            log.append(("verify", ctx.output))
            return Verdict(ok="c" in ctx.output, feedback="Add c.")

        graph = AgentGraph({"worker": work}, planner, verify, write, max_concurrency=1)
        whole = await run_graph(graph, "go")
        expected, log[:] = list(log), []
        runs = Chain(graph, store)
        assert dimension(await runs.run(max_node_transitions=starts)) == "node_transitions"
        assert output(await runs.resume()) == output(whole) == ("a", "y", "b", "c")
        assert log == expected
        assert output(await runs.resume(max_node_transitions=0)) == output(whole)
        assert log == expected

    async def test_a_models_plan_is_not_paid_for_again(self, store, provide):
        provider = provide(in_turn(say_json(plan(step("a"), step("b", "worker", "a")))))
        runs = Chain(AgentGraph({"worker": done}, provider.model()), store)
        await runs.run(max_node_transitions=2)
        result = await runs.resume(max_model_requests=0)
        assert output(result) == "done"
        assert result.metadata.total_usage.model_requests == 1

    async def test_a_failed_step_is_tried_again_unless_the_run_went_on_without_it(self, store, ran):
        async def work(ctx):
            ran[ctx.task] += 1
            if ctx.task != "b" and ran[ctx.task] == 1:
                raise RuntimeError("down")

        steps = (
            step("a", task="a", optional=True),
            step("b", "worker", "a", task="b"),
            step("c", "worker", "b", task="c"),
        )
        runs = Chain(AgentGraph({"worker": work}, plan(*steps)), store)
        assert (await runs.run()).metadata.outcome == "error"
        output(await runs.resume())
        assert ran == {"a": 1, "b": 1, "c": 2}

    async def test_a_nested_runs_finished_steps_do_not_run_again(self, store, counted, ran):
        async def outer(ctx):
            return [(await run_graph(three_steps(counted), it)).raise_for_outcome().results.output for it in "xy"]

        runs = Chain(outer, store)
        await runs.run(max_node_transitions=6)
        assert output(await runs.resume()) == ["c(b(a()))"] * 2
        assert ran == {"a": 2, "b": 2, "c": 2}

    @pytest.mark.parametrize(
        ("steps", "team", "difference"),
        [
            ([step("z")], None, "no step 'a'"),
            ([step("a", task="other")], None, "step 'a' had the task 'a', and now has 'other'"),
            ([step("a", "second", task="a")], {"second": done}, "had the specialist 'worker', and now has 'second'"),
            ([step("z"), step("a", "worker", "z", task="a")], None, "step 'a' had the needs"),
            ([step("a", task="a")], {"worker": Agent("test")}, "'worker' was a function, and is now an agent"),
        ],
    )
    async def test_a_graph_that_no_longer_fits_is_refused(self, store, counted, steps, team, difference):
        runs = Chain(three_steps(counted), store)
        await runs.run(max_node_transitions=1)
        runs.graph = AgentGraph(team or {"worker": counted}, plan(*steps))
        with pytest.raises(ConfigurationError, match=difference):
            await runs.resume()

    @pytest.mark.parametrize("where", ["step", "tool", "specialist"])
    async def test_work_that_returned_from_a_stop_has_not_finished(self, store, counted, ran, where):
        async def nested() -> str | None:
            return (await run_graph(three_steps(counted), "go")).results.output

        model, two = turns(("nested", {})), ExecutionBudget(max_node_transitions=2)
        worker = Agent(model.model, tools=[nested]) if where == "tool" else lambda ctx: nested()
        runs = Chain(chain(outer=Specialist(worker, budget=two) if where == "specialist" else worker), store)
        dimension(await runs.run(max_node_transitions=None if where == "specialist" else 2))
        runs.graph = chain(outer=worker)
        result = output(await runs.resume())
        nested_output = model.shown().split()[-1] if where == "tool" else result
        assert nested_output == "c(b(a()))"
        assert ran == {"a": 1, "b": 1, "c": 1}

    async def test_a_nested_runs_own_stop_is_its_result(self, store, counted, ran):
        async def outer(ctx):
            ran["outer"] += 1
            return (await run_graph(counted, "go", budget=ExecutionBudget(max_node_transitions=0))).metadata.outcome

        runs = Chain(chain(outer=outer, last=done), store)
        await runs.run(max_node_transitions=1)
        await runs.resume()
        assert ran["outer"] == 1

    @pytest.mark.parametrize("how", ["deps", "closure", "partial"])
    async def test_one_customers_work_is_not_taken_for_anothers(self, store, how):
        class Customer:
            def __init__(self, name):
                self._name = name

        async def greet(customer, ctx):
            return customer._name

        async def name(ctx: RunContext) -> str:
            return ctx.deps._name

        async def work(ctx):
            customer = Customer(names.pop(0))
            if how == "deps":
                agent = Agent(turns(("name", {})).model, tools=[name])
                got = (await agent.run("Greet them.", deps=customer)).all_messages()[2].parts[0].content
            else:
                worker = partial(greet, customer) if how == "partial" else lambda ctx: greet(customer, ctx)
                got = (await run_graph(worker, "Greet them.")).results.output
            await current_run().approve("Go on")
            return got

        names, runs = ["alice", "bob"], Chain(work, store)
        await runs.run()
        assert output(await runs.resume("approve")) == "bob"

    @pytest.mark.parametrize(
        ("deps", "is_reused"),
        [
            (lambda n: {"log": logging.getLogger("app"), "wait": httpx2.Timeout(5), "for": "ann"}, True),
            (lambda n: httpx2.Timeout(n), False),
            (lambda n: {"client": httpx2.Client(), "for": "ann"}, False),
            (lambda n: [[[[[[[[{"for": n}]]]]]]]], False),
            (lambda n: [*range(60_000), n], False),
        ],
        ids=["equal library objects", "a library object's number", "no value", "deep", "too large"],
    )
    async def test_a_nested_run_is_known_by_the_data_in_its_deps(self, store, counted, ran, deps, is_reused):
        async def outer(ctx):
            await run_graph(counted, "go", deps=deps(ran["go"]))
            logging.getLogger("app").info("This fills the logger's cache.")
            await current_run().approve("Go on")

        runs = Chain(outer, store)
        await runs.run()
        await runs.resume("approve")
        assert ran["go"] == 2 - is_reused

    @pytest.mark.parametrize("basket", [lambda n: n, lambda n: [n], lambda n: {"cents": n}, httpx2.Timeout])
    async def test_a_nested_function_is_not_taken_for_one_that_was_bound_to_other_values(self, store, basket):
        async def outer(ctx):
            mine = basket(cents.pop(0))
            total = (await run_graph(lambda ctx: repr(mine), "Total it.")).results.output
            await current_run().approve("Go on")
            return total

        cents, runs = [100, 250], Chain(outer, store)
        await runs.run()
        assert output(await runs.resume("approve")) == repr(basket(250))

    async def test_nor_for_one_that_changed_what_it_was_bound_to(self, store):
        async def outer(ctx):
            basket = {"cents": cents.pop(0)}
            total = (await run_graph(lambda ctx: basket.setdefault("total", basket["cents"]), "Go.")).results.output
            await current_run().approve("Go on")
            return total

        cents, runs = [100, 250], Chain(outer, store)
        await runs.run()
        assert output(await runs.resume("approve")) == 250

    async def test_no_synthesis_or_verdict_outlasts_a_new_result(self, store, counted):
        roles = {"synthesizer": lambda ctx: list(ctx.inputs), "verifier": lambda ctx: Verdict(ok=len(ctx.output) == 1)}
        runs = Chain(AgentGraph({"worker": counted}, plan(step("a")), **roles), store)
        assert output(await runs.run()) == ["a"]
        runs.graph = AgentGraph({"worker": counted}, plan(step("a"), step("b")), **roles)
        result = await runs.resume()
        assert result.metadata.outcome == "unverified"
        assert result.results.output == ["a", "b"]

    @pytest.mark.parametrize(
        "kind", [int, Annotated[object, AfterValidator(lambda it: it + 0)]], ids=["wrong", "raises"]
    )
    async def test_a_synthesis_of_the_wrong_type_is_written_again(self, store, kind):
        answers = ["many", 3]
        graph = AgentGraph({"worker": done}, plan(step("a")), synthesizer=lambda ctx: answers.pop(0), output_type=kind)
        runs = Chain(graph, store)
        assert (await runs.run()).metadata.outcome == "error"
        assert output(await runs.resume()) == 3

    async def test_a_stored_plan_needs_its_specialists(self, store):
        runs = Chain(AgentGraph({"worker": done}, lambda ctx: plan(step("a"))), store)
        await runs.run(max_node_transitions=1)
        runs.graph = AgentGraph({"other": done}, runs.graph.planner)
        with pytest.raises(ConfigurationError, match="no specialist 'worker', which step 'a' names"):
            await runs.resume()

    async def test_a_fixed_plan_may_change_where_it_has_not_started(self, store, counted, ran):
        runs = Chain(three_steps(counted), store)
        await runs.run(max_node_transitions=1)
        steps = step("a", task="a"), step("b", "worker", "a", task="new"), step("d", "worker", "b", task="d")
        runs.graph = AgentGraph({"worker": counted}, plan(*steps))
        await runs.resume(max_node_transitions=1)
        assert output(await runs.resume()) == "d(new(a()))"
        assert ran == {"a": 1, "new": 1, "d": 1}


class TestInsideAnAgent:
    @pytest.mark.parametrize("cap", ["max_tool_calls", "max_model_requests"])
    async def test_no_reply_or_tool_call_is_repeated_however_often_it_stops(self, store, look, ran, cap):
        model = looks([1], [2, 3, 4], [5])
        runs = Chain(Agent(model.model, tools=[look]), store)
        result = await runs.run(**{cap: 1})
        while result.handoff:
            assert len(result.results.unfinished["main"].tool_results) == len(ran)
            result = await runs.resume(**{cap: 1})
        total = result.metadata.total_usage
        assert output(result) == "answer"
        assert ran == dict.fromkeys(range(1, 6), 1)
        assert len(model.requests) == 4
        assert total.tool_calls == 5
        assert total.model_requests == 4
        assert model.shown().split("\n")[1:] == [
            *("go", "", "page 1", "", "", ""),
            *("page 2", "page 3", "page 4", "", "page 5"),
        ]
        assert len(result.new_messages()) == 8

    @pytest.mark.parametrize("streamed", [False, True])
    @pytest.mark.parametrize("wire", ["chat", "responses", "anthropic", "google"])
    async def test_a_provider_gets_the_requests_of_an_unbroken_run(self, store, provide, wire, streamed):
        def script(seen):
            return Say(calls=[("search", {"page": seen.number})]) if seen.number < 3 else Say("found")

        whole, broken = provide(script), provide(script)
        await run_graph(searcher(whole.model(wire), streamed=streamed), "go")
        runs = Chain(searcher(broken.model(wire), streamed=streamed), store)
        await runs.run(max_tool_calls=1)
        assert output(await runs.resume()) == "found"
        assert [it.body for it in broken.requests] == [it.body for it in whole.requests]

    async def test_the_reported_size_of_the_conversation_is_remembered(self, store, provide):
        provider = provide(lambda seen: Say(calls=[("search", {"page": 1})]) if seen.number < 2 else Say("found"))
        runs = Chain(searcher(provider.model()), store)
        first = await runs.run("word " * 8_000, max_model_requests=1)
        cap = first.metadata.usage.total_tokens + 2_000
        assert output(await runs.resume(max_total_tokens=cap)) == "found"

    async def test_what_a_tool_gave_reaches_the_model_as_it_would_have(self, store, ran):
        class Row(BaseModel):
            total: Decimal

        async def give(kind: str):
            ran[kind] += 1
            if kind == "retry":
                raise ModelRetry("Try another kind.")
            picture = BinaryContent(b"\xff\x00", media_type="image/png")
            return {"row": Row(total="1.50"), "rich": ToolReturn("see", content=["look:", picture]), "file": picture}[
                kind
            ]

        model = turns([("give", {"kind": it}) for it in ("row", "rich", "file", "retry")])
        runs = Chain(Agent(model.model, tools=[give]), store)
        await runs.run(max_model_requests=1)
        assert output(await runs.resume(max_tool_calls=0)) == "answer"
        row, rich, file, retry, extra = model.requests[-1][0][-1].parts
        assert row.model_response_str() == '{"total":"1.50"}'
        assert rich.content == "see"
        assert set(ran.values()) == {1}
        assert file.content.data == extra.content[-1].data == b"\xff\x00"
        assert "Try another kind." in retry.content

    async def test_a_cut_result_can_still_be_paged(self, store):
        async def look() -> str:
            return "x" * 900 + "the end"

        def script(turn):
            key = model.shown().partition('key="')[2][:10]
            return [[("look", {})], [("read_cut_text", {"key": key, "offset": 890})], "answer"][turn]

        model = Scripted(script)
        runs = Chain(Agent(model.model, tools=[look]), store, guards=LoopGuards(max_payload_bytes=500))
        await runs.run(max_tool_calls=1)
        assert output(await runs.resume()) == "answer"
        assert len(model.requests) == 3
        assert model.shown().endswith("the end")

    async def test_a_delegate_goes_on_where_it_was(self, store, look, ran):
        inner, outer = looks([1], [2]), turns(("delegate", {}))

        async def delegate(ctx: RunContext) -> str:
            return (await Agent(inner.model, tools=[look]).run("dig", deps=ctx.deps)).output

        runs = Chain(Agent(outer.model, tools=[delegate]), store, deps=object())
        await runs.run(max_model_requests=3)
        runs.options["deps"] = object()
        assert output(await runs.resume()) == "answer"
        assert len(outer.requests) == 2
        assert len(inner.requests) == 3
        assert ran == {1: 1, 2: 1}

    async def test_a_reply_is_reused_only_for_the_same_request(self, store):
        model, orders = Scripted(lambda turn: f"reply {len(model.requests)}"), ["abcd", "dcbae"]
        askings = {
            "a": ("q", "be kind", 1),
            "b": ("q", "be rude", 1),
            "c": ("q", "be kind", 2),
            "d": ("r", "be kind", 1),
        }
        askings["e"] = askings["a"]

        async def ask(ctx):
            replies = {}
            for name in orders.pop(0):
                prompt, instructions, deps = askings[name]
                replies[name] = (await Agent(model.model, instructions=instructions).run(prompt, deps=deps)).output
            await current_run().approve("Go on")
            return replies

        runs = Chain(ask, store)
        await runs.run()
        result = await runs.resume("approve")
        assert output(result) == {name: f"reply {n}" for n, name in enumerate("abcde", 1)}

    async def test_direct_requests_are_not_paid_for_again(self, store, provide):
        provider = provide(lambda seen: Say(f"reply {seen.number}"))

        async def ask(ctx):
            model, messages = current_run().model(provider.model()), [ModelRequest.user_text_prompt("hi")]
            whole = await model_request(model, messages)
            async with model_request_stream(model, messages) as stream:
                async for _ in stream:
                    pass
            return whole.text, stream.get().text, (await model_request(model, messages)).text

        runs = Chain(ask, store)
        await runs.run(max_model_requests=2)
        assert output(await runs.resume()) == ("reply 1", "reply 2", "reply 3")

    async def test_a_tool_that_raised_runs_again_and_its_reply_is_not_asked_for(self, store, ran):
        async def look(page: int) -> str:
            ran[page] += 1
            return str(1 / (ran[page] - 1))

        model = looks([1])
        runs = Chain(Agent(model.model, tools=[look]), store)
        assert (await runs.run()).metadata.outcome == "error"
        assert output(await runs.resume()) == "answer"
        assert len(model.requests) == 2

    async def test_a_reply_that_was_of_no_use_is_asked_for_again(self, store):
        model = Scripted(lambda turn: [("final_result", {"response": "many" if len(model.requests) == 1 else 3})])
        runs = Chain(Agent(model.model, output_type=int, retries=0), store)
        assert (await runs.run()).metadata.outcome == "error"
        assert output(await runs.resume()) == 3

    @pytest.mark.parametrize(("effect", "times", "status"), [(None, 1, "denied"), ("read", 2, "ok")])
    async def test_a_tool_cut_off_in_flight_runs_again_only_if_it_reads(self, store, ran, effect, times, status):
        async def look(page: int) -> str:
            ran[page] += 1
            await asyncio.sleep(60 if (page, ran[page]) == (1, 1) else 0)
            return "seen"

        tool = Tool(look, sequential=True, metadata={"effect": effect} if effect else None)
        runs = Chain(Agent(looks([1, 2]).model, tools=[tool]), store)
        assert dimension(await runs.run(max_duration_seconds=1)) == "duration"
        assert statuses(await runs.resume()) == [status, "ok"]
        assert ran == {1: times, 2: 1}

    async def test_a_tool_that_was_cut_off_is_barred_until_another_call_has_finished(self, store, ran):
        async def look(page: int) -> None:
            ran[page] += 1
            await asyncio.sleep(60 if (page, ran[page]) == (1, 1) else 0)

        runs = Chain(Agent(looks([1], [1], [2], [1]).model, tools=[look]), store)
        await runs.run(max_duration_seconds=1)
        await runs.resume(max_model_requests=0)
        assert statuses(await runs.resume(max_model_requests=2)) == ["denied", "denied", "ok"]
        assert statuses(await runs.resume()) == ["ok"]
        assert ran == {1: 2, 2: 1}

    async def test_a_tool_that_timed_out_stays_barred(self, store, ran):
        async def look(page: int) -> None:
            ran[page] += 1
            await asyncio.sleep(60)

        runs = Chain(Agent(looks([1], [1]).model, tools=[look]), store, guards=LoopGuards(tool_timeout_seconds=0.05))
        await runs.run(max_model_requests=1)
        assert statuses(await runs.resume()) == ["denied"]
        assert ran == {1: 1}

    async def test_a_tool_that_was_found_by_a_search_is_still_known(self, store, look, ran):
        model = turns(("search_tools", {"queries": ["look"]}), ("look", {"page": 1}))
        runs = Chain(Agent(model.model, tools=[Tool(look, defer_loading=True)]), store)
        assert statuses(await runs.run(max_tool_calls=1)) == ["ok", "denied"]
        assert statuses(await runs.resume()) == ["ok"]
        assert ran == {1: 1}


async def test_a_step_that_is_taken_back_and_stopped_again_keeps_its_tool_results(store):
    async def inner(ctx):
        await searcher(calls_then_answers(("search", {"page": 1})).model).run("go")
        with suppress(BudgetExceeded):
            async with current_run().spend("build", max_usd=5):
                return "built"
        return "without the build"

    runs = Chain(inner, store)
    first = await runs.run(max_cost_usd=1)
    assert first.results.partial_results == {"main": "without the build"}
    result = await runs.resume(max_node_transitions=0)
    for it in (result, await load_run(result.metadata.run_id, store=store)):
        assert [call.result for call in it.results.unfinished["main"].tool_results] == ["1 a page"]
