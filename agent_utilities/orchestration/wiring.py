"""Makes the parts of one run, and connects them through its stream of events."""

from agent_utilities.budget.ledger import Ledger
from agent_utilities.gateway.session import Session
from agent_utilities.graph.state import GraphState
from agent_utilities.metering.scope import Run, Scope
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration import keeping
from agent_utilities.orchestration.events import EventStream, log_reader, parent_reader
from agent_utilities.orchestration.host import Host
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.orchestration.request import RunRequest
from agent_utilities.orchestration.runner import Runner
from agent_utilities.telemetry import Telemetry
from agent_utilities.wrap_up import WrapUp

DEFAULT_BUDGET, _DEFAULT_GUARDS = ExecutionBudget(), LoopGuards()


class Parts:
    """`parent` is the step or the tool that started this run, if it is nested in another."""

    def __init__(self, order: RunRequest, ledger: Ledger, parent: Scope | None, host: Host) -> None:
        self.order, self.ledger, self.parent, self.host = order, ledger, parent, host
        self.budget = order.budget or (ledger.remaining() if parent else DEFAULT_BUDGET)
        self.recorder = Recorder()
        self.telemetry = Telemetry(order, self.budget, self.recorder.masker, is_nested=parent is not None)
        self.record = keeping.record_of(order, self.budget, ledger, self.recorder, parent, host)
        """None for a run that has no store of its own."""
        self.node = keeping.node_of(order, parent)
        self.events = self._events()
        self.run = self._run()
        self.workers = Runner(self.run, self.node, parent.within if parent else (), order.prompt, order.is_direct)
        self.state = GraphState(
            order.graph, order.request, ledger, self.events.emit, self.recorder.externals, self.node
        )
        self.changed_plan = keeping.take_over(self.state, self.recorder, self.run, order)
        if parent and self.node and not self.record:
            self.run.session.writes.resume_inside(parent.caller(), self.node.id)
        self.wrap_up: WrapUp | None = None

    def _events(self) -> EventStream:
        run_id, host = self.order.run_id, self.host
        journal = self.record.read if self.record else None
        return EventStream(
            self.recorder.read,
            host.drain.around(journal, self.ledger) if journal and host.drain else journal,
            host.feed.reader(run_id, self.budget, self.ledger, self.recorder.masker) if host.feed else None,
            *self.telemetry.readers(),
            log_reader(run_id),
            parent_reader(self.parent, self.node) if self.parent else None,
        )

    def _run(self) -> Run:
        """A nested run has from the one above whatever it was not given."""
        order, ledger, emit, above = self.order, self.ledger, self.events.emit, self.parent.run if self.parent else None
        record, outer_session = self.record or (above.record if above else None), above.session if above else None
        return Run(
            id=order.run_id,
            root_id=above.root_id if above and not self.record else order.root_id,
            ledger=ledger,
            guards=order.guards or (above.guards if above else _DEFAULT_GUARDS),
            guarded=above.guarded if above and not order.guards else ledger,
            prices={**(above.prices if above else {}), **order.prices},
            emit=emit,
            session=Session(order.gateway, order.run_id, ledger, emit, record, outer_session, self.host.person),
            record=record,
            deps=above.deps if above and not self.record else order.request.deps,
            text=self.host.text or (above.text if above else None),
            tracing=self.telemetry if self.telemetry.is_tracing else None,
        )
