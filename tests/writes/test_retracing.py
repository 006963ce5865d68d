"""Work that is done over in one run, with no store, makes its writes again or stops for review."""

import asyncio
import itertools
import json

import httpx2
import pytest
from pydantic_ai import Agent, ModelRetry, Tool

from agent_utilities import (
    AgentGraph,
    ExecutionBudget,
    GatewayError,
    Specialist,
    Verdict,
    current_run,
    gateway_tools,
    run_graph,
)
from tests.clock import virtual_clock
from tests.helpers import Scripted, attempts, in_a_step, output, pending, plan, statuses, step, turns
from tests.site import API, Page, Remote, redirect

pytestmark = [pytest.mark.anyio, virtual_clock]


def trying_again(specialists, *names, verifier=None):
    """A graph that plans one step for each name in turn. Also gives what the planner was told."""
    told = []

    async def planner(ctx):
        told.append(ctx.feedback)
        return plan(step(f"try{len(told)}", names[min(len(told), len(names)) - 1]))

    return AgentGraph(specialists, planner, verifier), told


async def post(body, path="/invoices"):
    return await current_run().http.post(API + path, json=body)


def sent(remote):
    return [json.loads(hit.body) for hit in remote.hits]


async def test_an_answered_write_can_be_repeated_on_purpose():
    remote = Remote()

    async def work(run):
        await asyncio.gather(*(run.http.post(API) for _ in range(3)))

    assert attempts(await in_a_step(work, remote.gateway())) == [200] * 3
    assert len(remote.hits) == 3


async def test_a_replan_is_given_the_answer_that_the_failed_step_had():
    remote, told = Remote(Page(201, b"job-1"), Page(404), Page(body=b"rows"), Page(201, b"job-2")), []

    async def worker(ctx):
        job = (await current_run().http.post(f"{API}/exports")).text
        rows = (await current_run().http.get(f"{API}/{job}")).raise_for_status().text
        return job, rows, (await current_run().http.post(f"{API}/mail")).text

    async def planner(ctx):
        told.append(ctx.feedback)
        return plan(step(f"try{len(told)}"))

    result = await run_graph(AgentGraph({"worker": worker}, planner), "go", gateway=remote.gateway())
    assert output(result) == ("job-1", "rows", "job-2")
    assert attempts(result) == [201, 404, "replayed", 200, 201]
    assert f"must not be done twice: POST {API}/exports" in told[1]


@pytest.mark.parametrize(("method", "first", "times"), [("POST", 201, 1), ("POST", 400, 2), ("PUT", 200, 1)])
async def test_a_tool_that_fails_after_a_write_does_not_double_it(method, first, times):
    remote = Remote(Page(first))

    async def export() -> None:
        await current_run().http.request(method, API)
        raise ModelRetry("The download failed.")

    agent = Agent(turns(("export", {}), ("export", {})).model, tools=[export], retries=3)
    await run_graph(agent, "go", gateway=remote.gateway())
    assert len(remote.hits) == times


async def test_a_write_whose_redirect_is_denied_is_not_doubled():
    remote = Remote(redirect("https://elsewhere.test/", 303))

    async def work(run):
        for _ in range(2):
            with pytest.raises(GatewayError, match=r"POST .* was accepted"):
                await run.http.post(API)

    result = await in_a_step(work, remote.gateway())
    assert attempts(result) == [303, "denied", "replayed", "denied"]


async def test_the_model_is_shown_the_redirect_that_answers_its_write():
    model = turns(("http_request", {"method": "POST", "url": f"{API}/orders"}))
    gateway = Remote(redirect("/orders/1", 303)).gateway(read=[])
    await run_graph(Agent(model.model, toolsets=[gateway_tools()]), "go", gateway=gateway)
    assert "'status': 303, 'headers': {'location': '/orders/1'}" in model.shown()


