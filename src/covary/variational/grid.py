"""Strategies whose inducing points are a grid, from which q(f) is interpolated (Wilson et al. 2016)."""

from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary._runtime.tensors import as_points, feature_count
from covary.covariance import Covariance
from covary.covariance.grids import InterpolatedRoot
from covary.covariance.interpolation import grid_weights, sparse_matmul, stencil
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.errors import ShapeError
from covary.kernels.grid import Bounds, checked_grid, create_data_from_grid, positions, within
from covary.posterior.prior import prior_at
from covary.variational.distributions import LowerRoot, _VariationalDistribution, lower_root
from covary.variational.inducing import divergence_of_values
from covary.variational.strategy import _VariationalStrategy, call_forward, has_custom_forward, inducing_moments


class GridInterpolationVariationalStrategy(_VariationalStrategy):
    r"""Inducing points on a regular grid, from which f is interpolated with cubic weights W.

    $$q(u) = N(\mu, S), \qquad q(f) = N(W \mu, W S W^T)$$

    In u, the last axis of the grid varies fastest.

    Args:
        model: The GP whose ``forward`` is the prior.
        grid_size: The number of nodes on every axis.
        grid_bounds: ``(lower, upper)`` for each of the d features.
        variational_distribution: A Gaussian over ``grid_size ** d`` values.
    """

    grid: Tensor

    def __init__(
        self, model: Any, grid_size: int, grid_bounds: Bounds, variational_distribution: _VariationalDistribution
    ) -> None:
        bounds = list(grid_bounds)
        grid = torch.stack(checked_grid([grid_size] * len(bounds), bounds), -1)
        super().__init__(model, _nodes(grid), variational_distribution, learn_inducing_locations=False)
        count, size = len(self.inducing_points), variational_distribution.num_inducing_points
        if count != size:
            raise ShapeError(
                f"The grid has {count} nodes, but the variational distribution is over {size}.\n"
                f"Build it with num_inducing_points={count}."
            )
        self.register_buffer("grid", grid)
        self._covary_posterior: torch.nn.Module | None = None

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.inducing_points.copy_(_nodes(self.grid))  # GPyTorch lists them in another order than its weights use

    def _covary_default_jitter(self) -> float:
        return 1e-3  # GPyTorch's prior has this much in any dtype

    @property
    def prior_distribution(self) -> MultivariateNormal:
        return prior_at(self.model, self.inducing_points).add_jitter(self.jitter_val)

    def kl_divergence(self) -> Tensor:
        return divergence_of_values(self, self.jitter_val)

    def _compute_grid(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """W, as an index and a weight."""
        axes = self.grid.unbind(-1)
        sizes = [feature_count(axis) for axis in axes]
        return grid_weights(list(map(stencil, within(positions(inputs, axes), axes).unbind(-1), sizes)), sizes)

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Covariance | None = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        if variational_inducing_covar is None:
            raise RuntimeError(f"{type(self).__name__} needs a Gaussian variational distribution, not a point mass.")
        mean, root = inducing_values.unsqueeze(-1), lower_root(variational_inducing_covar)
        if not self.training:  # a prediction is read later, and must not change if the parameters do in between
            root = root.clone()
        index, weight = self._compute_grid(x)
        return MultivariateNormal(
            sparse_matmul(index, weight, mean).squeeze(-1), InterpolatedRoot.of(index, weight, root)
        )

    def _covary_marginal(self, x: Tensor, kwargs: dict[str, Any]) -> MultivariateNormal:
        frozen: Any = self._covary_posterior
        moments = inducing_moments(self) if frozen is None else (frozen.mean, LowerRoot(frozen.root))
        if kwargs and not has_custom_forward(self):
            raise TypeError(
                f"{type(self).__name__} predicts without calling the model's forward, so it cannot pass on "
                f"{', '.join(f'{name}=' for name in kwargs)}.\nKeep such options as attributes of the model."
            )
        result = call_forward(self, as_points(x), self.inducing_points, *moments, **kwargs)
        return result if self.training else result.with_moments(result.loc, result.lazy_covariance, Origin(False))


def _nodes(grid: Tensor) -> Tensor:
    return create_data_from_grid(grid.flip(-1)).flip(-1)


class AdditiveGridInterpolationVariationalStrategy(GridInterpolationVariationalStrategy):
    r"""A sum of functions of one feature each, all interpolated from the same one-dimensional grid.

    $$f(x) = \sum_{j=1}^d c_j f_j(x_j)$$

    Args:
        model: The GP whose ``forward`` is the prior of one function.
        grid_size: The number of nodes.
        grid_bounds: One pair, ``[(lower, upper)]``.
        num_dim: d.
        variational_distribution: A Gaussian over ``grid_size`` values, with the batch shape ``[num_dim]``.
        mixing_params: Whether the weights c are learned, starting at ``1 / num_dim``. Otherwise they are 1.
        sum_output: False gives the functions as a batch.
    """

    def __init__(
        self,
        model: Any,
        grid_size: int,
        grid_bounds: Bounds,
        num_dim: int,
        variational_distribution: _VariationalDistribution,
        mixing_params: bool = False,
        sum_output: bool = True,
    ) -> None:
        super().__init__(model, grid_size, grid_bounds, variational_distribution)
        if feature_count(self.grid) != 1 or variational_distribution.batch_shape[-1:] != (num_dim,):
            raise ShapeError(
                f"Expected one pair of grid_bounds and a variational distribution with batch_shape=[{num_dim}], not "
                f"{feature_count(self.grid)} and {list(variational_distribution.batch_shape)}."
            )
        self.num_dim, self.sum_output = num_dim, sum_output
        if mixing_params:
            self.register_default_parameter("mixing_params", torch.full((num_dim,), 1 / num_dim))

    @property
    def prior_distribution(self) -> MultivariateNormal:
        prior = super().prior_distribution
        return prior.expand(torch.broadcast_shapes(prior.batch_shape, (self.num_dim,)))

    def kl_divergence(self) -> Tensor:
        """One divergence for the sum of the functions, or one for each."""
        each = super().kl_divergence()
        return each.sum(-1) if self.sum_output else each

    def _compute_grid(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if not capturing() and inputs.shape[-1] != self.num_dim:
            raise ShapeError(f"num_dim is {self.num_dim}, but the inputs have shape {tuple(inputs.shape)}.")
        index, weight = super()._compute_grid(inputs.transpose(-1, -2).unsqueeze(-1))
        mixing = self._parameters.get("mixing_params")
        return index, weight if mixing is None else weight * mixing[:, None, None]

    def forward(self, *args: Any, **kwargs: Any) -> MultivariateNormal:
        each = super().forward(*args, **kwargs)
        return MultivariateNormal(each.loc.sum(-2), each.lazy_covariance_matrix.sum(-3)) if self.sum_output else each
