"""Prices one model request: its worst case before it is sent, and its bill afterwards."""

import copy
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from fractions import Fraction

from pydantic_ai import ToolDefinition
from pydantic_ai.messages import CompactionPart, ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from agent_utilities.budget.claim import USEFUL_OUTPUT, Bill, Claim, to_picos, to_usd
from agent_utilities.budget.prices import NoTariff, Rates
from agent_utilities.context import Caller
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.caching import CachePlan
from agent_utilities.metering.conversation import ModelLimits, tariff_for
from agent_utilities.metering.estimate import Contents, InputSize
from agent_utilities.metering.native_tools import NativeTools, PaidTool
from agent_utilities.metering.reply_sizes import ReplySizes
from agent_utilities.metering.settings import RequestSettings
from agent_utilities.metering.tokenizer import MOST_BYTES_ON_THE_LOOP, counted
from agent_utilities.metering.underlying import is_test_model
from agent_utilities.models.caps import HELD_CAPS
from agent_utilities.models.text import byte_length

_FIRST_OUTPUT = 8_192
_LEAST_AFTER_SHORT_REPLIES = 64
_MOST_TOKENS_A_SECOND = 500
_LEAST_BYTES_TO_RECOUNT = 4_000
_WRITE_PREMIUM = Fraction(1, 4)
_REREADING = (NativeToolCallPart, CompactionPart)
_NOTE_ON_FILES = "Most of that is the worst case of attached files or stored input, which could not be counted first."
_NOTE_ON_UNCAPPED = (
    "No output cap bounds what this model bills, so all that it can write is held. To hold less, set "
    "uncapped_output_tokens in LoopGuards."
)

Counter = Callable[[], Awaitable[int | None]]
"""A function that asks the provider for a request's input tokens. It gives None if the provider cannot say."""


