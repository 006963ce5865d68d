"""A submitted run is one run on however many workers. This carries its budgets from each stint to the next."""

from collections import defaultdict
from collections.abc import Iterator

from agent_utilities.budget.claim import to_picos
from agent_utilities.budget.ledger import Ledger
from agent_utilities.graph.definition import WRAP_UP
from agent_utilities.models import events
from agent_utilities.store.codec.values import Stored
from agent_utilities.store.history import StoredRun


class Stints:
    """The run's own use is in its events. A specialist's or a nested run's is not, so it is journalled as tallies."""

    def __init__(self, run: StoredRun, ledger: Ledger) -> None:
        self._run, self._ledger = run, ledger
        self._tallies: dict[str, events.Tallied] = {}
        self._followed: dict[str, Ledger] = {}
        self._started: set[str] = set()
        self._nested: set[str] = set()
        # By the ids of the graphs' nodes.
        self.replans: dict[str, int] = {}
        self.failures: defaultdict[str, dict[str, events.StepFailed]] = defaultdict(dict)
        self.wrap_ups: dict[str, Stored] = {}
        for event in run.events:
            graph, event = (event.graph, event.event) if isinstance(event, events.Nested) else ("", event)
            match event:
                case events.Tallied():
                    self._tallies[event.node] = event
                case events.StepStarted():
                    self._started.add(event.path[-1])
                case events.Replanning():
                    self.replans[graph] = event.replans
                    self.failures[graph].clear()
                case events.StepFailed() if event.text:
                    self.failures[graph][event.step_id] = event
                case events.RoleFinished() if event.step_id == WRAP_UP:
                    self.wrap_ups[graph] = event.output

    @property
    def last_numbers(self) -> tuple[int, int]:
        """Of its external calls, and of its tool calls."""
        return self._last("seq"), self._last("attempt_id")

    def carry_over(self) -> None:
        """To the run's own ledger. Call it once a wrap-up has its slice, which is a share of the whole budget."""
        used = {name: to_picos(it) if name.endswith("_usd") else it for name, it in self._run.usage}
        del used["duration_seconds"]
        self._ledger.number_holds_after(self._last("hold_id"))
        self._ledger.carry_over(used, None, self._tallies[""].stop if "" in self._tallies else None)

    def go_on(self, node: str, ledger: Ledger, *, is_a_run: bool = False) -> bool:
        """Give a step or a nested run what it had left of its own budget. True if its start was counted before."""
        if ledger.has_own_caps:
            if tally := self._tallies.get(node):
                until = self._ledger.seconds_open if tally.ended is None else tally.ended
                ledger.carry_over(tally.used, until - tally.began, tally.stop)
            self._followed[node] = ledger
            self._nested.update([node] if is_a_run else ())
        return node in self._started

    def changes(self, closing: str | None) -> Iterator[events.Tallied]:
        """Since the last call. A step is followed until its ledger ends, and a nested run until it is `closing`."""
        if "" not in self._tallies and (stop := self._ledger.own_stop):
            yield self._tallies.setdefault("", events.Tallied("", {}, 0, None, stop))
        for node, ledger in list(self._followed.items()):
            now, last = self._ledger.seconds_open, self._tallies.get(node)
            began = last.began if last and last.ended is None else now - ledger.seconds_open
            has_ended = node == closing if node in self._nested else ledger.has_ended
            is_over = has_ended and not self._ledger.is_closed  # Rather than cut off by a handover.
            tally = events.Tallied(node, ledger.drawn(), began, now if is_over else None, ledger.own_stop)
            if has_ended:
                del self._followed[node]
            if tally != last:
                self._tallies[node] = tally
                yield tally

    def _last(self, number: str) -> int:
        return max((getattr(event, number, 0) for event in self._run.events), default=0)
