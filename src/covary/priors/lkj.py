"""Priors over correlation and covariance matrices (Lewandowski, Kurowicka and Joe 2009)."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from covary import linalg
from covary._runtime.capture import uncaptured
from covary._runtime.tensors import as_tensor
from covary.errors import ShapeError
from covary.priors.jacobians import Bounds, interval
from covary.priors.matrices import CovarianceMatrices, log_det_of_squaring
from covary.priors.prior import Prior, Transform, store_parameters
from covary.priors.torch_priors import Value


class LKJCholeskyFactorPrior(Prior):
    """Over the Cholesky factor ``[..., n, n]`` of a correlation matrix C, with ``p(C) ∝ det(C)^(eta - 1)``.

    Args:
        n: The size of the matrix.
        eta: The concentration, a positive number or ``[*batch]``. 1 is uniform, and more favors weaker correlations.
        validate_args: Accepted for compatibility.
        transform: From the hyperparameter to the factor.
    """

    arg_constraints = {"concentration": constraints.positive}  # noqa: RUF012
    _covary_density_support = constraints.corr_cholesky
    concentration: Tensor

    def __init__(self, n: int, eta: Value, validate_args: bool = False, transform: Transform | None = None):
        concentration = as_tensor(eta)
        store_parameters(self, transform, concentration.shape, (n, n), saved=False, concentration=concentration)
        self.n = self.dim = n

    @property
    def eta(self) -> Tensor:
        return self.concentration

    def log_prob(self, x: Tensor) -> Tensor:
        return _lkj_cholesky(self).log_prob(_transformed_matrix(self, x))

    def _covary_value_support(self, bounds: Bounds) -> Any:
        _require_untransformed(self)
        return self._covary_density_support

    def _covary_draw_value(self, sample_shape: torch.Size, bounds: Bounds) -> Tensor:
        _require_untransformed(self)
        return self.sample(sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _lkj_cholesky(self).sample(torch.Size(sample_shape))


class LKJPrior(LKJCholeskyFactorPrior):
    """Over a correlation matrix ``C [..., n, n]``, whose draws follow ``p(C) ∝ det(C)^(eta - 1)``.

    As in GPyTorch, ``log_prob`` is the density of the matrix's Cholesky factor.

    Args:
        n: The size of the matrix.
        eta: The concentration, a positive number or ``[*batch]``. 1 is uniform, and more favors weaker correlations.
        validate_args: Accepted for compatibility.
        transform: From the hyperparameter to the matrix.
    """

    _covary_density_support = CovarianceMatrices(None)  # type: ignore[assignment]

    def _covary_needs_jacobian(self) -> bool:
        return True

    def _covary_log_jacobian(self, x: Tensor) -> Tensor:
        return -log_det_of_squaring(x, with_deviations=False)

    def log_prob(self, X: Tensor) -> Tensor:
        return _lkj_cholesky(self).log_prob(linalg.cholesky(_transformed_matrix(self, X)))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        factor = super().sample(sample_shape)
        return factor @ factor.mT


class LKJCovariancePrior(LKJPrior):
    """Over a covariance matrix ``diag(s) C diag(s)``: ``log p = log LKJPrior(C) + sum_i log sd_prior(s_i)``.

    Args:
        n: The size of the matrix.
        eta: The concentration of the `LKJPrior` on the correlations C.
        sd_prior: The prior on each standard deviation, or on all n of them.
        validate_args: Accepted for compatibility.
    """

    def __init__(self, n: int, eta: Value, sd_prior: Prior, validate_args: bool = False):
        super().__init__(n, eta)
        self.sd_prior = sd_prior

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        other = super().expand(batch_shape)
        other.sd_prior = copy.deepcopy(self.sd_prior)  # its batch is the n deviations
        return other

    def log_prob(self, X: Tensor) -> Tensor:
        deviations = _transformed_matrix(self, X).diagonal(dim1=-2, dim2=-1).sqrt()
        of_deviations = self.sd_prior.log_prob(deviations)
        of_deviations = of_deviations if self.sd_prior.event_shape else of_deviations.sum(-1)
        return super().log_prob(X / deviations.unsqueeze(-1) / deviations.unsqueeze(-2)) + of_deviations

    def _covary_log_jacobian(self, x: Tensor) -> Tensor:
        deviations = x.diagonal(dim1=-2, dim2=-1).sqrt()
        of_transform = self.sd_prior._covary_log_jacobian(deviations)
        of_transform = of_transform if self.sd_prior.event_shape else of_transform.sum(-1)
        return of_transform - log_det_of_squaring(x, with_deviations=True)

    def _covary_value_support(self, bounds: Bounds) -> Any:
        zero = self.concentration.new_zeros((), dtype=torch.get_default_dtype())
        support = self.sd_prior._covary_value_support((zero, zero + torch.inf))
        support = getattr(support, "base_constraint", support)
        lower, upper = zero + getattr(support, "lower_bound", 0), zero + getattr(support, "upper_bound", torch.inf)
        with uncaptured():
            return CovarianceMatrices(interval(lower.clamp_min(0), upper))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        correlations = super().sample(sample_shape)
        shape = correlations.shape[:-1]
        one_each = (self.sd_prior.batch_shape + self.sd_prior.event_shape).numel() == 1
        deviations = self.sd_prior(shape if one_each else shape[:-1]).detach().reshape(shape)
        return correlations * deviations.unsqueeze(-1) * deviations.unsqueeze(-2)


def _lkj_cholesky(prior: LKJCholeskyFactorPrior) -> torch.distributions.LKJCholesky:
    return torch.distributions.LKJCholesky(prior.n, prior.concentration, validate_args=False)


def _transformed_matrix(prior: LKJCholeskyFactorPrior, x: Tensor) -> Tensor:
    matrix = prior.transform(x)
    if matrix.shape[-2:] != prior.event_shape:
        raise ShapeError(
            f"This {type(prior).__name__} is over {prior.n} x {prior.n} matrices, not {tuple(matrix.shape)}."
        )
    return matrix


def _require_untransformed(prior: LKJCholeskyFactorPrior) -> None:
    if prior._transform is not None:
        raise ValueError(
            f"A {type(prior).__name__} with a transform gives its hyperparameter no distribution to sample.\n"
            "Register the prior with a closure and a setting_closure."
        )
