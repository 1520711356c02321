"""The elementwise functions that ONNX Runtime lacks in float64, or that the exporter writes with cancellation.

Each is right to a few roundings, and takes the arguments of torch's operator of the same name. Both sides of a choice
are always evaluated, so one of them may overflow.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from scipy import special

from covary.deploy.formats.onnx_terms import Term

_PIVOT = 3.75  # of the map from [0, inf) to [-1, 1), as Shepherd and Laframboise (1981) chose it
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    *lower, highest = coefficients
    return reduce(lambda total, each: total * x + each, lower[-2::-1], highest * x + lower[-1])


def _odd(x: Term, at_magnitude: Term) -> Term:
    return (x < 0).choose(-at_magnitude, at_magnitude)


def expm1(x: Term) -> Term:
    half = (0.5 * x).tanh()
    return (abs(x) < 0.5).choose(2 * half / (1 - half), x.exp() - 1)


def log1p(x: Term) -> Term:
    rounded = 1 + x
    return rounded.log() - (abs(x) < 0.5).choose((rounded - 1 - x) / rounded, 0)


@cache
def _erfcx_coefficients() -> list[float]:
    def smooth(t: Any) -> Any:
        x = _PIVOT * (1 + t) / (1 - t)
        return (1 + 2 * x) * special.erfcx(x)

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(smooth, 22)).tolist()


def _erfcx_of_magnitude(x: Term) -> Term:
    return _polynomial(1 - 2 * _PIVOT / (abs(x) + _PIVOT), _erfcx_coefficients()) / (1 + 2 * abs(x))


def erfcx(x: Term) -> Term:
    tail = _erfcx_of_magnitude(x)
    return (x < 0).choose(2 * (x * x).exp() - tail, tail)


def erfc(x: Term) -> Term:
    tail = (-x * x).exp() * _erfcx_of_magnitude(x)
    return (x < 0).choose(2 - tail, tail)


def erf(x: Term) -> Term:
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(9)]
    far = 1 - (-x * x).exp() * _erfcx_of_magnitude(x)
    return (abs(x) < 0.25).choose(x * _polynomial(x * x, series), _odd(x, far))


def atan(x: Term) -> Term:
    steep = abs(x) > 1
    slope = steep.choose(1 / abs(x), abs(x))
    angle = slope * (math.pi / 4 + 0.273 * (1 - slope))
    for _ in range(2):  # each adds the tangent of the error, and so cubes an error that starts below 0.004
        sine, cosine = angle.sin(), angle.cos()
        angle = angle + (slope * cosine - sine) / (cosine + slope * sine)
    return _odd(x, steep.choose(math.pi / 2 - angle, angle))


def atan2(y: Term, x: Term) -> Term:
    angle = atan((abs(y) > 0).choose(abs(y) / abs(x), abs(y) + 0 * x))
    return _odd(y, (x < 0).choose(math.pi - angle, angle))


def asinh(x: Term) -> Term:
    near = log1p(abs(x) + x * x / (1 + (1 + x * x).sqrt()))
    return _odd(x, (abs(x) < 1e9).choose(near, abs(x).log() + math.log(2)))


def elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return scale * (x > 0).choose(x, alpha * expm1(input_scale * x))


def gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * erfc(-math.sqrt(0.5) * x)


def hardtanh(x: Term, min_val: float = -1, max_val: float = 1) -> Term:
    return (x < min_val).choose(min_val, (x > max_val).choose(max_val, x))


def leaky_relu(x: Term, negative_slope: Term | float = 0.01) -> Term:
    return (x > 0).choose(x, negative_slope * x)


def softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    return (beta * x > threshold).choose(x, log1p((beta * x).exp()) / beta)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{f.__name__: f for f in (expm1, log1p, erf, erfc, atan, atan2, asinh, elu, gelu, hardtanh, leaky_relu, softplus)},
    "special_expm1": expm1,
    "special_erf": erf,
    "special_erfc": erfc,
    "special_erfcx": erfcx,
    "_prelu_kernel": leaky_relu,
    "acos": lambda x: 2 * atan(((1 - x) / (1 + x)).sqrt()),
    "acosh": lambda x: log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()),
    "asin": lambda x: atan(x / ((1 - x) * (1 + x)).sqrt()),
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "celu": lambda x, alpha=1: elu(x, alpha, 1, 1 / alpha),
    "cosh": lambda x: 0.5 * (x.exp() + (-x).exp()),
    "deg2rad": lambda x: math.pi / 180 * x,
    "hardsigmoid": lambda x: hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * hardtanh(x + 3, 0, 6) / 6,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "log10": lambda x: x.log() / math.log(10),
    "log2": lambda x: x.log() / math.log(2),
    "log_sigmoid": lambda x: -softplus(-x, 1, 40),
    "logaddexp": lambda x, y: (x < y).choose(y + softplus(x - y), x + softplus((x > y).choose(y - x, 0))),
    "mish": lambda x: x * softplus(x, 1, 40).tanh(),
    "rad2deg": lambda x: 180 / math.pi * x,
    "rrelu": lambda x, lower=1 / 8, upper=1 / 3, training=False: leaky_relu(x, (lower + upper) / 2),
    "selu": lambda x: elu(x, _SELU_ALPHA, _SELU_SCALE),
    "sinc": lambda x: (abs(x) < 1e-10).choose(1, (math.pi * x).sin() / (math.pi * x)),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "tan": lambda x: x.sin() / x.cos(),
}
"""By the names of torch's operators."""
