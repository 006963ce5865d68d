"""Ties a nested run to the step or the tool that started it: its events, and its place in the journal."""

from dataclasses import replace

from agent_utilities.context import Caller
from agent_utilities.models.events import Bound, Event, GraphEvent, Nested, TextStreamed, WorkEvent
from agent_utilities.models.nodes import Node
from agent_utilities.models.plan import Plan
from agent_utilities.models.text import as_text
from agent_utilities.orchestration.request import RunRequest
from agent_utilities.resume.restoring import workers_of
from agent_utilities.store import old_formats
from agent_utilities.store.codec.identity import bound_traits, name_of, traits_of


def pass_up(parent: Caller, graph: str, event: Event) -> None:
    """Pass an event of the nested run `graph` to the run above, for which all of it is the work of one step."""
    if isinstance(event, TextStreamed):
        parent.emit(replace(event, step_id=parent.step_id, is_answer=False))
    elif isinstance(event, WorkEvent):
        parent.emit(replace(event, step_id=parent.step_id))
    elif isinstance(event, GraphEvent):
        parent.emit(Nested(parent.step_id, graph, 1, event))
    elif isinstance(event, Nested):
        parent.emit(replace(event, step_id=parent.step_id, depth=event.depth + 1))


def pass_up_from_a_block(parent: Caller, event: Event) -> None:
    """Pass on what the code in a `budgeted` block does. The block is no graph, and its own step is left out."""
    if isinstance(event, WorkEvent | Nested):
        parent.emit(replace(event, step_id=parent.step_id))


def nested_node(request: RunRequest, parent: Caller) -> Node | None:
    """Return a nested run's node. It gets an earlier run's if it is asked the same of the same graph."""
    if parent.node is None or request.is_a_block:
        return None
    graph, context, replay = request.graph, request.context, parent.run.replay
    workers = [it.worker for it in graph.team.values()]
    history = [as_text(getattr(part, "content", "")) for message in context.message_history for part in message.parts]
    asked = request.prompt, history, traits_of(context.deps, parent.run.deps), workers_of(graph)
    plan = graph.planner if isinstance(graph.planner, Plan) else ""
    if old := old_formats.node_of_nested_run(parent.node, asked, workers, plan, replay.graphs):
        return old
    node, bound = parent.node.next_child("run", *asked, list(map(name_of, workers)), plan), _bound(request, parent)
    if node.id in replay.bound and not replay.bound[node.id].matches(bound, replay.left_bound):
        node = parent.node.next_child("run", node.id, *bound.values())
    if bound and node.id not in replay.bound:
        replay.bound[node.id] = Bound(parent.step_id, node.id, bound)
        parent.emit(replay.bound[node.id])
    return node


def note_changed_values(request: RunRequest, parent: Caller, node: Node) -> None:
    """Journal what has become, at a nested run's end, of the values that its functions are bound to."""
    if (began := parent.run.replay.bound.get(node.id)) and all(began.values.values()):
        changed = {name: it for name, it in _bound(request, parent).items() if it != began.values.get(name)}
        if changed:
            parent.emit(replace(began, step_id=parent.step_id, changed=changed))


def _bound(request: RunRequest, parent: Caller) -> dict[str, str | None]:
    functions = {**request.graph.roles, **{name: it.worker for name, it in request.graph.team.items()}}
    return bound_traits(functions, parent.run.deps)
