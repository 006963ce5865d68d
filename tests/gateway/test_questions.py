"""Questions to a person, edited tool calls, and reasons for a refusal."""

import asyncio
import datetime
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import Agent, CallDeferred, DeferredToolRequests, DeferredToolResults, ModelRetry, Tool

from agent_utilities import (
    ApprovalRefused,
    ConfigurationError,
    ExecutionBudget,
    Gateway,
    budgeted,
    current_run,
    events,
    resume_graph,
    run_graph,
    stream_resume,
)
from tests.databases import in_sqlite
from tests.helpers import Chain, audit_of, chain, dimension, fan, output, pending, turns

pytestmark = pytest.mark.anyio


class Delivery(BaseModel):
    day: datetime.date
    parcels: int = Field(gt=0)


def asking(answer_type=str):
    async def ask(ctx):
        return repr(await current_run().ask("When?", answer_type))

    return ask


class TestAQuestion:
    async def test_waits_with_its_schema_and_no_later_step_runs_until_it_is_answered(self, store):
        mailed = []
        runs = Chain(chain(ask=asking(Delivery), mail=lambda ctx: mailed.append(ctx.inputs["ask"])), store)
        first = await runs.run()
        assert pending(first) == ["question"]
        assert first.handoff.pending[0].summary == "When?"
        assert first.handoff.pending[0].json_schema == Delivery.model_json_schema()
        assert pending(await runs.resume()) == ["question"]
        assert mailed == []
        output(await runs.resume(("answer", {"day": "2027-01-05", "parcels": 2})))
        assert mailed == ["Delivery(day=datetime.date(2027, 1, 5), parcels=2)"]

    @in_sqlite
    @pytest.mark.parametrize(
        ("answer_type", "answer", "expected"),
        [
            (str, "4", "4"),
            (str, "", ""),
            (int, "4", 4),
            (int, 0, 0),
            (bool, False, False),
            (bool, "yes", True),
            (int | None, None, None),
            (list[int], "[1, 2]", [1, 2]),
            (Literal["card", "cash"], "cash", "cash"),
            (datetime.date, datetime.date(2027, 1, 5), datetime.date(2027, 1, 5)),
            (Delivery, Delivery(day="2027-01-05", parcels=1), Delivery(day="2027-01-05", parcels=1)),
        ],
    )
    async def test_gets_an_answer_of_its_type(self, store, answer_type, answer, expected):
        await (runs := Chain(asking(answer_type), store)).run()
        assert output(await runs.resume(("answer", answer))) == repr(expected)

    @in_sqlite
    @pytest.mark.parametrize(
        ("decision", "cause"),
        [
            (("answer", {"day": "2027-01-05", "parcels": "many"}), "parcels"),
            (("answer", {"day": "2027-01-05", "parcels": 0}), "parcels"),
            (("answer", {"day": "soon", "parcels": 1}), "day"),
            (("answer", {"parcels": 1}), "day"),
            (("answer", "x" * 100_001), "limit of 100,000"),
            (("refuse", "x" * 2_001), "limit of 2,000 characters"),
            ("approve", r"must be \('answer', value\)"),
        ],
    )
    async def test_is_still_open_after_a_wrong_answer(self, store, decision, cause):
        await (runs := Chain(asking(Delivery), store)).run()
        with pytest.raises(ConfigurationError, match=cause):
            await runs.resume(decision)
        output(await runs.resume(("answer", {"day": "2027-01-05", "parcels": 1})))

    @in_sqlite
    async def test_is_asked_again_with_the_problem_if_a_validator_turns_the_answer_down(self, store):
        def even(number):
            if number % 2:
                raise ValueError("they come in pairs")
            return number

        await (runs := Chain(asking(Annotated[int, AfterValidator(even)]), store)).run()
        [again] = (await runs.resume(("answer", 3))).handoff.pending
        assert again.id == "question-1"
        assert "they come in pairs" in again.problem
        assert output(await runs.resume(("answer", 4))) == "4"

    async def test_that_was_answered_is_not_asked_again_with_the_next(self, store):
        async def order(ctx):
            return [await current_run().ask("How many?", int) for _ in range(2)]

        await (runs := Chain(order, store)).run()
        assert pending(await runs.resume(("answer", 1))) == ["question"]
        assert output(await runs.resume(("answer", 2))) == [1, 2]

    @in_sqlite
    async def test_in_each_of_several_steps_gets_its_own_answer(self, store):
        first = await (runs := Chain(fan(asking(), 3), store)).run()
        last = await runs.resume({it.id: ("answer", it.step_id) for it in first.handoff.pending})
        assert last.results.partial_results == {"s0": "'s0'", "s1": "'s1'", "s2": "'s2'"}

    @in_sqlite
    async def test_can_be_refused(self, store):
        async def ask(ctx):
            with pytest.raises(ApprovalRefused, match="That is private"):
                await current_run().ask("Your age?", int)
            return "went on"

        await (runs := Chain(ask, store)).run()
        assert output(await runs.resume(("refuse", "That is private"))) == "went on"

    async def test_cannot_be_swallowed_or_answered_by_an_approver(self):
        async def careless(ctx):
            try:
                return await current_run().ask("When?")
            except Exception:
                return "whenever"

        assert pending(await run_graph(careless, "go", gateway=Gateway(approver=lambda it: True))) == ["question"]

    @in_sqlite
    async def test_revives_no_budget(self, store):
        await (runs := Chain(asking(), store)).run()
        assert dimension(await runs.resume(("answer", "now"), max_node_transitions=0)) == "node_transitions"
        assert output(await runs.resume()) == "'now'"

    @in_sqlite
    async def test_from_a_tool_pays_for_no_reply_twice(self, store):
        async def ask_customer(question: str) -> str:
            return await current_run().ask(question)

        model = turns(("ask_customer", {"question": "Which order?"}))
        assert pending(await (runs := Chain(Agent(model.model, tools=[ask_customer]), store)).run()) == ["question"]
        assert output(await runs.resume(("answer", "Order 17"))) == "answer"
        assert len(model.requests) == 2
        assert "Order 17" in model.shown()

    @in_sqlite
    async def test_in_two_calls_with_the_same_words_is_two_questions(self, store):
        async def confirm(order: int) -> str:
            await asyncio.sleep(0.02 / order)
            return f"{order}: {await current_run().ask('Sure?')}"

        model = turns([("confirm", {"order": 1}), ("confirm", {"order": 2})])
        runs = Chain(Agent(model.model, tools=[confirm]), store)
        assert pending(await runs.run()) == ["question"] * 2
        output(await runs.resume({"question-1": ("answer", "asked first"), "question-2": ("answer", "asked last")}))
        assert model.shown().endswith("1: asked last\n2: asked first")

    async def test_has_who_answered_it_in_the_audit_log(self, store):
        first = await run_graph(graph := asking(), "go", store=store)
        given = {"budget": ExecutionBudget(), "decisions": {"question-1": ("answer", "now")}, "decided_by": "desk-4"}
        second = await resume_graph(graph, first.metadata.run_id, store=store, **given)
        assert [it["by"] for it in audit_of(second, store) if it.get("by")] == ["desk-4"]


