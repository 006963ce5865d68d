"""`write` and `once`: a write and a value that keep their meaning by a name, however often their work is done over."""

import asyncio
import copy
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from agent_utilities.budget.threads import call
from agent_utilities.context import Caller
from agent_utilities.graph.inputs import in_a_thread_if_large
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import ValueKept
from agent_utilities.models.text import digest
from agent_utilities.store.codec.classes import restored
from agent_utilities.store.codec.identity import are_other_data, bound_to, bound_traits, fingerprint_of
from agent_utilities.store.codec.large import require_storable
from agent_utilities.store.codec.values import Stored, encode
from agent_utilities.writes import declared
from agent_utilities.writes.identity import code_of, name_key
from agent_utilities.writes.names import Use
from agent_utilities.writes.tries import Outgoing, Try

_computing: ContextVar[tuple[str, ...]] = ContextVar("agent_utilities_once", default=())


async def write(caller: Caller, name: str, send: Callable[[], Any], lookup: Callable[[str], Any] | None) -> Any:
    """Make the write called `name` by calling `send`, and return its answer: the earlier one, if it is done already.

    If it ends in doubt, `lookup` is asked whether it took effect.
    """
    writes = caller.run.writes
    key, summary = name_key(name), f"The operation {name!r}"
    outgoing = Outgoing("named", key, summary, restore=lambda kept: restored(kept, send, lookup), name=name)
    work = Try("named", key, name, summary, caller.step_id, caller.run.emit)

    async def in_its_work() -> Any:
        with caller.inside(work):
            return await call(send)

    await asyncio.sleep(0)  # A loop that swallows denials must not keep the deadline from firing.
    with writes.names.using(name, Use(caller.tries, code_of(send), bound_to(send)), are_other_data, fingerprint_of):
        if lookup:
            writes.doubts.lookups[name] = lookup
        answer = await declared.make_named(writes, caller, outgoing, work, in_its_work)
    await caller.run.wait_for_commit()
    return answer


async def once(caller: Caller, name: str, compute: Callable[[], Any]) -> Any:
    """Return the value that the caller's work keeps under `name`, calling `compute` only if it has none yet."""

    async def computed() -> Any:
        token = _computing.set((*_computing.get(), name))
        try:
            value = await call(compute)
        finally:
            _computing.reset(token)
        kept = await in_a_thread_if_large(checked_copy, value)
        caller.enclosing.raise_if_cut_off()
        return kept

    def checked_copy(value: Any) -> Any:
        if caller.run.record:  # No write may rest on a value that a resume would not have.
            require_storable(value, f"The value of once({name!r})")
        if not Stored(encode(value)).is_whole:
            raise ConfigurationError(
                f"The value of once({name!r}) cannot be stored: this {type(value).__name__} is not all plain data. "
                "Return an id, a time, a list or a model of those."
            )
        return copy.deepcopy(value)  # It may be the caller's own list.

    def fits(other: ValueKept) -> bool:
        """Whether reworded work can be lent `other`. A value in a write's name would pass that off as this work's."""
        return other.inputs == inputs and not writes.names.has_one_with(str(own_copy(other.value)))

    def own_copy(kept: Any) -> Any:
        try:
            return copy.deepcopy(restored(kept, compute))  # Its work may use it up, as it does a list.
        except ValueError as mismatch:
            raise ConfigurationError(f"The value of once({name!r}) cannot be restored, since {mismatch}.") from None

    writes = caller.run.writes
    inputs = digest(bound_traits({"compute": compute}, caller.run.deps))
    caller.enclosing.raise_if_cut_off()
    if name in _computing.get():
        raise ConfigurationError(f"once({name!r}) is called inside its own compute. Give the two values two names.")
    kept = await writes.once(caller, name, computed, inputs, fits)
    value = await in_a_thread_if_large(own_copy, kept)
    await caller.before_acting()  # The caller's own client may be the next to use it.
    return value
