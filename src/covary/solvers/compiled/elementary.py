"""Elementary functions in plain arithmetic, right to about one rounding. Unlike the C library's, they vectorize."""

import math
from collections.abc import Callable

from covary._runtime.jit import elementary, from_bits, to_bits

# Adding this rounds a number to a whole one, which then lies in the low bits of the sum.
_ROUND = 1.5 * 2.0**52
# A constant in two parts, of which the first times a small whole number is exact.
_LN2, _LN2_REST = 0.6931471803691238, 1.9082149292705877e-10
_PI, _PI_REST = 3.1415926534682512, 1.2154201013012384e-10


def _polynomial(coefficients: list[float]) -> Callable[[float, float], float]:
    """By Horner's rule in x^2 on the even and the odd terms, whose two chains the processor overlaps."""
    even, odd = (
        " + y * (".join(map(repr, part)) + ")" * (len(part) - 1) for part in (coefficients[::2], coefficients[1::2])
    )
    return elementary(eval(f"lambda x, y: {even} + x * ({odd})"))


_exp_series = _polynomial([1 / math.factorial(k) for k in range(1, 14)])
_sin_series = _polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)])
_atanh_series = _polynomial([2 / (2 * k + 1) for k in range(1, 11)])


@elementary
def exp(x: float) -> float:
    """Held constant below -708, where it would underflow."""
    x = -708.0 if x < -708.0 else x
    rounded = x * (1 / math.log(2)) + _ROUND
    k = rounded - _ROUND
    r = x - k * _LN2 - k * _LN2_REST
    result = (1.0 + r * _exp_series(r, r * r)) * from_bits((to_bits(rounded) + 1023) << 52)
    return math.inf if x > 709.0 else result


@elementary
def log1p(x: float) -> float:
    """With ``1 + x = 2^k m`` and m near 1, this is ``k log 2 + 2 atanh((m - 1) / (m + 1))``."""
    u = 1.0 + x
    exponent = (to_bits(u) - to_bits(math.sqrt(0.5))) >> 52
    m, k = from_bits(to_bits(u) - (exponent << 52)), from_bits(to_bits(_ROUND) + exponent) - _ROUND
    s = (m - 1.0) / (m + 1.0)
    s2, dropped = s * s, (x - (u - 1.0)) / u
    result = k * _LN2 + (2.0 * s + (s * s2 * _atanh_series(s2, s2 * s2) + (dropped + k * _LN2_REST)))
    return result if u > 0.0 else math.nan


@elementary
def _shifted_sin(x: float, shift: float) -> float:
    """``sin(x + shift pi)``. It is NaN where x has too few digits for a phase, which leaves such cases to torch."""
    rounded = (x * (1 / math.pi) + shift) + _ROUND
    k = (rounded - _ROUND) - shift
    r = x - k * _PI - k * _PI_REST
    r2 = r * r
    result = from_bits(to_bits(r + r * r2 * _sin_series(r2, r2 * r2)) ^ (to_bits(rounded) << 63))
    return result if abs(x) < 2.0**40 else math.nan


@elementary
def sin(x: float) -> float:
    return _shifted_sin(x, 0.0)


@elementary
def cos(x: float) -> float:
    return _shifted_sin(x, 0.5)