class TestADeferredCall:
    def agent(self, **options):
        self.calls, self.model = [], turns(("lookup", {"order": 17}))

        def lookup(order: int) -> str:
            self.calls.append(order)
            raise CallDeferred({"ticket": 4})

        return Agent(self.model.model, tools=[lookup], **options)

    @pytest.mark.parametrize("output_type", [str, [str, DeferredToolRequests]])
    async def test_in_a_step_is_a_question_and_never_a_result(self, store, output_type):
        mailed = []
        graph = chain(agent=self.agent(output_type=output_type), mail=lambda ctx: mailed.append(ctx.inputs["agent"]))
        first = await (runs := Chain(graph, store)).run()
        assert pending(first) == ["question"]
        assert first.handoff.pending[0].details == {"tool": "lookup", "args": {"order": 17}, "metadata": {"ticket": 4}}
        output(await runs.resume(("answer", {"status": "shipped"})))
        assert "shipped" in self.model.shown()
        assert self.calls == [17]
        assert mailed == ["answer"]

    async def go_on_by_hand(self, ctx=None):
        agent = self.agent(output_type=[str, DeferredToolRequests])
        first = await agent.run("go")
        results = DeferredToolResults(calls={it.tool_call_id: "shipped" for it in first.output.calls})
        return (await agent.run(message_history=first.all_messages(), deferred_tool_results=results)).output

    async def test_comes_back_to_a_function_that_runs_the_agent_and_declares_it(self):
        assert output(await run_graph(self.go_on_by_hand, "go")) == "answer"
        assert "shipped" in self.model.shown()

    async def test_is_no_result_of_a_function_either(self):
        async def pass_it_on(ctx):
            return (await self.agent(output_type=[str, DeferredToolRequests]).run("go")).output

        result = await run_graph(pass_it_on, "go")
        assert result.metadata.outcome == "error"
        assert "whose calls have no results yet" in result.error

    async def test_comes_back_in_a_block(self):
        async with budgeted(ExecutionBudget(max_cost_usd=None)):
            assert await self.go_on_by_hand() == "answer"


