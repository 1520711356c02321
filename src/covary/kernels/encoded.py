"""Kernels between things that a row of features encodes: sequences, and distributions."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from covary._runtime.tensors import exact_constant, feature_count
from covary.constraints import Interval
from covary.covariance import Covariance, Formula, Pairs
from covary.errors import ShapeError
from covary.kernels.base import Kernel, require_all_features
from covary.kernels.elementary import decay
from covary.module import Constrained
from covary.priors import Prior


class HammingIMQKernel(Kernel):
    """``k = ((1 + alpha) / (alpha + h))^beta``, where h is the Hamming distance between two sequences.

    A row of the inputs is a sequence's flattened one-hot encoding. ``alpha`` and ``beta`` are ``[*batch, 1]``.

    Args:
        vocab_size: The number of symbols. The inputs have ``length * vocab_size`` features.
        batch_shape: The shape of a batch of independent parameters.
        alpha_prior: A prior on ``alpha``.
        alpha_constraint: Its constraint, by default positive.
        beta_prior: A prior on ``beta``.
        beta_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    alpha = Constrained()
    beta = Constrained()

    def __init__(
        self,
        vocab_size: int,
        batch_shape: Sequence[int] = (),
        alpha_prior: Prior | None = None,
        alpha_constraint: Interval | None = None,
        beta_prior: Prior | None = None,
        beta_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_shape=batch_shape, **kwargs)
        self.vocab_size = vocab_size
        self.register_constrained_parameter("alpha", (*batch_shape, 1), alpha_prior, alpha_constraint)
        self.register_constrained_parameter("beta", (*batch_shape, 1), beta_prior, beta_constraint)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_all_features(self, left, params)
        length, rest = divmod(feature_count(left), self.vocab_size)
        if rest:
            raise ShapeError(
                f"HammingIMQKernel got {feature_count(left)} features, which vocab_size={self.vocab_size} "
                "does not divide.\nEncode the sequences as one_hot(tokens, vocab_size).flatten(-2)."
            )
        return Formula(partial(_hamming_imq, length), left, right, self.alpha.unsqueeze(-1), self.beta.unsqueeze(-1))


def _hamming_imq(length: int, pairs: Pairs, alpha: Tensor, beta: Tensor) -> Tensor:
    return ((1 + alpha) / (alpha + (length - pairs.inner()).clamp_min(0))).pow(beta)


class DistributionalInputKernel(Kernel):
    """``k = exp(-distance_function(x, x') / lengthscale)``, for rows that hold the parameters of distributions.

    Args:
        distance_function: From ``[..., n, d]`` and ``[..., m, d]`` to ``[..., n, m]``.
        **kwargs: The arguments of `Kernel`.
    """

    has_lengthscale = True

    def __init__(self, distance_function: Callable[[Tensor, Tensor], Tensor], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not callable(distance_function):
            raise TypeError(f"distance_function must be callable, and {type(distance_function).__name__} is not.")
        self.distance_function = distance_function

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, *args: Any, **params: Any) -> Tensor:
        if params.get("last_dim_is_batch") or any(args):
            require_all_features(self, x1, {"last_dim_is_batch": True})
        # The function has no diagonal form. Ignoring diag lets the caller ask for a block of points at a time.
        return decay(-self.distance_function(x1, x2) / self.lengthscale)


class GaussianSymmetrizedKLKernel(DistributionalInputKernel):
    """``k = exp(-(KL(p, q) + KL(q, p)) / lengthscale)``, between normals with diagonal covariances.

    A row of the inputs ``[..., n, 2 d]`` holds d means, then d log variances.

    Args:
        **kwargs: The arguments of `Kernel`.
    """

    forward = Kernel.forward  # this distance has a diagonal form, and so a leaf of its own

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(_divergence_matrix, **kwargs)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_all_features(self, left, params)
        if feature_count(left) % 2:
            raise ShapeError(
                f"GaussianSymmetrizedKLKernel got {feature_count(left)} features, an odd number.\n"
                "Give torch.cat([means, log_variances], -1)."
            )
        return Formula(_symmetrized_kl, left, right, self.lengthscale)


def _symmetrized_kl(pairs: Pairs, lengthscale: Tensor) -> Tensor:
    return decay(-_divergence(pairs) / lengthscale)


def _divergence_matrix(x1: Tensor, x2: Tensor) -> Tensor:
    return _divergence(Pairs(x1, x2, matched=False))


def _divergence(pairs: Pairs) -> Tensor:
    sides, floor, terms = list(pairs.sides()), exact_constant(1e-8, pairs.left), []
    for (mean, other_mean), logs in zip(sides, sides[len(sides) // 2 :], strict=False):
        v, w = (torch.exp(log) + floor for log in logs)
        terms.append((mean - other_mean).square() * (1 / v + 1 / w) + (v - w) / v * ((v - w) / w))
    return 0.5 * reduce(operator.add, terms)
