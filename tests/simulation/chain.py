"""A run and the runs that resume it. Each result is checked against the world's books."""

import asyncio
import uuid
from contextlib import suppress

from agent_utilities import BudgetExceeded, budgeted, load_run, resume_graph, run_graph
from tests.simulation.actors import Cast
from tests.simulation.outside import PRICES
from tests.simulation.script import AMOUNTS
from tests.simulation.work import SCRIPTED, budget_of, usd
from tests.simulation.world import Bills, Place

_GRACE_SECONDS = 0.1


async def come_to_rest(world):
    await asyncio.sleep(2_000)  # For whatever a run may have left running.
    world.require("hold", len(asyncio.all_tasks()) == 1, "a task has outlived its run")


class Chain:
    def __init__(self, script, world, store=None, query="go", conversation_id=None):
        self._script, self._world, self._store, cast = script, world, store, Cast(world)
        self._query, self._conversation_id = query, conversation_id
        self._person, self._gateway = cast.work.person, cast.work.site.gateway
        self._id = self._task = self._book = self._last = self.ended_at = None
        self.graph = cast.graph(script, lambda: Place((self._book,)))

    async def run(self, caps, guards=None, cancellation=None):
        await self.run_to_its_end(caps, guards, cancellation)
        await come_to_rest(self._world)
        return await self.checked_result()

    async def run_to_its_end(self, caps, guards, cancellation):
        world, self._id = self._world, uuid.uuid4().hex
        self._book, world.bills = world.open("the run", caps), Bills()
        world.note(f"run with {caps}")
        self._task = asyncio.create_task(self._start(caps, guards))
        world.on_note = self._canceller(self._task, *cancellation) if cancellation else None
        await asyncio.wait([self._task])
        world.on_note, self.ended_at = None, world.now
        world.stop(self._book, self.ended_at)

    async def checked_result(self):
        """None if it was cancelled with no store."""
        world, task = self._world, self._task
        late = self.ended_at - self._book.opened_at - self._book.caps.get("duration_seconds", float("inf"))
        world.require("cap", late <= _GRACE_SECONDS, f"it returned {late} s after its deadline")
        if task.cancelled() and self._store is None:
            world.seen["cancelled"] += 1
            return None

        result = self._last = (not task.cancelled() and task.result()) or await load_run(self._id, store=self._store)
        world.note(f"ended {result.metadata.outcome}: {result.error}")
        world.seen[result.metadata.outcome] += 1
        world.seen[f"stopped by {result.metadata.budget_dimension}"] += result.metadata.budget_dimension is not None
        world.seen["searches refused"] += sum("is used up" in it.result_preview for it in result.tool_calls)
        is_cut_off = task.cancelled() or late > -1e-6
        self._check_books(result.metadata.usage, is_cut_off)
        pending, answers = result.handoff.pending if result.handoff else (), _answers_in(result.results)
        self._person.hear(pending)
        for it in pending:
            # A step that is done over, and returns short of its old writes, stops for review in place of finishing.
            is_done_over = "ended without" in it.summary or (
                it.step_id in world.held_up and result.metadata.resumed_from
            )
            if is_done_over and it.step_id not in answers:
                world.finished.pop(it.step_id, None)
        self._check_work(answers, result.results.unfinished, self.ended_at if is_cut_off else None)
        return result

    def _start(self, caps, guards):
        world, last = self._world, self._last
        options = {"budget": budget_of(caps), "guards": guards, "gateway": self._gateway, "prices": PRICES}
        options["store"] = self._store
        if self._script.form == "block":
            return self._as_a_block(options)
        if last is None:
            return run_graph(self.graph, self._query, conversation_id=self._conversation_id, run_id=self._id, **options)
        world.seen["resumes"] += 1
        if any(it.over and it.id not in last.results.partial_results for it in self._script.steps):
            world.seen["resumes with finished items"] += any(map(_is_an_item, world.finished))
        world.held_up |= {it.step_id for it in last.handoff.pending}
        decisions = self._person.decide(last.handoff.pending)
        return resume_graph(self.graph, last.metadata.run_id, new_run_id=self._id, decisions=decisions, **options)

    async def _as_a_block(self, options):
        """It gives no result, so that is read from the store."""
        self._world.seen["blocks alone"] += 1
        with suppress(BudgetExceeded, *SCRIPTED):
            async with budgeted(name="main", run_id=self._id, **options):
                await self.graph(None)
            self._world.require("block", self._book.stopped_at is None, "it had a denial, and was left with no error")

    def _canceller(self, task, notes, turns):
        """Cancels so many turns of the event loop after so many things have happened."""
        world, due = self._world, len(self._world.diary) + notes

        def cancel(turns):
            if turns:
                asyncio.get_running_loop().call_soon(cancel, turns - 1)
            elif task.cancel():
                world.stop(self._book, world.now)

        return lambda: cancel(turns) if len(world.diary) == due else None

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

    def _check_work(self, answers, unfinished, cut_off_at):
        world = self._world
        # What came in that very instant may not have been heard of.
        world.replies = {id: at for id, at in world.replies.items() if at != cut_off_at}
        for id, (answer, at) in list(world.finished.items()):
            may_be_taken_back = id in world.held_up and at < self._book.opened_at
            if id not in answers and (at == cut_off_at or may_be_taken_back):
                del world.finished[id]
            else:
                check, found = "item" if _is_an_item(id) else "result", answers.get(id)
                world.require(check, found == answer, f"{id} answered {answer!r}, and the result has {found!r}")
        for id, returned in world.tool_results.items():
            if id not in answers:
                found = [it.result for it in unfinished[id].tool_results] if id in unfinished else []
                lost = [text.strip() for text, at in returned if at != cut_off_at and text not in found]
                world.require("result", not lost, f"{id} had the results of {lost}, which are not in the result")


def _answers_in(results):
    """Return what a result has kept of each step and of each item, by id."""
    answers = dict(results.partial_results)
    for id, answer in results.partial_results.items():
        if isinstance(answer, list):
            answers |= {f"{id}[{index}]": it for index, it in enumerate(answer) if it is not None}
    for step in results.unfinished.values():
        answers |= step.partial_results
    return answers


def _is_an_item(id):
    return id.endswith("]")
