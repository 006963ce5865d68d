"""What a seed makes: a graph, the work of its steps, and the faults that the work will meet."""

import itertools
import random
from dataclasses import dataclass

COUNTED = ("node_transitions", "tool_calls", "model_requests", "external_attempts", "side_effects")
AMOUNTS = (*COUNTED, "total_tokens", "cost_usd")
"""Money is in millionths of a dollar."""
CAPS = (*AMOUNTS, "duration_seconds")

PROVIDER_FAULTS = (500, 500, 429, 429, 400, 504, "refused", "timeout", "no usage")
SITE_FAULTS = (503, 503, 429, 500, 504, "refused", "dropped before", "dropped after", "hangs")


@dataclass
class Ask:
    """One reply of a model. Each attempt at it meets the next of `faults`."""

    id: str
    output_tokens: int
    seconds: float
    faults: list


@dataclass
class Direct:
    ask: Ask
    prompt_bytes: int
    is_journalled: bool


@dataclass
class Request:
    id: str
    kind: str  # "read", "write" or "keyed write"
    seconds: float
    faults: list
    insists: bool
    """Its code sends it again after any error."""


@dataclass
class Spend:
    id: str
    most: int
    cost: int
    inside: list


@dataclass
class Pause:
    seconds: float


@dataclass
class Together:
    branches: list


@dataclass
class Swallow:
    """Catches whatever its work raises, a denial too, and goes on."""

    inside: list


@dataclass
class FailOnce:
    id: str


@dataclass
class ToolUse:
    id: str
    is_a_write: bool
    result_bytes: int
    work: list
    own_write_seconds: float | None = None
    """It makes a write by a client of its own, which the gateway cannot see, and waits this long for the answer."""


@dataclass
class AgentScript:
    id: str
    turns: list  # Each is an `Ask`, and the tool uses in its reply.


@dataclass
class StepScript:
    id: str
    needs: list
    is_optional: bool
    caps: dict | None
    work: list | AgentScript


@dataclass
class GraphScript:
    id: str
    steps: list
    caps: dict | None
    concurrency: int
    planner: str  # "fixed", "replans" or "in two parts"
    objects_once: bool
    wraps_up: bool


class Writer:
    def __init__(self, seed, *, has_inner_caps):
        self.random, self._numbers, self._has_inner_caps = random.Random(seed), itertools.count(1), has_inner_caps
        self._fault_rate = self.random.choice([0, 0.1, 0.35])

    def graph(self, depth=0):
        steps, pick = [], self.random
        if not depth and pick.random() < 0.05:  # A plain fan-out.
            steps = [StepScript(self._id("step"), [], False, None, [Direct(self._ask(), 20, False)]) for _ in range(7)]
        for _ in range(pick.randint(1, 2 if depth or steps else 5)):
            needs = [it.id for it in steps if pick.random() < 0.3]
            work = self._agent(depth) if pick.random() < 0.2 else self._work(depth, most=4)
            steps.append(StepScript(self._id("step"), needs, pick.random() < 0.2, self._inner_caps(0.15), work))
        return GraphScript(
            self._id("graph"),
            steps,
            caps=self._inner_caps(0.5) if depth else None,
            concurrency=pick.choice([1, 2, 8, 8]),
            planner=pick.choice(["fixed", "replans", "replans", "in two parts"]),
            objects_once=pick.random() < 0.15,
            wraps_up=self._has_inner_caps and pick.random() < 0.1,
        )

    def caps(self):
        """From none to a few, each between nothing and about what a run uses."""
        most = {"total_tokens": 30_000, "cost_usd": 120_000, "duration_seconds": 12, "side_effects": 4, "tool_calls": 4}
        names = self.random.sample([*CAPS, "total_tokens", "cost_usd", "cost_usd"], self.random.choice([0, 1, 1, 2, 3]))
        return {name: self.random.randint(0, most.get(name, 8)) for name in names}

    def _inner_caps(self, chance):
        return self.caps() if self._has_inner_caps and self.random.random() < chance else None

    def _work(self, depth, most=2):
        return [self._action(depth) for _ in range(self.random.randint(1, most))]

    def _action(self, depth):
        pick, inner = self.random, depth + 1
        simple = {
            lambda: Direct(self._ask(), pick.choice([20, 400, 4_000]), pick.random() < 0.5): 6,
            lambda: self._request("read"): 2,
            lambda: self._request("write"): 3,
            lambda: self._request("keyed write"): 1,
            lambda: Pause(self._seconds()): 1,
            lambda: FailOnce(self._id("failure")): 0.7,
        }
        compound = {
            lambda: self._spend(inner): 3,
            lambda: Together([self._work(inner) for _ in range(pick.randint(2, 3))]): 2,
            lambda: Swallow(self._work(inner)): 2,
            lambda: Together([[self._spend(inner + 1, around_a_request=True)] for _ in range(3)]): 0.7,
            lambda: self._agent(inner): 0.7,
            lambda: self.graph(inner): 0.7,
        }
        kinds = simple | compound if depth < 2 else simple
        return pick.choices(list(kinds), list(kinds.values()))[0]()

    def _request(self, kind):
        return Request(
            self._id(kind.split()[-1]), kind, self._seconds(), self._faults(SITE_FAULTS), self.random.random() < 0.4
        )

    def _spend(self, depth, *, around_a_request=False):
        most = self.random.choice([1_000, 10_000, 40_000, 40_000])
        if around_a_request:
            inside = [Direct(self._ask(), 20, True)]
        else:
            inside = self._work(depth) if self.random.random() < 0.7 else []
        return Spend(self._id("spend"), most, self.random.randint(most // 2, most), inside)

    def _agent(self, depth):
        def use():
            if self.random.random() < 0.25:
                return ToolUse(self._id("tool"), True, 10, [], own_write_seconds=self._seconds())
            work = self._work(depth + 1) if self.random.random() < 0.7 else []
            return ToolUse(self._id("tool"), self.random.random() < 0.25, self.random.choice([10, 2_000]), work)

        turns = [[use() for _ in range(self.random.randint(1, 2))] for _ in range(self.random.choice([0, 1, 1, 2]))]
        return AgentScript(self._id("agent"), [(self._ask(), uses) for uses in [*turns, []]])

    def _ask(self):
        tokens = self.random.choice([20, 20, 300, 300, 2_000, 6_000])
        return Ask(self._id("ask"), tokens, self._seconds(), self._faults(PROVIDER_FAULTS))

    def _faults(self, kinds):
        faults = []
        while self.random.random() < self._fault_rate:
            faults.append(self.random.choice(kinds))
        return faults

    def _seconds(self):
        return self.random.choice([0, 0.25, 1, 1, self.random.uniform(0, 3)])  # Round ones make things coincide.

    def _id(self, kind):
        return f"{kind}{next(self._numbers)}"
