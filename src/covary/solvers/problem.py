"""A covariance and a residual on their way to a solver."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.checks import Check, run_checks
from covary.covariance import Covariance, Diagonal, Sum
from covary.covariance.grids import has_grid
from covary.covariance.pairwise import ObservedMask
from covary.covariance.tasks import Identity
from covary.errors import NanError, NumericalWarning
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.conditionals.host import condition_on_host
from covary.solvers.conjugate_gradients.solver import ConjugateGradients
from covary.solvers.grid.full_grid import for_full_grid
from covary.solvers.grid.nodes import for_nodes
from covary.solvers.low_rank.solver import unstructured
from covary.solvers.multitask.kronecker import for_tasks
from covary.solvers.multitask.rotation import Rotated
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.state_space import for_time_series


def choose(covariance: Covariance, requested: Solver | None) -> Solver:
    """The one place that picks a solver. It is exact unless the model names another, or a grid model is too large."""
    if requested is not None:
        return requested
    if _ROTATED._suits(covariance):
        return _ROTATED
    by_task = for_tasks(covariance)
    on_grid = (
        _for_grids(covariance, by_task is not None) if has_grid(covariance) and not needs_plain_autograd() else None
    )
    return on_grid or by_task or for_time_series(covariance) or unstructured(covariance)


def _for_grids(covariance: Covariance, by_task: bool) -> Solver | None:
    """None where a dense factor, which is over the points alone if taken ``by_task``, is the quickest exact way."""
    rows = next(leaf for leaf in covariance.leaves() if isinstance(leaf, Identity)) if by_task else covariance
    size = rows.shape[-1]
    too_large = size**2 > sizes.MAX_DENSE_ENTRIES
    exact = for_full_grid(covariance) or for_nodes(covariance, math.inf if too_large else size**3)
    if exact is not None or not too_large:
        return exact
    message = (
        f"This model has too many points ({size}) for the dense solver, and its grid has no exact solver that fits in "
        "memory, so conjugate gradients approximate it.\n"
        "Use a smaller grid, or name a solver: solver=covary.solvers.ConjugateGradients() or Cholesky()."
    )
    # Always from this line, so that Python shows it once.
    warnings.warn(message, NumericalWarning, stacklevel=1)
    return ConjugateGradients()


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

    def log_density(self, postponed: Sequence[Check] = ()) -> Tensor:
        """The dense solver notices all that is not finite, so its ``postponed`` checks run only to name the cause."""
        if type(self.solver) is not Cholesky:
            run_checks(postponed)
        try:
            return self.solver.log_density(self.covariance, self.residual)
        except NanError:
            run_checks(postponed)
            raise

    def condition(self) -> Conditional:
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
