"""The service's background runs, lists, conversations and questions."""

import asyncio
import re

import httpx2
import pytest

from agent_utilities import ConfigurationError, current_run, load_quota, load_run, run_graph, set_quota
from agent_utilities.service import create_app
from tests.databases import in_sqlite
from tests.helpers import Gate, audit_of, chain, done, events_in, soon

pytestmark = pytest.mark.anyio

GO, LATER = {"prompt": "go"}, {"prompt": "go", "background": True}
TOKENS = {"auth0|1": "token-of-the-first", "https://id.example/2": "token-of-the-second"}
FIRST, SECOND = ({"authorization": f"Bearer {it}"} for it in TOKENS.values())


async def started(client, body=LATER, path="/invocations", **options):
    answer = await client.post(path, json=body, **options)
    assert answer.status_code == 202, answer.text
    return answer.json()["run_id"]


async def result_of(client, id, **options):
    return events_in((await client.get(f"/runs/{id}/events", **options)).text)[-1]["result"]


async def as_told(ctx):
    if ctx.query == "ask":
        return await current_run().ask("How many?", int)
    if ctx.query == "approve":
        await current_run().approve("Mail it")
    return len(ctx.message_history)


async def test_a_run_outlives_its_connection_and_is_rejoined_on_another_server(host, store):
    graph = chain(first=done, wait=(gate := Gate()).step)
    one, other = await host(graph, store=store), await host(graph, store=store)
    id, text = await started(one), ""
    async with one.stream("GET", f"/runs/{id}/events") as answer:
        async for piece in answer.aiter_text():
            if '"step_id":"wait"' in (text := text + piece):
                break
    assert (await one.get("/ping")).json()["status"] == "HealthyBusy"
    gate.open.set()
    last = re.findall(r"^id: (\d+)", text, re.MULTILINE)[-1]
    text += (await other.get(f"/runs/{id}/events", headers={"last-event-id": last})).text
    assert events_in(text)[-1]["result"]["results"]["output"] == "through"
    assert text == (await other.get(f"/runs/{id}/events")).text
    last = re.findall(r"^id: (\d+)", text, re.MULTILINE)[-1]
    assert (await other.get(f"/runs/{id}/events", headers={"last-event-id": last})).status_code == 204


@in_sqlite
async def test_they_count_against_the_servers_limits_until_they_end_or_are_cancelled(host, store):
    client = await host((gate := Gate()).step, store=store, max_runs=1, max_queued=2)
    running, waiting, unwanted = [await started(client) for _ in range(3)]
    assert (await client.post("/invocations", json=LATER)).status_code == 429
    assert (await client.post(f"/runs/{unwanted}/cancel")).json()["metadata"]["outcome"] == "cancelled"
    assert gate.count == 1
    assert (await client.post(f"/runs/{running}/cancel")).json()["metadata"]["outcome"] == "cancelled"
    gate.open.set()
    assert (await result_of(client, waiting))["results"]["output"] == "through"
    assert gate.count == 2

    async def is_idle():
        return (await client.get("/ping")).json()["status"] == "Healthy"

    await soon(is_idle)


@in_sqlite
async def test_one_that_waits_out_its_deadline_for_a_turn_says_so(host, store):
    client = await host((gate := Gate()).step, store=store, max_runs=1)
    running = await started(client)
    late = await started(client, LATER | {"budget": {"max_duration_seconds": 0.2}})
    assert (await result_of(client, late))["metadata"]["budget_dimension"] == "duration"
    assert gate.count == 1
    await client.post(f"/runs/{running}/cancel")


@in_sqlite
async def test_one_that_is_refused_holds_no_place(host, store):
    client = await host(done, store=store, max_runs=1, max_queued=1)
    await result_of(client, await started(client, LATER | {"run_id": "one"}))
    for _ in range(3):
        assert (await client.post("/invocations", json=LATER | {"run_id": "one"})).status_code == 409


async def test_runs_are_listed_in_pages_and_only_this_graphs(host, store):
    client = await host(as_told, store=store)
    assert (await client.get("/runs")).json() == {"runs": [], "next": None}
    await run_graph(done, "go", store=store, labels={"user": "u1"})
    for number, prompt in enumerate(["ask", "go", "ask", "ask"]):
        await client.post("/invocations", json={"prompt": prompt, "run_id": f"r{number}", "labels": {"user": "u1"}})
    query = {"outcome": "needs_review", "label": "user=u1", "limit": 2}
    first = (await client.get("/runs", params=query)).json()
    second = (await client.get("/runs", params=query | {"before": first["next"]})).json()
    assert [it["run_id"] for it in first["runs"] + second["runs"]] == ["r3", "r2", "r0"]
    assert second["runs"][0]["pending"][0]["json_schema"] == {"type": "integer"}
    assert second["next"] is None
    assert len((await client.get("/runs")).json()["runs"]) == 4


