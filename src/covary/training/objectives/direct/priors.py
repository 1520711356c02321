"""The built-in priors that act entry by entry, in NumPy.

Each function gives a log density up to a constant, and its first two derivatives.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from covary import priors
from covary.models.saas import _LogOfHalfCauchy
from covary.training.objectives.direct.maps import Unsupported, as_array

Array = np.ndarray
Derivatives = tuple[Array, Array, Array]


def _normal(x: Array, loc: Array, scale: Array) -> Derivatives:
    bend = -1 / (scale * scale)
    slope = bend * (gap := x - loc)
    return slope * gap / 2, slope, bend


def _log_normal(x: Array, loc: Array, scale: Array) -> Derivatives:
    value, slope, bend = _normal(logarithm := np.log(x), loc, scale)
    return value - logarithm, (slope - 1) / x, (bend - slope + 1) / (x * x)


def _gamma(x: Array, concentration: Array, rate: Array) -> Derivatives:
    power = concentration - 1
    return power * np.log(x) - rate * x, power / x - rate, -power / (x * x)


def _half_normal(x: Array, scale: Array) -> Derivatives:
    return _normal(np.where(x >= 0, x, np.nan), 0 * scale, scale)


def _half_cauchy(x: Array, scale: Array) -> Derivatives:
    total = np.where(x >= 0, scale * scale + x * x, np.nan)
    return -np.log(total), -2 * x / total, (4 * x * x / total - 2) / total


def _log_of_half_cauchy(x: Array, scale: Array) -> Derivatives:
    slope = -np.tanh(gap := x - np.log(scale))
    return -np.logaddexp(gap, -gap), slope, slope * slope - 1


def _uniform(x: Array, low: Array, high: Array) -> Derivatives:
    return np.where((low <= x) & (x <= high), 0, np.nan), 0 * x, 0 * x


def _smoothed_box(x: Array, low: Array, high: Array, sigma: Array) -> Derivatives:
    value, slope, bend = _normal(x, np.clip(x, low, high), sigma)
    return value, slope, bend * (slope != 0)


def _horseshoe(x: Array, scale: Array) -> Derivatives:
    t = (scale / x) ** 2
    total, a, b = np.log1p(4 * t) / 2 + np.log1p(2 * t), 2 * t / (1 + 4 * t), 2 * t / (1 + 2 * t)
    # These two are in log |x|.
    slope = -2 * (a + b) / total
    bend = 4 * (a / (1 + 4 * t) + b / (1 + 2 * t)) / total - slope * slope
    return np.log(total), slope / x, (bend - slope) / (x * x)


_FORMULAS: dict[type, tuple[Callable[..., Derivatives], tuple[str, ...]]] = {
    priors.NormalPrior: (_normal, ("loc", "scale")),
    priors.LogNormalPrior: (_log_normal, ("loc", "scale")),
    priors.GammaPrior: (_gamma, ("concentration", "rate")),
    priors.HalfNormalPrior: (_half_normal, ("scale",)),
    priors.HalfCauchyPrior: (_half_cauchy, ("scale",)),
    priors.UniformPrior: (_uniform, ("low", "high")),
    priors.SmoothedBoxPrior: (_smoothed_box, ("a", "b", "sigma")),
    priors.HorseshoePrior: (_horseshoe, ("scale",)),
    _LogOfHalfCauchy: (_log_of_half_cauchy, ("scale",)),
}


def formula_of(prior: Any) -> tuple[Callable[..., Derivatives], list[Array]]:
    """The prior's function, and the arguments that follow x."""
    if type(prior) not in _FORMULAS or "log_prob" in vars(prior):
        raise Unsupported
    formula, names = _FORMULAS[type(prior)]
    constants: list[Tensor] = [getattr(prior, name) for name in names]
    if any(constant.requires_grad for constant in constants):
        raise Unsupported
    return formula, [*map(as_array, constants)]
