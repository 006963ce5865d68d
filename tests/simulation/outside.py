"""The provider and the web site, with their faults."""

import asyncio
import math

import httpx2
from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.exceptions import ModelConnectionError, ModelHTTPError
from pydantic_ai.models import Model

from agent_utilities import Gateway, Price
from tests.simulation.person import ASKED_USD

CUT = "cut short"
SITE = "https://site.example.test"
# For input and for output, in millionths of a dollar a token.
_RATES = {"simulated": (1, 4), "cheap": (1, 1)}
PRICES = {name: Price(input_mtok=read, output_mtok=written) for name, (read, written) in _RATES.items()}

# What the docs say that a request can need besides its text and its tools' schemas: framing, and the least output.
_FRAMING_TOKENS, _LEAST_OUTPUT = 900, 256


class Provider(Model):
    """Bills a request as it arrives. `next_turn(messages)` gives its `Ask`, its tool uses and the place that pays."""

    model_name = system = "simulated"

    def __init__(self, world, next_turn, *, is_a_wrap_up=False, window=None):
        super().__init__(profile=window and {"context_window": window})
        self._world, self._next_turn, self._is_a_wrap_up = world, next_turn, is_a_wrap_up

    async def request(self, messages, model_settings, model_request_parameters):
        world, (ask, uses, place), cap = self._world, self._next_turn(messages), model_settings["max_tokens"]
        size = len(text_of(messages))
        read, written = math.ceil(size / world.bytes_per_token), min(ask.output_tokens, cap)
        fault = world.next_fault(ask)
        what = f"{ask.id} with a cap of {cap}: {fault or written}"
        schemas = str(
            [(it.name, it.description, it.parameters_json_schema) for it in model_request_parameters.function_tools]
        )
        place.needs_room(world, self._amounts(size + len(schemas) + _FRAMING_TOKENS, _LEAST_OUTPUT))

        is_billed = fault in (None, 504, "timeout", "no usage")
        bill = self._amounts(read, written) if is_billed else self._amounts(0, 0)
        with world.risking(place.books, **{name: most - bill[name] for name, most in self._amounts(read, cap).items()}):
            world.start(what, place.books, may_follow_a_stop=self._is_a_wrap_up, model_requests=1, **bill)
            try:
                await asyncio.sleep(20 if fault == "timeout" else ask.seconds)
            except asyncio.CancelledError:
                world.bills.has_unknowns = True
                raise
        world.bills.has_unknowns |= is_billed and fault is not None
        if isinstance(fault, int):
            raise ModelHTTPError(fault, "simulated", retry_after=2 if fault == 429 else None)
        if fault in ("refused", "timeout"):
            raise ModelConnectionError("simulated", fault, phase="connect" if fault == "refused" else "read")

        world.bills.reported += 0 if fault else bill["cost_usd"]
        world.seen["cut replies"] += (is_cut := written < ask.output_tokens)
        if not is_cut:
            world.replies[ask.id] = world.now
        calls = [ToolCallPart(it.tool, {"id": CUT if is_cut else it.id, "usd": ASKED_USD}, it.id) for it in uses]
        usage = RequestUsage() if fault else RequestUsage(input_tokens=read, output_tokens=written)
        return ModelResponse(
            calls or [TextPart(CUT if is_cut else ask.id)], usage=usage, finish_reason="length" if is_cut else "stop"
        )

    def _amounts(self, read, written):
        input_rate, output_rate = _RATES[self.model_name]
        return {"total_tokens": read + written, "cost_usd": read * input_rate + written * output_rate}


class CheapProvider(Provider):
    model_name = "cheap"

    async def request(self, *args):
        self._world.seen["requests to a fallback"] += 1
        return await super().request(*args)


def text_of(messages):
    return " ".join(str(getattr(part, "content", "")) for message in messages for part in message.parts)


def next_turn_of(agent, messages):
    """Return the first turn of an agent's script whose calls are not among the messages."""
    called = {part.args["id"] for message in messages for part in message.parts if part.part_kind == "tool-call"}
    return next((ask, uses) for ask, uses in agent.turns if not uses or uses[0].id not in called)


class Site:
    """It makes a write with a key once, as a server that honours keys does. Any other, it makes each time."""

    def __init__(self, world, approver):
        self.expected = {}
        """By id, each request and the place that last made it."""
        self._world = world
        self.gateway = Gateway(
            read=[SITE], write=[SITE], approver=approver, transport=httpx2.MockTransport(self._answer)
        )

    async def _answer(self, sent):
        world, (request, place) = self._world, self.expected[sent.url.path[1:]]
        fault, is_a_write = world.next_fault(request), request.kind != "read"
        world.start(f"{request.id}: {fault or 200}", place.books, external_attempts=1, side_effects=int(is_a_write))
        is_known_by_its_key = request.kind == "keyed write" and world.applied[request.id]
        if is_a_write and fault in (None, 504, "dropped after", "hangs") and not is_known_by_its_key:
            world.apply(request.id)
        await asyncio.sleep(1_000 if fault == "hangs" else request.seconds)
        if isinstance(fault, str):
            raise (httpx2.ConnectError if fault == "refused" else httpx2.ReadError)(fault)
        return httpx2.Response(fault or 200, json={"id": request.id})
