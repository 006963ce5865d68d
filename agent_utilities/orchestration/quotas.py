"""`set_quota` and `load_quota`."""

from decimal import Decimal

from agent_utilities.budget.threads import call
from agent_utilities.models.quota import Per, Quota, QuotaTerms, checked_tenant
from agent_utilities.store.sql.address import Location, address_of
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.tenants import quotas
from agent_utilities.store.writer import wait_for_endings


async def set_quota(
    tenant: str, *, max_cost_usd: Decimal | float, max_total_tokens: int | None = None, per: Per, store: Location
) -> Quota:
    """Limit what all runs with `tenant=` may use together, in each UTC day or month, or in total.

    It takes the place of the tenant's last quota at once, for runs that are going on too. What was used stays used.
    """
    address, tenant = address_of(store), checked_tenant(tenant)
    terms = QuotaTerms(max_cost_usd=max_cost_usd, max_total_tokens=max_total_tokens, per=per)

    def write() -> Quota:
        with in_transaction(address, "create") as database:
            return quotas.set_terms(database, tenant, terms)

    quota: Quota = await call(write)
    return quota


async def load_quota(tenant: str, *, store: Location) -> Quota:
    """A tenant's limits, with what it has used and holds in the current window."""
    address, tenant = address_of(store), checked_tenant(tenant)

    def read() -> Quota:
        wait_for_endings(address)
        with in_transaction(address, "read") as database:
            return quotas.read(database, tenant)[0]

    quota: Quota = await call(read)
    return quota
