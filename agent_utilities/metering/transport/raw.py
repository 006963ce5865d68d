"""Meters a model request that a raw client makes, by the rules that hold for an agent's."""

import json
import re
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, Generic
from weakref import WeakKeyDictionary

from genai_prices.data_snapshot import get_snapshot
from pydantic_ai.models import Model
from pydantic_core import to_json

from agent_utilities.budget.prices import NoTariff
from agent_utilities.context import Caller, Run, detached
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.conversation import Conversation, ModelLimits, tariff_for
from agent_utilities.metering.embeddings import EmbeddingRequest
from agent_utilities.metering.estimate import STORED_INPUT, Contents
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.providers.openai import rejects_the_field
from agent_utilities.metering.quote import Quote
from agent_utilities.metering.request import MeteredRequest
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.metering.throttle import throttle_of
from agent_utilities.metering.transport import inputs
from agent_utilities.metering.transport.apis import APIS
from agent_utilities.metering.transport.http import Changes, HttpRequest, ResponseT, send_within
from agent_utilities.metering.transport.replies import Json, Reply, Tap
from agent_utilities.metering.underlying import named_model
from agent_utilities.models.endpoints import ApiName
from agent_utilities.models.errors import BudgetExceeded, ReplyCut

_COUNT = re.compile(rb'"(?:input_tokens|totalTokens)"\s*:\s*(\d+)')
_WRITTEN = re.compile(rb'"(?:content|text|delta|thinking|arguments|partial_json)"\s*:\s*"((?:[^"\\]|\\.)*+)"')
_MOST_CONVERSATIONS = 32

_conversations: WeakKeyDictionary[Run, deque[tuple[Model, ModelLimits]]] = WeakKeyDictionary()
_lock = threading.Lock()
_rejected_fields: set[tuple[Model, str]] = set()


