"""One model request, over all its attempts: work out its worst case, reserve, settle, and decide whether to retry."""

import asyncio
from dataclasses import replace

from pydantic_ai.exceptions import AgentRunError, UserError
from pydantic_ai.messages import CompactionPart, ModelMessage, ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from agent_utilities.budget.admission import Hold, NoRoom
from agent_utilities.budget.claim import USEFUL_OUTPUT, Bill, Claim, to_usd
from agent_utilities.budget.prices import Rates
from agent_utilities.metering import failures, holds
from agent_utilities.metering.conversation import Conversation, ModelLimits, RetryState
from agent_utilities.metering.estimate import InputSize, contents_of
from agent_utilities.metering.providers.openai import rejects_the_older_cap_field
from agent_utilities.metering.settings import NativeTools, RequestSettings
from agent_utilities.metering.underlying import is_test_model
from agent_utilities.models.errors import BudgetExceeded, ReplyCut
from agent_utilities.models.events import TextWritten
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_text, byte_length

_LEAST_AFTER_SHORT_REPLIES = 64
_REREADING = (NativeToolCallPart, CompactionPart)
_NOTE_ON_FILES = "Most of that is the worst case of attached files or stored input, which could not be counted first."


class Quote:
    """Prices one model request: its worst case before it is sent, and its bill afterwards.

    Making one raises `ConfigurationError` for a request whose cost nothing bounds.
    """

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
        if not self.obeys_cap:
            self.options.users_output_cap = None  # A cap that the model ignores must not shrink the hold.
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
        """The largest output cap worth sending, budget aside."""
        wanted = self.options.users_output_cap or self.limits.most_output
        return min(wanted, self.limits.output_limit or wanted)

    def claim(self, cut_at: int | None = None) -> Claim:
        """Return what to hold on the ledger for one attempt.

        After a reply was cut at `cut_at`, the claim is for all the room there is, if that is more.
        """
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
        """Return the bill for the usage that `reply` reports, and learn from it. None if it reports nothing."""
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
        """Whether the model read its input several times, as with provider-side tools or compaction.

        If so, the reported input is a sum over several readings, and not the request's size.
        """
        return any(isinstance(part, _REREADING) for part in reply.parts)

    def _rates(self, input_tokens: int) -> Rates:
        return self._tariff.dearest(input_tokens, self._terms)


