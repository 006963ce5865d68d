"""Random trees of budgets and calls against the ledger, on a virtual clock that fails on a deadlock."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from hypothesis import given, settings, strategies as st

from agent_utilities import BudgetExceeded, ExecutionBudget
from agent_utilities.budget.claim import Bill, Claim, to_usd
from agent_utilities.budget.ledger import Ledger
from tests.clock import run_virtually

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@dataclass
class Call:
    claim: Claim
    starts_after: int
    takes: int
    percent_used: int | None  # None: it never reports, and is charged its hold.
    gives_up_after: int | None
    inside: list


@st.composite
def claims(draw):
    tokens, least = draw(st.integers(0, 3_000)), draw(st.sampled_from([0, 256, 5_000]))
    return Claim(
        input_tokens=tokens,
        fixed_cost=draw(st.integers(0, 9_000)),
        is_model_request=draw(st.booleans()),
        least_output=least,
        most_output=least + draw(st.sampled_from([0, 1_000, 16_000])),
        cost_per_output=draw(st.integers(0, 3)),
        replies=draw(st.integers(1, 2)),
        takes_all_room=draw(st.booleans()),
    )


def calls(inside):
    patience = st.none() | st.none() | st.integers(0, 4)
    return st.builds(
        Call, claims(), st.integers(0, 3), st.integers(0, 3), st.none() | st.integers(0, 100), patience, inside
    )


work = st.lists(calls(st.lists(calls(st.lists(calls(st.just([])), max_size=1)), max_size=2)), min_size=1, max_size=4)
caps = st.tuples(st.none() | st.integers(0, 60_000), st.none() | st.integers(0, 90_000), st.none() | st.integers(0, 20))
UNCAPPED = (None, None, None)


def budget(limits):
    tokens, picos, requests = limits
    cost = None if picos is None else to_usd(picos)
    return ExecutionBudget(
        max_total_tokens=tokens, max_cost_usd=cost, max_model_requests=requests, max_duration_seconds=None
    )


class Tally:
    """The test's own books for one budget."""

    def __init__(self, ledger, limits):
        self.ledger, self.limits, self.exposure = ledger, limits, Counter()

    def add(self, **amounts):
        self.exposure.update(amounts)
        for name, limit in zip(("tokens", "cost", "requests"), self.limits, strict=True):
            assert limit is None or self.exposure[name] <= limit, f"spent and held {name} passed the cap"

    def check_totals(self):
        usage, own = self.ledger.usage(), self.exposure
        assert (usage.total_tokens, usage.cost_usd) == (own["tokens"], to_usd(own["cost"]))
        assert (usage.model_requests, usage.reserved_cost_usd) == (own["requests"], 0)


async def make(call, tallies, within=()):
    ledger, claim = tallies[0].ledger, call.claim
    await asyncio.sleep(call.starts_after)
    was_stopped, owner = ledger.stop, object()
    with suppress(BudgetExceeded, TimeoutError):
        async with asyncio.timeout(call.gives_up_after):
            hold = await ledger.reserve(claim, owners=(owner,), waiters=within)
        assert not was_stopped, "admitted after a stop"
        assert claim.least_output <= hold.output_cap <= claim.most_output
        tokens = claim.input_tokens + hold.output_cap * claim.replies
        cost = claim.fixed_cost + hold.output_cap * claim.replies * claim.cost_per_output
        for tally in tallies:
            tally.add(tokens=tokens, cost=cost, requests=claim.is_model_request)

        await asyncio.gather(asyncio.sleep(call.takes), *(make(it, tallies, (*within, owner)) for it in call.inside))

        used = 100 if call.percent_used is None else call.percent_used
        bill = Bill(tokens * used // 100, cost=cost * used // 100)
        for tally in tallies:
            tally.add(tokens=bill.tokens - tokens, cost=bill.cost - cost)
        assert ledger.settle(hold, hold.whole_bill() if call.percent_used is None else bill)
        assert not ledger.settle(hold, bill), "settled twice"


async def simulate(run_caps, steps):
    run = Tally(Ledger.open(budget(run_caps), asyncio.get_running_loop().time), run_caps)
    tallies = [Tally(run.ledger.child(budget(limits), f"s{i}"), limits) for i, (limits, _) in enumerate(steps)]
    await asyncio.gather(
        *(make(call, [tally, run]) for tally, (_, each) in zip(tallies, steps, strict=True) for call in each)
    )
    for tally in (run, *tallies):
        tally.check_totals()
    return run


@seeded
@given(caps, st.lists(st.tuples(st.just(UNCAPPED) | caps, work), min_size=1, max_size=4))
def test_no_cap_is_passed_no_hold_leaks_and_nothing_deadlocks(run_caps, steps):
    run_virtually(simulate(run_caps, steps))


@seeded
@given(st.lists(st.tuples(claims(), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=12))
def test_holds_alone_never_stop_a_run_that_has_room_for_its_largest_call(free_calls):
    each = [Call(claim, after, takes, 0, None, []) for claim, after, takes in free_calls]
    tokens = max(it.claim.input_tokens + it.claim.least_output * it.claim.replies for it in each)
    cost = max(it.claim.fixed_cost + it.claim.least_output * it.claim.replies * it.claim.cost_per_output for it in each)
    run = run_virtually(simulate((tokens, cost, len(each)), [(UNCAPPED, each)]))
    assert run.ledger.stop is None
    assert run.exposure["requests"] == sum(it.claim.is_model_request for it in each)
