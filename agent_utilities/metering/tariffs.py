"""Finds a model's price."""

from pydantic_ai.embeddings import EmbeddingModel, TestEmbeddingModel
from pydantic_ai.models import Model

from agent_utilities.budget.prices import FREE, FlatTariff, ListedTariff, Tariff
from agent_utilities.metering.leaves import is_test_model
from agent_utilities.metering.scope import Run
from agent_utilities.models.errors import UnknownPrice


def tariff_for(model: Model | EmbeddingModel, run: Run, *, has_cost_cap: bool) -> Tariff:
    key = (model.model_name, model.system, model.base_url)
    if key not in run.tariffs:
        run.tariffs[key] = _find(model, run)
    tariff = run.tariffs[key]
    if tariff is None and has_cost_cap:
        raise UnknownPrice(
            f"Model {model.model_name!r} has no known price, so max_cost_usd could not hold. Give it one, in USD per "
            f"million tokens: prices={{{model.model_name!r}: Price(input_mtok=..., output_mtok=...)}}. "
            "Use 0 for a model that you host yourself."
        )
    return tariff or FREE


def _find(model: Model | EmbeddingModel, run: Run) -> Tariff | None:
    name = model.model_name
    if price := run.prices.get(f"{model.system}:{name}") or run.prices.get(name):
        return FlatTariff(price)
    if is_test_model(model) or isinstance(model, TestEmbeddingModel):
        return FREE
    return ListedTariff.find(name, model.system, model.base_url)
