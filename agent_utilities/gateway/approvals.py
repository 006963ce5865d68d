"""Asks a person for an approval or for an answer."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any, Literal

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agent_utilities.budget.deadline import cancel_and_wait
from agent_utilities.budget.threads import call
from agent_utilities.context import Caller
from agent_utilities.models.errors import ApprovalRefused, AwaitsApproval, ConfigurationError
from agent_utilities.models.events import ApprovalChanged
from agent_utilities.models.external import ApprovalRequest, Question, Requester
from agent_utilities.models.printing import one_line
from agent_utilities.models.settings import MOST_PROBLEMS, reason_of
from agent_utilities.models.text import digest, for_a_person
from agent_utilities.resume.approvals import EarlierApproval
from agent_utilities.resume.decisions import with_decision
from agent_utilities.writes.tries import Try

logger = logging.getLogger("agent_utilities")

Validate = Callable[[Any], Awaitable[Any]]
"""A function that returns what a person gave with its types, or raises `ValueError` to have them asked again."""


async def ask(
    caller: Caller,
    summary: str,
    target: str,
    *,
    cost: Decimal | None,
    details: Any = None,
    covers: Literal["call", "next write", "once"] = "call",
) -> str:
    """Ask for approval, and return the approval's id on a yes that came in time.

    Raise `ApprovalRefused` on a no, and `AwaitsApproval` if nobody decides. A yes covers the one call that is waiting
    for it. When that call starts again in a resumed run, the yes holds by its `covers`.
    """
    asking = _Asking(caller, one_line(summary), details, one_line(target), cost)
    earlier = await asking.begin(only_unused=covers == "once")
    if earlier and earlier.covered and covers == "next write":
        earlier.ask_again = partial(ask, caller, summary, target, cost=cost, details=details, covers="once")
    await asking.conclude()
    return asking.event.id


async def ask_about_call(
    caller: Caller, tool: str, arguments: Any, *, cost: Decimal | None, schema: Any, validate: Validate
) -> dict[str, Any] | None:
    """Ask for approval of a tool call, as `ask` does. Return its arguments if the person has edited them."""
    summary = one_line(f"Call the tool {tool!r}")
    asking = _Asking(caller, summary, arguments, one_line(tool), cost, json_schema=schema, is_of_a_call=True)
    await asking.begin()
    edited: dict[str, Any] | None = await asking.conclude(validate)
    return edited


async def ask_question(caller: Caller, text: str, answer_type: Any) -> Any:
    """Return a person's answer, as an `answer_type`. Raise as `ask` does if they refuse, or have yet to answer."""
    try:
        adapter = TypeAdapter(answer_type)
        schema = adapter.json_schema()
    except PydanticUserError:
        raise ConfigurationError(f"answer_type must be a type with a JSON Schema, not {answer_type!r}.") from None

    async def validate(answer: Any) -> Any:
        return adapter.validate_json(json.dumps(answer))

    asking = _Asking(caller, text, None, kind="question", json_schema=schema)
    await asking.begin()
    return await asking.conclude(validate)


async def ask_for_result(caller: Caller, tool: str, arguments: Any, metadata: Any) -> Any:
    """Return the result that a person gives for a deferred tool call. Raise as `ask_question` does."""
    text = f"What is the result of the call to the tool {tool!r}?"
    asking = _Asking(caller, text, arguments, kind="question", json_schema={}, is_of_a_call=True)
    asking.event.details = {"tool": tool, "args": arguments, "metadata": metadata}  # The metadata can differ each time.
    await asking.begin()
    return await asking.conclude()


