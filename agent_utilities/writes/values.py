"""Hands the values of `once` on to work that is done over.

Reworded work may be about something else, such as the next customer. It is lent the values of the work that it may
replace, and sends nothing new until its writes have shown that it is that work.
"""

from collections.abc import Callable
from dataclasses import replace

from agent_utilities.models.events import ValueKept
from agent_utilities.writes.log import Work, WriteLog
from agent_utilities.writes.pairing import candidates
from agent_utilities.writes.tries import Try

Fits = Callable[[ValueKept], bool]
"""Whether a value that other work computed could be this work's too."""


def find(log: WriteLog, work: Try, name: str, fits: Fits) -> ValueKept | None:
    """Give the value that a try has under `name`, or that it is lent. None means that it has to compute one."""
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


def inherit(log: WriteLog, work: Try, old: Work) -> None:
    """Record the values of `old`, one of whose writes a try has made again, as the try's."""
    own = log.works[work.id].values
    for value in [it for it in old.values.values() if it.name not in own]:
        log.record(replace(value, step_id=work.step_id, work=work.id, is_inherited=True), work.emit)
