"""Small graphs, agents and in-process models."""

import asyncio
import inspect
import json
import logging
import re
import sys
import threading
import warnings

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.capabilities import ProcessEventStream
from pydantic_ai.models.function import FunctionModel
from typer.testing import CliRunner

from agent_utilities import AgentGraph, ExecutionBudget, Plan, Price, Step, current_run, resume_graph, run_graph
from agent_utilities.cli.app import app
from tests.provider import Say

PRICES = {"scripted": Price(input_mtok=1_000, output_mtok=1_000)}  # A tenth of a cent a token.


def step(id, specialist="worker", *needs, task="work", optional=False):
    return Step(id=id, specialist=specialist, task=task, needs=list(needs), optional=optional)


def each(id, specialist="worker", *needs, over="list", task="", optional=False):
    return Step(id=id, specialist=specialist, task=task, over=over, needs=list(needs), optional=optional)


def giving(value):
    async def give(ctx):
        return value

    return give


def mapped(worker, items, *then, optional=False, team=(), **options):
    """A graph whose step "each" goes over the items, followed by any other steps."""
    steps = plan(step("list", "list"), each("each", optional=optional), *then)
    return AgentGraph({"list": giving(items), "worker": worker, **dict(team)}, steps, **options)


def plan(*steps, final=True):
    return Plan(steps=list(steps), final=final)


def chain(**specialists):
    names = list(specialists)
    return AgentGraph(specialists, plan(*(step(name, name, *names[:i][-1:]) for i, name in enumerate(names))))


def fan(worker, count, **options):
    return AgentGraph({"worker": worker}, plan(*(step(f"s{i}") for i in range(count))), **options)


async def done(ctx):
    return "done"


async def broken(ctx):
    raise RuntimeError("no such table")


def dimension(result):
    assert result.metadata.outcome == "budget_exceeded", result.error
    return result.metadata.budget_dimension


def output(result):
    assert result.metadata.outcome == "ok", result.error
    return result.results.output


def statuses(result):
    return [call.status for call in result.tool_calls]


def search_forever(seen, **options):
    return Say(calls=[("search", {"page": seen.number})], **options)


def in_turn(*replies):
    """A script that gives these replies, and then the last again and again."""
    return lambda seen: replies[min(seen.number, len(replies)) - 1]


def say_json(value):
    return Say(json.dumps(value) if isinstance(value, dict) else value.model_dump_json())


async def drain(ctx, events):
    async for _ in events:
        pass


def searcher(model, *, text="a page", streamed=False, capabilities=(), **options):
    async def search(page: int) -> str:
        return f"{page} {text}"

    streaming = [ProcessEventStream(drain)] if streamed else []
    return Agent(model, tools=[search], capabilities=[*capabilities, *streaming], **options)


class Scripted:
    """An in-process model. `script(turn)` gives text, or tool calls as (name, arguments)."""

    def __init__(self, script, *, seconds=0, input_tokens=10, output_tokens=10):
        self.requests = []

        async def reply(messages, info):
            self.requests.append((messages, info))
            await asyncio.sleep(seconds)
            move = script(sum(message.kind == "response" for message in messages))
            move = await move if inspect.isawaitable(move) else move
            parts = [TextPart(move)] if isinstance(move, str) else [ToolCallPart(*call) for call in move]
            return ModelResponse(parts, usage=RequestUsage(input_tokens=input_tokens, output_tokens=output_tokens))

        self.model = FunctionModel(reply, model_name="scripted")

    def shown(self, request=-1):
        """All that a request showed the model."""
        messages, info = self.requests[request]
        parts = (part for message in messages for part in message.parts)
        return "\n".join([info.instructions or "", *(str(getattr(part, "content", "")) for part in parts)])


def calls_then_answers(*calls, **options):
    return Scripted(lambda turn: "answer" if turn else list(calls), **options)


def turns(*replies):
    """A model that makes these calls, a list or a single one each turn, and then answers."""
    moves = [it if isinstance(it, list) else [it] for it in replies]
    return Scripted(lambda turn: moves[turn] if turn < len(moves) else "answer")


async def in_a_step(work, gateway=None, **caps):
    """Run `await work(current_run())` as a whole run."""

    async def only_step(ctx):
        return await work(current_run())

    return await run_graph(only_step, "go", gateway=gateway, budget=ExecutionBudget(**caps))


def attempts(result):
    return [call.code or call.status for call in result.external_calls]


def pending(result, outcome="needs_review"):
    assert result.metadata.outcome == outcome, result.error
    return [it.kind for it in result.handoff.pending]


class Chain:
    """A stored run, and the runs that go on from it."""

    def __init__(self, graph, store, **options):
        self.graph, self.store, self.options, self.last = graph, store, options, None

    async def run(self, query="go", **caps):
        self.last = await run_graph(self.graph, query, store=self.store, budget=ExecutionBudget(**caps), **self.options)
        return self.last

    async def resume(self, decisions=None, **caps):
        """A decision that is not in a mapping is for the one thing that is pending."""
        if decisions and not isinstance(decisions, dict):
            [only] = self.last.handoff.pending
            decisions = {only.id: decisions}
        options = {"store": self.store, "budget": ExecutionBudget(**caps), "decisions": decisions, **self.options}
        self.last = await resume_graph(self.graph, self.last.metadata.run_id, **options)
        return self.last


class Gate:
    """A step that waits until it is let through."""

    def __init__(self):
        self.entered, self.cancelled, self.open = asyncio.Semaphore(0), asyncio.Event(), asyncio.Event()
        self.count = 0

    async def step(self, ctx):
        self.count += 1
        self.entered.release()
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return "through"


def events_in(text):
    frames = re.findall(r"event: (\w+)\ndata: (.*)\n\n", text)
    assert all(json.loads(data)["type"] == name for name, data in frames)
    return [json.loads(data) for _, data in frames]


def command(*words, **options):
    """Run a command in this process, and put back the hooks that it sets for the rest of its own."""
    names = (sys, "excepthook"), (sys, "unraisablehook"), (threading, "excepthook"), (warnings, "formatwarning")
    hooks, make_record = [(*it, getattr(*it)) for it in names], logging.getLogRecordFactory()
    try:
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)
    finally:
        logging.setLogRecordFactory(make_record)
        for hook in hooks:
            setattr(*hook)


def audit_of(result, store):
    exported = command("audit", "export", getattr(result, "metadata", result).run_id, "--store", store)
    return [json.loads(line) for line in exported.stdout.splitlines()]


async def soon(condition):
    """Wait until `await condition()`, or `condition()`, gives something."""
    async with asyncio.timeout(40):
        while not (found := await it if inspect.isawaitable(it := condition()) else it):
            await asyncio.sleep(0.01)
    return found
