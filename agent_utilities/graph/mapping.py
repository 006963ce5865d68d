"""Runs a mapped step: hands out its items, and gathers their results into one list."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from agent_utilities.graph.endings import Failure, NotAList, Output
from agent_utilities.graph.items import Items, contents_in, describe_items, is_a_list, item_id
from agent_utilities.graph.state import GraphState
from agent_utilities.graph.steps import Item, LoopContext
from agent_utilities.models.errors import Stalled, cause_of
from agent_utilities.models.events import StepFailed, StepStarted
from agent_utilities.models.nodes import path_of
from agent_utilities.models.plan import Step
from agent_utilities.models.stop import Stop


def list_for(step: Step, state: GraphState) -> Sequence[Any] | Failure:
    """Return the list that a step goes over. If there is none, the step starts and fails at once."""
    if step.over not in state.results:
        error = NotAList(f"{step.over!r} has no result to go over.")
        failure = Failure(step.id, error, f"Step {step.id!r} was left out, since {error}")
    elif is_a_list(result := state.results[step.over]):
        return result if type(result) in (list, tuple, range) else list(result)
    else:
        kind = type(result).__name__
        failure = Failure(step.id, NotAList(f"It goes over {step.over!r}, whose result is of type {kind}, not a list."))
    _announce(step, state, items=0)
    state.emit(StepFailed(step.id, cause_of(failure.error)))
    return failure


def _digests_for(step: Step, values: Sequence[Any], ctx: LoopContext) -> Callable[[int], list[str]]:
    """Return a function that digests a step's item by its index.

    In a chain, that takes in the item that it began as. An agent is told of that one, so equal items can differ.
    """
    digest, source = ctx.deps.digest_of, ctx.state.items.get(step.over or "")
    if source and not source.values and is_a_list(listed := ctx.state.results.get(source.step.over or "")):
        source = Items(source.step)  # It finished in an earlier run.
        source.begin(listed, _digests_for(source.step, listed, ctx))
    if source and source.values:
        return lambda index: [contents_in(source.key(index))[0], digest(values[index])]
    return lambda index: [digest(values[index])]


def _announce(step: Step, state: GraphState, *, items: int, items_kept: int = 0) -> None:
    node = state.node and state.node.child(state.resumed.nodes.pop(step.id, None))
    state.emit(StepStarted(step.id, path_of(node), items=items, items_kept=items_kept))


class MappedStep:
    """One start of a mapped step. It is no transition itself, and its ledger only adds up those of its items."""

    def __init__(self, ctx: LoopContext, step: Step, values: Sequence[Any], *, is_dropped: bool) -> None:
        state = self._state = ctx.state
        self.step, self.items = step, state.items.setdefault(step.id, Items(step))
        self.needs_review = False
        """Whether an item has left something for a person to settle."""
        self.stop: Stop | None = None
        """The first stop of an item's own budget."""
        self._failures: dict[str, Failure] = {}
        self._running = 0
        has_written = bool(self.items.earlier) and any(state.done_writes([step.id]))
        self._gone = self.items.begin(values, _digests_for(step, values, ctx))
        for it in self._gone:
            if it.node:
                ctx.deps.give_up(it.id, it.node)
        self._leave_out_gaps()
        if is_dropped:
            self._leave_out_the_rest("failed, and a new plan went on without it")
        elif has_written and self._others_may_have_done_any_item():
            self._leave_out_the_rest("was left out, since its list was made again and it is no item known from before")
        self._waiting = self._to_run()
        self._ledger = state.ledger.subtotal()
        state.step_ledgers.append((step.id, self._ledger))
        _announce(step, state, items=len(values), items_kept=len(self.items.results))

    @property
    def has_more(self) -> bool:
        """Whether any item has yet to be handed out."""
        return bool(self._waiting)

    @property
    def is_over(self) -> bool:
        return not (self._waiting or self._running)

    def take(self) -> Item | None:
        """Hand out the next item, if there is one."""
        if not self._waiting:
            return None
        self._running += 1
        index = self._waiting.popleft()
        return Item(self.items, index, self._ledger, item_id(self.step.id, index))

    def record(self, item: Item, ending: Output | Failure | Stop, *, is_within_budget: bool) -> None:
        """Record how an item ended."""
        state, id = self._state, item.id
        self._running -= 1
        if isinstance(ending, Output):
            self.items.results[item.index] = ending.value
            state.note_result(id, ending.value)
            if is_within_budget:
                return
        needs_review = state.outside.needs_review(id)
        can_be_spared = self.step.optional and not (needs_review or state.ledger.fault)
        self.needs_review |= needs_review
        if not is_within_budget:
            self.stop = self.stop or next(it for it in reversed(state.step_stops) if it.step_id == id)
            if can_be_spared:
                state.spared[id] = self.step
        if isinstance(ending, Failure):
            self._failures[id] = ending
        if can_be_spared and (isinstance(ending, Failure) or (isinstance(ending, Stop) and not is_within_budget)):
            self.items.left_out[id] = str(ending)

    def end(self) -> Output | Failure | Stop:
        """Close the step, and return its results in order, or what keeps it from having them."""
        self._ledger.end()
        items, count = self.items, len(self.items.values)
        if items.left_out:  # They failed in any order.
            items.left_out = {id: items.left_out[id] for id in self._unfinished_ids() if id in items.left_out}
        if len(items.results) + len(items.left_out) == count and (items.results or not count):
            if lost := sum(it.has_finished for it in self._gone):
                items.left_out[items.lost_id] = (
                    f"{lost:,} finished item(s) of step {self.step.id!r} were not in its list when that was made again."
                )
            return Output([items.results.get(index) for index in range(count)])
        ending = self.stop or self._state.ledger.stop or self._failure()
        self._state.emit(StepFailed(self.step.id, cause_of(ending.error if isinstance(ending, Failure) else ending)))
        return ending

    def _others_may_have_done_any_item(self) -> bool:
        """Whether items that look new may be old ones, which other work has done or made up for."""
        state, step = self._state, self.step
        if not any(it.step.over in state.resumed.unstored for it in state.chain_of(step.id)):
            return False
        alike = {it.id for plan in state.plans for it in plan.steps if it.specialist == step.specialist}
        return (step.id in state.resumed.of_earlier_plans and len(alike) > 1) or any(it.left_out for it in self._gone)

    def _leave_out_gaps(self) -> None:
        """Leave out the items that the step before went on without."""
        state, items, source = self._state, self.items, self.step.over or ""
        missing = state.items[source].left_out if source in state.items else {}
        items.gaps = {it for it in items.unfinished() if item_id(source, it) in missing} if missing else ()
        for index in items.gaps:
            id = item_id(self.step.id, index)
            items.left_out[id] = f"Step {id!r} was left out, since {item_id(source, index)!r} has no result."

    def _leave_out_the_rest(self, why: str) -> None:
        """Leave out the items that have neither a result nor earlier work to go on with."""
        for id in (item_id(self.step.id, it) for it in self.items.unfinished() if it not in self.items.nodes):
            self.items.left_out.setdefault(id, f"Step {id!r} {why}.")

    def _to_run(self) -> deque[int]:
        """List the items to run, and have each that an earlier run began go on from there."""
        state, items = self._state, self.items
        for index in items.nodes.keys() - items.results.keys():
            state.resumed.nodes[item_id(self.step.id, index)] = items.nodes[index]
        left_out = items.left_out
        return deque(it for it in items.unfinished() if not left_out or item_id(self.step.id, it) not in left_out)

    def _unfinished_ids(self) -> list[str]:
        return [item_id(self.step.id, index) for index in self.items.unfinished()]

    def _failure(self) -> Failure:
        """Return one failure for all the items that have no result. A stall comes first, as it does among steps."""
        step, items = self.step, self.items
        known = {**items.left_out, **self._failures}
        reasons = {id: known[id] for id in self._unfinished_ids() if id in known}
        errors = [it.error for it in reasons.values() if isinstance(it, Failure)] or [NotAList("No item has a result.")]
        text = f"Step {step.id!r} has no result for {len(reasons):,} of its {len(items.values):,} items: "
        return Failure(step.id, min(errors, key=lambda it: not isinstance(it, Stalled)), text + describe_items(reasons))
