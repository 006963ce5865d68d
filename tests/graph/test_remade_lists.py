"""Steps whose results cannot be stored, so that a resume makes them again."""

import itertools
import json
import random
import sqlite3
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from agent_utilities import AgentGraph, Specialist, Verdict, current_run, load_run
from tests.helpers import Chain, done, each, output, plan, step
from tests.site import API, Remote

pytestmark = pytest.mark.anyio


def people(names, **more):
    return [SimpleNamespace(name=it, **more) for it in names]


class Mailer:
    """Posts each item's name, and fails once on each name in `busy`."""

    def __init__(self, busy="", answer=str):
        self.remote, self._busy, self._answer = Remote(), set(busy), answer

    async def send(self, ctx):
        name = getattr(ctx.item, "name", ctx.item)
        if name in self._busy:
            self._busy.remove(name)
            raise RuntimeError("Not now.")
        await current_run().http.post(API, json=name)
        return self._answer(name)

    @property
    def sent(self):
        return "".join(sorted(json.loads(hit.body) for hit in self.remote.hits))


@pytest.mark.parametrize("seed", range(80))
async def test_a_second_plan_writes_each_item_once_wherever_the_run_stops(tmp_path, seed):
    dice, cause = random.Random(seed), ["all again", "the failed one", "the next page", "an objection"][seed % 4]
    optional, repeats, is_a_chain = (dice.random() < 0.5 for _ in range(3))
    mailer = Mailer("b" * (seed % 4 < 2), dice.choice([str, people]))
    then = {"the failed one": "b", "the next page": "ef"}.get(cause, "abcd")

    async def listing(ctx, names: str):
        return people(dice.sample(names, len(names)))

    def sending(n, names, **options):
        steps = [step(f"list{n}", "list").model_copy(update={"args": {"names": names}})]
        steps += [each(f"copy{n}", "copy", over=f"list{n}")] * is_a_chain
        return [*steps, each(f"sent{n}", "send", over=steps[-1].id, **options)]

    def planner(ctx):
        first = sending(0, "abcd", optional=optional)
        if not ctx.inputs:
            return plan(*first, final=cause == "an objection")
        if not ctx.feedback and cause != "the next page":
            return plan()
        return plan(*(it for it in first if repeats and it.id in ctx.inputs), *sending(1, then))

    graph = AgentGraph(
        {"list": listing, "copy": lambda ctx: ctx.item, "send": mailer.send},
        planner,
        lambda ctx: Verdict(ok=cause != "an objection" or "sent1" in ctx.inputs, feedback="Again."),
        max_concurrency=dice.choice([1, 8]),
    )
    runs = Chain(graph, tmp_path / "runs.db", gateway=mailer.remote.gateway())
    await runs.run(max_node_transitions=dice.randrange(5, 18))
    for transitions in (dice.randrange(1, 9), 50):
        if runs.last.metadata.outcome == "budget_exceeded":
            await runs.resume(max_node_transitions=transitions)
    assert (runs.last.metadata.outcome, mailer.sent) == ("ok", "abcdef" if cause == "the next page" else "abcd")


async def test_a_rejected_step_that_is_made_again_is_still_retraced_by_the_step_that_replaces_it(tmp_path):
    async def post(ctx):
        await current_run().http.post(API, json="a")
        return SimpleNamespace()

    def planner(ctx):
        return plan(step("wait", "done"), step("b", "post", "wait")) if ctx.inputs else plan(step("a", "post"))

    remote = Remote()
    graph = AgentGraph({"post": post, "done": done}, planner, lambda ctx: Verdict(ok="b" in ctx.inputs))
    runs = Chain(graph, tmp_path / "runs.db", gateway=remote.gateway())
    await runs.run(max_node_transitions=4)
    assert ((await runs.resume()).metadata.outcome, len(remote.hits)) == ("ok", 1)


