"""Puts a graph's state back as an earlier run left it, or refuses a graph that no longer fits."""

from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from pydantic_ai.agent import AbstractAgent

from agent_utilities.graph.checks import end_steps
from agent_utilities.graph.definition import PLANNER, SYNTHESIZER, VERIFIER, AgentGraph, asks_a_model
from agent_utilities.graph.endings import FailedBefore, Failure, Objection, Output, StalledBefore
from agent_utilities.graph.items import EarlierItem, Items, item_id
from agent_utilities.graph.state import GraphState, Resumed
from agent_utilities.models.errors import ConfigurationError, Stalled
from agent_utilities.models.plan import Plan, Step
from agent_utilities.resume.progress import Progress, SpentBudget
from agent_utilities.store.codec.classes import classes_named_by, declared_output
from agent_utilities.store.codec.objects import SchemaMismatch, fits
from agent_utilities.store.codec.values import Classes, NotKept, Stored

WorkerKinds = Mapping[str, list[str]]


def workers_of(graph: AgentGraph[Any, Any]) -> dict[str, list[str]]:
    """Return for each specialist whether it is an agent or a function, and the name of its declared output type."""
    return {
        name: [
            "an agent" if isinstance(it.worker, AbstractAgent) else "a function",
            _name_of(declared_output(it.worker)),
        ]
        for name, it in graph.team.items()
    }


def restore(state: GraphState, progress: Progress, workers_before: WorkerKinds) -> None:
    """Put a graph's state back, or raise `ConfigurationError` if the graph no longer fits it."""
    state.resumed = Resumed(nodes=dict(progress.nodes))
    if progress.plan is not None:
        _restore_plan(state, progress.plan, progress, workers_before)
    _restore_spent(state, progress.spent)


def _restore_plan(state: GraphState, plan: Plan, progress: Progress, workers_before: WorkerKinds) -> None:
    graph, resumed = state.graph, state.resumed
    state.plan = graph.planner if isinstance(graph.planner, Plan) else plan
    state.plans = [*progress.plans, *([] if state.plan == plan else [state.plan])]
    _check_steps(graph, state.plan, progress, workers_before)
    results = _Results(state, progress, workers_before)
    for id, stored in progress.results.items():
        if id not in results.to_make_again and (output := results.of(id, progress.started[id], stored)):
            state.finished[id], state.results[id] = progress.started[id], output.value
    reopened = results.to_make_again - results.to_try_again
    state.items = {id: results.items_of(progress.started[id]) for id in progress.items}
    resumed.reopened = [step for id, step in progress.started.items() if id in reopened]
    resumed.of_earlier_plans = reopened - ({it.id for it in state.plan.steps} - progress.planned_on)
    resumed.unstored, state.set_aside = results.unstored, set(progress.set_aside)
    resumed.has_plan = progress.replanning is None or bool(reopened) or isinstance(graph.planner, Plan)
    resumed.spared = {step.id for step in state.plan.steps if _was_spared(step, state, progress)}

    failures = progress.replanning.failures if progress.replanning and not resumed.has_plan else {}
    failures = {**{id: f"Step {id!r} did not finish." for id in resumed.spared}, **failures}
    state.failures = {id: Failure(id, FailedBefore(text)) for id, text in failures.items() if id != PLANNER}
    state.failed_optional = set(resumed.spared)
    _restore_roles(state, progress, results.classes)


class _Results:
    """Restores the results of steps and of their items, with their types."""

    def __init__(self, state: GraphState, progress: Progress, workers_before: WorkerKinds) -> None:
        graph, self._state, self._progress = state.graph, state, progress
        workers = [it.worker for it in graph.team.values()]
        self.classes = classes_named_by(graph.output_type, *graph.roles.values(), *workers)
        # An annotation that was wrong all along is no reason to refuse, so only one that has changed is tried.
        self._new_types = {
            name: declared_output(graph.team[name].worker)
            for name, (_, kind) in workers_of(graph).items()
            if workers_before.get(name, ["", ""])[1] != kind
        }
        self.to_try_again = {
            step.id
            for step in state.plan.steps
            if progress.left_out.get(step.id) and step.id not in progress.planned_on and not progress.replanning
            if not _has_gone_on_without(step, state, progress)
        }
        """The mapped steps that finished without some items, on which nothing rests yet."""
        self.to_make_again = {*progress.reopened, *self.to_try_again}
        """All the steps that had finished, and are to run again."""
        described = {id for id, stored in progress.results.items() if not stored.is_whole}
        unfinished = ((id, items) for id, items in progress.items.items() if id not in progress.results)
        self.unstored = described | {
            id for id, items in unfinished if not all(it.result.is_whole for it in items.values() if it.result)
        }
        # A model would have been shown the data of a value that was too large, and a role is shown every result.
        of_items = ((id, it.result) for id, items in progress.items.items() for it in items.values())
        refused = {id for id, it in (*progress.results.items(), *of_items) if it and it.is_refused and graph.roles}
        while True:
            self._still_read = self._read_later(described) | refused
            # A description must not pass for the thing itself, and items must stay in step with their list.
            more = described & self._still_read
            more |= {id for id in progress.results if progress.started[id].over in self.to_make_again}
            if more <= self.to_make_again:
                break
            self.to_make_again |= more

    def _read_later(self, described: Container[str]) -> set[str]:
        """Return the steps whose results may yet be read by code, or by a step that a planner may add.

        A model is only ever shown the description.
        """
        graph, steps = self._state.graph, self._state.plan.steps
        if PLANNER in graph.roles or not all(map(asks_a_model, graph.roles.values())):
            return set(self._progress.started)
        has_run = self._progress.results.keys() - self.to_make_again
        needed = {id for it in steps if it.id not in has_run or it.id in described for id in it.waits_for}
        # An item that may have moved is found again by what it began as.
        moved = (id for id, items in self._progress.items.items() if not all(it.is_in_place for it in items.values()))
        needed.update(self._root_of(id) for id in moved if id not in has_run)
        return needed.union(end_steps(steps) if graph.synthesizer is None else ())

    def _root_of(self, id: str) -> str:
        over = self._progress.started[id].over
        return self._root_of(over) if over else id

    def of(self, id: str, step: Step, stored: Stored) -> Output | None:
        """Return the result of a step or of one of its items, or None if it has to be made again."""
        try:
            value = stored.restored(self.classes)
            if step.specialist in self._new_types:
                self._check_type(id, step, value)
        except SchemaMismatch as mismatch:
            _refuse(f"the result of step {id!r} cannot be restored, since {mismatch}")
        except NotKept:
            return None if id != step.id and step.id in self._still_read else Output(stored.plain())
        return Output(value)

    def items_of(self, step: Step) -> Items:
        """Return a mapped step's items. Once it has finished, its own result has theirs."""
        items, is_finished = Items(step), step.id in self._state.finished
        items.left_out = self._progress.left_out[step.id] if is_finished else {}
        for key, it in self._progress.items[step.id].items():
            output = None if it.result is None else Output(None) if is_finished else self.of(it.id, step, it.result)
            is_in_place = it.is_in_place and step.over in self._state.finished
            left_out = None if step.id in self.to_try_again else it.left_out
            items.earlier[key] = EarlierItem(it.id, it.node, is_in_place, bool(it.result), output, left_out)
        return items

    def _check_type(self, id: str, step: Step, value: Any) -> None:
        kind, values = self._new_types[step.specialist], [value]
        if step.over is not None and id == step.id:
            values = [it for at, it in enumerate(value) if item_id(id, at) not in self._progress.left_out[id]]
        if wrong := [type(it).__name__ for it in values if not fits(it, kind)]:
            raise SchemaMismatch(f"it is a {wrong[0]}, and {step.specialist!r} now gives {_name_of(kind)}")


def _restore_spent(state: GraphState, spent: SpentBudget) -> None:
    state.replans, state.counted_starts, state.resumed.retries = spent.replans, spent.starts, dict(spent.retries)
    for id, failed in spent.failures.items():
        kind = StalledBefore if failed.cause == Stalled.__name__ else FailedBefore
        failures = state.failures if id in state.resumed.spared else state.resumed.failures
        failures[id] = Failure(id, kind(failed.text))
    if spent.wrap_up:
        with suppress(SchemaMismatch, NotKept):
            classes = classes_named_by(state.graph.output_type, *state.graph.roles.values())
            state.wrapped_up = Output(spent.wrap_up.restored(classes))


def _restore_roles(state: GraphState, progress: Progress, classes: Classes) -> None:
    if objection := progress.objection:
        state.objection, state.rejected = Objection(objection.feedback), set(progress.rejected)
        try:
            state.draft = Output(objection.draft.restored(classes))
        except (SchemaMismatch, NotKept):  # It is only to be improved on.
            state.draft = Output(objection.draft.plain())
    if state.plan != progress.plan:
        state.resumed.forget(state.graph.roles)
        return
    for role in (SYNTHESIZER, VERIFIER):
        if role in progress.role_outputs and role in state.graph.roles:
            try:
                output = progress.role_outputs[role].restored(classes)
                if role == SYNTHESIZER:
                    state.graph.output.conform(output)
                state.resumed.role_outputs[role] = output
            except SchemaMismatch as mismatch:
                _refuse(f"the {role}'s output cannot be restored, since {mismatch}")
            except Exception:  # It was not kept, or is no answer by the output type and its validators.
                state.resumed.nodes.pop(VERIFIER, None)
                return


def _check_steps(graph: AgentGraph[Any, Any], plan: Plan, progress: Progress, workers_before: WorkerKinds) -> None:
    """Raise if the graph no longer fits the stored steps. A fixed plan may change where nothing of it has started."""
    begun = {id: step for id, step in progress.started.items() if id in progress.nodes}
    planned, workers = {step.id: step for step in plan.steps}, workers_of(graph)
    if isinstance(graph.planner, Plan):
        for id, step in begun.items():
            if id not in planned:
                _refuse(f"its plan has no step {id!r}, which that run had begun")
            for name in ("specialist", "task", "args", "over", "needs"):
                now, before = getattr(planned[id], name), getattr(step, name)
                if set(now) != set(before) if name == "needs" else now != before:
                    _refuse(f"step {id!r} had the {name} {before!r}, and now has {now!r}")
    for id, step in (planned | begun).items():
        name = step.specialist
        if name not in workers:
            _refuse(f"it has no specialist {name!r}, which step {id!r} names")
        if id in graph.roles:
            _refuse(f"it has a {id}, which is the id of one of that run's steps")
        if id in begun and name in workers_before and workers[name][0] != workers_before[name][0]:
            _refuse(f"the specialist {name!r} was {workers_before[name][0]}, and is now {workers[name][0]}")


def _was_spared(step: Step, state: GraphState, progress: Progress) -> bool:
    """Whether a step is an optional one that the run went on without."""
    has_no_result = step.id in progress.started and step.id not in progress.results and step.id not in progress.reopened
    return step.optional and has_no_result and _has_gone_on_without(step, state, progress)


def _has_gone_on_without(step: Step, state: GraphState, progress: Progress) -> bool:
    """Whether other work rests on what a step, or some of its items, did not give."""
    if step.id in progress.spent.denied:  # Starting it again makes its stop this worker's too.
        return False
    if progress.role_outputs and step.id not in progress.stopped:  # Otherwise more room may finish it.
        return True
    dependants = [it for id, it in progress.started.items() if id in progress.nodes and step.id in it.waits_for]
    # One that had no list to go over was left out with it, and rests on nothing itself.
    left_out = [it for it in dependants if it.over == step.id and step.id not in progress.left_out]
    return len(dependants) > len(left_out) or any(_has_gone_on_without(it, state, progress) for it in left_out)


def _name_of(declared: Any) -> str:
    return "" if declared is None else declared.__qualname__ if isinstance(declared, type) else str(declared)


def _refuse(difference: str) -> NoReturn:
    raise ConfigurationError(f"The graph no longer fits the stored run: {difference}.")
