"""Gaussian noise whose variance is a learned, smooth function of the inputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import capturing
from covary._runtime.checks import require_finite
from covary._runtime.tensors import as_points, cast_like, eye, to_float64_if_supported
from covary.constraints import Interval
from covary.covariance import Covariance, Diagonal
from covary.errors import ShapeError
from covary.likelihoods.gaussian import GaussianLikelihood, _GaussianLikelihoodBase
from covary.likelihoods.noise_models import HomoskedasticNoise
from covary.module import Constrained
from covary.priors import LogNormalPrior, NormalPrior, Prior
from covary.warps import Warp

_JITTER, _LEAST_CLUSTER, _CLUSTERING_STEPS = 1e-5, 3, 10


class SmoothNoise(HomoskedasticNoise):
    r"""The variance $\text{noise} \cdot e^{s(x)}$, where s is an RBF GP over a few fixed inducing points.

    s averages zero over the training inputs. Its whitened inducing values u have a standard normal prior. n
    observations give them a precision of about $C C^T = I + \Phi^T \Phi / 2$, where $s(X) = \Phi u$. The parameter is
    ``values`` $= C^T u$, whose prior therefore has the factor $1 / |C|$. So maximizing over it integrates u out by
    Laplace's method, and the ``amplitude`` of s goes to zero if the data show no change in the noise.

    Args:
        train_inputs: ``[..., n, d]`` or ``[n]``. Only the means of clusters of three rows or more are kept.
        num_inducing: The most clusters.
        active_dims: The columns that the noise may depend on. By default all.
        noise_prior, noise_constraint, batch_shape: As for `HomoskedasticNoise`.

    Attributes:
        amplitude: ``[*batch, 1]``, the prior standard deviation of s.
        lengthscale: ``[*batch, 1, d]``, in standard deviations of each column.
    """

    noise_needs_inputs = True
    amplitude = Constrained()
    lengthscale = Constrained()
    active_dims: Tensor
    center: Tensor
    scale: Tensor
    points: Tensor
    counts: Tensor
    values: Tensor
    _covary_weights: Tensor | None

    def __init__(
        self,
        train_inputs: Tensor,
        num_inducing: int = 24,
        active_dims: Sequence[int] | None = None,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        if not isinstance(train_inputs, Tensor):
            raise TypeError(
                f"train_inputs must be a tensor, the model's first input, not {type(train_inputs).__name__}."
            )
        x = as_points(train_inputs).detach()
        if num_inducing < 2 or not x.numel():
            raise ValueError(f"This noise needs inputs and num_inducing >= 2, not {tuple(x.shape)} and {num_inducing}.")
        super().__init__(noise_prior, noise_constraint, batch_shape)
        self.num_features, dims = x.shape[-1], torch.arange(x.shape[-1], device="cpu")
        dims = dims if active_dims is None else dims[list(active_dims)]
        rows = x.cpu().double().flatten(0, -2)[:, dims]
        require_finite({"train_inputs": rows}, "Drop those rows.")
        center, scale = rows.mean(0), rows.std(0, correction=0)
        scale = scale.where((rows != rows[0]).any(0), 1)
        points, shares = _clusters((rows - center) / scale, num_inducing)
        constants = {"center": center, "scale": scale, "points": points, "counts": shares * x.shape[-2]}
        for name, tensor in constants.items():
            self.register_buffer(name, cast_like(tensor, x if x.is_floating_point() else self.raw_noise))
        self.register_buffer("active_dims", dims.to(x.device))
        self.register_buffer("_covary_weights", None)

        typical = math.sqrt(len(dims))  # roughly the distance between two standardized rows
        prior = LogNormalPrior(math.log(typical) + 1, 1.0)  # its mode is `typical`
        self.register_constrained_parameter("lengthscale", (*batch_shape, 1, len(dims)), prior)
        self.register_constrained_parameter("amplitude", (*batch_shape, 1), NormalPrior(0.0, 3.0))
        self.initialize(lengthscale=typical, amplitude=1.0)
        self.register_default_parameter("values", torch.zeros(*batch_shape, len(points)))
        self.register_prior("values_prior", _LogDensity(), _log_prior_of_values)

    def log_ratio(self, x: Tensor) -> Tensor:
        """s, as ``[..., n]``, at the points ``x [..., n, d]``."""
        x = as_points(x)
        if not capturing() and x.shape[-1] != self.num_features:
            raise ShapeError(f"The noise was built for {self.num_features} feature(s), but got {tuple(x.shape)}.")
        weights = _weights(self)[0] if self._covary_weights is None else self._covary_weights
        basis = _correlations((x.index_select(-1, self.active_dims) - self.center) / self.scale, self)
        weights = weights.to(basis.dtype).unsqueeze(-1)
        return (basis @ weights[..., 1:, :] + weights[..., :1, :]).squeeze(-1)

    def forward(self, *params: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Covariance:
        if kwargs.get("noise") is not None:
            return super().forward(*params, shape=shape, **kwargs)
        if not params:
            raise ValueError("This noise needs the points: call likelihood(model(x), x) or objective(model(x), y, x).")
        ratio = self.log_ratio(params[0][0] if isinstance(params[0], tuple | list) else params[0]).exp()
        if shape is not None and not capturing() and ratio.shape[-1] != shape[-1]:
            raise ShapeError(f"There are {shape[-1]} points, but the likelihood was given {ratio.shape[-1]} inputs.")
        return Diagonal(self.noise * ratio)

    def _covary_freeze(self) -> None:
        super()._covary_freeze()
        self._covary_weights = cast_like(_weights(self)[0].detach(), self.values)  # ONNX has no Cholesky


def _correlations(standardized: Tensor, noise: SmoothNoise) -> Tensor:
    """The RBF correlations ``[..., n, m]`` between standardized inputs and the inducing points."""
    lengthscale = noise.lengthscale.to(torch.promote_types(standardized.dtype, noise.values.dtype))
    left, right = standardized / lengthscale, (noise.points / lengthscale).to(lengthscale.dtype).transpose(-1, -2)
    halves = (left.square().sum(-1, keepdim=True) + right.square().sum(-2, keepdim=True)) / 2
    return (left @ right - halves).exp()


def _weights(noise: SmoothNoise) -> tuple[Tensor, Tensor]:
    """The coefficients ``[..., 1 + m]`` of s (an intercept, then one for each inducing point), and u's log prior."""
    points, counts, values = map(to_float64_if_supported, (noise.points, noise.counts.unsqueeze(-1), noise.values))
    matrix, identity = _correlations(points, noise), eye(len(points), points)
    whitener = linalg.invert_lower(linalg.cholesky(matrix + _JITTER * identity)).mT * noise.amplitude.unsqueeze(-1)
    features = matrix @ whitener
    average = (counts * features).sum(-2, keepdim=True) / counts.sum()
    # Each observation has a Fisher information of 1/2 for its log variance. A cluster's mean stands in for its rows.
    factor = linalg.cholesky(identity + (features - average).mT @ (counts / 2 * (features - average)))
    whitened = linalg.invert_lower(factor).mT @ values.unsqueeze(-1)
    log_prior = -(whitened.squeeze(-1).square() / 2 + factor.diagonal(dim1=-2, dim2=-1).log()).sum(-1, keepdim=True)
    return (torch.cat([-average, whitener], -2) @ whitened).squeeze(-1), log_prior


