"""exp and tanh on vectors, from operations that round alike on every CPU."""

import math

from specdec_cli.kernels.language import F32, I32, Value, fma, select

ROUNDER = 1.5 * 2**23  # Adding it rounds a small float to a whole number, which is left in the low bits.
LEAST_EXPONENT = -60.0  # Below it exp gives 0. Later products could otherwise be denormal, which is slow.
LN2_HIGH = 0.693359375  # Few bits, so that its multiples are exact.


def exp(x: Value) -> Value:
    """For x up to 88, to about two units in the last place: 2**n times Taylor's series of the remainder."""
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    remainder = fma(n, LN2_HIGH - math.log(2), fma(n, -LN2_HIGH, x))
    series = x.like(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = fma(series, remainder, 1 / math.factorial(power))
    two_to_the_n = ((rounded.view(I32) << 23) + (127 << 23)).view(F32)
    return select(x < LEAST_EXPONENT, x.like(0.0), series * two_to_the_n)


def tanh(x: Value) -> Value:
    """To about 2e-7, absolutely."""
    grown = exp(select(x > 20.0, x.like(20.0), x) * 2.0)
    return (grown - 1.0) / (grown + 1.0)
