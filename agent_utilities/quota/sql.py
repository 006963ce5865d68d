"""The SQL of quotas. A tenant's row in `quotas` is the lock on all that is the tenant's."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime

from agent_utilities.models.errors import ConfigurationError, NoStore
from agent_utilities.models.settings import ANY_TENANT
from agent_utilities.quota.rules import AsksAndBills, HoldRow, Holds, QuotaAnswer, TenantTotals
from agent_utilities.quota.terms import Adjustment, Correction, Quota, QuotaTerms
from agent_utilities.store.sql.address import Address
from agent_utilities.store.sql.database import Database, DatabaseError, marks
from agent_utilities.store.sql.opening import in_transaction
from agent_utilities.store.writer import wait_for_endings

_HOLDS_WITH_LEASES = """
    SELECT run.lease_until, hold.* FROM holds hold
    LEFT JOIN runs run ON run.id = hold.run_id AND run.holder = hold.holder AND run.outcome IS NULL
    WHERE hold.tenant = ?
"""


def set_terms(address: Address, tenant: str, given: Mapping[str, object]) -> Quota:
    """Create or change a tenant's quota, and return it.

    Terms that are not `given` stay as they are, and so does what the tenant has used. It waits on the store.
    """
    missing = [name for name, field in QuotaTerms.model_fields.items() if field.is_required() and name not in given]
    too_few = ConfigurationError(f"The tenant {tenant!r} has no quota yet. Give its {' and '.join(missing)} too.")
    try:
        with in_transaction(address, "write" if missing else "create") as database:
            _give_default(database, tenant)
            if not missing:
                new = TenantTotals(tenant, QuotaTerms(**given)).moved_on_to(database.now())
                database.insert("quotas", [new.row], "ON CONFLICT (tenant) DO NOTHING")
            rows = database.rows(f"SELECT * FROM quotas WHERE tenant = ?{database.for_update}", tenant)
            if not rows:
                raise too_few
            terms = TenantTotals.of(rows[0], database.now()).terms.model_copy(update=given)
            database.change("UPDATE quotas SET terms = ? WHERE tenant = ?", terms.model_dump_json(), tenant)
            return read(database, tenant)[0]
    except NoStore:
        if missing:
            raise too_few from None
        raise


def adjust(address: Address, tenant: str, correction: Correction) -> Quota:
    """Correct what a tenant has spent, put that on record, and return its quota. It waits on the store."""
    wait_for_endings(address)
    with in_transaction(address, "write") as database:
        require(database, tenant)
        [totals] = _locked(database, [tenant])
        holds, leases = _all_holds(database, totals)
        before = dict(holds.rows)
        holds.charge_the_dead(leases, at_once=True)  # As `read` shows them, so that those charges can be given back.
        totals.correct(correction)
        _write(database, [totals], before, holds.rows)
        database.insert("adjustments", [(tenant, database.now(), correction.model_dump_json())])
        return totals.as_quota(_adjustments(database, totals))


def read(database: Database, tenant: str | None = None) -> list[Quota]:
    """Return one tenant's quota, or else all tenants'. Call it inside a transaction."""
    where, values = ("ORDER BY tenant", ()) if tenant is None else ("WHERE tenant = ?", (tenant,))
    rows = database.rows(f"SELECT * FROM quotas {where}", *values) if "quotas" in database.tables() else []
    if tenant is not None and not rows:
        if "quotas" not in database.tables() or not (default := _default_for(database, tenant)):
            raise no_quota(tenant)
        rows = [default.row]
    tenants_totals = [TenantTotals.of(row, database.now()) for row in rows]
    for totals in tenants_totals:
        if any(totals.held.values()):
            holds, leases = _all_holds(database, totals)
            holds.charge_the_dead(leases, at_once=True)
    return [totals.as_quota(_adjustments(database, totals)) for totals in tenants_totals]


def _adjustments(database: Database, totals: TenantTotals) -> list[Adjustment]:
    """List the corrections in a tenant's current window. A store of an older format has none."""
    sql = "SELECT made_at, data FROM adjustments WHERE tenant = ? AND made_at >= ? ORDER BY made_at"
    has_any = "adjustments" in database.tables()
    rows = database.rows(sql, totals.tenant, totals.began[totals.terms.per]) if has_any else []
    return [Adjustment(at=datetime.fromtimestamp(at, UTC), **json.loads(data)) for at, data in rows]


