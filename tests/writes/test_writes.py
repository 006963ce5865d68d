"""What a write's outcome is, and what doubt about one stops."""

import asyncio
import gc
import hashlib
import json
import smtplib
import threading
import tracemalloc
import uuid
from contextlib import suppress

import httpx2
import pytest
from pydantic_ai import Agent, ModelRetry, Tool
from pydantic_ai.tools import ToolAnnotations

from agent_utilities import (
    AgentGraph,
    AmbiguousWrite,
    ConfigurationError,
    ExecutionBudget,
    Gateway,
    LoopGuards,
    NotWritten,
    Specialist,
    UrlScope,
    Verdict,
    current_run,
    gateway_tools,
    run_graph,
)
from agent_utilities.gateway import bodies
from tests.clock import virtual_clock
from tests.helpers import attempts, dimension, done, in_a_step, output, pending, plan, statuses, step, turns
from tests.site import API, DROP, HANG, Page, Remote, redirect

pytestmark = pytest.mark.anyio

WRITE = {"effect": "write"}
ONE_SECOND = LoopGuards(tool_timeout_seconds=1)


def answer(status, content=b"", path=""):
    return httpx2.Response(status, content=content, request=httpx2.Request("GET", API + path))


def caused_by(error, cause):
    error.__cause__ = cause
    return error


def operation(id, *, finds):
    async def send():
        return (await current_run().http.post(API)).text

    async def lookup(id):
        return finds

    return current_run().write(id, send, lookup=lookup)


@pytest.mark.parametrize("lost", [DROP, Page(201, missing=5), Page(500), Page(504)])
async def test_a_post_that_loses_its_answer_is_received_once_however_the_model_insists(serve, lost):
    site = serve(lost, Page(201))

    async def post(body: str, path: str = "/invoices?a=1&b=2", key: str = "") -> int:
        headers = {"Idempotency-Key": key} if key else {}
        return (await current_run().http.post(site.url + path, content=body, headers=headers)).status_code

    first = ("post", {"body": '{"to": "acme", "usd": 5}'})
    model = turns(
        [first, first],
        first,
        ("post", {"body": '{ "usd":5.0,"to":"acme" }'}),
        ("post", first[1] | {"path": "/x/../%69nvoices/?b=2&a=1#again"}),
        ("post", first[1] | {"key": "new"}),
        ("post", {"body": '{"to": "other", "usd": 5}'}),
    )
    result = await run_graph(Agent(model.model, tools=[post]), "go", gateway=site.gateway())
    assert len(site.hits) == 1
    assert b"acme" in site.hits[0].body
    assert pending(result) == ["ambiguous_write"]
    assert result.results.draft == "answer"
    assert result.metadata.usage.side_effects == 1
    assert model.shown().count("may or may not have taken effect") == 7
    assert result.handoff.pending[0].details == {"to": "acme", "usd": 5}


async def test_the_ready_tool_sends_nothing_more_after_an_ambiguous_write(serve):
    site = serve(DROP, Page(201))

    def request(path, **body):
        return "http_request", {"method": "POST", "url": site.url + path, "json": body}

    model = turns(
        [request("/pay", usd=5), request("/pay", usd="5")], request("/Pay/?retry=1", usd=5), request("/notes")
    )
    result = await run_graph(Agent(model.model, toolsets=[gateway_tools()]), "go", gateway=site.gateway())
    assert site.seen == ["POST /pay"]
    assert pending(result) == ["ambiguous_write"]


async def test_a_streamed_answer_that_breaks_off_is_ambiguous(serve):
    site = serve(Page(200, missing=5))

    async def work(run):
        for _ in range(2):
            with pytest.raises(AmbiguousWrite):
                async with run.http.stream("POST", site.url) as response:
                    await response.aread()

    assert pending(await in_a_step(work, site.gateway())) == ["ambiguous_write"]
    assert len(site.hits) == 1


