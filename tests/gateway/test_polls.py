"""Waiting for remote jobs."""

import json
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import httpx2
import pytest
from pydantic_ai import Agent

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    GraphResult,
    LoopGuards,
    current_run,
    gateway_tools,
    run_graph,
)
from tests.clock import now, virtual_clock
from tests.helpers import attempts, dimension, done, in_a_step, in_turn, output, pending, plan, statuses, step, turns
from tests.provider import WIRES, Say
from tests.site import API, DROP, HANG, Page, Remote

pytestmark = pytest.mark.anyio

RUNNING, DONE = Page(body={"state": "running", "percent": 40}), Page(body={"state": "done"})


def is_done(response):
    return response.is_success and response.json()["state"] == "done"


def polling(url=API, **options):
    return lambda run: run.poll(url, **{"operation": "ea91", "until": is_done} | options)


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_job_that_never_finishes_gets_exactly_max_checks_and_is_in_the_handoff(serve, is_sync):
    site = serve(Page(202), RUNNING)

    def in_thread() -> None:
        current_run().http.post(f"{site.url}/jobs")
        polling(f"{site.url}/jobs/ea91?token=hunter22", interval=0, max_checks=6)(current_run())

    async def on_loop() -> None:
        await current_run().http.post(f"{site.url}/jobs")
        await polling(f"{site.url}/jobs/ea91?token=hunter22", interval=0, max_checks=6)(current_run())

    tool = in_thread if is_sync else on_loop
    model = turns((tool.__name__, {}), (tool.__name__, {}))
    result = await run_graph(Agent(model.model, tools=[tool]), "go", gateway=site.gateway())
    assert dimension(result) == "polls"
    assert [hit.method for hit in site.hits] == ["POST", *["GET"] * 6]
    [job] = result.handoff.pending
    assert job.kind == "job"
    assert job.id == "ea91"
    assert job.last_state == RUNNING.body
    assert len(model.requests) == 1
    assert {call.operation for call in result.external_calls[1:]} == {"ea91"}
    assert (
        result.error
        == "Stopped by polls: the job 'ea91' was not done after 6 checks. Raise max_checks or interval for its poll."
    )
    assert "hunter22" not in result.model_dump_json()
    assert GraphResult.model_validate_json(result.model_dump_json()).handoff == result.handoff


async def test_a_model_exports_polls_and_downloads_with_the_ready_tools(serve):
    site = serve(
        Page(202, {"id": "ea91"}, {"location": "/jobs/ea91"}),
        Page(body={"job": {"state": "queued"}}),
        Page(body={"job": {"state": "DONE"}}),
        Page(body="café".encode("cp1252"), headers={"content-type": "text/csv; charset=cp1252"}),
        Page(body=bytes(40)),
    )
    model = turns(
        ("http_request", {"method": "POST", "url": f"{site.url}/jobs", "json": {"month": 3}}),
        ("http_poll", {"url": f"{site.url}/jobs/ea91", "job_id": "ea91", "field": "job.state", "ends_with": ["done"]}),
        ("http_fetch", {"url": f"{site.url}/file?a=1", "params": {"q": "x&admin=1#"}}),
        ("http_fetch", {"url": f"{site.url}/zip"}),
    )
    agent = Agent(model.model, toolsets=[gateway_tools(headers={"accept": "text/csv"}, poll_interval=0)])
    result = await run_graph(agent, "go", gateway=site.gateway())
    assert output(result) == "answer"
    assert len(model.requests) == 5
    assert json.loads(site.hits[0].body) == {"month": 3}
    assert site.seen[3] == "GET /file?a=1&q=x%26admin%3D1%23"
    assert {hit.headers["accept"] for hit in site.hits} == {"text/csv"}
    assert "'location': '/jobs/ea91'" in model.shown()
    assert "DONE" in model.shown()
    assert "café" in model.shown()
    assert "40 bytes that are not text" in model.shown()


@pytest.mark.parametrize("wire", WIRES)
async def test_the_ready_tools_work_through_each_providers_sdk(serve, provide, wire):
    site = serve(Page(201, b"made"))
    provider = provide(
        in_turn(Say(calls=[("http_request", {"method": "PUT", "url": site.url, "json": [1]})]), Say("ok"))
    )
    result = await run_graph(Agent(provider.model(wire), toolsets=[gateway_tools()]), "go", gateway=site.gateway())
    assert output(result) == "ok"
    assert site.hits[0].body == b"[1]"
    assert "made" in provider.requests[1].text


