"""Puts a run's public events in the store, numbered, for those who follow it from any process."""

import asyncio
import itertools
import json
import threading
from contextlib import suppress

from agent_utilities import events as public
from agent_utilities.background.polling import wake_followers
from agent_utilities.context import Run
from agent_utilities.graph.state import GraphState
from agent_utilities.models import events
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.recorder import Recorder
from agent_utilities.store.history import StoredRun
from agent_utilities.streaming.translation import EventTranslator

# A commit for each token would cost more than all the rest of the run.
_TEXT_SECONDS = 0.05


class EventPublisher:
    """Watches one stored run, and queues its public events for the store. No reader can hold the run back."""

    def __init__(self, taken_over: StoredRun | None = None, last_id: int = 0) -> None:
        """`taken_over` is the run as its last worker left it, with events up to `last_id`."""
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self.run_id: asyncio.Future[str] = self._loop.create_future()
        """A future for the run's id, which is done once the run has begun."""
        self._taken_over, self._ids = taken_over if last_id else None, itertools.count(last_id + 1)
        self._texts: dict[int, list[public.TextDelta]] = {}
        """The pieces of each reply that are waiting to be joined."""

    def watch(self, run: Run, budget: ExecutionBudget, state: GraphState, recorder: Recorder) -> events.Emit:
        assert run.record is not None
        outbox = self._outbox = run.record.outbox
        outbox.closed.add_done_callback(lambda _: wake_followers(outbox.address, outbox.run_id))
        translator = EventTranslator(run, budget, state, recorder, self._put)

        def read(event: events.Event) -> None:
            if isinstance(event, events.RunStarted):
                self.run_id.set_result(run.id)
                if stored := self._taken_over:  # A worker that was drained has told its own ends.
                    return translator.take_over(stored.missing_ends if stored.has_died else ())
            return self._flush() if isinstance(event, events.RunFinished) else translator.read(event)

        return read

    def _put(self, event: public.Event) -> None:
        if not isinstance(event, public.TextDelta):
            return self._flush(event)
        with self._lock:
            if not self._texts:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self._loop.call_later, _TEXT_SECONDS, self._flush)
            self._texts.setdefault(event.reply, []).append(event)
        return None

    def _flush(self, *then: public.Event) -> None:
        """Queue the text that is waiting, as one event for each reply, and `then` any that follows it."""
        with self._lock:
            texts, self._texts = self._texts.values(), {}
            joined = (
                first.model_copy(update={"text": first.text + "".join(it.text for it in more)})
                for first, *more in texts
            )
            for event in (*joined, *then):
                self._outbox.publish(next(self._ids), json.dumps(event.model_dump(mode="json"), separators=(",", ":")))
