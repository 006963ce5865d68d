"""Turns a script into a graph, by the public API alone."""

import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability

from agent_utilities import AgentGraph, BudgetExceeded, Plan, Specialist, Step, Verdict, current_run
from agent_utilities.models.errors import LeftPending
from tests.simulation import script
from tests.simulation.outside import Provider, next_turn_of, text_of
from tests.simulation.work import NAME, Work, budget_of

_READERS_WINDOW = 4_000


class Cast:
    def __init__(self, world):
        self.world, self.work = world, Work(world, self.graph)

    def graph(self, of, place):
        """`place()` says where it runs, which is under a new budget in each resume."""
        actors = {it.id: _Actor(self.work, it, place) for it in of.steps}
        if of.form != "graph":
            return actors["main"].worker()
        steps = list(map(_step, of.steps))

        async def planner(ctx):
            self._start_role(of, "planner", place())
            for actor in actors.values():
                actor.begin_anew()
            is_first_part = of.planner == "in two parts" and not (ctx.inputs or ctx.feedback)
            return Plan(steps=steps[:1], final=False) if is_first_part else Plan(steps=steps)

        async def synthesizer(ctx):
            self._start_role(of, "synthesizer", place())
            if place().task is None:
                held = current_run().usage.reserved_cost_usd
                self.world.require("hold", not held, f"${held} is held, and no call is in flight")
            return " ".join([of.id, *sorted(ctx.inputs.keys() & actors)])

        async def verifier(ctx):
            self._start_role(of, "verifier", place())
            return Verdict(ok=not self.world.is_first_time(of), feedback="Try again.")

        summary = script.Ask(f"wrap-up of {of.id}", 50, 0.1, [])
        return AgentGraph(
            {id: it.specialist() for id, it in actors.items()},
            Plan(steps=steps) if of.planner == "fixed" else planner,
            synthesizer=synthesizer,
            verifier=verifier if of.objects_once else None,
            max_concurrency=of.concurrency,
            wrap_up=of.wraps_up and Provider(self.world, lambda messages: (summary, [], place()), is_a_wrap_up=True),
            name=NAME,
        )

    def _start_role(self, graph, role, place):
        self.world.start(f"{role} of {graph.id}", place.books, node_transitions=1)


def _step(it):
    args = {"day": it.day.isoformat()} if it.day else {}
    return Step(
        id=it.id, specialist=it.id, task=it.id, needs=it.needs, optional=it.is_optional, args=args, over=it.over
    )


class _Day(BaseModel):
    day: date


class _Actor:
    """The specialist of one step."""

    def __init__(self, work, step, outer):
        self._work, self._world, self._step, self._outer = work, work.world, step, outer
        self._is_a_function = all(isinstance(it.work, list) for it in step.tasks)
        self.begin_anew()

    def begin_anew(self):
        """Under a new plan, each task has its own budget and its retries again. So it has in a new run."""
        self._places, self._tries = {}, Counter()

    def specialist(self):
        step = self._step
        budget, args = None if step.caps is None else budget_of(step.caps), step.day and not self._is_a_function
        return Specialist(self.worker(), budget=budget, retries=step.retries, args=_Day if args else None)

    def worker(self):
        async def function(ctx, day: date | None = None):
            task = self._task_in(ctx.item if self._step.over else "")
            with self._running(task, day) as place:
                await self._work.do(task.work, place)
            return task.answer

        if self._is_a_function:
            return function
        if isinstance(self._step.tasks[0].work, script.Reading):
            return Agent(Provider(self._world, self._next_reading, window=_READERS_WINDOW))
        return self._work.agent(self._next_turn, _Around(self._running_an_agent))

    def _task_in(self, text):
        """Return the step's one task, or else that of the last item in the text."""
        tasks = {it.item: it for it in self._step.tasks}
        return tasks.get(None) or [tasks[word] for word in re.findall(r"\w+", text) if word in tasks][-1]

    def _place_of(self, task):
        outer, caps = self._outer(), self._step.caps
        if (outer, task.id) not in self._places:
            place = outer if caps is None else outer.under(self._world.open(task.id, caps))
            self._places[outer, task.id] = replace(place, task=outer.task or task.id)
        return self._places[outer, task.id]

    @contextmanager
    def _running(self, task, day):
        world, step, place = self._world, self._step, self._place_of(task)
        world.start(task.id, place.books, node_transitions=1)
        self._tries[place, task.id] += 1
        tries = self._tries[place, task.id]
        world.seen.update({"items": bool(step.over), "retries": tries > 1, "starts with arguments": bool(step.day)})
        world.require("retry", tries <= 1 + step.retries, f"{task.id} is tried {tries} times")
        world.require("argument", day == step.day, f"{task.id} got {day!r}, not {step.day!r}")
        is_done = task.id in world.finished and task.id not in world.held_up
        world.require("item" if step.over else "result", not is_done, f"{task.id} had finished, and is run again")
        if place.task == task.id:
            world.tool_results[task.id] = []
        try:
            with self._work.watching(place):
                yield place
        except Exception as error:
            if not isinstance(error, BudgetExceeded | LeftPending):
                self._work.person.forget_answers_to(task.id)
            raise
        if place.task == task.id:
            world.finished[task.id] = task.answer, world.now
        world.note(f"{task.id} finished")

    def _running_an_agent(self, prompt):
        task, day = self._task_in(prompt), re.search(r"Your arguments:\W+day\W+([\d-]+)", prompt)
        self._work.expect_uses(task.work, self._place_of(task))
        return self._running(task, day and date.fromisoformat(day[1]))

    def _next_turn(self, messages):
        task = self._task_in(text_of(messages))
        if (place := self._place_of(task)).task == task.id:
            self._world.shown.append(messages)
        return *next_turn_of(task.work, messages), place

    def _next_reading(self, messages):
        """Its notes name the facts that it was shown. Only a request for notes has instructions."""
        world, [task], facts = self._world, self._step.tasks, re.findall(r"fact\d+", text_of(messages))
        if messages[-1].instructions:
            # Notes that are taken with the verifier's objection in view are other notes than those from before it.
            purpose = " for the objection" * ("The verifier rejected the answer" in text_of(messages))
            ask = replace(task.work.notes, id=" ".join([f"notes of {task.id}{purpose} on", *facts]))
            world.seen["requests for notes"] += 1
            world.require("notes", ask.id not in world.replies, f"it asks again for the {ask.id}")
        else:
            ask = task.work.answer
            world.seen["requests with notes"] += "notes of" in text_of(messages)
            world.require("input", facts == task.work.facts, f"{task.id} was shown only {facts}")
        return ask, [], self._place_of(task)


@dataclass
class _Around(AbstractCapability):
    block: object

    async def wrap_run(self, ctx, *, handler):
        with self.block(f"{text_of(ctx.messages)} {ctx.prompt}"):
            return await handler()
