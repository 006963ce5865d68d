"""A run's state, and the cutting of payloads that are too large for a prompt."""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from agent_utilities.budget.ledger import Ledger
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.graph.endings import Failure, Objection, Output, Setback
from agent_utilities.graph.items import Items, describe_items
from agent_utilities.models.events import Emit, StepFinished
from agent_utilities.models.nodes import Node
from agent_utilities.models.plan import Plan, Step, StepContext
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import byte_length, likely_tokens
from agent_utilities.models.usage import Usage

PAGING_TOOL = "read_cut_text"
MARKER_BYTES = 200
_MOST_WRITES_OF_ITEMS_TOLD = 20


class SideEffects(Protocol):
    """What the run has done outside, as far as the loop needs to know."""

    def needs_review(self, step_id: str | None = None) -> bool:
        """Whether the step, or with None the whole run, has left a write, an approval or a callback pending."""

    def approvals_awaited(self) -> int:
        """Return how many approvals are undecided."""

    def writes_of(self, step_id: str) -> list[str]:
        """Return a summary of each write that the step or the item has done."""


@dataclass
class Resumed:
    """What a resumed run takes over from the one before, besides its results. A new plan ends all of it."""

    has_plan: bool = False
    """Whether a plan was restored, so that the dispatcher's turn comes first, not the planner's."""
    nodes: dict[str, str] = field(default_factory=dict)
    """The node ids of the steps and roles that go on where they were."""
    role_outputs: dict[str, Any] = field(default_factory=dict)
    """The outputs that roles had returned, which are used in place of asking again."""
    reopened: list[Step] = field(default_factory=list)
    """Steps that had finished and are to run again, whichever plan they were in."""
    of_earlier_plans: set[str] = field(default_factory=set)
    """The ids of those among them that an earlier plan had run."""
    unstored: set[str] = field(default_factory=set)
    """The steps whose results, or those of their items, could not be stored whole."""
    spared: set[str] = field(default_factory=set)
    """Optional steps that the run went on without."""
    failures: dict[str, Failure] = field(default_factory=dict)
    """The failures of this very run on other workers. Nobody has asked for those to be tried again."""
    retries: dict[str, int] = field(default_factory=dict)
    """How many retries each step has used on other workers."""

    def forget(self, roles: Iterable[str]) -> None:
        """Drop the progress of these roles, since they had not seen a result that there is now."""
        if self.nodes:
            self.role_outputs.clear()
            for role in roles:
                self.nodes.pop(role, None)


