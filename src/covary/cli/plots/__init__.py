"""`covary fit --plot`: picks the figure that suits the inputs, with a row for each target."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure

from covary._runtime.files import atomic_write
from covary.cli.outputs import PLOTS
from covary.cli.plots.checks import checks
from covary.cli.plots.curves import curves, levels
from covary.cli.plots.maps import maps
from covary.cli.plots.style import COLORS, STYLE
from covary.cli.plots.view import View
from covary.cli.scoring import Classes, Numbers
from covary.cli.selection import Selection

_WIDTH, _MOST_TARGETS = 7.2, 8  # inches: the text of a two-column page


def draw(path: Path, estimator: Any, data: Selection, results: Sequence[Numbers | Classes]) -> None:
    if len(results) > _MOST_TARGETS:
        warnings.warn(f"The plot shows only the first {_MOST_TARGETS} targets.", stacklevel=1)
    views = [View(estimator, data, index, result) for index, result in enumerate(results[:_MOST_TARGETS])]
    panels, kind = _suited(estimator, data), PLOTS[path.suffix.lower()]
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(), atomic_write(path, kind) as draft:  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each letter that the font lacks
        figure = Figure(layout="constrained")
        rows = figure.subfigures(len(views), squeeze=False)[:, 0]
        heights = [panels(row, view) for row, view in zip(rows, views, strict=True)]
        figure.set_size_inches(_WIDTH, max(heights) * len(views))
        figure.savefig(draft, dpi=300)


def _suited(estimator: Any, data: Selection) -> Callable[[SubFigure, View], float]:
    """The function that draws one target's row of panels, and returns its height in inches."""
    axes, groups = len(data.continuous), [data.x[name].nunique() for name in data.categorical]
    if data.classifies and (groups or len(estimator.classes_) > len(COLORS)):
        return checks
    match axes, groups:
        case 1, []:
            return curves
        case 1, [count] if count <= 6:
            return curves
        case 2, []:
            return maps
        case 0, [count] if count <= 30:
            return levels
    return checks
