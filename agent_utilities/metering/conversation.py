"""What metering remembers between the requests of one agent run, and of each model that it uses."""

import re
from dataclasses import dataclass, field

from pydantic_ai.embeddings import EmbeddingModel, TestEmbeddingModel
from pydantic_ai.models import Model

from agent_utilities.budget.claim import USEFUL_OUTPUT
from agent_utilities.budget.prices import FREE, FlatTariff, ListedTariff, Tariff
from agent_utilities.metering.estimate import Measure, TokenEstimator
from agent_utilities.metering.failures import LowerCap
from agent_utilities.metering.scope import Run, Scope
from agent_utilities.metering.streams import LiveText
from agent_utilities.metering.underlying import is_test_model
from agent_utilities.models.errors import ReplyCut, UnknownPrice

ASSUMED_CONTEXT_WINDOW = 128_000
_MOST_USUAL_OUTPUT = 32_768
_MOST_OUTPUT = 128_000

_OPENAIS_OWN = re.compile(r"(ft:|openai/)?(gpt-(?!oss)|chatgpt-|o\d)")

# What providers have said of the output cap, kept so that only a process's first request meets the rejection.
_stated_output_limits: dict[tuple[str, str | None], int] = {}
_take_one_cap_field: set[tuple[str, str | None]] = set()


@dataclass(slots=True)
class RetryState:
    """How one request has fared so far."""

    failures: int = 0
    cut_at: int | None = None
    """The output cap that cut its reply."""


class ModelLimits:
    """Under a fallback a conversation has several, and each counts differently."""

    def __init__(self, model: Model, key: tuple[str, str | None], scope: Scope) -> None:
        window = model.context_window or ASSUMED_CONTEXT_WINDOW
        self._key = key
        self.tariff = tariff_for(model, scope.run, has_cost_cap=scope.ledger.has_cost_cap)
        self.estimator = TokenEstimator(model.model_name, window)
        self.usual_output = min(max(window // 8, USEFUL_OUTPUT), _MOST_USUAL_OUTPUT)
        self.most_output = min(window, _MOST_OUTPUT)
        limits = (_stated_output_limits.get(key), model.profile.get("anthropic_max_output_tokens"))
        self.output_limit = min((limit for limit in limits if isinstance(limit, int)), default=None)
        """The largest cap that the model takes, if that is known."""
        self.cut_stream: RetryState | None = None
        self.needs_both_cap_fields = key not in _take_one_cap_field and _is_only_compatible_with_openai(model)
        """Many such servers read `max_tokens`, and ignore the `max_completion_tokens` that pydantic-ai sends."""

    def note_that_it_takes_one_cap_field(self) -> None:
        self.needs_both_cap_fields = False
        _take_one_cap_field.add(self._key)

    def lower_output_limit(self, cap: LowerCap) -> None:
        self.output_limit = cap.tokens
        if cap.is_models_limit:
            _stated_output_limits[self._key] = cap.tokens


def _is_only_compatible_with_openai(model: Model) -> bool:
    is_chat = model.system == "openai" and any(it.__name__ == "OpenAIChatModel" for it in type(model).__mro__)
    sends_the_newer_field = is_chat and model.profile.get("openai_chat_supports_max_completion_tokens", True)
    return bool(sends_the_newer_field) and not _OPENAIS_OWN.match(model.model_name)


@dataclass(eq=False)
class Conversation:
    scope: Scope
    owner: object = None
    """Marks this agent run, for code that runs inside its stream. None for direct requests."""
    is_private: bool = False
    """Its replies are neither streamed to the run's reader nor kept as unfinished text."""
    estimator: TokenEstimator = field(default_factory=lambda: TokenEstimator("", ASSUMED_CONTEXT_WINDOW))
    """That of the model last used."""
    earlier: Measure | None = None
    """In a resumed run, that of the last request before it."""
    has_cut_stream: bool = False
    """The last reply was streamed and cut by our cap, and has not been asked for again."""
    text: LiveText | None = field(init=False)
    _limits: dict[tuple[str, str | None], ModelLimits] = field(default_factory=dict)

    def __post_init__(self) -> None:
        is_shown = self.scope.run.text and not self.is_private
        self.text = LiveText(self.scope, is_an_agents=self.owner is not None) if is_shown else None

    def limits(self, model: Model) -> ModelLimits:
        key = (model.model_id, model.base_url)
        if key not in self._limits:
            self._limits[key] = ModelLimits(model, key, self.scope)
        return self._limits[key]

    def raise_if_stream_was_cut(self) -> None:
        if self.has_cut_stream:
            raise ReplyCut(
                "A streamed reply was cut short by its output cap, and this way of streaming cannot ask for it again. "
                "Set max_tokens, or stream with run_stream_events."
            )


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
