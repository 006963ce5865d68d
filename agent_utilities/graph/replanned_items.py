"""What becomes of the finished items of a mapped step, once the planner has made another plan."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from agent_utilities.graph.checks import repeats
from agent_utilities.graph.items import Items, contents_in
from agent_utilities.graph.steps import LoopContext
from agent_utilities.models.plan import Step


class ReplannedItems:
    """The items that had finished before one turn of the dispatcher. None is lost, and no write of theirs doubled."""

    def __init__(self, ctx: LoopContext) -> None:
        self._ctx, self._state = ctx, ctx.state
        mapped = ctx.state.items.values() if len(ctx.state.plans) > 1 else ()
        self._earlier = [it for it in mapped if it.has_finished_any]
        self.dropped = self._find_dropped()
        """The partly done steps that the plan neither repeats nor replaces. They finish with what they have."""

    def _find_dropped(self) -> dict[str, Step]:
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
        chain = list(state.chain_of(old.id))
        if old.id in state.set_aside or any(it.lost_id in it.left_out for it in chain):
            return True
        if old.id not in state.finished and old.id not in self.dropped and old not in state.resumed.reopened:
            return all(it.id != old.id for it in state.plan.steps)
        has_failed = not old.optional and bool(items.failed_keys())
        if by.over is None or not (missing := [key for it in chain for key in it.failed_keys()]):
            return has_failed
        # Going over the missing items alone repeats nothing. Going over them and more is a second try at the whole.
        listed = state.items[by.id]
        keys = [listed.key(it) for it in range(len(listed.values)) if it not in listed.gaps]
        pairs = [(new, before) for new in _contents_of(keys) for before in _contents_of(missing)]
        if any(new <= before for new, before in pairs):
            return False
        return has_failed or any(new & before for new, before in pairs)

    @cached_property
    def _first_plans(self) -> dict[str, int]:
        """The number of the plan that brought each step in, as it now is."""
        latest: dict[str, tuple[Step, int]] = {}
        for number, plan in enumerate(self._state.plans):
            latest |= {
                it.id: (it, number) for it in plan.steps if not (it.id in latest and repeats(it, latest[it.id][0]))
            }
        return {id: number for id, (_, number) in latest.items()}


def _contents_of(keys: Iterable[str]) -> tuple[Counter[str], Counter[str]]:
    """Count items by what they began as, and by what they are. A new list may be made of either."""
    contents = list(map(contents_in, keys))
    return Counter(it[0] for it in contents), Counter(it[-1] for it in contents)
