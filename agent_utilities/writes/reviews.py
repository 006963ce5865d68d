"""Holds a write back for a person, and words what they are told."""

from collections.abc import Iterable, Sequence
from typing import Literal

from agent_utilities.models.errors import UnsettledWrite
from agent_utilities.models.external import EarlierWrite
from agent_utilities.models.text import for_a_person
from agent_utilities.writes.log import Write, WriteLog
from agent_utilities.writes.tries import Outgoing, WriteSite

Reason = Literal["another first", "ended without", "equal", "no answer", "other values"]

_MOST_NAMED = 5
_READ_SCOPE = "a read scope for a POST that only asks"
_REASONS: dict[Reason, str] = {
    "another first": (
        "its work is being done over, and has not made {old} again. "
        'If this is that write in another form, decide "happened". If the work will not repeat it, decide "resend". '
        'If it will, after this one, decide "resend", and "happened" on each old write. '
        f"To avoid this, use `once` for ids and times, `write` for work that skips what is done, or {_READ_SCOPE}."
    ),
    "ended without": (
        "it was done over, and ended without making {old} again. Any decision lets it end so. "
        f"To avoid this, use `write` for work that skips what is done, or {_READ_SCOPE}."
    ),
    "equal": (
        "its work is being done over, and it is not known whether this repeats the equal {old}. "
        'If the work starts again from its first write, decide "happened". If it goes on after those, decide "resend". '
        f"To avoid this, name each with `write`, or use {_READ_SCOPE}."
    ),
    "other values": (
        "its work was reworded, and has other `once` values than the work that made {old}. "
        'If this is that write in another form, decide "happened". If it is new, decide "resend". '
        "To avoid this, name each `once` and each `write` by what the work is about, and keep `ctx` out of `compute`."
    ),
    "no answer": (
        "it was done before, as {old}, but its answer cannot be given, since {fault}. "
        "To avoid this, make it in a `write` whose sender returns plain data."
    ),
}
FAILED_AGAIN = (
    'If that answer was a failure or is stale, decide "resend". To avoid this, give each attempt that is answered with '
    f"a failure a `write` name of its own, or use {_READ_SCOPE}."
)
LOOKED_UP = "The lookup of its `write` has not found it, which proves nothing while it may still be under way."


def how_to_avoid_doubt(*, is_named: bool, is_declared: bool) -> str:
    """Return the advice that a person gets with an ambiguous write."""
    remedy = "give its `write` a lookup" if is_named else "give it to `write` with a lookup"
    other = "have your own code raise NotWritten when nothing took effect" if is_declared else f"use {_READ_SCOPE}"
    return f"To avoid this, {remedy}, or {other}."


def hold_back(
    log: WriteLog, caller: WriteSite, outgoing: Outgoing, reason: Reason, expected: Sequence[Write], fault: object = ""
) -> UnsettledWrite:
    """Open a review of `outgoing`, against the old writes that were `expected`. Return the error to raise."""
    answered = {it: None for work in caller.tries if work.redo for it in work.redo.answered if it not in expected}
    old = expected or [it for it in answered if it.intent.key == outgoing.key] or list(answered)
    note = _REASONS[reason].format(old=_listed(old), fault=fault)
    if answered:
        note += f' It was answered from the record for {_listed(answered)}; "resend" those too if they do not stand.'
    earlier = [
        EarlierWrite(it.id, it.event.summary, for_a_person(it.details), it in answered) for it in (*expected, *answered)
    ]
    outgoing.id = log.new_id()
    event = outgoing.changed(caller, "ambiguous", intent=outgoing.intent(caller), note=note, earlier=earlier)
    event.is_among_equals = reason == "equal"
    log.record(event, caller.emit)
    return unsettled(log.writes[event.id])


def unsettled(write: Write) -> UnsettledWrite:
    """Return the error that says a person has to decide on `write`."""
    why = "was held back" if write.is_review else "may or may not have taken effect"
    return UnsettledWrite(f"{write.event.summary} {why}. A person has to decide on it ({write.id}).", write.id)


def _listed(writes: Iterable[Write]) -> str:
    named = [f"{it.id} ({it.event.summary})" for it in writes]
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    return ", ".join(named[:_MOST_NAMED]) + more
