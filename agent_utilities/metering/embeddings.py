"""The metered route for embedding models."""

import asyncio
import copy
from collections.abc import Sequence
from typing import Any

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingResult, EmbeddingSettings, WrapperEmbeddingModel
from pydantic_ai.embeddings.result import EmbedInputType
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.providers import Provider

from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.prices import PriceTerms
from agent_utilities.metering.conversation import tariff_for
from agent_utilities.metering.failures import MOST_RETRIES, may_be_billed, waited_to_retry
from agent_utilities.metering.scope import Scope
from agent_utilities.models.text import byte_length

_TOKENS_PER_INPUT = 16


class MeteredEmbeddingModel(WrapperEmbeddingModel):
    def __init__(self, wrapped: EmbeddingModel | str, scope: Scope) -> None:
        super().__init__(wrapped.wrapped if isinstance(wrapped, MeteredEmbeddingModel) else wrapped)
        self.wrapped = _without_sdk_retries(self.wrapped)
        self._scope = scope

    async def embed(
        self, inputs: str | Sequence[str], *, input_type: EmbedInputType, settings: EmbeddingSettings | None = None
    ) -> EmbeddingResult:
        failures = 0
        while True:
            try:
                return await self._attempt(inputs, input_type, settings)
            except ModelAPIError as error:
                if failures >= MOST_RETRIES or not await waited_to_retry(error, failures, self._scope.ledger):
                    raise
                failures += 1

    async def _attempt(
        self, inputs: str | Sequence[str], input_type: EmbedInputType, settings: EmbeddingSettings | None
    ) -> EmbeddingResult:
        scope, terms = self._scope, PriceTerms()
        tariff = tariff_for(self.wrapped, scope.run, has_cost_cap=scope.ledger.has_cost_cap)
        texts = [inputs] if isinstance(inputs, str) else inputs
        tokens = sum(byte_length(text) + _TOKENS_PER_INPUT for text in texts)
        rates = tariff.dearest(tokens, terms)
        claim = Claim(tokens, tokens * rates.input_token + rates.request, is_model_request=True)
        try:
            hold = await scope.ledger.reserve(claim, owners=(asyncio.current_task(),), within=scope.waiting_here())
        except Exception as error:
            scope.report_denial("model", self.model_name, error)
            raise
        await scope.announce(hold, self.model_name)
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
            scope.settle(hold, bill, on=self.model_name, failure=failure)


def _without_sdk_retries(holder: Any) -> Any:
    """Embedding settings have no `max_retries`, so this copies its way down to an OpenAI client and sets it there."""
    if hasattr(type(holder), "with_options") and hasattr(holder, "max_retries"):
        return holder.with_options(max_retries=0)
    if not isinstance(holder, EmbeddingModel | Provider):
        return holder
    changes = {name: new for name, old in vars(holder).items() if (new := _without_sdk_retries(old)) is not old}
    if not changes:  # A copy would lose what the model loads on first use.
        return holder
    changed = copy.copy(holder)
    vars(changed).update(changes)
    return changed
