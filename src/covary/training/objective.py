"""`FlatObjective`: all that an optimizer or a sampler needs to know about a model.

| Implementation | Value | Gradient | Used by |
| --- | --- | --- | --- |
| `search.Search` | Any training objective | Autograd | `fit`, and so the estimators |
| `sampling.density.Density` | The log posterior density | Autograd | NUTS |
| `radial.RadialObjective` | Either, for one radial kernel | Closed form | `StandardSurrogate`; NUTS on a `SaasGP` |
"""

import math
from typing import Any, Protocol

import numpy as np
from torch import Tensor, from_numpy

from covary.errors import NanError, NotPSDError, OutOfBoundsError
from covary.training.lbfgs import Outcome, Progress, minimize

BAD_STEP = (NotPSDError, NanError, OutOfBoundsError)
"""The errors that mean "undefined at these hyperparameters". A search backs off from them."""


class FlatSpace(Protocol):
    """A model's hyperparameters as one vector ``[k]``. It is a float64 array: small tensors cost more to use."""

    @property
    def start(self) -> np.ndarray:
        """The vector that a search starts from."""

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds ``[k]``, which may be infinite."""

    def assign(self, vector: np.ndarray) -> None:
        """Set the model's hyperparameters to this vector."""


class FlatObjective(FlatSpace, Protocol):
    """A function of that vector, for which higher is better."""

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, perhaps up to a constant, and its gradient ``[k]``.

        Where either is undefined, the value is ``-inf`` and the gradient is zero. A call may assign the vector to
        the model, but need not. It never writes to the vector.
        """


def undefined(vector: np.ndarray) -> tuple[float, np.ndarray]:
    """What a `FlatObjective` returns at a vector where it cannot be evaluated."""
    return -math.inf, np.zeros_like(vector)


def maximize(
    objective: FlatObjective,
    max_iterations: int,
    tolerance: float,
    start: Tensor | Progress | None = None,
    **options: Any,
) -> Outcome:
    """Run L-BFGS on an objective, and assign the best vector that was evaluated.

    Args:
        objective: What to maximize.
        max_iterations: The most steps.
        tolerance: The relative improvement in a step below which the search stops.
        start: A vector, or the progress of an interrupted search. By default, the objective's start.
        options: Further keywords of `lbfgs.minimize`.

    Returns:
        How the search ended. Its ``loss`` is minus the objective.
    """
    best_value, best_vector = -math.inf, None

    def loss(point: Tensor) -> tuple[float, Tensor] | None:
        nonlocal best_value, best_vector
        value, gradient = objective(vector := point.numpy())
        if value > best_value:
            best_value, best_vector = value, vector
        return None if value == -math.inf else (-value, from_numpy(-gradient))

    start, (lower, upper) = from_numpy(objective.start) if start is None else start, map(from_numpy, objective.bounds)
    outcome = minimize(loss, start, lower, upper, max_iterations, tolerance, **options)
    if best_vector is not None:
        objective.assign(best_vector)
    return outcome