class MeteredRequest:
    """One model request over all its attempts: holds and settles each, and decides whether to send another."""

    def __init__(
        self, model: Model, conversation: Conversation, quote: Quote, retry_state: RetryState | None = None
    ) -> None:
        self.retry_state = retry_state or RetryState()
        self._model, self._conversation, self._quote = model, conversation, quote
        self._caller = conversation.caller
        self._sends_both_fields = quote.limits.needs_both_cap_fields
        self._ledger = conversation.caller.ledger

    async def reserve(self, *, is_stream: bool = False) -> Hold:
        """Hold the worst case of the next attempt, and put that on record."""
        with self._caller.reporting_denial("model", self._model.model_name):
            hold = await self._hold(is_stream)
        await holds.announce(self._caller, hold, self._model.model_name)
        return hold

    async def _hold(self, is_stream: bool) -> Hold:
        """Reserve the next attempt. Ask the provider's counter first if that is required, or the bound won't fit."""
        quote, caller, cut_at = self._quote, self._caller, self.retry_state.cut_at
        if cut_at is not None and quote.output_ceiling <= cut_at:
            raise self._cut_by_model(cut_at)
        # A model of the user's own can make a request inside this one, and a stream's reader anything at all.
        readers = (self._conversation.owner, *(it.task for it in caller.tries[-1:])) if is_stream else ()
        owners = tuple(filter(None, (asyncio.current_task(), *readers)))
        limit = caller.run.guards.per_request_input_tokens_limit
        if not caller.run.guards.count_tokens_before_request and (limit is None or quote.input.bound <= limit):
            try:
                return await holds.reserve(caller, quote.claim(cut_at), owners, is_tentative=True)
            except NoRoom:
                pass  # There is no room going by its bytes. The provider's count may be lower.

        caller.raise_if_over()
        await quote.ask_counter()
        if limit is not None and quote.input.estimate > limit:
            raise self._too_large(quote.input.estimate, limit)
        return await holds.reserve(caller, quote.claim(cut_at), owners)

    def settings_for(self, hold: Hold) -> ModelSettings:
        """Return the settings to send, with the output cap that `hold` allows."""
        return self._quote.options.to_send(hold.output_cap, in_both_fields=self._sends_both_fields)

    def accepts(self, hold: Hold, reply: ModelResponse) -> bool:
        """Settle a reply, and return whether it stands.

        False if our cap cut it and it is to be asked for again, with more room. Raise if it was cut and more room
        cannot be had.
        """
        if self._quote.limits.needs_both_cap_fields and not self._sends_both_fields:
            self._quote.limits.note_that_it_takes_one_cap_field()  # Only now, since the error may have been another.
        bill = None
        try:
            bill = self._quote.bill(reply)
        finally:  # Usage that cannot be read is unknown, and must not leave the hold open.
            self._settle(hold, bill or hold.whole_bill())
        is_cut = reply.finish_reason == "length" and hold.output_cap != self._quote.options.users_output_cap
        self._keep_text(reply, complete=not is_cut)
        if self._conversation.text:
            self._conversation.text.end(hold, reply, stands=not is_cut)

        limit = self._caller.run.guards.per_request_input_tokens_limit
        if limit is not None and bill and bill.input_tokens > limit and not self._quote.read_more_than_once(reply):
            self._too_large(bill.input_tokens, limit)  # The reply is paid for: keep it.
        if not is_cut:
            return True

        cap = hold.output_cap
        if bill and bill.output_tokens < cap * 0.9:
            raise self._cut_by_model(bill.output_tokens)
        if cap >= self._quote.output_ceiling:
            raise self._cut_by_model(cap)
        wanted = self._quote.claim(cut_at=cap)
        if self.retry_state.cut_at is not None or not self._ledger.could_admit(wanted):
            denial = self._ledger.deny(wanted, after=hold)
            self._caller.report_denial(denial, "model", self._model.model_name)
            raise denial
        self.retry_state.cut_at = cap
        return False

    def forfeit(self, hold: Hold, so_far: ModelResponse, error: BaseException | None = None) -> None:
        """Settle a stream that did not reach its end, at its whole hold."""
        whole, usage = hold.whole_bill(), so_far.usage
        self._settle(hold, replace(whole, input_tokens=max(whole.input_tokens, usage.input_tokens)), error)
        self._keep_text(so_far, complete=False)
        if self._conversation.text:
            self._conversation.text.withdraw(hold.id)

    def fail(self, hold: Hold, error: BaseException) -> None:
        """Settle an attempt that raised: at its whole hold if it may be billed, and otherwise at nothing."""
        self._settle(hold, hold.whole_bill() if failures.may_be_billed(error) else Bill(), error)

    async def retries_after(self, error: BaseException, hold: Hold) -> bool:
        """Whether to send again after `error`. If so, this has waited until it is time."""
        quote = self._quote
        if hold.output_cap != quote.options.users_output_cap and (lower := failures.lower_cap(error, hold.output_cap)):
            if lower.tokens < quote.options.least_output:
                return False
            quote.limits.lower_output_limit(lower)
            return True

        if self._sends_both_fields and rejects_the_older_cap_field(error):
            self._sends_both_fields = False
            return True

        earlier = self.retry_state.failures
        self.retry_state.failures += 1
        return earlier < quote.options.most_retries and await failures.waited_to_retry(error, earlier, self._ledger)

    def _settle(self, hold: Hold, bill: Bill, failure: BaseException | None = None) -> None:
        holds.settle(self._caller, hold, bill, self._model.model_name, failure)

    def _keep_text(self, reply: ModelResponse, *, complete: bool) -> None:
        # A typed answer that is cut short is in the arguments of its output tool.
        text = reply.text
        if not complete:
            text = "\n\n".join(as_text(it) for it in [text, *(call.args for call in reply.tool_calls)] if it)
        if text and not self._conversation.is_private:
            self._caller.emit(TextWritten(self._caller.step_id, text, complete))

    def _too_large(self, tokens: int, limit: int) -> BudgetExceeded:
        """Stop the guarded run for a request over the input limit, and return the error to raise."""
        return self._caller.run.guarded.stop_with(Stop("request_input_tokens", limit, tokens, 0, self._ledger.clock()))

    def _cut_by_model(self, tokens: int) -> ReplyCut:
        return ReplyCut(
            f"The reply of {self._model.model_name!r} was cut short at {tokens:,} tokens by the model's own limit. "
            "Ask for less at a time."
        )
