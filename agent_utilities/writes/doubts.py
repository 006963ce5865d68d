"""Finds the ambiguous writes that stop a piece of work, and asks their lookups to settle them (rule 5)."""

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import httpx2

from agent_utilities.budget.threads import call
from agent_utilities.models import events
from agent_utilities.models.errors import AmbiguousWrite, BudgetExceeded, describe
from agent_utilities.models.text import as_text
from agent_utilities.writes import reviews
from agent_utilities.writes.log import Write, WriteLog
from agent_utilities.writes.tries import WriteSite

logger = logging.getLogger("agent_utilities")

_SHOWN_CHARACTERS = 500
_WHAT_TO_RETURN = (
    "Its lookup gave {what}, which settles nothing. Have it return the write's answer, or None if it was not found."
)
_looking_up: ContextVar[tuple[str, ...]] = ContextVar("agent_utilities_lookups", default=())


class Doubts:
    """Stops work at a doubt, a write that may or may not have taken effect, and tries to settle it by its lookup."""

    def __init__(self, log: WriteLog) -> None:
        self.lookups: dict[str, Callable[[str], Any]] = {}
        """The lookups of the named writes that this run has come to, by name."""
        self.reasons: dict[str, str] = {}
        """Why each write of this run is ambiguous, by its id."""
        self._log = log
        self._blocked: set[tuple[str, ...]] = set()

    def stopping(self, caller: WriteSite, key: str = "") -> list[Write]:
        """List the doubts in the caller's work, in its tool within the step, and about a write with this key."""
        if not self._log.in_doubt:
            return []
        here = _bounds([(it.kind, it.id, it.name, it.step.id if it.step else "") for it in caller.tries], key)
        with self._log.lock:
            return [it for it in self._log.in_doubt if here & _bounds_of(it)]

    async def settle(self, caller: WriteSite, key: str = "") -> None:
        """Ask the lookups of the doubts that stop the caller."""
        for write in self.stopping(caller, key):
            if (whole := self._named_around(write)) and write.state == "ambiguous" and not write.is_review:
                await self._look_up(caller, write, whole)

    async def explain(self, caller: WriteSite) -> str | None:
        """Return what to tell a model of a failed call's ambiguous writes, after asking their lookups. None if none."""
        if not (own := [it for it in self.stopping(caller) if caller.tries[-1].id in it.intent.within]):
            return None
        await self.settle(caller)
        write = next((it for it in own if it.state == "ambiguous"), own[0])
        if write.state == "ambiguous":
            return str(self.error_for(write))
        lost = f"{write.event.summary} lost its answer"
        if write.state != "done" or not ((whole := self._named_around(write)) and whole.answer):
            return f"{lost}, and a lookup shows that it did not take effect."
        [found] = whole.answer
        text = found.text if isinstance(found, httpx2.Response) else as_text(found)
        return f"{lost}, but a lookup shows that it took effect: {text[:_SHOWN_CHARACTERS]}"

    def raise_if_stopped(self, caller: WriteSite, key: str = "") -> None:
        """Raise `AmbiguousWrite` if a doubt stops the caller or a write with this key, and record it as blocked."""
        if stopping := self.stopping(caller, key):
            # What catches this has left a write out, so a resume must start it again.
            if caller.path and (place := (*caller.path, *caller.part_of)) not in self._blocked:
                self._blocked.add(place)
                caller.emit(events.Blocked(caller.step_id, caller.path, caller.part_of, None))
            self._show_to_nested_run(caller, stopping[0])
            caller.note_charged(stopping[0].intent.blocks)
            raise self.error_for(stopping[0])

    def error_for(self, write: Write) -> AmbiguousWrite:
        """Return the error for a doubt. A model is told of one that arose in this run, and stops at any other."""
        if write.id not in self.reasons:
            return reviews.unsettled(write)
        return AmbiguousWrite(
            f"{write.event.summary} may or may not have taken effect: {self.reasons[write.id]}. Nothing more is sent "
            f"for this work. Do not repeat it in another form; report it as unconfirmed ({write.id}).",
            write.id,
        )

    def _show_to_nested_run(self, caller: WriteSite, doubt: Write) -> None:
        """Tell a nested run of a doubt outside it, so that it does not replan around the write that was stopped."""
        with self._log.lock:
            step = caller.step
            if step and step.step and doubt.state == "ambiguous" and (step.parent, doubt.id) not in self._blocked:
                self._blocked.add((step.parent, doubt.id))
                caller.emit(doubt.event)

    def _named_around(self, write: Write) -> Write | None:
        """Find the innermost named write with a lookup that `write` is, or is part of."""
        wholes = reversed([*self._log.wholes_of(write), write])
        return next((it for it in wholes if it.intent.kind == "named" and it.event.operation in self.lookups), None)

    async def _look_up(self, caller: WriteSite, write: Write, whole: Write) -> None:
        """Ask the lookup of the named write `whole`, and record what it shows of `write`."""
        name = whole.event.operation or ""
        if name in _looking_up.get():  # The lookup's own calls must not start it again.
            return
        token = _looking_up.set((*_looking_up.get(), name))
        try:
            found = await call(self.lookups[name], name)
            verdict = _verdict(found, name)
        except BudgetExceeded:
            return
        except Exception as error:
            logger.warning("The lookup of %r failed, so it stays ambiguous", name, exc_info=True)
            verdict = describe(error)
        finally:
            _looking_up.reset(token)

        def report(it: Write, **changes: Any) -> None:
            self._log.record(replace(it.event, step_id=caller.step_id, **changes), caller.emit)

        with self._log.lock:
            if write.state != "ambiguous":
                return
            if isinstance(verdict, str):
                report(write, note=_WHAT_TO_RETURN.format(what=verdict))
            elif verdict:
                for it in (it for it in self._log.parts_of(whole.id) if it.event.status in ("ambiguous", "suspect")):
                    report(it, status="done", details=None)
                report(whole, status="done", details=None, answer=found)
            elif not write.event.may_be_running:
                report(write, status="failed", details=None)


def _verdict(found: Any, name: str) -> bool | str:
    """Return whether the lookup found the write, or else a description of what it returned that says neither."""
    if found is None or found is False:
        return False
    if not isinstance(found, httpx2.Response):
        return True if found else repr(found)
    if found.status_code == 404:
        return False
    try:
        is_its_own_url = found.url.path.removesuffix("/").endswith(f"/{name}")
    except RuntimeError:  # It was made by hand.
        is_its_own_url = False
    return (found.status_code == 200 and is_its_own_url) or f"a bare response of status {found.status_code}"


def _bounds_of(write: Write) -> set[object]:
    around = [(it.kind, it.began.id, it.began.name, it.began.step) for it in write.within]
    return _bounds(around, write.intent.key)


def _bounds(around: Sequence[tuple[events.WorkKind, str, str, str]], key: str) -> set[object]:
    """Return all that a doubt here would stop. `around` has each work's kind, id, name and step."""
    works = {id for index, (kind, id, _, _) in enumerate(around, 1) if kind != "agent" or index == len(around)}
    return {*works, *((step, name) for kind, _, name, step in around if kind == "tool"), *filter(None, [key])}
