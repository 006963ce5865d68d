"""All that is outside the engine. It keeps books of its own, and never asks the ledger what was used."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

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
    "item": "No finished item of a list is lost or run again",
    "argument": "A step gets its own arguments, with their types",
    "retry": "A step is tried no more often than its `retries` allow",
    "input": "An agent is shown all of a large input, or notes on all of it",
    "notes": "No notes are paid for twice",
    "question": "An answer reaches the code that asked, and the question is not asked again",
    "approval": "A call that needs approval runs only as a person approved or edited it",
    "tool": "A tool's own `max_calls` holds",
    "block": "A `budgeted` block that ran out raises",
    "turn": "No turn of a chat is lost, doubled or out of order",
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


@dataclass(frozen=True)
class Place:
    """Where work is done: under which budgets, outermost first, in which of the run's tasks and inside what holds."""

    books: tuple
    task: str | None = None
    held: int = 0

    def under(self, book):
        return replace(self, books=(*self.books, book))

    def needs_room(self, world, amounts):
        world.bills.largest_hold |= Counter(amounts) + Counter(cost_usd=self.held)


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
        """By step or item: its answer, and what its tools have returned in its latest start, each with its time."""
        self.replies = {}
        """When each ask last got a whole reply."""
        self.shown = []
        """The messages of each request that a step's agent made."""
        self.held_up = set()
        """Steps and items that went on past a stop or something pending. A resume may take those back."""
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

    def absorb(self, other):
        """Take in what happened in another world."""
        self.diary += other.diary
        self.violations += other.violations
        self.seen += other.seen

    def open(self, name, caps):
        return Book(name, caps, self.now)

    def next_fault(self, call):
        self.attempts[call.id] += 1
        fault = call.faults[self.attempts[call.id] - 1] if self.attempts[call.id] <= len(call.faults) else None
        self.seen[f"{type(call).__name__} faults"] += fault is not None
        return fault

    def is_first_time(self, action):
        self.attempts[action.id] += 1
        return self.attempts[action.id] == 1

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
