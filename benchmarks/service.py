"""One server process under 200 concurrent runs, and how quickly the command answers `--help`."""

import asyncio
import json
import math
import os
import platform
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import httpx2
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

RUNS = 200
REPLY_SECONDS = 2
OUTPUT_TOKENS = 200
INPUT_MTOK, OUTPUT_MTOK = Decimal("2.5"), Decimal(10)
COMMAND = str(Path(sys.executable).with_name("agent-utilities"))

GRAPH = f"""
planner: {{steps: [{{id: search, specialist: searcher, task: Search.}}]}}
specialists: {{searcher: {{model: "openai-chat:runaway", tools: [tools.py:search]}}}}
prices: {{runaway: {{input_mtok: {INPUT_MTOK}, output_mtok: {OUTPUT_MTOK}}}}}
"""
TOOLS = "async def search(page: int) -> str:\n    return f'Page {page} has nothing new.'\n"


@dataclass
class Provider:
    """A model that calls a tool for ever. It keeps its own bill for each run."""

    bills: Counter[str] = field(default_factory=Counter)
    requests: Counter[str] = field(default_factory=Counter)
    first_at: dict[str, float] = field(default_factory=dict)
    last_at: dict[str, float] = field(default_factory=dict)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        content = await Request(scope, receive).body()
        body, run = json.loads(content), re.findall(r"run-\w+", content.decode())[0]
        self.requests[run] += 1
        self.first_at.setdefault(run, time.perf_counter())
        await asyncio.sleep(REPLY_SECONDS)
        self.last_at[run] = time.perf_counter()
        tokens_in, tokens_out = len(content) // 4, min(OUTPUT_TOKENS, body["max_completion_tokens"])
        self.bills[run] += (tokens_in * INPUT_MTOK + tokens_out * OUTPUT_MTOK) / 1_000_000
        function = {"name": "search", "arguments": json.dumps({"page": self.requests[run]})}
        call = {"index": 0, "id": f"call-{self.requests[run]}", "type": "function", "function": function}
        message = {"role": "assistant", "content": "Looking further.", "tool_calls": [call]}
        choice = {"index": 0, "finish_reason": "tool_calls", "delta" if body["stream"] else "message": message}
        usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out, "total_tokens": tokens_in + tokens_out}
        reply = {"id": "1", "created": 1, "model": "runaway", "choices": [choice], "usage": usage}
        if body["stream"]:
            frames = f"data: {json.dumps(reply | {'object': 'chat.completion.chunk'})}\n\ndata: [DONE]\n\n"
            await Response(frames, media_type="text/event-stream")(scope, receive, send)
        else:
            await JSONResponse(reply | {"object": "chat.completion"})(scope, receive, send)

    def most_at_once(self, runs: list[str]) -> int:
        """Of runs that were between their first request and their last reply."""
        return max(sum(self.first_at[it] <= self.first_at[run] < self.last_at[it] for it in runs) for run in runs)


