"""A run's journal: what it was asked, then its events, each as one entry of JSON."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from agent_utilities.models import events
from agent_utilities.models.errors import RunConflict
from agent_utilities.models.external import EarlierWrite, Repeat
from agent_utilities.models.plan import Plan
from agent_utilities.models.result import GraphResult
from agent_utilities.models.stop import QuotaWindow, Stop
from agent_utilities.models.text import as_json, for_a_person
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.store import old_formats
from agent_utilities.store.codec.values import Classes, Stored, decode, encode

_PREVIEW_CHARACTERS = 400


class Entry(NamedTuple):
    """One row of a journal: the kind of its item, and the item's fields as JSON."""

    kind: str
    data: str


@dataclasses.dataclass
class Opening:
    """A journal's first entry: what the run was asked, and its settings."""

    query: str
    prompt: Any
    """The whole prompt, with any files. None in a resumed run."""
    history: Any
    """The encoded message history. None in a resumed run that was not given another."""
    workers: dict[str, list[str]]
    """For each specialist, whether it is an agent or a function, and the name of its declared output type."""
    budget: ExecutionBudget
    guards: dict[str, Any]
    prices: dict[str, Price]
    has_deps: bool
    has_gateway: bool
    audit_key: str | None
    reason: str | None
    name: str = "graph"
    origin: dict[str, Any] | None = None
    """For a run that a command started, what the command needs in order to resume it."""
    unset_caps: list[str] = dataclasses.field(default_factory=list)
    """The caps that are to be the worker's own, in a submitted run that no worker has had yet."""
    is_a_block: bool = False
    """Whether it was a `budgeted` block, which cannot be resumed."""
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    conversation_id: str | None = None
    dropped_turns: int = 0
    """How many turns of the conversation had given way already, and are not in the history."""
    keeps_events: bool = False
    """Whether a submitted run's workers are to store its public events, for those who follow it."""

    def require_resumable(self) -> None:
        """Raise `RunConflict` for a run whose code only its caller has."""
        if self.is_a_block:
            raise RunConflict("That run was a budgeted block, which cannot be resumed. Run its code again.")


@dataclasses.dataclass
class Closing:
    """The last entry of a run that lived to write one."""

    result: Any
    """The run's result as JSON data, without the kept work.

    That is in the journal already, and can be too large to dump again at a deadline.
    """
    finished: list[str]
    """The ids of the steps that finished."""

    @classmethod
    def of(cls, result: GraphResult[Any]) -> "Closing":
        dumped = result.model_dump(mode="json", exclude={"plans": True, "results": {"partial_results", "unfinished"}})
        return cls(dumped, list(result.results.partial_results))


Item = Opening | events.Event | Closing

# The store's format names entries by these, so that the classes can be renamed.
_KINDS: dict[type, str] = {
    Opening: "opening",
    events.Decided: "decision",
    events.Reopened: "reopened",
    events.PlanMade: "plan",
    events.Replanning: "replanning",
    events.Objected: "objected",
    events.StepStarted: "step_started",
    events.StepFinished: "step_finished",
    events.RoleFinished: "role_finished",
    events.StepFailed: "step_failed",
    events.InputCut: "input_cut",
    events.InputUnreadable: "input_unreadable",
    events.InputsCondensed: "inputs_condensed",
    events.TurnsDropped: "turns_dropped",
    events.Nested: "nested",
    events.Held: "held",
    events.Spent: "spent",
    events.Denied: "denied",
    events.Blocked: "held_up",
    events.Bound: "bound",
    events.TextWritten: "text",
    events.Replied: "replied",
    events.ReplyRejected: "reply_rejected",
    events.ToolCallStarted: "tool_call_started",
    events.ToolCallEdited: "tool_call_edited",
    events.ToolCallEnded: "tool_call_ended",
    events.ToolChanged: "tool",
    events.ExternalCallStarted: "external_call_started",
    events.ExternalCallEnded: "external_call_ended",
    events.DownloadFailed: "download_failed",
    events.CapCounted: "side_effect",
    events.WorkBegan: "work_began",
    events.WorkReturned: "work_returned",
    events.WorkGivenUp: "work_given_up",
    events.ValueKept: "value_kept",
    events.NameDisputed: "name_disputed",
    events.WriteChanged: "write_changed",
    events.WriteReplayed: "write_answered",
    events.ApprovalChanged: "approval",
    events.JobChanged: "job",
    events.Tallied: "tallied",
    events.Drained: "handed_over",
    events.TakenOver: "taken_over",
    Closing: "closing",
}
_CLASSES = {kind: of for of, kind in _KINDS.items()}
_OURS = Classes([Repeat, ExecutionBudget, Price, events.Intent, EarlierWrite, Stop, QuotaWindow])

