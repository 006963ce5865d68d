"""Kills a real process at random points of a run, and resumes it. The tests do a few, and a benchmark 200."""

import asyncio
import json
import multiprocessing
import random
import signal
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from agent_utilities import (
    AgentGraph,
    ConfigurationError,
    ExecutionBudget,
    Gateway,
    current_run,
    load_run,
    resume_graph,
    run_graph,
)
from tests.helpers import PRICES, plan, step
from tests.site import Page, Site

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.kills", "tests.conftest", "agent_utilities.temporal"])

BUDGET = ExecutionBudget(max_side_effects=100)
LANES, TURNS, ROWS = "abc", 3, 4
WRITES = [
    *(f"{lane}{depth}-{n}" for lane in LANES for depth in (1, 2) for n in (1, 2)),
    *map("mail-{}".format, range(TURNS)),
    *["unit"] * ROWS,
]


def graph_for(url, diary):
    """Three lanes of two function steps with two writes each, beside an agent whose tool writes and a queue."""

    def note(line):
        with open(diary, "a") as file:
            file.write(f"{line}\n")

    async def post(name):
        nonce = await current_run().once(name, uuid.uuid4)
        return (await current_run().http.post(url, json=name, headers={"x-nonce": str(nonce)})).json()["got"]

    async def drain(ctx):
        """Its rows are equal, and it keeps its own place."""
        note("step queue")
        while (row := Path(diary).read_text().count("row sent")) < ROWS:
            await current_run().write(f"row-{row}", lambda: post("unit"))
            note("row sent")
        return ["unit"] * ROWS

    async def check() -> None:
        pass

    async def bill(ctx):
        note(f"step {ctx.task}")
        async with current_run().spend("billing", max_usd=0.10) as hold:
            got = [await post(f"{ctx.task}-{n}") for n in (1, 2)]
            hold.settle(0.05)
        await asyncio.sleep(0.02)
        return [*(name for names in ctx.inputs.values() for name in names), *got]

    async def mail(turn: int) -> str:
        return await post(f"mail-{turn}")

    async def reply(messages, info):
        results = [part for message in messages for part in message.parts if part.part_kind == "tool-return"]
        sent = [part.content for part in results if part.outcome == "success" and part.tool_name == "mail"]
        note(f"reply {len(results)}")
        await asyncio.sleep(0.02)
        part = ToolCallPart("mail", {"turn": len(sent)}) if len(sent) < TURNS else TextPart(json.dumps(sent))
        if results and "with another call first" in str(results[-1].content):
            part = ToolCallPart("check", {})
        return ModelResponse([part], usage=RequestUsage(input_tokens=10, output_tokens=10))

    async def gather(ctx):
        note("step end")
        return sorted(name for it in ctx.inputs.values() for name in (json.loads(it) if isinstance(it, str) else it))

    steps = [
        step("mail", "mailer"),
        step("queue", "drain"),
        step("end", "gather", "mail", "queue", *(f"{lane}2" for lane in LANES)),
    ]
    for lane in LANES:
        steps += step(f"{lane}1", "bill", task=f"{lane}1"), step(f"{lane}2", "bill", f"{lane}1", task=f"{lane}2")
    model = FunctionModel(reply, model_name="scripted", settings={"max_tokens": 300})
    return AgentGraph(
        {"bill": bill, "drain": drain, "mailer": Agent(model, tools=[mail, check]), "gather": gather}, plan(*steps)
    )


def work(url, folder, run_id, resumes, decisions, pipe):
    graph = graph_for(url, f"{folder}/diary")
    options = {"store": f"{folder}/runs.db", "budget": BUDGET, "prices": PRICES, "gateway": Gateway(write=[url])}

    async def main():
        await run_graph(Agent("test"), "Warm up, so that the kill lands in the run.")
        pipe.send("ready")
        if resumes:
            await resume_graph(graph, resumes, decisions=decisions, new_run_id=run_id, **options)
        else:
            await run_graph(graph, "go", run_id=run_id, **options)

    asyncio.run(main())


