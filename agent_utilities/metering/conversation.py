"""What metering remembers between the requests of one agent run, and the limits and price of each model it uses."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic_ai.embeddings import EmbeddingModel, TestEmbeddingModel
from pydantic_ai.models import Model

from agent_utilities.budget.claim import USEFUL_OUTPUT
from agent_utilities.budget.prices import FlatTariff, ListedTariff, NoTariff, Tariff
from agent_utilities.context import AgentRun, Caller, Run
from agent_utilities.graph.sharing import Brief
from agent_utilities.metering.estimate import TokenEstimator
from agent_utilities.metering.failures import LowerCap
from agent_utilities.metering.memory import Memory
from agent_utilities.metering.providers import quirks_of
from agent_utilities.metering.providers.quirks import Quirks
from agent_utilities.metering.reply_sizes import ReplySizes
from agent_utilities.metering.retries import Retries
from agent_utilities.metering.streams import LiveText
from agent_utilities.metering.throttle import throttle_of
from agent_utilities.metering.tokenizer import LocalCounter
from agent_utilities.metering.underlying import is_test_model
from agent_utilities.models.errors import ReplyCut, UnknownPrice
from agent_utilities.models.events import Measure

ASSUMED_CONTEXT_WINDOW = 128_000
_MOST_ROOMY_OUTPUT = 32_768
_MOST_OUTPUT = 128_000
_MOST_LEARNED_OVERHEAD = 10_000

# What providers have said of the output cap, kept so that only a process's first request meets the rejection.
_stated_output_limits: dict[tuple[str, str | None], int] = {}
_reject_the_older_cap_field: set[tuple[str, str | None]] = set()
# The input that servers have added of their own, where it was more than we had allowed for.
_overheads: dict[tuple[str, str | None], int] = {}
_reply_sizes: Memory[dict[object, ReplySizes]] = Memory(lambda: defaultdict(ReplySizes))


class ModelLimits:
    """One model's output limits, quirks and token estimator, within one conversation.

    Under a fallback a conversation has several, since each model counts differently.
    """

    def __init__(self, model: Model, run: Run | None = None, agent: object = None) -> None:
        window = model.context_window or ASSUMED_CONTEXT_WINDOW
        self._key = key = (model.model_id, model.base_url)
        self.quirks = quirks = quirks_of(model)
        self.extra_overhead = _overheads.get(key, 0)
        """The tokens that its server has been seen to add to a request, beyond what the quirks allow for."""
        self.estimator = TokenEstimator(model.model_name, window, quirks)
        self.tokenizer = LocalCounter(quirks.tokenizer, key)
        self.throttle = throttle_of(model)
        self.replies = _reply_sizes.of(agent or run)[key] if run else ReplySizes()
        """How long the agent's replies have been in this process, or else the replies to the run's own code."""
        self.replies_in_this_run = _reply_sizes.of(run)[key, id(agent)] if agent else None
        self.roomy_output = min(max(window // 8, USEFUL_OUTPUT), _MOST_ROOMY_OUTPUT)
        """The output cap to ask for if a long reply is expected, or a cut one could not be asked for again."""
        self.most_output = min(window, _MOST_OUTPUT)
        """The output cap to go up to after a reply was cut short."""
        limits = (_stated_output_limits.get(key), quirks.output_limit)
        self.output_limit = min((limit for limit in limits if limit is not None), default=None)
        """The largest cap that the model takes, if that is known."""
        self.is_output_limit_a_guess = False
        self.cut_stream: Retries | None = None
        """The retries of a streamed reply that our cap cut, kept for the request that asks for it again."""
        self.needs_older_cap_field = key not in _reject_the_older_cap_field and quirks.ignores_newer_cap_field

    def uncapped_output(self, run: Run) -> int:
        """Return the output to hold for a request that no cap bounds: what the guards allow, or all it can write."""
        return run.guards.uncapped_output_tokens or self.output_limit or self.most_output

    def note_that_it_rejects_the_older_cap_field(self) -> None:
        """Stop sending this model the output cap as `max_tokens`, for the rest of the process."""
        self.needs_older_cap_field = False
        _reject_the_older_cap_field.add(self._key)

    def raise_overhead(self, tokens: int) -> None:
        """Allow for this many more tokens of the server's own in each request, for the rest of the process."""
        self.extra_overhead = _overheads[self._key] = min(self.extra_overhead + tokens, _MOST_LEARNED_OVERHEAD)

    def lower_output_limit(self, cap: LowerCap) -> None:
        """Lower the output limit after a rejection. One that the provider named is kept for the whole process."""
        self.output_limit, self.is_output_limit_a_guess = cap.tokens, not cap.is_models_limit
        if cap.is_models_limit:
            _stated_output_limits[self._key] = cap.tokens