async def test_a_rejected_answer_is_written_again_without_its_write():
    remote = Remote(Page(201, b"invoice 1"))

    async def worker(ctx):
        return (await current_run().http.post(API)).text + ("." if ctx.feedback else "")

    async def verifier(ctx):
        return Verdict(ok=ctx.output.endswith("."))

    graph, told = trying_again({"worker": worker}, "worker", verifier=verifier)
    result = await run_graph(graph, "go", gateway=remote.gateway())
    assert output(result) == "invoice 1."
    assert len(remote.hits) == 1
    assert "must not be done twice" in told[1]


@pytest.mark.parametrize(
    ("header", "is_content"),
    [("idempotency-key", True), ("x-end-date", True), ("traceparent", False), ("authorization", False)],
)
async def test_a_write_with_other_headers_is_another_write(header, is_content):
    remote = Remote()

    async def charge(who: str) -> None:
        await current_run().http.post(API, json=5, headers={header: who})
        raise ModelRetry("No receipt.")

    model = turns(("charge", {"who": "alice"}), ("charge", {"who": "bob"}))
    result = await run_graph(Agent(model.model, tools=[charge], retries=3), "go", gateway=remote.gateway())
    assert len(remote.hits) == 1
    assert attempts(result) == [200, "denied" if is_content else "replayed"]


@pytest.mark.parametrize(("second", "all_made"), [("mail", ["mail"]), ("sms", ["mail", "sms"])])
async def test_a_declared_tool_is_replayed_only_for_itself(second, all_made):
    made = []

    def agent(name):
        async def notify() -> None:
            made.append(name)

        async def crash() -> None:
            raise RuntimeError

        tools = [Tool(notify, description=name, metadata={"effect": "write"}), crash]
        return Agent(turns(("notify", {}), ("crash", {})).model, tools=tools)

    await run_graph(trying_again({name: agent(name) for name in ("mail", "sms")}, "mail", second)[0], "go")
    assert made == all_made


@pytest.mark.parametrize("rolls_back_in", ["if", "finally"])
async def test_a_rollback_in_any_branch_keeps_the_work_from_building_on_what_it_undid(rolls_back_in):
    remote = Remote(Page(201), Page(402), Page())

    async def book(ctx):
        await post("seat 12A", "/reservations")
        try:
            if is_declined := (await post("card", "/payments")).is_error:
                if rolls_back_in == "if":
                    await post("seat 12A", "/releases")
                raise RuntimeError("Declined.")
        finally:
            if rolls_back_in == "finally" and is_declined:
                await post("seat 12A", "/releases")

    result = await run_graph(trying_again({"worker": book}, "worker")[0], "go", gateway=remote.gateway())
    assert pending(result) == ["ambiguous_write"]
    assert remote.seen == ["POST /reservations", "POST /payments", "POST /releases"]
    [review] = result.handoff.pending
    assert review.details == "card"
    assert [(it.summary, it.details, it.was_answered) for it in review.earlier] == [
        (f"POST {API}/releases", "seat 12A", False),
        (f"POST {API}/reservations", "seat 12A", True),
    ]


@pytest.mark.parametrize(
    ("first", "second", "why", "remedy"),
    [
        ("a", "b", "has not made write-1", "`once`"),
        ("ab", "a", "ended without making write-2", "`write`"),
        ("aa", "aa", "repeats the equal write-1", "`write`"),
        ("a", "aa", "repeats the equal write-1", "`write`"),
    ],
)
async def test_work_that_does_not_repeat_itself_stops_for_review(first, second, why, remedy):
    remote, bodies = Remote(), [first, second]

    async def worker(ctx):
        for body in bodies.pop(0):
            await post(body)
        if bodies:
            raise RuntimeError("no such table")

    result = await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway())
    assert pending(result) == ["ambiguous_write"]
    assert sent(remote) == list(first)
    [review] = result.handoff.pending
    assert why in review.summary
    assert remedy in review.summary
    assert "a read scope" in review.summary