class TestTenants:
    @pytest.fixture
    async def client(self, host, store):
        await set_quota("*", max_cost_usd=1, per="day", store=store)
        return await host(as_told, store=store, tenants=TOKENS)

    async def test_one_cannot_list_rejoin_cancel_or_continue_anothers(self, client):
        body = {"prompt": "ask", "background": True, "run_id": "one", "labels": {"a": "b"}, "conversation_id": "c"}
        for owner, other in ((FIRST, SECOND), (SECOND, FIRST)):
            id = await started(client, body | {"run_id": f"of-{owner is FIRST}"}, headers=owner)
            await result_of(client, id, headers=owner)
            for method, path, json in (
                ("GET", f"/runs/{id}", None),
                ("GET", f"/runs/{id}/events", None),
                ("GET", f"/runs?before={id}", None),
                ("POST", f"/runs/{id}/cancel", None),
                ("POST", f"/runs/{id}/resume", {"budget": {}, "background": True}),
            ):
                assert (await client.request(method, path, json=json, headers=other)).status_code == 404
            for query in ("", "?label=a=b", "?conversation_id=c", "?outcome=needs_review"):
                assert [it["run_id"] for it in (await client.get(f"/runs{query}", headers=owner)).json()["runs"]] == [
                    id
                ]
            [turn] = (await client.get("/conversations/c", headers=owner)).json()["turns"]
            assert turn["run_id"] == id
        going_on = await client.post("/invocations", json=GO | {"conversation_id": "c"}, headers=FIRST)
        assert going_on.json()["results"]["output"] == 2
        assert (await client.get("/runs")).status_code == 401

    @in_sqlite
    async def test_one_can_answer_a_question_but_not_approve(self, client, store):
        client.headers.update(FIRST)
        for prompt in ("ask", "approve"):
            await client.post("/invocations", json={"prompt": prompt, "run_id": prompt})

        def resume(id, decisions, **more):
            return client.post(f"/runs/{id}/resume", json={"budget": {}, "decisions": decisions} | more)

        assert (await resume("approve", {"approval-1": ["approve", {}]})).status_code == 403
        assert (await resume("approve", {"approval-1": ["answer", True]})).status_code == 422
        wrong = await resume("ask", {"question-1": ["answer", "many"]})
        assert (wrong.status_code, "integer" in wrong.text) == (422, True)
        id = (await resume("ask", {"question-1": ["answer", 3]}, decided_by="desk-4", background=True)).json()["run_id"]
        assert (await result_of(client, id))["results"]["output"] == 3
        log = await asyncio.to_thread(audit_of, await load_run(id, store=store), store)
        assert [it["by"] for it in log if it.get("by")] == ["tenant:auth0|1 desk-4"]
        assert (await load_quota("auth0|1", store=store)).max_cost_usd == 1


@in_sqlite
@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/invocations", LATER | {"stream": True}, 422, "drop stream"),
        ("/invocations", GO | {"labels": {"a b": "c"}}, 422, "cannot name a label"),
        ("/invocations", GO | {"conversation_id": "x" * 1_001}, 422, "1,000 bytes"),
        ("/runs?outcom=ok", None, 422, "outcom"),
        ("/runs?label=user", None, 422, "NAME=VALUE"),
        ("/runs?limit=1001", None, 422, "limit"),
        ("/runs?conversation_id=%00", None, 422, "conversation_id"),
        ("/conversations/%00", None, 422, "conversation_id"),
        ("/runs/nothing/events", None, 404, "no run"),
        ("/runs/nothing/cancel", {}, 404, "no run"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(host, store, path, body, status, cause):
    answer = await (await host(done, store=store)).request("GET" if body is None else "POST", path, json=body)
    assert answer.status_code == status
    assert cause in answer.text


@pytest.mark.parametrize("body", [LATER, GO | {"conversation_id": "c"}])
async def test_a_server_with_no_store_says_what_needs_one(host, body):
    answer = await (await host(done)).post("/invocations", json=body)
    assert answer.status_code == 422
    assert "no store" in answer.text


@in_sqlite
def test_workers_are_only_for_a_graph_with_a_name(store):
    with pytest.raises(ConfigurationError, match="none of its own"):
        create_app(done, store=store, temporal="127.0.0.1:1", queue="support")


@in_sqlite
async def test_under_its_own_lifespan_the_service_holds_no_request_open_for_a_run(store):
    app = create_app((gate := Gate()).step, store=store)
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    async with asyncio.timeout(20), app.router.lifespan_context(app), client:
        id = await started(client)
        gate.open.set()
    assert (await load_run(id, store=store)).metadata.outcome == "ok"