async def test_a_write_that_never_connected_is_not_ambiguous(serve):
    site = serve()
    site.close()
    result = await in_a_step(lambda run: run.http.post(site.url), site.gateway())
    assert pending(result, "error") == []
    assert type(result.exception) is httpx2.ConnectError


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_write_in_flight_at_the_deadline_is_in_the_handoff(serve, is_sync):
    site = serve(HANG)

    async def on_loop(ctx):
        await current_run().http.post(site.url)

    work = (lambda ctx: current_run().http.post(site.url)) if is_sync else on_loop
    result = await run_graph(work, "go", gateway=site.gateway(), budget=ExecutionBudget(max_duration_seconds=0.5))
    assert pending(result, "budget_exceeded") == ["ambiguous_write"]
    assert "write-1" in result.error


async def test_a_write_that_a_cut_off_thread_finishes_is_not_sent_again(serve):
    is_cut_off = threading.Event()
    site = serve(lambda hit: is_cut_off.wait(10) and Page(201))

    def pay(note: str) -> int:
        if note == "b":
            is_cut_off.set()
        return current_run().http.post(site.url, json=5).status_code

    model = turns(("pay", {"note": "a"}), ("pay", {"note": "b"}))
    result = await run_graph(Agent(model.model, tools=[Tool(pay, timeout=0.5)]), "go", gateway=site.gateway())
    assert output(result) == "answer"
    assert statuses(result) == ["timeout", "ok"]
    assert attempts(result) == [201, "replayed"]


async def test_a_lookup_settles_a_write_in_a_def_step(serve):
    site = serve(DROP, Page(body={"id": 7}))

    def work(ctx):
        run = current_run()
        return run.write("inv-7", lambda: run.http.post(site.url), lookup=lambda id: run.http.get(f"{site.url}/{id}"))

    result = await run_graph(work, "go", gateway=site.gateway())
    assert output(result).json() == {"id": 7}
    assert site.seen == ["POST /", "GET /inv-7"]


@pytest.mark.parametrize("is_sync", [True, False])
async def test_a_lookups_no_is_not_trusted_while_the_write_may_still_be_running(test_is_over, is_sync):
    sent = []

    def in_thread():
        sent.append(1)
        test_is_over.wait()

    async def on_loop():
        await asyncio.to_thread(in_thread)

    async def pay() -> None:
        await current_run().write("pay", in_thread if is_sync else on_loop, lookup=lambda id: None)

    agent = Agent(turns(("pay", {}), ("pay", {})).model, tools=[Tool(pay, timeout=0.3)])
    result = await run_graph(agent, "go")
    test_is_over.set()  # The event loop waits for `to_thread` as it closes.
    assert pending(result) == ["ambiguous_write"]
    assert sent == [1]


