"""Money is added up in whole picodollars, so no rounding and no `decimal` context can change a sum."""

from decimal import Context, Decimal

PICOS_PER_USD = 10**12
_EXACT = Context(prec=40)


def to_picos(usd: Decimal, *, per: int = 1) -> int:
    """`usd / per`, rounded up."""
    numerator, denominator = usd.as_integer_ratio()
    return -(-numerator * PICOS_PER_USD // (denominator * per))


def to_usd(picos: int) -> Decimal:
    return _EXACT.divide(picos, PICOS_PER_USD)
