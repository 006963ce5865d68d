"""Plays one seed, and checks each result against the world's books."""

import asyncio
import logging
import random
import uuid
from contextlib import contextmanager, suppress

from agent_utilities import LoopGuards, load_run, resume_graph, run_graph
from tests.simulation.actors import Cast, Place, budget_of, usd
from tests.simulation.loop import SimulatedLoop, Stuck
from tests.simulation.outside import PRICES
from tests.simulation.script import CAPS, COUNTED, Writer
from tests.simulation.world import Bills, World

_MOST_RUNS = 4


def play(seed, store):
    """Gives the world as the seed left it. Of every four seeds, one has room, one has no store, and two are resumed."""
    writer = Writer(seed, has_inner_caps=seed % 4 != 0)
    script, world = writer.graph(), World(writer.random.choice([1, 4]))
    loop = SimulatedLoop()
    with _seeded_jitter(seed), _no_logs():
        try:
            if seed % 4 == 0:
                loop.run_until_complete(_with_twice_the_need(script, world, writer.random))
            else:
                loop.run_until_complete(_under_pressure(script, world, writer, store if seed % 4 > 1 else None))
        except Stuck as stuck:
            world.require("deadlock", False, str(stuck))
        except Exception as error:
            world.require("crash", False, repr(error))
        finally:
            _clear(loop)
    return world


async def _with_twice_the_need(script, world, pick):
    """A first run with no caps, in a world of its own with the same faults, shows what is needed."""
    uncapped = World(world.bytes_per_token)
    first = await Chain(script, uncapped).run({})
    world.violations += uncapped.violations
    world.diary += uncapped.diary
    used, room = first.metadata.usage, uncapped.bills.largest_hold
    caps = {name: 2 * getattr(used, name) for name in COUNTED}
    if pick.random() < 0.8:
        caps["total_tokens"] = 2 * used.total_tokens + room["total_tokens"]
        caps["cost_usd"] = 2 * int(used.cost_usd.scaleb(6)) + room["cost_usd"]
    else:  # Never with those two: under them calls wait for one another's holds, which takes longer.
        caps["duration_seconds"] = 2 * used.duration_seconds + 1
    second = await Chain(script, world).run(caps)
    world.seen["runs with twice their need"] += 1
    is_the_same = (first.metadata.outcome, first.results.output) == (second.metadata.outcome, second.results.output)
    world.require("needless", is_the_same, f"with no caps it ended {first.metadata.outcome}, and now: {second.error}")


async def _under_pressure(script, world, writer, store):
    chain, pick = Chain(script, world, store), writer.random
    guards = LoopGuards(tool_timeout_seconds=pick.choice([None, None, 1.5]))
    for number in range(_MOST_RUNS if store else 1):
        cancel_after = pick.randint(1, 15) if pick.random() < 0.2 else None
        result = await chain.run(writer.caps() if number < 2 else {}, guards, cancel_after, pick.randint(0, 6))
        if result is None or result.metadata.outcome in ("ok", "unverified"):
            return


class Chain:
    """A run, and the runs that resume it."""

    def __init__(self, script, world, store=None):
        self._world, self._store, self._cast, self._last = world, store, Cast(world), None
        self._place = None
        self._graph = self._cast.graph(script, lambda: self._place)

    async def run(self, caps, guards=None, cancel_after=None, cancel_delay=0):
        """It is cancelled `cancel_delay` turns of the event loop after so many things have happened."""
        world, id = self._world, uuid.uuid4().hex
        book, world.bills = world.open("the run", caps), Bills()
        self._place = Place((book,))
        options = {"budget": budget_of(caps), "guards": guards, "gateway": self._cast.site.gateway, "prices": PRICES}
        if self._last:
            world.seen["resumes"] += 1
            options |= {"store": self._store, "new_run_id": id, "decisions": self._decisions()}
            work = resume_graph(self._graph, self._last.metadata.run_id, **options)
        else:
            work = run_graph(self._graph, "go", store=self._store, run_id=id, **options)
        world.note(f"run with {caps}")
        task, notes_before = asyncio.create_task(work), len(world.diary)

        def cancel(turns):
            if turns:
                asyncio.get_running_loop().call_soon(cancel, turns - 1)
            elif task.cancel():
                world.stop(book, world.now)

        world.on_note = lambda: len(world.diary) - notes_before == cancel_after and cancel(cancel_delay)
        await asyncio.wait([task])
        world.on_note, ended_at = lambda: None, world.now
        world.stop(book, ended_at)
        await asyncio.sleep(2_000)  # For whatever it may have left running.
        world.require("hold", len(asyncio.all_tasks()) == 1, "a task has outlived its run")
        world.require("cap", ended_at - book.opened_at <= caps.get("duration_seconds", 1e9) + 0.1, "it returned late")

        if task.cancelled() and self._store is None:
            world.seen["cancelled"] += 1
            return None
        result = self._last = await load_run(id, store=self._store) if task.cancelled() else task.result()
        world.note(f"ended {result.metadata.outcome}: {result.error}")
        world.seen[result.metadata.outcome] += 1
        world.seen[f"stopped by {result.metadata.budget_dimension}"] += result.metadata.budget_dimension is not None
        is_cut_off = task.cancelled() or ended_at - book.opened_at >= caps.get("duration_seconds", 1e9) - 1e-6
        self._check_books(result, book, is_cut_off)
        self._check_work(result, ended_at if is_cut_off else None)
        return result

    def _check_books(self, result, book, is_cut_off):
        world, usage = self._world, result.metadata.usage
        for name, limit in book.caps.items():
            limit = usd(limit) if name == "cost_usd" else limit + 0.1 * (name == "duration_seconds")
            world.require("cap", getattr(usage, name) <= limit, f"it booked {getattr(usage, name)} of {limit} {name}")
        for name in CAPS[:-1]:
            used = usd(book.used[name]) if name == "cost_usd" else book.used[name]
            world.require(
                "cap", getattr(usage, name) >= used, f"it booked {getattr(usage, name)} of {used} {name} used"
            )
        world.require("hold", not usage.reserved_cost_usd, f"${usage.reserved_cost_usd} is held after the run")
        if not (world.bills.has_unknowns or is_cut_off):
            billed = usd(world.bills.reported)
            world.require("hold", usage.cost_usd == billed, f"it booked ${usage.cost_usd} for bills of ${billed}")

    def _check_work(self, result, cut_off_at):
        """What finished in the very instant of a cut-off may not have been heard of."""
        world, kept = self._world, result.results
        for step, at in list(world.finished.items()):
            if step not in kept.partial_results and (
                at == cut_off_at or (step in world.held_up and at < self._place.books[0].opened_at)
            ):
                del world.finished[step]
            else:
                world.require("result", step in kept.partial_results, f"{step} finished, and is not in the result")
        for step, work in kept.unfinished.items():
            returned = {id for id, at in world.tool_results.get(step, ()) if at != cut_off_at}
            lost = returned - {it.args["id"] for it in work.tool_results}
            world.require("result", not lost, f"{step} had the results of {sorted(lost)}, which are not in the result")

    def _decisions(self):
        """As a person would, by asking the site. A declared tool that was cut off is left undecided."""
        self._world.held_up |= {it.step_id for it in self._last.handoff.pending}
        writes = {it.id: it.details for it in self._last.handoff.pending if isinstance(it.details, str)}
        self._world.seen["ambiguous writes decided"] += len(writes)
        return {id: "happened" if self._world.applied[write] else "resend" for id, write in writes.items()}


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
