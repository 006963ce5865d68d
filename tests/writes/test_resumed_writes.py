"""A resumed run writes nothing twice, and asks a person where it cannot tell."""

import asyncio
import itertools
import json
from contextlib import suppress
from dataclasses import make_dataclass
from decimal import Decimal

import httpx2
import pytest
from pydantic_ai import Agent, ModelRetry, Tool

from agent_utilities import (
    AgentGraph,
    AmbiguousWrite,
    ApprovalRefused,
    BudgetExceeded,
    ConfigurationError,
    Gateway,
    Specialist,
    Verdict,
    current_run,
    gateway_tools,
    run_graph,
)
from tests.helpers import Chain, attempts, chain, dimension, done, output, pending, plan, statuses, step, turns
from tests.site import API, DROP, HANG, Page, Remote

pytestmark = pytest.mark.anyio


def numbered(*first):
    """A server that answers each request with its number, after the given pages."""
    remote = Remote(*first, lambda hit: Page(201, {"id": len(remote.hits)}))
    return remote


def bodies(remote):
    return [json.loads(hit.body) for hit in remote.hits if hit.method != "GET"]


async def post(body, path="/invoices", **options):
    return (await current_run().http.post(API + path, json=body, **options)).raise_for_status().json().get("id")


async def invoice(customer: str) -> int | None:
    return await post(customer)


def invoices(*customers):
    return turns(*(("invoice", {"customer": it}) for it in customers))


