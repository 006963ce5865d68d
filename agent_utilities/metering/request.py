"""One model request, over all its attempts: reserve, settle, and decide whether to send it again."""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from agent_utilities.budget.admission import Hold, NoRoom, Owners
from agent_utilities.budget.claim import Bill
from agent_utilities.budget.threads import task_or_thread
from agent_utilities.metering import failures, holds
from agent_utilities.metering.attempts import Attempt
from agent_utilities.metering.conversation import Conversation
from agent_utilities.metering.estimate import Contents
from agent_utilities.metering.fallbacks import PassedOver
from agent_utilities.metering.old_turns import TurnsGaveWay
from agent_utilities.metering.providers.openai import rejects_the_field
from agent_utilities.metering.quote import Quote
from agent_utilities.metering.retries import Retries
from agent_utilities.metering.sending_ahead import SendingAhead
from agent_utilities.metering.throttle import Throttled
from agent_utilities.models.errors import BudgetExceeded, ReplyCut
from agent_utilities.models.events import TextWritten
from agent_utilities.models.stop import Stop
from agent_utilities.models.text import as_text, byte_length

_PATIENCE_SECONDS = 2  # For a rate limit, when there is another model to turn to.


class MeteredRequest:
    """One model request over all its attempts: holds and settles each, and decides whether to send another."""

    def __init__(
        self, conversation: Conversation, quote: Quote, retries: Retries | None = None, successors: Sequence[Model] = ()
    ) -> None:
        self.quote, self.retries = quote, retries or Retries()
        self.sends_older_cap_field = quote.limits.needs_older_cap_field
        """Whether the cap is to go in `max_tokens`, which OpenAI has replaced and many servers still need."""
        self.input_limit = conversation.caller.run.guards.per_request_input_tokens_limit
        self._conversation, self._model_name = conversation, quote.model.model_name
        self._caller, self._ledger = conversation.caller, conversation.caller.ledger
        self._successors, self._has_fallback = successors, bool(successors) or conversation.has_fallback_left
        self.insists = self._has_fallback and not successors
        """Whether it is sent during a pause that it cannot wait out, so that the provider itself answers it."""

    async def reserve(self, owners: Owners = (), *, is_blocking: bool = False, is_a_stream: bool = False) -> Attempt:
        """Wait for the next attempt's slot, hold its worst case, and put that on record.

        By default the hold is this task's.
        """
        cache = self.quote.cache
        ahead = SendingAhead(self._caller, cache.shared) if cache and cache.shared else None
        try:
            if cache and ahead and not await ahead.wait() and not cache.is_read_by_itself:
                self.quote.drop_cache_writes()
            attempt = await self._in_a_slot(owners or (task_or_thread(),), is_blocking)
        except BaseException:
            if ahead:
                ahead.end(has_written=False)
            raise
        attempt.ahead, attempt.stream_opened_at = ahead, self._ledger.clock() if is_a_stream else None
        return attempt

    async def _in_a_slot(self, owners: Owners, is_blocking: bool) -> Attempt:
        try:
            return await Attempt.in_a_slot(
                self._caller,
                self._model_name,
                self.quote.limits.throttle,
                partial(self._hold, owners, is_blocking),
                patience=_PATIENCE_SECONDS if self._has_fallback else math.inf,
                insists=self.insists,
                is_blocking=is_blocking,
            )
        except Throttled as error:
            if self._successors:
                raise PassedOver(self._model_name, str(error.body)) from error
            raise

    async def _hold(self, owners: Owners, is_blocking: bool) -> Hold:
        """Reserve the next attempt. Before it is denied, count its input, drop its caching, or pass it over."""
        quote, cut_at, limit = self.quote, self.retries.cut_at, self.input_limit
        if cut_at is not None and quote.output_ceiling <= cut_at:
            raise self._cut_by_model(cut_at)
        if self._caller.run.guards.count_tokens_before_request or (limit is not None and quote.input.bound > limit):
            await self._check_size(is_blocking)
        if quote.can_count_locally and self._ledger.would_queue(quote.claim(cut_at)):
            await quote.count_locally(is_blocking=is_blocking)

        reserve = partial(self._reserve, owners, is_blocking)
        if hold := await reserve(is_tentative=True):
            return hold
        await self._check_size(is_blocking)
        await quote.count_locally(is_blocking=is_blocking)
        if quote.pays_to_cache:
            if hold := await reserve(is_tentative=True):
                return hold
            quote.drop_cache_writes()
        if hold := await reserve(is_tentative=bool(self._successors)):
            return hold
        raise PassedOver(self._model_name, "Too little is left of max_cost_usd or max_total_tokens to ask it.")

    async def _check_size(self, is_blocking: bool) -> None:
        """Have the provider count the input, and stop the run if that is over the limit."""
        quote, limit = self.quote, self.input_limit
        self._caller.raise_if_over()
        await quote.ask_counter()
        if limit is not None and quote.input.estimate > limit:
            await quote.count_locally(is_blocking=is_blocking)
            if quote.input.estimate > limit:
                tokens = quote.input.estimate
                raise TurnsGaveWay if self._shortens(tokens) else self._too_large(tokens, limit)

    async def _reserve(self, owners: Owners, is_blocking: bool, *, is_tentative: bool) -> Hold | None:
        """Hold the claim as it is now. With `is_tentative`, return None if there is no room."""
        claim, sizes = self.quote.claim(self.retries.cut_at), self.quote.replies_in_this_run
        if self._successors:
            claim.most_output = min(claim.most_output, self.quote.output_that_spares(self._successors, claim))
            if claim.most_output < claim.least_output:
                return None
        with suppress(NoRoom), sizes.updating(claim) if sizes else nullcontext():
            return await holds.reserve(self._caller, claim, owners, is_tentative=is_tentative, is_blocking=is_blocking)
        return None

    def accepts(self, attempt: Attempt, reply: ModelResponse) -> bool:
        """Settle a reply, and return whether it stands.

        False if our cap cut it and it is to be asked for again, with more room. Raise if it was cut and more room
        cannot be had.
        """
        quote, hold = self.quote, attempt.hold
        if quote.limits.needs_older_cap_field and not self.sends_older_cap_field:
            quote.limits.note_that_it_rejects_the_older_cap_field()  # Only now: the error may have been another.
        bill = None
        try:
            bill = quote.bill(attempt, reply)
        finally:  # Usage that cannot be read is unknown, and must not leave the hold open.
            attempt.settle(bill or hold.whole_bill())
        if quote.cache:
            quote.cache.note_reply(reply)
        is_cut = reply.finish_reason == "length" and quote.is_our_cap(hold.output_cap)
        self._keep_text(reply, complete=not is_cut)
        if self._conversation.text:
            self._conversation.text.end(hold, reply, stands=not is_cut)

        limit = self.input_limit
        tokens = bill.input_tokens if bill else 0
        if limit is not None and tokens > limit and not (quote.read_more_than_once(reply) or self._shortens(tokens)):
            self._too_large(tokens, limit)  # The reply is paid for: keep it.
        if not is_cut:
            return True

        cap = hold.output_cap
        if bill and bill.output_tokens < cap * 0.9:
            raise self._cut_by_model(bill.output_tokens)
        if cap >= quote.output_ceiling:
            raise self._cut_by_model(cap)
        wanted = quote.claim(cut_at=cap)
        has_no_more_room = self.retries.cut_at is not None or not self._ledger.could_admit(wanted)
        if has_no_more_room and not self._successors:  # Otherwise the next attempt passes this model over.
            denial = self._ledger.deny(wanted, after=hold)
            self._caller.report_denial(denial, "model", self._model_name)
            raise denial
        self.retries.cut_at = cap
        return False

    def close(
        self, attempt: Attempt, so_far: ModelResponse, error: BaseException | None = None, bytes_seen: int = 0
    ) -> None:
        """Settle a stream that we close before its end, at what it can have cost."""
        seen = Contents()
        seen.add_messages([so_far])
        bill = self.quote.bill_if_closed(attempt, so_far.usage, bytes_seen + sum(map(byte_length, seen.texts)))
        self.forfeit(attempt, so_far, error, at_most=bill)

    def forfeit(
        self, attempt: Attempt, so_far: ModelResponse, error: BaseException | None = None, at_most: Bill | None = None
    ) -> None:
        """Settle a stream that did not reach its end: at its whole hold, unless it failed before the model began."""
        whole, usage, receipt = attempt.hold.whole_bill(), so_far.usage, attempt.receipt
        has_begun = so_far.parts or usage.input_tokens or (receipt and receipt.has_begun)
        if not has_begun and (failures.is_busy(error) or (receipt and not receipt.may_be_billed)):
            attempt.settle(Bill(), error)
        else:
            attempt.settle(at_most or replace(whole, input_tokens=max(whole.input_tokens, usage.input_tokens)), error)
        self._keep_text(so_far, complete=False)
        if self._conversation.text:
            self._conversation.text.withdraw(attempt.hold.id)

    def fail(self, attempt: Attempt, error: BaseException) -> None:
        """Settle an attempt that raised: at its whole hold if it may be billed, and otherwise at nothing."""
        # After a cancellation, the SDK's thread may be about to send.
        never_left = self.quote.limits.quirks.is_always_seen and isinstance(error, Exception)
        at_most = None if isinstance(error, Exception) else self.quote.bill_if_closed(attempt, RequestUsage(), 0)
        attempt.fail(error, may_be_billed=failures.may_be_billed(error) and not never_left, at_most=at_most)

    def mends_after(self, error: BaseException, attempt: Attempt) -> bool:
        """Whether `error` rejects the output cap that we chose, and the next attempt will send a better one."""
        quote, cap = self.quote, attempt.hold.output_cap
        if quote.is_our_cap(cap) and (lower := failures.lower_cap(error, cap)):
            if lower.tokens < quote.options.least_output:
                return False
            quote.limits.lower_output_limit(lower)
            return True
        if quote.cache and quote.cache.is_rejected_by(error):
            quote.drop_cache_writes()
            return True
        if self.sends_older_cap_field and rejects_the_field(error, "max_tokens"):
            self.sends_older_cap_field = False
            return True
        return False

    async def retries_after(self, error: BaseException, attempt: Attempt) -> bool:
        """Whether to send again after `error`. If so, this has waited until it is time."""
        if attempt.denial:
            raise attempt.denial
        error, retries = attempt.explain(error), self.retries
        if self.mends_after(error, attempt):
            return True
        retries.most = self.quote.options.most_retries
        retries.failed += attempt.retries
        throttle = self.quote.limits.throttle
        if retries.most is None and self._has_fallback and failures.is_rate_limit(error):
            retries.most = failures.MOST_RETRIES
            if retries.failed >= retries.most or throttle.pause_left(self._ledger) > _PATIENCE_SECONDS:
                if self._successors:
                    raise PassedOver(self._model_name, f"It is rate limited or overloaded: {error}") from error
                return False
        return await retries.waited_after(error, throttle, self._ledger, was_charged=attempt.was_charged)

    def _keep_text(self, reply: ModelResponse, *, complete: bool) -> None:
        if self._conversation.is_private:
            return
        # A typed answer that is cut short is in the arguments of its output tool.
        text = reply.text
        if not complete:
            text = "\n\n".join(as_text(it) for it in [text, *(call.args for call in reply.tool_calls)] if it)
        if text:
            self._caller.emit(TextWritten(self._caller.step_id, text, complete))

    def _shortens(self, tokens: int) -> bool:
        """Have the chat's old turns give way, if that mends a request of this size. Return whether they did."""
        shorten = self._conversation.shorten
        return shorten is not None and shorten(tokens, self.quote.limits.estimator)

    def _too_large(self, tokens: int, limit: int) -> BudgetExceeded:
        """Stop the guarded run for a request over the input limit, and return the error to raise."""
        return self._caller.run.guarded.stop_with(Stop("request_input_tokens", limit, tokens, 0, self._ledger.clock()))

    def _cut_by_model(self, tokens: int) -> ReplyCut:
        return ReplyCut(
            f"The reply of {self._model_name!r} was cut short at {tokens:,} tokens by the model's own limit. "
            "Ask for less at a time."
        )
