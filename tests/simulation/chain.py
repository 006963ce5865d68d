"""A run and the runs that resume it. Each result is checked against the world's books."""

import asyncio
import uuid

from agent_utilities import load_run, resume_graph, run_graph
from tests.simulation.actors import Cast, Place, budget_of, usd
from tests.simulation.outside import PRICES
from tests.simulation.script import AMOUNTS
from tests.simulation.world import Bills

_GRACE_SECONDS = 0.1


class Chain:
    def __init__(self, script, world, store=None):
        self._world, self._store, self._cast = world, store, Cast(world)
        self._book = self._last = None
        self._graph = self._cast.graph(script, lambda: Place((self._book,)))

    async def run(self, caps, guards=None, cancellation=None):
        """None if it was cancelled with no store."""
        world, id = self._world, uuid.uuid4().hex
        self._book, world.bills = world.open("the run", caps), Bills()
        world.note(f"run with {caps}")
        task = asyncio.create_task(self._start(id, caps, guards))
        world.on_note = self._canceller(task, *cancellation) if cancellation else None
        await asyncio.wait([task])
        world.on_note, ended_at = None, world.now
        world.stop(self._book, ended_at)

        await asyncio.sleep(2_000)  # For whatever it may have left running.
        world.require("hold", len(asyncio.all_tasks()) == 1, "a task has outlived its run")
        late = ended_at - self._book.opened_at - caps.get("duration_seconds", float("inf"))
        world.require("cap", late <= _GRACE_SECONDS, f"it returned {late} s after its deadline")
        if task.cancelled() and self._store is None:
            world.seen["cancelled"] += 1
            return None

        result = self._last = await load_run(id, store=self._store) if task.cancelled() else task.result()
        world.note(f"ended {result.metadata.outcome}: {result.error}")
        world.seen[result.metadata.outcome] += 1
        world.seen[f"stopped by {result.metadata.budget_dimension}"] += result.metadata.budget_dimension is not None
        is_cut_off = task.cancelled() or late > -1e-6
        self._check_books(result.metadata.usage, is_cut_off)
        for it in result.handoff.pending if result.handoff else ():
            # A step that is done over, and returns short of its old writes, stops for review in place of finishing.
            is_done_over = "ended without" in it.summary or (
                it.step_id in world.held_up and result.metadata.resumed_from
            )
            if is_done_over and it.step_id not in result.results.partial_results:
                world.finished.pop(it.step_id, None)
        self._check_work(result.results, ended_at if is_cut_off else None)
        return result

    def _start(self, id, caps, guards):
        options = {"budget": budget_of(caps), "guards": guards, "gateway": self._cast.site.gateway, "prices": PRICES}
        if self._last is None:
            return run_graph(self._graph, "go", store=self._store, run_id=id, **options)
        self._world.seen["resumes"] += 1
        earlier = self._last.metadata.run_id
        return resume_graph(self._graph, earlier, store=self._store, new_run_id=id, decisions=self._decide(), **options)

    def _canceller(self, task, notes, turns):
        """Cancels so many turns of the event loop after so many things have happened."""
        world, due = self._world, len(self._world.diary) + notes

        def cancel(turns):
            if turns:
                asyncio.get_running_loop().call_soon(cancel, turns - 1)
            elif task.cancel():
                world.stop(self._book, world.now)

        return lambda: cancel(turns) if len(world.diary) == due else None

    def _decide(self):
        """As a person would, by looking at what was made."""
        world, pending = self._world, self._last.handoff.pending
        world.held_up |= {it.step_id for it in pending}
        world.seen["ambiguous writes decided"] += len(pending)
        writes = {it.id: it.details["id"] if isinstance(it.details, dict) else it.details for it in pending}
        return {id: "happened" if world.applied[write] else "resend" for id, write in writes.items()}

    def _check_books(self, usage, is_cut_off):
        world, book = self._world, self._book
        for name in AMOUNTS:
            booked = int(usage.cost_usd.scaleb(6)) if name == "cost_usd" else getattr(usage, name)
            is_right = book.used[name] <= booked <= book.caps.get(name, booked)
            world.require("cap", is_right, f"it booked {booked} {name}, and used {book.used[name]}")
        world.require("hold", not usage.reserved_cost_usd, f"${usage.reserved_cost_usd} is held after the run")
        if not (world.bills.has_unknowns or is_cut_off):
            billed = usd(world.bills.reported)
            world.require("hold", usage.cost_usd == billed, f"it booked ${usage.cost_usd} for bills of ${billed}")

    def _check_work(self, kept, cut_off_at):
        world = self._world
        for step, (answer, at) in list(world.finished.items()):
            is_too_late = at == cut_off_at  # In that very instant, it may not have been heard of.
            may_be_taken_back = step in world.held_up and at < self._book.opened_at
            if step not in kept.partial_results and (is_too_late or may_be_taken_back):
                del world.finished[step]
            else:
                found = kept.partial_results.get(step)
                world.require("result", found == answer, f"{step} answered {answer!r}, and the result has {found!r}")
        for step, returned in world.tool_results.items():
            if step not in kept.partial_results:
                found = [it.result for it in kept.unfinished[step].tool_results] if step in kept.unfinished else []
                lost = [text.strip() for text, at in returned if at != cut_off_at and text not in found]
                world.require("result", not lost, f"{step} had the results of {lost}, which are not in the result")
