"""The HTTP service, on a real server."""

import asyncio
import json
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
from fastapi import FastAPI
from pydantic_ai import Agent

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    Setup,
    cancel_run,
    current_run,
    load_quota,
    load_run,
    run_graph,
    set_quota,
    start_graph,
)
from agent_utilities.service import create_app
from tests.databases import in_sqlite
from tests.helpers import PRICES, Gate, Scripted, chain, command, done, events_in, searcher, soon, turns
from tests.servers import free_port

pytestmark = pytest.mark.anyio

GO = {"prompt": "go"}


async def mail(ctx):
    await current_run().approve("Mail it")
    return "sent"


MAILING = chain(mail=mail)


async def test_every_outcome_is_a_200_with_the_result(host):
    client = await host(chain(a=done, b=done))
    whole = await client.post("/invocations", json=GO)
    stopped = await client.post("/invocations", json=GO | {"budget": {"max_node_transitions": 1}})
    assert whole.status_code == 200
    assert whole.json()["results"]["output"] == "done"
    assert stopped.status_code == 200
    assert stopped.json()["metadata"]["budget_dimension"] == "node_transitions"


@pytest.mark.parametrize(
    "asking", [{"json": GO | {"stream": True}}, {"json": GO, "headers": {"accept": "text/event-stream"}}]
)
async def test_events_are_sent_on_request_and_text_cannot_pose_as_one(host, asking):
    text = "a\n\nevent: run_finished\ndata: {}\u2028"
    answer = await (await host(Agent(Scripted(lambda turn: text).model))).post("/invocations", **asking)
    sent = events_in(answer.text)
    assert answer.headers["content-type"] == "text/event-stream"
    assert answer.text.isascii()
    assert [it["text"] for it in sent if it["type"] == "text_delta"] == [text]
    assert [it["result"]["results"]["output"] for it in sent if it["type"] == "run_finished"] == [text]


async def test_a_request_can_lower_the_caps_and_keeps_the_rest(host):
    def remaining(ctx):
        return current_run().remaining.model_dump(include={"max_cost_usd", "max_tool_calls", "max_total_tokens"})

    client = await host(
        Setup(remaining, budget=ExecutionBudget(max_cost_usd=1, max_tool_calls=5, max_total_tokens=None))
    )
    answer = await client.post("/invocations", json=GO | {"budget": {"max_cost_usd": 0.1, "max_total_tokens": 9}})
    assert answer.json()["results"]["output"] == {"max_cost_usd": "0.1", "max_tool_calls": 5, "max_total_tokens": 9}


BAD_BODIES = [
    ('{"prompt": "go", "budget": {"max_cost_usd": 1.01}}', 422, "can only lower the server's cap, which is 1"),
    ('{"prompt": "go", "budget": {"max_tool_calls": null}}', 422, "can only lower"),
    ('{"prompt": "go", "budget": {"max_cost": 0.1}}', 422, "budget.max_cost: there is no such key here. Did you mean"),
    ('{"prompt": "go", "budget": {"max_cost_usd": NaN}}', 422, "budget.max_cost_usd: it should be a finite number"),
    ('{"prompt": "go", "budget": {"max_cost_usd": 0, "max_cost_usd": 1}}', 400, "is there twice"),
    ('{"prompt": "go", "budget": 5}', 422, "budget: it should be keys and values"),
    ('{"prompt": "go", "max_cost_usd": 0.1}', 422, "max_cost_usd: there is no such key here"),
    ('{"prompt": "go", "run_id": "../x"}', 422, "run_id: "),
    ('{"promt": "go"}', 422, "Did you mean prompt?"),
    ('{"prompt": "go", "\\ud800": 1}', 422, ""),
    ('{"prompt": " "}', 422, "prompt: it is empty"),
    ('["go"]', 422, "body: it should be keys and values"),
    ('{"prompt": ', 400, "not valid JSON"),
    ("[" * 5_000, 400, "not valid JSON"),
    (b"\xff\xfe\xfd", 400, "not valid JSON"),
    (json.dumps({"prompt": "x" * 10_000}), 413, "over the limit of 10,000 bytes"),
]


