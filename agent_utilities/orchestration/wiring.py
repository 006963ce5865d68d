"""Makes the parts of one run, and connects them through its stream of events."""

import itertools
import logging
from collections import Counter
from dataclasses import replace
from functools import partial

from pydantic_ai.messages import ThinkingPart

from agent_utilities.audit.log import Audit
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.portal import Portal
from agent_utilities.context import Caller, Run
from agent_utilities.gateway.definition import Gateway
from agent_utilities.gateway.session import GatewayMemory, Session
from agent_utilities.graph.state import GraphState
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.events import PlanMade
from agent_utilities.models.nodes import Node
from agent_utilities.models.turns import turn_numbers
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration import nesting
from agent_utilities.orchestration.events import EventStream, event_logger, log_event
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.orchestration.request import RunOptions, RunRequest
from agent_utilities.orchestration.runner import Runner
from agent_utilities.resume.budgets import Tallies
from agent_utilities.resume.replay import ReplayState
from agent_utilities.resume.restoring import restore, workers_of
from agent_utilities.store.codec.large import LargeValues
from agent_utilities.store.codec.messages import dump_messages
from agent_utilities.store.journal import Opening
from agent_utilities.store.record import RunRecord
from agent_utilities.telemetry import RunName, Telemetry
from agent_utilities.wrap_up import WrapUp
from agent_utilities.writes.writer import Writes

DEFAULT_BUDGET, _DEFAULT_GUARDS = ExecutionBudget(), LoopGuards()
_NOTHING_IN_SCOPE = Gateway()


