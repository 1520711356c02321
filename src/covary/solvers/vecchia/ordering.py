"""Ordering points for the Vecchia approximation. It runs on the CPU, in float64."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor


def untied(points: Tensor) -> Tensor:
    """Centered points, each moved by a sliver of their spacing, so that every way of searching agrees on a grid too."""
    points = points - points.mean(0)
    sample = points[:: max(len(points) // 4096, 1)]
    gaps = torch.cdist(sample[:: max(len(sample) // 64, 1)], sample, compute_mode="donot_use_mm_for_euclid_dist")
    # The spacing where they are dense, or the points of a cluster would be shuffled.
    nearest = gaps.masked_fill(gaps == 0, math.inf).amin(-1).kthvalue(len(gaps) // 10 + 1)[0].nan_to_num(posinf=1.0)
    spacing = nearest * (len(sample) / len(points)) ** (1 / min(points.shape[-1], 2))
    return (
        torch.empty_like(points).normal_(generator=torch.Generator().manual_seed(0)).mul_(0.01 * spacing).add_(points)
    )


def coarse_to_fine(points: Tensor) -> Tensor:
    """An order in which any first few points cover the space evenly, as in a maximin order (Guinness 2018).

    Cells are halved along their longest side, again and again, and each new cell adds its most central point.
    """
    x = points.numpy() - points.numpy().min(0)
    sides, shuffle = x.max(0) * (1 + 1e-9) + 1e-300, np.random.default_rng(0)
    waiting, cells, order = np.arange(len(x)), np.zeros(len(x), np.int64), []
    chosen, chosen_cells = waiting[:0], cells[:0]
    # Halving stops helping once a cell is far smaller than the points' spacing.
    for _ in range(4 * len(x).bit_length()):
        count = max(cells.max(), chosen_cells.max(initial=0)) + 1
        vacant = np.bincount(chosen_cells, minlength=count)[cells] == 0
        candidates = np.flatnonzero(vacant)
        off_center = np.square(x[waiting[candidates]] % sides - sides / 2).sum(-1)
        least = np.full(count, np.inf)
        np.minimum.at(least, cells[candidates], off_center)
        candidates = candidates[off_center == least[cells[candidates]]]
        new = shuffle.permutation(candidates[np.unique(cells[candidates], return_index=True)[1]])
        order.append(waiting[new])
        chosen, chosen_cells = np.concatenate([chosen, waiting[new]]), np.concatenate([chosen_cells, cells[new]])
        waiting, cells = np.delete(waiting, new), np.delete(cells, new)
        if not len(waiting):
            break
        # Only cells with points still waiting matter. Number them afresh, and halve them.
        live = np.bincount(cells, minlength=count) > 0
        number, axis = np.cumsum(live) - 1, sides.argmax()
        chosen, chosen_cells = chosen[live[chosen_cells]], chosen_cells[live[chosen_cells]]
        sides[axis] /= 2
        cells, chosen_cells = (
            2 * number[cell] + (x[who, axis] // sides[axis]).astype(np.int64) % 2
            for who, cell in ((waiting, cells), (chosen, chosen_cells))
        )
    return torch.from_numpy(np.concatenate([*order, shuffle.permutation(waiting)]))
