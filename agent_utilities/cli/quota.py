"""The commands that set and show tenants' quotas."""

from typing import Annotated, Literal

import typer

from agent_utilities.cli.common import MISUSE, AsJson, Store, fail, misuse, store_address
from agent_utilities.models.errors import NoStore

app = typer.Typer(no_args_is_help=True, help="Set and show what a tenant's runs may use together.")


@app.command("set")
def set_quota(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", show_default=False)],
    *,
    max_cost_usd: Annotated[str, typer.Option(metavar="USD", help="Money, for models and spend blocks.")],
    max_total_tokens: Annotated[str | None, typer.Option(metavar="N", help="By default there is no limit.")] = None,
    per: Annotated[Literal["day", "month", "total"], typer.Option(help="Days and months are in UTC.")],
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Set a tenant's quota, in place of its last. What it has used stays used."""
    from agent_utilities.cli import listings
    from agent_utilities.cli.caps import naming_flags
    from agent_utilities.models.quota import QuotaTerms, checked_tenant
    from agent_utilities.store.sql.opening import in_transaction
    from agent_utilities.store.tenants import quotas

    tokens = None if (max_total_tokens or "none").strip().lower() in ("none", "null") else max_total_tokens
    given = {"max_cost_usd": max_cost_usd.strip(), "max_total_tokens": tokens, "per": per}
    with misuse():
        with naming_flags(given):
            tenant, terms = checked_tenant(tenant), QuotaTerms(**given)
        with in_transaction(store_address(store), "create") as database:
            quota = quotas.set_terms(database, tenant, terms)
    listings.print_quotas([quota], as_json=as_json)


@app.command()
def show(
    tenant: Annotated[str | None, typer.Argument(metavar="[TENANT]", help="By default, all.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show quotas, with what is spent and held in the current window."""
    from agent_utilities.cli import listings
    from agent_utilities.models.quota import checked_tenant
    from agent_utilities.store.sql.opening import in_transaction
    from agent_utilities.store.tenants import quotas

    with misuse():
        try:
            with in_transaction(address := store_address(store), "read") as database:
                found = quotas.read(database, None if tenant is None else checked_tenant(tenant))
        except NoStore:
            fail(f"No quota has been set in {address} yet. For another store, give --store.", MISUSE)
    listings.print_quotas(found, as_json=as_json)
