"""A write that was accepted is not repeated by accident, and no other is mistaken for it."""

import asyncio

import pytest
from pydantic_ai import Agent, ModelRetry, Tool

from agent_utilities import AgentGraph, ExecutionBudget, GatewayError, Verdict, current_run, gateway_tools, run_graph
from tests.clock import virtual_clock
from tests.helpers import attempts, in_a_step, output, plan, statuses, step, turns
from tests.site import API, Page, Remote, redirect

pytestmark = [pytest.mark.anyio, virtual_clock]


def trying_again(specialists, *names, verifier=None):
    """A graph that plans one step for each name in turn. Also gives what the planner was told."""
    told = []

    async def planner(ctx):
        told.append(ctx.feedback)
        return plan(step(f"try{len(told)}", names[min(len(told), len(names)) - 1]))

    return AgentGraph(specialists, planner, verifier), told


async def test_an_answered_write_can_be_repeated_on_purpose():
    remote = Remote()

    async def work(run):
        await asyncio.gather(*(run.http.post(API) for _ in range(3)))

    assert (attempts(await in_a_step(work, remote.gateway())), len(remote.hits)) == ([200] * 3, 3)


async def test_a_replan_is_given_the_answer_that_the_failed_step_had():
    remote, told = Remote(Page(201, b"job-1"), Page(404), Page(body=b"rows"), Page(201, b"job-2")), []

    async def worker(ctx):
        job = (await current_run().http.post(f"{API}/exports")).text
        rows = (await current_run().http.get(f"{API}/{job}")).raise_for_status().text
        return job, rows, (await current_run().http.post(f"{API}/exports")).text

    async def planner(ctx):
        told.append(ctx.feedback)
        return plan(step(f"try{len(told)}"))

    result = await run_graph(AgentGraph({"worker": worker}, planner), "go", gateway=remote.gateway())
    assert (output(result), attempts(result)) == (("job-1", "rows", "job-2"), [201, 404, "replayed", 200, 201])
    assert f"must not be done twice: POST {API}/exports" in told[1]


@pytest.mark.parametrize(("method", "first", "sent"), [("POST", 201, 1), ("POST", 400, 2), ("PUT", 200, 1)])
async def test_a_tool_that_fails_after_a_write_does_not_double_it(method, first, sent):
    remote = Remote(Page(first))

    async def export() -> None:
        await current_run().http.request(method, API)
        raise ModelRetry("The download failed.")

    agent = Agent(turns(("export", {}), ("export", {})).model, tools=[export], retries=3)
    await run_graph(agent, "go", gateway=remote.gateway())
    assert len(remote.hits) == sent


async def test_a_write_whose_redirect_is_denied_is_not_doubled():
    remote = Remote(redirect("https://elsewhere.test/", 303))

    async def work(run):
        for _ in range(2):
            with pytest.raises(GatewayError, match=r"POST .* was accepted"):
                await run.http.post(API)

    assert attempts(await in_a_step(work, remote.gateway())) == [303, "denied", "replayed", "denied"]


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
    assert (output(result), len(remote.hits), "must not be done twice" in told[1]) == ("invoice 1.", 1, True)


@pytest.mark.parametrize(("header", "sent"), [("idempotency-key", 2), ("x-account", 2), ("traceparent", 1)])
async def test_a_write_with_other_headers_is_another_write(header, sent):
    remote = Remote()

    async def charge(who: str) -> None:
        await current_run().http.post(API, json=5, headers={header: who})
        raise ModelRetry("No receipt.")

    model = turns(("charge", {"who": "alice"}), ("charge", {"who": "bob"}))
    await run_graph(Agent(model.model, tools=[charge], retries=3), "go", gateway=remote.gateway())
    assert len(remote.hits) == sent


@pytest.mark.parametrize(("second", "sent"), [("mail", ["mail"]), ("sms", ["mail", "sms"])])
async def test_a_declared_tool_is_replayed_only_for_itself(second, sent):
    made = []

    def agent(name):
        async def notify() -> None:
            made.append(name)

        async def crash() -> None:
            raise RuntimeError

        tools = [Tool(notify, description=name, metadata={"effect": "write"}), crash]
        return Agent(turns(("notify", {}), ("crash", {})).model, tools=tools)

    await run_graph(trying_again({name: agent(name) for name in ("mail", "sms")}, "mail", second)[0], "go")
    assert made == sent


