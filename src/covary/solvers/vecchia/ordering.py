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
    offsets = np.ascontiguousarray(points.numpy().T)  # [d, points]: each one's place within its cell
    offsets = offsets - offsets.min(-1, keepdims=True)
    sides, shuffle, order = offsets.max(-1) * (1 + 1e-9) + 1e-300, np.random.default_rng(0), []
    rows, cells, waiting = np.arange(len(points)), np.zeros(len(points), np.int64), np.ones(len(points), bool)
    # Halving stops helping once a cell is far smaller than the points' spacing.
    for _ in range(4 * len(points).bit_length()):
        count = cells.max() + 1
        vacant = np.ones(count, bool)
        vacant[cells[~waiting]] = False
        candidates = np.flatnonzero(vacant[cells])
        off_center = sum(np.square(x[candidates] - side / 2) for x, side in zip(offsets, sides, strict=True))
        homes, least, first = cells[candidates], np.full(count, np.inf), np.full(count, len(rows))
        np.minimum.at(least, homes, off_center)
        central = off_center == least[homes]
        np.minimum.at(first, homes[central], candidates[central])
        new = shuffle.permutation(first[first < len(rows)])
        order.append(rows[new])
        waiting[new] = False
        if not waiting.any():
            break
        # Only cells with points still waiting matter. Number them afresh, and halve them.
        live = np.zeros(count, bool)
        live[cells[waiting]] = True
        if not (kept := live[cells]).all():
            rows, cells, waiting, offsets = rows[kept], cells[kept], waiting[kept], offsets.compress(kept, 1)
        axis = sides.argmax()
        sides[axis] /= 2
        upper = offsets[axis] >= sides[axis]
        offsets[axis] -= upper * sides[axis]
        cells = (2 * np.cumsum(live) - 2)[cells] + upper
    return torch.from_numpy(np.concatenate([*order, shuffle.permutation(rows[waiting])]))
