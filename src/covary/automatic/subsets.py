"""The rows on which hyperparameters are learned. Predictions use all rows."""

import numpy as np
import torch
from torch import Tensor

from covary.automatic.models import Data
from covary.linalg import NeighborIndex

_NEIGHBORS = 2
_MEASURED_SHARE = 0.25


def distinct_rows(data: Data) -> Tensor:
    """The positions of the rows, with only one for each group that has the same inputs and the same target.

    Such rows are copies far more often than repeated measurements. As measurements, they would imply that there is
    no noise, more strongly than a weak prior could counter. But where many groups' targets vary, the others agree
    by chance, and all rows count.
    """
    _, first, group = np.unique(data.x.cpu().numpy(), axis=0, return_index=True, return_inverse=True)
    group, targets = group.reshape(-1), data.y.reshape(-1, len(data)).cpu().numpy()
    varied = np.bincount(group, (targets != targets[:, first[group]]).any(0)) > 0
    varied |= varied.sum() > _MEASURED_SHARE * (np.bincount(group) > 1).sum()
    kept = varied[group] | (first[group] == np.arange(len(data)))
    return torch.from_numpy(np.flatnonzero(kept))


def sampled_rows(data: Data, size: int, random: np.random.RandomState) -> Tensor:
    """The positions of ``size`` rows, in order. Half are spread at random, and the others are near some of those.

    Only near pairs tell noise from fine structure, and a random sample of a large table has none.
    """
    order, features = random.permutation(len(data)), data.features.cpu().double()
    near = NeighborIndex(features).query(features[order[: size // (2 * _NEIGHBORS)]], 1 + _NEIGHBORS).numpy()
    wanted = np.concatenate([near.ravel(), order[:size]])
    firsts = np.sort(np.unique(wanted, return_index=True)[1])
    return torch.from_numpy(np.sort(wanted[firsts[:size]]))