def _log_prior_of_values(noise: SmoothNoise) -> Tensor:
    return _weights(noise)[1].to(noise.values.dtype)


class _LogDensity(Prior):
    """The prior of a parameter whose closure computes the log density, since that depends on other parameters."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def log_prob(self, x: Tensor) -> Tensor:
        return x


def _clusters(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The means ``[m, d]`` of at most ``count`` clusters, by k-means, and their shares ``[m]`` of the rows."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = rows[order[: sizes.NOISE_CLUSTERED_ROWS]]
    means, gaps = rows[:1], (rows - rows[0]).square().sum(-1)
    while len(means) < min(count, len(rows) // _LEAST_CLUSTER) and gaps.max() > 0:
        # As in k-means++, but take the weighted median in place of a random draw, so that no outlier is chosen.
        ranked, ranks = gaps.sort()
        chosen = rows[ranks[torch.searchsorted(ranked.cumsum(0), ranked.sum() / 2)]]
        means, gaps = torch.cat([means, chosen[None]]), gaps.minimum((rows - chosen).square().sum(-1))
    for _ in range(_CLUSTERING_STEPS):
        members = torch.nn.functional.one_hot(torch.cdist(rows, means).argmin(-1), len(means)).double()
        members = members[:, members.sum(0) >= min(_LEAST_CLUSTER, members.sum(0).max().item())]
        means = members.T @ rows / members.sum(0)[:, None]
    return means, members.sum(0) / members.sum()


class HeteroskedasticGaussianLikelihood(GaussianLikelihood):
    r"""$y = f + e$, with independent $e \sim N(0, \text{noise} \cdot e^{s(x)})$ for a learned, smooth s.

    `covary.fit` learns s with the model, and leaves it at zero if the noise is constant. Far from the data s levels
    off. The likelihood needs the points: ``likelihood(model(x), x)``, and ``objective(model(x), y, x)``.

    Args:
        train_inputs: ``[..., n, d]`` or ``[n]``: the model's first input, at all the training rows.
        num_inducing: The most inducing points for s, which is a `SmoothNoise`.
        active_dims: The columns that the noise may depend on. By default all.
        noise_prior: A prior on ``noise``, the geometric mean of the variances.
        noise_constraint: Its constraint, by default above 1e-4.
        batch_shape: The shape of a batch of independent noise functions.
        warp: One of `covary.warps`. The targets are then normal after it, and the noise is in its units.

    Examples:
        >>> likelihood = HeteroskedasticGaussianLikelihood(torch.rand(50, 2))
        >>> likelihood.noise_at(torch.rand(4, 2)).shape
        torch.Size([4])
    """

    def __init__(
        self,
        train_inputs: Tensor,
        num_inducing: int = 24,
        active_dims: Sequence[int] | None = None,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        *,
        warp: Warp | None = None,
    ) -> None:
        noise = SmoothNoise(train_inputs, num_inducing, active_dims, noise_prior, noise_constraint, batch_shape)
        _GaussianLikelihoodBase.__init__(self, noise, warp)

    def noise_at(self, x: Tensor) -> Tensor:
        """The variances ``[..., n]`` of the noise at the points ``x [..., n, d]``."""
        return self.noise_covar(x).diagonal()
