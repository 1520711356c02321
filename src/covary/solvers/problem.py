"""A covariance and a residual on their way to a solver."""

import math

import torch
from torch import Tensor

from covary.covariance import Covariance, Diagonal, Root, Sum
from covary.solvers.cholesky import Cholesky
from covary.solvers.kronecker import for_tasks
from covary.solvers.low_rank import LowRank
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.rotation import Rotated


def choose(covariance: Covariance, requested: Solver | None) -> Solver:
    """The one place that picks a solver. It is exact unless the model names another."""
    if requested is None and _ROTATED.suits(covariance):
        return _ROTATED
    return requested or for_tasks(covariance) or (LowRank() if LowRank.suits(covariance) else Cholesky())


_ROTATED = Rotated(lambda covariance: choose(covariance, None))


class Problem:
    """``residual [..., n] ~ N(0, covariance)``, of which only the ``observed`` entries count, if that is given."""

    def __init__(
        self, covariance: Covariance, residual: Tensor, observed: Tensor | None, solver: Solver | None
    ) -> None:
        if observed is not None:
            covariance = _without_missing(covariance, observed, torch.promote_types(covariance.dtype, residual.dtype))
            residual = torch.where(observed, residual, 0)
        self.covariance, self.residual, self.observed = covariance, residual, observed
        self.solver = choose(covariance, solver)

    def count(self) -> Tensor | int:
        """The number of observations, for each member of the batch."""
        return self.residual.shape[-1] if self.observed is None else self.observed.sum(-1).clamp_min(1)

    def log_density(self) -> Tensor:
        return self.solver.log_density(self.covariance, self.residual)

    def condition(self) -> Conditional:
        return self.solver.condition(self.covariance, self.residual)


def _without_missing(covariance: Covariance, observed: Tensor, dtype: torch.dtype) -> Covariance:
    """Make each missing observation an independent zero whose density is exactly one.

    No size changes, so any solver will do, and each member of a batch can miss different rows.
    """
    present = observed.to(dtype)
    # Known noise is often NaN where its target is, and multiplying would not clear that.
    terms = [
        Diagonal(torch.where(observed, term.tensor, 0))
        if isinstance(term, Diagonal)
        else term * Root(present[..., None])
        for term in Sum.of(covariance).parts
    ]
    return Sum.of(*terms, Diagonal((1 - present) / (2 * math.pi)))
