"""The multivariate normal with a lazy covariance."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from covary import linalg, settings, solvers
from covary._runtime import sizes
from covary._runtime.capture import capturing
from covary._runtime.checks import Check, defer_check, observed_targets, require_finite, require_one_device
from covary._runtime.entry import entry_point
from covary._runtime.tensors import broadcast_shapes, differentiable, promoted
from covary.covariance import Covariance, Root, as_covariance, expand_index
from covary.covariance.low_rank import Split, has_real_root, rank, split
from covary.distributions.base import Distribution
from covary.distributions.base_distributions import Normal
from covary.distributions.recomputing import Recomputation, keeps_recomputation
from covary.errors import GPInputWarning, ShapeError
from covary.solvers.problem import Problem

_NO_SHAPE = torch.Size()
_LEAST_POSITIVE, _LEAST_HALF = 1e-30, 1e-4  # so that the root of a variance has a finite gradient


class Origin(NamedTuple):
    """What a model attaches to the distribution that it returns. Arithmetic and likelihoods pass it on.

    Attributes:
        at_training_inputs: Whether the points are the training inputs, or None if that is unknown.
        solver: The solver that the model was given, or None to choose by the covariance's structure.
        checks: Checks of the model's parameters and inputs, deferred until a density is evaluated.
    """

    at_training_inputs: bool | None = None
    solver: solvers.Solver | None = None
    checks: tuple[Check, ...] = ()


class MultivariateNormal(torch.distributions.MultivariateNormal, Distribution):
    """``N(mean, K)`` over n values. K is not evaluated or factorized until something reads it.

    ``log_prob(y) = -(r^T K^-1 r + log det K + n log 2 pi) / 2``, with ``r = y - mean``.

    Models, likelihoods and objectives work on the flat form: ``loc``, ``lazy_covariance``, `with_moments` and
    `problem_for`. With `as_interleaved`, `in_layout_of` and `shaped_like_mean`, the same code serves several tasks.

    Args:
        mean: ``[..., n]``.
        covariance_matrix: ``[..., n, n]``: a kernel's result, a tensor, or any object with ``to_dense()``.
        validate_args: Accepted for compatibility. Shapes and values are always checked.

    Attributes:
        loc: The flat mean ``[..., N]``, one entry for each row of the covariance.
        lazy_covariance: The lazy ``[..., N, N]`` covariance as given. Unlike ``lazy_covariance_matrix`` it is not
            expanded to the mean's batch, so a batch of means shares one factorization.
        outputs_per_point: The rows of the covariance for each point: 1, or the number of tasks.
        origin: What the model that made the distribution knows about it, such as its solver.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultivariateNormal
        >>> normal = MultivariateNormal(torch.zeros(2), 4 * torch.eye(2))
        >>> round(normal.log_prob(torch.zeros(2)).item(), 3)
        -3.224
        >>> [end.tolist() for end in normal.confidence_region()]
        [[-4.0, -4.0], [4.0, 4.0]]
        >>> normal.rsample(torch.Size([5])).shape
        torch.Size([5, 2])
    """

    islazy = True
    outputs_per_point = 1
    _validate_args = False
    _covary_recomputation: Recomputation | None = None
    _covary_is_over_tasks = False  # whether its event is the tasks at one point, and its batch the points

    def __init__(self, mean: Tensor, covariance_matrix: Any, validate_args: bool = False) -> None:
        covariance = as_covariance(covariance_matrix)
        shape = covariance.shape
        if not capturing():
            if not isinstance(mean, Tensor):
                raise TypeError(f"The mean must be a tensor, not {type(mean).__name__}.")
            if mean.shape[-1:] != shape[-1:] or shape[-1] != shape[-2]:
                raise ShapeError(
                    f"A mean of shape {tuple(mean.shape)} does not fit a covariance of shape {tuple(shape)}: "
                    "they must be [..., n] and [..., n, n]."
                )
            require_one_device({"the mean": mean, "the covariance": covariance.first_tensor()})
        if len(shape) > 2 and (capturing() or mean.shape != shape[:-1]):
            mean = mean.expand(*broadcast_shapes(mean.shape[:-1], shape[:-2]), -1)
        self.loc = mean
        self.lazy_covariance = covariance
        self.origin = Origin()

    def with_moments(self, loc: Tensor, covariance: Covariance, origin: Origin | None = None) -> Self:
        """A distribution of the same class and layout, with other moments.

        Args:
            loc: The flat mean ``[..., N]``.
            covariance: The lazy ``[..., N, N]`` covariance.
            origin: By default this distribution's.
        """
        other = object.__new__(type(self))
        for name, value in self.__dict__.items():
            setattr(other, name, value)
        if loc is not self.loc or covariance is not self.lazy_covariance:
            MultivariateNormal.__init__(other, loc, covariance)
            other._covary_recomputation = None
        other.origin = self.origin if origin is None else origin
        return other

    def as_interleaved(self) -> Self:
        """The same distribution with each point's outputs in adjacent rows, as solvers and likelihoods expect."""
        return self

    def in_layout_of(self, other: Any) -> Self:
        """The same distribution with its rows in the order that ``other`` has: interleaved, or task by task."""
        return self

    def shaped_like_mean(self, flat: Tensor) -> Tensor:
        """``flat [..., N]``, one value for each row of the covariance, in the shape of ``mean``."""
        return flat

    @property
    def _batch_shape(self) -> torch.Size:  # type: ignore[override]
        return self.loc.shape[:-1]

    @property
    def _event_shape(self) -> torch.Size:  # type: ignore[override]
        return self.loc.shape[-1:]

    @property
    def base_sample_shape(self) -> torch.Size:
        """The shape of the standard normal draws behind one sample."""
        return self.event_shape

    # Moments.

    @property
    def lazy_covariance_matrix(self) -> Covariance:
        """The lazy ``[..., n, n]`` covariance, expanded to the batch shape."""
        if self.loc.dim() == 1 or (not capturing() and self.lazy_covariance.batch_shape == self.loc.shape[:-1]):
            return self.lazy_covariance
        return self.lazy_covariance.expand(*self.loc.shape[:-1], -1, -1)

    @property
    def covariance_matrix(self) -> Tensor:
        """The dense ``[..., n, n]`` covariance."""
        with entry_point():
            return self.lazy_covariance_matrix.to_dense()

    @property
    def _unbroadcasted_scale_tril(self) -> Tensor:  # type: ignore[override]
        with entry_point():
            return self.lazy_covariance.cholesky_factor()

    @property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor ``[..., n, n]`` of the covariance."""
        return self._unbroadcasted_scale_tril.expand(*self.loc.shape, -1)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse ``[..., n, n]`` of the covariance."""
        with entry_point():
            return linalg.inverse(self.lazy_covariance.to_dense_checked(*linalg.FACTOR_COPIES)).expand(
                *self.loc.shape, -1
            )

    @property
    def variance(self) -> Tensor:
        """The marginal variances, which are positive (see `settings.min_variance`). No joint covariance is formed."""
        if self.origin.at_training_inputs and capturing():
            message = (
                "Capturing the prior of a model in training mode. To capture predictions, call model.eval() first."
            )
            warnings.warn(message, GPInputWarning, stacklevel=2)
        with entry_point():
            diagonal = self.lazy_covariance.compute_diagonal()
        require_finite({"The variance": diagonal}, "Check the kernel and the noise, and the scale of the inputs.")
        floor = settings.explicit(settings.min_variance, diagonal.dtype)
        if floor is None:  # a posterior has floored its own variances, in the units of its prior
            floor = _LEAST_HALF if diagonal.dtype == torch.float16 else _LEAST_POSITIVE
        return diagonal.expand_as(self.loc).clamp_min(floor)

    def confidence_region(self) -> tuple[Tensor, Tensor]:
        """``(mean - 2 stddev, mean + 2 stddev)``, each in the shape of the mean."""
        return _two_sigma(self)

    def to_data_independent_dist(self) -> torch.distributions.Normal:
        """The marginals, as a batch of independent normals."""
        return Normal(self.mean, self.stddev, validate_args=False)

    # Density and samples.

    def log_prob(self, value: Tensor) -> Tensor:
        """The exact log density ``[...]`` of ``value [..., n]``."""
        with entry_point():
            return self.problem_for(value if value.dim() else value.expand_as(self.mean), "The value").log_density()

    def problem_for(self, targets: Tensor, name: str) -> Problem:
        """The covariance, residual and mask of observed rows that a solver needs, after checking the inputs.

        Args:
            targets: In the shape of the mean.
            name: What an error message calls the targets.
        """
        for check in self.origin.checks:
            if not defer_check(check, self.loc):
                check()
        observed = observed_targets(targets, self.loc, name)
        require_finite({"The mean": self.loc}, "Check the mean function, its parameters and its inputs.", can_wait=True)
        return Problem(self.lazy_covariance, differentiable(targets) - self.loc, observed, self.origin.solver)

    def get_base_samples(self, sample_shape: Sequence[int] = _NO_SHAPE) -> Tensor:
        """Standard normal draws ``[*sample_shape, ..., n]``, to pass to `rsample` as ``base_samples``."""
        return self.loc.new_empty((*sample_shape, *self.loc.shape)).normal_()

    def rsample(self, sample_shape: Sequence[int] = _NO_SHAPE, base_samples: Tensor | None = None) -> Tensor:
        """Differentiable samples ``mean + R z``, where ``R R^T`` is the covariance and z is standard normal.

        Args:
            sample_shape: The leading dimensions of the result, ``[*sample_shape, ..., n]``.
            base_samples: z, as ``[..., n]``. Its shape then takes the place of ``sample_shape``.
        """
        with entry_point():
            return _draw(self, sample_shape, base_samples).contiguous()

    def sample(self, sample_shape: Sequence[int] = _NO_SHAPE, base_samples: Tensor | None = None) -> Tensor:
        """`rsample` with the same ``sample_shape`` and ``base_samples``, without gradients."""
        with torch.no_grad():
            return self.rsample(sample_shape, base_samples)

    # Shapes.

    @keeps_recomputation
    def expand(self, batch_size: Sequence[int], _instance: Any = None) -> Self:
        """The distribution broadcast to the batch shape ``batch_size``. The members share one covariance."""
        return self.with_moments(self.loc.expand(*batch_size, -1), self.lazy_covariance)

    @keeps_recomputation
    def unsqueeze(self, dim: int) -> Self:
        """Add a batch dimension. A negative ``dim`` counts from the end of the batch shape."""
        dims = self.loc.dim()
        if not -dims <= dim < dims:
            raise IndexError(f"Dimension {dim} is out of range for the batch shape {tuple(self.batch_shape)}.")
        return self.with_moments(self.loc.unsqueeze(dim % dims), self.lazy_covariance_matrix.unsqueeze(dim % dims))

    @keeps_recomputation
    def __getitem__(self, idx: Any) -> Any:
        """The marginal of ``mean[idx]``, whose last dimension is the new event. Batch members are independent."""
        loc, covariance = self.loc[idx], self.lazy_covariance_matrix
        if loc.dim() == 0:
            return _Point(loc, self.stddev[idx], validate_args=False)
        *batch, points = expand_index(idx, self.loc.dim())
        listed = isinstance(points, Tensor) and points.dim() == 1 and not any(isinstance(p, Tensor) for p in batch)
        if isinstance(points, slice) or listed:
            part = covariance.submatrix(points, points)[(*batch, slice(None), slice(None))]
        else:
            size = self.loc.shape[-1]
            position = torch.arange(self.loc.numel(), device=loc.device).view(self.loc.shape)[idx]
            member, point = (position // size).unsqueeze(-1), (position % size).unsqueeze(-1)
            entries = covariance.to_dense().reshape(-1, size, size)[member, point, point.mT]
            part = as_covariance(entries * (member == member.mT))
        whole = isinstance(points, slice) and points == slice(None)
        at_training_inputs = self.origin.at_training_inputs
        return self.with_moments(
            loc,
            part,
            self.origin._replace(at_training_inputs=at_training_inputs if whole else at_training_inputs and None),
        )

    # Arithmetic.

    @keeps_recomputation
    def add_jitter(self, noise: float = 1e-4) -> Self:
        """The distribution with ``noise`` added to the diagonal of its covariance."""
        return self.with_moments(self.loc, self.lazy_covariance.add_jitter(noise))

    @keeps_recomputation
    def __add__(self, other: MultivariateNormal | Tensor | float) -> Self:
        """The sum with a constant, or with an independent normal."""
        if isinstance(other, MultivariateNormal):
            return self.with_moments(self.loc + other.loc, self.lazy_covariance + other.lazy_covariance)
        return self.with_moments(self.loc + other, self.lazy_covariance)

    __radd__ = __add__

    @keeps_recomputation
    def __mul__(self, other: Tensor | float) -> Self:
        """The product with a number, or with a tensor that broadcasts against the mean."""
        if not isinstance(other, Tensor | int | float):
            return NotImplemented
        if not isinstance(other, Tensor) or other.dim() == 0:
            return self.with_moments(self.loc * other, self.lazy_covariance * other**2)
        scale = other.expand(*other.shape[:-1], self.loc.shape[-1]).unsqueeze(-1)
        return self.with_moments(self.loc * other, self.lazy_covariance * Root(scale))

    __rmul__ = __mul__

    def __truediv__(self, other: Tensor | float) -> Self:
        return self * (1 / other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(loc: {self.mean.shape})"


@torch.distributions.kl.register_kl(MultivariateNormal, MultivariateNormal)
def _kl_divergence(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    # Torch's own cannot be traced for a batch, and factorizes each covariance several times.
    if not capturing() and p.event_shape != q.event_shape:
        raise ShapeError(f"Normals over {tuple(p.event_shape)} and {tuple(q.event_shape)} values have no divergence.")
    first, second, gap = promoted(p._unbroadcasted_scale_tril, q._unbroadcasted_scale_tril, (p.loc - q.loc)[..., None])
    trace, distance = (linalg.solve_lower(second, part).square().sum((-2, -1)) for part in (first, gap))
    ratio = second.diagonal(dim1=-2, dim2=-1) / first.diagonal(dim1=-2, dim2=-1)
    return (ratio.log() - 0.5).sum(-1) + 0.5 * (trace + distance)


class _Point(Normal):
    """One entry of a multivariate normal."""

    @property
    def covariance_matrix(self) -> Tensor:
        return self.variance

    def confidence_region(self) -> tuple[Tensor, Tensor]:
        return _two_sigma(self)


def _two_sigma(distribution: torch.distributions.Distribution) -> tuple[Tensor, Tensor]:
    margin = 2 * distribution.stddev
    return distribution.mean - margin, distribution.mean + margin


def _draw(normal: MultivariateNormal, sample_shape: Sequence[int], base_samples: Tensor | None) -> Tensor:
    root, own = _low_rank_parts(normal) if base_samples is None else (None, None)
    loc, root = promoted(
        normal.loc, normal.lazy_covariance.root_decomposition().root.to_dense() if root is None else root
    )
    if base_samples is None:
        # Samples on the last dimension: the order in which GPyTorch draws, so a seed gives the same values.
        draws = loc.new_empty((*loc.shape[:-1], root.shape[-1], torch.Size(sample_shape).numel())).normal_()
        found = ((root @ draws).movedim(-1, 0) + loc).reshape((*sample_shape, *loc.shape))
        return found if own is None else found + own.clamp_min(_LEAST_POSITIVE).sqrt() * torch.randn_like(found)
    if not capturing() and base_samples.shape[-1] not in (root.shape[-1], loc.shape[-1]):
        raise ShapeError(f"base_samples has shape {tuple(base_samples.shape)}, but must end in {tuple(loc.shape)}.")
    if root.shape[-1] > base_samples.shape[-1]:
        root = linalg.square_root(root @ root.transpose(-1, -2))
    draws, root = promoted(base_samples[..., : root.shape[-1]], root)
    return loc + torch.einsum("...ij,...j->...i", root, draws)


def _low_rank_parts(normal: MultivariateNormal) -> Split:
    """The covariance as a root and a diagonal, if it is large and has that form."""
    if capturing() or normal.loc.shape[-1] <= sizes.DENSE_SAMPLING_POINTS:
        return Split(None, None)
    covariance = normal.lazy_covariance if torch.is_grad_enabled() else normal.lazy_covariance.detach()
    suits = 0 < (rank(covariance) or 0) < normal.loc.shape[-1] and has_real_root(covariance)
    return split(covariance) if suits else Split(None, None)