@dataclass
class Trial:
    """One chain of runs, on a store and a server of its own."""

    folder: object
    seed: int
    kills: int = 0
    ambiguous: dict = field(default_factory=dict)
    """By id, whether each had arrived."""
    estimated_charges: int = 0
    barred_tools: set = field(default_factory=set)
    finished_steps_run_again: int = 0
    replies_asked_again: int = 0
    last: object = None
    """The stored result of the latest run."""

    def __post_init__(self):
        self.random, self.runs, self._started_when_finished = random.Random(self.seed), 0, {}
        self.site = Site(lambda hit: Page(201, {"got": json.loads(hit.body or "null")}, seconds=0.01))
        self.folder.mkdir(exist_ok=True)
        (self.folder / "diary").touch()

    @property
    def received(self):
        return Counter(json.loads(hit.body) for hit in self.site.hits if hit.body)

    @property
    def diary(self):
        return Counter((self.folder / "diary").read_text().splitlines())

    def run(self, kill_within=None):
        """Start or resume the run in a process of its own. Gives how long that lived."""
        self.runs += 1
        ours, theirs = processes.Pipe()
        resumes = self.last and self.last.metadata.run_id
        arguments = (self.site.url, str(self.folder), f"run-{self.runs}", resumes, self._decisions(), theirs)
        process = processes.Process(target=work, args=arguments)
        process.start()
        theirs.close()
        ours.recv()
        began = time.monotonic()
        process.join(60 if kill_within is None else self.random.uniform(0, kill_within))
        lived = time.monotonic() - began
        process.kill()
        process.join()
        assert process.exitcode in ((0,) if kill_within is None else (0, -signal.SIGKILL))
        self.kills += process.exitcode != 0
        return lived

    def look(self):
        """Wait for the lease to lapse, and check what the store says against what was seen to happen."""
        result = asyncio.run(self._lapsed())
        self.finished_steps_run_again += sum(
            self.diary[f"step {id}"] - n for id, n in self._started_when_finished.items()
        )
        assert not self.finished_steps_run_again, f"Seed {self.seed}: a finished step ran again."
        assert not self.received - Counter(WRITES), f"Seed {self.seed}: a write was doubled: {self.received}."
        if result is None:  # It was killed before the run was in the store, so it must have done nothing.
            assert self.last or not (self.diary or self.received)
            return
        self.last, finished = result, result.results.partial_results
        self._started_when_finished = {id: self.diary[f"step {id}"] for id in finished}
        for lane in LANES:
            assert f"{lane}1" in finished or not self.diary[f"step {lane}2"], "A step ran before its need was stored."
        self.estimated_charges += result.metadata.usage.estimated_cost_usd > 0
        self.barred_tools |= {f"mail-{call.args['turn']}" for call in result.tool_calls if call.status == "denied"}

    def finish(self):
        self.run()
        self.look()
        self.site.close()
        assert self.last.metadata.outcome == "ok", f"Seed {self.seed}: {self.last.error}"
        assert self.last.results.output == sorted(self.received.elements()) == sorted(WRITES), f"Seed {self.seed}"
        self.replies_asked_again = sum(times - 1 for line, times in self.diary.items() if line.startswith("reply"))
        assert self.replies_asked_again <= self.kills
        total = self.last.metadata.total_usage
        assert total.model_requests >= TURNS + 1 + self.replies_asked_again
        assert float(total.cost_usd) >= 6 * 0.05 + (TURNS + 1) * 0.02 - 1e-9

    def _decisions(self):
        """As a person would, by asking the server."""
        pending = self.last.handoff.pending if self.last and self.last.handoff else []
        assert all("may or may not" in it.summary for it in pending), f"Seed {self.seed}: a needless review: {pending}."
        arrived = self.received - Counter(unit=self.diary["row sent"])
        decisions = {it.id: ("happened", {"got": it.details}) if arrived[it.details] else "resend" for it in pending}
        self.ambiguous |= {id: it != "resend" for id, it in decisions.items()}
        return decisions

    async def _lapsed(self):
        for _ in range(100):
            try:
                result = await load_run(f"run-{self.runs}", store=self.folder / "runs.db")
            except ConfigurationError:
                return None
            if result.metadata.outcome != "running":
                return result
            await asyncio.sleep(0.1)
        raise AssertionError("The lease did not lapse within 10 s.")


def trials(folder, seeds):
    """Each is killed, resumed, killed again and finished. They wait for their leases side by side."""
    unbroken = Trial(folder / "unbroken", -1)
    seconds = unbroken.run()
    unbroken.site.close()
    assert unbroken.received == Counter(WRITES)
    all_trials = [Trial(folder / str(seed), seed) for seed in seeds]
    for share in (0.9, 0.5):
        for trial in all_trials:
            trial.run(kill_within=seconds * share)
        for trial in all_trials:
            trial.look()
    for trial in all_trials:
        trial.finish()
    return all_trials
