"""`write` and `once`: what has a name keeps its meaning when work is done over."""

import asyncio
import itertools
import json
import threading
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from pydantic_ai import Agent, ModelRetry, Tool

from agent_utilities import AgentGraph, ConfigurationError, NotWritten, current_run, run_graph
from tests.helpers import Chain, chain, fan, in_a_step, output, pending, plan, step, turns
from tests.site import API, DROP, REFUSE, Page, Remote

pytestmark = pytest.mark.anyio


@dataclass
class Reference:
    id: uuid.UUID
    at: datetime


def post(body, path="/orders"):
    return current_run().http.post(API + path, json=body)


def bodies(remote):
    return [json.loads(hit.body) for hit in remote.hits]


async def done_over(how, work, remote, store):
    """Run `work`, have it fail once at its end, and give what its two tries returned."""
    results = []

    async def step_or_tool(words: str = "") -> None:
        results.append(await work())
        if len(results) == 1:
            raise ModelRetry("The receipt is not ready.")

    async def worker(ctx):
        await step_or_tool()

    async def nesting(ctx):
        (await run_graph(worker, "go")).raise_for_outcome()

    def planner(ctx):
        return plan(step(f"try{len(results)}", task=f"Try {len(results)}."))

    graph = {
        "resume": worker,
        "replan": AgentGraph({"worker": worker}, planner),
        "nested": AgentGraph({"worker": nesting}, planner),
        "retry": Agent(turns(*(("step_or_tool", {"words": it}) for it in "ab")).model, tools=[step_or_tool]),
    }[how]
    runs = Chain(graph, store if how == "resume" else None, gateway=remote.gateway())
    await runs.run()
    output(await runs.resume() if how == "resume" else runs.last)
    return results


@pytest.mark.parametrize("how", ["resume", "replan", "nested", "retry"])
class TestWorkThatIsDoneOver:
    async def test_has_the_value_that_it_computed_once(self, how, store):
        async def order():
            reference = await current_run().once("reference", lambda: Reference(uuid.uuid4(), datetime.now(UTC)))
            await post(str(reference.id))
            return reference

        first, second = await done_over(how, order, remote := Remote(), store)
        assert second == first
        assert bodies(remote) == [str(first.id)]

    async def test_has_the_whole_list_that_it_had_used_up(self, how, store):
        async def drain():
            rows = await current_run().once("rows", lambda: Outbox.rows)
            while rows:
                await post(rows.pop(0))
                Outbox.rows.clear()

        class Outbox:
            rows = list("abc")  # noqa: RUF012

        await done_over(how, drain, remote := Remote(), store)
        assert bodies(remote) == list("abc")

    async def test_gets_the_answer_of_a_named_write_whose_content_has_changed(self, how, store):
        async def order():
            reference = str(uuid.uuid4())
            answer = await current_run().write("order-7", lambda: post(reference).json())
            return answer.pop("id")

        remote = Remote(Page(201, {"id": 7}))
        assert await done_over(how, order, remote, store) == [7, 7]
        assert len(remote.hits) == 1


@pytest.mark.parametrize("is_named", [True, False])
async def test_a_call_for_another_customer_between_a_failure_and_its_retry_takes_nothing_of_it(store, is_named):
    async def bill(customer: str) -> None:
        reference = await current_run().once(f"reference-{customer}", lambda: str(uuid.uuid4()))

        async def send():
            await post([customer, reference])

        await (current_run().write(reference, send) if is_named else send())
        if not failed:
            failed.append(customer)
            raise ModelRetry("The receipt is not ready.")

    failed, model = [], turns(*(("bill", {"customer": it}) for it in ("ann", "bob", "ann")))
    runs = Chain(Agent(model.model, tools=[bill]), store, gateway=(remote := Remote()).gateway())
    await runs.run()
    output(runs.last if is_named else await runs.resume("resend"))
    assert [customer for customer, _ in bodies(remote)] == ["ann", "bob"]


async def test_a_value_is_not_sent_for_another_customer_than_it_was_computed_for(store):
    async def bill(customer: str) -> None:
        reference = await current_run().once("reference", lambda: str(uuid.uuid4()))
        await current_run().write(customer, lambda: post(reference))
        if customer == "ann":
            raise ModelRetry("The receipt is not ready.")

    model = turns(*(("bill", {"customer": it}) for it in ("ann", "bob")))
    runs = Chain(Agent(model.model, tools=[bill]), store, gateway=(remote := Remote()).gateway())
    assert pending(await runs.run()) == ["ambiguous_write"]
    assert output(await runs.resume("resend")) == "answer"
    assert len(set(bodies(remote))) == 2