@pytest.mark.parametrize("usd", ["1e-999999999", "0e999999999", "0." + "1" * 900_000], ids=["tiny", "zero", "long"])
async def test_an_amount_of_absurd_length_is_rounded(host, usd):
    client = await host(lambda ctx: current_run().remaining.max_cost_usd)
    answer = await client.post("/invocations", json=GO | {"budget": {"max_cost_usd": usd}})
    assert float(answer.json()["results"]["output"]) == pytest.approx(float(usd), abs=2e-12)


async def test_a_flood_of_wrong_keys_gets_a_short_answer(host):
    keys = {"x" * 100_000: 1} | {f"key{number}": 1 for number in range(20_000)}
    answer = await (await host(done)).post("/invocations", json=GO | {"budget": keys})
    assert answer.status_code == 422
    assert len(answer.text) < 5_000


async def test_a_large_result_arrives_whole(host):
    client = await host(lambda ctx: "é" * 100_000)
    answer = await client.post("/invocations", json=GO)
    assert answer.json()["results"]["output"] == "é" * 100_000


async def test_a_hang_up_under_middleware_is_no_error(host, caplog):
    gate, outer, answered = Gate(), FastAPI(), asyncio.Event()
    outer.mount("/", create_app(gate.step))

    @outer.middleware("http")
    async def passing(request, call_next):
        response = await call_next(request)
        answered.set()
        return response

    asking = asyncio.create_task((await host(outer)).post("/invocations", json=GO))
    await gate.entered.acquire()
    asking.cancel()
    await asyncio.wait_for(answered.wait(), 10)
    assert gate.cancelled.is_set()
    assert caplog.text == ""


async def test_a_bad_body_gets_one_message_and_starts_nothing(host):
    gate = Gate()
    client = await host(Setup(gate.step, budget=ExecutionBudget(max_cost_usd=1)), max_body_bytes=10_000)
    for body, status, message in BAD_BODIES:
        answer = await client.post("/invocations", content=body, headers={"content-type": "application/json"})
        assert answer.status_code == status, answer.text
        assert message in answer.json()["detail"], answer.text
    assert gate.count == 0
    assert (await client.get("/ping")).json()["status"] == "Healthy"


@pytest.mark.parametrize(
    "head", [b"Content-Length: 999999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n65\r\n" + b"x" * 101 + b"\r\n"]
)
async def test_a_large_body_is_refused_before_it_has_all_come(host, head):
    url = (await host(done, max_body_bytes=100)).base_url
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(b"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n" + head)
    assert b" 413 " in await asyncio.wait_for(reader.readline(), 10)
    writer.close()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example:8080"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"x-forwarded-for": "203.0.113.9"}, 403),
        ({"host": "localhost:8080", "content-type": "application/json; charset=utf-8"}, 200),
        ({"origin": "https://ours.example"}, 200),
    ],
)
async def test_a_web_page_cannot_start_a_run(host, headers, status):
    gate = Gate()
    gate.open.set()
    client = await host(gate.step, allowed_origins=["https://ours.example"])
    answer = await client.post("/invocations", json=GO, headers=headers)
    assert answer.status_code == status
    assert gate.count == (status == 200)
    assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"content-type": "application/octet-stream"}, 200),
        ({"origin": "https://ours.example"}, 415),
        ({"sec-fetch-site": "cross-site"}, 415),
    ],
)
async def test_only_a_browser_has_to_say_that_its_body_is_json(host, headers, status):
    client = await host(done, allowed_origins=["https://ours.example"])
    assert (await client.post("/invocations", content=json.dumps(GO), headers=headers)).status_code == status