class TestAStepThatStartsAgain:
    async def test_gets_the_answers_of_the_writes_that_it_had_made(self, store):
        async def bill(ctx):
            return [await post(it) for it in "abcd"]

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        assert dimension(await runs.run(max_side_effects=1)) == "side_effects"
        await runs.resume(max_side_effects=2)
        result = await runs.resume(max_side_effects=1)
        assert output(result) == [1, 2, 3, 4]
        assert bodies(remote) == list("abcd")
        assert attempts(result) == ["replayed"] * 3 + [201]

    async def test_in_a_thread_too(self, store):
        def bill(ctx):
            return [current_run().http.post(API, json=it).json()["id"] for it in "ab"]

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=1)
        assert output(await runs.resume()) == [1, 2]
        assert bodies(remote) == ["a", "b"]

    async def test_may_come_to_them_in_another_order(self, store):
        delays = [{"a": 0, "b": 0.2}, {"a": 0.2, "b": 0}]

        async def later(customer, seconds):
            await asyncio.sleep(seconds)
            return await post(customer)

        async def bill(ctx):
            return await asyncio.gather(*itertools.starmap(later, delays.pop(0).items()))

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=1)
        assert output(await runs.resume()) == [1, 2]
        assert bodies(remote) == ["a", "b"]

    @pytest.mark.parametrize(
        "varied",
        [
            lambda n: {"body": n},
            lambda n: {"body": "a", "headers": {"Idempotency-Key": str(n)}},
            lambda n: {"body": "a", "path": f"/reports/2026-12-{n}"},
            lambda n: {"body": "a", "path": f"/uploads/{'abcde'[n]}.csv"},
        ],
        ids=["body", "key", "path", "name"],
    )
    async def test_is_held_back_if_it_writes_something_else_there(self, store, varied):
        days = itertools.count(1)

        async def bill(ctx):
            return await post(**varied(next(days))), await post("sent", "/mail")

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=1)
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert "has not made write-1" in runs.last.error
        assert len(remote.hits) == 1
        assert [it.id for it in runs.last.handoff.completed] == ["write-1"]
        assert output(await runs.resume("happened")) == (1, 2)
        assert len(remote.hits) == 2

    async def test_a_write_that_was_held_back_stays_so_until_it_is_sent_by_decision(self, store):
        days = itertools.count(1)

        async def bill(ctx):
            return await post(next(days)), await post("sent", "/mail")

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=1)
        for _ in range(2):
            held_back = await runs.resume()
            assert [it.id for it in held_back.handoff.pending] == ["write-2"]
        assert output(await runs.resume("resend")) == (2, 3)
        assert bodies(remote) == [1, 4, "sent"]

    @pytest.mark.parametrize(("decision", "sent"), [("resend", "acb"), ("skip", "ab")])
    async def test_still_replays_the_old_write_after_deciding_on_one_that_came_first(self, store, decision, sent):
        orders = ["abc", "cab", "cab"]

        async def bill(ctx):
            return [await post(it) for it in orders.pop(0)]

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=1)
        await runs.resume()
        output(await runs.resume({"write-1": "happened", "write-2": decision}))
        assert "".join(bodies(remote)) == sent

    @pytest.mark.parametrize("first_page", [Page(201, {}), DROP])
    async def test_that_drains_a_queue_needs_one_review_and_loses_nothing(self, store, first_page):
        async def drain(ctx):
            for item in [it for it in "abcde" if it not in bodies(remote)]:
                await post(item)

        remote = numbered(first_page)
        runs = Chain(drain, store, gateway=remote.gateway())
        await runs.run(max_side_effects=2)
        assert pending(await runs.resume("happened" if first_page is DROP else None)) == ["ambiguous_write"]
        output(await runs.resume("resend"))
        assert bodies(remote) == list("abcde")

    async def test_asks_for_an_answer_that_could_not_be_stored(self, store):
        charges = []

        async def bill(ctx):
            await current_run().write("charge", lambda: charges.append(1) or object())
            return await post("a"), await post("b")

        runs = Chain(bill, store, gateway=numbered().gateway())
        await runs.run(max_side_effects=2)
        assert pending(await runs.resume()) == ["ambiguous_write"]
        await runs.resume("happened", max_side_effects=0)
        assert output(await runs.resume()) == (1, 2)
        assert charges == [1]

    @pytest.mark.parametrize("cap", [1, 3])
    @pytest.mark.parametrize(("keeps_its_place", "decision"), [(True, "resend"), (False, "happened")])
    async def test_with_equal_writes_needs_one_review_and_loses_nothing(self, store, cap, keeps_its_place, decision):
        async def drain(ctx):
            for _ in range(5 - keeps_its_place * len(remote.hits)):
                await post("one unit")

        remote = numbered()
        runs = Chain(drain, store, gateway=remote.gateway())
        await runs.run(max_side_effects=cap)
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert len(remote.hits) == cap
        assert output(await runs.resume(decision)) is None
        assert len(remote.hits) == 5

    async def test_ends_without_an_old_write_only_by_decision(self, store):
        async def bill(ctx):
            if not remote.hits:
                await post("a")
                raise RuntimeError("no such table")

        remote = numbered()
        runs = Chain(chain(bill=bill, after=done), store, gateway=remote.gateway())
        await runs.run()
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert runs.last.results.partial_results == {}
        assert output(await runs.resume("skip")) == "done"
        assert bodies(remote) == ["a"]

    @pytest.mark.parametrize("how", ["plain", "named", "nested"])
    async def test_that_fails_on_a_stored_answer_can_have_the_write_sent_again(self, store, how):
        async def send(ctx=None):
            return (await current_run().http.post(f"{API}/chat", json="hi")).json()["ok"]

        async def notify(ctx):
            await post("bill")
            if how == "nested":
                assert (await run_graph(send, "go")).results.output
            else:
                assert await (send() if how == "plain" else current_run().write("hi", send))

        remote = Remote(Page(201, {}), Page(body={"ok": False}), Page(body={"ok": True}))
        runs = Chain(notify, store, gateway=remote.gateway())
        assert pending(await runs.run(), "error") == []
        bill, chat = (await runs.resume()).handoff.pending
        assert output(await runs.resume({chat.id: "resend"})) is None
        assert bill.details == "bill"
        assert bodies(remote) == ["bill", "hi", "hi"]

    async def test_that_is_rejected_on_a_stored_answer_can_have_the_write_sent_again(self, store):
        async def notify(ctx):
            return (await current_run().http.post(API)).json()["ok"]

        def planner(ctx):
            return plan(step(f"try{len(ctx.inputs)}"))

        remote = Remote(Page(body={"ok": False}), Page(body={"ok": True}))
        runs = Chain(
            AgentGraph({"worker": notify}, planner, lambda ctx: Verdict(ok=ctx.output)), store, gateway=remote.gateway()
        )
        assert pending(await runs.run(), "unverified") == []
        assert len(remote.hits) == 1
        assert output(await runs.resume({"write-1": "resend"})) is True
        assert len(remote.hits) == 2

    async def test_that_fails_on_a_skipped_writes_stand_in_can_have_it_sent_after_all(self, store):
        async def bill(ctx):
            return (await current_run().http.post(API)).json()["id"]

        runs = Chain(bill, store, gateway=numbered(DROP).gateway())
        await runs.run()
        assert pending(await runs.resume("skip"), "error") == ["ambiguous_write"]
        assert output(await runs.resume("resend")) == 2

    async def test_needs_a_decision_for_each_write_that_changes_and_keeps_them_all(self, store):
        days = itertools.count()

        async def bill(ctx):
            return [await post([it, next(days)]) for it in "abc"]

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=2)
        await runs.resume()
        assert pending(await runs.resume("happened")) == ["ambiguous_write"]
        assert output(await runs.resume("happened")) == [1, 2, 3]
        assert [customer for customer, _ in bodies(remote)] == list("abc")

    @pytest.mark.parametrize("decision", [None, "skip"])
    async def test_checks_on_a_job_that_it_had_stopped_polling(self, store, decision):
        async def export(ctx):
            job = await post("all", "/jobs")
            with suppress(httpx2.HTTPError):
                return (await current_run().poll(f"{API}/jobs/{job}", operation="job-7", until=lambda it: True)).text

        remote = Remote(Page(201, {"id": 7}), Page(403), Page(body=b"done"))
        runs = Chain(export, store, gateway=remote.gateway())
        assert pending(await runs.run()) == ["job"]
        assert output(await runs.resume(decision)) == (None if decision else "done")
        assert bodies(remote) == ["all"]

    async def test_goes_on_inside_an_operation_that_caught_a_stop(self, store):
        async def inner():
            return await post("a")

        async def send():
            await current_run().write("inner", inner)
            with suppress(BudgetExceeded):
                await post("b")

        async def bill(ctx):
            await current_run().write("outer", send)
            return await current_run().write("last", lambda: current_run().http.post(API, json="c").json()["id"])

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=1)
        await runs.resume(max_side_effects=1)
        assert output(await runs.resume()) == 3
        assert bodies(remote) == list("abc")

    async def test_finds_what_a_block_was_charged_by_its_write(self, store):
        orders = ["ab", "ba"]

        async def buy(ctx):
            for name in orders.pop(0):
                async with current_run().spend("it", max_usd=4) as hold:
                    await post(name)
                    hold.settle({"a": 1, "b": 3}[name])
            await current_run().approve("Go on")

        runs = Chain(buy, store, gateway=numbered().gateway())
        await runs.run()
        assert (await runs.resume("approve")).metadata.total_usage.cost_usd == 4

    async def test_tries_again_what_had_failed_or_was_refused_without_review(self, store):
        async def bill(ctx):
            for customer in "abcde":
                with suppress(httpx2.HTTPStatusError, ApprovalRefused):
                    await post(customer)

        remote = numbered(Page(201, {}), Page(201, {}), Page(429))
        gateway = remote.gateway(approve=[API], approver=lambda request: request.details != "b")
        runs = Chain(bill, store, gateway=gateway)
        await runs.run(max_side_effects=3)
        output(await runs.resume())
        assert bodies(remote) == list("acdde")

    async def test_does_not_replay_what_it_had_undone(self, store):
        async def bill(ctx):
            await post("order")
            try:
                await post("payment", "/payments")
            except httpx2.HTTPStatusError:
                await post("order", "/cancellations")
                raise

        remote = numbered(Page(201, {}), Page(402))
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run()
        assert pending(await runs.resume()) == ["ambiguous_write"]
        output(await runs.resume({"write-1": "resend", "write-4": "resend"}))
        assert bodies(remote) == ["order", "payment", "order", "order", "payment"]

    async def test_gets_an_operations_result_without_calling_it(self, store):
        sent = []

        async def send():
            sent.append(await post("a"))
            return {"at": Decimal(len(sent))}

        async def bill(ctx):
            return await current_run().write("order-7", send), await post("b")

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_side_effects=1)
        assert output(await runs.resume()) == ({"at": Decimal(1)}, 2)
        assert sent == [1]

    async def test_is_not_charged_again_for_a_block_whose_write_is_replayed(self, store):
        async def build(ctx):
            for name in "ab":
                async with current_run().spend("build", max_usd=4) as hold:
                    await post(name)
                    hold.settle(3)

        runs = Chain(build, store, gateway=numbered().gateway())
        await runs.run(max_cost_usd=5)
        metadata = (await runs.resume()).metadata
        assert metadata.outcome == "ok"
        assert metadata.usage.cost_usd == 3
        assert metadata.total_usage.cost_usd == 6

    @pytest.mark.parametrize("calls_back", [False, True])
    async def test_checks_its_job_and_does_not_submit_it_again(self, store, calls_back):
        async def export(ctx):
            job = await post("all", "/jobs")
            options = {"until": lambda it: it.text == "done", "interval": 0, "max_checks": 1, "calls_back": calls_back}
            return (await current_run().poll(f"{API}/jobs/{job}", operation=str(job), **options)).text

        remote = Remote(Page(201, {"id": 7}), Page(body=b"running"), Page(body=b"running"), Page(body=b"done"))
        runs = Chain(export, store, gateway=remote.gateway())
        for result in (await runs.run(), await runs.resume()):
            assert pending(result, "needs_review" if calls_back else "budget_exceeded") == ["job"]
        assert output(await runs.resume()) == "done"
        assert remote.seen == ["POST /jobs", *["GET /jobs/7"] * 3]

    @pytest.mark.parametrize("caps", [{"max_duration_seconds": 1}, {"max_cost_usd": 0}], ids=["cut off", "denied"])
    @pytest.mark.parametrize(
        ("decision", "deploys", "result"),
        [("resend", 2, "v2"), ("happened", 1, None), (("happened", "v1"), 1, "v1"), ("skip", 1, None)],
    )
    async def test_needs_review_if_it_is_declared_a_write(self, store, caps, decision, deploys, result):
        started = []

        async def deploy(ctx):
            started.append(1)
            async with current_run().spend("it", max_usd=1):
                await asyncio.sleep(60 if len(started) == 1 else 0)
            return f"v{len(started)}"

        runs = Chain(chain(deploy=Specialist(deploy, effect="write")), store)
        assert pending(await runs.run(**caps), "budget_exceeded") == ["ambiguous_write"]
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert output(await runs.resume(decision)) == result
        assert len(started) == deploys

    async def test_a_new_plan_does_not_repeat_the_writes_of_the_run_before(self, store):
        async def bill(ctx):
            return await post("a")

        def planner(ctx):
            return plan(step("again" if ctx.inputs else "first"))

        remote = numbered()
        graph = AgentGraph({"worker": bill}, planner, lambda ctx: Verdict(ok="again" in ctx.inputs))
        for starts in (2, 3, 4):
            runs, remote.hits = Chain(graph, store, gateway=remote.gateway()), []
            await runs.run(max_node_transitions=starts)
            assert output(await runs.resume()) == 1
            assert bodies(remote) == ["a"]


