"""The provider and the web site, with their faults."""

import asyncio
import math

import httpx2
from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.exceptions import ModelConnectionError, ModelHTTPError
from pydantic_ai.models import Model

from agent_utilities import Gateway, Price

CUT = "cut short"
SITE = "https://site.example.test"
INPUT_PRICE, OUTPUT_PRICE = 1, 4  # In millionths of a dollar a token.
PRICES = {"simulated": Price(input_mtok=INPUT_PRICE, output_mtok=OUTPUT_PRICE)}

# What the docs say that a request can need besides its text: framing, the tools' schemas, the least output.
_FRAMING_TOKENS, _LEAST_OUTPUT = 1_500, 256


class Provider(Model):
    """Bills a request as it arrives. `place()` says whose budgets it draws on."""

    model_name = system = "simulated"

    def __init__(self, world, turns, place, *, is_a_wrap_up=False):
        super().__init__()
        self._world, self._turns, self._place, self._is_a_wrap_up = world, turns, place, is_a_wrap_up

    async def request(self, messages, model_settings, model_request_parameters):
        world, place, cap = self._world, self._place(), model_settings["max_tokens"]
        ask, uses = self._turns[min(sum(it.kind == "response" for it in messages), len(self._turns) - 1)]
        size = sum(len(str(getattr(part, "content", ""))) for message in messages for part in message.parts)
        read, written = math.ceil(size / world.bytes_per_token), min(ask.output_tokens, cap)
        fault = world.next_fault(ask)
        what = f"{ask.id} with a cap of {cap}: {fault or written}"
        place.needs_room(world, _amounts(size + _FRAMING_TOKENS, _LEAST_OUTPUT))

        is_billed = fault in (None, 504, "timeout", "no usage")
        bill = _amounts(read, written) if is_billed else _amounts(0, 0)
        with world.risking(place.books, **{name: most - bill[name] for name, most in _amounts(read, cap).items()}):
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
        calls = [
            ToolCallPart("change" if it.is_a_write else "look", {"id": CUT if is_cut else it.id}, it.id) for it in uses
        ]
        usage = RequestUsage() if fault else RequestUsage(input_tokens=read, output_tokens=written)
        return ModelResponse(
            calls or [TextPart(CUT if is_cut else ask.id)], usage=usage, finish_reason="length" if is_cut else "stop"
        )


def _amounts(read, written):
    return {"total_tokens": read + written, "cost_usd": read * INPUT_PRICE + written * OUTPUT_PRICE}


class Site:
    """It makes a write with a key once, as a server that honours keys does. Any other, it makes each time."""

    def __init__(self, world):
        self.expected = {}
        """By id, each request and the place that last made it."""
        self._world = world
        self.gateway = Gateway(read=[SITE], write=[SITE], transport=httpx2.MockTransport(self._answer))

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