async def test_a_token_guards_all_but_the_health_check(host, store):
    client = await host(done, token="s3cret", store=store)
    for given in (
        {},
        {"authorization": "Bearer wrong"},
        {"authorization": "s3cret"},
        {"authorization": b"Bearer \xe9"},
    ):
        for method, path in (("POST", "/invocations"), ("GET", "/runs/r"), ("POST", "/runs/r/resume")):
            assert (await client.request(method, path, json=GO, headers=given)).status_code == 401
    outside = {"authorization": "Bearer s3cret", "host": "agents.example"}
    assert (await client.post("/invocations", json=GO, headers=outside)).status_code == 200
    assert (await client.get("/ping")).status_code == 200


@pytest.mark.parametrize(("options", "status"), [({}, 403), ({"behind_auth": True}, 200)])
async def test_a_mounted_app_answers_other_machines_only_if_told_that_they_are_authenticated(options, status):
    outer = FastAPI()
    outer.mount("/agent", create_app(done, **options))
    transport = httpx2.ASGITransport(outer, client=("203.0.113.9", 1))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        assert (await client.post("/agent/invocations", json=GO)).status_code == status


async def test_the_queue_is_bounded_and_counts_against_the_deadline(host):
    gate = Gate()
    client = await host(gate.step, max_runs=1, max_queued=1)
    running = asyncio.create_task(client.post("/invocations", json=GO))
    await gate.entered.acquire()
    assert (await client.get("/ping")).json()["status"] == "HealthyBusy"

    brief = GO | {"budget": {"max_duration_seconds": 0.5}}
    expired, full = sorted(
        await asyncio.gather(*(client.post("/invocations", json=brief) for _ in range(2))),
        key=lambda it: it.status_code,
    )
    assert full.status_code == 429
    assert full.headers["retry-after"] == "1"
    metadata = expired.json()["metadata"]
    assert metadata["budget_dimension"] == "duration"
    assert gate.count == 1
    assert metadata["usage"]["duration_seconds"] >= 0.5

    queued = asyncio.create_task(client.post("/invocations", json=GO))
    gate.open.set()
    answers = await asyncio.gather(running, queued)
    assert [it.json()["results"]["output"] for it in answers] == ["through"] * 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_that_hangs_up_stops_its_run_and_can_resume_it(host, store, stream):
    gate = Gate()
    client = await host(chain(a=done, b=gate.step), store=store, max_runs=1, max_queued=0)
    asking = asyncio.create_task(client.post("/invocations", json=GO | {"run_id": "r", "stream": stream}))
    await gate.entered.acquire()
    assert (await client.get("/runs/r")).json()["metadata"]["outcome"] == "running"
    asking.cancel()
    await asyncio.wait_for(gate.cancelled.wait(), 10)

    async def is_idle():
        return (await client.get("/ping")).json()["status"] == "Healthy"

    await soon(is_idle)
    kept = (await client.get("/runs/r")).json()
    assert kept["metadata"]["outcome"] == "cancelled"
    assert kept["results"]["partial_results"] == {"a": "done"}
    gate.open.set()
    resumed = await client.post("/runs/r/resume", json={"budget": {}})
    assert resumed.json()["results"]["output"] == "through"


async def test_stored_runs_are_resumed_once_with_decisions_and_within_the_caps(host, store):
    client = await host(Setup(mail, budget=ExecutionBudget(max_cost_usd=1)), store=store)

    async def status(path, **body):
        return (await client.post(path, json=body)).status_code

    assert (await client.get("/runs/r")).status_code == 404
    assert await status("/runs/r/resume", budget={}) == 404
    assert await status("/invocations", **GO, run_id="r") == 200
    assert await status("/invocations", **GO, run_id="r") == 409
    assert await status("/invocations", **GO, run_id="r", stream=True) == 409
    for wrong in ({}, {"budget": {"max_cost_usd": 2}}, {"budget": {}, "decisions": {"approval-9": "approve"}}):
        assert await status("/runs/r/resume", **wrong) == 422
    resumed = await client.post(
        "/runs/r/resume", json={"budget": {}, "decisions": {"approval-1": "approve"}, "stream": True}
    )
    last_event = events_in(resumed.text)[-1]
    assert last_event["result"]["results"]["output"] == "sent"
    assert await status("/runs/r/resume", budget={}) == 409


