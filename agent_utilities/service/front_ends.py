"""Speaks the Vercel AI SDK's stream and AG-UI, through pydantic-ai's adapters."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from ag_ui.core import CustomEvent as AgUiCustomEvent, RunErrorEvent
from fastapi import HTTPException, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_ai import CustomEvent
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextContent,
    TextPart,
    TextPartDelta,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.ui import NativeEvent, UIEventStream
from pydantic_ai.ui.ag_ui import AGUIAdapter, AGUIEventStream
from pydantic_ai.ui.vercel_ai import VercelAIAdapter, VercelAIEventStream
from pydantic_ai.ui.vercel_ai.response_types import DataChunk, ErrorChunk

from agent_utilities import events
from agent_utilities.models.errors import AwaitsApproval, ConfigurationError
from agent_utilities.models.result import GraphResult
from agent_utilities.models.text import as_json, digest
from agent_utilities.models.turns import for_the_user
from agent_utilities.models.usage import Usage
from agent_utilities.orchestration.request import Query
from agent_utilities.service import bodies
from agent_utilities.streaming.answer import AnswerText

logger = logging.getLogger("agent_utilities")

Protocol = Literal["vercel", "ag-ui"]

_LOST = "The connection to the run was lost."
_OF_A_PENDING = {"id", "kind", "step_id", "summary", "details", "json_schema", "problem"}


def checked_chat_id(id: str) -> str:
    """Return the id that a browser gives its chat, or raise `ValueError`. With a colon it could pose as a user's."""
    if not re.fullmatch(r"[A-Za-z0-9_.@|=+~-]{1,200}", id):
        raise ValueError("it should be up to 200 ASCII letters, digits and _.@|=+~-")
    return id


class Resume(BaseModel):
    """A browser's decisions on what a turn of its chat left pending."""

    model_config = ConfigDict(extra="forbid")

    run_id: str
    decisions: bodies.Decisions = {}


class _Forwarded(BaseModel):
    resume: Resume | None = None


class _VercelBody(BaseModel):
    id: Annotated[str, AfterValidator(checked_chat_id)]
    messages: list[Any]
    resume: Resume | None = None
    trigger: Any = None
    message_id: Any = Field(None, alias="messageId")

    @property
    def request_id(self) -> object:
        """The id of a message that is new. To regenerate or edit one reuses its id, and a request says if it does."""
        is_new = self.trigger == "submit-message" and self.message_id is None
        last = self.messages[-1] if self.messages else None
        return last.get("id") if is_new and isinstance(last, dict) else None


class _AgUiBody(BaseModel):
    thread_id: Annotated[str, AfterValidator(checked_chat_id), Field(alias="threadId")]
    run_id: Annotated[str, Field(alias="runId", max_length=200)]
    messages: list[Any]
    forwarded: _Forwarded | None = Field(None, alias="forwardedProps")


@dataclass(frozen=True)
class ChatRequest:
    """What a browser asks: the answer to its last message, or a resume. The history that it sends is not trusted."""

    front_end: "FrontEnd"
    chat_id: str
    query: Query
    resume: Resume | None
    key: str | None
    """What it shares only with its own repeats. None if its protocol does not tell those from a new request."""


async def read_chat(request: Request, protocol: Protocol, most_bytes: int) -> ChatRequest:
    """Read a front end's request, or raise an `HTTPException`."""
    if protocol not in ("vercel", "ag-ui"):
        raise ConfigurationError(f'protocol must be "vercel" or "ag-ui", not {protocol!r}.')
    bodies.check_headers(request, most_bytes)
    front_end: FrontEnd
    if protocol == "vercel":
        vercel = await bodies.read(request, _VercelBody, most_bytes)
        front_end, chat_id, messages, resume = Vercel(), vercel.id, vercel.messages, vercel.resume
        request_id = vercel.request_id
    else:
        ag_ui = await bodies.read(request, _AgUiBody, most_bytes)
        front_end, chat_id, messages = AgUi(ag_ui.thread_id, as_json(ag_ui.run_id)), ag_ui.thread_id, ag_ui.messages
        resume, request_id = ag_ui.forwarded.resume if ag_ui.forwarded else None, ag_ui.run_id
    query = "" if resume else _query_in(front_end, messages)
    # With what it asks, so that a client which reuses an id never gets the answer to something else.
    key = digest([request_id, resume or messages[-1]]) if request_id else None
    return ChatRequest(front_end, chat_id, query, resume, key)


