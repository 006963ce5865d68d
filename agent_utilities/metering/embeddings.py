"""Meters the requests of embedding models."""

import asyncio
from collections.abc import Sequence

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingResult, EmbeddingSettings, WrapperEmbeddingModel
from pydantic_ai.embeddings.result import EmbedInputType
from pydantic_ai.exceptions import ModelAPIError

from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.prices import PriceTerms
from agent_utilities.context import Caller
from agent_utilities.metering import holds
from agent_utilities.metering.conversation import tariff_for
from agent_utilities.metering.failures import MOST_RETRIES, may_be_billed, waited_to_retry
from agent_utilities.metering.providers.openai import without_sdk_retries
from agent_utilities.models.text import byte_length

_TOKENS_PER_INPUT = 16


class MeteredEmbeddingModel(WrapperEmbeddingModel):
    """Wraps an embedding model, so that each attempt is held on the caller's ledger and then settled."""

    def __init__(self, wrapped: EmbeddingModel | str, caller: Caller) -> None:
        super().__init__(wrapped.wrapped if isinstance(wrapped, MeteredEmbeddingModel) else wrapped)
        self.wrapped = without_sdk_retries(self.wrapped)
        self._caller = caller

    async def embed(
        self, inputs: str | Sequence[str], *, input_type: EmbedInputType, settings: EmbeddingSettings | None = None
    ) -> EmbeddingResult:
        failures = 0
        while True:
            try:
                return await self._attempt(inputs, input_type, settings)
            except ModelAPIError as error:
                if failures >= MOST_RETRIES or not await waited_to_retry(error, failures, self._caller.ledger):
                    raise
                failures += 1

    async def _attempt(
        self, inputs: str | Sequence[str], input_type: EmbedInputType, settings: EmbeddingSettings | None
    ) -> EmbeddingResult:
        caller, terms = self._caller, PriceTerms()
        tariff = tariff_for(self.wrapped, caller.run, has_cost_cap=caller.ledger.has_cost_cap)
        texts = [inputs] if isinstance(inputs, str) else inputs
        tokens = sum(byte_length(text) + _TOKENS_PER_INPUT for text in texts)
        rates = tariff.dearest(tokens, terms)
        claim = Claim(tokens, tokens * rates.input_token + rates.request, is_model_request=True)
        with caller.reporting_denial("model", self.model_name):
            hold = await holds.reserve(caller, claim, owners=(asyncio.current_task(),))
        await holds.announce(caller, hold, self.model_name)
        bill, failure = hold.whole_bill(), None
        try:
            result = await self.wrapped.embed(inputs, input_type=input_type, settings=settings)
            if result.usage.input_tokens:
                bill = Bill(result.usage.input_tokens, cost=tariff.cost(result.usage, terms, result.model_name, {}))
            return result
        except BaseException as error:
            bill, failure = bill if may_be_billed(error) else Bill(), error
            raise
        finally:
            holds.settle(caller, hold, bill, self.model_name, failure)
