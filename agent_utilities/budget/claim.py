"""What a call asks of the ledger, and what it is charged.

Money is added up in whole picodollars, so no rounding and no `decimal` context can change a sum.
"""

from dataclasses import dataclass
from decimal import Context, Decimal

from agent_utilities.models.caps import Amount, HeldCap

PICOS_PER_USD = 10**12
_EXACT = Context(prec=40)

USEFUL_OUTPUT = 4_096
"""The smallest useful output cap, in tokens, for an agent whose replies are not known yet."""


def to_picos(usd: Decimal, *, per: int = 1) -> int:
    """Return `usd / per` in picodollars, rounded up."""
    numerator, denominator = usd.as_integer_ratio()
    return -(-numerator * PICOS_PER_USD // (denominator * per))


def to_usd(picos: int) -> Decimal:
    return _EXACT.divide(picos, PICOS_PER_USD)


@dataclass(slots=True)
class Claim:
    """The worst case of one call: a fixed part, and an output cap that the ledger picks from a range."""

    input_tokens: int = 0
    fixed_cost: int = 0
    is_model_request: bool = False
    is_spend_block: bool = False
    least_output: int = 0
    most_output: int = 0
    cost_per_output: int = 0
    first_output: int = 0
    """A smaller cap for a quota to grant instead, if it has room to ask again after that has cut the reply."""
    useful_output: int = USEFUL_OUTPUT
    """The output cap that is worth waiting for. It can change while the claim waits, as replies come in."""
    replies: int = 1
    """How many times the output cap can be billed."""
    takes_all_room: bool = False
    """Whether to wait for all the room there is, rather than settle for a fair share."""

    is_unbounded: bool = False
    """Whether it is a `spend` block that takes all that is left.

    Of a quota, that is what is free when its turn comes.
    """

    note: str = ""
    """Text to add to the message of a denial, if the claim is larger than its caller would think."""

    def amount(self, cap: HeldCap, output: int) -> int:
        """Return how much of `cap` the call can use at worst, with an output cap of `output`."""
        if cap == "total_tokens":
            return self.input_tokens + (0 if self.is_spend_block else output * self.replies)
        return self.fixed_cost + output * self.replies * self.cost_per_output

    def amount_of_two_tries(self, cap: HeldCap, output: int) -> int:
        """Return how much of `cap` it takes to have a reply cut at `output`, and then get one twice as long."""
        return self.amount(cap, output) + self.amount(cap, 2 * output)

    def output_within(self, cap: HeldCap, room: int) -> int:
        """Return the largest output cap whose worst case fits `room`; negative if even the fixed part does not."""
        if self.amount(cap, self.most_output) <= room:
            return self.most_output
        fixed = self.amount(cap, 0)
        return (room - fixed) // (self.amount(cap, 1) - fixed) if room >= fixed else -1


@dataclass(slots=True)
class Bill:
    """What one call is charged. Money is in picodollars."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: int = 0
    estimated_cost: int = 0
    """The part of `cost` that is assumed."""
    is_reported: bool = True
    overage: int = 0
    """The part of a `spend` block's `cost` that it had not held."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def amounts(self) -> dict[str, int]:
        """The tokens and the cost, keyed by the fields of `Usage`."""
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "total_tokens": self.tokens,
            "cost_usd": self.cost,
            "estimated_cost_usd": self.estimated_cost,
        }


def to_units(cap: str, amount: Amount) -> int:
    """Convert an amount to what an account keeps: picodollars for money, and a plain count otherwise."""
    return to_picos(Decimal(amount)) if cap.endswith("_usd") else int(amount)


def from_units(cap: str, units: int) -> Amount:
    """Convert what an account keeps to what a user reads."""
    return to_usd(units) if cap.endswith("_usd") else units