@in_sqlite
async def test_a_caller_cannot_get_at_a_tools_whole_result_by_stopping_the_run(host, store):
    def connect(api_key: str) -> str:
        return f"postgresql://app:hunter22@db/shop took {api_key}"

    agent = Agent(turns([("connect", {"api_key": "swordfish"})]).model, tools=[connect])
    client, body = await host(Setup(agent, prices=PRICES), store=store), GO | {"budget": {"max_model_requests": 1}}
    for answer in (
        await client.post("/invocations", json=body | {"run_id": "r"}),
        await client.post("/invocations", json=body | {"stream": True}),
        await client.get("/runs/r"),
    ):
        assert "app:***@db" in answer.text
        assert "hunter22" not in answer.text
        assert "swordfish" not in answer.text
    resumed = (await client.post("/runs/r/resume", json={"budget": {}})).json()
    assert resumed["metadata"]["outcome"] == "ok"
    assert resumed["metadata"]["usage"]["tool_calls"] == 0


@in_sqlite
async def test_a_server_has_only_its_own_graphs_runs_of_a_shared_store(host, store, write):
    text = "specialists: {a: {function: 'tests.helpers:done'}}\nplanner: {steps: [{id: a, specialist: a, task: go}]}\n"
    for folder in ("billing", "support"):
        Path(folder).mkdir()
        write(f"{folder}/agent.yaml", text)
        write(f"{folder}/named.yaml", f"{text}name: shop")
    for id, (own, same, other) in enumerate(
        [
            ("billing/agent.yaml", "./billing/agent.yaml", "support/agent.yaml"),
            ("billing/named.yaml", "support/named.yaml", "billing/agent.yaml"),
            tuple(Agent("test", name=name) for name in ("billing", "billing", "support")),
            (done, done, buy),
        ]
    ):
        own, same, other = [await host(it, store=store) for it in (own, same, other)]
        await own.post("/invocations", json=GO | {"run_id": str(id), "budget": {"max_node_transitions": 0}})
        assert (await own.get(f"/runs/{id}")).status_code == 200
        assert (await same.get(f"/runs/{id}")).status_code == 200
        assert (await other.get(f"/runs/{id}")).status_code == 404
        assert (await other.post(f"/runs/{id}/resume", json={"budget": {}})).status_code == 404


@pytest.mark.parametrize("graph", [Agent("test"), chain(a=done), lambda ctx: "done"], ids=["agent", "graph", "lambda"])
def test_an_object_with_no_name_is_served_only_without_a_store(graph):
    create_app(graph)
    with pytest.raises(ConfigurationError, match="name= on the Agent"):
        create_app(graph, store="runs.db")


async def test_unnamed_files_share_neither_runs_nor_chats(host, write):
    text = "specialists: {a: {function: 'tests.helpers:done'}}\nplanner: {steps: [{id: a, specialist: a, task: go}]}\n"
    own, other = [await host(write(f"{it}/graph.yaml", text), store="runs.db") for it in ("billing", "support")]
    await run_graph(chain(a=done), "go", store="runs.db")
    turn = GO | {"conversation_id": "c"}
    chat = {"threadId": "c", "runId": "r", "messages": [{"role": "user", "content": "go"}]}
    for client, status in ((own, 200), (other, 409)):
        assert (await client.post("/invocations", json=turn)).status_code == status
        assert (await client.post("/chat/ag-ui", json=chat)).status_code == status
        assert (await client.get("/conversations/c")).status_code == status
    assert [len((await it.get("/runs")).json()["runs"]) for it in (own, other)] == [2, 0]


