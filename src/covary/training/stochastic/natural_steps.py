"""Natural-gradient steps for a normal q(u), in any parameterization."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from covary._runtime.overrides import has_custom_call
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import identity_like, to_float64
from covary.errors import NotPSDError
from covary.variational import (
    CholeskyVariationalDistribution,
    NaturalVariationalDistribution,
    TrilNaturalVariationalDistribution,
    _VariationalStrategy,
)
from covary.variational.distributions import lower_root
from covary.variational.fitting import distribution_of, set_distribution
from covary.variational.natural import whitened_gradient

_NATURAL = (NaturalVariationalDistribution, TrilNaturalVariationalDistribution)


@contextmanager
def natural_as_cholesky(strategies: Sequence[_VariationalStrategy]) -> Iterator[None]:
    """Within the block, replace each natural parameterization of q(u) by a Cholesky one, and copy the result back.

    A natural distribution's gradients suit only the NGD optimizer, and `natural_step` needs the ordinary ones.
    """
    swapped = [(s, distribution_of(s)) for s in strategies if type(distribution_of(s)) in _NATURAL]
    swapped = [(strategy, own) for strategy, own in swapped if not has_custom_call(own)]
    swapped = [(strategy, own) for strategy, own in swapped if all(p.requires_grad for p in own.parameters())]
    try:
        with torch.no_grad():
            for strategy, own in swapped:
                q = own()
                stand_in = CholeskyVariationalDistribution(own.num_inducing_points, own.batch_shape).to(q.loc)
                stand_in._covary_assign(q.loc, lower_root(q.lazy_covariance))
                set_distribution(strategy, stand_in)
        yield
    finally:
        with torch.no_grad():
            for strategy, own in swapped:
                if distribution_of(strategy) is not own:
                    q = distribution_of(strategy)()
                    set_distribution(strategy, own)
                    own._covary_assign(q.loc, lower_root(q.lazy_covariance))


def natural_step(q: CholeskyVariationalDistribution, rate: float, max_mean_step: float) -> tuple[Tensor, Tensor]:
    """The m and L after one natural-gradient step on q(u) = N(m, L L^T), from the ``.grad`` of its parameters.

    With H the whitened gradient of the covariance, the new one is ``L (I + 2 rate H)^-1 L^T``: no ``L^-1`` is needed.

    Args:
        q: The distribution.
        rate: The step size in the natural parameters. It is reduced until the covariance is positive definite.
        max_mean_step: The most that the mean may move, in Euclidean norm.
    """
    mean, stored_root = q.variational_mean, q.chol_variational_covar
    assert mean.grad is not None and stored_root.grad is not None
    root = to_float64(stored_root).tril()
    curvature, identity = whitened_gradient(root, to_float64(stored_root.grad)), identity_like(root)
    for _ in range(20):
        # Factorised back to front, so that the new root is lower triangular too.
        factor, failed = torch.linalg.cholesky_ex((identity + 2 * rate * curvature).flip(-1, -2))
        if not read_flag(failed.any(), usually=False):
            root = torch.linalg.solve_triangular(factor.flip(-1, -2).mT, root, upper=False, left=False)
            shift = rate * (root @ (root.mT @ to_float64(mean.grad).unsqueeze(-1))).squeeze(-1)
            return to_float64(mean) - shift / (shift.norm(dim=-1, keepdim=True) / max_mean_step).clamp_min(1), root
        rate /= 4  # a likelihood that is not log-concave can ask for a negative precision
    raise NotPSDError("No natural-gradient step keeps the variational covariance positive definite.")