@pytest.mark.parametrize(("holds", "outcome"), [(dict, "ok"), (threading.Lock, "error")])
async def test_an_item_that_other_work_has_made_up_for_stays_left_out(tmp_path, holds, outcome):
    mailer = Mailer("b")
    team = {"list": lambda ctx: people("abc", held=holds()), "send": mailer.send}
    steps = plan(
        step("list", "list"),
        each("sent", "send", optional=True),
        step("instead", "done", "sent"),
        each("end", "done", "instead", over="sent"),
        step("last", "done", "end", "list"),
    )
    team["done"] = lambda ctx: ctx.inputs["end"] if "list" in ctx.inputs else "done"
    runs = Chain(AgentGraph(team, steps), tmp_path / "runs.db", gateway=mailer.remote.gateway())
    await runs.run(max_node_transitions=5)
    result = await runs.resume()
    assert (result.metadata.outcome, mailer.sent) == (outcome, "ac")
    assert ("Not now." if outcome == "ok" else "no item known from before") in str(result.results.left_out)


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("transitions", [2, 3, 50])
async def test_a_step_whose_input_cannot_be_made_again_is_not_repeated_by_a_new_plan(tmp_path, is_mapped, transitions):
    calls, remote, told = itertools.count(), Remote(), []

    async def bill(ctx):
        await current_run().http.post(API, json="a")
        return SimpleNamespace()

    def planner(ctx):
        if billed := [it for it in ctx.inputs if it.startswith("bill")]:
            return plan(step("report", "done", *billed))
        told.append(ctx.feedback)
        listing = step(f"list{len(told)}", "list")
        id = f"bill{len(told)}"
        return plan(
            listing, each(id, "bill", over=listing.id) if is_mapped else step(id, "bill", listing.id), final=False
        )

    team = {"list": lambda ctx: people("a" * (1 // (next(calls) != 1))), "bill": bill, "done": done}
    runs = Chain(AgentGraph(team, planner), tmp_path / "runs.db", gateway=remote.gateway())
    await runs.run(max_node_transitions=4)
    if (await runs.resume(max_node_transitions=transitions)).handoff:
        await runs.resume()
    assert (runs.last.metadata.outcome, len(remote.hits)) == ("ok", 1)
    assert "Step 'bill1' did this" in told[-1]


async def test_equal_items_of_a_chain_are_each_written_once_over_many_resumes(tmp_path):
    mailer = Mailer()
    team = {"list": lambda ctx: people("bedec"), "worker": lambda ctx: ctx.item.name, "send": mailer.send}
    steps = plan(step("list", "list"), each("each"), each("sent", "send", over="each"))
    runs = Chain(AgentGraph(team, steps, max_concurrency=1), tmp_path / "runs.db", gateway=mailer.remote.gateway())
    await runs.run(max_node_transitions=3)
    await runs.resume(max_node_transitions=6)
    await runs.resume(max_side_effects=2)
    assert (output(await runs.resume()), mailer.sent) == (list("bedec"), "bcdee")


async def test_an_item_that_a_decision_changes_is_carried_through_an_earlier_plans_chain(tmp_path):
    async def ask(ctx):
        with suppress(Exception):
            if ctx.item == "b":
                await current_run().approve("Write to b?")
            return ctx.item

    async def send(ctx):
        return ctx.item and await mailer.send(ctx)

    def planner(ctx):
        first = step("list", "list"), each("each"), each("sent", "send", over="each")
        return plan(step("end", "done", "sent")) if ctx.inputs else plan(*first, final=False)

    mailer, team = Mailer(), {"list": lambda ctx: list("abc"), "worker": ask, "send": send, "done": done}
    runs = Chain(AgentGraph(team, planner), tmp_path / "runs.db", gateway=mailer.remote.gateway())
    await runs.run()
    assert ((await runs.resume("approve")).results.partial_results["sent"], mailer.sent) == (list("abc"), "abc")


async def test_the_suggested_budget_has_room_for_the_results_that_are_being_made_again(tmp_path):
    def planner(ctx):
        first = (step(f"load{it}", "load") for it in range(30))
        return plan(step("end", "done")) if ctx.inputs else plan(*first, final=False)

    runs = Chain(AgentGraph({"load": lambda ctx: people("a"), "done": done}, planner), tmp_path / "runs.db")
    await runs.run(max_node_transitions=32)
    stopped = await runs.resume(max_node_transitions=2)
    assert (await runs.resume(**dict(stopped.handoff.suggested_budget))).metadata.outcome == "ok"


async def test_an_item_with_no_value_is_never_taken_for_another(tmp_path):
    class Client:
        def __init__(self, name):
            self.name, self.lock = name, threading.Lock()

        def __repr__(self):
            return "A client"

    lists = ["ab", "ba"]
    team = {"list": lambda ctx: list(map(Client, lists.pop(0))), "worker": lambda ctx: ctx.item.name}
    runs = Chain(AgentGraph(team, plan(step("list", "list"), each("each"))), tmp_path / "runs.db")
    await runs.run(max_node_transitions=2)
    assert output(await runs.resume()) == ["b", "a"]


async def test_a_chain_keeps_its_items_when_only_one_of_two_resumes_reads_its_first_list(tmp_path):
    sent = []
    team = {
        "list": lambda ctx: people("abcdef"),
        "worker": lambda ctx: ctx.item.name,
        "send": Specialist(lambda ctx: sent.append(ctx.item), effect="write"),
        "count": lambda ctx: len(ctx.inputs["list"]) // bool(runs.last),
    }
    steps = plan(step("list", "list"), each("each"), each("sent", "send", over="each"), step("count", "count", "list"))
    runs = Chain(AgentGraph(team, steps, max_concurrency=1), tmp_path / "runs.db")
    await runs.run(max_side_effects=2)
    await runs.resume(max_side_effects=2)
    assert (output(await runs.resume())["count"], "".join(sent), runs.last.results.left_out) == (6, "abcdef", {})


async def test_rows_are_stored_so_that_their_query_is_not_run_again(store):
    tables = ["ab"]

    def query(ctx):
        with closing(sqlite3.connect(":memory:")) as database:
            database.row_factory = sqlite3.Row
            return [
                database.execute('select ? as "a ""b"";", x\'00\' as n, 2 as n', it).fetchone() for it in tables.pop()
            ]

    team = {"list": query, "worker": lambda ctx: (ctx.item['a "b";'], ctx.item[1])}
    runs = Chain(AgentGraph(team, plan(step("list", "list"), each("each"))), store)
    stopped = await load_run((await runs.run(max_node_transitions=2)).metadata.run_id, store=store)
    assert stopped.results.partial_results["list"][0] == {'a "b";': "a", "n": "AA==", "n:1": 2}
    assert output(await runs.resume()) == [("a", b"\0"), ("b", b"\0")]
