"""When this process last found each store away.

After an outage every lease has lapsed, and whoever is back first must not take the others for dead.
"""

import math
import time

from agent_utilities.store.sql.address import Address

SECONDS_TO_COME_BACK = 3
"""How long a live process is given to renew its leases, once the store is back."""

_seen_at: dict[Address, float] = {}


def note(address: Address) -> None:
    """Note that a store has just been out of reach, locked or read-only."""
    _seen_at[address] = time.monotonic()


def is_recent(address: Address) -> bool:
    """Whether a store was away so lately that a lapsed lease does not show that its holder is dead."""
    return time.monotonic() - _seen_at.get(address, -math.inf) < SECONDS_TO_COME_BACK