class TestAnAmbiguousWrite:
    @pytest.mark.parametrize(
        ("decision", "sent", "id"),
        [
            ("resend", "aab", 2),
            ("happened", "ab", None),
            ("skip", "ab", None),
            (("happened", {"id": 9}), "ab", 9),
            (("happened", httpx2.Response(201, json={"id": 8})), "ab", 8),
        ],
    )
    async def test_is_settled_by_a_decision_and_otherwise_stays_pending(self, store, decision, sent, id):
        async def bill(ctx):
            return await post("a"), await post("b")

        remote = numbered(DROP)
        runs = Chain(bill, store, gateway=remote.gateway())
        first = await runs.run()
        assert (await runs.resume()).handoff.pending == first.handoff.pending
        await runs.resume(decision, max_node_transitions=0)
        first_id, _ = output(await runs.resume())
        assert first_id == id
        assert "".join(bodies(remote)) == sent

    async def test_that_is_sent_again_with_a_new_body_uses_up_its_decision(self, store):
        days, remote = itertools.count(1), numbered(DROP)

        async def bill(ctx):
            return await post(next(days)), await post("sent", "/mail")

        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run()
        await runs.resume("resend", max_side_effects=1)
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert bodies(remote) == [1, 2]

    @pytest.mark.parametrize("kind", ["step", "operation"])
    async def test_keeps_the_declared_write_around_it_from_starting_again(self, store, kind):
        charges = []

        async def charge(*_):
            charges.append(1)
            return await post("receipt")

        worker = Specialist(charge, effect="write") if kind == "step" else lambda ctx: current_run().write("o", charge)
        runs = Chain(chain(charge=worker), store, gateway=numbered(DROP).gateway())
        *outer, inner = (await runs.run()).handoff.pending
        assert len(outer) == (kind == "step")
        await runs.resume({it.id: "resend" for it in outer})
        assert (await runs.resume()).handoff.pending == [inner]
        assert charges == [1]
        assert output(await runs.resume("resend")) == 2
        assert charges == [1, 1]

    @pytest.mark.parametrize("decision", ["happened", "skip"])
    async def test_is_settled_for_its_own_step_alone(self, store, decision):
        remote = numbered(DROP)
        runs = Chain(chain(a=lambda ctx: post("x"), b=lambda ctx: post("x")), store, gateway=remote.gateway())
        await runs.run()
        await runs.resume(decision, max_node_transitions=1)
        assert output(await runs.resume()) == 2

    @pytest.mark.parametrize("nested", [False, True])
    async def test_reopens_a_step_that_has_a_use_for_the_decision(self, store, nested):
        async def bill(ctx):
            if nested:
                return (await run_graph(lambda ctx: post("a"), "go")).metadata.outcome
            with suppress(AmbiguousWrite):
                return await post("a")

        remote = numbered(DROP)
        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run()
        result = await runs.resume("happened" if nested else ("happened", {"id": "ok"}))
        assert output(result) == "ok"
        assert len(remote.hits) == 1

    async def test_lets_a_model_send_what_it_had_blocked(self, store):
        remote = numbered(DROP)
        model = turns(*(("http_request", {"method": "POST", "url": API, "json": it}) for it in "abc"))
        runs = Chain(Agent(model.model, toolsets=[gateway_tools()]), store, gateway=remote.gateway())
        await runs.run()
        assert output(await runs.resume("happened")) == "answer"
        assert bodies(remote) == list("abc")

    async def test_that_is_sent_again_and_lost_again_needs_a_new_decision(self, store):
        remote = numbered(DROP, DROP)
        runs = Chain(lambda ctx: post("a"), store, gateway=remote.gateway())
        await runs.run()
        result = await runs.resume("resend")
        assert [it.id for it in result.handoff.pending] == ["write-2"]
        with pytest.raises(ConfigurationError, match=r"'write-1' is not a pending .* Those that are: write-2"):
            await runs.resume({"write-1": "resend"})
        with pytest.raises(ConfigurationError, match="must be 'happened' or 'resend' or 'skip', not 'approve'"):
            await runs.resume("approve")
        assert len(remote.hits) == 2

    @pytest.mark.parametrize(("decision", "sent"), [("resend", "aab"), ("happened", "ab"), ("skip", "ab")])
    async def test_that_a_step_finished_without_takes_it_back_to_what_it_left_out(self, store, decision, sent):
        started = []

        async def bill(ctx):
            started.append(1)
            with suppress(AmbiguousWrite):
                await post("a")
                await post("b")

        remote = numbered(DROP)
        runs = Chain(chain(bill=bill, after=done), store, gateway=remote.gateway())
        assert pending(await runs.run()) == ["ambiguous_write"]
        result = await runs.resume(decision)
        assert output(result) == "done"
        assert "".join(bodies(remote)) == sent
        assert len(started) == 2
        assert "after" not in result.metadata.usage_by_step

    @pytest.mark.parametrize(("decision", "sent"), [("resend", "abbc"), ("happened", "abc")])
    async def test_that_an_agent_went_on_from_takes_it_back(self, store, decision, sent):
        remote, model = numbered(Page(201, {}), DROP), invoices(*"abc")
        runs = Chain(Agent(model.model, tools=[invoice]), store, gateway=remote.gateway())
        assert pending(await runs.run()) == ["ambiguous_write"]
        assert output(await runs.resume(decision)) == "answer"
        assert "".join(bodies(remote)) == sent
        assert len(model.requests) == 6

    @pytest.mark.parametrize("effect", [None, "write"])
    async def test_takes_an_agent_back_without_repeating_its_later_calls(self, store, effect):
        mailed = []

        async def mail() -> None:
            mailed.append(1)

        remote, model = numbered(DROP), turns(("invoice", {"customer": "a"}), ("mail", {}))
        agent = Agent(model.model, tools=[invoice, mail])
        runs = Chain(chain(bill=Specialist(agent, effect=effect)), store, gateway=remote.gateway())
        await runs.run()
        assert statuses(await runs.resume("resend")) == ["ok", "replayed"]
        assert len(remote.hits) == 2
        assert mailed == [1]

    @pytest.mark.parametrize("stops_again", [False, True])
    async def test_takes_an_agent_back_and_lets_the_call_go_on_to_new_writes(self, store, stops_again):
        async def invoice(customer: str) -> None:
            for letter in customer:
                await post(letter)

        remote = numbered(DROP)
        runs = Chain(Agent(invoices("ab", "c").model, tools=[invoice]), store, gateway=remote.gateway())
        await runs.run()
        await runs.resume("resend", max_tool_calls=1 if stops_again else None)
        assert output(await runs.resume()) == "answer"
        assert bodies(remote) == list("aabc")

    async def test_takes_back_an_agent_inside_an_operation_that_has_been_replayed(self, store):
        model = invoices("a")

        async def send():
            return (await Agent(model.model, tools=[invoice]).run("go")).all_messages()[2].parts[0].content

        async def bill(ctx):
            got = await current_run().write("o", send)
            await current_run().approve("Go on")
            return got

        runs = Chain(bill, store, gateway=numbered(DROP).gateway())
        await runs.run()
        await runs.resume({"approval-1": "approve"})
        assert output(await runs.resume(("happened", {"id": 41}))) == 41

    async def test_takes_an_agent_back_without_losing_a_later_approval(self, store):
        remote = numbered(DROP)
        model = turns(("invoice", {"customer": "a"}), ("careful", {"customer": "b"}))
        agent = Agent(model.model, tools=[invoice, Tool(invoice, name="careful", requires_approval=True)])
        runs = Chain(agent, store, gateway=remote.gateway())
        await runs.run()
        result = await runs.resume({"write-1": "resend"})
        assert [it.id for it in result.handoff.pending] == ["approval-1"]
        assert output(await runs.resume("approve")) == "answer"
        assert bodies(remote) == list("aab")

    async def test_can_be_decided_on_as_it_is_listed(self, store):
        async def bill(ctx):
            async def send():
                return await post("a")

            if not remote.hits:
                tasks.append(asyncio.create_task(current_run().write("o", send)))
                await asyncio.sleep(0.2)
                raise KeyError

        remote, tasks = numbered(HANG), []
        runs = Chain(bill, store, gateway=remote.gateway())
        first = await runs.run(max_duration_seconds=1)
        output(await runs.resume({it.id: "skip" for it in first.handoff.pending}))
        tasks[0].cancel()

    async def test_halts_a_resumed_agent_until_it_is_settled(self, store):
        remote, model = numbered(DROP), invoices("a")
        runs = Chain(Agent(model.model, tools=[invoice]), store, gateway=remote.gateway())
        await runs.run(max_model_requests=1)
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert len(model.requests) == 1
        assert output(await runs.resume(("happened", {"id": 41}))) == "answer"
        assert len(remote.hits) == 1
        assert "41" in model.shown()

    async def test_still_bars_a_later_call_that_makes_a_new_body(self, store):
        days = itertools.count()

        async def invoice(customer: str) -> int:
            return await post([customer, next(days)])

        remote = numbered(DROP)
        runs = Chain(Agent(invoices(*"aba").model, tools=[invoice]), store, gateway=remote.gateway())
        await runs.run(max_model_requests=2)
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert bodies(remote) == [["a", 0]]

    @pytest.mark.parametrize(("found", "posts"), [(Page(200, {"id": 7}), 1), (Page(404), 2)])
    async def test_is_settled_by_its_lookup_once_that_works(self, store, found, posts):
        async def bill(ctx):
            run = current_run()
            answer = await run.write(
                "o", lambda: run.http_sync.post(API, json=1), lookup=lambda id: run.http.get(f"{API}/{id}")
            )
            await run.approve("Go on")
            return answer.json()

        remote = Remote(DROP, Page(500), found, Page(201, {"id": 7}))
        runs = Chain(bill, store, gateway=remote.gateway())
        assert pending(await runs.run()) == ["ambiguous_write"]
        assert pending(await runs.resume()) == ["approval"]
        assert output(await runs.resume("approve")) == {"id": 7}
        assert len(bodies(remote)) == posts


