"""The bodies of the service's requests, and how they are read and checked."""

import asyncio
import json
from typing import Annotated, Any, Self, TypeVar

from fastapi import HTTPException, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from agent_utilities.models.labels import checked_conversation_id, checked_labels
from agent_utilities.models.result import Outcome
from agent_utilities.models.usage import ExecutionBudget
from agent_utilities.orchestration.listing import MOST_LISTED
from agent_utilities.targets.problems import problems_in

SECONDS_FOR_A_CALLER = 30
"""How long a caller can take to send its headers or its body, or go without reading its answer."""

_RunId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$")]


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


Decisions = dict[str, str | tuple[str, Any]]
"""What each word may be depends on what is pending, so the resume checks that."""


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    budget: ExecutionBudget | None = None
    """Caps below the server's. Those that are left out are the server's."""
    run_id: _RunId | None = None
    """For the new run. With it, a caller that loses the answer can find the run, and cannot start it twice."""
    stream: StrictBool | None = None
    """Answer with server-sent events. By default, if the Accept header asks for them."""
    background: StrictBool = False
    """Answer 202 with the run's id, and go on with it whether or not anyone is connected."""
    labels: Annotated[dict[str, str], AfterValidator(checked_labels)] = {}
    """Your own tags, by which to list runs."""

    @model_validator(mode="after")
    def _has_one_way_to_answer(self) -> Self:
        if self.background and self.stream:
            raise ValueError("a run in the background has its events at /runs/ID/events, so drop stream")
        return self


class Invocation(Body):
    prompt: Annotated[str, AfterValidator(_not_blank)]
    conversation_id: Annotated[str | None, AfterValidator(checked_conversation_id)] = None
    """The chat that this is a turn of. The store keeps its history."""


class Resumption(Body):
    budget: ExecutionBudget
    """Caps below the server's, or `{}` for those. Nothing is topped up by itself."""
    decisions: Decisions = {}
    decided_by: Annotated[str, Field(max_length=60)] | None = None
    """Who made the decisions, for the audit log. A tenant's name is put before it."""
    reason: str | None = None


PageSize = Annotated[int, Field(ge=1, le=MOST_LISTED)]


class Listing(BaseModel):
    """The query string of `GET /runs`. A filter that is misspelt must not list everything."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    outcome: Outcome | None = None
    """It matches only runs that have not been resumed."""
    label: list[str] = []
    """NAME=VALUE. Can be repeated."""
    conversation_id: str | None = None
    limit: PageSize = 50
    before: str | None = None
    """The `next` of the page before."""


BodyT = TypeVar("BodyT", bound=Body)
ModelT = TypeVar("ModelT", bound=BaseModel)


def check_headers(request: Request, most_bytes: int) -> None:
    """Raise a 415 for a body that is declared as other than JSON, or a 413 if its declared length is too large.

    Some clients, such as AWS's, declare no type or only bytes. A browser must declare JSON, since any web page can
    send a body with no type, and no preflight asks first.
    """
    declared = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_from_a_browser = "origin" in request.headers or "sec-fetch-site" in request.headers
    if declared != "application/json" and (is_from_a_browser or declared not in ("", "application/octet-stream")):
        raise HTTPException(415, "Send the body as JSON, with Content-Type: application/json.")
    length = request.headers.get("content-length", "")
    if length.isdecimal() and (len(length) > 20 or int(length) > most_bytes):
        raise _too_large(most_bytes)


async def read(request: Request, model: type[ModelT], most_bytes: int) -> ModelT:
    """Read a request's body as `model`, within limits of size and time, or raise an `HTTPException`."""
    content = bytearray()
    try:
        async with asyncio.timeout(SECONDS_FOR_A_CALLER):
            async for chunk in request.stream():
                content += chunk
                if len(content) > most_bytes:
                    raise _too_large(most_bytes)
    except (TimeoutError, ClientDisconnect):
        late = f"The body did not arrive within {SECONDS_FOR_A_CALLER} s."
        raise HTTPException(408, late, {"Connection": "close"}) from None
    try:
        data = json.loads(content, object_pairs_hook=_without_twins)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = problems_in(model, error.errors(), data)
        raise HTTPException(
            422, " ".join(f"{'.'.join(map(str, at)) or 'body':.200}: {it}" for at, it in problems)
        ) from None


def lowered(most: ExecutionBudget, asked: ExecutionBudget | None) -> ExecutionBudget:
    """Return the server's budget with the caps that a request asked for, or raise a 422 if it would raise one."""
    caps = asked.model_dump(exclude_unset=True) if asked else {}
    for name, cap in caps.items():
        if (limit := getattr(most, name)) is not None and (cap is None or cap > limit):
            raise HTTPException(422, f"budget.{name}: a request can only lower the server's cap, which is {limit}.")
    return most.model_copy(update=caps)


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a repeated key: the last of two caps would silently win."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r:.80} is there twice")
        members[key] = value
    return members


def _too_large(most_bytes: int) -> HTTPException:
    return HTTPException(413, f"The body is over the limit of {most_bytes:,} bytes.", {"Connection": "close"})
