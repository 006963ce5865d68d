"""Carries a run's events to one reader, and holds the run back while that reader is behind."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from agent_utilities import events as public
from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import new_alarm
from agent_utilities.context import Action, Caller, Enclosing, Run
from agent_utilities.graph.state import GraphState
from agent_utilities.models import events
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.streaming.translation import EventTranslator

_MOST_UNREAD = 16
# To wait inside a tool or a declared write could run out its time, and leave in doubt what it had done.
_MOST_UNREAD_MIDWAY = 1_000


class EventQueue:
    """Queues a run's public events for one reader.

    Events come from any thread. The reader is on the event loop that made the queue.
    """

    def __init__(self) -> None:
        self.ledger: Ledger | None = None
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._has_news = asyncio.Event()
        self._unread: deque[public.Event] = deque()
        self._unread_text: dict[int, list[str]] = {}
        """The unread pieces of text, by reply. However many come while the reader is away, they are one event."""
        self._go_ahead: Future[None] | None = None
        self._has_ended = False

    def watch(self, run: Run, budget: ExecutionBudget, state: GraphState, recorder: Recorder) -> events.Emit:
        """Return the reader of the run's events, and apply backpressure to the run from here on."""
        self.ledger = run.ledger
        run.backpressure.append(self._backpressure)
        return EventTranslator(run, budget, state, recorder, self._put).read

    def end(self) -> None:
        """Mark the run as ended, and wake the reader and all that waits for it."""
        with self._lock:
            self._has_ended = True
            self._let_go()
        self._has_news.set()

    async def has_more(self) -> bool:
        """Wait until there is an event to take, or return False once the run has ended and all is read."""
        while not (self._unread or self._has_ended):
            await self._has_news.wait()
            self._has_news.clear()
        return bool(self._unread)

    def take(self) -> public.Event:
        """Return the next event."""
        with self._lock:
            event = self._unread.popleft()
            if isinstance(event, public.TextDelta):
                event = event.model_copy(update={"text": "".join(self._unread_text.pop(event.reply))})
            if len(self._unread) < _MOST_UNREAD:
                self._let_go()
        return event

    def _put(self, event: public.Event) -> None:
        with self._lock:
            if isinstance(event, public.TextDelta):
                pieces = self._unread_text.setdefault(event.reply, [])
                pieces.append(event.text)
                if len(pieces) > 1:
                    return
            self._unread.append(event)
            if len(self._unread) == 1:
                with suppress(RuntimeError):  # The reader's loop has closed.
                    self._loop.call_soon_threadsafe(self._has_news.set)

    def _backpressure(self, action: Action, caller: Caller | None) -> Future[None] | None:
        enclosing = caller.enclosing if caller else Enclosing()
        if enclosing.may_block_the_loop:  # The reader may be unable to read until it returns.
            return None
        is_midway = any(it.kind == "tool" or it.write_id for it in enclosing.tries)
        with self._lock:
            if self._has_ended or len(self._unread) < (_MOST_UNREAD_MIDWAY if is_midway else _MOST_UNREAD):
                return None
            self._go_ahead = self._go_ahead or new_alarm()
            return self._go_ahead

    def _let_go(self) -> None:
        if self._go_ahead:
            self._go_ahead.set_result(None)
            self._go_ahead = None