@contextmanager
def server(provider_url: str) -> Iterator[tuple[str, int]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "graph.yaml").write_text(GRAPH)
        Path(folder, "tools.py").write_text(TOOLS)
        words = [COMMAND, "serve", "graph.yaml", "--port", "0", "--store", "runs.db"]
        environment = os.environ | {"OPENAI_BASE_URL": provider_url, "OPENAI_API_KEY": "none"}
        with subprocess.Popen(words, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr is not None
            try:
                yield re.findall(r"http://[\d.]+:\d+", process.stderr.readline())[0], process.pid
            finally:
                process.terminate()


def percentiles(values: list[float], unit: str = "s") -> str:
    ranked, scale = sorted(values), 1_000 if unit == "ms" else 1
    return " | ".join(
        f"{scale * ranked[math.ceil(len(ranked) * it) - 1]:.{2 if scale == 1 else 0}f} {unit}" for it in (0.5, 0.95)
    )


async def wave(url: str, provider: Provider, name: str, count: int, *, stream: bool, spread: float = 0) -> str:
    caps = {f"run-{name}{number}": Decimal(10 + number % 11) / 1_000 for number in range(count)}
    latencies: dict[str, float] = {}
    pings: list[float] = []

    async def invoke(number: int, run: str) -> None:
        await asyncio.sleep(spread * number / count)
        async with httpx2.AsyncClient(timeout=120, trust_env=False, verify=False) as client:
            body = {"prompt": run, "budget": {"max_cost_usd": str(caps[run])}, "stream": stream}
            start = time.perf_counter()
            answer = (await client.post(f"{url}/invocations", json=body)).raise_for_status()
            latencies[run] = time.perf_counter() - start
        result = json.loads(answer.text.rpartition("data: ")[2])["result"] if stream else answer.json()
        assert result["metadata"]["budget_dimension"] == "cost_usd", result["error"]
        assert Decimal(result["metadata"]["usage"]["cost_usd"]) == provider.bills[run]

    async def ping() -> None:
        async with httpx2.AsyncClient(timeout=120, trust_env=False, verify=False) as client:
            while True:
                start = time.perf_counter()
                await client.get(f"{url}/ping")
                pings.append(time.perf_counter() - start)
                await asyncio.sleep(0.1)

    pinging = asyncio.create_task(ping())
    await asyncio.gather(*map(invoke, range(count), caps))
    pinging.cancel()
    over_model = [latencies[run] / (provider.requests[run] * REPLY_SECONDS) for run in caps]
    cells = [
        f"{count}, {'events' if stream else 'JSON'}" + (f", over {spread} s" if spread else ""),
        provider.most_at_once(list(caps)),
        f"{sum(provider.requests[run] for run in caps):,}",
        f"{max(provider.bills[run] / cap for run, cap in caps.items()):.2f}",
        percentiles(list(latencies.values())),
        percentiles(over_model, "x"),
        percentiles(pings, "ms"),
    ]
    return f"| {' | '.join(map(str, cells))} |"


async def load() -> tuple[list[str], str]:
    provider, listener = Provider(), socket.create_server(("127.0.0.1", 0))
    serving = uvicorn.Server(uvicorn.Config(provider, lifespan="off", log_level="error", timeout_keep_alive=60))
    task = asyncio.create_task(serving.serve([listener]))
    with server(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as (url, pid):
        await wave(url, provider, "warm", 1, stream=False)
        rows = [
            await wave(url, provider, "few", 11, stream=False),
            await wave(url, provider, "json", RUNS, stream=False),
            await wave(url, provider, "events", RUNS, stream=True),
            await wave(url, provider, "spread", RUNS, stream=False, spread=4),
        ]
        memory = subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])  # noqa: ASYNC221
    serving.should_exit = True
    await task
    return rows, f"{int(memory) / 1_024:.0f} MB"


def seconds_to_help(*words: str) -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([COMMAND, *words, "--help"], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(21))


def main() -> None:
    rows, memory = asyncio.run(load())
    machine = f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}"
    table = "\n".join(rows)
    print(f"""# The service and the command

Made by `python benchmarks/service.py > reports/service.md`, on {machine}.

## Concurrent runs

One `agent-utilities serve` process, with its default limits and a SQLite store, gets all of a row's requests at the
same moment, or evenly over the time given. Each has its own cost cap, from $0.010 to $0.020. The model calls a tool for
ever, so every run ends at its cap. It is reached through the OpenAI SDK on loopback, takes {REPLY_SECONDS} s for each
reply, and keeps its own bill, which each result must match. The callers and the model share a second process on the
same machine.

| Runs | At once | Model requests | Worst bill / cap | Latency p50 | p95 | Stretch p50 | p95 | `/ping` p50 | p95 |
|---|---|---|---|---|---|---|---|---|---|
{table}

"At once" is the most runs that the model saw between their first request and their last reply. A bill / cap above 1.00
would be a breach. Stretch is a run's latency over the time that the model took on it.
The server's resident memory at the end was {memory}.

## Help

The median wall time of 21 starts.

| Command | Time |
|---|---|
| `agent-utilities --help` | {seconds_to_help():.2f} s |
| `agent-utilities run --help` | {seconds_to_help("run"):.2f} s |""")


if __name__ == "__main__":
    main()
