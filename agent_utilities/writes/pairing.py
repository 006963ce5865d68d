"""Finds the earlier work that a try does over, and hands that work's `once` values on.

A resume starts work again under its own id. A new step or tool call has a new id, and is paired with old work of its
name by what both were asked. Reworded work may be about something else, such as the next customer. So it only gets
candidates, and is lent their values. It sends nothing new until its writes show which of them it is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from agent_utilities.models.events import ValueKept
from agent_utilities.writes.log import Work, WriteLog
from agent_utilities.writes.tries import Redo, Try


def begin(log: WriteLog, work: Try) -> Work | None:
    """Set `work.redo` to what a try has to retrace. Return the work that it is sure to take the place of, if any."""
    redo = work.redo = Redo()
    own, replaced = log.works.get(work.id), None
    if own:
        redo.maybe_replaces = _candidates_on_record(log, own)
    elif work.kind != "named" and (replaced := _pair(work, redo, replaceable(log, work))):
        own = work.put_on_record(log, replaces=replaced.began.id)
    if own:
        own.is_replaced = False
        log.given_up.pop(own, None)
        redo.successors = own.all_successors()
        redo.decided, redo.waived = list(own.decided), own.waived
        redo.expected = dict.fromkeys(filter(log.has_its_own_answer, own.writes))
        redo.required = {it: None for it in redo.expected if it.is_required}
    elif not redo.maybe_replaces:
        work.redo = None
    return replaced


def candidates(log: WriteLog, work: Try) -> list[Work]:
    """List the other work whose writes a try may be about to make again, less any that has been claimed since."""
    if not (redo := work.redo):
        return []
    unclaimed = set(replaceable(log, work)) if redo.maybe_replaces else ()
    return [*redo.successors, *(it for it in redo.maybe_replaces if it in unclaimed)]


def replaceable(log: WriteLog, work: Try) -> list[Work]:
    """List the work of a try's name that was given up, or that an earlier try at its step left behind."""
    step = work.step
    earlier_steps = [*step.redo.maybe_replaces, *step.redo.successors] if step and step.redo else []
    current = (step and step.parents_inside) or set()
    if step:
        steps = dict.fromkeys([step.id, *(it.began.id for it in earlier_steps)])
        near = [old for id in steps for old in log.by_step.get(id, ())]
    else:  # A run can have many thousands of steps and items, so they are not all looked through.
        near = [old for old in (work.asked.among(log) if work.asked else ()) if old.began.step not in log.works]
    return [
        old
        for old in near
        if not old.is_replaced and old.began.name == work.name and old.kind == work.kind
        if old in log.given_up or (step and current.isdisjoint(old.began.path))
        if old.began.path[-1] not in work.above
        if old.began.id != work.id and not (work.turn and old.began.turn == work.turn)
    ]


def _candidates_on_record(log: WriteLog, own: Work) -> list[Work]:
    """List the candidates that resumed work had when it first began, and what has gone on from them since."""
    before = (log.works[id] for id in own.began.maybe_replaces if id in log.works)
    return list({it: None for old in before for it in (old, *old.all_successors()) if it is not own})


@dataclass(slots=True)
class _Match:
    """The old work that shares one label with a try."""

    label: str
    is_reworded: bool
    old: list[Work]
    heirs: int
    """How many pieces of new work have that label, the try among them."""

    @property
    def is_one_to_one(self) -> bool:
        """Whether exactly one piece of old work and one of new work have the label."""
        return len(self.old) == self.heirs == 1

    def certain(self) -> Work | None:
        """Return the work that was asked the very same, if it is the only such, or a tool call that returned."""
        if self.is_reworded:
            return None
        return next((it for it in self.old if it.result), self.old[0] if self.is_one_to_one else None)


def _pair(work: Try, redo: Redo, old: list[Work]) -> Work | None:
    """Return the old work that a try is sure to replace, and put any that it may replace in `redo`."""
    if not old:
        return None
    matches = _matches(work, old)
    match = next(matches, None)
    if certain := match.certain() if match else None:
        # If that wrote nothing, a try in other words may have written since.
        match = None if certain.has_written else next(matches, None)
    if match:
        redo.maybe_replaces, redo.replaces_one = match.old, len(match.old) <= match.heirs
        redo.is_the_only_heir = work.kind == "function" and match.is_one_to_one and bool(match.label) and not certain

    # What the paired work had only begun to retrace, this try has to finish.
    paired = {*redo.maybe_replaces, certain}
    begun = [it for it in old if it.successors and it not in paired and paired.intersection(it.all_successors())]
    if unfinished := [it for it in begun if it.has_written]:
        redo.maybe_replaces, redo.replaces_one = [*redo.maybe_replaces, *unfinished], False
    return certain


def _matches(work: Try, old: list[Work]) -> Iterator[_Match]:
    """Match a try with old work by each of its labels in turn, the most exact first.

    Old and new work that share a label are taken to be each other's, and are left out of the looser matches.
    """
    assert work.asked, "Only steps and tool calls are paired."
    new, first_reworded = list(work.asked.beside()), 1 if work.kind == "tool" else 2
    for level, label in enumerate(work.asked.labels()):
        if level == first_reworded:
            old = [it for it in old if it.has_written or it.kind == "agent"]
        if alike := [it for it in old if it.began.labels[level] == label]:
            heirs = sum(labels[level] == label for labels in new)
            yield _Match(label, level >= first_reworded, alike, max(heirs, 1))
        shared = {it.began.labels[level] for it in old} & {labels[level] for labels in new}
        old = [it for it in old if it.began.labels[level] not in shared]
        new = [labels for labels in new if labels[level] not in shared]


Fits = Callable[[ValueKept], bool]
"""A test of whether a value that other work computed could be this work's too."""


def find_value(log: WriteLog, work: Try, name: str, fits: Fits) -> ValueKept | None:
    """Return the value that a try has under `name`, or that it is lent. None means that it has to compute one."""
    found = work.put_on_record(log).values.get(name)
    if not (redo := work.redo):
        return found
    others = (it for it in candidates(log, work) if name in it.values and not redo.has_waived(it))
    holders = {it: it.values[name] for it in others}
    is_lent = not found and not redo.drew_on and len({it.computed_by for it in holders.values()}) == 1
    if is_lent:
        found = next(iter(holders.values()))
    if found and (is_lent or found.is_inherited) and not fits(found):
        found = None
    for holder, value in holders.items():
        if not (found and found.computed_by == value.computed_by):
            redo.lacks_values_of[holder] = None
        elif is_lent:
            redo.borrowed_from[holder] = None
    return found


def inherit_values(log: WriteLog, work: Try, old: Work) -> None:
    """Record the values of `old`, one of whose writes a try has made again, as the try's."""
    own = log.works[work.id].values
    for value in [it for it in old.values.values() if it.name not in own]:
        log.record(replace(value, step_id=work.step_id, work=work.id, is_inherited=True), work.emit)