@virtual_clock
class TestOnTheVirtualClock:
    async def test_it_checks_at_once_and_then_at_its_interval(self):
        remote, started = Remote(Page(404), RUNNING, DONE), now()
        result = await in_a_step(polling(interval=7), remote.gateway())
        assert output(result).json() == DONE.body
        assert [at - started for at in remote.times] == pytest.approx([0, 7, 14])

    @pytest.mark.parametrize("by_a_model", [False, True])
    async def test_by_default_it_backs_off_so_that_its_checks_span_most_of_the_deadline(self, by_a_model):
        remote = Remote(RUNNING)
        if by_a_model:
            model = turns(("http_poll", {"url": API, "job_id": "ea91", "field": "state", "ends_with": ["done"]}))
            result = await run_graph(Agent(model.model, toolsets=[gateway_tools()]), "go", gateway=remote.gateway())
        else:
            result = await in_a_step(polling(), remote.gateway())
        waits = [round(later - earlier, 1) for earlier, later in pairwise(remote.times)]
        assert dimension(result) == "polls"
        assert len(waits) == 29
        assert waits[:3] == [2, 2.3, 2.6]
        assert waits[-1] == 30
        assert sum(waits) == pytest.approx(475, abs=1)

    @pytest.mark.parametrize(("options", "caps"), [({"timeout": 100}, {}), ({}, {"max_duration_seconds": 100})])
    async def test_backing_off_does_not_give_up_before_a_deadline(self, options, caps):
        remote, started = Remote(lambda hit: DONE if hit.at - started > 97 else RUNNING), now()
        result = await in_a_step(polling(**options), remote.gateway(), **caps)
        assert output(result).json() == DONE.body

    @pytest.mark.parametrize(
        ("page", "estimate", "times"),
        [
            (Page(body=RUNNING.body, headers={"retry-after": "30"}), None, [0, 30]),
            (RUNNING, 45, [45, 47]),
            (RUNNING, lambda response: 100 - response.json()["percent"], [0, 60]),
            (RUNNING, lambda response: datetime.now(UTC) + timedelta(seconds=50), [0, 50]),
            (RUNNING, lambda response: None, [0, 2]),
        ],
    )
    async def test_it_waits_for_retry_after_or_an_estimate(self, page, estimate, times):
        remote, started = Remote(page, DONE), now()
        await in_a_step(polling(estimate=estimate), remote.gateway())
        assert [at - started for at in remote.times] == pytest.approx(times, abs=0.5)

    async def test_a_transport_failure_uses_the_retry_allowance_and_no_check(self):
        remote = Remote(DROP, Page(503), RUNNING, DROP, DONE)
        result = await in_a_step(polling(max_checks=2), remote.gateway())
        assert output(result).json() == DONE.body
        assert attempts(result) == ["error", 503, 200, "error", 200]

    @pytest.mark.parametrize(("page", "sent"), [(DROP, 4), (Page(503), 4), (Page(401), 2)])
    async def test_a_job_that_cannot_be_checked_is_kept_with_its_last_state(self, page, sent):
        remote = Remote(RUNNING, page)
        result = await in_a_step(polling(), remote.gateway())
        assert pending(result, "error") == ["job"]
        assert isinstance(result.exception, httpx2.HTTPError)
        assert result.handoff.pending[0].last_state == RUNNING.body
        assert len(remote.hits) == sent

    @pytest.mark.parametrize(("page", "sent", "seconds"), [(RUNNING, 3, 8), (HANG, 1, 10)])
    async def test_it_has_a_deadline_of_its_own(self, page, sent, seconds):
        remote = Remote(page)
        result = await in_a_step(polling(interval=4, timeout=10), remote.gateway())
        assert dimension(result) == "polls"
        assert len(remote.hits) == sent
        assert "Raise timeout" in result.error
        assert result.metadata.usage.duration_seconds == pytest.approx(seconds)

    async def test_it_does_not_sleep_past_the_runs_deadline(self):
        result = await in_a_step(polling(estimate=lambda response: 3_600), Remote(RUNNING).gateway())
        assert dimension(result) == "duration"
        assert result.metadata.usage.duration_seconds == 0
        assert result.handoff.pending[0].id == "ea91"
        assert result.handoff.suggested_budget.max_duration_seconds == 3_600

    async def test_polling_a_job_again_does_not_start_its_checks_anew(self):
        remote = Remote(RUNNING)
        poll = ("http_poll", {"url": API, "job_id": "ea91", "field": "state", "ends_with": ["done"]})
        agent = Agent(turns(poll, poll, poll).model, toolsets=[gateway_tools(max_checks=4)])
        result = await run_graph(agent, "go", gateway=remote.gateway(), guards=LoopGuards(tool_timeout_seconds=3))
        assert dimension(result) == "polls"
        assert len(remote.hits) == 4
        assert result.handoff.pending[0].last_state == RUNNING.body

    async def test_a_job_id_that_json_cannot_carry_still_dumps(self):
        result = await in_a_step(polling(operation="\ud800", max_checks=1), Remote(RUNNING).gateway())
        dumped = json.loads(result.model_dump_json())
        assert dumped["handoff"]["pending"][0]["id"] == "\\ud800"

    @pytest.mark.parametrize("charset", ["hex", "rot13", "unheard-of"])
    async def test_a_page_with_a_false_charset_is_read_as_utf8(self, charset):
        model = turns(("http_fetch", {"url": API}))
        gateway = Remote(
            Page(body="café".encode(), headers={"content-type": f"text/plain; charset={charset}"})
        ).gateway()
        await run_graph(Agent(model.model, toolsets=[gateway_tools()]), "go", gateway=gateway)
        assert "café" in model.shown()

    async def test_each_check_is_an_external_attempt(self):
        remote = Remote(RUNNING)
        result = await in_a_step(polling(), remote.gateway(), max_external_attempts=4)
        assert dimension(result) == "external_attempts"
        assert len(remote.hits) == 4
        assert result.handoff.pending[0].id == "ea91"

    @pytest.mark.parametrize(
        ("answer", "summary"), [(Page(204), "was cancelled"), (Page(409), "not known to have ended")]
    )
    async def test_the_job_is_cancelled_only_if_the_caller_gave_a_way(self, answer, summary):
        remote = Remote(RUNNING, RUNNING, answer)

        async def cancel():
            return await current_run().http.delete(API)

        result = await in_a_step(polling(max_checks=2, cancel=cancel), remote.gateway())
        assert dimension(result) == "polls"
        assert remote.seen[2:] == ["DELETE /"]
        assert summary in result.handoff.pending[0].summary

    async def test_a_job_that_calls_back_is_left_pending_and_found_done_by_the_next_run(self):
        remote = Remote(RUNNING, DONE)

        async def wait(ctx):
            return (await polling(calls_back=True)(current_run())).json()

        steps = plan(step("wait", optional=True), step("after", "other", "wait"), step("beside", "other"))
        graph = AgentGraph({"worker": wait, "other": done}, steps)
        first = await run_graph(graph, "go", gateway=remote.gateway())
        assert pending(first) == ["job"]
        assert first.handoff.pending[0].id == "ea91"
        assert first.results.partial_results == {"beside": "done"}
        assert len(remote.hits) == 1
        second = await run_graph(graph, "go", gateway=remote.gateway())
        assert second.results.partial_results["wait"] == DONE.body

    @pytest.mark.parametrize(
        "options",
        [{"max_checks": 0}, {"interval": -1}, {"timeout": float("nan")}, {"until": "done"}, {"estimate": "soon"}],
    )
    async def test_a_bad_argument_is_named(self, options):
        remote = Remote()
        result = await in_a_step(polling(**options), remote.gateway())
        assert type(result.exception) is ConfigurationError
        [argument] = options
        assert argument in result.error
        assert remote.hits == []

    async def test_the_ready_tools_tell_the_model_what_went_wrong(self):
        poll = {"url": API, "job_id": "j", "field": "status", "ends_with": ["done"]}
        model = turns(
            *(
                ("http_fetch", {"url": url})
                for url in ("https://other.test", "no url", "https://a\r\n.test", f"{API}/down")
            ),
            ("http_request", {"method": "POST", "url": "http://[bad"}),
            ("http_poll", poll),
        )
        gateway = Remote(lambda hit: DROP if "down" in hit.path else RUNNING).gateway()
        result = await run_graph(Agent(model.model, toolsets=[gateway_tools()]), "go", gateway=gateway)
        assert pending(result) == ["job"]
        assert statuses(result) == ["error"] * 6
        assert "no field 'status'" in model.shown()

    async def test_the_ready_tools_show_their_scope_and_are_left_out_without_one(self):
        model = turns()
        await run_graph(Agent(model.model, toolsets=[gateway_tools()]), "go", gateway=Remote().gateway(write=[]))
        _, info = model.requests[0]
        assert [tool.name for tool in info.function_tools] == ["http_fetch", "http_poll"]
        for tool in info.function_tools:
            assert tool.description.endswith(API)
