"""Money is added up in whole picodollars, so no rounding and no `decimal` context can change a sum."""

from decimal import Decimal

PICOS_PER_USD = 10**12


def to_picos(usd: Decimal, *, per: int = 1) -> int:
    """`usd / per`, rounded up."""
    numerator, denominator = usd.as_integer_ratio()
    return -(-numerator * PICOS_PER_USD // (denominator * per))


def to_usd(picos: int) -> Decimal:
    dollars, fraction = divmod(picos, PICOS_PER_USD)
    return Decimal(f"{dollars}.{fraction:012}".rstrip("0"))