class TestACallThatNeedsApproval:
    def agent(self, **options):
        self.refunds, self.model = [], turns(("refund", {"order": 17, "usd": 500}))

        def refund(order: int, usd: Annotated[int, Field(gt=0)]) -> str:
            self.refunds.append((order, usd))
            return "refunded"

        tool = Tool(refund, requires_approval=True, metadata={"effect": "write"}, **options)
        return Agent(self.model.model, tools=[tool])

    async def test_runs_as_it_was_edited_and_is_on_record_so(self, store):
        first = await run_graph(agent := self.agent(), "go", store=store)
        given = {"budget": ExecutionBudget(), "decisions": {"approval-1": ("approve", {"usd": 50})}}
        told = [it async for it in stream_resume(agent, first.metadata.run_id, store=store, **given)]
        result = told[-1].result
        assert output(result) == "answer"
        assert self.refunds == [(17, 50)]
        assert [it.args for it in result.tool_calls] == [{"order": 17, "usd": 50}]
        assert [it.args for it in told if isinstance(it, events.ToolCallEdited)] == [{"order": 17, "usd": 50}]
        assert "edited" in [it["outcome"] for it in audit_of(result, store)]
        assert '"usd":50' in self.model.shown()

    @in_sqlite
    @pytest.mark.parametrize(
        ("edit", "field"), [({"usd": "a lot"}, "usd"), ({"usd": 0}, "usd"), ({"dollars": 5}, "dollars")]
    )
    async def test_is_still_open_after_a_wrong_edit(self, store, edit, field):
        await (runs := Chain(self.agent(), store)).run()
        with pytest.raises(ConfigurationError, match=field):
            await runs.resume(("approve", edit))
        output(await runs.resume("approve"))
        assert self.refunds == [(17, 500)]

    @in_sqlite
    @pytest.mark.parametrize(("edit", "field"), [({"dollars": 5}, "dollars"), ({"order": True}, "order")])
    async def test_has_no_edit_passed_over_by_a_tool_that_ignores_unknown_arguments(self, store, edit, field):
        class Refund(BaseModel):
            order: int
            usd: int
            note: str = ""

        def refund(it: Refund) -> str:
            refunds.append((it.usd, it.note))
            return "refunded"

        refunds, model = [], turns(("refund", {"order": 1, "usd": 500}))
        await (runs := Chain(Agent(model.model, tools=[Tool(refund, requires_approval=True)]), store)).run()
        with pytest.raises(ConfigurationError, match=field):
            await runs.resume(("approve", edit))
        output(await runs.resume(("approve", {"usd": 5, "note": "late"})))
        assert refunds == [(5, "late")]

    @in_sqlite
    async def test_has_its_edit_checked_by_the_tools_own_validator(self, store):
        def within_the_price(ctx, order, usd):
            if usd > 500:
                raise ModelRetry("That is more than was paid.")

        await (runs := Chain(self.agent(args_validator=within_the_price), store)).run()
        [again] = (await runs.resume(("approve", {"usd": 900}))).handoff.pending
        assert again.problem == "That is more than was paid."
        assert self.refunds == []

    @in_sqlite
    async def test_stays_edited_and_is_made_once_if_the_resume_is_stopped(self, store):
        await (runs := Chain(self.agent(), store)).run()
        assert dimension(await runs.resume(("approve", {"usd": 50}), max_side_effects=0)) == "side_effects"
        assert dimension(await runs.resume(max_model_requests=0)) == "model_requests"
        assert output(await runs.resume()) == "answer"
        assert self.refunds == [(17, 50)]

    async def test_is_refused_with_a_reason_that_the_model_reads(self, store):
        await (runs := Chain(self.agent(), store)).run()
        output(await runs.resume(("refuse", "It was bought 90 days ago.")))
        assert "It was bought 90 days ago." in self.model.shown()
        assert self.refunds == []

    @pytest.mark.parametrize(
        ("decision", "outcome", "refunds"),
        [
            (("approve", {"usd": 50}), "ok", [(17, 50)]),
            (("refuse", "No."), "ok", []),
            (("approve", {"usd": -1}), "needs_review", []),
        ],
    )
    async def test_gets_the_same_decisions_from_an_approver(self, decision, outcome, refunds):
        result = await run_graph(self.agent(), "go", gateway=Gateway(approver=lambda request: decision))
        assert result.metadata.outcome == outcome
        assert self.refunds == refunds

    @in_sqlite
    async def test_keeps_a_secret_that_an_edit_gives_back_masked(self, store):
        def pay(usd: int, password: str, login: dict[str, str]) -> None:
            paid.append((usd, password, login))

        args, paid = {"usd": 5, "password": "open sesame", "login": {"user": "u1", "token": "abcdefgh"}}, []
        runs = Chain(Agent(turns(("pay", args)).model, tools=[Tool(pay, requires_approval=True)]), store)
        shown = (await runs.run()).handoff.pending[0].details
        with pytest.raises(ConfigurationError, match=r"login: it has \*\*\*"):
            await runs.resume(("approve", {"login": shown["login"] | {"user": "u2"}}))
        output(await runs.resume(("approve", shown | {"usd": 1})))
        assert paid == [(1, "open sesame", args["login"])]

    @in_sqlite
    async def test_is_the_only_approval_that_can_be_edited(self, store):
        async def mail(ctx):
            await current_run().approve("Mail it", details={"to": "all"})

        await (runs := Chain(mail, store)).run()
        with pytest.raises(ConfigurationError, match="only a tool call"):
            await runs.resume(("approve", {"to": "nobody"}))
