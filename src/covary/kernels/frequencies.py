"""Random frequencies of the built-in kernels, for drawing whole functions from a prior.

A stationary kernel is ``variance * E cos(w . (x - x'))`` over its spectral density p (Bochner's theorem). What data
leave uncertain lies in the tails of p, which a sample from p seldom reaches. So some frequencies come from a wider
density q, and each draw says what ``q / p`` is there, for its importance weight.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from covary.covariance import Covariance, Formula, Pairs, Radial
from covary.kernels.periodic import _cosine, _periodic, _spectral_mixture
from covary.kernels.stationary import _matern, _rational_quadratic, _rbf

# A Matérn kernel's q reaches the frequencies beyond which this share of the variance lies. The roughest stops where
# nu = 1.5 does, since higher frequencies would only magnify the rounding of the inputs.
_TAIL = 1e-12


class Request(NamedTuple):
    """Asks for frequencies ``shape = [..., d, F]``. Those where ``wide [F]`` is true come from q."""

    random: np.random.Generator
    shape: tuple[int, ...]
    wide: np.ndarray

    @property
    def one_each(self) -> tuple[int, ...]:
        return *self.shape[:-2], 1, self.shape[-1]


class Frequencies(NamedTuple):
    """Angular frequencies ``[..., d, F]``, ``log q / p [..., 1, F]``, and the kernel's variance ``[..., 1, 1]``."""

    values: np.ndarray
    log_ratio: np.ndarray | float
    variance: np.ndarray | float = 1.0


def is_linear(leaf: Covariance) -> bool:
    """Whether the leaf is an inner product of its features, under weights if it has a parameter."""
    return type(leaf) is Formula and leaf.function is Pairs.inner


def spectrum_of(leaf: Covariance) -> Callable[[Request], Frequencies] | None:
    """What draws the leaf's frequencies, or None if its spectral density is unknown."""
    if not (type(leaf) is Radial or type(leaf) is Formula):
        return None
    formula: Any = leaf.profile.value if isinstance(leaf, Radial) else leaf.function
    if (draw := _SPECTRA.get(getattr(formula, "func", formula))) is None:
        return None
    columns = [parameter.detach().cpu().double().mT.numpy() for parameter in leaf.parameters]
    return lambda request: draw(request, *getattr(formula, "args", ()), *columns)


def _normal(request: Request) -> Frequencies:
    """p is a standard normal. The variance of q falls with the dimension, or the two would not overlap."""
    count = request.shape[-2]
    variance = 1 + 6 / math.sqrt(count)
    values = request.random.standard_normal(request.shape) * np.where(request.wide, math.sqrt(variance), 1)
    squares = np.square(values).sum(-2, keepdims=True)
    return Frequencies(values, 0.5 * (squares * (1 - 1 / variance) - count * math.log(variance)))


def _of_rbf(request: Request, lengthscale: np.ndarray) -> Frequencies:
    normal = _normal(request)
    return Frequencies(normal.values / lengthscale, normal.log_ratio)


def _of_matern(request: Request, nu: float, lengthscale: np.ndarray) -> Frequencies:
    """Student's t: a normal over the root of ``g ~ Gamma(nu, nu)``. Under q, ``log g`` is uniform below zero."""
    random, reach = request.random, -math.log(_TAIL) / max(nu, 1.5)
    from_p = np.log(random.gamma(nu, 1 / nu, request.one_each).clip(min=1e-300))
    log_g = np.where(request.wide, -reach * random.random(request.one_each), from_p)
    log_p = nu * (math.log(nu) + log_g - np.exp(log_g)) - math.lgamma(nu)
    log_q = np.where((-reach <= log_g) & (log_g <= 0), -math.log(reach), -np.inf)
    return Frequencies(random.standard_normal(request.shape) * np.exp(-0.5 * log_g) / lengthscale, log_q - log_p)


def _of_rational_quadratic(request: Request, lengthscale: np.ndarray, alpha: np.ndarray) -> Frequencies:
    """A mixture of RBF kernels, whose inverse squared lengthscales are ``Gamma(alpha, alpha)``."""
    rbf = _of_rbf(request, lengthscale)
    return rbf._replace(values=rbf.values * np.sqrt(request.random.gamma(alpha, 1 / alpha, request.one_each)))


def _of_periodic(request: Request, period: np.ndarray, lengthscale: np.ndarray, residue: Any = 0.0) -> Frequencies:
    """``exp((cos t - 1) / lengthscale)`` is the characteristic function of a difference of two Poisson counts."""
    rate = 0.5 / lengthscale
    wider = rate + 2 * (1 + np.sqrt(rate)) / request.shape[-2]
    up, down = request.random.poisson(np.where(request.wide, wider, rate), (2, *request.shape))
    log_ratio = (up + down) * np.log(wider / rate) - 2 * (wider - rate)
    return Frequencies(2 * math.pi * (up - down) / (period + residue), log_ratio.sum(-2, keepdims=True))


def _of_cosine(request: Request, half_period: np.ndarray, residue: Any = 0.0) -> Frequencies:
    return Frequencies(_signs(request) * math.pi / (half_period + residue), 0.0)


def _of_spectral_mixture(
    request: Request, weights: np.ndarray, means: np.ndarray, scales: np.ndarray, residue: Any = 0.0
) -> Frequencies:
    """Each feature picks a component of its own. ``weights`` are ``[..., 1, Q]``, and the others ``[..., d, Q]``."""
    total = weights.sum(-1, keepdims=True)
    bounds = (weights.cumsum(-1) / total)[..., None, :-1]
    chosen = (request.random.random((*request.shape, 1)) > bounds).sum(-1)
    mean, scale = (
        np.take_along_axis(np.broadcast_to(part, (*request.shape[:-1], weights.shape[-1])), chosen, -1)
        for part in (means + residue, scales)
    )
    normal = _normal(request)
    values = 2 * math.pi * (_signs(request) * mean + scale * normal.values)
    return Frequencies(values, normal.log_ratio, total ** request.shape[-2])


def _signs(request: Request) -> np.ndarray:
    return request.random.choice([-1.0, 1.0], request.shape)


_SPECTRA: dict[Any, Callable[..., Frequencies]] = {
    _rbf: _of_rbf,
    _matern: _of_matern,
    _rational_quadratic: _of_rational_quadratic,
    _periodic: _of_periodic,
    _cosine: _of_cosine,
    _spectral_mixture: _of_spectral_mixture,
}