async def ann_then_bob(bill, store):
    """Ann's call fails after its writes. Gives the chain, stopped at Bob's call, and the server."""

    async def tool(customer: str) -> None:
        await bill(current_run(), customer)
        if customer == "ann":
            raise ModelRetry("The receipt is not ready.")

    remote = Remote(lambda hit: Page(201, {"id": len(remote.hits)}))
    model = turns(*(("tool", {"customer": it}) for it in ("ann", "bob")))
    runs = Chain(Agent(model.model, tools=[tool]), store, gateway=remote.gateway())
    assert pending(await runs.run()) == ["ambiguous_write"]
    return runs, remote


@pytest.mark.parametrize(("decision", "billed"), [("resend", ["ann", "bob"]), ("happened", ["ann"])])
async def test_a_write_that_is_named_by_another_customers_value_does_not_get_their_answer(store, decision, billed):
    async def bill(run, customer):
        reference = await run.once("reference", uuid.uuid4)
        await run.write(f"charge-{reference}", lambda: post(customer))

    runs, remote = await ann_then_bob(bill, store)
    assert output(await runs.resume(decision)) == "answer"
    assert bodies(remote) == billed


async def test_a_value_that_is_computed_from_other_data_is_not_handed_on(store):
    async def bill(run, customer):
        for row in await run.once("rows", lambda: [f"{customer}-{n}" for n in (1, 2)]):
            await run.write(row, lambda row=row: post(row))

    runs, remote = await ann_then_bob(bill, store)
    assert output(await runs.resume("resend")) == "answer"
    assert bodies(remote) == ["ann-1", "ann-2", "bob-1", "bob-2"]


async def test_nothing_is_sent_with_the_answer_or_the_values_that_another_customer_had(store):
    async def bill(run, customer):
        cart = (await post("new", "/carts")).json()["id"]
        reference = str(await run.once("reference", uuid.uuid4))
        await run.write(customer, lambda: post([cart, reference]))

    runs, remote = await ann_then_bob(bill, store)
    [review] = runs.last.handoff.pending
    output(await runs.resume({review.id: "resend"} | {it.id: "resend" for it in review.earlier if it.was_answered}))
    _, (anns_cart, anns_reference), _, (bobs_cart, bobs_reference) = bodies(remote)
    assert anns_cart == 1
    assert bobs_cart == 3
    assert anns_reference != bobs_reference


@pytest.mark.parametrize("is_named", [True, False])
async def test_of_two_calls_that_were_lent_one_value_only_the_one_that_repeats_the_work_keeps_it(store, is_named):
    async def bill(customer: str, note: str) -> None:
        body = [customer, str(await current_run().once("reference", uuid.uuid4))]
        await (current_run().write(customer, lambda: post(body)) if is_named else post(body))
        if not note:
            raise ModelRetry("The receipt is not ready.")

    again = [("bill", {"customer": it, "note": "now"}) for it in ("ann", "bob")]
    model, remote = turns(("bill", {"customer": "ann", "note": ""}), again), Remote()
    runs = Chain(Agent(model.model, tools=[bill]), store, gateway=remote.gateway())
    assert pending(await runs.run()) == ["ambiguous_write"]
    output(await runs.resume("resend"))
    customers, references = zip(*bodies(remote), strict=True)
    assert customers == ("ann", "bob")
    assert len(set(references)) == 2


async def test_a_call_that_is_reworded_twice_is_known_by_a_write_that_both_tries_before_it_had():
    async def bill(note: str) -> None:
        run = current_run()
        reference = await run.once("reference", uuid.uuid4)
        await run.write("order", lambda: post(str(reference)))
        row = outbox.pop(0)
        await run.write(row, lambda: post(row))
        if outbox:
            raise ModelRetry("There is more.")

    outbox, remote = list("abc"), Remote()
    agent = Agent(turns(*(("bill", {"note": it}) for it in "123")).model, tools=[bill], retries=3)
    output(await run_graph(agent, "go", gateway=remote.gateway()))
    assert bodies(remote)[1:] == list("abc")


async def test_a_reworded_call_is_known_by_a_named_write_that_was_refused():
    async def bill(note: str) -> None:
        run = current_run()
        reference = str(await run.once("reference", uuid.uuid4))
        for row in outbox[:]:
            if (await run.write(row, lambda row=row: post([row, reference]))).is_error:
                raise ModelRetry("Try again.")
            outbox.remove(row)

    outbox, remote, model = list("ab"), Remote(Page(), Page(429), Page()), turns(*(("bill", {"note": n}) for n in "xy"))
    output(await run_graph(Agent(model.model, tools=[bill]), "go", gateway=remote.gateway()))
    rows, references = zip(*bodies(remote), strict=True)
    assert rows == tuple("abb")
    assert len(set(references)) == 1


