"""`covary fit --plot`: picks the figure that suits the inputs, with a row for each target."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from covary._files import replacing
from covary.cli.plots.checks import checks
from covary.cli.plots.curves import curves, levels
from covary.cli.plots.maps import maps
from covary.cli.plots.style import COLOURS, STYLE, View
from covary.cli.scoring import Classes, Numbers
from covary.cli.selection import Selection

_WIDTH, _MOST_TARGETS = 7.2, 8  # inches: the text of a two-column page


def draw(path: Path, estimator: Any, data: Selection, results: Sequence[Numbers | Classes]) -> None:
    if len(results) > _MOST_TARGETS:
        warnings.warn(f"The plot shows only the first {_MOST_TARGETS} targets.", stacklevel=1)
    views = [View(estimator, data, index, result) for index, result in enumerate(results[:_MOST_TARGETS])]
    axes, groups = views[0].continuous, views[0].categorical
    few_classes = not data.classifies or len(estimator.classes_) <= len(COLOURS)
    few_groups = not groups or (len(groups) == 1 and not data.classifies and data.x[groups[0]].nunique() <= 6)
    if len(axes) == 1 and few_classes and few_groups:
        panels = curves
    elif len(axes) == 2 and few_classes and not groups:
        panels = maps
    elif not axes and len(groups) == 1 and not data.classifies and data.x[groups[0]].nunique() <= 30:
        panels = levels
    else:
        panels = checks
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(), replacing(path) as draft:  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each letter that the font lacks
        figure = Figure(layout="constrained")
        rows = figure.subfigures(len(views), squeeze=False)[:, 0]
        heights = [panels(row, view) for row, view in zip(rows, views, strict=True)]
        figure.set_size_inches(_WIDTH, max(heights) * len(views))
        figure.savefig(draft, dpi=300)