class RawRequest(Generic[ResponseT]):
    """One request of a raw client. It is sent again only because of what we changed in it: the client does the rest."""

    def __init__(
        self,
        caller: Caller,
        http: HttpRequest[ResponseT],
        api: ApiName,
        model_in_path: str | None,
        body: Json,
        *,
        needs_a_bound: bool,
    ) -> None:
        self._caller, self._http, self._body, self._needs_a_bound = caller, http, body, needs_a_bound
        self._api_name, self._api = api, APIS[api]
        self._model = self._model_asked(model_in_path, body.get("model"))
        self._is_signed = http.headers.get("authorization", "").startswith("AWS4-")
        """Whether its body is signed, and so cannot be changed."""
        self._throttle = throttle_of(self._model, _api_key_in(http.headers))
        self._dropped: set[str] = set()

    def _model_asked(self, *names: object) -> Model:
        """Return the first of these models that has a price. Azure goes by the path, whatever the body names."""
        url = self._http.origin + self._http.path
        system, given = provider_at(url) or self._api.system, list(filter(None, names)) or [self._http.origin]
        models = [named_model(str(it).removeprefix("models/"), system, url) for it in given]
        priced = (
            it for it in models if not isinstance(tariff_for(it, self._caller.run, needs_a_price=False), NoTariff)
        )
        return next(priced, models[0])

    @property
    def _is_a_stream(self) -> bool:
        return bool(self._body.get("stream")) or "stream" in self._http.path.rpartition(":")[2]

    @property
    def _adds_usage(self) -> bool:
        """Whether it is a Chat stream that reports its usage only because we ask for that."""
        body = self._body
        if self._api_name != "chat" or not body.get("stream") or self._is_signed:
            return False
        options = body.get("stream_options") or {}
        lacks_it = isinstance(options, dict) and not options.get(
            "include_usage"
        )  # Any other is the server's to refuse.
        return lacks_it and (self._model, "stream_options") not in _rejected_fields

    async def send(self) -> ResponseT:
        """Send it under a hold, and return its response. A stream is settled when it has arrived."""
        if self._api_name.endswith("embeddings"):
            return await self._embed()
        http, request = self._http, MeteredRequest(Conversation(self._caller, is_private=True), self._quote())
        request.insists = True  # Its client decides when to give up.
        if "per_request_input_tokens_limit" not in self._caller.run.guards.model_fields_set:
            request.input_limit = None  # An agent's input is cut to fit the default. This would only be stopped.
        while True:
            attempt = await request.reserve((self,), is_blocking=http.is_blocking, is_a_stream=self._is_a_stream)
            reply = self._api.reply(self._model.model_name)
            tap = partial(_MeteringTap, self, request, attempt, hides_usage=self._adds_usage)
            try:
                sent = self._capped(request, attempt)
                body = None if sent == self._body else _dumped(sent)
                response, is_a_stream = await send_within(attempt, http, reply, body, tap)
            except BaseException as error:
                request.fail(attempt, error)
                raise
            if is_a_stream:
                return response
            if reply.error and not reply.has_usage:
                request.fail(attempt, reply.error)
                if not (request.mends_after(reply.error, attempt) or self._drops_a_field_after(reply.error, sent)):
                    return response
            elif self.accepts(request, attempt, reply):
                return response
            elif reply.tools_run or self._body.get("conversation"):  # The provider would do those again, or keep both.
                raise _cut_for_good(attempt)

    def accepts(self, request: MeteredRequest, attempt: Attempt, reply: Reply) -> bool:
        """Settle a reply, and return whether the client may have it. Raise if our cap cut it and no more is left."""
        limits, response = request.quote.limits, reply.as_response()
        try:
            is_accepted = request.accepts(attempt, response)
        except ReplyCut:  # By the model's own limit. Without us, the client would get that reply too.
            if limits.is_output_limit_a_guess:
                raise
            is_accepted = True
        if is_accepted and response.usage.input_tokens:
            inputs.remember(reply, response.usage.input_tokens, response.usage.output_tokens)
            with _lock:
                self._conversations().append((self._model, limits))
        return is_accepted

    def _quote(self) -> Quote:
        model, given = self._model, inputs.Input(self._api, self._body)
        options = RequestSettings(model, quirks_of(model), {"extra_body": given.options})
        options.add_to(given.contents)
        quote = Quote(
            self._caller,
            model,
            self._limits(given.contents),
            options,
            given.contents,
            self._count,
            needs_a_bound=self._needs_a_bound,
            tools=given.paid_tools,
            wants_images="image" in model.model_name,
        )
        quote.limits.throttle, quote.takes_all_room = self._throttle, self._is_a_stream
        if self._is_a_stream or self._body.get("conversation"):
            quote.can_ask_again = False
        if self._api_name == "compaction":
            quote.hold_for_a_summary()
        elif self._api_name == "messages" and self._body.get("max_tokens") == 0:  # It only warms the cache.
            quote.uncapped_output = 0
        elif self._is_signed:
            quote.uncapped_output = quote.uncapped_output or quote.output_ceiling
        return quote

    def _limits(self, contents: Contents) -> ModelLimits:
        """Return the model's limits, with what was learned from the request that this one goes on from, if any."""
        with _lock:
            known = self._conversations()
            earlier: list[ModelLimits] = [limits for model, limits in known if model is self._model]
            for limits in reversed(earlier) if STORED_INPUT not in contents.files else ():  # That may have grown.
                if (files := limits.estimator.files_before(contents.texts)) is not None:
                    known.remove((self._model, limits))
                    contents.files[: len(files)] = files
                    return limits
        limits = ModelLimits(self._model, self._caller.run)
        for last in earlier[-1:]:  # Or a server that rejects our usual cap would be sent it every time.
            limits.roomy_output = min(last.roomy_output, last.output_limit or last.roomy_output)
        return limits

    def _conversations(self) -> deque[tuple[Model, ModelLimits]]:
        return _conversations.setdefault(self._caller.run, deque(maxlen=_MOST_CONVERSATIONS))

    def _capped(self, request: MeteredRequest, attempt: Attempt) -> Json:
        """Return the body to send."""
        body = self._body
        if request.quote.uncapped_output is None:
            is_older = request.sends_older_cap_field or (self._model, "max_completion_tokens") in _rejected_fields
            body = self._api.with_cap(body, attempt.hold.output_cap, in_older_field=is_older)
        if self._adds_usage:
            body = body | {"stream_options": {**(body.get("stream_options") or {}), "include_usage": True}}
        return body

    def _drops_a_field_after(self, error: BaseException, sent: Json) -> bool:
        """Whether `error` rejects a field that we added, and that this model will not be sent again."""
        for field in ("stream_options", "max_completion_tokens"):
            is_ours = field in sent and sent[field] != self._body.get(field) and field not in self._dropped
            if is_ours and rejects_the_field(error, field):
                self._dropped.add(field)
                _rejected_fields.add((self._model, field))
                return True
        return False

    async def _count(self) -> int | None:
        if not self._api.counter or self._is_signed:
            return None
        path, body = self._api.for_counter(self._http.path, self._body)
        try:
            with detached():
                response = await self._http.send(Changes(_dumped(body), path, self._caller.ledger.seconds_to_wait))
            count = _COUNT.search(await self._http.read(response, self._caller.ledger))
        except Exception:
            return None  # The bound stands.
        return int(count[1]) if count and self._http.head_of(response)[0] == 200 else None

    async def _embed(self) -> ResponseT:
        given, reply = inputs.to_embed(self._api, self._body), self._api.reply(self._model.model_name)
        request = EmbeddingRequest(self._caller, self._model, given, needs_a_bound=self._needs_a_bound)
        request.throttle = self._throttle
        attempt = await request.reserve(is_blocking=self._http.is_blocking)
        try:
            response, _ = await send_within(attempt, self._http, reply)
        except BaseException as error:
            attempt.fail(error, may_be_billed=True)
            raise
        if reply.error:
            attempt.fail(reply.error, may_be_billed=True)
        else:
            request.settle(attempt, reply.usage(), reply.model_name)
        return response