@dataclass
class GraphState:
    """All that the loop knows about one run of a graph."""

    graph: AgentGraph[Any, Any]
    request: StepContext[Any]
    """The caller's query, history and deps, from which each worker's context is made."""
    ledger: Ledger
    """The run's cost governor."""
    emit: Emit
    outside: SideEffects
    node: Node | None
    """The run's node; None with no store."""

    plan: Plan = field(default_factory=lambda: Plan(steps=[]))
    plans: list[Plan] = field(default_factory=list)
    """Each plan so far, those of earlier runs too."""
    finished: dict[str, Step] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    items: dict[str, Items] = field(default_factory=dict)
    """The items of each mapped step that has begun."""
    failures: dict[str | None, Failure] = field(default_factory=dict)
    """The failures of the current plan's steps, optional ones too, and of roles that have not succeeded since."""
    failed_optional: set[str] = field(default_factory=set)
    """The steps among those that the run goes on without."""
    step_ledgers: list[tuple[str, Ledger]] = field(default_factory=list)
    """An id and a ledger for each time that a step or a role was started."""
    step_stops: list[Stop] = field(default_factory=list)
    """The stops of specialists' own budgets."""
    spared: dict[str, Step] = field(default_factory=dict)
    """The optional steps and items among those, which the run goes on without. An item has its step."""
    used_before: Callable[[], Iterable[Mapping[str, Usage]]] = tuple
    """Returns what each step used in each earlier run of the chain, and on earlier workers."""
    consulted: set[str] = field(default_factory=set)
    """The roles that have had a turn."""
    draft: Output | None = None
    is_answered: bool = False
    """Whether the loop came to its end, so that the draft is the answer."""
    objection: Objection | None = None
    rejected: set[str] = field(default_factory=set)
    """The steps that had finished when the verifier last objected."""
    set_aside: set[str] = field(default_factory=set)
    """The steps that had finished, and that a planner could repeat since their results were rejected or lost."""
    wrapped_up: Output | None = None
    replans: int = 0
    ended_by: Setback | None = None
    resumed: Resumed = field(default_factory=Resumed)
    can_be_taken_over: bool = False
    """Whether it is part of a submitted run, so that the next worker has to know of its failures."""
    logs_failures: bool = True
    counted_starts: Container[str] = ()
    """The nodes of the steps that had started on another worker, and are not counted again."""

    @property
    def stop(self) -> Stop | None:
        """The stop that came first, of the run's budget or of a specialist's."""
        stops = [*self.step_stops, self.ledger.stop]
        return min(filter(None, stops), key=lambda stop: stop.at, default=None)

    @property
    def unspared_stop(self) -> Stop | None:
        """The first stop that the run cannot go on from."""
        stops = [*(it for it in self.step_stops if it.step_id not in self.spared), self.ledger.stop]
        return min(filter(None, stops), key=lambda stop: stop.at, default=None)

    @property
    def out_of_budget(self) -> list[str]:
        """The ids of the spared steps and items that have no result."""
        missing = self.left_out_of(it.id for it in self.spared.values())
        return [id for id in self.spared if id in missing]

    @property
    def left_out(self) -> dict[str, str]:
        """Why each optional step or item that the run goes on without has no result, by its id."""
        failed = [id for id in self.failures if id and id in self.failed_optional]
        return self.left_out_of([*failed, *(it.id for it in self.spared.values()), *self._mapped_results()])

    def left_out_of(self, step_ids: Iterable[str]) -> dict[str, str]:
        """Return why each of these steps that has no result is missing, and likewise for the items of the others."""
        reasons: dict[str, str] = {}
        for id in dict.fromkeys(step_ids):
            if id not in self.results:
                reasons[id] = str(self.failures.get(id) or f"Step {id!r} ran out of budget.")
            elif id in self.items:
                reasons |= self.items[id].left_out
        return reasons

    def gaps_in(self, step_ids: Iterable[str]) -> Iterator[str]:
        """Say which items are missing from the results of these finished steps."""
        for id in step_ids:
            if id in self.items and (missing := self.items[id].left_out):
                yield f"These items were left out, and are null in the list of step {id!r}: {describe_items(missing)}"

    def root_of(self, id: str) -> str:
        """Return the id of the list from which a chain of finished mapped steps began, or `id` if it is of none."""
        while id in self.finished and (over := self.finished[id].over):
            id = over
        return id

    def chain_of(self, id: str) -> Iterator[Items]:
        """Yield the items of a mapped step, and those of each mapped step that its list came through."""
        while items := self.items.get(id):
            yield items
            id = items.step.over or ""

    def note_result(self, id: str, result: Any) -> None:
        """Announce the result of a step or an item. What the roles had done so far is stale, since they lacked it."""
        self.resumed.forget(self.graph.roles)
        self.emit(
            StepFinished(id, result, self.items[id].left_out if id in self.items and id in self.results else None)
        )

    def _mapped_results(self) -> list[str]:
        return [id for id in self.items if id in self.results]

    @property
    def has_an_answer_despite_stops(self) -> bool:
        """Whether the answer was written in full, and every stop was that of a step which could be spared."""
        return self.is_answered and bool(self.spared) and not (self.unspared_stop or self.ledger.fault)

    def used_by_step(self) -> dict[str, Usage]:
        """Return what each step and role has used, over all its starts and the whole chain."""
        used: dict[str, Usage] = {}
        here = ((id, ledger.usage(only_here=True)) for id, ledger in self.step_ledgers)
        for id, usage in (*(it for run in self.used_before() for it in run.items()), *here):
            used[id] = used[id] + usage if id in used else usage
        return used

    @property
    def to_be_done_over(self) -> list[str]:
        """The steps that a new plan may repeat: those that failed, were left out, or were set aside."""
        ids = [*filter(None, self.failures), *self.out_of_budget, *sorted(self.rejected | self.set_aside)]
        return list(dict.fromkeys(ids))

    @property
    def feedback(self) -> str | None:
        """What the roles are told went wrong: the objection, the failures, and the writes that must not be repeated."""
        spared = (
            f"Step {it!r} ran out of budget, and is left out." for it in self.out_of_budget if self.spared[it].id == it
        )
        notes = [self.objection, *self.failures.values(), *spared, *self.gaps_in(self._mapped_results())]
        return "\n".join(map(str, filter(None, [*notes, *self.done_writes(self.to_be_done_over)]))) or None

    def done_writes(self, step_ids: Sequence[str]) -> Iterator[str]:
        """Say which writes these steps have done."""
        for id in step_ids:
            writes = self.outside.writes_of(id)
            if id in self.items:
                writes = [
                    it for item, _ in self.items[id].starts(finished_too=True) for it in self.outside.writes_of(item)
                ]
                if (more := len(writes) - _MOST_WRITES_OF_ITEMS_TOLD) > 0:
                    writes[_MOST_WRITES_OF_ITEMS_TOLD:] = [f"and {more:,} more"]
            if writes:
                yield f"Step {id!r} did this, which must not be done twice: {'; '.join(writes)}."