async def test_a_new_write_waits_for_the_old_ones_beside_it():
    remote = Remote(lambda hit: Page(429 if len(remote.hits) == 1 else 200))

    async def later(body):
        await asyncio.sleep(10)
        return await post(body)

    async def worker(ctx):
        for response in await asyncio.gather(post("quick"), later("slow")):
            response.raise_for_status()

    output(await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway()))
    assert sent(remote) == ["quick", "slow", "quick"]


async def test_a_timeout_that_comes_while_a_write_waits_for_the_old_ones_does_not_hide_the_review():
    async def invoice(customer: str) -> None:
        await post(customer)
        raise ModelRetry("The printer is out of paper.")

    remote, model = Remote(), turns(*(("invoice", {"customer": it}) for it in "ab"))
    agent = Agent(model.model, tools=[Tool(invoice, timeout=1)], retries=3)
    result = await run_graph(agent, "go", gateway=remote.gateway())
    assert pending(result) == ["ambiguous_write"]
    assert result.handoff.pending[0].details == "b"
    assert sent(remote) == ["a"]


@pytest.mark.parametrize("work", ["step", "tool", "named"])
async def test_a_write_that_is_in_flight_when_the_one_beside_it_fails_gets_its_answer(work):
    remote = Remote(Page(429), Page(201, seconds=5), Page(201))

    async def send(body):
        (await post(body)).raise_for_status()

    async def both() -> None:
        await asyncio.gather(send("a"), send("b"))

    async def worker(ctx):
        await (current_run().write("both", both) if work == "named" else both())

    agent = Agent(turns(("both", {})).model, tools=[both])
    graph, _ = trying_again({"worker": agent if work == "tool" else worker}, "worker")
    output(await run_graph(graph, "go", gateway=remote.gateway()))
    assert sent(remote) == list("aba")


@pytest.mark.parametrize("status", [422, 500])
@pytest.mark.parametrize("work", ["step", "calls"])
async def test_a_failure_makes_no_write_beside_it_ambiguous(work, status):
    remote = Remote(lambda hit: Page(status, seconds=1) if hit.body == b'"b"' else Page(201, seconds=5))

    async def send(body: str) -> None:
        (await post(body)).raise_for_status()

    async def worker(ctx):
        await asyncio.gather(*map(send, "abc"))

    agent = Agent(turns([("send", {"body": it}) for it in "abc"]).model, tools=[send])
    result = await run_graph(worker if work == "step" else agent, "go", gateway=remote.gateway())
    assert [it.details for it in result.handoff.pending] == ["b"] * (status == 500)


@pytest.mark.parametrize("tasks", [("ann", "bob"), ("again", "once more")], ids=["the same", "reworded"])
async def test_each_new_step_retraces_the_step_that_it_replaces(tasks):
    remote, customers = Remote(), dict(zip(("ann", "bob", *tasks), itertools.cycle(("ann", "bob"))))

    async def worker(ctx):
        await post(customers[ctx.task])
        if not failed[1:]:
            failed.append(1)
            raise RuntimeError("no such table")
        await post(customers[ctx.task], "/mail")

    async def planner(ctx):
        return plan(*(step(f"{it} {len(failed)}", task=it) for it in (tasks[::-1] if failed else ("ann", "bob"))))

    failed = []
    output(await run_graph(AgentGraph({"worker": worker}, planner), "go", gateway=remote.gateway()))
    assert sorted(sent(remote)) == ["ann", "ann", "bob", "bob"]
    assert remote.seen.count("POST /mail") == 2


async def test_a_step_that_had_not_begun_owes_nothing_to_a_failed_one_of_its_specialist():
    remote, failed = Remote(), []

    async def worker(ctx):
        await asyncio.sleep(60 if failed and ctx.task == "ann" else 0)
        await post(ctx.task)
        if not failed:
            failed.append(1)
            raise RuntimeError("no such table")

    async def planner(ctx):
        return plan(*(step(f"{it} {len(failed)}", task=it) for it in ("ann", "bob")[: len(failed) + 1]))

    output(await run_graph(AgentGraph({"worker": worker}, planner), "go", gateway=remote.gateway()))
    assert sent(remote) == ["ann", "bob"]


