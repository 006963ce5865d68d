"""What a seed makes: a program that writes, and the faults that it will meet."""

import itertools
import random
from dataclasses import dataclass, field

REPEATING, NAMING, CARELESS = "repeats itself with distinct writes", "uses `write` and `once`", "does neither"

REFUSALS = ("no connection", 429, "503 with Retry-After", 422)
LOSSES = ("dropped before", "500 before", "dropped after", "500 after", "504 after", "520 after", "hangs after")


@dataclass
class Post:
    id: str
    fresh: str | None
    """Where it has a new value each time: in its "body", a "header" or its "path"."""
    is_once: bool
    is_named: bool
    has_lookup: bool
    says_no_once: bool
    """Its first answer is a 200 that reports a failure."""


@dataclass
class OwnWrite:
    """A write by a client that the gateway cannot see, which raises exceptions of its own."""

    id: str
    has_lookup: bool


@dataclass
class Queue:
    """It keeps its own place: a row that was sent is removed, and no later try sees it."""

    id: str
    rows: int
    are_equal: bool
    is_named: bool


@dataclass
class Booking:
    """Reserves, pays, and releases the reservation if the payment is declined."""

    id: str
    releases_in: str  # "if", "except" or "finally"


@dataclass
class Fail:
    id: str
    times: int


@dataclass
class Read:
    id: str


@dataclass
class Pause:
    seconds: float


@dataclass
class Together:
    branches: list


@dataclass
class Use:
    id: str
    tool: str  # "commit" is declared a write, and "act" and "work" are not.
    work: list


@dataclass
class Calls:
    """An agent, whose model makes each turn's calls until they have all worked."""

    id: str
    turns: list
    rewords: bool
    has_fresh_prompt: bool


@dataclass
class StepScript:
    id: str
    needs: list
    work: list | Calls
    is_declared: bool = False
    retries: int = 0
    items: list | None = None
    """The work of each item, if it goes over a list. A step of its own gives that."""


@dataclass
class GraphScript:
    id: str
    steps: list
    replans: str | None  # With the "same" steps, with "new ids", or "reworded".
    objects_once: bool
    has_fresh_prompt: bool


@dataclass
class Program:
    style: str
    graph: GraphScript
    faults: dict = field(default_factory=dict)
    """By id, what each attempt meets."""


class Author:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(f"writing {seed}"), itertools.count(1)
        self._style = (REPEATING, NAMING, CARELESS)[seed % 3]
        self._fault_rate, self._faults = self.random.choice([0, 0.1, 0.25]), {}
        self._rewords = self._style != REPEATING and self._chance(0.4)
        self._declares = not (self._style == NAMING and self._rewords)  # A declared write is known by its wording.

    def program(self):
        return Program(self._style, self._graph(0), self._faults)

    def _graph(self, depth):
        steps, pick = [], self.random
        for _ in range(pick.randint(1, 2 if depth else 3)):
            needs = [it.id for it in steps if self._chance(0.5)]
            step = StepScript(self._id("step"), needs, [], retries=pick.choice([0, 0, 1, 2]))
            if self._declares and self._chance(0.1):
                step.work, step.is_declared = [self._own_write()], True
            elif self._chance(0.15):
                step.items = [self._work(depth + 1, 2) for _ in range(pick.randint(2, 3))]
            else:
                step.work = self._calls(depth) if self._chance(0.3) else self._work(depth, 4)
            steps.append(step)
        replans = pick.choice([None, "same", "new ids", "reworded" if self._rewords else "new ids"])
        return GraphScript(self._id("graph"), steps, replans, bool(replans) and self._chance(0.15), self._is_fresh())

    def _calls(self, depth):
        def use():
            if self._declares and self._chance(0.2):
                return Use(self._id("use"), "commit", [self._own_write()])
            return Use(self._id("use"), self.random.choice(["act", "act", "work"]), self._work(depth + 1, 3))

        turns = [[use() for _ in range(self.random.randint(1, 2))] for _ in range(self.random.randint(1, 2))]
        return Calls(self._id("agent"), turns, self._rewords, self._is_fresh())

    def _work(self, depth, most):
        return [self._action(depth) for _ in range(self.random.randint(1, most))]

    def _action(self, depth):
        pick, style, inner = self.random, self._style, depth + 1
        kinds = {
            self._post: 6,
            lambda: Fail(self._id("failure"), pick.choice([1, 1, 1, 2])): 2,
            lambda: Read(self._with_faults("read")): 1,
            lambda: Pause(pick.choice([0.25, 1, 3])): 1,
        }
        if style != REPEATING:
            kinds[self._queue] = kinds[self._own_write] = 1
        if style == CARELESS:
            kinds[lambda: Booking(self._id("booking"), pick.choice(["if", "except", "finally"]))] = 1
        if depth < 2:
            kinds[lambda: Together([self._work(inner, 2) for _ in range(2)])] = 1
            kinds[lambda: self._calls(inner)] = kinds[lambda: self._graph(inner)] = 0.5
        return pick.choices(list(kinds), list(kinds.values()))[0]()

    def _post(self):
        id, style = self._with_faults("post"), self._style
        fresh = None if style == REPEATING else self.random.choice([None, "body", "header", "path"])
        is_named = style == NAMING and (self._rewords or self._chance(0.5))
        is_once = style == NAMING and (not is_named or self._chance(0.3))
        return Post(id, fresh, is_once, is_named, self._chance(0.5), style == CARELESS and self._chance(0.1))

    def _queue(self):
        return Queue(self._with_faults("queue"), self.random.randint(2, 4), self._chance(0.6), self._style == NAMING)

    def _own_write(self):
        return OwnWrite(self._with_faults("own"), self._chance(0.5))

    def _with_faults(self, kind):
        faults = self._faults[id := self._id(kind)] = []
        for _ in range(3):
            faults.append(
                self.random.choice([*REFUSALS, *REFUSALS, *LOSSES]) if self._chance(self._fault_rate) else None
            )
        return id

    def _is_fresh(self):
        return self._style == CARELESS and self._chance(0.4)

    def _chance(self, share):
        return self.random.random() < share

    def _id(self, kind):
        return f"{kind}{next(self._numbers)}"
