"""`covary fit --plot`: picks the rows of panels that suit the inputs, and draws them for each target."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure

from covary._runtime.files import atomic_write
from covary.cli.facts import Facts
from covary.cli.outputs import PLOTS
from covary.cli.plots.checks import checks
from covary.cli.plots.curves import MOST_CURVES, curves, levels, terms
from covary.cli.plots.effects import effects, varied
from covary.cli.plots.maps import is_projected, maps
from covary.cli.plots.style import COLORS, STYLE
from covary.cli.plots.view import View
from covary.cli.scoring import Evaluation
from covary.cli.selection import Selection

_WIDTH, _MOST_TARGETS = 7.2, 8  # inches: the text of a two-column page
_TITLE_HEIGHT = 0.45

Panels = Callable[[SubFigure, View], float]
"""Draws a row of panels, and returns its height in inches."""


def draw(path: Path, model: Any, data: Selection, evaluation: Evaluation, facts: Facts) -> None:
    if len(evaluation.targets) > _MOST_TARGETS:
        warnings.warn(f"The plot shows only the first {_MOST_TARGETS} targets.", stacklevel=1)
    kind = PLOTS[path.suffix.lower()]
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(), atomic_write(path, kind) as draft:  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each letter that the font lacks
        warnings.filterwarnings("ignore", "Column .* has categories that the fit never saw")
        data = replace(data, x=data.plausible)  # or one wild cell would set an axis
        views = [
            View(model, data, index, assessment, facts["targets"][index] | {"evaluation": evaluation.kind})
            for index, assessment in enumerate(evaluation.targets[:_MOST_TARGETS])
        ]
        rows = [(view, panels, not i) for view in views for i, panels in enumerate(_suited(view))]
        figure, heights = Figure(layout="constrained"), []
        grid = figure.add_gridspec(len(rows), 1)
        for place, (view, panels, is_first) in enumerate(rows):
            heights.append(panels(row := figure.add_subfigure(grid[place]), view) + _TITLE_HEIGHT * is_first)
            if is_first:
                row.suptitle(view.title)
        grid.set_height_ratios(heights)
        figure.set_size_inches(_WIDTH, sum(heights))
        figure.savefig(draft, dpi=300)


def _suited(view: View) -> list[Panels]:
    data = view.data
    axes, groups = len(data.continuous), [data.x[name].nunique() for name in data.categorical]
    others: list[Panels] = [effects] if varied(view) else []
    if data.classifies and len(view.model.classes) > len(COLORS):
        return [checks]
    series: list[Panels] = [curves, *[terms] * bool(view.facts["terms"])] if view.is_series else []
    if view.globe:
        return [maps, *series, *others]
    if series:
        return [*series, *others]
    match axes, groups:
        case 1, []:
            return [curves]
        case 1, [count] if count <= MOST_CURVES and not data.classifies:
            return [curves]
        case 2, []:
            return [maps] if is_projected(view) else [maps, *others]
        case 0, [count] if count <= 30 and not data.classifies:
            return [levels]
    return [checks, *others]