class TestAnAgentsWrites:
    async def test_to_one_place_go_on_without_review(self, store):
        remote = numbered()
        model = turns(("invoice", {"customer": "a"}), [("invoice", {"customer": it}) for it in "abc"])
        runs = Chain(Agent(model.model, tools=[invoice]), store, gateway=remote.gateway())
        await runs.run(max_side_effects=2)
        assert output(await runs.resume()) == "answer"
        assert sorted(bodies(remote)) == list("aabc")

    async def test_in_a_call_that_failed_are_not_repeated_by_its_next_try(self, store):
        tries = []

        async def invoice(customer: str) -> int:
            tries.append(await post(customer))
            if len(tries) == 1:
                raise ModelRetry("The printer is out of paper.")
            return tries[-1]

        remote = numbered()
        runs = Chain(Agent(invoices(*"aa").model, tools=[invoice]), store, gateway=remote.gateway())
        await runs.run(max_model_requests=1)
        assert output(await runs.resume()) == "answer"
        assert tries == [1, 1]
        assert len(remote.hits) == 1

    async def test_are_not_repeated_by_a_delegate_that_has_to_start_anew(self, store):
        days, remote, model = itertools.count(), numbered(), invoices(*"ab")

        async def bill(ctx):
            return (await Agent(model.model, tools=[invoice]).run(f"It is day {next(days)}.")).output

        runs = Chain(bill, store, gateway=remote.gateway())
        await runs.run(max_model_requests=2)
        assert output(await runs.resume()) == "answer"
        assert bodies(remote) == ["a", "b"]

    @pytest.mark.parametrize(("decision", "calls", "status"), [("resend", 2, "ok"), ("happened", 1, "replayed")])
    async def test_by_a_declared_tool_that_was_cut_off_need_review(self, store, decision, calls, status):
        sent = []

        async def invoice(customer: str) -> None:
            sent.append(customer)
            await asyncio.sleep(60 if len(sent) == 1 else 0)

        runs = Chain(Agent(invoices("a").model, tools=[Tool(invoice, metadata={"effect": "write"})]), store)
        await runs.run(max_duration_seconds=1)
        assert pending(await runs.resume()) == ["ambiguous_write"]
        assert statuses(await runs.resume(decision)) == [status]
        assert len(sent) == calls
        assert output(runs.last) == "answer"

    @pytest.mark.parametrize("through_gateway", [False, True])
    async def test_by_a_declared_tool_that_a_cap_stopped_need_review(self, store, through_gateway):
        sent = []

        async def invoice(customer: str) -> None:
            await post(customer) if through_gateway else sent.append(customer)
            async with current_run().spend("postage", max_usd=1):
                pass

        remote, tool = numbered(), Tool(invoice, metadata={"effect": "write"})
        runs = Chain(Agent(invoices("a").model, tools=[tool]), store, gateway=remote.gateway())
        await runs.run(max_cost_usd=0)
        outcome = (await runs.resume()).metadata.outcome
        assert outcome == "needs_review"
        assert sent + bodies(remote) == ["a"]
        output(await runs.resume("resend" if through_gateway else "happened"))
        assert sent + bodies(remote) == ["a"]

    async def test_by_a_declared_tool_are_known_again_under_new_deps(self, store):
        sent = []

        async def invoice(customer: str) -> None:
            sent.append(customer)

        graph = AgentGraph(
            {"worker": Agent(invoices("a").model, tools=[Tool(invoice, metadata={"effect": "write"})])},
            lambda ctx: plan(step("again" if ctx.inputs else "first")),
            lambda ctx: Verdict(ok="again" in ctx.inputs),
        )
        runs = Chain(graph, store, deps=(kept := object()))
        await runs.run(max_node_transitions=2)
        runs.options["deps"] = object()
        assert output(await runs.resume()) == "answer"
        assert sent == ["a"]
        assert runs.options["deps"] is not kept


