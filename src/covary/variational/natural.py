"""Normals held by their natural parameters, whose ``.grad`` is the natural gradient (Salimbeni et al. 2018).

That is the ordinary gradient with respect to ``E[u]`` and ``E[u u^T]``. Only `covary.optim.NGD` should step along it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.overrides import warn_of_unknown
from covary._runtime.tensors import to_float64
from covary.distributions import MultivariateNormal
from covary.errors import NotPSDError
from covary.variational.distributions import KEYWORDS, LowerRoot, _VariationalDistribution, lower_root


def reversed_cholesky(matrix: Tensor) -> Tensor:
    """The lower triangular ``C`` with ``C^T C = matrix``, so that ``C^-1`` is the lower root of the inverse."""
    return linalg.cholesky(matrix.flip(-1, -2)).flip(-1, -2).mT


def whitened_gradient(root: Tensor, root_gradient: Tensor) -> Tensor:
    """``L^T G L`` for the symmetric gradient G of ``L L^T``, from that of ``L`` (Murray 2016)."""
    product = root.mT @ root_gradient
    return (product.tril() + product.tril(-1).mT) / 2


class _Moments(torch.autograd.Function):
    """The mean and the lower root of the covariance, from the natural parameters."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, matrix: Tensor, triangular: bool) -> tuple[Tensor, Tensor]:
        factor = to_float64(matrix).tril() if triangular else reversed_cholesky(-2 * to_float64(matrix))
        root = linalg.invert_lower(factor)
        mean = root @ (root.mT @ to_float64(vector).unsqueeze(-1))
        ctx.moments, ctx.triangular, ctx.parameters = (mean, root, factor), triangular, (vector, matrix)
        return mean.squeeze(-1).to(vector, copy=True), root.to(vector, copy=True)

    @staticmethod
    def backward(ctx: Any, for_mean: Tensor, for_root: Tensor) -> tuple[Tensor, Tensor, None]:
        mean, root, factor = ctx.moments
        whitened = whitened_gradient(root, to_float64(for_root))
        for_vector = to_float64(for_mean) - 2 * (factor.mT @ (whitened @ (factor @ mean))).squeeze(-1)
        if ctx.triangular:
            # The change of C that moves -C^T C / 2 along the natural gradient, to first order.
            for_matrix = -(whitened.tril() + whitened.tril(-1)) @ factor
        else:
            for_matrix = factor.mT @ whitened @ factor
        for_vector, for_matrix = for_vector.to(for_mean), for_matrix.to(for_root)
        if torch.is_grad_enabled():  # these are linear in what came in, so only the moments' part would be lost
            zero = _NoCurvature.apply(*ctx.parameters)
            return for_vector + zero, for_matrix + zero, None
        return for_vector, for_matrix, None


class _NoCurvature(torch.autograd.Function):
    """A zero that depends on the natural parameters, and raises if a derivative goes through it to them."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, matrix: Tensor) -> Tensor:
        return vector.new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise NotImplementedError(
            "A natural variational distribution gives natural gradients, which have no derivative in its parameters.\n"
            "For second derivatives, use CholeskyVariationalDistribution."
        )


class _NaturalVariationalDistribution(_VariationalDistribution):
    """The base of distributions whose gradients are natural."""

    natural_vec: Tensor

    def initialize_variational_distribution(self, prior_dist: MultivariateNormal) -> None:
        with torch.no_grad():
            self._covary_assign(prior_dist.mean, lower_root(prior_dist.lazy_covariance))
            # The noise goes where GPyTorch puts it, so that the same seed gives the same run.
            self.natural_vec.data.add_(self.mean_init_std * torch.randn_like(prior_dist.mean))


class NaturalVariationalDistribution(_NaturalVariationalDistribution):
    r"""A normal $N(\mu, S)$ stored as its natural parameters. Train it with `covary.optim.NGD`.

    ``natural_vec [*batch, M]`` is $S^{-1} \mu$, and ``natural_mat [*batch, M, M]`` is $-S^{-1} / 2$. Under Gaussian
    noise, one full step on all the data reaches the optimum.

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
        self.natural_vec = torch.nn.Parameter(torch.zeros(self.shape()))
        self.natural_mat = torch.nn.Parameter(-0.5 * torch.diag_embed(torch.ones(self.shape())))

    def forward(self) -> MultivariateNormal:
        try:
            mean, root = _Moments.apply(self.natural_vec, self.natural_mat, False)
        except NotPSDError:
            raise NotPSDError(
                "natural_mat is no longer negative definite, so it describes no distribution.\n"
                "Train it with covary.optim.NGD only, at a lower rate, or use TrilNaturalVariationalDistribution."
            ) from None
        return MultivariateNormal(mean, LowerRoot(root))

    def _covary_assign(self, mean: Tensor, root: Tensor) -> None:
        factor = linalg.invert_lower(to_float64(root))
        precision = factor.mT @ factor
        self.natural_vec.data.copy_((precision @ to_float64(mean).unsqueeze(-1)).squeeze(-1))
        self.natural_mat.data.copy_(-0.5 * precision)


class TrilNaturalVariationalDistribution(_NaturalVariationalDistribution):
    r"""A natural distribution whose covariance no step can make indefinite. Train it with `covary.optim.NGD`.

    ``natural_vec [*batch, M]`` is $S^{-1} \mu$, and ``natural_tril_mat [*batch, M, M]`` is a lower triangular C with
    $C^T C = S^{-1}$.

    Args:
        num_inducing_points: M.
        batch_shape: For a batch of independent distributions.
        mean_init_std: The standard deviation of the noise that is added to the initial mean.
    """

    def __init__(self, num_inducing_points: int, batch_shape: Sequence[int] = (), mean_init_std: float = 1e-3) -> None:
        super().__init__(num_inducing_points, batch_shape, mean_init_std)
        self.natural_vec = torch.nn.Parameter(torch.zeros(self.shape()))
        self.natural_tril_mat = torch.nn.Parameter(torch.diag_embed(torch.ones(self.shape())))

    def forward(self) -> MultivariateNormal:
        mean, root = _Moments.apply(self.natural_vec, self.natural_tril_mat, True)
        return MultivariateNormal(mean, LowerRoot(root))

    def _covary_assign(self, mean: Tensor, root: Tensor) -> None:
        factor = linalg.invert_lower(to_float64(root))
        self.natural_vec.data.copy_((factor.mT @ (factor @ to_float64(mean).unsqueeze(-1))).squeeze(-1))
        self.natural_tril_mat.data.copy_(factor)