class Execution:
    """One run, wired and ready to begin. `parent` is the step or the tool that started it, if it is nested."""

    def __init__(self, request: RunRequest, options: RunOptions, ledger: Ledger, parent: Caller | None) -> None:
        self.request, self.options, self.ledger, self.parent = request, options, ledger, parent
        self.budget = request.budget or (ledger.remaining() if parent else DEFAULT_BUDGET)
        self.events, self.recorder = EventStream(), Recorder()
        self.telemetry = self._telemetry()
        self.record = self._record()
        """The run's record in its store; None for a run that has no store of its own."""
        self.node = Node([]) if self.record else nesting.nested_node(request, parent) if parent else None
        self.run = self._nested_run(parent.run) if parent else self._outermost_run()
        self.runner = Runner(self.run, self.node, parent, request)
        self.state = GraphState(
            request.graph, request.context, ledger, self.events.emit, self.recorder.pending, self.node
        )
        self.state.logs_failures = not request.is_a_block  # Its caller gets the exception.
        stored = [*request.runs_before, *filter(None, [request.taken_over])]
        self.state.used_before = lambda: [it.timed_usage_by_step() for it in stored]
        self.changed_plan = self._restore()
        """The event to emit if the fixed plan has changed since the run that this one goes on from."""
        self.wrap_up: WrapUp | None = None
        self._subscribe()

    def _telemetry(self) -> Telemetry:
        request = self.request
        resumed_from = request.runs_before[-1].row.id if request.runs_before else None
        name = RunName(request.graph.name, request.run_id, request.root_id, resumed_from, request.tenant)
        return Telemetry(name, self.budget, self.recorder.masker, is_nested=self.parent is not None)

    # The store

    def _record(self) -> RunRecord | None:
        request, above = self.request, self.parent.run.record if self.parent else None
        if request.store is None:
            if request.tenant not in (None, above and above.tenant):
                raise ConfigurationError(
                    "A run inside a stored run has that one's tenant. Drop its tenant argument."
                    if above
                    else "Quotas are kept in the store, so tenant= needs store= too."
                )
            return None
        if above:
            raise ConfigurationError("A run inside a stored run is kept as part of that one. Drop its store argument.")
        audit, values = request.audit or Audit(), LargeValues()
        record = RunRecord(
            request.store,
            request.run_id,
            self.ledger,
            self._opening(audit, values),
            resumes=request.runs_before[-1] if request.runs_before else None,
            takes_over=request.taken_over,
            tenant=request.tenant,
            on_head=audit.on_head,
            mask=self.recorder.masker.text,
            turn=request.turn,
            values=values,
        )
        if request.tenant is not None:
            from agent_utilities.quota.client import QuotaClient  # Few runs need it.

            self.ledger.quota = record.outbox.participant = QuotaClient(request.tenant, self.ledger, record.outbox)
        return record

    def _opening(self, audit: Audit, values: LargeValues) -> Opening:
        request, context, is_first = self.request, self.request.context, not self.request.runs_before
        history = () if request.window.shown else context.message_history  # The store has those turns already.
        return Opening(
            query=context.query,
            prompt=request.prompt if is_first else None,
            history=dump_messages(history, values) if is_first or request.has_new_history else None,
            workers=workers_of(request.graph),
            budget=self.budget,
            guards=request.guards.model_dump(exclude_unset=True) if request.guards else {},
            prices=dict(request.prices),
            has_deps=context.deps is not None,
            has_gateway=request.gateway is not None,
            audit_key=audit.public_key,
            reason=request.reason,
            name=request.graph.name,
            origin=self.options.origin or (request.chain[-1].opening.origin if request.chain else None),
            is_a_block=request.is_a_block,
            labels=dict(request.labels),
            conversation_id=request.conversation_id,
            dropped_turns=request.window.dropped_turns,
            turns=request.window.shown,
            keeps_events=bool(request.taken_over and request.taken_over.opening.keeps_events),
        )

    def _restore(self) -> PlanMade | None:
        """Restore what the journals show of this graph, and return the event for a fixed plan that has changed."""
        request, run, state = self.request, self.run, self.state
        if self.node is None:
            return None
        if request.replay:
            self.recorder.carry_over(event for earlier in request.runs_before for event in earlier.events)
            self.recorder.pending.carry_over(request.replay.pendables())
            self.recorder.read_stored(request.taken_over.events if request.taken_over else ())
        state.can_be_taken_over = run.tallies is not None
        if run.tallies and not self.record:
            run.tallies.follow(self.node.id, self.ledger, is_a_run=True)
        if progress := run.replay.graphs.get(self.node.id):
            restore(state, progress, request.chain[-1].opening.workers if request.chain else workers_of(state.graph))
        if self.parent and not self.record:
            run.writes.resume_inside(self.parent, self.node.id)
        return PlanMade(state.plan) if progress and state.resumed.has_plan and state.plan != progress.plan else None

    # The context

    def _outermost_run(self) -> Run:
        request, options, ledger = self.request, self.options, self.ledger
        replay, stored = request.replay or ReplayState(), request.taken_over
        tallies = Tallies(stored, ledger, self.record.read) if stored and self.record else None
        memory = GatewayMemory(
            seqs=tallies.numbers_after("seq") if tallies else itertools.count(1),
            approval_numbers=itertools.count(replay.approvals.last_number + 1),
        )
        return Run(
            id=request.run_id,
            root_id=request.root_id,
            deps=request.context.deps,
            emit=self.events.emit,
            portal=Portal(ledger),
            ledger=ledger,
            prices=request.prices,
            guards=request.guards or _DEFAULT_GUARDS,
            guarded=ledger,
            tool_call_ids=tallies.numbers_after("attempt_id") if tallies else itertools.count(1),
            tool_uses=tallies.tool_uses() if tallies else Counter(),
            session=Session(request.gateway or _NOTHING_IN_SCOPE, options.person, memory),
            writes=Writes(replay.writes),
            bars=replay.bars,
            record=self.record,
            replay=replay,
            tallies=tallies,
            tracing=self.telemetry if self.telemetry.is_tracing else None,
            text=options.text,
            backpressure=[],
            turn_numbers=turn_numbers(request.context.message_history),
            has_stale_thinking=self._has_stale_thinking(),
        )

    def _nested_run(self, above: Run) -> Run:
        """Make the context of a nested run, which inherits from the one above whatever it was not given."""
        request, options, ledger, session = self.request, self.options, self.ledger, above.session
        run = replace(
            above,
            id=request.run_id,
            emit=self.events.emit,
            portal=Portal(ledger),
            ledger=ledger,
            prices={**above.prices, **request.prices},
            tariffs={},
            session=Session(request.gateway or session.gateway, options.person or session.person, session.memory),
            tracing=self.telemetry if self.telemetry.is_tracing else None,
            text=options.text or above.text,
            shown_replies={},
            backpressure=list(above.backpressure),
            started_by=self.parent,
            has_finished=False,
            turn_numbers=turn_numbers(request.context.message_history),
            has_stale_thinking=self._has_stale_thinking(),
        )
        if request.guards:
            run.guards, run.guarded = request.guards, ledger
        if self.record:  # The run above has no store, so this one begins a chain.
            run.record, run.replay = self.record, ReplayState()
            run.root_id, run.deps = request.root_id, request.context.deps
        return run

    def _has_stale_thinking(self) -> bool:
        """Whether a stored conversation has thinking. Its turns can give way, move, or be written side by side."""
        history = self.request.context.message_history if self.request.conversation_id else ()
        return any(isinstance(part, ThinkingPart) for message in history for part in message.parts)

    # The readers of its events

    def _subscribe(self) -> None:
        events, run, options = self.events, self.run, self.options
        events.subscribe(self.recorder.read, wants_every_denial=True)
        if self.record:
            if tallies := run.tallies:
                events.subscribe(lambda _: tallies.write())
            events.subscribe(options.drain.guard(self.record.read, run, events) if options.drain else self.record.read)
        if options.watcher:
            events.subscribe(options.watcher.watch(run, self.budget, self.state, self.recorder))
        if self.telemetry.is_tracing:
            events.subscribe(self.telemetry.read)
        if event_logger.isEnabledFor(logging.DEBUG):
            events.subscribe(partial(log_event, run.id), wants_every_denial=True)
        if self.parent and self.request.is_a_block:
            events.subscribe(partial(nesting.pass_up_from_a_block, self.parent), wants_every_denial=True)
        elif self.parent:
            graph = (self.node.id if self.node else "") or run.id
            events.subscribe(partial(nesting.pass_up, self.parent, graph), wants_every_denial=True)
        else:
            events.subscribe(self.telemetry.count_denial, wants_every_denial=True)
