"""How much of a budget is held back for a wrap-up, and how large a request fits what is left."""

from dataclasses import dataclass

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.prices import Rates
from agent_utilities.models.stop import Cap

# As on any first request, a byte of the prompt is held as a token.
MOST_PROMPT_BYTES, _LEAST_PROMPT_BYTES = 40_000, 900
MOST_ANSWER_TOKENS, _LEAST_ANSWER_TOKENS = 4_000, 300
_SHARE_OF_A_CAP = 5
_MOST_SECONDS = 60


@dataclass(kw_only=True)
class Slice:
    rates: Rates
    requests: int
    """One, or one for each model of a fallback."""
    choices: int
    overhead: int
    """The most input tokens that the request has besides its prompt."""
    thinking: int
    """The output tokens to allow for besides its answer."""
    least_thinking: int

    def set_aside(self, ledger: Ledger) -> None:
        """A fifth of each cap, but no more than the request can use, and no less than it needs if half will do."""
        caps, *_ = ledger.balance()
        while self.thinking > self.least_thinking and any(
            cap in caps and least > caps[cap] // 2 for cap, least in self._smallest.items()
        ):
            self.thinking = max(self.thinking // 2, self.least_thinking)
        amounts: dict[Cap, int] = {"model_requests": min(caps.get("model_requests", 0) // 2, self.requests)}
        for cap, least in self._smallest.items():
            if least <= (limit := caps.get(cap, 0)) // 2:
                amounts[cap] = min(max(limit // _SHARE_OF_A_CAP, least), self._largest[cap])
        ledger.set_aside(amounts, min((ledger.seconds_allowed or 0) / _SHARE_OF_A_CAP, _MOST_SECONDS))

    def room_in(self, ledger: Ledger) -> tuple[int, int]:
        """The bytes of prompt and the tokens of answer that fit."""
        largest = self._largest
        left = {cap: most if (it := ledger.left(cap)) is None else min(it, most) for cap, most in largest.items()}
        shares = [
            (left[cap] - fixed) / (largest[cap] - fixed)
            for cap, fixed in self._worst_case(0, 0).items()
            if largest[cap] > fixed
        ]
        answer = max(int(MOST_ANSWER_TOKENS * min(shares)), _LEAST_ANSWER_TOKENS)
        spare = {cap: left[cap] - taken for cap, taken in self._worst_case(0, answer).items()}
        paid_for = spare["cost_usd"] // self.rates.input_token if self.rates.input_token else MOST_PROMPT_BYTES
        return min(spare["total_tokens"], paid_for, MOST_PROMPT_BYTES), answer

    @property
    def _smallest(self) -> dict[Cap, int]:
        return self._worst_case(_LEAST_PROMPT_BYTES, _LEAST_ANSWER_TOKENS)

    @property
    def _largest(self) -> dict[Cap, int]:
        return self._worst_case(MOST_PROMPT_BYTES, MOST_ANSWER_TOKENS)

    def _worst_case(self, prompt_bytes: int, answer_tokens: int) -> dict[Cap, int]:
        tokens_in, rates = prompt_bytes + self.overhead, self.rates
        tokens_out = (answer_tokens + self.thinking) * self.choices
        cost = tokens_in * rates.input_token + tokens_out * rates.output_token + rates.request
        return {"total_tokens": tokens_in + tokens_out, "cost_usd": cost}