def _query_in(front_end: "FrontEnd", messages: list[Any]) -> Query:
    if not (messages and isinstance(last := messages[-1], dict) and last.get("role") == "user"):
        raise HTTPException(422, "messages: the last should be the user's.")
    try:
        parts = [part for message in front_end.load(as_json(last)) for part in message.parts]
    except (ValueError, AssertionError) as error:
        first = error.errors()[0] if isinstance(error, ValidationError) else None
        problem = f"{first['loc'][-1]}: {first['msg']}" if first and first["loc"] else error
        raise HTTPException(422, f"messages: the last cannot be read: {problem!s:.200}.") from None
    contents = (part.content for part in parts if isinstance(part, UserPromptPart))
    items: list[UserContent] = [item for it in contents for item in ([it] if isinstance(it, str) else it)]
    items = [it.content if isinstance(it, TextContent) else it for it in items]
    items = [it for it in items if not isinstance(it, str) or it.strip()]
    # A URL would be fetched, and an uploaded file read, with the server's own rights.
    if not items or not all(isinstance(it, str | BinaryContent) for it in items):
        raise HTTPException(422, "messages: the last should have text, or files as data and not by reference.")
    return items[0] if len(items) == 1 and isinstance(items[0], str) else items


@dataclass(kw_only=True)
class _Data(CustomEvent, name="agent_utilities_data"):
    """Carries one of a protocol's own data events through its adapter."""

    payload: Any

    def to_payload(self) -> Any:
        return self.payload


class _NoAnswer(Exception):
    """Ends a front end's stream with an error. Its message reaches the browser."""


class FrontEnd(ABC):
    """Tells a browser of one run: the answer's text as the message, and how the run stands as data."""

    headers: Mapping[str, str] = {}

    @abstractmethod
    def load(self, message: dict[str, Any]) -> list[ModelMessage]:
        """Read one of the protocol's messages."""

    @abstractmethod
    def _adapter(self, run_id: str) -> UIEventStream[Any, Any, Any, Any]: ...

    @abstractmethod
    def _payload(self, name: str, id: str, value: Any) -> object:
        """Return the protocol's event for some data. Where it can, later data with the same `id` takes its place."""

    @abstractmethod
    def _error(self, message: str) -> object: ...

    def cut_off(self, run_id: str) -> str:
        """Return the frame that ends a stream before its run has ended, so that it does not pass for whole."""
        return self._adapter(run_id).encode_event(self._error(_LOST))

    def frames(self, run_id: str, run: AsyncIterator[events.Event[Any]]) -> AsyncIterator[str]:
        """Translate a run's events into the protocol's frames."""
        adapter = self._adapter(run_id)
        return adapter.encode_stream(adapter.transform_stream(self._native(run_id, run)))

    async def _native(self, run_id: str, run: AsyncIterator[events.Event[Any]]) -> AsyncGenerator[NativeEvent]:
        answer, open_part, items = AnswerText(), None, set[str]()
        yield _Data(payload=self._payload("run", "run", {"run_id": run_id}))
        try:
            async for event in run:
                if isinstance(event, events.StepStarted) and event.item_of:
                    items.add(event.step_id)
                if (piece := answer.read(event)) and piece.part == open_part:
                    yield PartDeltaEvent(index=piece.part, delta=TextPartDelta(piece.text))
                elif piece:
                    for part in answer.take_discarded():  # Only now, or a turn that is stopped would lose its text.
                        yield _Data(payload=self._payload("discarded", f"discarded:{part}", {"part": part}))
                    yield PartStartEvent(index=(open_part := piece.part), part=TextPart(piece.text))
                if isinstance(event, events.RunFinished) and open_part is not None:
                    yield PartEndEvent(index=open_part, part=TextPart(""))
                for name, id, value in _data_in(event, items):
                    yield _Data(payload=self._payload(name, id or name, as_json(value)))
                if isinstance(event, events.RunFinished):
                    _raise_if_failed(event.result)
        except _NoAnswer:
            raise
        except Exception as error:  # The adapter would send its message to the browser.
            logger.warning("Run %s could not be followed to its end: %s", run_id, error)
            raise _NoAnswer(_LOST) from None


