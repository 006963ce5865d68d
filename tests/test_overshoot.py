"""Our side of reports/overshoot.md. The deadline is left to test_deadline.py."""

from dataclasses import replace

import pytest

from benchmarks.overshoot import ours
from benchmarks.overshoot.scenarios import SCENARIOS
from benchmarks.overshoot.trial import Measured, measure

pytestmark = pytest.mark.anyio

BY_NAME = {it.name: it for it in SCENARIOS if it.dimension != "duration"}

# To save time, replies come sooner, and each runaway loop has just one of its sizes.
CHANGES = {
    "parallel": {"reply_seconds": 0.05},
    "small_cents": {"result_sizes": (120,)},
    "small_dollars": {"result_sizes": (200,)},
    "small_tokens": {"result_sizes": (200,)},
}


@pytest.mark.parametrize("name", BY_NAME)
async def test_the_cap_alone_holds_and_finished_work_is_returned(name):
    scenario = replace(BY_NAME[name], **CHANGES.get(name, {}))

    assert ours.misses(await measure(scenario, ours.run)) == []


def test_each_missed_target_is_named():
    measured = Measured(BY_NAME["small_tokens"], shares=[0.5, 1.001], endings={"`stalled`"}, finished=3, returned=2)

    assert ours.misses(measured) == [
        "used 1.001 of the cap, above 1.00",
        "used 0.500 of the cap, below 0.90",
        "returned 2 of 3 results",
        "was ended by `stalled`, not the cap",
    ]
