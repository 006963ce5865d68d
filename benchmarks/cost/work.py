"""The work. Each piece scripts the model, and asks its questions through whichever side it is given."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.provider import Say, Seen

_SENTENCE = "a parcel left the warehouse late since its label had been printed for another van on that route"


@dataclass
class Work:
    """Chats that are held one after another, or else questions that are all asked at once about `document`."""

    name: str
    script: Callable[[Seen], Say]
    chats: Sequence[Sequence[str]]
    instructions: str | None = None
    tools: dict[str, Callable[..., str]] = field(default_factory=dict)
    document: str | None = None
    reply_seconds: float = 0


def prose(size: int, seed: object) -> str:
    return " ".join(random.Random(str(seed)).choices(_SENTENCE.split(), k=size))[:size]


def recorded_chats(path: Path) -> Work:
    recording = json.loads(path.read_text())
    events = [event for conversation in recording["conversations"] for event in conversation]
    replies = [
        Say(calls=[(it["tool"], it["arguments"])]) if "tool" in it else Say(it["assistant"])
        for it in events
        if "user" not in it
    ]
    results = iter([it["result"] for it in events if "tool" in it])
    tools: dict[str, Any] = {
        name: lambda **_: next(results) for name in sorted({it["tool"] for it in events if "tool" in it})
    }
    chats = [[it["user"] for it in conversation if "user" in it] for conversation in recording["conversations"]]
    return Work("Recorded chats", lambda seen: replies[seen.number - 1], chats, recording["policy"], tools)


def tool_loop() -> Work:
    def script(seen: Seen) -> Say:
        return Say(calls=[("read", {"page": seen.number - 1})]) if seen.number <= 60 else Say("That is the cause.")

    def read(page: int) -> str:
        return prose(40_000 if page % 10 == 5 else 4_000, page)

    return Work("A 60-turn tool loop", script, [["What went wrong?"]], prose(6_000, "instructions"), {"read": read})


def questions() -> Work:
    asked = [[f"What does part {number} say?"] for number in range(8)]
    name, document = "Eight questions about one document", prose(30_000, "document")
    return Work(name, lambda seen: Say("It says so."), asked, document=document, reply_seconds=0.2)


def one_request() -> Work:
    return Work("One request", lambda seen: Say("In short, it was late."), [[prose(30_000, "request")]])