class _MeteringTap(Tap):
    """Settles a raw stream as it ends. The client gets its last events only then, and never if our cap cut it."""

    reads_ahead = True

    def __init__(
        self, raw: RawRequest[Any], request: MeteredRequest, attempt: Attempt, reply: Reply, *, hides_usage: bool
    ) -> None:
        super().__init__(reply)
        self._raw, self._request, self._attempt = raw, request, attempt
        self._hides_usage, self._held_back = hides_usage, b""
        self._seen: list[bytes] = []  # Few streams are closed early, so only those are searched.

    def passing(self, event: bytes, data: Any) -> Iterator[bytes]:
        reply, ledger = self.reply, self._attempt.caller.ledger
        self._seen.append(event)
        # A client that did not ask for the usage may not expect an event with no choices.
        if not (self._hides_usage and isinstance(data, dict) and data.get("usage") and not data.get("choices")):
            self._held_back += event
        if not self._attempt.is_settled:
            if reply.is_over and reply.has_ended and (reply.has_usage or not reply.error):
                if not self._raw.accepts(self._request, self._attempt, reply):
                    raise _cut_for_good(self._attempt)
            elif reply.is_over or reply.error:
                self.close(reply.error)
            elif ledger.seconds_left == 0:  # Nothing else can end a stream that a thread is reading.
                raise ledger.deny_wait(0)
            elif reply.has_ended:
                return  # Its usage is still to come.
        if passed := self._held_back:
            self._held_back = b""
            yield passed

    def close(self, error: BaseException | None = None) -> None:
        attempt, reply, failure = self._attempt, self.reply, error if isinstance(error, Exception) else None
        if attempt.is_settled:
            return
        if reply.is_over or (failure and not isinstance(failure, BudgetExceeded)):
            self._request.forfeit(attempt, reply.as_response(), failure)
        else:
            self._request.close(
                attempt, reply.as_response(), failure, sum(map(len, _WRITTEN.findall(b"".join(self._seen))))
            )


def _api_key_in(headers: Mapping[str, str]) -> str:
    bearer = headers.get("authorization", "").removeprefix("Bearer ")
    return headers.get("x-api-key") or headers.get("api-key") or bearer


def _cut_for_good(attempt: Attempt) -> ReplyCut:
    return ReplyCut(
        f"A reply was cut short at {attempt.hold.output_cap:,} tokens, by the output cap that the budget gave it, and "
        "cannot be asked for again. Give the request a max_tokens of its own, and the run room for that."
    )


@lru_cache(maxsize=256)
def provider_at(url: str) -> str | None:
    """Return the provider that the price list has for this URL, if it has one."""
    try:
        return get_snapshot().find_provider(None, None, url).id
    except LookupError:
        return None


def _dumped(body: Json) -> bytes:
    try:
        return to_json(body)
    except ValueError:  # It has a lone surrogate, which only an escape can carry.
        return json.dumps(body).encode()
