"""The examples and the demo, as a user runs them."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolCallPart, ToolFailed
from pydantic_ai.models.function import FunctionModel
from typer.testing import CliRunner

from agent_utilities import run_graph
from agent_utilities.cli.app import app
from examples import delegate, support_chat
from tests.clock import run_virtually
from tests.helpers import in_turn, plan, say_json, statuses, step
from tests.provider import Say

EXAMPLES = Path(delegate.__file__).parent


def delegate_with(source, *, tries=1):
    """Each request takes half a second. The researcher looks up until it succeeds or is out of tries."""

    async def reply(messages, info):
        await asyncio.sleep(0.5)
        [tool], results = info.function_tools, [it.parts[0] for it in messages[2::2]]
        is_over = results and (results[-1].outcome == "success" or len(results) == tries)
        argument = next(iter(tool.parameters_json_schema["properties"]))
        part = TextPart(str(results[-1].content)) if is_over else ToolCallPart(tool.name, {argument: "open"})
        return ModelResponse([part], usage=RequestUsage(input_tokens=10, output_tokens=5))

    return run_virtually(
        run_graph(delegate.build_coordinator(FunctionModel(reply), source), "go", budget=delegate.BUDGET)
    )


async def slow_lookup(topic):
    await asyncio.sleep(30)


async def failing_lookup(topic):
    raise ToolFailed("The index is down.")


@pytest.mark.parametrize(
    ("source", "seconds", "lookup", "successes"),
    [(delegate.look_in_facts, 2, "ok", 2), (slow_lookup, 3, "timeout", 1), (failing_lookup, 2, "error", 1)],
)
def test_a_slow_lookup_costs_a_second_and_a_failed_one_no_time_but_each_an_attempt(source, seconds, lookup, successes):
    result = delegate_with(source)
    usage = result.metadata.usage
    assert result.metadata.outcome == "ok"
    assert usage.duration_seconds == pytest.approx(seconds)
    assert [(call.agent, call.status) for call in result.tool_calls] == [("coordinator", "ok"), ("researcher", lookup)]
    assert usage.model_requests == 4
    assert usage.total_tokens == 60
    assert usage.tool_calls == 2
    assert usage.successful_tool_calls == successes


@pytest.mark.parametrize(
    ("source", "seconds", "lookup"), [(slow_lookup, 2.5, "timeout"), (failing_lookup, 1.5, "error")]
)
def test_a_researcher_that_tries_again_is_stopped(source, seconds, lookup):
    result = delegate_with(source, tries=9)
    usage = result.metadata.usage
    assert result.metadata.budget_dimension == "tool_calls"
    assert usage.duration_seconds == pytest.approx(seconds)
    assert statuses(result) == ["interrupted", lookup, "denied"]
    assert usage.model_requests == 3
    assert usage.tool_calls == 2
    assert usage.successful_tool_calls == 0


def run_example(*arguments, **environment):
    ended = subprocess.run(
        [sys.executable, *arguments], cwd=EXAMPLES, env=os.environ | environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_delegate_example_takes_a_model_name():
    assert "researcher called lookup: ok" in run_example("delegate.py", "test")


def test_the_files_example_reads_real_files(provide, tmp_path):
    (tmp_path / "hours.txt").write_text("We open at nine.")
    two_steps = plan(step("list", "lister"), step("read", "reader", "list"))
    provider = provide(in_turn(say_json(two_steps), Say(calls=[("read_file", {"name": "hours.txt"})]), Say("At nine.")))
    arguments = ["read_files.py", "openai-chat:house-model", str(tmp_path), "When?", "--self-hosted"]
    printed = run_example(*arguments, OPENAI_BASE_URL=f"{provider.url}/v1", OPENAI_API_KEY="none")
    assert printed.startswith("At nine.\nok; finished: list, read")
    assert '{"hours.txt":16}' in provider.requests[-1].text
    assert "We open at nine." in provider.requests[-1].text


def test_the_review_example_stops_on_200_real_files_and_finishes_in_one_resume(provide):
    def review(seen):
        if not seen.body.get("tools"):
            return Say(" ".join(re.findall(r'"path":"([^"]+)".*"risk":"critical"', seen.text)))
        risk = "critical" if '"path":"budget/ledger.py"' in seen.text else "low"
        return Say(calls=[("final_result", {"summary": "Read.", "risk": risk})])

    provider, package = provide(review), EXAMPLES.parent / "agent_utilities"
    arguments = ["review_folder.py", "openai-chat:gpt-4o", str(package), "--pattern", "*.py"]
    lines = run_example(*arguments, OPENAI_BASE_URL=f"{provider.url}/v1", OPENAI_API_KEY="none").splitlines()
    assert lines[0].startswith("budget_exceeded: 79 requests")
    assert "Step 'findings' has done 79 of its 200 items." in lines
    assert lines[-2].startswith("ok: 122 requests")
    assert lines[-1] == "budget/ledger.py"
    assert len(provider.requests) == 201


def test_the_export_example_exports_polls_and_downloads(tmp_path):
    printed = run_example("export.py", str(tmp_path / "march.csv"))
    assert (tmp_path / "march.csv").read_text().splitlines()[-1] == "10000,70000"
    codes = [line.split()[-1] for line in printed.splitlines()[1:]]
    assert codes == ["202", "200", "200", "200", "302", "200"]


def test_the_export_example_hands_over_a_job_that_takes_too_long(tmp_path):
    printed = run_example("export.py", str(tmp_path / "march.csv"), "--max-checks", "2")
    assert "Pending: ea91" in printed
    assert not (tmp_path / "march.csv").exists()


@pytest.mark.anyio
async def test_the_support_chat_refunds_what_the_staff_approve_to_the_customer_who_asked(provide, host, tmp_path):
    refund = Say(calls=[("refund", {"number": 17, "usd": 60, "to": "card"})])
    provider = provide(in_turn(Say(calls=[("ask_how_to_refund", {})]), refund, Say("$40 is on its way.")))
    orders = {"customer-1": {17: (kettle := support_chat.Order("kettle", 60))}, "customer-2": {}}
    client = await host(support_chat.build_app(provider.model(), tmp_path / "runs.db", orders))
    customer, stranger, staff = ({"authorization": f"Bearer token-{it}"} for it in (1, 2, 9))

    async def waiting():
        [run] = (await client.get("/inbox", headers=staff)).json()
        return run["run_id"], run["pending"][0]["id"]

    async def decide(usd):
        run_id, id = await waiting()
        return await client.post(f"/inbox/{run_id}", json={id: ["approve", {"usd": usd}]}, headers=staff)

    chat = {"id": "c1", "messages": [{"role": "user", "parts": [{"type": "text", "text": "My kettle leaks."}]}]}
    assert "How would you like the refund?" in (await client.post("/chat", json=chat, headers=customer)).text
    run_id, id = await waiting()
    chat["resume"] = {"run_id": run_id, "decisions": {id: ["answer", "card"]}}
    assert '"kind":"approval"' in (await client.post("/chat", json=chat, headers=customer)).text
    assert (await client.get("/inbox", headers=customer)).status_code == 401
    assert (await decide(-1)).status_code == 422
    assert "no order 17 with $90 left" in (await decide(90)).text
    assert (await decide(40)).json() == "$40 is on its way."
    assert kettle.refunded_usd == 40
    [turn] = (await client.get("/chat/c1", headers=customer)).json()
    assert (turn["query"], turn["output"]) == ("My kettle leaks.", "$40 is on its way.")
    assert (await client.get("/chat/c1", headers=stranger)).json() == []
    assert len(provider.requests) == 3


def demo(*arguments):
    return CliRunner().invoke(app, ["demo", *map(str, arguments)], env={"COLUMNS": "200"})


def test_the_demo_runs_within_budget_and_then_into_a_cap(tmp_path):
    (tmp_path / "notes.md").write_text("[bold]Notes\x1b[2J\nmore")
    (tmp_path / "photo.png").write_bytes(bytes(range(256)) * 4)
    (tmp_path / ".env").write_text("KEY=private")
    (tmp_path / "link.txt").symlink_to(tmp_path / ".env")
    ended = demo(tmp_path)
    within, capped = ended.output.split("2. Into a cap")
    assert ended.exit_code == 0
    assert "scripted model" in within
    assert "Outcome: ok" in within
    assert "photo.png: (not text)" in within
    assert "notes.md: [bold]Notes [2J" in within
    assert "Outcome: budget_exceeded" in capped
    assert "stopped the run" in capped
    assert "count: finished" in capped
    assert "private" not in ended.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_demo_reads_a_file_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "menu.txt").write_bytes("Café menu\r\nSoup of the day\r\n".encode(encoding))
    assert "menu.txt: Café menu" in demo(tmp_path).output


def test_the_demo_reads_the_start_of_a_large_file(tmp_path):
    (tmp_path / "large.txt").write_text("# Title\n" + "€" * 400_000, encoding="utf-8")
    assert "large.txt: # Title" in demo(tmp_path).output


def test_the_demo_takes_a_model_and_its_price(provide, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a")
    provider = provide(in_turn(say_json(plan(step("count", "counter")))))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    refused = demo(tmp_path, "--model", "openai-chat:house-model")
    assert refused.exit_code == 2
    assert "--price" in refused.output
    assert provider.requests == []
    ended = demo(tmp_path, "--model", "openai-chat:house-model", "--price", 0, 0)
    assert ended.exit_code == 0
    assert "scripted" not in ended.output
    assert "Outcome: budget_exceeded" in ended.output


def test_the_demo_names_a_mistake(tmp_path):
    assert "no files" in demo(tmp_path).output
    assert demo(tmp_path / "missing").exit_code == 2
    assert "OPENAI_API_KEY" in demo(EXAMPLES, "--model", "openai:gpt-5.2").output