# Users' values, which are read back as `Stored`, to be restored once their classes are at hand.
_TYPED = {
    (Opening, "prompt"),
    (events.Decided, "answer"),
    (events.Objected, "draft"),
    (events.StepFinished, "result"),
    (events.RoleFinished, "output"),
    (events.WriteChanged, "answer"),
    (events.WorkReturned, "result"),
    (events.ValueKept, "value"),
}


# Words of the format that the code has others for.
_STORED_FIELDS = {"path": "trail", "node": "unit"}
_FIELDS = {stored: name for name, stored in _STORED_FIELDS.items()}
_RETRYABLE = "gave_way"


def _as_it_is(data: Any) -> Any:
    return data


def _for_a_person(details: Any) -> Any:
    return as_json(for_a_person(details))


# What is only ever shown, and what is JSON data already.
_PLAIN: dict[tuple[type, str], Callable[[Any], Any]] = {
    (Opening, "history"): _as_it_is,
    (Opening, "origin"): _as_it_is,
    (events.PlanMade, "plan"): Plan.model_dump,
    (events.Replied, "messages"): _as_it_is,
    (events.Replied, "reply"): _as_it_is,
    (events.ToolChanged, "answer"): _as_it_is,
    (events.ToolCallStarted, "args"): as_json,
    (events.ToolCallEdited, "args"): as_json,
    (events.ToolCallEnded, "result"): as_json,
    (events.ToolCallEnded, "text"): lambda text: text[:_PREVIEW_CHARACTERS],
    (events.WriteChanged, "details"): _for_a_person,
    (events.ApprovalChanged, "details"): _for_a_person,
    (events.ApprovalChanged, "json_schema"): _as_it_is,
    (events.ApprovalChanged, "given"): _as_it_is,
    (events.Decided, "value"): _as_it_is,
    (events.JobChanged, "last_state"): as_json,
    (Closing, "result"): _as_it_is,
}
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def entry_of(item: Item, seconds: float) -> Entry | None:
    """Encode an item as an entry, or return None for an event that neither a resumed run nor a report needs."""
    kind = _KINDS.get(type(item))
    return Entry(kind, _dumps({"us": int(seconds * 1e6), **_fields_of(item)})) if kind else None


def item_of(entry: Entry) -> tuple[Item, float | None]:
    """Decode an entry. Return its item, and the seconds since its run began, which format 1 did not keep."""
    fields = json.loads(entry.data)
    microseconds = fields.pop("us", None)
    return cast(Item, _item(entry.kind, fields)), None if microseconds is None else microseconds / 1e6


def _fields_of(item: Item) -> dict[str, Any]:
    if isinstance(item, events.Nested):
        inner = [_KINDS[type(item.event)], _fields_of(item.event)]
        return {"step_id": item.step_id, "graph": item.graph, "depth": item.depth, "event": inner}
    of = type(item)
    names = (it.name for it in dataclasses.fields(item) if it.init)
    fields = {name: _PLAIN.get((of, name), encode)(getattr(item, name)) for name in names}
    if isinstance(item, events.StepFinished) and not _is_same(fields["result"], item.result):
        fields["shown"] = as_json(item.result)  # Only its class knows how it dumps to JSON.
    if isinstance(item, events.ToolChanged) and item.status == "retryable":
        fields["status"] = _RETRYABLE
    return _renamed(fields, _STORED_FIELDS)


def _renamed(fields: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """Rename an event's fields, and those of its intent."""
    if intent := fields.get("intent"):
        fields = fields | {"intent": intent | {"v": _renamed(intent["v"], names)}}
    return {names.get(name, name): data for name, data in fields.items()}


def _is_same(data: Any, value: Any) -> bool:
    try:
        return bool(data == value)
    except Exception:  # An array compares item by item.
        return False


def _item(kind: str, stored: dict[str, Any]) -> Any:
    fields = _renamed(stored, _FIELDS)
    if fields.get("status") == _RETRYABLE:
        fields["status"] = "retryable"
    if kind in old_formats.KINDS:
        return old_formats.event_of(kind, fields)
    of = _CLASSES[kind]
    if of is events.Nested:
        return of(**fields | {"event": _item(*fields["event"])})
    if of is events.StepFinished:
        return of(
            fields["step_id"], Stored(fields["result"], fields.get("shown")), decode(fields.get("left_out"), _OURS)
        )
    if of is events.PlanMade:
        return of(Plan.model_validate(fields["plan"]))
    return of(
        **{
            name: data if (of, name) in _PLAIN else Stored(data) if (of, name) in _TYPED else decode(data, _OURS)
            for name, data in fields.items()
        }
    )
