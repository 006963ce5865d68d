"""Reads the writes of formats 1 to 3 as events of the write log. What is too thin for its rules goes to review.

Those formats name no work. It is worked out from each write's path, and the events of the nodes on it.
"""

import inspect
import re
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import httpx2
from pydantic_ai.agent import AbstractAgent

from agent_utilities.graph.definition import SYNTHESIZER
from agent_utilities.models import events
from agent_utilities.models.external import EarlierWrite
from agent_utilities.models.nodes import Node, NodePath
from agent_utilities.models.plan import Step
from agent_utilities.models.text import as_text, digest
from agent_utilities.store.codec.classes import classes_of_prompts
from agent_utilities.store.codec.identity import bound_to, name_of, traits_of
from agent_utilities.store.codec.messages import load_result
from agent_utilities.store.codec.values import FORMS, Stored, encode
from agent_utilities.writes import outcomes
from agent_utilities.writes.identity import name_key, step_key, tool_key
from agent_utilities.writes.log import WriteLog

KINDS = ("write", "write_replayed", "write_blocked_another", "decided")
"""The kinds of journal entry that only formats 1 to 3 have."""

_IGNORED_HEADERS = re.compile(rb"^(cookie|content-(type|length)|baggage)$|date$|trace|request-id|retry-count|timeout")
_IGNORED_FROM_0_6 = (b"user-agent", b"accept-encoding")
_TOO_THIN = "An earlier version took it for failed, without recording that nothing took effect."


@dataclass(slots=True)
class _Write(events.WriteChanged):
    """A change to a write, as the old formats recorded it."""

    traits: dict[str, Any] | None = None
    is_looked_up: bool = False
    instead_of: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Replayed(events.WriteReplayed):
    """A write that was answered from the journal, as the old formats recorded it."""

    path: NodePath = field(default_factory=list)
    blocks: list[list[str]] = field(default_factory=list)


@dataclass(slots=True)
class _StoppedAnother(events.WriteReplayed):
    """An old record that an ambiguous write kept a model from sending another."""


@dataclass(slots=True)
class _Decided(events.Decided):
    """A person's decision, as the old formats recorded it."""


def event_of(kind: str, fields: dict[str, Any]) -> events.Event:
    """Decode an entry of one of `KINDS`."""
    if "answer" in fields:
        fields["answer"] = Stored(fields["answer"])
    if fields.get("traits"):
        fields["traits"] = fields["traits"]["v"]
    event: events.Event = dict(zip(KINDS, (_Write, _Replayed, _StoppedAnother, _Decided), strict=True))[kind](**fields)
    return event


