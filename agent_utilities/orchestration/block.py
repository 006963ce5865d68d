"""`budgeted`: a block of the caller's own code, as the one step of a run."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import anyio
from pydantic_ai import Agent

from agent_utilities.audit.log import Audit
from agent_utilities.budget.loop_pool import LoopPool
from agent_utilities.budget.threads import THREADS, new_alarm
from agent_utilities.context import Caller, current_caller, require_caller
from agent_utilities.gateway.definition import Gateway
from agent_utilities.graph.definition import AgentGraph
from agent_utilities.models.errors import BudgetExceeded, ConfigurationError
from agent_utilities.models.plan import StepContext
from agent_utilities.models.result import GraphResult, stop_of
from agent_utilities.models.usage import ExecutionBudget, Price
from agent_utilities.orchestration.current import CurrentRun
from agent_utilities.orchestration.engine import execute
from agent_utilities.orchestration.loop_guards import LoopGuards
from agent_utilities.orchestration.request import RunOptions, RunRequest, require
from agent_utilities.store.sql.address import Location

_LOOPS = LoopPool()  # Not that of `run_graph_sync`, which then has the same loop inside a block as outside.


def budgeted(
    budget: ExecutionBudget | None = None,
    *,
    name: str = "budgeted",
    guards: LoopGuards | None = None,
    prices: Mapping[str, Price] | None = None,
    gateway: Gateway | None = None,
    store: Location | None = None,
    audit: Audit | None = None,
    run_id: str | None = None,
    tenant: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> "Block":
    """Return a block that puts the code inside it under a budget. Enter it with `async with` or `with`.

    It gives its `current_run()`. Leaving it raises `BudgetExceeded` if a cap tripped, even if the code caught that.
    `name` is what the store and the spans call it, and the other arguments are those of `run_graph`.
    """
    require("name", name, str)
    settings: dict[str, Any] = {"guards": guards, "prices": prices, "gateway": gateway, "store": store, "audit": audit}
    return Block(name, budget=budget, run_id=run_id, tenant=tenant, labels=labels, **settings)


class Block:
    """A run whose one step lends its place to the code in a `with` block, and ends as that does."""

    def __init__(self, name: str, **arguments: Any) -> None:
        async def step(ctx: StepContext[Any]) -> None:
            self._entered.set_result(require_caller())
            await asyncio.wrap_future(self._left)
            if self._error:
                raise self._error

        graph = AgentGraph.of_one(step, name, name=name)
        self._request = replace(RunRequest.checked(graph, name, **arguments), is_a_block=True)
        self._entered: Future[Caller] = Future()
        self._entered.set_running_or_notify_cancel()
        self._left, self._inside, self._is_used = new_alarm(), ExitStack(), False
        self._error: BaseException | None = None
        self._was_carried_off = False

    async def __aenter__(self) -> CurrentRun:
        self._task = asyncio.create_task(execute(self._use(), RunOptions(), current_caller()))
        entered_or_ended: list[asyncio.Future[Any]] = [asyncio.wrap_future(self._entered), self._task]
        try:
            await asyncio.wait(entered_or_ended, return_when=FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self._cancel()
            raise
        if not self._entered.done():
            self._conclude(self._task.result(), None)
        caller = self._enter(asyncio.current_task())
        self._timer = asyncio.timeout(caller.ledger.seconds_left)
        await self._timer.__aenter__()
        return CurrentRun(caller)

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        error = self._step_out(error)
        try:
            await self._timer.__aexit__(kind, error, traceback)
        except TimeoutError as timeout:
            error = timeout
        if self._timer.expired():
            self._ledger.deny_wait(0)
        if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt):
            await self._cancel()
            return
        self._leave(error)
        self._conclude(await self._task, error)

    def __enter__(self) -> CurrentRun:
        request, parent = self._use(), current_caller()

        async def run() -> GraphResult[Any]:
            self._task = asyncio.create_task(execute(request, RunOptions(), parent))
            return await self._task

        self._ended = THREADS.submit(_LOOPS.run, run())
        entered_or_ended: list[Future[Any]] = [self._entered, self._ended]
        try:
            wait(entered_or_ended, return_when=FIRST_COMPLETED)
        except BaseException as error:
            self._leave(Exception(repr(error)))
            raise
        if not self._entered.done():
            self._conclude(self._ended.result(), None)
        return CurrentRun(self._enter(None))

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        error = self._step_out(error)
        if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt):
            if not self._ended.done():
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            wait([self._ended])
            return
        self._leave(error)
        self._conclude(self._ended.result(), error)

    def _use(self) -> RunRequest:
        if self._is_used:
            raise ConfigurationError("A budgeted block is one run, and is entered once. Call budgeted(...) again.")
        self._is_used = True
        return self._request

    def _enter(self, task: asyncio.Task[Any] | None) -> Caller:
        """Make the code from here on the step's."""
        caller = replace(self._entered.result())
        self._ledger, caller.tries[-1].task = caller.ledger, task
        if (parent := caller.run.started_by) and self._request.store is None:
            # It is a part of the work around it, and is done over and resumed with that.
            caller.node, caller.enclosing = parent.node, parent.enclosing
        for context in (caller, caller.run.in_step(caller.step_id), Agent.using_thread_executor(THREADS)):
            self._inside.enter_context(context)
        return caller

    def _step_out(self, error: BaseException | None) -> BaseException | None:
        """Stop being the step, and return the error that the block ends with."""
        try:
            self._inside.close()
        except ValueError:  # A context variable cannot be reset from another context.
            self._was_carried_off = True
            return error or ConfigurationError(
                "A budgeted block ended in another context than it began in, so the code after its first `yield` was "
                "not capped. A web framework does that to a `def` generator or dependency: make it an `async def`."
            )
        return error

    def _leave(self, error: BaseException | None) -> None:
        self._error = error
        self._left.set_result(None)

    async def _cancel(self) -> None:
        self._task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])

    def _conclude(self, result: GraphResult[Any], error: BaseException | None) -> None:
        """Raise for a run that did not end `ok`, unless the block's own exception says as much."""
        if stop := stop_of(result):
            if not (isinstance(error, BudgetExceeded) and error.stop == stop):
                raise BudgetExceeded(stop) from error
        elif error is None:
            result.raise_for_outcome()
        elif self._was_carried_off:
            raise error
