"""What users stored with any release opens, whole, and can be resumed."""

import json
import shutil
from datetime import date
from decimal import Decimal

import pytest

from agent_utilities import ExecutionBudget, load_run, resume_graph
from agent_utilities.store.schema import MIGRATIONS
from tests.helpers import command, output
from tests.stored_chain import STORES, Quote, Shop

pytestmark = pytest.mark.anyio

ORDERED = Quote(usd="4.50", until=date(2027, 1, 31)), "answer", (3, b"\xff"), b"\x89PNG"


@pytest.fixture(params=range(1, len(MIGRATIONS) + 1))
def folder(request, tmp_path):
    return shutil.copytree(STORES / f"format-{request.param}", tmp_path / "copy")


def has_all_of(now, then):
    """Later versions may add fields."""
    if isinstance(then, dict):
        return all(has_all_of(now[name], it) for name, it in then.items())
    return len(now) == len(then) and all(map(has_all_of, now, then)) if isinstance(then, list) else now == then


async def test_its_results_load_and_its_logs_verify(folder):
    for id, stored in json.loads((folder / "results.json").read_text()).items():
        result = (await load_run(id, store=folder / "runs.db")).model_dump(mode="json")
        assert has_all_of(result, stored), id
        log = command("audit", "export", id, "--store", folder / "runs.db").stdout
        head, key = stored["metadata"]["audit_head"], folder / "test-only.key"
        read = command("audit", "read", "-", "--head", head, "--key", key, input=log)
        assert json.loads(read.stdout.splitlines()[0])["channel"] == "run"


async def test_a_killed_run_goes_on(folder):
    shop, given = Shop(), {"budget": ExecutionBudget(), "decisions": {"write-2": "happened"}}
    result = await resume_graph(shop.graph, "killed", store=folder / "runs.db", **given, **shop.options)
    assert (output(result), shop.ran, shop.model.requests, shop.remote.seen) == (ORDERED, [], [], ["GET /orders/1"])
    assert result.metadata.total_usage.cost_usd == Decimal("5.06")


async def test_a_half_done_agent_goes_on(folder):
    shop = Shop()
    await resume_graph(shop.graph, "half-done", store=folder / "runs.db", budget=ExecutionBudget(), **shop.options)
    assert (shop.ran, len(shop.model.requests)) == (["count"], 1)
    assert "page 1" in shop.model.shown()
