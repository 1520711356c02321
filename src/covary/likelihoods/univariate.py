"""Likelihoods for proportions, counts and heavy-tailed measurements, one function value to each observation."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from covary._runtime.checks import observed_targets, require_one_device
from covary._runtime.tensors import cast, promoted
from covary.constraints import GreaterThan, Interval, softplus
from covary.distributions import MultitaskMultivariateNormal
from covary.distributions.base_distributions import Beta, Laplace, Poisson
from covary.errors import ShapeError
from covary.likelihoods.base import refuse_keywords
from covary.likelihoods.conditionals import NegativeBinomial, StudentT
from covary.likelihoods.quadrature import _OneDimensionalLikelihood
from covary.likelihoods.targets import Support
from covary.module import Constrained
from covary.module.base import require_finite_parameters
from covary.priors import Prior

_COUNTS = Support(
    "whole numbers from 0 up",
    lambda y: (y >= 0) & (y == y.long()),
    "Give the raw counts, neither standardised nor divided by an exposure.",
)


class Univariate(_OneDimensionalLikelihood):
    """A built-in likelihood with one target for each function value, and ``[*batch, 1]`` parameters.

    It checks targets and parameters itself. Torch's validation reads values, and so would stop an exporter.

    Attributes:
        batch_shape: That of its parameters, and empty if it has none.
    """

    _covary_support: ClassVar[Support | None] = None

    def __init__(self, batch_shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.batch_shape = torch.Size(batch_shape)

    def _covary_parameter_ndim(self) -> int:
        return len(self.batch_shape) + 1

    def _covary_check_targets(self, targets: Tensor, function_dist: Distribution) -> Tensor | None:
        _require_aligned_batch(self, function_dist)
        observed = observed_targets(targets, function_dist.mean, "targets")
        if self._covary_support is not None:
            self._covary_support.require(targets, self)
        return observed

    def _covary_function_samples(
        self, function_dist: Distribution, leading: Sequence[int] | None, fixed: bool
    ) -> Tensor:
        _require_aligned_batch(self, function_dist)
        return super()._covary_function_samples(function_dist, leading, fixed)

    def _covary_log_probs(self, targets: Tensor, points: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, int]:
        # A batch that only the targets or the parameters have must not line up with the quadrature's nodes.
        while points.dim() <= max(targets.dim(), self._covary_parameter_ndim()):
            points = points.unsqueeze(1)
        targets = targets if targets.is_floating_point() else cast(targets, points.dtype)
        return self._covary_log_density(targets, points, *args, **kwargs), 0

    def _covary_log_density(self, targets: Tensor, points: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.forward(points, *args, **kwargs).log_prob(targets)


class LaplaceLikelihood(Univariate):
    """``y ~ Laplace(f, sqrt(noise))``, with a learned ``noise [*batch, 1]``. It tolerates outliers.

    Args:
        batch_shape: The shape of a batch of independent parameters.
        noise_prior: A prior on ``noise``.
        noise_constraint: Its constraint, by default positive.
    """

    noise = Constrained()

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
    ) -> None:
        super().__init__(batch_shape)
        self.register_constrained_parameter("noise", (*batch_shape, 1), noise_prior, noise_constraint)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Laplace:
        refuse_keywords(self, kwargs)
        f, noise = _checked(self, function_samples, self.noise)
        return Laplace(f, noise.sqrt(), validate_args=False)


class StudentTLikelihood(Univariate):
    """``y ~ StudentT(deg_free, f, sqrt(noise))``, with heavy tails. Both parameters are learned, and ``[*batch, 1]``.

    Args:
        batch_shape: The shape of a batch of independent parameters.
        deg_free_prior: A prior on the degrees of freedom, which start at 7.
        deg_free_constraint: Their constraint, by default above 2.
        noise_prior: A prior on ``noise``.
        noise_constraint: Its constraint, by default positive.
    """

    deg_free = Constrained()
    noise = Constrained()

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        deg_free_prior: Prior | None = None,
        deg_free_constraint: Interval | None = None,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
    ) -> None:
        super().__init__(batch_shape)
        constraint = GreaterThan(2) if deg_free_constraint is None else deg_free_constraint
        self.register_constrained_parameter("deg_free", (*batch_shape, 1), deg_free_prior, constraint)
        self.register_constrained_parameter("noise", (*batch_shape, 1), noise_prior, noise_constraint)
        if constraint.initial_value is None and all((gap > 0).all() for gap in _margins(constraint, 7)):
            self.initialize(deg_free=7)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> StudentT:
        refuse_keywords(self, kwargs)
        f, deg_free, noise = _checked(self, function_samples, self.deg_free, self.noise)
        return StudentT(deg_free, f, noise.sqrt())


def _margins(constraint: Interval, value: float) -> tuple[Tensor, Tensor]:
    return value - constraint.lower_bound, constraint.upper_bound - value


class BetaLikelihood(Univariate):
    """Proportions: ``y ~ Beta(m scale + 1, (1 - m) scale + 1)``, whose mode is ``m = sigmoid(f)``.

    Args:
        batch_shape: The shape of a batch of independent parameters.
        scale_prior: A prior on the concentration ``scale [*batch, 1]``.
        scale_constraint: Its constraint, by default positive.
    """

    scale = Constrained()
    _covary_typical_target = 0.5
    _covary_support = Support(
        "strictly between 0 and 1",
        lambda y: (y > 0) & (y < 1),
        "Give proportions, and move exact zeros and ones inside with targets.clamp(1e-6, 1 - 1e-6).",
    )

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        scale_prior: Prior | None = None,
        scale_constraint: Interval | None = None,
    ) -> None:
        super().__init__(batch_shape)
        self.register_constrained_parameter("scale", (*batch_shape, 1), scale_prior, scale_constraint)
        if scale_constraint is None or scale_constraint.initial_value is None:
            self.register_default_parameter("raw_scale", torch.ones(*batch_shape, 1))

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Beta:
        refuse_keywords(self, kwargs)
        f, scale = _checked(self, function_samples, self.scale)
        return Beta(f.sigmoid() * scale + 1, (-f).sigmoid() * scale + 1, validate_args=False)


class PoissonLikelihood(Univariate):
    """Counts ``[..., n]``: ``y ~ Poisson(softplus(f))``. It has no parameters."""

    _covary_support = _COUNTS

    def __init__(self) -> None:
        super().__init__()

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Poisson:
        refuse_keywords(self, kwargs)
        return Poisson(_rate(function_samples), validate_args=False)


class NegativeBinomialLikelihood(Univariate):
    """Overdispersed counts, with the mean ``softplus(f)`` and the variance ``softplus(f) / (1 - probs)``.

    Args:
        batch_shape: The shape of a batch of independent parameters.
        probs_prior: A prior on ``probs [*batch, 1]``.
        probs_constraint: Its constraint, by default between 0 and 1.
        num_failures_param: Whether ``softplus(f)`` is the number of failures instead of the mean.
    """

    probs = Constrained()
    _covary_support = _COUNTS

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        probs_prior: Prior | None = None,
        probs_constraint: Interval | None = None,
        num_failures_param: bool = False,
    ) -> None:
        super().__init__(batch_shape)
        self.num_failures_param = num_failures_param
        constraint = Interval(0, 1) if probs_constraint is None else probs_constraint
        self.register_constrained_parameter("probs", (*batch_shape, 1), probs_prior, constraint)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> NegativeBinomial:
        refuse_keywords(self, kwargs)
        f, probs = _checked(self, function_samples, self.probs)
        failures = _rate(f) if self.num_failures_param else _rate(f) * (1 - probs) / probs
        return NegativeBinomial(failures, probs, validate_args=False)


def _rate(f: Tensor) -> Tensor:
    # The outermost nodes of a wide marginal underflow, and a rate of zero would make the whole integral infinite.
    return softplus(f).clamp_min(torch.finfo(f.dtype).tiny ** 0.5)


def _checked(likelihood: Univariate, function_samples: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The function values and parameters in one dtype, once they are on one device and the parameters are finite."""
    require_one_device({"the function": function_samples, "the likelihood's parameters": parameters[0]})
    require_finite_parameters(likelihood)
    return promoted(function_samples, *parameters)


def _require_aligned_batch(likelihood: Univariate, function_dist: Distribution) -> None:
    if (
        likelihood.batch_shape
        and likelihood.batch_shape[-1] != 1
        and isinstance(function_dist, MultitaskMultivariateNormal)
    ):
        raise ShapeError(
            f"{type(likelihood).__name__} has the batch shape {tuple(likelihood.batch_shape)}, which would line up "
            f"with the points of a function with several outputs, {tuple(function_dist.mean.shape)}.\n"
            f"For a batch of such models, give it batch_shape={(*likelihood.batch_shape, 1)}. The outputs share it."
        )
