"""Natural-gradient steps for a normal q(u), whichever way it is parametrised."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from covary._runtime.overrides import has_custom_call
from covary._runtime.tensors import identity_like, to_float64
from covary.errors import NotPSDError
from covary.variational import (
    CholeskyVariationalDistribution,
    NaturalVariationalDistribution,
    TrilNaturalVariationalDistribution,
    _VariationalStrategy,
)
from covary.variational.distributions import lower_root
from covary.variational.natural import whitened_gradient

_NATURAL = (NaturalVariationalDistribution, TrilNaturalVariationalDistribution)


@contextmanager
def held_by_roots(strategies: Sequence[_VariationalStrategy]) -> Iterator[None]:
    """Let a Cholesky distribution stand in for each natural one, whose gradients would suit only NGD."""
    swapped = [(s, s._variational_distribution) for s in strategies if type(s._variational_distribution) in _NATURAL]
    swapped = [(strategy, own) for strategy, own in swapped if not has_custom_call(own)]
    swapped = [(strategy, own) for strategy, own in swapped if all(p.requires_grad for p in own.parameters())]
    try:
        with torch.no_grad():
            for strategy, own in swapped:
                q = own()
                stand_in = CholeskyVariationalDistribution(own.num_inducing_points, own.batch_shape).to(q.loc)
                stand_in._covary_assign(q.loc, lower_root(q.lazy_covariance))
                strategy._variational_distribution = stand_in
        yield
    finally:
        with torch.no_grad():
            for strategy, own in swapped:
                if strategy._variational_distribution is not own:
                    q, strategy._variational_distribution = strategy._variational_distribution(), own
                    own._covary_assign(q.loc, lower_root(q.lazy_covariance))


def natural_step(q: CholeskyVariationalDistribution, rate: float, reach: float) -> None:
    """Descend the ``.grad`` of its parameters by ``rate`` in the natural parameters, moving the mean at most ``reach``.

    With H the whitened gradient of the covariance, the new one is ``L (I + 2 rate H)^-1 L^T``: no ``L^-1`` is needed.
    """
    mean, held = q.variational_mean, q.chol_variational_covar
    assert mean.grad is not None and held.grad is not None
    root = to_float64(held).tril()
    curvature, identity = whitened_gradient(root, to_float64(held.grad)), identity_like(root)
    for _ in range(20):
        # Factorised back to front, so that the new root is lower triangular too.
        factor, failed = torch.linalg.cholesky_ex((identity + 2 * rate * curvature).flip(-1, -2))
        if not failed.any():
            root = torch.linalg.solve_triangular(factor.flip(-1, -2).mT, root, upper=False, left=False)
            shift = rate * (root @ (root.mT @ to_float64(mean.grad).unsqueeze(-1))).squeeze(-1)
            q._covary_assign(to_float64(mean) - shift / (shift.norm(dim=-1, keepdim=True) / reach).clamp_min(1), root)
            return
        rate /= 4  # a likelihood that is not log-concave can ask for a negative precision
    raise NotPSDError("No natural-gradient step keeps the variational covariance positive definite.")
