"""What a tool or a step can ask of the run that it is in."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar, cast, overload

import httpx2
from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.models import Model, infer_model
from typing_extensions import TypeForm

from agent_utilities.budget.threads import running_loop
from agent_utilities.context import Caller, require_caller
from agent_utilities.gateway import approvals
from agent_utilities.gateway.calls import Attempts, Call
from agent_utilities.gateway.http import client_of, sync_client_of
from agent_utilities.gateway.polls import Estimate, Poll, PollLimits, Until
from agent_utilities.gateway.ssh import SshCall
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.embeddings import MeteredEmbeddingModel
from agent_utilities.metering.journalled import JournalledModel
from agent_utilities.metering.model import meter
from agent_utilities.metering.spend import Spend
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.external import SshResult
from agent_utilities.models.text import as_text
from agent_utilities.models.usage import ExecutionBudget, Usage
from agent_utilities.writes.api import once, write

T = TypeVar("T")


def current_run() -> "CurrentRun":
    """Return the run that this tool or step is in. Outside a run, raise `RuntimeError`."""
    return CurrentRun(require_caller())


class CurrentRun:
    """A tool's or a step's access to its run: the budget, metered models, the gateway, writes and people.

    In a `def` tool or step, a method that would be awaited blocks instead, and returns its result.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._portal = caller.run.portal

    @property
    def run_id(self) -> str:
        return self._caller.run.id

    @property
    def root_run_id(self) -> str:
        """The id of the first run in the chain. It is the same across resumes, so it suits an idempotency key."""
        return self._caller.run.root_id

    @property
    def remaining(self) -> ExecutionBudget:
        """What is neither spent nor held, under every budget that applies here."""
        return self._caller.ledger.remaining()

    @property
    def deadline(self) -> float | None:
        """The nearest deadline, or None. It is on the event loop's clock, as `asyncio.timeout_at` takes it."""
        return self._caller.ledger.deadline

    @property
    def usage(self) -> Usage:
        """What the whole run has used so far."""
        return self._caller.run.ledger.usage()

    def spend(self, name: str, *, max_usd: Decimal | float | None) -> Spend:
        """Return a block that holds the most that an action can cost. `max_usd=None`, for no bound, needs approval."""
        return Spend(self._caller, name, max_usd)

    def model(self, model: Model | str) -> Model:
        """Return `model`, metered.

        Use it for requests without an `Agent` whose replies are to be streamed, kept and journalled.
        """
        metered = meter(infer_model(model), Conversation(self._caller))
        return JournalledModel(metered, self._caller) if self._caller.node else metered

    def embedding_model(self, model: EmbeddingModel | str) -> EmbeddingModel:
        """Return `model`, metered, for calling its own `embed` or for a thread of your own."""
        return MeteredEmbeddingModel(model, self._caller)

    @property
    def http(self) -> httpx2.AsyncClient:
        """An HTTP client whose transport is the gateway. In a `def` tool or step it is `http_sync`."""
        if running_loop() is None:
            return cast(httpx2.AsyncClient, self.http_sync)
        return client_of(self._caller)

    @property
    def http_sync(self) -> httpx2.Client:
        """A blocking HTTP client whose transport is the gateway, for code that runs in a thread."""
        return sync_client_of(self._caller)

    def poll(
        self,
        url: str | httpx2.URL,
        *,
        operation: str,
        until: Until,
        interval: float | None = None,
        max_checks: int = 30,
        timeout: float | None = None,
        estimate: Estimate | None = None,
        cancel: Callable[[], object] | None = None,
        calls_back: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> Awaitable[httpx2.Response]:
        """GET `url` until `until(response)` is true, and return that response. `operation` is the remote job's id.

        With no `interval`, the wait between checks grows from 2 to 30 seconds.
        When the checks or `timeout` run out, `cancel` is called, if given, and the run stops with `polls`.
        A job that `calls_back` is checked once, and left pending if it is not done.
        """
        limits = PollLimits(interval=interval, max_checks=max_checks, timeout=timeout)
        _require_callable(until=until, **({"cancel": cancel} if cancel else {}))
        poll = Poll(self._caller.nearest(), str(url), as_text(str(operation)), headers)
        work = poll.check_once(until) if calls_back else poll.wait(until, limits, estimate, cancel)
        return self._portal.awaitable_or_result(work)

    def write(
        self, operation: str, send: Callable[[], Awaitable[T] | T], *, lookup: Callable[[str], Any] | None = None
    ) -> Awaitable[T]:
        """Call `send` as one write, which happens once under the name `operation` in a whole chain of runs.

        If it is left in doubt, `lookup(operation)` settles it, by returning its answer, or None for "not found".
        """
        _require_callable(send=send, **({"lookup": lookup} if lookup else {}))
        return self._portal.awaitable_or_result(write(self._caller.nearest(), as_text(str(operation)), send, lookup))

    def once(self, name: str, compute: Callable[[], Awaitable[T] | T]) -> Awaitable[T]:
        """Return `compute()`, which is called once for this step or tool call, and kept when that is done over.

        Use it for what goes into a write and would otherwise change: an id, a time, a list to go through.
        """
        _require_callable(compute=compute)
        return self._portal.awaitable_or_result(once(self._caller.nearest(), as_text(str(name)), compute))

    def ssh(self, destination: str, command: Sequence[str], *, timeout: float | None = None) -> Awaitable[SshResult]:
        """Run one command over SSH, through the gateway. Each of its words reaches the program as it is."""
        return self._make(SshCall(destination, command, timeout))

    def approve(self, summary: str, *, target: str = "", details: Any = None) -> Awaitable[None]:
        """Ask for approval, and go on only if a person says yes.

        Put what a model wrote in `details`, not in `summary`.
        """
        caller = self._caller.nearest()
        target = target or next((it.summary for it in reversed(caller.tries)), caller.step_id)

        async def ask() -> None:
            await approvals.ask(
                caller, str(summary), str(target), cost=caller.max_usd, details=details, covers="next write"
            )

        return self._portal.awaitable_or_result(ask())

    @overload
    def ask(self, question: str) -> Awaitable[str]: ...
    @overload
    def ask(self, question: str, answer_type: TypeForm[T]) -> Awaitable[T]: ...
    def ask(self, question: str, answer_type: Any = str) -> Awaitable[Any]:
        """Ask a person, and return their answer as an `answer_type`.

        Until there is one, the step stops here. The resume that gives it starts the step or the tool again.
        """
        if not (isinstance(question, str) and question.strip()):
            raise ConfigurationError(f"question must be text, not {question!r:.200}.")
        asking = approvals.ask_question(self._caller.nearest(), as_text(question), answer_type)
        return self._portal.awaitable_or_result(asking)

    def _make(self, call: Call[T]) -> Awaitable[T]:
        caller = self._caller.nearest()
        return self._portal.awaitable_or_result(caller.run.portal.run(Attempts(caller, call).check_and_make()))


def _require_callable(**arguments: object) -> None:
    for name, value in arguments.items():
        if not callable(value):
            raise ConfigurationError(f"{name} must be a function, not {type(value).__name__}.")
