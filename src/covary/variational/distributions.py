"""Ways to parametrize q(u), the distribution of the function's values at the inducing points."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.overrides import warn_of_unknown
from covary.covariance import Covariance, Diagonal, Root, Span
from covary.distributions import Delta, MultivariateNormal
from covary.module import Module

KEYWORDS = "It takes num_inducing_points, batch_shape and mean_init_std."


class LowerRoot(Root):
    """``L L^T`` for a lower triangular ``L``, which therefore needs no factorizing."""

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return Root(self.left).submatrix(rows, columns)


def lower_root(covariance: Covariance) -> Tensor:
    """A lower triangular ``L`` with ``L L^T = covariance``. Its diagonal may have either sign."""
    if isinstance(covariance, LowerRoot):
        return covariance.left
    if isinstance(covariance, Diagonal):
        return torch.diag_embed(covariance.tensor.sqrt())
    return covariance.cholesky_factor()


class _VariationalDistribution(Module, ABC):
    """The base of variational distributions: calling one gives q(u).

    Args:
        num_inducing_points: M.
        batch_shape: For a batch of independent distributions.
        mean_init_std: The noise that is added to the prior's mean to start q's.
    """

    _covary_is_variational = True

    def __init__(self, num_inducing_points: int, batch_shape: Sequence[int] = (), mean_init_std: float = 1e-3) -> None:
        super().__init__()
        self.num_inducing_points, self.batch_shape = num_inducing_points, torch.Size(batch_shape)
        self.mean_init_std = mean_init_std

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def shape(self) -> torch.Size:
        """The shape of a sample, ``[*batch, M]``."""
        return torch.Size((*self.batch_shape, self.num_inducing_points))

    @abstractmethod
    def forward(self) -> Any:
        """q(u), as a `MultivariateNormal` or a `Delta`."""

    def initialize_variational_distribution(self, prior_dist: MultivariateNormal) -> None:
        """Start as near to ``prior_dist``, a normal over ``[..., M]``, as this family allows."""
        with torch.no_grad():
            mean = prior_dist.mean + self.mean_init_std * torch.randn_like(prior_dist.mean)
            self._covary_assign(mean, lower_root(prior_dist.lazy_covariance))

    def _covary_assign(self, mean: Tensor, root: Tensor) -> None:
        """Become ``N(mean, root root^T)``, for a lower triangular ``root``, as far as this family can."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize_variational_distribution(prior_dist).")


class DeltaVariationalDistribution(_VariationalDistribution):
    """A point mass at ``variational_mean [*batch, M]``, for MAP estimation of the inducing values.

    Args:
        num_inducing_points: M.
        batch_shape: For a batch of independent distributions.
        mean_init_std: The standard deviation of the noise that is added to the initial mean.
        **kwargs: Ignored, with a warning.
    """

    def __init__(
        self, num_inducing_points: int, batch_shape: Sequence[int] = (), mean_init_std: float = 1e-3, **kwargs: Any
    ) -> None:
        super().__init__(num_inducing_points, batch_shape, mean_init_std)
        warn_of_unknown(self, kwargs, KEYWORDS)
        self.variational_mean = torch.nn.Parameter(torch.zeros(self.shape()))

    def forward(self) -> Delta:
        return Delta(self.variational_mean)

    def _covary_assign(self, mean: Tensor, root: Tensor) -> None:
        self.variational_mean.data.copy_(mean)


class MeanFieldVariationalDistribution(_VariationalDistribution):
    r"""Independent normals, $q(u) = N(\mu, \mathrm{diag}(s^2))$.

    ``variational_mean`` and ``variational_stddev`` are both ``[*batch, M]``.

    Args:
        num_inducing_points: M.
        batch_shape: For a batch of independent distributions.
        mean_init_std: The standard deviation of the noise that is added to the initial mean.
        **kwargs: Ignored, with a warning.
    """

    def __init__(
        self, num_inducing_points: int, batch_shape: Sequence[int] = (), mean_init_std: float = 1e-3, **kwargs: Any
    ) -> None:
        super().__init__(num_inducing_points, batch_shape, mean_init_std)
        warn_of_unknown(self, kwargs, KEYWORDS)
        self.variational_mean = torch.nn.Parameter(torch.zeros(self.shape()))
        self._variational_stddev = torch.nn.Parameter(torch.ones(self.shape()))

    @property
    def variational_stddev(self) -> Tensor:
        # The floor only keeps the variance above zero: an unwhitened q(u) is in the targets' units, however small.
        return self._variational_stddev.abs().clamp_min(torch.finfo(self._variational_stddev.dtype).tiny ** 0.5)

    def forward(self) -> MultivariateNormal:
        return MultivariateNormal(self.variational_mean, Diagonal(self.variational_stddev.square()))

    def initialize_variational_distribution(self, prior_dist: MultivariateNormal) -> None:
        with torch.no_grad():  # from the variances alone, as there may be an inducing point for every observation
            mean = prior_dist.mean + self.mean_init_std * torch.randn_like(prior_dist.mean)
            self._covary_assign(mean, prior_dist.lazy_covariance.diagonal().sqrt().unsqueeze(-1))

    def _covary_assign(self, mean: Tensor, root: Tensor) -> None:
        self.variational_mean.data.copy_(mean)
        self._variational_stddev.data.copy_(root.norm(dim=-1))


class CholeskyVariationalDistribution(_VariationalDistribution):
    r"""A normal with any covariance, $q(u) = N(\mu, R R^T)$.

    The mean is ``variational_mean [*batch, M]``. R is the lower triangle of ``chol_variational_covar [*batch, M, M]``.

    Args:
        num_inducing_points: M.
        batch_shape: For a batch of independent distributions.
        mean_init_std: The standard deviation of the noise that is added to the initial mean.
        **kwargs: Ignored, with a warning.

    Examples:
        >>> q = CholeskyVariationalDistribution(5, batch_shape=[2])
        >>> q().covariance_matrix.shape
        torch.Size([2, 5, 5])
    """

    def __init__(
        self, num_inducing_points: int, batch_shape: Sequence[int] = (), mean_init_std: float = 1e-3, **kwargs: Any
    ) -> None:
        super().__init__(num_inducing_points, batch_shape, mean_init_std)
        warn_of_unknown(self, kwargs, KEYWORDS)
        self.variational_mean = torch.nn.Parameter(torch.zeros(self.shape()))
        self.chol_variational_covar = torch.nn.Parameter(torch.diag_embed(torch.ones(self.shape())))

    def forward(self) -> MultivariateNormal:
        return MultivariateNormal(self.variational_mean, LowerRoot(self.chol_variational_covar.tril()))

    def _covary_assign(self, mean: Tensor, root: Tensor) -> None:
        self.variational_mean.data.copy_(mean)
        self.chol_variational_covar.data.copy_(root)