async def test_a_value_belongs_to_its_own_work_and_is_computed_once_there():
    numbers = itertools.count()

    async def worker(ctx):
        return set(await asyncio.gather(*(current_run().once("id", lambda: next(numbers)) for _ in range(3))))

    def in_a_thread(ctx):
        return {current_run().once("id", lambda: next(numbers)) for _ in range(3)}

    for work, expected in ((worker, [{0}, {1}]), (in_a_thread, [{2}, {3}])):
        results = (await run_graph(fan(work, 2), "go")).results.partial_results
        assert sorted(results.values(), key=min) == expected


async def test_a_value_that_cannot_be_stored_is_refused_by_name_before_anything_is_sent():
    async def work(run):
        await run.once("session", lambda: {"lock": threading.Lock()})
        await post("a")

    result = await in_a_step(work, (remote := Remote()).gateway())
    assert type(result.exception) is ConfigurationError
    assert "once('session')" in result.error
    assert remote.hits == []


async def test_a_value_that_is_computed_from_itself_is_refused_by_name():
    result = await in_a_step(lambda run: run.once("id", lambda: run.once("id", uuid.uuid4)))
    assert "once('id') is called inside its own compute" in result.error


async def test_a_thread_that_was_cut_off_makes_no_named_write():
    paid, has_ended = [], threading.Event()

    def pay() -> None:
        try:
            may_go_on.wait(10)
            current_run().write("pay", lambda: paid.append(1))
        finally:
            has_ended.set()

    async def wait() -> None:
        may_go_on.set()
        await asyncio.to_thread(has_ended.wait, 10)

    may_go_on = threading.Event()
    output(await run_graph(Agent(turns(("pay", {}), ("wait", {})).model, tools=[Tool(pay, timeout=0.1), wait]), "go"))
    assert paid == []


