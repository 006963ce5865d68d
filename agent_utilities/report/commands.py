"""The commands to offer for a stored run, as the words that follow the program's name."""

import os
from decimal import Decimal
from typing import Any

from agent_utilities.models.caps import INPUT_LIMIT, flag_of
from agent_utilities.models.result import GraphResult, stop_of
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.store.sql.address import Address, PostgresUrl


def command_for(name: str, run_id: str, store: Address | None, *flags: str) -> list[str]:
    """Return the words of the command `name` for a run. `store` is None for the commands' default store."""
    options = [*flags, *_naming(store)]
    return [name, *options, "--", run_id] if run_id.startswith("-") else [name, run_id, *options]


def resume_command(result: GraphResult[Any], budget: ExecutionBudget, store: Address | None, *flags: str) -> list[str]:
    """Return the words of a command that resumes a run.

    It has more room than `budget` in what stopped the run, and a place for each decision.
    """
    assert result.handoff is not None
    more_room = [word for name, cap in raised_limits(result, budget).items() for word in (flag_of(name), cap)]
    undecided = (it for it in result.handoff.pending if it.kind != "job")
    places = (f"{it.id}={'answer:VALUE' if it.kind == 'question' else 'DECISION'}" for it in undecided)
    decisions = [word for place in places for word in ("--decide", place)]
    return command_for("resume", result.metadata.run_id, store, *more_room, *decisions, *flags)


def raised_limits(result: GraphResult[Any], budget: ExecutionBudget) -> dict[str, str]:
    """Return the limits that a resume should raise, by field, each as it is typed on the command line."""
    suggested = result.handoff.suggested_budget if result.handoff else budget
    raised = {name: cap for name, cap in suggested if cap != getattr(budget, name)}
    if result.metadata.budget_dimension == "request_input_tokens":
        # A stored result lacks the request's size, and any guess at it could stop the run again.
        stop = stop_of(result)
        raised[INPUT_LIMIT] = 2 * int(stop.used) if stop else None
    return {name: "none" if cap is None else f"{Decimal(str(cap)).normalize():f}" for name, cap in raised.items()}


def _naming(store: Address | None) -> list[str]:
    """Return the `--store` flag, if one is needed.

    A URL is printed without its password, so the flag is left out when the environment variable has the whole URL.
    """
    is_in_the_variable = isinstance(store, PostgresUrl) and store.whole == os.environ.get("AGENT_UTILITIES_STORE")
    return ["--store", str(store)] if store and not is_in_the_variable else []