def require(database: Database, tenant: str | None) -> None:
    """Raise `ConfigurationError` if a tenant is named, and has no quota and none from `*`. It may write."""
    if tenant is None or database.rows("SELECT 1 FROM quotas WHERE tenant = ?", tenant):
        return
    if not _give_default(database, tenant):
        raise no_quota(tenant)


def _give_default(database: Database, tenant: str) -> bool:
    """Give a tenant with no quota one with the terms of `*`. Return whether there are such terms."""
    if default := _default_for(database, tenant):
        database.insert("quotas", [default.row], "ON CONFLICT (tenant) DO NOTHING")
    return default is not None


def _default_for(database: Database, tenant: str) -> TenantTotals | None:
    for row in database.rows("SELECT * FROM quotas WHERE tenant = ?", ANY_TENANT):
        return TenantTotals(tenant, TenantTotals.of(row, database.now()).terms).moved_on_to(database.now())
    return None


def no_quota(tenant: str) -> ConfigurationError:
    """Return the error for a tenant that has no quota."""
    return ConfigurationError(
        f"The tenant {tenant!r} has no quota in this store. Give it one with `agent-utilities quota set`, or "
        "set_quota. The tenant '*' gives one to each that is new."
    )


def settle_and_reserve(
    database: Database, outstanding: Sequence[AsksAndBills], *, may_repeat: bool
) -> dict[str, QuotaAnswer]:
    """Settle the bills, and answer the asks that need not wait. It takes locks, so do it last in a transaction."""
    by_tenant = defaultdict(list)
    for it in outstanding:
        by_tenant[it.tenant].append(it)
    tenants_totals = _locked(database, by_tenant)
    ids = [id for it in outstanding for id in (*it.bills, *(ask.id for ask in it.asks if may_repeat))]
    named = defaultdict(list)
    for columns in database.rows(f"SELECT * FROM holds WHERE id IN {marks(ids)}", *ids) if ids else ():
        named[columns[1]].append(HoldRow.of(*columns))

    answers: dict[str, QuotaAnswer] = {}
    before: dict[str, HoldRow] = {}
    after: dict[str, HoldRow] = {}
    for totals in tenants_totals:
        own = by_tenant[totals.tenant]
        # With room for all, the other runs' holds make no difference, and are not read.
        is_tight = totals.has_queue or not totals.has_room_for_all([ask for it in own for ask in it.asks])
        holds, leases = (
            _all_holds(database, totals) if is_tight else (Holds(totals, named[totals.tenant], database.now()), {})
        )
        before |= holds.rows
        for it in own:
            for id, bill in it.bills.items():
                holds.settle(id, bill)
        if is_tight:
            holds.charge_the_dead(leases)
        answers.update(holds.serve(own))
        after |= holds.rows
    _write(database, tenants_totals, before, after)
    return answers


def _write(
    database: Database, tenants_totals: list[TenantTotals], before: dict[str, HoldRow], after: dict[str, HoldRow]
) -> None:
    """Write tenants' totals, and those of their holds that have changed."""
    if stale := [id for id, row in before.items() if after.get(id) is not row]:
        database.queue_change(f"DELETE FROM holds WHERE id IN {marks(stale)}", *stale)
    database.insert("holds", [row.columns for id, row in after.items() if before.get(id) is not row])
    database.insert(
        "quotas", [it.row for it in tenants_totals], "ON CONFLICT (tenant) DO UPDATE SET tally = excluded.tally"
    )


def _locked(database: Database, tenants: Collection[str]) -> list[TenantTotals]:
    # In order, so that two transactions cannot each wait for the other.
    sql = f"SELECT * FROM quotas WHERE tenant IN {marks(tenants)} ORDER BY tenant{database.for_update}"
    rows = database.rows(sql, *tenants)
    if len(rows) < len(tenants):
        raise DatabaseError("the tenant's quota is gone")
    return [TenantTotals.of(row, database.now()) for row in rows]


def _all_holds(database: Database, totals: TenantTotals) -> tuple[Holds, dict[str, float | None]]:
    """Load all of a tenant's holds, with their holders' leases."""
    found = [(lease, HoldRow.of(*columns)) for lease, *columns in database.rows(_HOLDS_WITH_LEASES, totals.tenant)]
    return Holds(totals, [row for _, row in found], database.now()), {row.holder: lease for lease, row in found}
