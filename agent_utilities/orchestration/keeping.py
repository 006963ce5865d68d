"""Ties a run to its store: its record, its place in a parent's, and what it takes over from the runs before."""

from dataclasses import replace

from agent_utilities.audit.log import Audit
from agent_utilities.budget.ledger import Ledger
from agent_utilities.graph.state import GraphState
from agent_utilities.metering.scope import Run, Scope
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import Bound, PlanMade, TakenOver
from agent_utilities.models.nodes import Node
from agent_utilities.models.plan import Plan
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.host import Host
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.orchestration.request import RunRequest
from agent_utilities.resume.restoring import restore, restore_stints, workers_of
from agent_utilities.store import old_formats
from agent_utilities.store.codec.identity import bound_traits, name_of, traits_of
from agent_utilities.store.codec.messages import dump_messages
from agent_utilities.store.journal import Opening
from agent_utilities.store.record import RunRecord


def record_of(
    order: RunRequest, budget: ExecutionBudget, ledger: Ledger, recorder: Recorder, parent: Scope | None, host: Host
) -> RunRecord | None:
    above = parent.run.record if parent else None
    if order.store is None:
        if order.tenant not in (None, above and above.tenant):
            raise ConfigurationError(
                "A run inside a stored run has that one's tenant. Drop its tenant argument."
                if above
                else "Quotas are kept in the store, so tenant= needs store= too."
            )
        return None
    if above:
        raise ConfigurationError("A run inside a stored run is kept as part of that one. Drop its store argument.")
    audit = order.audit or Audit()
    return RunRecord(
        order.store,
        order.run_id,
        ledger,
        _opening_of(order, budget, audit, host),
        history=order.history,
        is_submitted=order.was_submitted,
        tenant=order.tenant,
        on_head=audit.on_head,
        mask=recorder.masker.text,
    )


def _opening_of(order: RunRequest, budget: ExecutionBudget, audit: Audit, host: Host) -> Opening:
    is_first = not order.runs_before
    return Opening(
        query=order.request.query,
        prompt=order.prompt if is_first else None,
        history=dump_messages(order.request.message_history) if is_first or order.has_new_history else None,
        workers=workers_of(order.graph),
        budget=budget,
        guards=order.guards.model_dump(exclude_unset=True) if order.guards else {},
        prices=dict(order.prices),
        has_deps=order.request.deps is not None,
        has_gateway=order.gateway is not None,
        audit_key=audit.public_key,
        reason=order.reason,
        name=order.graph.name,
        origin=host.origin or (order.history.last.opening.origin if order.history else None),
    )


def node_of(order: RunRequest, parent: Scope | None) -> Node | None:
    """Give the run its node. A nested run gets an earlier one's if it is asked the same of the same graph."""
    if order.store:
        return Node([])
    if parent is None or parent.node is None or parent.run.record is None:
        return None
    graph, request, replay = order.graph, order.request, parent.run.record.replay
    workers = [it.worker for it in graph.team.values()]
    history = [as_text(getattr(part, "content", "")) for message in request.message_history for part in message.parts]
    asked = order.prompt, history, traits_of(request.deps, parent.run.deps), workers_of(graph)
    plan = graph.planner if isinstance(graph.planner, Plan) else ""
    if old := old_formats.node_of_nested_run(parent.node, asked, workers, plan, replay.graphs):
        return old
    node, bound = parent.node.next_child("run", *asked, list(map(name_of, workers)), plan), _bound(order, parent)
    if node.id in replay.bound and not replay.bound[node.id].matches(bound, replay.left_bound):
        node = parent.node.next_child("run", node.id, *bound.values())
    if bound and node.id not in replay.bound:
        replay.bound[node.id] = Bound(parent.step_id, node.id, bound)
        parent.run.emit(replay.bound[node.id])
    return node


def note_changed_values(order: RunRequest, parent: Scope, node: Node) -> None:
    """At a nested run's end, journal what has become of the values that its functions are bound to."""
    if parent.run.record and (began := parent.run.record.replay.bound.get(node.id)) and all(began.values.values()):
        changed = {name: it for name, it in _bound(order, parent).items() if it != began.values.get(name)}
        if changed:
            parent.run.emit(replace(began, step_id=parent.step_id, changed=changed))


def _bound(order: RunRequest, parent: Scope) -> dict[str, str | None]:
    functions = {**order.graph.roles, **{name: it.worker for name, it in order.graph.team.items()}}
    return bound_traits(functions, parent.run.deps)


def take_over(state: GraphState, recorder: Recorder, run: Run, order: RunRequest) -> PlanMade | None:
    """Gives the event to emit if the fixed plan has changed since."""
    if run.record is None or state.node is None:
        return None
    replay = run.record.replay
    if order.history:
        recorder.carry_over([event for run in order.runs_before for event in run.events], replay.pendables())
    if order.submitted:
        recorder.read_stored([*order.submitted.events, TakenOver(after_a_death=False)], [])
    if stints := run.record.stints:
        state.stints = stints
        if not order.submitted:
            stints.go_on(state.node.id, state.ledger, is_a_run=True)
    progress = replay.graphs.get(state.node.id)
    if progress is None:
        return None
    restore(state, progress, order.history.last.opening.workers if order.history else workers_of(state.graph))
    if stints:
        restore_stints(state, stints, state.node.id)
    return PlanMade(state.plan) if state.resumed.has_plan and state.plan != progress.plan else None
