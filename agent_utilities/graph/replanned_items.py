"""What becomes of the finished items of a mapped step, once the planner has made another plan."""

from collections import Counter
from functools import cached_property

from agent_utilities.graph.checks import repeats
from agent_utilities.graph.items import Items, item_id
from agent_utilities.graph.steps import LoopContext
from agent_utilities.models.plan import Step


class ReplannedItems:
    """The items that had finished before one turn of the dispatcher. None is lost, and no write of theirs doubled."""

    def __init__(self, ctx: LoopContext) -> None:
        self._ctx, self._state = ctx, ctx.state
        self._earlier = [it for it in ctx.state.items.values() if it.finished] if len(ctx.state.plans) > 1 else []

    def dropped(self) -> dict[str, Step]:
        """Return the partly done steps that the plan neither repeats nor replaces. They finish with what they have."""
        state = self._state
        steps = [*state.plan.steps, *state.resumed.reopened] if self._earlier else []
        done_anew = {(it.specialist, it.over) for it in steps if it.id not in state.finished}
        needed, known = {id for it in steps for id in it.waits_for}, {*state.finished, *(it.id for it in steps)}
        unfinished = (it.step for it in self._earlier if it.step.id not in known)
        return {it.id: it for it in unfinished if it.id in needed or (it.specialist, it.over) not in done_anew}

    def make_way_for(self, step: Step) -> None:
        """Give up the finished items that `step` may be doing over, so that it has to retrace their writes."""
        for items in [it for it in self._earlier if self._is_done_over(it, step)] if self._earlier else ():
            self._earlier.remove(items)
            for id, node in items.starts(finished_too=True):
                self._ctx.deps.give_up(id, node)

    def _is_done_over(self, items: Items, by: Step) -> bool:
        state, old = self._state, items.step
        if by.specialist != old.specialist or self._first_plans[by.id] <= self._first_plans[old.id]:
            return False
        if old.id in state.rejected:
            return True
        if old.id not in state.finished:
            return all(it.id != old.id for it in state.plan.steps)
        source = state.items.get(old.over or "")
        has_failed = not old.optional and len(items.left_out) > (len(source.left_out) if source else 0)
        if by.over is None or not items.left_out:
            return has_failed
        # Going over the missing items alone repeats nothing. Going over them and more is a second try at the whole.
        digest, listed = self._ctx.deps.digest_of, enumerate(state.origins_for(old))
        missing = Counter(digest(it) for index, it in listed if item_id(old.id, index) in items.left_out)
        new = Counter(map(digest, state.origins_for(by)))
        return not new <= missing and (has_failed or bool(new & missing))

    @cached_property
    def _first_plans(self) -> dict[str, int]:
        """The number of the plan that brought each step in, as it now is."""
        latest: dict[str, tuple[Step, int]] = {}
        for number, plan in enumerate(self._state.plans):
            latest |= {
                it.id: (it, number) for it in plan.steps if not (it.id in latest and repeats(it, latest[it.id][0]))
            }
        return {id: number for id, (_, number) in latest.items()}