async def test_a_graph_file_that_gains_a_name_keeps_its_runs(host, write):
    text = "specialists: {a: {function: 'tests.helpers:done'}}\nplanner: {steps: [{id: a, specialist: a, task: go}]}\n"
    await (await host(write("graph.yaml", text), store="runs.db")).post("/invocations", json=GO | {"run_id": "old"})
    named = [await host(write(path, f"{text}name: shop"), store="runs.db") for path in ("graph.yaml", "b/graph.yaml")]
    assert [(await it.get("/runs/old")).status_code for it in named] == [200, 404]


async def test_runs_side_by_side_each_keep_to_their_own_caps(host, store):
    model = Scripted(lambda turn: [("search", {"page": turn})], seconds=0.01)
    client = await host(Setup(searcher(model.model), prices=PRICES), store=store)
    caps = [1 + number % 4 for number in range(40)]
    asked = (client.post("/invocations", json=GO | {"budget": {"max_model_requests": cap}}) for cap in caps)
    answers = await asyncio.gather(*asked)
    assert [it.json()["metadata"]["usage"]["model_requests"] for it in answers] == caps
    assert len(model.requests) == sum(caps)


async def test_its_openapi_document_is_whole(host):
    document = (await (await host(Agent(turns().model))).get("/openapi.json")).json()
    named = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert {"ExecutionBudget", "GraphResult"} <= named <= set(document["components"]["schemas"])


async def test_the_command_serves_its_own_targets_runs_and_stores_them_when_it_is_stopped(write):
    write("jobs.py", "import asyncio\nasync def nap(ctx):\n    await asyncio.sleep(float(ctx.query))\nother = nap")
    await asyncio.to_thread(command, "run", "jobs:other", "0", "--run-id", "not-yours")
    words = [
        sys.executable,
        "-m",
        "agent_utilities",
        "serve",
        "jobs:nap",
        "--port",
        "0",
        "--max-cost-usd",
        "1",
        "--max-runs",
        "1",
    ]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            url, store = re.search(
                r"at (http://127\.0\.0\.1:\d+)\. Runs go to (.*)\.", server.stderr.readline()
            ).groups()
            async with httpx2.AsyncClient(base_url=url, timeout=30, trust_env=False) as client:
                assert (await client.get("/runs/not-yours")).status_code == 404
                too_costly = await client.post("/invocations", json=GO | {"budget": {"max_cost_usd": 2}})
                assert too_costly.status_code == 422
                asking = asyncio.create_task(client.post("/invocations", json={"prompt": "60", "run_id": "r"}))

                async def is_running():
                    return (await client.get("/runs/r")).status_code == 200

                await soon(is_running)
                queued = asyncio.create_task(client.post("/invocations", json={"prompt": "0"}))
                answered, _ = await asyncio.wait([queued], timeout=0.3)
                assert not answered
                server.send_signal(signal.SIGTERM)
                assert (await queued).status_code == 503
                server.send_signal(signal.SIGINT)
                assert (await asking).json()["metadata"]["outcome"] == "cancelled"
            assert server.wait(30) == 0
            assert server.stderr.read() == ""
        finally:
            server.kill()
    assert (await load_run("r", store=store)).metadata.outcome == "cancelled"


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGTERM to catch.")
async def test_a_stopped_server_stores_its_background_runs_and_tells_a_chat_that_it_left(write, tmp_path):
    write(
        "jobs.py",
        """
        import asyncio
        from agent_utilities import AgentGraph, Plan, Step
        nap = AgentGraph({"a": lambda ctx: asyncio.sleep(60)}, Plan(steps=[Step(id="a", specialist="a")]), name="nap")
        """,
    )
    store, elsewhere = tmp_path / "runs.db", replace(chain(nap=Gate().step), name="nap")
    others = await start_graph(elsewhere, "go", store=store, conversation_id="c1")
    words = [sys.executable, "-m", "agent_utilities", "serve", "jobs:nap", "--port", "0", "--store", store]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", await asyncio.to_thread(server.stderr.readline)).group()
            async with httpx2.AsyncClient(base_url=url, timeout=30, trust_env=False) as client:
                await client.post("/invocations", json=GO | {"background": True, "run_id": "own"})
                async with client.stream("GET", "/chat/vercel/c1/stream") as chat:
                    server.send_signal(signal.SIGTERM)
                    server.send_signal(signal.SIGINT)
                    await chat.aread()
            assert await asyncio.to_thread(server.wait, 30) == 0
        finally:
            server.kill()
    assert json.loads(chat.text.split("data: ")[-1])["type"] == "error"
    assert [(await load_run(id, store=store)).metadata.outcome for id in ("own", others)] == ["cancelled", "running"]
    await cancel_run(others, store=store)


