"""Kernels that depend on the distance r between two points, measured in lengthscales."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.overrides import is_overridden
from covary._runtime.tensors import feature_count, log1p, nonnegative
from covary._runtime.workspace import pooled_out
from covary.constraints import Interval
from covary.covariance import Covariance, Dense, Profile, Radial
from covary.kernels.base import Kernel, checked_leaf
from covary.kernels.elementary import decay, decay_limit, of_distance
from covary.module import Constrained


class Stationary(Kernel):
    """The base of the built-in kernels of distance. Each supplies a `Profile`, and the `Radial` node does the rest."""

    has_lengthscale = True
    _covary_asks_for_squares = False  # what an overridden covar_dist is asked for, as in GPyTorch

    def _covary_profile(self, dimensions: int) -> Profile:
        """The kernel as a function of the squared scaled distance, for points with this many features."""
        raise NotImplementedError

    def _covary_scales(self) -> tuple[Tensor, ...]:
        """The lengthscale, and any further ``[*batch, 1, 1]`` arguments of the profile."""
        return (self.lengthscale,)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        profile = self._covary_profile(1 if params.get("last_dim_is_batch") else feature_count(left))
        if is_overridden(self, "covar_dist"):
            # A subclass measures distances in its own way: along great circles, say.
            scale, *others = self._covary_scales()
            options = {**params, "square_dist": True} if self._covary_asks_for_squares else params
            found = self.covar_dist(left / scale, (left if right is None else right) / scale, **options)
            return Dense(profile.value(found if self._covary_asks_for_squares else found * found, *others))
        return checked_leaf(self, Radial(profile, left, right, *self._covary_scales()), params)


class StationaryKernel(Stationary):
    """The base of your own kernels of distance: ``k = profile(r^2)``, with ``r = |(x - x') / lengthscale|``.

    It takes the arguments of `Kernel`. Set ``rough = True`` on the class if the profile takes the root of ``r2``.

    Examples:
        >>> import torch
        >>> from covary.kernels import StationaryKernel
        >>> class Cauchy(StationaryKernel):
        ...     @staticmethod
        ...     def profile(r2):
        ...         return 1 / (1 + r2)
        >>> kernel = Cauchy().initialize(lengthscale=1.0)
        >>> round(kernel(torch.tensor([0.0, 2.0])).to_dense()[0, 1].item(), 4)
        0.2
    """

    rough = False
    """Whether the profile takes the root of ``r2``, which is then exact near zero, and never quite zero."""

    @staticmethod
    def profile(r2: Tensor) -> Tensor:
        """The kernel at each entry of ``r2``, and 1 at zero. A kernel with further parameters defines ``forward``."""
        raise NotImplementedError("A StationaryKernel must define the static method profile(r2).")

    def _covary_profile(self, dimensions: int) -> Profile:
        if hasattr(self.profile, "__self__"):  # parameters that it read from self would get no gradient
            raise TypeError(
                f"{type(self).__name__}.profile must be a @staticmethod of r2 alone.\n"
                "For a kernel with further parameters, derive from Kernel and define forward."
            )
        return Profile(partial(_floored, self.profile, 1e-36 if self.rough else 0), rough=self.rough)


def _floored(profile: Callable[[Tensor], Tensor], floor: float, r2: Tensor) -> Tensor:
    # Second derivatives at coincident points need the slope at zero. The compiled loops' own clamp keeps it.
    return profile(nonnegative(r2) if floor == 0 and isinstance(r2, Tensor) else r2.clamp_min(floor))


class RBFKernel(Stationary):
    """Squared exponential: ``k = exp(-r^2 / 2)``, with ``r = |(x - x') / lengthscale|``.

    Args:
        ard_num_dims: d, to give each feature its own lengthscale. ``lengthscale`` is ``[*batch, 1, d or 1]``.
        batch_shape: The shape of a batch of independent parameters.
        active_dims: The columns of the input that the kernel sees.
        lengthscale_prior: A prior on ``lengthscale``.
        lengthscale_constraint: Its constraint, by default positive.

    Examples:
        >>> import torch
        >>> from covary.kernels import RBFKernel
        >>> kernel = RBFKernel()
        >>> kernel.lengthscale = 2.0
        >>> round(kernel(torch.tensor([0.0, 2.0])).to_dense()[0, 1].item(), 4)  # exp(-1 / 2)
        0.6065
        >>> RBFKernel(ard_num_dims=3, batch_shape=[2])(torch.rand(5, 3), torch.rand(4, 3)).shape
        torch.Size([2, 5, 4])
    """

    _covary_asks_for_squares = True

    def _covary_profile(self, dimensions: int) -> Profile:
        return Profile(_rbf, _rbf_slope)


def _rbf(r2: Tensor) -> Tensor:
    return decay(-0.5 * r2)


def _rbf_slope(r2: Tensor) -> tuple[Tensor, Tensor, float]:
    """``(k, g, c)`` with ``dk / d(r^2) = c g``, overwriting ``r2``."""
    k = r2.mul_(-0.5).clamp_min_(-decay_limit(r2)).exp_()
    return k, k, -0.5


class MaternKernel(Stationary):
    """Matérn: ``k = p(s) exp(-s)``, with ``s = sqrt(2 nu) r`` and ``r = |(x - x') / lengthscale|``.

    Args:
        nu: The smoothness: 0.5, 1.5 or 2.5, for which p is 1, ``1 + s`` or ``1 + s + s^2 / 3``.
        **kwargs: The arguments of `Kernel`.

    Examples:
        >>> import torch
        >>> from covary.kernels import MaternKernel
        >>> kernel = MaternKernel(nu=0.5).initialize(lengthscale=1.0)
        >>> round(kernel(torch.tensor([0.0, 1.0])).to_dense()[0, 1].item(), 4)  # exp(-1)
        0.3679
    """

    def __init__(self, nu: float = 2.5, **kwargs: Any) -> None:
        if nu not in (0.5, 1.5, 2.5):
            raise RuntimeError(f"nu must be 0.5, 1.5 or 2.5, not {nu}.")
        super().__init__(**kwargs)
        self.nu = nu

    def _covary_profile(self, dimensions: int) -> Profile:
        return Profile(partial(_matern, self.nu), partial(_matern_slope, self.nu), rough=self.nu == 0.5)


def _matern(nu: float, r2: Tensor) -> Tensor:
    def of_s(s: Tensor) -> Tensor:
        e = torch.exp(-s)
        return e if nu == 0.5 else torch.addcmul(e, e, s if nu == 1.5 else torch.addcmul(s, s, s / 3))

    return of_distance(of_s, 2 * nu * r2, {0.5: None, 1.5: (-1, 2), 2.5: (-1, 6)}[nu], limit=decay_limit(r2))


def _matern_slope(nu: float, r2: Tensor) -> tuple[Tensor, Tensor, float]:
    """``(k, g, c)`` with ``dk / d(r^2) = c g``, overwriting ``r2``."""
    s2 = r2.mul_(2 * nu).clamp_(0, decay_limit(r2) ** 2)
    s = torch.sqrt(s2, out=pooled_out(s2))
    e = torch.neg(s, out=pooled_out(s)).exp_()
    if nu == 0.5:
        return e, torch.div(e, s, out=s).nan_to_num_(torch.nan, 0), -0.5  # at the kink, take the slope as zero
    first_order = torch.addcmul(e, s, e, out=s)
    if nu == 1.5:
        return first_order, e, -1.5
    return torch.addcmul(first_order, s2, e, value=1 / 3, out=s2), first_order, -5 / 6


class RQKernel(Stationary):
    """Rational quadratic: ``k = (1 + r^2 / (2 alpha))^-alpha``, with ``r = |(x - x') / lengthscale|``.

    Args:
        alpha_constraint: The constraint on ``alpha [*batch, 1]``, by default positive.
        **kwargs: ``alpha_prior``, and the arguments of `Kernel`.
    """

    alpha = Constrained()
    _covary_asks_for_squares = True

    def __init__(self, alpha_constraint: Interval | None = None, **kwargs: Any) -> None:
        prior = kwargs.pop("alpha_prior", None)
        super().__init__(**kwargs)
        self.register_constrained_parameter("alpha", (*self._batch_shape, 1), prior, alpha_constraint)

    def _covary_profile(self, dimensions: int) -> Profile:
        return Profile(_rational_quadratic)

    def _covary_scales(self) -> tuple[Tensor, ...]:
        return self.lengthscale, self.alpha.unsqueeze(-1)


def _rational_quadratic(r2: Tensor, alpha: Tensor) -> Tensor:
    return decay(-alpha * log1p(r2 / (2 * alpha)))


class PiecewisePolynomialKernel(Stationary):
    """Wendland's kernels, which are zero beyond r = 1 (Rasmussen and Williams 2006, equation 4.21).

    For d features, ``k = max(1 - r, 0)^(j + q) p(r)``, with ``j = d // 2 + q + 1`` and a polynomial p of degree q.

    Args:
        q: How many times its samples can be differentiated: 0, 1, 2 or 3.
        **kwargs: The arguments of `Kernel`.
    """

    def __init__(self, q: int = 2, **kwargs: Any) -> None:
        if q not in (0, 1, 2, 3):
            raise ValueError(f"q must be 0, 1, 2 or 3, not {q}.")
        super().__init__(**kwargs)
        self.q = q

    def _covary_profile(self, dimensions: int) -> Profile:
        j = dimensions // 2 + self.q + 1
        coefficients = [
            (1,),
            (1, j + 1),
            (3, 3 * j + 6, j**2 + 4 * j + 3),
            (15, 15 * j + 45, 6 * j**2 + 36 * j + 45, j**3 + 9 * j**2 + 23 * j + 15),
        ][self.q]
        return Profile(partial(_wendland, j + self.q, coefficients), rough=self.q == 0)


def _wendland(power: int, coefficients: tuple[int, ...], r2: Tensor) -> Tensor:
    def of_r(r: Tensor) -> Tensor:
        polynomial: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            polynomial = polynomial * r + coefficient
        return (1 - r).clamp_min(0) ** power * polynomial / coefficients[0]

    c0, c1, c2, *_ = *coefficients, 0, 0
    curvature = (c2 - power * c1 + c0 * math.comb(power, 2), c0) if c1 else None
    return of_distance(of_r, r2, curvature, limit=2)