class Quote:
    """The worst case and the bill of one model request, whichever client sends it.

    With `needs_a_bound`, making one raises `ConfigurationError` for a request whose cost nothing bounds.
    """

    def __init__(
        self,
        caller: Caller,
        model: Model,
        limits: ModelLimits,
        options: RequestSettings,
        contents: Contents,
        counter: Counter,
        *,
        needs_a_bound: bool,
        tools: Sequence[PaidTool] = (),
        wants_images: bool = False,
        cache: CachePlan | None = None,
        own_tools: Sequence[ToolDefinition] = (),
    ) -> None:
        self.model, self.limits, self.options = model, limits, options
        self._contents, self._estimator = contents, limits.estimator
        self._counter: Counter | None = counter
        run = self._run = caller.run
        self._ledger = caller.ledger
        self._tariff = tariff_for(model, run, needs_a_price=needs_a_bound)
        if needs_a_bound:
            options.require_prices(self._tariff)
        self._other_tariffs = [tariff_for(it, run, needs_a_price=needs_a_bound) for it in options.fallbacks]
        contents.overhead += limits.extra_overhead

        self.can_ask_again = True
        """Whether a reply that our cap cuts can be asked for again, at no more cost than its tokens."""
        self.takes_all_room = False
        """Whether to wait for all the room there is, rather than settle for a fair share."""
        self.uncapped_output: int | None = None
        """The output to hold, if no cap that is sent would bound it."""
        if not options.obeys_cap:
            self.uncapped_output = limits.uncapped_output(run)
        self.cache, self._own_tools = cache, own_tools
        self._users_terms = self._terms = options.terms(contents, wants_images=wants_images)
        self._assumes_premium = bool(cache and cache.writes and not self._tariff.prices_cache("write"))
        if cache and cache.writes and self._terms.cache_writes == "none":
            self._terms = replace(self._terms, cache_writes="short")
        self.input = self._estimator.size(contents)
        self._is_counted = self._is_counted_locally = False
        allowance = run.guards.native_tool_allowance_usd
        self._native = NativeTools.of(
            model, tools, contents.files, options, self._tariff, allowance, needs_a_bound=needs_a_bound
        )
        if self._native:  # The provider would run its tools again.
            self.can_ask_again = False

    @property
    def output_ceiling(self) -> int:
        """The largest output cap worth sending, budget aside."""
        wanted = self.options.users_output_cap or self.limits.most_output
        return min(wanted, self.limits.output_limit or wanted)

    @property
    def replies_in_this_run(self) -> ReplySizes | None:
        """What its agent has replied so far, if its part of a tight budget is to go by that."""
        return self.limits.replies_in_this_run if self.can_ask_again else None

    def hold_for_a_summary(self) -> None:
        """Hold for a compaction that takes no output cap. What it writes is no longer than what it reads."""
        self.uncapped_output = max(self.limits.roomy_output, self.input.bound)

    def is_our_cap(self, output_cap: int) -> bool:
        """Whether an attempt that holds this much output is sent a cap of our choosing."""
        return self.uncapped_output is None and output_cap != self.options.users_output_cap

    def claim(self, cut_at: int | None = None) -> Claim:
        """Return what to hold on the ledger for one attempt.

        After a reply was cut at `cut_at`, the claim is for all the room there is, if that is more.
        """
        options, (least, most) = self.options, self._output_range(cut_at)
        tokens, fees, allowed_for = self.input.bound * options.passes, 0, 0
        if native := self._native:
            tokens += native.rereads(self.input.bound)
            fees, allowed_for = native.fees(self._rates(0)), native.allowance_tokens(self._rates(0))
        rates = self._rates(tokens + allowed_for)
        is_mostly_files = self._contents.files and self.input.bound > 2 * self.input.estimate
        is_mostly_output = self.uncapped_output == self.limits.most_output
        claim = Claim(
            input_tokens=tokens + allowed_for,
            fixed_cost=tokens * rates.input_token + rates.request + fees,
            is_model_request=True,
            least_output=least,
            most_output=most,
            cost_per_output=rates.output_token,
            replies=options.choices * options.passes,
            takes_all_room=cut_at is not None or self.takes_all_room,
            note=_NOTE_ON_FILES if is_mostly_files else _NOTE_ON_UNCAPPED if is_mostly_output else "",
        )
        roomy = min(self.limits.roomy_output, self.output_ceiling)
        if most < roomy and not options.users_output_cap and self.uncapped_output is None:
            if not self._has_two_tries(claim):
                claim.most_output = roomy
            elif self._ledger.quota:  # Only the store knows whether the quota has them too.
                claim.first_output, claim.most_output = most, roomy
        return claim

    def _has_two_tries(self, claim: Claim) -> bool:
        """Whether its part of the budget could pay for a reply that `claim` lets be cut, and for another."""
        for cap in HELD_CAPS:
            share = self._ledger.unspent(cap, for_each=True)
            if share is not None and share < claim.amount_of_two_tries(cap, claim.most_output):
                return False
        return self._ledger.unspent("model_requests") != 1

    def _output_range(self, cut_at: int | None) -> tuple[int, int]:
        """Return the least and the most output to hold."""
        if self.uncapped_output is not None:
            return self.uncapped_output, self.uncapped_output
        options, ceiling, usual = self.options, self.output_ceiling, self.limits.roomy_output
        if cut_at is not None:
            return min(cut_at + 1, ceiling), ceiling
        least, longest = options.least_output, self._estimator.longest_reply
        if self.can_ask_again and not options.thinks_heavily:
            usual = min(usual, _FIRST_OUTPUT)
        usual = max(usual, self.limits.replies.enough or 0, 2 * (longest or 0))
        # A large thinking budget must leave room for the answer too.
        most = options.users_output_cap or (max(usual, least + USEFUL_OUTPUT) if least > usual // 2 else usual)
        if longest is not None and not options.thinking_budget:
            least = min(least, max(2 * longest, _LEAST_AFTER_SHORT_REPLIES))  # Or a small cap would go partly unused.
        return min(least, ceiling), min(most, ceiling)

    def output_that_spares(self, successors: Sequence[Model], claim: Claim) -> int:
        """Return the most output that leaves the money to ask a much cheaper successor, should the reply be cut."""
        unspent, ours = self._ledger.unspent("cost_usd"), claim.cost_per_output
        tariffs = (tariff_for(it, self._run, needs_a_price=False) for it in successors)
        theirs = min((it.dearest(claim.input_tokens, self._terms) for it in tariffs), key=lambda it: it.output_token)
        if unspent is None or not ours or self.options.users_output_cap or 2 * theirs.output_token > ours:
            return claim.most_output
        kept = claim.input_tokens * theirs.input_token + USEFUL_OUTPUT * theirs.output_token
        return claim.output_within("cost_usd", unspent - min(kept, unspent // 2))

    @property
    def pays_to_cache(self) -> bool:
        """Whether the caching that we ask for makes its hold larger."""
        return self._assumes_premium or self._terms is not self._users_terms

    def drop_cache_writes(self) -> None:
        """Ask for nothing to be written to the cache."""
        if self.cache:
            self.cache.drop_writes()
        self._terms, self._assumes_premium = self._users_terms, False

    @property
    def can_count_locally(self) -> bool:
        """Whether the input has yet to be counted, and the model's tokenizer can do that."""
        return not self._is_counted and self.limits.tokenizer.can_count(self.input.bound)

    async def count_locally(self, *, is_blocking: bool) -> None:
        """Tighten the input's size with the model's tokenizer, unless its server's last bill belies that."""
        if self.can_count_locally:
            await counted(self._count_locally, self.input.bound, is_blocking=is_blocking)

    def _count_locally(self) -> None:
        tokenizer, self._is_counted = self.limits.tokenizer, True
        if not self._estimator.bears_out(tokenizer.most_tokens):
            tokenizer.distrust()
        elif (size := self._estimator.size(self._contents, tokenizer.most_tokens)).bound < self.input.bound:
            self.input, self._is_counted_locally = size, True

    async def ask_counter(self) -> None:
        """Tighten the input's size with the provider's own count, if it has a counter that works."""
        counter, self._counter = self._counter, None
        if not (counter and (count := await counter())):
            return
        self._is_counted, self._is_counted_locally = True, False
        bound = count + count // 50 + 16  # Providers call their count an estimate.
        if self.limits.quirks.counter_skips_preamble:
            bound += sum(map(byte_length, self._contents.texts[: self._contents.preamble]))
        self.input = InputSize(max(count, min(bound, self._estimator.size(self._contents).bound)), estimate=count)

    def bill(self, attempt: Attempt, reply: ModelResponse) -> Bill | None:
        """Return the bill for the usage that `reply` reports, and learn from it. None if it reports nothing."""
        usage, is_a_test = reply.usage, is_test_model(self.model)
        attempt.correct(usage)
        if usage.unmeasured_requests or not (usage.input_tokens or is_a_test):
            return None
        details = {**(reply.provider_details or {}), **(attempt.receipt.details if attempt.receipt else {})}
        cost, assumed = self._tariff.cost(usage, self._terms, reply.model_name, details), 0
        if usage.cost is not None and not is_a_test:
            cost = to_picos(usage.cost)
            self._tariff.learn(usage, self._terms, cost - (self._native.allowance if self._native else 0))
        elif not isinstance(self._tariff, NoTariff):  # Otherwise pydantic-ai may know a price, for its own limit.
            assumed = self._native.unreported_fees(reply, self._rates(0)) if self._native else 0
            assumed += self._premium_on(usage)
            usage.cost = to_usd(cost + assumed)  # So that pydantic-ai's own totals agree with ours.
        if not self.read_more_than_once(reply):
            if usage.input_tokens > self.input.bound and not is_a_test:
                self._allow_for(usage.input_tokens - self.input.bound)
            self._estimator.learn(self._contents, usage.input_tokens, reply)
            self.input = InputSize(usage.input_tokens, usage.input_tokens)
            if reply.finish_reason == "length" or not self._calls_a_tool(reply):  # Those say little of an answer.
                for sizes in filter(None, [self.limits.replies, self.limits.replies_in_this_run]):
                    sizes.note((self._estimator.longest_reply or 0) // self.options.choices)
        return _bill_of(usage, cost + assumed, assumed)

    def bill_if_closed(self, attempt: Attempt, so_far: RequestUsage, bytes_seen: int) -> Bill | None:
        """Return the most that a stream can have cost, which we close now. None if the provider may write on.

        Reasoning is not shown, so that is all the model could have written in the time, or all that was seen.
        """
        hold, since = attempt.hold, attempt.stream_opened_at
        if since is None or self._native or self._other_tariffs or not self.limits.quirks.stops_with_its_stream:
            return None
        written = max(int((attempt.caller.ledger.clock() - since) * _MOST_TOKENS_A_SECOND), bytes_seen)
        written = max(written, so_far.output_tokens) + _MOST_TOKENS_A_SECOND  # It takes a moment to notice.
        is_worth_counting = _LEAST_BYTES_TO_RECOUNT < self.input.bound <= MOST_BYTES_ON_THE_LOOP
        if is_worth_counting and self.can_count_locally and not so_far.input_tokens and self._ledger.seconds_left != 0:
            self._count_locally()
        claim, output = self.claim(), min(written, hold.output_cap)
        usage, cost = RequestUsage(input_tokens=claim.input_tokens), claim.amount("cost_usd", output)
        if so_far.input_tokens and self.options.passes == 1:
            usage = copy.copy(so_far)
            usage.output_tokens = output * claim.replies
            cost = self._tariff.cost(usage, self._terms, None, attempt.receipt.details if attempt.receipt else {})
            cost += self._premium_on(usage)
        return replace(_bill_of(usage, cost, cost), output_tokens=output * claim.replies, is_reported=False)

    def _calls_a_tool(self, reply: ModelResponse) -> bool:
        return any(call.tool_name == tool.name for call in reply.tool_calls for tool in self._own_tools)

    def _allow_for(self, excess: int) -> None:
        """Have later holds allow for a server that has reported more input than was held."""
        if self._is_counted_locally:
            self.limits.tokenizer.distrust()
        elif not (self._contents.files or self._native):
            self.limits.raise_overhead(excess)

    def _premium_on(self, usage: RequestUsage) -> int:
        """Return what to add for the writes that we asked for, where the model's price leaves them out."""
        if not self._assumes_premium:
            return 0
        rate = self._tariff.dearest(usage.input_tokens, self._terms).input_token
        return math.ceil(usage.cache_write_tokens * rate * _WRITE_PREMIUM)

    def read_more_than_once(self, reply: ModelResponse) -> bool:
        """Whether the model read its input several times, as with provider-side tools or compaction.

        If so, the reported input is a sum over several readings, and not the request's size.
        """
        return any(isinstance(part, _REREADING) for part in reply.parts)

    def _rates(self, input_tokens: int) -> Rates:
        rates = self._tariff.dearest(input_tokens, self._terms)
        for tariff in self._other_tariffs:
            rates = rates.at_least(tariff.dearest(input_tokens, self._terms))
        if self._assumes_premium:
            rates = replace(rates, input_token=math.ceil(rates.input_token * (1 + _WRITE_PREMIUM)))
        return rates


def _bill_of(usage: RequestUsage, cost: int, estimated_cost: int) -> Bill:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return Bill(
        usage.input_tokens,
        usage.output_tokens,
        cost,
        estimated_cost,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )
