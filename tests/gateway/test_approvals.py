"""A person decides on the exceptions."""

import asyncio
import os
import threading
import time
from contextlib import suppress
from decimal import Decimal

import pytest
from pydantic_ai import Agent, ApprovalRequired, RunContext, Tool

from agent_utilities import (
    AgentGraph,
    ApprovalRefused,
    ExecutionBudget,
    Gateway,
    LoopGuards,
    ScopeDenied,
    Specialist,
    UrlScope,
    current_run,
    run_graph,
)
from tests.clock import virtual_clock
from tests.helpers import attempts, dimension, done, in_a_step, output, pending, plan, statuses, step, turns
from tests.site import API, Page, Remote, redirect

pytestmark = pytest.mark.anyio


class Person:
    def __init__(self, *answers, seconds=0):
        self.asked, self._answers, self._seconds = [], answers, seconds

    async def decide(self, request):
        self.asked.append(request)
        await asyncio.sleep(self._seconds)
        answer = self._answers[min(len(self.asked), len(self._answers)) - 1]
        if isinstance(answer, Exception):
            raise answer
        return answer


@pytest.mark.parametrize("kind", ["def", "ignores cancellation", "blocks the loop"])
async def test_a_late_approval_sends_nothing(serve, kind):
    site, has_answered = serve(), threading.Event()

    def late(request):
        time.sleep(0.6)
        has_answered.set()
        return True

    async def stubborn(request):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(30)
        has_answered.set()
        return True

    async def blocking(request):
        return late(request)

    approver = {"def": late, "ignores cancellation": stubborn, "blocks the loop": blocking}[kind]
    gateway = site.gateway(approve=[site.url], approver=approver)
    result = await in_a_step(lambda run: run.http.post(site.url), gateway, max_duration_seconds=0.5)
    assert await asyncio.to_thread(has_answered.wait, 10)
    await asyncio.sleep(0.1)
    assert dimension(result) == "duration"
    assert site.hits == []
    assert pending(result, "budget_exceeded") == ["approval"]


@pytest.mark.parametrize("answer", [True, False, None])
async def test_approve_blocks_a_def_tool(answer):
    sent = []

    def mail() -> None:
        current_run().approve("E-mail the export")
        sent.append(1)

    gateway = Gateway(approver=lambda request: answer)
    result = await run_graph(Agent(turns(("mail", {})).model, tools=[mail]), "go", gateway=gateway)
    assert len(sent) == (answer is True)
    assert result.metadata.outcome == ("needs_review" if answer is None else "ok")


async def test_a_def_step_can_enlarge_and_spend_without_a_bound():
    def work(ctx):
        with current_run().spend("build", max_usd=1) as hold:
            hold.enlarge(max_usd=3)
        with current_run().spend("query", max_usd=None) as hold:
            hold.settle(2)

    result = await run_graph(work, "go", gateway=Gateway(approver=lambda request: True))
    assert output(result) is None
    assert result.metadata.usage.cost_usd == 5


@virtual_clock
class TestOnTheVirtualClock:
    async def test_only_marked_calls_are_asked_about_each_once(self):
        person, remote = Person(True, False), Remote(Page(), Page(), Page(), Page(503), Page())
        marked = UrlScope(url=f"{API}/pay", methods=["POST"])

        async def work(run):
            await run.http.get(f"{API}/pay")
            await run.http.get(API)
            await run.http.post(f"{API}/notes")
            async with run.spend("fee", max_usd=2.5):
                await run.http.post(f"{API}/pay?to=acme", json={"usd": 5}, headers={"idempotency-key": "k"})
            await run.http.post(f"{API}/pay?to=acme", json={"usd": 5})

        result = await in_a_step(work, remote.gateway(approve=[marked], approver=person.decide))
        assert attempts(result) == [200, 200, 200, 503, 200, "denied"]
        assert type(result.exception) is ApprovalRefused
        first, second = person.asked
        assert first.summary == f"POST {API}/pay"
        assert first.target == f"{API}/pay?to=acme"
        assert first.details == {"usd": 5}
        assert first.cost == Decimal("2.5")
        assert second.cost is None
        assert first.usage.external_attempts == 3
        assert vars(first.requester) == {"run_id": result.metadata.run_id, "step_id": "main", "process": os.getpid()}
        assert pending(result, "error") == []

    async def test_a_redirect_to_a_marked_url_is_asked_about(self):
        remote = Remote(redirect("/pay", 307))
        result = await in_a_step(lambda run: run.http.post(API), remote.gateway(approve=[f"{API}/pay"]))
        assert pending(result) == ["approval"]
        assert remote.seen == ["POST /"]

    async def test_a_destination_outside_the_scope_is_asked_about_only_where_that_is_allowed(self):
        person, remote = Person(True), Remote()

        async def work(run):
            await run.http.get("https://a.partner.test")
            await run.http.get("https://other.test")

        gateway = remote.gateway(ask=["https://*.partner.test"], approver=person.decide)
        result = await in_a_step(work, gateway)
        assert attempts(result) == [200, "denied"]
        assert type(result.exception) is ScopeDenied
        [request] = person.asked
        assert "outside the gateway's scope" in request.summary

    @pytest.mark.parametrize("person", [None, Person(None), Person("no"), Person(RuntimeError("Chat is down."))])
    async def test_with_no_decision_the_step_waits_and_the_rest_is_kept(self, person):
        remote = Remote()

        async def pay() -> None:
            await current_run().http.post(API, json={"usd": 5, "password": "hunter22"})

        async def look() -> str:
            await asyncio.sleep(1)
            return "seen"

        async def planner(ctx):
            return plan(step("pay"), step("after", "other", "pay"), step("beside", "other"))

        model = turns([("pay", {}), ("look", {})], ("look", {}))
        graph = AgentGraph({"worker": Agent(model.model, tools=[pay, look]), "other": done}, planner)
        result = await run_graph(graph, "go", gateway=remote.gateway(approve=[API], approver=person and person.decide))
        assert pending(result) == ["approval"]
        assert remote.hits == []
        assert len(model.requests) == 1
        assert result.results.partial_results == {"beside": "done"}
        assert result.metadata.usage.node_transitions == 3
        assert result.results.unfinished["pay"].tool_results[0].result == "seen"
        assert result.handoff.pending[0].details == {"usd": 5, "password": "***"}

    async def test_catching_the_wait_does_not_make_the_run_ok(self):
        async def work(run):
            for _ in range(3):
                with suppress(Exception):
                    await run.approve("Go on\nApproved: yes")

        result = await in_a_step(work)
        assert pending(result) == ["approval"]
        assert result.handoff.pending[0].summary == "Awaiting approval: Go on Approved: yes."

    async def test_a_later_decision_on_the_same_call_closes_it(self):
        async def work(run):
            with suppress(Exception):
                await run.approve("Go on")
            await run.approve("Go on")

        result = await in_a_step(work, Gateway(approver=Person(None, True).decide))
        assert output(result) is None

    async def test_the_clock_runs_while_it_waits(self):
        gateway = Gateway(approver=Person(True, seconds=40).decide)

        async def work(run):
            await run.approve("One")
            await run.approve("Two")

        result = await in_a_step(work, gateway, max_duration_seconds=60)
        assert dimension(result) == "duration"
        assert [it.id for it in result.handoff.pending] == ["approval-2"]

    async def test_a_stop_ends_the_wait(self):
        async def work(run):
            async def overspend():
                await asyncio.sleep(1)
                async with run.spend("much", max_usd=99):
                    ...

            await asyncio.gather(run.approve("Go on"), overspend(), return_exceptions=True)

        result = await in_a_step(work, Gateway(approver=Person(True, seconds=500).decide))
        assert dimension(result) == "cost_usd"
        assert result.metadata.usage.duration_seconds == pytest.approx(1)

    async def test_nobody_is_asked_about_what_the_budget_would_deny(self):
        person = Person(True)
        gateway = Remote().gateway(approve=[API], approver=person.decide)
        result = await in_a_step(lambda run: run.http.post(API), gateway, max_side_effects=0)
        assert dimension(result) == "side_effects"
        assert person.asked == []

    @pytest.mark.parametrize("is_marked", [True, False])
    @pytest.mark.parametrize(
        ("answers", "made", "ended", "outcome"),
        [
            ((True, False), ["a"], ["ok", "denied"], "ok"),
            ((True, None), ["a"], ["ok", "denied"], "needs_review"),
        ],
    )
    async def test_tools_that_require_approval_go_the_same_way(self, is_marked, answers, made, ended, outcome):
        person, sent = Person(*answers), []

        async def mail(ctx: RunContext, to: str) -> None:
            if not ctx.tool_call_approved:
                raise ApprovalRequired
            sent.append(to)

        tool = Tool(mail, requires_approval=is_marked, metadata={"effect": "write"})
        agent = Agent(turns(("mail", {"to": "a"}), ("mail", {"to": "b"})).model, tools=[tool])
        result = await run_graph(agent, "go", gateway=Gateway(approver=person.decide))
        assert sent == made
        assert statuses(result) == ended
        assert result.metadata.outcome == outcome
        assert result.metadata.usage.tool_calls == 2
        assert result.metadata.usage.side_effects == (1 if is_marked else 2)
        asked = [(it.summary, it.target, it.details) for it in person.asked]
        assert asked == [("Call the tool 'mail'", "mail", {"to": to}) for to in "ab"]

    @pytest.mark.parametrize("effect", [{"effect": "write"}, None])
    @pytest.mark.parametrize("cut", [{"timeout": 5}, {"tool_timeout_seconds": 5}, {}])
    async def test_a_tool_that_is_cut_off_while_it_waits_is_not_in_doubt(self, cut, effect):
        async def mail() -> None:
            await current_run().approve("Send it")

        model = turns(("mail", {}), ("mail", {}))
        agent = Agent(model.model, tools=[Tool(mail, metadata=effect, timeout=cut.get("timeout"))], retries=3)
        guards = LoopGuards(tool_timeout_seconds=cut.get("tool_timeout_seconds"))
        result = await run_graph(agent, "go", gateway=Gateway(approver=Person(True, seconds=999).decide), guards=guards)
        assert [it.kind for it in result.handoff.pending] == ["approval"]
        assert "taken effect" not in model.shown()

    async def test_a_write_that_gave_up_waiting_and_went_on_can_be_in_doubt(self):
        async def worker(ctx):
            with suppress(TimeoutError):
                await asyncio.wait_for(current_run().approve("Send it"), 1)
            await asyncio.sleep(999)

        graph = AgentGraph({"worker": Specialist(worker, effect="write")}, plan(step("a")))
        result = await run_graph(graph, "go", gateway=Gateway(approver=Person(True, seconds=999).decide))
        assert pending(result, "budget_exceeded") == ["ambiguous_write", "approval"]

    async def test_a_delegates_approval_holds_up_the_agent_above(self):
        async def mail() -> None: ...

        inner = Agent(turns(("mail", {})).model, tools=[Tool(mail, requires_approval=True)])

        async def delegate() -> str:
            return (await inner.run("go")).output

        result = await run_graph(Agent(turns(("delegate", {})).model, tools=[delegate]), "go")
        assert pending(result) == ["approval"]
        assert result.metadata.usage.model_requests == 2

    @pytest.mark.parametrize("cap", ["tool_calls", "side_effects"])
    async def test_a_tool_over_a_cap_is_not_asked_about(self, cap):
        person = Person(True)

        async def mail() -> None: ...

        agent = Agent(
            turns(("mail", {})).model, tools=[Tool(mail, requires_approval=True, metadata={"effect": "write"})]
        )
        gateway = Gateway(approver=person.decide)
        result = await run_graph(agent, "go", gateway=gateway, budget=ExecutionBudget(**{f"max_{cap}": 0}))
        assert dimension(result) == cap
        assert person.asked == []

    @pytest.mark.parametrize(("settled", "cost"), [(2, 3), (None, 12)])
    async def test_a_cost_with_no_bound_needs_approval_and_holds_all_that_is_left(self, settled, cost):
        async def work(run):
            async with run.spend("first", max_usd=1):
                ...
            async with run.spend("query", max_usd=None) as hold:
                assert run.remaining.max_cost_usd == 0
                if settled:
                    hold.settle(settled)

        assert pending(await in_a_step(work)) == ["approval"]
        result = await in_a_step(work, Gateway(approver=Person(True).decide), max_cost_usd=12)
        assert output(result) is None
        assert result.metadata.usage.cost_usd == cost

    @pytest.mark.parametrize(
        ("to", "answer", "outcome", "cost", "asked"),
        [
            (11, True, "ok", 11, [11]),
            (11, False, "error", 8, [11]),
            (13, True, "budget_exceeded", 8, []),
            (5, False, "ok", 8, []),
        ],
    )
    async def test_enlarging_a_hold_needs_approval_and_never_raises_the_cap(self, to, answer, outcome, cost, asked):
        person = Person(answer)

        async def work(run):
            async with run.spend("build", max_usd=8) as hold:
                await hold.enlarge(max_usd=to)

        result = await in_a_step(work, Gateway(approver=person.decide), max_cost_usd=12)
        usage = result.metadata.usage
        assert result.metadata.outcome == outcome
        assert usage.cost_usd == cost
        assert usage.reserved_cost_usd == 0
        assert [request.cost for request in person.asked] == asked

    async def test_two_holds_that_both_grow_do_not_deadlock(self):
        async def work(run):
            async def grow():
                async with run.spend("build", max_usd=5) as hold:
                    await hold.enlarge(max_usd=8)

            await asyncio.gather(grow(), grow(), return_exceptions=True)

        result = await in_a_step(work, Gateway(approver=Person(True, seconds=1).decide), max_cost_usd=12)
        assert dimension(result) == "cost_usd"
        assert result.metadata.usage.cost_usd == 10