class TestAnApproval:
    async def test_holds_with_another_for_one_write(self, store):
        async def pay(ctx):
            await current_run().approve("Finance agrees"), await current_run().approve("Legal agrees")
            return await post("a"), await post("b")

        runs = Chain(pay, store, gateway=numbered().gateway(approver=lambda request: True))
        await runs.run(max_side_effects=1)
        runs.options["gateway"] = numbered().gateway()
        output(await runs.resume())

    @pytest.mark.parametrize("nested", [False, True])
    async def test_does_not_cover_the_write_of_the_next_item(self, store, nested):
        async def refund(ctx):
            for customer in [it for it in "ab" if it not in bodies(remote)]:
                await current_run().approve("Refund the next customer")
                if nested:
                    await run_graph(lambda ctx: post(ctx.query, f"/{ctx.query}/refunds"), customer)
                else:
                    await post(customer, f"/{customer}/refunds")

        remote = numbered()
        runs = Chain(refund, store, gateway=remote.gateway())
        await runs.run()
        second = await runs.resume("approve")
        await runs.resume()
        third = await runs.resume({"write-2": "resend"})
        assert third.handoff.pending == second.handoff.pending
        assert bodies(remote) == ["a"]
        output(await runs.resume("approve"))
        assert bodies(remote) == ["a", "b"]

    async def test_of_an_unbounded_cost_is_used_once(self, store):
        async def build(ctx):
            async with current_run().spend("build", max_usd=None) as hold:
                hold.settle(3)
            await post("built")

        runs = Chain(build, store, gateway=numbered().gateway())
        await runs.run()
        await runs.resume("approve", max_side_effects=0)
        assert pending(await runs.resume()) == ["approval"]
        assert runs.last.metadata.total_usage.cost_usd == 3

    async def test_does_not_cover_the_next_named_write(self, store):
        async def refund(ctx):
            for customer in [it for it in "ab" if it not in bodies(remote)]:
                await current_run().approve("Refund the next customer")
                await current_run().write(
                    customer, lambda customer=customer: current_run().http.post(API, json=customer)
                )

        remote = numbered()
        runs = Chain(refund, store, gateway=remote.gateway())
        await runs.run()
        second = await runs.resume("approve")
        assert (await runs.resume()).handoff.pending == second.handoff.pending
        assert bodies(remote) == ["a"]

    async def test_covers_its_one_call(self, store):
        async def bill(ctx):
            return [await post(it) for it in "ab"]

        remote = numbered()
        runs = Chain(bill, store, gateway=remote.gateway(approve=[API]))
        first = await runs.run()
        assert (await runs.resume()).handoff.pending == first.handoff.pending
        assert remote.hits == []
        approved = await runs.resume("approve")
        assert [it.id for it in approved.handoff.pending] == ["approval-2"]
        assert len(remote.hits) == 1
        assert output(await runs.resume("approve")) == [1, 2]

    async def test_is_not_asked_again_when_its_step_starts_again(self, store):
        async def mail(ctx):
            for list_ in "abc":
                await current_run().approve(f"Mail {list_}")

        runs = Chain(mail, store)
        await runs.run()
        outcomes = [(await runs.resume("approve")).metadata.outcome for _ in "abc"]
        assert outcomes == ["needs_review"] * 2 + ["ok"]

    async def test_does_not_cover_a_call_that_has_changed(self, store):
        amounts, remote = itertools.count(10), numbered()
        runs = Chain(lambda ctx: post(next(amounts)), store, gateway=remote.gateway(approve=[API]))
        await runs.run()
        result = await runs.resume("approve")
        assert [it.details for it in result.handoff.pending] == [11]
        assert remote.hits == []
        assert "has changed since approval-1 was approved" in runs.last.error

    async def test_revives_no_budget(self, store):
        remote = numbered()
        runs = Chain(lambda ctx: post("a"), store, gateway=remote.gateway(approve=[API]))
        await runs.run()
        assert dimension(await runs.resume("approve", max_side_effects=0)) == "side_effects"
        assert remote.hits == []
        assert output(await runs.resume()) == 1

    async def test_holds_when_its_write_is_sent_again_by_decision(self, store):
        runs = Chain(lambda ctx: post("a"), store, gateway=numbered(DROP).gateway(approve=[API]))
        await runs.run()
        assert pending(await runs.resume("approve")) == ["ambiguous_write"]
        assert output(await runs.resume("resend")) == 2

    async def test_holds_however_often_the_write_after_it_is_sent_again(self, store):
        async def pay(ctx):
            await current_run().approve("Pay")
            return await post("a")

        runs = Chain(pay, store, gateway=numbered(DROP, DROP).gateway())
        await runs.run()
        await runs.resume("approve")
        await runs.resume("resend")
        assert output(await runs.resume("resend")) == 3

    async def test_of_tools_is_decided_call_by_call(self, store):
        remote, model = numbered(), turns([("invoice", {"customer": it}) for it in "abc"])
        agent = Agent(model.model, tools=[Tool(invoice, requires_approval=True)])
        runs = Chain(agent, store, gateway=remote.gateway())
        ids = {it.details["customer"]: it.id for it in (await runs.run()).handoff.pending}
        result = await runs.resume({ids["a"]: "approve", ids["b"]: "refuse"})
        assert [it.id for it in result.handoff.pending] == [ids["c"]]
        assert bodies(remote) == ["a"]
        assert output(await runs.resume("approve")) == "answer"
        assert bodies(remote) == ["a", "c"]
        assert len(model.requests) == 2
        assert "refused" in model.shown()

    async def test_that_is_undecided_goes_to_the_new_runs_approver(self, store):
        asked = []

        async def deploy(ctx):
            await current_run().approve("Deploy")

        runs = Chain(chain(deploy=Specialist(deploy, effect="write")), store)
        assert pending(await runs.run()) == ["approval"]
        runs.options["gateway"] = Gateway(approver=lambda request: not asked.append(request.id))
        assert (await runs.resume()).metadata.outcome == "ok"
        assert asked == ["approval-1"]