@virtual_clock
class TestOnTheVirtualClock:
    async def test_a_tool_that_makes_a_new_body_each_time_is_not_called_again(self):
        remote = Remote(DROP, Page())

        async def invoice(customer: str, usd: int = 5) -> None:
            await current_run().http.post(API, json={"id": str(uuid.uuid4())})

        model = turns(*(("invoice", {"customer": "acme"} | more) for more in ({}, {}, {"usd": "5"})))
        result = await run_graph(Agent(model.model, tools=[invoice]), "go", gateway=remote.gateway())
        assert len(remote.hits) == 1
        assert statuses(result) == ["error", "denied", "denied"]

    @pytest.mark.parametrize("is_caught", [False, True])
    async def test_nothing_is_replanned_over_an_ambiguous_write(self, is_caught):
        remote = Remote(DROP, Page())

        async def worker(ctx):
            with suppress(*([AmbiguousWrite] if is_caught else [])):
                await current_run().http.post(API, json=ctx.task)

        async def planner(ctx):
            return plan(step(uuid.uuid4().hex, task=uuid.uuid4().hex), step("other", "other"))

        async def verifier(ctx):
            return Verdict(ok=False)

        graph = AgentGraph({"worker": worker, "other": done}, planner, verifier)
        result = await run_graph(graph, "go", gateway=remote.gateway())
        assert pending(result) == ["ambiguous_write"]
        assert len(remote.hits) == 1
        assert result.results.partial_results["other"] == "done"

    async def test_a_nested_run_is_no_way_round_and_cannot_hide_one(self):
        remote = Remote(DROP, Page())

        async def inner(ctx):
            await current_run().http.post(API)

        async def outer(run):
            return [await run_graph(inner, query, gateway=remote.gateway()) for query in ("once", "twice")]

        assert pending(await in_a_step(outer)) == ["ambiguous_write"]
        assert len(remote.hits) == 1

    async def test_a_nested_run_does_not_replan_around_a_doubt_outside_it(self):
        plans = []

        async def planner(ctx):
            plans.append(ctx.feedback)
            return plan(step("a"))

        async def worker(ctx):
            await current_run().http.post(f"{API}/next")

        async def outer(run):
            with suppress(AmbiguousWrite):
                await run.http.post(API)
            return (await run_graph(AgentGraph({"worker": worker}, planner), "go")).metadata.outcome

        result = await in_a_step(outer, (remote := Remote(DROP, Page())).gateway())
        assert result.results.draft == "needs_review"
        assert plans == [None]
        assert remote.seen == ["POST /"]

    async def test_a_write_that_a_step_leaves_in_flight_is_not_hidden(self):
        async def work(run):
            task = asyncio.create_task(run.http.post(API))
            await asyncio.sleep(1)
            return task

        result = await in_a_step(work, Remote(HANG).gateway())
        result.results.draft.cancel()
        assert pending(result) == ["ambiguous_write"]

    async def test_a_step_that_has_returned_keeps_its_result_if_the_deadline_finds_its_write_in_flight(self):
        async def work(ctx):
            tasks.append(asyncio.create_task(current_run().http.post(API)))
            await asyncio.sleep(1)
            return "finished"

        tasks, budget = [], ExecutionBudget(max_duration_seconds=5)
        result = await run_graph(work, "go", gateway=Remote(HANG).gateway(), budget=budget)
        await asyncio.gather(*tasks, return_exceptions=True)
        assert result.results.partial_results == {"main": "finished"}
        assert pending(result, "budget_exceeded") == ["ambiguous_write"]

    async def test_a_cancelled_run_logs_what_it_leaves(self, caplog):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(in_a_step(lambda run: run.http.post(API), Remote(HANG).gateway()), 1)
        assert "was cancelled, and leaves write-1" in caplog.text

    @pytest.mark.parametrize(
        ("status", "outcome", "posts", "told"),
        [
            (Page(body=b"invoice 7"), "ok", 1, "invoice 7"),
            (Page(404), "ok", 2, "did not take effect"),
            (Page(500), "needs_review", 1, "may or may not"),
        ],
    )
    @pytest.mark.parametrize("lost", [DROP, HANG, Page(504)])
    async def test_a_lookup_settles_an_ambiguous_write(self, lost, status, outcome, posts, told):
        if lost is not DROP and posts == 2:  # The server may still be working on it, so its no proves nothing.
            outcome, posts, told = "needs_review", 1, "may or may not"
        remote = Remote(lost, lambda hit: status if hit.method == "GET" else Page(201))

        async def invoice() -> str:
            run = current_run()

            async def send():
                return (await run.http.post(API, json=str(uuid.uuid4()))).text

            async def lookup(id):
                response = await run.http.get(f"{API}/{id}")
                return None if response.status_code == 404 else response.raise_for_status().text

            return await run.write("inv-7", send, lookup=lookup)

        model = turns(("invoice", {}), ("invoice", {}))
        agent = Agent(model.model, tools=[invoice])
        result = await run_graph(agent, "go", gateway=remote.gateway(), guards=ONE_SECOND)
        assert result.metadata.outcome == outcome
        assert remote.seen.count("POST /") == posts
        assert told in model.shown(1)
        assert result.external_calls[0].operation == "inv-7"
        assert result.metadata.usage.side_effects == posts
        if result.handoff:
            assert [it.operation for it in result.handoff.pending] == ["inv-7"]
        else:
            assert outcome == "ok"

    @pytest.mark.parametrize(
        ("declared", "calls", "outcome", "side_effects"),
        [
            ({"metadata": WRITE}, 1, "needs_review", 1),
            ({"annotations": ToolAnnotations(read_only=False)}, 1, "needs_review", 1),
            ({"annotations": ToolAnnotations(destructive=True)}, 1, "needs_review", 1),
            ({}, 2, "ok", 0),
            ({"annotations": ToolAnnotations(long_running=True)}, 2, "ok", 0),
            ({"metadata": {"effect": "read"}}, 3, "ok", 0),
            ({"annotations": ToolAnnotations(read_only=True)}, 3, "ok", 0),
        ],
    )
    @pytest.mark.parametrize("own_timeout", [None, 0.5])
    async def test_a_tool_that_is_cut_off_is_repeated_only_if_it_reads(
        self, declared, calls, outcome, side_effects, own_timeout
    ):
        made = []

        async def mail(to: str) -> None:
            made.append(to)
            await asyncio.sleep(5 if len(made) == 1 else 0)

        model = turns(*(("mail", {"to": to}) for to in "aab"))
        agent = Agent(model.model, tools=[Tool(mail, timeout=own_timeout, **declared)])
        result = await run_graph(agent, "go", guards=ONE_SECOND)
        assert len(made) == calls
        assert result.metadata.outcome == outcome
        assert result.metadata.usage.side_effects == side_effects
        assert statuses(result) == ["timeout", "ok" if calls == 3 else "denied", "denied" if calls == 1 else "ok"]
        assert ("have taken effect" in model.shown()) == (calls < 3)

    @pytest.mark.parametrize(
        ("error", "outcome"),
        [
            *(
                (it, "needs_review")
                for it in (
                    TimeoutError(),
                    httpx2.ReadTimeout(""),
                    smtplib.SMTPServerDisconnected(),
                    httpx2.HTTPStatusError("", request=None, response=answer(504)),
                )
            ),
            *((it, "needs_review") for it in (ValueError(), httpx2.ConnectTimeout(""), ConnectionRefusedError())),
            (caused_by(ModelRetry("Try again."), OSError("connection closed")), "needs_review"),
        ],
    )
    async def test_a_declared_write_that_raises_is_ambiguous_whatever_the_class(self, error, outcome):
        async def mail(ctx=None) -> None:
            raise error

        tool = Tool.from_schema(mail, name="mail", description="", json_schema={"type": "object"})
        tool.metadata = WRITE
        as_step = AgentGraph({"worker": Specialist(mail, effect="write")}, plan(step("a")))
        for graph in (Agent(turns(("mail", {})).model, tools=[tool]), as_step):
            assert (await run_graph(graph, "go")).metadata.outcome == outcome

    @pytest.mark.parametrize("is_group", [False, True])
    async def test_a_failure_to_connect_does_not_excuse_another_calls_lost_answer(self, is_group):
        async def worker(ctx):
            if is_group:
                raise ExceptionGroup("both", [httpx2.ConnectError(""), httpx2.ReadTimeout("")])
            try:
                raise httpx2.ReadTimeout("")
            except httpx2.ReadTimeout:
                raise httpx2.ConnectError("")  # noqa: B904

        graph = AgentGraph({"worker": Specialist(worker, effect="write")}, plan(step("a")))
        assert pending(await run_graph(graph, "go")) == ["ambiguous_write"]

    async def test_a_write_that_was_settled_inside_does_not_hide_a_later_doubt(self):
        async def worker(ctx):
            await operation("a", finds="found")
            raise TimeoutError

        graph = AgentGraph({"worker": Specialist(worker, effect="write")}, plan(step("a")))
        result = await run_graph(graph, "go", gateway=Remote(DROP).gateway())
        assert pending(result) == ["ambiguous_write"]

    @pytest.mark.parametrize(
        ("finds", "outcome"),
        [
            *((it, "ok") for it in (True, "in_7", {"id": 7}, answer(200, b"{}", "/invoices/a"))),
            *((it, "error") for it in (None, False, answer(404))),
            *((it, "needs_review") for it in (0, [], {}, "", answer(503), answer(204, b"", "/a"))),
            *((answer(200, b'{"orders": []}', it), "needs_review") for it in ("/orders", "/orders?ref=a", "/data")),
        ],
    )
    async def test_what_a_lookup_can_answer(self, finds, outcome):
        result = await in_a_step(lambda run: operation("a", finds=finds), Remote(DROP).gateway())
        assert result.metadata.outcome == outcome
        has_advice = "Have it return the write's answer, or None" in str(result.handoff)
        assert has_advice == (outcome == "needs_review")

    @pytest.mark.parametrize(("status", "outcome"), [(500, "error"), (502, "needs_review"), (520, "needs_review")])
    async def test_a_lookups_no_settles_an_error_only_if_the_server_itself_gave_it(self, status, outcome):
        result = await in_a_step(lambda run: operation("a", finds=None), Remote(Page(status)).gateway())
        assert result.metadata.outcome == outcome

    @pytest.mark.parametrize(
        ("page", "sent", "outcome"),
        [
            *((Page(status), 1, "ok") for status in (200, 202, 204, 302, 303)),
            *((Page(status), 2, "ok") for status in (400, 402, 409, 429)),
            (redirect("/orders/", 301), 2, "ok"),
            (Page(503, headers={"retry-after": "1"}), 2, "ok"),
            *((Page(status), 1, "needs_review") for status in (300, 304, 408, 500, 501, 503, 520)),
        ],
    )
    async def test_a_status_says_whether_a_write_is_done_refused_or_ambiguous(self, page, sent, outcome):
        remote = Remote(page, Page())

        async def work(run):
            async def send():
                return await run.http.post(API)

            return [(await run.write("a", send)).status_code for _ in range(2)]

        result = await in_a_step(work, remote.gateway())
        assert remote.seen == ["POST /"] * sent
        assert result.metadata.outcome == outcome

    @pytest.mark.parametrize("refusal", [NotWritten("The bank is closed."), ModelRetry("The bank is closed.")])
    @pytest.mark.parametrize(("posts", "ended"), [(False, ["error", "ok"]), (True, ["error", "denied"])])
    async def test_a_declared_write_can_say_that_nothing_happened_unless_something_did(self, refusal, posts, ended):
        async def pay(usd: int) -> None:
            if posts:
                await current_run().http.post(API)
            if usd == 1:
                raise refusal

        model = turns(("pay", {"usd": 1}), ("pay", {"usd": 2}))
        result = await run_graph(
            Agent(model.model, tools=[Tool(pay, metadata=WRITE)]), "go", gateway=Remote().gateway()
        )
        assert statuses(result) == ended
        assert result.metadata.outcome == ("needs_review" if posts else "ok")
        assert "The bank is closed." in model.shown()

    async def test_doubt_stops_its_work_and_no_other(self):
        async def doubtful(ctx):
            for path in ("/lost", "/next"):
                with suppress(AmbiguousWrite):
                    await current_run().http.post(API + path)

        async def other(ctx):
            await asyncio.sleep(1)
            await current_run().http.post(f"{API}/other")

        remote, graph = (
            Remote(DROP, Page()),
            AgentGraph({"a": doubtful, "b": other}, plan(step("a", "a"), step("b", "b"))),
        )
        result = await run_graph(graph, "go", gateway=remote.gateway())
        assert pending(result) == ["ambiguous_write"]
        assert remote.seen == ["POST /lost", "POST /other"]

    async def test_an_undeclared_tool_that_timed_out_runs_again_after_another_call(self):
        mended = []

        async def run_tests() -> str:
            await asyncio.sleep(0 if mended else 60)
            return "passed"

        async def mend() -> None:
            mended.append(1)

        model = turns(("run_tests", {}), ("run_tests", {}), ("mend", {}), ("run_tests", {}))
        result = await run_graph(Agent(model.model, tools=[run_tests, mend]), "go", guards=ONE_SECOND)
        assert statuses(result) == ["timeout", "denied", "ok", "ok"]

    @pytest.mark.parametrize(
        ("path", "effect", "sent"), [("/api/search", "read", 2), ("/api/orders", "write", 1), ("/other", "write", 1)]
    )
    async def test_a_post_that_a_read_scope_names_is_a_read_in_every_way(self, path, effect, sent):
        remote = Remote(DROP, Page())
        gateway = remote.gateway(
            read=[API, UrlScope(url=f"{API}/api", methods=["POST"])], write=[API, f"{API}/api/orders"]
        )
        result = await in_a_step(lambda run: run.http.post(API + path, json="query"), gateway)
        assert [it.effect for it in result.external_calls] == [effect] * sent
        assert len(remote.hits) == sent
        assert result.metadata.usage.side_effects == 2 - sent
        assert (result.metadata.outcome == "ok") == (effect == "read")

    async def test_an_operation_is_made_once_and_answers_for_itself_alone(self):
        remote = Remote(DROP, Page(429, b"busy"), Page(body=b"second"))

        async def work(run):
            return [await operation(id, finds=f"found {id}") for id in "abbab"]

        result = await in_a_step(work, remote.gateway())
        assert output(result) == ["found a", "busy", "second", "found a", "second"]
        assert len(remote.hits) == 3

    async def test_twins_both_get_what_a_slow_lookup_finds(self):
        async def work(run):
            async def send():
                await run.http.post(API)

            async def lookup(id):
                return await asyncio.sleep(1, "found")

            return await asyncio.gather(*(run.write("a", send, lookup=lookup) for _ in range(2)))

        remote = Remote(DROP)
        assert output(await in_a_step(work, remote.gateway())) == ["found"] * 2
        assert len(remote.hits) == 1

    async def test_a_settled_operation_does_not_bar_its_step_from_being_done_over(self):
        remote, tries = Remote(DROP), []

        async def worker(ctx):
            tries.append(await operation("a", finds="found"))
            return tries[1]

        async def planner(ctx):
            return plan(step(f"try{len(tries)}"))

        result = await run_graph(AgentGraph({"worker": worker}, planner), "go", gateway=remote.gateway())
        assert output(result) == "found"
        assert len(remote.hits) == 1

    @pytest.mark.parametrize("call", [lambda run: operation("a", finds=0), lambda run: run.approve("Go on")])
    async def test_a_loop_that_swallows_refusals_lets_other_work_run(self, call):
        async def work(run):
            await asyncio.gather(call(run), return_exceptions=True)
            other = asyncio.create_task(asyncio.sleep(0))
            for _ in range(5):
                with suppress(Exception):
                    await call(run)
            return other.done()

        result = await in_a_step(work, Remote(DROP).gateway())
        assert result.results.draft is True

    async def test_a_declared_write_whose_read_fails_is_ambiguous(self):
        async def worker(ctx):
            await current_run().http.get(API)

        graph = AgentGraph({"worker": Specialist(worker, effect="write")}, plan(step("a")))
        result = await run_graph(graph, "go", gateway=Remote(HANG).gateway())
        assert pending(result) == ["ambiguous_write"]

    async def test_a_declared_step_that_is_interrupted_is_ambiguous(self):
        async def worker(ctx):
            await asyncio.sleep(1_000)

        graph = AgentGraph({"worker": Specialist(worker, effect="write")}, plan(step("deploy")))
        result = await run_graph(graph, "go")
        assert pending(result, "budget_exceeded") == ["ambiguous_write"]
        assert result.handoff.pending[0].step_id == "deploy"

    async def test_declared_writes_stop_at_the_cap(self):
        made = []

        async def mail(to: str) -> None:
            made.append(to)

        agent = Agent(turns([("mail", {"to": to}) for to in "abc"]).model, tools=[Tool(mail, metadata=WRITE)])
        result = await run_graph(agent, "go", budget=ExecutionBudget(max_side_effects=2))
        assert dimension(result) == "side_effects"
        assert made == ["a", "b"]
        assert statuses(result) == ["ok", "ok", "denied"]

    @pytest.mark.parametrize(("posts", "side_effects"), [(0, 1), (1, 1), (3, 3)])
    async def test_a_declared_write_and_its_one_request_are_one_side_effect(self, posts, side_effects):
        async def worker(ctx):
            for number in range(posts):
                await current_run().http.post(API, json=number)

        graph = AgentGraph({"worker": Specialist(worker, effect="write")}, plan(step("a")))
        budget = ExecutionBudget(max_side_effects=side_effects)
        result = await run_graph(graph, "go", gateway=Remote().gateway(), budget=budget)
        assert result.metadata.outcome == "ok"
        assert result.metadata.usage.side_effects == side_effects

    async def test_a_misspelt_effect_is_refused(self):
        async def mail() -> None: ...

        with pytest.raises(ConfigurationError, match=r"'mail'.*'wirte'"):
            await run_graph(Agent("test", tools=[Tool(mail, metadata={"effect": "wirte"})]), "go")
        with pytest.raises(ConfigurationError, match="effect"):
            Specialist(done, effect="wirte")


class TestALargeBody:
    ROWS = tuple({"id": n, "share": n / 2, "name": "é", "tags": [None, True, {}]} for n in range(2_000))

    async def test_is_read_once_off_the_event_loop_for_the_fingerprint_that_journals_have(self, tmp_path, monkeypatch):
        fingerprint, made = bodies.fingerprint, []

        def watched(*args):
            made.append((threading.current_thread() is threading.main_thread(), fingerprint(*args)))
            return made[-1][1]

        async def upload(ctx):
            await current_run().http.post(API, json=self.ROWS, headers={"idempotency-key": "one"})

        monkeypatch.setattr(bodies, "fingerprint", watched)
        output(await run_graph(upload, "go", gateway=Remote().gateway(), store=tmp_path / "runs.db"))
        tidy = json.dumps(self.ROWS, sort_keys=True).replace(".0,", ",")
        [(was_on_the_loop, digest)] = made
        assert not was_on_the_loop
        assert digest == hashlib.sha256(tidy.encode()).hexdigest()

    async def test_that_is_ambiguous_is_barred_in_any_layout_and_shown(self):
        async def upload(run):
            for indent in (None, 1):
                with pytest.raises(AmbiguousWrite) as raised:
                    await run.http.post(API, content=json.dumps(self.ROWS, indent=indent))
            return raised.value.id

        result = await in_a_step(upload, (remote := Remote(DROP)).gateway())
        [write] = result.handoff.pending
        assert len(remote.hits) == 1
        assert write.id == result.results.draft
        assert write.details.startswith('[{"id": 0')

    async def test_is_let_go_once_it_is_accepted(self):
        async def upload(run):
            tracemalloc.start()
            try:
                for n in range(5):
                    await run.http.post(API, content=b"x" * 1_000_000 + b"%d" % n)
                gc.collect()
                return tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()

        gateway = Gateway(write=[API], transport=httpx2.MockTransport(lambda request: httpx2.Response(200)))
        assert output(await in_a_step(upload, gateway)) < 2_000_000

    async def test_is_still_shown_if_its_streamed_answer_breaks_off(self):
        async def broken():
            yield b"half"
            raise httpx2.ReadError("dropped")

        async def upload(run):
            async with run.http.stream("POST", API, json=self.ROWS) as response:
                await response.aread()

        transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=broken()))
        result = await in_a_step(upload, Gateway(write=[API], transport=transport))
        assert pending(result) == ["ambiguous_write"]
        assert result.handoff.pending[0].details.startswith('[{"id":0')