class OldWrites:
    """Upgrades the events of one chain, in their order. With no old write among them, it changes nothing."""

    def __init__(self, log: WriteLog, stored: Sequence[events.Event], root_id: str) -> None:
        self._log, self._root_id = log, root_id
        self._is_needed = any(isinstance(it, _Write) for it in stored)
        self._too_thin = _too_thin(stored) if self._is_needed else set()
        self._written_in = {node for it in stored if isinstance(it, _Write | _Replayed) for node in _path_of(it)}
        self._replied = {it.path[-2] for it in stored if isinstance(it, events.Replied)} if self._is_needed else set()
        self._work: dict[str, events.WorkBegan] = {}
        """The work that the old events imply, by the id of its node."""
        self._step_keys: dict[str, str] = {}
        self._planned: dict[tuple[str, str], Step] = {}
        self._nodes: dict[tuple[str, str], str] = {}
        """The id of each step's work. Like `_planned`, it is keyed by graph and step."""
        self._tool_names: dict[str, str] = {}
        self._blocked_others: set[str] = set()

    def upgrade(self, event: events.Event) -> Iterator[events.Event]:
        """Yield `event` as it would be recorded today, with what the write log needs before and after it."""
        match event:
            case _Write():
                yield from self._write(event)
            case _Replayed() if write := self._log.writes.get(event.id):
                yield from self._put_on_record(event.path)
                within = self._within(event.path, write.intent.part_of)
                intent = replace(write.intent, path=event.path, within=within, blocks=event.blocks)
                yield events.WriteReplayed(event.step_id, event.id, intent)
            case _StoppedAnother():
                self._blocked_others.add(event.id)
            case _:
                yield event
                if self._is_needed:
                    yield from self._follow(event, "")

    def goes_back(self, decided: events.Decided) -> bool:
        """Whether a decision may take finished work back. The old runs went on from `happened` and `skip`."""
        has_news = decided.decision == "resend" or encode(decided.answer) is not None
        return not isinstance(decided, _Decided) or has_news or decided.id in self._blocked_others

    def give_key(self, target: object, headers: Mapping[bytes, bytes], key: str) -> None:
        """Put today's `key` on the old writes that equal a request. They were stored as digests of other headers."""
        if not self._is_needed:
            return
        kept = sorted(header for header in headers.items() if not _IGNORED_HEADERS.search(header[0]))
        with self._log.lock:
            for those in (kept, [it for it in kept if it[0] not in _IGNORED_FROM_0_6]):
                for write in list(self._log.having(f"{digest(target)}/{digest(those)}")):
                    self._log.place(write, replace(write.intent, key=key))

    def _follow(self, event: events.Event, graph: str) -> Iterator[events.Event]:
        match event:
            case events.Nested():
                yield from self._follow(event.event, event.graph)
            case events.PlanMade():
                self._planned |= {(graph, step.id): step for step in event.plan.steps}
            case events.StepStarted() if event.path[-1] in self._written_in:
                self._note_step(event, graph)
            case events.Replanning():
                nodes = (self._nodes.get((graph, step_id), "") for step_id in event.done_over)
                yield from (events.WorkGivenUp("", node) for node in nodes)
            case events.ToolCallStarted():
                self._tool_names[tool_key(event.tool_name, event.args)] = event.tool_name
            case events.ToolChanged() if event.path[-1] in self._written_in:
                yield from self._note_tool_call(event)

    def _note_step(self, event: events.StepStarted, graph: str) -> None:
        node, planned, parent = event.path[-1], self._planned.get((graph, event.step_id)), graph or self._root_id
        name, task = (planned.specialist, planned.task) if planned else (event.step_id, "")
        id = f"{parent}/{SYNTHESIZER}" if name == SYNTHESIZER and not planned else node
        kind: events.WorkKind = "agent" if Node(event.path).next_child("agent").id in self._replied else "function"
        labels = [node, digest([parent, task]), digest([parent, event.step_id]), parent, ""]
        began = events.WorkBegan("", id, kind, name, self._step_around(event.path), [*event.path, parent], "", labels)
        self._work[node], self._nodes[graph, event.step_id], self._step_keys[node] = began, id, step_key(name, task)

    def _note_tool_call(self, event: events.ToolChanged) -> Iterator[events.Event]:
        node = event.path[-1]
        self._describe_tool_call(event.path, event.call)
        if event.status == "returned":
            yield events.WorkReturned("", node, load_result(event.answer, classes_of_prompts()))
        elif event.status != "began":
            yield events.WorkGivenUp("", node)

    def _describe_tool_call(self, path: NodePath, key: str) -> None:
        agent, turn, node = ["", "", *path][-3:]
        name, step = self._tool_names.get(key, ""), self._step_around(path)
        self._work[node] = events.WorkBegan("", node, "tool", name, step, [*path, agent], turn, [key, agent, ""])

    def _step_around(self, path: NodePath) -> str:
        around = (self._work[node] for node in reversed(path[:-1]) if node in self._work)
        return next((it.id for it in around if it.kind != "tool"), "")

    def _put_on_record(self, path: NodePath) -> Iterator[events.Event]:
        return (self._work[node] for node in path if node in self._work and self._work[node].id not in self._log.works)

    def _within(self, path: NodePath, part_of: list[str]) -> list[str]:
        """List the work around a write. A named write stands where its own path ends."""
        wholes = (self._log.writes[id].intent for id in part_of if id in self._log.writes)
        named = [(len(it.path), it.key) for it in wholes if it.kind == "named"]
        nodes = [(depth, self._work[node].id) for depth, node in enumerate(path, 1) if node in self._work]
        return [id for _, id in sorted([*nodes, *named], key=lambda it: it[0])]

    def _write(self, old: _Write) -> Iterator[events.Event]:
        summary, _, why = old.summary.partition(" was held back: ")
        event = events.WriteChanged(
            old.step_id, old.id, old.status, old.operation, summary, old.details, None, old.answer, old.may_be_running
        )
        if old.traits:
            event.intent = yield from self._intent(old, old.traits)
        if old.instead_of:
            olds = (self._log.writes[id] for id in old.instead_of)
            event.earlier = [EarlierWrite(it.id, it.event.summary, it.details, False) for it in olds]
            event.note = f"{why}."
        if old.status == "failed" and old.id in self._too_thin:
            event.status, event.note = "ambiguous", _TOO_THIN
        yield event
        if old.is_looked_up:  # The answer was kept with the part that had been in doubt.
            for whole in self._log.having(name_key(old.operation or ""))[-1:]:
                yield replace(whole.event, status="done", answer=old.answer)

    def _intent(self, old: _Write, traits: dict[str, Any]) -> Generator[events.Event, None, events.Intent]:
        path, kind = traits["trail"], traits["kind"]
        if traits["is_operation"]:
            kind, key = "named", name_key(old.operation or "")
            if key not in self._log.works:
                yield events.WorkBegan("", key, "named", old.operation or "", "", [""], "", [])
        elif kind != "call":
            key = self._step_keys[path[-1]]
        elif traits["site"] is None:  # A declared tool's write is recorded before its call is.
            name = old.summary.split("'")[1]
            kind, key = "tool", tool_key(name, old.details)
            self._tool_names[key] = name
            self._describe_tool_call(path, key)
        elif old.summary.startswith("`"):
            kind, key = "ssh", traits["keys"][0]
        else:
            kind, key = "http", f"{traits['keys'][0]}/{traits['particulars']}"
        yield from self._put_on_record(path)
        within, part_of = self._within(path, traits["part_of"]), traits["part_of"]
        return events.Intent(key, kind, path, within, part_of, traits["blocks"], traits["approval"], 0, True)


