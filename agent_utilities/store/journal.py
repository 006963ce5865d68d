"""A run's journal: what it was asked, then its events, each as one entry of JSON."""

import dataclasses
import math
from collections.abc import Callable
from functools import cache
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
from agent_utilities.store.codec.large import (
    MOST_BYTES,
    MOST_INLINE_BYTES,
    Find,
    LargeValues,
    encoded,
    loads,
    require_storable,
    too_large,
)
from agent_utilities.store.codec.messages import encode_prompt
from agent_utilities.store.codec.snapshots import Snapshot
from agent_utilities.store.codec.values import Classes, Stored, decode, dumps, encode, is_same

LARGE = "value:"
"""The start of the kind of a large value's entry. The rest is its id."""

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
    turns: list[int] | None = None
    """The numbers of the first and the last turn of its conversation that it was shown, in place of `history`."""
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
    lacks_output: bool = False
    """Whether the run's output was too large to store."""

    @classmethod
    def of(cls, result: GraphResult[Any], values: LargeValues) -> "Closing":
        apart = {"output", "draft", "partial_results", "unfinished"}
        dumped = result.model_dump(mode="json", exclude={"plans": True, "results": apart})
        output, large = result.results.output, values.keep(result.results.output)
        dumped["results"]["output"] = large.shown if large else as_json(output)
        dumped["results"]["draft"] = values.shown(result.results.draft)
        return cls(dumped, list(result.results.partial_results), bool(large and large.is_refused))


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


_Encoder = Callable[[LargeValues, Any], Any]


def _as_it_is(_: LargeValues, data: Any) -> Any:
    return data


def _ours(values: LargeValues, value: Any) -> Any:
    """Encode a field of our own. Only its text can be large."""
    if type(value) is str:
        return value if len(value) <= MOST_INLINE_BYTES else values.whole(value)
    return encode(value)


def _for_a_person(values: LargeValues, details: Any) -> Any:
    return values.shown(for_a_person(details))


# What is only ever shown, and what is JSON data already.
_PLAIN: dict[tuple[type, str], _Encoder] = {
    (Opening, "history"): _as_it_is,
    (Opening, "origin"): _as_it_is,
    (events.PlanMade, "plan"): lambda values, plan: values.whole(plan.model_dump()),
    (events.Replied, "messages"): _as_it_is,
    (events.Replied, "reply"): _as_it_is,
    (events.ToolChanged, "answer"): _as_it_is,
    (events.ToolCallStarted, "args"): LargeValues.shown,
    (events.ToolCallEdited, "args"): LargeValues.shown,
    (events.ToolCallEnded, "result"): LargeValues.shown,
    (events.ToolCallEnded, "text"): lambda _, text: text[:_PREVIEW_CHARACTERS],
    (events.WriteChanged, "details"): _for_a_person,
    (events.ApprovalChanged, "details"): _for_a_person,
    (events.ApprovalChanged, "json_schema"): _as_it_is,
    (events.ApprovalChanged, "given"): LargeValues.whole,
    (events.Decided, "value"): LargeValues.whole,
    (events.JobChanged, "last_state"): LargeValues.shown,
    (Closing, "result"): _as_it_is,
}
# `_fields_of` sees to these, which depend on other fields or have others depend on them.
_LEFT_FOR_LATER = {
    (Opening, "prompt"),
    (events.StepFinished, "result"),
    (events.ToolCallEnded, "result"),
    (events.Nested, "event"),
}


def entry_of(item: Item, seconds: float, values: LargeValues | None = None) -> Entry | None:
    """Encode an item as an entry, or return None for an event that neither a resumed run nor a report needs.

    Its large values go to `values`, or else stay in it. An opening that is too large raises `ConfigurationError`.
    """
    if not (kind := _KINDS.get(type(item))):
        return None
    fields = _fields_of(item, values or LargeValues(math.inf))
    entry = Entry(kind, dumps({"us": int(seconds * 1e6), **fields}))
    if isinstance(item, Opening) and item.history and len(entry.data) > MOST_BYTES:
        raise too_large("message_history")
    return entry


def entry_of_large(id: str, snapshot: Snapshot) -> Entry:
    """Encode a large value as an entry of its own. It takes long, so call it in a thread."""
    return Entry(LARGE + id, encoded(snapshot))


def item_of(entry: Entry, find: Find) -> tuple[Item, float | None]:
    """Decode an entry. Return its item, and the seconds since its run began, which format 1 did not keep."""
    fields = loads(entry.data, find)
    microseconds = fields.pop("us", None)
    return cast(Item, _item(entry.kind, fields)), None if microseconds is None else microseconds / 1e6


@cache
def _layout_of(of: type) -> list[tuple[str, str, _Encoder]]:
    """Return for each stored field of a class its name, its name in the store, and its encoder."""
    others: dict[tuple[type, str], _Encoder] = dict.fromkeys(_TYPED, LargeValues.data)
    encoders = others | _PLAIN | dict.fromkeys(_LEFT_FOR_LATER, _as_it_is)
    names = (it.name for it in dataclasses.fields(of) if it.init)
    return [(name, _STORED_FIELDS.get(name, name), encoders.get((of, name), _ours)) for name in names]


def _fields_of(item: Item, values: LargeValues) -> dict[str, Any]:
    of: Any = type(item)
    fields = {stored: encoder(values, getattr(item, name)) for name, stored, encoder in _layout_of(of)}
    match item:
        case events.ToolCallEnded():
            large = values.note_result(item.result, item.text)
            fields["result"] = large.shown if large else as_json(item.result)
        case events.ToolChanged(status="retryable"):
            fields["status"] = _RETRYABLE
        case events.StepFinished() if large := values.keep(item.result):
            fields["result"], fields["shown"] = large.data, large.shown
        case events.StepFinished():
            fields["result"] = encode(item.result)
            if not is_same(fields["result"], item.result):
                fields["shown"] = as_json(item.result)  # Only its class knows how it dumps to JSON.
        case events.Nested():
            fields["event"] = [_KINDS[type(item.event)], _fields_of(item.event, values)]
        case Opening():
            require_storable(item.prompt, "The query")
            fields["prompt"] = encode_prompt(item.prompt, values)
    return _with_intent_renamed(fields, _STORED_FIELDS)


def _with_intent_renamed(fields: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    if intent := fields.get("intent"):
        return fields | {"intent": intent | {"v": _renamed(intent["v"], names)}}
    return fields


def _renamed(fields: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): data for name, data in fields.items()}


def _item(kind: str, stored: dict[str, Any]) -> Any:
    fields = _with_intent_renamed(_renamed(stored, _FIELDS), _FIELDS)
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
