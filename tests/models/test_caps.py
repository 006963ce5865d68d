"""The budget and the usage are declared for type checkers, and have to agree with the table of caps."""

from typing import get_args

from agent_utilities import ExecutionBudget, Usage
from agent_utilities.models.caps import CAPS, Cap, field_of

FIELDS = {field_of(cap) for cap in CAPS}


def test_every_cap_has_a_row():
    assert set(CAPS) == set(get_args(Cap))


def test_the_budget_has_a_field_for_each_cap_and_no_other():
    assert set(ExecutionBudget.model_fields) == FIELDS


def test_the_usage_has_a_field_for_each_cap():
    assert {name.removeprefix("max_") for name in FIELDS} <= set(Usage.model_fields)