async def test_senders_from_one_factory_each_get_their_own_class_back(store):
    def sender(kind):
        async def send():
            return kind(1)

        return send

    kinds = [make_dataclass(name, ["id"]) for name in ("Invoice", "Receipt")]

    async def bill(ctx):
        made = [await current_run().write(kind.__name__, sender(kind)) for kind in kinds]
        await post("last")
        return made

    runs = Chain(bill, store, gateway=numbered().gateway())
    assert dimension(await runs.run(max_side_effects=2)) == "side_effects"
    assert output(await runs.resume(max_side_effects=1)) == [kind(1) for kind in kinds]


async def test_a_stored_run_that_was_answered_by_an_unstored_one_above_does_not_write_again_when_resumed_alone(store):
    async def inner(ctx):
        await post("a")
        raise RuntimeError("no such table")

    async def outer(ctx):
        await runs.run()
        runs.last.raise_for_outcome()

    remote = numbered()
    runs = Chain(inner, store, gateway=remote.gateway())
    await run_graph(AgentGraph({"worker": outer}, lambda ctx: plan(step("a")), max_replans=1), "go")
    assert pending(await runs.resume()) == ["ambiguous_write"]
    assert bodies(remote) == ["a"]


async def test_an_upgrade_of_the_http_client_does_not_make_a_write_another(store):
    remote, versions = Remote(), iter(["sdk/1.0", "sdk/1.1"])

    async def order(ctx):
        await current_run().http.post(f"{API}/orders", json="ink", headers={"User-Agent": next(versions)})
        return (await current_run().http.get(f"{API}/orders")).text

    runs = Chain(order, store, gateway=remote.gateway())
    await runs.run(max_external_attempts=1)
    assert output(await runs.resume()) == "ok"
    assert remote.seen == ["POST /orders", "GET /orders"]


