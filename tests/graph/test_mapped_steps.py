"""Steps that go over a list."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest
from pydantic_ai import Agent

from agent_utilities import (
    AgentGraph,
    BudgetExceeded,
    ConfigurationError,
    ExecutionBudget,
    Specialist,
    Verdict,
    current_run,
    load_run,
    resume_graph,
    run_graph,
    stream_graph,
)
from tests.clock import now, virtual_clock
from tests.helpers import (
    PRICES,
    Chain,
    Scripted,
    audit_of,
    dimension,
    done,
    each,
    giving,
    mapped,
    output,
    pending,
    plan,
    step,
    turns,
)
from tests.site import API, DROP, Page, Remote

pytestmark = pytest.mark.anyio

WIDE = ExecutionBudget(max_node_transitions=None, max_side_effects=None, max_external_attempts=None)


async def invert(ctx):
    return 12 // ctx.item


async def context(ctx):
    return ctx


def sent(remote):
    return sorted(json.loads(hit.body) for hit in remote.hits)


@virtual_clock
async def test_results_are_in_order_and_each_item_is_a_transition():
    async def wait(ctx):
        await asyncio.sleep(ctx.item)
        return -ctx.item

    result = await run_graph(mapped(wait, (3, 1, 2, 1), max_concurrency=2), "go")
    assert output(result) == [-3, -1, -2, -1]
    assert result.metadata.usage.duration_seconds == 4
    assert {id: it.node_transitions for id, it in result.metadata.usage_by_step.items()} == {"list": 1, "each": 4}
    assert list(result.results.partial_results) == ["list", "each"]


async def test_a_step_goes_over_the_list_as_it_was_given():
    queue = list("abcd")
    assert output(
        await run_graph(mapped(lambda ctx: queue.remove(ctx.item) or ctx.item, queue, max_concurrency=1), "go")
    ) == list("abcd")


async def test_an_empty_list_gives_an_empty_list_and_takes_no_transition():
    result = await run_graph(mapped(invert, []), "go", budget=ExecutionBudget(max_node_transitions=1))
    assert output(result) == []


async def test_an_item_gets_a_copy_of_itself_and_the_needs_but_never_the_whole_list():
    async def change(ctx):
        ctx.item.append(ctx.inputs)
        return ctx.item

    steps = plan(step("list", "list"), step("other", "done"), each("each", "change", "list", "other"))
    result = await run_graph(AgentGraph({"list": giving([[1]]), "done": done, "change": change}, steps), "go")
    assert output(result) == [[1, {"other": "done"}]]
    assert result.results.partial_results["list"] == [[1]]


@virtual_clock
async def test_a_long_list_holds_up_no_other_step():
    async def wait(ctx):
        await asyncio.sleep(1)
        return now()

    graph = mapped(wait, range(40), step("other", "worker", "list"), max_concurrency=2)
    assert output(await run_graph(graph, "go"))["other"] == 1


@pytest.mark.parametrize("result", ["abc", {"a": 1}, {1}, None, iter([1])])
async def test_a_result_that_is_no_list_fails_the_step_by_name(result):
    ended = await run_graph(mapped(invert, result), "go")
    assert ended.metadata.outcome == "error"
    assert (
        f"'each' failed: NotAList: It goes over 'list', whose result is of type {type(result).__name__}" in ended.error
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([each("each", over="lsit")], "Step 'each' goes over 'lsit', which is not the id of a step"),
        ([each("each", over="each")], "cycle"),
        ([step("list", "text"), each("each")], "Step 'each' goes over 'list', whose specialist gives no list"),
        ([step("list"), each("each"), step("each[0]")], r"'each\[0\]' is like those of the items"),
    ],
)
def test_a_plan_that_cannot_be_mapped_is_refused(steps, message):
    with pytest.raises(ConfigurationError, match=message):
        AgentGraph({"worker": done, "text": Agent("test")}, plan(*steps))


async def test_a_model_covers_thousands_of_items_with_three_steps():
    async def numbers(ctx, count: int) -> list[int]:
        return list(range(count))

    async def add(ctx):
        return sum(ctx.inputs["each"])

    async def double(ctx):
        return 2 * ctx.item

    steps = [{"id": "list", "specialist": "numbers", "args": {"count": 3_000}}]
    steps += [each("each", "double", "list").model_dump(), step("sum", "add", "each").model_dump()]
    model = turns(("final_result", {"steps": steps}))
    result = await run_graph(
        AgentGraph({"numbers": numbers, "double": double, "add": add}, model.model), "go", budget=WIDE
    )
    assert output(result) == 2_999 * 3_000
    assert len(model.requests) == 1
    assert "It gives a list." in model.shown()


async def test_agents_are_told_which_item_a_result_is_for():
    judge, writer = turns(), turns()
    team = {"judge": Agent(judge.model), "write": Agent(writer.model)}
    then = each("verdicts", "judge", over="each", task="Judge it."), step("report", "write", "verdicts")
    await run_graph(mapped(giving("its text"), ["a.txt", "b.txt"], *then, team=team, max_concurrency=1), "go")
    assert judge.shown().endswith('Judge it.\n```\n\nYour item (for "b.txt"):\n```\nits text\n```')
    assert 'verdicts[0] (for "a.txt"): "answer"\nverdicts[1] (for "b.txt"): "answer"' in writer.shown()


class TestItemsThatFail:
    async def test_the_others_finish_and_are_kept(self):
        result = await run_graph(mapped(invert, [1, 0, 2, 0], step("after", "worker", "each")), "go")
        assert result.metadata.outcome == "error"
        assert "Step 'each' has no result for 2 of its 4 items: each[1], each[3]." in result.error
        assert isinstance(result.exception, ZeroDivisionError)
        assert result.results.unfinished["each"].partial_results == {"each[0]": 12, "each[2]": 6}
        assert "after" not in result.metadata.usage_by_step

    async def test_an_optional_step_goes_on_and_all_are_told_which_are_missing(self):
        model = turns()
        then = each("again", over="each"), step("after", "look", "again")
        graph = mapped(invert, [1, 0, 2], *then, optional=True, team={"look": context}, synthesizer=model.model)
        result = await run_graph(graph, "go")
        told = result.results.partial_results["after"]
        assert result.metadata.outcome == "ok"
        assert told.inputs == {"again": [1, None, 2]}
        assert list(told.left_out) == ["again[1]"]
        assert "again[1]" in told.feedback
        assert list(result.results.left_out) == ["each[1]", "again[1]"]
        assert "each[1] (for 0) (left out): null" in model.shown()
        assert "ZeroDivisionError" in model.shown()

    async def test_a_list_of_nothing_but_failures_is_no_result(self):
        graph = mapped(invert, [0, 0], step("after", "look", "each"), optional=True, team={"look": context})
        result = await run_graph(graph, "go")
        assert output(result).inputs == {}
        assert list(result.results.left_out) == ["each"]

    async def test_a_step_is_left_out_with_the_optional_one_that_was_to_give_its_list(self):
        steps = plan(step("list", "invert", optional=True), each("each", "invert"), step("after", "look", "each"))
        result = await run_graph(AgentGraph({"invert": invert, "look": context}, steps), "go")
        assert "'each' was left out, since 'list' has no result" in output(result).feedback
        assert list(result.results.left_out) == ["list", "each"]

    @pytest.mark.parametrize("optional", [True, False])
    async def test_each_item_has_the_specialists_own_budget(self, optional):
        async def buy(ctx):
            async with current_run().spend("it", max_usd=ctx.item):
                return ctx.item

        buyer = Specialist(buy, budget=ExecutionBudget(max_cost_usd=2))
        result = await run_graph(mapped(buyer, [2, 3, 1, 2], optional=optional), "go")
        assert dimension(result) == "cost_usd"
        assert "Step 'each[1]' stopped by cost_usd" in result.error
        assert result.results.output == ([2, None, 1, 2] if optional else None)
        assert result.metadata.usage_by_step["each"].cost_usd == 5
        assert "the specialist 'worker'" in result.handoff.other_limits[0]

    async def test_a_planner_that_repeats_the_step_pays_only_for_those_that_failed(self):
        seen = []

        async def flaky(ctx):
            seen.append(ctx.item)
            return ctx.item / (seen.count(ctx.item) - (ctx.item == 2))

        steps = plan(step("list", "list"), each("each"))
        result = await run_graph(AgentGraph({"list": giving([1, 2, 3]), "worker": flaky}, lambda ctx: steps), "go")
        assert (output(result), seen) == ([1, 2, 3], [1, 2, 3, 2])

    @pytest.mark.parametrize("stops", [False, True])
    async def test_a_step_that_a_new_plan_drops_finishes_with_the_items_that_it_has(self, tmp_path, stops):
        def planner(ctx):
            return plan(step("fix", "done")) if ctx.inputs else plan(step("list", "list"), each("each"))

        graph = AgentGraph(
            {"list": giving([1, 0, 2]), "worker": invert, "done": done}, planner, synthesizer=lambda ctx: ctx.inputs
        )
        runs = Chain(graph, tmp_path / "runs.db")
        result = await runs.run(max_node_transitions=5 if stops else 50)
        result = await runs.resume() if stops else result
        assert output(result) == {"list": [1, 0, 2], "each": [12, None, 6], "fix": "done"}
        assert list(result.results.left_out) == ["each[1]"]

    async def test_a_list_is_never_the_answer_in_place_of_its_results(self):
        result = await run_graph(mapped(invert, [0], optional=True), "go")
        assert (result.metadata.outcome, result.results.output) == ("error", None)

    async def test_the_finished_items_are_never_mixed_with_those_of_another_task(self):
        def planner(ctx):
            return plan(step("list", "list"), each("each", task="another" if ctx.feedback else "one"))

        result = await run_graph(AgentGraph({"list": giving([1, 0]), "worker": invert}, planner), "go")
        assert "'each' has finished some items with another task" in result.error


class TestResuming:
    async def test_finished_items_are_kept_and_one_resume_with_the_suggested_budget_finishes(self, store):
        model = Scripted(lambda turn: "fine", input_tokens=1_000)
        graph = mapped(Agent(model.model), list(range(40)), synthesizer=model.model)
        budget = ExecutionBudget(max_model_requests=5, max_node_transitions=20, max_cost_usd=8, max_total_tokens=20_000)
        first = await run_graph(graph, "go", store=store, budget=budget, prices=PRICES)
        kept = first.results.unfinished["each"].partial_results
        assert f"Step 'each' has done {len(kept)} of its 40 items." in first.error
        assert (await load_run(first.metadata.run_id, store=store)).results == first.results

        second = await resume_graph(graph, first.metadata.run_id, store=store, budget=first.handoff.suggested_budget)
        assert output(second) == "fine"
        assert len(model.requests) == 41

    async def test_an_item_goes_on_where_its_agent_was(self, tmp_path):
        called = []
        agent = Agent(turns(("look", {})).model, tools=[])
        agent.tool_plain(name="look")(lambda: called.append(1))
        runs = Chain(mapped(agent, ["a", "b"], max_concurrency=1), tmp_path / "runs.db")
        assert dimension(await runs.run(max_model_requests=3)) == "model_requests"
        assert output(await runs.resume(max_model_requests=1)) == ["answer", "answer"]
        assert len(called) == 2

    async def test_items_of_a_list_that_has_to_be_made_again_are_known_by_their_content(self, tmp_path):
        class Document:
            def __init__(self, name):
                self.name = name

        lists, seen = ["abca", "cdaab"], []

        async def read(ctx):
            seen.append(ctx.item.name)
            return ctx.item.name.upper()

        team = {"list": lambda ctx: [Document(it) for it in lists.pop(0)], "worker": read}
        runs = Chain(AgentGraph(team, plan(step("list", "list"), each("each"))), tmp_path / "runs.db")
        await runs.run(max_node_transitions=4)
        assert "".join(output(await runs.resume())) == "CDAAB"
        assert "".join(seen) == "abcda"

    @pytest.mark.parametrize(("again", "left_out"), [("cba", []), ("b", ["each[earlier]"])])
    async def test_a_finished_step_stays_in_step_with_a_list_that_is_made_again(self, tmp_path, again, left_out):
        lists, seen = ["ab", again], []

        def pair(ctx):
            return {row.name: it for row, it in zip(ctx.inputs["list"], ctx.inputs["each"], strict=True)}

        team = {"list": lambda ctx: [SimpleNamespace(name=it) for it in lists.pop(0)], "pair": pair}
        team["worker"] = lambda ctx: seen.append(ctx.item.name) or ctx.item.name.upper()
        steps = plan(step("list", "list"), each("each"), step("pair", "pair", "list", "each"))
        runs = Chain(AgentGraph(team, steps), tmp_path / "runs.db")
        await runs.run(max_node_transitions=3)
        assert output(await runs.resume()) == {it: it.upper() for it in again}
        assert len(seen) == len(set(seen))
        assert list(runs.last.results.left_out) == left_out

    async def test_the_suggested_budget_has_room_for_the_writes_that_await_approval(self, tmp_path):
        async def post(ctx):
            await current_run().approve(f"Post {ctx.item}?")
            await current_run().http.post(API, json=ctx.item)

        runs = Chain(mapped(post, range(12)), tmp_path / "runs.db", gateway=Remote().gateway())
        handoff = (await runs.run()).handoff
        assert output(await runs.resume({it.id: "approve" for it in handoff.pending}, **dict(handoff.suggested_budget)))

    async def test_equal_items_in_a_chain_are_told_apart_by_what_they_are_for(self, tmp_path):
        lists, model = ["ab", "ba"], Scripted(lambda turn: model.shown().split("name='")[-1][0])
        team = {"list": lambda ctx: [SimpleNamespace(name=it) for it in lists.pop(0)], "mail": Agent(model.model)}
        steps = plan(step("list", "list"), each("each"), each("mails", "mail", over="each"))
        runs = Chain(
            AgentGraph(team | {"worker": done}, steps, synthesizer=lambda ctx: ctx.inputs["mails"], max_concurrency=1),
            tmp_path / "runs.db",
        )
        await runs.run(max_node_transitions=4)
        assert (output(await runs.resume()), len(model.requests)) == (["b", "a"], 2)

    @pytest.mark.parametrize("optional", [False, True])
    @pytest.mark.parametrize(("synthesizer", "listed"), [(None, 1), (lambda ctx: ctx.inputs["twice"], 2)])
    async def test_the_first_list_of_a_chain_is_made_again_only_for_code_that_reads_it(
        self, tmp_path, optional, synthesizer, listed
    ):
        def read(ctx):
            ctx.item.is_read = True
            return ctx.item.name

        lists, seen = [], []
        team = {"list": lambda ctx: lists.append(1) or [SimpleNamespace(name=it) for it in "abc"], "worker": read}
        team["twice"] = lambda ctx: seen.append(ctx.item) or 2 * ctx.item
        steps = plan(step("list", "list"), each("each", optional=optional), each("twice", "twice", over="each"))
        runs = Chain(AgentGraph(team, steps, synthesizer=synthesizer, max_concurrency=1), tmp_path / "runs.db")
        await runs.run(max_node_transitions=6)
        assert (output(await runs.resume()), seen, len(lists)) == (["aa", "bb", "cc"], list("abc"), listed)

    async def test_an_item_that_is_tried_again_gets_its_inputs_and_no_description_of_them(self, tmp_path):
        def greet(ctx):
            return ctx.inputs["to"].name * (ctx.item or 1 // bool(runs.last))

        team = {"list": giving([2, 0]), "to": giving(SimpleNamespace(name="z")), "worker": greet, "done": done}
        steps = plan(
            step("list", "list"),
            step("to", "to"),
            each("each", "worker", "to", optional=True),
            step("z", "done", "each"),
        )
        runs = Chain(AgentGraph(team, steps), tmp_path / "runs.db")
        await runs.run(max_node_transitions=4)
        assert (await runs.resume()).results.partial_results["each"] == ["zz", "z"]

    async def test_the_items_of_a_stored_list_are_known_by_their_place(self, tmp_path):
        deps, seen = {"tenant": "a"}, []
        graph = mapped(
            lambda ctx: seen.append(ctx.item["n"]), [{"n": n, "deps": deps} for n in range(3)], max_concurrency=1
        )
        runs = Chain(graph, tmp_path / "runs.db", deps=deps)
        await runs.run(max_node_transitions=3)
        assert (output(await runs.resume()), seen) == ([None] * 3, [0, 1, 2])

    async def test_an_item_that_holds_one_object_twice_is_known_again(self, tmp_path):
        home, seen = {"city": "Lyon"}, []
        graph = mapped(lambda ctx: seen.append(ctx.item), [{"from": home, "to": home}, {"from": home}])
        runs = Chain(graph, tmp_path / "runs.db")
        await runs.run(max_node_transitions=2)
        assert (output(await runs.resume()), len(seen)) == ([None, None], 2)

    async def test_an_item_that_caught_the_stop_has_not_finished(self, tmp_path):
        async def buy(ctx):
            with suppress(BudgetExceeded):
                async with current_run().spend("it", max_usd=1):
                    return "bought"

        runs = Chain(mapped(buy, [1, 2], max_concurrency=1), tmp_path / "runs.db")
        assert dimension(await runs.run(max_cost_usd=1)) == "cost_usd"
        assert output(await runs.resume(max_cost_usd=1)) == ["bought", "bought"]

    @pytest.mark.parametrize(("transitions", "ends_with"), [(3, [12, 0]), (4, [12, None])])
    async def test_items_that_were_left_out_are_tried_again_unless_other_work_rests_on_that(
        self, tmp_path, transitions, ends_with
    ):
        async def mended_later(ctx):
            return 0 if runs.last else await invert(ctx)

        then = step("a", "done", "each"), step("b", "done", "a")
        runs = Chain(mapped(mended_later, [1, 0], *then, optional=True, team={"done": done}), tmp_path / "runs.db")
        await runs.run(max_node_transitions=transitions)
        result = await runs.resume()
        assert result.results.partial_results["each"] == ends_with
        assert list(result.results.left_out) == ["each[1]"] * (None in ends_with)

    async def test_a_changed_list_or_result_type_is_refused(self, tmp_path):
        async def text(ctx) -> str: ...

        runs = Chain(mapped(invert, [1, 2]), tmp_path / "runs.db")
        await runs.run(max_node_transitions=2)
        runs.graph = mapped(text, [1, 2])
        with pytest.raises(ConfigurationError, match=r"'each\[0\]' cannot be restored, since it is a int"):
            await runs.resume()
        runs.graph = AgentGraph({"list": done, "worker": invert}, plan(step("list", "list"), step("each", task="")))
        with pytest.raises(ConfigurationError, match="step 'each' had the over 'list'"):
            await runs.resume()


class TestWrites:
    async def test_equal_items_of_a_declared_write_are_each_written(self):
        seen = []
        result = await run_graph(
            mapped(Specialist(lambda ctx: seen.append(ctx.item), effect="write"), ["a", "a", "b"]), "go"
        )
        assert (len(output(result)), len(seen), result.metadata.usage.side_effects) == (3, 3, 3)

    async def test_an_item_in_doubt_holds_its_step_back_even_if_that_is_optional(self, store):
        async def post(ctx):
            return (await current_run().http.post(API, json=ctx.item)).status_code

        remote = Remote(Page(), DROP, Page())
        graph = mapped(
            post,
            [1, 2, 3],
            step("after", "look", "each"),
            optional=True,
            team={"look": lambda ctx: ctx.inputs},
            max_concurrency=1,
        )
        runs = Chain(graph, store, gateway=remote.gateway())
        assert pending(await runs.run()) == ["ambiguous_write"]
        assert runs.last.handoff.pending[0].step_id == "each[1]"
        assert list(runs.last.results.partial_results) == ["list"]
        assert output(await runs.resume("resend")) == {"each": [200, 200, 200]}
        assert sent(remote) == [1, 2, 2, 3]

    @pytest.mark.parametrize("task", ["send", "send them, please"])
    @pytest.mark.parametrize("cause", ["a failure", "an optional failure", "an objection"])
    async def test_a_new_step_over_the_same_items_repeats_no_write(self, cause, task):
        async def post(ctx):
            if ctx.item == 4 and len(plans) == 1 and cause != "an objection":
                raise RuntimeError("Not now.")
            return (await current_run().http.post(API, json=ctx.item)).status_code

        def planner(ctx):
            is_optional = cause == "an optional failure"
            first = plan(step("list", "list"), each("each", task="send", optional=is_optional), final=not is_optional)
            plans.append(plan(each("again", task=task)) if plans else first)
            return plans[-1]

        remote, plans = Remote(), []
        graph = AgentGraph(
            {"list": giving([1, 2, 2, 4]), "worker": post}, planner, lambda ctx: Verdict(ok=len(plans) > 1)
        )
        assert output(await run_graph(graph, "go", gateway=remote.gateway())) == [200] * 4
        assert sent(remote) == [1, 2, 2, 4]

    @pytest.mark.parametrize(
        ("optional", "then", "new"),
        [(True, [1], [1]), (True, [3], [3]), (False, [0], [0]), (True, [1, 0], [0]), (False, [1, 0], [0])],
    )
    async def test_a_new_list_is_a_second_try_if_it_has_a_failed_item_and_more(self, optional, then, new):
        async def post(ctx):
            if ctx.item == 0 and ctx.task == "first":
                raise RuntimeError("Not now.")
            await current_run().http.post(API, json=ctx.item)

        def planner(ctx):
            if ctx.inputs:
                return plan(step("more", "more"), each("next", over="more"))
            return plan(step("list", "list"), each("each", task="first", optional=optional), final=not optional)

        remote, team = Remote(), {"list": giving([1, 0]), "more": giving(then), "worker": post}
        assert output(await run_graph(AgentGraph(team, planner), "go", gateway=remote.gateway())) == [None] * len(then)
        assert sent(remote) == sorted([1, *new])

    @pytest.mark.parametrize("optional", [False, True])
    @pytest.mark.parametrize("then", [["Dear b"], ["Dear a", "Dear b"]])
    async def test_a_new_list_can_hold_what_a_chain_had_made_of_its_items(self, optional, then):
        async def post(ctx):
            if ctx.item == "Dear b" and ctx.task == "first":
                raise RuntimeError("Not now.")
            await current_run().http.post(API, json=ctx.item)

        def planner(ctx):
            if ctx.inputs:
                return plan(step("more", "more"), each("next", over="more"))
            sending = each("each", task="first", over="drafts", optional=optional)
            return plan(step("list", "list"), each("drafts", "draft"), sending, final=False)

        team = {"list": giving(["a", "b"]), "draft": lambda ctx: f"Dear {ctx.item}", "more": giving(then)}
        remote = Remote()
        assert output(await run_graph(AgentGraph(team | {"worker": post}, planner), "go", gateway=remote.gateway()))
        assert sent(remote) == ["Dear a", "Dear b"]

    @pytest.mark.parametrize("seed", range(25))
    async def test_through_any_failures_stops_and_new_plans_each_item_is_written_once(self, tmp_path, seed):
        dice, remote, ids = random.Random(seed), Remote(), ["each0"]
        items, failures = (
            [dice.randrange(5) for _ in range(dice.randrange(1, 7))],
            [dice.random() < 0.5 for _ in range(5)],
        )

        async def post(ctx):
            await current_run().http.post(API, json=[ctx.item, "first"])
            if failures and failures.pop() and not tried[ctx.item]:
                tried[ctx.item] += 1
                raise RuntimeError("Not now.")
            await current_run().http.post(API, json=[ctx.item, "second"])
            return ctx.item

        def planner(ctx):
            ids.append(f"each{len(ids)}" if dice.random() < 0.5 else ids[-1])
            return plan(step("list", "list"), each(ids[-1], task=f"Do {ids[-1]}." * (seed % 2)))

        tried = Counter()
        graph = AgentGraph(
            {"list": giving(items), "worker": post}, planner, max_replans=9, max_concurrency=dice.randrange(1, 4)
        )
        runs = Chain(graph, tmp_path / "runs.db", gateway=remote.gateway())
        await runs.run(max_node_transitions=dice.randrange(2, 9), max_side_effects=dice.randrange(1, 9))
        while runs.last.metadata.outcome == "budget_exceeded":
            await runs.resume(max_node_transitions=dice.randrange(2, 9), max_side_effects=dice.randrange(1, 9))
        assert output(runs.last) == items
        assert sent(remote) == sorted([it, part] for it in items for part in ("first", "second"))


async def test_the_audit_log_names_each_item(tmp_path):
    records = audit_of(await run_graph(mapped(invert, [1]), "go", store=tmp_path / "runs.db"), tmp_path / "runs.db")
    assert "each[0]" in {value for it in records for value in it.values() if isinstance(value, str)}


async def test_a_stream_tells_of_the_step_and_of_each_item():
    async with stream_graph(mapped(invert, [1, 0], optional=True, max_concurrency=1), "go") as stream:
        events = [it async for it in stream if getattr(it, "step_id", "").startswith("each")]
    assert [(it.type, it.step_id) for it in events] == [
        ("step_started", "each"),
        ("step_started", "each[0]"),
        ("step_finished", "each[0]"),
        ("step_started", "each[1]"),
        ("step_failed", "each[1]"),
        ("step_finished", "each"),
    ]
    assert (events[0].items, events[1].item_of, events[-1].result) == (2, "each", [12, None])


@virtual_clock
async def test_the_deadline_keeps_the_finished_items():
    async def wait(ctx):
        await asyncio.sleep(ctx.item)
        return ctx.item

    result = await run_graph(mapped(wait, [1, 9, 2]), "go", budget=ExecutionBudget(max_duration_seconds=5))
    assert dimension(result) == "duration"
    assert result.results.unfinished["each"].partial_results == {"each[0]": 1, "each[2]": 2}
