"""Works out one model request's worst case, and afterwards its bill."""

from pydantic_ai.exceptions import AgentRunError, UserError
from pydantic_ai.messages import CompactionPart, ModelMessage, ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from agent_utilities.budget.claim import USEFUL_OUTPUT, Bill, Claim
from agent_utilities.budget.money import to_usd
from agent_utilities.budget.prices import Rates
from agent_utilities.metering.contents import contents_of
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.failures import LowerCap
from agent_utilities.metering.gauge import InputSize
from agent_utilities.metering.leaves import is_test_model
from agent_utilities.metering.native_tools import NativeTools
from agent_utilities.metering.options import Options
from agent_utilities.metering.tariffs import tariff_for
from agent_utilities.models.text import byte_length

_MOST_USUAL_OUTPUT = 32_768
_MOST_OUTPUT = 128_000
_NOTE_ON_FILES = "Most of that is the worst case of attached files or stored input, which could not be counted first."

# Output limits that providers have stated, kept so that only a process's first request meets the rejection.
_stated_output_limits: dict[tuple[str | None, str], int] = {}


class Quote:
    """Raises `ConfigurationError` for a request whose cost nothing bounds."""

    def __init__(
        self,
        model: Model,
        conversation: Conversation,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        *,
        obeys_cap: bool = True,
    ) -> None:
        scope = conversation.scope
        has_cost_cap = scope.ledger.has_cost_cap
        self.options = Options(model, settings)
        self.options.refuse_unmeterable()
        self.obeys_cap = obeys_cap and "max_tokens" not in model.unsupported_settings
        self._model = model
        self._messages, self._parameters = messages, parameters
        self._contents = contents_of(messages, parameters)
        self.options.add_to(self._contents)
        self._tariff = tariff_for(model, scope.run, has_cost_cap=has_cost_cap)
        self._terms = self.options.terms(self._contents, parameters)
        self._gauge = conversation.gauge_for(model)
        self.input = self._gauge.size(self._contents)
        self._is_counted = False
        self._native = NativeTools.of(
            model, parameters.native_tools, self.options, self._tariff, scope.run.guards, has_cost_cap=has_cost_cap
        )

    @property
    def output_ceiling(self) -> int:
        """The largest cap worth sending, budget aside."""
        model = self._model
        limits = (
            self.options.users_output_cap or min(self._gauge.context_window, _MOST_OUTPUT),
            _stated_output_limits.get((model.base_url, model.model_name)),
            self._gauge.output_limit,
            model.profile.get("anthropic_max_output_tokens"),
        )
        return min(limit for limit in limits if isinstance(limit, int))

    def lower_ceiling(self, cap: LowerCap) -> None:
        self._gauge.output_limit = cap.tokens
        if cap.is_models_limit:
            _stated_output_limits[self._model.base_url, self._model.model_name] = cap.tokens

    def claim(self, cut_at: int | None = None) -> Claim:
        """After a reply was cut at `cut_at`, the claim is for all the room there is, if that is more."""
        options, native, ceiling = self.options, self._native, self.output_ceiling
        eighth = min(max(self._gauge.context_window // 8, USEFUL_OUTPUT), _MOST_USUAL_OUTPUT)
        least = options.least_output
        most = options.users_output_cap or max(eighth, least + USEFUL_OUTPUT if least > eighth // 2 else 0)
        if cut_at is not None:
            least, most = cut_at + 1, ceiling
        elif not self.obeys_cap:
            least = most = max(most, self.input.bound)
        tokens = self.input.bound * options.passes + native.rereads(self.input.bound)
        rates = self._rates(tokens + native.allowance_tokens(self._rates(tokens)) if native.allowance else tokens)
        return Claim(
            input_tokens=tokens + native.allowance_tokens(rates),
            fixed_cost=tokens * rates.input_token + rates.request + native.fees(rates),
            is_model_request=True,
            least_output=min(least, ceiling),
            most_output=min(most, ceiling),
            cost_per_output=rates.output_token,
            replies=options.choices * options.passes,
            takes_all_room=cut_at is not None,
            note=_NOTE_ON_FILES if self._contents.files and self.input.bound > 2 * self.input.estimate else "",
        )

    async def ask_counter(self) -> None:
        """Tighten the input's size with the provider's own count, if it has a counter that works."""
        if self._is_counted:
            return
        self._is_counted = True
        try:
            usage = await self._model.count_tokens(self._messages, self.options.to_send(None), self._parameters)
        except (NotImplementedError, AgentRunError, UserError):
            return
        if not (counted := usage.input_tokens):
            return
        bound = counted + counted // 50 + 16  # Providers call their count an estimate.
        if self._model.system.startswith("google"):  # The Gemini API counts neither instructions nor tools.
            bound += sum(map(byte_length, self._contents.texts[: self._contents.preamble]))
        self.input = InputSize(max(counted, min(bound, self.input.bound)), estimate=counted)

    def bill(self, reply: ModelResponse) -> Bill | None:
        """What `reply` reports; None if it reports nothing."""
        usage = reply.usage
        if usage.unmeasured_requests or not (usage.input_tokens or is_test_model(self._model)):
            return None
        cost = self._tariff.cost(usage, self._terms, reply.model_name, reply.provider_details or {})
        assumed = self._native.unreported_fees(reply, self._rates(0)) if self._native.allowance else 0
        usage.cost = to_usd(cost + assumed)  # So that pydantic-ai's own totals agree with ours.
        if not self.read_more_than_once(reply):
            self._gauge.learn(self._contents, usage.input_tokens, reply)
            self.input = InputSize(usage.input_tokens, usage.input_tokens)
        return Bill(usage.input_tokens, usage.output_tokens, cost + assumed, assumed)

    def read_more_than_once(self, reply: ModelResponse) -> bool:
        """If so, the reported input is a sum over several readings, and not the request's size."""
        return any(isinstance(part, NativeToolCallPart | CompactionPart) for part in reply.parts)

    def _rates(self, input_tokens: int) -> Rates:
        return self._tariff.dearest(input_tokens, self._terms)