ACME, GLOBEX = ({"Authorization": f"Bearer {name}-0123456789abcdef"} for name in ("acme", "globex"))
TENANTS = {"acme": "acme-0123456789abcdef", "globex": ["an-older-token-of-globex", "globex-0123456789abcdef"]}


async def buy(ctx):
    async with current_run().spend("it", max_usd=0.6):
        return "bought"


class TestTenants:
    @pytest.fixture
    async def client(self, host, store):
        for tenant in TENANTS:
            await set_quota(tenant, max_cost_usd=1, per="day", store=store)
        return await host(buy, store=store, tenants=TENANTS)

    async def test_the_token_says_whose_quota_pays_and_the_body_cannot(self, client, store):
        posing = await client.post("/invocations", json=GO | {"tenant": "globex"}, headers=ACME)
        assert posing.status_code == 422
        ends = [
            (await client.post("/invocations", json=GO, headers=it)).json()["metadata"] for it in (ACME, ACME, GLOBEX)
        ]
        assert [(it["tenant"], it["budget_dimension"]) for it in ends] == [
            ("acme", None),
            ("acme", "tenant_quota"),
            ("globex", None),
        ]
        assert float((await load_quota("globex", store=store)).cost_usd) == 0.6
        for headers in ({}, {"Authorization": "Bearer acme"}, {"Authorization": "Basic acme-0123456789abcdef"}):
            assert (await client.post("/invocations", json=GO, headers=headers)).status_code == 401

    async def test_one_cannot_read_resume_or_take_the_id_of_anothers_run(self, client, host, store):
        too_little = {"budget": {"max_cost_usd": 0.1}}
        unnamed = (await client.post("/invocations", json=GO | too_little, headers=ACME)).json()["metadata"]["run_id"]
        await client.post("/invocations", json=GO | too_little | {"run_id": "order-1"}, headers=ACME)
        without_tenants = await host(buy, store=store)
        for id in (unnamed, "order-1", "acme:order-1", "nothing%00"):
            for asker, headers in ((client, GLOBEX), (without_tenants, {})):
                assert (await asker.get(f"/runs/{id}", headers=headers)).status_code == 404
                refused = await asker.post(f"/runs/{id}/resume", json={"budget": {}}, headers=headers)
                assert refused.status_code == 404

        for id in ("order-1", "acme:order-1"):
            assert (await client.post("/invocations", json=GO | {"run_id": id}, headers=GLOBEX)).status_code == 200
            assert (await client.post("/invocations", json=GO | {"run_id": id}, headers=ACME)).status_code == 409
            own = await client.get(f"/runs/{id}", headers=ACME)
            assert own.json()["metadata"]["tenant"] == "acme"
        resumed = (await client.post("/runs/order-1/resume", json={"budget": {}}, headers=ACME)).json()["metadata"]
        assert resumed["outcome"] == "ok"
        assert resumed["tenant"] == "acme"
        assert resumed["resumed_from"] == "acme:order-1"

    @in_sqlite
    async def test_a_function_can_say_whose_a_token_is(self, host, store):
        await set_quota("acme", max_cost_usd=1, per="day", store=store)
        client = await host(buy, store=store, tenants={"one": "acme", "two": "initech"}.get)
        answers = [
            await client.post("/invocations", json=GO, headers={"Authorization": f"Bearer {it}"})
            for it in ("one", "two", "six")
        ]
        assert [it.status_code for it in answers] == [200, 500, 401]
        assert "'initech' has no quota" in answers[1].text

    @in_sqlite
    async def test_a_registry_that_is_empty_lets_nobody_in(self, host, store):
        class Registry(dict):
            __call__ = dict.get

        client = await host(buy, store=store, tenants=Registry())
        assert (await client.post("/invocations", json=GO)).status_code == 401
        with pytest.raises(ConfigurationError, match="needs store="):
            create_app(buy, tenants=Registry())

    @in_sqlite
    async def test_one_decides_on_its_own_run_only_if_the_server_says_so(self, host, store):
        await set_quota("acme", max_cost_usd=1, per="day", store=store)
        options = {"store": store, "tenants": TENANTS}
        strict, trusting = await host(MAILING, **options), await host(MAILING, **options, tenants_decide=True)

        async def decide(client, id, decision):
            body = {"budget": {}, "decisions": {"approval-1": decision}}
            return await client.post(f"/runs/{id}/resume", json=body, headers=ACME)

        for id in "abc":
            await strict.post("/invocations", json=GO | {"run_id": id}, headers=ACME)
        for decision in ("approve", "resend", "skip", "happened", ["happened", {"paid": True}]):
            assert (await decide(strict, "a", decision)).status_code == 403
        refused = await decide(strict, "a", "refuse")
        assert refused.json()["metadata"]["outcome"] == "error"
        approved = await decide(trusting, "b", "approve")
        assert approved.json()["results"]["output"] == "sent"

        flags = "--target", f"{__name__}:MAILING", "--decide", "approval-1=approve", "--run-id", "acme:d"
        await asyncio.to_thread(command, "resume", "acme:c", "--store", store, *flags)
        by_the_command = await strict.get("/runs/d", headers=ACME)
        assert by_the_command.json()["results"]["output"] == "sent"

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"tenants": {}}, "at least one tenant"),
            ({"tenants": {"acme-0123456789abcdef": "acme"}}, "^A token of tenant 1 is refused"),
            ({"tenants": dict.fromkeys("ab", "acme-0123456789abcdef")}, "same token"),
            ({"tenants": TENANTS, "token": "mine"}, "not both"),
            ({"tenants": TENANTS, "store": None}, "needs store="),
        ],
    )
    def test_tokens_that_will_not_do(self, options, message, tmp_path):
        with pytest.raises(ConfigurationError, match=message) as refusal:
            create_app(buy, **{"store": tmp_path / "runs.db"} | options)
        assert "0123456789" not in str(refusal.value)

    @pytest.mark.parametrize(
        ("tokens", "message"),
        [("", "at least one"), ("\ufeffa=0123456789abcdef,b=1123456789abcdef\r\nsecret", "token 3 is not")],
    )
    def test_the_command_does_not_start_on_a_bad_variable(self, tokens, message):
        ended = command("serve", "tests.helpers:done", env={"AGENT_UTILITIES_TENANT_TOKENS": tokens})
        assert ended.exit_code == 2
        assert message in ended.stderr
        assert "secret" not in ended.stderr


async def test_a_store_that_is_down_is_a_503_that_does_not_say_where_it_is(host):
    client = await host(buy, store=f"postgresql://me:hunter22@127.0.0.1:{free_port()}/runs")
    for answer in (await client.post("/invocations", json=GO), await client.get("/runs/one")):
        assert answer.status_code == 503
        assert "127.0.0.1" not in answer.text
