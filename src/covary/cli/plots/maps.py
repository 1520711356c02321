"""Two continuous inputs: maps of the prediction and of its uncertainty."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, Normalize, to_rgba_array
from matplotlib.figure import SubFigure

from covary.cli.plots.style import COLORS, INK, ORANGE, between, dots, label, legend
from covary.cli.plots.view import View

_MARGIN = 0.04
_UNCERTAINTY = ListedColormap(colormaps["Blues"](np.linspace(0, 0.8, 256)))  # light enough for black dots
_CLASSES = ListedColormap(0.7 + 0.3 * to_rgba_array(COLORS))


def maps(figure: SubFigure, view: View) -> float:
    data = view.data
    names = sorted(data.continuous, key=lambda name: data.kinds[name] != "date")  # time runs across
    x, y = (data.x[name] for name in names)
    many, steps = len(x) > 3000, int(np.clip(len(x) ** 0.5, 150, 300))
    across, up = (between(v.min() - _MARGIN * np.ptp(v), v.max() + _MARGIN * np.ptp(v), steps) for v in (x, y))
    grid = dict(zip(names, (part.ravel() for part in np.meshgrid(across, up)), strict=True))
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)

    def paint(axes: Any, values: np.ndarray, bar: bool = True, **colors: Any) -> None:
        mesh = axes.pcolormesh(across, up, values.reshape(steps, steps), rasterized=True, **colors)
        if bar:
            figure.colorbar(mesh, axes.inset_axes([1.03, 0, 0.04, 1])).ax.spines[:].set_visible(False)

    marker, entries = dots(len(x)), dict[str, Any]()
    ringed = marker | {"edgecolors": "white", "linewidths": 0 if many else 0.3}
    if data.classifies:
        classes = view.estimator.classes_
        probabilities = view.probabilities(grid)
        paint(left, probabilities.argmax(1), bar=False, cmap=_CLASSES, vmin=-0.5, vmax=len(COLORS) - 0.5)
        for value, color in zip(classes, COLORS, strict=False):
            entries[label(value, 20)] = left.scatter(x[view.y == value], y[view.y == value], color=color, **ringed)
        doubt, titles = 1 - probabilities.max(1), ("Most probable class", "Probability of another class")
    else:
        mean, doubt = view.moments(grid)
        scale = Normalize(*np.percentile(np.concatenate([mean, view.y]), [0.1, 99.9]))
        paint(left, mean, cmap="viridis", norm=scale)
        if len(x) <= 500:  # or they would cover the map
            left.scatter(x, y, c=view.y, cmap="viridis", norm=scale, **ringed)
        titles = ("Mean", "Standard deviation")
    paint(right, doubt, cmap=_UNCERTAINTY)
    faint = marker | {"s": marker["s"] / 2, "alpha": min(0.3, 5000 / len(x)) if many else 1}
    entries["observed"] = right.scatter(x[~data.held_out], y[~data.held_out], color=INK, **faint)
    if data.held_out.any():
        entries["held out"] = right.scatter(x[data.held_out], y[data.held_out], color=ORANGE, **marker)

    # Extents this alike are probably in one unit, as on a map.
    shape = np.ptp(y) / np.ptp(x) if {data.kinds[name] for name in names} == {"number"} else 0
    to_scale = 0.5 < shape < 2
    for axes, title in zip((left, right), titles, strict=True):
        axes.set(title=title, xlabel=label(names[0]), xlim=across[[0, -1]], ylim=up[[0, -1]])
        axes.set_box_aspect(shape if to_scale else 1)
        if data.kinds[names[0]] != "date":
            axes.locator_params(axis="x", nbins=4)
    left.set_ylabel(label(names[1]))
    figure.suptitle(view.title)
    legend(figure, entries, columns=6)
    return 1.05 + 2.6 * (shape if to_scale else 1)
