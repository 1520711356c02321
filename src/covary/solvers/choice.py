"""The one place that picks a solver. The first row that applies to the covariance's `Structure` wins.

| Structure                                        | Solver                | Cost                     |
| ------------------------------------------------ | --------------------- | ------------------------ |
| Tasks that share a kernel with a structure below | `RotatedTasks`        | t times that structure's |
| A full grid, with constant noise                 | `GridEigenvectors`    | sum m^3 + n sum m        |
| Interpolated from M nodes, of numerical rank r   | `GridWoodbury`        | M r^2 + n 4^d r          |
| Any other grid, too large for a dense factor     | `ConjugateGradients`  | approximate: it warns    |
| Independent tasks                                | `IndependentTasks`    | t n^3                    |
| Tasks that share any other kernel                | `KroneckerTasks`      | n^3 + t^3                |
| Rank m plus diagonal noise                       | `LowRank`             | n m^2                    |
| Matérn kernels on one feature of a long series   | `StateSpace`          | n                        |
| Any other                                        | `Cholesky`            | n^3                      |
"""

import math
import warnings
from collections.abc import Iterator

from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary.covariance import Covariance
from covary.covariance.structure import Structure, analyze
from covary.covariance.tasks import Identity
from covary.errors import NumericalWarning
from covary.solvers.cholesky import Cholesky
from covary.solvers.conjugate_gradients import ConjugateGradients
from covary.solvers.grid.full_grid import GridEigenvectors
from covary.solvers.grid.nodes import GridWoodbury
from covary.solvers.low_rank import LowRank
from covary.solvers.multitask.independent import IndependentTasks
from covary.solvers.multitask.kronecker import KroneckerTasks
from covary.solvers.multitask.rotation import RotatedTasks
from covary.solvers.protocol import Solver
from covary.solvers.state_space import StateSpace


def choose(covariance: Covariance, requested: Solver | None = None) -> Solver:
    """The ``requested`` solver if there is one; else the first candidate that accepts the covariance, or `Cholesky`."""
    if requested is not None:
        return requested
    structure = analyze(covariance)
    for solver in _candidates(structure):
        if solver.accepts(structure):
            return solver
    return _DENSE


def _candidates(structure: Structure) -> Iterator[Solver]:
    """The solvers that are worth asking, best first. A small unstructured covariance has none."""
    if structure.tasks is not None:
        yield _ROTATED_TASKS
    if structure.has_grid and not needs_plain_autograd():
        yield from _grid_candidates(structure)
    if structure.tasks is not None:
        yield _INDEPENDENT_TASKS
        yield _KRONECKER_TASKS
    if structure.rank:
        yield _LOW_RANK
    elif not needs_plain_autograd() and (size := structure.covariance.shape[-1]) >= sizes.STATE_SPACE_MIN_POINTS:
        is_long = size >= sizes.STATE_SPACE_MIN_POINTS_ON_GPU or structure.covariance.device.type == "cpu"
        if is_long:
            yield StateSpace()


def _grid_candidates(structure: Structure) -> Iterator[Solver]:
    """Solvers that use the grid. They compete with a dense factor, which a task solver takes over the points alone."""
    yield GridEigenvectors()
    covariance = factored = structure.covariance
    if _INDEPENDENT_TASKS.accepts(structure) or _KRONECKER_TASKS.accepts(structure):
        factored = next(leaf for leaf in covariance.leaves() if isinstance(leaf, Identity))
    size = factored.shape[-1]
    too_large = size**2 > sizes.MAX_DENSE_ENTRIES
    if (woodbury := GridWoodbury.within_budget(covariance, math.inf if too_large else size**3)) is not None:
        yield woodbury
    elif too_large:
        message = (
            f"This model has too many points ({size}) for the dense solver, and its grid has no exact solver that fits "
            "in memory, so conjugate gradients approximate it.\n"
            "Use a smaller grid, or name a solver: solver=covary.solvers.ConjugateGradients() or Cholesky()."
        )
        # Always from this line, so that Python shows it once.
        warnings.warn(message, NumericalWarning, stacklevel=1)
        yield ConjugateGradients()


def _choose_for_batch_of_tasks(covariance: Covariance) -> Solver:
    """Only these two solve a batch at once. The others would loop over the tasks."""
    return _LOW_RANK if _LOW_RANK.accepts(analyze(covariance)) else _DENSE


_DENSE, _LOW_RANK, _KRONECKER_TASKS = Cholesky(), LowRank(), KroneckerTasks()
_ROTATED_TASKS, _INDEPENDENT_TASKS = RotatedTasks(choose), IndependentTasks(_choose_for_batch_of_tasks)
