"""The server, which makes every write that reaches it and is the only judge of what was done."""

import asyncio
import itertools
import json
from collections import Counter

import httpx2

from agent_utilities import Gateway

SITE = "https://shop.example.test"


class DriverError(Exception):
    """What an SDK's own client raises. Nothing in it says whether the write was made."""

    def __init__(self, *, was_refused):
        super().__init__("the server said no" if was_refused else "connection closed")
        self.was_refused = was_refused


class Server:
    def __init__(self, note, faults=None):
        """With no `faults` it is undisturbed."""
        self.is_disturbed, self._faults, self._note = faults is not None, faults or {}, note
        self.made, self.attempts = Counter(), Counter()
        self.last = {}
        """By write: the answer that its last attempt got, or should have. None if that attempt made nothing."""
        self.reservations, self.paid_for = {}, Counter()
        self._numbers = itertools.count(1)
        self.gateway = Gateway(read=[SITE], write=[SITE], transport=httpx2.MockTransport(self._answer))

    def state(self):
        """All that a customer could see."""
        held = Counter(f"{booking} held" for booking in self.reservations.values())
        paid = Counter(
            f"{booking} paid" if number in self.reservations else f"{booking} paid for nothing"
            for booking, number in self.paid_for.elements()
        )
        return self.made + held + paid

    async def call(self, what):
        """Make a write as an SDK would."""
        try:
            response = await self._serve(what, lambda: self._make(what, {}))
        except httpx2.TransportError as error:
            raise DriverError(was_refused=isinstance(error, httpx2.ConnectError)) from None
        if response.is_error:
            raise DriverError(was_refused=response.status_code in (422, 429, 503))
        return response.json()

    async def _answer(self, request):
        if request.method == "GET":
            return await self._serve(request.url.path[1:], dict)
        body = json.loads(request.content)
        return await self._serve(body["what"], lambda: self._make(body["what"], body))

    async def _serve(self, what, act):
        id = what.partition(" ")[0]
        self.attempts[id] += 1
        fault = dict(enumerate(self._faults.get(id, ()), 1)).get(self.attempts[id])
        self._note(f"{what}: {fault or 'arrived'}")
        self.last[what] = answer = act() if fault is None or str(fault).endswith("after") else None
        await asyncio.sleep(1_000 if fault == "hangs after" else 0.25)
        if fault in ("no connection", "dropped before", "dropped after"):
            raise (httpx2.ConnectError if fault == "no connection" else httpx2.ReadError)(fault)
        if fault:
            return httpx2.Response(int(str(fault)[:3]), headers={"retry-after": "1"} if "Retry" in str(fault) else {})
        return httpx2.Response(402 if answer is None else 200, json=answer)

    def _make(self, what, body):
        id, _, verb = what.partition(" ")
        number = next(self._numbers)
        if verb == "reserve":
            self.reservations[number] = id
        elif verb == "release":
            self.reservations.pop(body["reservation"], None)
        elif verb == "pay":
            if self._is_first(what):
                return None
            self.paid_for[id, body["reservation"]] += 1
        elif body.get("says_no_once") and self._is_first(what):
            return {"ok": False, "number": number}
        else:
            self.made[what] += 1
        return {"ok": True, "number": number}

    def _is_first(self, what):
        self.attempts[what, "made"] += 1
        return self.is_disturbed and self.attempts[what, "made"] == 1
