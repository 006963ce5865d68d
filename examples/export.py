"""Starts an export, polls it, and downloads the file. It serves its own API on loopback, so it needs no key.

python examples/export.py march.csv
python examples/export.py march.csv --max-checks 2
"""

import argparse
import json
import secrets
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from agent_utilities import (
    AgentGraph,
    Credential,
    ExecutionBudget,
    Gateway,
    Plan,
    Step,
    StepContext,
    UrlScope,
    current_run,
    run_graph_sync,
)


@dataclass
class Order:
    api: str
    file: Path
    max_checks: int


async def start(ctx: StepContext[Order]) -> str:
    response = await current_run().http.post(
        f"{ctx.deps.api}/exports", json={"month": 3}, headers={"Idempotency-Key": "export-march"}
    )
    return str(response.raise_for_status().json()["id"])


async def wait(ctx: StepContext[Order]) -> str:
    job = ctx.inputs["start"]
    response = await current_run().poll(
        f"{ctx.deps.api}/exports/{job}",
        operation=job,
        until=lambda response: response.json()["state"] == "done",
        interval=0.2,
        max_checks=ctx.deps.max_checks,
    )
    return str(response.json()["download"])


async def download(ctx: StepContext[Order]) -> str:
    async with current_run().http.stream("GET", ctx.deps.api + ctx.inputs["wait"]) as response:
        response.raise_for_status()
        with ctx.deps.file.open("wb") as file:
            async for chunk in response.aiter_bytes():
                file.write(chunk)
            return f"Saved {file.tell():,} bytes to {ctx.deps.file}."


GRAPH = AgentGraph[Order, str](
    {"start": start, "wait": wait, "download": download},
    Plan(
        steps=[
            Step(id="start", specialist="start", task="Start the export."),
            Step(id="wait", specialist="wait", task="Wait for it.", needs=["start"]),
            Step(id="download", specialist="download", task="Save the file.", needs=["wait"]),
        ]
    ),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--max-checks", type=int, default=6)
    args = parser.parse_args()
    api = serve_exports()

    gateway = Gateway(
        read=[api],
        write=[UrlScope(url=f"{api}/exports", methods=["POST"])],
        credentials={"exports": Credential(url=api, headers={"Authorization": f"Bearer {TOKEN}"})},
    )
    budget = ExecutionBudget(max_external_attempts=12, max_side_effects=2, max_duration_seconds=30)
    order = Order(api, args.file, args.max_checks)
    result = run_graph_sync(GRAPH, "Export March.", gateway=gateway, budget=budget, deps=order)

    print(result.handoff or result.results.output)
    for call in result.external_calls:
        print(f"{call.seq}. {call.method} {call.target} ({call.operation}): {call.code or call.status}")


# The rest stands in for somebody's API. Its export is done at the third check.

TOKEN = secrets.token_hex()


class Exports(BaseHTTPRequestHandler):
    checks = 0

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.answer(202, json.dumps({"id": "ea91"}))

    def do_GET(self) -> None:
        if self.path.endswith("/file"):
            self.answer(302, "", location="/v1/files/march.csv")
        elif self.path.endswith(".csv"):
            self.answer(200, "order,cents\n" + "".join(f"{n},{7 * n}\n" for n in range(1, 10_001)))
        else:
            Exports.checks += 1
            state = "done" if Exports.checks >= 3 else "running"
            self.answer(200, json.dumps({"state": state, "download": "/exports/ea91/file"}))

    def answer(self, status: int, body: str, **headers: str) -> None:
        if self.headers["authorization"] != f"Bearer {TOKEN}":
            status, body = 401, ""
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


def serve_exports() -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Exports)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


if __name__ == "__main__":
    main()
