"""Whitening by the symmetric square root of Kzz."""

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.tensors import cast_like
from covary.variational.inducing import _WhitenedStrategy, custom_whitened_prior
from covary.variational.natural import NaturalVariationalDistribution
from covary.variational.projection import Factored, Whitened


class CiqVariationalStrategy(_WhitenedStrategy):
    """`VariationalStrategy` with the symmetric root of $k(Z, Z)$ in place of its Cholesky factor (Pleiss et al. 2020).

    q is over $k(Z, Z)^{-1/2} (u - m(Z))$. The root comes from an eigendecomposition, and takes no quadrature.

    Args:
        model: The GP whose ``forward`` is the prior. It need not be initialized yet.
        inducing_points: Z, ``[..., M, d]`` or ``[M]``. They are copied.
        variational_distribution: The parameters of q, over M values.
        learn_inducing_locations: Whether the inducing points are a parameter, or else a buffer.
        jitter_val: Added to the prior's diagonal. By default `settings.variational_cholesky_jitter`.
    """

    @property
    def _covary_test_jitter(self) -> float:
        natural = isinstance(self._variational_distribution, NaturalVariationalDistribution)
        return self.jitter_val * (1 if natural else 2)  # as GPyTorch has it

    def _covary_whiten_q(self, q: Whitened, prior_mean: Tensor, inducing: Factored) -> Whitened:
        matrix, factor = inducing
        if (own := custom_whitened_prior(self)) is not None:  # GPyTorch measures these values from its mean
            q = q._replace(mean=q.mean - cast_like(own.loc, q.mean).unsqueeze(-1))
        rotation = linalg.solve_lower(factor, _root(matrix))
        root = None if q.root is None else cast_like(rotation, q.root) @ q.root
        return Whitened(cast_like(rotation, q.mean) @ q.mean, root, rotated=True)


def _root(matrix: Tensor) -> Tensor:
    """The symmetric root, with eigenvalues that rounding has left near or below zero lifted."""
    plain = needs_plain_autograd()
    spectrum, basis = torch.linalg.eigh(matrix if plain else matrix.detach())
    roots = spectrum.maximum(torch.finfo(matrix.dtype).eps * spectrum[..., -1:]).sqrt()
    return (basis * roots.unsqueeze(-2)) @ basis.mT if plain else linalg.symmetric_root(matrix, roots, basis)
