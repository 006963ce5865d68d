"""Applies a person's decisions to the write log."""

from dataclasses import replace
from typing import Any

from agent_utilities.models.external import Decision
from agent_utilities.writes.log import Write, WriteLog


def choices(log: WriteLog) -> dict[str, tuple[Decision, ...]]:
    """List what can be decided, by id: each pending write, and each done one, whose answer may no longer stand."""
    done: dict[str, tuple[Decision, ...]] = {
        id: ("happened", "resend") for id, it in log.writes.items() if it.state == "done"
    }
    pending = (id for id, it in log.writes.items() if it.event.status in ("ambiguous", "suspect"))
    return done | dict.fromkeys(pending, ("happened", "resend", "skip"))


def decide(log: WriteLog, write: Write, decision: Decision, given: Any) -> bool:
    """Apply a person's decision to a write, with any answer `given`. Return whether its work has to go back to it."""
    for work in write.owners:
        work.decided.append(write)
    write.given = write.given if given is None else given
    if write.state == "done":
        return _decide_again(log, write, decision) and (decision == "resend" or given is not None)
    write.decision = decision
    log.set_status(write, "done" if decision == "happened" else "failed")
    if write.is_review:
        _decide_review(log, write)
    elif decision != "resend" and _is_all_of_a_named_write(write):
        write.stands_for = write
    return True


def _decide_again(log: WriteLog, write: Write, decision: Decision) -> bool:
    """Let a done write's answer stand, or void it. Return whether the work that had that answer is the latest."""
    is_awaited = write.event.status != "suspect" and write.is_awaited
    if decision != "skip":
        write.decision = decision
    log.set_status(write, "failed" if write.decision == "skip" else "done")
    for work in log.works.values():
        work.waived.discard(write)
    if decision == "resend":
        _void(log, write)
    return not is_awaited


def _decide_review(log: WriteLog, held: Write) -> None:
    """Apply the decision on a held-back write to the old writes that its work had yet to make again."""
    key = held.intent.key
    expected = [log.writes[it.id] for it in held.event.earlier if not it.was_answered and it.id in log.writes]
    is_distinct = not any(it is not held and it.state == "done" and _share_work(it, held) for it in log.having(key))
    if not key:  # Nothing is held: the work had ended without them.
        held.decision = None
        log.set_status(held, "failed")
    elif held.decision == "resend":
        _let_through(log, held, expected)
    elif held.decision == "happened" and expected and expected[0].intent.kind == "named":
        _answer_under_another_name(held, expected[0])
    elif held.decision == "happened" and expected:
        old = expected[0]
        log.set_status(held, "failed")
        old.answer = old.answer if old.intent.kind == held.intent.kind else None
        old.decision, old.given = held.decision, old.given if held.given is None else held.given
        held.stands_for = old if is_distinct else None
        log.place(old, replace(old.intent, key=key, kind=held.intent.kind))
        for work in held.owners if held.event.is_among_equals else ():  # It does start again from its first write.
            work.waived.clear()
    elif is_distinct:
        held.stands_for = held


def _let_through(log: WriteLog, held: Write, expected: list[Write]) -> None:
    """Let a held-back write be sent, as a new one of work that will repeat none of the `expected`."""
    key = held.intent.key
    skipped = [it for it in log.having(key) if it.decision == "skip" and _share_work(it, held)]
    for work in held.owners:
        work.waived.update(expected)
        work.values = {name: it for name, it in work.values.items() if not (expected and it.is_inherited)}
    for old in (*expected, *skipped):
        if old.intent.key == key:
            _void(log, old)


def _answer_under_another_name(held: Write, old: Write) -> None:
    """Give a held-back write the answer of a named one, which keeps its name, since it happens only once."""
    held.answer = old.answer if held.intent.kind == "named" else None
    for work in held.owners:
        work.waived.add(old)


def _is_all_of_a_named_write(write: Write) -> bool:
    return any(it.kind == "named" and [w for w in it.writes if w.state == "done"] == [write] for it in write.owners)


def _void(log: WriteLog, write: Write) -> None:
    for it in (write, *log.parts_of(write.id)):
        if it.state == "done":
            it.state = "void"


def _share_work(one: Write, other: Write) -> bool:
    return not set(one.owners).isdisjoint(other.owners)
