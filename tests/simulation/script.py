"""What a seed makes: a graph, the work of its steps, and the faults that the work will meet."""

import itertools
import random
from dataclasses import dataclass, replace
from datetime import date

AMOUNTS = (
    *("node_transitions", "tool_calls", "model_requests", "external_attempts", "side_effects"),
    *("total_tokens", "cost_usd"),
)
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
    way: str  # "direct", "journalled", "with a fallback" or "by HTTP"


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
class Block:
    """A `budgeted` block. The code around it goes on if that runs out."""

    id: str
    caps: dict
    inside: list


@dataclass
class Question:
    id: str
    answer: date | None
    """None if the person refuses."""


@dataclass
class Approval:
    decision: str  # "approve", "edit" or "refuse"
    after_seconds: float | None
    """How long the approver takes. None if it leaves the call to a resume."""


@dataclass
class ToolUse:
    id: str
    tool: str  # One of those in work.py.
    result_bytes: int
    work: list
    own_write_seconds: float | None = None
    """It makes a write by a client of its own, which the gateway cannot see, and waits this long for the answer."""
    approval: Approval | None = None


@dataclass
class AgentScript:
    id: str
    turns: list  # Each is an `Ask`, and the tool uses in its reply.


@dataclass
class Reading:
    """An agent whose input does not fit its window. Each of its requests for notes is like `notes`."""

    notes: Ask
    answer: Ask
    facts: list


@dataclass
class Task:
    """What a step does, or one item of a step that goes over a list."""

    id: str
    work: list | AgentScript | Reading
    answer: object
    item: str | None = None


@dataclass
class StepScript:
    id: str
    tasks: list
    needs: list
    is_optional: bool = False
    caps: dict | None = None
    retries: int = 0
    day: date | None = None
    """Its typed argument."""
    over: str | None = None


@dataclass
class GraphScript:
    id: str
    steps: list
    caps: dict | None = None
    concurrency: int = 1
    planner: str = "fixed"  # Or "replans", or "in two parts".
    objects_once: bool = False
    wraps_up: bool = False
    form: str = "graph"  # Its one step can also be run as a bare "agent", or as a `budgeted` "block".


