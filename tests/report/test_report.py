"""`report` and `runs stats`."""

import asyncio
import json
import os
import re
import shlex
import shutil
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import pytest
from pydantic_ai import Agent

from agent_utilities import AgentGraph, ExecutionBudget, current_run, run_graph, run_graph_sync
from tests.databases import in_sqlite, sql
from tests.helpers import PRICES, Chain, Scripted, chain, command, done, plan, searcher, step, turns
from tests.stored_chain import STORES

pytestmark = pytest.mark.anyio


class Page(HTMLParser):
    def __init__(self, run_id, store):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(command("report", run_id, "--store", store, "-o", "-").stdout)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, *classes):
        return [it for _, it in self.elements if set(classes) <= set(it.get("class", "").split())]


async def test_a_stop_is_shown_with_its_plan_spend_denial_and_handoff(store):
    endless = searcher(Scripted(lambda turn: [("search", {"page": turn})]).model)
    runs = Chain(chain(first=done, look=endless, last=done), store, prices=PRICES)
    stopped = await runs.run("Which plan?", max_tool_calls=2)
    page = Page(stopped.metadata.run_id, store)

    states = [it["class"].removeprefix("card step ") for it in page.having("step")]
    assert states == ["finished", "stopped", "waiting"]
    assert len(page.having("bar", "model")) == 3
    assert len(page.having("bar", "tool")) == 2
    assert len(page.having("bar", "denied")) == 2
    assert len(page.having("chart")) == 8
    assert len(page.having("tripped")) == 1
    for text in ("Which plan?", stopped.error, "Cost $0.06 of $10.00", "The tool search in look", "max_tool_calls: 5"):
        assert text in page.text

    resumed = Page((await runs.resume(max_tool_calls=1)).metadata.run_id, store)
    assert resumed.having("step", "carried")
    assert stopped.metadata.run_id in resumed.text


async def test_the_timeline_and_the_chart_are_drawn_from_when_things_happened(store):
    async def buy(ctx):
        await asyncio.sleep(0.2)
        async with current_run().spend("crane", max_usd=8) as hold:
            await asyncio.sleep(0.1)
            hold.settle(5)

    await run_graph(buy, "go", store=store, run_id="r")
    page = Page("r", store)
    [bar] = page.having("bar", "spend")
    left, width = map(float, re.findall(r"([\d.]+)%", bar["style"]))
    held, spent = (
        [(float(x), float(y)) for x, y in re.findall(r"H([\d.]+)V([\d.]+)", it["d"])] for it in page.having("area")[:2]
    )
    assert left > 0
    assert width > 0
    assert held[0] == (pytest.approx(left, abs=0.1), 20)  # $8 of $10, from the top.
    assert spent[0] == (pytest.approx(left + width, abs=0.1), 50)


async def test_text_from_anywhere_stays_text_and_secrets_are_masked(store):
    hostile = "\"'></title></style></pre><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}\ud800\x1b"

    def tool(text: str, api_key: str) -> str:
        return f"{hostile[:-2]} {api_key}"

    async def ask(ctx):
        await current_run().approve(hostile, details=hostile)

    model = turns([("tool", {"text": hostile[:-2], "api_key": "hunter2hunter2"}), (hostile[:-2], {})]).model
    name = hostile[:-2]
    steps = plan(step(name, name, task=name), step("echo", "echo"), step("ask", "ask", name))
    graph = AgentGraph({name: Agent(model, tools=[tool]), "ask": ask, "echo": lambda ctx: hostile}, steps, name=name)
    await run_graph(graph, hostile, store=store, run_id=name)

    page = Page(name, store)
    assert "<script>alert(1)</script>" in page.text
    tags = {tag for tag, _ in page.elements}
    attributes = {attribute for _, it in page.elements for attribute in it}
    assert not {"script", "img", "link", "a", "iframe"} & tags
    assert not {"src", "href"} & attributes
    assert not {it for it in attributes if it.startswith("on")}
    assert "hunter2" not in page.text + json.dumps(page.elements)


@pytest.mark.parametrize("folder", sorted(STORES.iterdir()), ids=lambda it: it.name)
def test_every_run_of_every_format_has_a_report_and_statistics(folder, tmp_path):
    store = shutil.copytree(folder, tmp_path / "copy") / "runs.db"
    before, results = store.read_bytes(), json.loads((folder / "results.json").read_text())
    for id, result in results.items():
        assert Page(id, store).having("tag", result["metadata"]["outcome"])
    listed = json.loads(command("runs", "list", "--store", store, "--json").stdout)
    ended = [it for it in listed if it["state"] not in ("died", "cancelled", "queued")]
    assert stats("--store", store)["runs"] == len(ended) > 0
    assert store.read_bytes() == before  # Reading an older store does not lock its own version out.


def test_a_report_is_written_to_a_file_and_never_over_the_store(write, store):
    run_graph_sync(done, "go", store=store, run_id="../r")
    assert command("report", "../r", "--store", store).stdout == "run-___r.html\n"
    assert Path("run-___r.html").read_text(encoding="utf-8").strip().startswith("<!doctype html>")
    Path("old.html").touch()
    Path("old.html").chmod(0o644)
    assert command("report", "../r", "--store", store, "-o", "old.html").exit_code == 0
    if os.name == "posix":
        for file in ("run-___r.html", "old.html"):
            assert Path(file).stat().st_mode & 0o777 == 0o600
    for output in (store, "absent/r.html"):
        assert command("report", "../r", "--store", store, "-o", output).exit_code == 2
    assert command("report", "absent", "--store", store).exit_code == 2


@in_sqlite
def test_the_command_in_a_report_resumes_the_run(write, store):
    write("chat.py", "from pydantic_ai import Agent\nagent = Agent('test')")
    flags = "--per-request-input-tokens-limit", "100", "--run-id=-r", "--store", store
    assert command("run", "chat:agent", "word " * 2_000, *flags).exit_code == 3
    page = command("report", "--store", store, "-o", "-", "--", "-r").stdout
    [offered] = re.findall(r"<code>agent-utilities (.*)</code>", page)
    assert command(*shlex.split(unescape(offered))).exit_code == 0


def stats(*words):
    return json.loads(command("runs", "stats", "--json", *words).stdout)


async def test_statistics_are_by_nearest_rank_and_by_graph(store):
    async def buy(ctx):
        async with current_run().spend("thing", max_usd=int(ctx.query)):
            pass

    for usd in range(1, 21):
        await run_graph(buy, str(usd), store=store, budget=ExecutionBudget(max_cost_usd=18))
    await run_graph(done, "go", store=store)
    sql(store, "DELETE FROM journal")  # Reading those would take too long in a large store.

    measured = stats("--store", store, "--graph", "buy")
    assert measured["use"]["cost_usd"] == {"p50": "8", "p95": "17", "max": "18"}
    assert measured["outcomes"] == {"ok": 18, "budget_exceeded": 2}
    assert measured["stops"] == {"cost_usd": 2}
    assert stats("--store", store, "--limit", 2)["graphs"] == {"done": 1, "buy": 1}
    assert stats("--store", store, "--graph", "absent")["runs"] == 0
    table = command("runs", "stats", "--store", store, "--graph", "buy").stdout
    assert re.search(r"max_cost_usd +\$8.00 +\$17.00 +\$18.00 +2 \(10%\)", table)