@pytest.mark.parametrize(("task", "outcome"), [("work", "ok"), ("Deploy, again.", "needs_review")])
async def test_a_declared_step_is_known_by_its_specialist_and_its_task(task, outcome):
    deploys = []

    async def deploy(ctx):
        deploys.append(ctx.task)

    async def planner(ctx):
        return plan(step("again", task=task) if deploys else step("first"))

    async def verifier(ctx):
        return Verdict(ok="again" in ctx.inputs)

    result = await run_graph(AgentGraph({"worker": Specialist(deploy, effect="write")}, planner, verifier), "go")
    assert result.metadata.outcome == outcome
    assert deploys == ["work"]


@pytest.mark.parametrize(
    ("then", "ended", "outcome"),
    [
        ("ab", ["replayed", "ok"], "ok"),
        ("aa", ["replayed", "ok"], "ok"),
        ("b", ["interrupted"], "needs_review"),
        ("", [], "ok"),
    ],
)
async def test_an_agent_that_is_replaced_gets_stored_results_and_is_not_made_to_retrace(then, ended, outcome):
    remote, numbers = Remote(), itertools.count()

    async def invoice(customer: str) -> int:
        await post([customer, number := next(numbers)])
        return number

    async def script(turn):
        calls = then if told[1:] else "a"
        if turn == len(calls) and not told[1:]:
            raise RuntimeError("The provider is down.")
        return [("invoice", {"customer": calls[turn]})] if turn < len(calls) else "answer"

    model = Scripted(script)
    graph, told = trying_again({"worker": Agent(model.model, tools=[invoice])}, "worker")
    result = await run_graph(graph, "go", gateway=remote.gateway())
    assert statuses(result)[1:] == ended
    assert result.metadata.outcome == outcome
    assert len(remote.hits) == 1 + ended.count("ok")
    all_shown = "".join(map(model.shown, range(len(model.requests))))
    assert ("was not done again" in all_shown) == ("replayed" in ended)


async def test_a_call_that_goes_back_to_its_first_wording_retraces_what_the_second_wrote():
    remote = Remote(Page(422), Page())

    async def charge(words: str) -> None:
        if (await post(5)).is_error or words == "b":
            raise ModelRetry("It did not work.")

    model = turns(*(("charge", {"words": it}) for it in "aba"))
    result = await run_graph(Agent(model.model, tools=[charge], retries=3), "go", gateway=remote.gateway())
    assert output(result) == "answer"
    assert attempts(result) == [422, 200, "replayed"]


async def test_each_request_of_an_auth_flow_is_a_write_of_its_own():
    class Token(httpx2.Auth):
        def auth_flow(self, request):
            yield httpx2.Request("POST", f"{API}/token")
            if not tries[1:]:
                raise RuntimeError("The key store is locked.")
            yield request

    async def worker(ctx):
        tries.append(1)
        await current_run().http.post(f"{API}/pay", auth=Token())

    remote, tries = Remote(), []
    output(await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway()))
    assert remote.seen == ["POST /token", "POST /pay"]


async def test_calls_of_one_turn_are_not_retries_of_each_other():
    remote = Remote()

    async def invoice(customer: str) -> None:
        await post(customer)
        if sent(remote) == ["a"]:
            raise ModelRetry("The printer is out of paper.")

    model = turns([("invoice", {"customer": it}) for it in "ab"], ("invoice", {"customer": "a"}))
    result = await run_graph(Agent(model.model, tools=[Tool(invoice, sequential=True)]), "go", gateway=remote.gateway())
    assert output(result) == "answer"
    assert sent(remote) == ["a", "b"]


