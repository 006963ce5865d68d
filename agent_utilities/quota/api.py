"""The public functions for tenants' quotas: `set_quota`, `adjust_quota` and `load_quota`."""

from decimal import Decimal
from types import EllipsisType

from agent_utilities.budget.threads import call
from agent_utilities.models.settings import checked_tenant
from agent_utilities.quota import sql as quotas
from agent_utilities.quota.terms import Correction, Per, Quota, checked_terms
from agent_utilities.store.sql.address import Location, address_of
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.writer import wait_for_endings


async def set_quota(
    tenant: str,
    *,
    max_cost_usd: Decimal | float | EllipsisType = ...,
    max_total_tokens: int | EllipsisType | None = ...,
    per: Per | EllipsisType = ...,
    store: Location,
) -> Quota:
    """Limit what all runs with `tenant=` may use together, in each UTC day or month, or in total.

    A tenant's first quota needs `max_cost_usd` and `per`. After that a term that is left out stays as it is, and only
    `max_total_tokens=None` lifts that limit. It applies at once, to runs that are going on too. What was used stays
    used.

    The tenant `*` gives the terms with which each new tenant gets a quota of its own, at its first run.
    """
    address, tenant = address_of(store), checked_tenant(tenant, may_be_any=True)
    terms = {"max_cost_usd": max_cost_usd, "max_total_tokens": max_total_tokens, "per": per}
    given = checked_terms({name: value for name, value in terms.items() if value is not ...})
    quota: Quota = await call(quotas.set_terms, address, tenant, given)
    return quota


async def adjust_quota(
    tenant: str, *, cost_usd: Decimal | float = 0, total_tokens: int = 0, reason: str, store: Location
) -> Quota:
    """Add to what a tenant has spent, or give some back with a negative amount.

    The correction is kept in the store with its `reason`. No run's own usage changes.
    """
    address, tenant = address_of(store), checked_tenant(tenant)
    correction = Correction(cost_usd=cost_usd, total_tokens=total_tokens, reason=reason)
    quota: Quota = await call(quotas.adjust, address, tenant, correction)
    return quota


async def load_quota(tenant: str, *, store: Location) -> Quota:
    """Return a tenant's limits, with what it has used and holds in the current window."""
    address, tenant = address_of(store), checked_tenant(tenant, may_be_any=True)

    def read() -> Quota:
        wait_for_endings(address)
        with in_transaction(address, "read") as database:
            return quotas.read(database, tenant)[0]

    quota: Quota = await call(read)
    return quota
