"""`load_run`: a stored run's result, or what its journal shows if it never wrote one."""

import json
from typing import Any

from agent_utilities.budget.threads import call
from agent_utilities.graph.items import item_id
from agent_utilities.models.events import StepFinished, StepStarted
from agent_utilities.models.handoff import Handoff
from agent_utilities.models.masking import with_webhooks_masked
from agent_utilities.models.result import GraphResult, Metadata, Outcome, Results
from agent_utilities.models.usage import ExecutionBudget, Usage
from agent_utilities.orchestration.outcome import handoff_of
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.orchestration.request import checked_run_id
from agent_utilities.resume.progress import Progress
from agent_utilities.resume.replay import ReplayState, load_replay
from agent_utilities.store.codec.values import Stored
from agent_utilities.store.history import closing_of, history_of, load_row, reading_journal_of
from agent_utilities.store.journal import Closing
from agent_utilities.store.sql.address import Location, address_of
from agent_utilities.store.sql.database import Database
from agent_utilities.store.sql.runs import RunRow


async def load_run(run_id: str, *, store: Location, tenant: str | None = None) -> GraphResult[Any]:
    """Return a stored run's result, or what its journal shows if it has not written one.

    Its values are plain JSON data, since the graph that has their classes is not at hand. With `tenant`, another
    tenant's run is refused like one that is not there.
    """
    address, run_id = address_of(store), checked_run_id(run_id)
    if tenant is not None:
        await call(load_row, address, run_id, tenant)
    result: GraphResult[Any] = await call(lambda: stored_result(load_replay(address, run_id, "read")))
    return result


def ending_of(database: Database, row: RunRow) -> GraphResult[Any]:
    """Return the outcome, the calls and the handoff of a run that is over, reading as little as it can."""
    with reading_journal_of(row.id):
        if row.outcome is None:
            return stored_result(ReplayState(history_of(database, row.id)))
        return _result_in(closing_of(database, row.id))


def _result_in(closing: Closing) -> GraphResult[Any]:
    """Return the result that a run stored. Formats 1 to 3 have webhooks' secrets in the parts that are masked."""
    masked = {name: closing.result[name] for name in ("error", "handoff", "tool_calls", "external_calls")}
    return GraphResult.model_validate(closing.result | json.loads(with_webhooks_masked(json.dumps(masked))))


def stored_result(replay: ReplayState, ending: tuple[Outcome, str] | None = None) -> GraphResult[Any]:
    """Build the result of the last run in `replay`.

    `ending` is for a submitted run that is being ended with no worker: the outcome, and why.
    """
    history, recorder = replay.history, Recorder()
    run = history.last
    recorder.carry_over(event for earlier in history.chain[:-1] for event in earlier.events)
    recorder.read_stored([*run.events, *(run.missing_ends if run.row.is_alive else ())])
    for pendable in replay.pendables():
        recorder.pending.read(pendable)
    if run.closing is None:
        return _from_the_journal(replay, recorder, *(ending or _how_it_stands(run.row)))
    results = {it.step_id: it.result for it in history.events if isinstance(it, StepFinished)}
    result = _result_in(run.closing)
    result.plans = replay.graphs.get("", Progress()).plans
    result.results.partial_results = {id: _shown(id, results[id], replay) for id in run.closing.finished}
    result.results.unfinished = recorder.unfinished(result.results.partial_results)
    if run.closing.lacks_output:  # It is not `ok`. A description must not pass for the output.
        result.error = "\n".join(filter(None, [result.error, f"Its output is missing. {result.results.output}"]))
        result.results.output = None
    return result


def _shown(step_id: str, result: Stored, replay: ReplayState) -> Any:
    """Return a step's result as JSON data. A mapped step's list that was too large is put together from its items."""
    items = replay.graphs[""].items.get(step_id, {}).values() if result.is_refused else ()
    if not (items and all(it.is_in_place for it in items)):
        return result.plain()
    by_id = {it.id: it.result.plain() for it in items if it.result}
    starts = [it for it in replay.history.events if isinstance(it, StepStarted) and it.step_id == step_id]
    return [by_id.get(item_id(step_id, index)) for index in range(starts[-1].items or 0)]


def _how_it_stands(row: RunRow) -> tuple[Outcome, str]:
    if not row.is_over:
        return "running", "It is still running." if row.is_alive else "It is waiting for a worker."
    if row.queue:
        return "error", f"It was resumed, as {row.resumed_as!r}, while it was waiting for a worker."
    return "error", "The run never ended: its process died, or lost the store."


def _from_the_journal(replay: ReplayState, recorder: Recorder, outcome: Outcome, ending: str) -> GraphResult[Any]:
    history = replay.history
    run, progress = history.last, replay.graphs.get("", Progress())
    if outcome == "error" and recorder.pending.needs_review():
        outcome = "needs_review"
    result: GraphResult[Any] = GraphResult(
        metadata=Metadata(
            run_id=run.row.id,
            outcome=outcome,
            usage=run.usage,
            usage_by_step=run.usage_by_step,
            total_usage=history.usage,
            root_run_id=run.row.root_id,
            resumed_from=run.row.resumed_from,
            resume_reason=run.opening.reason,
            audit_head=run.audit_head,
            tenant=run.row.tenant,
            takeovers=len(run.takeovers),
            conversation_id=run.opening.conversation_id,
            labels=run.opening.labels,
        ),
        results=Results(
            partial_results={id: _shown(id, stored, replay) for id, stored in progress.results.items()},
            unfinished=recorder.unfinished(progress.results),
            left_out=recorder.unreadable
            | {it: recorder.masker.text(why) for id in progress.results for it, why in progress.left_out[id].items()},
            cut_inputs=recorder.cut_inputs(),
            condensed_inputs=recorder.condensed_inputs,
            dropped_turns=run.opening.dropped_turns + recorder.dropped_turns,
        ),
        plans=progress.plans,
        tool_calls=list(recorder.tool_calls.values()),
        external_calls=recorder.external_calls(),
        error=ending,
    )
    if outcome != "running":
        result.handoff = _handoff_of(result, replay, recorder)
    return result


def _handoff_of(result: GraphResult[Any], replay: ReplayState, recorder: Recorder) -> Handoff:
    run, progress = replay.history.last, replay.graphs.get("", Progress())
    finished = {id: progress.started[id] for id in progress.results}
    query, budget, is_a_block = run.opening.query, run.opening.budget, run.opening.is_a_block
    remaining = _less(budget, run.usage)
    return handoff_of(result, recorder, query, finished, remaining, budget, is_stored=True, is_a_block=is_a_block)


def _less(budget: ExecutionBudget, usage: Usage) -> ExecutionBudget:
    left = {
        name: cap if cap is None else max(cap - getattr(usage, name.removeprefix("max_")), 0) for name, cap in budget
    }
    return ExecutionBudget(**left)