class _Asking:
    """One approval or question, from when its caller comes to it until it is decided or left pending."""

    def __init__(
        self, caller: Caller, summary: str, details: Any, target: str = "", cost: Decimal | None = None, **more: Any
    ) -> None:
        self._caller, self._target, self._cost = caller, target, cost
        self.event = event = ApprovalChanged(
            caller.step_id, "", "asked", summary, details, "", caller.path, caller.part_of, **more
        )
        asked = [caller.step_id, summary, target, cost, details, caller.operation]
        event.question = digest([*asked, event.json_schema] if event.kind == "question" else asked)

    @property
    def _key(self) -> str:
        """The question, with the calls that ask it. Two with other arguments can use the same words."""
        calls = [it.asked.labels()[0] for it in self._caller.tries if it.kind == "tool" and it.asked]
        return digest([self.event.question, calls])

    async def begin(self, *, only_unused: bool = False) -> EarlierApproval | None:
        """Raise if the work may not go on. Return the same approval of an earlier run, and take on its decision."""
        caller, event, memory = self._caller, self.event, self._caller.run.session.memory
        await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.
        await caller.run.wait_for_readers("call", caller)
        with caller.reporting_denial("approval"):
            caller.raise_if_over()
        # The same question that was left open before keeps its id, so that an answer now closes it.
        if earlier := caller.run.replay.approvals.take(event.question, caller.path, only_unused=only_unused):
            was = earlier.event
            self.event = replace(event, id=was.id, status=was.status, given=was.given, problem=was.problem)
        else:
            event.id = memory.undecided.pop(self._key, "") or f"{event.kind}-{next(memory.approval_numbers)}"
        return earlier

    async def conclude(self, validate: Validate | None = None) -> Any:
        """Wait for a decision unless there is one, and return any answer or edit that came with a yes."""
        caller, value = self._caller, None
        while True:
            while self.event.status == "asked":
                await self._wait_for_decision()
            status, value = self.event.status, self.event.given
            has_value = status == "answered" or (status == "approved" and value is not None)
            try:
                value = await validate(value) if validate and has_value else value
                break
            except ValueError as error:
                self.event = replace(self.event, status="asked", given=None, problem=_described(error))
        caller.emit(self.event)
        if status == "refused":
            raise _refusal(self.event)
        for work in caller.tries:
            work.approvals_granted += 1
        await caller.before_acting()
        return value

    async def _wait_for_decision(self) -> None:
        caller, asked = self._caller, self.event
        caller.emit(asked)
        try:
            with _waiting(caller.tries):
                consult = self._consulting()
                decision = await caller.run.portal.run(_decision(consult, asked.id, caller)) if consult else None
            caller.raise_if_over()
            if decision is None:
                raise self._left_pending()
            try:
                self.event = with_decision(asked, decision)
            except ValueError as error:
                if asked.kind == "question":  # The person at the terminal can try again.
                    self.event = replace(asked, problem=str(error))
                    return
                logger.error("The approver's decision on %s will not do, so that stays pending: %s", asked.id, error)
                raise self._left_pending() from None
        except BaseException:
            caller.run.session.memory.undecided[self._key] = asked.id
            raise

    def _consulting(self) -> Callable[[], Awaitable[Any]] | None:
        """Return a function that puts it to whoever can decide now, or None if nobody can."""
        event, run = self.event, self._caller.run
        if event.kind == "question":
            question = Question(
                id=event.id,
                step_id=event.step_id,
                text=event.summary,
                json_schema=event.json_schema,
                details=event.details,
                problem=event.problem,
            )
            return partial(run.session.person.answer, question) if run.session.person else None
        if run.session.approver is None or event.problem:  # It would only give the same edit again.
            return None
        request = ApprovalRequest(
            id=event.id,
            summary=event.summary,
            target=self._target,
            cost=self._cost,
            usage=run.ledger.usage(),
            requester=Requester(run.id, event.step_id, os.getpid()),
            details=for_a_person(event.details),
        )
        return partial(call, run.session.approver, request)

    def _left_pending(self) -> AwaitsApproval:
        event = self.event
        if event.kind == "question":
            return AwaitsApproval(f"Nobody has answered this yet ({event.id}): {event.summary}")
        other = self._caller.run.replay.approvals.passed_over(event.summary, event.path)
        changed = f" The call has changed since {other} was approved." if other else ""
        return AwaitsApproval(
            f"This needs approval, and nobody has decided on it ({event.id}): {event.summary}{changed}"
        )


def _refusal(event: ApprovalChanged) -> ApprovalRefused:
    if event.kind == "question":
        refused, advice = f"The person refused to answer this: {event.summary}", "Do not ask it again."
    else:
        refused, advice = f"The approver refused this: {event.summary}.", "Do not try it in another form."
    return ApprovalRefused(f"{refused} Their reason: {event.given}" if event.given else f"{refused} {advice}")


def _described(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problems = ((".".join(map(str, it["loc"])), reason_of(it)) for it in error.errors()[:MOST_PROBLEMS])
    return "; ".join(f"{place}: {reason}" if place else reason for place, reason in problems)


@contextmanager
def _waiting(tries: Sequence[Try]) -> Iterator[None]:
    """Mark the tries as waiting for a person during the block, and note a cancellation that ends the wait."""
    for work in tries:
        work.approvals_awaited += 1
    try:
        yield
    except asyncio.CancelledError as cancellation:
        for work in tries:
            work.cancelled_wait = cancellation
        raise
    finally:
        for work in tries:
            work.approvals_awaited -= 1


async def _decision(consult: Callable[[], Awaitable[Any]], id: str, caller: Caller) -> Any:
    """Return the decision of whoever is consulted. None if there is none, or the run stops first."""
    answer, stop = asyncio.ensure_future(consult()), asyncio.create_task(caller.ledger.pause(None))
    try:
        await asyncio.wait([answer, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait([stop, answer], grace_seconds=0)
    if not answer.done() or answer.cancelled():
        return None
    if error := answer.exception():
        logger.error("The approver failed, so %s stays pending", id, exc_info=error)
        return None
    if isinstance(decision := answer.result(), bool):
        return "approve" if decision else "refuse"
    if not isinstance(decision, tuple | None):  # "no" is truthy.
        logger.error("The approver must return True, False, None or a pair, not %r. %s stays pending", decision, id)
        return None
    return decision
