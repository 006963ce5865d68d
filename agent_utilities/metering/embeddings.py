"""Meters requests for embeddings."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingResult, EmbeddingSettings, WrapperEmbeddingModel
from pydantic_ai.embeddings.result import EmbedInputType
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from agent_utilities.budget.admission import Hold, NoRoom
from agent_utilities.budget.claim import Bill, Claim, to_picos
from agent_utilities.budget.prices import PriceTerms
from agent_utilities.budget.threads import task_or_thread
from agent_utilities.context import Caller
from agent_utilities.metering import holds
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.conversation import tariff_for
from agent_utilities.metering.failures import may_be_billed
from agent_utilities.metering.providers.openai import vocabulary_of
from agent_utilities.metering.retries import Retries, retries_of_client
from agent_utilities.metering.throttle import throttle_of
from agent_utilities.metering.tokenizer import LocalCounter, counted
from agent_utilities.models.text import byte_length

_TOKENS_PER_INPUT = 16
_TERMS = PriceTerms()


class EmbeddingRequest:
    """One request for embeddings, whichever client sends it. Each input is a text, or a number of tokens."""

    def __init__(
        self, caller: Caller, model: Model | EmbeddingModel, inputs: Sequence[str | int], *, needs_a_bound: bool
    ) -> None:
        self.throttle = throttle_of(model)
        self._caller, self._model_name = caller, model.model_name
        self._tariff = tariff_for(model, caller.run, needs_a_price=needs_a_bound)
        self._tokenizer = LocalCounter(vocabulary_of(model.model_name), (model.model_name, model.base_url))
        self._texts = [it for it in inputs if isinstance(it, str)]
        self._other_tokens = sum(it for it in inputs if isinstance(it, int)) + _TOKENS_PER_INPUT * len(inputs)
        self._bytes = sum(map(byte_length, self._texts))

    async def reserve(self, *, is_blocking: bool = False) -> Attempt:
        """Wait for the next attempt's turn, hold its worst case, and put that on record."""
        hold = partial(self._hold, is_blocking)
        attempt = await Attempt.in_a_slot(
            self._caller, self._model_name, self.throttle, hold, insists=True, is_blocking=is_blocking
        )
        attempt.is_one_request = False
        return attempt

    async def _hold(self, is_blocking: bool) -> Hold:
        """Hold the texts at a token a byte, or by the model's tokenizer if that would be denied or queued."""
        reserve = partial(holds.reserve, self._caller, owners=(task_or_thread(),), is_blocking=is_blocking)
        claim = self._claim(self._bytes)
        if not self._tokenizer.can_count(self._bytes):
            return await reserve(claim)
        if not self._caller.ledger.would_queue(claim):
            with suppress(NoRoom):
                return await reserve(claim, is_tentative=True)
        tokens = await counted(partial(self._tokenizer.most_tokens, self._texts), self._bytes, is_blocking=is_blocking)
        return await reserve(self._claim(tokens))

    def _claim(self, text_tokens: int) -> Claim:
        rates = self._tariff.dearest(tokens := text_tokens + self._other_tokens, _TERMS)
        return Claim(tokens, tokens * rates.input_token + rates.request, is_model_request=True)

    def settle(self, attempt: Attempt, usage: RequestUsage | None, served_by: str | None) -> None:
        """Book an attempt at the usage that its reply reports, or at its whole hold if that is none."""
        bill = attempt.hold.whole_bill()
        try:
            if usage and usage.input_tokens:
                if usage.input_tokens > bill.input_tokens:
                    self._tokenizer.distrust()
                bill = Bill(usage.input_tokens, cost=self._tariff.cost(usage, _TERMS, served_by, {}))
                if usage.cost is not None:
                    bill.cost = to_picos(usage.cost)
                    self._tariff.learn(usage, _TERMS, bill.cost)
        finally:
            attempt.settle(bill)


class MeteredEmbeddingModel(WrapperEmbeddingModel):
    """Wraps an embedding model, so that each attempt is held on the caller's ledger and then settled."""

    def __init__(self, wrapped: EmbeddingModel | str, caller: Caller) -> None:
        super().__init__(wrapped.wrapped if isinstance(wrapped, MeteredEmbeddingModel) else wrapped)
        self._caller = caller

    async def embed(
        self, inputs: str | Sequence[str], *, input_type: EmbedInputType, settings: EmbeddingSettings | None = None
    ) -> EmbeddingResult:
        ledger, retries = self._caller.ledger, Retries(retries_of_client(self.wrapped))
        texts = [inputs] if isinstance(inputs, str) else inputs
        request = EmbeddingRequest(self._caller, self.wrapped, texts, needs_a_bound=ledger.has_cost_cap)
        while True:
            attempt = await request.reserve()
            try:
                with attempt.sending():
                    result = await self.wrapped.embed(inputs, input_type=input_type, settings=settings)
            except BaseException as error:
                attempt.fail(error, may_be_billed=may_be_billed(error))
                if attempt.denial:
                    raise attempt.denial from None
                retries.failed += attempt.retries
                if not await retries.waited_after(error, request.throttle, ledger, was_charged=attempt.was_charged):
                    raise
            else:
                request.settle(attempt, result.usage, result.model_name)
                return result
