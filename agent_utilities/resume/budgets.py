"""Carries the budgets of a submitted run from one worker to the next. A takeover is a resume that keeps them."""

import itertools
import threading
from collections import Counter

from agent_utilities.budget.claim import to_units
from agent_utilities.budget.ledger import Ledger
from agent_utilities.models import events
from agent_utilities.models.stop import Stop
from agent_utilities.store.history import StoredRun


class Tallies:
    """Restores what each budget of a run had used, and journals that as it changes.

    The run's own use is in its events. That of a specialist's budget or of a nested run's is not, and is tallied.
    """

    def __init__(self, run: StoredRun, ledger: Ledger, journal: events.Emit) -> None:
        self._run, self._ledger, self._journal = run, ledger, journal
        self._tallies = {it.node: it for it in run.events if isinstance(it, events.Tallied)}
        self._followed: dict[str, Ledger] = {}
        self._nested: set[str] = set()
        self._lock = threading.RLock()

    def numbers_after(self, name: str) -> "itertools.count[int]":
        """Count on from the highest value that a field has in the run's events."""
        return itertools.count(max((getattr(event, name, 0) for event in self._run.events), default=0) + 1)

    def tool_uses(self) -> Counter[str]:
        """Count each tool's calls on earlier workers. One that was cut off may have run, and counts."""
        own = (it.event if isinstance(it, events.Nested) else it for it in self._run.events)
        uses: Counter[str] = Counter()
        names: dict[int, str] = {}
        for event in own:
            if isinstance(event, events.ToolCallStarted):
                names[event.attempt_id] = event.tool_name
            elif isinstance(event, events.ToolCallEnded) and event.status not in ("denied", "replayed"):
                uses[names[event.attempt_id]] += event.reached == "execution" or event.is_cut_off
        return uses

    def carry_over(self) -> None:
        """Restore the run's own ledger. Call it once a wrap-up has set aside its share of the whole budget."""
        used = {name: to_units(name, it) for name, it in self._run.usage if name != "duration_seconds"}
        self._ledger.admission.hold_ids = self.numbers_after("hold_id")
        _restore(self._ledger, used, None, self._tallies[""].stop if "" in self._tallies else None)

    def follow(self, node: str, ledger: Ledger, *, is_a_run: bool = False) -> None:
        """Give a step or a nested run what it had left of its own budget, and tally it from here on."""
        if ledger.account.caps or ledger.account.seconds is not None:
            if tally := self._tallies.get(node):
                until = self._ledger.seconds_open if tally.ended is None else tally.ended
                _restore(ledger, tally.used, until - tally.began, tally.stop)
            self._followed[node] = ledger
            self._nested.update([node] if is_a_run else ())

    def write(self, closing: str | None = None) -> None:
        """Journal what has changed. A step is followed until its ledger ends, a nested run until `closing`."""
        with self._lock:
            if "" not in self._tallies and (stop := self._ledger.account.stop):
                self._journal(self._tallies.setdefault("", events.Tallied("", {}, 0, None, stop)))
            for node, ledger in list(self._followed.items()):
                now, last = self._ledger.seconds_open, self._tallies.get(node)
                began = last.began if last and last.ended is None else now - ledger.seconds_open
                has_ended = node == closing if node in self._nested else ledger.account.ended_at is not None
                is_over = has_ended and not self._ledger.is_closed  # Rather than cut off by a drain.
                tally = events.Tallied(node, _drawn(ledger), began, now if is_over else None, ledger.account.stop)
                if has_ended:
                    del self._followed[node]
                if tally != last:
                    self._tallies[node] = tally
                    self._journal(tally)


def _restore(ledger: Ledger, used: dict[str, int], seconds: float | None, stop: Stop | None) -> None:
    with ledger.admission.lock:
        ledger.account.carry_over(used, seconds, stop, ledger.clock())


def _drawn(ledger: Ledger) -> dict[str, int]:
    """Return what a ledger has used, should every call in flight be charged whole."""
    with ledger.admission.lock:
        used = Counter(spent := ledger.account.spent)
        # By the totals, which a wrap-up's account shares.
        for hold in (
            it for it in ledger.admission.holds if any(account.spent is spent for account in it.request.chain)
        ):
            if hold.is_pending:
                used["model_requests"] -= hold.request.claim.is_model_request
            else:
                used.update(hold.whole_bill().amounts)
    return dict(+used)
