"""What the rest of the library asks of a solver goes through a `Problem`, which also handles missing targets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from covary._runtime.checks import Check, run_checks
from covary._runtime.speculation import with_one_read
from covary.covariance import Covariance, Diagonal, Sum
from covary.covariance.pairwise import ObservedMask
from covary.errors import NanError
from covary.solvers.choice import choose
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.conditionals.host import condition_on_host
from covary.solvers.protocol import Conditional, Solver


class Problem:
    """``residual ~ N(0, covariance)``, and the solver for it.

    Args:
        covariance: ``[..., n, n]``, noise included.
        residual: The targets minus the prior mean, ``[..., n]``.
        observed: ``[..., n]``, False where a target is missing. None if none is.
        solver: The one that the model names, or None to `choose` one.

    Attributes:
        log_jacobian: ``[...]``, the term that a warp of the targets adds to the log density, if there is one.
    """

    log_jacobian: Tensor | None = None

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

    def log_density(self, deferred_checks: Sequence[Check] = ()) -> Tensor:
        """The log density ``[...]`` of the observed entries.

        `Cholesky` notices any value that is not finite, so under it the ``deferred_checks`` of the inputs run only
        after a failure, to name the cause. Under any other solver they run first.
        """
        if type(self.solver) is not Cholesky:
            with_one_read(lambda: run_checks(deferred_checks), self.residual)
        try:
            return self.with_jacobian(self.solver.log_density(self.covariance, self.residual))
        except NanError:
            run_checks(deferred_checks)
            raise

    def with_jacobian(self, log_density: Tensor) -> Tensor:
        """A log density ``[...]`` of the residual, as one of the targets."""
        return log_density if self.log_jacobian is None else log_density + self.log_jacobian.to(log_density)

    def condition(self) -> Conditional:
        """The posterior's stored state. On a device without float64 it is computed on the CPU."""
        return condition_on_host(self.solver, self.covariance, self.residual)


def _without_missing(covariance: Covariance, observed: Tensor, dtype: torch.dtype) -> Covariance:
    """Make each missing observation an independent zero whose density is exactly one.

    No size changes, so any solver will do, and each member of a batch can miss different rows.
    """
    present = observed.to(dtype)
    # Known noise is often NaN where its target is, and multiplying would not clear that.
    terms = [
        Diagonal(torch.where(observed, term.tensor, 0))
        if isinstance(term, Diagonal)
        else term * ObservedMask(present[..., None])
        for term in Sum.of(covariance).parts
    ]
    return Sum.of(*terms, Diagonal((1 - present) / (2 * math.pi)))