class Vercel(FrontEnd):
    """The UI message stream of the Vercel AI SDK."""

    headers = VercelAIEventStream().response_headers or {}

    def load(self, message: dict[str, Any]) -> list[ModelMessage]:
        body = json.dumps({"trigger": "submit-message", "id": "", "messages": [{"id": ""} | message]})
        return VercelAIAdapter.load_messages(VercelAIAdapter.build_run_input(body.encode()).messages)

    def _adapter(self, run_id: str) -> UIEventStream[Any, Any, Any, Any]:
        # With the run's id for the message's, one that is rejoined takes the place of its own start.
        return VercelAIEventStream(server_message_id=run_id, keepalive_interval=None)

    def _payload(self, name: str, id: str, value: Any) -> object:
        return DataChunk(type=f"data-{name}", id=id, data=value)

    def _error(self, message: str) -> object:
        return ErrorChunk(error_text=message)


@dataclass
class AgUi(FrontEnd):
    """AG-UI, in which a browser names its thread and its run."""

    thread_id: str
    run_id: str

    def load(self, message: dict[str, Any]) -> list[ModelMessage]:
        body = json.dumps({"threadId": "", "runId": "", "messages": [{"id": ""} | message]})
        return AGUIAdapter.load_messages(AGUIAdapter.build_run_input(body.encode()).messages)

    def _adapter(self, run_id: str) -> UIEventStream[Any, Any, Any, Any]:
        return AGUIEventStream(thread_id=self.thread_id, run_id=self.run_id, keepalive_interval=None)

    def _payload(self, name: str, id: str, value: Any) -> object:
        return AgUiCustomEvent(name=name, value=value)

    def _error(self, message: str) -> object:
        return RunErrorEvent(message=message)


def _data_in(event: events.Event[Any], items: Container[str]) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Yield the name, any id and the value of the data for an event. Nothing that a step or a tool gave is in it."""
    match event:
        case events.StepStarted(step_id=id) | events.StepFinished(step_id=id) | events.StepFailed(step_id=id):
            if id not in items:  # A mapped step can have thousands of items.
                is_waiting = isinstance(event, events.StepFailed) and event.cause == AwaitsApproval.__name__
                status = "waiting" if is_waiting else event.type.removeprefix("step_")
                yield "step", f"step:{id}", {"step_id": id, "status": status}
        case events.Spent():
            yield "spend", None, _spend(event.usage)
        case events.RunFinished(result=result):
            metadata = result.metadata
            yield "spend", None, _spend(metadata.usage)
            for it in result.handoff.pending if result.handoff else ():
                shown = for_the_user(it).model_dump(include=_OF_A_PENDING)
                yield "pending", it.id, {"run_id": metadata.run_id, **shown}
            ending = metadata.model_dump(include={"run_id", "outcome", "budget_dimension"})
            yield "result", None, ending | {"dropped_turns": result.results.dropped_turns}


def _spend(usage: Usage) -> dict[str, Any]:
    return usage.model_dump(mode="json", include={"cost_usd", "total_tokens"})


def _raise_if_failed(result: GraphResult[Any]) -> None:
    """Raise for a run that has no answer, and is not waiting or stopped on purpose. Its own error is not for users."""
    metadata = result.metadata
    if result.results.output is None and metadata.outcome not in ("ok", "needs_review", "cancelled"):
        cap = f" ({metadata.budget_dimension})" if metadata.budget_dimension else ""
        raise _NoAnswer(f"There is no answer: the run ended {metadata.outcome}{cap}.")
