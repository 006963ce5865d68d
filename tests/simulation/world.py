"""All that is outside the engine. It keeps books of its own, and never asks the ledger what was used."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

CHECKS = {
    "cap": "No cap is passed",
    "hold": "No hold leaks",
    "stop": "Nothing starts after a stop",
    "result": "No finished result is lost",
    "write": "No write is doubled",
    "ok": "An `ok` run did exactly what an undisturbed one does",
    "review": "No needless review of a program that repeats itself, or uses `write` and `once`",
    "deadlock": "Nothing deadlocks",
    "needless": "Twice what a run was charged, in money or in time, does not stop it",
    "cut": "No reply that our cap cut is used",
    "crash": "Nothing fails but by a fault that was put in",
}


@dataclass(eq=False)
class Book:
    """For one budget: a run's, a specialist's or a nested run's."""

    name: str
    caps: dict
    opened_at: float
    used: Counter = field(default_factory=Counter)
    at_risk: Counter = field(default_factory=Counter)
    """How much more the calls in flight could have been billed."""
    stopped_at: float | None = None


@dataclass
class Bills:
    """Of one run of a chain."""

    reported: int = 0
    """The money that the engine was told of."""
    has_unknowns: bool = False
    largest_hold: Counter = field(default_factory=Counter)


class World:
    def __init__(self, bytes_per_token):
        self.bytes_per_token = bytes_per_token
        self.diary, self.violations = [], []
        self.seen = Counter()
        """For the report: how often each kind of thing happened."""
        self.attempts, self.applied = Counter(), Counter()
        self.finished, self.tool_results = {}, {}
        """By step of the run: its answer, and what its tools have returned in its latest start, each with its time."""
        self.held_up = set()
        """Steps that went on past a stop or an ambiguous write. A resume may take those back."""
        self.bills, self.on_note = Bills(), None

    @property
    def now(self):
        return asyncio.get_running_loop().time()

    def note(self, text):
        self.diary.append(f"{self.now:10.4f}  {text}")
        if self.on_note:
            self.on_note()

    def require(self, check, holds, problem):
        if not holds:
            self.violations.append((check, problem))
            self.diary.append(f"VIOLATION  {CHECKS[check]}: {problem}")

    def open(self, name, caps):
        return Book(name, caps, self.now)

    def next_fault(self, call):
        self.attempts[call.id] += 1
        fault = call.faults[self.attempts[call.id] - 1] if self.attempts[call.id] <= len(call.faults) else None
        self.seen[f"{type(call).__name__} faults"] += fault is not None
        return fault

    def start(self, what, books, *, may_follow_a_stop=False, **amounts):
        """A call has arrived, or a step or a tool has begun."""
        self.note(what)
        self.seen.update({name: amounts[name] for name in amounts.keys() - {"total_tokens", "cost_usd"}})
        for book in books:
            # What was admitted before a stop arrives in the same instant, since a commit takes no time.
            is_in_time = may_follow_a_stop or book.stopped_at is None or self.now <= book.stopped_at
            self.require("stop", is_in_time, f"{what}, though {book.name} stopped at {book.stopped_at}")
            book.used.update(amounts)
            exposure = book.used + book.at_risk + Counter(duration_seconds=self.now - book.opened_at)
            for cap, limit in book.caps.items():
                self.require(
                    "cap", exposure[cap] <= limit + 1e-6, f"{what}: {cap} {exposure[cap]} of {book.name}'s {limit}"
                )

    @contextmanager
    def risking(self, books, **amounts):
        for book in books:
            book.at_risk.update(amounts)
        try:
            yield
        finally:
            for book in books:
                book.at_risk.subtract(amounts)

    def apply(self, write):
        self.applied[write] += 1
        self.require("write", self.applied[write] == 1, f"{write} was made again")

    def stop(self, book, at):
        book.stopped_at = at if book.stopped_at is None else min(at, book.stopped_at)
