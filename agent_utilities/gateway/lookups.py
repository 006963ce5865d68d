"""Asks a user's status lookup what became of an ambiguous write."""

import logging
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import httpx2

from agent_utilities.budget.threads import call
from agent_utilities.gateway.actions import Action
from agent_utilities.models.errors import BudgetExceeded

logger = logging.getLogger("agent_utilities")


@dataclass(frozen=True)
class Finding:
    took_effect: bool
    value: Any


async def look_up(owner: Action) -> Finding | None:
    """None if it is still not known."""
    if (lookup := owner.lookup) is None:
        return None
    owner.lookup = None  # The lookup's own calls must not start it again.
    try:
        value = await call(lookup, owner.operation)
        return Finding(_is_a_yes(value), value)
    except BudgetExceeded:
        return None
    except Exception:
        logger.warning("The lookup of %r failed, so it stays ambiguous", owner.operation, exc_info=True)
        return None
    finally:
        owner.lookup = lookup


def _is_a_yes(value: Any) -> bool:
    if isinstance(value, httpx2.Response):
        return value.status_code != 404 and value.raise_for_status().content.strip() not in (b"[]", b"{}", b"null")
    if not value and not isinstance(value, Sized | bool | None):
        raise ValueError(f"{value!r} could be a count or an id. Return None if the write was not found.")
    return bool(value)
