"""The parts of `Tangents` that have an entry for each point, as arrays for the solvers of many points."""

import numpy as np
from torch import Tensor

from covary.covariance import Covariance, Diagonal
from covary.solvers.protocol import Tangents


def by_point(covariance: Covariance, tangents: Tangents) -> tuple[np.ndarray, np.ndarray]:
    """The tangents of the sum of the `Diagonal` leaves, and of the residual.

    Each is ``[k, n]``, or ``[k, 1]`` if it is known to be the same at all points.
    """
    is_noise = [isinstance(leaf, Diagonal) for leaf in covariance.leaves() for _ in leaf.tensors()]
    noise = [tangent for tangent, wanted in zip(tangents.covariance, is_noise, strict=True) if wanted]
    return _summed(noise, tangents.directions), _summed([tangents.residual], tangents.directions)


def _summed(tangents: list[Tensor | None], directions: int) -> np.ndarray:
    arrays = [(t if t.stride(-1) else t[:, :1]).detach().cpu().numpy() for t in tangents if t is not None]
    return arrays[0] if len(arrays) == 1 else sum(arrays, np.zeros((directions, 1)))
