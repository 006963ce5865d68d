"""Decides what becomes of a POST to a paid endpoint inside a run: metered, counted as a retry, refused or passed on."""

import logging
from typing import NamedTuple

from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.context import Caller, current_caller
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.transport.apis import APIS
from agent_utilities.metering.transport.http import Changes, HttpRequest, ResponseT, send_within
from agent_utilities.metering.transport.raw import RawRequest, provider_at
from agent_utilities.metering.transport.replies import Reply
from agent_utilities.models.endpoints import Endpoint, endpoint_at, fields_of
from agent_utilities.models.errors import BudgetExceeded, ConfigurationError, StoreFailed

logger = logging.getLogger("agent_utilities")


class PaidCall(NamedTuple):
    """A POST to the path of a paid endpoint, from inside a run."""

    caller: Caller
    endpoint: Endpoint
    model_in_path: str | None


def posting_caller(method: str) -> Caller | None:
    """Return the caller, if this is a POST inside a run. It is all that other traffic pays for the patches."""
    return current_caller() if method == "POST" else None


def paid_call(caller: Caller, path: str) -> PaidCall | None:
    """Return the paid call that a POST to `path` may be."""
    found = endpoint_at(path)
    return PaidCall(caller, *found) if found else None


async def exchange(call: PaidCall, request: HttpRequest[ResponseT]) -> ResponseT:
    """Send a request under the run's budget and return its response, or raise why it may not be sent."""
    caller, api = call.caller, APIS.get(call.endpoint.api or "")  # type: ignore[arg-type]
    attempt = caller.enclosing.request
    if isinstance(attempt, Attempt) and attempt.expects_a_request:  # pydantic-ai is sending it, and it has its hold.
        if api:
            return (await send_within(attempt, request, api.reply(attempt.model_name)))[0]
        return (await send_within(attempt, request, Reply(attempt.model_name), tap=None))[0]

    is_a_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    was_over = is_a_retry and caller.ledger.check({}) is not None
    try:
        return await _send_raw(call, request)
    except (BudgetExceeded, ConfigurationError, StoreFailed, RuntimeError) as denial:
        is_refused = isinstance(denial, ConfigurationError)
        if is_refused and not is_a_retry:  # No ledger keeps this one, and the client may swallow it.
            logger.warning("%s", denial)
        # This SDK took the last denial for a lost connection, and would go on trying.
        if is_a_retry and (was_over or is_refused) and (refusal := request.final_refusal(str(denial))) is not None:
            return refusal
        raise


async def _send_raw(call: PaidCall, request: HttpRequest[ResponseT]) -> ResponseT:
    caller, endpoint, body = call.caller, call.endpoint, {}
    if request.headers.get("content-encoding", "identity") != "identity":
        # Its body cannot be read, so it is known only by its host, or by a path that other services do not have.
        is_known = provider_at(request.origin + request.path) is not None
        is_paid = is_known or not endpoint.fields or endpoint.api in ("chat", "gemini")
    else:
        if endpoint.fields and not request.headers.get("content-type", "").startswith("multipart/"):
            body = fields_of(await request.read_body())
        is_paid = endpoint.is_addressed_by(body)
    if not is_paid:
        return await request.send(Changes())

    has_cost_cap, blocks = caller.ledger.has_cost_cap, caller.enclosing.blocks
    if api := endpoint.api_for(body):
        needs_a_bound = has_cost_cap and all(it.is_a_price for it in blocks)
        raw = RawRequest(caller, request, api, call.model_in_path, body, needs_a_bound=needs_a_bound)
        return await raw.send()
    caller.raise_if_over()
    if has_cost_cap and not blocks:
        raise ConfigurationError(
            f"Nothing bounds what POST {request.path} can cost, so max_cost_usd could not hold. Say how much to hold "
            'for it, by sending it inside `with current_run().spend("its name", max_usd=...)`.'
        )
    name = str(body.get("model") or request.path.rpartition("/")[2])
    # It counts as a request, though what it costs is not known here.
    attempt = await Attempt.admit(caller, Claim(is_model_request=True), name, is_blocking=request.is_blocking)
    try:
        return (await send_within(attempt, request, Reply(name), tap=None))[0]
    finally:
        attempt.settle(Bill())