class Writer:
    def __init__(self, seed, *, has_inner_caps):
        self.random, self._numbers, self._has_inner_caps = random.Random(seed), itertools.count(1), has_inner_caps
        self._fault_rate = self.random.choice([0, 0.1, 0.35])
        self._has_a_person = self._chance(0.5)

    def graph(self, depth=0, most_steps=4):
        steps, pick = [], self.random
        if not depth and self._chance(0.05):  # A plain fan-out.
            ids = [self._id("step") for _ in range(7)]
            steps = [StepScript(id, [Task(id, [Direct(self._ask(), 20, "direct")], id)], []) for id in ids]
        for _ in range(pick.randint(1, 2 if steps else most_steps)):
            # Only a `Reading` agent can write notes, so no other step is given a long list.
            long_lists = [it.needs[0] for it in steps if it.tasks and isinstance(it.tasks[0].work, Reading)]
            needs = [it.id for it in steps if self._chance(0.3) and it.id not in long_lists]
            kinds = {self._one_step: 1, self._steps_over_a_list: 0.15, self._steps_that_read: 0 if depth else 0.06}
            steps += self._one_of(kinds)(depth, needs)
        return GraphScript(
            self._id("graph"),
            steps,
            caps=self._inner_caps(0.5) if depth else None,
            concurrency=pick.choice([1, 2, 8, 8]),
            planner=pick.choice(["fixed", "replans", "replans", "in two parts"]),
            objects_once=self._chance(0.15),
            wraps_up=self._has_inner_caps and self._chance(0.1),
        )

    def bare_agent(self):
        return GraphScript(self._id("graph"), [StepScript("main", [self._agents_task("main", 1)], [])], form="agent")

    def block_alone(self):
        step = StepScript("main", [Task("main", self._work(0, most=4), None)], [])
        return GraphScript(self._id("graph"), [step], form="block")

    def caps(self):
        """From none to a few, each between nothing and about what a run uses."""
        most = {"total_tokens": 30_000, "cost_usd": 120_000, "duration_seconds": 12, "side_effects": 4, "tool_calls": 4}
        names = self.random.sample([*CAPS, "total_tokens", "cost_usd", "cost_usd"], self.random.choice([0, 1, 1, 2, 3]))
        return {name: self.random.randint(0, most.get(name, 8)) for name in names}

    def _inner_caps(self, chance):
        return self.caps() if self._has_inner_caps and self._chance(chance) else None

    def _one_step(self, depth, needs):
        id = self._id("step")
        task = self._agents_task(id, depth) if self._chance(0.25) else Task(id, self._work(depth, most=4), id)
        return [self._step(id, [task], needs)]

    def _steps_over_a_list(self, depth, needs):
        """A step that gives a list, one that goes over it, and at times one that goes over that one's results."""
        items, id = [self._id("row") for _ in range(self.random.choice([0, 2, 3, 3, 4]))], self._id("step")
        steps = [self._step(id, [Task(id, [], items)], needs)]
        for _ in range(self.random.choice([1, 1, 1, 2])):
            id, is_an_agent, tasks = self._id("step"), self._chance(0.3), []
            for index, item in enumerate(items):
                name, answer = f"{id}[{index}]", self._id("answer")
                task = self._agents_task(name, depth + 1) if is_an_agent else Task(name, self._work(depth + 1), answer)
                tasks.append(replace(task, item=item))
            steps.append(self._step(id, tasks, [], over=steps[-1].id))
            items = [it.answer for it in tasks]
        return steps

    def _steps_that_read(self, depth, needs):
        """A step that gives a long list, and an agent that reads it. That often fails once it has its notes."""
        source, id, notes, answer = self._id("step"), self._id("step"), self._ask(), self._ask()
        notes.output_tokens, answer.output_tokens = 20, 300
        answer.faults += [400] * self._chance(0.5)
        facts = [f"fact{it}" for it in range(self.random.randint(12, 24))]
        rows = [f"{fact} {'and so on ' * 100}" for fact in facts]
        reading = Task(id, Reading(notes, answer, facts), answer.id)
        return [StepScript(source, [Task(source, [], rows)], needs), self._step(id, [reading], [source])]

    def _step(self, id, tasks, needs, over=None):
        retries, day = self.random.choice([0, 0, 0, 1, 2]), self._day() if self._chance(0.3) else None
        return StepScript(id, tasks, needs, self._chance(0.2), self._inner_caps(0.15), retries, day, over)

    def _agents_task(self, id, depth):
        agent = self._agent(depth)
        return Task(id, agent, agent.turns[-1][0].id)

    def _work(self, depth, most=2):
        return [self._action(depth) for _ in range(self.random.randint(1, most))]

    def _action(self, depth):
        pick, inner = self.random, depth + 1
        ways = {"direct": 2, "journalled": 3, "with a fallback": 1, "by HTTP": 1}
        simple = {
            lambda: Direct(self._ask(), pick.choice([20, 400, 4_000]), self._one_of(ways)): 6,
            lambda: self._request("read"): 2,
            lambda: self._request("write"): 3,
            lambda: self._request("keyed write"): 1,
            lambda: Pause(self._seconds()): 1,
            lambda: FailOnce(self._id("failure")): 1,
            lambda: Question(self._id("question"), self._day() if self._chance(0.8) else None): self._has_a_person,
        }
        compound = {
            lambda: self._spend(inner): 3,
            lambda: Together([self._work(inner) for _ in range(pick.randint(2, 3))]): 2,
            lambda: Swallow(self._work(inner)): 2,
            lambda: Together([[self._spend(inner + 1, around_a_request=True)] for _ in range(3)]): 0.7,
            lambda: self._agent(inner): 0.7,
            lambda: self._nested_graph(inner): 0.7,
            lambda: self._block(inner): 1,
        }
        return self._one_of(simple | compound if depth < 2 else simple)()

    def _block(self, depth):
        work = self._work(depth, most=3)
        return Block(self._id("block"), self._inner_caps(0.8) or {}, [Swallow(work)] if self._chance(0.4) else work)

    def _nested_graph(self, depth):
        """Nobody is asked in it. Its steps close over the world, so a resume takes it for another run."""
        has_a_person, self._has_a_person = self._has_a_person, False
        graph = self.graph(depth, most_steps=2)
        self._has_a_person = has_a_person
        return graph

    def _request(self, kind):
        return Request(self._id(kind.split()[-1]), kind, self._seconds(), self._faults(SITE_FAULTS), self._chance(0.4))

    def _spend(self, depth, *, around_a_request=False):
        most = self.random.choice([1_000, 10_000, 40_000, 40_000])
        if around_a_request:
            inside = [Direct(self._ask(), 20, "journalled")]
        else:
            inside = self._work(depth) if self._chance(0.7) else []
        return Spend(self._id("spend"), most, self.random.randint(most // 2, most), inside)

    def _agent(self, depth):
        counts = [self.random.randint(1, 2) for _ in range(self.random.choice([0, 1, 1, 2]))]
        turns = [[self._tool_use(depth + 1) for _ in range(count)] for count in counts]
        return AgentScript(self._id("agent"), [(self._ask(), uses) for uses in [*turns, []]])

    def _tool_use(self, depth):
        id, pick, has_a_person = self._id("tool"), self.random, self._has_a_person
        tool = self._one_of({"look": 3, "change": 3, "search": 4, "pay": 5 * has_a_person, "wait": has_a_person})
        if tool == "pay":
            approval = Approval(
                pick.choice(["approve", "edit", "edit", "refuse"]), pick.choice([None, self._seconds()])
            )
            return ToolUse(id, tool, 10, [], self._seconds(), approval)
        if tool == "change" and self._chance(0.6):
            return ToolUse(id, tool, 10, [], self._seconds())
        work = self._work(depth) if tool != "wait" and self._chance(0.6) else []
        return ToolUse(id, tool, pick.choice([10, 2_000]), work)

    def _ask(self):
        tokens = self.random.choice([20, 20, 300, 300, 2_000, 6_000])
        return Ask(self._id("ask"), tokens, self._seconds(), self._faults(PROVIDER_FAULTS))

    def _faults(self, kinds):
        faults = []
        while self._chance(self._fault_rate):
            faults.append(self.random.choice(kinds))
        return faults

    def _seconds(self):
        return self.random.choice([0, 0.25, 1, 1, self.random.uniform(0, 3)])  # Round ones make things coincide.

    def _day(self):
        return date(2030, 1, self.random.randint(1, 31))

    def _one_of(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def _chance(self, share):
        return self.random.random() < share

    def _id(self, kind):
        return f"{kind}{next(self._numbers)}"