class Payloads:
    """Cuts the texts that one agent is shown, and keeps them whole so that it can page through the rest."""

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes = max_bytes
        self._whole: dict[str, bytes] = {}
        self._inputs: dict[str, tuple[str, int]] = {}
        """The key of each input that was cut, and how many of its bytes are shown, by its name."""
        self._pages: dict[str, list[tuple[int, int]]] = {}
        """Where each page that was read begins and ends, by key."""
        self._unsent: list[tuple[str, int, int]] = []

    @property
    def has_cuts(self) -> bool:
        return bool(self._whole)

    def cut(self, text: str, allowed_bytes: int | None = None, name: str | None = None) -> str:
        """Return `text`, or only its start and a marker if it is over `allowed_bytes`, or else over `max_bytes`.

        A text with a `name` is an input, of which `unread` keeps account.
        """
        if self.max_bytes is None:
            return text
        allowed = self.max_bytes if allowed_bytes is None else allowed_bytes
        if byte_length(text) <= max(allowed, min(MARKER_BYTES, self.max_bytes)):
            return text
        data = text.encode(errors="backslashreplace")
        key = hashlib.sha256(data).hexdigest()[:10]
        self._whole[key] = data
        end = self._end_of(key, 0, _less_marker(allowed))
        if name is not None:
            self._inputs[name] = key, end
        return self._excerpt(key, 0, end)

    def share(self, texts: Sequence[str], room_tokens: int | None, names: Sequence[str | None] = ()) -> list[str]:
        """Cut `texts` to fit the room together. Short ones stay whole, and leave what they spare to the rest."""
        names = names or [None] * len(texts)
        cut = [self.cut(text, None, name) for text, name in zip(texts, names, strict=True)]
        if room_tokens is None:
            return cut
        sizes = [likely_tokens(text) for text in cut]
        for done, index in enumerate(sorted(range(len(texts)), key=sizes.__getitem__)):
            fair = max(room_tokens, 0) // (len(texts) - done)
            if sizes[index] > fair:
                cut[index] = self.cut(texts[index], byte_length(cut[index]) * fair // sizes[index], names[index])
            room_tokens -= min(sizes[index], fair)
        return cut

    def page(self, key: str, offset: int) -> str | None:
        """Return a page of a cut text from byte `offset`, or None if `key` is unknown or `offset` is outside it."""
        if self.max_bytes is None or not 0 <= offset < len(self._whole.get(key, b"")):
            return None
        end = self._end_of(key, offset, max(_less_marker(self.max_bytes), 4))
        self._unsent.append((key, offset, end))
        return self._excerpt(key, offset, end)

    def note_reply(self) -> None:
        """Count the pages so far as read, since the model has answered a request that had them."""
        while self._unsent:
            key, start, end = self._unsent.pop()
            self._pages.setdefault(key, []).append((start, end))

    def markers(self) -> dict[str, str]:
        """Return the marker of each input that was cut, by its name."""
        return {name: self._excerpt(key, end, end).strip() for name, (key, end) in self._inputs.items()}

    def unread(self) -> Iterator[tuple[str, int, int]]:
        """Yield the name of each input that was cut, its bytes, and how many were neither shown nor paged to."""
        for name, (key, reached) in self._inputs.items():
            size, skipped = len(self._whole[key]), 0
            for start, end in sorted(self._pages.get(key, ())):
                skipped, reached = skipped + max(start - reached, 0), max(reached, end)
            yield name, size, skipped + size - reached

    def _end_of(self, key: str, start: int, length: int) -> int:
        data = self._whole[key]
        end = min(start + length, len(data))
        while start < end < len(data) and data[end] & 0xC0 == 0x80:  # Inside a character.
            end -= 1
        return end

    def _excerpt(self, key: str, start: int, end: int) -> str:
        data = self._whole[key]
        text = data[start:end].decode(errors="ignore")
        if end == len(data):
            return text
        return f'{text}\n[Truncated at byte {end} of {len(data)}. For more: {PAGING_TOOL}(key="{key}", offset={end})]'


def _less_marker(size: int) -> int:
    return max(size - MARKER_BYTES, size // 2)