class TestOneNameForTwoWrites:
    async def refused(self, graph):
        result = await run_graph(graph, "go", gateway=(remote := Remote()).gateway())
        assert "ConfigurationError: The name 'order-7' is used for" in result.error
        return bodies(remote)

    async def test_is_refused_in_a_loop(self):
        def work(ctx):
            for row in ({"sku": "a"}, {"sku": "b"}):
                current_run().write("order-7", lambda: post(row))  # noqa: B023

        assert await self.refused(work) == [{"sku": "a"}]

    async def test_is_refused_when_the_data_is_changed_in_place(self):
        def work(ctx):
            row = {}
            for row["sku"] in "ab":
                current_run().write("order-7", lambda: post(row))

        assert await self.refused(work) == [{"sku": "a"}]

    async def test_is_refused_when_an_object_is_changed_in_place(self):
        def work(ctx):
            row = SimpleNamespace()
            for row.sku in "ab":
                current_run().write("order-7", lambda: post(row.sku))

        assert await self.refused(work) == ["a"]

    async def test_is_refused_when_nested_data_is_changed_in_place(self):
        def work(ctx):
            order = {"item": {}}
            for order["item"]["sku"] in "ab":
                current_run().write("order-7", lambda: post(order))

        assert await self.refused(work) == [{"item": {"sku": "a"}}]

    async def test_is_refused_when_a_large_batch_is_refilled(self):
        def work(ctx):
            batch = []
            for sku in "ab":
                batch[:] = [[sku] * 20 for _ in range(200)]
                current_run().write("order-7", lambda: post(batch[0][0]))

        assert await self.refused(work) == ["a"]

    async def test_is_refused_among_the_steps_of_one_plan(self):
        async def order(ctx):
            await current_run().write("order-7", lambda: post(ctx.task))

        graph = AgentGraph({"worker": order}, plan(step("a", task="a"), step("b", "worker", "a", task="b")))
        assert await self.refused(graph) == ["a"]

    async def test_is_refused_among_the_calls_of_one_turn(self):
        async def order(sku: str) -> None:
            await current_run().write("order-7", lambda: post(sku))

        model = turns([("order", {"sku": it}) for it in "ab"])
        assert await self.refused(Agent(model.model, tools=[Tool(order, sequential=True)])) == ["a"]

    async def test_is_refused_among_the_calls_in_the_steps_of_one_plan(self):
        async def order() -> None:
            sku = skus.pop(0)
            await current_run().write("order-7", lambda: post(sku))

        skus, agent = list("ab"), Agent(turns(("order", {})).model, tools=[order])
        graph = AgentGraph({"worker": agent}, plan(step("a"), step("b", "worker", "a")))
        assert await self.refused(graph) == ["a"]

    async def test_is_refused_if_the_senders_object_also_holds_a_client(self):
        class Order:
            def __init__(self, sku):
                self.sku, self.http = sku, current_run().http

            async def send(self):
                await self.http.post(API, json=self.sku)

        async def work(ctx):
            for sku in "ab":
                await current_run().write("order-7", Order(sku).send)

        assert await self.refused(work) == ["a"]

    async def test_stays_refused_in_a_new_plan_and_in_a_resume(self, store):
        async def order(ctx):
            await current_run().write("order-7", lambda: post(ctx.task))

        async def planner(ctx):
            return plan(*(step(it, task=it) for it in "ab" if it not in ctx.inputs))

        runs = Chain(AgentGraph({"worker": order}, planner), store, gateway=(remote := Remote()).gateway())
        for result in (await runs.run(), await runs.resume()):
            assert "'order-7' is used for two different writes" in result.error
        assert bodies(remote) == ["a"]

    async def test_is_not_what_steps_that_share_a_write_have(self):
        async def prepare(ctx):
            await current_run().write("bucket", lambda: post("bucket"))

        output(await run_graph(fan(prepare, 3), "go", gateway=(remote := Remote()).gateway()))
        assert bodies(remote) == ["bucket"]

    async def test_is_not_what_a_sender_that_keeps_a_log_has(self):
        def work(ctx):
            sent = []
            for _ in range(2):
                current_run().write("order-7", lambda: sent.append(1))
            return sent

        assert output(await run_graph(work, "go")) == [1]

    async def test_is_refused_for_methods_of_two_objects(self):
        class Customer:
            def __init__(self, name):
                self.name = name

            def charge(self):
                post(self.name)

        def work(ctx):
            return [current_run().write("order-7", Customer(it).charge) for it in "ab"]

        assert await self.refused(work) == ["a"]

    async def test_is_refused_across_steps(self):
        def order(ctx):
            current_run().write("order-7", lambda: post("a", "/orders"))

        def refund(ctx):
            current_run().write("order-7", lambda: post("a", "/refunds"))

        assert await self.refused(chain(order=order, refund=refund)) == ["a"]

    async def test_is_refused_inside_itself(self):
        def send():
            current_run().write("order-7", send)

        assert await self.refused(lambda ctx: send()) == []

    async def test_is_not_what_a_sender_written_twice_is(self):
        def work(ctx):
            first = current_run().write("order-7", lambda: post("a").text)
            return first, current_run().write("order-7", lambda: post("a").text)

        result = await run_graph(work, "go", gateway=(remote := Remote()).gateway())
        assert output(result) == ("ok", "ok")
        assert bodies(remote) == ["a"]

    async def test_is_not_what_a_corrected_write_is(self):
        def work(ctx):
            return [current_run().write("order-7", lambda usd=usd: post(usd)).status_code for usd in (0, 5)]

        result = await run_graph(work, "go", gateway=Remote(Page(422), Page(201)).gateway())
        assert output(result) == [422, 201]


@pytest.mark.parametrize("first", [Page(429), REFUSE, "a cap"])
async def test_a_sender_whose_request_was_refused_goes_again_with_no_review(store, first):
    def work(ctx):
        return current_run().write("order-7", lambda: post("a").raise_for_status().status_code)

    remote = Remote(*([] if first == "a cap" else [first]), Page(201))
    runs = Chain(work, store, gateway=remote.gateway())
    stopped = await runs.run(max_external_attempts=0 if first == "a cap" else 1)
    assert stopped.handoff.pending == []
    assert output(await runs.resume()) == 201


@pytest.mark.parametrize(
    ("error", "outcome", "calls"), [(NotWritten("no"), "ok", 2), (OSError("no"), "needs_review", 1)]
)
async def test_a_sender_with_its_own_client_goes_again_only_if_it_says_that_nothing_happened(
    store, error, outcome, calls
):
    made = []

    def send():
        made.append(1)
        if len(made) == 1:
            raise error

    runs = Chain(lambda ctx: current_run().write("order-7", send, lookup=lambda name: None), store)
    await runs.run()
    assert (await runs.resume()).metadata.outcome == outcome
    assert len(made) == calls


async def test_one_decision_settles_a_named_write_whose_content_changes(store):
    def work(ctx):
        return current_run().write("order-7", lambda: post(str(uuid.uuid4())).json())

    runs = Chain(work, store, gateway=(remote := Remote(DROP)).gateway())
    assert pending(await runs.run()) == ["ambiguous_write"]
    assert output(await runs.resume(("happened", {"id": 7}))) == {"id": 7}
    assert len(remote.hits) == 1