def _path_of(event: _Write | _Replayed) -> NodePath:
    return event.path if isinstance(event, _Replayed) else event.traits["trail"] if event.traits else []


def _too_thin(stored: Sequence[events.Event]) -> set[str]:
    """Find the writes that were taken for failed, may have taken effect, and are in a step that can be done over."""
    thin: dict[str, _Write] = {}
    sent: dict[str, _Write] = {}
    named: set[str] = set()
    explained: set[str] = set()  # Sent again since, blocked, or judged by the writes inside them.
    for before, event in pairwise(stored):
        match event:
            case _Write(traits=dict(traits), status="started"):
                sent[event.id] = event
                explained.update(traits["supersedes"], (id for id in traits["part_of"] if id in named))
                named.update([event.id] if traits["is_operation"] else ())
            case _Write(status="ambiguous") if first := sent.get(event.id, event).traits:
                explained.update(first["part_of"])
            case events.ApprovalChanged() | events.Blocked():
                explained.update(event.part_of)
            case _Write(status="failed") if event.id in sent and event.id not in explained:
                is_a_request = (sent[event.id].traits or {})["site"] is not None
                if not is_a_request or _leaves_doubt(before):
                    thin[event.id] = event
            case events.StepFinished():
                thin = {id: it for id, it in thin.items() if it.step_id != event.step_id}
    return thin.keys() - explained


def _leaves_doubt(ended: events.Event) -> bool:
    if not (isinstance(ended, events.ExternalCallEnded) and ended.code):
        return False
    return outcomes.of_status(ended.code, httpx2.Headers()) != "refused"


def node_of_nested_run(
    parent: Node, asked: tuple[object, ...], workers: Sequence[Any], plan: object, stored: Container[str]
) -> Node | None:
    """Find a nested run among the `stored` ones under the id that these formats gave it."""
    node = parent.next_child("graph", *asked, list(map(_worker_as_then, workers)), plan) if stored else None
    return node if node and node.id in stored else None


def _worker_as_then(worker: Any) -> Any:
    if isinstance(worker, AbstractAgent):
        return worker.description
    if isinstance(worker, partial):
        return _worker_as_then(worker.func), [_labels(it) for it in (*worker.args, *worker.keywords.values())]
    labels = [_labels(it) for it in bound_to(worker).values()]
    return name_of(worker), labels if inspect.isfunction(worker) else labels[0]


def _labels(value: Any) -> Any:
    def is_plain(it: Any) -> bool:
        return it is None or isinstance(it, str | int | float) or type(it) in FORMS

    if is_plain(value) and not isinstance(value, dict) and value.__hash__:
        return traits_of(value, None)
    if isinstance(value, AbstractAgent) or inspect.ismodule(value) or inspect.isclass(value):
        return None
    members = {
        as_text(name): it for name, it in (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items()
    }
    named = {name: it for name, it in members.items() if isinstance(it, str) or name.lower().endswith("id")}
    return {name: traits_of(it, None) for name, it in named.items() if is_plain(it)}