async def test_a_delegates_failed_tool_is_done_over_by_the_next_delegate_of_the_step():
    remote, tries = Remote(), []

    async def invoice() -> None:
        tries.append(await post("a"))
        if len(tries) == 1:
            raise ModelRetry("The printer is out of paper.")

    async def ask_billing(words: str) -> str:
        return (await Agent(turns(("invoice", {})).model, tools=[invoice]).run(words)).output

    model = turns(*(("ask_billing", {"words": it}) for it in ("Bill them.", "Please try again.")))
    output(await run_graph(Agent(model.model, tools=[ask_billing]), "go", gateway=remote.gateway()))
    assert len(tries) == 2
    assert sent(remote) == ["a"]


async def test_work_that_fails_again_on_a_stored_answer_leaves_it_pending_even_if_the_run_goes_on():
    remote = Remote(Page(body={"ok": False}))

    async def notify() -> None:
        if not (await post("hi")).json()["ok"]:
            raise ModelRetry("It was not posted.")

    agent = Agent(turns(("notify", {}), ("notify", {})).model, tools=[notify], retries=3)
    result = await run_graph(agent, "go", gateway=remote.gateway())
    assert pending(result) == ["ambiguous_write"]
    assert len(remote.hits) == 1
    assert "has a stored answer, and its work failed after it" in result.error


async def test_a_307_moves_one_write_and_is_retraced_as_one():
    remote, tries = Remote(redirect("/v2/orders", 307), Page(201)), []

    async def worker(ctx):
        tries.append((await post("a", "/orders")).status_code)
        return tries[1]

    result = await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway())
    assert output(result) == 201
    assert remote.seen == ["POST /orders", "POST /v2/orders"]


async def test_a_tool_that_is_declared_a_read_always_gets_a_fresh_answer():
    remote = Remote(Page(body=b"running"), Page(body=b"done"))

    async def query() -> str:
        if (await current_run().http.post(API)).text != "done":
            raise ModelRetry("Not ready.")
        return "done"

    agent = Agent(turns(("query", {}), ("query", {})).model, tools=[Tool(query, metadata={"effect": "read"})])
    result = await run_graph(agent, "go", gateway=remote.gateway())
    assert attempts(result) == [200, 200]


async def test_a_step_beside_a_failed_one_makes_its_own_write():
    async def worker(ctx):
        await asyncio.sleep(len(ctx.task))
        await current_run().http.post(API)
        raise RuntimeError

    graph = AgentGraph({"worker": worker}, plan(step("a", task="soon"), step("b", task="later")))
    result = await run_graph(graph, "go", gateway=Remote().gateway())
    assert attempts(result) == [200, 200]


async def test_a_retry_replays_the_writes_that_were_made_and_sends_the_rest():
    remote = Remote(Page(), Page(), Page(429), Page(), Page(429), Page())

    async def worker(ctx):
        await current_run().http.delete(f"{API}/list")
        for name in "abc":
            (await current_run().http.post(f"{API}/list", content=name)).raise_for_status()

    result = await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway())
    assert output(result) is None
    assert [hit.body.decode() for hit in remote.hits] == ["", "a", "b", "b", "c", "c"]


async def test_an_operation_that_was_turned_down_part_of_the_way_keeps_its_first_write():
    remote = Remote(Page(201), Page(429), Page())

    async def work(run):
        async def send():
            return [(await run.http.post(API + path)).status_code for path in ("/invoices", "/mail")]

        return [await run.write("a", send) for _ in range(3)]

    result = await in_a_step(work, remote.gateway())
    assert output(result) == [[201, 429], [201, 200], [201, 200]]
    assert remote.seen == ["POST /invoices", "POST /mail", "POST /mail"]


async def test_a_repeat_is_found_among_many_writes():
    remote, tries = Remote(), []

    async def worker(ctx):
        tries.append(ctx)
        for n in range(140):
            await current_run().http.post(API, json=n)
        if len(tries) < 3:
            raise RuntimeError("no such table")

    graph, _ = trying_again({"worker": worker}, "worker")
    budget = ExecutionBudget(max_side_effects=140, max_external_attempts=140)
    result = await run_graph(graph, "go", gateway=remote.gateway(), budget=budget)
    assert output(result) is None
    assert attempts(result) == [200] * 140 + ["replayed"] * 280
