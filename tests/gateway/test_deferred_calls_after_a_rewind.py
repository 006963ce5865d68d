"""A deferred call whose turn is taken back by a decision on an earlier write."""

import httpx2
import pytest
from pydantic_ai import Agent, CallDeferred, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from agent_utilities import ExecutionBudget, Gateway, current_run, resume_graph_sync, run_graph_sync

API = "https://api.example.com/"


@pytest.mark.parametrize(
    ("asked_anew", "started", "outcome"),
    [(["a"], ["a"], "ok"), (["b"], ["a", "b"], "needs_review"), (["a", "a"], ["a", "a"], "needs_review")],
)
def test_only_one_equal_call_gets_the_answer_without_running_its_tool(asked_anew, started, outcome, tmp_path):
    jobs, statuses, asked = [], [500, 200], [["a"], asked_anew]

    async def order() -> int:
        return (await current_run().http.post(API + "orders")).status_code

    async def start(job: str) -> str:
        jobs.append(job)
        raise CallDeferred

    def model(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("order", {})])
        if len(messages) == 3:
            return ModelResponse([ToolCallPart("start", {"job": it}) for it in asked.pop(0)])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    agent = Agent(FunctionModel(model), tools=[order, start])
    gateway = Gateway(write=[API], transport=httpx2.MockTransport(lambda _: httpx2.Response(statuses.pop(0))))
    options = {"gateway": gateway, "store": tmp_path / "runs.db", "budget": ExecutionBudget()}
    first = run_graph_sync(agent, "Order, then start the job.", **options)
    decisions = {it.id: ("answer", "built") if it.kind == "question" else "resend" for it in first.handoff.pending}
    assert len(decisions) == 2

    second = resume_graph_sync(agent, first.metadata.run_id, decisions=decisions, **options)
    assert (jobs, second.metadata.outcome) == (started, outcome)
    assert second.results.output == "built" or outcome != "ok"
