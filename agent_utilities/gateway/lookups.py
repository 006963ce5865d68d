"""Asks a user's status lookup what became of an ambiguous write."""

import logging
from collections.abc import Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2

from agent_utilities.budget.threads import call
from agent_utilities.gateway.actions import Action
from agent_utilities.models.errors import BudgetExceeded

logger = logging.getLogger("agent_utilities")

_looking_up: ContextVar[tuple[Action, ...]] = ContextVar("agent_utilities_lookups", default=())
_ENVELOPES = ("data", "items", "results", "records", "value", "hits")


@dataclass(frozen=True)
class Finding:
    took_effect: bool
    value: Any


async def look_up(owner: Action) -> Finding | None:
    """None if it is still not known."""
    if owner.lookup is None or owner in _looking_up.get():  # The lookup's own calls must not start it again.
        return None
    token = _looking_up.set((*_looking_up.get(), owner))
    try:
        value = await call(owner.lookup, owner.operation)
        return Finding(_is_a_yes(value), value)
    except BudgetExceeded:
        return None
    except Exception:
        logger.warning("The lookup of %r failed, so it stays ambiguous", owner.operation, exc_info=True)
        return None
    finally:
        _looking_up.reset(token)


def _is_a_yes(value: Any) -> bool:
    if isinstance(value, httpx2.Response):
        return value.status_code != 404 and not _is_empty(value.raise_for_status())
    if not value and not isinstance(value, Sized | bool | None):
        raise ValueError(f"{value!r} could be a count or an id. Return None if the write was not found.")
    return bool(value)


def _is_empty(response: httpx2.Response) -> bool:
    """As a search that found nothing is, bare or in an envelope."""
    try:
        body = response.json()
    except ValueError:
        return False
    is_bare_envelope = isinstance(body, dict) and "id" not in body and any(body.get(key) == [] for key in _ENVELOPES)
    return not body or is_bare_envelope
