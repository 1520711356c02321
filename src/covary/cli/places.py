"""Latitude and longitude: the stretch that a record covers, and how far a model's correlations reach."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary.automatic.inputs import EARTH_RADIUS_KM, globe_of
from covary.automatic.mixtures import Mixture
from covary.kernels import AdditiveKernel

_DISTANCES = np.geomspace(1e-3, np.pi * EARTH_RADIUS_KM, 600)
_CORRELATION = 0.05


def globe(mixture: Mixture) -> tuple[int, ...]:
    """The positions of the latitude and the longitude, or none."""
    return mixture.inputs.globe or globe_of(mixture.x, mixture.columns)


def unwrapped(longitudes: np.ndarray) -> np.ndarray:
    """The same longitudes, cut at their widest gap, so that neighbors across 180 degrees stay neighbors."""
    ordered = np.unique(longitudes[~np.isnan(longitudes)])
    gaps = np.diff(ordered, prepend=ordered[-1] - 360)
    if gaps.max() <= max(gaps[0], 60):  # all around the globe, the table's own cut is the familiar one
        return longitudes
    return np.where(longitudes < ordered[gaps.argmax()], longitudes + 360, longitudes)


def wrapped(longitudes: np.ndarray, like: np.ndarray) -> np.ndarray:
    """From -180 to 180, or from 0 to 360 if ``like`` is."""
    west = 0 if np.nanmax(like) > 180 else -180
    return np.where((longitudes < west) | (longitudes > west + 360), (longitudes - west) % 360 + west, longitudes)


@torch.no_grad()
def ranges_km(mixture: Mixture) -> dict[str, float] | None:
    """The distances from the middle of the data at which the variogram reaches 95% of its sill, in two directions."""
    if not (axes := list(globe(mixture))):
        return None
    x, gp, found = mixture.x.cpu().numpy(), mixture.fit.members[0].gp, {}
    latitude, longitude = np.radians([np.nanmedian(x[:, axes[0]]), np.nanmedian(unwrapped(x[:, axes[1]]))])
    arcs = np.r_[0, _DISTANCES] / EARTH_RADIUS_KM
    for name, (north, east) in {"north_south": (1, 0), "east_west": (0, 1)}.items():
        # A great circle, with the first axis through the starting meridian.
        across = np.cos(latitude) * np.cos(arcs) - north * np.sin(latitude) * np.sin(arcs)
        up = np.sin(latitude) * np.cos(arcs) + north * np.cos(latitude) * np.sin(arcs)
        rows = mixture.inputs.fill.cpu().numpy()[None].repeat(len(arcs), 0)
        rows[:, axes[0]] = np.degrees(np.arcsin(up.clip(-1, 1)))
        rows[:, axes[1]] = np.degrees(longitude + np.arctan2(east * np.sin(arcs), across))
        features = gp.scaling(mixture.inputs(mixture.x.new_tensor(rows)))
        variogram = np.sum([_variogram(term, features) for term in _summands(gp.kernel)], 0)
        if not np.any(variogram):
            return None
        found[name] = float(_DISTANCES[np.argmax(variogram >= (1 - _CORRELATION) * variogram.max())])
    return found


def _summands(kernel: Any) -> list[Any]:
    if isinstance(kernel, AdditiveKernel):
        return [term for part in kernel.kernels for term in _summands(part)]
    return [kernel]


def _variogram(kernel: Any, path: Tensor) -> Any:
    """From the first point of a path to each other. A linear trend has no range, and counts as zero."""
    variances = kernel(path, diag=True).reshape(-1, len(path)).sum(0)
    if not torch.allclose(variances, variances[0], rtol=1e-6, atol=0):
        return np.zeros(len(path) - 1)
    return (variances[0] - kernel(path[:1], path[1:]).to_dense().reshape(-1, len(path) - 1).sum(0)).cpu().numpy()