async def test_a_decision_on_equal_writes_covers_none_that_was_made_after_it(store):
    async def drain(ctx):
        while outbox:
            await post("row")
            outbox.pop()

    async def outer(ctx):
        (await run_graph(AgentGraph({"worker": drain}, lambda ctx: plan(step("drain"))), "go")).raise_for_outcome()

    outbox, remote = list(range(4)), numbered(Page(201, {}), Page(201, {}), Page(429))
    runs = Chain(outer, store, gateway=remote.gateway())
    await runs.run(max_side_effects=1)
    await runs.resume()
    assert pending(await runs.resume("resend")) == ["ambiguous_write"]
    output(await runs.resume("resend"))
    assert len(remote.hits) == 4 + 1


async def test_a_resend_does_not_let_a_refused_write_through_again_after_a_rollback(store):
    async def book(note: str) -> None:
        http = current_run().http
        await http.post(API, json="reserve")
        if (await http.post(API, json="pay")).is_error:
            await http.post(API, json="release")
            raise ModelRetry("The card was declined.")

    async def trip(ctx):
        if not remote.hits:
            await current_run().http.post(API, json="hello")
        await Agent(turns(*(("book", {"note": it}) for it in "12")).model, tools=[book]).run(f"At {len(remote.hits)}")

    remote = Remote(lambda hit: Page(402 if hit.body == b'"pay"' else 201))
    runs = Chain(trip, store, gateway=remote.gateway())
    await runs.run(max_side_effects=2)
    await runs.resume()
    [review] = (await runs.resume("resend")).handoff.pending
    assert review.details == "pay"
    assert bodies(remote) == ["hello", "reserve", "pay", "release"]


@pytest.mark.parametrize("keeps_the_rest", [True, False])
async def test_a_batch_that_goes_on_past_declined_cards_comes_to_its_end(store, keeps_the_rest):
    async def bill(ctx):
        for customer in "abcdefg":
            await current_run().http.post(API, json=customer)

    remote = Remote(lambda hit: Page(402 if json.loads(hit.body) in "bd" else 201))
    runs = Chain(bill, store, gateway=remote.gateway())
    await runs.run(max_side_effects=6)
    await runs.resume()
    for held_back in "bd" if keeps_the_rest else "bcde":
        [review] = runs.last.handoff.pending
        assert review.details == held_back
        rest = {it.id: "happened" for it in review.earlier if keeps_the_rest and not it.was_answered}
        await runs.resume(rest | {review.id: "resend"} if held_back in "bd" else "happened")
    assert output(runs.last) is None
    accepted = [it for it in bodies(remote) if it not in "bd"]
    assert accepted == list("acefg")
