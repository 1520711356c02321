"""Two continuous inputs, or latitude and longitude among others: maps of the prediction and of its uncertainty."""

import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, Normalize, to_rgba_array
from matplotlib.figure import SubFigure
from matplotlib.ticker import FuncFormatter

from covary.cli.places import unwrapped, wrapped
from covary.cli.plots.style import COLORS, INK, ORANGE, between, dots, label, legend, time_ticks
from covary.cli.plots.view import View
from covary.cli.report import reach

_MARGIN = 0.04
_MOST_COLORED = 500  # more dots would cover the map
_EAST, _NORTH = r"x|east(ing)?|(utm|coord)_?[xe]|x_?(loc|coord)", r"y|north(ing)?|(utm|coord)_?[yn]|y_?(loc|coord)"
_UNCERTAINTY = ListedColormap(colormaps["Blues"](np.linspace(0, 0.8, 256)))  # light enough for black dots
_CLASSES = ListedColormap(0.7 + 0.3 * to_rgba_array(COLORS))


def maps(figure: SubFigure, view: View) -> float:
    data, names = view.data, _across_and_up(view)
    located = data.x[names].notna().all(axis=1)
    x, y, observed, held_out = *(data.x[name][located] for name in names), view.y[located], data.held_out[located]
    if view.globe:
        x = pd.Series(unwrapped(x.to_numpy()), x.index)
    many, steps = len(x) > 3000, int(np.clip(len(x) ** 0.5, 120, 300))
    across, up = (between(v.min() - _MARGIN * np.ptp(v), v.max() + _MARGIN * np.ptp(v), steps) for v in (x, y))
    if view.globe:
        up = between(max(up[0], -90), min(up[-1], 90), steps)
    grid = dict(zip(names, (part.ravel() for part in np.meshgrid(across, up)), strict=True))
    if view.globe:
        grid[names[0]] = wrapped(grid[names[0]], data.x[names[0]].to_numpy())
    shape = _shape(view, names, across, up)
    is_wide = shape < 0.5
    left, right = figure.subplots(*((2, 1) if is_wide else (1, 2)), sharex=True, sharey=True)

    def paint(axes: Any, values: np.ndarray, bar: bool = True, **colors: Any) -> None:
        mesh = axes.pcolormesh(across, up, values.reshape(steps, steps), rasterized=True, **colors)
        if bar:
            place = axes.inset_axes([1.03, 0, 0.02 if is_wide else 0.04, 1])
            is_cut = values.max() > mesh.norm.vmax + 0.05 * (mesh.norm.vmax - mesh.norm.vmin)
            figure.colorbar(mesh, place, extend="max" if is_cut else "neither")
            place.spines[:].set_visible(False)

    marker, entries = dots(len(x)), dict[str, Any]()
    ringed = marker | {"edgecolors": "white", "linewidths": 0 if many else 0.3}
    if data.classifies:
        classes = view.model.classes
        probabilities = view.probabilities(grid)
        paint(left, probabilities.argmax(1), bar=False, cmap=_CLASSES, vmin=-0.5, vmax=len(COLORS) - 0.5)
        for value, color in zip(classes, COLORS, strict=False):
            entries[label(value, 20)] = left.scatter(x[observed == value], y[observed == value], color=color, **ringed)
        doubt, most, titles = 1 - probabilities.max(1), 1, ("Most probable class", "Probability of another class")
    else:
        mean, doubt = view.moments(grid)
        shown = _adjusted(view, names, located & ~view.suspect) if len(x) <= _MOST_COLORED else observed[:0]
        # Far from the data both can grow without bound, and would leave no colors for the rest.
        seen = observed[~view.suspect[located]]
        scale = Normalize(*np.percentile(np.r_[mean.clip(seen.min(), seen.max()), shown], [0.1, 99.9]))
        most = max(np.ptp(seen) / 2, 2 * doubt.min())
        paint(left, mean, cmap="viridis", norm=scale)
        left.scatter(x[shown.index], y[shown.index], c=shown, cmap="viridis", norm=scale, **ringed)
        titles = ("Mean" + ", other inputs typical" * (len(data.x.columns) > 2), "Standard deviation")
    paint(right, doubt, cmap=_UNCERTAINTY, vmax=min(doubt.max(), most))
    faint = marker | {"s": marker["s"] / 2, "alpha": min(0.3, 5000 / len(x)) if many else 1}
    entries["observed"] = right.scatter(x[~held_out], y[~held_out], color=INK, **faint)
    if data.held_out.any():
        entries["held out"] = right.scatter(x[held_out], y[held_out], color=ORANGE, **marker)

    for axes, title in zip((left, right), titles, strict=True):
        axes.set(title=title, xlim=across[[0, -1]], ylim=up[[0, -1]], box_aspect=shape)
        time_ticks(axes, data.kinds[names[0]], most=8 if is_wide else 4 if shape < 2 else 2)
    left.set(xlabel="" if is_wide else label(names[0]), ylabel=label(names[1]))
    right.set(xlabel=label(names[0]), ylabel=label(names[1]) if is_wide else "")
    if view.globe:
        left.locator_params(axis="x", steps=[1, 2, 3, 6, 10])  # these divide 180
        left.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _degrees((value + 180) % 360 - 180, "WE")))
        left.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _degrees(value, "SN")))
    if (suspect := view.suspect[located]).any():
        entries["suspect"] = right.scatter(x[suspect], y[suspect], s=20, color=COLORS[3], marker="x", linewidths=1)
    if ranges := view.facts["range_km"]:
        entries[f"Range: {reach(ranges)}"] = left.scatter([], [], marker="none")
    legend(figure, entries, columns=6 if not view.globe else 4)
    return 1.3 + 11 * shape if is_wide else 0.9 + min(2.7 * shape, 5)


def _adjusted(view: View, names: list[str], rows: pd.Series) -> pd.Series:
    """The targets of these rows, as they would be with the inputs that the map does not show at typical values."""
    x = view.data.x[rows]
    return view.y[rows] - view.moments(x)[0] + view.moments(x[names])[0]


def _across_and_up(view: View) -> list[str]:
    """East or time runs across."""
    if view.globe:
        return view.globe[::-1]
    kinds = view.data.kinds
    return sorted(view.data.continuous, key=lambda name: (kinds[name] != "date", not _is(_EAST, name)))


def is_projected(view: View) -> bool:
    """Whether two inputs are named as a map's coordinates."""
    return all(any(_is(pattern, name) for name in view.data.continuous) for pattern in (_EAST, _NORTH))


def _is(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name, re.IGNORECASE) is not None


def _shape(view: View, names: list[str], across: np.ndarray, up: np.ndarray) -> float:
    """A panel's height over its width. On a map a kilometer is as long in both directions, at the middle latitude."""
    if {view.data.kinds[name] for name in names} != {"number"} or not np.ptp(across):
        return 1.0
    shape = np.ptp(up) / np.ptp(across) / (np.cos(np.radians(up.mean())) if view.globe else 1)
    # Extents this alike are probably in one unit, whatever their names.
    most = 20 if view.globe or is_projected(view) else 2
    return float(shape) if 1 / most < shape < most else 1.0


def _degrees(value: float, sides: str) -> str:
    size = round(abs(value), 6)
    return f"{size:.9g}°{'' if size in (0, 180) else sides[int(value > 0)]}"
