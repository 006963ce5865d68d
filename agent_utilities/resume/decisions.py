"""Checks a person's decisions against what is pending."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import ApprovalChanged, Decided, Reopened
from agent_utilities.models.external import Decision, DecisionWithValue
from agent_utilities.models.settings import checked_line
from agent_utilities.models.text import as_text
from agent_utilities.resume.approvals import STATUS_AFTER
from agent_utilities.resume.replay import ReplayState
from agent_utilities.store.codec.values import Stored, encode
from agent_utilities.writes.decisions import choices as write_choices

Decisions = Mapping[str, Decision | DecisionWithValue]

_MOST_REASON_CHARACTERS, _MOST_NAME_BYTES = 2_000, 600


def decided(replay: ReplayState, decisions: Decisions | None, by: str | None) -> list[Decided | Reopened]:
    """Check `decisions`, apply them to `replay`, and return them as the events with which the new run begins."""
    if not isinstance(decisions, Mapping | None):
        raise ConfigurationError(f"decisions must be of type Mapping, not {type(decisions).__name__}.")
    by = None if by is None else checked_line("decided_by", by, _MOST_NAME_BYTES)
    choices = _choices(replay)
    given = [replace(_checked(replay, id, it, choices), by=by) for id, it in (decisions or {}).items()]
    # A decision on an old write is an exception to that on the review which shows it, so it comes after.
    given.sort(key=lambda it: it.id in replay.writes.writes and replay.writes.writes[it.id].state == "done")
    unwatched = [it for it in replay.unwatched_jobs() if it.id not in (decisions or ())]
    events: list[Decided | Reopened] = [*given, *(Reopened(it.path, it.part_of) for it in unwatched)]
    for event in events:
        replay.read(event)
    return events


def with_decision(asked: ApprovalChanged, decision: Any) -> ApprovalChanged:
    """Return an approval or a question as a decision leaves it, or raise `ValueError` for one that will not do."""
    from agent_utilities.models import answers  # Slow to import, and few runs need it.

    match asked.kind, decision:
        case ("approval", "approve") | (_, "refuse"):
            return replace(asked, status=STATUS_AFTER[decision], given=None, problem=None)
        case _, ("refuse", str(reason)):
            if len(reason) > _MOST_REASON_CHARACTERS:
                raise ValueError(f"its reason is over the limit of {_MOST_REASON_CHARACTERS:,} characters")
            given: Any = as_text(reason)
        case "question", ("answer", answer):
            given = answers.checked_answer(answer, asked.json_schema)
        case "approval", ("approve", edit):
            if asked.json_schema is None:
                raise ValueError("only a tool call that needs approval can be edited")
            given = answers.checked_edit(edit, asked.details, asked.json_schema)
        case "question", _:
            raise ValueError(
                f"it must be ('answer', value), 'refuse' or ('refuse', reason), not {decision!r:.200}. "
                "In a command, write answer:VALUE"
            )
        case _:
            raise ValueError(
                f"it must be 'approve' or 'refuse', ('approve', arguments) or ('refuse', reason), not {decision!r:.200}"
            )
    return replace(asked, status=STATUS_AFTER[decision[0]], given=given, problem=None)


def word_of(decision: Any) -> Any:
    """Return a decision without any value that comes with it."""
    return decision[0] if isinstance(decision, tuple | list) and len(decision) == 2 else decision


def _choices(replay: ReplayState) -> dict[str, tuple[Decision, ...]]:
    jobs = [it.id for it in replay.jobs.values() if it.status == "running"]
    approvals = [id for id, it in replay.approvals.items() if it.event.status == "asked"]
    return {
        **dict.fromkeys(jobs, ("skip",)),
        **dict.fromkeys(approvals, ("approve", "refuse")),
        **write_choices(replay.writes),
    }


def _checked(replay: ReplayState, id: str, decision: Any, choices: Mapping[str, tuple[Decision, ...]]) -> Decided:
    if id not in choices:
        pending = [id for id, it in choices.items() if it != ("happened", "resend")]
        known = f"Those that are: {', '.join(pending)}." if pending else "It has none."
        raise ConfigurationError(
            f"{id!r:.200} is not a pending approval, question or ambiguous write of run "
            f"{replay.history.last.row.id!r}. {known}"
        )
    word = word_of(decision)
    if id in replay.approvals and replay.approvals[id].event.status == "asked":
        try:
            return Decided(id, word, value=with_decision(replay.approvals[id].event, decision).given)
        except ValueError as error:
            raise ConfigurationError(f"decisions[{id!r}] is refused: {error}.") from None
    if word not in choices[id] or (word is not decision and word != "happened"):
        options = " or ".join(map(repr, choices[id]))
        raise ConfigurationError(f"decisions[{id!r}] must be {options}, not {decision!r:.200}.")
    answer = None if word is decision else decision[1]
    if not Stored(encode(answer)).is_whole:
        raise ConfigurationError(f"The answer in decisions[{id!r}] cannot be stored. Give plain data or a response.")
    return Decided(id, word, answer)
