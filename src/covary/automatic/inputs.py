"""From encoded rows, which may have missing or wild cells, to the complete ones that the GPs see."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from covary._runtime.capture import static_shape
from covary.automatic.columns import Column
from covary.automatic.models import Scaling, mean_and_std
from covary.errors import ShapeError

EARTH_RADIUS_KM = 6371.0
MISSING_CATEGORY = -2.0  # a category of its own; one that was never seen is -1
_TAIL_SHARE, _MIN_ROWS, _WILD_GAP = 0.03, 12, 10.0
_GLOBE = {"lat|latitude": (-90, 90), "lon|long|lng|longitude": (-180, 360)}


class Inputs(torch.nn.Module):
    """Fills in missing cells, and puts latitude and longitude on the sphere.

    Args:
        fill: The value ``[d]`` that stands in for each column's missing cells.
        axes: None, or the directions ``[3, 3]`` of north, east and up at the middle of the data.
        globe: With ``axes``, the positions of the latitude and the longitude. Those columns become kilometers to the
            north and the east, and a last one is added for up. Distances among the three are chords of the sphere.
    """

    fill: Tensor
    axes: Tensor | None

    def __init__(self, fill: Tensor, axes: Tensor | None = None, globe: Sequence[int] = ()) -> None:
        super().__init__()
        self.globe = tuple(globe)
        self.register_buffer("fill", fill)
        self.register_buffer("axes", axes)

    @classmethod
    def of(cls, x: Tensor, columns: Sequence[Column], globe: Sequence[int]) -> Self:
        """For the training rows ``x [n, d]``. A missing number becomes its column's mean."""
        fill, _ = mean_and_std(_winsorized(x))
        fill[[column.kind == "category" for column in columns]] = MISSING_CATEGORY
        if not globe:
            return cls(fill)
        places = x[:, list(globe)]
        points = _unit_vectors(*places[~places.isnan().any(-1)].unbind(-1))
        latitude, longitude = _degrees(points.mean(0))
        fill[globe[0]], fill[globe[1]] = latitude, longitude
        axes = [(latitude + 90, longitude), (0 * latitude, longitude + 90), (latitude, longitude)]
        return cls(fill, torch.stack([_unit_vectors(*axis) for axis in axes], -1), globe)

    def forward(self, x: Tensor) -> Tensor:
        """Complete rows ``[..., m, d]``, or ``[..., m, d + 1]`` on the sphere."""
        if (found := static_shape(x)[-1]) != (wanted := static_shape(self.fill)[0]):
            raise ShapeError(f"The points have {found} columns, but the model was fitted to {wanted}.")
        x = torch.where(x.isnan(), self.fill, x)
        if self.axes is None:
            return x
        local = _unit_vectors(x[..., self.globe[0]], x[..., self.globe[1]]) @ (EARTH_RADIUS_KM * self.axes)
        return self._with(x, local[..., :1], local[..., 1:2], local[..., 2:])

    def inverse(self, complete: Tensor) -> Tensor:
        """Encoded rows that `forward` maps to these."""
        if self.axes is None:
            return complete
        latitude, longitude = _degrees(complete[..., [*self.globe, -1]] @ self.axes.T)
        return self._with(complete[..., :-1], latitude.unsqueeze(-1), longitude.unsqueeze(-1))

    def _with(self, x: Tensor, first: Tensor, second: Tensor, *added: Tensor) -> Tensor:
        """x with other values in the globe's two columns."""
        own = dict(zip(self.globe, (first, second), strict=True))
        return torch.cat([*(own.get(i, x[..., i : i + 1]) for i in range(static_shape(x)[-1])), *added], -1)

    def columns(self, given: Sequence[Column]) -> tuple[Column, ...]:
        """What each column of the complete rows holds."""
        return (*given, Column("up", "number")) if self.globe else tuple(given)

    def scaling(self, complete: Tensor, columns: Sequence[Column]) -> Scaling:
        """Standardizes numbers and dates, whatever a few extreme values do. The sphere's axes share one scale."""
        center, scale = mean_and_std(_winsorized(complete))
        coded = [column.kind == "category" for column in self.columns(columns)]
        center[coded], scale[coded] = 0, 1
        if self.globe:
            extent = (complete[:, [*self.globe, -1]].var(0, correction=0).sum() / 2).sqrt()
            scale[[*self.globe, -1]] = extent.clamp_min(1e-6)
        return Scaling(center, scale)


