"""Fixed points in place of random ones: quadrature nodes, and the base samples of a captured graph."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from covary._runtime.capture import uncaptured
from covary._runtime.tensors import constant_like

_COLUMNS = 64


def base_samples(count: int, shape: Sequence[int], like: Tensor) -> Tensor:
    """Standard normal draws ``[count, *shape]`` that are always the same, and leave torch's generator alone."""
    return constant_like(_latin_hypercube(count, math.prod(shape)), like).reshape(count, *shape)


@cache
def _latin_hypercube(count: int, columns: int) -> tuple[float, ...]:
    """Latin hypercube normals ``[count, columns]``, flattened. Adding columns does not change the earlier ones."""
    # Every point reuses these draws, so the error of random ones would not average out.
    # Quantiles get each column's first two moments exactly right, and Sobol's order spreads the columns' pairs evenly.
    quantiles = [NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)]
    rms = math.sqrt(fmean(z * z for z in quantiles)) or 1.0
    with uncaptured(), torch.device("cpu"):
        engines = [SobolEngine(_COLUMNS, scramble=True, seed=first) for first in range(0, columns, _COLUMNS)]
        points = torch.cat([engine.draw(count, dtype=torch.float64) for engine in engines], -1)[:, :columns]
        return tuple(quantiles[rank] / rms for rank in points.argsort(0).argsort(0).flatten().tolist())
