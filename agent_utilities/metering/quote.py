"""Works out one model request's worst case, and afterwards its bill."""

from pydantic_ai.exceptions import AgentRunError, UserError
from pydantic_ai.messages import CompactionPart, ModelMessage, ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from agent_utilities.budget.claim import USEFUL_OUTPUT, Bill, Claim, to_usd
from agent_utilities.budget.prices import Rates
from agent_utilities.metering.conversation import Conversation, ModelLimits
from agent_utilities.metering.estimate import InputSize, contents_of
from agent_utilities.metering.settings import NativeTools, RequestSettings
from agent_utilities.metering.underlying import is_test_model
from agent_utilities.models.text import byte_length

_LEAST_AFTER_SHORT_REPLIES = 64
_REREADING = (NativeToolCallPart, CompactionPart)
_NOTE_ON_FILES = "Most of that is the worst case of attached files or stored input, which could not be counted first."


class Quote:
    """Raises `ConfigurationError` for a request whose cost nothing bounds."""

    def __init__(
        self,
        model: Model,
        conversation: Conversation,
        limits: ModelLimits,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        *,
        obeys_cap: bool = True,
    ) -> None:
        caller = conversation.caller
        has_cost_cap = caller.ledger.has_cost_cap
        self.options = RequestSettings(model, limits.quirks, settings)
        self.obeys_cap = obeys_cap and "max_tokens" not in model.unsupported_settings
        self._model = model
        self._messages, self._parameters = messages, parameters
        self.limits = limits
        self._estimator = conversation.estimator = limits.estimator
        self._contents = contents_of(messages, parameters, self._estimator.replies)
        self.options.add_to(self._contents)
        self._tariff = limits.tariff
        self._terms = self.options.terms(self._contents, parameters)
        if conversation.earlier and not self._estimator.reported:
            self._estimator.restore(conversation.earlier, self._contents)
        self.input = self._estimator.size(self._contents)
        self._is_counted = False
        self._native = NativeTools.of(
            model,
            parameters.native_tools,
            self.options,
            self._tariff,
            caller.run.guards.native_tool_allowance_usd,
            has_cost_cap=has_cost_cap,
        )

    @property
    def output_ceiling(self) -> int:
        """The largest cap worth sending, budget aside."""
        wanted = self.options.users_output_cap or self.limits.most_output
        return min(wanted, self.limits.output_limit or wanted)

    def claim(self, cut_at: int | None = None) -> Claim:
        """After a reply was cut at `cut_at`, the claim is for all the room there is, if that is more."""
        options, ceiling, usual = self.options, self.output_ceiling, self.limits.usual_output
        least = options.least_output
        # A large thinking budget must leave room for the answer too.
        most = options.users_output_cap or (max(usual, least + USEFUL_OUTPUT) if least > usual // 2 else usual)
        if (longest := self._estimator.longest_reply) is not None and not options.thinking_budget:
            least = min(least, max(2 * longest, _LEAST_AFTER_SHORT_REPLIES))  # Or a small cap would go partly unused.
        if cut_at is not None:
            least, most = cut_at + 1, ceiling
        elif not self.obeys_cap:
            least = most = max(most, self.input.bound)

        tokens, fees, allowed_for = self.input.bound * options.passes, 0, 0
        if native := self._native:
            tokens += native.rereads(self.input.bound)
            fees, allowed_for = native.fees(self._rates(0)), native.allowance_tokens(self._rates(0))
        rates = self._rates(tokens + allowed_for)
        return Claim(
            input_tokens=tokens + allowed_for,
            fixed_cost=tokens * rates.input_token + rates.request + fees,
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
        if self.limits.quirks.counter_skips_preamble:
            bound += sum(map(byte_length, self._contents.texts[: self._contents.preamble]))
        self.input = InputSize(max(counted, min(bound, self.input.bound)), estimate=counted)

    def bill(self, reply: ModelResponse) -> Bill | None:
        """What `reply` reports; None if it reports nothing."""
        usage = reply.usage
        if usage.unmeasured_requests or not (usage.input_tokens or is_test_model(self._model)):
            return None
        cost = self._tariff.cost(usage, self._terms, reply.model_name, reply.provider_details or {})
        assumed = self._native.unreported_fees(reply, self._rates(0)) if self._native else 0
        usage.cost = to_usd(cost + assumed)  # So that pydantic-ai's own totals agree with ours.
        if not self.read_more_than_once(reply):
            self._estimator.learn(self._contents, usage.input_tokens, reply)
            self.input = InputSize(usage.input_tokens, usage.input_tokens)
        return Bill(usage.input_tokens, usage.output_tokens, cost + assumed, assumed)

    def read_more_than_once(self, reply: ModelResponse) -> bool:
        """If so, the reported input is a sum over several readings, and not the request's size."""
        return any(isinstance(part, _REREADING) for part in reply.parts)

    def _rates(self, input_tokens: int) -> Rates:
        return self._tariff.dearest(input_tokens, self._terms)