@dataclass(eq=False)
class Conversation:
    """The metering state of one agent run, or of the direct requests to one model."""

    caller: Caller
    owner: AgentRun | None = None
    """The agent run, by which code that runs inside its stream is recognised. None for direct requests."""
    agent: object = None
    brief: Brief | None = None
    """The prompt of the step whose own agent this is."""
    fallbacks: int = 0
    """How many other models the agent's capabilities have to turn to."""
    is_private: bool = False
    """Whether its replies are neither streamed to the run's reader nor kept as unfinished text."""
    writes_the_answer: bool = False
    returns_deferred_calls: bool = False
    """Whether the code that runs the agent has asked to get its deferred tool calls, so that no person is."""
    estimator: TokenEstimator = field(default_factory=lambda: TokenEstimator("", ASSUMED_CONTEXT_WINDOW, Quirks()))
    """The token estimator of the model last used."""
    earlier: Measure | None = None
    """In a resumed run, the measured size of the last request before the resume."""
    has_cut_stream: bool = False
    """Whether the last reply was streamed and cut by our cap, and has not been asked for again."""
    has_edits: bool = False
    """Whether we have changed something that the model was sent before, to make room."""
    has_just_made_room: bool = False
    shorten: Callable[[int, TokenEstimator], bool] | None = None
    """Has old turns give way for a request that proved to have this many tokens, and returns whether they did."""
    text: LiveText | None = field(init=False)
    """Where replies' text is passed on to the run's reader. None if it is not to be shown."""
    _limits: dict[tuple[str, str | None], ModelLimits] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.has_edits = self.caller.run.has_stale_thinking
        is_shown = self.caller.run.text and not self.is_private
        self.text = (
            LiveText(self.caller, is_an_agents=self.owner is not None, writes_the_answer=self.writes_the_answer)
            if is_shown
            else None
        )

    @property
    def has_fallback_left(self) -> bool:
        """Whether any of those models has yet to be tried."""
        return self.fallbacks >= max(len(self._limits), 1)

    def limits(self, model: Model) -> ModelLimits:
        """Return this conversation's limits for `model`, making them on first use."""
        key = (model.model_id, model.base_url)
        if key not in self._limits:
            self._limits[key] = ModelLimits(model, self.caller.run, self.agent)
        return self._limits[key]

    def raise_if_stream_was_cut(self) -> None:
        """Raise `ReplyCut` if our cap cut the last streamed reply, and it has not been asked for again."""
        if self.has_cut_stream:
            raise ReplyCut(
                "A streamed reply was cut short by its output cap, and this way of streaming cannot ask for it again. "
                "Set max_tokens, or stream with run_stream_events."
            )


def tariff_for(model: Model | EmbeddingModel, run: Run, *, needs_a_price: bool) -> Tariff:
    """Return a model's tariff. With `needs_a_price`, raise `UnknownPrice` for a model that has none."""
    key = (model.model_name, model.system, model.base_url)
    tariff = run.tariffs.get(key) or run.tariffs.setdefault(key, _find(model, run))
    if needs_a_price and isinstance(tariff, NoTariff) and not _is_for_tests(model):
        raise UnknownPrice(
            f"Model {model.model_name!r} has no known price, so max_cost_usd could not hold. Give it one, in USD per "
            f"million tokens: prices={{{model.model_name!r}: Price(input_mtok=..., output_mtok=...)}}. "
            "Use 0 for a model that you host yourself."
        )
    return tariff


def _find(model: Model | EmbeddingModel, run: Run) -> Tariff:
    name = model.model_name
    if price := run.prices.get(f"{model.system}:{name}") or run.prices.get(name):
        return FlatTariff(price)
    if _is_for_tests(model):
        return NoTariff()
    surcharges = quirks_of(model).surcharges if isinstance(model, Model) else {}
    return ListedTariff.find(name, model.system, model.base_url, surcharges) or NoTariff()


def _is_for_tests(model: Model | EmbeddingModel) -> bool:
    return is_test_model(model) or isinstance(model, TestEmbeddingModel)
