"""The commands that set, adjust and show tenants' quotas."""

from typing import Annotated, Literal

import typer

from agent_utilities.cli.common import MISUSE, AsJson, Store, fail, misuse, store_address
from agent_utilities.models.errors import NoStore

app = typer.Typer(no_args_is_help=True, help="Set, adjust and show what a tenant's runs may use together.")


@app.command("set")
def set_quota(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="Or '*', for each new one.", show_default=False)],
    *,
    max_cost_usd: Annotated[str | None, typer.Option(metavar="USD", help="Money, for models and spend blocks.")] = None,
    max_total_tokens: Annotated[str | None, typer.Option(metavar="N", help="Tokens; none for no limit.")] = None,
    per: Annotated[Literal["day", "month", "total"] | None, typer.Option(help="Days and months are in UTC.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Set a tenant's quota. Its first needs --max-cost-usd and --per; after that, what is left out stays as it is."""
    from agent_utilities.cli import listings
    from agent_utilities.cli.caps import naming_flags
    from agent_utilities.models.settings import checked_tenant
    from agent_utilities.quota import sql as quotas
    from agent_utilities.quota.terms import checked_terms

    flags = {"max_cost_usd": max_cost_usd, "max_total_tokens": max_total_tokens, "per": per}
    given: dict[str, str | None] = {name: text.strip() for name, text in flags.items() if text is not None}
    if (given.get("max_total_tokens") or "").lower() in ("none", "null"):
        given["max_total_tokens"] = None
    with misuse():
        with naming_flags(given):
            tenant, terms = checked_tenant(tenant, may_be_any=True), checked_terms(given)
        quota = quotas.set_terms(store_address(store), tenant, terms)
    listings.print_quotas([quota], as_json=as_json)


@app.command("adjust")
def adjust_quota(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", show_default=False)],
    *,
    cost_usd: Annotated[str, typer.Option(metavar="USD", help="Money to add; negative to give back.")] = "0",
    total_tokens: Annotated[str, typer.Option(metavar="N", help="Tokens to add; negative to give back.")] = "0",
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.", show_default=False)],
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Correct what a tenant has spent. The correction is kept, with its reason."""
    from agent_utilities.cli import listings
    from agent_utilities.cli.caps import naming_flags
    from agent_utilities.models.settings import checked_tenant
    from agent_utilities.quota import sql as quotas
    from agent_utilities.quota.terms import Correction

    given = {"cost_usd": cost_usd, "total_tokens": total_tokens, "reason": reason}
    with misuse():
        with naming_flags(given):
            tenant, correction = checked_tenant(tenant), Correction(**given)
        quota = quotas.adjust(store_address(store), tenant, correction)
    listings.print_quotas([quota], as_json=as_json)


@app.command("show")
def show_quotas(
    tenant: Annotated[str | None, typer.Argument(metavar="[TENANT]", help="By default, all.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show quotas, with what is spent and held in the current window."""
    from agent_utilities.cli import listings
    from agent_utilities.models.settings import checked_tenant
    from agent_utilities.quota import sql as quotas
    from agent_utilities.store.sql.opening import in_transaction

    with misuse():
        try:
            with in_transaction(address := store_address(store), "read") as database:
                found = quotas.read(database, None if tenant is None else checked_tenant(tenant, may_be_any=True))
        except NoStore:
            fail(f"No quota has been set in {address} yet. For another store, give --store.", MISUSE)
    listings.print_quotas(found, as_json=as_json)
