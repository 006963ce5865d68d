"""The metered route for embedding models."""

from collections.abc import Sequence

from pydantic_ai.embeddings import EmbeddingModel, EmbeddingResult, EmbeddingSettings, WrapperEmbeddingModel
from pydantic_ai.embeddings.result import EmbedInputType

from agent_utilities.budget.claim import Bill, Claim
from agent_utilities.budget.prices import Terms
from agent_utilities.metering.failures import may_be_billed
from agent_utilities.metering.scope import Scope
from agent_utilities.metering.tariffs import tariff_for
from agent_utilities.models.text import byte_length

_TOKENS_PER_INPUT = 16


class MeteredEmbeddingModel(WrapperEmbeddingModel):
    def __init__(self, wrapped: EmbeddingModel | str, scope: Scope) -> None:
        super().__init__(wrapped.wrapped if isinstance(wrapped, MeteredEmbeddingModel) else wrapped)
        self._scope = scope

    async def embed(
        self, inputs: str | Sequence[str], *, input_type: EmbedInputType, settings: EmbeddingSettings | None = None
    ) -> EmbeddingResult:
        scope, terms = self._scope, Terms()
        tariff = tariff_for(self.wrapped, scope.run, has_cost_cap=scope.ledger.has_cost_cap)
        texts = [inputs] if isinstance(inputs, str) else inputs
        tokens = sum(byte_length(text) + _TOKENS_PER_INPUT for text in texts)
        rates = tariff.dearest(tokens, terms)
        claim = Claim(tokens, tokens * rates.input_token + rates.request, is_model_request=True)
        hold = await scope.ledger.reserve(claim, within=scope.within)
        bill = hold.whole_bill()
        try:
            result = await self.wrapped.embed(inputs, input_type=input_type, settings=settings)
            if result.usage.input_tokens:
                bill = Bill(result.usage.input_tokens, cost=tariff.cost(result.usage, terms, result.model_name, {}))
            return result
        except BaseException as error:
            bill = bill if may_be_billed(error) else Bill()
            raise
        finally:
            scope.settle(hold, bill, on=self.model_name)
