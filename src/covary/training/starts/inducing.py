"""Spreading out inducing points that start far from most of the data, where no gradient would draw them."""

import numpy as np
import torch
from torch import Tensor

_LEAST_ROWS, _ROWS_PER_POINT = 512, 4
_TOO_FAR = 5  # times the distance at which spread points leave the same share of the data


@torch.no_grad()
def spread_if_cornered(points: Tensor, x: Tensor) -> None:
    """Move learnable ``points [..., m, d]`` to rows of ``x [..., n, d]``, if they leave much of it uncovered."""
    batch = points.shape[:-2]
    if not points.requires_grad or not points.numel() or points.shape[-1] != x.shape[-1] or not x.numel():
        return
    # Members with inputs of their own are taken apart. Points that several share must cover the inputs of all.
    apart = x.dim() > 2 and x.shape[:-2] == batch
    generator = np.random.default_rng(0)
    for member in np.ndindex(*batch):
        rows = (x[member] if apart else x.flatten(0, -2)).numpy()
        count = min(len(rows), max(_LEAST_ROWS, _ROWS_PER_POINT * points.shape[-2]))
        sample = rows[generator.choice(len(rows), count, replace=False)]
        spread = _spread(points[member].detach().cpu().double().numpy(), sample, generator)
        if spread is not None:
            points.data[member] = torch.from_numpy(spread).to(points)


def _spread(points: np.ndarray, x: np.ndarray, generator: np.random.Generator) -> np.ndarray | None:
    """Better ``points [m, d]`` for ``x [n, d]``, or None if these will do."""
    center, std = x.mean(0), x.std(0)
    std = np.where(std > 0, std, 1)
    unit, given = (x - center) / std, (points - center) / std
    chosen, nearest = _seed_rows(unit, len(points), generator)
    now = np.quantile(torch.cdist(torch.from_numpy(unit), torch.from_numpy(given)).amin(-1).numpy(), 0.75)
    # Random rows are what most users give, and leave about 2 / m of the data outside their range.
    outside = ((unit < given.min(0) - 1e-3) | (unit > given.max(0) + 1e-3)).mean(0).max()
    is_cornered = outside > min(0.25 + 4 / len(points), 0.9)
    if not now > max(np.quantile(nearest, 0.75) * (1 if is_cornered else _TOO_FAR), 1e-3):
        return None
    return np.concatenate([x[chosen], points[len(chosen) :]])


def _seed_rows(x: np.ndarray, count: int, generator: np.random.Generator) -> tuple[list[int], np.ndarray]:
    """Up to ``count`` distinct rows by k-means++ (Arthur and Vassilvitskii, 2007), and each row's distance to them."""
    chosen = [int(np.square(x).sum(-1).argmin())]
    squares = np.square(x - x[chosen[0]]).sum(-1)
    while len(chosen) < count and (cumulative := squares.cumsum())[-1] > 0:
        chosen.append(int(cumulative.searchsorted(generator.random() * cumulative[-1], "right")))
        squares = np.minimum(squares, np.square(x - x[chosen[-1]]).sum(-1))
    return chosen, np.sqrt(squares)