def globe_of(x: Tensor, columns: Sequence[Column]) -> tuple[int, ...]:
    """The positions of the latitude and the longitude, if one column has the name and the range of each."""
    found = []
    for names, (low, high) in _GLOBE.items():
        pattern = re.compile(rf"(.*[\W_]|decimal)?({names})([\W_]+(deg|degrees|dd|n|e))?\W*", re.IGNORECASE)
        named = [i for i, column in enumerate(columns) if column.kind == "number" and pattern.fullmatch(column.name)]
        if len(named) != 1 or ((x[:, named] < low) | (x[:, named] > high)).any():
            return ()
        found += named
    return () if x[:, found].isnan().any(-1).all() else tuple(found)


def _unit_vectors(latitude: Tensor, longitude: Tensor) -> Tensor:
    north, east = (angle / 180 * math.pi for angle in (latitude, longitude))
    return torch.stack([north.cos() * east.cos(), north.cos() * east.sin(), north.sin()], -1)


def _degrees(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The latitude and the longitude of directions ``[..., 3]``."""
    x, y, z = vectors.unbind(-1)
    return z.atan2(x.hypot(y)).rad2deg(), y.atan2(x).rad2deg()


def _tails(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A column's few lowest and few highest values, each from the bulk outwards. None if it has no bulk to speak of."""
    ordered = np.sort(cells[~np.isnan(cells)])
    count = math.ceil(_TAIL_SHARE * len(ordered))
    if len(ordered) < _MIN_ROWS or ordered[count] == ordered[-1 - count]:
        return None
    return ordered[count::-1], ordered[-1 - count :]


def _winsorized(x: Tensor) -> Tensor:
    """Each column clipped to three times the range of its bulk."""
    values = x.cpu().numpy().copy()
    for cells in values.T:
        if (tails := _tails(cells)) is not None:
            low, high = float(tails[0][0]), float(tails[1][0])
            cells.clip(low - (high - low), high + (high - low), out=cells)
    return x.new_tensor(values)


def wild_cells(x: Tensor, columns: Sequence[Column], targets: np.ndarray) -> Tensor:
    """Which cells ``[n, d]`` look like errors: they lie far out, and the ``targets [n, t]`` show no reason for it."""
    values, wild = x.cpu().numpy(), np.zeros(x.shape, bool)
    for i, column in enumerate(columns):
        for far in () if column.kind == "category" else _far_groups(values[:, i]):
            wild[:, i] |= far & (not any(_differs(target, far) for target in targets.T))
    return torch.from_numpy(wild).to(x.device)


def _far_groups(cells: np.ndarray) -> Iterator[np.ndarray]:
    """For each end of a column, any few cells ``[n]`` that lie ten times the others' range beyond them."""
    if (tails := _tails(cells)) is not None:
        for sign, tail, other in ((-1, *tails), (1, *tails[::-1])):
            if (apart := np.abs(np.diff(tail / _WILD_GAP)) > np.abs(tail[:-1] - other[0])).any():
                yield sign * cells > sign * tail[apart.argmax()]


def _differs(target: np.ndarray, rows: np.ndarray) -> bool:
    """Whether these rows have a level of their own, as a rare class does, without being wild in the target too."""
    if any((far & rows).any() for far in _far_groups(target)):
        return False
    return bool(abs(target[rows].mean() - target[~rows].mean()) * rows.sum() ** 0.5 > 3 * target[~rows].std())
