"""Plays one seed."""

import asyncio
import logging
import random
from contextlib import contextmanager, suppress

from agent_utilities import LoopGuards
from tests.simulation.chain import Chain
from tests.simulation.chat import Chat
from tests.simulation.loop import SimulatedLoop, Stuck
from tests.simulation.raw_client import no_sockets
from tests.simulation.script import AMOUNTS, Writer
from tests.simulation.world import World
from tests.simulation.writing.trial import play_program

CHAT_EVERY = 5
_MOST_RUNS = 4


def play(seed, store):
    """Play each of a seed's programs, and give one world with what happened in them all."""
    world = play_spending(seed, store)
    world.absorb(play_writing(seed, store))
    if seed % CHAT_EVERY == 0:
        world.absorb(play_chat(seed, store))
    return world


def play_chat(seed, store):
    """Play the seed's chat. Gives the world as that left it."""
    world = World(4)
    return _played(Chat(seed, world, store).play(), seed, world)


def play_writing(seed, store):
    """Play the seed's program that writes. Gives the world as that left it."""
    world = World(1)
    return _played(play_program(seed, world, store), seed, world)


def play_spending(seed, store):
    """Play the seed's graph that spends. One seed in four has room to spare, and the others have not."""
    has_room, is_a_block = seed % 4 == 0, seed % 16 == 15
    writer = Writer(seed, has_inner_caps=not has_room)
    script, world = writer.block_alone() if is_a_block else writer.graph(), World(writer.random.choice([1, 4]))
    trial = _with_twice_the_charge if has_room else _under_pressure
    store = store if is_a_block or writer.random.random() < 0.6 else None
    return _played(trial(script, world, writer, store), seed, world)


def _played(trial, seed, world):
    loop = SimulatedLoop()
    with _seeded_jitter(seed), _no_logs(), no_sockets():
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
    for number in range(_MOST_RUNS if store and script.form != "block" else 1):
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
        amounts = {name: getattr(used, name) for name in AMOUNTS} | {"cost_usd": int(used.cost_usd.scaleb(6))}
        return {name: 2 * amount + uncapped.bills.largest_hold[name] for name, amount in amounts.items()}

    caps, limited = twice(first.metadata.usage), pick.choice(["money", "money", "money", "time", "both"])
    if limited == "time":
        del caps["total_tokens"], caps["cost_usd"]
    else:
        for step in script.steps:
            if step.id in first.metadata.usage_by_step and pick.random() < 0.3:
                used = first.metadata.usage_by_step[step.id]
                step.caps = twice(used) if used.total_tokens or not used.model_requests else step.caps  # All failed.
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
