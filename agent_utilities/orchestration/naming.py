"""`write` and `once`: a write and a value that keep their meaning by a name, however often their work is done over."""

import asyncio
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agent_utilities.budget.threads import call
from agent_utilities.gateway.caller import Caller, raise_if_cut_off
from agent_utilities.metering.scope import Scope
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.store.encoding.classes import restored
from agent_utilities.store.encoding.identity import bound_to, traits_of
from agent_utilities.store.encoding.values import Stored, encode
from agent_utilities.writes import declared
from agent_utilities.writes.identity import code_of, name_key
from agent_utilities.writes.outgoing import Outgoing
from agent_utilities.writes.tries import Try

_computing: ContextVar[tuple[str, ...]] = ContextVar("agent_utilities_once", default=())


async def write(scope: Scope, name: str, send: Callable[[], Any], lookup: Callable[[str], Any] | None) -> Any:
    caller, writes = scope.caller(), scope.run.session.writes
    key, summary = name_key(name), f"The operation {name!r}"
    outgoing = Outgoing("named", key, summary, restore=lambda kept: restored(kept, send, lookup), name=name)
    work = Try("named", key, name, summary, scope.step_id, scope.run.emit, task=asyncio.current_task())

    async def in_its_work() -> Any:
        with scope.inside(work):
            return await call(send)

    await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.
    with _claiming(caller, name, send):
        if lookup:
            writes.doubts.lookups[name] = lookup
        answer = await declared.make_named(writes, caller, outgoing, work, in_its_work)
    if scope.run.record:
        await scope.run.record.committed()
    return answer


async def once(scope: Scope, name: str, compute: Callable[[], Any]) -> Any:
    async def computed() -> Any:
        token = _computing.set((*_computing.get(), name))
        try:
            value = await call(compute)
        finally:
            _computing.reset(token)
        raise_if_cut_off(scope.within)
        if not Stored(encode(value)).is_whole:
            raise ConfigurationError(
                f"The value of once({name!r}) cannot be stored: this {type(value).__name__} is not plain data. "
                "Return an id, a time, a list or a model of those."
            )
        return copy.deepcopy(value)  # It may be the caller's own list.

    caller = scope.caller()
    raise_if_cut_off(scope.within)
    if name in _computing.get():
        raise ConfigurationError(f"once({name!r}) is called inside its own compute. Give the two values two names.")
    kept = await scope.run.session.writes.once(caller, name, computed)
    await caller.before_acting()  # The caller's own client may be the next to use it.
    try:
        return copy.deepcopy(restored(kept, compute))  # Its work may use it up, as it does a list.
    except ValueError as misfit:
        raise ConfigurationError(f"The value of once({name!r}) cannot be restored, since {misfit}.") from None


@contextmanager
def _claiming(caller: Caller, name: str, send: Callable[[], Any]) -> Iterator[None]:
    """Refuse a name that is taken by a different write: one with other code, or in the same try with other data.

    Calling the sender to see what it sends could send it. Another try may well have other data, such as a new id.
    """
    writes, work = caller.session.writes, caller.tries[-1]
    is_first, code, bound = name not in writes.senders, code_of(send), bound_to(send)
    before = work.senders.get(name, {})
    if writes.senders.setdefault(name, code) != code or any(
        _differ(it, before.get(key, it)) for key, it in bound.items()
    ):
        raise ConfigurationError(
            f"The name {name!r} is used for two different writes, and the second was not sent. "
            "Give each write a name of its own, such as one with its row's id."
        )
    work.senders[name] = bound
    try:
        yield
    finally:
        if is_first and not any(it.may_be_done for it in writes.log.having(name_key(name))):
            del writes.senders[name], work.senders[name]  # It can be corrected and sent again.


def _differ(one: Any, other: Any) -> bool:
    """Whether two values are data, and not the same data."""
    if one is other:
        return False
    first, second = traits_of(one, None), traits_of(other, None)
    return None not in (first, second) and first != second