async def test_an_answer_that_a_later_write_may_have_undone_is_not_given():
    remote = Remote(lambda hit: Page(500 if hit.path == "/migrate" else 200))

    async def worker(ctx):
        client = current_run().http
        await client.post(f"{API}/stop")
        try:
            (await client.post(f"{API}/migrate")).raise_for_status()
        finally:
            await client.post(f"{API}/start")

    result = await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway())
    assert (result.metadata.outcome, remote.seen) == ("error", ["POST /stop", "POST /migrate", "POST /start"])
    assert f"POST {API}/start followed it" in result.error
    assert f"undid its write: POST {API}/migrate" in str(result.handoff)


async def test_a_tool_that_is_declared_a_read_always_gets_a_fresh_answer():
    remote = Remote(Page(body=b"running"), Page(body=b"done"))

    async def query() -> str:
        if (await current_run().http.post(API)).text != "done":
            raise ModelRetry("Not ready.")
        return "done"

    agent = Agent(turns(("query", {}), ("query", {})).model, tools=[Tool(query, metadata={"effect": "read"})])
    assert attempts(await run_graph(agent, "go", gateway=remote.gateway())) == [200, 200]


async def test_a_step_beside_a_failed_one_makes_its_own_write():
    async def worker(ctx):
        await asyncio.sleep(len(ctx.task))
        await current_run().http.post(API)
        raise RuntimeError

    graph = AgentGraph({"worker": worker}, plan(step("a", task="soon"), step("b", task="later")))
    assert attempts(await run_graph(graph, "go", gateway=Remote().gateway())) == [200, 200]


async def test_a_retry_replays_the_writes_that_were_made_and_sends_the_rest():
    remote = Remote(Page(), Page(), Page(429), Page(), Page(429), Page())

    async def worker(ctx):
        await current_run().http.delete(f"{API}/list")
        for name in "abc":
            (await current_run().http.post(f"{API}/list", content=name)).raise_for_status()

    result = await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway())
    assert (output(result), [hit.body.decode() for hit in remote.hits]) == (None, ["", "a", "b", "b", "c", "c"])


async def test_a_put_that_was_rolled_back_is_sent_again():
    remote = Remote()

    async def worker(ctx):
        await current_run().http.put(API, content="on")
        try:
            assert len(remote.hits) > 1
        finally:
            await current_run().http.put(API, content="off")

    await run_graph(trying_again({"worker": worker}, "worker")[0], "go", gateway=remote.gateway())
    assert [hit.body for hit in remote.hits] == [b"on", b"off", b"on", b"off"]


async def test_an_answer_is_not_given_after_another_calls_write_to_its_host():
    remote = Remote()

    async def post(path: str) -> None:
        await current_run().http.post(API + path)
        if path == "/stop":
            raise ModelRetry("It failed.")

    model = turns(*(("post", {"path": path}) for path in ("/stop", "/start", "/stop")))
    result = await run_graph(Agent(model.model, tools=[post], retries=3), "go", gateway=remote.gateway())
    assert attempts(result) == [200, 200, "denied"]


async def test_an_operation_that_was_turned_down_part_of_the_way_keeps_its_first_write():
    remote = Remote(Page(201), Page(503), Page())

    async def work(run):
        async def send():
            return [(await run.http.post(API + path)).status_code for path in ("/invoices", "/mail")]

        return [await run.write("a", send) for _ in range(3)]

    assert output(await in_a_step(work, remote.gateway())) == [[201, 503], [201, 200], [201, 200]]
    assert remote.seen == ["POST /invoices", "POST /mail", "POST /mail"]


@pytest.mark.parametrize(("is_approved", "ended"), [(False, ["ok", "replayed", "ok"]), (True, ["ok", "ok", "ok"])])
async def test_the_model_is_told_of_a_replay_and_can_mean_the_write_again(is_approved, ended):
    made, models = [], [turns(("deploy", {})), turns(("deploy", {}), ("deploy", {}))]

    async def worker(ctx):
        async def deploy() -> None:
            made.append(1)

        tool = Tool(deploy, metadata={"effect": "write"}, requires_approval=is_approved)
        await Agent(models[bool(ctx.feedback)].model, tools=[tool]).run("go", deps={"site": "a"})

    async def verifier(ctx):
        return Verdict(ok=bool(ctx.feedback))

    async def yes(request):
        return True

    graph, _ = trying_again({"worker": worker}, "worker", verifier=verifier)
    result = await run_graph(graph, "go", gateway=Remote().gateway(approver=yes))
    assert (statuses(result), len(made)) == (ended, ended.count("ok"))
    assert ("was not done again" in models[1].shown(1)) != is_approved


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
    assert (output(result), attempts(result)) == (None, [200] * 140 + ["replayed"] * 280)
