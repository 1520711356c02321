"""`FlatObjective`: all that an optimizer or a sampler needs to know about a model.

| Implementation | Value | Derivatives | Used by |
| --- | --- | --- | --- |
| `direct.DirectObjective` | The evidence and priors of built-in parts | Gradient and information | `fit` and NUTS |
| `general.GeneralObjective` | Any training objective | Gradient, by autograd | `fit` |
| `sampling.density.Density` | Any log posterior density | Gradient, by autograd | NUTS |
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from covary.errors import NanError, NotPSDError, OutOfBoundsError

BAD_STEP = (NotPSDError, NanError, OutOfBoundsError)
"""The errors that mean "undefined at these hyperparameters". A search backs off from them."""


class Evaluation(NamedTuple):
    """An objective at one vector ``[k]``. Where it is undefined, the value is ``-inf`` and the gradient is zero."""

    value: float
    gradient: np.ndarray
    information: np.ndarray | None = None
    """``[k, k]``: a positive semidefinite estimate of minus the Hessian, if one was asked for and comes cheaply."""


class FlatObjective(Protocol):
    """A function of a model's hyperparameters as one vector, for which higher is better.

    The vector is a float64 array, since small tensors cost more to use.
    """

    def __call__(self, vector: np.ndarray, order: int = 1) -> Evaluation:
        """Evaluate it, with the gradient if ``order`` is 1 or more, and with the information if it is 2.

        A call may assign the vector to the model, but need not. It never writes to the vector.
        """


def undefined(vector: np.ndarray) -> Evaluation:
    """What a `FlatObjective` returns at a vector where it cannot be evaluated."""
    return Evaluation(-math.inf, np.zeros_like(vector))
