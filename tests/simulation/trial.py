"""Plays one seed."""

import asyncio
import logging
import random
from contextlib import contextmanager, suppress

from agent_utilities import LoopGuards
from tests.simulation.chain import Chain
from tests.simulation.loop import SimulatedLoop, Stuck
from tests.simulation.script import COUNTED, Writer
from tests.simulation.world import World
from tests.simulation.writing.trial import play_program

_MOST_RUNS = 4


def play(seed, store):
    """Play both of a seed's programs, and give one world with what happened in the two."""
    world, second = play_spending(seed, store), play_writing(seed, store)
    world.diary += second.diary
    world.violations += second.violations
    world.seen += second.seen
    return world


def play_writing(seed, store):
    """Play the seed's program that writes. Gives the world as that left it."""
    world = World(1)
    return _played(play_program(seed, world, store), seed, world)


def play_spending(seed, store):
    """Play the seed's graph that spends. One seed in four has room to spare, and the others have not."""
    has_room = seed % 4 == 0
    writer = Writer(seed, has_inner_caps=not has_room)
    script, world = writer.graph(), World(writer.random.choice([1, 4]))
    trial, store = (
        _with_twice_the_charge if has_room else _under_pressure,
        store if writer.random.random() < 0.6 else None,
    )
    return _played(trial(script, world, writer, store), seed, world)


def _played(trial, seed, world):
    loop = SimulatedLoop()
    with _seeded_jitter(seed), _no_logs():
        try:
            loop.run_until_complete(trial)
        except Stuck as stuck:
            world.require("deadlock", False, str(stuck))
        except Exception as error:
            world.require("crash", False, repr(error))
        finally:
            _clear(loop)
    return world


async def _under_pressure(script, world, writer, store):
    chain, pick = Chain(script, world, store), writer.random
    guards = LoopGuards(tool_timeout_seconds=pick.choice([None, None, 1.5]))
    for number in range(_MOST_RUNS if store else 1):
        cancellation = (pick.randint(1, 15), pick.randint(0, 6)) if pick.random() < 0.2 else None
        result = await chain.run(writer.caps() if number < 2 else {}, guards, cancellation)
        if result is None or result.metadata.outcome in ("ok", "unverified"):
            return


async def _with_twice_the_charge(script, world, writer, store):
    """A first run with no caps, in a world of its own with the same faults, shows what is needed."""
    uncapped, pick = World(world.bytes_per_token), writer.random
    first = await Chain(script, uncapped).run({})
    world.violations += uncapped.violations
    world.diary += uncapped.diary

    def twice(used):
        room = uncapped.bills.largest_hold
        return {name: 2 * getattr(used, name) for name in COUNTED} | {
            "total_tokens": 2 * used.total_tokens + room["total_tokens"],
            "cost_usd": 2 * int(used.cost_usd.scaleb(6)) + room["cost_usd"],
        }

    caps, limited = twice(first.metadata.usage), pick.choice(["money", "money", "money", "time", "both"])
    if limited == "time":
        del caps["total_tokens"], caps["cost_usd"]
    else:
        for step in script.steps:
            if step.id in first.metadata.usage_by_step and pick.random() < 0.3:
                step.caps = twice(first.metadata.usage_by_step[step.id])
    if limited != "money":
        caps["duration_seconds"] = 2 * first.metadata.usage.duration_seconds + 1

    second = await Chain(script, world, store).run(caps)
    world.seen[f"twice the {limited}"] += 1
    if limited == "both" and second.metadata.budget_dimension == "duration":
        world.seen["out of time with twice both"] += 1  # Its requests waited for one another's holds.
        return
    is_the_same = (first.metadata.outcome, first.results.output) == (second.metadata.outcome, second.results.output)
    world.require("needless", is_the_same, f"with no caps it ended {first.metadata.outcome}, and now: {second.error}")


@contextmanager
def _seeded_jitter(seed):
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def _no_logs():
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _clear(loop):
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        with suppress(Stuck):
            loop.run_until_complete(asyncio.wait(tasks))
    loop.close()
